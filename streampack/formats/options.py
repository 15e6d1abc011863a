"""How to read a source's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..tokenization.cutting import Cutter

Text = str | Callable[[Any], str | None]


@dataclass(frozen=True)
class ReadOptions:
    """The options of a `Source` that readers need, with the dataset's defaults filled in."""

    text: Text
    sample_by: str
    encoding: str | None
    quoted: bool | None
    max_row_bytes: int
    cutter: Cutter
    reads_whole_first_line: bool = True  # of a JSON file, to see whether it is one row; an order rule
