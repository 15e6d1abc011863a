"""DataLoader workers that 0.2 left in the middle of a round. The last lines wrote their states, under that release."""

import json
import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import unique
from torch.utils.data import DataLoader, get_worker_info

GOLDEN = Path(__file__).parent.parent / "golden" / "workers.json"


def batches(files, states=None):
    """Two workers on three lanes. Each batch comes with its worker's state."""
    return DataLoader(
        unique.dataset(files.fill("a", 3, 300, ["jsonl"]), lanes=3),
        batch_size=5,
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=lambda worker: states and get_worker_info().dataset.load_state_dict(states[worker]),
        collate_fn=lambda blocks: (list(unique.words_of(blocks)), get_worker_info().dataset.state_dict()),
    )


def test_workers_that_share_lanes_go_on_with_the_slots_that_they_had(tmp_path):
    files, saved = unique.Corpus(tmp_path), json.loads(GOLDEN.read_text())
    later = Counter(word for words, _ in batches(files, saved["states"]) for word in words)
    assert Counter(saved["words"]) + later == files.words()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        words, states = zip(*islice(batches(unique.Corpus(folder)), 3), strict=True)
    json.dump({"states": [states[2], states[1]], "words": sorted(set().union(*words))}, sys.stdout)
