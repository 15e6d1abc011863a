"""Recognising exact copies of held-out documents, so that training can leave them out.

A job reads the held-out rows of all sources once, and keeps a digest of 8 bytes for each. Its ranks share that work.
"""

import base64
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from .._util.arrays import Array
from .._util.threads import Pool, report
from ..errors import DamagedFileError, DataError, MissingColumnError, warn_once
from ..formats.long_text import LongText, Utf8
from ..formats.passages import row_of
from ..formats.pieces import Piece, lead_of
from ..formats.reader import RawRows, Segment
from ..formats.rows import Convert, Sample, id_bytes
from ..formats.texts import Texts, texts_of
from ..storage.sharing import once_a_job
from .corpus import Corpus

MOST_DOCUMENTS, MOST_BYTES = 10_000_000, 16_000_000_000
_MOST_UNSIZED_ROWS = 1 << 20  # that are looked through in a source which may never end
_MOST_SHARES, _REQUESTS_AT_ONCE = 64, 16


class HeldOutRows(NamedTuple):
    """The held-out side of one corpus."""

    corpus: Corpus
    convert: Convert | None
    removed: frozenset[int]  # parts that count as empty
    key: str  # says all that decides its texts, and is the same on every rank


class _Found(NamedTuple):
    """The digests of some held-out rows."""

    digests: str  # in base64, which the ranks' store can carry
    documents: int
    bytes: int  # of their text
    is_cut: bool  # whether a source of unknown size had more rows than were looked through


