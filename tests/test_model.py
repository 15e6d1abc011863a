"""Whole runs made up at random, through the public API alone, against a model of what they must hand out.

A seed draws sources of any format and processor, an objective, a held-out split, and then a chain of jobs on any
number of ranks, with changes between them. No word occurs twice in the corpus, so counting words shows every loss and
every repeat. A failure prints the run's history.

STREAMPACK_SEEDS=500 runs that many seeds, and STREAMPACK_SEEDS=500:1000 the next ones.
"""

import os
import random
from collections import Counter
from itertools import count, islice

import datasets
import pytest
import unique
from support import splitting, through_json, write
from unique import letter, targets_of, words_of

from streampack import (
    CausalLM,
    Chat,
    Completion,
    FillInMiddle,
    MaskedLM,
    PackedDataset,
    PackedLoader,
    SentencePairs,
    Source,
    SpanCorruption,
    TokenIds,
)

SEEDS = range(*map(int, os.environ.get("STREAMPACK_SEEDS", "16").split(":")))
NESTED = ["jsonl", "jsonl.gz", "jsonl.zst", "parquet", "json", "arrow"]
FLAT = [*NESTED, "csv", "csv.gz"]
SUFFIXES = {"plain": FLAT, "middle": FLAT, "completion": FLAT, "chat": NESTED, "ids": NESTED}
OBJECTIVES = [  # each with the kinds of rows that it takes
    *[(CausalLM(), ["plain", "middle", "completion", "chat", "ids"])] * 3,
    (CausalLM(shift=True), ["plain", "middle", "completion", "chat", "ids"]),
    (MaskedLM(), ["plain", "middle", "chat", "ids"]),
    (SpanCorruption(), ["plain", "middle", "chat", "ids"]),
    (MaskedLM(whole_word=True), ["plain"]),
    (SentencePairs(), ["plain"]),
]
PACKINGS = ["concat", "best-fit", "none"]
PYTHON_SOURCES = {
    "function": lambda rows: lambda: iter(rows),
    "Dataset": datasets.Dataset.from_list,
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3),
}


def spelled(ids, space=" "):
    return "".join(letter(id) + ("\n" if id % 5 == 0 else space) for id in ids)


class Data:
    """One source: its rows or files, and the words in each."""

    def __init__(self, run, name, kind):
        self.run, self.rng, self.name, self.kind = run, run.rng, name, kind
        forms = ["files"] * 4 + ["text files"] * 2 * (kind in ("plain", "middle")) + [*PYTHON_SOURCES]
        self.form = self.rng.choice(forms)
        self.words, self.excluded = {}, []  # both by the names of files
        self.limit = self.rng.choice([1, 1, 2] if run.is_endless else [None, None, None, 1])
        if self.form in PYTHON_SOURCES:
            self.words["rows"] = run.new_words(self.rng.choice([150, 600]))
            self.data = PYTHON_SOURCES[self.form](self._rows(self.words["rows"], padding=0))
        else:
            self.data = run.folder / name
            for _ in range(self.rng.randint(1, 5)):
                self.add_file()
        print(
            f"{name}: {kind} in {self.form}, limit {self.limit}", {file: len(own) for file, own in self.words.items()}
        )

    def add_file(self):
        """Padding makes some files large with few words: many segments, long documents, both sides of a split."""
        rng, is_first = self.rng, not self.words
        has_both_sides = is_first and self.run.validation
        ids = self.run.new_words(300 if is_first else rng.choice([3, 30, 100, 300]))
        if self.form == "text files":
            suffix = "txt" if has_both_sides else rng.choice(["txt", "txt", "txt.gz"])
            content = [spelled(ids, " " * (2200 if has_both_sides else rng.choice([1, 1, 700])))]
        else:
            suffix = "jsonl" if has_both_sides else rng.choice(SUFFIXES[self.kind])
            content = self._rows(ids, padding=400 if has_both_sides else rng.choice([0, 0, 500]))
        file = f"{rng.choice(['', '', 'more/'])}{rng.choice('az')}{len(self.words)}.{suffix}"
        self.words[file] = ids
        write(self.data / file, content)
        return file

    def _rows(self, ids, padding):
        rng, ids, rows = self.rng, iter(ids), []
        while own := list(islice(ids, rng.choice([1, 2, 5, 5, 9, 9, 20, 70]))):
            rows.append(self._row(own))
            if self.kind in ("plain", "middle") and rng.random() < 0.05:
                rows += [{"text": " "}] * rng.choice([1, 4])
        return [row | {"padding": rng.randbytes(padding).hex()} for row in rows]

    def _row(self, ids):
        if self.kind in ("plain", "middle"):
            return {"text": spelled(ids)}
        prompt, answer = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        if self.run.is_causal:
            self.run.prompts.update(prompt)
        if self.kind == "completion":
            return {"prompt": spelled(prompt), "completion": spelled(answer)}
        if self.kind == "chat":
            turns = {"user": prompt, "assistant": answer}
            return {"messages": [{"role": role, "content": spelled(own).strip()} for role, own in turns.items()]}
        return {"input_ids": ids, "loss_mask": [int(id not in self.run.prompts) for id in ids]}

    def source(self, weight, exclude):
        processor = {
            "plain": None,
            "middle": FillInMiddle(),
            "completion": Completion(),
            "chat": Chat(template=unique.CHAT_TEMPLATE, train="assistant" if self.run.is_causal else "all"),
            "ids": TokenIds(),
        }[self.kind]
        options = {"sample_by": "document"} if self.form == "text files" else {}
        options |= {"name": self.name, "weight": weight, "epochs": self.limit, "exclude": list(exclude)}
        return Source(self.data, processor=splitting(processor), **options)

    def all_words(self):
        return {id for ids in self.words.values() for id in ids}

    def listed_words(self):
        return {id for file, ids in self.words.items() if file not in self.excluded for id in ids}


