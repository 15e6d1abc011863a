"""Trainer's evaluation loss is a mean of the batches' means, which filler and padding bias. This weighs by targets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..dataset import PackedDataset
from ..runtime.context_parallel import ContextPart
from ..runtime.replicas import is_whole_in_evaluation
from ..runtime.tensors import map_tensors, targets_in
from .evaluation import LossMeter

Batch = dict[str, Any]


class WeighedEvaluation:
    """Follows one of Trainer's evaluation loops, which is to read `dataset`."""

    def __init__(
        self, trainer: Any, dataset: PackedDataset, prepare: Callable[..., Batch], context: ContextPart | None
    ) -> None:
        self._trainer, self._prepare, self._context = trainer, prepare, context
        self._meter, self._extras = LossMeter(dataset, context), dataset.spec.blocks.extras
        self.dataset = self._meter.dataset
        self._totals = torch.zeros(2, dtype=torch.float64)  # of the losses, and of their weights
        self._last_call: tuple[Batch, Any] = {}, None  # the model's inputs and its output

    @contextmanager
    def following(self) -> Iterator[None]:
        trainer = self._trainer
        # With this on, a rank's loss is its share of the global one, and not the mean over its own targets.
        averages, trainer.args.average_tokens_across_devices = trainer.args.average_tokens_across_devices, False
        trainer.prediction_step = partial(self._step, trainer.prediction_step)
        try:
            with trainer.model.register_forward_hook(self._note_call, with_kwargs=True):
                yield
        finally:
            del trainer.prediction_step
            trainer.args.average_tokens_across_devices = averages

    def _note_call(self, model: Any, arguments: Any, inputs: Batch, output: Any) -> None:
        self._last_call = inputs, output

    def _step(self, step: Callable[..., Any], model: Any, inputs: Batch, *rest: Any, **more: Any) -> Any:
        owners = {"source_ids": inputs.pop("source_ids")} if "source_ids" in inputs.keys() - self._extras else {}
        inputs = self._prepare(inputs, self.dataset)
        whole = (map_tensors(torch.clone, inputs) if self._context else inputs) | owners  # torch cuts in place
        if self._context and not is_whole_in_evaluation(self._trainer.accelerator):
            inputs = self._context.cut(inputs)
        loss, logits, labels = step(model, inputs, *rest, **more)
        (given, output), self._last_call = self._last_call, ({}, None)
        if loss is not None:
            counted = given if "shift_labels" in given else whole  # a context rank's loss is that of its part
            weight = int(targets_in(counted)) if "labels" in whole else len(next(iter(whole.values())))
            self._totals += torch.tensor([loss.item() * weight, weight], dtype=torch.float64)
        self._meter.add(whole, output)
        return loss, logits, labels

    def results(self) -> dict[str, float]:
        """Over all ranks. It is empty if there was no target."""
        reduce, device = self._trainer.accelerator.reduce, self._trainer.args.device
        (loss, weight), rest = (reduce(own.float().to(device), "sum") for own in (self._totals, self._meter.totals))
        return self._meter.results(rest) | ({"loss": (loss / weight).item()} if weight else {})
