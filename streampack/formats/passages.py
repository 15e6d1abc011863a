"""From the pieces of text files to the rows that are trained on.

Pieces are small and the same in every run, so they are what a split holds out. Those that are left are joined into
*passages*, which are long enough to be shuffled without harm, and a passage is then parted where a story ends.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .._util.threads import Pool
from .pieces import Piece, lead_of
from .reader import RawRows, Salvage, Segment, Stretch, Wrapper, share_of
from .running_text import RawPiece
from .stories import Stories

_STORY_BITS = 32


class PassageReader(Wrapper):
    """A passage has the place of its first piece. Lanes that share a segment get whole passages."""

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return share_of(_passages(self._inner.read(Segment(segment.part, segment.number))), segment, skip)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        pieces = self._inner.read_ahead(Segment(segment.part, segment.number), 0, network)
        return share_of(_passages(pieces), segment, skip)


def _passages(batches: Iterator[RawRows]) -> Iterator[RawRows]:
    """A piece comes in a batch of its own. Other rows, as an archive may have, pass through."""
    held: list[RawRows] = []
    for batch in batches:
        batch.stretch = None
        is_piece = isinstance(batch.items, list) and isinstance(batch.items[0], RawPiece)
        if held and not (is_piece and batch.places[0] == held[-1].places[0] + 1):  # what lies between is held out
            yield _joined(held)
        if not is_piece:
            yield batch
            continue
        held.append(batch)
        if batch.items[0].ends_passage:
            yield _joined(held)
    if held:
        yield _joined(held)


def _joined(held: list[RawRows]) -> RawRows:
    """It empties the list, so that an open file keeps no text."""
    pieces, first, last = [batch.items[0] for batch in held], held[0], held[-1]
    held.clear()
    if first is last:
        return first
    first.items = last.items = None
    return replace(last, items=[pieces], decode=partial(_decode, last.decode), places=first.places)


def _decode(decode: Callable[[Any], list[Any]], passages: list[list[RawPiece]]) -> list[Any]:
    found = []
    for values in map(decode, passages):
        faults = [fault for value in values if isinstance(value, Salvage) for fault in value.faults]
        pieces: list[Any] = [value.text if isinstance(value, Salvage) else value for value in values]
        passage = pieces[0].with_parts([piece[piece.lead :] for piece in pieces])
        passage.is_last, passage.pieces = pieces[-1].is_last, len(pieces)
        found.append(Salvage(passage, faults) if faults else passage)
    return found


class StorySplitter(Wrapper):
    """Parts the rows of text files at the markers that their reader has left in them. Each part keeps its row's place.

    Part j of row n has the ordinal (n + 1) * 2**32 + j. A smaller number to skip counts whole rows, so a cursor that
    knows nothing of parts keeps its meaning.
    """

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return _parted(self._inner.read(segment, row_of(skip)), skip)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        return _parted(self._inner.read_ahead(segment, row_of(skip), network), skip)

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        return self._inner.progress(segment, weight, stretch, row_of(ordinal), place)


def row_of(ordinal: int) -> int:
    """Any reader's ordinal, in whole rows."""
    return (ordinal >> _STORY_BITS) - 1 if ordinal >> _STORY_BITS else ordinal


def _parted(batches: Iterator[RawRows], skip: int) -> Iterator[RawRows]:
    for batch in batches:
        batch.ordinals = [(ordinal + 1) << _STORY_BITS for ordinal in batch.ordinals]
        if batch.stories:
            _part(batch, batch.stories)
        if batch.ordinals and batch.ordinals[0] < skip:
            batch = batch.select([at for at, ordinal in enumerate(batch.ordinals) if ordinal >= skip])
        if batch.ordinals:
            yield batch


def _part(batch: RawRows, stories: Stories) -> None:
    rows = zip(batch.decode(batch.items), batch.places, batch.ordinals, strict=True)
    batch.items, batch.decode, places, ordinals = [], list, list[int](), list[int]()
    for value, place, ordinal in rows:
        parts = _parts_of(value, stories)
        batch.items += parts
        places += [place] * len(parts)
        ordinals += range(ordinal, ordinal + len(parts))
    batch.places, batch.ordinals = places, ordinals


def _parts_of(value: Any, stories: Stories) -> list[Any]:
    if isinstance(value, Salvage):
        first, *others = _parts_of(value.text, stories) or [""]
        return [Salvage(first, value.faults), *others]
    if not isinstance(value, str) or stories.ending.lstrip() not in value:
        return [value]
    lead = lead_of(value)
    if len(parts := stories.split(value[lead:])) == 1:
        return [value]
    first, *whole, last = parts
    texts: list[Any] = [part.strip("\n") for part in whole]
    if lead:  # the end of a story, which has its EOS even if none of its text is left
        texts.insert(0, Piece.of(value[:lead], first.rstrip("\n"), True, value.is_exact, value.number))  # type: ignore[attr-defined]
    else:
        texts.insert(0, first.strip("\n"))
    if isinstance(value, Piece) and not value.is_last:
        texts.append(Piece.of("", last.lstrip("\n"), False, True, value.number))
        texts[-1].pieces = value.pieces
    else:
        texts.append(last.strip("\n"))
    return [text for text in texts if text.strip() or lead_of(text)]
