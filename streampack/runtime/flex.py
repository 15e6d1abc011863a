"""The mask of isolate="flex". It is imported only when needed, since FlexAttention takes long to import."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from .._util.arrays import Array

_TILE = 128  # FlexAttention's kernels take so many queries and keys at a time


class DocumentMask(BlockMask):
    """Lets each token see its own document. Unlike torch's `BlockMask`, it takes all its tensors along to a device."""

    def __init__(self, tiles: dict[str, torch.Tensor], tokens: dict[str, torch.Tensor], is_causal: bool) -> None:
        """`tokens` has each token's `documents` number. For a part of a block, also the `queries` and `keys` in it."""
        documents, queries, keys = tokens["documents"], tokens.get("queries"), tokens.get("keys")

        def sees(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            if queries is not None and keys is not None:
                query, key = queries[query], keys[key]
            is_same = documents[row, query] == documents[row, key]
            return is_same & (query >= key) if is_causal else is_same

        lengths = documents.shape[1] if queries is None else len(queries), documents.shape[1]
        arguments: dict[str, Any] = {"seq_lengths": lengths, "BLOCK_SIZE": (_TILE, _TILE), "mask_mod": sees}
        arguments.update(tiles)
        super().__init__(**arguments)
        self._tiles, self._tokens, self._is_causal = tiles, tokens, is_causal

    @classmethod
    def of(cls, documents: Array, is_causal: bool, part: tuple[Array, Array] | None = None) -> "DocumentMask":
        """`part` has the places of the queries and of the keys in the block, in the order that the model has them."""
        queries, keys = part or (np.arange(documents.shape[1]),) * 2
        tokens = {"documents": documents} | ({"queries": queries, "keys": keys} if part else {})
        arrays = _tiles(documents, queries, keys, is_causal), tokens
        tiles, tensors = ({name: torch.from_numpy(own) for name, own in each.items()} for each in arrays)
        return cls(tiles, tensors, is_causal)

    def for_part(self, queries: Array, keys: Array) -> "DocumentMask":
        return self.of(self._tokens["documents"].cpu().numpy(), self._is_causal, (queries, keys))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "DocumentMask":
        tiles, tokens = ({name: change(own) for name, own in each.items()} for each in (self._tiles, self._tokens))
        return DocumentMask(tiles, tokens, self._is_causal)

    def to(self, device: Any, non_blocking: bool = False) -> "DocumentMask":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "DocumentMask":
        return self.map(lambda tensor: tensor.cuda(device, non_blocking))

    def __reduce__(self) -> tuple[Any, ...]:
        return DocumentMask, (self._tiles, self._tokens, self._is_causal)


def _tiles(documents: Array, queries: Array, keys: Array, is_causal: bool) -> dict[str, Array]:
    """Which tiles a kernel skips, takes in full, or has to mask. A tile's first and last token are enough to tell."""
    (first_query, last_query), (first_key, last_key) = _ends(queries), _ends(keys)
    low, high = documents[:, first_query, None], documents[:, last_query, None]
    key_low, key_high = documents[:, None, first_key], documents[:, None, last_key]
    is_seen, is_full = (low <= key_high) & (key_low <= high), (low == key_high) & (key_low == high)
    if is_causal:
        is_seen &= last_query[:, None] >= first_key
        is_full &= first_query[:, None] >= last_key
    is_full[:, len(queries) // _TILE :] = is_full[:, :, len(keys) // _TILE :] = False  # these reach past the end
    tiles = {}
    for kind, chosen in (("", is_seen & ~is_full), ("full_", is_full)):
        for side, rows in (("kv", chosen[:, None]), ("q", chosen.swapaxes(1, 2)[:, None])):
            tiles[f"{kind}{side}_num_blocks"] = rows.sum(axis=-1, dtype=np.int32).copy(order="C")
            tiles[f"{kind}{side}_indices"] = np.argsort(~rows, kind="stable").astype(np.int32, order="C")
    return tiles


def _ends(places: Array) -> tuple[Array, Array]:
    starts = np.arange(0, len(places), _TILE)
    return np.minimum.reduceat(places, starts), np.maximum.reduceat(places, starts)
