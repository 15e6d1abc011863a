"""Finding out whether a transformers model really keeps a block's documents apart.

A loop of the user's own never shows us its model. So when a dataset isolates, a global hook waits for the next call of
a language model, and takes itself off there. Once that call has returned, its arguments tell whether they were a batch
of ours, and the model is checked before any weight has changed.
"""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ..blocks.objectives.base import BlockConfig, Labeler
from ..errors import StreamPackError, logger
from .tensors import cast_mask, is_flex_mask, to_batches

_FIRST, _SECOND = 12, 4  # a long document before a short one makes a leak large
_MOST_CALLS = 10_000  # of modules without an embedding
_OF_SHARDS = {"ds_id", "_fsdp_flattened", "_is_flat_param"}  # DeepSpeed's and FSDP's marks on a weight


class _Watcher:
    """There is one, so that many datasets need only one hook. It outlives them, as their batches may."""

    def __init__(self) -> None:
        self._expected: dict[BlockConfig, Labeler] = {}  # the latest last
        self._hook: Any = None
        self._thread = self._calls_left = 0

    def expect(self, labeler: Labeler) -> None:
        """The next model that this thread calls may get blocks from this labeler."""
        if labeler.config.isolate:
            self._expected.pop(labeler.config, None)
            self._expected[labeler.config], self._thread = labeler, threading.get_ident()
            self._calls_left = _MOST_CALLS
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            self._hook = self._hook or register_module_forward_pre_hook(self._before_call)

    def _before_call(self, outer: Any, arguments: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if not any(isinstance(one, torch.nn.Embedding) for one in outer.modules()):
            self._calls_left -= 1
            if not self._calls_left:  # such as a later stage of a pipeline, which we would only slow down
                self._hook.remove()
                self._hook = None
            return
        self._hook.remove()
        labelers, self._expected, self._hook = list(self._expected.values())[::-1], {}, None
        if (model := next((one for one in outer.modules() if hasattr(type(one), "base_model_prefix")), None)) is None:
            return
        for labeler in labelers:
            fit_masks_to(model, labeler.config)
        # The wrapper of a compiled model runs its own hooks outside the compiler.
        compiled = (one for one in outer.modules() if hasattr(one, "_orig_mod") and model in one.modules())
        handles: list[Any] = []
        hook = partial(_after_call, model, labelers, handles)
        handles.append(next(compiled, model).register_forward_hook(hook, with_kwargs=True))
        # It stays, since taking it off would make a compiled model compile once more.
        if any(labeler.config.isolate == "flex" for labeler in labelers) and not _has_flex_attention(model):
            model.base_model.register_forward_pre_hook(_refuse_flex_mask, with_kwargs=True)


expect_model = _Watcher().expect


def _refuse_flex_mask(model: Any, arguments: Any, inputs: Mapping[str, Any]) -> None:
    """Before the call, since another kind of attention fails on it with an error that names no cause."""
    if not torch.compiler.is_compiling() and is_flex_mask(inputs.get("attention_mask")):
        _require_flex_attention(model)


def _has_flex_attention(model: Any) -> bool:
    return getattr(_config_of(model), "_attn_implementation", "flex_attention") == "flex_attention"


def _require_flex_attention(model: Any) -> None:
    if not _has_flex_attention(model):
        raise StreamPackError(
            "isolate='flex' needs FlexAttention, and this model has another kind. Make the model with "
            "attn_implementation='flex_attention', or pass isolate='positions' to the PackedDataset."
        )


def _after_call(model: Any, labelers: list[Labeler], handles: list[Any], *call: Any) -> None:
    if torch.compiler.is_compiling() or not handles:
        return
    handles.pop().remove()
    _, _, inputs, _ = call
    if (labeler := next((one for one in labelers if _is_from(one.config, inputs)), None)) is None:
        return
    if getattr(inputs.get("attention_mask"), "ndim", None) == 2:
        raise StreamPackError(
            "The model was given a 2D attention_mask, which turns isolate= off, so documents in a block see each "
            "other. Leave that mask out: the batch needs none, not even for its padding."
        )
    _refuse_settings(model, labeler.config, len(inputs["position_ids"]))
    # Another forward pass in the middle of a step would upset the order in which a sharded model gathers its weights.
    if any(type(one) is not torch.nn.Parameter or vars(one).keys() & _OF_SHARDS for one in model.parameters()):
        return
    try:
        _refuse_by_trial(model, labeler, len(inputs["position_ids"]), inputs)
    except StreamPackError:
        raise
    except Exception as error:  # the user has not asked for this trial, so a model that cannot take it goes on
        logger.info("streampack: could not try isolate= on this model: %r", error)


def _is_from(blocks: BlockConfig, inputs: Mapping[str, Any]) -> bool:
    """Whether these are such blocks, and the user has not made a full mask for them."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not isinstance(positions, torch.Tensor) or positions.shape[1:] != (blocks.block_size,):
        return False
    is_form = mask is None or getattr(mask, "ndim", None) == 2 or blocks.isolate == "mask"
    is_form = is_form or (blocks.isolate == "flex" and is_flex_mask(mask))
    is_generating = inputs.get("past_key_values") is not None
    return is_form and not is_generating and bool((positions[:, 0] == blocks.first_position).all())


def fit_masks_to(model: Any, blocks: BlockConfig) -> None:
    """With a float32 mask, some kernels fail in a model of half precision, and others give wrong gradients."""
    inner = getattr(model, "base_model", model)
    is_needed = blocks.isolate == "mask" and next(model.parameters()).dtype != torch.float32
    if is_needed and _with_fitting_mask not in inner._forward_pre_hooks.values():  # noqa: SLF001
        inner.register_forward_pre_hook(_with_fitting_mask, with_kwargs=True)


def _with_fitting_mask(model: Any, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if isinstance(mask := inputs.get("attention_mask"), torch.Tensor) and mask.ndim == 4 and mask.is_floating_point():
        inputs = inputs | {"attention_mask": cast_mask(mask, computing_dtype(model))}
    return arguments, inputs


def computing_dtype(model: Any) -> torch.dtype:
    """The type of the model's attention scores, if it were called here."""
    weight: torch.Tensor = next(model.parameters())
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def refuse_leaks(model: Any, labeler: Labeler, batch_size: int) -> None:
    """Raise if the model, given whole batches, would not honour their `isolate`."""
    if labeler.config.isolate:
        _refuse_settings(model, labeler.config, batch_size)
        _refuse_by_trial(model, labeler, batch_size, None)


def _config_of(model: Any) -> Any:
    config = getattr(model, "config", None)
    return config.get_text_config() if config and hasattr(config, "get_text_config") else config


def _refuse_settings(model: Any, blocks: BlockConfig, batch_size: int) -> None:
    config = _config_of(model)
    for name, module in model.named_modules():
        is_offset = name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
        if is_offset and blocks.first_position != module.padding_idx + 1:
            raise StreamPackError(
                f"This model counts positions from {module.padding_idx + 1}. "
                f"Pass first_position={module.padding_idx + 1} to the PackedDataset."
            )
    window = getattr(config, "sliding_window", None) or getattr(config, "local_attention", None)
    layers = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    slides = window and "sliding_attention" in layers and window < blocks.block_size
    others = layers - {"full_attention", "sliding_attention"}
    if (slides and blocks.isolate in ("mask", "flex")) or (others and blocks.isolate == "flex"):
        harm = "replace this model's sliding window with full attention" if slides else f"not suit {min(others)} layers"
        raise StreamPackError(
            f"isolate={blocks.isolate!r} would {harm}. Use isolate='flash' with flash attention, isolate='positions' "
            "if the model heeds it, or packing='none' without isolate=."
        )
    if blocks.isolate == "flex":
        _require_flex_attention(model)
    if blocks.isolate == "positions" and batch_size > 1 and "flash" in str(getattr(config, "_attn_implementation", "")):
        raise StreamPackError(
            "Flash attention finds the documents by their positions only in a batch of one block, so here they would "
            "see each other. Pass isolate='flash' to the PackedDataset."
        )


def _refuse_by_trial(model: Any, labeler: Labeler, batch_size: int, like: Mapping[str, Any] | None) -> None:
    """Change a block's first document, and watch the second. `like` is a call, which may lack some of a batch."""
    if labeler.config.isolate == "flex" and (like is None or "attention_mask" in like):
        return  # the kernel itself applies this mask, and a trial would compile it for another shape
    length = min(_FIRST, labeler.config.block_size - 1)
    batches = [_trial_batch(model, labeler, batch_size, length, start) for start in ((0, 2), (1, 2), (0, 3))]
    lacking = [name for name in batches[0] if like is not None and name not in (*like, "input_ids")]
    with _evaluating(model):
        call = model if like is None else model.forward  # within a step, the user's hooks are to see only the step
        outputs = [call(**{name: own[name] for name in own if name not in lacking})[0] for own in batches]
    usual, after_other, changed = (output[:, length:] for output in outputs)
    # Half precision may round differently when a neighbour changes, as in a mixture of experts.
    is_single = next(model.parameters()).dtype == torch.float32 and usual.dtype == torch.float32
    leak, scale = ((other.float() - usual.float()).abs().mean() for other in (after_other, changed))
    if leak > scale * (1e-5 if is_single else 3e-3):
        remedy = (
            f"It was not given the batch's {' and '.join(lacking)}. Call model(**batch)."
            if lacking
            else "Pass isolate='mask' for eager or sdpa attention, or isolate='flash' for flash attention. If neither "
            "suits the model, pass packing='none' without isolate=."
        )
        raise StreamPackError(
            f"With isolate={labeler.config.isolate!r}, documents in a block see each other in this model, whose "
            f"attention is {getattr(_config_of(model), '_attn_implementation', 'unknown')!r}. {remedy}"
        )


def _trial_batch(model: Any, labeler: Labeler, batch_size: int, length: int, starts: tuple[int, int]) -> dict[str, Any]:
    blocks, words = labeler.config, getattr(_config_of(model), "vocab_size", 0)
    places = [np.arange(length), np.arange(min(_SECOND, blocks.block_size - length))]
    # From the middle of the vocabulary, since special tokens lie at its ends.
    ids = np.concatenate([own + 17 * start + words // 2 for own, start in zip(places, starts, strict=True)])
    fields = {
        "input_ids": ids % words if words else ids,
        "position_ids": np.concatenate(places) + blocks.first_position,
    }
    rows = {name: np.tile(values, (min(batch_size, 2), 1)) for name, values in fields.items()}
    device = next(model.parameters()).device
    (batch,) = to_batches(rows, 1, labeler, computing_dtype(model))
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
