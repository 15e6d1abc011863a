"""Telling whether a path means its token files, or the text beside them."""

import re
from collections import defaultdict

from .._util.threads import map_concurrently
from ..errors import DataError
from ..formats.kinds import CODE, TOKEN_FILES, TOKENS, extension, kind_by_name
from ..formats.token_layouts import NUMPY_MAGIC
from ..source import Source
from ..storage.base import File
from .expand_paths import Found
from .selection import Selection, is_suspect

_SIDECAR = re.compile(r"(.*)\.(idx|ds\.index|ds\.metadata|ds\.loss|csv\.gz)")
_DATA_ENDINGS = {"idx": "bin", "csv.gz": "npy"}  # of the file that a sidecar belongs to; otherwise "ds"
_TRAINING_FILE = re.compile(r".*[/_]train(_\d+)?\.bin")  # as nanoGPT and llm.c call it
_MOST_SCRIPTS = 3  # that may have written such a file
_LEAST_SHARE = 10  # text that is smaller than the tokens by this factor is about them


def with_token_files(source: Source, finds: list[Found]) -> list[Found]:
    """An index that is named without its tokens stands for them."""
    indexes = [file for found in finds if not found.is_folder for file in found.files if _is_index(file)]
    if not indexes or source.format not in (None, TOKENS):
        return finds
    labels = {file.label for found in finds for file in found.files}
    lone = [file for file in indexes if _data_label(file.label) not in labels]

    def tokens_of(index: File) -> File:
        return index.beside(*((".idx", ".bin") if index.label.endswith(".idx") else (".index", ""))) or index

    meant = dict(zip(lone, map_concurrently(tokens_of, lone), strict=True))
    return [found._replace(files=[meant.get(file, file) for file in found.files]) for found in finds]


def with_their_tokens(excluded: list[File], files: list[File]) -> list[File]:
    """To leave out an index is to leave out its tokens."""
    labels = {_data_label(file.label) for file in excluded if _is_index(file)}
    return excluded + [file for file in files if labels and file.label in labels]


def sidecars(files: list[File]) -> set[File]:
    """The indexes, masks and lists of documents that belong to token files among these."""
    found = {file: data for file in files if (data := _data_label(file.label))}
    by_label = {file.label: file for file in files} if found else {}
    found = {file: data for file, data in found.items() if data in by_label}
    # OLMo's arrays have no header. A table beside a real array is likelier the text that it was computed from.
    array = next((by_label[data] for data in found.values() if data.endswith(".npy")), None)
    is_real = array and array.read(0, len(NUMPY_MAGIC)) == NUMPY_MAGIC
    return {file for file, data in found.items() if not (is_real and data.endswith(".npy"))}


def take_token_files(selection: Selection, source: Source, found: Found, belonging: set[File]) -> None:
    """Keep the token files of a selection that has been sorted out, if they are what the user means.

    `belonging` has the sidecars of all the source's files.
    """
    if source.format not in (None, TOKENS):
        return
    names, is_told = selection.names, bool(source.dtype or source.format)
    named = [file for file in names if kind_by_name(file.label) is TOKEN_FILES and file not in belonging]
    named = [file for file in named if found.origin == "file" or not is_suspect(names[file])]
    if is_told and not named and not found.is_folder:
        named = [file for file in selection.kept if source.format or not kind_by_name(file.label)]
    by_ending = defaultdict(list)
    for file in named:
        by_ending[extension(file.label)[0]].append(file)
    # With an index or a list of documents, they are surely tokens.
    indexed = {extension(_data_label(file.label) or "")[0] for file in belonging.intersection(names)}
    # Megatron keeps its shuffled indices in .npy files beside the tokens.
    largest = sorted(by_ending.keys() - {"idx"}, key=lambda ending: _size(by_ending[ending]))[-1:]
    endings = {*(indexed & by_ending.keys() or largest), "idx"}
    tokens = [file for file in named if extension(file.label)[0] in endings and file not in belonging]
    others = selection.kept.keys() - named - belonging
    is_sure = bool(indexed) and _LEAST_SHARE * _size(others) < _size(tokens)
    has_few_scripts = len(others) <= _MOST_SCRIPTS and all(kind_by_name(file.label) is CODE for file in others)
    is_prepared = has_few_scripts and any(_TRAINING_FILE.fullmatch(names[file]) for file in tokens)
    if others and not (tokens and (is_told or is_sure or is_prepared)):
        return
    if lone := next((file for file in tokens if file.label.endswith(".idx")), None):
        raise DataError(
            f"{lone.label} is an index, and no .bin file with its tokens lies beside it. Fetch that file, or leave the "
            "index out with Source(exclude=...)."
        )
    selection.leave_out(selection.kept, "no token files, beside some that are (name a file to include it)")
    selection.kept, selection.is_code = dict.fromkeys(tokens, TOKENS), selection.is_code and not tokens
    for file in (*tokens, *belonging.intersection(names)):
        selection.left_out.pop(file, None)


def _is_index(file: File) -> bool:
    return file.label.endswith((".idx", ".ds.index"))


def _data_label(label: str) -> str | None:
    match = _SIDECAR.fullmatch(label)
    return match and f"{match[1]}.{_DATA_ENDINGS.get(match[2], 'ds')}"


def _size(files: list[File] | set[File]) -> int:
    return sum(abs(file.size) for file in files)
