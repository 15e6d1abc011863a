"""One job of a run, described so that this release and the earlier ones can all make its loader."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from corpora import GOLDEN
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import PackedDataset, PackedLoader, Source

DEFAULTS = {"block_size": 32, "buffer_bytes": 1500, "lanes": 2, "epochs": None, "seed": 11}
END = "end of the pass"


@dataclass(frozen=True)
class Job:
    """It saves after `after` steps, and the last job of a run is followed for `following`. A pass's end is a step."""

    source: Any
    after: int = 0
    following: int = 20
    options: dict = field(default_factory=dict)
    batch_size: int = 8
    tokenizer: Path = GOLDEN / "tokenizer.json"
    first_pass: int = 0
    skips: int = 0  # batches, before its first step
    side: int | None = None  # of a split: 0 for training, and 1 for the held-out rows
    validation: float = 0.2
    saved_on: tuple = ((0, 1),)  # the rank and world size of each process that saved a state
    resumed_on: tuple = (0, 1)
    workers: int | None = None  # those of a StatefulDataLoader; None stands for a PackedLoader

    @classmethod
    def of(cls, source, after=0, following=20, **options):
        own = {name: options.pop(name) for name in list(options) if name in cls.__dataclass_fields__}
        return cls(source, after, following, options, **own)

    @property
    def settings(self):
        return DEFAULTS | self.options

    @property
    def sources(self):
        """By the names that the run gives them."""
        given = self.source if isinstance(self.source, list) else [self.source]
        sources = given if isinstance(given[0], Source) else [Source(self.source)]
        return {source.name or f"source{number}": source for number, source in enumerate(sources)}

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def whole_dataset(self):
        rank, world_size = self.resumed_on
        return PackedDataset(self.source, str(self.tokenizer), **self.settings, rank=rank, world_size=world_size)

    def loader(self, state=None):
        dataset = self.whole_dataset()
        return self.loader_of(
            dataset if self.side is None else dataset.split(validation=self.validation)[self.side], state
        )

    def loader_of(self, dataset, state=None):
        if self.workers is None:
            loader = PackedLoader(dataset, self.batch_size, threads=1)
        else:
            # Forked workers know the made-up corpora, and persistent ones go on to the next pass by themselves.
            forking = {"persistent_workers": True, "multiprocessing_context": "fork"} if self.workers else {}
            loader = StatefulDataLoader(dataset, self.batch_size, num_workers=self.workers, **forking)
        if state is not None:
            loader.load_state_dict(through_json(state))
        return loader


def through_json(state):
    return json.loads(json.dumps(state))


def digest(batch):
    """Of the names, shapes and values. A type may differ as long as it holds the same numbers."""
    if batch is END:
        return END
    hashed = hashlib.sha256()
    for name, value in sorted(batch.items()):
        values = torch.as_tensor(value).double().numpy()
        hashed.update(f"{name} {values.shape}".encode() + values.astype("<f8").tobytes())
    return hashed.hexdigest()[:10]


def steps(loader):
    """The batches of one pass after another."""
    while True:
        yield from loader
        yield END
