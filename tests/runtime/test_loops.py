"""Training loops as people write them without the manual."""

import copy
import dataclasses
import queue
from itertools import islice

import pytest
import torch
import unique
from support import digests, tiny_model, write
from torch.utils.data import DataLoader

import streampack
from streampack import DataError, PackedDataset, PackedLoader, Preemption, Source
from streampack.blocks.windows import WindowBuilder

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LOADERS = {
    "PackedLoader": lambda dataset: PackedLoader(dataset, 8),
    "DataLoader": lambda dataset: DataLoader(dataset, 8),
    "workers": lambda dataset: DataLoader(dataset, 8, num_workers=2),
}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    folder = unique.Corpus(tmp_path_factory.mktemp("words")).fill("a", 5, 500)
    return lambda **options: unique.dataset(folder, **{"objective": "mlm", "lanes": 2, **options})


def pass_of(dataset, number, kind):
    dataset.set_epoch(number)
    return digests(LOADERS[kind](dataset))


@pytest.mark.parametrize("kinds", [*([kind] * 3 for kind in LOADERS), [*LOADERS, "PackedLoader", "workers"]], ids=str)
def test_a_loader_made_for_each_epoch_gives_the_next_pass(make, kinds):
    dataset = make()
    found = [digests(LOADERS[kind](dataset)) for kind in kinds]
    assert found == [pass_of(make(), number, kind) for number, kind in enumerate(kinds)]
    assert not set(found[0]) & set(found[1])


def test_one_dataloader_with_workers_gives_the_next_pass_and_set_epoch_still_chooses(make):
    loader = DataLoader(dataset := make(), 8, num_workers=2, generator=(generator := torch.Generator()))
    for number in (0, 1, 2):
        generator.manual_seed(0)  # so that the seed does not tell the loops apart
        assert digests(loader) == pass_of(make(), number, "workers")
    dataset.set_epoch(1)
    assert [digests(loader), digests(loader)] == [pass_of(make(), number, "workers") for number in (1, 2)]


def test_workers_that_were_stopped_in_an_endless_pass_do_not_repeat_it(make):
    loader = DataLoader(make(epochs=None), 8, num_workers=2)
    assert not set(digests(loader, 80)) & set(digests(loader, 80))


@pytest.mark.parametrize("kind", ["PackedLoader", "workers"])
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_look_at_a_batch_costs_the_training_nothing(make, kind, epoch):
    dataset = make(epochs=3)
    if epoch:
        digests(PackedLoader(dataset, 64))
    next(iter(LOADERS[kind](dataset)))
    assert digests(LOADERS[kind](dataset)) == pass_of(make(epochs=3), epoch, kind)


@pytest.mark.parametrize(("count", "options"), [(20, {}), (3, {"steps": 3})])
def test_a_new_loader_goes_on_where_the_last_one_stopped(make, count, options):
    dataset = make(epochs=None)
    made_early = [PackedLoader(dataset, 8, **options) for _ in range(3)]
    found = [digest for loader in made_early for digest in digests(loader, None if options else count)]
    assert found == digests(PackedLoader(make(epochs=None), 8), 3 * count)


def test_a_loader_made_for_each_step_does_not_give_one_batch_for_ever(make):
    dataset = make()
    assert len({digests(PackedLoader(dataset, 2), 1)[0] for _ in range(20)}) > 10


def test_a_new_loader_goes_on_after_a_loaded_state_and_evaluation_does_not_move_it(make):
    saved, dataset = PackedLoader(make(), 8), make()
    digests(saved, 5)
    dataset.load_state_dict(saved.state_dict())
    for _ in range(2):
        assert digests(PackedLoader(dataset, 8)) == digests(saved)
        digests(PackedLoader(dataset, 8, evaluation=True))
    assert PackedLoader(dataset, 8).state_dict()["pass"] == 2


def test_next_takes_the_batches_of_a_for_loop(make):
    loader, reference = PackedLoader(make(), 8), PackedLoader(make(), 8)
    expected = digests(reference)
    assert digests(next(loader) for _ in range(5)) + digests(loader, 2) == expected[:7]
    resumed = copy.copy(loader)
    assert digests(next(resumed) for _ in expected[7:]) == expected[7:]
    with pytest.raises(StopIteration, match="epochs=None"):
        next(resumed)
    assert digests([next(resumed)]) == digests(reference, 1)
    endless = PackedLoader(make(epochs=None), 8)
    assert len([next(endless) for _ in expected * 2]) == 2 * len(expected)


