"""Looking up the paths, globs and URLs that a source names."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._util.threads import map_concurrently
from ..errors import DataError
from ..source import Source
from ..storage import storages_for
from ..storage.base import File, Origin
from ..storage.globs import check_files
from ..storage.retries import redact
from .exclusion import is_excluded

_BRACES = re.compile(r"([^?]*?)\{(?:(\d+)\.\.(\d+)|([\w.-]*(?:,[\w.-]*)+))\}(.*)", re.DOTALL)


class Found(NamedTuple):
    """All the files under one path, glob or URL."""

    pattern: str  # without credentials
    origin: Origin
    files: list[File]

    @property
    def is_folder(self) -> bool:
        """Whether the user said nothing about which kinds of files are meant."""
        return self.origin == "folder" or (self.origin == "glob" and self.pattern.endswith("*"))


def find_all(source: Source, patterns: list[str]) -> list[Found]:
    check_files(len(patterns))
    patterns = [path for pattern in patterns for path in _expanded(pattern)]
    storages = list(storages_for(patterns, source.storage_options or {}, source.retry_seconds))

    def find(index: int) -> Found | None:
        label = redact(patterns[index]) if "://" in patterns[index] else patterns[index]
        try:
            found = Found(label, *storages[index].find())
        except DataError:
            if indexed := _megatron_prefix(source, patterns[index]):
                return Found(label, "file", indexed)
            if not is_excluded(source, label):  # a file that is left out need not be there
                raise
            return None
        if not found.files:
            raise DataError(f"No file matches {label}. Check the path; in a glob, ** matches folders at any depth.")
        return found

    indices, is_remote = range(len(patterns)), any(storage.remote for storage in storages)
    finds = list(filter(None, map_concurrently(find, indices) if is_remote else map(find, indices)))
    check_files(sum(len(found.files) for found in finds))
    return finds


def _megatron_prefix(source: Source, pattern: str) -> list[File]:
    """Megatron's users name a pair of files without its extensions."""
    if "://" in pattern and not pattern.endswith(("_document", "_sentence")):  # a server that is down takes long
        return []
    try:
        return next(storages_for([f"{pattern}.idx"], source.storage_options or {}, source.retry_seconds)).find()[1]
    except DataError:
        return []


def _expanded(pattern: str, siblings: int = 1) -> Iterator[str]:
    """As a shell expands s-{000..127}.jsonl and {en,fr}/. What exists as written is meant as written."""
    match = _BRACES.fullmatch(pattern)
    if not match or os.path.lexists(pattern[: match.start(5)] + match[5].partition("/")[0]):
        yield pattern
        return
    before, first, last, choices, after = match.groups()
    if choices is None and int(last) < int(first):
        raise ValueError(f"The range {{{first}..{last}}} in a source must count up.")
    check_files(siblings := siblings * (choices.count(",") + 1 if choices else int(last) - int(first) + 1))
    width = len(first) if first and first.startswith("0") else 0
    for choice in choices.split(",") if choices else (f"{n:0{width}}" for n in range(int(first), int(last) + 1)):
        yield from _expanded(before + choice + after, siblings)
