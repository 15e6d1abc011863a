"""What a state says, in a form that does not depend on its schema."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from ..blocks.spec import NO_EPOCHS, EpochCount
from ..order.bookmarks import Bookmark

_MOST_JUMPS = 500
FUNCTION = "<function>"  # a function has no stable identity; what it does shows in the windows' checksums


@dataclass(frozen=True)
class Settings:
    """The dataset's arguments that decide the batches. Isolation and extras only change how a block is presented."""

    tokenizer: str
    separators: tuple[int | None, ...]
    block_size: int
    objective: str
    objective_options: dict[str, Any]
    packing: str
    shuffle: bool
    seed: int
    epochs: int | None
    buffer_bytes: int


@dataclass(frozen=True)
class GroupRecord:
    """Parts of a source that were planned together."""

    parts: range
    plan: str | None  # a packed `FilePlan`; None for Python objects, and in a state of format 1
    count: EpochCount = NO_EPOCHS  # these two are as in `Group`
    repeats: range = range(0)


@dataclass(frozen=True)
class SourceRecord:
    """The same for one source. `on_error` is not here, since skipping is the way past the row that stopped a run."""

    name: str
    files: str  # these three describe what the user's source held when the state was saved
    digest: str
    revision: str | None
    weights: tuple[float, ...]  # in each stage of the weight schedule
    text: str
    sample_by: str
    encoding: str | None
    quoted: bool
    sequential: bool
    open_files: int | None
    groups: tuple[GroupRecord, ...]
    root: str | None = None  # the folder that the plans' names are seen from
    most_epochs: int | None = None  # these two are as in `SourceSpec`
    removed: frozenset[int] = frozenset()
    options: dict[str, Any] = field(default_factory=dict)  # the others that decide its rows, where they are given

    @property
    def is_active(self) -> bool:
        return any(self.weights)

    @property
    def needs_function(self) -> bool:
        """Whether only a program with one of the user's functions can read it."""
        return FUNCTION in (self.text, self.options.get("processor", {}).get("function"))


@dataclass(frozen=True)
class PhaseRecord:
    """The settings from one slot of a pass on. Sources keep their places in the list for the whole run."""

    settings: Settings
    sources: tuple[SourceRecord, ...]
    thresholds: tuple[int, ...] = (0,)  # of the weight schedule
    first_slot: int = 0
    gone: frozenset[int] = frozenset()  # as in `Phase`
    idle: tuple[str, ...] = ()  # the names that were listed with the weight 0

    def reads(self, source: int) -> bool:
        return source < len(self.sources) and self.sources[source].is_active


@dataclass(frozen=True, eq=False)
class RunRecord:
    """The description of a run: the phases of its current pass, and what holds for all of it."""

    rules: int
    first_parts: int  # as in `DocumentIds`
    phases: tuple[PhaseRecord, ...]


class Jump(NamedTuple):
    """A place at which a run did not go on with the next slot: the end of a pass, or a skip."""

    pass_number: int
    slot: int
    to_pass: int
    to_slot: int


class History(NamedTuple):
    """What a run has been through. It is for counting and looking back, and never decides the batches."""

    tokens: tuple[int, ...] = ()  # of each source, in earlier passes
    jumps: tuple[Jump, ...] = ()
    changed_in: int = -1  # the last pass in which the run was changed
    closes_gaps: bool = False  # whether one rank has had several lanes, and so went without filler as they ended

    def with_jump(self, jump: Jump) -> "History":
        """A run of very many passes forgets its first ones, so that its state stays small."""
        if (
            self.jumps
            and self.jumps[-1][2:] == jump[:2]
            and jump.pass_number == jump.to_pass == self.jumps[-1].pass_number
        ):
            return self._replace(jumps=(*self.jumps[:-1], self.jumps[-1]._replace(to_slot=jump.to_slot)))
        return self._replace(jumps=(*self.jumps[-_MOST_JUMPS:], jump))


NO_HISTORY = History()


@dataclass(frozen=True)
class SavedState:
    """A position, with the description of the run that it belongs to."""

    run: RunRecord
    lanes: int | None
    pass_number: int
    tokens_before: int | None
    slot: int
    worker: tuple[int, int] | None
    bookmarks: tuple[Bookmark, ...]
    history: History = NO_HISTORY


def seal(*values: Any) -> int:
    """A checksum of 48 bits, which any JSON reader keeps exactly."""
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode()) >> 16


def plain(value: Any) -> Any:
    return FUNCTION if callable(value) else value.item() if hasattr(value, "item") else value
