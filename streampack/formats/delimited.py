"""CSV and TSV."""

import csv
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..errors import DamagedFileError, DataError, MissingColumnError, warn_once
from ..storage.content import Content, peek
from .base import FileReader
from .fields import match_name, missing_column, text_of
from .headers import Header, find_header
from .lines import split_lines
from .reader import NOT_A_ROW, BadRow, RawRows, too_long

_HEAD_BYTES = 64 << 10
_BATCH_BYTES = 64 << 10
_UNQUOTED = "if quotes in this file are just text, pass Source(..., quoted=False)"
_QUOTING = (
    f'Put a field that holds a delimiter, quote or line break in quotes, and write a quote in it as ""; {_UNQUOTED}; '
    "if a backslash escapes them, as Spark writes it, pass Source(..., csv_options={'escapechar': '\\\\'})"
)
_NO_HEADER = (
    "If the file has no header, name its columns, as in Source(..., csv_options={'fieldnames': ['id', 'text']})"
)


class DelimitedReader(FileReader):
    """Reads a CSV or TSV file from its start, as one segment. A place is the line on which a row starts."""

    counts_lines = True

    def batches(self, number: int) -> Iterator[RawRows]:
        content = Content(self.file)
        head, chunks = peek(content.text(self.options.encoding), _HEAD_BYTES)
        if not head.strip():
            return
        csv.field_size_limit(max(csv.field_size_limit(), min(self.limit + 1, 2**31 - 1)))
        quoting: Any = csv.QUOTE_NONE if self.options.quoted is False else csv.QUOTE_MINIMAL
        dialect = {"quoting": quoting, **self.options.csv_options}
        names = dialect.pop("fieldnames", None)
        header = self._find_header(head.decode("utf-8", "replace"), dialect, names)
        doubts_quotes = (
            header.delimiter == "\t" and self.options.quoted is None and "quoting" not in self.options.csv_options
        )
        decode = partial(self._decode, [name.lstrip() if header.is_spaced else name for name in header.names])
        size = row_start = batch_start = 0
        line = header.line

        def lines() -> Iterator[str]:
            nonlocal size
            for batch, _ in split_lines(chunks, self.limit):
                for data in batch:
                    size += self.limit + 1 if isinstance(data, BadRow) else len(data)
                    if size - row_start > self.limit:
                        raise DamagedFileError(
                            f"{self.describe(line)}: {too_long(self.limit).cause}; or a quote is open."
                        )
                    yield data.decode("latin-1")  # byte for byte: a bad byte then spoils only its own row

        body = islice(lines(), header.line, None)
        parser = csv.reader(
            body, **{"delimiter": header.delimiter, "skipinitialspace": header.is_spaced, "strict": True, **dialect}
        )
        rows: list[list[str] | BadRow] = []
        places: list[int] = []
        while True:
            try:
                rows.append(row := next(parser))
                if doubts_quotes and header.line + parser.line_num > line + 1 and _is_several_rows(row):
                    raise DataError(
                        f"{self.describe(line)}: a quoted field spans lines that each look like a row. If it is "
                        f"meant to, pass Source(..., quoted=True); {_UNQUOTED}."
                    )
            except StopIteration:
                break
            except DamagedFileError:
                yield RawRows(rows, decode, places, content.stored_bytes)
                raise
            except csv.Error as error:
                cause = f"not valid CSV ({error}). {_QUOTING}"
                if header.line + parser.line_num > line + 1:  # skipping would hide how many rows were lost
                    yield RawRows(rows, decode, places, content.stored_bytes)
                    raise DamagedFileError(f"{self.describe(line)}: {cause}.") from error
                rows.append(BadRow(cause))
            places.append(line)
            line, row_start = header.line + parser.line_num, size
            if size - batch_start >= _BATCH_BYTES:
                yield RawRows(rows, decode, places, content.stored_before(size))
                rows, places, batch_start = [], [], size
        yield RawRows(rows, decode, places, content.stored_bytes)

    def _find_header(self, head: str, dialect: dict[str, Any], names: Sequence[str] | None) -> Header:
        column = self.options.text if isinstance(self.options.text, str) else None
        header = find_header(head, "\t" if self.format == "tsv" else ",", dialect, None if names else column)
        if header and names:
            header = Header(header.delimiter, 0, list(names))
        if header is None:
            raise DataError(f"{self.label}, line 1: there is no header. The first row must name the columns.")
        where = self.describe(max(0, header.line - 1))
        if column is not None:
            if not header.has(column):
                raise MissingColumnError(f"{where}: {missing_column(column, header.names)}. {_NO_HEADER}.")
            if header.names.count(match_name(column, header.names) or "") > 1:
                raise DataError(f"{where}: two columns are named {column!r}. Rename one.")
        elif "fieldnames" not in self.options.csv_options and self._would_train_on(header):
            doubt = f"{where} is taken as the header, but text= does not go by its names, and it may be a row"
            advice = f"{_NO_HEADER}. If it has one, pass csv_options={{'fieldnames': None}}"
            if not header.looks_like_data:
                warn_once(f"{doubt}. {advice}.", "doubtful header")
            else:
                raise DataError(f"{doubt}. {advice}.")
        if header.titles:
            warn_once(f"{where} is taken as the header, and the {header.titles} row(s) above it as a title", "titles")
        return header

    def _would_train_on(self, header: Header) -> bool:
        """Whether a text function finds text in the header itself, without the help of any column's name."""
        text, other = (
            text_of({f"unnamed {index}": cell for index, cell in enumerate(cells)}, self.options.text)
            for cells in (header.names, ["0"] * len(header.names))
        )
        return isinstance(text, str) and bool(text.strip()) and text != other

    def _decode(self, names: list[str], rows: list[Any]) -> list[Any]:
        text = self.options.text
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
                texts.append(NOT_A_ROW if is_header else self.decode_text(row[column].encode("latin-1")))
            else:
                fields = [self.decode_text(field.encode("latin-1")) for field in row]
                fault = next((field for field in fields if isinstance(field, BadRow)), None)
                texts.append(fault or text_of(dict(zip(names, fields, strict=False)), text))
        return texts


def _is_several_rows(fields: list[str]) -> bool:
    """TSV is often written without quoting, and a quote that starts a text then swallows the rows up to the next."""
    lines = "\t".join(fields).split("\n")
    return len(fields) > 1 and all(line.count("\t") == len(fields) - 1 and line[0] != "\t" for line in lines)
