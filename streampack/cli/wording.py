"""Messages in the words of the command line.

The package's messages name Python arguments. Here each is read once from left to right, and what is the user's is
passed over before our own words are looked for: a value from a row or an argument, which messages put in quotes, and
the name of any file that the command has come across.
"""

import ast
import dataclasses
import inspect
import json
import re
import shlex
from argparse import Action
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ..dataset import PackedDataset
from ..errors import escaped
from ..loader import PackedLoader
from ..source import Source
from ..tokenization.processors import Chat

# A long value is cut short in a message, and then has no closing quote.
_QUOTED = r"""(?<!\w)b?(?:'(?:\\.|[^'\\])*(?:'|\Z)|"(?:\\.|[^"\\])*(?:"|\Z))"""
_VALUE = rf"""{_QUOTED}|\{{(?:{_QUOTED}|[^}}'"])*\}}|\[(?:{_QUOTED}|[^]'"])*\]|\.\.\.|\d+(?:[,.]\d+)*|\w+(?:\(\))?"""
_OWNERS = (PackedDataset, PackedLoader, Source, Chat)
_OF_SOURCE = {field.name for field in dataclasses.fields(Source)}
_NAMES = "|".join({"full", *(name for owner in _OWNERS for name in inspect.signature(owner).parameters)})
_OURS = re.compile(
    rf"(?<![\w/.=-])(?:Source\.from_hub\('(?P<hub>[\w./-]+)'\)|(?P<texts>PackedDataset\(lambda: texts, \.\.\.\))"
    rf"|(?P<call>(?:{'|'.join(owner.__name__ for owner in _OWNERS)})\((?:\.\.\., )?)?"
    rf"(?P<name>{_NAMES})=(?!=)(?P<value>{_VALUE})?(?(call)\))(?P<function> a function)?"
    # A name that is an English word too counts only where a check of an argument begins with it.
    rf"|(?P<bare>(?=[a-z]+_)(?:{_NAMES})\b|\A(?:{_NAMES})(?= must be )))(?![\w/=])"
)
_DOUBTFUL = re.compile(
    "|".join(["[='\"]", r"Source\.", " must be ", *(name for name in _NAMES.split("|") if "_" in name)])
)


class Wording:
    """Rewords messages for a command with these flags. With a recipe, what has no flag is a key of the file."""

    def __init__(self, flags: Iterable[Action], is_recipe: bool = False) -> None:
        self._flags, self._is_recipe = list(flags), is_recipe
        self._names: set[str] = set()

    def note_name(self, path: str) -> None:
        """A message may show any part of a path, so each part that looks like our own words is kept."""
        for part in path.split("/") if _DOUBTFUL.search(path) else ():
            if _DOUBTFUL.search(part):
                self._names |= {part, escaped(part)}

    def __call__(self, message: str) -> str:
        names = sorted((name for name in self._names.copy() if name in message), key=len, reverse=True)
        users = "|".join([*map(re.escape, names), _QUOTED])
        return re.sub(f"(?P<users>{users})|{_OURS.pattern}", self._reworded, message)

    def _reworded(self, found: re.Match[str]) -> str:
        if found["users"] or (found["bare"] and self._is_recipe):
            return found[0]
        if found["hub"]:
            return f"hf://datasets/{found['hub']}"
        if found["function"] or found["texts"]:
            return f"{found[0]} (in Python)"
        name, value = found["name"] or found["bare"], _parsed(found["value"])
        flags = [flag for flag in self._flags if flag.dest == name]
        if flags and not (self._is_recipe and name in _OF_SOURCE):
            return _spelled(flags, value)
        if self._is_recipe:
            return f"`{name}:{'' if value is ... else ' ' + json.dumps(value, ensure_ascii=False)}` in the recipe"
        return f"{found[0]} (in Python)"


def _parsed(text: str | None) -> Any:
    """An ellipsis if the message leaves the value open."""
    if text and text[0].isdecimal():
        text = text.replace(",", "")
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text or "...")
    return text[:-2].lower() if text and text.endswith("()") else ...


def _spelled(flags: Collection[Action], value: Any) -> str:
    """As it can be pasted into a shell."""
    switches = [flag for flag in flags if flag.nargs == 0 and flag.const is value]
    flag = next(iter([*switches, *(flag for flag in flags if flag.nargs != 0), *flags]))
    name = flag.option_strings[0]
    if flag.nargs == 0 or value is ...:
        return name
    items = value if isinstance(value, list | tuple) else [json.dumps(value) if isinstance(value, dict) else value]
    words = [shlex.quote(str(item)) for item in items]
    if flag.nargs == "+":
        return " ".join([name, *words])
    return " ".join(name + ("=" if re.match("'?-", word) else " ") + word for word in words)
