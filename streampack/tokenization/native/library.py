"""The compiled engine's functions and structs, as its C files declare them."""

from collections.abc import Collection, Iterable, Sequence
from ctypes import (
    Structure,
    addressof,
    c_bool,
    c_char_p,
    c_double,
    c_int32,
    c_size_t,
    c_ssize_t,
    c_uint32,
    py_object,
)
from ctypes import c_void_p as pointer
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ... import compiled
from ..._util.arrays import Array

NONE, MOST_SPLITTERS = -1, 8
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


class Strings(NamedTuple):
    """Laid end to end, each with a value."""

    characters: Array
    lengths: Array
    values: Array

    @classmethod
    def of(cls, strings: Collection[str], values: Iterable[int]) -> "Strings":
        lengths = np.fromiter(map(len, strings), np.uint32, len(strings))
        characters = np.frombuffer("".join(strings).encode("utf-32-le"), np.uint32)
        return cls(characters, lengths, np.fromiter(values, np.int32, len(strings)))

    @classmethod
    def in_json(cls, json: bytes) -> "Strings":
        """The keys and the values of an object of numbers, or all the strings in a list. It must have no spaces."""
        found = cls(*(np.empty(len(json), kind) for kind in (np.uint32, np.uint32, np.int32)))
        count = library().read_words(json, len(json), *found.pointers[:3])
        return cls(found.characters[: found.lengths[:count].sum()], found.lengths[:count], found.values[:count])

    @property
    def pointers(self) -> tuple[int, ...]:
        return *(array.ctypes.data for array in self), len(self.lengths)


class Table(Struct):
    """A hash table or a trie. It never grows."""

    _fields_ = _fields(slots=pointer, size=c_uint32, used=c_uint32)

    @classmethod
    def with_room(cls, count: int) -> "Table":
        size = 1 << (count * 8 // 5 + 8).bit_length()
        return cls(np.full((size, 3), 0, np.uint32), size)  # a page from `zeros` that is read first faults twice

    @classmethod
    def of_pairs(cls, firsts: Array, seconds: Array) -> "Table":
        """From each pair to its number."""
        table = cls.with_room(len(firsts) * 3 // 2)  # most pairs that are looked for are missing
        library().put_pairs(addressof(table), firsts.ctypes.data, seconds.ctypes.data, len(firsts))
        return table

    @classmethod
    def of_words(cls, words: Strings) -> "Table":
        room = 2 * len(words.lengths) + 8
        while not (table := cls.with_room(room)).put(words):
            room *= 2
        return table

    def put(self, words: Strings) -> bool:
        """False if there was no room for all of them."""
        return bool(library().put_words(addressof(self), *words.pointers))

    def find(self, words: Strings | Sequence[str]) -> Array:
        """The value of each, or NONE."""
        words = words if isinstance(words, Strings) else Strings.of(words, range(len(words)))
        words = words._replace(values=np.empty(len(words.lengths), np.int32))
        library().find_words(addressof(self), *words.pointers)
        return words.values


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

    _fields_ = (
        *_fields(classes=pointer, moves=pointer, pairs=pointer, offsets=pointer),
        *_numbers("row_bytes drops_unmatched"),
    )


class Tokenizer(Struct):
    """As in engine.c."""

    _fields_ = (
        *_fields(model=Model, added=AddedTokens * 2, normalizer=Normalizer, splitters=Splitter * MOST_SPLITTERS),
        *_numbers("splitter_count prefix"),
    )


@cache
def library() -> SimpleNamespace:
    """Its functions. Raises ImportError if it was not compiled, or not for this machine."""
    if not compiled.library():
        raise ImportError
    of_texts = pointer, pointer, pointer, c_size_t
    types = {  # of the result, and then of the arguments
        "put_pairs": (c_bool, pointer, pointer, pointer, c_size_t),
        "put_words": (c_bool, pointer, pointer, pointer, pointer, c_size_t),
        "read_words": (c_size_t, c_char_p, c_size_t, pointer, pointer, pointer),
        "find_words": (None, pointer, pointer, pointer, pointer, c_size_t),
        "find_texts": (None, py_object, pointer, c_ssize_t),
        "encode": (c_ssize_t, *of_texts, pointer, c_size_t),
        "new_characters": (c_ssize_t, *of_texts),
        "new_clusters": (c_ssize_t, *of_texts),
        "answer_of": (pointer, pointer),
        "workspace_bytes": (c_size_t,),
        "free_buffers": (None, pointer, c_size_t),
    }
    return SimpleNamespace(**{name: compiled.function(name, *own) for name, own in types.items()})


def texts_of(strings: list[Any]) -> Array:
    """An array of `Text`, with the sizes in its second column. It holds for as long as the strings live."""
    texts = np.empty((len(strings), 3), np.intp)
    library().find_texts(strings, texts.ctypes.data, len(texts))
    return texts
