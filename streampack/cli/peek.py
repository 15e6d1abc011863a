"""`streampack peek`."""

import argparse
from pathlib import Path
from typing import Any

from rich.text import Text

from ..blocks import objectives
from ..dataset import PackedDataset
from ..errors import DataError, StateError
from ..inspection.block_text import Span, has_masks, pair_of, spans_of
from ..inspection.replay import blocks_of_step
from ..loader import PackedLoader
from ..state.codec import read
from ..state.records import FUNCTION, Settings, SourceRecord
from ..state.snapshot import source_arguments
from .checkpoints import batch_sizes, read_state
from .flags import make_dataset, read_recipe
from .terminal import console

_EXTRAS = ("document_ids",)


def peek(options: argparse.Namespace) -> int:
    state = read_state(Path(options.state)) if options.state else None
    dataset = _of_recipe(options) if options.is_recipe else _of_flags(options, state)
    if options.step is None:
        batch, spec = _next_batch(dataset, state, options.batch_size or 2), dataset.runtime.spec
    elif not state or not (
        sizes := batch_sizes(Path(options.state)) or ({1: options.batch_size} if options.batch_size else {})
    ):
        raise ValueError("--step needs --state, and --batch-size with the blocks of one step over all ranks.")
    else:
        spec, batch = blocks_of_step(dataset.runtime.position_in(state), options.step, sizes, "document_ids")
    out = console()
    if has_masks(spec):
        out.print("The loss is on the text in [[double brackets]].", end="\n\n")
    elif spec.objective.name in ("mlm", "mlm-nsp"):
        out.print("A word with a token to predict is shown as [[what the model sees -> the true word]].", end="\n\n")
    for row in range(len(batch["input_ids"])):
        block = {name: values[row].tolist() for name, values in batch.items()}
        if max(block.get("document_ids", [0])) < 0:  # it only fills up the last batch
            continue
        out.print(f"=== Block {row}{pair_of(block)} ===", style="bold")
        out.print(Text.assemble(*(_styled(span, at) for at, span in enumerate(spans_of(spec, block)))), end="\n\n")
    return 0


def _styled(span: Span, number: int) -> tuple[str, str]:
    """Brackets mark the same things where there is no colour."""
    return {
        "heading": ("\n" * bool(number) + f"--- {span.text} ---\n", "cyan"),
        "target": (f"[[{span.text}]]", "black on green"),
        "masked": (f"[[{span.seen} -> {span.text}]]", "black on yellow"),
        "added": (span.text, "bold magenta"),
        "padding": (f"\n--- {span.text} ---", "dim"),
        "text": (span.text, ""),
    }[span.kind]


def _of_recipe(options: argparse.Namespace) -> PackedDataset:
    """Isolation and extras do not change the tokens, so a state fits whatever they are."""
    recipe = read_recipe(options, isolate=None, max_documents=None, mask_dtype=None, extras=())
    if getattr(objective := recipe.arguments.get("objective"), "name", objective) != "t5":
        recipe.arguments["extras"] = _EXTRAS
    return PackedDataset.from_recipe(recipe)


def _of_flags(options: argparse.Namespace, state: dict[str, Any] | None) -> PackedDataset:
    """A state gives what the flags leave open."""
    settings: dict[str, Any] = {"extras": _EXTRAS}
    of_sources: list[dict[str, Any]] = [{"weight": weight} for weight in options.weights or ()]
    if state:
        saved = read(state).run.specs[-1]
        of_sources = [_options_of(source, saved.thresholds) for source in saved.sources if source.is_active]
        is_own = (
            saved.settings.objective not in objectives.BY_NAME or FUNCTION in saved.settings.objective_options.values()
        )
        if is_own or any(source.needs_function for source in saved.sources if source.is_active):
            raise StateError("This stream uses a Python function, so only a program with that function can show it.")
        settings |= _settings_of(saved.settings)
    dataset = make_dataset(options, settings, of_sources)
    if state:
        dataset = dataset.with_request(
            dataset.runtime.request.with_shares([one.weights for one in saved.sources if one.is_active])
        )
        if side := saved.settings.side:
            portions = {index: one.portion for index, one in enumerate(one for one in saved.sources if one.is_active)}
            dataset = dataset.with_request(dataset.runtime.request.on_side(side, portions))
    return dataset


def _next_batch(dataset: PackedDataset, state: dict[str, Any] | None, size: int) -> dict[str, Any]:
    with PackedLoader(dataset, size) as loader:
        if state:
            dataset.load_state_dict(state)
        batch = next(iter(loader), None) or next(iter(loader), None)  # a state may stand at the end of a pass
    if batch is None:
        raise DataError("The corpus gives no block: the tokenizer turns none of its text into tokens.")
    return batch


def _options_of(source: SourceRecord, thresholds: tuple[int, ...]) -> dict[str, Any]:
    weight = dict(zip(thresholds, source.weights, strict=True))
    return source_arguments(source) | {"name": source.name, "weight": weight, "epochs": source.most_epochs}


def _settings_of(saved: Settings) -> dict[str, Any]:
    names = ("block_size", "packing", "shuffle", "seed", "epochs", "buffer_bytes")
    before, after, *frame = saved.separators
    is_unseparated = after is None and (not frame or (saved.packing == "concat" and saved.objective != "mlm-nsp"))
    return {name: getattr(saved, name) for name in names} | {
        "objective": objectives.BY_NAME[saved.objective](**saved.objective_options),
        "bos": next((id for id in (before, *frame[:-1]) if id is not None), False),
        "separator": False if is_unseparated else [after, *frame][-1] if saved.stop is None else None,
    }
