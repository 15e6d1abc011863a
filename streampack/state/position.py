"""A place in a stream."""

from dataclasses import dataclass

from ..stream.bookmarks import Bookmark
from ..stream.spec import StreamSpec


@dataclass(frozen=True, eq=False)
class Position:
    """A pass and a slot in it. The bookmarks only make it quicker to get there."""

    spec: StreamSpec
    lanes: int | None = None  # None until the first start, unless the user chose
    pass_number: int = 0
    slot: int = 0
    worker: tuple[int, int] | None = None  # index and count, if this is one DataLoader worker's position
    bookmarks: tuple[Bookmark, ...] = ()

    def start_of(self, pass_number: int) -> "Position":
        return Position(self.spec, self.lanes, pass_number)
