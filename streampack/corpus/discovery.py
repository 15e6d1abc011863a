"""Which files a source means, and the format of each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..errors import DataError, warn_once
from ..formats.kinds import ARCHIVES, PRESUMED_TEXT, SPLIT_ARCHIVE, format_by_name, kind_by_name
from ..source import HubDataset, Source
from ..storage.base import File
from ..storage.retries import redact
from . import hub
from .cards import Card, files_by_split, folder_of, paths_by_split
from .delta import log_beside, outdated_files
from .exclusion import excluded_files
from .expand_paths import Found, find_all
from .names import common_folder
from .selection import HELD_OUT, Selection, namesakes
from .splits import canonical, is_usual, splits_of, warn_of_doubt

EXCLUDED = "matched by exclude="
_MOST_NAMED = 5


class Listing(NamedTuple):
    """The files of a source, in reading order."""

    files: list[File]
    formats: list[str]
    revision: str | None = None  # the commit, if they are a Hub dataset's
    left_out: Mapping[File, str] = {}  # with the reasons. A changed run may have to look at them once more.


def discover(source: Source, revision: str | None) -> Listing:
    listing = _Discovery(source).listing(revision)
    by_reason = defaultdict(list)
    for file, reason in listing.left_out.items():
        by_reason[reason].append(file.label)
    for reason, labels in by_reason.items():
        if reason != EXCLUDED:
            warn_once(f"left out as {reason}: {_some(labels)}")
    _warn_of_mixed_files(listing)
    return listing


class _Discovery:
    """Narrows all that lies under a source's paths down to its data."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kept: dict[File, str] = {}
        self._left_out: dict[File, str] = {}
        self._unsplit: list[File] = []  # those whose split no card has told
        self._code: set[File] = set()
        self._excluded: set[File] = set()

    def listing(self, revision: str | None) -> Listing:
        source = self._source
        if isinstance(source.data, HubDataset):
            revision = self._add_repository(source.data, source.data.revision or revision)
        else:
            found = find_all(source, _paths(source))
            self._excluded = set(excluded_files(source, [file for each in found for file in each.files]))
            for each in found:
                self._add(each)
        for path, count in Counter(file.path for file in self._kept).items():
            if count > 1:
                raise DataError(
                    f"{redact(path)} is named {count} times, so its text would be repeated. Name it once; "
                    "to see it more often, make it a Source with a weight."
                )
        self._keep_split()
        left_out = self._left_out | dict.fromkeys(self._excluded, EXCLUDED)
        if not (kept := {file: format for file, format in self._kept.items() if file not in left_out}):
            raise DataError(f"exclude={source.exclude!r} leaves out every file of its source. Narrow it.")
        return Listing(list(kept), list(kept.values()), revision, left_out)

    def _add(self, found: Found) -> None:
        root = common_folder([file.label for file in found.files])
        files = [file for file in found.files if file not in self._excluded]
        self._unsplit += [
            file for file in found.files if file in self._excluded
        ]  # they still show that there are splits
        readme = next((file for file in files if file.label == f"{root}/README.md"), None)
        if found.is_folder and readme and self._add_clone(Card.read(root, readme), found):
            return
        selection = Selection(files, self._source.format, root)
        if found.origin != "file":
            selection.leave_out(
                outdated_files([*files, *log_beside(found, root)]),
                "replaced in a later version of their Delta Lake table",
            )
            selection.sort_out(found.is_folder)
        if files and not selection.kept and not self._excluded & set(found.files):
            raise _no_data(found.pattern, selection.left_out)
        if any(file.label == f"{root}/dataset_dict.json" for file in files) and self._source.split != "all":
            self._add_splits(root, _by_folder(selection), selection.kept)
        else:
            self._kept |= selection.kept
            self._unsplit += selection.kept
        self._left_out |= selection.left_out
        self._code.update(selection.kept if selection.is_code else ())

    def _add_clone(self, card: Card, found: Found) -> bool:
        """Go by the card of a repository that was downloaded, perhaps in part. False if it names none of the files."""
        names = {file.label[len(card.dataset) :]: file for file in found.files}
        for configs in ([card.default], card.configs) if card.configs else ():
            present = [
                config
                for config in configs
                if config and any(name.startswith(f"{folder_of(config)}/") for name in names)
            ]
            filled = [
                (config, splits) for config in present if any((splits := files_by_split(config, list(names))).values())
            ]
            if len(filled) > 1 and self._source.split != "all":
                choices = _some(
                    [
                        f"{config.get('config_name')} is {paths_by_split(card.dataset, config).get('train', [])}"
                        for config, _ in filled
                    ]
                )
                raise DataError(
                    f"{card.dataset} holds several configs of a dataset, whose texts may overlap. Name the training "
                    f"files of one as the source: {choices}. To read all that is there, held-out files too, pass "
                    "Source(..., split='all')."
                )
            if len(filled) == 1:
                self._add_config(card.dataset, filled[0][1], names)
                return True
        return False

    def _add_repository(self, dataset: HubDataset, revision: str | None) -> str:
        dataset, card = hub.look_up(self._source, dataset, revision)
        commit = str(dataset.revision)
        config, root = card.choose(dataset.config), f"hf://datasets/{dataset.name}@{commit}"
        is_one_of_many = len(card.configs) > 1
        (found,) = find_all(self._source, [f"{root}{folder_of(config) * is_one_of_many}/"])
        self._excluded = set(excluded_files(self._source, found.files))
        names = {file.label.partition(commit)[2]: file for file in found.files}
        has_script = f"/{dataset.name.rpartition('/')[2]}.py" in names and not config.get("data_files")
        splits = {} if has_script else files_by_split(config, list(names))
        is_filled = any(splits[name] for name in _named(splits, dataset.split))
        if not is_filled and dataset.split != "all" and ("data_files" in config or not is_usual(dataset.split)):
            self._add_as_named(dataset, config, root, list(splits))
            return commit
        if any(splits.values()) or config.get("data_files"):
            self._add_config(
                dataset.name, splits, names, tells_of_others=not (is_one_of_many and "data_files" in config)
            )
            return commit
        why = "has a loading script, which is not run" if has_script else "has no file that `datasets` would load"
        warn_once(f"{dataset.name} {why}. Its files are read as those of a folder would be.")
        self._add(found)
        return commit

    def _add_as_named(self, dataset: HubDataset, config: dict[str, Any], root: str, present: list[str]) -> None:
        """A split that `datasets` does not find: of files with unknown extensions, or with a word of its own."""
        paths = paths_by_split(root, config)
        if config.get("data_files"):
            finds = find_all(self._source, [path for name in _named(paths, dataset.split) for path in paths[name]])
        else:
            word = re.compile(rf"[/\-._ 0-9]{re.escape(dataset.split)}[/\-._ 0-9]")
            (found,) = find_all(self._source, paths["train"])
            files = [file for file in found.files if word.search(file.label.partition(str(dataset.revision))[2])]
            finds = [found._replace(files=files)] if files else []
        if not finds:
            raise self._no_split(dataset.name, present or list(paths))
        for found in finds:
            self._excluded.update(excluded_files(self._source, found.files))
            self._add(found)
        self._unsplit = []

    def _add_config(
        self, dataset: str, splits: dict[str, list[str]], names: dict[str, File], tells_of_others: bool = True
    ) -> None:
        in_splits: dict[str, list[File]] = {}
        formats: dict[File, str] = {}
        for split, found in splits.items():
            selection = Selection([names[name] for name in found], self._source.format)
            selection.sort_out(is_folder=False)  # the library would take a vocabulary or a licence for data
            in_splits[split], formats = list(selection.kept), formats | selection.kept
            self._left_out |= selection.left_out
        if self._source.split in (None, "train"):
            marks, doubtful = splits_of(
                {file: file.label.rpartition("/")[2] for file in in_splits.get("train", ())}, "train"
            )
            warn_of_doubt([*doubtful, *(file for file, split in marks.items() if split != "train")])
        others = Selection(
            [file for file in names.values() if file not in formats and file not in self._left_out], None
        )
        others.sort_out(is_folder=True)
        others.leave_out([file for file in others.kept if not format_by_name(file.label)], "of an unknown kind")
        others.leave_out(others.kept, "in none of the splits that `datasets` would load (name a file to include it)")
        self._left_out |= others.left_out if tells_of_others else {}
        self._add_splits(dataset, in_splits, formats)

    def _add_splits(self, dataset: str, splits: dict[str, list[File]], formats: dict[File, str]) -> None:
        wanted = self._source.split or "train"
        names = _named(splits, wanted)
        if not (chosen := dict.fromkeys(file for name in names for file in splits[name])):
            raise self._no_split(dataset, [name for name, files in splits.items() if files])
        self._kept |= {file: formats[file] for file in chosen}
        reason = HELD_OUT if wanted == "train" else f"not of the split {wanted!r}"
        self._left_out |= {file: reason for files in splits.values() for file in files if file not in chosen}

    def _keep_split(self) -> None:
        if not (files := self._unsplit):
            return
        split, root = self._source.split, common_folder([file.label for file in files])
        is_named_so = canonical(root.rpartition("/")[2]) == canonical(split or "")
        selection = Selection(files, None, root)
        present = selection.keep_split(split, bool(self._code), split if split and is_named_so else "train")
        if len(selection.doubtful) < len(files):  # held-out files alone are what the user asks for
            warn_of_doubt([file for file in selection.doubtful if file not in self._excluded])
        if not selection.kept:  # an archive's splits show only inside it
            if not (archives := [file for file in files if self._kept.get(file) == "archive"]):
                raise self._no_split(root, present)
            selection.left_out = {file: why for file, why in selection.left_out.items() if file not in archives}
            self._kept |= dict.fromkeys(archives, SPLIT_ARCHIVE)
        self._left_out |= selection.left_out

    def _no_split(self, dataset: str, present: list[str]) -> DataError:
        others = [file.label for file, reason in self._left_out.items() if "none of the splits" in reason]
        remark = f" These files are in no split, and can be named in a Source: {_some(others)}." if others else ""
        return DataError(
            f"{dataset} has no split {self._source.split or 'train'!r}. It has: {', '.join(present) or 'none'}. "
            f"Choose one with split=, or all with split='all'.{remark}"
        )


