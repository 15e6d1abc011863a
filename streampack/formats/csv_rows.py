"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

from .._util import limits
from ..errors import DamagedFileError, DataError, MissingColumnError, warn_once
from ..storage.content import NUL_RUN, Content, peek
from .base import FileReader, decode_text, in_batches
from .csv_parts import PART_BYTES, RowCutter
from .fields import TRUNCATED, check_columns, match_name, missing_column, missing_filter_column, text_of
from .filters import Cell, Column, decode_kept
from .lines import split_lines
from .long_text import LONG_BYTES, LongText, in_full
from .reader import NOT_A_ROW, BadRow, RawRows, too_long, too_many

_HEAD_BYTES = _BATCH_BYTES = 64 << 10
_DELIMITERS = ",;\t|"
_ROWS_SEEN, _MOST_TITLES = 40, 10
_NUMBER_OR_SENTENCE = re.compile(r"[-+.\d]+|.*[.!?]|(\S+\s+){5}.*|.{60,}", re.DOTALL)  # as a column's name seldom is
_UNQUOTED = "if quotes in this file are just text, pass Source(..., csv_options={'quoting': 3})"
_QUOTING = (
    f'Put a field that holds a delimiter, quote or line break in quotes, and write a quote in it as ""; {_UNQUOTED}; '
    "if a backslash escapes them, as Spark writes it, pass Source(..., csv_options={'escapechar': '\\\\'})"
)
_NO_HEADER = (
    "If the file has no header, name its columns, as in Source(..., csv_options={'fieldnames': ['id', 'text']})"
)


