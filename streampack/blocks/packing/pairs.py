"""Blocks of two segments, paired as create_pretraining_data.py in google-research/bert defines it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array
from ..._util.randomness import below, hashes, key_of, uniform
from ...errors import DataError, warn_once
from ...formats.joining import JOINING_ROWS
from ...tokenization.processors.sentences import INSIDE_A_LINE, WRAPPED
from .buffer import SpecialTokens, TokenBuffer
from .documents import TO_THE_END, Documents
from .packers import Packed, Packer
from .plan import PackingPlan, Runs, interleaved

REMEDIES = (
    "A document must be several sentences. If each text file is a book or an article, pass Source(..., "
    f"sample_by='document'). If each row is a sentence, or one file has no blank lines, {JOINING_ROWS}. If the stops "
    "of your language are not found, pass SentencePairs(sentences=a_function_that_splits_a_text)."
)
_ENOUGH_TO_TELL = 100  # documents or pairs
_MOST_LONE = 0.85
_STRETCH_SENTENCES = 64
_BALANCING_WALKS = 4


class _Pairs(NamedTuple):
    """Those of one source in one window."""

    source: int
    read: int  # its tokens
    starts: Array  # these two have a column for each segment
    lengths: Array
    is_random: Array
    is_balanced: bool = False  # whether the chance of a random segment was lowered


_NO_PAIRS = _Pairs(0, 0, np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64), np.zeros(0, bool))


class PairPacker(Packer):
    """Gives each block some sentences, and then either those that follow them or some from another document.

    Each source is paired by itself, or a model could tell a random segment by its style.
    """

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
        present = np.unique(documents.sources)
        lacks = (_lack(documents, documents.sources == source) for source in present)
        return not (could_be_more and any(lacks))

    def check_first(self, documents: Documents, names: Mapping[int, str]) -> None:
        if lack := _lack(documents):
            raise DataError(
                f"Sentence pairs cannot be made: the text read has {lack}. {REMEDIES} Each rank needs several "
                "documents of its own, so a tiny corpus needs fewer ranks, and a validation set a larger share."
            )
        sentences = _sentences(documents)
        for index, name in names.items():
            own = sentences[(documents.sources == index) & (sentences > 0)]
            if len(own) >= _ENOUGH_TO_TELL and (share := float(np.mean(own == 1))) > _MOST_LONE:
                raise DataError(
                    f"Sentence pairs cannot be made from the source {name}: {share:.0%} of its documents are one "
                    f"sentence, so nearly every pair would be a random one. {REMEDIES}"
                )

    def likely_gains(self, parts: Sequence[Documents]) -> Counter[int]:
        documents, gains = Documents.concatenate(parts), Counter[int]()
        buffer = self.line_up(documents, np.arange(len(documents)), ())
        for pairs in self._pairs_by_source(buffer, key_of(*documents.ids[:1].tolist())):
            frames = len(pairs.lengths) * (self.block_size - self.room)
            gains[pairs.source] = int(pairs.lengths.sum()) + frames - pairs.read
        return gains

    def line_up(self, documents: Documents, order: Array, columns: Collection[str]) -> TokenBuffer:
        # The sources come as they were first read. Their indices would not do, as a resume may list them otherwise.
        _, firsts, which = np.unique(documents.sources, return_index=True, return_inverse=True)
        return super().line_up(documents, order[np.argsort(firsts[which][order], kind="stable")], columns)

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        is_wrapped = bool((buffer.columns["sentence_starts"] == WRAPPED).any())
        found = list(self._pairs_by_source(buffer, key)) or [_NO_PAIRS]
        counts = [len(pairs.is_random) for pairs in found]
        order = np.argsort(interleaved(counts))
        starts, lengths, is_random = (
            np.concatenate([getattr(pairs, name) for pairs in found])[order]
            for name in ("starts", "lengths", "is_random")
        )
        runs = Runs(np.repeat(np.arange(len(starts)), 2), starts.ravel(), lengths.ravel(), np.zeros(starts.size, bool))
        plan = PackingPlan.of(buffer, runs, self.block_size)
        plan.per_block |= {"second": len(self.special.head) + lengths[:, 0] + 1, "is_random": is_random}
        true = runs.where(np.column_stack([np.ones_like(is_random), ~is_random]).ravel())  # the others are copies
        dropped = buffer.size - int(true.lengths.sum())
        if len(plan) >= _ENOUGH_TO_TELL:
            self._warn_of(PairFigures.of(plan, dropped, buffer.size))
        is_constrained = is_wrapped or len(found) > 1 or len(np.unique(buffer.documents.origins)) == 1
        is_constrained |= any(pairs.is_balanced for pairs in found)
        owners = np.repeat([pairs.source for pairs in found], counts)[order]
        return Packed(plan, true, 0, dropped, is_last, is_constrained, owners)

    def _pairs_by_source(self, buffer: TokenBuffer, key: int) -> Iterator[_Pairs]:
        filled, kinds = buffer.lengths > 0, buffer.columns["sentence_starts"]
        all_starts, all_rows = buffer.starts[filled], buffer.order[buffer.firsts[filled]]
        sources, ends = buffer.documents.sources[all_rows], all_starts + buffer.lengths[filled]
        for number, source in enumerate(dict.fromkeys(sources.tolist())):
            starts, rows, end = (values[sources == source] for values in (all_starts, all_rows, ends))
            low, high = int(starts[0]), int(end[-1])
            # A backlog holds scattered pieces, each too short for a longer block, so those of one document are joined.
            # No sentence starts at a gap. A true second segment therefore still begins right where the first one ends.
            ids, has_gap = buffer.documents.ids[rows], buffer.documents.spans[rows, 1] != TO_THE_END
            is_first = np.ones(len(rows), bool)
            is_first[1:] = (ids[1:] != ids[:-1]) | ~has_gap[:-1]
            kinds[starts] = is_first
            edges = np.append(low + np.flatnonzero(kinds[low:high]), high)
            firsts = np.searchsorted(edges, np.append(starts[is_first], high))
            origins, own_key = buffer.documents.origins[rows[is_first]], key_of(key, number) if number else key
            is_prose = 10 * int(np.count_nonzero(kinds[low:high] >= INSIDE_A_LINE)) > len(edges)
            yield _Pairs(
                source, high - low, *make_pairs(edges, firsts, origins, self.room, own_key, *self._chances, is_prose)
            )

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


def _sentences(documents: Documents) -> Array:
    """How many each has."""
    starts = np.flatnonzero(documents.tokens.columns["sentence_starts"])
    return np.diff(np.searchsorted(starts, np.cumsum(documents.tokens.lengths)), prepend=0)


def _lack(documents: Documents, is_meant: Array | bool = True) -> str | None:
    filled = (documents.tokens.lengths > 0) & is_meant
    if len(np.unique(documents.origins[filled])) < 2:
        return "fewer than two documents, so no random segment can come from another"
    if _sentences(documents)[filled].sum() <= np.count_nonzero(filled):
        return "no document with two sentences, so no segment has a true next one"
    return None


def make_pairs(
    edges: Array,
    firsts: Array,
    identities: Array,
    room: int,
    key: int,
    short: float,
    random_next: float,
    is_prose: bool,
) -> tuple[Array, Array, Array, bool]:
    """The starts and lengths of segments A and B, whether B is random, and whether the chance of that was lowered.

    `edges` are the sentences' token starts, and `firsts` the documents' first sentences; both end with a total.
    The recipe walks through a document. Here the pair that would start at each sentence is worked out for all
    at once, and the walk only picks among them.

    A lone sentence always gets a random B. If that makes too many, as in prose, the chance for the others is lowered.
    Where there is no other document, a random B comes from another place in the same one.
    """
    documents, sentences = np.arange(len(identities)), np.arange(len(edges) - 1)
    document = np.repeat(documents, np.diff(firsts))
    # The recipe draws once a document. In prose that may be a row of megabytes, so each stretch of it has its own draw.
    stretch = document + len(documents) * ((sentences - firsts[document]) // _STRETCH_SENTENCES) * is_prose
    is_short = uniform(key_of(key, "short"), stretch) < short
    target = np.where(is_short, 2 + below(key_of(key, "target"), stretch, room - 1), room)
    end = np.minimum(np.searchsorted(edges, edges[:-1] + target), firsts[document + 1])
    is_alone = end - sentences == 1
    middle = sentences + 1 + below(key_of(key, "split"), sentences, np.maximum(end - sentences - 1, 1))
    has_other = len(np.unique(identities)) > 1
    elsewhere = len(sentences) - (np.minimum(end + 1, len(sentences)) - sentences)  # neither in the pair nor next
    has_partner = has_other | (elsewhere > 0)
    draws, chance = np.where(has_partner, uniform(key_of(key, "random"), sentences), 1), random_next
    is_balanced = False
    for _ in range(_BALANCING_WALKS if is_prose else 1):
        is_random = is_alone | (draws < chance)
        first = _walk(np.where(is_random, middle, end).tolist())
        forced, drawn_random = int(is_alone[first].sum()), int((is_random & ~is_alone)[first].sum())
        # A lower chance also leaves fewer lone sentences, so the first guess is too low and has to be raised again.
        better = min(random_next, chance * max(0.0, random_next * len(first) - forced) / max(1, drawn_random))
        if not is_prose or drawn_random == 0 or better == chance:
            break
        chance, is_balanced = better, True
    first = first[(has_partner | ~is_alone)[first]]
    middle, end, is_random, target = middle[first], end[first], is_random[first], target[first]

    a_length = edges[middle] - edges[first]
    if has_other:
        other = _other_documents(identities, document[first], key)
        drawn = firsts[other] + below(key_of(key, "sentence"), first, np.diff(firsts)[other])
        limit = firsts[other + 1]
    else:
        drawn = below(key_of(key, "sentence"), first, np.maximum(elsewhere[first], 1))
        drawn = np.minimum(np.where(drawn < first, drawn, drawn - first + end + 1), len(sentences) - 1)
        limit = np.minimum(firsts[document[drawn] + 1], np.where(drawn < first, first, len(sentences)))
    drawn_end = np.clip(np.searchsorted(edges, edges[drawn] + target - a_length), drawn + 1, limit)
    starts = np.column_stack([edges[first], edges[np.where(is_random, drawn, middle)]])
    lengths = np.column_stack([a_length, edges[np.where(is_random, drawn_end, end)] - starts[:, 1]])

    # What dropping one token at a time from the longer segment, B on a tie, comes to.
    kept_a = np.minimum(a_length, np.maximum(room - lengths[:, 1], (room + 1) // 2))
    kept = np.column_stack([kept_a, np.minimum(lengths[:, 1], room - kept_a)])
    starts += _heads_among(lengths - kept, key_of(key, "front"))
    return starts, kept, is_random, is_balanced


def _walk(following: list[int]) -> Array:
    """The sentences at which pairs start, given the one that comes after each."""
    walk, sentence = [], 0
    while sentence < len(following):
        walk.append(sentence)
        sentence = following[sentence]
    return np.array(walk, np.int64)


def _other_documents(identities: Array, own: Array, key: int) -> Array:
    order = np.argsort(identities, kind="stable")
    low, high = (np.searchsorted(identities[order], identities[own], side=side) for side in ("left", "right"))
    drawn = below(key_of(key, "document"), np.arange(len(own)), len(identities) - (high - low))
    return np.asarray(order[np.where(drawn < low, drawn, drawn + high - low)])


def _heads_among(tosses: Array, key: int) -> Array:
    """How many of so many fair coins fall heads: exactly so up to 64, and scaled from 64 beyond."""
    bits = np.unpackbits(hashes(key, np.arange(tosses.size)).astype("<u8").view(np.uint8)).reshape(*tosses.shape, 64)
    heads = (bits & (np.arange(64) < tosses[..., None])).sum(axis=-1, dtype=np.int64)
    scaled = np.rint(tosses / 2 + (heads - 32) * np.sqrt(tosses / 64)).astype(np.int64)
    return np.asarray(np.where(tosses <= 64, heads, scaled))
