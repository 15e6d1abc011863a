"""The programs that tokenize. Each call works on the calling thread: streampack does the threading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from .._util.arrays import Array, starts_of
from .copying import Blueprint
from .encoded import Encoded


class Engine(ABC):
    """A library that can run a tokenizer."""

    name: str
    job_bytes = 1 << 20  # text for one task: enough to be worth a hand-over, little enough to stop soon

    @abstractmethod
    def encode(self, texts: list[str]) -> Encoded:
        """The ids of each text, without special tokens."""


def _flat(lists: list[Any], total: int) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int32, total)


def _from_lists(ids: list[list[int]]) -> Encoded:
    lengths = np.fromiter(map(len, ids), np.int64, len(ids))
    return Encoded({"ids": _flat(ids, int(lengths.sum()))}, lengths)


class Tokenizers(Engine):
    """Hugging Face's own engine: the reference for the others.

    It gets batches of one. A batch releases the GIL, and one of one stays out of the library's thread pool,
    which ignores our share of the CPUs and hangs after a fork.
    """

    name = "tokenizers"
    job_bytes = 64 << 10

    def __init__(self, blueprint: Blueprint, splits_special_tokens: bool) -> None:
        self._blueprint, self.backend = blueprint, blueprint.build()
        self.backend.encode_special_tokens = self.splits_special_tokens = splits_special_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizers, (self._blueprint, self.splits_special_tokens)

    def encode(self, texts: list[str]) -> Encoded:
        encode = self.backend.encode_batch_fast
        return _from_lists([encode([text], add_special_tokens=False)[0].ids for text in texts])

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        encodings = [self.backend.encode_batch([text], add_special_tokens=False)[0] for text in texts]
        encoded = _from_lists([encoding.ids for encoding in encodings])
        total = len(encoded.ids)
        offsets = _flat([chain.from_iterable(encoding.offsets) for encoding in encodings], 2 * total)
        words = _flat([encoding.word_ids for encoding in encodings], total)
        steps = np.diff(words, prepend=np.int32(0))
        firsts = starts_of(encoded.lengths)[encoded.lengths > 0]
        steps[firsts] = words[firsts] + 1
        encoded.columns |= {"offsets": offsets.reshape(-1, 2), "word_steps": steps}
        return encoded


class PythonTokenizer(Engine):
    """A transformers tokenizer that has no `tokenizers` backend."""

    name = "transformers"
    job_bytes = 16 << 10

    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer

    def encode(self, texts: list[str]) -> Encoded:
        options = {"add_special_tokens": False, "truncation": False, "padding": False, "verbose": False}
        return _from_lists([self.backend(str(text), **options)["input_ids"] for text in texts])


class Fastokens(Engine):
    """The fast engine for byte-level BPE, such as GPT-2's."""

    name = "fastokens"

    def __init__(self, description: str, splits_special_tokens: bool) -> None:
        import fastokens

        self._splits_special_tokens = splits_special_tokens
        parts = msgspec.json.decode(description, type=dict[str, msgspec.Raw])
        parts["post_processor"] = msgspec.Raw(b"null")  # it cannot load RoBERTa's, and we add no special tokens
        with _default_variable("FASTOKENS_BPE_THREADS", "1"):  # read once, at its first use in the process
            self._tokenizer = fastokens.Tokenizer.from_json_str(msgspec.json.encode(parts).decode())
            self.encode(["a few words " * 512] * 64)

    def encode(self, texts: list[str]) -> Encoded:
        ids, edges = self._tokenizer.encode_batch_flat(texts, False, self._splits_special_tokens)
        return Encoded({"ids": np.frombuffer(ids, "<i4")}, np.diff(np.frombuffer(edges, "<i8")))


class Nanotoken(Engine):
    """The fast engine for WordPiece, such as BERT's."""

    name = "nanotoken"

    def __init__(self, description: str, splits_special_tokens: bool) -> None:
        from nanotoken.nanotoken_rs import WordPieceTokenizer

        self._tokenizer = WordPieceTokenizer.from_json(description)

    def encode(self, texts: list[str]) -> Encoded:
        ids, edges = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Encoded({"ids": ids.view(np.int32)}, np.diff(edges))


def is_byte_level(backend: Any) -> bool:
    """Whether it is a BPE whose tokens have a character for each byte."""
    is_bpe = type(backend.model).__name__ == "BPE"
    return bool(is_bpe and backend.pre_tokenizer and b"ByteLevel" in backend.pre_tokenizer.__getstate__())


def fast_engine_for(backend: Any) -> type[Fastokens | Nanotoken] | None:
    return Fastokens if is_byte_level(backend) else Nanotoken if type(backend.model).__name__ == "WordPiece" else None


@contextmanager
def _default_variable(name: str, value: str) -> Iterator[None]:
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
