"""The loss on held-out data: for each source, and in bits per byte."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from ..blocks.objectives.base import EXTRAS
from ..dataset import PackedDataset
from ..errors import DataError
from ..loader import PackedLoader
from ..runtime.cluster import has_group
from ..tokenization.encoded import IGNORED


def evaluate(model: Callable[..., Any], dataset: PackedDataset, batch_size: int = 8) -> dict[str, float]:
    """The `loss` and `bits_per_byte` of one pass, and for a mixture the same for each source, such as `web_loss`.

    `model` takes a batch's inputs as keyword arguments, and gives logits or an output that has them. Every source
    counts in full, whatever its weight. Call this on every rank.
    """
    if not dataset.spec.is_finite:
        raise ValueError("An evaluation set with epochs=None would never end.")
    modes = {module: module.training for module in model.modules()} if isinstance(model, torch.nn.Module) else {}
    device = next((weight.device for module in modes for weight in module.parameters()), torch.device("cpu"))
    meter = LossMeter(dataset)
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), PackedLoader(meter.dataset, batch_size, device=device, evaluation=True) as loader:
            for batch in loader.with_guarded_loss():
                # An encoder-decoder model makes its decoder's inputs from the labels.
                unwanted = {*EXTRAS, *(("labels", "shift_labels") if meter.labeler.keeps_places else ())}
                inputs = {name: value for name, value in batch.items() if name not in unwanted}
                if not meter.add(batch, model(**inputs)):
                    raise TypeError(
                        "evaluate needs batches with labels, and a model that gives logits for each of them."
                    )
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    totals = meter.totals.to(device, torch.float64 if device.type != "mps" else torch.float32)
    if has_group() and dataset.ranks.world_size > 1:
        dist.all_reduce(totals)
    if not (results := meter.results(totals)):
        raise nothing_to_measure()
    return results


def nothing_to_measure() -> DataError:
    return DataError(
        "The evaluation set has no token to predict, so it has no loss. If it comes from split(), hold out more. "
        "Otherwise, check that it has text which is trained on, and that too_long='drop' does not drop it all."
    )


class LossMeter:
    """Sums the loss of each target, by its source. Its `dataset` has all of each source, with `source_ids`."""

    def __init__(self, dataset: PackedDataset) -> None:
        spec = (dataset := dataset.evenly()).spec
        self.labeler, self._token_bytes = spec.stages.labeler, torch.from_numpy(spec.tokenizer.token_bytes)
        self._names = {
            each.index: each.name for each in spec.active if len(spec.active) > 1 and self.labeler.keeps_places
        }
        self.dataset = dataset.with_extra("source_ids") if self._names else dataset
        # For each source: the loss and the count of its targets, and the loss and the bytes of those that are text.
        self.totals = torch.zeros(1 + max(self._names, default=0), 4, dtype=torch.float64)

    def add(self, batch: Mapping[str, Any], output: Any) -> bool:
        """False if the output has no logits for these labels."""
        logits = (
            output.get("logits", output.get("prediction_logits"))
            if isinstance(output, Mapping)
            else getattr(output, "logits", output)
        )
        labels = batch.get("labels", batch.get("shift_labels"))
        if not (torch.is_tensor(logits) and labels is not None and logits.shape[:-1] == labels.shape):
            return False
        owners = batch["source_ids"] if self._names else torch.zeros_like(labels)
        if self.labeler.predicts_next:
            owners = torch.cat([owners[:, 1:], owners[:, -1:]], 1)
            if "labels" in batch:
                logits, labels, owners = logits[:, :-1], labels[:, 1:], owners[:, :-1]
        for row, own, sources in zip(logits, labels.to(logits.device), owners.cpu(), strict=True):  # to spare memory
            is_target = own != IGNORED
            losses = cross_entropy(row[is_target].float(), own[is_target], reduction="none").cpu().double()
            sizes = self._token_bytes[own[is_target].cpu()]
            values = torch.stack([losses, torch.ones_like(losses), losses * (sizes > 0), sizes.double()], 1)
            self.totals.index_add_(0, sources[is_target.cpu()].clamp(min=0), values)
        return True

    def results(self, totals: torch.Tensor) -> dict[str, float]:
        """From `totals`, summed over the ranks."""
        found = {}
        for prefix, own in [("", totals.sum(0)), *((f"{name}_", totals[index]) for index, name in self._names.items())]:
            loss, targets, loss_of_text, size = own.tolist()
            if targets:
                found[f"{prefix}loss"] = loss / targets
            if size and self.labeler.predicts_next:
                found[f"{prefix}bits_per_byte"] = loss_of_text / math.log(2) / size
        return found
