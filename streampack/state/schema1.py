"""Reading a state of format 1. This format is released, so nothing here may change its meaning."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..stream.bookmarks import Bookmark, Cursor, SegmentCursor
from .records import SavedState, Settings, SourceRecord, seal

VERSION = 1
SEALED_KEYS = ("version", "pass", "slot", "lanes", "worker", "settings", "sources")
SETTING_KEYS = ("tokenizer", "separators", "block_size", "packing", "shuffle", "seed", "epochs", "buffer_bytes")
SOURCE_KEYS = (
    *("name", "files", "digest", "revision", "weight"),
    *("text", "sample_by", "encoding", "quoted", "sequential", "open_files"),
)


def is_intact(state: Mapping[str, Any]) -> bool:
    return state["seal"] == seal([state[key] for key in SEALED_KEYS]) and all(
        mark[-1] == seal(state["pass"], state["lanes"], mark[:-1]) for mark in state["bookmarks"]
    )


def read(state: Mapping[str, Any]) -> SavedState:
    objective, *options = state["settings"]["objective"]
    settings = {key: state["settings"][key] for key in SETTING_KEYS}
    rows = zip(*(state["sources"][key] for key in SOURCE_KEYS), strict=True)
    return SavedState(
        Settings(objective=objective, objective_options=dict(options), rules=1, **settings),
        [SourceRecord(**dict(zip(SOURCE_KEYS, row, strict=True))) for row in rows],
        state["lanes"],
        state["pass"],
        state["slot"],
        state["worker"] and tuple(state["worker"]),
        tuple(read_bookmark(mark[:-1]) for mark in state["bookmarks"]),
    )


def read_bookmark(integers: Sequence[int]) -> Bookmark:
    lane, window, first_block, leftover, checksum, *rest = integers
    cursors = []
    while rest:
        epoch, opened, tokens, size, count, *rest = rest
        open = tuple(SegmentCursor(*rest[at : at + 2]) for at in range(0, 2 * count, 2))
        cursors.append(Cursor(epoch, opened, tokens, size, open))
        rest = rest[2 * count :]
    return Bookmark(lane, window, first_block, leftover, checksum, tuple(cursors))
