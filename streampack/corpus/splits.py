"""Telling training files from held-out ones by the names of files and folders."""

import re
from functools import lru_cache
from typing import NamedTuple

from ..errors import warn_once
from ..formats.kinds import stem_of
from ..storage.base import File
from .names import shape_of

_WORDS = {
    "train": "train|training",
    "validation": "validation|validate|valid|val|dev|devtest|holdout|held[-_ ]?out",
    "test": "test[ab]?|testing|eval|evaluation",
}
_WORD = re.compile(
    "(?<![a-z])(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items()) + ")(?:set|data)?(?![a-z])"
)
_BOTH = "both"  # as in "train_val"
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


def splits_of(names: dict[File, str], asked: str | None) -> tuple[dict[File, str], list[File]]:
    """The split of each file that has one, and the others whose names leave a doubt. `asked` is the user's split.

    A held-out word counts if it is the whole name, or if the same name is there with "train" in its place or without
    it. So it counts in c4-validation.0.json beside c4-train.0.json, and not in web_dev_blogs.jsonl.
    """
    shapes = {file: shape_of(stem_of(name)) for file, name in names.items()}
    marks = {file: found for file, shape in shapes.items() if (found := _marks(shape))}
    trains = {mark.rest for found in marks.values() for mark in found if mark.split == "train"}
    last_names = {shape.rpartition("/")[2] for shape in shapes.values()} if marks else set()
    twins = trains | {_words(name) for name in last_names if not _marks(name) and _words(name)}
    is_all_asked = all(any(mark.split == asked for mark in marks.get(file, ())) for file in names)
    splits, doubtful = {}, []
    for file, found in marks.items():
        held = [mark for mark in found if mark.split != "train"]
        sure = [
            mark
            for mark in held
            if mark.split != _BOTH and (mark.rest in twins or (not mark.rest and (trains or asked)))
        ]
        if sure or (is_all_asked and held):
            splits[file] = sure[0].split if sure else str(asked)
            continue
        if any(mark.split == "train" for mark in found):
            splits[file] = "train"
        if held and (trains or any(not mark.rest or mark.split == _BOTH for mark in held)):
            doubtful.append(file)
    return splits, doubtful


def warn_of_doubt(files: list[File]) -> None:
    if files:
        warn_once(
            f"{len(files):,} file(s) such as {files[0].label} are trained on, although their names may mean that "
            "they are held out. If they are, leave them out with Source(exclude=...).",
            topic=f"doubtful split {shape_of(files[0].label)}",
        )


@lru_cache(4096)
def _marks(stem: str) -> list[_Mark]:
    marks = []
    for part in stem.split("/"):
        if found := [str(match.lastgroup) for match in _WORD.finditer(_HUMP.sub(" ", part).lower())]:
            marks.append(_Mark(_BOTH if "train" in found and set(found) != {"train"} else found[0], _words(part)))
    return marks


def _words(name: str) -> tuple[str, ...]:
    words = re.findall(r"[^\W\d_]+", _HASH.sub(" ", _WORD.sub(" ", _HUMP.sub(" ", name).lower())))
    return tuple(word for word in words if word not in _FILLER)


def is_usual(split: str) -> bool:
    return canonical(split) in _WORDS
