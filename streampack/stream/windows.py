"""A lane as a sequence of windows, from its start or from a bookmark."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from ..arrays import Array
from ..errors import StateError
from ..packing.layout import Layout
from ..packing.table import NO_CARRY
from ..randomness import key_of, ordering
from ..threads import report
from .bookmarks import Bookmark, Cursor
from .definition import Stream
from .mixing import Mixer, Workers
from .stats import Stats


@dataclass
class Window:
    bookmark: Bookmark
    layout: Layout
    order: Array  # the layout's blocks, shuffled
    stats: Stats
    is_last: bool

    @property
    def end(self) -> int:
        return self.bookmark.first_block + len(self.order)


def windows(
    stream: Stream, pass_number: int, lane: int, lanes: int, start: Bookmark | None, workers: Workers
) -> Iterator[Window]:
    recipe = stream.recipe

    def key(purpose: str, window: int) -> int:
        return key_of(stream.order.seed, purpose, pass_number, lane, window)

    def shuffling(purpose: str, window: int) -> int | None:
        return key(purpose, window) if stream.order.shuffle else None

    number, first_block = (start.window, start.first_block) if start else (0, 0)
    cursors = start.cursors if start else (Cursor(),) * len(stream.corpora)
    mixer = Mixer(stream, pass_number, (lane, lanes), cursors, workers)
    carry = NO_CARRY
    if start and start.leftover:
        carry = recipe.line_up(mixer.read_window()[0], shuffling("documents", number - 1)).leftover(start.leftover)

    while True:
        own_cursors = mixer.cursors
        documents, stats = mixer.read_window()
        report("packing")
        if number == 0 and len(documents):
            recipe.check_first(documents)
        table = recipe.line_up(documents, shuffling("documents", number), carry)
        checksum = xxhash.xxh3_64_intdigest(table.columns["ids"][: table.size].astype("<i4", copy=False).data) >> 16
        bookmark = Bookmark(lane, number, first_block, len(carry), checksum, cursors if len(carry) else own_cursors)
        if start and number == start.window and bookmark != start:
            raise StateError(
                "The data changed since this state was saved: the files have the same names and sizes, but the text "
                f"around the saved position (lane {lane}, window {number}) gives other tokens. A file was edited, "
                "a function given as text= or as the source now returns something else, other rows are skipped as bad, "
                "or the tokenizer behaves differently."
            )
        layout, leftover, stats.dropped_tokens = recipe.pack(table, documents, key("pairs", number), mixer.is_done)
        order = ordering(shuffling("blocks", number), len(layout))
        if mixer.is_done and stream.shape.packing == "concat":
            order = order[np.argsort(order == len(order) - 1, kind="stable")]  # the padded block stays last
        carry, cursors = table.leftover(leftover), own_cursors
        number, first_block = number + 1, first_block + len(order)
        window = [Window(bookmark, layout, order, stats, mixer.is_done)]
        del documents, table, layout  # while suspended, this must keep no window alive
        yield window.pop()
        if mixer.is_done:
            return