class _Header(NamedTuple):
    """A row that may name the columns, as one delimiter splits it."""

    delimiter: str
    line: int  # the lines up to and with the header
    names: list[str]
    titles: int = 0  # the rows above it that are not blank

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a row with."""
        return next(compress(range(len(self.names), 0, -1), reversed(self.names)))

    def has(self, column: str | None) -> bool:
        return column is not None and match_name(column, self.names) is not None


class CsvReader(FileReader):
    """A place is the line on which a row starts."""

    counts_lines = True

    def from_start(self, content: Content) -> Iterator[RawRows]:
        head, chunks = peek(content.text(self.options.encoding), _HEAD_BYTES)
        if b"\n" not in head.lstrip():  # a header of very many columns, or blank lines above it
            head, chunks = peek(chunks, 2 * limits.BLANK_BYTES)
        if not (head.strip() or any(map(bytes.strip, chunks))):
            return
        csv.field_size_limit(max(csv.field_size_limit(), min(self.limit + 1, 2**31 - 1)))
        given = {name: value for name, value in self.options.csv_options.items() if name != "fieldnames"}
        header = self._header(head.decode("utf-8", "replace"), given)
        # In `id, text` the space belongs to the delimiter, and a quote after it opens a field.
        is_spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
        dialect = {"delimiter": header.delimiter, "skipinitialspace": is_spaced, "strict": True, **given}
        decode = partial(
            self._decode, header._replace(names=list(map(str.lstrip, header.names))) if is_spaced else header
        )
        yield from in_batches(self._rows(chunks, header, dialect), decode, content)

    def _rows(
        self, chunks: Iterator[bytes], header: _Header, dialect: Any
    ) -> Iterator[tuple[Any, int, int | None, int]]:
        """Those below the header."""
        line, lines_read = header.line, 0
        size, row_start, last_cut, batch_start, parts, data = 0, 0, 0, 0, 0, b""
        delimiter, short = header.delimiter.encode(), min(self.limit, _HEAD_BYTES, PART_BYTES)
        cutter = RowCutter(dialect)

        def lines() -> Iterator[str]:
            nonlocal size, last_cut, parts, data, lines_read
            for batch, _ in split_lines(chunks, self.limit):
                batch.reverse()
                while batch:
                    data, lines_read = batch.pop(), lines_read + 1  # the batch must not keep a huge line alive
                    size += self.limit + 1 if isinstance(data, BadRow) else len(data)
                    if size - row_start > short:  # a short row cannot have too many parts
                        parts += 0 if isinstance(data, BadRow) else data.count(delimiter) + 1
                        if (is_long := size - row_start > self.limit) or parts > self.most_parts:
                            fault = too_long(self.limit) if is_long else too_many(self.most_parts, "fields or lines")
                            raise DamagedFileError(f"{self.describe(line)}: {fault.cause}; or a quote is open.")
                        if size - last_cut > PART_BYTES and lines_read > header.line:
                            last_cut = size
                            if not (data := (yield from cutter.cut(data))):
                                continue
                    yield data.decode("latin-1")  # byte for byte: a bad byte then spoils only its own row

        def next_row() -> tuple[Any, int, int | None, int] | None:
            nonlocal line, row_start, last_cut, batch_start, parts
            try:
                row: Any = next(parser)
                row = cutter.joined(row, parser) if cutter.excess else row
            except StopIteration:
                return None
            except csv.Error as error:
                row, cutter.excess, cutter.has_failed = BadRow(f"not valid CSV ({error}). {_QUOTING}"), 0, True
            if lines_read == line + 1 and not data.endswith(b"\n") and _is_cut_off(row, data, header.width):
                row = BadRow(f"the last row is cut off, so the file is {TRUNCATED}", is_cut=True)
            if lines_read > line + 1:  # the row spans lines
                if isinstance(row, BadRow):  # skipping would hide how many rows were lost
                    raise DamagedFileError(f"{self.describe(line)}: {row.cause}.")
                if doubts_quotes and _is_several_rows(row):
                    raise DataError(
                        f"{self.describe(line)}: a quoted field spans lines that each look like a row. If it is "
                        f"meant to, pass Source(..., csv_options={{'quoting': 0}}); {_UNQUOTED}."
                    )
            ends_batch = size - batch_start >= _BATCH_BYTES
            placed = row, line, (batch_start := size) if ends_batch else None, size - row_start
            line, row_start, last_cut, parts = lines_read, size, size, 0
            return placed

        parser = csv.reader(islice(lines(), header.line, None), **dialect)
        doubts_quotes = dialect["delimiter"] == "\t" and "quoting" not in dialect
        return iter(next_row, None)  # a generator would keep a huge row alive

    def _header(self, head: str, dialect: Mapping[str, Any]) -> _Header:
        column = self.options.text if isinstance(self.options.text, str) else None
        names = self.options.csv_options.get("fieldnames")
        header = _find_header(head, "\t" if self.format == "tsv" else ",", dialect, None if names else column)
        if header is None and re.match(r"[^\n]*\r[^\r\n]", head):  # as Excel for the Mac once wrote it
            raise DataError(f"{self.label} ends some lines with CR and others with LF. Save it again as CSV UTF-8.")
        if header is None:
            raise DataError(f"{self.label}, line 1: there is no header. The first row must name the columns.")
        header = _Header(header.delimiter, 0, list(names)) if names else header
        check_columns(self.label, len(header.names))
        where = self.describe(max(0, header.line - 1))
        if column is not None:
            if not header.has(column):
                raise MissingColumnError(f"{where}: {missing_column(column, header.names)}. {_NO_HEADER}.")
            if header.names.count(match_name(column, header.names) or "") > 1:
                raise DataError(f"{where}: two columns are named {column!r}. Rename one.")
        elif "fieldnames" not in self.options.csv_options and self._would_train_on(header):
            doubt = (
                f"{where} is taken as the header, but text= does not go by its names, and it may be a row. "
                f"{_NO_HEADER}. If it has one, pass csv_options={{'fieldnames': None}}."
            )
            if any(_NUMBER_OR_SENTENCE.fullmatch(name.strip()) for name in header.names):
                raise DataError(doubt)
            warn_once(doubt, "doubtful header")
        for wanted in self.options.filter.columns if self.options.filter else ():
            if wanted.path not in map(str.strip, header.names):
                raise MissingColumnError(f"{where}: {missing_filter_column(wanted.path, header.names)}.")
        if header.titles:
            warn_once(f"{where} is taken as the header, and the {header.titles} row(s) above it as a title", "titles")
        return header

    def _would_train_on(self, header: _Header) -> bool:
        """Whether a text function finds text in the header itself, without the help of any column's name."""
        text, other = (
            text_of({f"unnamed {index}": cell for index, cell in enumerate(cells)}, self.options.text)
            for cells in (header.names, ["0"] * len(header.names))
        )
        return isinstance(text, str) and bool(text.strip()) and text != other

    def _decode(self, header: _Header, rows: list[Any]) -> list[Any]:
        if (filter := self.options.filter) is None:
            return self._texts(header, rows)
        names, width = header.names, header.width
        # The others are left to `_texts`, which says what is wrong with them.
        is_sound = [
            type(row) is list and len(row) >= width and not any(row[len(names) :]) and row != names for row in rows
        ]

        def cells(column: Column) -> list[Any]:
            at = list(map(str.strip, names)).index(column.path)
            fields = (_decode_field(row[at]) for row in compress(rows, is_sound))
            convert = len if column.is_length else Cell
            return [field if isinstance(field, BadRow) else convert(field) if field else None for field in fields]

        verdicts = iter(filter.verdicts(cells))
        return decode_kept(
            partial(self._texts, header), rows, [next(verdicts) if sound else None for sound in is_sound]
        )

    def _texts(self, header: _Header, rows: list[Any]) -> list[Any]:
        text, names, width = self.options.text, header.names, header.width
        column = names.index(match_name(text, names) or "") if isinstance(text, str) else None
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
                texts.append(NOT_A_ROW if is_header else _decode_field(row[column]))
            else:
                fields = in_full(list(map(_decode_field, row)))
                fault = next((field for field in fields if isinstance(field, BadRow)), None)
                texts.append(fault or text_of(dict(zip(names, fields, strict=False)), text))
        return texts


