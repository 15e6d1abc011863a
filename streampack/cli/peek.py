"""`streampack peek`."""

import argparse
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from rich.text import Text

from ..blocks import objectives
from ..blocks.spec import StreamSpec
from ..dataset import PackedDataset
from ..errors import DataError, StateError
from ..inspection.replay import blocks_of_step
from ..loader import PackedLoader
from ..state.codec import read
from ..state.records import FUNCTION, Settings, SourceRecord
from ..state.snapshot import source_arguments
from ..tokenization.encoded import IGNORED
from .checkpoints import batch_sizes, read_state
from .flags import make_dataset, read_recipe
from .terminal import console, escaped

_EXTRAS = ("document_ids", "special_tokens_mask")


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
    if _has_masks(spec):
        out.print("The loss is on the text in [[double brackets]].", end="\n\n")
    elif spec.objective.name in ("mlm", "mlm-nsp"):
        out.print("A word with a token to predict is shown as [[what the model sees -> the true word]].", end="\n\n")
    for row in range(len(batch["input_ids"])):
        block = {name: values[row].tolist() for name, values in batch.items()}
        pair = {0: ", true next segment", 1: ", random next segment"}.get(block.get("next_sentence_label", -1), "")
        out.print(f"=== Block {row}{pair} ===", style="bold")
        pieces = _pieces(spec, block) if "document_ids" in block else _input_and_target(spec, block)
        out.print(Text.assemble(*pieces), end="\n\n")
    return 0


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


def _has_masks(spec: StreamSpec) -> bool:
    return spec.stages.labeler.predicts_next and any(
        (source.processor and source.processor.convert) or source.corpus.has_loss_masks for source in spec.active
    )


def _input_and_target(spec: StreamSpec, block: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """For a model with an encoder and a decoder."""
    inputs = block["input_ids"][: sum(block["attention_mask"])]
    for title, ids in (("input", inputs), ("target", [id for id in block["labels"] if id != IGNORED])):
        yield "\n" * (title == "target") + f"--- {title} ---\n", "cyan"
        yield escaped(spec.tokenizer.decode(ids), keep_lines=True), ""


def _pieces(spec: StreamSpec, block: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Stretches of text, each with its style. Brackets mark the same things where there is no colour."""
    decode, ids, documents = spec.tokenizer.decode, block["input_ids"], block["document_ids"]
    predicts_next = spec.stages.labeler.predicts_next
    labels = block["labels"] if "labels" in block else [IGNORED, *block.get("shift_labels", [IGNORED] * len(ids))]
    labels = [IGNORED] * len(ids) if predicts_next and not _has_masks(spec) else labels
    filled = max((at + 1 for at, id in enumerate(documents) if id >= 0), default=0) + len(
        spec.stages.packer.special.tail
    )

    originals = (
        ids if predicts_next else [id if label == IGNORED else label for id, label in zip(ids, labels, strict=True)]
    )
    # A masked model's stretches are whole words, so that "un ##believ ##able" is not torn apart.
    words = [0] * filled if predicts_next else list(accumulate(map(_word_start_test(spec), originals[:filled])))

    def kind(at: int) -> tuple[int, int, str]:
        is_target = predicts_next and labels[at] != IGNORED
        return (
            documents[at],
            words[at],
            "target" if is_target else "added" if block["special_tokens_mask"][at] else "text",
        )

    current, before = -1, list[int]()
    for (document, _, what), places in groupby(range(filled), kind):
        run = list(places)
        if document >= 0 and document != current:
            _, reader, place = spec.locate(document)
            where = escaped(reader.describe(place))
            yield ("\n" if run[0] else "") + f"--- {where} ---\n", "cyan"
            current, before = document, []
        # Decoded after the stretch before it, since a decoder drops the space at the start of a text.
        own = [originals[at] for at in run]
        text, lead = decode([*before, *own]), decode(before)
        text, before = text.removeprefix(lead) if text.startswith(lead) else decode(own), own
        shown = escaped(text, keep_lines=True)
        if what == "target":
            yield f"[[{shown}]]", "black on green"
        elif not predicts_next and any(labels[at] != IGNORED for at in run):
            word = text.strip() or text
            yield escaped(text[: text.index(word)], keep_lines=True), ""
            yield f"[[{escaped(decode([ids[at] for at in run]).strip())} -> {escaped(word)}]]", "black on yellow"
            yield escaped(text[text.index(word) + len(word) :], keep_lines=True), ""
        else:
            yield shown, "bold magenta" if what == "added" else ""
    if filled < len(ids):
        yield f"\n--- {len(ids) - filled:,} tokens of padding ---", "dim"


def _word_start_test(spec: StreamSpec) -> Callable[[int], bool]:
    tokens, model = spec.tokenizer.tokens, getattr(spec.tokenizer.reference.backend, "model", None)
    if prefix := getattr(model, "continuing_subword_prefix", None):
        return lambda id: not tokens[id].startswith(prefix)
    return lambda id: tokens[id].startswith(("\u0120", "\u010a", "\u2581"))  # how vocabularies spell space and line end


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
