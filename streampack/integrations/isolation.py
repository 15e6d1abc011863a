"""Finding out whether a model really keeps a block's documents apart."""

from typing import Any

import numpy as np
import torch

from ..blocks.spec import StreamSpec
from ..dataset import PackedDataset
from ..errors import StreamPackError, warn_once
from ..runtime.tensors import to_batch

_FIRST, _SECOND = 12, 4  # a long document before a short one makes a leak large


def check_isolation(model: Any, dataset: PackedDataset, batch_size: int = 2) -> None:
    """Raise if a transformers model, as it is configured, would not honour the dataset's `isolate`.

    It runs three tiny batches, so under DDP or FSDP every rank must call it.
    """
    asked, needed = dataset.mask_dtype or torch.float32, computing_dtype(model)
    if dataset.spec.blocks.isolate == "mask" and asked != needed:
        warn_once(
            f"the attention mask is {asked}, but the model computes in {needed}. Some attention kernels then fail, "
            f"and others give wrong gradients. Pass mask_dtype={needed} to the PackedDataset."
        )
    refuse_leaks(model, dataset.spec, batch_size)


def computing_dtype(model: Any) -> torch.dtype:
    """The type of the model's attention scores, if it were called here."""
    weight: torch.Tensor = next(model.parameters())
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def refuse_leaks(model: Any, spec: StreamSpec, batch_size: int) -> None:
    """The check itself, with a mask of the type that suits the model."""
    blocks = spec.blocks
    if blocks.isolate is None:
        return
    for name, module in model.named_modules():
        is_offset = name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
        if is_offset and blocks.first_position != module.padding_idx + 1:
            raise StreamPackError(
                f"This model counts positions from {module.padding_idx + 1}. "
                f"Pass first_position={module.padding_idx + 1} to the PackedDataset."
            )
    config = getattr(model, "config", None)
    config = config.get_text_config() if config and hasattr(config, "get_text_config") else config
    window = getattr(config, "sliding_window", None) or getattr(config, "local_attention", None)
    slides = window and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if blocks.isolate == "mask" and slides and window < blocks.block_size:  # type: ignore[operator]
        raise StreamPackError(
            "isolate='mask' would replace this model's sliding window with full attention. Use isolate='flash' with "
            "flash attention, isolate='positions' if the model heeds it, or packing='none'."
        )

    usual, after_other, changed = (
        _second_logits(model, spec, batch_size, *start) for start in ((0, 0), (1, 0), (0, 1))
    )
    # Half precision may round differently when a neighbour changes, as in a mixture of experts.
    is_single = next(model.parameters()).dtype == torch.float32 and usual.dtype == torch.float32
    leak, scale = ((other.float() - usual.float()).abs().mean() for other in (after_other, changed))
    if leak > scale * (1e-5 if is_single else 3e-3):
        causes = "config.use_cache is on; " if getattr(config, "use_cache", False) else ""
        raise StreamPackError(
            f"With isolate={blocks.isolate!r}, documents in a block see each other in this model ({causes}attention is "
            f"{getattr(config, '_attn_implementation', 'unknown')!r}). Eager and sdpa attention need 'mask', or "
            "'positions' with use_cache off in the models that heed it; flash attention needs 'flash'."
        )


def _second_logits(model: Any, spec: StreamSpec, batch_size: int, first: int, second: int) -> torch.Tensor:
    words = np.flatnonzero(spec.tokenizer.is_ordinary)
    length = min(_FIRST, spec.blocks.block_size - 1)
    lengths = length, min(_SECOND, spec.blocks.block_size - length)
    ids = np.concatenate(
        [words[(np.arange(n) + 17 * start) % len(words)] for n, start in zip(lengths, (first, second + 2), strict=True)]
    )
    positions = np.concatenate([np.arange(n) for n in lengths]) + spec.blocks.first_position
    rows = min(batch_size, 2), 1  # flash attention reads boundaries from positions only in a batch of one
    fields = {"input_ids": np.tile(ids, rows), "position_ids": np.tile(positions, rows)}
    device = next(model.parameters()).device
    batch = to_batch(fields, spec.stages.labeler, computing_dtype(model))
    batch = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            logits: torch.Tensor = model.eval()(**batch)[0]
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return logits[:, length:]
