"""From a source's rows to tokens and loss masks.

To add a way of doing that, subclass `ProcessorOptions` and `Processor` in a new file, and list it here.
"""

from typing import Any

from .base import ProcessorOptions
from .chat import Chat
from .fill_in_middle import FillInMiddle
from .loss_masks import Completion, Function
from .token_ids import TokenIds

BY_NAME: dict[str, type[ProcessorOptions]] = {kind.name: kind for kind in (Chat, Completion, FillInMiddle, TokenIds)}

__all__ = ["BY_NAME", "Chat", "Completion", "FillInMiddle", "Function", "ProcessorOptions", "TokenIds", "options_of"]


def options_of(given: Any) -> ProcessorOptions | None:
    """What the user passed as `processor`. None stands for plain text."""
    if given is None or isinstance(given, ProcessorOptions):
        return given
    if callable(given) and not isinstance(given, type):
        return Function(given)
    if given == "text":
        return None
    raise ValueError(
        "processor must be Chat(), Completion(), FillInMiddle(), TokenIds(), 'text' or a function "
        f"(row, seed) -> [(text, is_trained), ...], not {given!r}"
    )
