"""Where this process stands among the ranks, and how many CPUs are its share."""

import os
import re
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..storage.sharing import share_through
from .coordinator import Peers
from .lookups import SharedLookups
from .store import PEER_TIMEOUT, Store

_LAUNCHERS = (  # the variables for rank, world size and ranks on this node
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),  # set by srun, not by sbatch alone
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_MOST_THREADS = 8
_peers: dict[object, Peers] = {}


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


def find_peers(world_size: int) -> Peers | None:
    if not has_group() or not 1 < world_size <= dist.get_world_size() or dist.get_backend() == "fake":  # a dry run
        return None
    if dist.group.WORLD not in _peers:
        store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 - torch has no public way
        _peers[dist.group.WORLD] = Peers(Store(partial(_own_connection, store)), dist.get_rank())
    return _peers[dist.group.WORLD]


def _own_connection(store: Any) -> Any:
    """It is not held up while torch waits on its one."""
    with suppress(AttributeError, RuntimeError):
        store = store.clone()
        store.set_timeout(timedelta(seconds=PEER_TIMEOUT))
    return store


def share_lookups() -> None:
    """Through the process group's store. Before there is a group, torchrun's store serves."""
    world_size = find_rank()[1]
    if peers := find_peers(world_size):
        share_through(_lookups(peers.store))
    elif world_size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        share_through(_lookups(_launchers_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))))
    else:
        share_through(None)


_lookups = cache(SharedLookups)


@cache
def _launchers_store(host: str, port: int) -> Store:
    return Store(lambda: dist.TCPStore(host, port, timeout=timedelta(seconds=PEER_TIMEOUT)))  # type: ignore[attr-defined]


def usable_cpus(root: Path = Path("/")) -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                usable = min(usable, max(1, quota // period)) if quota > 0 else usable
    return usable


def _control_groups(root: Path) -> set[Path]:
    """The folders that may hold a limit on this process's CPU time: those of its own group and of each above it."""
    paths = {Path()}
    with suppress(OSError):
        for controllers, path in re.findall(r"^\d+:([^:]*):/(.*)$", (root / "proc/self/cgroup").read_text(), re.M):
            if not controllers or "cpu" in controllers.split(","):
                paths |= {Path(path), *Path(path).parents}
    return {root / "sys/fs/cgroup" / mount / path for mount in ("", "cpu", "cpu,cpuacct") for path in paths}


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
