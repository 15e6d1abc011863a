"""Documents as runs of sentences."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, starts_of
from ...errors import DataError
from ...formats.pieces import lead_of
from ..encoder import Encoder
from .base import Processed, Processor

INSIDE_A_LINE, WRAPPED = 2, 3  # in the column `sentence_starts`, where any other start is a 1

# These name their characters themselves, since Python's classes of them change with the version of Unicode.
_LOWER = "a-z\u00df-\u00f6\u00f8-\u00ff\u03ac-\u03ce\u0430-\u045f"  # Latin, Greek and Cyrillic
_CLOSERS = r"""["')\]\u2019\u201d\u00bb\u300d\u300f\uff09]"""
_STOPS, _WIDE_STOPS = ".!?\u0964\u061f\u06d4", "\u3002\uff01\uff1f\uff61"
_STOP = re.compile(
    rf"([{_STOPS}]+){_CLOSERS}*(?:\[[0-9]+\])*(?=[ \t]+([^ \t]))"  # with a closing quote or a footnote
    rf"|[{_WIDE_STOPS}]+{_CLOSERS}*(?=[ \t]*[^ \t])"  # Chinese and Japanese put no space after a stop
)
_SHORT_FORMS = (
    "mr mrs ms dr prof st mt jr sr gen col lt sgt capt rev gov sen no nos vol pp fig eq vs cf ca al inc ltd co"
)
_ABBREVIATION = re.compile(rf"""(?:^|[ ("'.])(?:[a-z]|{_SHORT_FORMS.replace(" ", "|")}) ?$""", re.I | re.A)
_IS_LOWER, _HAS_CAPITAL = re.compile(f"[{_LOWER},;:]").match, re.compile("[A-Z\u0391-\u03a9\u0410-\u042f]").search
_LONG_LINE_BYTES = 200
_ENDS_SENTENCE = re.compile(rf"[{_STOPS}{_WIDE_STOPS}](?:{_CLOSERS}|\[[0-9]+\]|[ \t_*])*$").search
_FULL = 0.75  # of the usual width, from which a line counts as full
_WIDTHS = range(30, 131)  # at which text is wrapped


class _Split(NamedTuple):
    """One document, and its sentences."""

    text: str
    sentences: list[str]
    kinds: list[int]  # of their starts


class Sentences(Processor[list[_Split]]):
    """Tokenizes each sentence by itself, and adds the column `sentence_starts`.

    Without a function, each line is a sentence, or several if it is prose. In text that is wrapped at a
    fixed width, only the end of a paragraph counts as a line end.
    """

    def __init__(self, split: Callable[[str], Iterable[str]] | None, keeps_offsets: bool) -> None:
        self._split, self._keeps_offsets = split, keeps_offsets

    def prepare(self, texts: list[str]) -> list[_Split]:
        return [self._prepare(text[: lead_of(text)], text[lead_of(text) :]) for text in texts]

    def _prepare(self, lead: str, text: str) -> _Split:
        """`lead` is some of what precedes a piece of a long file."""
        if self._split:
            if isinstance(given := self._split(text), str):
                raise TypeError("sentences= must return a list of strings, not one string")
            return _Split(text, sentences := list(given), [1] * len(sentences))
        if width := _wrapping_width(lines := text.replace("\r\n", "\n").split("\n")):
            sentences = [each for paragraph in _paragraphs(text, width) for each in sentences_in(paragraph, True)]
            goes_on = lead and not _ENDS_SENTENCE(lead.rstrip()[-12:])
            return _Split(text, sentences, [0 if goes_on else WRAPPED, *[WRAPPED] * (len(sentences) - 1)])
        lines = list(filter(str.strip, lines))
        by_line = [sentences_in(line, len(lines) == 1) for line in lines]
        kinds = [INSIDE_A_LINE if at else 1 for line in by_line for at in range(len(line))]
        return _Split(text, [sentence for line in by_line for sentence in line], kinds)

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


def _width(line: str) -> int:
    """About its columns: a Chinese character, of three bytes, takes two."""
    line = line.rstrip()
    return len(line) if line.isascii() else (len(line) + len(line.encode())) // 2


def _wrapping_width(lines: list[str]) -> int:
    """The usual width of a full line if the text is wrapped, and otherwise 0.

    Wrapped text has stops, but many of its lines break off without one, at about the width that hardly any line passes.
    """
    inner = [(line, following) for line, following in pairwise(lines) if line.strip() and following.strip()]
    breaks = [(line, following) for line, following in inner if not _ENDS_SENTENCE(line[-12:])]
    widths = sorted(_width(line) for line, _ in breaks)
    if 3 * len(widths) < len(inner) or not widths or (usual := widths[len(widths) // 2]) not in _WIDTHS:
        return 0
    full = sum(width >= _FULL * usual for width in widths)
    if 4 * full < 3 * len(widths) or 20 * sum(_FULL * _width(line) > usual for line in lines) > len(inner):
        return 0
    if full < 3 and not any(_IS_LOWER(line.rstrip()[-1]) or _IS_LOWER(after.lstrip()) for line, after in breaks):
        return 0  # so few lines say too little by their widths alone
    stops = sum(bool(_ENDS_SENTENCE(line[-12:]) or _STOP.search(line)) for line in lines)
    return usual * (12 * stops >= full)


def _paragraphs(text: str, width: int) -> Iterator[str]:
    """With their line breaks. A short line ends one, as a heading does, unless a small letter follows."""
    paragraph: list[str] = []
    for line, following in pairwise([*text.split("\n"), ""]):
        if line.strip():
            paragraph.append(line)
            if not following.strip() or (_width(line) < _FULL * width and not _IS_LOWER(following.lstrip())):
                yield "\n".join(paragraph).removesuffix("\r")
                paragraph = []


def _find_all(text: str, sentences: list[str]) -> Iterable[int]:
    end = 0
    for sentence in sentences:
        if (start := text.find(sentence, end)) < 0:
            raise DataError("With the extra `offsets`, sentences= must return parts of the text unchanged, in order.")
        end = start + len(sentence)
        yield start


def sentences_in(line: str, is_alone: bool) -> list[str]:
    """The sentences of a line of prose or a wrapped paragraph, which add up to it.

    Unless it `is_alone`, one stop in a short line is too little to go by, so text with a sentence on each line stays.
    """
    cuts, has_capitals, flat = [], None, line.replace("\n", " ").replace("\r", " ") if "\n" in line else line
    for stop in _STOP.finditer(flat):
        if stop[1] == "." and _ABBREVIATION.search(flat, max(0, stop.start() - 6), stop.start()):
            continue
        if stop[2] and _IS_LOWER(stop[2]):
            has_capitals = bool(_HAS_CAPITAL(line)) if has_capitals is None else has_capitals
            if has_capitals or stop[2] in ",;:":
                continue
        cuts.append(stop.end())
    if len(cuts) == 1 and not is_alone and len(line.encode()) <= _LONG_LINE_BYTES:
        return [line]
    return [line[start:end] for start, end in pairwise([0, *cuts, len(line)])]
