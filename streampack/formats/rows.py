"""Whole rows, for a processor that needs more of a row than its text."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._util.arrays import Array
from .pieces import Piece


class Row(NamedTuple):
    """A row as it was read."""

    value: Any
    is_from_table: bool = False  # a table gives every row all the keys that any row has, with None where it had none
    whole: Any = None  # the row, of which `value` is the part that `text=` chose


class WholeRow:
    """Stands in for `text=`, and asks a reader for each `Row`. `part` is the user's own `text=`, if there is one."""

    def __init__(self, part: str | Callable[[Any], Any] | None) -> None:
        self.part = part

    def __call__(self, row: Any) -> Any:
        return self.part(row) if callable(self.part) else row


class Sample(NamedTuple):
    """What a processor has made of a row: a text with the parts to train on, or tokens.

    A whole document of a token file needs none unless it has a mask. It is just `bytes`, of int32 ids, which cost far
    less to make, to collect and to join.
    """

    text: str
    edges: Sequence[int] | None = None  # where each trained part starts and ends, in characters; None for all the text
    ids: Array | None = None  # int32
    trained: Array | None = None  # for each of the ids; None for all
    is_framed: bool = True  # whether it gets a BOS and an EOS
    # If a template made the text, its control tokens are real, but for those that overlap one of these spans.
    quotes: Sequence[tuple[int, int]] | None = None
    unseeded: str | None = None  # what a `Seeded` makes of the row with the seed 0, by which its copies are known
    document_starts: Array | None = None  # for each of the ids, whether a later document of the row begins with it
    opens: bool = True  # these two say whether the ids have the start and the end of their document
    closes: bool = True


def is_whole(text: str | bytes | Sample) -> bool:
    """Whether a row is all of its document."""
    return text.opens and text.closes if isinstance(text, Sample) else not isinstance(text, Piece)


def are_ids(texts: Sequence[Any]) -> bool:
    """Whether some rows of one file are tokens already."""
    return bool(texts) and (type(texts[0]) is bytes or getattr(texts[0], "ids", None) is not None)


def id_bytes(row: bytes | Sample) -> bytes:
    """Of a row that is tokens already."""
    return row if isinstance(row, bytes) else b"" if row.ids is None else row.ids.tobytes()


def samples_among(rows: Sequence[Any]) -> dict[int, Sample]:
    """By their indices."""
    return {at: row for at, row in enumerate(rows) if type(row) is Sample} if Sample in map(type, rows) else {}


Convert = Callable[[Row, int], Any]  # from a row and its seed to a Sample, a BadRow or None


class Seeded(partial[Any]):
    """A `Convert` whose text may depend on the seed."""
