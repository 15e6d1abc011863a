"""Running the engine on texts."""

import ctypes
import re
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from ..._util.arrays import Array, concatenate, empty, run_sums
from ...formats.long_text import decoded
from ..engines import step_from, steps_of
from ..spelling import SPACE, SPELLING
from . import library as c
from .models import Bpe, Unigram, WordPiece
from .normalizers import Clusters, Normalizing
from .splitters import Words

_STRIPS_LEFT, _STRIPS_RIGHT, _IS_TEXT, _IS_DOUBTFUL, _FLAG_BITS = 1, 2, 4, 8, 4
_CACHE_LINE, _LARGEST_KEPT = 64, 12 << 20  # bytes; the second is of a buffer that an odd text has made grow
_SPARE, _REMEMBERED_BYTES = 1.15, 1 << 20  # for guessing the number of ids. Those beyond the guess are copied again.
_ASCII = "".join(map(chr, range(128)))


class Description(msgspec.Struct):
    """The parts of a `tokenizer.json` that decide the ids."""

    model: Bpe | WordPiece | Unigram
    added_tokens: list[dict[str, Any]] = []
    normalizer: Any = None
    pre_tokenizer: Any = None


class NativeTokenizer:
    """It raises ValueError, with the reason, if it cannot run a tokenizer. Any number of threads may share it.

    With `splits`, the names of special tokens are ordinary text. The model never makes an `unwanted` id of its name.
    """

    def __init__(self, description: Description, splits: bool = False, unwanted: Collection[int] = ()) -> None:
        c.library()
        normalizer, tokens = description.normalizer, description.added_tokens
        self._normalize = step_from("normalizer", normalizer).normalize_str if normalizer else str
        self.words = words = Words.of(description.pre_tokenizer, description.model, " " in self._normalize("a b"))
        self.model = model = description.model.tables(unwanted)
        self.size = len(description.model)
        for name in ("has_metaspace", "strips_words", "marks_words"):
            setattr(model, name, getattr(words, name))
        if words.is_byte_level:
            model.spelling = np.array([ord(SPELLING[byte]) for byte in range(256)], np.uint32)
        steps = None if words.before else Normalizing.of(normalizer)
        self.normalizing, self.needs_help = steps or Normalizing(), steps is None
        added = [self._added(tokens, splits, is_normal) for is_normal in (False, True)]
        if self.needs_help:  # `_parts_of` gives up on a text with an added token, so the engine need not look
            self._find_added = [re.compile("|".join(map(re.escape, own)) or "(?!)").search for own in added]
            added = [{}, {}]
        self.added = tuple(map(_as_table, added))
        schemes = [step.get("prepend_scheme") for step in steps_of(description.pre_tokenizer) if isinstance(step, dict)]
        self._may_lose_start = bool(normalizer) and "first" in schemes
        self._idle = deque[_Worker]()

    def _added(self, tokens: list[dict[str, Any]], splits: bool, is_normal: bool) -> dict[str, int]:
        """The names to look for before normalizing, or after it, with their ids and flags."""
        values: dict[str, int] = {}
        for token in (token for token in tokens if token["normalized"] == is_normal):
            flags = _STRIPS_LEFT * token["lstrip"] | _STRIPS_RIGHT * token["rstrip"]
            flags |= _IS_TEXT * (splits and token["special"]) | _IS_DOUBTFUL * token["single_word"]
            name = self._normalize(token["content"]) if is_normal else token["content"]
            if not name:
                raise ValueError(f"its normalizer leaves nothing of the added token {token['content']!r}")
            values[name] = token["id"] << _FLAG_BITS | (_IS_DOUBTFUL if name in values else flags)
        return {} if all(value & _IS_TEXT for value in values.values()) else values

    def encode(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The ids of all the texts, and the number of each. That is -1, with no ids, for one that it gives up on.

        A text may be `Utf8`.
        """
        if not (self.needs_help or self._may_lose_start):
            return self._encode(texts)
        by_text = list(map(self._parts_of, decoded(texts)))
        counts = np.array([len(parts or ()) for parts in by_text], np.int64)
        ids, lengths = self._encode(list(chain.from_iterable(filter(None, by_text))))
        is_done = (run_sums(lengths < 0, counts) == 0) & np.array([parts is not None for parts in by_text], bool)
        is_kept = np.repeat(np.repeat(is_done, counts), lengths.clip(0))
        return ids[is_kept], np.where(is_done, run_sums(lengths, counts), c.NONE)

    def _parts_of(self, text: str) -> list[str] | None:
        """`tokenizers` takes the first steps where the engine cannot. None if that may give other ids."""
        if self._may_lose_start and not (start := self._normalize(text[:16])).startswith((" ", SPACE)):
            first = self._normalize(text[:1])
            if not (first and start.startswith(first)):
                return None  # to `tokenizers`, a text whose start was dropped has no first part
        if not self.needs_help:
            return [text]
        normal = self._normalize(text)
        if any(find(own) for find, own in zip(self._find_added, (text, normal), strict=True)):
            return None
        return [part for part, _ in self.words.before.pre_tokenize_str(normal)] if self.words.before else [normal]

    def _encode(self, texts: Sequence[str]) -> tuple[Array, Array]:
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()
        found = (worker := worker or _Worker(self)).encode(texts)
        if not worker.clusters.is_full:  # nor is one used again that was interrupted while it learnt
            self._idle.append(worker)
        return found


def _as_table(added: dict[str, int]) -> c.AddedTokens:
    first = np.zeros(256, np.uint8)
    first[[name.encode()[0] for name in added]] = True
    return c.AddedTokens(c.Table.of_words(c.Strings.of(added, added.values())), first if added else None)


class _Worker:
    """The memory that one thread works in, with the words and the characters that it has met."""

    def __init__(self, tokenizer: NativeTokenizer) -> None:
        words, self._library = tokenizer.words, c.library()
        self.clusters = Clusters(tokenizer.normalizing)
        self._splitters, self._ids_a_byte = words.splitters, 0.35
        self._kinds: list[dict[Hashable, int]] = [{} for _ in words.splitters]  # the class of each kind
        self._classes = np.zeros((len(words.splitters), c.CHARACTERS), np.uint8)
        self._tables = c.Tokenizer(
            model=tokenizer.model,
            added=tokenizer.added,
            normalizer=self.clusters.tables,
            splitter_count=len(words.splitters),
            prefix=words.prefix,
        )
        memory = np.zeros(self._library.workspace_bytes() + _CACHE_LINE, np.uint8)
        self._workspace = memory.ctypes.data + -memory.ctypes.data % _CACHE_LINE
        # Not at exit, when a thread may still be working in it.
        weakref.finalize(self, _free, self._library, self._workspace, memory).atexit = False
        self._learn(_ASCII)
        self._learn_all(self.clusters.prefix + (self.clusters.for_spaces or ""))

    def encode(self, texts: Sequence[str]) -> tuple[Array, Array]:
        found = c.texts_of(list(texts))
        self._learn(self._answer(self._library.new_characters, found).decode())
        if self._tables.normalizer.is_used and (clusters := self._answer(self._library.new_clusters, found)):
            self._learn_all(self.clusters.learn_clusters([own.decode() for own in set(clusters[:-1].split(b"\xff"))]))
        size = int(found[:, 1].sum())
        ids = empty((1 << int(_SPARE * self._ids_a_byte * size).bit_length(),), np.int32)
        more = np.frombuffer(self._answer(self._library.encode, found, ids.ctypes.data, len(ids)), np.int32)
        self._library.free_buffers(self._workspace, _LARGEST_KEPT)
        lengths = found[:, 1].astype(np.int64)
        count = int(np.maximum(lengths, 0).sum())
        self._ids_a_byte += (count - self._ids_a_byte * size) / (size + _REMEMBERED_BYTES)
        return concatenate([ids[: count - len(more)], more]) if len(more) else ids[:count], lengths

    def _answer(self, function: Any, texts: Array, *more: int) -> bytes:
        size = function(ctypes.addressof(self._tables), self._workspace, texts.ctypes.data, len(texts), *more)
        if size == c.NONE:
            raise MemoryError
        return ctypes.string_at(self._library.answer_of(self._workspace), size) if size else b""

    def _learn_all(self, text: str) -> None:
        self._learn(self._answer(self._library.new_characters, c.texts_of([text])).decode())

    def _learn(self, characters: str) -> None:
        """Of characters that it has not met."""
        if not characters:
            return
        codes = np.frombuffer(characters.encode("utf-32-le"), "<u4")
        tables = []
        for splitter, kinds, classes in zip(self._splitters, self._kinds, self._classes, strict=True):
            classes[codes] = [kinds.setdefault(kind, len(kinds) + 1) & 255 for kind in splitter.kinds_of(characters)]
            tables.append(splitter.tables(tuple(kinds), classes))
        self._tables.splitters = tuple(tables)
        if self._tables.normalizer.is_used:
            self._learn_all(self.clusters.learn_characters(characters))


def _free(library: SimpleNamespace, workspace: int, memory: Array) -> None:
    library.free_buffers(workspace, 0)
