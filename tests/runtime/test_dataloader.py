"""torch's DataLoader and torchdata's StatefulDataLoader."""

import copy
import pickle
from collections import Counter
from itertools import islice

import pytest
from support import GPT2, digests, expected_counts, real_tokens, run_python, write, write_files
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import PackedDataset, PackedLoader, StateError, StreamPackError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


@pytest.fixture(scope="module")
def texts(texts):
    """Each batch from a worker takes milliseconds, so these tests have few."""
    return texts[:125]


@pytest.fixture(scope="module")
def corpus(texts, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("corpus"), texts, 5)


@pytest.fixture
def make(corpus, small_file):
    return lambda source=corpus, **options: PackedDataset(source, small_file, 128, buffer_bytes=4000, **options)


def test_without_workers_it_matches_packed_loader_and_resumes(make):
    batches, dataset, resumed = list(PackedLoader(make(lanes=3), 8)), make(lanes=3), make()
    expected = digests(batches)
    assert digests(DataLoader(dataset, 8), 10) == expected[:10]
    resumed.load_state_dict(dataset.state_dict())
    *whole, last = DataLoader(resumed, 8)
    assert digests(whole) == expected[10:-1] and real_tokens([last]) == real_tokens(batches[-1:])  # it has no filler


@pytest.mark.parametrize(("workers", "suffix"), [(1, "jsonl"), (3, "jsonl"), (3, "jsonl.gz")])
def test_workers_share_one_file(make, tmp_path, texts, small, workers, suffix):
    found = real_tokens(DataLoader(make(write(tmp_path / f"a.{suffix}", texts)), 8, num_workers=workers))
    assert Counter(found) == expected_counts(small, texts)


def test_workers_of_several_ranks_cover_the_corpus(make, texts, small):
    loaders = [DataLoader(make(rank=rank, world_size=2), 8, num_workers=2) for rank in range(2)]
    assert Counter(real_tokens([*loaders[0], *loaders[1]])) == expected_counts(small, texts)


def test_parent_never_gives_a_stale_state(make):
    dataset = make()
    next(iter(DataLoader(dataset, 8, num_workers=1)))
    with pytest.raises(StateError, match="StatefulDataLoader"):
        dataset.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(make, context):
    def fresh(epoch):
        dataset = make()
        dataset.set_epoch(epoch)
        return digests(DataLoader(dataset, 8, num_workers=2))

    dataset = make()
    loader = DataLoader(dataset, 8, num_workers=2, persistent_workers=True, multiprocessing_context=context)
    assert digests(loader) == fresh(0)
    assert digests(loader) == fresh(1) != fresh(0)
    dataset.set_epoch(5)
    assert digests(loader, 3) == fresh(5)[:3]
    dataset.set_epoch(0)
    assert digests(loader) == fresh(0)


def test_a_packed_loaders_state_continues_in_workers_once(make, texts, small):
    loader, dataset = PackedLoader(make(lanes=2), 8), make()
    before = list(islice(loader, 10))
    dataset.load_state_dict(loader.state_dict())
    workers = DataLoader(dataset, 8, num_workers=2)
    assert Counter(real_tokens([*before, *workers])) == expected_counts(small, texts)
    assert Counter(real_tokens(workers)) == expected_counts(small, texts)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (3, False), (2, True)])
def test_stateful_dataloader_resumes_in_chains_and_then_gives_a_full_epoch(make, workers, persistent):
    def new():
        return StatefulDataLoader(make(), 8, num_workers=workers, persistent_workers=persistent)

    reference = new()
    first = digests(reference)
    reference.dataset.set_epoch(1)
    second = digests(reference)

    found, state = [], new().state_dict()
    for count in (7, 0, 1, 2, 3, len(first) - 15):
        loader = new()
        loader.load_state_dict(state)
        found += digests(iter(loader), count)
        state = loader.state_dict()
    loader = new()
    loader.load_state_dict(state)
    assert found + digests(loader) == first
    ended = loader.state_dict()
    loader.dataset.set_epoch(1)
    assert digests(loader) == second

    loader = new()
    loader.load_state_dict(ended)
    loader.dataset.set_epoch(1)
    assert digests(loader) == second


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_loader_whose_epochs_count_from_zero_again(make, workers, persistent):
    def new():
        return StatefulDataLoader(make(), 8, num_workers=workers, persistent_workers=persistent)

    def run(loader, epoch, count=None):
        loader.dataset.set_epoch(epoch)
        return digests(loader, count)

    reference, saved, resumed = new(), new(), new()
    passes = [run(reference, epoch) for epoch in (2, 3, 4)]
    head = run(saved, 2, 4)
    resumed.load_state_dict(saved.state_dict())
    assert [head + run(resumed, 0), run(resumed, 1), run(resumed, 2)] == passes