class HeldOutTexts:
    """Knows the text of every held-out row. It reads them when it is first asked."""

    def __init__(self, sources: Sequence[HeldOutRows]) -> None:
        self._sources = sources
        self._digests: Array | None = None  # sorted
        self._is_over_limit = sum(rows.corpus.total_weight for rows in sources if rows.corpus.listing) > MOST_BYTES

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._digests is None else {**vars(self), "_sources": ()}

    def load(self, rank: int = 0, ranks: int = 1) -> bool:
        """Read them now, together with the other ranks. False if they are more than the limits allow."""
        if self._digests is None and not self._is_over_limit:
            segments = self._segments()
            count = max(1, min(ranks, _MOST_SHARES, len(segments)))
            found: list[_Found] = []
            for number in np.roll(np.arange(count), -rank).tolist():  # each rank begins with another share
                own = segments[len(segments) * number // count : len(segments) * (number + 1) // count]
                found.append(self._shared(f"{number} of {count}", own))
                if _is_too_much(sum(each.documents for each in found), sum(each.bytes for each in found)):
                    self._is_over_limit = True
                    return False
            self._keep(found)
        return not self._is_over_limit

    def copies_among(self, texts: list[Any]) -> Array:
        """For each text, whether a held-out row has the same."""
        if self._digests is None and not self.load():
            warn_once(
                f"this run holds out more than {MOST_DOCUMENTS:,} documents or {MOST_BYTES / 1e9:g} GB. Only copies of "
                "the first so many are left out of training."
            )
            self._keep([self._shared("the first", self._segments())])
        assert self._digests is not None
        if not len(self._digests):
            return np.zeros(len(texts), bool)
        digests = np.fromiter(_digests_of(texts), np.uint64, len(texts))
        return np.asarray(self._digests.take(self._digests.searchsorted(digests), mode="clip") == digests)

    def without_copied_pieces(self, passage: Piece) -> tuple[Piece, int]:
        """With their number. A text file holds out pieces, which a copy of the file has inside its passages."""
        is_copy = self.copies_among(parts := passage.parts())
        return passage.with_parts(list(compress(parts, ~is_copy))) if is_copy.any() else passage, int(is_copy.sum())

    def check_leaves_text(self, corpus: Corpus) -> None:
        """For the training side of a source that has so far given only copies."""
        batches = (texts for part in range(len(corpus.counts)) for texts in corpus.texts_in(part))
        if all(self.copies_among(texts.texts).all() for texts in batches):
            raise DataError(
                f"{corpus.label} has no text to train on, because each of its documents is a copy of one that is held "
                "out. Take the source out of the list, or begin a new run on it without split()."
            )

    def _segments(self) -> list[tuple[HeldOutRows, Segment]]:
        return [
            (rows, segment)
            for rows in self._sources
            for segment in segments_of(rows.corpus)
            if segment.part not in rows.removed
        ]

    def _shared(self, share: str, segments: list[tuple[HeldOutRows, Segment]]) -> _Found:
        key = xxh3_128_hexdigest(repr([rows.key for rows in self._sources]).encode())
        return _Found(*once_a_job(f"held-out rows {key}, {share}", partial(_read, segments)))

    def _keep(self, found: list[_Found]) -> None:
        if any(each.is_cut for each in found):
            warn_once(
                "copies of held-out documents are left out of training, but in a source of unknown size only of those "
                f"among its first {_MOST_UNSIZED_ROWS:,} rows."
            )
        digests = np.frombuffer(bytearray().join(base64.b64decode(each.digests) for each in found), "<u8")
        digests.sort()
        self._digests = digests


def _is_too_much(documents: int, size: int) -> bool:
    return documents > MOST_DOCUMENTS or size > MOST_BYTES


def _read(segments: list[tuple[HeldOutRows, Segment]]) -> _Found:
    """It ends with the row that passes a limit, wherever that lies in its batch."""
    digests, total, is_cut = array("Q"), 0, False
    for (rows, segment), batches in zip(
        segments, read_ahead((rows.corpus, one) for rows, one in segments), strict=True
    ):
        corpus = rows.corpus
        is_unsized = corpus.held_out(segment.part).size < 0
        last_row = max(1024, _MOST_UNSIZED_ROWS // len(corpus.counts)) if is_unsized else np.inf
        for texts in readable_texts(corpus, batches, rows.convert):
            for digest, size, place in zip(_digests_of(texts.texts), texts.sizes, texts.ordinals, strict=True):
                if row_of(place) < last_row and size and not _is_too_much(len(digests), total):
                    digests.append(digest)
                    total += size
            passages = (text for text in texts.texts if isinstance(text, Piece) and text.cuts)
            digests.extend(_digests_of([part for passage in passages for part in passage.parts()]))
            if texts.texts and row_of(texts.ordinals[-1]) >= last_row:
                is_cut = True
                break
            if _is_too_much(len(digests), total):
                break
        if _is_too_much(len(digests), total):
            break
    return _Found(base64.b64encode(np.array(digests, "<u8").data).decode(), len(digests), total, is_cut)


def _digests_of(texts: list[Any]) -> Iterator[int]:
    return map(xxh3_64_intdigest, map(str.encode if set(map(type, texts)) == {str} else _content, texts))


def _content(text: str | Utf8 | LongText | bytes | Sample) -> bytes | bytearray | memoryview:
    if isinstance(text, Utf8):
        return text
    if isinstance(text, LongText):
        return text.data
    if isinstance(text, str):
        return text[lead_of(text) :].encode()
    return (text.unseeded or text.text).encode() if isinstance(text, Sample) and text.ids is None else id_bytes(text)


def segments_of(corpus: Corpus) -> Iterator[Segment]:
    return (Segment(part, number) for part, count in enumerate(corpus.counts.tolist()) for number in range(count))


def read_ahead(segments: Iterable[tuple[Corpus, Segment]]) -> Iterator[Iterator[RawRows]]:
    """The rows of each segment in turn, while the next remote ones are on their way."""
    with closing(Pool(_REQUESTS_AT_ONCE)) as network:
        opened = (
            corpus.reader(one.part).read_ahead(one, 0, network) if corpus.remote else corpus.reader(one.part).read(one)
            for corpus, one in segments
        )
        coming = deque(islice(opened, _REQUESTS_AT_ONCE))
        while coming:
            yield coming.popleft()
            coming.extend(islice(opened, 1))


def readable_texts(corpus: Corpus, batches: Iterator[RawRows], convert: Convert | None) -> Iterator[Texts]:
    """Bad rows and bad files are passed over. Training or an evaluation reports them, with the ways on."""
    report(f"reading the held-out rows of {corpus.label}")
    with suppress(DamagedFileError, MissingColumnError):
        for batch in batches:
            yield texts_of(batch, corpus.limits, convert)
