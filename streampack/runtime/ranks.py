"""A dataset's rank, which is looked up whenever a loop begins and never when the dataset is made."""

from typing import Any, NamedTuple

from ..errors import StreamPackError, warn_once
from ..state.codec import digest
from ..state.run import Position
from . import cluster
from .agreement import agree
from .coordinator import Neighbour, PassCoordinator, Peers, Place
from .replicas import Replicas, split_dimension, unknown_replicas


class ConsumerRank(NamedTuple):
    """One of `size` consumers, which are ranks or DataLoader workers. `order.dealing` says which slots it takes."""

    rank: int
    size: int
    is_worker: bool = False

    @property
    def is_in_step(self) -> bool:
        """Ranks move through the slots together. A lone rank and a DataLoader's worker have nobody to match."""
        return self.size > 1 and not self.is_worker


class Ranks:
    """Knows which rank this process is for one dataset, and puts it in touch with the others."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.chosen: tuple[int, int] | None = None
        if rank is not None and world_size is not None:
            if rank >= world_size:
                raise ValueError(f"Ranks count from 0, so rank={rank} has to be below world_size={world_size}.")
            self.chosen = rank, world_size
        elif rank is not None or world_size is not None:
            raise ValueError("Give both rank and world_size, or neither.")
        self._of_parent: tuple[int, int] | None = None
        self._began_alone = self._parent_has_group = False
        self._names: dict[tuple[Peers, int], str] = {}
        self.replicas: Replicas | None = None
        self._split_in_parent: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        found = {"_of_parent": cluster.find_rank(), "_parent_has_group": cluster.has_group()}
        return {**vars(self), **found, "_split_in_parent": split_dimension(), "_names": {}}

    def among(self, replicas: Replicas | None) -> "Ranks":
        """The same for a loader that knows how the job's model is split."""
        if replicas and self.chosen and self.chosen[1] > replicas.own[1]:
            raise ValueError(
                f"The PackedDataset has world_size={self.chosen[1]}, but the job has {replicas.own[1]} replica(s) of "
                "the model, whose ranks need the same batches. Leave rank= and world_size= out."
            )
        other = Ranks.__new__(Ranks)
        vars(other).update(vars(self), replicas=replicas)
        return other

    def check_replicas(self) -> None:
        if not (self.chosen or self.replicas) and (dimension := self._split_in_parent or split_dimension()):
            raise unknown_replicas(dimension)

    def has_group(self) -> bool:
        """In a worker: whether its rank is one of a process group."""
        return self._parent_has_group or cluster.has_group()

    def find(self, in_worker: bool = False) -> tuple[int, int]:
        inherited = self._of_parent if in_worker and not cluster.has_group() else None
        return self.chosen or (self.replicas and self.replicas.own) or inherited or cluster.find_rank()

    @property
    def world_size(self) -> int:
        return self.find()[1]

    def begin_loop(self, is_finite: bool) -> ConsumerRank:
        rank, world_size = self.find()
        self._began_alone = world_size == 1 and not self.chosen and not cluster.has_group()
        if world_size > 1 and is_finite and not cluster.find_peers(world_size):
            warn_once(
                "without a process group, ranks cannot agree on where a pass ends, and can get different numbers of "
                "batches. Call init_process_group before iterating, or use epochs=None and a fixed number of steps."
            )
        return ConsumerRank(rank, world_size)

    def join(self, consumer: ConsumerRank, timeout: float, position: Position) -> PassCoordinator | None:
        """Meet the other ranks at a position, if there is a way to reach them."""
        self.check_replicas()  # only now, since Lightning begins a loop before it lets us know of its mesh
        rank, world_size, _ = consumer
        by_process = self.replicas.of_process if self.replicas and not self.chosen else range(world_size)
        if not (peers := cluster.find_peers(len(by_process))):
            return None
        stream = peers, digest(position.run.record)
        if stream not in self._names:
            self._names[stream] = peers.name_stream(f"{stream[1]:x}")
        name = f"{self._names[stream]}/{position.lanes}/{world_size}/{position.pass_number}"
        # With chosen ranks, the processes may rightly read different datasets.
        following = (peers.process_rank + 1) % len(by_process)
        neighbour = None if self.chosen else Neighbour(following, by_process[following], position.slot)
        return PassCoordinator(
            peers, name, rank, world_size, timeout, neighbour, Place(stream[1], position.pass_number)
        )

    def agree(self, position: Position, slot: int, values: str, timeout: float) -> None:
        """Raise unless every process asks for this change at this position. `slot` is that of its next batch."""
        world_size, processes = self.world_size, cluster.find_rank()[1]
        peers = cluster.find_peers(processes)
        if peers and (not self.chosen or world_size == processes):
            place = Place(digest(position.run.record), position.pass_number, slot)
            wish = f"{values} after {position.slot:,} blocks of pass {position.pass_number}"
            agree(peers, processes, place, wish, timeout)
        elif world_size > 1:
            warn_once(
                "loader.change() cannot check that all ranks pass the same values. For that check, call "
                "init_process_group, and give the PackedLoader mesh= in place of the dataset's rank= and world_size=."
            )

    def check_unchanged(self) -> None:
        if self._began_alone and cluster.has_group() and cluster.find_rank()[1] > 1:
            raise StreamPackError(
                "This loop began as the only rank, and a process group has been made since, so every rank would get "
                "the same data. Call init_process_group before iterating."
            )
