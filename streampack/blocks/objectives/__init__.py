"""What a model is trained to predict: from blocks to inputs and labels.

To add an objective, subclass `Objective` and `Labeler` in a new file, and list it here if it should have a name.
"""

from .base import Objective
from .causal import CausalLM
from .custom import BlockFunction, Tokens
from .masked import MaskedLM, SentencePairs
from .spans import SpanCorruption

BY_NAME: dict[str, type[Objective]] = {
    kind.name: kind for kind in (CausalLM, MaskedLM, SentencePairs, SpanCorruption, Tokens)
}

__all__ = ["BY_NAME", "BlockFunction", "CausalLM", "MaskedLM", "Objective", "SentencePairs", "SpanCorruption"]
