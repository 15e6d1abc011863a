"""From a survey to the size of an epoch."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, starts_of
from .._util.checks import FROM_0, checked
from ..blocks.packing.pairs import PairFigures
from ..blocks.packing.plan import Runs, best_fit, next_fit, one_a_block
from ..blocks.phases import build_window
from ..blocks.spec import StreamSpec
from ..corpus.filter_checks import check_columns
from ..errors import DataError, warn_once
from ..order.bookmarks import LaneId
from ..tokenization.encoder import Encoder
from .predictions import Mixture
from .survey import OnProgress, Sample, Stratum, survey

_MOST_SIMULATED = 1 << 20  # documents
_UNSEEN_ERROR = 0.02  # allowed for the parts of sequential files that a sample cannot reach


@dataclass(frozen=True)
class Estimate:
    """The size of one epoch of every source, over all ranks.

    Attributes:
        tokens: The tokens, with each document's start token and separator.
        error: The relative error of `tokens`, at about 95% confidence. It is 0 if every token was counted.
        blocks: The blocks that they fill.
        documents: The documents.
        bytes: Their text, in UTF-8.
        targets: About how many tokens the model has to predict. It is 0 where the labels are your own.
        sources: An `Estimate` for each source's name.
        filtered_rows: The rows that filters leave out.
    """

    tokens: int
    error: float
    blocks: int
    documents: int
    bytes: int
    targets: int = 0
    sources: Mapping[str, "Estimate"] = field(default_factory=dict, hash=False, repr=False)
    filtered_rows: int = 0
    _mixture: Mixture | None = field(default=None, compare=False, repr=False)

    @checked(tokens=FROM_0)
    def repeats(self, tokens: float) -> dict[str, float]:
        """How many epochs of each source a run of so many tokens reads.

        Args:
            tokens: The length of the run, such as 1e10.
        """
        if self._mixture is None:
            raise ValueError("Ask the estimate of the whole dataset, and not that of one source.")
        sizes = [source.tokens for source in self.sources.values()]
        return dict(zip(self.sources, self._mixture.repeats(sizes, tokens), strict=True))

    @checked(tokens=FROM_0)
    def shares(self, tokens: float) -> dict[str, float]:
        """Each source's share of a run. Schedules and limits on epochs make it differ from the weight.

        Args:
            tokens: The length of the run, such as 1e10.
        """
        repeats, growths = self.repeats(tokens), self._mixture.growths if self._mixture else []
        read = [
            self.sources[name].tokens * repeats[name] * growth for name, growth in zip(repeats, growths, strict=True)
        ]
        return {name: own / (math.fsum(read) or 1) for name, own in zip(repeats, read, strict=True)}

    @checked()
    def steps(self, global_batch_size: int) -> int:
        """The optimizer steps in an epoch.

        Args:
            global_batch_size: The blocks in a step, over all ranks and accumulation.
        """
        if self._mixture and (self._mixture.epochs or 1) > 1:
            warn_once(
                f"Estimate.steps counts one epoch, and a loop over this dataset makes {self._mixture.epochs}. For the "
                "whole loop, use loader.estimate_batches(), or give PackedTrainer num_train_epochs and no max_steps."
            )
        return -(-self.blocks // global_batch_size)


class Packing(NamedTuple):
    """What one way of packing would make of an epoch."""

    blocks: int
    padding: float  # the share of positions
    cut: float  # the share of documents that lie in more than one block


@dataclass
class Findings:
    """The estimate, and the details behind it that `streampack inspect` shows."""

    estimate: Estimate
    lengths: Array  # in tokens, of the documents that were read
    packings: dict[str, Packing]
    issues: Counter[str]
    samples: list[tuple[int, Sample]]  # each with its corpus
    pairs: PairFigures | None  # for sentence pairs


def estimate(spec: StreamSpec, full: bool) -> Estimate:
    findings = examine(spec, full, lambda share: None)
    _raise_for_faults(spec, findings.samples)
    return findings.estimate


def steps_in_pass(spec: StreamSpec, found: Estimate, pass_number: int, global_batch_size: int) -> int:
    """With the dataset's `epochs` and each source's own limit. The pass must be one that ends."""
    epochs = (spec.epochs_of(source, source.groups[0], pass_number) or 0 for source in spec.sources)
    tokens = sum(own.tokens * count for own, count in zip(found.sources.values(), epochs, strict=True))
    return math.ceil(tokens * found.blocks / found.tokens / global_batch_size)


def _raise_for_faults(spec: StreamSpec, samples: list[tuple[int, Sample]]) -> None:
    """Raise what training would."""
    for index, sample in samples:
        corpus = spec.sources[index].corpus
        if sample.damage and not corpus.passes_over(sample.damage):
            raise sample.damage
        for issue in () if sample.damage else sample.faults:
            corpus.refuse_or_skip(sample.part, issue)


def examine(spec: StreamSpec, full: bool, on_progress: OnProgress) -> Findings:
    by_source = np.zeros((len(spec.sources), 6))  # as `_extrapolate` gives them
    samples: list[tuple[int, Sample]] = []
    for index, source in enumerate(spec.sources):
        check_columns(source.corpus)
        for stratum in survey(spec, index, full, lambda share: on_progress(share / len(spec.sources))):
            by_source[index] += np.append(*_extrapolate(spec, spec.encoder_of(source), stratum))
            samples += [(index, sample) for sample in stratum.samples]
        if not any(sample.sizes for owner, sample in samples if owner == index):
            _raise_for_faults(spec, samples)
            source.corpus.check_not_empty()
    if not any(sample.sizes for _, sample in samples):
        raise DataError("There is no row to estimate from. If this is a validation set, raise its share.")
    tokens, _, size = (round(total) for total in by_source.sum(axis=0)[:3])
    pieces = np.concatenate([lengths for _, sample in samples for lengths in sample.lengths])
    opens = np.concatenate([np.array(sample.opens, bool) for _, sample in samples])
    opens[:1] = True
    lengths = np.add.reduceat(pieces, np.flatnonzero(opens)) if len(pieces) else pieces
    packings = _simulate(spec, lengths, tokens, size)
    if len(examples := np.concatenate([[0], *(lengths for _, sample in samples for lengths in sample.examples)])) > 1:
        in_examples = sum(totals[0] * _share_of_examples(samples, index) for index, totals in enumerate(by_source))
        packings["concat"] = _with_examples(spec, packings["concat"], lengths, examples, in_examples, tokens, size)
    blocks, pairs, growths = packings[spec.blocks.packing].blocks, None, [1.0] * len(spec.sources)
    if not spec.stages.packer.goes_by_lengths:
        blocks, pairs, growths = _by_trial(spec, tokens)

    def estimate_of(totals: Array) -> Estimate:
        own, documents, size, untrained, filtered = (round(total) for total in totals[:5])
        targets = round((own - untrained) * spec.stages.labeler.target_share)
        error = 2 * math.sqrt(totals[5]) / max(own, 1)
        return Estimate(own, error, round(blocks * own / tokens), documents, size, targets, filtered_rows=filtered)

    weights, limits = [each.weights for each in spec.sources], [each.most_epochs for each in spec.sources]
    found = replace(
        estimate_of(by_source.sum(axis=0)),
        sources={source.name: estimate_of(totals) for source, totals in zip(spec.sources, by_source, strict=True)},
        _mixture=Mixture(spec.thresholds, weights, limits, spec.order.epochs, growths),
    )
    return Findings(
        found,
        lengths,
        packings,
        sum((sample.issues + sample.tallies for _, sample in samples), Counter()),
        samples,
        pairs,
    )


def _extrapolate(spec: StreamSpec, encoder: Encoder, stratum: Stratum) -> tuple[Array, float]:
    """Tokens, documents, bytes, untrained tokens and filtered rows, by the stored size; and the tokens' variance."""
    marks = (spec.stages.packer.special.before is not None) + (spec.stages.packer.special.after is not None)
    rows, density_variance = [], 0.0
    densities = [_densities(spec, encoder, sample) for sample in stratum.samples]
    for sample, density in zip(stratum.samples, densities, strict=True):
        size, scale = sum(sample.sizes), 1.0 if sample.is_complete else sample.weight / max(sample.stored, 1e-9)
        if len(density):
            sample.lengths = [np.rint(np.array(sample.sizes) * density.mean()).astype(np.int64) + marks]
            tokens = size * density.mean() + marks * sum(sample.opens)
            density_variance += (size * scale) ** 2 * density.var(ddof=1) / len(density)
        else:
            tokens = sum(int(lengths.sum()) for lengths in sample.lengths)
        filtered = sample.issues["filtered_rows"]
        rows.append(np.array([tokens, sum(sample.opens), size, sample.untrained, filtered, sample.stored]) * scale)
    table, count = np.array(rows), len(rows)
    sums = table.sum(axis=0)
    totals = sums[:5] * (1.0 if count == stratum.segments else stratum.weight / max(sums[5], 1e-9))
    # The samples lie in the corpus's order, so neighbours' differences show the error that is left.
    residuals = table[:, 0] - table[:, 5] * sums[0] / max(sums[5], 1e-9)
    between = (1 - count / stratum.segments) * (np.diff(residuals) ** 2).sum() / 2
    unseen = 0.0 if all(sample.is_complete for sample in stratum.samples) else (_UNSEEN_ERROR * totals[0] / 2) ** 2
    return totals, (totals[0] / max(sums[0], 1)) ** 2 * (between + density_variance) + unseen


