"""Which files a source means, and the format of each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import DataError, warn_once
from ..formats.kinds import ARCHIVES, PRESUMED_TEXT, SPLIT_ARCHIVE, format_by_name, kind_by_name
from ..source import HubDataset, Source
from ..storage.base import File
from ..storage.disk import Disk
from ..storage.fingerprints import Fingerprints, fingerprints_of
from ..storage.retries import redact
from .cards import Card, files_by_split, folder_of, look_up, paths_by_split
from .exclusion import EXCLUDED, excluded_files
from .expand_paths import Found, find_all
from .names import common_folder, names_below
from .selection import Selection, namesakes, outdated_files
from .splits import Splits, canonical, choose_split, is_usual, splits_named, warn_of_doubt

_IN_NO_SPLIT = "in none of the splits that `datasets` would load (name a file to include it)"
_MOST_NAMED = 5


class Listing(NamedTuple):
    """The files of a source, in reading order."""

    files: list[File]
    formats: list[str]
    revision: str | None = None  # the commit, if they are a Hub dataset's
    left_out: Mapping[File, str] = {}  # with the reasons. A changed run may have to look at them once more.
    fingerprints: Fingerprints = ()


def discover(source: Source, revision: str | None) -> Listing:
    listing = _Discovery(source).listing(revision)
    by_reason = defaultdict(list)
    for file, reason in listing.left_out.items():
        by_reason[reason].append(file.label)
    for reason, labels in by_reason.items():
        if reason != EXCLUDED:
            warn_once(f"left out as {reason}: {_some(labels)}")
    _warn_of_mixed_files(listing)
    return listing._replace(fingerprints=fingerprints_of(listing.files, source.sequential))


class _Discovery:
    """Narrows all that lies under a source's paths down to its data, and that to the split that it asks for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kept: dict[File, str] = {}
        self._left_out: dict[File, str] = {}
        self._undeclared: list[File] = []  # only their names can tell their splits
        self._excluded: set[File] = set()
        self._has_code = False

    def listing(self, revision: str | None) -> Listing:
        source = self._source
        if isinstance(source.data, HubDataset):
            revision = self._add_repository(source.data, source.data.revision or revision)
        else:
            paths: Any = source.data if isinstance(source.data, list | tuple) else [source.data]
            for found in self._find([os.fspath(path) for path in paths]):
                self._add(found)
        for path, count in Counter(file.path for file in self._kept).items():
            if count > 1:
                raise DataError(
                    f"{redact(path)} is named {count} times, so its text would be repeated. Name it once; "
                    "to see it more often, make it a Source with a weight."
                )
        if self._undeclared:
            self._split_by_names(self._undeclared)
        left_out = self._left_out | dict.fromkeys(self._excluded, EXCLUDED)
        if not (kept := {file: format for file, format in self._kept.items() if file not in left_out}):
            raise DataError(f"exclude={source.exclude!r} leaves out every file of its source. Narrow it.")
        return Listing(list(kept), list(kept.values()), revision, left_out)

    def _find(self, paths: list[str]) -> list[Found]:
        finds = find_all(self._source, paths)
        self._excluded.update(excluded_files(self._source, [file for found in finds for file in found.files]))
        return finds

    def _add(self, found: Found) -> None:
        root = common_folder([file.label for file in found.files])
        files = [file for file in found.files if file not in self._excluded]
        self._undeclared += [file for file in found.files if file in self._excluded]  # they still show the splits
        readme = next((file for file in files if file.label == f"{root}/README.md"), None)
        if found.is_folder and readme and self._add_clone(Card.read(root, readme), found):
            return
        selection = Selection(files, self._source.format, root)
        if found.origin != "file":
            outdated = outdated_files([*files, *_delta_log_beside(found, root)])
            selection.leave_out(outdated, "replaced in a later version of their Delta Lake table")
            selection.sort_out(found.is_folder)
        if files and not selection.kept and not self._excluded & set(found.files):
            raise _no_data(found.pattern, selection.left_out)
        if any(file.label == f"{root}/dataset_dict.json" for file in files) and self._source.split != "all":
            self._add_declared(root, _by_folder(selection), selection.kept)
        else:
            self._kept |= selection.kept
            self._undeclared += selection.kept
        self._left_out |= selection.left_out
        self._has_code |= selection.is_code and bool(selection.kept)

    def _add_clone(self, card: Card, found: Found) -> bool:
        """Go by the card of a repository that was downloaded, perhaps in part. False if it names none of the files."""
        configs = card.downloaded({file.label[len(card.dataset) :]: file for file in found.files})
        if len(configs) > 1 and self._source.split != "all":
            choices = [
                f"{config.get('config_name')} is {paths_by_split(card.dataset, config).get('train', [])}"
                for config, _ in configs
            ]
            raise DataError(
                f"{card.dataset} holds several configs of a dataset, whose texts may overlap. Name the training "
                f"files of one as the source: {_some(choices)}. To read all that is there, held-out files too, pass "
                "Source(..., split='all')."
            )
        if len(configs) == 1:
            self._add_config(card.dataset, configs[0][1], found.files)
        return len(configs) == 1

    def _add_repository(self, dataset: HubDataset, revision: str | None) -> str:
        dataset, card = look_up(self._source, dataset, revision)
        commit = str(dataset.revision)
        config = card.choose(dataset.config)
        is_one_of_many, lists_files = len(card.configs) > 1, bool(config.get("data_files"))
        (found,) = self._find([f"hf://datasets/{dataset.name}@{commit}{folder_of(config) * is_one_of_many}/"])
        files = {file.label.partition(commit)[2]: file for file in found.files}
        has_script = f"/{dataset.name.rpartition('/')[2]}.py" in files and not lists_files
        splits = {} if has_script else files_by_split(config, files)
        is_found = dataset.split == "all" or any(splits[split] for split in splits_named(splits, dataset.split))
        if not is_found and (lists_files or not is_usual(dataset.split)):
            self._add_as_named(dataset, config, found, list(splits))
        elif lists_files or any(splits.values()):
            # The files beside those that such a config lists are mostly those of the other configs.
            self._add_config(dataset.name, splits, [] if is_one_of_many and lists_files else found.files)
        else:
            why = "has a loading script, which is not run" if has_script else "has no file that `datasets` would load"
            warn_once(f"{dataset.name} {why}. Its files are read as those of a folder would be.")
            self._add(found)
        return commit

    def _add_as_named(self, dataset: HubDataset, config: dict[str, Any], found: Found, present: list[str]) -> None:
        """A split that `datasets` does not find: of files with unknown extensions, or with a word of its own."""
        commit = str(dataset.revision)
        paths = paths_by_split(f"hf://datasets/{dataset.name}@{commit}", config)
        if config.get("data_files"):
            finds = self._find([path for split in splits_named(paths, dataset.split) for path in paths[split]])
        else:
            word = re.compile(rf"[/\-._ 0-9]{re.escape(dataset.split)}[/\-._ 0-9]")
            names = {file: file.label.partition(commit)[2] for file in found.files}
            files = [
                file for file, name in names.items() if name.startswith(f"{folder_of(config)}/") and word.search(name)
            ]
            finds = [found._replace(files=files)] if files else []
        if not finds:
            raise self._no_split(dataset.name, present or list(paths))
        for each in finds:
            self._add(each)
        self._undeclared = []

    def _add_config(self, dataset: str, splits: Splits, beside: list[File]) -> None:
        """Those files of `beside` that are in no split are reported as left out."""
        declared: dict[str, list[File]] = {}
        formats: dict[File, str] = {}
        for split, files in splits.items():
            selection = Selection(files, self._source.format)
            selection.sort_out(is_folder=False)  # the library would take a vocabulary or a licence for data
            declared[split], formats = list(selection.kept), formats | selection.kept
            self._left_out |= selection.left_out
        others = Selection([file for file in beside if file not in formats and file not in self._left_out], None)
        others.sort_out(is_folder=True)
        others.leave_out([file for file in others.kept if not format_by_name(file.label)], "of an unknown kind")
        others.leave_out(others.kept, _IN_NO_SPLIT)
        self._left_out |= others.left_out
        self._add_declared(dataset, declared, formats)

    def _add_declared(self, dataset: str, declared: Splits, formats: dict[File, str]) -> None:
        names = {file: file.label.rpartition("/")[2] for file in formats}  # the folders are the publisher's to explain
        choice = choose_split(names, self._source.split, declared=declared)
        if not choice.kept:
            raise self._no_split(dataset, choice.present)
        warn_of_doubt([file for file in choice.doubtful if file not in self._excluded])
        self._kept |= {file: formats[file] for file in choice.kept}
        self._left_out |= choice.left_out

    def _split_by_names(self, files: list[File]) -> None:
        split, root = self._source.split, common_folder([file.label for file in files])
        default = split if split and canonical(root.rpartition("/")[2]) == canonical(split) else "train"
        choice = choose_split(names_below(root, files), split, default=default, is_code=self._has_code)
        # If no file is of the split, an archive may hold it. But one that is named as held out has no training text.
        may_be_inside = not choice.kept and canonical(split or "train") != "train"
        archives = [file for file in files if may_be_inside and self._kept.get(file) == "archive"]
        if not (choice.kept or archives):
            raise self._no_split(root, choice.present)
        if len(choice.doubtful) < len(files):  # held-out files alone are what the user asks for
            warn_of_doubt([file for file in choice.doubtful if file not in self._excluded])
        for file in archives:
            self._kept[file] = SPLIT_ARCHIVE
            del choice.left_out[file]
        self._left_out |= choice.left_out

    def _no_split(self, dataset: str, present: list[str]) -> DataError:
        others = [file.label for file, reason in self._left_out.items() if reason == _IN_NO_SPLIT]
        remark = f" These files are in no split, and can be named in a Source: {_some(others)}." if others else ""
        return DataError(
            f"{dataset} has no split {self._source.split or 'train'!r}. It has: {', '.join(present) or 'none'}. "
            f"Choose one with split=, or all with split='all'.{remark}"
        )


def _by_folder(selection: Selection) -> Splits:
    """`DatasetDict.save_to_disk` writes a folder for each split."""
    folders = defaultdict(list)
    for file in selection.kept:
        folders[selection.names[file].split("/")[1]].append(file)
    return folders


def _delta_log_beside(found: Found, folder: str) -> list[File]:
    """A glob such as table/*.parquet does not find the table's log by itself."""
    if found.is_folder or not os.path.isdir(f"{folder}/_delta_log"):
        return []
    return Disk(f"{folder}/_delta_log").find()[1]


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
