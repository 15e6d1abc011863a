"""From what the user passed as `source` to corpora."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from .._util.threads import watched
from ..errors import DataError
from ..formats.kinds import TOKENS, format_by_name
from ..formats.options import ReadOptions
from ..source import HubDataset, Source
from .corpus import Corpus
from .discovery import discover
from .duplicate_files import refuse_same_rows
from .files import FileCorpus
from .objects import IterableCorpus, TableCorpus, is_from_datasets

_LONGEST_PATH = 8192  # a signed URL can be long
_FOR_TEXT = ("text", "join_rows", "field", "max_characters")
_IN_MEMORY = "For a list of texts, pass a function that returns it: PackedDataset(lambda: texts, ...)."


def sources_of(given: Any) -> list[Source]:
    """One source, or those of a mixture."""
    if not (isinstance(given, list | tuple) and any(isinstance(item, Source) for item in given)):
        given = [given if isinstance(given, Source) else Source(given)]
    if len(given) > 1 and not all(isinstance(item, Source) and item.weight is not None for item in given):
        raise ValueError(
            "Every item of a mixture must be a Source with a weight. To read several paths as one corpus, "
            "list the paths in one Source."
        )
    if not any(weight for source in given for weight in source.schedule.values()):
        raise ValueError("Every source has the weight 0. Give at least one a weight above it.")
    return list(given)


def open_corpus(source: Source, options: ReadOptions, buffer_bytes: int, revision: str | None = None) -> Corpus:
    data = source.data
    paths = data if isinstance(data, list | tuple) else [data]
    if not paths:
        raise ValueError("The source is an empty list. Name at least one file.")
    if isinstance(data, HubDataset) or all(isinstance(path, str | os.PathLike) for path in paths):
        if any(isinstance(path, str) and ({"\n", "\0"} & set(path) or len(path) > _LONGEST_PATH) for path in paths):
            raise ValueError(f"The source holds text, where paths are expected. {_IN_MEMORY}")
        try:
            corpus = watched(partial(_open_files, source, options, buffer_bytes, revision), "looking for the files")
        except DataError as error:
            error.args = (f"{error}{_hint(paths[0])}",)
            raise
        if source.delimiter and not corpus.may_hold_text_files:
            raise ValueError(
                f"delimiter= parts the documents of a text file, and {corpus.label} is none. For the delimiter of a "
                "CSV file, pass csv_options={'delimiter': ...}."
            )
        _check_token_options(source, options, corpus)
        return corpus
    if source.exclude:
        raise ValueError("exclude= leaves out files, and this source is not made of files. Filter its rows instead.")
    if given := [name for name in ("split", "delimiter", "field", "csv_options", "dtype") if getattr(source, name)]:
        raise ValueError(f"{given[0]}= is an option for files, and this source is not made of files. Leave it out.")
    if is_from_datasets(data, "Dataset"):
        return TableCorpus(source, options, buffer_bytes)
    if is_from_datasets(data, "IterableDataset") or callable(data):
        return IterableCorpus(source, options)
    if isinstance(data, Iterator):
        remedy = "It could be read only once: pass the function that makes it."
    elif isinstance(data, dict):
        remedy = "If it holds splits, pass one, such as data['train']."
    else:
        remedy = "For rows in memory, pass a function: lambda: rows."
    raise TypeError(f"A source is a path, URL, list of those, dataset or function, not {type(data).__name__}. {remedy}")


def _check_token_options(source: Source, options: ReadOptions, corpus: FileCorpus) -> None:
    if source.dtype and not corpus.has_tokens:
        raise ValueError(f"dtype= is the type of the ids in a token file, and {corpus.label} is none. Leave it out.")
    if not corpus.has_tokens:
        return
    if options.tokens.needs_text:
        raise ValueError(
            f"{corpus.label} holds token ids. Sentence pairs, whole-word masks and the extras 'offsets' and "
            "'word_ids' need text, so leave those out."
        )
    given = [name for name in _FOR_TEXT if getattr(source, name)]
    given += ["processor"] * (getattr(source.processor, "name", source.processor) not in (None, "text", "token-ids"))
    if given and set(corpus.formats) == {TOKENS}:
        raise ValueError(f"{given[0]}= is an option for text, and {corpus.label} holds token ids. Leave it out.")


def _hint(path: Any) -> str:
    """What else a string may have been meant as, if no file has that name."""
    if not isinstance(path, str) or "://" in path or os.path.exists(path):
        return ""
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not format_by_name(path):
        return f" If you meant a dataset on the Hugging Face Hub, pass Source.from_hub({path!r})."
    return f" {_IN_MEMORY}" if " " in path and not os.path.isdir(os.path.dirname(path)) else ""


def _open_files(source: Source, options: ReadOptions, buffer_bytes: int, revision: str | None) -> FileCorpus:
    corpus = FileCorpus(source, options, listing := discover(source, revision), buffer_bytes)
    if not (source.allow_copies or listing.is_code):
        settings = repr([value for value in (options.given_text, *vars(options).values()) if isinstance(value, str)])
        refuse_same_rows(dict(zip(listing.files, listing.formats, strict=True)), corpus.bare_reader, settings)
    return corpus
