"""Telling a corpus that holds control tokens on purpose from one in which some pages mention them."""

import re
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from threading import Lock

import numpy as np

from .._util.threads import cached, map_concurrently
from ..errors import BadRowError, DamagedFileError, DataError, MissingColumnError
from ..formats.long_text import abridged
from ..formats.pieces import Piece, lead_of
from ..formats.reader import Segment
from ..formats.rows import Sample, are_ids
from ..formats.texts import texts_of
from .corpus import Corpus

_SEGMENTS, _REMOTE_SEGMENTS, _UNSIZED_SEGMENTS = 8, 3, 1
_ROWS, _CHARACTERS = 64, 32 << 10  # that are looked at in each segment, and at each end of a text
# A template begins or ends each document with a token, which a page about tokens hardly ever does.
_FRAMED_SHARE, _FEWEST_FRAMED = 0.05, 3
_FEWEST_INSIDE = 16  # names, if they only stand inside the documents. Then most documents must have one, too.


class ControlSample:
    """The first rows of a few segments, which are the same on every rank. They are read when it is first asked."""

    def __init__(self, corpus: Corpus, names: re.Pattern[str]) -> None:
        self._corpus, self._names = corpus, names

    @cached
    def evidence(self) -> str:
        """What shows that the control tokens are meant, in words; or "" if nothing does."""
        return self._corpus.sampled(f"control tokens {self._names.pattern}", self._judge)

    def _judge(self) -> str:
        corpus = self._corpus
        most = _REMOTE_SEGMENTS if corpus.remote else _SEGMENTS if corpus.is_sized else _UNSIZED_SEGMENTS
        count = min(most, corpus.segments)
        parts, numbers = corpus.find(np.arange(count) * corpus.segments // max(1, count))
        segments = list(map(Segment, parts.tolist(), numbers.tolist()))
        found = map_concurrently(partial(self._first_texts, Lock()), segments, count if corpus.remote else 1)
        texts = [text for own in found for text in own]
        names, holding, framed = Counter[str](), 0, 0
        for text in texts:
            body = text[lead_of(text) :].strip()
            body = body if len(body) <= 2 * _CHARACTERS else f"{body[:_CHARACTERS]} {body[-_CHARACTERS:]}"
            if matches := list(self._names.finditer(body)):
                names.update(match[0] for match in matches)
                holding += 1
                opens, closes = not lead_of(text), not isinstance(text, Piece) or text.is_last
                framed += (opens and matches[0].start() == 0) or (closes and matches[-1].end() == len(body))
        is_framed = framed >= max(1, min(_FEWEST_FRAMED, len(texts)), _FRAMED_SHARE * len(texts))
        if not (is_framed or (2 * holding > len(texts) and names.total() >= _FEWEST_INSIDE)):
            return ""
        shown = " and ".join(name for name, _ in names.most_common(2))
        return f"{holding:,} of {len(texts):,} sampled documents hold the names of control tokens, such as {shown}"

    def _first_texts(self, decoding: Lock, segment: Segment) -> list[str]:
        corpus, texts = self._corpus, []
        try:
            with suppress(BadRowError, DamagedFileError, MissingColumnError):  # the run reports those, or skips them
                for batch in islice(corpus.reader(segment.part).read(segment), 1):
                    first = batch.select(list(range(min(_ROWS, len(batch.places)))))
                    with decoding:  # a user's function need not be safe for threads
                        found = texts_of(first, corpus.limits, corpus.options.convert, keeps_long=True)
                    texts = list(map(abridged, found.texts))
        except DataError as error:
            raise corpus.with_way_on(segment.part, error) from error.__cause__
        return [text if isinstance(text, str) else self._own_names(text) for text in texts if not are_ids([text])]

    def _own_names(self, sample: Sample) -> str:
        """Its text without the names that a template wrote. In a conversation, only those in the answers count."""
        if sample.quotes is None:
            return sample.text
        edges = (0, len(sample.text)) if sample.is_framed or sample.edges is None else sample.edges
        own = {start for start, _ in sample.quotes if bisect_right(edges, start) % 2}
        blank = "_" if sample.is_framed else " "  # so that a name at the end of the last answer ends the text
        return self._names.sub(lambda name: name[0] if name.start() in own else blank, sample.text)
