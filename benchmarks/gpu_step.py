"""The step time of a compiled GPT-2 124M in bf16 fed by streampack, against tokens that are on the GPU already.

    python benchmarks/gpu_step.py CORPUS

The process keeps to four cores. The two ways take turns, and the figure is the median ratio of the rounds.
"""

import argparse
import os
import statistics
import sys
import time
from itertools import islice

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from streampack import PackedDataset, PackedLoader, Preemption

TARGET = 1.005


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--device", default="cuda")
    for name, default in {"steps": 200, "rounds": 7, "batch-size": 16, "block-size": 1024, "layers": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped the step time: it needs a CUDA GPU.")
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    model = GPT2LMHeadModel(GPT2Config(n_layer=options.layers, use_cache=False)).to(options.device)
    optimizer, compiled = torch.optim.AdamW(model.parameters(), fused=True), torch.compile(model, dynamic=False)
    dataset = PackedDataset(options.corpus, "openai-community/gpt2", options.block_size, epochs=None)
    loader = PackedLoader(dataset, options.batch_size, device=options.device)
    ready, device = list(islice(loader, options.steps)), torch.get_device_module(options.device)

    def seconds(batches, should_stop):
        device.synchronize()
        began = time.perf_counter()
        for batch in islice(batches, options.steps):
            with torch.autocast(options.device, torch.bfloat16):
                loss = compiled(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            should_stop()
        device.synchronize()
        return time.perf_counter() - began

    seconds(ready, bool)  # it compiles, and the loader finishes reading ahead
    with Preemption() as preemption:
        rounds = [(seconds(loader, preemption.should_stop), seconds(ready, bool)) for _ in range(options.rounds)]
    ratio = statistics.median(ours / ideal for ours, ideal in rounds)
    step = 1000 * statistics.median(ideal for _, ideal in rounds) / options.steps
    print(f"A step takes {step:.2f} ms on ready tokens, and {ratio:.4f} times that from us. The target is {TARGET}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
