"""Blocks of two segments, for next-sentence prediction."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._util.arrays import run_sums
from ...errors import DataError, warn_once
from ...formats.paragraphs import JOINING_ROWS
from ...tokenization.processors.sentences import INSIDE_A_LINE
from .buffer import SpecialTokens, TokenBuffer
from .documents import TO_THE_END, Documents
from .packers import Packed, Packer
from .pairing import make_pairs
from .plan import PackingPlan
from .runs import Runs

REMEDIES = (
    "A document must be several sentences. If each text file is a book or an article, pass Source(..., "
    f"sample_by='document'). If each row is a sentence, or one file has no blank lines, {JOINING_ROWS}. If the stops "
    "of your language are not found, pass SentencePairs(sentences=a_function_that_splits_a_text)."
)
_ENOUGH_TO_TELL = 100  # documents or pairs
_MOST_LONE = 0.85


class PairPacker(Packer):
    """Gives each block some sentences, and then either those that follow them or some from another document."""

    sample_by = "paragraph"
    columns = ("sentence_starts",)
    goes_by_lengths = False

    def __init__(self, block_size: int, special: SpecialTokens, short: float, random_next: float) -> None:
        super().__init__(block_size, special)
        self._chances = short, random_next
        self.room -= 1  # a second separator
        if self.room < 2:
            raise ValueError(f"block_size={block_size} leaves no room for two segments")

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        return not could_be_more or _lack(documents) is None

    def check_first(self, documents: Documents, names: Mapping[int, str]) -> None:
        if lack := _lack(documents):
            raise DataError(
                f"Sentence pairs cannot be made: the text read has {lack}. {REMEDIES} Each rank needs several "
                "documents of its own, so a tiny corpus needs fewer ranks, and a validation set a larger share."
            )
        for index, name in names.items():
            sentences = run_sums(documents.tokens.columns["sentence_starts"] > 0, documents.tokens.lengths)
            own = sentences[(documents.sources == index) & (sentences > 0)]
            if len(own) >= _ENOUGH_TO_TELL and (share := float(np.mean(own == 1))) > _MOST_LONE:
                raise DataError(
                    f"Sentence pairs cannot be made from the source {name}: {share:.0%} of its documents are one "
                    f"sentence, so nearly every pair would be a random one. {REMEDIES}"
                )

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        if not is_last and (lack := _lack(buffer.documents)):
            warn_once(f"a window of sentence pairs has {lack}; its labels are one-sided. Raise buffer_bytes.")
        filled = buffer.lengths > 0
        starts, rows = buffer.starts[filled], buffer.order[buffer.firsts[filled]]
        # A backlog holds scattered pieces, each too short for a longer block, so those of one document are joined.
        # No sentence starts at a gap. A true second segment therefore still begins right where the first one ends.
        ids, has_gap = buffer.documents.ids[rows], buffer.documents.spans[rows, 1] != TO_THE_END
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (ids[1:] != ids[:-1]) | ~has_gap[:-1]
        buffer.columns["sentence_starts"][starts] = is_first
        edges = np.append(np.flatnonzero(buffer.columns["sentence_starts"][: buffer.size]), buffer.size)
        firsts = np.searchsorted(edges, np.append(starts[is_first], buffer.size))
        origins = buffer.documents.origins[rows[is_first]]
        is_prose = 10 * int(np.count_nonzero(buffer.columns["sentence_starts"] == INSIDE_A_LINE)) > len(edges)
        starts, lengths, is_random, dropped = make_pairs(
            edges, firsts, origins, self.room, key, *self._chances, is_prose
        )
        runs = Runs(np.repeat(np.arange(len(starts)), 2), starts.ravel(), lengths.ravel(), np.zeros(starts.size, bool))
        plan = PackingPlan.of(buffer, runs, self.block_size)
        plan.per_block |= {"second": len(self.special.head) + lengths[:, 0] + 1, "is_random": is_random}
        if len(plan) >= _ENOUGH_TO_TELL:
            self._warn_of(PairFigures.of(plan, dropped, buffer.size))
        is_true = np.column_stack([np.ones_like(is_random), ~is_random]).ravel()  # a random segment is a mere copy
        return Packed(plan, Runs(*(values[is_true] for values in runs)), dropped_tokens=dropped, keeps_last=is_last)

    def _warn_of(self, figures: "PairFigures") -> None:
        if figures.random > self._chances[1] + 0.2 or figures.dropped > 0.35:
            warn_once(
                f"{figures.random:.0%} of the sentence pairs are random ones, and {figures.dropped:.0%} of the tokens "
                f"are dropped. The documents have too few sentences, or these are too long for the block. {REMEDIES}",
                topic="skewed pairs",
            )
        elif figures.padding > 0.4:
            warn_once(
                f"{figures.padding:.0%} of each block of sentence pairs is padding, as the documents are short. Lower "
                "block_size, or for text files with whole books or articles, pass Source(..., sample_by='document').",
                topic="padded pairs",
            )


class PairFigures(NamedTuple):
    """How well a window's pairs came out. Each is a share."""

    random: float  # of the pairs
    dropped: float  # of the tokens read
    padding: float  # of the positions

    @classmethod
    def of(cls, plan: PackingPlan, dropped: int, tokens: int) -> "PairFigures":
        padding = 1 - float(plan.per_block["filled"].mean()) / plan.width
        return cls(float(plan.per_block["is_random"].mean()), dropped / tokens, padding)


def _lack(documents: Documents) -> str | None:
    filled = documents.tokens.lengths > 0
    if len(np.unique(documents.origins[filled])) < 2:
        return "fewer than two documents, so no random segment can come from another"
    if np.count_nonzero(documents.tokens.columns["sentence_starts"]) <= np.count_nonzero(filled):
        return "no document with two sentences, so no segment has a true next one"
    return None
