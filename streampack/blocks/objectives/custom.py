"""Blocks for an objective of the user's own: with no labels, or as a function makes them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, Columns
from ..._util.randomness import seeds
from ...errors import StreamPackError
from ...tokenization.adapter import TokenizerAdapter
from ...tokenization.encoded import IGNORED
from ...tokenization.processors.text import PlainText
from ..packing.buffer import SpecialTokens
from ..packing.packers import PACKERS
from .base import BlockConfig, Labeler, Objective, Stages, around_documents
from .masked import frame


@dataclass(frozen=True)
class Tokens(Objective):
    """Blocks with no labels."""

    name: ClassVar[str] = "tokens"
    saved_options: ClassVar[tuple[str, ...]] = ()

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        special = _special_tokens(tokenizer, config)
        return Stages(PlainText(), PACKERS[config.packing](config.block_size, special), _NoLabels(config, special))


@dataclass(frozen=True)
class BlockFunction(Objective):
    """A function from the tokens of one block and a seed to the model's inputs."""

    function: Callable[[Array, int], Mapping[str, Any]]
    name: ClassVar[str] = "function"
    saved_options: ClassVar[tuple[str, ...]] = ()

    def stages(self, tokenizer: TokenizerAdapter, config: BlockConfig) -> Stages:
        if config.isolate in ("mask", "flex"):
            raise ValueError(
                f"isolate={config.isolate!r} cannot know which way your objective looks. Use 'positions' or 'flash'."
            )
        special = _special_tokens(tokenizer, config)
        ordinary = np.resize(np.flatnonzero(tokenizer.is_ordinary), config.block_size)
        labeler = _FunctionLabeler(config, special, self.function, ordinary)
        return Stages(PlainText(), PACKERS[config.packing](config.block_size, special), labeler)


def _special_tokens(tokenizer: TokenizerAdapter, config: BlockConfig) -> SpecialTokens:
    """A tokenizer like BERT's has no EOS, and its blocks get its frame."""
    if tokenizer.eos is None and tokenizer.separator is None and tokenizer.suffix:
        return frame(tokenizer, separates=config.packing == "concat")
    return around_documents(tokenizer)


class _NoLabels(Labeler):
    """Gives the tokens, and marks the padding."""

    def __init__(self, config: BlockConfig, special: SpecialTokens) -> None:
        super().__init__(config, head_size=len(special.head))
        self.is_causal = not special.tail

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        fields = {"input_ids": columns["ids"], **self.hide_padding(columns)}
        return fields, np.zeros_like(columns["filled"])


class _FunctionLabeler(Labeler):
    """The function never sees padding. What it makes of a short block is padded to the shapes of a full one."""

    def __init__(self, config: BlockConfig, special: SpecialTokens, function: Any, full_block: Array) -> None:
        super().__init__(config, head_size=len(special.head))
        self._function, self._full_block, self.is_causal = function, full_block, not special.tail
        self._pads = {"input_ids": special.pad, "decoder_input_ids": special.pad}
        self._of_full_block: Columns | None = None

    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        sizes = columns["filled"].tolist()
        blocks = zip(columns["ids"], sizes, seeds(key, numbers).tolist(), strict=True)
        made = [self._call(ids[:size], seed) if size else {} for ids, size, seed in blocks]
        if self._of_full_block is None:
            is_full = self.config.block_size in sizes
            self._of_full_block = (
                made[sizes.index(self.config.block_size)] if is_full else self._call(self._full_block, 0)
            )
        fields = {
            name: np.full((len(made), *like.shape), IGNORED if "label" in name else self._pads.get(name, 0)).astype(
                np.int64 if "label" in name and like.dtype.kind in "bu" else like.dtype  # those cannot hold IGNORED
            )
            for name, like in self._of_full_block.items()
        }
        for row, (own, size) in enumerate(zip(made, sizes, strict=True)):
            if size:
                self._check_shapes(own, is_short=size < self.config.block_size)
            elif "attention_mask" in fields:  # attention over nothing can be NaN, and so the filler's gradient
                fields["attention_mask"][row] = 1
            for name, values in own.items():
                place: Any = (row, *map(slice, values.shape))
                fields[name][place] = values
        if self.config.isolate:
            self.hide_padding(columns)
        labels = fields.get("labels", np.zeros((len(made), 0)))
        return fields, np.sum(labels != IGNORED, axis=tuple(range(1, labels.ndim)))

    def _call(self, ids: Array, seed: int) -> Columns:
        made = self._function(ids.astype(np.int64), seed)
        if not (isinstance(made, Mapping) and made):
            raise TypeError(f"The objective function must return a dict of tensors or lists, not {made!r:.60}")
        return {name: _as_array(name, values) for name, values in made.items()}

    def _check_shapes(self, own: Columns, is_short: bool) -> None:
        full, found = (
            {name: values.shape for name, values in each.items()} for each in (self._of_full_block or {}, own)
        )
        fits = found.keys() == full.keys() and all(
            len(found[name]) == len(shape) and all(np.less_equal(found[name], shape)) for name, shape in full.items()
        )
        if not (fits if is_short else found == full):
            raise StreamPackError(
                f"The objective function gave {found} for one block, and {full} for another. Blocks are stacked into "
                f"batches, so give the same keys and shapes for every full block. Pad labels with {IGNORED}."
            )


def _as_array(name: str, values: Any) -> Array:
    with suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(values)).dtype.kind in "biuf":
            return array
    raise TypeError(
        f"The objective function's {name!r} must be whole numbers, booleans or float32 values on the CPU, in rows of "
        f"one length, not {values!r:.60}. Convert to other types, such as bfloat16, in the training loop."
    )
