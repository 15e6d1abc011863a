"""JSON values as short strings."""

import base64
import json
import zlib
from typing import Any


def pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


def unpack(text: str | bytes) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))