def _named(splits: Collection[str], wanted: str) -> list[str]:
    """A card may have a split that is really called "all"."""
    return (
        [wanted]
        if wanted in splits
        else [name for name in splits if wanted == "all" or canonical(name) == canonical(wanted)]
    )


def _paths(source: Source) -> list[str]:
    paths: Any = source.data if isinstance(source.data, list | tuple) else [source.data]
    return [os.fspath(path) for path in paths]


def _by_folder(selection: Selection) -> dict[str, list[File]]:
    """`DatasetDict.save_to_disk` writes a folder for each split."""
    folders = defaultdict(list)
    for file in selection.kept:
        folders[selection.names[file].split("/")[1]].append(file)
    return folders


def _no_data(pattern: str, left_out: dict[File, str]) -> DataError:
    largest = max(left_out, key=lambda file: file.size)
    kind = kind_by_name(largest.label)
    remedy = kind.advice if kind and kind.name == left_out[largest] else "To train on such files, name them in a list."
    return DataError(
        f"{pattern} holds no data files. The largest file, {largest.label}, is left out as "
        f"{left_out[largest]}. {remedy}"
    )


def _warn_of_mixed_files(listing: Listing) -> None:
    texts = [file for file, format in zip(listing.files, listing.formats, strict=True) if format == PRESUMED_TEXT]
    if texts and set(listing.formats) - {PRESUMED_TEXT, "text", *ARCHIVES}:
        warn_once(
            f"plain text files are trained on beside tables of rows: {_some([file.label for file in texts])}. If they "
            "are no training text, leave them out with Source(exclude=...)."
        )
    for files in namesakes({file: file.label for file in listing.files})[:1] if "text" not in listing.formats else ():
        warn_once(f"{_some([file.label for file in files])} are all read. If they are copies, their text is repeated.")


def _some(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(labels[:_MOST_NAMED]) + more
