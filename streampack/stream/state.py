"""The saved state: its format, and whether one fits a stream.

The keys are always the same and lists hold no dicts, because torch.distributed.checkpoint loads into the keys
of a fresh state. It may also take each key from another rank, so each bookmark has a seal of its own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from ..errors import StateError
from .bookmarks import Bookmark
from .definition import Stream

FORMAT_VERSION = 1
STATE_FILE = "streampack_state.json"  # in a checkpoint folder
_SEALED = ("version", "pass", "slot", "lanes", "worker", "settings", "sources")


@dataclass
class Position:
    pass_number: int = 0
    slot: int = 0
    lanes: int | None = None  # None until the first start
    worker: list[int] | None = None  # index and count, if this is one DataLoader worker's position
    bookmarks: list[Bookmark] = field(default_factory=list)


def seal(*values: Any) -> int:
    """48 bits, which any JSON reader keeps exactly."""
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode()) >> 16


def describe(stream: Stream) -> dict[str, Any]:
    sources = stream.sources()
    return {"settings": stream.settings(), "sources": {key: [one[key] for one in sources] for key in sources[0]}}


def write_state(stream: Stream, position: Position) -> dict[str, Any]:
    state = {
        "version": FORMAT_VERSION,
        "pass": position.pass_number,
        "slot": position.slot,
        "lanes": position.lanes,
        "worker": position.worker and list(position.worker),
        **describe(stream),
    }
    state["seal"] = seal([state[key] for key in _SEALED])
    marks = (bookmark.to_integers() for bookmark in position.bookmarks)
    state["bookmarks"] = [[*mark, seal(position.pass_number, position.lanes, mark)] for mark in marks]
    return state


def read_states(stream: Stream, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Position:
    """The position in one state, or in those that all ranks saved at the same step."""
    states = list(states) if isinstance(states, list | tuple) and states else [states]  # type: ignore[list-item]
    positions = [_read(stream, state) for state in states]
    earliest = min(positions, key=lambda position: (position.pass_number, position.slot))
    for other in positions:
        # Without a process group, a rank whose lanes have ended is already in the next pass.
        has_ended = (other.pass_number, other.slot) == (earliest.pass_number + 1, 0)
        if other.lanes != earliest.lanes or other.worker != earliest.worker:
            raise StateError("These states are not those of the ranks of one run.")
        if not has_ended and (other.pass_number, other.slot) != (earliest.pass_number, earliest.slot):
            raise StateError("These states were saved at different steps. Save after the same batch on every rank.")
    earliest.bookmarks = [bookmark for position in positions for bookmark in position.bookmarks]
    return earliest


def check_intact(state: Any) -> None:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise StateError("This is not a streampack state. Pass what state_dict() returned.")
    if state["version"] > FORMAT_VERSION:
        raise StateError(
            f"This state has format {state['version']}, from a newer streampack; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade streampack."
        )
    try:
        is_intact = state["seal"] == seal([state[key] for key in _SEALED]) and all(
            mark[-1] == seal(state["pass"], state["lanes"], mark[:-1]) for mark in state["bookmarks"]
        )
    except (LookupError, TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise StateError("This state is corrupt: it does not match its checksum. Use an earlier checkpoint.")


def _read(stream: Stream, state: Any) -> Position:
    check_intact(state)
    stream.return_to(state["sources"]["revision"])
    if changes := _changes(state, describe(stream)):
        raise StateError(
            f"This state belongs to another stream. What changed: {'; '.join(changes)}. Restore that, or start a "
            "new stream without the state."
        )
    bookmarks = [Bookmark.from_integers(list(mark[:-1])) for mark in state["bookmarks"]]
    return Position(state["pass"], state["slot"], state["lanes"], state["worker"], bookmarks)


def _changes(saved: Mapping[str, Any], current: dict[str, Any]) -> list[str]:
    changes = [
        "the tokenizer" if key == "tokenizer" else f"{key} (was {saved['settings'][key]!r}, is {value!r})"
        for key, value in current["settings"].items()
        if saved["settings"][key] != value
    ]
    before, now = saved["sources"], current["sources"]
    if len(before["name"]) != len(now["name"]):
        return [*changes, f"the number of sources (was {len(before['name'])}, is {len(now['name'])})"]
    for index, name in enumerate(now["name"]):
        of = f" of {name}" if len(now["name"]) > 1 else ""
        differing = [key for key in now if key != "name" and before[key][index] != now[key][index]]
        changes += [
            f"{key}{of} (was {before[key][index]}, is {now[key][index]})" for key in differing if key != "digest"
        ]
        if "digest" in differing and "files" not in differing:
            changes.append(f"files{of} (their names, order or sizes, or a dataset's rows)")
    return changes
