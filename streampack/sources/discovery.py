"""Which files a source names, and the format of each."""

import os
import re
from collections import Counter
from typing import NamedTuple

from .._util.threads import map_concurrently
from ..errors import DataError, warn_once
from ..storage.base import File, Origin
from ..storage.content import HEAD_BYTES, Content, peek
from ..storage.retries import redact
from ..storage.schemes import storage_for
from .exclusion import excluded_files, is_excluded
from .names import common_folder
from .source import HubDataset, Source

_COMPRESSED = {"gz", "gzip", "zst", "zstd", "bz2", "xz"}
_FORMAT_OF_EXTENSION = {
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["parquet", "pq", "parq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
    **dict.fromkeys(["txt", "text"], "text"),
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


def extension(label: str) -> tuple[str, bool]:
    """The extension that tells the format, and whether one for compression follows it."""
    parts = label.rpartition("/")[2].lower().split(".")[1:]
    compressed = bool(parts) and parts[-1] in _COMPRESSED
    return "".join(parts[:-1][-1:] if compressed else parts[-1:]), compressed


class Listing(NamedTuple):
    """The files of a source, in reading order."""

    files: list[File]
    formats: list[str]
    revision: str | None = None  # the commit, if they are a Hub dataset's
    excluded: tuple[File, ...] = ()  # by the user. A changed run may have to look at them once more.


def discover(source: Source, revision: str | None) -> Listing:
    if isinstance(source.data, HubDataset):
        from . import hub

        options = source.storage_options or {}
        revision = source.data.revision or revision
        revision, patterns, exact = hub.resolve(source.data, revision, options, source.retry_seconds)
        found = _find_all(source, patterns)
        if not exact:
            found = {file: found[file] for file in hub.files_of_split(source.data, revision, list(found))}
    else:
        paths = source.data if isinstance(source.data, list | tuple) else [source.data]
        found = _find_all(source, [os.fspath(path) for path in paths])
    excluded = excluded_files(source, list(found))
    for file in excluded:
        del found[file]
    if source.format is None:
        _refuse_unnamed_rows(source, found)
    return Listing(list(found), [source.format or format for format in found.values()], revision, tuple(excluded))


def _refuse_unnamed_rows(source: Source, found: dict[File, str]) -> None:
    """Text is the default for an unknown extension, and must not become training on JSON's syntax."""
    unknown = (file for file in found if file.size and extension(file.label)[0] not in _FORMAT_OF_EXTENSION)
    if file := next(unknown, None):
        head, _ = peek(Content(file).text(source.encoding), HEAD_BYTES)
        if re.match(rb'\s*\{ *"[^"\n]*" *:', head):
            raise DataError(
                f"{file.label} looks like JSON rows, but its extension does not say so. "
                "Pass Source(..., format='jsonl'), or format='text' to train on it as it is."
            )


def _find_all(source: Source, patterns: list[str]) -> dict[File, str]:
    storages = [storage_for(pattern, source.storage_options or {}, source.retry_seconds) for pattern in patterns]
    labelled = [redact(pattern) if "://" in pattern else pattern for pattern in patterns]

    def find(index: int) -> tuple[Origin, list[File]] | None:
        try:
            return storages[index].find()
        except DataError:
            if not is_excluded(source, labelled[index]):  # a file that is left out need not be there
                raise
            return None

    indices, is_remote = range(len(patterns)), any(storage.remote for storage in storages)
    found: dict[File, str] = {}
    for pattern, listing in zip(
        labelled, map_concurrently(find, indices) if is_remote else map(find, indices), strict=True
    ):
        if listing:
            found |= _data_files(pattern, *listing, source.format)
    for path, count in Counter(file.path for file in found).items():
        if count > 1:
            raise DataError(
                f"{redact(path)} is named {count} times, so its text would be repeated. Name it once; "
                "to see it more often, make it a Source with a weight."
            )
    labels = {file.label for file in found}
    if packed := sorted(label for label in labels if extension(label)[1] and label.rpartition(".")[0] in labels):
        warn_once(f"{packed[0]} is read beside an unpacked file of its name. If that is a copy, its text is repeated.")
    return found


def _data_files(pattern: str, origin: Origin, files: list[File], format: str | None) -> dict[File, str]:
    """The files to train on, with their formats. A file named outright is always one."""
    if not files:
        raise DataError(f"No file matches {pattern}. Check the path; in a glob, ** matches folders at any depth.")
    labels = {file: file.label for file in files}
    formats = {file: _FORMAT_OF_EXTENSION.get(extension(label)[0]) for file, label in labels.items()}
    names = {file: label.rpartition("/")[2].lower() for file, label in labels.items()}
    kept = files if origin == "file" else [file for file in files if not _METADATA.fullmatch(names[file])]
    if origin == "folder" or (origin == "glob" and pattern.endswith("*")):
        if "dataset_dict.json" in names.values():
            raise DataError(f"{pattern} holds several splits. Name the folder of one, such as {pattern}/train.")
        root = len(common_folder(list(labels.values())))
        kept = [
            file
            for file in kept
            if "/." not in labels[file][root:]
            and not _ABOUT.fullmatch(names[file])
            and not _BINARY.fullmatch(names[file])
        ]
        unknown = [file for file in kept if formats[file] is None]
        tables = [file for file in kept if formats[file] not in (None, "text")]
        if 2 * sum(file.size for file in unknown) > sum(file.size for file in kept) and 2 * len(tables) < len(kept):
            # Source code or the like: its JSON and CSV files are text, not tables of documents.
            formats |= {file: "text" for file in tables if formats[file] in ("json", "csv", "tsv")}
            if tables and format is None:
                warn_once(
                    f"{pattern} is mostly files of unknown formats, so they are trained on as plain text, as is any "
                    f"JSON or CSV beside them. If {labels[tables[0]]} and its like are the data, name them in a glob."
                )
        elif format is None:
            kept = [file for file in kept if formats[file]]
    left_out = sorted(labels[file] for file in set(files) - set(kept))
    listed = ", ".join(left_out[:8]) + (f" and {len(left_out) - 8:,} more" if len(left_out) > 8 else "")
    if not kept:
        raise DataError(f"{pattern} holds no data files, only {listed}. To train on those, name them in a list.")
    if left_out:
        warn_once(f"left out of {pattern}, as not data (name a file to include it): {listed}")
    return {file: formats[file] or "text" for file in kept}
