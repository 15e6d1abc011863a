"""What each process does in test_live_ranks.py: `live_program.py FOLDER`."""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import unique
from support import digests
from torch.distributed.device_mesh import init_device_mesh

from streampack import PackedLoader, Source, StreamPackError
from streampack.runtime import store
from streampack.state import folding


def loader(**options):
    sources = [Source(folder / name, name=name, weight=1) for name in "ab"]
    return PackedLoader(unique.dataset(sources, vocabulary=2000), 2, threads=1, peer_timeout=1.5, **options)


def error_of(change, **values):
    try:
        change(**values)
    except (StreamPackError, ValueError) as error:
        return str(error)


def whole_pass():
    live, batches = loader(), []
    for weight in range(1, 5):
        batches += islice(live, 2)
        time.sleep(2.5 * (weight == 2 and rank == 0))  # it is only late, as when it saves a checkpoint
        live.change(weights={"b": weight}, block_size=4 + 4 * weight)
    batches += islice(live, 1)
    state, rest = live.state_dict(), list(live)
    rows = [batch["input_ids"].tolist() for batch in rest]
    return {"words": list(unique.words_of(batches + rest).elements()), "state": state, "rest": rows}


def mistakes():
    live, errors = loader(), {}
    found = digests(live, 2)
    errors["values"] = error_of(live.change, weights={"a": 1 + rank * 1e-9})
    for caller in range(2):
        errors[f"only {caller}"] = error_of(live.change, block_size=8) if rank == caller else None
        found += digests(live, 1)
        dist.barrier()  # the other rank waits here, as it would for the gradients
    found += digests(live, 1)
    live.change(block_size=8)
    return {"errors": errors, "unchanged": found == digests(loader(), 5), "shape": list(next(live)["labels"].shape)}


def context():
    live = loader(mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)))
    next(live)
    errors = [error_of(live.change, block_size=30), error_of(live.change, block_size=24 + 4 * rank)]
    live.change(block_size=28)
    return {"errors": errors, "positions": next(live)["position_ids"][0].tolist()}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    store.HEARTBEAT_SECONDS, folding._KEPT = 0.1, 1
    dist.init_process_group("gloo")
    if rank == 0:  # as an attempt before a restart has left them
        for key, value in {
            "call": "old",
            "answer/1": ["old", "one", "other"],
            "verdict/1": ["one", "A fault."],
        }.items():
            dist.distributed_c10d._get_default_store().set(f"streampack/change/{key}", json.dumps(value))
    dist.barrier()
    results = {scenario.__name__: scenario() for scenario in (whole_pass, mistakes, context)}
    (folder / f"rank{rank}.json").write_text(json.dumps(results))
    dist.barrier()
