"""A small model trained for one epoch in streampack's order, in a perfect shuffle of the same blocks, and in none."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from order_corpora import END, train_tokenizer, zstd
from transformers import LlamaConfig, LlamaForCausalLM

from streampack import PackedDataset, PackedLoader

VOCABULARY, BLOCK, BATCH = 1024, 64, 24
# Percentages of the epoch after which the model is validated. The last fifth decides, so it has the most.
CHECKS = np.array([*range(10, 81, 10), *range(82, 101, 2)])


def read_shards(folder):
    lines = [line for path in sorted(folder.iterdir()) for line in zstd.decompress(path.read_bytes()).splitlines()]
    return [json.loads(line)["text"] for line in lines]


def read_blocks(source, tokenizer, **options):
    """The full blocks of one epoch, in the order in which they come."""
    dataset = PackedDataset(source, tokenizer, BLOCK, separator=END, **options)
    with PackedLoader(dataset, 256, threads=1) as loader:
        return torch.cat([batch["input_ids"][(batch["labels"][:, 1:] >= 0).all(1)] for batch in loader])


def train(blocks, validation):
    """The validation loss at each check."""
    torch.manual_seed(0)  # with the same first weights, runs differ by their order alone
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    # The rate does not decay, which would hide what comes last in the epoch.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=50)
    steps, losses = len(blocks) // BATCH, []
    checks = set((CHECKS * steps // 100).tolist())
    for step, batch in enumerate(blocks.split(BATCH)[:steps], 1):
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step in checks:
            with torch.no_grad():
                total = sum(model(part, labels=part).loss.item() * len(part) for part in validation.split(BATCH))
            losses.append(total / len(validation))
    return losses


def last_fifth(losses):
    return np.array(losses)[CHECKS > 80].mean()


def loss_of(folder, source, is_perfect, **options):
    """`folder` has the text for the tokenizer, and the validation rows."""
    torch.set_num_threads(1)
    tokenizer = train_tokenizer(read_shards(folder / "train"), VOCABULARY)
    blocks = read_blocks(source, tokenizer, **options)
    if is_perfect:
        blocks = blocks[np.random.default_rng(options["seed"]).permutation(len(blocks))]
    loss = last_fifth(train(blocks, read_blocks(folder / "validation.jsonl.zst", tokenizer, shuffle=False)))
    print(f"{source.name}, {options}, perfect={is_perfect}: loss {loss:.3f}", file=sys.stderr, flush=True)
    return loss


def compare(folder, cases, seeds):
    """For each case, by seed, the loss in our order and in a perfect shuffle of its blocks. Also that in no order."""
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        control = pool.submit(loss_of, folder, folder / "train", False, shuffle=False)
        runs = {
            name: [
                [pool.submit(loss_of, folder, source, is_perfect, seed=seed, buffer_bytes=size) for seed in seeds]
                for is_perfect in (False, True)
            ]
            for name, (source, size) in cases.items()
        }
        losses = {name: np.array([[run.result() for run in side] for side in sides]) for name, sides in runs.items()}
        return losses, control.result()
