"""Everything that the stream is a function of."""

import dataclasses
from dataclasses import dataclass
from itertools import accumulate
from math import fsum
from typing import Any

from ..objectives import Objective
from ..objectives.recipe import Shape
from ..sources.corpus import Corpus
from ..sources.formats.base import Reading
from ..sources.opening import open_corpus
from ..sources.source import HubDataset, Source, Text
from ..tokenization.cutting import Cutter
from ..tokenization.encoder import Encoder
from ..tokenization.vocabulary import Vocabulary


@dataclass(frozen=True)
class Order:
    shuffle: bool
    seed: int
    epochs: int | None
    buffer_bytes: int


class Stream:
    def __init__(
        self,
        sources: list[Source],
        text: Text,
        vocabulary: Vocabulary,
        objective: Objective,
        shape: Shape,
        order: Order,
        allow_fast: bool,
    ) -> None:
        self.vocabulary, self.objective, self.shape, self.order = vocabulary, objective, shape, order
        self.is_causal = objective.name == "clm"
        self.recipe = objective._recipe(vocabulary, shape)
        cutter = Cutter(vocabulary)
        self.encoder = Encoder(vocabulary, cutter, allow_fast, self.recipe.needs_detail)

        names = [source.name or f"source{index}" for index, source in enumerate(sources)]
        if len(set(names)) < len(names):
            raise ValueError(f"The sources need different names, not {names}")
        self.source_ids = [index for index, source in enumerate(sources) if source.weight != 0]
        self.names = [names[index] for index in self.source_ids]
        sources = [sources[index] for index in self.source_ids]
        weights = [source.weight or 1.0 for source in sources]
        self.weights = [float(f"{weight / fsum(weights):.12g}") for weight in weights]
        sample_by = "paragraph" if objective.name == "mlm-nsp" else "line" if shape.packing == "none" else "document"
        self.corpora: list[Corpus] = [
            open_corpus(Reading(source, source.text or text, source.sample_by or sample_by, cutter), order.buffer_bytes)
            for source in sources
        ]

    @property
    def first_parts(self) -> list[int]:
        """Parts are numbered through all the corpora: each one's first, and then their number."""
        return list(accumulate((len(corpus.counts) for corpus in self.corpora), initial=0))

    def locate(self, document_id: int) -> tuple[int, int, int]:
        """The corpus, the part in it and the place in that."""
        first_parts = self.first_parts
        place, part = divmod(document_id, first_parts[-1])
        index = sum(first <= part for first in first_parts) - 1
        return index, part - first_parts[index], place

    def return_to(self, revisions: list[Any]) -> None:
        """Look up Hub datasets again at the commits that a state remembers, unless the user chose one."""
        for index, (corpus, revision) in enumerate(zip(self.corpora, revisions, strict=False)):
            data = corpus.source.data
            if isinstance(data, HubDataset) and not data.revision and revision not in (None, corpus.revision):
                self.corpora[index] = open_corpus(corpus.reading, self.order.buffer_bytes, revision)

    def settings(self) -> dict[str, Any]:
        """What a state must agree on. Isolation and extras only change how a block is presented, so they may differ."""
        marks = self.recipe.marks
        options = {field.name: getattr(self.objective, field.name) for field in dataclasses.fields(self.objective)}
        return {
            "tokenizer": self.vocabulary.digest,
            "separators": [marks.before, marks.after, *marks.head, *marks.tail],
            "block_size": self.shape.block_size,
            "objective": [self.objective.name, *([name, _plain(value)] for name, value in options.items())],
            "packing": self.shape.packing,
            **vars(self.order),
        }

    def sources(self) -> list[dict[str, Any]]:
        """The same for each source. `on_error` may differ: skipping is the way past the row that stopped a run."""
        return [
            {
                "name": name,
                "files": corpus.identity.summary,
                "digest": corpus.identity.digest,
                "revision": corpus.revision,
                "weight": weight,
                "text": _plain(corpus.reading.text),
                "sample_by": corpus.reading.sample_by,
                "encoding": corpus.source.encoding,
                "quoted": corpus.source.quoted is not False,
                "sequential": corpus.source.sequential,
                "open_files": corpus.source.open_files,
            }
            for name, weight, corpus in zip(self.names, self.weights, self.corpora, strict=True)
        ]


def _plain(value: Any) -> Any:
    """A function has no stable identity; what it does shows in the windows' checksums."""
    return "<function>" if callable(value) else value.item() if hasattr(value, "item") else value
