"""Which rank takes which slot."""

from itertools import islice, product
from math import ceil, gcd

import numpy as np
import pytest
import unique

from streampack.order.dealing import Deal
from streampack.runtime.lending import lent_lanes


@pytest.mark.parametrize(("origin", "in_turn"), [(0, False), (7, False), (5, True)])
def test_each_rank_takes_one_slot_a_round_and_holds_few_lanes(origin, in_turn):
    for lanes, ranks in [*product(range(1, 14), repeat=2), (64, 56), (64, 63), (63, 32)]:
        deal, slots = Deal.of(lanes, ranks, origin, in_turn), np.arange(origin, origin + lanes * ranks)
        takers = deal.takers(slots)
        assert (np.sort(takers.reshape(-1, ranks)) == np.arange(ranks)).all()
        blocks = np.zeros((lanes, ranks), int)
        np.add.at(blocks, (slots % lanes, takers), 1)
        for rank in range(ranks):
            assert deal.slots(rank, origin, lanes).tolist() == slots[takers == rank].tolist()
            assert deal.lanes_of(rank) == np.flatnonzero(blocks[:, rank]).tolist()
        for lane in range(lanes):
            assert sorted(deal.holders(lane)) == np.flatnonzero(blocks[lane]).tolist()
            assert blocks[lane, deal.owner(lane)] == blocks[lane].max()
        if in_turn or gcd(lanes, ranks) == min(lanes, ranks):
            assert (takers == slots % ranks).all()
        if not in_turn:
            assert np.count_nonzero(blocks) == lanes + ranks - gcd(lanes, ranks)
            assert np.count_nonzero(blocks, axis=0).max() <= ceil(lanes / ranks) + 1


def test_a_very_large_job_lends_only_some_lanes():
    def count(lanes, ranks, copies=1, buffer_bytes=8 << 20):
        return len(lent_lanes(Deal.of(lanes, ranks, 0), buffer_bytes, ranks * copies))

    assert (count(64, 64), count(64, 32), count(64, 56), count(8, 64)) == (0, 0, 48, 8)
    assert (count(1024, 896), count(64, 4096), count(64, 512, copies=8), count(64, 56, 1, 1 << 30)) == (256, 8, 8, 2)


def test_a_ranks_blocks_do_not_depend_on_its_batch_size(tmp_path):
    files = unique.Corpus(tmp_path).fill("a", suffixes=["jsonl"])

    def blocks(size):
        loader = unique.loader(files, batch_size=size, lanes=4, rank=1, world_size=3, epochs=None)
        return [row for batch in islice(loader, 30 // size) for row in batch["input_ids"].tolist()]

    assert blocks(1) == blocks(5) == blocks(6)
