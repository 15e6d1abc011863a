"""Writing to a terminal, or to a pipe."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from ..errors import logger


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


class _Rewording(logging.Formatter):
    """Formats log messages in the words of the command line."""

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._reword = reword

    def format(self, record: logging.LogRecord) -> str:
        return self._reword(record.getMessage())


@contextmanager
def showing_warnings(reword: Callable[[str], str]) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_Rewording(reword))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
