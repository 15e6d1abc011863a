"""Context parallelism: several ranks share each block, and each computes a part of its tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .._util.arrays import Array
from ..blocks.spec import StreamSpec
from ..tokenization.encoded import IGNORED

_entered: list[Any] = []  # torch's context cannot be nested: leaving the inner one would end both


@dataclass(frozen=True)
class ContextPart:
    """Which tokens of each block are this rank's. With 2 ranks and a block of 8:

    token                  0  1  2  3  4  5  6  7
    rank, if balanced      0  0  1  1  1  1  0  0     torch's way: causal attention costs the same on each
    rank, otherwise        0  0  0  0  1  1  1  1     DeepSpeed's
    """

    rank: int
    size: int
    is_balanced: bool
    mesh: Any = None  # of the ranks that share a block; None under Accelerate and Trainer

    @property
    def is_cut_by_host(self) -> bool:
        """Accelerate hands whole blocks to torch's `context_parallel`, which cuts them."""
        return self.is_balanced and self.mesh is None

    def check(self, spec: StreamSpec) -> None:
        size, multiple = spec.blocks.block_size, self.size * (1 + self.is_balanced)
        if not spec.stages.labeler.predicts_next:
            raise ValueError(
                f"Context parallelism needs objective='clm', and this dataset has {spec.objective.name!r}."
            )
        if size % multiple:
            raise ValueError(
                f"{self.size} context ranks cut a block into {multiple} equal pieces, and {size:,} tokens do not "
                f"divide so. Pass block_size={max(multiple, size - size % multiple)} instead."
            )
        form = None if self.is_cut_by_host else "flex" if self.is_balanced else "flash"
        if spec.blocks.isolate not in (None, form):
            raise ValueError(
                f"This kind of context parallelism would pass over isolate={spec.blocks.isolate!r}, so documents in a "
                f"block would see each other. Leave isolate= out{f', or pass isolate={form!r}' if form else ''}."
            )

    def places(self, length: int, rank: int) -> Array:
        pieces = np.arange(length).reshape(self.size * (1 + self.is_balanced), -1)
        return pieces[[rank, -1 - rank] if self.is_balanced else [rank]].ravel()

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """Our part of a tensor that has an entry for each token."""
        pieces = whole.chunk(self.size * (1 + self.is_balanced), 1)
        return torch.cat([pieces[self.rank], pieces[-1 - self.rank]][: 1 + self.is_balanced], 1)

    def completed(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A whole batch, with all that could no longer be worked out after the cut."""
        ids, batch = batch["input_ids"], dict(batch)
        if "shift_labels" not in batch:
            batch["shift_labels"] = pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        if "position_ids" not in batch:
            batch["position_ids"] = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        batch["target_count"] = count = (batch["shift_labels"] != IGNORED).sum()
        if self.is_balanced:  # DDP and FSDP take the mean over the ranks, so each divides by its share of the count
            batch["num_items_in_batch"] = count.clamp(min=1) / self.size
        return batch

    def cut(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Our part of a completed batch. The edges for flash attention stay whole, as Ulysses attends over all."""
        if self.is_cut_by_host:
            return batch
        part = {name: self.take(own) if getattr(own, "ndim", 0) > 1 else own for name, own in batch.items()}
        if mask := batch.get("attention_mask"):
            by_rank = [self.places(batch["input_ids"].shape[1], rank) for rank in range(self.size)]
            part["attention_mask"] = mask.for_part(by_rank[self.rank], np.concatenate(by_rank))
        elif self.is_balanced:  # without one, transformers takes the jump in the positions for a new document
            part["attention_mask"] = torch.ones_like(part["input_ids"])
        return part

    @contextmanager
    def ring_attention(self) -> Iterator[None]:
        """In it, torch's `scaled_dot_product_attention` also attends over the other ranks' parts."""
        from torch.distributed.tensor.experimental import context_parallel

        if self.mesh is None or _entered:
            yield
            return
        # torch cuts the buffers that it is given, and goes by their length. Our batches are cut already.
        stand_in = torch.zeros(1, 2 * self.size, device=self.mesh.device_type)
        with context_parallel(self.mesh, buffers=[stand_in], buffer_seq_dims=[1], no_restore_buffers={stand_in}):
            _entered.append(self)
            try:
                yield
            finally:
                _entered.pop()
