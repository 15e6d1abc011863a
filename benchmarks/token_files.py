"""Tokens per CPU second from a Megatron token file, beside Megatron's own GPTDataset with a DataLoader.

It needs `pip install --no-deps megatron-core`. Megatron makes no attention mask, and building its index is not
counted. The ids are random, since neither loader looks at the text.
"""

import argparse
import os
import tempfile
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
from harness import BATCH, GPT2, print_table
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from transformers import AutoTokenizer

from streampack import PackedDataset, PackedLoader

CASES = [(1024, 1000), (2048, 1000), (8192, 1000), (2048, 200), (8192, 200)]  # block size, tokens in a mean document


def write(prefix, tokens, mean, eos):
    rng, builder = np.random.default_rng(0), IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    lengths = 2 + rng.lognormal(np.log(mean) - 0.5, 1, tokens // mean).astype(int)
    ids, ends = rng.integers(0, eos, lengths.sum(), np.uint16), lengths.cumsum()
    ids[ends - 1] = eos
    for document in np.split(ids, ends[:-1]):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")


def megatron(prefix, tokenizer, block_size, workers):
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=block_size,
        tokenizer=SimpleNamespace(eod=tokenizer.eos_token_id, vocab_size=len(tokenizer), unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indexed = IndexedDataset(prefix)
    dataset = GPTDataset(indexed, prefix, np.arange(len(indexed), dtype=np.int32), None, Split.train, config)
    return (batch["tokens"] for batch in torch.utils.data.DataLoader(dataset, BATCH, num_workers=workers))


def streampack(prefix, tokenizer, block_size):
    return (batch["input_ids"] for batch in PackedLoader(PackedDataset(prefix, tokenizer, block_size), BATCH))


def speed(batches):
    """Of one epoch, with its first batch."""
    began = sum(os.times()[:4])  # with the workers, once they have ended
    return sum(ids.numel() for ids in batches) / (sum(os.times()[:4]) - began) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=120_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 0], help="Megatron's own default is 2")
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is of")
    options, tokenizer, rows = parser.parse_args(), AutoTokenizer.from_pretrained(GPT2), []
    loaders = [streampack, *(partial(megatron, workers=count) for count in options.workers)]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for mean in {mean for _, mean in CASES}:
            write(f"{folder}/{mean}", options.tokens, mean, tokenizer.eos_token_id)
        for block_size, mean in CASES:
            given = f"{folder}/{mean}", tokenizer, block_size
            runs = [[speed(make(*given)) for make in loaders] for _ in range(options.runs)]
            ours, *theirs = map(median, zip(*runs, strict=True))
            rows.append([f"{block_size:,}", f"{mean:,}", f"{ours:.0f}", *(f"{ours / one:.2f}" for one in theirs)])
    print_table(
        [
            "Block",
            "Mean document",
            "M tokens per CPU second",
            *(f"Times Megatron, {n} workers" for n in options.workers),
        ],
        rows,
    )


if __name__ == "__main__":
    main()
