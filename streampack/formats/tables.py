"""What Parquet and Arrow files share: finding the text in Arrow data, and giving pyarrow our files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from ..errors import DamagedFileError, DataError, MissingColumnError
from ..storage.base import File
from ..storage.content import check_not_pointer
from .fields import match_name, missing_column, text_of
from .options import Text

BATCH_BYTES = 256 << 10


class TextColumn:
    """Where a schema keeps the text. `path` leads through structs as far as the name does."""

    def __init__(self, label: str, schema: Any, text: Text) -> None:
        self.path: list[str] = []
        self._text = text
        self._rest = text if isinstance(text, str) else ""
        fields = {field.name: field.type for field in schema}
        while self._rest and fields:
            first, _, rest = self._rest.partition(".")
            if name := match_name(self._rest, fields):
                rest = ""
            elif not (name := match_name(first, fields)):
                raise MissingColumnError(f"{label}: {missing_column(self._rest, fields)}.")
            self.path.append(name)
            self._rest = rest
            fields = {field.name: field.type for field in fields[name]} if pa.types.is_struct(fields[name]) else {}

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
            return [text_of(row, self._text, is_from_table=True) for row in data.to_pylist()]
        if not self._rest and data.type in (pa.string(), pa.large_string()):
            try:
                texts: list[Any] = data.to_pylist()
                return texts
            except UnicodeDecodeError:
                data = data.cast(pa.large_binary())
        path = f"value.{self._rest}" if self._rest else "value"
        return [text_of({"value": value}, path) for value in data.to_pylist()]


def _without_views(column: Any) -> Any:
    """Polars writes strings as views, of which pyarrow cannot take rows."""
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


@contextmanager
def explained(file: File, format: str) -> Iterator[None]:
    """Turn pyarrow's complaints into errors that name the file."""
    try:
        yield
    except GeneratorExit:  # a reader may be closed at exit, when pyarrow's classes are already gone
        raise
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault, not the file's
            raise DataError(f"Cannot read {file.label}: {error}.") from error
        check_not_pointer(file, file.read(0, 64))
        raise DamagedFileError(
            f"{file.label} is truncated, corrupt or not {format} ({str(error).strip()}). "
            "Download or write the file again."
        ) from error