class Run:
    """The settings of a run, which change at random."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self._ids = folder, (rng := random.Random(seed)), count(len(unique.SPECIAL))
        objective, kinds = OBJECTIVES[seed % len(OBJECTIVES)]
        self.is_causal, self.has_pairs = isinstance(objective, CausalLM), isinstance(objective, SentencePairs)
        self.is_endless = rng.random() < 0.3  # then each source has a limit of its own
        self.validation = rng.choice([None, None, 0.2, 0.35])
        self.options = {
            "objective": objective,
            "block_size": rng.choice([16, 33]),
            "packing": "concat" if self.has_pairs else rng.choice(PACKINGS),
            "epochs": None if self.is_endless else rng.choice([1, 1, 2]),
            "buffer_bytes": rng.choice([400, 1000]),
            "lanes": rng.randint(1, 5),
            "shuffle": rng.random() < 0.85,
            "seed": seed,
        }
        print(self.options, "validation", self.validation)
        self.prompts = set()  # the words that are no targets
        self.data = {name: Data(self, name, rng.choice(kinds)) for name in ("web", "wiki", "code", "chat")}
        self.weights = {name: self._weight() for name in rng.sample(list(self.data), rng.randint(1, 3))}  # if listed
        self.may_repeat = False

    def new_words(self, number):
        ids = list(islice(self._ids, number))
        assert ids[-1] < unique.LETTERS
        return ids

    def _weight(self):
        first, later = self.rng.choices([1, 1, 3, 0.1], k=2)
        is_schedule = self.is_endless and self.rng.random() < 0.4
        return {0: first, self.rng.choice([200, 1000]): later} if is_schedule else first

    def change(self):
        """Make one change that the settings allow, and say which."""
        rng, options = self.rng, self.options
        data = self.data[name := rng.choice(list(self.data))]
        has_others = any(weight for other, weight in self.weights.items() if other != name)
        files = [file for file in list(data.words)[1:] if file not in data.excluded]
        match rng.choice(["weight", "weight", "pause", "remove", "add", "exclude", "size", "packing", "epochs"]):
            case "weight":  # which also adds a source, or brings it back
                self.weights[name] = self._weight()
                self.weights = dict(rng.sample(list(self.weights.items()), len(self.weights)))
                return f"weights {self.weights}"
            case "pause" if has_others and self.weights.get(name):
                self.weights[name] = 0
                return f"pause {name}"
            case "remove" if has_others and name in self.weights:
                del self.weights[name]
                self.may_repeat |= data.form in PYTHON_SOURCES  # as the run cannot read it once more
                return f"remove {name}"
            case "add" if data.form not in PYTHON_SOURCES:
                return f"add {name}/{data.add_file()}"
            case "exclude" if files:
                data.excluded.append(rng.choice(files))
                return f"exclude {name}/{data.excluded[-1]}"
            case "size":
                options["block_size"] = rng.choice([8, 16, 21, 64])
                return f"block_size {options['block_size']}"
            case "packing" if not self.has_pairs:
                options["packing"] = rng.choice(PACKINGS)
                return f"packing {options['packing']}"
            case "epochs" if data.limit == 1:
                data.limit = 2
                return f"limit of {name} 2"
            case "epochs" if options["epochs"] == 1:
                options["epochs"] = 2
                return "epochs 2"
        return self.change()

    def start(self, states, world_size, global_batch, allow_changes, has_stand_ins):
        """The loaders of a job's ranks."""
        sources = [self.data[name].source(weight, self.data[name].excluded) for name, weight in self.weights.items()]
        loaders = []
        for rank in range(world_size):
            options = self.options | {"rank": rank, "world_size": world_size, "allow_changes": allow_changes}
            dataset = PackedDataset(sources, unique.letter_tokenizer(), **options)
            if self.validation:
                dataset, _ = dataset.split(validation=self.validation)
            threads = self.rng.choice([1, 1, 2]) if has_stand_ins else 1
            loader = PackedLoader(dataset, global_batch // world_size, threads=threads)
            loaders.append(loader if has_stand_ins else loader.with_guarded_loss())
            if states:
                loaders[-1].load_state_dict(through_json(states))
        return loaders

    def jobs(self, wanted, *start):
        """A job as users run it, and the same without stand-ins. Those count as repeats, so most jobs serve as both."""
        job = Job(self.start(*start, has_stand_ins=True), wanted)
        return job, Job(self.start(*start, has_stand_ins=False), wanted) if job.has_repeats else job

    def has_target(self, batch):
        labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][:, int(self.is_causal) :]
        return bool((labels != -100).any())

    def listed_words(self):
        return {id for name, weight in self.weights.items() if weight for id in self.data[name].listed_words()}

    def epochs_of_words(self):
        """How often each word is due, if it is still listed at the end."""
        epochs = {name: min(filter(None, [data.limit, self.options["epochs"]])) for name, data in self.data.items()}
        return {id: epochs[name] for name, data in self.data.items() for id in data.all_words()}

    def held_out_words(self, train):
        """Those of the other side of the split, over all the files that the run has ever had."""
        if not self.validation:
            return set()
        sources = [data.source(1, ()) for data in self.data.values()]
        _, held_out = PackedDataset(sources, unique.letter_tokenizer(), 256).split(validation=self.validation)
        # A new split of a small source may choose other portions than the run did with its first files.
        request, kept = held_out.runtime.request, train.runtime.run.record.specs[-1].sources
        portions = {list(self.data).index(source.name): source.portion for source in kept}
        held_out = held_out.with_request(request.with_held_out_rows_of(request.side, portions))
        words = words_of(PackedLoader(held_out, 16, threads=1))
        assert set(words.values()) == {1}
        return set(words)

    def places_of(self, words):
        """For a message: how many of these words lie in each file."""
        files = ((f"{name}/{file}", ids) for name, data in self.data.items() for file, ids in data.words.items())
        return {file: found for file, ids in files if (found := len(set(words).intersection(ids)))}


