"""Finding the tokens that lie in given parts of a text."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from .._util.arrays import Array, run_indices, run_sums, starts_of
from .._util.threads import cached
from .adapter import TokenizerAdapter
from .encoded import Encoded
from .encoder import Encoder
from .engines import Tokenizers, is_byte_level


class SpanEncoder:
    """Tokenizes texts whole, and marks each token that overlaps a trained part, as transformers does.

    The fast engines give no offsets. But a byte-level token stands for as many bytes as it has characters, so its
    offset is a sum. A text whose tokens do not add up to it goes through `tokenizers`.
    """

    def __init__(self, tokenizer: TokenizerAdapter) -> None:
        if not isinstance(tokenizer.reference, Tokenizers):
            raise ValueError("A loss mask needs a tokenizer with a `tokenizers` backend, and this one has none.")
        self._tokenizer = tokenizer
        self._normalizes = tokenizer.reference.backend.normalizer is not None

    def encode(self, encoder: Encoder, texts: list[str], edges: list[Sequence[int]]) -> Encoded:
        """`edges` are, for each text, where its trained parts start and end, in characters."""
        if encoder.in_detail or self._token_bytes is None:
            return self._by_offsets(encoder, texts, edges)
        tokens = encoder.encode(texts)
        sizes = self._token_bytes[tokens.ids]
        in_bytes = [
            [*own, len(text)] if text.isascii() else _in_bytes(text, own)
            for text, own in zip(texts, edges, strict=True)
        ]
        totals = run_sums(sizes, tokens.lengths)
        is_odd = totals != [own.pop() for own in in_bytes]
        if self._normalizes:
            is_odd |= [not unicodedata.is_normalized("NFC", text) for text in texts]
        odd = np.flatnonzero(is_odd).tolist()
        for row in odd:
            in_bytes[row] = []
        ends = np.cumsum(sizes)
        tokens.columns["trained"] = trained = _overlapping(ends - sizes, ends, starts_of(totals), in_bytes)
        if odd:
            exact = self._by_offsets(encoder, [texts[row] for row in odd], [edges[row] for row in odd])
            trained[run_indices(starts_of(tokens.lengths)[odd], tokens.lengths[odd])] = exact.trained
        return tokens

    def _by_offsets(self, encoder: Encoder, texts: list[str], edges: list[Sequence[int]]) -> Encoded:
        tokens = encoder.encode_in_detail(texts)
        origins = starts_of(np.array([len(text) + 1 for text in texts], np.int64))
        starts, ends = np.maximum.accumulate(tokens.columns["offsets"] + np.repeat(origins, tokens.lengths)[:, None]).T
        tokens.columns = tokens.columns if encoder.in_detail else {"ids": tokens.ids}
        tokens.columns["trained"] = _overlapping(starts, ends, origins, edges)
        return tokens

    @cached
    def _token_bytes(self) -> Array | None:
        """By id. None unless the tokenizer is byte-level, and can only shorten a text that is in normal form."""
        backend = self._tokenizer.reference.backend
        if not is_byte_level(backend) or type(backend.normalizer).__name__ not in ("NoneType", "NFC"):
            return None
        sizes, tokens = self._tokenizer.token_bytes.copy(), self._tokenizer.tokens
        for id in self._tokenizer.special_ids:
            sizes[id] = len(tokens[id].encode())
        return sizes if sizes[self._tokenizer.reference.encode(["a"]).ids].sum() == 1 else None


def _in_bytes(text: str, edges: Sequence[int]) -> list[int]:
    """The edges, and then the text's end."""
    return list(accumulate(len(text[start:end].encode()) for start, end in pairwise([0, *edges, len(text)])))


def _overlapping(starts: Array, ends: Array, origins: Array, edges: Sequence[Sequence[int]]) -> Array:
    """The tokens' `starts` and `ends` count through all the texts, which begin at `origins`."""
    counts = np.fromiter(map(len, edges), np.int64, len(edges))
    spans = (np.array([edge for own in edges for edge in own], np.int64) + np.repeat(origins, counts)).reshape(-1, 2)
    spans = spans[spans[:, 0] < spans[:, 1]]
    firsts, lasts = np.searchsorted(ends, spans[:, 0], side="right"), np.searchsorted(starts, spans[:, 1])
    trained = np.zeros(len(starts), bool)
    trained[run_indices(firsts, np.maximum(0, lasts - firsts))] = True
    return trained
