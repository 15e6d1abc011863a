"""The time to a new process's first batch, for `releases.py`. Nothing here imports streampack before the clock runs."""

import json
import time
from itertools import islice
from pathlib import Path

import torch  # noqa: F401 - a training script has it anyway
from harness import BATCH, BLOCK, GPT2, Meter
from transformers import AutoTokenizer


def make(folder, tokenizer):
    from streampack import PackedDataset, PackedLoader

    return PackedLoader(PackedDataset(folder, tokenizer, BLOCK), BATCH)


def save(folder, path):
    for _ in islice(loader := make(folder, GPT2), 1000):
        pass
    Path(path).write_text(json.dumps(loader.state_dict()))
    return {}


def start(folder, counts_import):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    if not counts_import:
        from streampack import PackedLoader  # noqa: F401
    meter = Meter()
    next(iter(make(folder, tokenizer)))
    return meter.finish()


def resume(folder, path, pause):
    """`pause` stands for the making of the model, during which the loader loads its engine."""
    loader, state = make(folder, AutoTokenizer.from_pretrained(GPT2)), json.loads(Path(path).read_text())
    time.sleep(pause)
    meter = Meter()
    loader.load_state_dict(state)
    next(iter(loader))
    return meter.finish()
