"""Span corruption, as T5 was trained with (arxiv.org/abs/1910.10683)."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import ClassVar

import numpy as np

from ..._util.arrays import Array, Columns
from ..._util.checks import Between, check_fields
from ..._util.randomness import hashes, key_of
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.text import PlainText
from ..packing.packers import PACKERS
from .base import BlockConfig, Labeler, Objective, Stages, around_documents
from .masked import choose_tokens

_KEPT, _NOISE, _PADDING = range(3)


@dataclass(frozen=True)
class SpanCorruption(Objective):
    """T5's task: spans of the text are replaced by the tokens `<extra_id_0>` and so on, and `labels` lists the spans.

    `block_size` is the length of the input. The original puts nothing between documents, which `separator=False` gives.
    `isolate` and `extras` cannot be used, since the tokens move.

    Args:
        noise_density: The share of the text's tokens that lie in those spans.
        mean_span_length: The mean length of a span, in tokens.
    """

    noise_density: float = 0.15
    mean_span_length: float = 3.0
    name: ClassVar[str] = "t5"
    saved_options: ClassVar[tuple[str, ...]] = ("noise_density", "mean_span_length")

    def __post_init__(self) -> None:
        # A block takes 1 / (1 - noise_density) times its size in text.
        check_fields(self, SpanCorruption, noise_density=Between(0, 0.99, is_above=True), mean_span_length=Between(1))

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        if config.isolate or config.extras:
            raise ValueError("Span corruption moves the tokens of a block about, so leave out isolate= and extras=.")
        if config.block_size < 3:
            raise ValueError(f"block_size={config.block_size} leaves no room for a token, a sentinel and the EOS")
        special, size = around_documents(tokenizer), self._text_size(config.block_size)
        labeler = _SpanLabeler(self, tokenizer, config, size, special.pad)
        return Stages(PlainText(), PACKERS[config.packing](size, special), labeler)

    def counts(self, sizes: Array) -> tuple[Array, Array]:
        """The tokens of noise, and their spans, in texts of these sizes. A single token gets none."""
        noise = np.minimum(np.maximum(np.rint(sizes * self.noise_density), 1), np.maximum(sizes - 1, 0)).astype(
            np.int64
        )
        spans = np.maximum(np.rint(noise / self.mean_span_length), 1).astype(np.int64)
        return noise, np.minimum(spans, np.minimum(noise, sizes - noise))

    def _text_size(self, input_size: int) -> int:
        """The most tokens of text whose input fits."""
        sizes = np.arange(2, int(input_size / (1 - self.noise_density)) + 2)
        noise, spans = self.counts(sizes)
        at = np.flatnonzero(sizes - noise + spans + 1 <= input_size)[-1]
        return int(sizes[at]) - bool(self.noise_density == 0.5 and 2 * noise[at] > sizes[at])  # as the original does


class _SpanLabeler(Labeler):
    """Every way to place the spans is equally likely. A text starts with kept tokens, and ends with noise."""

    keeps_places = False

    def __init__(
        self, objective: SpanCorruption, tokenizer: TokenizerAdapter, config: BlockConfig, size: int, pad: int
    ) -> None:
        super().__init__(config)
        ids = {token: id for id, token in enumerate(tokenizer.tokens) if token.startswith("<extra_id_")}
        sentinels = [ids[name] for name in takewhile(ids.__contains__, (f"<extra_id_{n}>" for n in count()))]
        noise, spans = (int(counts[0]) for counts in objective.counts(np.array([size])))
        if len(sentinels) < spans or tokenizer.eos is None:
            names = f"[f'<extra_id_{{n}}>' for n in range({spans})]"
            add = tokenizer.how_to_add(names, f"Add more with tokenizer.add_tokens({names}, special_tokens=True)")
            raise ValueError(
                f"Span corruption at block_size={config.block_size} needs an EOS token and {spans} sentinels, and the "
                f"tokenizer has {len(sentinels)} sentinels. {add}, and give the model as many embeddings as it then "
                "has tokens."
            )
        self._objective, self._sentinels, self._eos, self._pad = objective, np.array(sentinels), tokenizer.eos, pad
        self._target_size = noise + spans + 1
        self.target_share = self._target_size / size

    def input_sizes(self, filled: Array) -> Array:
        noise, spans = self._objective.counts(filled)
        return np.asarray(filled - noise + spans + (filled > 0))

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        ids, filled = columns["ids"], columns["filled"]
        noise, spans = self._objective.counts(filled)
        kinds = self._kinds(filled, noise, spans, key, numbers, ids.shape[1])
        is_kept, is_noise = kinds == _KEPT, kinds == _NOISE
        is_first = np.diff(kinds, axis=1, prepend=_PADDING) != 0
        starts_kept = is_first & is_kept & (spans > 0)[:, None]
        sentinels = self._sentinels[np.maximum(np.cumsum(starts_kept, axis=1, dtype=np.int32) - 1, 0)]
        inputs = np.where(is_noise, sentinels, ids)[is_kept | (is_first & is_noise)]
        targets = np.where(is_kept, sentinels, ids)[is_noise | starts_kept]
        has_text = filled > 0
        input_ids = self._rows(inputs, filled - noise + spans, has_text, self.config.block_size, self._pad)
        labels = self._rows(targets, noise + spans, has_text, self._target_size, IGNORED)
        # Filler sees its first position too, since attention over nothing can be NaN.
        attention_mask = (np.arange(self.config.block_size) <= (filled - noise + spans)[:, None]).astype(np.int64)
        return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}, noise + spans + has_text

    def _kinds(self, filled: Array, noise: Array, spans: Array, key: int, numbers: Array, width: int) -> Array:
        runs = np.maximum(spans, 1)
        lengths = np.zeros((runs.sum(), 3), np.int64)  # a run of each kind, in turn
        for kind, totals in ((_KEPT, filled - noise), (_NOISE, noise)):
            places = np.arange(totals.max(initial=1))
            ranks = hashes(key_of(key, kind), numbers[:, None] * width + places)
            ranks[:, 0] = 0  # the first run starts at the start
            rows, starts = np.nonzero(choose_tokens(ranks, places < np.maximum(totals, 1)[:, None], runs))
            ends = np.append(starts[1:], 0)
            lengths[:, kind] = np.where(ends > 0, ends, totals[rows]) - starts
        lengths[np.cumsum(runs) - 1, _PADDING] = width - filled
        return np.repeat(np.tile(np.arange(3, dtype=np.int8), len(lengths)), lengths.ravel()).reshape(-1, width)

    def _rows(self, tokens: Array, sizes: Array, has_text: Array, width: int, pad: int) -> Array:
        rows = np.full((len(sizes), width), pad, np.int64)
        rows[np.arange(width) < sizes[:, None]] = tokens
        rows[has_text, sizes[has_text]] = self._eos
        return rows
