"""Telling training files from held-out ones by the names of files and folders."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from ..errors import warn_once
from ..formats.kinds import stem_of
from ..storage.base import File
from .names import shape_of

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|holdout|held[-_ ]?out",
    "test": "test|testing|eval|evaluation",
}
_WORD = re.compile(
    "(?<![a-z])(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items()) + ")(?:set|data)?(?![a-z])"
)
_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_HASH = re.compile(r"(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{4,}(?![a-z0-9])")
_FILLER = {"of", "part", "shard", "shards", "chunk", "data", "set", "split", "file", "files", "snappy", "raw"}


class _Mark(NamedTuple):
    """A split's word in the name of a file or folder."""

    split: str
    rest: tuple[str, ...]  # the name's other words, without numbers and extensions


def has_split_word(name: str) -> bool:
    return bool(_WORD.search(_HUMP.sub(" ", name).lower()))


def canonical(split: str) -> str:
    return str(match.lastgroup) if (match := _WORD.fullmatch(split)) else split


def splits_of(names: dict[File, str], asked: str | None, warns: bool = True) -> dict[File, str]:
    """The split of each file that has one. `asked` is the split that the user has named, if any.

    A held-out word counts if it is the whole name, or if the same name is there with "train" in its place. So it counts
    in c4-validation.0.json beside c4-train.0.json, and not in web_dev_blogs.jsonl beside train_stories.jsonl.
    """
    marks = {file: found for file, name in names.items() if (found := _marks(shape_of(stem_of(name))))}
    trains = {mark.rest for found in marks.values() for mark in found if mark.split == "train"}
    splits, doubtful = {}, []
    for file, found in marks.items():
        held = [mark for mark in found if mark.split != "train"]
        sure = [mark for mark in held if mark.rest in trains or (not mark.rest and (trains or asked))]
        if sure := sure or [mark for mark in held if mark.split == asked]:
            splits[file] = sure[0].split
        elif len(held) < len(found):
            splits[file] = "train"
        elif held and (trains or any(not mark.rest for mark in held)):
            doubtful.append(file)
    if warns and 0 < len(doubtful) < len(names):
        warn_once(
            f"{len(doubtful):,} file(s) such as {doubtful[0].label} are trained on, although their names may mean that "
            "they are held out. If they are, leave them out with Source(exclude=...). Source(split='all') keeps them.",
            topic=f"doubtful split {doubtful[0].label}",
        )
    return splits


def by_split(files: list[File], splits: dict[File, str]) -> dict[str, list[File]]:
    """A file with no split is for training."""
    groups = defaultdict(list)
    for file in files:
        groups[splits.get(file, "train")].append(file)
    return dict(groups)


@lru_cache(4096)
def _marks(stem: str) -> list[_Mark]:
    marks = []
    for part in stem.split("/"):
        part = _HUMP.sub(" ", part).lower()
        found = [str(match.lastgroup) for match in _WORD.finditer(part)]
        if found and len({split == "train" for split in found}) == 1:  # "train_test_split" is neither
            words = re.findall(r"[^\W\d_]+", _HASH.sub(" ", _WORD.sub(" ", part)))
            marks.append(_Mark(found[0], tuple(word for word in words if word not in _FILLER)))
    return marks
