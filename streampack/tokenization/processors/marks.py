"""Following parts of a row through a chat template, which may move, trim or escape them.

A mark goes into the row's text before it is rendered, and comes out of the result, where it tells a place. Marks are
digits, which no filter of a template alters.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ...formats.rows import Sample

THINK_TAG = re.compile(r"(</?think>)")  # templates look for these in an answer

_PREFIX = "7594837261504938271"
_QUOTE, _HIDE, _SHOW = "0", "1", "2"  # the name of a control token is text; an untrained text starts; it ends
_MARK = re.compile(rf"{_PREFIX}([012])")


def replaced(value: Any, names: re.Pattern[str], write: Callable[[re.Match[str]], str]) -> Any:
    """A row, or any part of one, with these names written another way in all its strings."""
    if isinstance(value, str):
        return names.sub(write, value)
    if isinstance(value, dict | Mapping):  # the first is quicker to tell
        return {
            replaced(key, names, write) if names.search(str(key)) else key: replaced(item, names, write)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [replaced(item, names, write) for item in value]
    return replaced(value.tolist(), names, write) if getattr(value, "dtype", None) in (object, str) else value


def as_text(name: re.Match[str]) -> str:
    """The name of a control token, marked as mere characters."""
    return f"{name[0][0]}{_PREFIX}{_QUOTE}{name[0][1:]}"


def as_text_in_answer(name: re.Match[str]) -> str:
    """The tags around its reasoning are the assistant's own to write."""
    return name[0] if THINK_TAG.fullmatch(name[0]) else as_text(name)


def with_stretches(text: str, change: Callable[[str], str]) -> str:
    """Change the stretches between think tags. The tags and the spaces around each stay, for the template to find."""
    pieces = THINK_TAG.split(text)
    for at in range(0, len(pieces), 2):
        if stretch := pieces[at].strip():
            pieces[at] = pieces[at].replace(stretch, change(stretch), 1)
    return "".join(pieces)


def untrained(text: str) -> str:
    """A text, marked as no target."""
    return with_stretches(text, lambda stretch: f"{_PREFIX}{_HIDE}{stretch}{_PREFIX}{_SHOW}")


def without_marks(text: str, edges: Sequence[int] | None) -> Sample:
    """What a template wrote, with what its marks have told."""
    if _PREFIX not in text:
        return Sample(text, edges, is_framed=False, quotes=())
    pieces = _MARK.split(text)
    kinds, places = pieces[1::2], list(accumulate(map(len, pieces[:-1:2])))
    text, size = "".join(pieces[::2]), len(_PREFIX + _QUOTE)
    starts = [place + size * at for at, place in enumerate(places)]
    if edges is not None:
        edges = [edge - size * bisect_left(starts, edge) for edge in edges]
    quotes, holes, start = [], list[int](), None
    for kind, place in zip(kinds, places, strict=True):
        if kind == _QUOTE:
            quotes.append((place - 1, place))
        elif kind == _HIDE:
            start = place
        elif start is not None:
            holes += _widened(text, start, place)
    if holes:
        edges = without_spans([0, len(text)] if edges is None else edges, holes)
    return Sample(text, edges, is_framed=False, quotes=quotes)


def _widened(text: str, start: int, end: int) -> tuple[int, int]:
    """With its think tags, and with the spaces around it, since a token that has one trained space is a target."""
    while text[start - 1 : start].isspace() or text.endswith("<think>", 0, start):
        start -= 1 if text[start - 1].isspace() else len("<think>")
    while text[end : end + 1].isspace() or text.startswith("</think>", end):
        end += 1 if text[end].isspace() else len("</think>")
    return start, end


def without_spans(edges: Sequence[int], holes: Sequence[int]) -> list[int]:
    """Both hold the start and the end of each span. The holes may overlap."""
    steps = [(edge, (1, -1)[at % 2], 0) for at, edge in enumerate(edges)]
    steps += [(edge, 0, (1, -1)[at % 2]) for at, edge in enumerate(holes)]
    kept, in_spans, in_holes = list[int](), 0, 0
    for edge, span_step, hole_step in sorted(steps):
        in_spans, in_holes = in_spans + span_step, in_holes + hole_step
        if (in_spans > 0 and in_holes <= 0) != len(kept) % 2:
            kept.append(edge)
    return kept
