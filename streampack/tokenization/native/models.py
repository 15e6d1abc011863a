"""A model's description as the tables that models.h reads."""

from collections.abc import Collection
from operator import attrgetter

import msgspec
import numpy as np

from ..._util.threads import cached
from .library import NONE, Model, Strings, Table

BPE, WORDPIECE, UNIGRAM = range(3)
_LOW = 512
_UNKNOWN_PENALTY = 10  # `tokenizers` scores an unknown character so far below the worst token
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class _Piece(msgspec.Struct, array_like=True, gc=False):
    """As many tuples would set off the garbage collector, which then takes most of the time."""

    name: str
    score: float


class _WithIds(msgspec.Struct, dict=True):
    vocab: msgspec.Raw

    def __len__(self) -> int:
        return len(self.tokens.lengths)

    @cached
    def tokens(self) -> Strings:
        return Strings.in_json(bytes(self.vocab))


class Bpe(_WithIds, tag="BPE"):
    """It begins with a token for each character, and merges neighbours in the order of a list."""

    merges: msgspec.Raw
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    fuse_unk: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False

    def tables(self, unwanted: Collection[int]) -> Model:
        if self.continuing_subword_prefix or self.end_of_word_suffix:
            raise ValueError("its BPE marks where words begin or end")
        trie, pairs = Table.of_words(self.tokens), self.pairs
        firsts, seconds = trie.find(pairs).reshape(-1, 2).T.copy()
        merged = trie.find(pairs._replace(lengths=pairs.lengths[::2] + pairs.lengths[1::2]))
        unknown = trie.find([] if self.unk_token is None else [self.unk_token])
        if min(own.min(initial=0) for own in (firsts, seconds, merged, unknown)) == NONE:
            raise ValueError("its vocabulary lacks the unknown token, or one of a merge")
        low_ranks, low = np.full((_LOW, _LOW), NONE, np.int32), np.flatnonzero(firsts | seconds < _LOW)
        low_ranks[firsts[low], seconds[low]] = low
        return Model(
            kind=BPE,
            vocabulary=trie,
            ranks=Table.of_pairs(firsts, seconds),
            merged=np.append(np.int32(NONE), merged),
            low_ids=trie.find(list(map(chr, range(_LOW)))),
            low_ranks=low_ranks,
            of_byte=trie.find(_BYTE_TOKENS) if self.byte_fallback else None,
            unknown=unknown.max(initial=NONE),
            fuses_unknown=self.fuse_unk,
            ignores_merges=self.ignore_merges,
        )

    @cached
    def pairs(self) -> Strings:
        """The left token and then the right one of each merge."""
        return Strings.in_json(bytes(self.merges))


class WordPiece(_WithIds, tag="WordPiece"):
    """It takes the longest token that fits, again and again."""

    unk_token: str
    continuing_subword_prefix: str
    max_input_chars_per_word: int

    def tables(self, unwanted: Collection[int]) -> Model:
        return Model(
            kind=WORDPIECE,
            vocabulary=(trie := Table.of_words(self.tokens)),
            unknown=trie.find([self.unk_token])[0],
            longest_word=min(self.max_input_chars_per_word, 1 << 30),
            continuation=np.array([*map(ord, self.continuing_subword_prefix), 0], np.uint32),
        )


class Unigram(msgspec.Struct, tag="Unigram"):
    """It takes the tokens whose scores have the greatest sum."""

    vocab: list[_Piece]
    unk_id: int | None
    byte_fallback: bool = False

    def __len__(self) -> int:
        return len(self.vocab)

    def tables(self, unwanted: Collection[int]) -> Model:
        """It never makes the `unwanted` tokens of their characters."""
        names = list(map(attrgetter("name"), self.vocab))
        scores = np.fromiter(map(attrgetter("score"), self.vocab), np.float64, len(names))
        for id in unwanted:
            names[id] = ""
        return Model(
            kind=UNIGRAM,
            vocabulary=(trie := Table.of_words(Strings.of(names, range(len(names))))),
            scores=np.append(-np.inf, scores),
            of_byte=trie.find(_BYTE_TOKENS) if self.byte_fallback else None,
            unknown=NONE if self.unk_id is None else self.unk_id,
            unknown_score=scores.min() - _UNKNOWN_PENALTY,
        )
