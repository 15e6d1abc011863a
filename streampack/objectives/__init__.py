"""What a model is trained to predict: from tokens to inputs and labels."""

from .causal import CausalLM
from .masked import MaskedLM
from .pairs import SentencePairs

Objective = CausalLM | MaskedLM | SentencePairs

BY_NAME: dict[str, type[Objective]] = {kind.name: kind for kind in (CausalLM, MaskedLM, SentencePairs)}

__all__ = ["BY_NAME", "CausalLM", "MaskedLM", "Objective", "SentencePairs"]
