"""Tokenizing texts of any length, with the fastest engine that proves right."""

import atexit
import copy
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from .._util.threads import Pool, cached, lock_that_forks_wait_for, pause
from ..formats.long_text import LongText, Utf8, decoded
from ..formats.pieces import Piece, lead_of
from .adapter import TokenizerAdapter
from .cutting import Cutter
from .encoded import Encoded
from .engines import Engine, PythonTokenizer
from .fast_engines import fast_engine
from .quoting import AliasEngines, Quoting

_PIECE_CHARACTERS = 64 << 10
_LONGEST_UNCUT = 2 * _PIECE_CHARACTERS  # `tokenizers` needs over 100 bytes for each byte of a text
_LONGEST_WHOLE = 2 << 20  # where no cut is exact, so that more memory is the lesser evil
_CHECKED_CHARACTERS = 256

_loading = lock_that_forks_wait_for()  # a library that is loading holds locks of its own, too


@atexit.register
def _finish_loading() -> None:
    """A thread that returns from native code while the interpreter shuts down can abort the process."""
    if _loading.acquire(timeout=30):
        _loading.release()


class Encoder:
    """Turns texts into ids with the fastest engine that gives the tokenizer's own, cutting long texts first.

    It takes the name of a control token for ordinary characters. Its twin `parsing` takes it for the token. A `Quoting`
    says for itself which names are which, so both give the same for that. A text may also be `Utf8`, or a
    `LongText`.
    """

    def __init__(self, vocabulary: TokenizerAdapter, cutter: Cutter, allow_fast: bool, in_detail: bool) -> None:
        self._vocabulary, self._cutter, self._aliases = vocabulary, cutter, AliasEngines(vocabulary)
        self._allow_fast, self.in_detail, self.parses = allow_fast, in_detail, False
        self._engine: Engine | None = None
        if in_detail and isinstance(vocabulary.reference, PythonTokenizer):
            raise ValueError("Offsets and words need a tokenizer with a `tokenizers` backend, and this one has none.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}

    @property
    def parsing(self) -> "Encoder":
        return self if self.parses else self._twin

    @cached
    def _twin(self) -> "Encoder":
        twin = copy.copy(self)  # without the engine
        twin.parses = True
        return twin

    @property
    def _longest(self) -> int:
        """Of a text in which no cut is looked for."""
        return _LONGEST_UNCUT if self._vocabulary.reference.is_local else _LONGEST_WHOLE

    @property
    def _reference(self) -> Engine:
        return self._vocabulary.reference if self.parses else self._vocabulary.text_reference

    @property
    def engine(self) -> Engine:
        """The fast one cannot be pickled, so a new process builds its own."""
        if self._engine is None:
            with _loading:
                if self._engine is None:
                    fast = fast_engine(self._vocabulary, self.in_detail, self.parses) if self._allow_fast else None
                    if fast and fast.is_lean:  # it gets long texts whole, which the reference must not
                        fast.fallback = partial(self._encode, self._reference, False)
                    self._engine = fast or self._reference
        return self._engine

    @property
    def is_loaded(self) -> bool:
        """Whether `engine` is there without a wait."""
        return self._engine is not None or not self._allow_fast

    @property
    def is_fast(self) -> bool:
        return self.engine is not self._reference

    def start_loading(self) -> None:
        """Build the engine in the background. With a large vocabulary that takes half a second."""
        if not self.is_loaded:
            pool = Pool(1)
            pool.submit(lambda: self.engine).add_done_callback(lambda _: pool.close())

    def encode(self, texts: list[str]) -> Encoded:
        return self._encode(self.engine if texts else self._vocabulary.reference, self.in_detail, texts)

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        return self._encode(self.engine if self.in_detail else self._reference, True, texts)

    def spot_check(self, texts: list[str], encoded: Encoded) -> int | None:
        """Compare one text's tokens with the reference's, and give its index if they differ."""
        if not texts or not self.is_fast:
            return None
        index = (len(encoded.ids) * 0x9E3779B1 >> 8) % len(texts)
        (text,), start = decoded([texts[index]]), encoded.lengths[:index].sum()
        if isinstance(text, Quoting):  # no fast engine has seen it
            return None

        def agrees(text: str, but_last: int) -> bool:
            expected = self._encode(self._reference, self.in_detail, [text])
            count = max(0, len(expected.ids) - but_last)
            return (but_last > 0 or count == encoded.lengths[index]) and all(
                np.array_equal(encoded.columns[name][start : start + count], column[:count])
                for name, column in expected.columns.items()
            )

        # The reference is slow, so it sees the whole text only if the beginning raises a doubt.
        end = lead_of(text) + _CHECKED_CHARACTERS
        if len(text) > end and agrees(text.with_text(text[:end]) if isinstance(text, Piece) else text[:end], 8):
            return None
        return None if agrees(text, 0) else index

    def _encode(self, engine: Engine, in_detail: bool, texts: list[str]) -> Encoded:
        encode, is_lean = engine.encode_in_detail if in_detail else engine.encode, engine.is_lean and not in_detail
        longest = _LONGEST_WHOLE if is_lean else self._longest  # up to there, no cut changes the ids
        texts = decoded(texts, beyond=longest * is_lean)
        if max(map(len, texts), default=0) <= longest and {Piece, Quoting, LongText}.isdisjoint(map(type, texts)):
            return encode(texts)
        parts = []
        for is_whole, group in groupby(texts, lambda text: type(text) in (str, Utf8) and len(text) <= longest):
            run = list(group)
            parts += [encode(run)] if is_whole else [self._encode_alone(engine, in_detail, text) for text in run]
        for part in parts:
            part.spare()
        return Encoded.concatenate(parts)

    def _encode_alone(self, engine: Engine, in_detail: bool, text: str) -> Encoded:
        engine, written = self._aliases.for_text(text) if isinstance(text, Quoting) else (engine, text)
        encode = engine.encode_in_detail if in_detail else engine.encode
        # These grow in place. Joining the pieces at the end would take the memory twice.
        columns, tallies = defaultdict[str, bytearray](bytearray), Counter[str]()
        for start, piece in self._pieces(text, written):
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
            for name, column in encoded.joined(np.array([1]), np.array([start - lead_of(text)])).columns.items():
                columns[name] += np.ascontiguousarray(column).data
            tallies += encoded.tallies
        whole = {
            name: np.frombuffer(columns[name], like.dtype).reshape(-1, *like.shape[1:])
            for name, like in encoded.columns.items()
        }
        return Encoded(whole, np.array([len(whole["ids"])]), tallies)

    def _pieces(self, text: str, written: str) -> Iterator[tuple[int, Piece]]:
        """The pieces of `written`, which is as long as the text, cut where the text can be."""
        start, is_exact = (text.lead, text.is_exact) if isinstance(text, Piece) else (0, True)
        end, most = -1, _LONGEST_WHOLE if self._vocabulary.reference.takes_long_words else _LONGEST_UNCUT
        while end < len(text):
            end, ends_exactly = len(text), True
            if end - start > self._longest:
                cut, cuts_exactly = self._cutter.find(text, start + _PIECE_CHARACTERS)
                if cuts_exactly or end - start > most:
                    end, ends_exactly = cut, cuts_exactly
            lead = written[max(0, start - self._cutter.context) : start]
            yield start, Piece.of(lead, written[start:end], end == len(text), is_exact)
            start, is_exact = end, ends_exactly