def _densities(spec: StreamSpec, encoder: Encoder, sample: Sample) -> Array:
    """Tokens a byte, in each excerpt."""
    sizes = np.array([len(excerpt.encode()) for excerpt in sample.excerpts])
    processor = spec.stages.processor
    return (
        processor.encode(encoder, processor.prepare(sample.excerpts), sizes).tokens.lengths / sizes
        if len(sizes)
        else sizes
    )


def _simulate(
    spec: StreamSpec, lengths: Array, tokens: int, size: int, fit: Callable[..., Runs] = best_fit
) -> dict[str, Packing]:
    """Run the packers on the lengths that were seen, a window at a time."""
    packer, width = spec.stages.packer, spec.stages.packer.block_size
    # A frame's separator comes with each run, but lies between the documents when they are concatenated.
    gap, has_gap = len(packer.special.tail), packer.special.after is not None
    lengths = lengths[lengths > 0][:_MOST_SIMULATED]
    if not len(lengths):
        raise DataError(
            "The corpus gives no tokens: the tokenizer makes none of its text, or no example fits block_size."
        )
    scale = tokens / max(1, int(lengths.sum()))
    bare = lengths - gap * has_gap
    starts = starts_of(bare + gap)
    blocks = max(1, math.ceil((int((bare + gap).sum()) * scale - gap - packer.look_ahead) / packer.room))
    is_cut = starts // packer.room != (starts + bare - 1) // packer.room
    padding = max(0.0, 1 - int((bare + gap).sum()) * scale / (blocks * packer.room)) * packer.room / width
    packings = {"concat": Packing(blocks, padding, float(is_cut.mean()))}
    window = starts // max(width, spec.order.buffer_bytes * tokens // max(1, size))
    fills: dict[str, Callable[[Array, Array, int], Runs]] = {
        "best-fit": partial(fit, gap=gap),
        "none": one_a_block,
    }
    for name, fill in fills.items():
        blocks = filled = 0
        for part in np.split(bare, np.flatnonzero(np.diff(window)) + 1):
            runs = fill(starts_of(part), part, packer.room)
            count = int(runs.blocks.max(initial=-1)) + 1
            blocks, filled = blocks + count, filled + int((runs.lengths + gap).sum()) + count * len(packer.special.head)
        cut = float((bare > packer.room).mean())
        packings[name] = Packing(round(blocks * scale), 1 - filled / max(1, blocks * width), cut)
    return packings


