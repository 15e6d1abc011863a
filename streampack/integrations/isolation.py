"""Trying a dataset's `isolate` on a model, ahead of training."""

from typing import Any

from ..dataset import PackedDataset
from ..runtime.leaks import fit_masks_to, refuse_leaks


def check_isolation(model: Any, dataset: PackedDataset, batch_size: int = 2) -> None:
    """Raise if a transformers model, as it is configured, would not honour the dataset's `isolate`.

    It runs three tiny batches, so under DDP or FSDP every rank must call it.
    """
    fit_masks_to(model, dataset.spec.blocks)
    refuse_leaks(model, dataset.spec.stages.labeler, batch_size)
