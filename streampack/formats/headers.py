"""Finding the delimiter and the header of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .fields import match_name

_DELIMITERS = ",;\t|"
_ROWS_SEEN, _MOST_TITLES = 40, 10


class Header(NamedTuple):
    """A row that may name the columns, as one delimiter splits it."""

    delimiter: str
    line: int  # the lines up to and with the header
    names: list[str]
    titles: int = 0  # the rows above it that are not blank

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a row with."""
        return max(index for index, name in enumerate(self.names) if name) + 1

    @property
    def is_spaced(self) -> bool:
        """As in `id, text`: the space then belongs to the delimiter, and a quote after it opens a field."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    @property
    def looks_like_data(self) -> bool:
        """Whether some cell is a number or a sentence, as the name of a column seldom is."""
        return any(
            re.fullmatch(r"[-+.\d]+|.*[.!?]|(\S+\s+){5}.*|.{60,}", name.strip(), re.DOTALL) for name in self.names
        )

    def has(self, column: str | None) -> bool:
        return column is not None and match_name(column, self.names) is not None


def find_header(head: str, usual_delimiter: str, dialect: Mapping[str, Any], column: str | None) -> Header | None:
    """Goes by the delimiter that names the column, and then by the one that makes the rows a table."""
    ranked = []
    for delimiter in sorted(dialect.get("delimiter", _DELIMITERS), key=lambda found: found != usual_delimiter):
        if rows := _rows(head, {**dialect, "delimiter": delimiter}):
            header = _first_below_titles(rows, column)
            widths = [len(row.names) for row in rows[header.titles :]]
            is_table = len(header.names) > 1 and 2 * widths.count(len(header.names)) > len(widths)
            ranked.append(((header.has(column), is_table, header.width > 1), header))
    return max(ranked, key=lambda candidate: candidate[0])[1] if ranked else None


def _rows(head: str, dialect: Mapping[str, Any]) -> list[Header]:
    parser = csv.reader(io.StringIO(head, newline="\n"), **dialect)
    rows: list[Header] = []
    with suppress(csv.Error):
        for names in islice(parser, _ROWS_SEEN):
            if any(map(str.strip, names)) and not names[0].lower().startswith("sep="):
                rows.append(Header(dialect["delimiter"], parser.line_num, names, len(rows)))
    return rows


def _first_below_titles(rows: list[Header], column: str | None) -> Header:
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
