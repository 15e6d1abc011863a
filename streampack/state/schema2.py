"""Writing and reading a state of format 2."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..stream.bookmarks import Bookmark, Cursor, SegmentCursor
from . import schema1
from .records import SavedState, seal
from .schema1 import SEALED_KEYS, SETTING_KEYS, SOURCE_KEYS

VERSION = 2


def is_intact(state: Mapping[str, Any]) -> bool:
    checksum, more = state["seal"]
    return checksum == seal([state[key] for key in SEALED_KEYS], more) and all(
        mark[-1] == seal(state["pass"], state["lanes"], mark[:-1]) for mark in state["bookmarks"]
    )


def read(state: Mapping[str, Any]) -> SavedState:
    saved = schema1.read({**state, "bookmarks": []})
    bookmarks = tuple(read_bookmark(mark[:-1]) for mark in state["bookmarks"])
    return replace(saved, settings=replace(saved.settings, **json.loads(state["seal"][1])), bookmarks=bookmarks)


def write(saved: SavedState) -> dict[str, Any]:
    settings = {key: getattr(saved.settings, key) for key in SETTING_KEYS}
    settings["objective"] = [saved.settings.objective, *map(list, saved.settings.objective_options.items())]
    state: dict[str, Any] = {
        "version": VERSION,
        "pass": saved.pass_number,
        "slot": saved.slot,
        "lanes": saved.lanes,
        "worker": saved.worker and list(saved.worker),
        "settings": settings,
        "sources": {key: [getattr(source, key) for source in saved.sources] for key in SOURCE_KEYS},
    }
    more = json.dumps({"rules": saved.settings.rules})
    state["seal"] = [seal([state[key] for key in SEALED_KEYS], more), more]
    marks = map(write_bookmark, saved.bookmarks)
    state["bookmarks"] = [[*mark, seal(saved.pass_number, saved.lanes, mark)] for mark in marks]
    return state


def read_bookmark(integers: Sequence[int]) -> Bookmark:
    lane, window, first_block, leftover, checksum, *rest = integers
    cursors = []
    while rest:
        epoch, opened, tokens, size, count, *rest = rest
        open = tuple(SegmentCursor(*rest[at : at + 3]) for at in range(0, 3 * count, 3))
        cursors.append(Cursor(epoch, opened, tokens, size, open))
        rest = rest[3 * count :]
    return Bookmark(lane, window, first_block, leftover, checksum, tuple(cursors))


def write_bookmark(bookmark: Bookmark) -> list[int]:
    integers = [bookmark.lane, bookmark.window, bookmark.first_block, bookmark.leftover, bookmark.checksum]
    for cursor in bookmark.cursors:
        integers += [cursor.epoch, cursor.opened, cursor.tokens, cursor.bytes, len(cursor.open)]
        integers += [number for segment in cursor.open for number in segment]
    return integers
