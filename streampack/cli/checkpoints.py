"""Finding the data's state in a checkpoint. No code in the checkpoint is ever run."""

import io
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import StateError
from ..state.codec import BATCH_FILE, KEYS, STATE_FILE


def read_state(path: Path) -> dict[str, Any]:
    try:
        saved = (
            _read_distributed(path)
            if (path / ".metadata").exists()
            else _read_file(path / STATE_FILE if path.is_dir() else path)
        )
    except OSError:
        raise
    except Exception as error:  # torch and pickle raise many kinds
        raise StateError(f"{path} is neither JSON nor a checkpoint that loads with weights_only=True.") from error
    states = list(_states_in(saved))
    if len(states) != 1:
        raise StateError(f"{path} holds {len(states)} streampack states. Save the one to show as JSON.")
    return states[0]


def batch_sizes(path: Path) -> dict[int, int]:
    """The blocks in a step, from each step on at which that changed. PackedTrainer notes them beside the state."""
    return dict(json.loads((path / BATCH_FILE).read_text())["sizes"]) if (path / BATCH_FILE).is_file() else {}


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        is_torch = file.read(2) == b"PK"
    return torch.load(path, "cpu", weights_only=True, mmap=True) if is_torch else json.loads(path.read_bytes())


def _states_in(saved: Any) -> Iterator[dict[str, Any]]:
    if isinstance(saved, Mapping) and "bookmarks" in saved:
        yield dict(saved)
    elif isinstance(saved, Mapping | list | tuple):
        for inner in saved.values() if isinstance(saved, Mapping) else saved:
            yield from _states_in(inner)


class _Inert:
    """Stands in for every class and function that a pickle names."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """torch.distributed.checkpoint keeps its index as a pickle, and would run whatever that names."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def _read_distributed(folder: Path) -> list[dict[str, Any]]:
    index = _InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
    places = {key.fqn: place for key, place in index.storage_data.items()}
    states = []
    for prefix in (name.removesuffix("bookmarks") for name in places if name.rpartition(".")[2] == "bookmarks"):
        state: dict[str, Any] = {"settings": {}, "sources": {}}
        for name, place in places.items():
            outer, _, inner = name.removeprefix(prefix).partition(".")
            if name.startswith(prefix) and outer in KEYS:
                with (folder / Path(place.relative_path).name).open("rb") as file:
                    file.seek(place.offset)
                    value = torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
                (state[outer] if inner else state)[inner or outer] = value
        states.append(state)
    return states
