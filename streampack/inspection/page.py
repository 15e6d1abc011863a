"""A corpus or a step as HTML, for `streampack inspect --html` and for notebooks. `page.html` lays it out.

It has no script and makes no request. Every value passes through the template's escaping.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from .._util.arrays import Array, Columns
from .._util.printing import counted, in_units
from ..blocks.objectives import BlockFunction
from ..blocks.spec import StreamSpec
from ..errors import StreamPackError, escaped
from ..state.run import Position, Run
from .block_text import Block, has_masks, pair_of, spans_of
from .estimate import Estimate, Findings, examine
from .reading_order import distance, reading_order
from .replay import blocks_of_step
from .report import report_of

_BLOCKS, _BLOCKS_OF_A_STEP, _TOKENS_OF_A_BLOCK = 4, 8, 4096
_CANDIDATES, _CANDIDATE_TOKENS = 64, 1 << 20  # from which those blocks are chosen
_COLOURS, _SOURCES_WITH_ORDER = 7, 3
_STRETCHES_OF_A_RUN, _STRETCHES_OF_AN_EPOCH = 40, 20
_MOST_COUNTED = 256 << 20  # in a larger corpus, a document is named by its byte, as counting lines takes long


def corpus_page(run: Run, findings: Findings, report: dict[str, Any], reword: Callable[[str], str]) -> str:
    """A whole document."""
    views = _of_corpus(run, findings, report)
    return _render(**views | {"is_document": True, "no_blocks": reword(views.get("no_blocks", ""))})


def corpus_view(run: Run, ranks: int) -> str:
    """For a notebook. What cannot be estimated, such as a function's rows, still shows its blocks."""
    try:
        findings = examine(run.spec, False, lambda share: None)
    except (StreamPackError, ValueError) as error:
        return _render(title="The first blocks", note=str(error), **_first_blocks(run))
    report = report_of(run.spec, findings, False, findings.estimate.tokens, 1, ranks)
    return _render(**_of_corpus(run, findings, report))


def step_view(spec: StreamSpec, fields: Columns, step: int) -> str:
    views = _blocks(spec, fields, _BLOCKS_OF_A_STEP)
    if (documents := fields.get("document_ids")) is not None:
        sizes = [size for row in documents for size in _sizes(row)]
        counts = np.bincount(_owners(spec, documents[documents >= 0]), minlength=len(spec.sources)).tolist()
        tokens = {source.name: count for source, count in zip(spec.sources, counts, strict=True) if count}
        padding = sum(_padding_in(spec, row) for row in documents)
        views["step"] = {"tokens": Counter(tokens).most_common(), "padding": padding / documents.size}
        views["lengths"] = _lengths(np.array(sizes))
    return _render(title=f"Step {step:,}", **views)


def _of_corpus(run: Run, findings: Findings, report: dict[str, Any]) -> dict[str, Any]:
    spec = run.spec
    names = sorted(report["sources"], key=lambda name: -report["sources"][name]["share"])
    return {
        "title": "What the model will read",
        "report": report,
        "names": names,
        "mixture": _mixture(findings.estimate, names, report["run_tokens"]),
        "lengths": _lengths(findings.lengths),
        "orders": list(_orders(spec, findings.estimate, names[:_SOURCES_WITH_ORDER], report["ranks"])),
        **_first_blocks(run),
    }


def _mixture(estimate: Estimate, names: list[str], run_tokens: int) -> list[list[float]]:
    """The shares in each stretch of the run. The smallest sources share the last band."""
    sizes = np.array([estimate.sources[name].tokens for name in names])
    repeats = (estimate.repeats(tokens) for tokens in np.linspace(0, run_tokens, _STRETCHES_OF_A_RUN + 1).tolist())
    read = np.diff([[own[name] for name in names] for own in repeats], axis=0) * sizes
    bands = np.add.reduceat(read, np.arange(min(len(names), _COLOURS + 1)), axis=1)
    return list((bands / np.maximum(bands.sum(axis=1, keepdims=True), 1e-9)).tolist())


def _lengths(lengths: Array) -> list[dict[str, Any]]:
    powers = np.log2(np.maximum(lengths, 1)).astype(np.int64)
    documents, tokens = np.bincount(powers) / max(1, len(lengths)), np.bincount(powers, lengths) / max(1, lengths.sum())
    return [
        {"from": 1 << power, "documents": documents[power], "tokens": tokens[power]}
        for power in range(powers.min(initial=len(documents)), len(documents))
    ]


def _orders(spec: StreamSpec, estimate: Estimate, names: list[str], ranks: int) -> Iterator[dict[str, Any]]:
    for number, source in enumerate(spec.sources):
        if source.name in names and source.corpus.is_sized:
            # A window is shuffled, so the order inside one does not reach the model.
            windows = estimate.sources[source.name].bytes / (spec.order.buffer_bytes * ranks * max(source.weights))
            stretches = min(_STRETCHES_OF_AN_EPOCH, max(1, round(windows)) if spec.order.shuffle else 1 << 30)
            order = reading_order(spec, number, ranks, stretches)
            charts = order if len(source.corpus.counts) > 1 else order[:1]
            yield {
                "name": source.name,
                "charts": [(shares.tolist(), distance(shares)) for shares in charts],
                "drift": source.corpus.drift(),
            }


