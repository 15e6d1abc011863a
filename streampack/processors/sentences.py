"""Documents as runs of sentences."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, starts_of
from ..errors import DataError
from ..tokenization.encoder import Encoder
from ..tokenization.pieces import lead_of
from .base import Processed, Processor


class _Split(NamedTuple):
    """One document, and its sentences."""

    text: str
    sentences: list[str]


class Sentences(Processor[list[_Split]]):
    """Tokenizes each sentence by itself, and adds the column `sentence_starts`. By default, a line is a sentence."""

    def __init__(self, split: Callable[[str], Iterable[str]] | None, keeps_offsets: bool) -> None:
        self._split, self._keeps_offsets = split or _lines, keeps_offsets

    def prepare(self, texts: list[str]) -> list[_Split]:
        prepared = []
        for text in texts:
            sentences = self._split(text := text[lead_of(text) :])
            if isinstance(sentences, str):
                raise TypeError("sentences= must return a list of strings, not one string")
            prepared.append(_Split(text, list(sentences)))
        return prepared

    def encode(self, encoder: Encoder, prepared: list[_Split], seeds: Array) -> Processed:
        sentences = [sentence for document in prepared for sentence in document.sentences]
        counts = np.array([len(document.sentences) for document in prepared], np.int64)
        tokens = encoder.encode(sentences)
        mistaken = encoder.spot_check(sentences, tokens)
        tokens.columns["sentence_starts"] = np.zeros(len(tokens.ids), bool)
        tokens.columns["sentence_starts"][starts_of(tokens.lengths)[tokens.lengths > 0]] = True
        starts = np.zeros(len(sentences), np.int64)
        if self._keeps_offsets:
            starts[:] = [start for document in prepared for start in _find_all(*document)]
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