class Job:
    """So many steps, a checkpoint, and the steps that would have followed. With None, each rank goes to its end."""

    def __init__(self, loaders, wanted):
        self.dataset, self.world_size = loaders[0].dataset, len(loaders)
        self.steps = [(batch,) for loader in loaders for batch in loader] if wanted is None else take(loaders, wanted)
        self.batches = [batch for step in self.steps for batch in step]
        self.repeated = sum(loader.stats.repeated_tokens for loader in loaders)
        self.dropped = sum(loader.stats.dropped_tokens for loader in loaders)
        self.states = [loader.state_dict() for loader in loaders] if len(self.steps) == wanted else None
        self.following = take(loaders, 5) if self.states else []
        self.has_repeats = any(loader.stats.repeated_tokens for loader in loaders)
        for loader in loaders:
            loader.close()


def take(loaders, steps):
    """Without a process group, ranks cannot go on in step once one has ended. That gives fewer steps."""
    return list(islice(zip(*loaders, strict=False), steps))


class Account:
    """What the jobs of a run have handed out."""

    def __init__(self, run):
        self.run, self.words, self.repeated, self.dropped = run, Counter(), 0, 0
        self.seen = set()  # with the words of the stand-ins

    def add(self, job, plain):
        self._check_labels(job.batches)
        self._check_stand_ins(job, plain)
        self.words += words_of(plain.batches)
        self.seen.update(words_of(job.batches))
        self.repeated += plain.repeated
        self.dropped += plain.dropped

    def _check_labels(self, batches):
        run, words = self.run, words_of(batches)
        assert not run.places_of(words.keys() - run.listed_words()), "from a source or a file that is left out"
        assert all(map(run.has_target, batches)), "a batch with nothing to predict"
        if run.is_causal:
            targets = targets_of(batches)
            assert not run.places_of(targets.keys() & run.prompts), "prompts with a label"
            if not run.options["objective"].shift:
                assert not run.places_of((words - targets).keys() - run.prompts), "answers without a label"

    def _check_stand_ins(self, job, plain):
        """They take the last row of a batch with no target, change nothing else, and are counted to the token."""
        repeated = dropped = 0
        for batch, original in zip(job.batches, plain.batches, strict=True):
            kept = None if self.run.has_target(original) else -1
            assert blocks_of([batch])[:kept] == blocks_of([original])[:kept]
            if kept:
                print("  a stand-in")
                repeated += int(batch["input_ids"][-1].count_nonzero())  # padding is the token 0
                dropped += int(original["input_ids"][-1].count_nonzero())
        assert (job.repeated - plain.repeated, job.dropped - plain.dropped) == (repeated, dropped)
        assert job.states == plain.states

    def close(self, train):
        run, epochs, held_out = self.run, self.run.epochs_of_words(), self.run.held_out_words(train)
        assert not run.places_of((self.seen | self.words.keys()) & held_out), "held out, and trained on"
        lost = Counter({id: epochs[id] for id in run.listed_words() - held_out}) - self.words
        assert lost.total() <= (self.dropped if run.has_pairs else 0), f"lost: {run.places_of(lost)}"
        surplus = self.words - Counter(epochs)
        assert surplus.total() <= self.repeated, f"repeated: {run.places_of(surplus)}"
        assert run.may_repeat or not self.repeated


