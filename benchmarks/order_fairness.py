"""How evenly an epoch is spread over time and over ranks. Ranks are simulated, one after another."""

import time
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import tokenizers
from harness import BATCH, BLOCK, GPT2
from order_corpora import END

from streampack import PackedDataset, PackedLoader, Source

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


def bytes_read():
    return psutil.Process().io_counters().read_chars


def wait_until_idle():
    """The loader reads ahead, and how far it has come must not depend on the machine's speed."""
    while True:
        began = time.process_time()
        time.sleep(0.02)
        if time.process_time() - began < 0.001:
            return


def read_for_each_used(source, tokenizer, rank, ranks, windows=4):
    """Stored bytes that a rank reads for each byte of text in its first windows. What it reads ahead counts too."""
    buffer_bytes = 1 << 20
    dataset = PackedDataset(
        source, tokenizer, BLOCK, separator=END, epochs=None, buffer_bytes=buffer_bytes, rank=rank, world_size=ranks
    )
    before = bytes_read()
    with PackedLoader(dataset, 64, threads=1) as loader:
        for _ in loader:
            if loader.stats.bytes > (windows - 0.5) * buffer_bytes:
                break
        wait_until_idle()
        return (bytes_read() - before) / loader.stats.bytes


def is_in_code_shard(location):
    return Path(location.file).name.startswith("code")
