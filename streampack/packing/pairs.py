"""Blocks of two segments, for next-sentence prediction."""

import numpy as np

from ..errors import DataError, warn_once
from .buffer import SpecialTokens, TokenBuffer
from .documents import Documents
from .packers import Packed, Packer
from .pairing import make_pairs
from .plan import PackingPlan
from .runs import Runs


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

    def check_first(self, documents: Documents) -> None:
        if lack := _lack(documents):
            raise DataError(
                f"Sentence pairs cannot be made: the text read has {lack}. Put one sentence on a line and a blank "
                "line between documents, or pass SentencePairs(sentences=a_function_that_splits_them). A tiny "
                "corpus may also need fewer lanes."
            )

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        if not is_last and (lack := _lack(buffer.documents)):
            warn_once(f"a window of sentence pairs has {lack}; its labels are one-sided. Raise buffer_bytes.")
        filled = buffer.lengths > 0
        starts, rows = buffer.starts[filled], buffer.order[buffer.firsts[filled]]
        # A change hands over scattered pieces, each too short for a longer block, so those of one document are joined.
        # No sentence starts at a gap. A true second segment therefore still begins right where the first one ends.
        ids, has_gap = buffer.documents.ids[rows], buffer.documents.next_ids[rows] < 0
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (ids[1:] != ids[:-1]) | ~has_gap[:-1]
        buffer.columns["sentence_starts"][starts] = is_first
        edges = np.append(np.flatnonzero(buffer.columns["sentence_starts"][: buffer.size]), buffer.size)
        firsts = np.searchsorted(edges, np.append(starts[is_first], buffer.size))
        origins = buffer.documents.origins[rows[is_first]]
        starts, lengths, is_random, dropped = make_pairs(edges, firsts, origins, self.room, key, *self._chances)
        runs = Runs(np.repeat(np.arange(len(starts)), 2), starts.ravel(), lengths.ravel(), np.zeros(starts.size, bool))
        plan = PackingPlan.of(buffer, runs, self.block_size)
        plan.per_block |= {"second": len(self.special.head) + lengths[:, 0] + 1, "is_random": is_random}
        is_true = np.column_stack([np.ones_like(is_random), ~is_random]).ravel()  # a random segment is a mere copy
        return Packed(plan, Runs(*(values[is_true] for values in runs)), dropped_tokens=dropped, keeps_last=is_last)


def _lack(documents: Documents) -> str | None:
    filled = documents.tokens.lengths > 0
    if len(np.unique(documents.origins[filled])) < 2:
        return "fewer than two documents, so no random segment can come from another"
    if np.count_nonzero(documents.tokens.columns["sentence_starts"]) <= np.count_nonzero(filled):
        return "no document with two sentences, so no segment has a true next one"
    return None
