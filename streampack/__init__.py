"""Stream raw text into packed token blocks for PyTorch: no cache, exact resume."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .blocks.objectives import CausalLM, MaskedLM, SentencePairs, SpanCorruption
from .blocks.stats import SourceProgress, SourceStats, Stats
from .errors import DataError, StateError, StreamPackError
from .inspection.estimate import Estimate
from .source import Source
from .tokenization.processors import Chat, Completion, FillInMiddle, Function, TokenIds

if TYPE_CHECKING:
    from .dataset import Location, PackedDataset, Step
    from .integrations.evaluation import evaluate
    from .integrations.trainer import PackedTrainer as PackedTrainer
    from .loader import PackedLoader
    from .recipes.weights import balance
    from .runtime.signals import Preemption
    from .runtime.tensors import guard_loss

__version__ = "0.3.0"
__all__ = [
    "CausalLM",
    "Chat",
    "Completion",
    "DataError",
    "Estimate",
    "FillInMiddle",
    "Function",
    "Location",
    "MaskedLM",
    "PackedDataset",
    "PackedLoader",
    "Preemption",
    "SentencePairs",
    "Source",
    "SourceProgress",
    "SourceStats",
    "SpanCorruption",
    "StateError",
    "Stats",
    "Step",
    "StreamPackError",
    "TokenIds",
    "balance",
    "evaluate",
    "guard_loss",
]

# These need torch, which takes seconds to import, so each is imported when it is first used.
_MODULE_OF = {
    "Location": ".dataset",
    "PackedDataset": ".dataset",
    "PackedLoader": ".loader",
    "PackedTrainer": ".integrations.trainer",  # not in __all__, since `import *` must work without accelerate
    "Preemption": ".runtime.signals",
    "Step": ".dataset",
    "balance": ".recipes.weights",
    "evaluate": ".integrations.evaluation",
    "guard_loss": ".runtime.tensors",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
