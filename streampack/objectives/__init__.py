"""What a model is trained to predict: from blocks to inputs and labels.

To add an objective, subclass `Objective` and `Labeler` in a new file, and list it here if it should have a name.
"""

from .base import Objective
from .causal import CausalLM
from .masked import MaskedLM
from .pairs import SentencePairs

BY_NAME: dict[str, type[Objective]] = {kind.name: kind for kind in (CausalLM, MaskedLM, SentencePairs)}

__all__ = ["BY_NAME", "CausalLM", "MaskedLM", "Objective", "SentencePairs"]