def _first_blocks(run: Run) -> dict[str, Any]:
    count = max(_BLOCKS, min(_CANDIDATES, _CANDIDATE_TOKENS // run.spec.blocks.block_size))
    try:
        return _blocks(*blocks_of_step(Position(run, lanes=1), 1, {1: count}, "document_ids"), _BLOCKS)
    except StreamPackError as error:
        return {"blocks": [], "no_blocks": f"Training would stop before its first batch. {error}"}


def _blocks(spec: StreamSpec, fields: Columns, most: int) -> dict[str, Any]:
    labeler, count = spec.stages.labeler, len(next(iter(fields.values())))
    if isinstance(spec.objective, BlockFunction):
        return {"blocks": [], "no_blocks": "Your own function makes the model's inputs, so they are not shown as text."}
    quickly = any(one.corpus.remote or (one.corpus.stored_bytes or 0) > _MOST_COUNTED for one in spec.active)
    rows = _telling(spec, fields["document_ids"], most) if "document_ids" in fields else range(min(most, count))
    return {
        "blocks": [_block(spec, fields, row, quickly) for row in rows],
        "block_count": count,
        "block_size": spec.blocks.block_size,
        "all_are_targets": labeler.predicts_next and not has_masks(spec),
    }


def _block(spec: StreamSpec, fields: Columns, number: int, quickly: bool) -> dict[str, Any]:
    row = {name: values[number] for name, values in fields.items()}
    block: Block = {name: (own[:_TOKENS_OF_A_BLOCK] if own.ndim else own).tolist() for name, own in row.items()}
    spans = [span for span in spans_of(spec, block, quickly) if span.text]
    found: dict[str, Any] = {"number": number, "pair": pair_of(block), "spans": spans}
    if (documents := row.get("document_ids")) is not None:
        padding = _padding_in(spec, documents)
        found |= {"documents": _sizes(documents), "padding": padding}
        found["hidden"] = max(0, len(documents) - padding - _TOKENS_OF_A_BLOCK)
    return found


def _telling(spec: StreamSpec, documents: Array, most: int) -> list[int]:
    """The blocks to show: each brings the most sources that are not yet shown, and an edge if it can."""
    sources = [set(_owners(spec, np.unique(row[row >= 0])).tolist()) for row in documents]
    has_edge, left, shown = [len(_sizes(row)) > 1 for row in documents], set(range(len(documents))), set[int]()
    for _ in range(min(most, len(left))):
        left.remove(best := max(left, key=lambda row: (len(sources[row] - shown), has_edge[row], -row)))
        shown |= sources[best]
    return [row for row in range(len(documents)) if row not in left]


def _owners(spec: StreamSpec, documents: Array) -> Array:
    """The number of each one's source."""
    groups = [(group.parts.start, number) for number, source in enumerate(spec.sources) for group in source.groups]
    starts, numbers = np.array(sorted(groups)).T
    return np.asarray(numbers[np.searchsorted(starts, spec.ids.decode(documents)[0], "right") - 1])


def _sizes(documents: Array) -> list[int]:
    """Of a block's documents."""
    starts = np.flatnonzero(np.diff(documents, prepend=-2))
    return list(np.diff(starts, append=len(documents))[documents[starts] >= 0].tolist())


def _padding_in(spec: StreamSpec, documents: Array) -> int:
    last = int(np.flatnonzero(documents >= 0).max(initial=-1))
    return max(0, len(documents) - last - 1 - len(spec.stages.packer.special.tail))


def _render(**views: Any) -> str:
    return _template()(**views)


@cache
def _template() -> Callable[..., str]:
    import jinja2  # only now, as it would slow down every start

    def visible(value: Any) -> Any:
        return escaped(value, keep_lines=True) if type(value) is str else value

    environment = jinja2.Environment(autoescape=True, finalize=visible, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"units": in_units, "counted": counted, "number": "{:,}".format}
    environment.filters |= {"short": _short, "percent": _percent, "labelled": _labelled, "folded": _folded}
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render


def _folded(text: str) -> tuple[str, str, str]:
    """A long stretch shows its first and last lines, so that a block's edges can be seen at a glance."""
    lines = re.findall(r".{0,120}\n|.{1,120}(?: |\Z)|.{1,120}", text)
    return ("".join(lines[:4]), "".join(lines[4:-3]), "".join(lines[-3:])) if len(lines) > 10 else (text, "", "")


def _labelled(stretches: list[list[float]]) -> list[int]:
    """For each band, the stretch that has its number: the middle one of those where it is about at its widest."""
    wide = [np.flatnonzero(band >= 0.7 * band.max()) for band in np.array(stretches).T]
    return [int(places[len(places) // 2]) for places in wide]


def _short(count: float) -> str:
    for unit, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= 0.9995 * unit:
            return f"{count / unit:.3g} {word}"
    return f"{count:,.0f}"


def _percent(share: float) -> str:
    return "0%" if share <= 0 else "<0.1%" if share < 0.0005 else f"{share:.1%}".replace("100.0", "100")
