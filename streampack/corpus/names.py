"""Files' names, apart from the folder that the corpus happens to lie in."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from ..storage.base import File

_MOST_VOTES, _MOST_CANDIDATES = 2000, 4
_MOST_NAMED = 5
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def common_folder(labels: list[str]) -> str:
    # commonpath would fold the two slashes of a URL.
    return os.path.commonprefix(labels).rpartition("/")[0]  # noqa: RUF071


def name_in(root: str, label: str) -> str:
    """A file's path as seen from a folder. It starts with "../" if the file lies outside."""
    if label.startswith(f"{root}/"):
        return label[len(root) + 1 :]
    return posixpath.relpath(f"/{label}", f"/{root}")


def names_below(root: str, files: Iterable[File]) -> dict[File, str]:
    """Of files in a folder, as a person would write them. Each begins with a slash."""
    labels = {file: file.label for file in files}
    return {file: (unquote if label.startswith("http") else str)(label[len(root) :]) for file, label in labels.items()}


def label_in(root: str, name: str) -> str:
    while name.startswith("../"):
        root, name = root.rpartition("/")[0], name[3:]
    return f"{root}/{name}"


def find_root(old: list[tuple[str, int]], new: Mapping[str, int], last_root: str | None) -> str:
    """The folder from which the most of the old names lead to new files. Both come with their sizes.

    The folder that the new files share will not do. It changes when a file is added beside it, and every file would
    then look new and be read again.
    """
    by_base = defaultdict(list)
    for label in new:
        by_base[label.rpartition("/")[2]].append(label)
    votes, total = Counter[str](), 0
    for name, size in old:
        ending, steps_up = name.replace("../", ""), name.count("../")
        for label in by_base.get(name.rpartition("/")[2], ()) if total < _MOST_VOTES else ():
            if label.endswith(f"/{ending}"):
                # The folders that "../" leaves are gone or empty, so any name does for them.
                votes[label[: -len(ending) - 1] + "/?" * steps_up] += 1 + (new[label] == size)
                total += 1

    def score(root: str) -> tuple[int, int]:
        sizes = [(new.get(label_in(root, name)), size) for name, size in old]
        return sum(now == size for now, size in sizes), sum(now is not None for now, _ in sizes)

    candidates = [last_root, *(root for root, _ in votes.most_common(_MOST_CANDIDATES)), common_folder(list(new))]
    return max(dict.fromkeys(root for root in candidates if root is not None), key=score)


def shape_of(name: str) -> str:
    """With every digit as 0. Numbered files then look alike, so what a name means is worked out once for all."""
    return name.encode("utf-8", "surrogatepass").translate(_ZEROS).decode("utf-8", "surrogatepass")


def some(labels: list[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(labels[:_MOST_NAMED]) + more
