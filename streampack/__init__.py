"""Stream raw text into packed token blocks for PyTorch: no cache, exact resume."""

from .dataset import Location, PackedDataset
from .errors import DataError, StateError, StreamPackError
from .inspection.estimate import Estimate
from .integrations.preemption import Preemption
from .loader import PackedLoader
from .objectives import CausalLM, MaskedLM, SentencePairs
from .sources.source import Source
from .stream.stats import SourceStats, Stats
from .tensors import guard_loss

__version__ = "0.1.0"
__all__ = [
    "CausalLM",
    "DataError",
    "Estimate",
    "Location",
    "MaskedLM",
    "PackedDataset",
    "PackedLoader",
    "Preemption",
    "SentencePairs",
    "Source",
    "SourceStats",
    "StateError",
    "Stats",
    "StreamPackError",
    "guard_loss",
]