def test_other_loaders_never_lend_the_dataset_their_position(make):
    expected, dataset = digests(DataLoader(make(), 8)), make()
    stateful = StatefulDataLoader(dataset, 8)
    batches = iter(stateful)
    digests(batches, 5)
    digests(PackedLoader(dataset, 8, evaluation=True), 2)
    digests(batches, 5)
    resumed = make()
    resumed.load_state_dict(dataset.state_dict())
    assert digests(DataLoader(resumed, 8)) == expected[10:]

    digests(PackedLoader(dataset, 8), 2)
    for asked in (dataset, stateful):
        with pytest.raises(StateError, match="Several loops"):
            asked.state_dict()


def test_torchdata_never_saves_the_position_of_a_packed_loader(make):
    digests(loader := PackedLoader(make(), 8), 2)
    with pytest.raises(StateError, match="give each loop its own dataset"):
        StatefulDataLoader(loader.dataset, 8).state_dict()
    assert StatefulDataLoader(make(), 8).state_dict()["dataset_state"]["slot"] == 0


def test_dataset_gives_the_position_of_its_one_loader(make):
    dataset, resumed = make(), make()
    head = digests(PackedLoader(dataset, 8), 7)
    resumed.load_state_dict(dataset.state_dict())
    assert head + digests(PackedLoader(resumed, 8)) == digests(PackedLoader(make(), 8))


@pytest.mark.parametrize("loader", [PackedLoader, lambda dataset, size: DataLoader(dataset, size, num_workers=2)])
def test_a_look_at_the_first_block_costs_a_new_loader_nothing(make, loader):
    dataset = make()
    next(iter(dataset))
    assert digests(loader(dataset, 8)) == digests(loader(make(), 8))


def test_workers_state_is_refused_on_another_rank(make):
    saved, other = (StatefulDataLoader(make(rank=rank, world_size=2), 8, num_workers=1) for rank in range(2))
    digests(saved, 2)
    other.load_state_dict(saved.state_dict())
    with pytest.raises(StateError, match="each rank from its own state"):
        next(iter(other))


@pytest.mark.slow
def test_dataset_can_be_copied_in_the_middle_of_a_pass(make):
    dataset = make()
    digests(dataset, 30)
    assert digests(pickle.loads(pickle.dumps(dataset))) == digests(copy.deepcopy(dataset)) == digests(dataset)


def test_flash_needs_whole_batches(make):
    with pytest.raises(StreamPackError, match="PackedLoader"):
        next(iter(DataLoader(make(isolate="flash"), 2)))


@pytest.mark.slow
def test_fork_after_the_parent_has_tokenized_in_parallel(corpus):
    program = """
import sys, tokenizers, support
from torch.utils.data import DataLoader
from streampack import PackedDataset, PackedLoader
for name, options in ((support.GPT2, {}), (support.BERT, {"objective": "mlm"})):
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    tokenizer.encode_batch(support.documents(500))
    for engine in ("auto", "tokenizers"):
        dataset = PackedDataset(sys.argv[1], tokenizer, 128, engine=engine, **options)
        running = iter(PackedLoader(dataset, 2))
        next(running)
        assert len(list(DataLoader(dataset, 8, num_workers=2, multiprocessing_context="fork", timeout=100))) > 10
print("no hang with", support.GPT2)
"""
    assert f"no hang with {GPT2}" in run_python(program, corpus, env={"TOKENIZERS_PARALLELISM": "true"})
