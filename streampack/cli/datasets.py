"""The dataset that the command line's options describe."""

import argparse
from typing import Any

from ..dataset import PackedDataset
from ..source import Source
from ..tokenization import processors
from ..tokenization.adapter import load_tokenizer

_OF_DATASET = ("block_size", "objective", "packing", "separator", "shuffle", "seed", "buffer_bytes", "engine", "lanes")
_OF_SOURCE = (
    "text",
    "format",
    "sample_by",
    "encoding",
    "quoted",
    "on_error",
    "sequential",
    "max_row_bytes",
    "max_characters",
    "exclude",
    "split",
    "delimiter",
    "field",
    "csv_options",
)


def make_dataset(
    options: argparse.Namespace, settings: dict[str, Any], of_sources: list[dict[str, Any]] | None = None
) -> PackedDataset:
    """`settings` and `of_sources` give what the options leave open. Several of the latter make a mixture."""

    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name, None)) is not None}

    of_sources = of_sources or [{}]
    if len(of_sources) not in (1, len(options.source)):
        raise ValueError(f"A mixture of {len(of_sources)} sources needs as many paths, in the same order.")
    paths = [options.source] if len(of_sources) == 1 else options.source
    chosen: dict[str, Any] = given(_OF_SOURCE) | (
        {"processor": processors.BY_NAME[options.processor]()} if options.processor else {}
    )
    sources = [Source(path, **(own | chosen)) for path, own in zip(paths, of_sources, strict=True)]
    tokenizer = _load(options.tokenizer)
    settings = settings | given(_OF_DATASET)
    if "objective" not in settings and "separator" not in settings and _is_for_masking(tokenizer):
        settings["objective"] = "mlm"
    if getattr(objective := settings.get("objective"), "name", objective) == "t5":
        settings.pop("extras", None)
    return PackedDataset(sources, tokenizer, rank=0, world_size=1, **settings)


def _load(name: str) -> Any:
    try:
        return load_tokenizer(name)
    except Exception as error:  # transformers and the Hub raise many kinds
        raise ValueError(f"Cannot load the tokenizer {name}: {' '.join(str(error).split())}") from error


def _is_for_masking(tokenizer: Any) -> bool:
    return getattr(tokenizer, "eos_token", "") is None and tokenizer.mask_token is not None
