"""Reading a sample of a corpus, or all of it, for the lengths of its documents."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from msgspec import structs

from .._util.arrays import Array
from .._util.randomness import below, key_of, permute, uniform
from .._util.threads import map_concurrently
from ..blocks.packing.documents import UNTRAINED, Documents
from ..blocks.spec import StreamSpec
from ..blocks.tokenizing import tokenize
from ..corpus.corpus import Corpus
from ..corpus.segments import RowChunk
from ..errors import DataError, warn_once
from ..formats.pieces import lead_of
from ..formats.reader import RawRows, Segment
from ..formats.rows import Sample as ReadyRow
from ..formats.rows import are_ids, is_whole
from ..formats.texts import RowIssue, Texts, texts_of

# Budgets are in bytes and not in seconds, so that every rank comes to the same estimate.
_READ_BYTES = 192 << 20
_COUNTED_IN_FULL = 2 << 20
_MOST_SEGMENTS, _MOST_PROCESSED_SEGMENTS, _MOST_LONG_SEGMENTS = 768, 64, 24
_EXCERPTS, _EXCERPT_CHARACTERS, _BYTES_AN_EXCERPT = 1000, 1000, 64 << 10
_LARGEST = 5
_MOST_STARTS, _MOST_REMOTE_STARTS, _FIRST_ROWS = 20_000, 500, 16

OnProgress = Callable[[float], None]


@dataclass
class Sample:
    """What one segment held. Where it was not read to its end, `stored` is less than its weight."""

    part: int
    weight: float
    damage: DataError | None = None  # what kept it from being read to its end
    stored: float = 0.0
    is_complete: bool = True
    sizes: list[int] = field(default_factory=list)  # of each text, in bytes
    opens: list[bool] = field(default_factory=list)
    lengths: list[Array] = field(default_factory=list)  # in tokens, where they were counted
    examples: list[Array] = field(default_factory=list)  # the lengths of those documents that must stay whole
    untrained: int = 0  # of those tokens, the ones that a loss mask leaves out
    tallies: Counter[str] = field(default_factory=Counter)
    excerpts: list[str] = field(default_factory=list)
    issues: Counter[str] = field(default_factory=Counter)
    faults: list[RowIssue] = field(default_factory=list)
    largest: list[tuple[int, int, int]] = field(default_factory=list)  # bytes, part, place


@dataclass
class Stratum:
    """Segments that are alike enough for a sample of them to speak for all."""

    segments: int
    weight: float
    samples: list[Sample]


def survey(spec: StreamSpec, index: int, full: bool, on_progress: OnProgress) -> list[Stratum]:
    """Read one of the stream's corpora. With `full`, or if it is small, every token is counted."""
    corpus = spec.sources[index].corpus
    if full or corpus.likely_text_bytes() <= _COUNTED_IN_FULL:
        total = float(corpus.segments if corpus.weights is None else corpus.weights.sum())
        samples = [
            _read(spec, index, segment, weight, None, lambda part, w=weight: on_progress(part * w / total))  # type: ignore[misc]
            for segment, weight in _segments(corpus, np.arange(corpus.segments))
        ]
        return [Stratum(len(samples), sum(sample.weight for sample in samples), samples)]
    strata = []
    is_plain = spec.sources[index].processor is None
    for segments, weight, chosen in _choose(corpus, is_plain):
        budget = bytes_to_read(len(chosen)) if is_plain else 1 << 20

        def read(item: tuple[Segment, float], budget: int = budget, count: int = len(chosen)) -> Sample:
            return _read(spec, index, *item, (budget, 2 + _EXCERPTS // count), lambda part: on_progress(part / count))

        samples = map_concurrently(read, _segments(corpus, chosen), 32 if corpus.remote else 1)
        strata.append(Stratum(segments, weight, samples))
    samples = [sample for stratum in strata for sample in stratum.samples]
    if corpus.options.filter and not any(sample.sizes or sample.faults or sample.damage for sample in samples):
        warn_once(f"the filter {corpus.options.filter} keeps no row of a sample, so the estimate reads all the rows.")
        return survey(spec, index, True, lambda share: None)
    return strata


def bytes_to_read(segments: int) -> int:
    """Of each, in a sample of so many."""
    return max(_READ_BYTES // segments, 4 << 20)


def sampled_segments(corpus: Corpus, full: bool) -> list[tuple[Segment, float, float | None]]:
    """Those that a survey reads, each with its weight and how many like it it stands for; None if all is read."""
    if full or corpus.likely_text_bytes() <= _COUNTED_IN_FULL:
        return [(*each, None) for each in _segments(corpus, np.arange(corpus.segments))]
    strata = [(weight, _segments(corpus, chosen)) for _, weight, chosen in _choose(corpus, is_plain=True)]
    scales = [weight / sum(own for _, own in chosen) for weight, chosen in strata]
    return [(*each, scale) for (_, chosen), scale in zip(strata, scales, strict=True) for each in chosen]


def faulty_starts(spec: StreamSpec, index: int, seen: set[int]) -> list[Sample]:
    """The files, beside those that were sampled, whose first rows cannot be read. A stray file is seldom sampled."""
    corpus = spec.sources[index].corpus

    def start_of(part: int) -> Sample:
        sample = Sample(part, 0.0)
        for batch in islice(_until_damage(corpus, Segment(part, 0), sample), 1):
            batch.ordinals = range(len(batch.places))
            texts = texts_of(batch.select(list(batch.ordinals[:_FIRST_ROWS])), corpus.limits, corpus.options.convert)
            sample.faults = [issue for issue in texts.issues if issue.fault]
        return _checked(corpus, sample)

    parts = [part for part in np.flatnonzero(corpus.counts).tolist() if part not in seen]
    if len(parts) > (most := _MOST_REMOTE_STARTS if corpus.remote else _MOST_STARTS):
        warn_once(f"only {most:,} of the files were looked into. A full count looks into all.")
        parts = [parts[at * len(parts) // most] for at in range(most)]
    return [one for one in map_concurrently(start_of, parts, 32 if corpus.remote else 1) if one.damage or one.faults]


def _choose(corpus: Corpus, is_plain: bool) -> Iterator[tuple[int, float, Array]]:
    """For each stratum: its segments, its weight, and the indices of a sample.

    Only plain text can be judged by excerpts. All else that is read is tokenized, so less of it is read.
    """
    key = key_of("estimate")
    in_bytes = corpus.stored_bytes is not None
    most = (_MOST_SEGMENTS if is_plain else _MOST_PROCESSED_SEGMENTS) * (
        1 if in_bytes else 4
    )  # rows tell less of the tokens than bytes do
    if corpus.weights is None:
        yield corpus.segments, float(corpus.total_weight), permute(key, corpus.segments, np.arange(most))
        return
    is_long = (corpus.weights > 1 << 20) | (not corpus.is_sized)
    kinds = is_long + 2 * np.repeat(np.unique(corpus.kinds(), return_inverse=True)[1], corpus.counts)
    for kind in np.unique(kinds):
        members = np.flatnonzero(kinds == kind)
        count = min(len(members), _MOST_LONG_SEGMENTS if kind % 2 else most)
        # A sample would meet a few huge rows only by luck, so what fits the budget is read whole.
        if is_plain and in_bytes and not kind % 2 and len(members) <= 4 * most:
            count = len(members) if corpus.weights[members].sum() <= _READ_BYTES else count
        # One from each of `count` equal stretches, since a corpus is often sorted by origin.
        edges = np.arange(count + 1) * len(members) // count
        chosen = members[edges[:-1] + below(key, np.arange(count), np.diff(edges))]
        yield len(members), float(corpus.weights[members].sum()), chosen


def _segments(corpus: Corpus, indices: Array) -> list[tuple[Segment, float]]:
    parts, numbers = corpus.find(indices)
    weights = np.ones(len(indices)) if corpus.weights is None else corpus.weights[indices]
    return [
        (Segment(*where), weight)
        for *where, weight in zip(parts.tolist(), numbers.tolist(), weights.tolist(), strict=True)
    ]


def _read(
    spec: StreamSpec,
    index: int,
    segment: Segment,
    weight: float,
    limits: tuple[int, int] | None,
    on_progress: OnProgress,
) -> Sample:
    """Without limits, tokenize everything. With them, read so many bytes and keep so many excerpts."""
    source = spec.sources[index]
    corpus, sample = source.corpus, Sample(segment.part, weight)
    is_unsized = not corpus.is_sized
    picks: list[tuple[float, str]] = []
    size, reported = 0, 0.0
    if corpus.options.filter:  # a file may be sorted by its column, so the row groups are taken from all over
        segment = segment._replace(key=segment.part)
    for batch in _until_damage(corpus, segment, sample):
        corpus.report_reading(corpus.label)
        texts = corpus.noted(texts_of(batch, corpus.limits, corpus.options.convert, segment.part))
        if spec.held_out:
            texts = texts.select((~spec.held_out.copies_among(texts.texts)).tolist())
        _note(sample, segment.part, texts)
        size, sample.stored = size + sum(texts.sizes), batch.stored
        if (limits is None or source.processor or are_ids(texts.texts)) and texts.texts:
            chunk = RowChunk(source.groups[0].parts[segment.part], source.index, texts.texts, list(texts.places))
            _count(spec, sample, tokenize(spec, [structs.replace(chunk, processor=source.processor, key=segment.part)]))
        elif limits and (added := sum(texts.sizes)):
            # A huge row weighs heavily in the estimate, so it gets excerpts of its own.
            count = min(_EXCERPTS, added // _BYTES_AN_EXCERPT) if 10 * added > 9 * size else 0
            picks = _pick(
                picks,
                texts,
                max(limits[1], len(picks), count),
                key_of(segment.part, segment.number, segment.low, segment.high, size),
            )
        done = min(1.0, max(batch.stored / weight, size / limits[0] if limits else 0))
        on_progress(done - reported)
        reported = done
        if limits and is_unsized and size > 2 * _READ_BYTES:
            raise ValueError(f"{corpus.label} has no size to estimate from. Count all of it with full=True.")
        if limits and not is_unsized and size > limits[0] and batch.stored < weight:
            sample.is_complete = False
            warn_once(
                f"the estimate saw only the beginning of large files such as {corpus.reader(segment.part).label}. "
                "If their text changes further in, it is off by more than its error; a full count is exact.",
                topic="partial estimate",
            )
            break
    on_progress(1 - reported)
    sample.stored = 1 if is_unsized else sample.stored
    sample.excerpts = [excerpt for _, excerpt in picks]
    return _checked(corpus, sample)


def _checked(corpus: Corpus, sample: Sample) -> Sample:
    """Skipping does not get past a file in which every row is bad."""
    if sample.faults and corpus.source.on_error != "raise":
        try:
            corpus.refuse_or_skip(sample.part, sample.faults[0])
        except DataError as error:
            sample.damage = error
    return sample


def _until_damage(corpus: Corpus, segment: Segment, sample: Sample) -> Iterator[RawRows]:
    """A check before a long job should list every damaged file, and not just the first."""
    try:
        yield from corpus.reader(segment.part).read(segment)
    except DataError as error:
        sample.damage = corpus.explained(segment.part, error)


def _count(spec: StreamSpec, sample: Sample, documents: Documents) -> None:
    special = spec.stages.packer.special
    is_added_untrained = np.column_stack(special.around(documents)) & (documents.added == UNTRAINED)
    sample.lengths.append(special.sizes(documents))
    sample.examples.append(sample.lengths[-1][documents.is_example])
    sample.untrained += int(np.count_nonzero(~documents.tokens.trained) + is_added_untrained.sum())
    sample.tallies += documents.tokens.tallies


def _note(sample: Sample, part: int, texts: Texts) -> None:
    sample.sizes += texts.sizes
    sample.opens += [text.opens if isinstance(text, ReadyRow) else not lead_of(text) for text in texts.texts]
    sample.issues.update(issue.kind for issue in texts.issues)
    sample.issues += Counter(filtered_rows=len(texts.filtered))
    sample.faults += [issue for issue in texts.issues if issue.fault]
    rows = zip(texts.sizes, texts.places, texts.texts, strict=True)
    candidates = [(size, part, place) for size, place, text in rows if is_whole(text)]
    sample.largest = heapq.nlargest(_LARGEST, sample.largest + candidates)


def _pick(picks: list[tuple[float, str]], texts: Texts, count: int, key: int) -> list[tuple[float, str]]:
    """Keep `count` excerpts such that every byte read so far is as likely to be in each as any other."""
    ends, slots = np.cumsum(texts.sizes), np.arange(count)
    # The lowest of n exponential draws is one draw divided by n.
    ranks = (-np.log1p(-uniform(key, slots)) / ends[-1]).tolist()
    spots = below(key_of(key), slots, int(ends[-1]))
    picks = picks + [(np.inf, "")] * (count - len(picks))
    for slot, (rank, spot, row) in enumerate(
        zip(ranks, spots.tolist(), np.searchsorted(ends, spots, "right").tolist(), strict=True)
    ):
        if rank < picks[slot][0]:
            text, size = texts.texts[row], texts.sizes[row]
            at = (spot - int(ends[row]) + size) * len(text) // size
            start = at - at % _EXCERPT_CHARACTERS
            start, end = (
                max(text.find(" ", edge, edge + 40), edge) if edge else 0
                for edge in (start, start + _EXCERPT_CHARACTERS)
            )
            picks[slot] = rank, text[start:end] or text[at:]
    return picks
