"""Tokenized texts as flat arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .._util.arrays import Array, Columns, concatenate, gather, run_sums, starts_of

IGNORED = -100  # the label that a loss passes over
HUGE_BYTES = 32 << 20  # of ids, from which on a copy may use them up
IF_ABSENT = {"trained": True, "document_starts": False}


@dataclass
class Encoded:
    """Columns with an entry a token, and each text's number of tokens.

    There are always `ids`. In detail there are also `offsets` and `word_steps`: a token's word id less that
    of the token before. Steps, unlike word ids, stay right when the parts of a text are joined.
    Where a text holds several documents, `document_starts` marks the first token of each later one.
    """

    columns: Columns
    lengths: Array
    tallies: Counter[str] = field(default_factory=Counter)  # what making them adds to the loader's `Stats`
    is_spare: bool = False  # whether the next copy of its ids may use them up
    id_parts: list["Encoded"] = field(default_factory=list)  # in place of the column `ids`: see `concatenate`

    @property
    def ids(self) -> Array:
        return self.columns["ids"]

    @property
    def trained(self) -> Array:
        """Whether each token may be a target. The column is there only if some may not."""
        return self.column("trained")

    def column(self, name: str) -> Array:
        return self.columns[name] if name in self.columns else np.full(self.lengths.sum(), IF_ABSENT[name])

    def spare(self) -> None:
        """Say that its ids are needed for only one more copy: by `concatenate`, by `excerpts`, or to line them up."""
        self.is_spare = self.ids.nbytes >= HUGE_BYTES

    @classmethod
    def concatenate(cls, parts: Sequence["Encoded"], joins_ids: bool = True) -> "Encoded":
        """Ids that are only to be lined up need not be joined first, which would copy them once more."""
        if len(parts) == 1 and joins_ids:
            parts[0].is_spare = False
            return parts[0]
        names = {name for part in parts for name in part.columns if name in parts[0].columns or name in IF_ABSENT}
        columns = {name: concatenate([part.column(name) for part in parts]) for name in names - {"ids"}}
        lengths = np.concatenate([part.lengths for part in parts])
        joined = cls(columns, lengths, sum((part.tallies for part in parts), Counter()))
        if joins_ids:
            spare = [index for index, part in enumerate(parts) if part.is_spare]
            columns["ids"] = concatenate([part.ids for part in parts], spare)
            for index in spare:
                del parts[index].columns["ids"]
        else:
            joined.id_parts = [own for part in parts for own in part.ids_apart]
        return joined

    @property
    def ids_apart(self) -> list["Encoded"]:
        """The ids alone, in one part or several."""
        return self.id_parts or [Encoded({"ids": self.ids}, self.lengths, is_spare=self.is_spare)]

    def word_ids(self) -> Array:
        """The number of each token's word in its text."""
        steps, is_filled = self.columns["word_steps"], self.lengths > 0
        counts, firsts = np.cumsum(steps, dtype=np.int32), starts_of(self.lengths)[is_filled]
        counts -= np.repeat(counts[firsts] - np.maximum(steps[firsts] - 1, 0), self.lengths[is_filled])
        return counts

    def _word_ids_at(self, texts: Array, places: Array, is_wanted: Array) -> Array:
        """Of some tokens in these texts. Only the texts that they lie in are counted through."""
        rows, numbers = np.unique(texts[is_wanted], return_inverse=True)
        origins, lengths = starts_of(self.lengths)[rows], self.lengths[rows]
        words = Encoded({"word_steps": gather(self.columns["word_steps"], origins, lengths)}, lengths).word_ids()
        found: Array = words[places[is_wanted] + (starts_of(lengths) - origins)[numbers]]
        return found

    def without_first(self, count: int) -> "Encoded":
        """A view of all but the first `count` texts."""
        start = int(self.lengths[:count].sum())
        return Encoded({name: column[start:] for name, column in self.columns.items()}, self.lengths[count:])

    def excerpts(self, texts: Array, starts: Array, lengths: Array) -> "Encoded":
        """`lengths[i]` tokens of text `texts[i]`, from its token `starts[i]` on. Most of a huge one is not copied."""
        starts = starts_of(self.lengths)[texts] + starts
        if len(texts) == 1 and 2 * lengths[0] > self.lengths.sum() and "word_steps" not in self.columns:
            return Encoded({name: column[starts[0] :][: lengths[0]] for name, column in self.columns.items()}, lengths)
        columns = {
            name: gather(column, starts, lengths, self.is_spare and name == "ids")
            for name, column in self.columns.items()
        }
        if "word_steps" in columns:  # so that the words keep their numbers
            columns["word_steps"][starts_of(lengths)[lengths > 0]] = self._word_ids_at(texts, starts, lengths > 0) + 1
        return Encoded(columns, lengths)

    def joined(self, counts: Array, character_starts: Array) -> "Encoded":
        """Make one text of each `counts[i]` consecutive parts, which start at these characters of it."""
        columns = dict(self.columns)
        if "offsets" in columns:
            columns["offsets"] = columns["offsets"] + np.repeat(character_starts, self.lengths)[:, None].astype("i4")
        return Encoded(columns, run_sums(self.lengths, counts), self.tallies)
