"""Answers to what people try first, because other datasets and loaders allow it."""

import inspect
from functools import wraps
from typing import Any, ClassVar, cast

from .checks import Function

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


class FixedSettings:
    """Refuses an assignment that nothing would read, such as `loader.block_size = 512`.

    A user's subclass, or a framework, may keep other values of its own on an object that is not `_is_closed`.
    """

    _settable: ClassVar[tuple[str, ...]] = ()
    _is_closed: ClassVar[bool] = True
    _made_from: ClassVar[tuple[type, ...]] = ()  # further classes whose arguments count as its settings

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or name in self._settable or callable(getattr(type(self), name, None))):
            ours = [kind for kind in type(self).__mro__ if FixedSettings in kind.__bases__]
            for kind in (*ours, *self._made_from):
                if name in inspect.signature(kind).parameters:
                    raise AttributeError(
                        f"Setting {name} on a {type(self).__name__} would have no effect. Make a new {kind.__name__} "
                        f"with {name}=, and load the old state into it if a run is to go on."
                    )
            if self._is_closed and type(self) in ours:
                raise AttributeError(f"A {type(self).__name__} has no setting {name!r} that you can change.")
        super().__setattr__(name, value)


def refuse_loader_options(options: dict[str, Any]) -> None:
    for name in options:
        raise TypeError(f"PackedLoader has no argument {name}=. {_LOADER_OPTIONS.get(name, '')}".strip())


def explains_second_name(from_hub: Function) -> Function:
    """It is never guessed at: in `load_dataset` it means the subset, and in `Source` the source."""

    @wraps(from_hub)
    def checking(cls: type, *given: Any, **named: Any) -> Any:
        if given and "name" in named:
            raise TypeError(
                f"In from_hub, name is the dataset's, which is already {given[0]!r}. To name the source, pass "
                f"source_name={named['name']!r}. To choose a subset of the dataset, pass config={named['name']!r}."
            )
        return from_hub(cls, *given, **named)

    return cast(Function, checking)
