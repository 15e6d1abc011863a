"""Writing to a terminal, or to a pipe. Nothing from a corpus reaches either as a control character."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from ..errors import logger

# Controls, line separators, marks that reorder text, and surrogates from file names.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str, keep_lines: bool = False) -> str:
    def escape(match: re.Match[str]) -> str:
        return "\n" if keep_lines and match[0] == "\n" else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(escape, text)


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that advances the bar by a share of the whole."""
    errors = Console(stderr=True)
    if not errors.is_terminal:
        yield lambda share: None
        return
    with Progress(console=errors, transient=True) as progress:
        task = progress.add_task(title, total=1.0)
        yield lambda share: progress.advance(task, share)


class _Escaping(logging.Formatter):
    """Formats log messages so that a file's name or text cannot control the terminal."""

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword

    def format(self, record: logging.LogRecord) -> str:
        return escaped(self._reword(record.getMessage()))


@contextmanager
def showing_warnings(reword: Callable[[str], str]) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping(reword))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
