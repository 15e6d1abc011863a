"""Text files that are one document each, of any size."""

import codecs
from collections.abc import Iterator
from io import BytesIO
from itertools import count, islice
from typing import Any, NamedTuple

from ..errors import DamagedFileError
from ..storage.content import Content, HeadCounter
from .base import RangedReader, decode_text
from .options import PIECE_BYTES
from .pieces import Piece, without_surrogates
from .reader import BadRow, RawRows, Salvage, spans_of

_HORIZON = PIECE_BYTES // 2
_MOST_READ = 1 << 20


class RawPiece(NamedTuple):
    """A piece, as bytes."""

    before: bytes  # some of the text before it
    body: bytes
    number: int
    is_last: bool
    is_exact: bool  # the cut before it
    ends_passage: bool


class RunningTextReader(RangedReader):
    """Piece k starts at the first good cut after byte k * PIECE_BYTES, which its neighbours both find alike.

    There is no cut where less than _HORIZON bytes remain, so a small file is one piece. A place is k.
    """

    def from_start(self, content: Content) -> Iterator[RawRows]:
        head = HeadCounter(content)
        for piece in self._pieces(content.text(self.options.encoding), 0, 0):
            yield RawRows(
                [piece], self._decode, [piece.number], content.stored_bytes, head=head.count([len(piece.body)])
            )

    def in_range(self, start: int, end: int) -> Iterator[RawRows]:
        return self.between(range(start // PIECE_BYTES, -(-end // PIECE_BYTES)))

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return spans_of(stripes, self.file.size / PIECE_BYTES) if self.in_ranges else None

    def between(self, places: range) -> Iterator[RawRows]:
        offset, stored = max(0, places.start * PIECE_BYTES - self._margin), 0
        chunks = self.chunks(offset, min(places.stop * PIECE_BYTES, offset + self._margin + _MOST_READ) + _HORIZON)
        for piece in self._pieces(chunks, offset, places.start):
            stored += len(piece.body)
            yield RawRows([piece], self._decode, [piece.number], stored)
            if piece.number + 1 >= places.stop:
                return

    def offset_of(self, place: int) -> int:
        return (place + 1) * PIECE_BYTES

    @property
    def _margin(self) -> int:
        return 4 * self.options.cutter.context + 8

    def _pieces(self, chunks: Iterator[bytes], offset: int, first: int) -> Iterator[RawPiece]:
        held = b""  # the text from byte `offset` on
        damage: DamagedFileError | None = None  # the text before it ends as a whole file would

        def cut(place: int) -> tuple[int, bool] | None:
            nonlocal held, damage
            while offset + len(held) < place * PIECE_BYTES + _HORIZON:
                try:
                    held += next(chunks)
                except StopIteration:
                    return None
                except DamagedFileError as error:
                    damage = error
                    return None
            position, exact = self._cut(held, place * PIECE_BYTES - offset)
            return offset + position, exact

        in_passage = self.options.text_plan.passage_bytes_in(self.file.size) // PIECE_BYTES
        start = cut(first) if first else (0, True)
        for place in count(first):
            if damage:
                raise damage
            if start is None:
                return
            end = cut(place + 1)
            at = start[0] - offset
            body = held[at : end[0] - offset if end else None]
            ends_passage = end is None or (place + 1) % in_passage == 0
            yield RawPiece(held[max(0, at - self._margin) : at], body, place, end is None, start[1], ends_passage)
            passed = max(0, (place + 1) * PIECE_BYTES - self._margin - offset)
            held, offset, start = held[passed:], offset + passed, end

    def _cut(self, data: bytes, mark: int) -> tuple[int, bool]:
        start = mark
        while start < mark + 3 and data[start] & 0xC0 == 0x80:  # inside a character
            start += 1
        before = data[mark - self._margin : start].decode("utf-8", "surrogateescape")
        after = data[start : mark + _HORIZON].decode("utf-8", "surrogateescape")
        position, exact = self.options.cutter.find(before + after, len(before))
        return start + len(after[: position - len(before)].encode("utf-8", "surrogateescape")), exact

    def _decode(self, pieces: list[RawPiece]) -> list[Any]:
        return [found if found.faults else found.text for found in map(self._salvage, pieces)]

    def _salvage(self, piece: RawPiece) -> Salvage:
        """A bad byte costs its line. The piece stays, even if empty, as it may hold the file's BOS or EOS."""
        before, body, number, is_last, exact, _ = piece
        body, faults = body if before else body.removeprefix(codecs.BOM_UTF8), []
        if isinstance(text := decode_text(body), BadRow):
            lines = list(map(decode_text, BytesIO(body)))
            faults = [line for line in lines if isinstance(line, BadRow)]
            text = "".join(line for line in lines if isinstance(line, str))
            text = "" if text.isspace() else text
        text = text.replace("\r\n", "\n") if "\r" in text else text
        if before or not is_last:
            lead = without_surrogates(before.decode("utf-8", "ignore").replace("\r\n", "\n"))
            text = Piece.of(lead[-self.options.cutter.context :], text, is_last, exact, number)
        return Salvage(text, faults)

    def _all_pieces(self) -> Iterator[RawPiece]:
        return (batch.items[0] for number in range(self.segments) for batch in self.batches(number))

    def locate(self, place: int) -> tuple[int, int]:
        texts = (self._salvage(piece).text for piece in islice(self._all_pieces(), place))
        return 0, sum(len(text) - text.lead for text in texts if isinstance(text, Piece))

    def describe(self, place: int, quickly: bool = False) -> str:
        """It names the first bad line of the passage that starts there, if that has one."""
        if quickly or place > 1024:
            return f"{self.label}, after byte {place * PIECE_BYTES:,}"
        pieces = self._all_pieces()
        start = first = 1 + sum(piece.body.count(b"\n") for piece in islice(pieces, place))
        for piece in pieces:
            for at, line in enumerate(BytesIO(piece.body)):
                if isinstance(decode_text(line), BadRow):
                    return f"{self.label}, line {start + at}"
            if piece.ends_passage:
                break
            start += piece.body.count(b"\n")
        return f"{self.label}, line {first}"
