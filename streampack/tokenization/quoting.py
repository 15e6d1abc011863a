"""Texts in which some names of control tokens are meant as tokens, and others are only characters.

A conversation is such a text. The "<|im_end|>" that the template writes ends a turn, and one in a message must not.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np

from .._util.threads import cached
from .adapter import TokenizerAdapter
from .encoded import Encoded
from .engines import Engine, Tokenizers, changed
from .libraries import Library

_RARE_LETTERS = 0x20000  # the start of 42,000 Chinese characters that no normalizer changes or drops


class Quoting(str):
    """A text whose control tokens are real, except those that overlap one of its `quotes`.

    It goes to the slow reference, so make one only if a quote does hold such a name (see `control_pattern`).
    """

    quotes: list[tuple[int, int]]  # where each starts and ends, in characters

    @classmethod
    def of(cls, text: str, quotes: Iterable[tuple[int, int]]) -> "Quoting":
        """The quotes must not overlap each other."""
        quoting = cls(text)
        quoting.quotes = sorted((start, end) for start, end in quotes if start < end)
        return quoting


class AliasEngines:
    """Tokenizes a `Quoting` in one go, so that the spaces around its tokens are treated as the tokenizer treats them.

    Each real control token is written as an *alias*: its name with a rare letter for the first character, which keeps
    all offsets. The engine knows the aliases, and takes the true names for text.
    """

    def __init__(self, tokenizer: TokenizerAdapter) -> None:
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return AliasEngines, (self._tokenizer,)

    @cached
    def _usual(self) -> "_AliasEngine":
        return _AliasEngine(self._tokenizer, _RARE_LETTERS)

    def for_text(self, text: Quoting) -> tuple[Engine, str]:
        """An engine, and the text as that needs it."""
        engine = self._usual
        if any(alias in text for alias in engine.aliases.values() if not text.isascii()):
            letters, size = set(map(ord, text)), len(engine.aliases)
            first = next(at for at in count(_RARE_LETTERS, size) if letters.isdisjoint(range(at, at + size)))
            engine = _AliasEngine(self._tokenizer, first)
        ends = [end for _, end in text.quotes]

        def written(found: re.Match[str]) -> str:
            following = bisect_right(ends, found.start())
            is_quoted = following < len(ends) and text.quotes[following][0] < found.end()
            return found[0] if is_quoted else engine.aliases[found[0]]

        return engine, self._tokenizer.control_pattern.sub(written, text)


class _AliasEngine(Engine):
    """Its aliases begin with the letters from `first_letter` on."""

    name = Tokenizers.name

    def __init__(self, tokenizer: TokenizerAdapter, first_letter: int) -> None:
        reference, names = tokenizer.text_reference, tokenizer.control_tokens
        self.aliases = {name: chr(first_letter + at) + name[1:] for at, name in enumerate(names.values())}
        self._true_ids = np.arange(len(tokenizer.tokens), dtype=np.int32)
        if isinstance(reference, Library):
            self._inner: Engine = reference.finding({id: self.aliases[name] for id, name in names.items()})
            return
        assert isinstance(reference, Tokenizers)
        self._inner = inner = Tokenizers(reference.blueprint)
        backend, added = inner.backend, reference.blueprint.added
        backend.add_tokens([changed(added[id], content=self.aliases[names[id]], special=False) for id in names])
        backend.model, backend.encode_special_tokens = reference.strict_backend.model, True
        alias_ids = [backend.token_to_id(alias) for alias in self.aliases.values()]
        self._true_ids = np.arange(max([len(tokenizer.tokens), *alias_ids]) + 1, dtype=np.int32)
        self._true_ids[alias_ids] = list(names)

    def encode(self, texts: list[str]) -> Encoded:
        return self._with_true_ids(self._inner.encode(texts))

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        return self._with_true_ids(self._inner.encode_in_detail(texts))

    def _with_true_ids(self, encoded: Encoded) -> Encoded:
        encoded.columns["ids"] = self._true_ids[encoded.ids]
        return encoded
