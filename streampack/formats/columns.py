"""From Arrow data to the values that `datasets` would give. Arrow files and Parquet both end up here."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from .._util.arrays import Array
from ..errors import MissingColumnError
from .fields import check_columns, match_name, missing_column, missing_filter_column, text_of
from .filters import Column, Filter, decode_kept, follow, values_in
from .long_text import LONG_BYTES, LongText
from .options import Text
from .reader import BadRow, take

_Convert = Callable[[Any], Any]


class TextColumn:
    """Where a schema keeps the text. `path` leads through structs as far as the name does."""

    def __init__(self, label: str, schema: Any, text: Text) -> None:
        check_columns(label, len(schema))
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
        self.is_plain = not (self._rest or self._convert)  # whether the values are those that the column stores

    def stored(self, batch: Any) -> Any:
        """The column, or the whole batch if a function wants whole rows."""
        column = batch.column(self.path[0]) if self.path else batch
        for name in self.path[1:]:
            column = column.flatten()[column.type.get_field_index(name)]  # flatten keeps the parent's nulls
        return column

    def of(self, batch: Any) -> Any:
        """The same, in a form of which rows can be taken."""
        if not self.path:
            return pa.record_batch(list(map(_without_views, batch.columns)), batch.schema.names)
        column = self.stored(batch)
        if pa.types.is_dictionary(column.type):
            return pa.DictionaryArray.from_arrays(column.indices, _without_views(column.dictionary))
        return _without_views(column)

    def decode(self, data: Any) -> list[Any]:
        if not self.path:
            return [text_of(row, self._text, is_from_table=True) for row in self._values(data)]
        data = _unshared(data)  # only now, as one long value may stand in every row
        if not (self._rest or self._convert or isinstance(data, list)) and data.type in (
            pa.string(),
            pa.large_string(),
        ):
            try:
                texts: list[Any] = _strings(data) if data.nbytes > LONG_BYTES else data.to_pylist()
                return texts
            except UnicodeDecodeError:
                data = data.cast(pa.large_binary())
        path = f"value.{self._rest}" if self._rest else "value"
        return [one if isinstance(one, BadRow) else text_of({"value": one}, path) for one in self._values(data)]

    def kept(self, data: Any, verdicts: list[Any]) -> tuple[list[Any], Callable[[list[Any]], list[Any]]]:
        """The `items` and the `decode` of rows that a filter has judged. Only the data of the kept ones is held."""
        rows, numbers = [row for row, verdict in enumerate(verdicts) if verdict is None], count()
        items = [next(numbers) if verdict is None else verdict for verdict in verdicts]
        return items, partial(self._decode_kept, data if len(rows) in (0, len(items)) else take(data, rows))

    def _decode_kept(self, data: Any, items: list[Any]) -> list[Any]:
        verdicts = [None if type(item) is int else item for item in items]
        return decode_kept(
            lambda rows: self.decode(data if len(rows) == len(data) else take(data, rows)), items, verdicts
        )

    def filter_values(self, batch: Any, is_length: bool) -> list[Any]:
        data = _unshared(self.of(batch))
        if is_length and self.is_plain and data.type in (pa.string(), pa.large_string()):
            import pyarrow.compute as pc  # it is slow to import

            return list(pc.utf8_length(data).to_pylist())
        try:
            values = self._values(data)
        except UnicodeDecodeError:
            values = self.decode(data)
        values = [follow(value, self._rest) for value in values] if self._rest else values
        return values_in(values, Column("", True)) if is_length else values

    def _values(self, data: Any) -> list[Any]:
        values: list[Any] = data if isinstance(data, list) else data.to_pylist()
        return [_converted(value, self._convert) for value in values] if self._convert else values


class FilterColumns:
    """Where a schema keeps the columns of a filter."""

    def __init__(self, label: str, schema: Any, filter: Filter) -> None:
        self._filter, self.columns = filter, dict[Column, TextColumn]()
        names = list(_names(schema))
        for column in filter.columns:
            # A name may go on into a map, a list or JSON, which the schema does not describe.
            if not any(
                column.path == name or (is_open and column.path.startswith(f"{name}.")) for name, is_open in names
            ):
                raise MissingColumnError(f"{label}: {missing_filter_column(column.path, dict(names))}.")
            self.columns[column] = TextColumn(label, schema, column.path)

    def verdicts(self, batch: Any) -> list[Any]:
        return self._filter.verdicts(lambda column: self.columns[column].filter_values(batch, column.is_length))


def _names(fields: Any, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Each with whether its values may have parts that have no field of their own."""
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        yield prefix + field.name, not is_struct and (pa.types.is_nested(field.type) or bool(_converter(field)))
        yield from _names(field.type if is_struct else (), f"{prefix}{field.name}.")


def unpacked_bytes(data: Any) -> int:
    """About how large an array or a batch is once each row has its own copy of the values that rows share."""
    if isinstance(data, pa.RecordBatch) or pa.types.is_struct(data.type):
        return sum(map(unpacked_bytes, data.columns if isinstance(data, pa.RecordBatch) else data.flatten()))
    if isinstance(data, pa.DictionaryArray) and len(data.dictionary):
        return int(_sizes(data.dictionary).take(data.indices.drop_null().to_numpy().astype(int), mode="clip").sum())
    if isinstance(data, pa.RunEndEncodedArray):
        return int(_sizes(data.values) @ np.diff(data.run_ends.to_numpy(), prepend=0))
    if pa.types.is_string_view(data.type):
        return int(_sizes(data).sum())
    return unpacked_bytes(data.values) if hasattr(data.type, "value_field") else int(data.nbytes)


def _sizes(values: Any) -> Array:
    """Of each value, without touching it."""
    kind, own = values.type, slice(values.offset, values.offset + len(values))
    if len(values) and pa.types.is_string_view(kind):
        return np.frombuffer(values.buffers()[1], np.uint32, 4 * own.stop)[::4][own].astype(np.int64)
    if len(values) and kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = np.int32 if kind in (pa.string(), pa.binary()) else np.int64
        return np.diff(np.frombuffer(values.buffers()[1], width, own.stop + 1).astype(np.int64))[own]
    return np.full(len(values), values.nbytes // max(1, len(values)))


def _unshared(data: Any) -> Any:
    return data.dictionary_decode() if isinstance(data, pa.DictionaryArray) else data


def _strings(data: Any) -> list[Any]:
    """A long one stays in Arrow's memory, unless that is a mapped file, which may change."""
    _, offsets, buffer = data.buffers()
    edges = np.frombuffer(offsets, np.int32 if data.type == pa.string() else np.int64, data.offset + len(data) + 1)
    texts = []
    for row, (start, end) in enumerate(pairwise(edges[data.offset :].tolist())):
        if end - start > LONG_BYTES and not data.slice(row, 1).null_count:
            view = memoryview(buffer).cast("B")[start:end]
            texts.append(LongText(view if buffer.is_mutable else bytes(view)))
        else:
            texts.append(data[row].as_py())
    return texts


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
