"""A piece of a long document."""

import re
from itertools import accumulate, pairwise
from typing import Protocol

_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(str):
    """Some text from a long document, after `lead` characters of what precedes it there.

    The lead is tokenized along and then dropped, so that the tokenizer does not take the piece for the start
    of a text and add a space. The first piece of a document has none.
    """

    lead: int
    is_last: bool
    is_exact: bool  # whether the cut before it is known to change no token
    number: int  # of the pieces of its file, how many come before it
    pieces: int = 1  # how many of those it spans
    cuts: tuple[int, ...] = ()  # where in its text, after the lead, each but the first of them begins

    @classmethod
    def of(cls, lead: str, text: str, is_last: bool, is_exact: bool, number: int = 0) -> "Piece":
        piece = cls(lead + text)
        piece.lead, piece.is_last, piece.is_exact, piece.number = len(lead), is_last, is_exact, number
        return piece

    def parts(self) -> list[str]:
        """The texts that it was joined from."""
        edges = [0, *self.cuts, len(self) - self.lead]
        return [self[self.lead + start : self.lead + end] for start, end in pairwise(edges)]

    def with_parts(self, parts: list[str]) -> "Piece":
        piece = self.with_text("".join([self[: self.lead], *parts]))
        piece.cuts = tuple(accumulate(map(len, parts[:-1])))
        return piece

    def with_text(self, text: str) -> "Piece":
        piece = Piece(text)
        vars(piece).update(vars(self))
        return piece


class Cutter(Protocol):
    """Knows where a long text can be cut without changing its tokens."""

    context: int  # the characters that it needs on either side of a cut

    def find(self, text: str, start: int) -> tuple[int, bool]:
        """The first good cut from `start` on, and whether it is exact."""


def lead_of(text: str) -> int:
    return text.lead if isinstance(text, Piece) else 0


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which no tokenizer accepts, with U+FFFD."""
    repaired = _SURROGATE.sub("\ufffd", text)
    return text.with_text(repaired) if isinstance(text, Piece) else repaired
