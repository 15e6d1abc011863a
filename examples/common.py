"""What the examples share: text to train on, a small model, a process group, and saving that survives a kill."""

import argparse
import hashlib
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from streampack import PackedDataset

REQUEUE = 75  # the exit code for "saved, and not finished"


def parser(description: str, tokenizer: str = "openai-community/gpt2", block_size: int = 64) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("data", nargs="*", help="paths, globs, folders or URLs; without any, Python's standard library")
    add("--tokenizer", default=tokenizer, help="a Hub name or a folder")
    add("--text", default="text", help="the column with the text")
    add("--output", type=Path, default=Path("checkpoints"), help="where to save, and to resume from")
    add("--steps", type=int, default=40, help="optimizer steps in the whole run")
    add("--save-every", type=int, default=20, help="steps between checkpoints")
    add("--block-size", type=int, default=block_size, help="tokens in a block")
    add("--batch-size", type=int, default=8, help="blocks in a step, over all ranks")
    add("--buffer-bytes", type=int, default=8 << 20, help="text in a window")
    add("--time-limit", type=float, help="save and stop before this many seconds have passed")
    return parser


def corpus(options: argparse.Namespace) -> list[str]:
    return options.data or [os.path.join(sysconfig.get_path("stdlib"), "*.py")]


def causal_dataset(options: argparse.Namespace, tokenizer) -> PackedDataset:
    return PackedDataset(
        corpus(options),
        tokenizer,
        options.block_size,
        text=options.text,
        epochs=None,
        buffer_bytes=options.buffer_bytes,
    )


def training_arguments(options: argparse.Namespace, output: Path, steps: int):
    from transformers import TrainingArguments  # needs accelerate, which the plain loop does not

    return TrainingArguments(
        str(output),
        max_steps=steps,
        per_device_train_batch_size=per_rank(options.batch_size, int(os.environ.get("WORLD_SIZE", 1))),
        learning_rate=3e-3,
        save_steps=options.save_every,
        save_total_limit=2,
        logging_steps=min(5, steps),
        use_cpu=not torch.cuda.is_available(),
    )


def per_rank(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        raise SystemExit(f"--batch-size {batch_size} cannot be shared among {world_size} ranks")
    return batch_size // world_size


def tiny_gpt2(tokenizer, block_size: int) -> GPT2LMHeadModel:
    """Without dropout: its random state belongs to a rank, and would not carry over to other hardware."""
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_positions": block_size, "n_embd": 48, "n_layer": 2, "n_head": 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **ids, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    model.loss_type = "ForCausalLM"
    return model


def join_ranks() -> tuple[int, int, torch.device]:
    """The rank, world size and device, under torchrun, under srun, or alone."""
    variables = os.environ
    rank = int(variables.get("RANK", variables.get("SLURM_PROCID", 0)))
    world_size = int(variables.get("WORLD_SIZE", variables.get("SLURM_STEP_NUM_TASKS", 1)))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        local_rank = int(variables.get("LOCAL_RANK", variables.get("SLURM_LOCALID", 0)))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", rank=rank, world_size=world_size)
    return rank, world_size, device


def digest(batch: dict) -> str:
    return hashlib.sha256(batch["input_ids"].cpu().numpy().tobytes()).hexdigest()[:12]


def save_atomically(checkpoint: dict, path: Path) -> None:
    """Whenever the process is killed, `path` is the old checkpoint or the new one, and whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
