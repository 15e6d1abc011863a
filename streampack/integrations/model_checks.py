"""Refusing a transformers model that would train on a dataset without any error, and learn the wrong thing."""

import inspect
import math
from typing import Any

from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..blocks.spec import StreamSpec
from ..errors import StreamPackError, warn_once

_KIND_OF_OBJECTIVE = {"clm": "causal", "mlm": "masked", "mlm-nsp": "masked", "t5": "encoder-decoder"}
_OBJECTIVE_OF_KIND = {"causal": "clm", "masked": "mlm", "encoder-decoder": "t5"}
_CLASS_OF_KIND = {"causal": "CausalLM", "masked": "MaskedLM", "encoder-decoder": "Seq2SeqLM"}


def check_model(outer: Any, spec: StreamSpec) -> None:
    """Any other kind of model is taken on trust."""
    if (model := next((one for one in outer.modules() if isinstance(one, PreTrainedModel)), None)) is None:
        return
    kind, wanted = _kind_of(model), _KIND_OF_OBJECTIVE.get(spec.objective.name)
    # An encoder-decoder model can learn to fill in masks, as BART does.
    if kind and wanted and kind != wanted and (kind, wanted) != ("encoder-decoder", "masked"):
        harm = " It would see each token that it has to predict, and learn to copy." * (wanted == "causal")
        raise StreamPackError(
            f"{type(model).__name__} is a {kind} model, and the dataset's objective is {spec.objective.name!r}.{harm} "
            f"Pass objective={_OBJECTIVE_OF_KIND[kind]!r} to the PackedDataset, or make the model with "
            f"AutoModelFor{_CLASS_OF_KIND[wanted]}."
        )
    predicts_pairs = "next_sentence_label" in inspect.signature(model.forward).parameters
    if kind == "masked" and predicts_pairs and spec.objective.name == "mlm":
        warn_once(f"{type(model).__name__} gives no loss without sentence pairs. Pass objective='mlm-nsp'.")
    elif kind == "masked" and not predicts_pairs and spec.objective.name == "mlm-nsp":
        warn_once(f"{type(model).__name__} does not learn from the pairs' labels. BertForPreTraining does.")
    if len(spec.tokenizer.tokens) > (words := getattr(model.config.get_text_config(), "vocab_size", math.inf)):
        warn_once(
            f"the tokenizer has {len(spec.tokenizer.tokens):,} tokens and the model only {words:,}, so a high id ends "
            "in an IndexError. Call model.resize_token_embeddings(len(tokenizer))."
        )
    if (most := _positions_of(model)) and spec.blocks.block_size > most:
        raise StreamPackError(
            f"The blocks have {spec.blocks.block_size:,} tokens, and the model has positions for {most:,}. Pass "
            f"block_size={most} to the PackedDataset, or raise max_position_embeddings in the model's config."
        )


def _kind_of(model: Any) -> str | None:
    config, names = model.config, {kind.__name__ for kind in type(model).__mro__}
    is_causal = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    is_masked = not names.isdisjoint(MODEL_FOR_MASKED_LM_MAPPING_NAMES.values())
    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder" if model.can_generate() else None
    if is_causal and not is_masked:  # BERT's causal class looks both ways unless it is told not to
        is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", True)
        return "masked" if is_encoder else "causal" if getattr(config, "is_causal", True) else None
    return "masked" if (is_masked and not is_causal) or "BertForPreTraining" in names else None


def _positions_of(model: Any) -> int | None:
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(module.num_embeddings - module.padding_idx - 1)  # RoBERTa counts from after its padding
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None)
    stretch = (getattr(config, "rope_scaling", None) or {}).get("factor") or 1
    return int(most * stretch) if isinstance(most, int) and most > 0 else None
