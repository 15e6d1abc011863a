"""Format 1, of release 0.1. It has one spec and no list of files, and each bookmark is a list of integers."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..._util.packed_json import checksum
from ...corpus.segments import ALL_READ

_SEALED_KEYS = ("version", "pass", "slot", "lanes", "worker", "settings", "sources")


def is_sealed(state: Mapping[str, Any]) -> bool:
    return bool(state["seal"] == checksum([state[key] for key in _SEALED_KEYS]))


def migrate(state: Mapping[str, Any]) -> dict[str, Any]:
    """To format 2, without checksums, and with bookmarks that are not packed."""
    more: list[dict[str, Any]] = []
    parts = 0
    for summary in state["sources"]["files"]:
        # It is such as "1,024 files of 9 bytes", "an iterable of 3 shard(s)" or "a Dataset of 5 rows".
        count = re.search(r"([\d,]+) (files|shard)", summary)
        first, parts = parts, parts + (int(count[1].replace(",", "")) if count else 1)
        group = [first, parts, None, 0, 0, 0, 0]
        more.append({"groups": [group], "root": None, "most_epochs": None, "removed": [], "options": {}})
    phase = {"first_slot": 0, "thresholds": [0], "gone": [], "idle": [], "more": more}
    past: list[Any] = [None if state["pass"] else 0, [], [], -1, False]
    return {
        **state,
        "seal": [None, past, json.dumps({"rules": 1, "first_parts": parts, "phases": [phase]})],
        "bookmarks": [[[_bookmark(mark[:-1]) for mark in state["bookmarks"]]]],
    }


def _bookmark(integers: list[int]) -> list[int]:
    lane, window, first_block, leftover, tokens_checksum, *rest = integers
    # Format 1 does not say where the window before began. A guess will do, as it only goes into counts.
    cursors_block = first_block - first_block // window if leftover else first_block
    scale = first_block / cursors_block if cursors_block else 1
    tallies: list[int] = []
    cursors: list[int] = []
    while rest:
        epoch, opened, tokens, size, count, *rest = rest
        if not 0 <= 2 * count <= len(rest):
            raise ValueError("a bookmark is cut short")
        tallies += [round(tokens * scale), epoch * ALL_READ]
        cursors += [0, tokens, size, 1, epoch, opened, 0, count]
        cursors += [number for at in range(0, 2 * count, 2) for number in (*rest[at : at + 2], 0)]
        rest = rest[2 * count :]
    counts = [len(tallies) // 2] * 2
    return [lane, window, first_block, leftover, tokens_checksum, cursors_block, 0, 0, *counts, *tallies * 2, *cursors]
