"""Where a long text can be cut so that its pieces give the tokens of the whole."""

import re
from itertools import islice

import numpy as np

from ..formats.pieces import without_surrogates
from .adapter import TokenizerAdapter
from .engines import PythonTokenizer

_HORIZON = 32 << 10
_TRIES = 12
_BEFORE_SPACE = re.compile(r"(?<=\S)(?= )")
_WORD_ENDS = (  # never between digits: some tokenizers group them from the start of the number
    re.compile(r"(?<=\S)(?=\s)"),
    re.compile(r"(?<=[^\W_])(?=\W)"),
    re.compile(r"(?<=\D)(?<=\S)(?=\d)|(?<=[\u3400-\u9fff])(?=[\u3400-\u9fff])"),
)
_ANYWHERE = re.compile(r"(?<!\r)(?![\udc80-\udcbf])|(?!\n)(?![\udc80-\udcbf])")


class Cutter:
    """Proposes cuts by pattern, and has the reference tokenizer confirm them. The rule is part of the format."""

    def __init__(self, vocabulary: TokenizerAdapter) -> None:
        self._reference = vocabulary.reference
        self.context = min(1024, max([40, *(len(token) + 1 for token in vocabulary.added_tokens)]))

    def find(self, text: str, start: int) -> tuple[int, bool]:
        """The first good cut from `start` on, and whether it is exact. There must be some text on either side."""
        origin = max(0, start - self.context)  # only slices are taken, so a `LongText` will do
        cut, is_exact = self._find(text[origin : start + _HORIZON + self.context], start - origin)
        return origin + cut, is_exact

    def _find(self, text: str, start: int) -> tuple[int, bool]:
        end = len(text) - self.context

        def candidates(pattern: re.Pattern[str]) -> list[int]:
            return [match.start() for match in islice(pattern.finditer(text, start, end), _TRIES)]

        for cut in candidates(_BEFORE_SPACE):
            if self._parts_tokens(text, cut):
                return cut, self._reference.is_local
        for pattern in _WORD_ENDS:
            for cut in candidates(pattern):
                if self._parts_words(text, cut):
                    return cut, self._reference.is_local
        anywhere = candidates(_ANYWHERE) or [start]
        return next((cut for cut in anywhere if self._parts_tokens(text, cut)), anywhere[0]), False

    def _around(self, text: str, cut: int) -> list[str]:
        start = max(0, cut - self.context)
        return [without_surrogates(text[start:cut]), without_surrogates(text[start : cut + self.context])]

    def _parts_tokens(self, text: str, cut: int) -> bool:
        encoded = self._reference.encode(self._around(text, cut))
        count = encoded.lengths[0]
        return np.array_equal(encoded.ids[:count], encoded.ids[count : 2 * count])

    def _parts_words(self, text: str, cut: int) -> bool:
        """Inside a word, text far away can still move a token's edge. Between words it cannot."""
        if isinstance(self._reference, PythonTokenizer) or not self._parts_tokens(text, cut):
            return False
        encoded = self._reference.encode_in_detail(self._around(text, cut))
        return bool(encoded.columns["word_steps"][2 * encoded.lengths[0] :][:1].any())