def test_no_assignment_is_ignored(make):
    dataset = make()
    loader = PackedLoader(dataset, 8)
    kinds = [getattr(streampack, name) for name in streampack.__all__]
    named = [kind for kind in kinds if dataclasses.is_dataclass(kind) and isinstance(getattr(kind, "name", None), str)]
    options = [kind(print) if kind is streampack.Function else kind() for kind in named]
    assert len(options) >= 8
    for owner in (dataset, loader, Preemption(), Source("a"), dataset.estimate(), *options):
        for name in ("block_size", "epochs", "time_limit", "dataset", "seq_len", "threads"):
            with pytest.raises(AttributeError):
                setattr(owner, name, 512)
    with pytest.raises(AttributeError, match="Make a new PackedDataset with block_size="):
        loader.block_size = 512
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 0
    for counts in (loader.stats, *loader.stats.sources.values()):
        with pytest.raises(AttributeError, match="are a copy"):
            counts.tokens = 0
    loader.batch_size = 3
    assert len(next(loader)["labels"]) == 3


def test_a_subclass_keeps_values_of_its_own(make):
    class Mine(PackedLoader):
        pass

    loader = Mine(make(), 8)
    loader.note = "kept"
    with pytest.raises(AttributeError, match="no effect"):
        loader.steps = 3


@pytest.mark.parametrize("case", ["a lone token", "repetition", "short pieces", "ranks without a group"])
def test_no_batch_gives_a_loss_of_nan_and_each_resumes(tmp_path, small, texts, case):
    def loader():
        return PackedLoader(PackedDataset(path, small, size, buffer_bytes=3000, **options), 1)

    rows, size, options = texts[:6], 32, {}
    if case == "a lone token":
        size = next(size for size in range(8, 999) if sum(len(small(row).input_ids) + 1 for row in rows) % size == 1)
    elif case == "repetition":
        rows, size, options = [*rows, " a" * 400], 64, {"skip_repetition": True}
    elif case == "short pieces":
        rows, size, options = texts[:30], 8, {"packing": "none"}
    else:
        options = {"rank": 1, "world_size": 2, "lanes": 8}
    path = write(tmp_path / "a.jsonl", rows)
    model, whole, states, batches = tiny_model(small), loader(), [], []
    for batch in whole:
        batches.append(batch), states.append(whole.state_dict())
        assert (batch["labels"][:, 1:] != -100).any()
    assert whole.stats.repeated_tokens
    assert all(model(**{name: each[:, :32] for name, each in batch.items()}).loss.isfinite() for batch in batches[-9:])
    for at in range(0, len(batches), 1 + len(batches) // 6):
        resumed = loader()
        resumed.load_state_dict(states[at])
        assert digests(resumed) == digests(batches[at + 1 :])


def test_a_dataset_with_nothing_to_predict_is_refused(tmp_path, small):
    dataset = PackedDataset(write(tmp_path / "a.jsonl", [" a" * 127]), small, 128, skip_repetition=True)
    with pytest.raises(DataError, match="nothing to predict"):
        list(islice(PackedLoader(dataset, 2), 1))


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_look_for_the_end_leaves_the_batch_size_free(make, lanes):
    def batches(looks):
        loader, found = PackedLoader(make(lanes=lanes, buffer_bytes=400), 9), []
        for batch in loader:
            found.append(batch)
            ends.append(looks and loader.is_at_end())
            loader.batch_size = (9, 1, 14, 2)[len(found) % 4]
        return digests(found)

    ends = []
    assert batches(looks=True) == (expected := batches(looks=False))
    assert [at for at, is_last in enumerate(ends) if is_last] == [len(expected) - 1]


def test_each_next_window_is_built_while_the_loop_trains(make, monkeypatch):
    def noting(builder):
        built = build(builder)
        if builder._spec.order.seed == 77:  # an earlier test's loader may still be at work
            numbers.put(built.window.bookmark.window)
        return built

    numbers, build = queue.SimpleQueue(), WindowBuilder.build
    monkeypatch.setattr(WindowBuilder, "build", noting)
    with PackedLoader(make(lanes=1, buffer_bytes=400, seed=77), 1, processes=0) as loader:
        newest = -1
        for _ in islice(loader, 30):
            in_use = loader._position.position_now().bookmarks[-1].window
            while newest <= in_use:
                newest = numbers.get(timeout=60)
            assert newest == in_use + 1 and numbers.empty()
    assert in_use >= 2
