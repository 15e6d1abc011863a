"""Predicting masked tokens, and whether a second segment follows the first."""

from collections.abc import Callable, Iterable
from ctypes import POINTER, Structure, c_double, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ... import compiled
from ..._util.arrays import Array, Columns, empty, run_indices
from ..._util.checks import SHARE, Between, check_fields
from ..._util.randomness import below, hashes_of_runs, key_of, uniform
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.base import Processor
from ...tokenization.processors.sentences import Sentences
from ...tokenization.processors.text import PlainText, WithWordStarts
from ..packing.buffer import SpecialTokens
from ..packing.packers import PACKERS
from ..packing.pairs import PairPacker
from .base import BlockConfig, Labeler, Objective, Stages

_NEVER = np.iinfo(np.uint64).max
_TOKENS_AT_A_TIME = 1 << 15  # so that their ranks stay in the CPU's cache
_SPARE = 1.4  # so many times the tokens or words that a block needs are in the first round


@dataclass(frozen=True)
class MaskedLM(Objective):
    """Predict tokens that are hidden, as BERT does. A batch has `input_ids`, `labels` and `attention_mask`.

    A block is running text between `[CLS]` and `[SEP]`, with a separator between its documents. A special token is
    never chosen, and never used as a replacement.

    Args:
        probability: The share of a block's unpadded length to predict; at least one token.
        whole_word: Choose all the pieces of a word together. A word that would make too many targets is passed over.
        mask_share: The share of chosen tokens that become the mask token.
        random_share: The share that become a random token. The rest stay as they are.
        max_predictions: The most targets in a block.
    """

    probability: float = 0.15
    whole_word: bool = False
    _: KW_ONLY
    mask_share: float = 0.8
    random_share: float = 0.1
    max_predictions: int | None = None
    name: ClassVar[str] = "mlm"
    saved_options: ClassVar[tuple[str, ...]] = (
        "probability",
        "whole_word",
        "mask_share",
        "random_share",
        "max_predictions",
    )

    def __post_init__(self) -> None:
        check_fields(self, MaskedLM, probability=Between(0, 1, is_above=True), mask_share=SHARE, random_share=SHARE)
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise ValueError("mask_share and random_share must together be at most 1.")

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        labeler = _MaskLabeler(self, tokenizer, config)
        packer = PACKERS[config.packing](config.block_size, frame(tokenizer, separates=config.packing == "concat"))
        return Stages(self._with_words(PlainText(), tokenizer), packer, labeler)

    def _with_words(self, processor: Processor[Any], tokenizer: TokenizerAdapter) -> Processor[Any]:
        return WithWordStarts(processor, tokenizer) if self.whole_word else processor


def frame(tokenizer: TokenizerAdapter, separates: bool) -> SpecialTokens:
    """The tokenizer's own tokens around a block, such as [CLS] and [SEP], and perhaps one after each document."""
    choices = (tokenizer.separator, *tokenizer.suffix, tokenizer.end_of_text)
    if (separator := next((id for id in choices if id is not None), None)) is None:
        raise ValueError("The tokenizer has no token that ends a text. Name one with separator=.")
    pad = separator if tokenizer.pad is None else tokenizer.pad
    return SpecialTokens(
        pad,
        after=separator if separates and tokenizer.has_separator else None,
        head=tuple(tokenizer.prefix),
        tail=(separator,),
    )


