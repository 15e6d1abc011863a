"""What a run would be like, going by an estimate: how often its sources repeat, its filler and its memory."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._util.randomness import key_of
from ..blocks.spec import StreamSpec
from ..corpus.corpus import Corpus
from ..order.schedule import Strides, open_files
from ..order.tracks import deal
from .survey import Sample

# These are fitted to benchmarks/predictions.py.
_LEAST_ENGINE_BYTES, _ENGINE_BYTES_A_WORD = 170e6, 3000  # of a fast engine, for each entry of the vocabulary
_BYTES_A_TOKEN = 11  # two windows of ids, and the copies made while the next is built
_OPEN_BYTES = {"parquet": 14e6, "compressed": 1.3e6, "other": 0.6e6}


class Mixture(NamedTuple):
    """The shares and the limits of a dataset's sources."""

    thresholds: tuple[int, ...]
    weights: list[tuple[float, ...]]  # of each source, in each stage
    most_epochs: list[int | None]  # of each, in the whole run
    epochs: int | None  # in one pass
    growths: list[float]  # of each: its tokens in the blocks for each one read, as sentence pairs repeat some

    def repeats(self, sizes: list[int], tokens: float) -> list[float]:
        """A source that has reached its limit drops out, and the others share what is left."""
        size, read = np.maximum(sizes, 1) * self.growths, np.zeros(len(sizes))
        most, passes = np.array([most or math.inf for most in self.most_epochs]), 1
        for stage, (start, end) in enumerate(pairwise([*self.thresholds, math.inf])):
            weights, left = np.array([own[stage] for own in self.weights]), min(end, tokens) - start
            while left > 0.5 and (weights * (read < most)).any():
                limits = np.minimum(most, passes * (self.epochs or math.inf))
                if not (live := weights * (read < limits)).any():
                    passes += 1
                    continue
                rates = live / live.sum() / size
                until_a_limit = ((limits - read)[live > 0] / rates[live > 0]).min()
                read += rates * min(left, until_a_limit)
                read, left = np.where(read > limits - 1e-9, limits, read), left - min(left, until_a_limit)
        return list(read.tolist())


def filler_share(spec: StreamSpec, samples: list[tuple[int, Sample]], ranks: int) -> float:
    """Of the blocks in a pass of one epoch. The files are dealt to the ranks as training deals them."""
    tokens = np.zeros(ranks)
    for number, source in enumerate(spec.sources):
        corpus, own = source.corpus, [sample for owner, sample in samples if owner == number and sample.stored]
        densities = _densities(corpus, own)
        key = key_of(key_of(spec.order.seed, "segments", 0, number), 0)
        for lane in range(ranks) if corpus.strata else ():
            for pieces in deal(corpus, key, lane, ranks, Strides.of(corpus, ranks)):
                tokens[lane] += (pieces[:, 3] * densities[corpus.find(pieces[:, 0])[0]]).sum()
        tokens += 0 if corpus.strata else corpus.total_weight * densities.mean() / ranks
    blocks = np.ceil(tokens / spec.stages.packer.room)
    return float(1 - blocks.mean() / max(1, blocks.max()))


def _densities(corpus: Corpus, samples: list[Sample]) -> np.ndarray:
    """The tokens for each unit of weight, in each part. One that was not sampled is like the nearest that was."""
    totals: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for sample in samples:
        totals[sample.part][0] += sum(int(lengths.sum()) for lengths in sample.lengths)
        totals[sample.part][1] += sample.weight if sample.is_complete else sample.stored
    parts = sorted(totals)
    known = np.array([totals[part][0] / totals[part][1] for part in parts])
    return np.asarray(known[np.minimum(np.searchsorted(parts, np.arange(len(corpus.counts))), len(parts) - 1)])


def memory_bytes(spec: StreamSpec, tokens: int, text_bytes: int, ranks: int) -> int:
    """About what the loader adds to one rank's memory."""
    window = min(spec.order.buffer_bytes, text_bytes / ranks)
    engine = max(_LEAST_ENGINE_BYTES, _ENGINE_BYTES_A_WORD * len(spec.tokenizer.tokens) * spec.encoder.is_fast)
    total = engine + window * _BYTES_A_TOKEN * tokens / max(1, text_bytes)
    for source in spec.sources:
        corpus, kind = source.corpus, source.corpus.kinds()[0]
        wanted = corpus.source.open_files or open_files(ranks, max(source.weights))
        each = next((size for name, size in _OPEN_BYTES.items() if name in kind), _OPEN_BYTES["other"])
        total += min(wanted, -(-corpus.segments // ranks)) * min(each, 8 * corpus.segment_weight)
    return round(total)
