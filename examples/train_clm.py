"""Train a tiny GPT-2 in a plain loop, alone or under torchrun or srun. Run it again and it resumes.

With no arguments it is a demonstration: it trains, stops, resumes in a new process and checks the batches.
"""

import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import mean

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from transformers import AutoTokenizer

from streampack import PackedLoader, Preemption, StreamPackError


def train(options, preemption: Preemption) -> bool:
    """Whether the run is finished."""
    rank, world_size, device = common.join_ranks()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    dataset = common.causal_dataset(options, tokenizer)
    loader = PackedLoader(dataset, common.per_rank(options.batch_size, world_size), device=device)
    model = common.tiny_gpt2(tokenizer, options.block_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    path, history = options.output / "checkpoint.pt", []
    if path.exists():
        checkpoint = torch.load(path, "cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        history = checkpoint["history"]
    wrapped = DistributedDataParallel(model) if world_size > 1 else model

    with tqdm(total=options.steps, initial=len(history), unit="step", disable=rank > 0) as bar:
        for batch in islice(loader, max(0, options.steps - len(history))):
            loss = wrapped(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append((loss.item(), common.digest(batch)))
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
            bar.update()

            stops = preemption.should_stop() or len(history) in (options.stop_at, options.steps)
            if rank == 0 and (stops or len(history) % options.save_every == 0):
                states = {name: part.state_dict() for name, part in parts.items()}
                common.save_atomically({**states, "history": history}, path)
            if stops:
                break
    if rank == 0:
        print(f"Saved step {len(history)} of {options.steps} in {path}", flush=True)
    if world_size > 1:
        dist.barrier()  # a launcher may kill all ranks once one has exited
        dist.destroy_process_group()
    return len(history) >= options.steps


def demonstrate(options) -> None:
    half = options.steps // 2
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--output", folder]
        print(f"Training on Python's standard library, and stopping at step {half}.", flush=True)
        if subprocess.run([*command, "--stop-at", str(half)]).returncode != common.REQUEUE:
            raise SystemExit("The first process failed.")
        print("Resuming in a new process.", flush=True)
        subprocess.run(command, check=True)
        losses, digests = zip(*torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["history"], strict=True)

    loader = PackedLoader(common.causal_dataset(options, options.tokenizer), options.batch_size)
    if list(digests) != [common.digest(batch) for batch in islice(loader, options.steps)]:
        raise SystemExit("The batches differ from those of a run that never stopped.")
    first, last = mean(losses[:5]), mean(losses[-5:])
    if not last < first:
        raise SystemExit(f"The loss did not fall: {first:.2f} at first, {last:.2f} at last.")
    print(f"The loss fell from {first:.2f} to {last:.2f}.")
    print(f"All {options.steps} batches are exactly those of a run that never stopped.")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    options = parser.parse_args()
    try:
        if len(sys.argv) == 1:
            demonstrate(options)
        else:
            with Preemption(options.time_limit) as preemption:
                sys.exit(0 if train(options, preemption) else common.REQUEUE)
    except StreamPackError as error:
        sys.exit(f"error: {error}")
