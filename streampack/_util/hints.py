"""Answers to what people try first, because other datasets and loaders allow it."""

from typing import Any

_LOADER_OPTIONS = {
    "shuffle": "The PackedDataset shuffles by itself. To switch that off, pass it shuffle=False.",
    "num_workers": "It reads on threads of its own. For helper processes, pass processes=1.",
    "collate_fn": "Its batches are complete, with labels and padding, so leave the collator out.",
    "sampler": "Each rank gets its own share of the data by itself, so leave the sampler out.",
    "drop_last": "It drops no token. With PackedDataset(..., epochs=None), every batch is a full one.",
}


class _NoLengthError(TypeError, AttributeError):
    """`len` should raise the first, and `hasattr(..., "__len__")` has to meet the second."""


class NoLength:
    """As a class's `__len__`, it says why there is none."""

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        raise _NoLengthError(
            f"A {owner.__name__} has no len(), because the text is only tokenized while you train. dataset.estimate() "
            "gives about the number of blocks. For a progress bar, use tqdm(loader, total=loader.estimate_batches())."
        )


def refuse_loader_options(options: dict[str, Any]) -> None:
    for name in options:
        raise TypeError(f"PackedLoader has no argument {name}=. {_LOADER_OPTIONS.get(name, '')}".strip())
