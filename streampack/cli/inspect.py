"""`streampack inspect`."""

import argparse
import json
import re
import sys
from functools import partial
from itertools import zip_longest
from typing import Any

from .._util.printing import counted, in_units
from .._util.threads import watched
from ..blocks.spec import StreamSpec
from ..dataset import PackedDataset
from ..errors import DataError, escaped, warn_once
from ..inspection.breakdown import breakdown
from ..inspection.estimate import Estimate, examine
from ..inspection.page import corpus_page
from ..inspection.report import report_of
from ..inspection.survey import faulty_starts
from ..storage.retries import redact
from .flags import make_dataset, read_recipe
from .terminal import console, progress_bar
from .wording import Wording

_BAR_WIDTH = 36  # so that a line fits 80 columns
_MOST_REPEATS = 4
_LEFT_OUT_SHOWN = 10


def inspect(options: argparse.Namespace, wording: Wording) -> int:
    recipe = read_recipe(options) if options.is_recipe else None
    dataset = PackedDataset.from_recipe(recipe) if recipe else _of_flags(options)
    run = dataset.runtime.run
    run.check_sources()
    spec = run.spec
    with progress_bar("Reading" if options.full else "Sampling") as advance:
        findings = watched(lambda: examine(spec, options.full, advance), "reading the corpus")
        for index in range(len(spec.sources)):
            seen = {sample.part for owner, sample in findings.samples if owner == index}
            findings.samples += [(index, sample) for sample in faulty_starts(spec, index, seen)]
    run_tokens = options.tokens or round((recipe and recipe.run_tokens) or findings.estimate.tokens)
    report = report_of(spec, findings, options.full, run_tokens, options.global_batch, options.ranks)
    report["bad_rows"] = list(map(wording, report["bad_rows"]))
    report["left_out"] = {wording(reason): labels for reason, labels in report["left_out"].items()}
    report["not_read"] = [listed.name for listed in run.request.sources if not listed.corpus]
    if run.request.side:
        report["held_out"] = {name: own.tokens for name, own in dataset.held_out().estimate().sources.items()}
    if options.by:
        report["by"] = _by_column(spec, findings.estimate, options)
    if options.html:
        page = watched(partial(corpus_page, run, findings, report, wording), "reading the first blocks")
        options.html.write_text(page, "utf-8")
    if options.json:
        print(json.dumps(report, indent=2, default=str))
    else:
        _show(report)
    if options.html:
        print(f"Wrote {escaped(str(options.html))}. Open it in a browser.", file=sys.stderr)
    for name, source in report["sources"].items():
        if source["repeats"] > _MOST_REPEATS:
            warn_once(
                f"{name} is read {source['repeats']:.1f} times in a run of {report['run_tokens']:,} tokens. A model "
                f"learns little from more than {_MOST_REPEATS} (arxiv.org/abs/2305.16264). Lower its weight, or add "
                "text."
            )
    is_broken = any(
        sample.damage and not spec.sources[index].corpus.passes_over(sample.damage)
        for index, sample in findings.samples
    )
    stops = (sample for index, sample in findings.samples if spec.sources[index].corpus.source.on_error == "raise")
    return int(is_broken or any(sample.faults or sample.damage for sample in stops))


def _of_flags(options: argparse.Namespace) -> PackedDataset:
    names = options.source if len(set(options.source)) == len(options.source) else [None] * len(options.source)
    mixture = [
        {"weight": weight, "name": name and redact(name)} for weight, name in zip_longest(options.weights or (), names)
    ]
    return make_dataset(options, {"epochs": None}, mixture) if options.weights else make_dataset(options, {})


def _by_column(spec: StreamSpec, estimate: Estimate, options: argparse.Namespace) -> dict[str, Any]:
    """A mixture's other sources may lack the column."""
    found, failures = {}, []
    for index, (name, own) in enumerate(estimate.sources.items()):
        try:
            with progress_bar(f"Reading the column of source {index + 1}") as advance:
                entries = watched(
                    partial(breakdown, spec, index, options.by, options.full, advance), "reading a column"
                )
        except DataError as error:
            failures.append(error)
        else:
            found[name] = [entry | {"tokens": round(entry["share"] * own.tokens)} for entry in entries]
    if not found:
        raise failures[0]
    for failure in failures:
        warn_once(str(failure))
    return {"column": options.by, "sources": found}


