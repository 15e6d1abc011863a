"""Which files a source means, and the format of each."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from ..errors import DataError, warn_once
from ..formats.kinds import ARCHIVES, PRESUMED_TEXT, SPLIT_ARCHIVE, TOKENS, format_by_name, kind_by_name, stem_of
from ..source import HubDataset, Source
from ..storage.base import File
from ..storage.disk import Disk
from ..storage.fingerprints import Fingerprints, fingerprints_of
from ..storage.retries import redact
from .cards import Card, files_by_split, folder_of, look_up, paths_by_split
from .duplicate_files import WHILE_RUNNING, identical
from .exclusion import EXCLUDED, excluded_files
from .expand_paths import Found, find_all
from .names import common_folder, names_below, some
from .selection import Selection, namesakes, outdated_files
from .set_aside import Aside, set_aside, titled_texts
from .shards import Shards, superseded
from .splits import (
    Splits,
    also_held_out,
    canonical,
    choose_split,
    has_split_word,
    is_usual,
    splits_named,
    warn_of_doubt,
    words_of,
)
from .token_files import sidecars, take_token_files, with_their_tokens, with_token_files

_IN_NO_SPLIT = "in none of the splits that `datasets` would load (name a file to include it)"
_LEAST_SHARE = 10  # a table of another format that is smaller than the data by this factor is about the data


class Listing(NamedTuple):
    """The files of a source, in reading order."""

    files: list[File]
    formats: list[str]
    revision: str | None = None  # the commit, if they are a Hub dataset's
    left_out: Mapping[File, str] = {}  # with the reasons. A changed run may have to look at them once more.
    fingerprints: Fingerprints = ()
    unsplit: frozenset[File] = frozenset()  # those of a repository that `datasets` would not load
    is_code: bool = False


def discover(source: Source, revision: str | None) -> Listing:
    listing = _Discovery(source).listing(revision)
    by_reason = defaultdict(list)
    for file, reason in listing.left_out.items():
        by_reason[reason].append(file.label)
    for reason, labels in by_reason.items():
        if reason != EXCLUDED:
            warn_once(f"left out as {reason}: {some(labels)}")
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
        self._finds: list[Found] = []
        self._unnamed: list[dict[File, str]] = []  # the names in each folder or glob that no publisher vouches for
        self._unsplit: set[File] = set()
        self._sidecars: set[File] = set()
        self._has_code = False

    def listing(self, revision: str | None) -> Listing:
        source = self._source
        if isinstance(source.data, HubDataset):
            revision = self._add_repository(source.data, source.data.revision or revision)
        else:
            paths: Any = source.data if isinstance(source.data, list | tuple) else [source.data]
            for found in self._find([os.fspath(path) for path in paths]):
                self._add(found)
        if self._undeclared:
            self._split_by_names(self._undeclared)
        self._leave_out(self._excluded, EXCLUDED)
        if not self._kept:
            raise DataError(f"exclude={source.exclude!r} leaves out every file of its source. Narrow it.")
        shards = Shards(file for found in self._finds for file in found.files)
        self._leave_out_repeats(shards)
        if not (source.allow_missing_shards or self._has_code):
            shards.check_complete(source, self._finds, self._kept)
        paths = {file.path for file in self._kept}
        left_out = {file: reason for file, reason in self._left_out.items() if file.path not in paths}
        listing = Listing(list(self._kept), list(self._kept.values()), revision, left_out)
        return listing._replace(unsplit=frozenset(self._unsplit), is_code=self._has_code)

    def _leave_out(self, files: Iterable[File], reason: str) -> None:
        for file in files:
            self._kept.pop(file, None)
            self._left_out[file] = reason

    def _leave_out_repeats(self, shards: Shards) -> None:
        """What was set aside, and what is there twice. A file that is also named by itself is meant."""
        source, counts = self._source, Counter(file.path for file in self._kept)
        doubts: dict[File, tuple[str, Aside]] = {}
        for names in self._unnamed:
            for aside in set_aside({file: name for file, name in names.items() if file in self._kept}):
                is_named = all(counts[file.path] > 1 for file in aside.files)
                if aside.is_sure or is_named:
                    self._leave_out(aside.files, f"{aside.reason} (name such a path in a list to include it)")
                elif source.split != "all" and not (aside.is_copy and source.allow_copies):
                    root = aside.files[0].label.rsplit("/", names[aside.files[0]].count("/"))[0]
                    doubts |= dict.fromkeys(aside.files, (root, aside))
        for path, count in Counter(file.path for file in self._kept).items():
            if count > 1:
                raise DataError(
                    f"{redact(path)} is named {count} times, so its text would be repeated. Name it once; "
                    "to see it more often, make it a Source with a weight."
                )
        if not (source.allow_copies or self._has_code):
            copies = identical(self._kept, source.sequential, doubts)
            self._leave_out(copies, "copies of other files (Source(allow_copies=True) includes them)")
            shards.refuse_two_exports(self._kept)
        for root, aside in (doubts[file] for file in doubts if file in self._kept):
            raise DataError(
                f"Going by its name, {root}{aside.name} is {aside.reason}, and it would be trained on. To leave it "
                f"out, pass Source(..., exclude={[glob.escape(root.rpartition('/')[2] + aside.name)]!r}). "
                f"{WHILE_RUNNING} To train on it, "
                + ("pass Source(..., allow_copies=True)." if aside.is_copy else "add its path to the source's list.")
            )

    def _find(self, paths: list[str]) -> list[Found]:
        finds = with_token_files(self._source, as_named := find_all(self._source, paths))
        files = list(dict.fromkeys(file for found in (*as_named, *finds) for file in found.files))
        self._sidecars |= sidecars(files)
        self._excluded.update(with_their_tokens(excluded_files(self._source, files), files))
        self._finds += finds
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
            stale = [file for file in superseded(files) if file in selection.kept and not self._source.allow_copies]
            selection.leave_out(stale, "left over from an earlier `save_to_disk`")
        take_token_files(selection, self._source, found, self._sidecars)
        if selection.left_out and not selection.kept and not self._excluded & set(found.files):
            raise _no_data(found.pattern, selection.left_out)
        if any(file.label == f"{root}/dataset_dict.json" for file in files) and self._source.split != "all":
            self._add_declared(root, _by_folder(selection), selection.kept)
        else:
            self._kept |= selection.kept
            self._undeclared += selection.kept
            self._unnamed += [selection.names] * (found.origin != "file" and not selection.is_code)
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
                f"files of one as the source: {some(choices)}. To read all that is there, held-out files too, pass "
                "Source(..., split='all')."
            )
        if len(configs) == 1:
            self._add_config(card.dataset, card.dataset, *configs[0], found.files)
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
            beside = [] if is_one_of_many and lists_files else found.files
            self._add_config(dataset.name, f"hf://datasets/{dataset.name}@{commit}", config, splits, beside)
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
        self._undeclared, self._unnamed = [], []

    def _add_config(self, dataset: str, root: str, config: dict[str, Any], splits: Splits, beside: list[File]) -> None:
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
        if not config.get("data_files"):
            folder = root + folder_of(config)
            unsplit = {file: format for file, format in others.kept.items() if file.label.startswith(f"{folder}/")}
            if declared.get("train") and canonical(self._source.split or "train") in ("train", "all"):
                joining = self._joining(folder, declared, formats, unsplit)
                formats |= {file: others.kept.pop(file) for file in joining}
                declared["train"] = (
                    sorted([*declared["train"], *joining], key=lambda file: file.label)
                    if joining
                    else declared["train"]
                )
                self._unsplit.update(joining)
            self._unnamed.append(names := names_below(folder, formats))
            if list(declared) == ["train"] and self._source.split != "all":  # `datasets` knows fewer words than we do
                self._left_out |= (held_out := also_held_out(names))
                declared["train"] = [file for file in declared["train"] if file not in held_out]
        others.leave_out(others.kept, _IN_NO_SPLIT)
        self._left_out |= others.left_out
        self._add_declared(dataset, declared, formats)

    def _joining(self, root: str, splits: Splits, loaded: dict[File, str], others: dict[File, str]) -> list[File]:
        """Where no card lists the files, `datasets` guesses, and may pass over some that are training text too."""
        names = names_below(root, [*loaded, *others])
        train = splits["train"]
        if all(re.match(r"/data/train-\d{5}-of-", names[file]) for file in train):  # as `push_to_hub` writes them
            return []
        least, formats = sum(file.size for file in train) / _LEAST_SHARE, {loaded[file] for file in train}
        kept = {file: names[file] for file in choose_split(names, None).kept}
        unwanted = {*self._excluded, *also_held_out(kept), *chain(*namesakes(names))}
        unwanted.update(file for aside in set_aside(kept) if aside.is_sure for file in aside.files)
        missed = [
            file
            for file, format in others.items()
            if file in kept and file not in unwanted
            if format in formats or (format != PRESUMED_TEXT and file.size > least)
        ]
        # In train_stories.jsonl the word may be about railways. In train.jsonl, or beside a test set, it is not.
        parts = {part for file in train for part in stem_of(names[file]).split("/") if has_split_word(part)}
        is_chance = len(splits) == 1 and all(map(words_of, parts))
        if missed and not (is_chance and all(others[file] in formats for file in missed)):
            if self._source.split == "all":
                return []
            globs = sorted({glob.escape(names[file].split("/")[1]) for file in missed})
            if any(f"/{name}/" in f"{names[file]}/" for name in globs for file in train):
                globs = [glob.escape(root.rpartition("/")[2] + names[file]) for file in missed]
            raise DataError(
                f"No dataset card says which files of {root} are for training. `datasets` would load "
                f"{some([names[file][1:] for file in train])}, and not {some([names[file][1:] for file in missed])}. "
                f"If that is right, pass exclude={globs!r}. To train on those too, name the files: "
                f"Source('{root}/**/*.*')."
            )
        return missed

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
        choice = choose_split(names := names_below(root, files), split, default=default, is_code=self._has_code)
        # If no file is of the split, an archive may hold it. But one that is named as held out has no training text.
        may_be_inside = not choice.kept and canonical(split or "train") != "train"
        archives = [file for file in files if may_be_inside and self._kept.get(file) == "archive"]
        if not (choice.kept or archives):
            raise self._no_split(root, choice.present)
        held_out = {}
        if split is None and not self._has_code:
            held_out = also_held_out({file: names[file] for file in choice.kept if file not in self._excluded})
        if len(choice.doubtful) < len(files):  # held-out files alone are what the user asks for
            unsettled = [file for file in choice.doubtful if file not in self._excluded and file not in held_out]
            self._settle_doubt(unsettled, root)
        for file in archives:
            self._kept[file] = SPLIT_ARCHIVE
            del choice.left_out[file]
        for file, reason in (choice.left_out | held_out).items():
            self._leave_out([file], reason)

    def _settle_doubt(self, files: list[File], root: str) -> None:
        """Stop for names that may mean a held-out split. A file is meant if it is named, alone or once more."""
        named = {file for found in self._finds if found.origin == "file" for file in found.files}
        by_path = defaultdict(list)
        for file in files:
            by_path[file.path].append(file)
        for _, *others in by_path.values():
            self._leave_out(others, "named twice")
        doubtful = [file for file, *others in by_path.values() if not others and file not in named]
        titles = titled_texts({file: file.label for file in self._kept}) if doubtful else set()
        warn_of_doubt([file for file in doubtful if file in titles])
        if labels := [file.label for file in doubtful if file not in titles]:
            start = len(root.rpartition("/")[0]) + 1
            globs = sorted({re.sub(r"\d+", "*", glob.escape(label[start:])) for label in labels})
            raise DataError(
                f"Going by the name, {some(labels)} may be held out for validation or testing, and would be trained "
                f"on. To leave out such files, pass Source(..., exclude={globs!r}). {WHILE_RUNNING} To train on them, "
                "add their paths, or a glob of them, to the source's list."
            )

    def _no_split(self, dataset: str, present: list[str]) -> DataError:
        others = [file.label for file, reason in self._left_out.items() if reason == _IN_NO_SPLIT]
        remark = f" These files are in no split, and can be named in a Source: {some(others)}." if others else ""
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
    if texts and set(listing.formats) - {PRESUMED_TEXT, "text", TOKENS, *ARCHIVES}:
        warn_once(
            f"plain text files are trained on beside tables of rows: {some([file.label for file in texts])}. If they "
            "are no training text, leave them out with Source(exclude=...)."
        )
