"""What a state says. These records are format 3: `codec` saves them as they are, with the names of their fields."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..blocks.spec import NO_EPOCHS, EpochCount
from ..corpus.drift import Drift
from ..formats.filters import Saved
from ..formats.options import Portion, Side
from ..order.bookmarks import Bookmark
from ..order.phases import Stretch

_MOST_JUMPS = 500
FUNCTION = "<function>"  # a function has no stable identity; what it does shows in the windows' checksums


class Settings(Struct, frozen=True):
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
    side: Side | None  # of a split, with the rule that says which rows are held out
    base_tokenizer: str | None = None  # a digest that leaves out the added tokens; None in formats 1 and 2
    stop: int | None = None  # as in `SpecialTokens`


class GroupRecord(Struct, frozen=True):
    """Parts of a source that were planned together."""

    first_part: int
    part_count: int
    plan: str | None = None  # a packed `FilePlan`; None for Python objects, and in a state of format 1
    count: EpochCount = NO_EPOCHS  # these three are as in `Group`
    repeats: tuple[int, int] = (0, 0)
    rotation: int | None = None
    fingerprints: tuple[str, ...] = ()  # of its files' content, as in storage/fingerprints.py
    drift: Drift | None = None  # None while a pass from format 1 or 2 lasts, whose tracks keep their order

    @property
    def parts(self) -> range:
        return range(self.first_part, self.first_part + self.part_count)


class RowOptions(Struct, frozen=True, omit_defaults=True):
    """The options of a `Source` that decide its rows. `on_error` is not here: it is the way past a bad row."""

    text: str
    sample_by: str
    encoding: str | None = None
    sequential: bool = False
    open_files: int | None = None
    delimiter: str | bool | None = None
    join_rows: str | int | None = None
    field: str | None = None
    csv_options: dict[str, Any] | None = None
    max_characters: int | None = None
    format: str | None = None  # these three choose the members of an archive
    split: str | None = None
    exclude: list[str] | None = None
    filters: Saved | None = None  # they can change, since a cursor also counts the rows that they leave out
    dtype: str | None = None


class SourceRecord(Struct, frozen=True):
    """One source of a run."""

    name: str
    files: str  # these three describe what the user's source held when the state was saved
    digest: str
    revision: str | None
    weights: tuple[float, ...]  # in each step of the weight schedule
    options: RowOptions
    groups: tuple[GroupRecord, ...]
    root: str | None = None  # the folder that the plans' names are seen from
    most_epochs: int | None = None  # these two are as in `SourceSpec`
    removed: frozenset[int] = frozenset()
    processor: dict[str, Any] | None = None  # its name and its options
    facts: dict[str, str] = {}  # what else the processor's tokens depend on
    parses: bool = False  # as in `SourceSpec`
    portion: Portion | None = None  # that a split holds out

    @property
    def is_active(self) -> bool:
        return any(self.weights)

    @property
    def needs_function(self) -> bool:
        """Whether only a program with one of the user's functions can read it."""
        return FUNCTION in (self.options.text, (self.processor or {}).get("function"))


class SpecRecord(Struct, frozen=True):
    """What the user asked for, from one slot of a pass on. Sources keep their places in the list for the whole run."""

    settings: Settings
    sources: tuple[SourceRecord, ...]
    thresholds: tuple[int, ...] = (0,)  # these three are as in `StreamSpec`
    first_slot: int = 0
    gone: frozenset[int] = frozenset()
    idle: tuple[str, ...] = ()  # the names that were listed with the weight 0
    idle_digests: dict[str, str] = {}  # of those among them whose held-out rows training has to know

    def reads(self, source: int) -> bool:
        return source < len(self.sources) and self.sources[source].is_active


Weights = dict[str, tuple[tuple[int, float], ...]]  # by each source's name, the steps of its schedule


class LiveValues(Struct, frozen=True, omit_defaults=True):
    """What `PackedLoader.change` has set, and what the script has in its place."""

    block_size: int | None = None
    scripts_block_size: int | None = None
    weights: Weights = {}
    scripts_weights: Weights = {}


class RunRecord(Struct, frozen=True, omit_defaults=True, eq=False, weakref=True):
    """The description of a run: a spec for the start of its present pass, and one for each change since."""

    first_parts: int  # as in `DocumentIds`
    specs: tuple[SpecRecord, ...]
    foreign_slots: int = 0  # as in `StreamSpec`
    unspread_slots: int = 0  # specs that begin before this slot do not spread their blocks, as format 2 did not
    balanced: dict[str, float] = {}  # as in `Request`
    folds: tuple[tuple[Stretch, ...], ...] = ()  # for each of the first specs, the old ones that it stands for
    live: LiveValues | None = None


class Jump(Struct, frozen=True):
    """A place at which a run did not go on with the next slot: the end of a pass, or a skip.

    Its slots are counted without the gaps that were passed over.
    """

    pass_number: int
    slot: int
    to_pass: int
    to_slot: int


class History(Struct, frozen=True, omit_defaults=True):
    """What a run has been through. It is for counting and looking back, and never decides a step's blocks."""

    tokens: tuple[int, ...] = ()  # of each source, in earlier passes
    jumps: tuple[Jump, ...] = ()
    changed_in: int = -1  # the last pass in which the run was changed
    # A gap is a slot of a lane that has ended. Steps pass over gaps, except on ranks that cannot reach each other.
    gaps: int = 0  # that this pass has passed over
    closes_gaps: bool = False  # these two say whether any job has done the one, and whether any has done the other
    keeps_gaps: bool = False
    # DataLoader workers stop at different slots, so those of a run that began with `Deal.in_turn` have to stay with it.
    workers_take_turns: bool = False

    def with_jump(self, jump: Jump) -> "History":
        """Skips in a row are joined, and a run of very many passes forgets its first ones, so the state stays small."""
        jumps = self.jumps[-_MOST_JUMPS:]
        if (
            jumps
            and jump.pass_number == jump.to_pass
            and jumps[-1] == replace(jump, slot=jumps[-1].slot, to_slot=jump.slot)
        ):
            jumps, jump = jumps[:-1], replace(jump, slot=jumps[-1].slot)
        return replace(self, jumps=(*jumps, jump))


NO_HISTORY = History()


class SavedState(Struct, frozen=True):
    """A position, with the description of the run that it belongs to."""

    run: RunRecord
    lanes: int | None
    pass_number: int
    tokens_before: int | None
    slot: int
    worker: tuple[int, int] | None
    bookmarks: tuple[Bookmark, ...]
    history: History
    release: str  # that saved it, as `codec.this_release` names it; "0.1" also for a run from 0.1 that 0.2 saved

    @property
    def shares_lanes(self) -> bool:
        """Whether it is of DataLoader workers that each stand at another place in the same lane."""
        return bool(self.worker and self.slot and (self.lanes or 0) % self.worker[1])


def plain(value: Any) -> Any:
    return FUNCTION if callable(value) else value.item() if hasattr(value, "item") else value
