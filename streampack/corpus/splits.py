"""Which files belong to the split that a source asks for. Folders, repositories and archives are all judged here."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from ..errors import warn_once
from ..formats.kinds import CODE, kind_by_name, stem_of
from ..storage.base import File, Missing
from .names import common_folder, shape_of

_HELD_OUT = "held out for evaluation (Source(split='all') includes every split)"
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

Splits = Mapping[str, list[File]]


class Choice(NamedTuple):
    """Some files, sorted by whether they are of the split that was asked for."""

    kept: list[File]
    left_out: dict[File, str]  # with the reason
    doubtful: list[File]  # kept for training, with a name that may mean a held-out split
    present: list[str]  # the splits that have files


def choose_split(
    names: dict[File, str],
    asked: str | None,
    *,
    declared: Splits | None = None,
    default: str = "train",
    is_code: bool = False,
    is_part: bool = False,
) -> Choice:
    """`declared` is what the publisher says, in a dataset card for example. Where nothing is, the names decide.

    A file whose name shows no split is then of the split `default`. `is_part` says that the corpus may have more
    files, which cannot be seen from here, as those in another archive cannot.
    """
    wanted = canonical(asked or "train")
    if declared is None and wanted == "all":
        return Choice(list(names), {}, [], [wanted])
    shown, doubtful = _shown_splits(_top_folders(names) if is_code else names, asked and wanted, is_part)
    if declared is None:
        declared = defaultdict(list)
        for file in names:
            declared[shown.get(file, canonical(default))].append(file)
    kept = dict.fromkeys(file for split in splits_named(declared, asked or "train") for file in declared[split])
    reason = _HELD_OUT if wanted == "train" else f"not of the split {asked!r}"
    is_checked = wanted == "train" and not is_code
    return Choice(
        list(kept),
        {file: reason for files in declared.values() for file in files if file not in kept},
        [file for file in kept if is_checked and (file in doubtful or shown.get(file, wanted) != wanted)],
        [split for split, files in declared.items() if files],
    )


def also_held_out(names: dict[File, str], beside: Collection[str] = ()) -> dict[File, str]:
    """Of the files that `choose_split` has kept for training, those that are held out after all, with the reason.

    A whole name such as val.jsonl needs no file called "train", if there is any other. And the rest of the corpus,
    whose names are `beside`, may show what a name means. A folder called dev/ is too often about software.
    """
    shapes = {*map(shape_of, names.values()), *map(shape_of, beside)}
    if len({has_held_out_word(stem_of(shape)) for shape in shapes}) < 2:
        return {}
    names = {file: name.replace("/dev/", "/_/") for file, name in names.items()}
    others = {File(Missing(), name, 0): name for name in beside}
    shown, _ = _shown_splits(names | others, "train", is_part=False)
    return {file: _HELD_OUT for file in names if shown.get(file, "train") != "train"}


def splits_named(splits: Collection[str], asked: str) -> list[str]:
    """A split with the very name wins, since a card may have both "dev" and "validation", or one called "all"."""
    if asked in splits:
        return [asked]
    return [split for split in splits if asked == "all" or canonical(split) == canonical(asked)]


def warn_of_doubt(files: list[File]) -> None:
    if files:
        warn_once(
            f"{len(files):,} file(s) such as {files[0].label} are trained on, although their names may mean that "
            "they are held out. If they are, leave them out with Source(exclude=...).",
            topic=f"doubtful split {shape_of(files[0].label)}",
        )


def canonical(split: str) -> str:
    return str(match.lastgroup) if (match := _WORD.fullmatch(split)) else split


def is_usual(split: str) -> bool:
    return canonical(split) in _WORDS


def has_split_word(name: str) -> bool:
    return bool(_WORD.search(_HUMP.sub(" ", name).lower()))


def has_held_out_word(name: str) -> bool:
    return any(mark.split != "train" for mark in _marks(name))


class _Mark(NamedTuple):
    """A split's word in the name of a file or folder."""

    split: str
    rest: tuple[str, ...]  # the name's other words, without numbers and extensions


def _shown_splits(names: dict[File, str], asked: str | None, is_part: bool) -> tuple[dict[File, str], set[File]]:
    """The split of each file whose name shows one, and the files whose names leave a doubt.

    A held-out word counts if it is the whole name, or if the same name is there with "train" in its place or without
    it. So it counts in c4-validation.0.json beside c4-train.0.json, and not in web_dev_blogs.jsonl.
    """
    shapes = {file: shape_of(stem_of(name)) for file, name in names.items()}
    marks = {file: found for file, shape in shapes.items() if (found := _marks(shape))}
    trains = {mark.rest for found in marks.values() for mark in found if mark.split == "train"}
    last_names = {shape.rpartition("/")[2] for shape in shapes.values()} if marks else set()
    twins = trains | {words_of(name) for name in last_names if not _marks(name) and words_of(name)}
    is_all_asked = all(any(mark.split == asked for mark in marks.get(file, ())) for file in names)
    may_train_elsewhere = is_part and len(marks) == len(names)
    splits, doubtful = {}, set()
    for file, found in marks.items():
        held = [mark for mark in found if mark.split != "train"]
        sure = [
            mark
            for mark in held
            if mark.split != _BOTH and (mark.rest in twins or (not mark.rest and (trains or asked)))
        ]
        if sure or (held and is_all_asked):
            splits[file] = sure[0].split if sure else str(asked)
        elif any(mark.split == "train" for mark in found):
            splits[file] = "train"
        if held and (trains or may_train_elsewhere or any(not mark.rest or mark.split == _BOTH for mark in held)):
            doubtful.add(file)
    return splits, doubtful


def _top_folders(names: dict[File, str]) -> dict[File, str]:
    """In source code, test.py and train.py are ordinary names, and only the folders at the top can be splits."""
    start = len(common_folder(list(names.values())))
    code = [file for file in names if kind_by_name(file.label) is CODE]
    return names | {file: re.sub("^(/[^/]*/)?.*", r"\1", names[file][start:]) for file in code}


@lru_cache(4096)
def _marks(stem: str) -> list[_Mark]:
    marks = []
    for part in stem.split("/"):
        if found := [str(match.lastgroup) for match in _WORD.finditer(_HUMP.sub(" ", part).lower())]:
            marks.append(_Mark(_BOTH if "train" in found and set(found) != {"train"} else found[0], words_of(part)))
    return marks


def words_of(name: str) -> tuple[str, ...]:
    """Those that tell it from other names: without numbers, hashes, splits and words such as "part"."""
    words = re.findall(r"[^\W\d_]+", _HASH.sub(" ", _WORD.sub(" ", _HUMP.sub(" ", name).lower())))
    return tuple(word for word in words if word not in _FILLER)
