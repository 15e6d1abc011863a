"""Documents as runs of sentences."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, starts_of
from ...errors import DataError
from ...formats.pieces import lead_of
from ..encoder import Encoder
from .base import Processed, Processor
from .prose import sentences_in

INSIDE_A_LINE = 2  # in the column `sentence_starts`, where any other start is a 1


class _Split(NamedTuple):
    """One document, and its sentences."""

    text: str
    sentences: list[str]
    kinds: list[int]  # of their starts


class Sentences(Processor[list[_Split]]):
    """Tokenizes each sentence by itself, and adds the column `sentence_starts`.

    Without a function, each line is a sentence, or several if it is prose.
    """

    def __init__(self, split: Callable[[str], Iterable[str]] | None, keeps_offsets: bool) -> None:
        self._split, self._keeps_offsets = split or _lines, keeps_offsets
        self._splits_prose = not split

    def prepare(self, texts: list[str]) -> list[_Split]:
        prepared = []
        for text in texts:
            given = self._split(text := text[lead_of(text) :])
            if isinstance(given, str):
                raise TypeError("sentences= must return a list of strings, not one string")
            given = list(given)
            lines = [sentences_in(line, len(given) == 1) if self._splits_prose else [line] for line in given]
            kinds = [INSIDE_A_LINE if at else 1 for line in lines for at in range(len(line))]
            prepared.append(_Split(text, [sentence for line in lines for sentence in line], kinds))
        return prepared

    def encode(self, encoder: Encoder, prepared: list[_Split], seeds: Array) -> Processed:
        sentences = [sentence for document in prepared for sentence in document.sentences]
        counts = np.array([len(document.sentences) for document in prepared], np.int64)
        tokens = encoder.encode(sentences)
        mistaken = encoder.spot_check(sentences, tokens)
        kinds = np.array([kind for document in prepared for kind in document.kinds], np.int8)
        tokens.columns["sentence_starts"] = np.zeros(len(tokens.ids), np.int8)
        tokens.columns["sentence_starts"][starts_of(tokens.lengths)[tokens.lengths > 0]] = kinds[tokens.lengths > 0]
        starts = np.zeros(len(sentences), np.int64)
        if self._keeps_offsets:
            starts[:] = [start for document in prepared for start in _find_all(document.text, document.sentences)]
        if mistaken is not None:
            mistaken = int(np.searchsorted(np.cumsum(counts), mistaken, side="right"))
        return Processed(tokens.joined(counts, starts), mistaken)


def _lines(text: str) -> Iterable[str]:
    return filter(str.strip, text.replace("\r\n", "\n").split("\n"))


def _find_all(text: str, sentences: list[str]) -> Iterable[int]:
    end = 0
    for sentence in sentences:
        if (start := text.find(sentence, end)) < 0:
            raise DataError("With the extra `offsets`, sentences= must return parts of the text unchanged, in order.")
        end = start + len(sentence)
        yield start
