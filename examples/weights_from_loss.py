"""Train a tiny GPT-2, and give more weight to the sources with a higher loss. Run it again and it resumes.

Each path is one source. Without any, the sources are Python's standard library and its language reference. The rule
here is the simplest one: DoReMi compares each loss with a reference model's, and ADO with a fitted learning curve.
"""

from itertools import islice
from pydoc_data.topics import topics

import common
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

from streampack import PackedDataset, PackedLoader, Source

SMOOTHING = 0.2  # so much of the mixture stays even, so that every source goes on being measured

parser = common.parser(__doc__)
parser.set_defaults(buffer_bytes=1 << 20, save_every=10)  # the weights change just before each checkpoint
options = parser.parse_args()
rank, world_size, device = common.join_ranks()
tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
data = {path: path for path in options.data} or {"code": common.corpus(options), "prose": lambda: list(topics.values())}
dataset = PackedDataset(
    [Source(paths, name=name, weight=1) for name, paths in data.items()],
    tokenizer,
    options.block_size,
    text=options.text,
    epochs=None,
    buffer_bytes=options.buffer_bytes,
    extras=["source_ids"],
)
loader = PackedLoader(dataset, common.per_rank(options.batch_size, world_size), device=device)
model = common.tiny_gpt2(tokenizer, options.block_size).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
parts, path, done = {"model": model, "optimizer": optimizer, "loader": loader}, options.output / "checkpoint.pt", 0
if path.exists():
    checkpoint = torch.load(path, "cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])  # the loader's state brings back the last weights
    done = checkpoint["step"]
wrapped = DistributedDataParallel(model) if world_size > 1 else model

totals = torch.zeros(2, len(data), device=device)  # each source's loss and targets since the last change
for step, batch in enumerate(islice(loader, max(0, options.steps - done)), start=done + 1):
    labels, owners = batch["labels"][:, 1:], batch["source_ids"][:, 1:]
    is_target = labels != -100
    losses = cross_entropy(wrapped(batch["input_ids"]).logits[:, :-1][is_target], labels[is_target], reduction="none")
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    totals.index_add_(1, owners[is_target], torch.stack([losses.detach(), torch.ones_like(losses)]))

    if step % options.save_every == 0:
        if world_size > 1:
            dist.all_reduce(totals)  # every rank must pass the same weights
        means = (totals[0] / totals[1]).nan_to_num(nan=(totals[0].sum() / totals[1].sum()).item())
        weights = (1 - SMOOTHING) * means.softmax(0) + SMOOTHING / len(data)
        loader.change(weights=dict(zip(data, weights.tolist(), strict=True)))
        if rank == 0:
            for name, share, loss, weight in zip(data, totals[1] / totals[1].sum(), means, weights, strict=True):
                print(f"step {step}: {name} had a share of {share:.0%} and a loss of {loss:.2f}, and gets {weight:.0%}")
            common.save_atomically({name: part.state_dict() for name, part in parts.items()} | {"step": step}, path)
        totals.zero_()
if world_size > 1:
    dist.barrier()  # a launcher may kill all ranks once one has exited
    dist.destroy_process_group()
