"""CSV and TSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ...errors import DataError
from ..content import Content, peek
from ..fields import decode_utf8, match_name, missing_column, text_of
from ..reader import NOT_A_ROW, BadRow, Batch, too_long
from .base import FileReader
from .lines import split_lines

_DELIMITERS = ",;\t|"
_HEAD_BYTES, _HEAD_ROWS = 64 << 10, 40
_BATCH_BYTES = 256 << 10
_QUOTING = 'Put a field that holds a delimiter, quote or line break in quotes, and write a quote in it as ""'


class _Header(NamedTuple):
    delimiter: str
    line: int  # the lines up to and with the header
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """As in `id, text`: the space then belongs to the delimiter, and a quote after it opens a field."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


class DelimitedReader(FileReader):
    """A place is the line on which a row starts."""

    counts_lines = True

    def batches(self, number: int) -> Iterator[Batch]:
        content = Content(self.file)
        head, chunks = peek(content.text(self.reading.source.encoding), _HEAD_BYTES)
        if not head.strip():
            return
        csv.field_size_limit(max(csv.field_size_limit(), min(self.limit + 1, 2**31 - 1)))
        header = self._find_header(head.decode("utf-8", "replace"))
        decode = partial(self._decode, [name.lstrip() if header.is_spaced else name for name in header.names])
        size = row_start = batch_start = 0
        line = header.line

        def lines() -> Iterator[str]:
            nonlocal size
            for batch, _ in split_lines(chunks, self.limit):
                for data in batch:
                    size += self.limit + 1 if isinstance(data, BadRow) else len(data)
                    if size - row_start > self.limit:
                        raise DataError(f"{self.describe(line)}: {too_long(self.limit).cause}; or a quote is open.")
                    yield data.decode("latin-1")  # byte for byte: a bad byte then spoils only its own row

        body = islice(lines(), header.line, None)
        parser = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        rows: list[list[str] | BadRow] = []
        places: list[int] = []
        while True:
            try:
                rows.append(next(parser))
            except StopIteration:
                break
            except csv.Error as error:
                cause = f"not valid CSV ({error}). {_QUOTING}"
                if header.line + parser.line_num > line + 1:  # skipping would hide how many rows were lost
                    raise DataError(f"{self.describe(line)}: {cause}.") from error
                rows.append(BadRow(cause))
            places.append(line)
            line, row_start = header.line + parser.line_num, size
            if size - batch_start >= _BATCH_BYTES:
                yield Batch(rows, decode, places, content.stored_bytes)
                rows, places, batch_start = [], [], size
        yield Batch(rows, decode, places, content.stored_bytes)

    def _find_header(self, head: str) -> _Header:
        """The first row that names the text column and is as wide as the rows are; a title above it is not."""
        text = self.reading.text
        ranked = []
        for delimiter in sorted(_DELIMITERS, key=lambda found: found != ("\t" if self.format == "tsv" else ",")):
            parser = csv.reader(io.StringIO(head, newline="\n"), delimiter=delimiter)
            rows = []
            with suppress(csv.Error):
                for names in islice(parser, _HEAD_ROWS):
                    if any(names) and not names[0].lower().startswith("sep="):
                        rows.append(_Header(delimiter, parser.line_num, names))
            widths = Counter(len(row.names) for row in rows)
            for row in rows:
                width, filled = len(row.names), sum(map(bool, row.names))
                is_named = isinstance(text, str) and match_name(text, row.names) is not None
                is_usual = 2 * widths[width] >= len(rows)
                ranked.append(((is_named, is_usual and filled > 1, is_named and filled > 1, -row.line), row))
        if not ranked:
            raise DataError(f"{self.label}, line 1: there is no header. The first row must name the columns.")
        (is_named, *_), header = max(ranked, key=lambda candidate: candidate[0])
        if isinstance(text, str):
            if not is_named:
                raise DataError(f"{self.label}, line {header.line}: {missing_column(text, header.names)}.")
            if header.names.count(match_name(text, header.names) or "") > 1:
                raise DataError(f"{self.label}, line {header.line}: two columns are named {text!r}. Rename one.")
        return header

    def _decode(self, names: list[str], rows: list[Any]) -> list[Any]:
        text = self.reading.text
        column = names.index(match_name(text, names) or "") if isinstance(text, str) else None
        width = max(index for index, name in enumerate(names) if name) + 1
        texts: list[Any] = []
        for row in rows:
            if isinstance(row, BadRow):
                texts.append(row)
            elif len(row) < 2 and not "".join(row).strip() and (len(names) > 1 or not row):
                texts.append(NOT_A_ROW)
            elif len(row) < width or any(row[len(names) :]):
                texts.append(BadRow(f"the row has {len(row)} fields and the header {len(names)}. {_QUOTING}"))
            elif column is not None:
                is_header = row == names and width > 1  # again, where files were joined
                texts.append(NOT_A_ROW if is_header else decode_utf8(row[column].encode("latin-1")))
            else:
                fields = [decode_utf8(field.encode("latin-1")) for field in row]
                fault = next((field for field in fields if isinstance(field, BadRow)), None)
                texts.append(fault or text_of(dict(zip(names, fields, strict=False)), text))
        return texts
