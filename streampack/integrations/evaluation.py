"""The loss on held-out data: for each source, and in bits per byte."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import cross_entropy, pad

from .._util.checks import checked
from ..blocks.objectives import MaskedLM, SentencePairs
from ..blocks.objectives.base import EXTRAS
from ..dataset import PackedDataset
from ..errors import DataError
from ..loader import PackedLoader
from ..runtime.cluster import has_group
from ..runtime.context_parallel import ContextPart
from ..runtime.replicas import replicas_in
from ..runtime.tensors import map_tensors
from ..tokenization.encoded import IGNORED

_ABOUT_TARGETS = ("labels", "shift_labels", "target_count", "num_items_in_batch")


@checked()
def evaluate(
    model: Callable[..., Any],
    dataset: PackedDataset,
    batch_size: int = 8,
    *,
    max_batches: int | None = None,
    mesh: DeviceMesh | None = None,
) -> dict[str, float]:
    """The `loss` and `bits_per_byte` of one pass, and for a mixture the same for each source, such as `web_loss`.

    A masked objective gives `masked_accuracy` in place of the bits, and sentence pairs add `next_sentence_accuracy`.
    Every source counts in full, whatever its weight. Call this on every rank.

    The loss is the mean over all targets, and leaves out BERT's loss for sentence pairs. Bits per byte is the summed
    loss in bits, divided by the UTF-8 bytes that the targets stand for, with special tokens left out of both. For T5,
    evaluate each dataset of `by_source()` to get the loss of each source.

    Args:
        model: It takes a batch's inputs as keyword arguments, and gives logits or an output that has them.
        dataset: What to measure on.
        batch_size: Blocks in this rank's batch.
        max_batches: Stop after so many batches on each rank, which the sources share equally. They come from the
            start of the text, and are the same in every call. For a quick score from all of it, hold out less instead.
        mesh: As for a `PackedLoader`.
    """
    if not (dataset.spec.is_finite or max_batches):
        raise ValueError("An evaluation set with epochs=None would never end. Leave that out, or pass max_batches=.")
    modes = {module: module.training for module in model.modules()} if isinstance(model, torch.nn.Module) else {}
    device = next((weight.device for module in modes for weight in module.parameters()), torch.device("cpu"))
    replicas = None if mesh is None else replicas_in(mesh)
    meter = LossMeter(dataset, context := replicas.context if replicas else None)
    # The first batches of a mixture that is read in order would all be from its first source.
    is_shared = max_batches and len(dataset.spec.sources) > 1
    parts = list(meter.dataset.by_source().values()) if is_shared else [meter.dataset]
    steps = max_batches and max(1, max_batches // len(parts))
    try:
        for module in modes:
            module.training = False
        for part in parts:
            loader = PackedLoader(part, batch_size, device=device, steps=steps, evaluation=True)
            loader.with_guarded_loss().use_replicas(replicas, gives_whole_blocks=True)
            with torch.no_grad(), loader, loader.context_parallel():
                for batch in loader:
                    _measure(model, batch, meter, context, device)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    totals = meter.totals.to(device, torch.float64 if device.type != "mps" else torch.float32)
    if has_group() and (replicas or loader.world_size > 1):  # a replica's ranks count alike, which leaves each mean
        dist.all_reduce(totals)
    if not (results := meter.results(totals)):
        raise nothing_to_measure()
    return results


def _measure(
    model: Callable[..., Any],
    batch: dict[str, Any],
    meter: "LossMeter",
    context: ContextPart | None,
    device: torch.device,
) -> None:
    # An encoder-decoder model makes its decoder's inputs from the labels.
    unwanted = {*EXTRAS, *(_ABOUT_TARGETS if meter.labeler.keeps_places else ())}
    part = context.cut(context.completed(batch)) if context else batch
    inputs = {name: value for name, value in part.items() if name not in unwanted}
    if not meter.add(batch, model(**map_tensors(lambda tensor: tensor.to(device), inputs))):
        raise TypeError("evaluate needs batches with labels, and a model that gives logits for each of them.")


def nothing_to_measure() -> DataError:
    return DataError(
        "The evaluation set has no token to predict, so it has no loss. If it comes from split(), hold out more. "
        "Otherwise, check that it has text which is trained on, and that too_long='drop' does not drop it all."
    )


class LossMeter:
    """Sums the loss of each target, by its source. Its `dataset` has all of each source, with `source_ids`."""

    def __init__(self, dataset: PackedDataset, context: ContextPart | None) -> None:
        self._context = context
        spec = (dataset := dataset.evenly()).spec
        self.labeler, self._token_bytes = spec.stages.labeler, torch.from_numpy(spec.tokenizer.token_bytes)
        self._names = {
            each.index: each.name for each in spec.active if len(spec.active) > 1 and self.labeler.keeps_places
        }
        self.dataset = dataset.with_extra("source_ids") if self._names else dataset
        # For each source: the loss and the count of its targets, the loss and the bytes of those that are text, the
        # targets that were guessed right, and the sentence pairs with those that were guessed right.
        self.totals = torch.zeros(1 + max(self._names, default=0), 7, dtype=torch.float64)
        self._has_masks = isinstance(spec.objective, MaskedLM | SentencePairs)

    def add(self, batch: Mapping[str, Any], output: Any) -> bool:
        """`batch` has whole blocks. False if the output has no logits for their labels, or for this rank's part."""
        logits = _entry(output, "logits", "prediction_logits") if not torch.is_tensor(output) else output
        labels = batch.get("shift_labels", batch.get("labels"))
        if not torch.is_tensor(logits) or labels is None:
            return False
        owners = batch["source_ids"] if self._names else torch.zeros_like(labels)
        self._add_pairs(_entry(output, "seq_relationship_logits"), batch.get("next_sentence_label"), owners)
        if self.labeler.predicts_next:
            owners = torch.cat([owners[:, 1:], owners[:, -1:]], 1)
            labels = labels if "shift_labels" in batch else pad(labels[:, 1:], (0, 1), value=IGNORED)
        if self._context and logits.shape[:-1] != labels.shape:
            labels, owners = self._context.take(labels), self._context.take(owners)
        if logits.shape[:-1] != labels.shape:
            return False
        for row, own, sources in zip(logits, labels.to(logits.device), owners.cpu(), strict=True):  # to spare memory
            is_target = own != IGNORED
            scores, wanted = row[is_target].float(), own[is_target]
            losses = cross_entropy(scores, wanted, reduction="none").cpu().double()
            sizes = self._token_bytes[wanted.cpu()]
            is_right = (scores.argmax(-1) == wanted).cpu() if self._has_masks else torch.zeros_like(losses)
            values = torch.stack([losses, torch.ones_like(losses), losses * (sizes > 0), sizes, is_right], 1)
            self.totals[:, :5].index_add_(0, sources[is_target.cpu()].clamp(min=0), values)
        return True

    def _add_pairs(self, logits: torch.Tensor | None, labels: torch.Tensor | None, owners: torch.Tensor) -> None:
        if logits is not None and labels is not None:
            values = torch.stack([labels != IGNORED, logits.argmax(-1).to(labels.device) == labels], 1)
            self.totals[:, 5:].index_add_(0, owners.amax(1).clamp(min=0).cpu(), values.cpu().double())

    def results(self, totals: torch.Tensor) -> dict[str, float]:
        """From `totals`, summed over the ranks."""
        found = {}
        for prefix, own in [("", totals.sum(0)), *((f"{name}_", totals[index]) for index, name in self._names.items())]:
            loss, targets, loss_of_text, size, right, pairs, right_pairs = own.tolist()
            if targets:
                found[f"{prefix}loss"] = loss / targets
            if size and self.labeler.predicts_next:
                found[f"{prefix}bits_per_byte"] = loss_of_text / math.log(2) / size
            if targets and self._has_masks:
                found[f"{prefix}masked_accuracy"] = right / targets
            if pairs:
                found[f"{prefix}next_sentence_accuracy"] = right_pairs / pairs
        return found


def _entry(output: Any, *names: str) -> Any:
    found = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((each for each in found if each is not None), None)
