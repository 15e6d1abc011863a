"""How to read a source's rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .pieces import Cutter
from .rows import Convert, WholeRow

Text = str | Callable[[Any], str | None]


class Side(NamedTuple):
    """One of the two sides of `PackedDataset.split`."""

    share: float  # of the corpus that is held out
    is_held_out: bool


@dataclass(frozen=True)
class ReadOptions:
    """The options of a `Source` that readers need, with the dataset's defaults filled in."""

    text: Text
    sample_by: str
    encoding: str | None
    quoted: bool | None
    delimiter: str | None
    field: str | None
    csv_options: Mapping[str, Any]
    max_row_bytes: int
    cutter: Cutter
    end_marker: str  # the text of the token that ends a document
    convert: Convert | None = None  # of a processor that takes whole rows
    side: Side | None = None

    @property
    def given_text(self) -> Text:
        """As the user gave it. It is "" where a processor takes the whole row."""
        return (self.text.part or "") if isinstance(self.text, WholeRow) else self.text
