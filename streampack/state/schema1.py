"""Reading a state of format 1. This format is released, so nothing here may change its meaning."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..order.bookmarks import Bookmark, Cursor, GroupCursor, SegmentCursor, Tally
from ..order.segments import ALL_READ
from .records import GroupRecord, PhaseRecord, RunRecord, SavedState, Settings, SourceRecord, seal

VERSION = 1
SEALED_KEYS = ("version", "pass", "slot", "lanes", "worker", "settings", "sources")
SETTING_KEYS = ("tokenizer", "block_size", "packing", "shuffle", "seed", "epochs", "buffer_bytes")
SOURCE_KEYS = (
    *("name", "files", "digest", "revision", "weight"),
    *("text", "sample_by", "encoding", "quoted", "sequential", "open_files"),
)


def is_intact(state: Mapping[str, Any]) -> bool:
    return state["seal"] == seal([state[key] for key in SEALED_KEYS]) and all(
        mark[-1] == seal(state["pass"], state["lanes"], mark[:-1]) for mark in state["bookmarks"]
    )


def read(state: Mapping[str, Any]) -> SavedState:
    sources: list[SourceRecord] = []
    parts = range(0)
    for row in rows_of(state["sources"]):
        # The summary is such as "1,024 files of 9 bytes", "an iterable of 3 shard(s)" or "a Dataset of 5 rows".
        count = re.search(r"([\d,]+) (files|shard)", row["files"])
        parts = range(parts.stop, parts.stop + (int(count[1].replace(",", "")) if count else 1))
        sources.append(SourceRecord(weights=(row.pop("weight"),), groups=(GroupRecord(parts, None),), **row))
    return SavedState(
        RunRecord(1, parts.stop, (PhaseRecord(read_settings(state["settings"]), tuple(sources)),)),
        state["lanes"],
        state["pass"],
        None if state["pass"] else 0,
        state["slot"],
        state["worker"] and tuple(state["worker"]),
        tuple(_read_bookmark(mark[:-1]) for mark in state["bookmarks"]),
    )


def read_settings(saved: Mapping[str, Any]) -> Settings:
    objective, *options = saved["objective"]
    settings = {key: saved[key] for key in SETTING_KEYS}
    return Settings(
        separators=tuple(saved["separators"]), objective=objective, objective_options=dict(options), **settings
    )


def rows_of(sources: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [
        dict(zip(SOURCE_KEYS, row, strict=True)) for row in zip(*(sources[key] for key in SOURCE_KEYS), strict=True)
    ]


def _read_bookmark(integers: Sequence[int]) -> Bookmark:
    lane, window, first_block, leftover, checksum, *rest = integers
    cursors = []
    while rest:
        epoch, opened, tokens, size, count, *rest = rest
        open = tuple(SegmentCursor(*rest[at : at + 2]) for at in range(0, 2 * count, 2))
        cursors.append(Cursor((GroupCursor(epoch, opened, open),), 0, tokens, size))
        rest = rest[2 * count :]
    # Format 1 does not say where the window before began. A guess will do, as it only goes into counts.
    cursors_block = first_block - first_block // window if leftover else first_block
    scale = first_block / cursors_block if cursors_block else 1
    tallies = tuple(Tally(round(cursor.tokens * scale), cursor.groups[0].epoch * ALL_READ) for cursor in cursors)
    return Bookmark(lane, window, first_block, leftover, checksum, tuple(cursors), cursors_block, 0, tallies, tallies)
