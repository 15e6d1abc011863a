"""A place in a run."""

from dataclasses import dataclass

from ..order.bookmarks import Bookmark
from .records import NO_HISTORY, History
from .run import Run


@dataclass(frozen=True, eq=False)
class Position:
    """A pass and a slot in it. The bookmarks only make it quicker to get there."""

    run: Run
    lanes: int | None = None  # None until the first start, unless the user chose
    pass_number: int = 0
    slot: int = 0
    worker: tuple[int, int] | None = None  # index and count, if this is one DataLoader worker's position
    bookmarks: tuple[Bookmark, ...] = ()
    tokens_before: int | None = 0  # trained in earlier passes over all ranks, if that is known
    history: History = NO_HISTORY

    def start_of(self, pass_number: int, tokens_in_pass: int | None = None) -> "Position":
        """`tokens_in_pass` is the length of this pass, if it has ended and the next one is meant."""
        tokens = self.tokens_before if pass_number == self.pass_number else None if pass_number else 0
        if tokens_in_pass is not None and self.tokens_before is not None:
            tokens = self.tokens_before + tokens_in_pass
        return Position(self.run.in_another_pass(), self.lanes, pass_number, tokens_before=tokens, history=self.history)
