"""Putting the command's flags in the place of Python's arguments, in a message that the library wrote."""

import re
import shlex

from ..formats.paragraphs import JOINING_ROWS

_NAMES = (
    "block_size objective packing separator seed buffer_bytes engine lanes text format sample_by encoding quoted "
    "on_error sequential max_row_bytes max_characters exclude split delimiter field csv_options processor shuffle"
).replace(" ", "|")
_VALUE = r"""'[^']*'|"[^"]*"|\{[^}]*\}|\[[^\]]*\]|\.\.\.|\w+(?:\(\))?"""
_IN_A_SOURCE = re.compile(rf"Source\((?:\.\.\., )?((?:{_NAMES})=(?:{_VALUE})?)\)")
_ARGUMENT = re.compile(rf"(?<![\w/(.-])({_NAMES})=({_VALUE})?")
_BARE = re.compile(r"(?<![\w/.=-])(block_size|buffer_bytes|max_row_bytes)\b")


def in_flags(message: str) -> str:
    """What only a program can do, such as passing a function, is marked as that."""
    before, found, after = message.partition(JOINING_ROWS)
    if found:
        return f"{in_flags(before)}then in Python {found}{in_flags(after)}"
    message = re.sub(r"([Pp])ass text= a function", r"\1ass, in Python, `text` a function", message)
    message = _ARGUMENT.sub(_flag, _IN_A_SOURCE.sub(r"\1", message))
    return _BARE.sub(lambda found: f"--{found[1].replace('_', '-')}", message)


def _flag(found: re.Match[str]) -> str:
    name, value = found[1].replace("_", "-"), found[2] or "..."
    if value in ("True", "False") and name in ("quoted", "sequential", "shuffle"):
        return f"--{'no-' * (value == 'False')}{name}"
    if value[0] in "{[":
        value = value.replace("'", '"').replace("None", "null") if value[0] == "{" else value[1:-1]
    value = value[:-2].lower() if value.endswith("()") else value.strip("'\"")
    return f"--{name}" if value == "..." else f"--{name} {shlex.quote(value)}"
