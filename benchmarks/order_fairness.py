"""How evenly an epoch is spread over time and over ranks. Ranks are simulated, one after another."""

import time
from collections import deque
from functools import cache
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tokenizers
from harness import BATCH, BLOCK, GPT2
from order_corpora import END, zstd

from streampack import PackedDataset, PackedLoader, Source
from streampack.formats import mapped
from streampack.inspection.predictions import unpacking_factor
from streampack.storage import compression

# The corpora are small, so windows and blocks are too: a lane still has many of both.
SHORT_BLOCK, WINDOWS = 256, 50
CORPUS_BYTES = 48_000_000


@cache
def gpt2():
    return tokenizers.Tokenizer.from_pretrained(GPT2)


def scaled_down(source, tokenizer, lanes, **options):
    buffer_bytes = CORPUS_BYTES // (lanes * WINDOWS)
    options |= {"lanes": lanes, "buffer_bytes": buffer_bytes, "separator": END, "extras": ["document_ids"]}
    return PackedDataset(source, tokenizer, SHORT_BLOCK, **options)


def tenths(source, is_code, lanes, seed):
    """Code's share of the tokens in each tenth of an epoch, and in all of it. `is_code` is given a Location."""
    # One rank that holds all lanes sees the blocks in the order in which that many ranks would.
    dataset = scaled_down(source, gpt2(), lanes, seed=seed)
    kind, counts = cache(lambda document: is_code(dataset.locate(document))), []
    with PackedLoader(dataset, 64, threads=1) as loader:
        for batch in loader:
            ids = batch["document_ids"].numpy()
            documents, tokens = np.unique(ids[ids >= 0], return_counts=True)
            counts.append((tokens @ [kind(document) for document in documents.tolist()], tokens.sum()))
    code, total = np.array([part.sum(0) for part in np.array_split(np.array(counts), 10)]).T
    return code / total, code.sum() / total.sum()


def shortfall(source, tokenizer, ranks, seed):
    """How much shorter the mean lane is than the longest. The end of a pass comes from the long lanes alone."""
    blocks = []
    for rank in range(ranks):
        dataset = scaled_down(source, tokenizer, ranks, seed=seed, rank=rank, world_size=ranks)
        with PackedLoader(dataset, 64, threads=1) as loader:
            blocks.append(sum(int((batch["document_ids"] >= 0).any(1).sum()) for batch in loader))
    return 1 - np.mean(blocks) / max(blocks)


def arrivals(common, rare, lanes, steps):
    """For each step and lane, whether the batch holds any of a source with weight 0.001."""
    sources = [Source(common, weight=0.999), Source(rare, weight=0.001)]
    dataset = PackedDataset(
        sources, gpt2(), BLOCK, epochs=None, lanes=lanes, buffer_bytes=1 << 20, extras=["source_ids"]
    )
    with PackedLoader(dataset, BATCH * lanes, threads=1) as loader:
        blocks = [(batch["source_ids"].numpy() == 1).any(1) for batch in islice(loader, steps)]
    return np.array(blocks).reshape(steps, BATCH, lanes).any(1)


def longest_absence(is_present):
    return int(np.diff(np.flatnonzero([True, *is_present, True])).max()) - 1


def stretch_distance(source, edges, lanes, seed, blocks=64):
    """How far the topics of so many blocks in a row are from the corpus's, over the same after a shuffle of all blocks.

    The distance is the mean total variation of the topics' shares. In each file the topics change at the rows `edges`.
    """
    dataset = PackedDataset(source, gpt2(), BLOCK, separator=END, lanes=lanes, seed=seed, extras=["document_ids"])
    with PackedLoader(dataset, 64, threads=1) as loader:
        ids = np.concatenate([batch["document_ids"].numpy() for batch in loader])
    ids = ids[(ids >= 0).all(1)]
    documents = np.unique(ids)
    topics = np.searchsorted(edges, [dataset.locate(document).row for document in documents.tolist()], "right")
    topics = topics.astype(np.int8)[np.searchsorted(documents, ids)]
    shares = np.column_stack([(topics == topic).mean(1) for topic in range(len(edges) + 1)])

    def distance(ordered):
        means = ordered[: len(ordered) // blocks * blocks].reshape(-1, blocks, shares.shape[1]).mean(1)
        return np.abs(means - shares.mean(0)).sum(1).mean() / 2

    rng = np.random.default_rng(seed)
    return distance(shares) / np.mean([distance(rng.permutation(shares)) for _ in range(20)])


def unpacked_for_each_used(source, tokenizer, ranks, files):
    """In an epoch of the ranks that share the first few files; and what `streampack inspect` predicts."""

    def counted(*arguments):
        for start, chunk in members(*arguments):
            sizes.append(len(chunk))
            yield start, chunk

    def once_a_job(key, compute):  # as through a process group's store
        return known[key] if key in known else known.setdefault(key, compute())

    def dataset(rank):
        return PackedDataset(
            Source(source, allow_copies=True), tokenizer, BLOCK, separator=END, rank=rank, world_size=ranks
        )

    members, sizes, known, paths = compression.members, [], {}, list(source.iterdir())
    with patch("streampack.dataset.share_lookups"), patch("streampack.storage.sharing._share", once_a_job):
        predicted = unpacking_factor(dataset(0).runtime.run.spec, ranks)
        next(iter(dataset(ranks - 1)))  # the samples that a job takes at its start do not grow with the corpus
        with patch.object(compression, "members", counted), patch.object(mapped, "members", counted):
            for rank in range(round(ranks * files / len(paths))):
                with PackedLoader(dataset(rank), 64, threads=1) as loader:
                    deque(loader, 0)
    return sum(sizes) / files / len(zstd.decompress(paths[0].read_bytes())), predicted


def first_batch_seconds(source, tokenizer, rank, ranks):
    """The rank is alone, so it makes the map of its file itself. In a job, most ranks wait as long for another's."""
    began, options = time.perf_counter(), {"epochs": None, "rank": rank, "world_size": ranks}
    dataset = PackedDataset(Source(source, allow_copies=True), tokenizer, BLOCK, separator=END, **options)
    with PackedLoader(dataset, BATCH, threads=1) as loader:
        next(iter(loader))
        return time.perf_counter() - began


def is_in_code_shard(location):
    return Path(location.file).name.startswith("code")