def _show(report: dict[str, Any]) -> None:
    out = console()
    is_exact, speed = report["error"] == 0, report["tokens_per_second"]  # there is none for ready tokens
    about, seen = ("", "") if is_exact else ("about ", " in the sample")
    roughly = "" if report["blocks_are_exact"] else "about "

    def section(title: str, lines: list[str]) -> None:
        if lines:
            out.print(title, style="bold")
            out.print("\n".join(f"  {escaped(line)}" for line in lines), end="\n\n")

    formats = "; ".join(f"{count:,} {name}" for name, count in report["formats"].items())
    share = report["targets"] / max(1, report["tokens"])
    margin = "exact" if is_exact else f"+/- {report['error']:.1%}"
    section(
        "One epoch",
        [
            f"Files        {report['files']:,} ({formats}), {in_units(report['file_bytes'])}",
            f"Documents    {about}{report['documents']:,}, with {in_units(report['text_bytes'])} of text",
            f"Tokens       {about}{report['tokens']:,} ({margin})",
            f"Targets      about {report['targets']:,}, or {share:.0%} of the tokens",
            f"Blocks       {roughly}{report['blocks']:,} of {report['block_size']:,} tokens ({report['objective']})",
            f"Steps        {roughly}{report['steps']:,} at a global batch of {report['global_batch']:,}",
            f"Engine       {report['engine']}" + f", {speed:,} tokens a second on one thread" * bool(speed),
            f"Disk saved   {in_units(report['cache_bytes'])}, the size of a token cache at 4 bytes a token",
        ],
    )
    section(
        f"Sources, in a run of {report['run_tokens']:,} tokens",
        [
            f"{own['share']:>6.1%} of the run, {own['tokens']:>15,} tokens, read {own['repeats']:>6.2f} times: {name}"
            + f", which is {own['files']}" * bool(re.fullmatch(r"source\d+", name))
            + f" (its weight at the start is {own['weight']:.1%})" * (abs(own["share"] - own["weight"]) > 0.001)
            for name, own in report["sources"].items()
        ]
        + [f"Not read, for its weight of 0: {name}" for name in report["not_read"]],
    )
    section(
        "Rows filtered out",
        [
            f"{about}{own['filtered_rows']:,}, which leaves {own['documents']:,} documents: {name}"
            for name, own in report["sources"].items()
            if own["filtered_rows"]
        ],
    )
    section("Held out", [f"{tokens:>15,} tokens: {name}" for name, tokens in report.get("held_out", {}).items()])
    for name, entries in report["by"]["sources"].items() if "by" in report else ():
        section(
            escaped(f"Tokens of {name} by {report['by']['column']}{', from a sample' * (not is_exact)}"),
            _value_lines(entries),
        )
    section(
        f"On {counted(report['ranks'], 'rank')}",
        [
            f"Memory       about {in_units(report['memory_bytes'])} for the loader on each",
            *_unpacking_lines(report["unpacking"]),
        ],
    )
    if pairs := report["pairs"]:
        section(
            "Sentence pairs, in the first window",
            [
                f"Random       {pairs['random']:.0%} of the pairs; about half is right",
                f"Dropped      {pairs['dropped']:.0%} of the tokens, to make the pairs fit",
                f"Padding      {pairs['padding']:.0%} of each block",
            ],
        )
    for reason, labels in report["left_out"].items():
        more = [f"and {len(labels) - _LEFT_OUT_SHOWN:,} more, which --json lists"] * (len(labels) > _LEFT_OUT_SHOWN)
        section(f"Left out as {reason}", [*labels[:_LEFT_OUT_SHOWN], *more])
    most = max(row["documents"] for row in report["lengths"])
    section(
        f"Lengths of the documents{seen}, in tokens",
        [
            f"{row['from']:>11,} to {2 * row['from'] - 1:<11,} {row['documents']:>11,}  "
            + "#" * -(-_BAR_WIDTH * row["documents"] // most)
            for row in report["lengths"]
        ],
    )
    section(f"Largest rows{seen}", [f"{in_units(row['bytes']):>9}  {row['where']}" for row in report["largest_rows"]])
    section(
        f"{'Packing':<12}{'blocks':>14}{'padding':>10}{'documents cut':>16}",
        [
            f"{name:<10}{row['blocks']:>14,}{row['padding']:>10.2%}{row['cut']:>16.1%}"
            for name, row in report["packings"].items()
            if not pairs
        ],
    )
    counts = f"{report['skipped_rows']:,} null or blank, {report['repaired_rows']:,} repaired"
    section(f"Rows{seen}", [f"{counts}, {report['bad_row_count']:,} bad", *report["bad_rows"]])


def _value_lines(entries: list[dict[str, Any]]) -> list[str]:
    """A text is in quotes, so that "3" is told from 3, and "null" from a row with no value."""

    def shown(value: Any) -> str:
        return f"{value!r:.60}" if isinstance(value, str) else str(value).removesuffix(".0")

    lines = [f"{'tokens':>15}{'share':>8}" + f"{'this or higher':>16}" * ("share_at_least" in entries[0])]
    for entry in entries:
        if "from" in entry:
            label = f"from {shown(entry['from'])}" + f" to below {shown(entry['below'])}" * (entry["below"] is not None)
        else:
            label = (
                "all others" if "others" in entry else "no value" if entry["value"] is None else shown(entry["value"])
            )
        above = f"{entry['share_at_least']:.1%}" if "share_at_least" in entry else ""
        lines.append(f"{entry['tokens']:>15,}{entry['share']:>8.1%}{above:>{len(lines[0]) - 23}}  {label}")
    return lines


def _unpacking_lines(factor: float | None) -> list[str]:
    if factor is None:
        return []
    advice = "; more and smaller files would lower that" * (factor > 3)
    return [f"Unpacking    about {factor:.1f} times an epoch, for the files that are read from their start{advice}"]
