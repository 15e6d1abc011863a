"""What Parquet and Arrow files share: finding the text in Arrow data, and giving pyarrow our files."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from ..errors import DamagedFileError, DataError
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
                raise DataError(f"{label}: {missing_column(self._rest, fields)}.")
            self.path.append(name)
            self._rest = rest
            fields = {field.name: field.type for field in fields[name]} if pa.types.is_struct(fields[name]) else {}

    def of(self, batch: Any) -> Any:
        """The column, or the whole batch if a function wants whole rows."""
        if not self.path:
            return batch
        column = batch.column(self.path[0])
        for name in self.path[1:]:
            column = column.flatten()[column.type.get_field_index(name)]  # flatten keeps the parent's nulls
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column

    def decode(self, data: Any) -> list[Any]:
        if not self.path:
            return [text_of(row, self._text) for row in data.to_pylist()]
        if not self._rest and data.type in (pa.string(), pa.large_string()):
            try:
                texts: list[Any] = data.to_pylist()
                return texts
            except UnicodeDecodeError:
                data = data.cast(pa.large_binary())
        path = f"value.{self._rest}" if self._rest else "value"
        return [text_of({"value": value}, path) for value in data.to_pylist()]


class RandomAccess(io.RawIOBase):
    """A seekable Python file over any storage."""

    def __init__(self, file: File, read: Callable[[int, int], bytes] | None = None) -> None:
        self._file, self._read, self._position = file, read or file.read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._position, self._file.size if size < 0 else self._position + size)
        self._position += len(data)
        return data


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
