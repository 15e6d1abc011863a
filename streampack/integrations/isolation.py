"""Trying a dataset's `isolate` on a model, ahead of training."""

from collections.abc import Callable
from typing import Any

from .._util.checks import check_batch, checked
from ..dataset import PackedDataset
from ..runtime.leaks import fit_masks_to, refuse_leaks


@checked()
def check_isolation(model: Callable[..., Any], dataset: PackedDataset, batch_size: int = 2) -> None:
    """Raise an error if a transformers model, as it is configured, would not heed the dataset's `isolate`.

    A model's first call makes this check by itself, but cannot once the model is compiled or sharded. It runs three
    tiny batches, so under DDP or FSDP every rank must call it.

    Args:
        model: The model to try.
        dataset: A dataset with `isolate`.
        batch_size: The blocks in each of those batches.
    """
    check_batch("batch_size", batch_size, dataset.spec.blocks.block_size)
    fit_masks_to(model, dataset.spec.blocks)
    refuse_leaks(model, dataset.spec.stages.labeler, batch_size)