def _share_of_examples(samples: list[tuple[int, Sample]], index: int) -> float:
    """Of a source's tokens."""
    own = [sample for owner, sample in samples if owner == index]
    tokens = sum(int(lengths.sum()) for sample in own for lengths in sample.lengths)
    return sum(int(lengths.sum()) for sample in own for lengths in sample.examples) / max(1, tokens)


def _with_examples(
    spec: StreamSpec, plain: Packing, lengths: Array, examples: Array, in_examples: float, tokens: int, size: int
) -> Packing:
    """Concatenation gives examples their blocks first, and pads only what the plain text cannot fill."""
    if not examples.any():
        return plain
    fit = best_fit if spec.order.shuffle else next_fit
    best = _simulate(spec, examples, round(in_examples), round(size * in_examples / tokens), fit)["best-fit"]
    blocks = max(best.blocks, plain.blocks)
    cut = plain.cut * (1 - np.count_nonzero(examples) / np.count_nonzero(lengths))
    room = spec.stages.packer.room
    return Packing(blocks, max(0.0, 1 - tokens / (blocks * room)), max(float(cut), float((lengths > room).mean())))


def _by_trial(spec: StreamSpec, tokens: int) -> tuple[int, PairFigures, list[float]]:
    """Where the blocks depend on more than lengths, as sentence pairs do, go by a real window."""
    window = build_window(spec, LaneId(pass_number=0, number=0, lanes=1))
    read = sum(source.tokens for source in window.stats.sources.values())
    own = [window.stats.sources[source.name].tokens for source in spec.sources]
    growths = [
        tally.tokens / count if tally.tokens else 1 for tally, count in zip(window.bookmark.after, own, strict=True)
    ]
    figures = PairFigures.of(window.plan, window.stats.dropped_tokens, read)
    return round(tokens * len(window.order) / read), figures, growths
