"""A small model trained for one epoch in streampack's order, in a perfect shuffle of the same blocks, and in none."""

import json
import sys

import numpy as np
import torch
from order_corpora import END, train_tokenizer, zstd
from transformers import LlamaConfig, LlamaForCausalLM

from streampack import PackedDataset, PackedLoader

OURS, PERFECT, NONE = "streampack", "a perfect shuffle", "no shuffle"
ROWS = "perfectly shuffled rows, in the same windows"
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


def compare(folder, seeds, buffer_bytes):
    """For each order, the losses by seed and check."""
    torch.set_num_threads(1)
    source, curves = folder / "train", {OURS: [], PERFECT: [], NONE: [], ROWS: []}
    tokenizer = train_tokenizer(read_shards(source), VOCABULARY)
    validation = read_blocks(folder / "validation.jsonl.zst", tokenizer, shuffle=False)
    # The control has no seed, so one run is all that there is to it.
    curves[NONE].append(train(read_blocks(source, tokenizer, shuffle=False), validation))
    # The blocks of one row always share a window. This shows what that costs, whatever the order of the files.
    rows = np.random.default_rng(0).permutation(np.array(read_shards(source), object)).tolist()
    curves[ROWS].append(train(read_blocks(lambda: rows, tokenizer, buffer_bytes=buffer_bytes), validation))
    for seed in seeds:
        ours = read_blocks(source, tokenizer, seed=seed, buffer_bytes=buffer_bytes)
        shuffled = ours[np.random.default_rng(seed).permutation(len(ours))]
        for name, blocks in {OURS: ours, PERFECT: shuffled}.items():
            curves[name].append(train(blocks, validation))
            loss = last_fifth(np.array(curves[name]))[-1]
            print(f"seed {seed}, {name}: {len(blocks) // BATCH} steps, loss {loss:.3f}", file=sys.stderr, flush=True)
    return {name: np.array(losses) for name, losses in curves.items()}


def last_fifth(losses):
    return losses[:, CHECKS > 80].mean(1)


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, colour, style in ((NONE, "#9aa4b0", "-"), (OURS, "#1f6feb", "-"), (PERFECT, "#24292f", "--")):
        axes.plot(CHECKS, curves[name].mean(0), style, color=colour, label=name)
        axes.fill_between(CHECKS, curves[name].min(0), curves[name].max(0), color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel(f"Percent of the epoch; the mean and range of {len(curves[OURS])} seeds")
    axes.set_ylabel("Validation loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
