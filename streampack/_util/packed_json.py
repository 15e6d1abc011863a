"""JSON values and arrays as short strings, and their checksums."""

import base64
import json
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np
import xxhash

from ..errors import StateError
from . import limits
from .arrays import Array

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def pack(value: Any, primer: bytes = b"") -> str:
    """A record keeps the names of its fields. What comes twice, or is also in the `primer`, takes little room."""
    text = json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
    check_state_size(len(text))
    return base64.b64encode(zstd.compress(text.encode(), 6, zstd_dict=_dictionary(primer))).decode()


def unpack(text: str | bytes, kind: Any = Any, primer: bytes = b"") -> Any:
    packed, unpacker = base64.b64decode(text), zstd.ZstdDecompressor(_dictionary(primer))
    check_state_size(size := zstd.get_frame_info(packed).decompressed_size or 0)
    return msgspec.convert(json.loads(unpacker.decompress(packed, size)), kind)


def check_state_size(size: int) -> None:
    if size > limits.STATE_BYTES:
        raise StateError(
            f"This state's records have more than the {limits.STATE_BYTES:,} bytes that they may have. If it is not "
            "corrupt, the run has too many files. Join them into fewer and larger ones."
        )


def pack_arrays(arrays: Mapping[str, Array]) -> str:
    parts = {name: (values.dtype.str, values.shape, values.tobytes()) for name, values in arrays.items()}
    return base64.b64encode(zstd.compress(msgspec.msgpack.encode(parts), 1)).decode()


def unpack_arrays(text: str) -> dict[str, Array]:
    parts = msgspec.msgpack.decode(zstd.decompress(base64.b64decode(text)))
    return {name: np.frombuffer(data, kind).reshape(shape).copy() for name, (kind, shape, data) in parts.items()}


@cache
def _dictionary(primer: bytes) -> zstd.ZstdDict | None:
    return zstd.ZstdDict(primer, is_raw=True) if primer else None


def checksum(*values: Any) -> int:
    """It has 48 bits, which any JSON reader keeps exactly."""
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode()) >> 16
