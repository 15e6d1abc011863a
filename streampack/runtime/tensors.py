"""From blocks to what a model takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from .._util.arrays import Array, Columns
from .._util.checks import check
from ..blocks.objectives.base import BlockConfig, Labeler
from ..errors import warn_once
from ..tokenization.encoded import IGNORED

_GROWTH = 4


class Constant(int):
    """A number that holds for a whole batch. A loop can move it like a tensor, and a DataLoader leaves it as it is.

    A real tensor would make the CPU wait for the GPU, and `torch.compile` cannot branch on one.
    """

    def to(self, *arguments: Any, **options: Any) -> "Constant":
        return self

    cuda = cpu = pin_memory = clone = detach = contiguous = to


default_collate_fn_map[Constant] = lambda batch, **_: batch[0]  # torch's documented way to extend `default_collate`


def to_batches(
    fields: Columns, count: int, labeler: Labeler, mask_dtype: torch.dtype, is_single: bool = False
) -> list[dict[str, Any]]:
    """So many batches of tensors, from equal parts of the rows. A single block loses its batch dimension."""
    size, config, named = len(next(iter(fields.values()))) // count, labeler.config, fields.items()
    parts: list[Any] = [(at, ...) if is_single else slice(at * size, (at + 1) * size) for at in range(count)]
    batches = [{name: torch.from_numpy(values[rows]) for name, values in named} for rows in parts]
    if config.isolate:
        starts = (fields["position_ids"] == config.first_position).reshape(count, size, -1)
        for batch, is_start in zip(batches, starts, strict=True):
            batch |= _isolation(is_start, labeler, mask_dtype, is_single)
    return batches


def _isolation(is_start: Array, labeler: Labeler, mask_dtype: torch.dtype, is_single: bool) -> dict[str, Any]:
    """What a batch has beside its `position_ids`, in the form that was asked for."""
    config, fields = labeler.config, dict[str, Any]()
    if config.isolate == "mask":
        mask = _attention_mask(is_start, labeler.is_causal, mask_dtype)
        fields["attention_mask"] = mask[0] if is_single else mask
    elif config.isolate == "flash":
        fields["cu_seq_lens_q"] = fields["cu_seq_lens_k"] = torch.from_numpy(_edges(is_start, config))
        fields["max_length_q"] = fields["max_length_k"] = config.block_size  # the kernels need only a bound
    elif config.isolate == "flex":
        from .flex import DocumentMask

        fields["attention_mask"] = DocumentMask.of(np.cumsum(is_start, axis=1, dtype=np.int32), labeler.is_causal)
    if config.isolate in ("positions", "flash") and labeler.is_causal:
        fields["use_cache"] = Constant(False)  # with a cache, transformers does not look for documents in the positions
    return fields


def _edges(is_start: Array, config: BlockConfig) -> Array:
    """Where each document starts in the flattened batch, and then its end, again and again up to a fixed length.

    The kernels take those repeats for empty documents. Each costs them a little memory, so there is not one a token.
    """
    starts, each = np.flatnonzero(is_start), config.max_documents or 8 + config.block_size // 64
    room = usual = min(each, config.block_size) * len(is_start)
    while room < len(starts):
        room = min(_GROWTH * room, is_start.size)  # few lengths, so that torch.compile never gives up
    if room > usual:
        warn_once(
            f"a batch has {len(starts):,} documents, and its cu_seq_lens have room for {usual:,}. They are made "
            "longer, so the documents stay apart, but a compiled model compiles once more. To avoid that, pass "
            f"max_documents={-(-room // len(is_start))} to the PackedDataset.",
            topic=f"room for {room} documents",
        )
    return np.append(starts, np.full(room + 1 - len(starts), is_start.size)).astype(np.int32)


def _attention_mask(is_start: Array, is_causal: bool, dtype: torch.dtype) -> torch.Tensor:
    """Additive, since eager attention misreads a boolean one."""
    documents = np.cumsum(is_start, axis=1, dtype=np.int32)
    is_seen = documents[:, None, :, None] == documents[:, None, None, :]
    if is_causal:  # transformers uses a 4D mask as it is
        is_seen &= np.tri(is_start.shape[1], dtype=bool)
    # NumPy has no bfloat16, so it fills in the bits. torch would start its own threads for a tensor of this size.
    lowest = torch.tensor([torch.finfo(dtype).min], dtype=dtype, device="cpu")
    bits = lowest.view(torch.uint8).numpy().view(f"i{dtype.itemsize}")
    return torch.from_numpy(~is_seen * bits).view(dtype)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Mapping[str, Any]) -> dict[str, Any]:
    """Also those inside the mask of isolate="flex"."""
    return {
        name: change(own) if isinstance(own, torch.Tensor) else own.map(change) if is_flex_mask(own) else own
        for name, own in batch.items()
    }


def is_flex_mask(value: Any) -> bool:
    return type(value).__name__ == "DocumentMask"


def on_tensor(function: Callable[[torch.Tensor, int], Mapping[str, Any]], ids: Array, seed: int) -> Mapping[str, Any]:
    """A user's objective takes a tensor. The code that calls it knows only NumPy."""
    return function(torch.from_numpy(ids), seed)


def cast_mask(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask in another type. A plain cast would turn its lowest number into minus infinity."""
    return mask if mask.dtype == dtype else (mask != 0).to(dtype) * torch.finfo(dtype).min + 0.0


def targets_in(batch: Mapping[str, Any]) -> torch.Tensor:
    count: torch.Tensor = (batch["shift_labels" if "shift_labels" in batch else "labels"] != IGNORED).sum()
    return count


def guard_loss(loss: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """The loss, or zero if the batch has no target.

    The loader's batches always have one, so you need this only if you take labels off yourself. Unlike `nan_to_num`, it
    leaves a real NaN visible. It keeps the graph, so the rank still takes part in the backward pass.

    Args:
        loss: What the model gave for the batch.
        batch: The batch, with your labels.
    """
    if not torch.compiler.is_compiling():  # which could not trace the checks
        check("loss", loss, torch.Tensor)
        check("batch", batch, Mapping[Any, Any])
    is_target = batch["shift_labels" if "shift_labels" in batch else "labels"].to(loss.device) != IGNORED
    # A label in position 0 alone is a target only if the model does not shift, and then the loss is a number.
    has_target = is_target[..., 1:].any() | (is_target.any() & ~loss.isnan())
    return torch.where(has_target, loss, 0.0)
