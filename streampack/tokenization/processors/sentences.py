"""Documents as runs of sentences."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, starts_of
from ...errors import DataError
from ...formats.pieces import lead_of
from ..encoder import Encoder
from .base import Processed, Processor

INSIDE_A_LINE = 2  # in the column `sentence_starts`, where any other start is a 1

# These name their characters themselves, since Python's classes of them change with the version of Unicode.
_LOWER = "a-z\u00df-\u00f6\u00f8-\u00ff\u03ac-\u03ce\u0430-\u045f"  # Latin, Greek and Cyrillic
_CLOSERS = r"""["')\]\u2019\u201d\u00bb\u300d\u300f\uff09]"""
_STOP = re.compile(
    rf"([.!?\u0964\u061f\u06d4]+){_CLOSERS}*(?:\[[0-9]+\])*(?=[ \t]+([^ \t]))"  # with a closing quote or a footnote
    rf"|[\u3002\uff01\uff1f\uff61]+{_CLOSERS}*(?=[ \t]*[^ \t])"  # Chinese and Japanese put no space after a stop
)
_SHORT_FORMS = (
    "mr mrs ms dr prof st mt jr sr gen col lt sgt capt rev gov sen no nos vol pp fig eq vs cf ca al inc ltd co"
)
_ABBREVIATION = re.compile(rf"""(?:^|[ ("'.])(?:[a-z]|{_SHORT_FORMS.replace(" ", "|")}) ?$""", re.I | re.A)
_IS_LOWER, _HAS_CAPITAL = re.compile(f"[{_LOWER},;:]").match, re.compile("[A-Z\u0391-\u03a9\u0410-\u042f]").search
_LONG_LINE_BYTES = 200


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


def sentences_in(line: str, is_alone: bool) -> list[str]:
    """The sentences of a line of prose, which add up to it. `is_alone` says that its document has no other line.

    One stop in a short line is too little to go by, so that text with a sentence on each line stays as it is.
    """
    cuts, has_capitals = [], None
    for stop in _STOP.finditer(line):
        if stop[1] == "." and _ABBREVIATION.search(line, max(0, stop.start() - 6), stop.start()):
            continue
        if stop[2] and _IS_LOWER(stop[2]):
            has_capitals = bool(_HAS_CAPITAL(line)) if has_capitals is None else has_capitals
            if has_capitals or stop[2] in ",;:":
                continue
        cuts.append(stop.end())
    if len(cuts) == 1 and not is_alone and len(line.encode()) <= _LONG_LINE_BYTES:
        return [line]
    return [line[start:end] for start, end in pairwise([0, *cuts, len(line)])]