def blocks_of(step):
    """All the fields of each block in a step, rank after rank."""
    return [
        [(name, values[row].tolist()) for name, values in sorted(batch.items())]
        for batch in step
        for row in range(len(batch["input_ids"]))
    ]


def assert_goes_on(job, earlier):
    for step, original in zip(job.steps, earlier.following, strict=False):
        assert blocks_of(step) == blocks_of(original)


def assert_goes_on_with_other_ranks(job, earlier):
    """Each step has the same blocks until a lane ends, since ranks without a process group cannot share the rest."""
    for step, original in zip(job.steps, earlier.following, strict=False):
        if not all(batch["input_ids"].any(dim=1).all() for batch in (*step, *original)):
            break
        assert sorted(blocks_of(step)) == sorted(blocks_of(original))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_hands_out_what_the_model_says(tmp_path, seed):
    run = Run(tmp_path, seed)
    rng, account = run.rng, Account(run)
    states, is_changed = None, False
    saved = saved_plain = None  # the job that made the last checkpoint, unless the run has changed since
    global_batch = rng.choice([2, 3, 4, 6])
    for _ in range(7):
        world_size = rng.choice([size for size in (1, 1, 2, 3) if global_batch % size == 0])
        wanted = rng.choice([0, 1, 1, 2, 2, 5, 12])
        print(f"job: {wanted} steps of {global_batch} blocks on {world_size} ranks, weights {run.weights}")
        job, plain = run.jobs(wanted, states, world_size, global_batch, is_changed)
        if saved and saved.world_size == world_size:
            assert_goes_on(job, saved)
        elif saved:  # which batches need a stand-in depends on how a step is dealt to the ranks
            assert_goes_on_with_other_ranks(plain, saved_plain)
        if job.states:
            account.add(job, plain)
            states, is_changed, saved, saved_plain = job.states, False, job, plain
        else:
            print("  died before its checkpoint")
        for _ in range(rng.choice([0, 0, 1, 1, 2, 4])):
            print("change:", run.change())
            is_changed, saved, global_batch = True, None, rng.choice([2, 3, 4, 6])

    run.weights |= {name: 1 for name in run.data if not run.weights.get(name) and rng.random() < 0.8}
    world_size = rng.randint(1, 3)
    print(f"last job: on {world_size} ranks, weights {run.weights}")
    job, plain = run.jobs(None, states, world_size, 48, True)
    account.add(job, plain)
    account.close(job.dataset)
