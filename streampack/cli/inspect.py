"""`streampack inspect`."""

import argparse
import heapq
import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from .._util.threads import watched
from ..errors import DataError
from ..inspection.estimate import Findings, examine
from ..inspection.survey import Sample, faulty_starts
from ..sources.corpus import Corpus
from ..sources.files import FileCorpus
from ..stream.spec import StreamSpec
from .datasets import make_dataset
from .terminal import console, escaped, in_units, progress_bar

_BAR_WIDTH = 40
_FAULTS_FROM_A_SAMPLE = _LEFT_OUT_SHOWN = 10


def inspect(options: argparse.Namespace) -> int:
    spec = make_dataset(options, {}).runtime.spec
    with progress_bar("Reading" if options.full else "Sampling") as advance:
        findings = watched(lambda: examine(spec, options.full, advance), "reading the corpus")
        findings.samples += [(0, sample) for sample in faulty_starts(spec, 0, {s.part for _, s in findings.samples})]
    report = _report(spec, findings, options)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, spec.stages.packer.wastes_nothing)
    is_broken = any(
        sample.damage and not spec.sources[0].corpus.passes_over(sample.damage) for _, sample in findings.samples
    )
    return int(is_broken or (bool(report["bad_rows"]) and options.on_error in (None, "raise")))


def _report(spec: StreamSpec, findings: Findings, options: argparse.Namespace) -> dict[str, Any]:
    corpus, estimate = spec.sources[0].corpus, findings.estimate
    samples = [sample for _, sample in findings.samples]
    powers = np.bincount(np.log2(np.maximum(findings.lengths, 1)).astype(np.int64))
    return {
        "files": len(corpus.counts),
        "file_bytes": corpus.stored_bytes,
        "formats": dict(Counter(corpus.kinds())),
        "left_out": _left_out(corpus),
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
            {"where": corpus.reader(part).describe(place), "bytes": size}
            for size, part, place in heapq.nlargest(5, (row for sample in samples for row in sample.largest))
        ],
        "packings": {name: packing._asdict() for name, packing in findings.packings.items()},
        "engine": spec.encoder.engine.name,
        "tokens_per_second": _engine_speed(spec, findings),
        "cache_bytes": estimate.tokens * 4,
        "skipped_rows": findings.issues["skipped_rows"],
        "repaired_rows": findings.issues["repaired_rows"],
        "bad_row_count": findings.issues["bad_rows"],
        "bad_rows": list(islice(_faults(corpus, samples), None if options.full else _FAULTS_FROM_A_SAMPLE)),
    }


def _left_out(corpus: Corpus) -> dict[str, list[str]]:
    """The names, by the reason. Of the members of archives, only the first few that were met."""
    assert isinstance(corpus, FileCorpus)
    by_reason = {reason: list(labels) for reason, labels in corpus.left_out_members.items()}
    for file, reason in corpus.listing.left_out.items():
        by_reason.setdefault(reason, []).append(file.label)
    return by_reason


def _faults(corpus: Corpus, samples: list[Sample]) -> Iterator[str]:
    yield from dict.fromkeys(str(sample.damage) for sample in samples if sample.damage)
    for sample in samples:
        for issue in sample.faults:
            assert issue.fault is not None
            fault = f"{corpus.reader(sample.part).describe(issue.place)}: {issue.fault.cause}."
            yield corpus.explain(sample.part, fault, issue.fault.lacks_column) if issue is sample.faults[0] else fault


def _engine_speed(spec: StreamSpec, findings: Findings) -> int:
    corpus = spec.sources[0].corpus
    part = next(sample.part for _, sample in findings.samples if sample.sizes)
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
        ],
    )
    counts = f"{report['skipped_rows']:,} null or blank, {report['repaired_rows']:,} repaired"
    section(f"Rows{seen}", [f"{counts}, {report['bad_row_count']:,} bad", *report["bad_rows"]])
