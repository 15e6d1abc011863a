"""Finding the text in a row."""

import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._util import limits
from ..errors import DamagedFileError
from ..storage.content import ENCODING_REMEDY
from .options import Text
from .reader import BadRow
from .rows import Row, WholeRow, are_ids, id_bytes

TRUNCATED = "truncated. Download or write it again"
_thread = threading.local()


class Deferred(NamedTuple):
    """A row that the user's `text=` function has yet to see."""

    row: Any
    is_from_table: bool


@contextmanager
def deferring() -> Iterator[None]:
    """Meanwhile, `text_of` calls no function on this thread. So another process can do that, with no reader."""
    _thread.defers = True
    try:
        yield
    finally:
        _thread.defers = False


def check_columns(label: str, count: int) -> None:
    if count > limits.COLUMNS:
        raise DamagedFileError(
            f"{label} has more than {limits.COLUMNS:,} columns. Write it again with only those that you need."
        )


def match_name(wanted: str, names: Iterable[Any]) -> str | None:
    """The name itself, or else the only one that differs from it just in case or surrounding space."""
    names = list(names)
    if wanted in names:
        return wanted
    alike = [name for name in names if isinstance(name, str) and name.strip().casefold() == wanted.casefold()]
    return alike[0] if len(alike) == 1 else None


def missing_column(wanted: str, names: Iterable[Any], argument: str = "text") -> str:
    present = ", ".join(repr(str(name)[:40]) for name in list(names)[:30]) or "none"
    return f"there is no column {wanted!r}; the columns are: {present}. Pass {argument}= the right one"


def missing_filter_column(wanted: str, names: Iterable[Any]) -> str:
    return missing_column(wanted, names, "filters")


def text_of(row: Any, text: Text, is_from_table: bool = False) -> Any:
    """The row's text, None if it has none, or a BadRow. A row that is a string is its own text.

    For a processor that asks for it, this is a `Row`.
    """
    column = text.part if isinstance(text, WholeRow) else text
    if isinstance(row, BadRow):
        return row
    if isinstance(column, str):
        value = row if row is None or isinstance(row, str) else _follow(row, column)
    elif getattr(_thread, "defers", False):
        return Deferred(row, is_from_table)
    else:
        try:
            value = text(row)  # type: ignore[operator]
        except Exception as error:
            return BadRow(f"the text function raised {error!r}", error)
    if isinstance(text, WholeRow) and not (value is None or isinstance(value, BadRow)):
        return Row(value, is_from_table, row)
    if value is None or isinstance(value, str | BadRow):
        return value
    if isinstance(value, bytes):
        return decode_utf8(value, "Pass text= a function that decodes it")
    if isinstance(value, float) and value != value:  # how pandas writes a missing text
        return None
    return BadRow(f"the text is {type(value).__name__}, not a string. Pass text= a function that makes one")


def bytes_of(value: Any) -> bytes:
    """What a state remembers a decoded row by."""
    if are_ids([value]):
        return id_bytes(value)
    if isinstance(value, Row):
        try:
            value = json.dumps(value.value, default=lambda item: item.tolist() if hasattr(item, "tolist") else "")
        except (TypeError, ValueError):
            return b""
    return value.encode("utf-8", "surrogatepass") if isinstance(value, str) else b""


def _follow(row: Any, path: str) -> Any:
    first, _, rest = path.partition(".")
    if isinstance(row, Mapping):
        if path in row:
            return row[path]
        if (name := match_name(path, row)) is not None:
            return row[name]
        if not rest or (name := match_name(first, row)) is None:
            return BadRow(missing_column(path, row), lacks_column=True)
        inner = row[name]
    elif isinstance(row, list) and first.isdecimal() and int(first) < len(row):
        inner = row[int(first)]
    else:
        return BadRow(f"{type(row).__name__} has no column {path!r}. Pass text= a function that finds the text")
    return _follow(inner, rest) if rest and inner is not None else inner


def decode_utf8(data: bytes | bytearray, remedy: str = ENCODING_REMEDY, may_end_file: bool = False) -> str | BadRow:
    try:
        return data.decode("utf-8", "surrogatepass")  # lone surrogates are replaced and counted later
    except UnicodeDecodeError as error:
        if error.reason != "unexpected end of data":
            return BadRow(f"byte 0x{data[error.start]:02x} is not valid UTF-8. {remedy}")
        # After other characters of several bytes, the text is surely UTF-8, and another encoding would garble it.
        doubt = f". {remedy}" if remedy and data[: error.start].isascii() else ""
        cause = f"the text ends inside a character, so the file is probably {TRUNCATED}{doubt}"
        return BadRow(cause, is_cut=may_end_file and not doubt)
