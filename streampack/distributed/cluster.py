"""Where this process stands among the ranks, and how many CPUs are its share."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .store import PeerStore

_LAUNCHERS = (  # the variables for rank, world size and ranks on this node
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),  # set by srun, not by sbatch alone
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_MOST_THREADS = 8
_peers: dict[object, PeerStore] = {}


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank() -> tuple[int, int]:
    """The rank and the world size: the process group's, or else the launcher's."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    for rank, size, _ in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def find_peers(world_size: int) -> PeerStore | None:
    if not has_group() or not 1 < world_size <= dist.get_world_size():
        return None
    if dist.group.WORLD not in _peers:
        store: Any = dist.distributed_c10d._get_default_store()  # noqa: SLF001 - torch has no public way
        with suppress(AttributeError, RuntimeError):
            store = store.clone()  # a connection of our own is not held up while torch waits on its one
        _peers[dist.group.WORLD] = PeerStore(store, dist.get_rank())
    return _peers[dist.group.WORLD]


def usable_cpus() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        usable = min(usable, int(quota) // int(period))
    return usable


def default_threads(consumers_a_rank: int = 1) -> int:
    """The CPUs that this process may use, less those that other ranks on the node need of them."""
    usable = usable_cpus()
    counts = (re.match(r"\d+", os.environ.get(local, "")) for _, _, local in _LAUNCHERS)
    neighbours = next((int(count[0]) for count in counts if count), dist.get_world_size() if has_group() else 1)
    if "LOCAL_WORLD_SIZE" not in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        share = min(usable, int(os.environ["SLURM_CPUS_PER_TASK"]))  # srun has already divided them
    else:
        share = usable // neighbours
    return max(1, min(_MOST_THREADS, share // consumers_a_rank))
