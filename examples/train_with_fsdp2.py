"""Train a tiny GPT-2 whose weights are shared out among the ranks, with FSDP2 and torch.distributed.checkpoint.

    torchrun --nproc-per-node 2 examples/train_with_fsdp2.py

Run it again and it resumes, also on another number of ranks.
"""

import sys
from itertools import islice

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

from streampack import PackedLoader, Preemption

options = common.parser(__doc__).parse_args()
rank, world_size, device = common.join_ranks()
if world_size == 1:
    sys.exit("FSDP2 needs several ranks. Start this with torchrun --nproc-per-node 2.")
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
batch_size = common.per_rank(options.batch_size, world_size)
loader = PackedLoader(common.causal_dataset(options, tokenizer), batch_size, device=device)
model, mesh = common.tiny_gpt2(tokenizer, options.block_size), init_device_mesh(device.type, (world_size,))
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def checkpoint() -> dict:
    """The loader goes in as it is. One rank's state serves all, so it needs no key for each rank."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "loader": loader}


step = max((int(folder.name.removeprefix("step-")) for folder in options.output.glob("step-*")), default=0)
if step:
    dcp.load(saved := checkpoint(), checkpoint_id=options.output / f"step-{step}")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

with Preemption(options.time_limit) as preemption:
    for batch in islice(loader, max(0, options.steps - step)):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, batch {common.digest(batch)}", flush=True)
        if preemption.should_stop() or step % options.save_every == 0 or step == options.steps:
            # Renamed once it is whole, so that a kill while saving leaves no half checkpoint to pick.
            dcp.save(checkpoint(), checkpoint_id=options.output / "unfinished")
            if rank == 0:
                (options.output / "unfinished").rename(options.output / f"step-{step}")
            dist.barrier()
        if preemption.stopped:
            break
dist.destroy_process_group()
sys.exit(0 if step >= options.steps else common.REQUEUE)