def _is_cut_off(row: list[str] | BadRow, line: bytes, width: int) -> bool:
    """For a last line with no line end, which many whole files have too."""
    if isinstance(row, BadRow):
        return "unexpected end of data" in row.cause
    text = decode_text(line)
    return text.is_cut if isinstance(text, BadRow) else len(row) < width and bool(text.strip(" \t\r\x1a"))


def _decode_field(field: str) -> str | LongText | BadRow:
    data = field.encode("latin-1")
    if len(data) > LONG_BYTES and NUL_RUN not in data:
        with suppress(UnicodeDecodeError):
            return LongText(data)
    return decode_text(data, may_end_file=False)


def _is_several_rows(fields: list[str]) -> bool:
    """TSV is often written without quoting, and a quote that starts a text then swallows the rows up to the next."""
    lines = (found[0] for found in re.finditer("(?m)^.*", "\t".join(fields)))  # one at a time, as they may be millions
    return len(fields) > 1 and all(line.count("\t") == len(fields) - 1 and line[0] != "\t" for line in lines)


def _find_header(head: str, usual_delimiter: str, dialect: Mapping[str, Any], column: str | None) -> _Header | None:
    """Goes by the delimiter that names the column, and then by the one that makes the rows a table."""
    ranked = []
    for delimiter in sorted(dialect.get("delimiter", _DELIMITERS), key=lambda found: found != usual_delimiter):
        if rows := _first_rows(head, {**dialect, "delimiter": delimiter}):
            header = _first_below_titles(rows, column)
            widths = [len(row.names) for row in rows[header.titles :]]
            is_table = len(header.names) > 1 and 2 * widths.count(len(header.names)) > len(widths)
            ranked.append(((header.has(column), is_table, header.width > 1), header))
    return max(ranked, key=lambda candidate: candidate[0])[1] if ranked else None


def _first_rows(head: str, dialect: Mapping[str, Any]) -> list[_Header]:
    parser = csv.reader(io.StringIO(head, newline="\n"), **dialect)
    rows: list[_Header] = []
    with suppress(csv.Error):
        for names in islice(parser, _ROWS_SEEN):
            if any(map(str.strip, names)) and not names[0].lower().startswith("sep="):
                rows.append(_Header(dialect["delimiter"], parser.line_num, names, len(rows)))
    return rows


def _first_below_titles(rows: list[_Header], column: str | None) -> _Header:
    """Only a row that looks like a title is passed over, or a cell that reads "text" would be taken for the header."""
    counts = Counter(row.width for row in rows)
    usual = max(counts, key=lambda width: (counts[width], width))
    candidates = []
    for row, following in zip(rows[:_MOST_TITLES], [*rows[1:], None], strict=False):
        candidates.append(row)
        is_set_apart = following and following.line - "".join(following.names).count("\n") > row.line + 1
        if not (row.width < usual or is_set_apart or row.names[0].startswith("#") or (usual == 1 and row is rows[0])):
            break
    if named := [row for row in candidates if row.has(column)]:
        return max(named, key=lambda row: row.width >= usual)
    return next((row for row in candidates if row.width >= usual), rows[0])
