"""`datasets` objects and functions as sources."""

from collections import Counter

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from support import assert_resumes, expected_counts, expected_stream, real_tokens, stream_of
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streampack import DataError, PackedDataset, PackedLoader, StateError


@pytest.fixture(scope="module")
def table(texts):
    return datasets.Dataset.from_dict({"id": range(len(texts)), "text": texts})


@pytest.fixture(scope="module")
def sources(table, texts):
    shards = table.to_iterable_dataset(num_shards=6)

    def wrapped():
        yield from shards

    return {
        "table": table,
        "formatted table": table.with_format("torch"),
        "shards": shards,
        "mapped shards": shards.map(lambda rows: rows, batched=True, batch_size=40).filter(lambda row: True),
        "taken": shards.take(len(texts)),
        "shuffled": shards.shuffle(seed=3, buffer_size=50),
        "function of strings": lambda: iter(texts),
        "function of rows": lambda: ({"text": text} for text in texts),
        "function around shards": wrapped,
    }


NAMES = ["table", "formatted table", "shards", "mapped shards", "taken", "shuffled"]
NAMES += ["function of strings", "function of rows", "function around shards"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table", "mapped shards", "shuffled", "function of rows"])
def test_workers_get_every_row_once(sources, name, texts, small):
    dataset = PackedDataset(sources[name], small, 64, buffer_bytes=9000)
    assert Counter(real_tokens(DataLoader(dataset, 16, num_workers=2))) == expected_counts(small, texts)


@pytest.mark.parametrize("name", NAMES)
def test_every_row_comes_once_and_resume_is_exact(sources, name, texts, small):
    def make():
        return PackedLoader(PackedDataset(sources[name], small, 128, buffer_bytes=9000, lanes=2), 16)

    assert Counter(real_tokens(make())) == expected_counts(small, texts)
    assert_resumes(make, every=17, following=4)


@pytest.mark.parametrize("name", ["table", "shards", "function of rows"])
def test_unshuffled_order_is_the_sources_own(sources, name, texts, small):
    assert stream_of(sources[name], small, buffer_bytes=9000) == expected_stream(small, texts)


def test_persistent_workers_still_share_the_rows_after_break(sources, texts, small):
    dataset = PackedDataset(sources["function around shards"], small, 64, buffer_bytes=9000)
    loader = DataLoader(dataset, 16, num_workers=2, persistent_workers=True)
    next(iter(loader))
    assert Counter(real_tokens(loader)) == expected_counts(small, texts)


class Beside(IterableDataset):
    """Numbers, which it shares out among the workers, each beside a block."""

    def __init__(self, blocks):
        self.blocks = blocks

    def __iter__(self):
        for number, _ in zip(range(60), self.blocks, strict=False):
            worker = get_worker_info()
            if worker is None or number % worker.num_workers == worker.id:
                yield number


def test_another_dataset_in_the_worker_still_sees_the_worker(sources, small):
    dataset = Beside(PackedDataset(sources["function around shards"], small, 64, buffer_bytes=2000))
    assert sorted(DataLoader(dataset, batch_size=None, num_workers=2)) == list(range(60))


def test_selections_and_transforms_are_honoured(table, texts, small):
    assert stream_of(table.select([5, 2, 9]), small) == expected_stream(small, [texts[5], texts[2], texts[9]])
    upper = table.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert stream_of(upper, small) == expected_stream(small, [text.upper() for text in texts])


def test_own_shuffle_is_pointed_out(sources, small, caplog):
    PackedDataset(sources["shuffled"], small)
    assert ".shuffle()" in caplog.text


def test_map_that_drops_its_last_batch_is_not_read_by_shard(table, texts, small):
    rows = table.to_iterable_dataset(7).map(dict, batched=True, batch_size=10, drop_last_batch=True)
    assert stream_of(rows, small) == expected_stream(small, texts)


def test_dataset_already_split_by_node_is_refused(sources, small):
    with pytest.raises(ValueError, match="split it again"):
        PackedDataset(split_dataset_by_node(sources["shards"], 0, 2), small)


def test_function_that_cannot_start_again_is_caught(texts, small):
    rows = iter(texts)
    with pytest.raises(DataError, match="same rows in the same order"):
        stream_of(lambda: rows, small)


def test_failure_in_a_function_names_the_row(small):
    def rows():
        yield from ["a", "b", "c"]
        raise KeyError("lost")

    with pytest.raises(DataError, match=r"the function rows, row 3.*lost"):
        stream_of(rows, small)


def test_another_table_is_refused(table, small):
    state = PackedDataset(table, small).state_dict()
    with pytest.raises(StateError, match="files"):
        PackedDataset(table.shuffle(seed=0), small).load_state_dict(state)


def test_missing_column_and_no_rows(table, small):
    with pytest.raises(DataError, match="'id', 'text'"):
        PackedDataset(table, small, text="content")
    with pytest.raises(DataError, match="holds no text"):
        stream_of(list, small, epochs=None)
