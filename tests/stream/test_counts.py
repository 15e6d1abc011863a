"""Counts by source: this rank's, the whole run's, and those that `estimate` predicts."""

from collections import Counter
from itertools import islice

import pytest
import torch
import unique
from support import expected_stream, joined, through_json, write_files

from streampack import CausalLM, Completion, PackedDataset, PackedLoader, Source, SourceProgress


@pytest.fixture
def words(tmp_path):
    corpus = unique.Corpus(tmp_path)
    for name, size in (("a", 1500), ("b", 300), ("c", 150)):
        corpus.fill(name, words=size)
    return corpus


def sources(words, **weights):
    return [Source(words.folder / name, name=name, weight=weight) for name, weight in weights.items()]


def tokens_by_source(batches, names):
    found = Counter(id for batch in batches for id in batch["source_ids"].flatten().tolist())
    return Counter({name: found[index] for index, name in enumerate(names)})


def size_of(words, name):
    """In tokens, with a BOS and an EOS for each document."""
    return sum(len(text.split()) + 2 for file, texts in words.texts.items() if file[0] == name for text in texts)


@pytest.mark.parametrize(
    "options", [{}, {"packing": "best-fit", "isolate": "positions"}, {"objective": CausalLM(shift=True)}]
)
def test_tokens_and_targets_follow_the_batches_from_the_start_and_after_a_resume(small, texts, options):
    rows = [{"prompt": text[:50], "completion": text[50:] + "."} for text in texts[200:]]
    mixture = [
        Source(lambda: texts[:200], name="text", weight=3),
        Source(list, name="paused", weight=0),
        Source(lambda: rows, name="chat", weight=1, processor=Completion(too_long="split")),
    ]
    state = None
    for _ in range(2):
        plain, marked = (
            PackedLoader(PackedDataset(mixture, small, 64, buffer_bytes=20_000, extras=extras, **options), 4)
            for extras in ([], ["source_ids"])
        )
        for loader in (plain, marked) if state else ():
            loader.load_state_dict(state)
        assert {name: own.tokens for name, own in plain.stats.sources.items()} == {"text": 0, "paused": 0, "chat": 0}
        batches = []
        for _, batch in islice(zip(plain, marked, strict=True), 40):
            blocks, stats = joined(batches := [*batches, batch]), plain.stats
            labels = blocks["labels"][:, 1:] if "labels" in blocks else blocks["shift_labels"]
            for index, own in enumerate(stats.sources[source.name] for source in mixture):
                is_own = blocks["source_ids"] == index
                assert own.tokens == is_own.sum() and own.passes == 0
                # With `shift`, a block's last target lies beyond its `source_ids`.
                targets = (is_own[:, 1:] & (labels[:, :63] != -100)).sum()
                assert 0 <= own.targets - targets <= len(labels) * (labels.shape[1] - 63)
            assert sum(own.targets for own in stats.sources.values()) == stats.targets == (labels != -100).sum()
        state = plain.state_dict()


@pytest.mark.parametrize("objective", ["mlm", "mlm-nsp", "tokens"])
def test_the_sources_add_up_to_the_whole_with_any_objective(words, objective):
    loader = unique.loader(sources(words, a=3, b=1), objective=objective, epochs=None, block_size=32)
    list(islice(loader, 60))
    stats = loader.stats
    assert sum(own.tokens for own in stats.sources.values()) == stats.tokens
    assert sum(own.targets for own in stats.sources.values()) == stats.targets
    assert stats.sources["a"].tokens / stats.tokens == pytest.approx(0.75, abs=0.06)


WINDOW = 330  # about so many tokens lie in 1,500 bytes of these words


@pytest.mark.parametrize("lanes", [1, 3])
def test_progress_covers_the_whole_run_across_resumes_and_changes(words, lanes):
    seen, state = Counter(), None
    jobs = [({"a": 3, "b": 1}, 16), ({"a": 3, "b": 1}, 16), ({"b": 1, "a": 1, "c": 2}, 24), ({"a": 1, "c": 1}, 16)]
    for weights, block_size in jobs:
        options = {"epochs": None, "lanes": lanes, "allow_changes": True, "extras": ["source_ids"]}
        loader = unique.loader(sources(words, **weights), state, block_size=block_size, **options)
        for steps in (0, 1, 35, 70):
            seen += tokens_by_source(islice(loader, steps), weights)
            progress = loader.progress()
            assert progress.keys() >= seen.keys() | weights.keys()
            assert sum(own.tokens for own in progress.values()) == pytest.approx(seen.total(), abs=12 * lanes)
            for name, own in progress.items():
                assert own.tokens == pytest.approx(seen[name], abs=lanes * WINDOW / 4)
                assert own.epochs * size_of(words, name) == pytest.approx(seen[name], abs=lanes * WINDOW, rel=0.05)
        state = loader.state_dict()
    assert progress["c"].epochs > 5 and progress["a"].epochs > 1


