"""The compiled engine's functions and structs, as its C files declare them. A call releases the GIL."""

from collections.abc import Callable, Collection, Iterable
from ctypes import CDLL, Structure, addressof, c_bool, c_char_p, c_double, c_int32, c_size_t, c_ssize_t, c_uint32
from ctypes import c_void_p as pointer
from functools import cache
from typing import Any

import numpy as np

from ..._util.arrays import Array
from .build import FOLDER, library_name

NONE, PADDING, MOST_SPLITTERS = -1, bytes(16), 8
CHARACTERS = 0x110000  # that Unicode has room for


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


def _numbers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int32) for name in names.split()]


class Struct(Structure):
    """A field that is a pointer takes an array. Each field keeps alive what it was given."""

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[f"_{name}"] = value
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            value = value.ctypes.data
        super().__setattr__(name, value)


class Table(Struct):
    """A hash table or a trie. It never grows."""

    _fields_ = _fields(slots=pointer, size=c_uint32, used=c_uint32)

    @classmethod
    def with_room(cls, count: int) -> "Table":
        size = 1 << (count * 8 // 5 + 8).bit_length()
        return cls(np.zeros((size, 3), np.uint32), size)

    @classmethod
    def of_pairs(cls, firsts: Array, seconds: Array) -> "Table":
        """From each pair to its number."""
        table = cls.with_room(len(firsts) * 3 // 2)  # most pairs that are looked for are missing
        library().put_pairs(addressof(table), firsts.ctypes.data, seconds.ctypes.data, len(firsts))
        return table

    @classmethod
    def of_words(cls, words: Collection[str], values: Iterable[int]) -> "Table":
        put, room = _putter(words, values), 2 * len(words) + 8
        while not put(table := cls.with_room(room)):
            room *= 2
        return table

    def put(self, words: Collection[str], values: Iterable[int]) -> bool:
        """False if there was no room for all of them."""
        return _putter(words, values)(self)


def _putter(words: Collection[str], values: Iterable[int]) -> Callable[[Table], bool]:
    lengths, numbers = np.fromiter(map(len, words), np.uint32, len(words)), np.fromiter(values, np.int32, len(words))
    characters = "".join(words).encode("utf-32-le")
    return lambda table: bool(
        library().put_words(addressof(table), characters, lengths.ctypes.data, numbers.ctypes.data, len(lengths))
    )


class Model(Struct):
    """As in models.h."""

    _fields_ = (
        *_fields(vocabulary=Table, ranks=Table, merged=pointer, low_ids=pointer, low_ranks=pointer),
        *_fields(scores=pointer, of_byte=pointer),
        ("unknown_score", c_double),
        *_numbers("kind unknown fuses_unknown ignores_merges longest_word"),
        *_fields(continuation=pointer, spelling=pointer),
        *_numbers("has_metaspace strips_words marks_words"),
    )


class AddedTokens(Struct):
    """As in engine.c."""

    _fields_ = _fields(names=Table, first=pointer)


class Normalizer(Struct):
    """As in normalizer.h."""

    _fields_ = (
        *_fields(traits=pointer, ascii=pointer, clusters=Table, forms=pointer, prefix=c_char_p, for_spaces=c_char_p),
        *_numbers("is_used strips_first strips_last"),
    )


class Splitter(Struct):
    """As in splitter.h."""

    _fields_ = (*_fields(classes=pointer, moves=pointer, pairs=pointer, offsets=pointer), *_numbers("row_bytes drops_unmatched"))


class Tokenizer(Struct):
    """As in engine.c."""

    _fields_ = (
        *_fields(model=Model, added=AddedTokens * 2, normalizer=Normalizer, splitters=Splitter * MOST_SPLITTERS),
        *_numbers("splitter_count prefix"),
    )


@cache
def library() -> CDLL:
    """Raises ImportError if it was not compiled, or not for this machine."""
    try:
        loaded = CDLL(str(FOLDER / library_name()))
    except OSError as error:
        raise ImportError(str(error)) from error
    of_texts = [pointer, pointer, c_char_p, pointer, c_size_t]
    for name, result, arguments in (
        ("put_pairs", c_bool, [pointer, pointer, pointer, c_size_t]),
        ("put_words", c_bool, [pointer, c_char_p, pointer, pointer, c_size_t]),
        ("encode", c_ssize_t, of_texts),
        ("hand_over", None, [pointer, pointer, c_size_t, pointer]),
        ("new_characters", c_ssize_t, of_texts),
        ("new_clusters", c_ssize_t, of_texts),
        ("output_of", pointer, [pointer]),
        ("workspace_bytes", c_size_t, []),
        ("free_buffers", None, [pointer]),
    ):
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
