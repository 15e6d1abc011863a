"""From Arrow data to the values that `datasets` would give. Arrow files and Parquet both end up here."""

import json
from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa

from ..errors import MissingColumnError
from .fields import match_name, missing_column, text_of
from .options import Text
from .reader import BadRow

_Convert = Callable[[Any], Any]


class TextColumn:
    """Where a schema keeps the text. `path` leads through structs as far as the name does."""

    def __init__(self, label: str, schema: Any, text: Text) -> None:
        self.path: list[str] = []
        self._text = text
        self._rest = text if isinstance(text, str) else ""
        field = pa.field("", pa.struct(schema))
        while self._rest and pa.types.is_struct(field.type) and (fields := {one.name: one for one in field.type}):
            first, _, rest = self._rest.partition(".")
            if name := match_name(self._rest, fields):
                rest = ""
            elif not (name := match_name(first, fields)):
                raise MissingColumnError(f"{label}: {missing_column(self._rest, fields)}.")
            self.path.append(name)
            self._rest, field = rest, fields[name]
        self._convert = _converter(field)

    def of(self, batch: Any) -> Any:
        """The column, or the whole batch if a function wants whole rows."""
        if not self.path:
            return pa.record_batch(list(map(_without_views, batch.columns)), batch.schema.names)
        column = batch.column(self.path[0])
        for name in self.path[1:]:
            column = column.flatten()[column.type.get_field_index(name)]  # flatten keeps the parent's nulls
        if pa.types.is_dictionary(column.type):
            return _without_views(column.dictionary).take(column.indices)
        return _without_views(column)

    def decode(self, data: Any) -> list[Any]:
        if not self.path:
            return [text_of(row, self._text, is_from_table=True) for row in self._values(data)]
        if not (self._rest or self._convert or isinstance(data, list)) and data.type in (
            pa.string(),
            pa.large_string(),
        ):
            try:
                texts: list[Any] = data.to_pylist()
                return texts
            except UnicodeDecodeError:
                data = data.cast(pa.large_binary())
        path = f"value.{self._rest}" if self._rest else "value"
        return [one if isinstance(one, BadRow) else text_of({"value": one}, path) for one in self._values(data)]

    def _values(self, data: Any) -> list[Any]:
        values: list[Any] = data if isinstance(data, list) else data.to_pylist()
        return [_converted(value, self._convert) for value in values] if self._convert else values


def _without_views(column: Any) -> Any:
    """Polars writes strings as views, of which pyarrow cannot take rows."""
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _converted(value: Any, convert: _Convert) -> Any:
    try:
        return None if value is None else convert(value)
    except (ValueError, RecursionError) as error:
        return BadRow(f"a column of the type JSON holds something else ({error}). Write it as a column of strings")


def _converter(field: Any) -> _Convert | None:
    """What `to_pylist` leaves undone, at any depth: it gives JSON as a string, and a map as a list of pairs."""
    kind = field.type
    # pyarrow notes an extension type that it does not know in the field's metadata.
    name = getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if name == "arrow.json":
        return _parse
    if isinstance(kind, pa.BaseExtensionType):
        return _converter(pa.field("", kind.storage_type))
    if pa.types.is_map(kind):
        of_item = _converter(kind.item_field) or (lambda item: item)
        return lambda pairs: {str(key): None if item is None else of_item(item) for key, item in pairs}
    if pa.types.is_struct(kind):
        inner = {one.name: convert for one in kind if (convert := _converter(one))}
        return (
            (lambda row: row | {key: inner[key](row[key]) for key in inner if row[key] is not None}) if inner else None
        )
    if hasattr(kind, "value_field"):  # any kind of list
        each = _converter(kind.value_field)
        return (lambda items: [None if item is None else each(item) for item in items]) if each else None
    return _converter(pa.field("", kind.value_type)) if hasattr(kind, "value_type") else None  # dictionaries and runs


def _parse(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # Python's parser is slower, but takes NaN and lone surrogates
        return json.loads(text)
