"""How the ranks agree after which step to stop."""

import uuid
from contextlib import suppress
from itertools import count

import torch
import torch.distributed as dist

from .._util.threads import logging_stall
from .coordinator import Peers

_STEPS_KEPT = 1000  # far more than one rank can be ahead of another


def vote_on_cpus(wish: bool) -> bool:
    vote = torch.tensor([int(wish)], device="cpu")
    with logging_stall("waiting for the other ranks to call should_stop()"):
        dist.all_reduce(vote, dist.ReduceOp.MAX)
    return bool(vote.item())


class VoteInStore:
    """For a job with only NCCL, where reading a collective's result would wait for the GPU to finish its step.

    The first rank to finish a step settles in the job's store whether it is the last. A rank that wants to stop takes
    the first step that is not settled yet. So no rank waits for another, and all read the same answers.
    """

    def __init__(self, peers: Peers) -> None:
        names = [uuid.uuid4().hex]  # torchrun's store outlives a restart, with the old answers in it
        with logging_stall("waiting for the other ranks to call should_stop()"):
            dist.broadcast_object_list(names)
        self._peers, self._name, self._step = peers, f"stop/{names[0]}", 0

    def __call__(self, wish: bool) -> bool:
        store, self._step = self._peers.store, self._step + 1
        if self._peers.process_rank == 0 and self._step > _STEPS_KEPT:
            store.delete([f"{self._name}/{self._step - _STEPS_KEPT}"])
        with suppress(RuntimeError):  # the store goes with rank 0, which may have made its last step
            for step in count(self._step):
                if (is_last := store.settle(f"{self._name}/{step}", wish)) or not wish:
                    return bool(is_last) and step == self._step
        return wish
