"""The facts about a corpus that `streampack inspect` prints, and that its page shows."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from ..blocks.spec import StreamSpec
from ..corpus.corpus import Corpus
from ..corpus.files import FileCorpus
from ..errors import DataError
from ..formats.rows import are_ids
from .estimate import Findings
from .predictions import memory_bytes, unpacking_factor
from .survey import Sample

_FAULTS_FROM_A_SAMPLE = 10


def report_of(
    spec: StreamSpec, findings: Findings, full: bool, run_tokens: int, global_batch: int, ranks: int
) -> dict[str, Any]:
    """In JSON's types. Its messages name Python arguments."""
    corpora, estimate = [source.corpus for source in spec.sources], findings.estimate
    # The sources of `by` have the same files.
    distinct = list({(corpus.label, corpus.identity): corpus for corpus in corpora}.values())
    powers = np.bincount(np.log2(np.maximum(findings.lengths, 1)).astype(np.int64))
    repeats, shares = estimate.repeats(run_tokens), estimate.shares(run_tokens)
    largest = heapq.nlargest(5, ((*row, index) for index, sample in findings.samples for row in sample.largest))
    return {
        "files": sum(len(corpus.counts) for corpus in distinct),
        "file_bytes": sum(corpus.stored_bytes or 0 for corpus in distinct),
        "formats": dict(Counter(kind for corpus in distinct for kind in corpus.kinds())),
        "left_out": _left_out(distinct),
        "run_tokens": run_tokens,
        "sources": {
            source.name: {
                "files": source.corpus.label,
                "weight": source.weights[0],
                "share": shares[source.name],
                "tokens": own.tokens,
                "documents": own.documents,
                "filtered_rows": own.filtered_rows,
                "repeats": repeats[source.name],
            }
            for source, own in zip(spec.sources, estimate.sources.values(), strict=True)
        },
        "ranks": ranks,
        "memory_bytes": memory_bytes(spec, estimate.tokens, estimate.bytes, ranks),
        "unpacking": unpacking_factor(spec, ranks),
        "tokens": estimate.tokens,
        "error": estimate.error,
        "targets": estimate.targets,
        "documents": estimate.documents,
        "text_bytes": estimate.bytes,
        "objective": spec.objective.name,
        "packing": spec.blocks.packing,
        "block_size": spec.blocks.block_size,
        "blocks": estimate.blocks,
        "blocks_are_exact": spec.stages.packer.wastes_nothing
        and not (estimate.error or any(source.processor for source in spec.sources)),
        "global_batch": global_batch,
        "steps": estimate.steps(global_batch),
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
        "bad_rows": list(islice(_faults(corpora, findings.samples), None if full else _FAULTS_FROM_A_SAMPLE)),
    }


def _left_out(corpora: list[Corpus]) -> dict[str, list[str]]:
    """The names, by the reason. Of the members of archives, only the first few that were met."""
    by_reason = defaultdict(list)
    for corpus in (corpus for corpus in corpora if isinstance(corpus, FileCorpus)):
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
            texts += [getattr(text, "text", text)[:wanted] for text in found.texts if not are_ids([text])]
            if (wanted := wanted - sum(found.sizes)) <= 0:
                break
    began = time.perf_counter()
    return round(len(spec.encoder.encode(texts).ids) / (time.perf_counter() - began))
