"""Which files release 0.1 read, and how it cut and numbered them. Its states rest on that, so it never changes."""

import codecs
import os
import re
from contextlib import suppress
from itertools import compress
from typing import Any

import xxhash

from ..._util.threads import map_concurrently, report
from ...corpus.cards import Card, look_up
from ...corpus.corpus import FilePlan, Identity
from ...corpus.discovery import Listing
from ...corpus.exclusion import EXCLUDED, excluded_files
from ...corpus.expand_paths import Found, find_all
from ...corpus.files import FileCorpus
from ...corpus.names import common_folder
from ...errors import DamagedFileError, DataError
from ...formats.json_rows import JsonReader
from ...formats.kinds import PRESUMED_TEXT, extension, format_by_name, kind_by_content
from ...formats.options import ReadOptions, TextPlan
from ...source import HubDataset, Source
from ...storage.base import File, Missing
from ...storage.compression import compression_of
from ...storage.content import Content, is_plain_utf8, peek

_HEAD_BYTES, _PIECE_BYTES, _MOST_SURVEYED = 8 << 10, 64 << 10, 64
_TEXT, _JSON = ("text", PRESUMED_TEXT), ("json", "jsonl")
_COMPRESSED = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz"})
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


def old_listing(source: Source, revision: str | None) -> Listing:
    """The files that 0.1 read and their formats, without those that `exclude=` now leaves out."""
    if isinstance(source.data, HubDataset):
        dataset, card = look_up(source, source.data, source.data.revision or revision)
        revision, (paths, is_exact) = dataset.revision, _hub_patterns(dataset, card)
    else:
        given = source.data if isinstance(source.data, list | tuple) else [source.data]
        paths, is_exact = list(map(os.fspath, given)), True
    formats: dict[File, str] = {}
    for found in find_all(source, paths):
        formats |= _data_files(found, source.format)
    files = list(formats) if is_exact else _files_of_split(dataset, list(formats))
    excluded = dict.fromkeys(excluded_files(source, files), EXCLUDED)
    files = [file for file in files if file not in excluded]
    return Listing(files, [formats[file] for file in files], revision, excluded)


def old_identity(listing: Listing) -> Identity:
    """What a state of format 1 holds of these files."""
    root, digest = len(common_folder([file.label for file in listing.files])), xxhash.xxh3_64()
    for file, format in zip(listing.files, listing.formats, strict=True):
        facts = file.label[root:].lstrip("/"), abs(file.size), "text" if format in _TEXT else format
        digest.update("".join(f"{fact}\0" for fact in facts).encode("utf-8", "surrogatepass"))
    size = sum(abs(file.size) for file in listing.files)
    return Identity(digest.hexdigest(), f"{len(listing.files):,} files of {size:,} bytes")


def old_plan(source: Source, options: ReadOptions, listing: Listing, buffer_bytes: int, root: str) -> FilePlan:
    """How 0.1 cut these files into segments. Today's code agrees on Parquet's row groups."""
    # A larger window made no difference to 0.1, and up to this one today's ranges have the size that they had then.
    plan = FileCorpus(source, options, listing, min(buffer_bytes, 1 << 20)).plan(root)

    def is_whole(part: int) -> bool:
        file = listing.files[part]
        head = file.read(0, _HEAD_BYTES)
        is_plain = compression_of(file.label, head) in ("lz4", "brotli") or is_plain_utf8(file, head, options.encoding)
        return not is_plain or (plan.formats[part] in _JSON and not _had_row_a_line(head))

    ranged = list(_ranges(plan, source, options))
    if len(plan.names) <= _MOST_SURVEYED:
        whole = list(compress(ranged, map_concurrently(is_whole, ranged)))
    else:  # the first .json file spoke for all of them, and no other was looked into
        doubtful = [part for part in ranged if plan.formats[part] == "json"]
        whole = doubtful if doubtful and is_whole(doubtful[0]) else []
    surveyed = {part: weights for part, weights in plan.surveyed.items() if plan.formats[part] == "parquet"}
    surveyed |= {part: [plan.sizes[part]] for part in whole}
    return with_old_ranges(plan._replace(surveyed=surveyed, text=TextPlan()), source, options)


def with_old_ranges(plan: FilePlan, source: Source, options: ReadOptions) -> FilePlan:
    """List the ranges of the .lz4 and .br files, which 0.1 took for plain, and 0.2 too in a run from 0.1.

    Today such a file is one segment, which would shift the numbers of all the segments after it.
    """
    ranges = {part: sizes for part, sizes in _ranges(plan, source, options).items() if extension(plan.names[part])[1]}
    return plan._replace(surveyed=ranges | plan.surveyed)


