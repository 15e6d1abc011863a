"""A recipe with filters, columns, token files and a split, through live changes and restarts at random."""

import random
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
import unique
from support import through_json, write
from unique import words_of

from streampack import PackedDataset, PackedLoader

VOCABULARY = 5000


@pytest.mark.parametrize("seed", range(3))
def test_every_kept_word_comes_once_on_one_side(tmp_path, seed):
    rng, ids, expected = random.Random(seed), count(5), Counter()
    for number in range(3):
        rows = []
        for _ in range(rng.choice([40, 150])):
            own, language, score = list(islice(ids, rng.choice([1, 3, 14]))), rng.choice("aabcd"), rng.randrange(5)
            rows.append({"text": " ".join(f"w{id}" for id in own), "language": language, "score": score})
            expected.update(own * (language != "d" and score > 0))
        write(tmp_path / "web" / f"{number}.{rng.choice(['jsonl', 'jsonl.zst', 'parquet', 'csv'])}", rows)
    documents = [list(islice(ids, rng.choice([2, 9, 40]))) for _ in range(40)]
    expected.update(id for own in documents for id in own)
    np.array([id for own in documents for id in (*own, 2)], np.uint16).tofile(tmp_path / "train.bin")
    web = {"data": str(tmp_path / "web"), "name": "web", "filters": [["score", ">", 0]]}
    web["by"] = {"column": "language", "weights": {"a": 2, "b": 1, "c": 1}}
    recipe = {"source": [web, {"data": str(tmp_path / "train.bin"), "dtype": "uint16", "name": "ready", "weight": 2}]}
    recipe |= {"block_size": 16, "buffer_bytes": 900, "lanes": rng.randint(1, 3), "validation": rng.choice([0.15, 101])}
    recipe |= {"packing": rng.choice(["concat", "best-fit"]), "isolate": rng.choice([None, "flex"]), "seed": seed}
    if recipe["validation"] > 1:
        recipe["validation"] = {"web/a": 101, "web/b": 0.1, "web/c": 0.1, "ready": 101}

    def job(state):
        dataset = PackedDataset.from_config(recipe, tokenizer=unique.tokenizer(VOCABULARY))
        loader = PackedLoader(dataset, rng.randint(1, 3), threads=1).with_guarded_loss()
        if state:
            loader.load_state_dict(through_json(state))
        return loader

    loader, found = job(None), Counter()
    held_out = words_of(PackedLoader(loader.dataset.held_out(), 8).with_guarded_loss())
    for _ in range(6):
        found += words_of(islice(loader, rng.randint(0, 3)))
        if rng.random() < 0.7:
            weights = {name: rng.choice([0, 1, 5]) for name in rng.sample(["web/a", "web/b", "ready"], 2)}
            loader.change(weights=weights, block_size=rng.choice([None, 12, 20]))
        if rng.random() < 0.5:
            loader = job(loader.state_dict())
    loader.change(weights=dict.fromkeys(["web/a", "web/b", "ready"], 1))
    assert held_out and found + words_of(loader) + held_out == expected
    assert words_of(PackedLoader(loader.dataset.held_out(), 8).with_guarded_loss()) == held_out
    assert words_of(loader) + held_out == expected
