"""The keys of a state of format 1. This format is released, so nothing here may change its meaning.

The keys are always the same and lists hold no dicts, because torch.distributed.checkpoint loads into the keys
of a fresh state. It may also take each key from another rank, so each bookmark has a seal of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..stream.bookmarks import Bookmark, Cursor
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
        Settings(objective=objective, objective_options=dict(options), **settings),
        [SourceRecord(**dict(zip(SOURCE_KEYS, row, strict=True))) for row in rows],
        state["lanes"],
        state["pass"],
        state["slot"],
        state["worker"] and tuple(state["worker"]),
        tuple(read_bookmark(mark[:-1]) for mark in state["bookmarks"]),
    )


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
    state["seal"] = seal([state[key] for key in SEALED_KEYS])
    marks = map(write_bookmark, saved.bookmarks)
    state["bookmarks"] = [[*mark, seal(saved.pass_number, saved.lanes, mark)] for mark in marks]
    return state


def read_bookmark(integers: Sequence[int]) -> Bookmark:
    lane, window, first_block, leftover, checksum, *rest = integers
    cursors = []
    while rest:
        epoch, opened, tokens, size, count, *rest = rest
        open = tuple(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2], strict=True))
        cursors.append(Cursor(epoch, opened, tokens, size, open))
        rest = rest[2 * count :]
    return Bookmark(lane, window, first_block, leftover, checksum, tuple(cursors))


def write_bookmark(bookmark: Bookmark) -> list[int]:
    integers = [bookmark.lane, bookmark.window, bookmark.first_block, bookmark.leftover, bookmark.checksum]
    for cursor in bookmark.cursors:
        integers += [cursor.epoch, cursor.opened, cursor.tokens, cursor.bytes, len(cursor.open)]
        integers += [number for pair in cursor.open for number in pair]
    return integers
