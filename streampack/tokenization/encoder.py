"""Tokenizing texts of any length, with the fastest engine that proves right."""

import os
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from .._util.threads import pause
from ..errors import logger, warn_once
from . import probes
from .adapter import TokenizerAdapter
from .cutting import Cutter
from .encoded import Encoded
from .engines import Engine, Tokenizers, fast_engine_for
from .pieces import Piece, lead_of

_PIECE_CHARACTERS = 64 << 10
_LONGEST_UNCUT = 2 * _PIECE_CHARACTERS  # `tokenizers` needs over 100 bytes for each byte of a text
_CHECKED_CHARACTERS = 400

Encode = Callable[[list[str]], Encoded]


class Encoder:
    """Turns texts into ids with the fastest engine that gives the tokenizer's own, cutting long texts first."""

    def __init__(self, vocabulary: TokenizerAdapter, cutter: Cutter, allow_fast: bool, in_detail: bool) -> None:
        self._vocabulary, self._cutter, self._reference = vocabulary, cutter, vocabulary.reference
        self._allow_fast, self.in_detail = allow_fast, in_detail
        self._engines: dict[int, Engine] = {}
        if in_detail and not isinstance(self._reference, Tokenizers):
            raise ValueError("Offsets and words need a tokenizer with a `tokenizers` backend, and this one has none.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engines": {}}

    @property
    def engine(self) -> Engine:
        """Built in each process: the fast ones neither pickle nor promise to survive a fork."""
        if os.getpid() not in self._engines:
            self._engines[os.getpid()] = self._fast_engine() or self._reference
        return self._engines[os.getpid()]

    @property
    def is_fast(self) -> bool:
        return self.engine is not self._reference

    def _fast_engine(self) -> Engine | None:
        reference = self._reference
        if not self._allow_fast or self.in_detail or not isinstance(reference, Tokenizers):
            return None
        if (kind := fast_engine_for(reference.backend)) is None:
            logger.info("streampack: using tokenizers, as no faster engine runs this kind of tokenizer")
            return None
        texts = [*probes.HARD, *map(probes.around, self._vocabulary.added_tokens)]
        try:
            engine = kind(reference.backend.to_str(), reference.splits_special_tokens)
            found, expected = engine.encode(texts), reference.encode(texts)
            if np.array_equal(found.ids, expected.ids) and np.array_equal(found.lengths, expected.lengths):
                return engine
            differing = (t for t in texts if not np.array_equal(engine.encode([t]).ids, reference.encode([t]).ids))
            reason = f"gives other ids for {next(differing, texts)!r:.80}"
        except ImportError:
            reason = "is not installed (it comes with the extra `fast`)"
        except Exception as error:
            reason = f"cannot run this tokenizer ({error})"
        warn_once(f"using the slower engine `tokenizers`, because {kind.name} {reason}")
        return None

    def encode(self, texts: list[str]) -> Encoded:
        return self.encode_in_detail(texts) if self.in_detail else self._encode(self.engine.encode, texts)

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        assert isinstance(self._reference, Tokenizers)
        return self._encode(self._reference.encode_in_detail, texts)

    def spot_check(self, texts: list[str], encoded: Encoded) -> int | None:
        """Compare one text's ids with the reference's, and give its index if they differ."""
        if not self.is_fast or not texts:
            return None
        index = (len(encoded.ids) * 0x9E3779B1 >> 8) % len(texts)
        text, start = texts[index], encoded.lengths[:index].sum()
        found = encoded.ids[start : start + encoded.lengths[index]]
        # The reference is slow, so it sees the whole text only if the beginning raises a doubt.
        if len(text) > (end := lead_of(text) + _CHECKED_CHARACTERS):
            head = text.with_text(text[:end]) if isinstance(text, Piece) else text[:end]
            expected = self._encode(self._reference.encode, [head]).ids[:-8]
            if np.array_equal(found[: len(expected)], expected):
                return None
        return None if np.array_equal(found, self._encode(self._reference.encode, [text]).ids) else index

    def _encode(self, encode: Encode, texts: list[str]) -> Encoded:
        if max(map(len, texts), default=0) <= _LONGEST_UNCUT and Piece not in set(map(type, texts)):
            return encode(texts)
        parts = []
        for is_whole, group in groupby(texts, lambda text: len(text) <= _LONGEST_UNCUT and type(text) is str):
            run = list(group)
            parts += [encode(run)] if is_whole else [self._encode_long(encode, text) for text in run]
        return Encoded.concatenate(parts)

    def _encode_long(self, encode: Encode, text: str) -> Encoded:
        parts, starts = [], []
        for start, piece in self._pieces(text):
            pause(0)
            encoded = encode([piece[: piece.lead], piece])
            count = encoded.lengths[0]
            if np.array_equal(encoded.ids[:count], encoded.ids[count : 2 * count]):
                encoded.columns = {name: column[2 * count :] for name, column in encoded.columns.items()}
                encoded.tallies["inexact_cuts"], start = int(not piece.is_exact), start - piece.lead
            else:  # a token spans the cut
                encoded = encode([piece[piece.lead :]])
                encoded.tallies["inexact_cuts"] = 1
            encoded.lengths = np.array([len(encoded.ids)])
            parts.append(encoded)
            starts.append(start - lead_of(text))
        return Encoded.concatenate(parts).joined(np.array([len(parts)]), np.array(starts))

    def _pieces(self, text: str) -> Iterator[tuple[int, Piece]]:
        start, is_exact = (text.lead, text.is_exact) if isinstance(text, Piece) else (0, True)
        end = -1
        while end < len(text):
            end, ends_exactly = len(text), True
            if end - start > _LONGEST_UNCUT:
                end, ends_exactly = self._cutter.find(text, start + _PIECE_CHARACTERS)
            lead = text[max(0, start - self._cutter.context) : start]
            yield start, Piece.of(lead, text[start:end], end == len(text), is_exact)
            start, is_exact = end, ends_exactly
