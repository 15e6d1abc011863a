"""Getting a PackedDataset past constructors that would refuse it.

Trainer wants a length unless it has `max_steps`, and TRL's trainers take only objects of `datasets`.
"""

from typing import Any

from transformers import TrainingArguments

from ..dataset import PackedDataset

_DONE_BY_THE_DATASET = {
    "packing": "the PackedDataset packs by itself",
    "padding_free": "pass isolate='flash' to the PackedDataset instead",
    "assistant_only_loss": "pass processor=Chat() to the PackedDataset instead",
    "completion_only_loss": "pass processor=Completion() to the PackedDataset instead",
}


class StandIns:
    """Swaps the datasets among a trainer's arguments, and later swaps them back."""

    def __init__(self, trainer: Any, given: list[Any]) -> None:
        self.is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
        args = next((value for value in given if isinstance(value, TrainingArguments)), None)
        self._are_needed = self.is_trl or args is None or args.max_steps <= 0
        self._real: list[tuple[Any, Any]] = []
        for name, remedy in _DONE_BY_THE_DATASET.items() if self.is_trl else ():
            if getattr(args, name, False):
                raise ValueError(f"{name}=True would have no effect. Leave it out: {remedy}.")

    def swap(self, value: Any) -> Any:
        if not self._are_needed:
            return value
        if isinstance(value, dict) and any(isinstance(one, PackedDataset) for one in value.values()):
            return {name: self.swap(one) for name, one in value.items()}
        if not isinstance(value, PackedDataset):
            return value
        stand_in: Any = [{"input_ids": [0], "labels": [0]}]
        if self.is_trl:
            from datasets import Dataset

            stand_in = Dataset.from_list(stand_in)
        self._real.append((stand_in, value))
        return stand_in

    def real(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self.real(one) for name, one in value.items()}
        return next((real for stand_in, real in self._real if stand_in is value), value)
