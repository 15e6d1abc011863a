"""New weights every 100 steps: the state's size, the CPU time of a change and of a resume, and each source's share."""

import json
import random
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import tokenizers
from harness import GPT2, print_table

from streampack import PackedDataset, PackedLoader, Source

NAMES, STEPS = "abc", 100


def make(folder, tokenizer, options):
    sources = [Source(f"{folder}/{name}", name=name, weight=1, max_characters=options.max_characters) for name in NAMES]
    settings = {"epochs": None, "buffer_bytes": options.buffer_bytes, "lanes": options.lanes}
    return PackedLoader(PackedDataset(sources, tokenizer, options.block_size, **settings), options.batch, threads=1)


def resume_seconds(loader, state):
    """The least of three times, up to the first batch."""
    times = []
    for _ in range(3):
        began = time.process_time()
        loader.load_state_dict(state)
        next(loader)
        times.append(time.process_time() - began)
    loader.close()
    return min(times)


def tokens_of(loader):
    return np.array([source.tokens for source in loader.stats.sources.values()])


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--changes", type=int, nargs="+", default=[1, 10, 100, 1000], help="after which to measure")
    for name, default in [("buffer-bytes", 8 << 20), ("block-size", 1024), ("batch", 8), ("lanes", 1)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--max-characters", type=int, help="of a row, for a small window")
    options, tokenizer, rng = parser.parse_args(), tokenizers.Tokenizer.from_pretrained(GPT2), random.Random(0)
    texts, rows, misses, times = harness.read_texts(options.corpus), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate(NAMES):
            harness.write_jsonl(Path(folder, name), texts[index::3])
        loader, resumed = make(folder, tokenizer, options), make(folder, tokenizer, options)
        next(loader)
        for number in range(1, max(options.changes) + 1):
            weights, before, began = (
                np.array([rng.random() + 0.05 for _ in NAMES]),
                tokens_of(loader),
                time.process_time(),
            )
            loader.change(weights=dict(zip(NAMES, weights, strict=True)))
            for _ in range(STEPS):
                next(loader)
            times.append(time.process_time() - began)
            tokens = tokens_of(loader) - before
            misses.append(np.abs(tokens / tokens.sum() - weights / weights.sum()).max())
            if number in options.changes:
                state = loader.state_dict()
                loader.close()  # so that its threads do not count
                size, seconds = len(json.dumps(state)) / 1e3, resume_seconds(resumed, state)
                figures = f"{size:.0f}", f"{seconds:.3f}", f"{np.median(times[-10:]):.3f}", f"{max(misses):.3f}"
                rows.append([number, *figures])
    print_table(
        ["Changes", "State, kB", "Resume, CPU s", "A change and 100 steps, CPU s", "Worst miss of a share"], rows
    )


if __name__ == "__main__":
    main()
