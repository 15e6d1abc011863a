"""How to read a source's rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from ..storage.content import ReadSizes
from .filters import Filter
from .pieces import Cutter
from .rows import Convert, WholeRow

PIECE_BYTES, BOOK_BYTES = 64 << 10, 4 << 20

Text = str | Callable[[Any], str | None]


class Stripes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one kind of file holds out its share, in stored bytes."""

    least: int  # the smallest stripe: about a quarter of the least that the format's reader reads
    spacing: int | None = 0  # there is at most one stripe for so many held-out bytes; None means one in all


class SplitRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which rows a share holds out. A run keeps it in its state, and corpus/held_out.py applies it.

    The defaults are the values of release 0.2, whose states have no rule, so they never change. For new runs to choose
    otherwise, give them other values.
    """

    key: str = "held out"  # hashed with a file's name and size, to place its stripes
    stripe_unit: int = 4 << 10  # a file that holds out n of these has at most sqrt(n) stripes
    lines: Stripes = Stripes(4 << 10)  # a plain file that can be entered at any line or delimiter
    by_stories: bool = False  # whether a file of stories holds out whole stories, and not pieces or lines
    running_text: Stripes = Stripes(96 << 10)  # a plain text file that is one document
    json: Stripes = Stripes(80 << 10, 256 << 10)  # a plain .json file may be one array, which takes a look to tell
    parquet: Stripes = Stripes(16 << 10, 256 << 10)
    parquet_divisor: int = 4096  # a large Parquet file's smallest stripe is its size divided by this,
    parquet_cap: int = 512 << 10  # up to this
    compressed: Stripes = Stripes(16 << 10, None)
    sequential: Stripes = Stripes(32 << 10, None)  # any other file that can only be read from its start
    # How far a row lies into such a file, compressed or not, is measured by reading the file in these sizes. With None,
    # it is measured by the sizes of the rows before it.
    reads: ReadSizes | None = ReadSizes(
        plain=128 << 10,
        packed_steps=64,
        least_packed=4 << 10,
        most_packed=64 << 10,
        least_unpacked=64 << 10,
        most_unpacked=256 << 10,
        most_unpacked_bzip2=2 << 20,
    )


NEW_RULE = SplitRule(reads=None, by_stories=True)


class Portion(msgspec.Struct, frozen=True, omit_defaults=True):
    """How much one source holds out. It is found when the source is first split, and the run keeps it in its state."""

    share: float
    scale: float = 1  # of the rule's least stripes
    unsized_rows: int | None = None  # a part of unknown size holds out only among so many first rows
    parts: frozenset[int] | None = None  # the keys of the only parts that hold out any
    row: tuple[int, int] | None = None  # the key of a part, and the place of the one row that it holds out


@dataclass(frozen=True)
class Side:
    """One of the two sides of `PackedDataset.split`."""

    share: float | dict[str, float]  # the user's `validation`, so from 1 on a number of tokens
    is_held_out: bool
    rule: SplitRule = SplitRule()  # noqa: RUF009 - it is frozen
    left_out: tuple[str, ...] = ()  # the sources that release 0.2 left out of the held-out side, for their weight of 0
    portion: Portion | None = None  # of the source whose options these are; a run from release 0.2 has only its share

    def is_like(self, other: "Side") -> bool:
        """Whether the user has asked for the same. Sources may have come or gone since."""
        ours, theirs = self.share, other.share
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return all(ours[name] == theirs[name] for name in ours.keys() & theirs)
        return ours == theirs

    def describe(self) -> str:
        share = self.share
        return f"validation={share}" if isinstance(share, dict) or share < 1 else f"validation={share:_.0f}"


class TextPlan(NamedTuple):
    """How text files become rows. It is part of a run's plan, and the defaults are those of a plan that has none."""

    passage_bytes: int = 0  # a power of two; 0 leaves the pieces apart
    book_bytes: int = 0  # a file up to this size is a *book*, whose passages have at least BOOK_BYTES
    by_stories: bool = False  # whether a file of stories is read story by story, and not in pieces or lines

    @classmethod
    def of(cls, block_size: int, by_stories: bool) -> "TextPlan":
        """Cuts that are some 16 blocks apart cost little context, and let a huge file be shuffled well."""
        return cls(min(max(PIECE_BYTES, 1 << (64 * block_size - 1).bit_length()), 16 << 20), BOOK_BYTES, by_stories)

    def for_corpus(self, size: int) -> "TextPlan":
        """A file that is much of its corpus must feed several lanes."""
        return self._replace(book_bytes=min(self.book_bytes, size // 8))

    def passage_bytes_in(self, size: int) -> int:
        return max(PIECE_BYTES, self.passage_bytes, BOOK_BYTES * (0 < size <= self.book_bytes))


class TokenRules(NamedTuple):
    """What the reader of a token file must know of the tokenizer and the objective."""

    dtype: str | None = None  # as in `Source`
    vocabulary: Callable[[], int] = int  # gives its size, which takes a while to find
    starts: tuple[int, ...] = ()  # the ids that begin a document,
    ends: tuple[int, ...] = ()  # those that end one,
    blanks: tuple[int, ...] = ()  # and those that are no document by themselves
    takes_masks: bool = False
    needs_text: bool = False  # whether the objective or the extras cannot do with ids


@dataclass(frozen=True)
class ReadOptions:
    """The options of a `Source` that readers need, with the dataset's defaults filled in."""

    text: Text
    sample_by: str
    encoding: str | None
    delimiter: str | Literal[False] | None
    field: str | None
    csv_options: Mapping[str, Any]
    max_row_bytes: int
    cutter: Cutter
    end_marker: str  # the text of the token that ends a document
    text_plan: TextPlan
    convert: Convert | None = None  # of a processor that takes whole rows
    side: Side | None = None
    filter: Filter | None = None
    tokens: TokenRules = TokenRules()  # noqa: RUF009 - it is frozen
    sources: int = 1  # in the dataset; they share the time that may be spent before the first batch

    @property
    def given_text(self) -> Text:
        """As the user gave it. It is "" where a processor takes the whole row."""
        return (self.text.part or "") if isinstance(self.text, WholeRow) else self.text
