"""Common Crawl's WET files, which are WARC files that hold each page's text."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from ..errors import DamagedFileError, WrongKindError
from ..storage.content import Content
from ..storage.handles import Sequential
from .base import FileReader
from .fields import TRUNCATED
from .reader import BadRow, RawRows, too_long

_BATCH_BYTES = 256 << 10
_STEP, _LONGEST_HEADER = 1 << 10, 1 << 20
_FIELD = re.compile(rb"^(warc-type|content-length): *(\w+)", re.IGNORECASE | re.MULTILINE)


class WarcReader(FileReader):
    """Reads the file from its start, as one segment. A place is a record's number."""

    def batches(self, number: int) -> Iterator[RawRows]:
        if number:
            return
        content = Content(self.file)
        stream, batch_start = Sequential(content.unpacked()), 0
        bodies: list[bytes | BadRow] = []
        places: list[int] = []
        try:
            for place, body in self._records(stream):
                bodies.append(body)
                places.append(place)
                if stream.position - batch_start >= _BATCH_BYTES:
                    yield RawRows(bodies, self._decode, places, content.stored_before(stream.position))
                    bodies, places, batch_start = [], [], stream.position
        except DamagedFileError:
            yield RawRows(bodies, self._decode, places, content.stored_bytes)
            raise
        yield RawRows(bodies, self._decode, places, content.stored_bytes)

    def survey(self) -> list[int] | None:
        return [self.file.size] if self.segments > 1 else None

    def _decode(self, bodies: list[Any]) -> list[Any]:
        return [body if isinstance(body, BadRow) else self.decode_text(body) for body in bodies]

    def _records(self, stream: Sequential) -> Iterator[tuple[int, bytes | BadRow]]:
        held = b""
        for place in count():
            while b"\r\n\r\n" not in (held := held.lstrip()) and len(held) < _LONGEST_HEADER:
                if not (more := stream.read(_STEP)):
                    break
                held += more
            if not held:
                return
            header, _, held = held.partition(b"\r\n\r\n")
            fields = {name.lower(): value for name, value in _FIELD.findall(header)}
            if not (header.startswith(b"WARC/") and fields.get(b"content-length", b"").isdigit()):
                raise DamagedFileError(f"{self.describe(place)}: no valid WARC header. The file may be {TRUNCATED}.")
            size, kind = int(fields[b"content-length"]), fields.get(b"warc-type")
            if kind not in (b"warcinfo", b"conversion"):
                raise WrongKindError(
                    f"{self.label} is a WARC file of raw web pages or of their metadata, and holds no plain text. Use "
                    "the crawl's .warc.wet.gz files, or extract the text first."
                )
            end = stream.position + max(0, size - len(held))
            body = too_long(self.limit) if size > self.limit else held[:size] + stream.read(end - stream.position)
            if stream.seek(end) < end:
                raise DamagedFileError(f"{self.describe(place)}: the file is {TRUNCATED}.")
            held = held[size:]
            if kind == b"conversion":
                yield place, body
