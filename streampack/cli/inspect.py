"""`streampack inspect`."""

import argparse
import heapq
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from .._util.threads import watched
from ..blocks.spec import StreamSpec
from ..corpus.corpus import Corpus
from ..corpus.files import FileCorpus
from ..errors import DataError, warn_once
from ..inspection.estimate import Findings, examine
from ..inspection.predictions import memory_bytes
from ..inspection.survey import Sample, faulty_starts
from ..storage.retries import redact
from .flags import in_flags, make_dataset
from .terminal import console, escaped, in_units, progress_bar

_BAR_WIDTH = 36  # so that a line fits 80 columns
_MOST_REPEATS = 4
_FAULTS_FROM_A_SAMPLE = _LEFT_OUT_SHOWN = 10


def inspect(options: argparse.Namespace) -> int:
    names = options.source if len(set(options.source)) == len(options.source) else [None] * len(options.source)
    mixture = [
        {"weight": weight, "name": name and redact(name)} for weight, name in zip_longest(options.weights or (), names)
    ]
    if options.weights and len(options.weights) != len(options.source):
        raise ValueError(f"--weights needs a weight for each of the {len(options.source)} sources.")
    run = make_dataset(options, {"epochs": None}, mixture if options.weights else None).runtime.run
    run.check_sources()
    spec = run.spec
    with progress_bar("Reading" if options.full else "Sampling") as advance:
        findings = watched(lambda: examine(spec, options.full, advance), "reading the corpus")
        for index in range(len(spec.sources)):
            seen = {sample.part for owner, sample in findings.samples if owner == index}
            findings.samples += [(index, sample) for sample in faulty_starts(spec, index, seen)]
    report = _report(spec, findings, options)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, spec.stages.packer.wastes_nothing and not options.processor)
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
    return int(is_broken or (bool(report["bad_rows"]) and options.on_error in (None, "raise")))


def _report(spec: StreamSpec, findings: Findings, options: argparse.Namespace) -> dict[str, Any]:
    corpora, estimate = [source.corpus for source in spec.sources], findings.estimate
    powers = np.bincount(np.log2(np.maximum(findings.lengths, 1)).astype(np.int64))
    repeats = estimate.repeats(run_tokens := options.tokens or estimate.tokens)
    largest = heapq.nlargest(5, ((*row, index) for index, sample in findings.samples for row in sample.largest))
    return {
        "files": sum(len(corpus.counts) for corpus in corpora),
        "file_bytes": sum(corpus.stored_bytes or 0 for corpus in corpora),
        "formats": dict(Counter(kind for corpus in corpora for kind in corpus.kinds())),
        "left_out": _left_out(corpora),
        "run_tokens": run_tokens,
        "sources": {
            source.name: {
                "weight": source.weights[0],
                "tokens": own.tokens,
                "documents": own.documents,
                "repeats": repeats[source.name],
            }
            for source, own in zip(spec.sources, estimate.sources.values(), strict=True)
        },
        "ranks": options.ranks,
        "memory_bytes": memory_bytes(spec, estimate.tokens, estimate.bytes, options.ranks),
        "tokens": estimate.tokens,
        "error": estimate.error,
        "targets": estimate.targets,
        "documents": estimate.documents,
        "text_bytes": estimate.bytes,
        "objective": spec.objective.name,
        "packing": spec.blocks.packing,
        "block_size": spec.blocks.block_size,
        "blocks": estimate.blocks,
        "global_batch": options.global_batch,
        "steps": estimate.steps(options.global_batch),
        "lengths": [
            {"from": 1 << power, "documents": count}
            for power, count in enumerate(powers.tolist())
            if powers[: power + 1].any()
        ],
        "largest_rows": [
            {"where": corpora[index].reader(part).describe(place), "bytes": size}
            for size, part, place, index in largest
        ],
        "packings": {name: packing._asdict() for name, packing in findings.packings.items()},
        "pairs": findings.pairs and findings.pairs._asdict(),
        "engine": spec.encoder.engine.name,
        "tokens_per_second": _engine_speed(spec, findings),
        "cache_bytes": estimate.tokens * 4,
        "skipped_rows": findings.issues["skipped_rows"],
        "repaired_rows": findings.issues["repaired_rows"],
        "bad_row_count": findings.issues["bad_rows"],
        "bad_rows": list(
            islice(map(in_flags, _faults(corpora, findings.samples)), None if options.full else _FAULTS_FROM_A_SAMPLE)
        ),
    }


def _left_out(corpora: list[Corpus]) -> dict[str, list[str]]:
    """The names, by the reason. Of the members of archives, only the first few that were met."""
    by_reason = defaultdict(list)
    for corpus in corpora:
        assert isinstance(corpus, FileCorpus)
        for file, reason in corpus.listing.left_out.items():
            by_reason[reason].append(file.label)
        for reason, labels in corpus.left_out_members.items():
            by_reason[reason] += labels
    return by_reason


def _faults(corpora: list[Corpus], samples: list[tuple[int, Sample]]) -> Iterator[str]:
    yield from dict.fromkeys(str(sample.damage) for _, sample in samples if sample.damage)
    for index, sample in samples:
        for issue in sample.faults:
            assert issue.fault is not None
            fault = f"{corpora[index].reader(sample.part).describe(issue.place)}: {issue.fault.cause}."
            is_first = issue is sample.faults[0]
            yield corpora[index].explain(sample.part, fault, issue.fault.lacks_column) if is_first else fault


def _engine_speed(spec: StreamSpec, findings: Findings) -> int:
    corpus, part = next((spec.sources[index].corpus, sample.part) for index, sample in findings.samples if sample.sizes)
    wanted, texts = 2 * spec.encoder.engine.job_bytes, []
    with suppress(DataError):  # the report lists it
        for found in corpus.texts_in(part):
            texts += [getattr(text, "text", text)[:wanted] for text in found.texts]
            if (wanted := wanted - sum(found.sizes)) <= 0:
                break
    began = time.perf_counter()
    return round(len(spec.encoder.encode(texts).ids) / (time.perf_counter() - began))


def _show(report: dict[str, Any], blocks_follow_tokens: bool) -> None:
    out = console()
    is_exact = report["error"] == 0
    about, seen = ("", "") if is_exact else ("about ", " in the sample")
    roughly = about if blocks_follow_tokens else "about "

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
            f"Engine       {report['engine']}, {report['tokens_per_second']:,} tokens a second on one thread",
            f"Disk saved   {in_units(report['cache_bytes'])}, the size of a token cache at 4 bytes a token",
        ],
    )
    section(
        f"Sources, in a run of {report['run_tokens']:,} tokens",
        [
            f"{own['weight']:>6.1%} of the run, {own['tokens']:>15,} tokens, read {own['repeats']:>6.2f} times: {name}"
            for name, own in report["sources"].items()
        ],
    )
    section(
        f"On {report['ranks']:,} rank(s)",
        [
            f"Memory       about {in_units(report['memory_bytes'])} for the loader on each",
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
        f"Document lengths in tokens{seen}",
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
