"""`Source(exclude=...)`."""

import os
import re
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from ..errors import DataError, warn_once
from ..formats.kinds import format_by_name
from ..source import Source
from ..storage.base import File
from .names import common_folder

EXCLUDED = "matched by exclude="


def excluded_files(source: Source, files: list[File]) -> list[File]:
    """The files whose path, or one of whose folders, ends in a match of one of the source's globs."""
    if not (source.exclude and files):
        return []
    labels = [file.label for file in files]
    root, excluded = len(common_folder(labels)), set[str]()
    for glob, pattern in _patterns(source).items():
        matches = {label for label in labels if any(map(pattern.search, _with_folders(label, root)))}
        if not matches and not _goes_into_archive(glob):
            inside = " To leave out members of an archive, begin with its name, as in '*.zip/**/notes.txt'."
            warn_once(
                f"exclude={glob!r} matches no file, so it leaves nothing out. The first file is {labels[0]}."
                + inside * (format_by_name(labels[0]) == "archive")
            )
        excluded |= matches
    if excluded == set(labels):
        raise DataError(f"exclude={source.exclude!r} leaves out every file of its source. Narrow it.")
    return [file for file, label in zip(files, labels, strict=True) if label in excluded]


def is_excluded(source: Source, label: str) -> bool:
    """Whether a path or URL in the source's list is itself left out."""
    return bool(source.exclude) and any(pattern.search(label) for pattern in _patterns(source).values())


def member_globs(source: Source) -> list[str]:
    """Those that lead through the name of an archive to its members."""
    return list(filter(_goes_into_archive, _patterns(source))) if source.exclude else []


def member_matcher(source: Source) -> Callable[[str], bool]:
    """Tells whether one of those leaves out the member with this label."""
    patterns = [_patterns(source)[glob] for glob in member_globs(source)]
    return lambda label: any(pattern.search(path) for pattern in patterns for path in _with_folders(label, 0))


def _goes_into_archive(glob: str) -> bool:
    return any(format_by_name(folder) == "archive" for folder in glob.rstrip("/").split("/")[:-1])


def _patterns(source: Source) -> dict[str, re.Pattern[str]]:
    from fsspec.utils import glob_translate  # the standard library has one only from Python 3.13 on

    globs = map(str, [source.exclude] if isinstance(source.exclude, str | os.PathLike) else source.exclude)
    return {glob: re.compile("(?:^|/)" + glob_translate(glob.removeprefix("./").strip("/"))) for glob in globs}


def _with_folders(label: str, root: int) -> Iterator[str]:
    """The path, and its folders below the one that all files share: the names above that are not the corpus's."""
    while len(label) > root:
        yield from {label, unquote(label)} if label.startswith("http") else [label]
        label = label.rpartition("/")[0]
