"""Random chains of changes that test_model.py does not make: files are deleted and replaced, and bookmarks get lost."""

import random
from collections import Counter
from itertools import islice

import pytest
import unique
from support import digests, through_json
from unique import words_of

from streampack import MaskedLM, Source

NAMES = ["web", "wiki", "code", "chat"]
VOCABULARY = 5000
SUFFIXES = ["jsonl", "jsonl.zst", "parquet", "csv", "json", "arrow"]


class Plan:
    """The settings of a run, which change at random, and an account of what must arrive."""

    def __init__(self, folder, seed, deletes):
        self.rng, self.corpus, self.deletes = random.Random(seed), unique.Corpus(folder, seed), deletes
        rng = self.rng
        for name in NAMES:
            self.corpus.fill(name, rng.randint(2, 4), 150, rng.sample(SUFFIXES, 3))
        self.weights = {name: rng.choice([1, 2, 0.1]) for name in NAMES[: rng.randint(1, 3)]}  # of those listed
        self.removed, self.excluded, self.appended = set(), set(), Counter()
        self.is_masked = rng.random() < 0.4
        self.options = {"block_size": 16, "packing": "concat", "epochs": 1, "buffer_bytes": rng.choice([500, 1400])}
        self.options |= {
            "lanes": rng.randint(1, 4),
            "shuffle": rng.random() < 0.85,
            "seed": seed,
            "vocabulary": VOCABULARY,
        }
        self.options |= {"objective": MaskedLM() if self.is_masked else "clm", "allow_changes": True}

    def files(self, source):
        return [name for name in self.corpus.texts if name.startswith(source) and name not in self.removed]

    def change(self):
        rng, name = self.rng, self.rng.choice(NAMES)
        others = any(weight for other, weight in self.weights.items() if other != name)
        match rng.choice(["weight", "pause", "unlist", "order", "add", "remove", "replace", "size", "packing", "more"]):
            case "weight":
                self.weights[name] = rng.choice([1, 3, 0.05])
            case "pause" if others:
                self.weights[name] = 0
            case "unlist" if others:
                self.weights.pop(name, None)
            case "order":
                self.weights = dict(rng.sample(list(self.weights.items()), len(self.weights)))
            case "add":
                folder = rng.choice(["", "more/"])
                self.corpus.add(f"{name}/{folder}new{len(self.corpus.texts)}.{rng.choice(SUFFIXES)}", 150)
            case "remove" if len(self.files(name)) > 1:
                self.removed.add(file := rng.choice(self.files(name)))
                (self.corpus.folder / file).unlink() if self.deletes else self.excluded.add(file)
            case "replace" if self.deletes:
                file, more = rng.choice(self.files(name)), self.corpus.documents(20)
                self.corpus.texts[file] += more
                self.appended += unique.words_in(more)
                (self.corpus.folder / file).unlink()  # the last job's threads may still have the old one mapped
                unique.write(self.corpus.folder / file, self.corpus.texts[file])
            case "size":
                self.options["block_size"] = rng.choice([8, 16, 21, 64])
            case "packing":
                self.options["packing"] = rng.choice(["concat", "best-fit", "none"])
            case "more" if self.is_masked and rng.random() < 0.5:
                self.options["objective"] = MaskedLM(rng.choice([0.1, 0.3]), whole_word=rng.random() < 0.5)
            case "more":
                self.options["epochs"] = 2

    def ranks(self, world_size, batch_size, states):
        excluded = {name: [file for file in self.excluded if file.startswith(name)] for name in NAMES}
        sources = [
            Source(self.corpus.folder / name, name=name, weight=weight, exclude=excluded[name])
            for name, weight in self.weights.items()
        ]
        options = self.options | {"world_size": world_size}
        loaders = (unique.loader(sources, states, batch_size, rank=rank, **options) for rank in range(world_size))
        return [loader.with_guarded_loss() for loader in loaders]  # stand-ins are checked in test_model.py

    def allowed(self):
        return self.corpus.words(
            *(file for name, weight in self.weights.items() if weight for file in self.files(name))
        )


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_every_remaining_token_arrives_once_an_epoch(tmp_path, seed):
    plan, found, repeated, states = Plan(tmp_path, seed, deletes=True), Counter(), 0, None
    rng = plan.rng
    for _ in range(12):
        steps, ranks = rng.choice([0, 1, 1, 2, 5, 12]), plan.ranks(rng.randint(1, 3), rng.randint(1, 3), states)
        batches = [list(islice(loader, steps)) for loader in ranks]
        # Without a process group, ranks cannot go on in step once one has ended. Such a job counts as lost.
        if all(len(taken) == steps for taken in batches):
            words = words_of(batch for taken in batches for batch in taken)
            assert words.keys() <= plan.allowed().keys()
            found += words
            repeated += sum(loader.stats.repeated_tokens for loader in ranks)
            states = [loader.state_dict() for loader in ranks]
        for _ in range(rng.choice([0, 1, 1, 2, 4])):
            plan.change()

    plan.weights = {name: plan.weights.get(name) or 1 for name in NAMES}
    ranks = plan.ranks(rng.randint(1, 3), 32, states)
    words = words_of(batch for loader in ranks for batch in loader)
    assert words.keys() <= plan.allowed().keys()
    found, repeated = found + words, repeated + sum(loader.stats.repeated_tokens for loader in ranks)
    expected = unique.times(plan.allowed(), plan.options["epochs"])
    # Rows that came with a replaced file did not exist in the epochs that were over by then.
    expected = Counter({word: 1 if word in plan.appended else count for word, count in expected.items()})
    assert not expected - found
    surplus = found - unique.times(plan.corpus.words(), plan.options["epochs"])
    assert surplus.total() <= repeated


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 3))])
def test_a_changed_run_is_the_same_on_any_ranks_and_from_any_batch(tmp_path, seed):
    def rows(ranks, steps):
        return [
            sorted(map(str, (row for batch in step for row in batch["labels"].tolist())))
            for step in islice(zip(*ranks, strict=True), steps)
        ]

    plan, state = Plan(tmp_path, 100 + seed, deletes=False), None
    plan.options["epochs"] = None
    for _ in range(10):
        (loader,) = plan.ranks(1, 3, state)
        digests(loader, plan.rng.choice([1, 2, 9]))
        state, before = loader.state_dict(), (dict(plan.weights), dict(plan.options), plan.allowed())
        while before == (plan.weights, plan.options, plan.allowed()):
            plan.change()
            plan.options["epochs"] = None
    assert rows(plan.ranks(1, 6, state), 15) == rows(plan.ranks(2, 3, state), 15) == rows(plan.ranks(3, 2, state), 15)

    (loader,), states, expected = plan.ranks(1, 3, state), [], []
    plan.options["allow_changes"] = False  # once accepted, a change is part of the state
    for _ in range(30):
        states.append(through_json(loader.state_dict()))
        expected += digests(loader, 1)
    (resumed,) = plan.ranks(1, 3, None)
    for step, state in enumerate(states):
        resumed.load_state_dict(state | {"bookmarks": []} if step % 7 == 3 else state)
        assert digests(resumed, min(4, 30 - step)) == expected[step : step + 4], step