def test_progress_adds_up_the_passes(words):
    state = None
    for passes in (1, 2, 3):
        loader = unique.loader(sources(words, a=3, b=1), state, epochs=2)
        list(loader)
        wanted = {name: SourceProgress(2 * passes * size_of(words, name), 2 * passes) for name in "ab"}
        assert loader.progress() == wanted and loader.stats.sources["a"].passes == 2 * passes
        state = loader.state_dict()


def test_added_files_count_by_their_size_in_the_epochs(words):
    _, state = unique.begun(words.folder / "a", 200, epochs=None)
    for number in range(12):
        words.add(f"a/more-{number}.jsonl", 10)
    loader = unique.loader(words.folder / "a", state, epochs=None, allow_changes="files")
    list(islice(loader, 100))
    assert loader.progress()["source0"].epochs == pytest.approx(300 * 64 / size_of(words, "a"), rel=0.1)


def test_one_rank_without_a_process_group_takes_the_others_to_be_like_it(words):
    options = {"epochs": None, "world_size": 4, "extras": ["source_ids"]}
    ranks = [unique.loader(sources(words, a=3, b=1), rank=rank, **options) for rank in range(4)]
    seen = sum((tokens_by_source(islice(loader, 90), "ab") for loader in ranks), Counter())
    resumed = unique.loader(
        sources(words, a=3, b=1), through_json([loader.state_dict() for loader in ranks]), epochs=None
    )
    for loader in (*ranks, resumed):
        assert {name: own.tokens for name, own in loader.progress().items()} == pytest.approx(seen, rel=0.05)
    states = [loader.state_dict() for loader in ranks]
    ranks = [unique.loader(sources(words, a=3, b=1), states, rank=rank, **options) for rank in range(4)]
    seen += sum((tokens_by_source(islice(loader, 90), "ab") for loader in ranks), Counter())
    assert {name: own.tokens for name, own in ranks[1].progress().items()} == pytest.approx(seen, rel=0.05)


def test_metrics_hold_the_progress_the_padding_and_the_wait(words):
    loader = unique.loader(sources(words, a=3, b=1), packing="none")
    blocks, metrics = joined(islice(loader, 30)), loader.metrics()
    assert metrics.pop("data/padding") == pytest.approx(torch.mean((blocks["labels"] == -100).double()).item())
    assert metrics.pop("data/wait_seconds") == loader.stats.wait_seconds > 0
    assert metrics == {
        f"data/{name}/{what}": value for name, own in loader.progress().items() for what, value in vars(own).items()
    }


@pytest.mark.parametrize(
    ("weights", "limits", "epochs"),
    [
        ((3, 1), (None, None), None),
        ((1, {0: 1, 40_000: 9}), (None, None), None),
        ((1, 1), (None, 2), None),
        ((1, 1), (None, None), 1),
    ],
)
def test_estimate_says_how_often_a_run_repeats_each_source(tmp_path, small, texts, weights, limits, epochs):
    parts = {"web": texts[:270], "wiki": texts[270:]}
    mixture = [
        Source(write_files(tmp_path / name, own, 3), name=name, weight=weight, epochs=limit)
        for (name, own), weight, limit in zip(parts.items(), weights, limits, strict=True)
    ]
    dataset = PackedDataset(mixture, small, 64, epochs=epochs, buffer_bytes=5000, extras=["source_ids"])
    estimate, loader = dataset.estimate(full=True), PackedLoader(dataset, 25)
    sizes = {name: len(expected_stream(small, own)) for name, own in parts.items()}
    assert {name: own.tokens for name, own in estimate.sources.items()} == sizes
    assert {name: own.documents for name, own in estimate.sources.items()} == {"web": 270, "wiki": 30}
    seen = tokens_by_source(islice((batch for _ in range(9) for batch in loader), 100), parts)
    assert estimate.repeats(160_000) == pytest.approx({name: seen[name] / sizes[name] for name in parts}, rel=0.04)
