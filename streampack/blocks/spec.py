"""Everything that the stream is a function of."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from ..corpus.copies import HeldOutTexts
from ..corpus.corpus import Corpus
from ..corpus.drift import Drift
from ..corpus.ids import DocumentIds
from ..corpus.resources import Resources
from ..errors import StreamPackError
from ..formats.filters import Saved
from ..formats.reader import Reader
from ..order.bookmarks import LaneId
from ..order.phases import Phase, Stretch, WeightSchedule, phases_of, tokens_in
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
    is_sample: bool = False  # of a run that is under way, whose settings it is too small to judge


class EpochCount(Struct, frozen=True):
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
    rotation: int | None = None  # if this pass must read it by a plain `Rotation`: how many segments take turns
    drift: Drift | None = None  # that a state has for it; in a new run its corpus is asked
    is_of_old_pass: bool = False  # whether this pass began with release 0.1 or 0.2, whose order its tracks must keep


@dataclass(frozen=True)
class SourceSpec:
    """One source of a run. One that is paused or removed stays in the list, with no weight."""

    name: str
    index: int  # in the user's list, which is what the extra `source_ids` shows; beyond its end if not listed
    weights: tuple[float, ...]  # its share of the tokens in each step of the weight schedule
    groups: tuple[Group, ...]
    find: Callable[[], Corpus | None]  # all that the user's source holds now, as one corpus
    most_epochs: int | None = None  # in the whole run
    removed: frozenset[int] = frozenset()  # parts that count as empty
    processor: Processor[Any] | None = None  # None for plain text
    parses: bool = False  # whether the name of a control token in its text stands for that token
    filters: Saved | None = None  # those of its groups' corpora

    @property
    def is_active(self) -> bool:
        return any(self.weights)

    @property
    def corpus(self) -> Corpus:
        corpus = self.find()
        assert corpus is not None
        return corpus


@dataclass(frozen=True)
class StreamSpec:
    """The corpora, the tokenizer and the settings. It can be pickled, and gives the same stream in any process."""

    sources: tuple[SourceSpec, ...]
    thresholds: tuple[int, ...]  # the trained tokens from which each step of the weight schedule holds
    ids: DocumentIds
    tokenizer: TokenizerAdapter
    encoder: Encoder
    objective: Objective
    stages: Stages
    blocks: BlockConfig
    order: OrderConfig
    first_slot: int = 0  # from which it holds in its pass
    earlier: tuple["StreamSpec", ...] = ()  # what held before each change of the run in this pass
    gone: frozenset[int] = frozenset()  # parts of those that could not be found at the change to this one
    foreign_slots: int = 0  # the pass's first slots, if a release made them whose windows differ from ours
    held_out: HeldOutTexts | None = None  # on the training side of a split: the texts whose copies are left out
    fold: tuple[Stretch, ...] = ()  # if it stands for many old specs, as `state.folding` describes
    may_spread: bool = True  # False for the rest of a pass whose earlier blocks were merely shuffled
    _resized: dict[int, "StreamSpec"] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def so_far(self) -> tuple["StreamSpec", ...]:
        return (*self.earlier, self)

    @property
    def spreads(self) -> bool:
        """Whether its blocks come in the order that `blocks.spreading` describes."""
        return self.order.shuffle and self.may_spread

    @property
    def removes(self) -> bool:
        """Whether any file or source left the run at the change to it."""
        pairs = zip(self.earlier[-1].sources if self.earlier else (), self.sources, strict=False)
        return any(old.removed != new.removed or old.is_active > new.is_active for old, new in pairs)

    def phases(self, tokens_before: int | None) -> list[Phase]:
        schedules = [
            WeightSchedule(
                spec.first_slot, spec.blocks.block_size, spec.thresholds, [s.weights for s in spec.sources], spec.fold
            )
            for spec in self.so_far
        ]
        return phases_of(schedules, tokens_before)

    def with_block_size(self, size: int) -> "StreamSpec":
        """One of the specs that were folded into this one."""
        if size != self.blocks.block_size and size not in self._resized:
            blocks = replace(self.blocks, block_size=size)
            stages = self.stages._replace(packer=self.objective.stages(self.tokenizer, blocks).packer)
            self._resized[size] = replace(self, blocks=blocks, stages=stages)
        return self._resized.get(size, self)

    @property
    def active(self) -> list[SourceSpec]:
        return [source for source in self.sources if source.is_active]

    @property
    def is_finite(self) -> bool:
        """Whether a pass ever ends."""
        return self.order.epochs is not None or all(source.most_epochs for source in self.sources if source.weights[-1])

    def encoder_of(self, source: SourceSpec) -> Encoder:
        return self.encoder.parsing if source.parses else self.encoder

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
        step = bisect_right(self.thresholds, tokens_before or 0) - 1
        sources = [source for source in self.sources if any(source.weights[step:])]
        return all(self.epochs_of(source, group, pass_number) == 0 for source in sources for group in source.groups)

    def tokens_in(self, slots: int) -> int:
        """The tokens in the first `slots` slots of the pass, padding included."""
        folds = (spec.fold or [Stretch(spec.first_slot, spec.blocks.block_size, 1)] for spec in self.so_far)
        return tokens_in([stretch for fold in folds for stretch in fold], slots)

    def locate(self, document_id: int) -> tuple[SourceSpec, Reader, int]:
        """A document's source, the reader of its part, and its place in that part."""
        part, place = map(int, self.ids.decode(np.array(document_id)))
        for source in self.sources:
            for group in source.groups:
                if part in group.parts and (corpus := group.find()):
                    return source, corpus.reader(part - group.parts.start), place
        raise StreamPackError(f"No source of this dataset holds the document {document_id}. Was its source removed?")


class LanePhase(NamedTuple):
    """One lane in one phase."""

    lane: LaneId
    specs: tuple[StreamSpec, ...]  # these two are all those of the pass
    phases: list[Phase]
    number: int
    resources: Resources
    gone: frozenset[int]  # parts that must not be touched, as a later change found them missing

    @property
    def spec(self) -> StreamSpec:
        return self.spec_of(self.number)

    @property
    def weights(self) -> tuple[float, ...]:
        return self.phases[self.number].weights

    @property
    def is_last(self) -> bool:
        return self.number + 1 == len(self.phases)

    def spec_of(self, phase: int) -> StreamSpec:
        return self.specs[self.phases[phase].schedule].with_block_size(self.phases[phase].block_size)
