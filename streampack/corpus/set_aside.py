"""Files and folders whose names say that they are no part of the training text, or that they repeat some of it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from ..formats.kinds import PRESUMED_TEXT, format_by_name, stem_of
from ..storage.base import File
from .names import shape_of
from .splits import words_of


class _Marker(NamedTuple):
    """Words that mark a name. They count beside the same name without them, and some count alone too."""

    reason: str
    verdict: Literal["sure", "doubtful", "copy"]  # about the last two, the user is asked
    alone: Literal["always", "in a folder's name", "never"]
    words: str


_LEFTOVERS = _Marker("a backup or an unfinished download", "sure", "always", "")
_REMOVED = _Marker(
    "set aside by whoever made the corpus",
    "sure",
    "always",
    "removed rejected reject rejects discarded discard discards dropped deleted excluded filtered-out duplicate "
    "duplicates dups dupes quarantine quarantined trash contaminated do-not-use do-not",  # `words_of` drops "train"
)
_CACHED = _Marker(
    "a cache, a checkpoint or a backup",
    "sure",
    "in a folder's name",
    "cache caches hf-cache checkpoint checkpoints ckpt wandb mlruns lightning-logs tmp temp backup backups bak",
)
_UNWANTED = _Marker(
    "text that was set aside",
    "doubtful",
    "in a folder's name",
    "old deprecated obsolete unused bad junk invalid corrupt corrupted failed blocked spam toxic low-quality",
)
_SAMPLE = _Marker("a sample of the data beside it", "copy", "always", "sample samples preview")
_SMALLER = _SAMPLE._replace(alone="never", words="subset small tiny mini toy demo debug head copy")
_WHOLE = _Marker("the data beside it in one piece", "copy", "always", "all full merged combined trainval")
_REFINED = _Marker(
    "an earlier version of the data beside it",  # this is said of the name that lacks the word
    "copy",
    "never",
    "clean cleaned filtered dedup deduped deduplicated processed shuffled",
)
# A later one counts only if something is left after the earlier ones.
_MARKERS = (_LEFTOVERS, _REMOVED, _CACHED, _UNWANTED, _SAMPLE, _SMALLER, _WHOLE, _REFINED)
_BY_WORDS = {words.replace("-", " "): marker for marker in _MARKERS for words in marker.words.split()}
_WORDS = re.compile(rf"\b({'|'.join(sorted(_BY_WORDS, key=len, reverse=True))})\b(?: by .*)?")
_IDLE = re.compile(r"\b(kept|keep|accepted|good|original|unfiltered|docs|documents|rows|records|dir|exact|near)\b")
_WITH_CAUSE = re.compile(r"(?i)^_?(rejected|removed|discarded|dropped|excluded)[-_ ]|[-_ ](rejected|discarded)\b")
_SIZE = re.compile(r"(?i)(?<![a-z\d])(\d\d+(k|m)|\d+(bt|mb|gb))(?![a-z\d])")  # as in train_10M or sample-10BT
_BOTH_SPLITS = re.compile(r"(?i)train(ing)?[-_+ ](and[-_ ])?(val|valid|validation|dev|test)$")
_LEFTOVER = re.compile(r"(?i)(~|\.(bak|backup|old|orig|tmp|partial|crdownload|swp)|\.\w+\.part)$")
_MOST_NAMED_TEXTS = 100  # among more text files, "Trash.txt" is the title of a document
_MOST_SIZES = 3  # more names with sizes in them are shards
_FEW_SHAPES = 4096
_LEAST_REST = 10  # if all else is smaller by this factor, the marked files may well be the data


class Aside(NamedTuple):
    """A file or a folder with such a name."""

    name: str  # with a slash before it
    files: list[File]
    reason: str
    is_clear: bool  # whether the name leaves no doubt
    is_sure: bool  # whether there is enough other data, too
    is_copy: bool


def set_aside(names: dict[File, str]) -> Iterator[Aside]:
    """The names are those below a folder. What is all that the folder holds is what the user asks for."""
    shapes = set(map(shape_of, names.values()))
    if len(shapes) < _FEW_SHAPES and not any(_parse(part)[0] for shape in shapes for part in shape.split("/")):
        return  # so that numbered shards cost little
    titles = titled_texts(names)
    folders: dict[str, list[File]] = defaultdict(list)
    entries: dict[str, list[File]] = defaultdict(list)  # a folder's name ends in a slash
    for file, name in names.items():
        folders[name.rpartition("/")[0]].append(file)
        if file not in titles or _LEFTOVER.search(name):
            entries[name].append(file)
    for folder, files in folders.items():
        while folder:
            entries[f"{folder}/"] += files
            folder = folder.rpartition("/")[0]
    marked, rest = _marked(list(entries)), set(names)
    for marker in _MARKERS if marked else ():
        files = [file for name in marked[marker] for file in entries[name] if file in rest]
        if files and (others := rest.difference(files)):
            is_sure = marker.verdict == "sure" and _LEAST_REST * _size(others) >= _size(set(files))
            for name in sorted(marked[marker]):
                if own := [file for file in entries[name] if file in rest]:
                    rest.difference_update(own)
                    yield Aside(
                        name.rstrip("/"),
                        own,
                        marker.reason,
                        marker.verdict == "sure",
                        is_sure,
                        marker.verdict == "copy",
                    )


def titled_texts(names: dict[File, str]) -> set[File]:
    """The text files, if there are so many that their names are the titles of documents."""
    texts = {file for file, name in names.items() if format_by_name(name) in (None, PRESUMED_TEXT)}
    return texts if len(texts) > _MOST_NAMED_TEXTS else set()


def may_be_set_aside(name: str) -> bool:
    """Whether a path has one of the words that leave no doubt."""
    return any((marker := _parse(shape_of(part))[0]) and marker.verdict == "sure" for part in name.split("/"))


def _marked(entries: list[str]) -> dict[_Marker, set[str]]:
    plain: dict[tuple[str, str], list[str]] = defaultdict(list)  # by their folder and their words
    suspects, marked, sizes = [], defaultdict(set), defaultdict(list)
    for name in entries:
        folder, _, last = name.rstrip("/").rpartition("/")
        marker, rest = _parse(shape_of(last))
        if marker:
            suspects.append((name, last, marker, (folder, rest)))
        else:
            plain[folder, rest].append(name)
    for name, last, marker, key in suspects:
        counts_alone = marker.alone == "always" or (marker.alone != "never" and name.endswith("/"))
        if key in plain or (counts_alone and not key[1]):
            marked[marker].update(plain[key] if marker is _REFINED else [name])
        elif _WITH_CAUSE.search(last):  # as in rejected_toxic/, but perhaps also in rejected_papers/
            marked[_UNWANTED].add(name)
        elif marker is _SMALLER and _SIZE.search(last) and name.endswith("/"):
            sizes[key].append(name)
    for names in (names for names in sizes.values() if len(names) <= _MOST_SIZES):
        marked[_SMALLER].update(sorted(names, key=len)[:-1])
    return marked


@lru_cache(_FEW_SHAPES)
def _parse(name: str) -> tuple[_Marker | None, str]:
    """The marker in the name of a file or folder, and its other words."""
    if _LEFTOVER.search(name):
        return _LEFTOVERS, ""
    words = " ".join(words_of(_BOTH_SPLITS.sub("trainval", _SIZE.sub("", stem_of(name)))))
    match = _WORDS.search(words)
    rest = _IDLE.sub("", words.replace(match[0], "") if match else words)
    return _BY_WORDS[match[1]] if match else _SMALLER if _SIZE.search(name) else None, " ".join(rest.split())


def _size(files: set[File]) -> int:
    return sum(abs(file.size) for file in files)