class _Masking(Structure):
    """As in compiled/masks.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("is_ordinary", "ordinary_ids")),
        *((name, c_uint64) for name in ("id_count", "ordinary_count")),
        *((name, c_uint64) for name in ("rank_key", "fate_key", "drawn_key", "likely_rank")),
        *((name, c_double) for name in ("mask_share", "drawn_share")),
        ("mask", c_int64),
    )


class _MaskLabeler(Labeler):
    """Chooses some of a block's tokens as targets, and hides most of those in the input."""

    def __init__(self, objective: MaskedLM, tokenizer: TokenizerAdapter, config: BlockConfig) -> None:
        if tokenizer.mask is None:
            add = tokenizer.how_to_add("'<mask>'", "Add one: add_special_tokens({'mask_token': '<mask>'})")
            raise ValueError(f"The tokenizer has no mask token. {add}.")
        super().__init__(config, head_size=len(tokenizer.prefix))
        self._objective, self._mask = objective, tokenizer.mask
        self.target_share = objective.probability
        self._is_ordinary = tokenizer.is_ordinary
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        if objective.whole_word:
            self.columns.add("word_starts")

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        objective, ids, labels = self._objective, columns["ids"], empty(columns["ids"].shape, np.int64)
        counts = np.rint(columns["filled"] * objective.probability).astype(np.int64).clip(1, objective.max_predictions)
        if objective.whole_word or not self._mask_in_c(ids, labels, key, numbers, counts):
            step = max(1, _TOKENS_AT_A_TIME // self.config.block_size)
            for start in range(0, len(ids), step):
                rows = slice(start, start + step)
                own = {name: column[rows] for name, column in columns.items()}
                counts[rows] = self._mask_in_place(ids[rows], labels[rows], own, key, numbers[rows], counts[rows])
        return {"input_ids": ids, "labels": labels, **self.hide_padding(columns)}, counts

    def _mask_in_c(self, ids: Array, labels: Array, key: int, numbers: Array, counts: Array) -> bool:
        """As `_mask_in_place`, but it leaves its result in `counts`. False if it was not compiled."""
        kinds = POINTER(_Masking), *[c_void_p] * 5, c_size_t, c_size_t
        if not (mask_tokens := compiled.function("mask_tokens", None, *kinds)):
            return False
        objective, tables = self._objective, (self._is_ordinary, self._ordinary_ids)
        masking = _Masking(
            *(table.ctypes.data for table in tables),
            *map(len, tables),
            *(key, key_of(key, "fate"), key_of(key, "drawn")),
            int(min(0.99, _SPARE * objective.probability) * 2.0**64),
            *(objective.mask_share, objective.mask_share + objective.random_share, self._mask),
        )
        assert ids.dtype == np.int64 and ids.flags.c_contiguous
        arrays = ids, labels, numbers.astype(np.int64), counts, np.empty((3, self.config.block_size), np.uint64)
        mask_tokens(masking, *(array.ctypes.data for array in arrays), *ids.shape)
        return True

    def _mask_in_place(
        self, ids: Array, labels: Array, columns: Columns, key: int, numbers: Array, counts: Array
    ) -> Array:
        """Gives the number of targets in each block, of which `counts` are wanted."""
        objective, width = self._objective, self.config.block_size
        ranks = hashes_of_runs(key, numbers * width, width)
        maskable = self._is_ordinary.take(ids, mode="clip")  # padding and the frame are special
        if objective.whole_word:
            chosen = choose_words(ranks, maskable, columns["word_starts"], counts, objective.max_predictions)
        else:
            chosen = choose_tokens(ranks, maskable, counts)

        at = np.flatnonzero(chosen)
        targets = np.diff(np.searchsorted(at, np.arange(len(ids) + 1) * width))
        places, inputs = at + np.repeat((numbers - np.arange(len(ids))) * width, targets), ids.take(at)
        labels.fill(IGNORED)
        labels.ravel()[at] = inputs
        fate = uniform(key_of(key, "fate"), places)
        unmasked = np.flatnonzero(fate >= objective.mask_share)
        is_drawn = fate.take(unmasked) < objective.mask_share + objective.random_share
        drawn = self._ordinary_ids.take(below(key_of(key, "drawn"), places.take(unmasked), len(self._ordinary_ids)))
        ids.ravel()[at] = self._mask
        ids.ravel()[at.take(unmasked)] = np.where(is_drawn, drawn, inputs.take(unmasked))
        return targets


@dataclass(frozen=True)
class SentencePairs(MaskedLM):
    """BERT's two tasks: masked tokens, and whether the second part of a block follows the first.

    A batch also has `token_type_ids`, and `next_sentence_label`, which is 1 for a random second part. A pair that is
    too long is shortened, which `stats.dropped_tokens` counts. This differs from BERT's `create_pretraining_data.py` in
    four ways:

    - A random part comes from the documents of the same source that are in memory.
    - A replacement is never a special token.
    - Every epoch draws new pairs.
    - Prose has many lone sentences, such as headings, which always get a random part. The others get one less often, so
      that half of all pairs are random. A long document of prose also draws a new length for every 64 sentences.

    Args:
        sentences: A function from a document to its sentences. By default, a sentence ends at a full stop, a question
            mark or an exclamation mark, but not after a common abbreviation. It also ends with its line, unless the
            text is wrapped at a fixed width.
        short_probability: How often a document's pairs aim at a random, shorter length.
        random_next_probability: How often the second segment comes from another document, given a choice.
        probability: As for `MaskedLM`.
        whole_word: As for `MaskedLM`.
        mask_share: As for `MaskedLM`.
        random_share: As for `MaskedLM`.
        max_predictions: As for `MaskedLM`.
    """

    _: KW_ONLY
    sentences: Callable[[str], Iterable[str]] | None = None
    short_probability: float = 0.1
    random_next_probability: float = 0.5
    name: ClassVar[str] = "mlm-nsp"
    saved_options: ClassVar[tuple[str, ...]] = (
        *MaskedLM.saved_options,
        "sentences",
        "short_probability",
        "random_next_probability",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, SentencePairs, short_probability=SHARE, random_next_probability=SHARE)

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        if config.packing != "concat" or config.isolate:
            raise ValueError("Sentence pairs fill their blocks themselves: leave out packing= and isolate=.")
        labeler = _PairLabeler(self, tokenizer, config)
        special = frame(tokenizer, separates=False)
        packer = PairPacker(config.block_size, special, self.short_probability, self.random_next_probability)
        processor = Sentences(self.sentences, keeps_offsets="offsets" in config.extras)
        return Stages(self._with_words(processor, tokenizer), packer, labeler)


class _PairLabeler(_MaskLabeler):
    """Masks tokens, and also says where the second segment lies and whether it is a random one."""

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        fields, targets = super().label(columns, key, numbers)
        is_second = np.arange(self.config.block_size) >= columns.get("second", columns["filled"])[:, None]
        fields["token_type_ids"] = (is_second & ~self.is_padding(columns)).astype(np.int64)
        fields["next_sentence_label"] = columns.get("is_random", np.full(len(targets), IGNORED)).astype(np.int64)
        return fields, targets


def choose_tokens(ranks: Array, maskable: Array, counts: Array) -> Array:
    """`counts[i]` maskable tokens of block i, or all that it has. Each has a random rank, and the lowest ranks win."""
    lowest, most = ranks.copy(), int(counts.max(initial=1))
    lowest.ravel()[np.flatnonzero(~maskable)] = _NEVER
    lowest.partition(most - 1, axis=1)
    fewer = np.flatnonzero(counts < most)
    lowest[fewer, :most] = np.sort(lowest[fewer, :most], axis=1)
    chosen: Array = maskable & (ranks <= lowest[np.arange(len(counts)), counts - 1][:, None])
    return chosen


def choose_words(ranks: Array, maskable: Array, word_starts: Array, counts: Array, limit: int | None) -> Array:
    """Whole words, up to `counts[i]` tokens in block i. As in BERT, a word that would pass that is skipped.

    Where every word would, the shortest is taken, so that the block has a target; only `limit` cuts a word.
    """
    blocks, width = ranks.shape
    is_first = word_starts.copy()
    is_first[:, 0] = True
    # Words are runs of these places, so the pieces on both sides of an unknown token stay together.
    places = np.flatnonzero(maskable)
    words = np.cumsum(is_first, dtype=np.int32).take(places)
    starts = np.flatnonzero(np.append(True, words[1:] != words[:-1])[: len(words)])
    firsts = places.take(starts)
    sizes, word_ranks = np.diff(starts, append=len(places)), ranks.take(firsts)
    block_of = np.repeat(np.arange(blocks), np.diff(np.searchsorted(firsts, np.arange(blocks + 1) * width)))

    taken, room = np.zeros(len(starts), bool), counts.copy()
    # Sorting takes most of the time, and the words of low rank fill nearly every block. So those have a round first.
    is_low = word_ranks < np.uint64(min(0.99, _SPARE * counts.max(initial=1) / width) * 2.0**64)
    for is_first_round in (True, False):
        waiting = np.flatnonzero(is_low if is_first_round else ~is_low & (room > 0).take(block_of))
        waiting = waiting[np.argsort(word_ranks[waiting])]
        waiting = waiting[np.argsort(block_of[waiting].astype(np.min_scalar_type(blocks)), kind="stable")]
        while len(waiting := waiting[sizes[waiting] <= room[block_of[waiting]]]):
            own_sizes, owners = sizes[waiting], block_of[waiting]
            totals = np.cumsum(own_sizes)
            totals -= np.append(0, totals)[np.searchsorted(owners, np.arange(blocks))][owners]
            fits = totals <= room[owners]
            taken[waiting[fits]] = True
            room -= np.bincount(owners[fits], own_sizes[fits], blocks).astype(np.int64)
            waiting = waiting[~fits]

    if (is_empty := room == counts).any():
        spare = np.flatnonzero(is_empty[block_of])
        spare = spare[np.lexsort((word_ranks[spare], sizes[spare], block_of[spare]))]
        taken[spare[np.unique(block_of[spare], return_index=True)[1]]] = True
    at = np.flatnonzero(taken)
    chosen = np.zeros(ranks.size, bool)
    chosen[places[run_indices(starts[at], np.minimum(sizes[at], limit or width))]] = True
    return chosen.reshape(ranks.shape)
