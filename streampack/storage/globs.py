"""Walking folders for the names that a glob matches.

The standard library and fsspec both pass over a folder that they cannot list. Here that is an error.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .._util import limits
from .._util.threads import map_concurrently
from ..errors import DataError

States = frozenset[int]  # the parts of a glob that the next name may match


class Child(NamedTuple):
    """An entry of a folder."""

    path: str
    is_folder: bool
    details: Any = None


class Glob:
    """A glob below some folder, matched name by name. `**` stands for any number of folders."""

    def __init__(self, pattern: str, matches_hidden: bool = True) -> None:
        self.parts, self._matches_hidden = [part for part in pattern.split("/") if part], matches_hidden
        self.start = self._with_skips([0])

    def step(self, states: States, name: str) -> States:
        following = []
        for at in states - {len(self.parts)}:
            part = self.parts[at]
            if (self._matches_hidden or part[0] == "." or name[0] != ".") and fnmatchcase(name, part):
                following.append(at + (part != "**"))
        return self._with_skips(following)

    def is_match(self, states: States) -> bool:
        return len(self.parts) in states

    def goes_on(self, states: States) -> bool:
        return bool(states - {len(self.parts)})

    def follow(self, states: States, path: str) -> States:
        for name in filter(None, path.split("/")):
            states = self.step(states, name)
        return states

    def matches(self, path: str) -> bool:
        return self.is_match(self.follow(self.start, path))

    def walk(self, root: str, children: Callable[[str], Iterable[Child]], threads: int = 1) -> Iterator[Child]:
        """The files and folders that match. Only folders that can hold a match are listed."""
        level, seen, count = {root: self.start}, {root.rstrip("/")}, 0
        while level:
            listings = map_concurrently(children, level, threads) if threads > 1 else map(children, level)
            deeper = {}
            for (folder, states), listing in zip(level.items(), listings, strict=True):
                for child in listing:
                    if (path := child.path.rstrip("/")) == folder.rstrip("/") or (child.is_folder and path in seen):
                        continue
                    if self.is_match(after := self.follow(states, path.removeprefix(folder.rstrip("/")))):
                        check_files(count := count + (not child.is_folder))
                        yield child
                    if child.is_folder and self.goes_on(after):
                        seen.add(path)
                        deeper[child.path] = after
            level = deeper

    def _with_skips(self, states: Iterable[int]) -> States:
        found = set(states)
        for at, part in enumerate(self.parts):
            if part == "**" and at in found:
                found.add(at + 1)
        return frozenset(found)


def check_files(count: int) -> None:
    if count > limits.FILES:
        raise DataError(
            f"A source has more than the {limits.FILES:,} files that it may have. Check its path. If that is right, "
            "pack the files into tar archives, or make several sources of them."
        )


def split_glob(path: str, magic: str = "*?[") -> tuple[str, str]:
    """The folder before the first wildcard, and the rest."""
    root = re.split(f"[{re.escape(magic)}]", path)[0].rpartition("/")[0]
    return root, path[len(root) :].lstrip("/")


def to_all_depths(pattern: str) -> str:
    """A glob that ends in `*` also means all that lies in the folders that it matches."""
    return f"{pattern}/**" if pattern.endswith("*") else pattern