def renumbered(corpus: FileCorpus) -> set[int]:
    """The parts of an old plan in which a cursor of 0.1 means nothing, as today's readers find other rows there."""
    options, text = corpus.options, corpus.options.given_text
    takes_arrays = callable(text) or text.partition(".")[0].isdecimal()  # otherwise such rows are an error today

    def goes_by_content(part: int) -> bool:
        format = corpus.formats[part]
        return format in _TEXT or not (format in ("parquet", "arrow") or format_by_name(corpus.files[part].label))

    def may_hold_arrays(part: int) -> bool:
        return takes_arrays and corpus.formats[part] in _JSON

    def has_other_rows(part: int) -> bool:
        file, format = corpus.files[part], corpus.formats[part]
        report(f"reading the start of {file.label}")
        with suppress(DamagedFileError):  # the reader reports that, or skips it, when the file's turn comes
            if goes_by_content(part):
                kind = kind_by_content(file.label, Content(file).head(), options.encoding)
                if kind and (kind.is_binary or format == PRESUMED_TEXT):  # a container, or a file that is refused
                    return True
            if may_hold_arrays(part):
                head, _ = peek(Content(file).text(options.encoding), _HEAD_BYTES)
                return _had_row_a_line(head) != JsonReader(file, format, options, 1, 0)._is_lines  # noqa: SLF001
        return False

    parts = [part for part, file in enumerate(corpus.files) if file.size and not isinstance(file.storage, Missing)]
    doubtful = [part for part in parts if goes_by_content(part) or may_hold_arrays(part)]
    found = compress(doubtful, map_concurrently(has_other_rows, doubtful, 16 if corpus.remote else 1))
    # See `with_old_ranges`. If such a file is really compressed, 0.1 found no text in it.
    return {*found, *(part for part in parts if corpus.is_compressed[part] and corpus.counts[part] > 1)}


def _ranges(plan: FilePlan, source: Source, options: ReadOptions) -> dict[int, list[int]]:
    """The sizes of the ranges of each file that had several, going by its name and size."""
    found = {}
    for part, (name, size, format) in enumerate(zip(plan.names, plan.sizes, plan.formats, strict=True)):
        is_in_pieces = format in _TEXT and options.sample_by == "document" and not options.delimiter
        step = max(plan.step, _PIECE_BYTES) if is_in_pieces else plan.step
        if format in _TEXT + _JSON and size > step and not (source.sequential or extension(name, _COMPRESSED)[1]):
            found[part] = [step] * ((size - 1) // step) + [(size - 1) % step + 1]
    return found


def _had_row_a_line(head: bytes) -> bool:
    """For JSON. A long first line that is an array was taken for an array of rows."""
    first, _, rest = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if first.startswith(b"["):
        return first.rstrip().endswith(b"]") and rest.lstrip().startswith(b"[")
    return first.strip() != b"{"


def _data_files(found: Found, format: str | None) -> dict[File, str]:
    """The files that were trained on, with their formats."""
    files = [file for file in found.files if file.storage.is_matched_itself(file)]
    labels = {file: file.label for file in files}
    formats = {file: _FORMAT_OF_EXTENSION.get(extension(label, _COMPRESSED)[0]) for file, label in labels.items()}
    names = {file: label.rpartition("/")[2].lower() for file, label in labels.items()}
    kept = files if found.origin == "file" else [file for file in files if not _METADATA.fullmatch(names[file])]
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
        raise DataError(f"{found.pattern} holds none of the files that this run began with. Restore them.")
    return {file: format or formats[file] or PRESUMED_TEXT for file in kept}


def _hub_patterns(dataset: HubDataset, card: Card) -> tuple[list[str], bool]:
    """The hf:// paths, and whether they are those of the split alone."""
    config = card.choose(dataset.config)
    root = "/".join(filter(None, [f"hf://datasets/{dataset.name}@{dataset.revision}", config.get("data_dir")]))
    if "data_files" not in config:
        return [root], False
    entries = _as_list(config["data_files"])
    splits = {"train": entries}
    if isinstance(entries[0], dict):
        splits = {entry["split"]: _as_list(entry["path"]) for entry in entries}
    split = "train" if dataset.split == "all" and "all" not in splits else dataset.split  # see `_files_of_split`
    if split not in splits:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(splits)}.")
    return [f"{root}/{path.removeprefix('./')}" for path in splits[split]], True


def _files_of_split(dataset: HubDataset, files: list[File]) -> list[File]:
    """Where the card lists no files, their names tell the split; if none does, all are for training."""

    def named(split: str) -> list[File]:
        word = re.compile(rf"[/\-._ 0-9]({_SPLIT_WORDS.get(split, re.escape(split))})[/\-._ 0-9]")
        return [file for file in files if word.search(file.label.partition(str(dataset.revision))[2])]

    present = [split for split in _SPLIT_WORDS if named(split)] or ["train"]
    # "all" is what lets a dataset be made that the newer rules refuse, and the run then had the training split.
    split = "train" if dataset.split == "all" and not named("all") else dataset.split
    chosen = named(split) or (files if present == [split] else [])
    if not chosen:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(present)}.")
    return chosen


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
