"""Finding the key under which a JSON file has its rows, from its first characters."""

import json
import re
from contextlib import suppress

from .options import Text

_TOKEN = re.compile(r'[][{}]|(?P<key>"[^"\\]*(?:\\.?[^"\\]*)*(?:"|\Z))(?:\s*:\s*(?=(?P<value>[\[{]?)))?', re.DOTALL)
_DEEPEST_SEARCHED = 32


def key_of_rows(start: str, text: Text) -> str | None:
    """Where the rows seem to lie in a file that begins so: the keys to a list of them, or else to its only list.

    It is only for advice, since a row may have a list too. A column as pandas writes one counts as a list.
    """
    opened, keys, lists = "", list[str](), []
    for found in _TOKEN.finditer(start if start.lstrip().startswith("{") else ""):
        if found[0] in "[{":
            lists += [".".join(keys)] * (found[0] == "[" and "[" not in opened)
            opened, keys = opened + found[0], [*keys, ""]
        elif found[0] in "]}":
            opened, keys = opened[:-1], keys[:-1]
            if not opened:
                lists *= not start[found.end() :].strip()  # or it is one of many rows
                break
        elif found["value"] is not None:
            with suppress(ValueError):
                keys[-1] = json.loads(found["key"])
            if keys[-1] == text and opened == "{":
                return None if found["value"] == "" else keys[0]
            if keys[-1] == text and opened.lstrip("{") == "[{":
                return ".".join(keys[:-2])
        if len(opened) > _DEEPEST_SEARCHED:
            return None
    return lists[0] if len(lists) == 1 else None
