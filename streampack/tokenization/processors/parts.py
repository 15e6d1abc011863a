"""Documents that are made of trained and untrained parts: a prompt and its completion, or a function's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from ..._util.checks import check_choice
from ...formats.fields import missing_column
from ...formats.reader import BadRow
from ...formats.rows import Row, Sample
from .base import TOO_LONG, Processor, ProcessorOptions, Setting
from .masked_text import MaskedText


@dataclass(frozen=True)
class Completion(ProcessorOptions):
    """Rows with the strings `prompt` and `completion`. The loss is on the completion and the EOS after it.

    Args:
        too_long: What becomes of a row that is longer than a block: "split", "drop" or "truncate".
    """

    _: KW_ONLY
    too_long: str = "split"
    name: ClassVar[str] = "completion"

    def __post_init__(self) -> None:
        check_choice("too_long", self.too_long, TOO_LONG)

    def processor(self, setting: Setting) -> Processor[Any]:
        self.check_takes_masks(setting)
        return MaskedText(setting.tokenizer, _completion, self.too_long)


@dataclass(frozen=True)
class Function(ProcessorOptions):
    """A user's function from a row and a seed to the parts of a document."""

    function: Callable[[Any, int], Iterable[tuple[str, bool]] | None]
    name: ClassVar[str] = "function"

    def processor(self, setting: Setting) -> Processor[Any]:
        self.check_takes_masks(setting)
        return MaskedText(setting.tokenizer, partial(_by_function, self.function))


def _completion(row: Row, seed: int) -> Sample | BadRow:
    fields = row.value if isinstance(row.value, Mapping) else {}
    if missing := [name for name in ("prompt", "completion") if name not in fields]:
        cause = missing_column(missing[0], fields).removesuffix("the right one")
        return BadRow(f"{cause}a function that gives a dict with `prompt` and `completion`")
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, list) or isinstance(completion, list):
        return BadRow("`prompt` and `completion` are lists of messages. Pass processor=Chat() for those")
    if not (isinstance(prompt, str) and isinstance(completion, str) and completion):
        return BadRow("`prompt` and `completion` must be strings, and the completion must not be empty")
    return Sample(prompt + completion, (len(prompt), len(prompt) + len(completion)))


def _by_function(function: Callable[[Any, int], Any], row: Row, seed: int) -> Sample | BadRow | None:
    try:
        parts = list(function(row.value, seed) or ())
    except Exception as error:
        return BadRow(f"the processor raised {error!r}", error)
    edges, end = [], 0
    for part in parts:
        if not (isinstance(part, tuple | list) and len(part) == 2 and isinstance(part[0], str) and _is_flag(part[1])):
            return BadRow(f"the processor must return a list of (text, is_trained) pairs, and one item is {part!r:.60}")
        end += len(part[0])
        edges += [end - len(part[0]), end] if part[1] else []
    return Sample("".join(text for text, _ in parts), edges) if end else None


def _is_flag(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and value in (0, 1)
