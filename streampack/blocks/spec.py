"""Everything that the stream is a function of."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import fsum
from typing import Any, NamedTuple

import numpy as np

from ..corpus.corpus import Corpus
from ..corpus.ids import DocumentIds
from ..errors import StreamPackError
from ..formats.reader import Reader
from ..tokenization.adapter import TokenizerAdapter
from ..tokenization.encoder import Encoder
from ..tokenization.processors.base import Processor
from .objectives.base import BlockConfig, Objective, Stages


@dataclass(frozen=True)
class OrderConfig:
    """The arguments of `PackedDataset` that say in which order the text comes."""

    shuffle: bool
    seed: int
    epochs: int | None
    buffer_bytes: int
    is_evaluation: bool = False  # whether every pass is the same as the first


class EpochCount(NamedTuple):
    """How many epochs of some files came before one pass."""

    pass_number: int = 0
    epochs: int = 0

    def before(self, pass_number: int, each_pass: int | None, most: int | None) -> "EpochCount":
        """The same for another pass. The passes between read `each_pass` epochs, or with None as many as they may."""
        each = (most or 0) if each_pass is None else each_pass
        epochs = max(0, self.epochs + (pass_number - self.pass_number) * each)
        return EpochCount(pass_number, min(epochs, most or epochs))


NO_EPOCHS = EpochCount()


@dataclass(frozen=True)
class Group:
    """Parts of a source that were planned together. Files that are added in mid-run form a group of their own."""

    parts: range  # numbered through all the sources of the run
    find: Callable[[], Corpus | None]  # called only when it is needed; None if its rows are no longer to be had
    count: EpochCount = NO_EPOCHS
    repeats: range = range(0)  # the epochs of this pass in which its rows may have come before; it begins at the first


@dataclass(frozen=True)
class SourceSpec:
    """One source of a run. One that is paused or removed stays in the list, with no weight."""

    name: str
    index: int  # in the user's list, which is what the extra `source_ids` shows; beyond its end if not listed
    weights: tuple[float, ...]  # its share of the tokens in each stage of the weight schedule
    groups: tuple[Group, ...]
    find: Callable[[], Corpus | None]  # all that the user's source holds now, as one corpus
    most_epochs: int | None = None  # in the whole run
    removed: frozenset[int] = frozenset()  # parts that count as empty
    last_phase: int | None = None  # the latest earlier one in which it had a weight
    processor: Processor[Any] | None = None  # None for plain text

    @property
    def is_active(self) -> bool:
        return any(self.weights)

    @property
    def corpus(self) -> Corpus:
        corpus = self.find()
        assert corpus is not None
        return corpus


@dataclass(frozen=True)
class Phase:
    """Where a stream's settings begin to hold in their pass, and what came before."""

    first_slot: int = 0
    earlier: tuple["StreamSpec", ...] = ()
    gone: frozenset[int] = frozenset()  # parts of earlier phases that could not be found when this one began
    removes: bool = False  # whether any file or source left the run at its start

    @property
    def number(self) -> int:
        return len(self.earlier)


@dataclass(frozen=True)
class StreamSpec:
    """The corpora, the tokenizer and the settings. It can be pickled, and gives the same stream in any process."""

    sources: tuple[SourceSpec, ...]
    thresholds: tuple[int, ...]  # the trained tokens from which each stage of the weight schedule holds
    ids: DocumentIds
    tokenizer: TokenizerAdapter
    encoder: Encoder
    objective: Objective
    stages: Stages
    blocks: BlockConfig
    order: OrderConfig
    phase: Phase = Phase()

    @property
    def active(self) -> list[SourceSpec]:
        return [source for source in self.sources if source.is_active]

    @property
    def is_finite(self) -> bool:
        """Whether a pass ever ends."""
        return self.order.epochs is not None or all(source.most_epochs for source in self.sources if source.weights[-1])

    def epochs_before(self, source: SourceSpec, group: Group, pass_number: int) -> int:
        """How often the passes before this one have read a group of an active source."""
        return group.count.before(pass_number, self.order.epochs, source.most_epochs).epochs

    def epochs_of(self, source: SourceSpec, group: Group, pass_number: int) -> int | None:
        """How often a pass reads it; None for ever."""
        if source.removed.issuperset(group.parts):
            return 0
        if source.most_epochs is None:
            return self.order.epochs
        left = source.most_epochs - self.epochs_before(source, group, pass_number)
        return min(left, self.order.epochs or left)

    def is_used_up(self, pass_number: int, tokens_before: int | None) -> bool:
        """Whether no source that the pass could read has an epoch left."""
        sources = [source for source in self.sources if any(source.weights[self.stage_at(tokens_before or 0) :])]
        return all(self.epochs_of(source, group, pass_number) == 0 for source in sources for group in source.groups)

    def tokens_in(self, slots: int) -> int:
        """The tokens in the first `slots` slots of the pass, padding included."""
        phases = [*self.phase.earlier, self]
        edges = [*(min(slots, spec.phase.first_slot) for spec in phases), slots]
        return sum(
            (end - start) * spec.blocks.block_size for spec, (start, end) in zip(phases, pairwise(edges), strict=True)
        )

    def stage_at(self, tokens: int) -> int:
        return bisect_right(self.thresholds, tokens) - 1

    def locate(self, document_id: int) -> tuple[SourceSpec, Reader, int]:
        """A document's source, the reader of its part, and its place in that part."""
        part, place = map(int, self.ids.decode(np.array(document_id)))
        for source in self.sources:
            for group in source.groups:
                if part in group.parts and (corpus := group.find()):
                    return source, corpus.reader(part - group.parts.start), place
        raise StreamPackError(f"No source of this dataset holds the document {document_id}. Was its source removed?")


def shares_of(schedules: list[dict[int, float]]) -> tuple[tuple[int, ...], list[tuple[float, ...]]]:
    """The tokens at which the mixture changes, and each source's share from each of those on."""
    stages: dict[int, list[float]] = {}
    weights = [0.0] * len(schedules)
    for tokens in sorted({tokens for schedule in schedules for tokens in schedule}):
        weights = [schedule.get(tokens, weight) for schedule, weight in zip(schedules, weights, strict=True)]
        if not any(weights):
            raise ValueError(f"From {tokens:,} tokens on, every source has the weight 0. Give one a weight above it.")
        shares = [float(f"{weight / fsum(weights):.12g}") for weight in weights]
        if [shares] != list(stages.values())[-1:]:
            stages[tokens] = shares
    return tuple(stages), list(zip(*stages.values(), strict=True))
