"""A model's description as the tables that models.h reads."""

from collections.abc import Collection
from itertools import compress
from operator import add, attrgetter

import msgspec
import numpy as np

from .library import NONE, Model, Table

BPE, WORDPIECE, UNIGRAM = range(3)
_LOW = 512
_UNKNOWN_PENALTY = 10  # `tokenizers` scores an unknown character so far below the worst token
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


# Neither is a tuple, since so many of those would set off the garbage collector, which then takes most of the time.
class _Merge(msgspec.Struct, array_like=True, gc=False):
    left: str
    right: str


class _Piece(msgspec.Struct, array_like=True, gc=False):
    name: str
    score: float


class Bpe(msgspec.Struct, tag="BPE"):
    """It begins with a token for each character, and merges neighbours in the order of a list."""

    vocab: dict[str, int]
    merges: list[_Merge]
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    fuse_unk: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False

    def tables(self, unwanted: Collection[int]) -> Model:
        if self.continuing_subword_prefix or self.end_of_word_suffix:
            raise ValueError("its BPE marks where words begin or end")
        ids, (lefts, rights) = self.vocab, self.sides()
        firsts, seconds, merged = (
            np.fromiter(map(ids.__getitem__, tokens), np.int32, len(lefts))
            for tokens in (lefts, rights, map(add, lefts, rights))
        )
        whole = ids if self.ignore_merges else [token for token in ids if len(token) == 1]
        low_ranks, low = np.full((_LOW, _LOW), NONE, np.int32), np.flatnonzero(firsts | seconds < _LOW)
        low_ranks[firsts[low], seconds[low]] = low
        return Model(
            kind=BPE,
            low_ids=np.array([ids.get(chr(code), NONE) for code in range(_LOW)], np.int32),
            low_ranks=low_ranks,
            vocabulary=Table.of_words(whole, map(ids.__getitem__, whole)),
            ranks=Table.of_pairs(firsts, seconds),
            merged=np.append(np.int32(NONE), merged),
            of_byte=np.array([ids.get(token, NONE) for token in _BYTE_TOKENS], np.int32)
            if self.byte_fallback
            else None,
            unknown=NONE if self.unk_token is None else ids[self.unk_token],
            fuses_unknown=self.fuse_unk,
            ignores_merges=self.ignore_merges,
        )

    def sides(self) -> tuple[list[str], list[str]]:
        """The left token of each merge, and the right one."""
        return list(map(attrgetter("left"), self.merges)), list(map(attrgetter("right"), self.merges))


class WordPiece(msgspec.Struct, tag="WordPiece"):
    """It takes the longest token that fits, again and again."""

    vocab: dict[str, int]
    unk_token: str
    continuing_subword_prefix: str
    max_input_chars_per_word: int

    def tables(self, unwanted: Collection[int]) -> Model:
        return Model(
            kind=WORDPIECE,
            vocabulary=Table.of_words(self.vocab, self.vocab.values()),
            unknown=self.vocab.get(self.unk_token, NONE),
            longest_word=min(self.max_input_chars_per_word, 1 << 30),
            continuation=np.array([*map(ord, self.continuing_subword_prefix), 0], np.uint32),
        )


class Unigram(msgspec.Struct, tag="Unigram"):
    """It takes the tokens whose scores have the greatest sum."""

    vocab: list[_Piece]
    unk_id: int | None
    byte_fallback: bool = False

    def tables(self, unwanted: Collection[int]) -> Model:
        """It never makes the `unwanted` tokens of their characters."""
        names = list(map(attrgetter("name"), self.vocab))
        scores = np.fromiter(map(attrgetter("score"), self.vocab), np.float64, len(names))
        for id in unwanted:
            names[id] = ""
        of_byte = None
        if self.byte_fallback:
            ids = dict(compress(zip(names, range(len(names)), strict=True), (name[:1] == "<" for name in names)))
            of_byte = np.array([ids.get(token, NONE) for token in _BYTE_TOKENS], np.int32)
        return Model(
            kind=UNIGRAM,
            vocabulary=Table.of_words(names, range(len(names))),
            scores=np.append(-np.inf, scores),
            of_byte=of_byte,
            unknown=NONE if self.unk_id is None else self.unk_id,
            unknown_score=scores.min() - _UNKNOWN_PENALTY,
        )
