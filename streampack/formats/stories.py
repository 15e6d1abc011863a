"""Text files of *stories*: documents with a marker such as <|endoftext|> between them.

A page or a program may only mention a marker, so each one is judged by what stands around it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .kinds import CODE, extension

MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<eos>", "</s>")
STORY_HEAD_BYTES = 64 << 10

_PAGES = {*CODE.extensions.split(), *"md mdx markdown rst tex html htm xml json yaml yml toml jinja log".split()}  # noqa: SIM905
_REACH = 200  # characters of a marker's line that are looked at, on either side
_ENDS_TEXT = re.compile(r"""(^|[^\s`'"(\[{<=,:]|[.!?\u2026\u3002]['"\u2019\u201d)]* ?)\Z""")
_BEGINS_TEXT = re.compile(r"""\s*\Z| ?['"]\w|[^\s`'")\]}>,.;:]| [^\Wa-z]""")


class Stories(NamedTuple):
    """How a text file parts its documents, going by its start."""

    ending: str  # the marker, after a line end if it always begins a line
    is_sure: bool  # whether it was seen to part documents there
    are_short: bool = False  # whether each story is likely to fit in memory

    @classmethod
    def of(cls, label: str, head: str, is_all: bool) -> "Stories | None":
        """None if the file's markers are just text. A file that shows none may yet have long stories."""
        if extension(label)[0] in _PAGES:
            return None
        head = head if "\n" in head else head.replace("\r", "\n")  # as the reader will
        found = [marker for marker in MARKERS if marker in head and not (marker == "</s>" and "<s>" in head)]
        is_mentioned = False
        for marker in found:
            places = list(_places(head, marker))
            edges = [at for at in places if _is_edge(head, at, marker)]
            if 2 * len(edges) <= len(places):
                is_mentioned |= marker == MARKERS[0]
            elif len(edges) > 1 or _line_around(head, edges[0], marker) == ("", ""):
                begins_lines = all(not at or head[at - 1] == "\n" for at in edges)
                return cls("\n" * begins_lines + marker, True, is_all or len(edges) > 1)
        return None if is_mentioned or is_all else cls(MARKERS[0], False)

    def split(self, text: str) -> list[str]:
        """Without the markers. If the file's start showed none, only those count that no space sets off."""
        if self.is_sure:
            marker = self.ending.lstrip()
            return ("\n" * text.startswith(marker) + text).split(self.ending)
        parts, start = [], 0
        for at in _places(text, self.ending):
            end = at + len(self.ending)
            if " " not in (text[at - 1 : at], text[end : end + 1]) and _is_edge(text, at, self.ending):
                parts.append(text[start:at])
                start = end
        return [*parts, text[start:]]


def _places(text: str, marker: str) -> Iterator[int]:
    return (found.start() for found in re.finditer(re.escape(marker), text))


def _line_around(text: str, at: int, marker: str) -> tuple[str, str]:
    before, after = text[max(0, at - _REACH) : at], text[at + len(marker) : at + len(marker) + _REACH]
    return before.rpartition("\n")[2], after.partition("\n")[0].rstrip()


def _is_edge(text: str, at: int, marker: str) -> bool:
    """Whether a marker stands where one text ends and another begins, and not in a sentence, a string or a listing."""
    before, after = _line_around(text, at, marker)
    if text.count("```", max(0, at - 10 * _REACH), at) == 1 and "```" in text[at : at + 10 * _REACH]:
        return False
    if before.count('"') % 2 and after.count('"') % 2:
        return False
    ends_line = not after and bool(before.strip()) and before[-1] == " "
    return bool((ends_line or _ENDS_TEXT.search(before[-8:])) and _BEGINS_TEXT.match(after))
