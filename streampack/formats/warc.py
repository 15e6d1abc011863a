"""Common Crawl's WET files, which are WARC files that hold each page's text."""

import re
from collections.abc import Iterator
from itertools import count

from ..errors import DamagedFileError, WrongKindError
from ..storage.base import Sequential
from ..storage.content import Content
from .base import FileReader, decode_text, in_batches
from .fields import TRUNCATED
from .reader import BadRow, RawRows, too_long

_BATCH_BYTES = 256 << 10
_STEP, _LONGEST_HEADER = 1 << 10, 1 << 20
_FIELD = re.compile(rb"^(warc-type|content-length): *(\w{1,19})\b", re.IGNORECASE | re.MULTILINE)


class WarcReader(FileReader):
    """A place is a record's number."""

    def from_start(self, content: Content) -> Iterator[RawRows]:
        yield from in_batches(self._records(Sequential(content.unpacked())), _decode, content)

    def _records(self, stream: Sequential) -> Iterator[tuple[bytes | BadRow, int, int | None, int]]:
        held, batch_start = b"", 0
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
            if is_long := size > self.limit and kind == b"conversion":  # at once, as its end may be a terabyte away
                yield too_long(self.limit), place, (batch_start := end), len(header) + size
            body = b"" if size > self.limit else held[:size] + stream.read(end - stream.position)
            if stream.seek(end) < end:
                raise DamagedFileError(f"{self.describe(place)}: the file is {TRUNCATED}.")
            held = held[size:]
            if kind == b"conversion" and not is_long:
                ends_batch = stream.position - batch_start >= _BATCH_BYTES
                yield body, place, (batch_start := stream.position) if ends_batch else None, len(header) + size


def _decode(bodies: list[bytes | BadRow]) -> list[str | BadRow]:
    return [body if isinstance(body, BadRow) else decode_text(body, may_end_file=False) for body in bodies]
