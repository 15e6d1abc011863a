"""Which files a source meant in streampack 0.1. Runs that began with it depend on this, so it never changes."""

import re
from typing import Any

from ..errors import DataError
from ..formats.kinds import PRESUMED_TEXT, extension
from ..source import HubDataset
from ..storage.base import File
from .cards import Card
from .expand_paths import Found
from .names import common_folder

COMPRESSED = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz"})
_FORMAT_OF_EXTENSION = {
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["parquet", "pq", "parq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
    **dict.fromkeys(["txt", "text"], PRESUMED_TEXT),
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
}
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|metadata|meta|manifest|index|stats|info|schema|config)\.json"
    r"|.*[._-](meta|metadata|manifest)\.json|(metadata|manifest)\.(csv|tsv|txt|ya?ml)"
    r"|_(success|metadata|common_metadata|started.*|committed.*)"
    r"|(md5|sha\d*|check)_?sums?(\.\w+)?|.*\.(md5|sha\d*|sha\d+sum|crc|sig|asc|idx|lock|incomplete)"
    r"|cache-[0-9a-f]{16}.*\.arrow"  # what Dataset.map leaves in a save_to_disk folder
)
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|citation)([_-][\w-]*)?(\.(md|txt|rst|html|cff))?|desktop\.ini")
_BINARY = re.compile(
    r".*\.(pyc|pyo|so|o|a|dll|exe|dylib|class|jar|whl|zip|tar|tgz|7z|rar|bin|npy|npz|pt|pth|pkl|safetensors|db"
    r"|sqlite|png|jpe?g|gif|ico|bmp|webp|tiff?|pdf|docx?|xlsx?|pptx?|mp3|mp4|wav|ogg|ttf|otf|woff2?|mo)(\.\w{2,3}z?)?"
)
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def data_files(found: Found, format: str | None) -> dict[File, str]:
    """The files that were trained on, with their formats."""
    pattern, origin, _ = found
    files = [file for file in found.files if file.storage.is_matched_itself(file)]
    labels = {file: file.label for file in files}
    formats = {file: _FORMAT_OF_EXTENSION.get(extension(label, COMPRESSED)[0]) for file, label in labels.items()}
    names = {file: label.rpartition("/")[2].lower() for file, label in labels.items()}
    kept = files if origin == "file" else [file for file in files if not _METADATA.fullmatch(names[file])]
    if found.is_folder:
        root = len(common_folder(list(labels.values())))
        kept = [
            file
            for file in kept
            if "/." not in labels[file][root:]
            and not _ABOUT.fullmatch(names[file])
            and not _BINARY.fullmatch(names[file])
        ]
        unknown = [file for file in kept if formats[file] is None]
        tables = [file for file in kept if formats[file] not in (None, PRESUMED_TEXT)]
        if 2 * sum(file.size for file in unknown) > sum(file.size for file in kept) and 2 * len(tables) < len(kept):
            formats |= {file: "text" for file in tables if formats[file] in ("json", "csv", "tsv")}
        elif format is None:
            kept = [file for file in kept if formats[file]]
    if not kept:
        raise DataError(f"{pattern} holds none of the files that this run began with. Restore them.")
    return {file: format or formats[file] or PRESUMED_TEXT for file in kept}


def hub_patterns(dataset: HubDataset, card: Card) -> tuple[list[str], bool]:
    """The hf:// paths, and whether they are those of the split alone."""
    config = card.choose(dataset.config)
    root = "/".join(filter(None, [f"hf://datasets/{dataset.name}@{dataset.revision}", config.get("data_dir")]))
    if "data_files" not in config:
        return [root], False
    entries = _as_list(config["data_files"])
    splits = {"train": entries}
    if isinstance(entries[0], dict):
        splits = {entry["split"]: _as_list(entry["path"]) for entry in entries}
    split = "train" if dataset.split == "all" and "all" not in splits else dataset.split  # see `files_of_split`
    if split not in splits:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(splits)}.")
    return [f"{root}/{path.removeprefix('./')}" for path in splits[split]], True


def files_of_split(dataset: HubDataset, commit: str, files: list[File]) -> list[File]:
    """Where the card lists no files, their names tell the split; if none does, all are for training."""

    def named(split: str) -> list[File]:
        word = re.compile(rf"[/\-._ 0-9]({_SPLIT_WORDS.get(split, re.escape(split))})[/\-._ 0-9]")
        return [file for file in files if word.search(file.label.partition(commit)[2])]

    present = [split for split in _SPLIT_WORDS if named(split)] or ["train"]
    # "all" is what lets a dataset be made that the newer rules refuse, and the run then had the training split.
    split = "train" if dataset.split == "all" and not named("all") else dataset.split
    chosen = named(split) or (files if present == [split] else [])
    if not chosen:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(present)}.")
    return chosen


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
