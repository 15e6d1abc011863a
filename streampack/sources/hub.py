"""Which files a dataset on the Hugging Face Hub consists of. Nothing here touches the Hub's cache on disk."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import DataError
from ..storage.base import File
from ..storage.retries import Retries
from .source import HubDataset

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def resolve(
    dataset: HubDataset, revision: str | None, options: Mapping[str, Any], retry_seconds: float
) -> tuple[str, list[str], bool]:
    """The commit, the hf:// patterns of the dataset's files, and whether they are those of the split alone."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
    info = Retries(f"the Hub dataset {dataset.name}", retry_seconds).attempt(
        lambda: api.dataset_info(dataset.name, revision=revision, timeout=min(30.0, retry_seconds))
    )
    config = _choose_config(dataset, (info.card_data.get("configs") if info.card_data else None) or [])
    root = "/".join(filter(None, [f"hf://datasets/{dataset.name}@{info.sha}", config.get("data_dir")]))
    if "data_files" not in config:
        return str(info.sha), [root], False
    entries = _as_list(config["data_files"])
    splits = {"train": entries}
    if isinstance(entries[0], dict):
        splits = {entry["split"]: _as_list(entry["path"]) for entry in entries}
    if dataset.split not in splits:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(splits)}.")
    return str(info.sha), [f"{root}/{path.removeprefix('./')}" for path in splits[dataset.split]], True


def files_of_split(dataset: HubDataset, commit: str, files: list[File]) -> list[File]:
    """Where the card lists no files, their names tell the split; if none does, all are for training."""

    def named(split: str) -> list[File]:
        word = re.compile(rf"[/\-._ 0-9]({_SPLIT_WORDS.get(split, re.escape(split))})[/\-._ 0-9]")
        return [file for file in files if word.search(file.label.partition(commit)[2])]

    present = [split for split in _SPLIT_WORDS if named(split)] or ["train"]
    chosen = named(dataset.split) or (files if present == [dataset.split] else [])
    if not chosen:
        raise DataError(f"{dataset.name} has no split {dataset.split!r}. It has: {', '.join(present)}.")
    return chosen


def _choose_config(dataset: HubDataset, configs: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {config["config_name"]: config for config in configs} or {"default": {}}
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    name = dataset.config or next(iter(defaults or (by_name if len(by_name) == 1 else [])), None)
    if name not in by_name:
        problem = f"has no config {name!r}" if name else "needs a config"
        raise DataError(f"{dataset.name} {problem}. Choose one of: {', '.join(by_name)}.")
    return by_name[name]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
