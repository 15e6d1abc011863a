"""Every part of an epoch is a fair sample, and what is open at once is bounded."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import unique
from hypothesis import given
from hypothesis import strategies as st
from servers import Server
from support import assert_resumes, digest, digests, joined, real_tokens, write
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from streampack import PackedDataset, PackedLoader, Source
from streampack._util.randomness import spread
from streampack.formats.parquet import ParquetReader
from streampack.order.schedule import Strides
from streampack.storage.disk import Disk

TOPICS = 3
SUFFIXES = ["jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow"]


@pytest.fixture(scope="module")
def by_topic():
    """A word that starts with the digit d is the token d, so that a block shows its topics."""
    tokenizer = Tokenizer(models.WordLevel({str(topic): topic for topic in range(TOPICS)} | {"</s>": TOPICS}, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("[a-z ]+"), "removed")
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def rows(rng, topic, count):
    """The topics differ in how well they compress, as prose and code do."""
    letters = [6, 14, 26][topic]
    text = rng.randbytes(240 * count).translate(bytes(97 + byte % letters for byte in range(256))).decode()
    words = (text[start : start + 40] for start in range(0, len(text), 40))
    return [" ".join(f"{topic}{word}" for word in islice(words, 6)) for _ in range(count)]


def worst_tenth(source, tokenizer, lanes, **options):
    """How far the share of any topic in any tenth of the epoch is from its share in the whole."""
    dataset = PackedDataset(source, tokenizer, 14, lanes=lanes, buffer_bytes=40_000 // lanes, **options)
    ids = joined(PackedLoader(dataset, 256, threads=1))["labels"].flatten().numpy()
    ids = ids[(ids >= 0) & (ids < TOPICS)]
    tenths = np.array([np.bincount(tenth, minlength=TOPICS) / len(tenth) for tenth in np.array_split(ids, 10)])
    return np.abs(tenths - np.bincount(ids, minlength=TOPICS) / len(ids)).max()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 8))])
def test_every_tenth_is_fair_on_files_of_random_sizes_and_formats(tmp_path, by_topic, seed):
    rng, is_interleaved = random.Random(seed), seed % 3 == 0
    for topic in range(TOPICS):
        files, total, suffix = rng.choice([1, 3, 10, 40, 90]), rng.randint(1500, 4000), rng.choice(SUFFIXES)
        for number in range(files):
            name = f"{number:03}-{topic}" if is_interleaved else f"{topic}-{number:03}"
            write(tmp_path / f"{name}.{suffix}", rows(rng, topic, int(total / files * rng.uniform(0.6, 1.4))))
    assert worst_tenth(tmp_path, by_topic, rng.choice([1, 2, 8]), seed=seed) <= 0.08


@pytest.mark.parametrize("files", [8, 32, 45, 64, 128])
def test_equal_files_that_are_sorted_inside_mix_as_well_as_by_a_full_shuffle(tmp_path, by_topic, files):
    """Such numbers of files can fall into step with the tracks, which are then all at one depth."""
    rng = random.Random(0)
    for number in range(files):
        texts = [text for topic in range(TOPICS) for text in rows(rng, topic, 10_240 // files)]
        write(tmp_path / f"{number:03}.jsonl", [{"text": text} for text in texts])
    loader = PackedLoader(PackedDataset(tmp_path, by_topic, 7, buffer_bytes=8 << 10), 64, threads=1)
    topics = joined(islice(loader, 80))["input_ids"][:, 0].numpy().reshape(-1, 64)  # a block is a row
    shares = np.array([(topics == topic).mean(1) for topic in range(TOPICS)])
    # After a full shuffle, the share of a topic among 64 rows is off by so much on average.
    assert np.abs(shares - 1 / TOPICS).mean() < 0.047


@pytest.mark.parametrize("seed", range(3))
def test_a_window_that_ends_within_a_round_of_the_tracks_is_fair(tmp_path, by_topic, seed):
    """Each topic has a third of the tracks, and a window has chunks of only 40 of the 96."""
    rng = random.Random(0)
    for topic in range(TOPICS):
        write(tmp_path / f"{topic}.jsonl", [{"text": text} for text in rows(rng, topic, 3200)])
    dataset = PackedDataset(Source(tmp_path, open_files=96), by_topic, 7, buffer_bytes=10_500, seed=seed)
    topics = joined(islice(PackedLoader(dataset, 40, threads=1), 60))["input_ids"][:, 0].numpy().reshape(-1, 40)
    shares = np.array([(topics == topic).mean(1) for topic in range(TOPICS)])
    assert np.abs(shares - 1 / TOPICS).mean() < 0.06  # as after a full shuffle


@pytest.mark.slow
@pytest.mark.parametrize("files", [1, 64, 65, 150])
def test_parquet_that_is_sorted_inside_is_fair(tmp_path, by_topic, files):
    rng, each = random.Random(0), 4500 // files // TOPICS
    for number in range(files):
        texts = [text for topic in range(TOPICS) for text in rows(rng, topic, each)]
        pq.write_table(pa.table({"text": texts}), tmp_path / f"{number:03}.parquet", row_group_size=max(2, each // 30))
    assert worst_tenth(tmp_path, by_topic, 1) <= 0.08


def test_lanes_are_equally_long_on_shards_that_are_sorted_by_topic(tmp_path, by_topic):
    rng = random.Random(0)
    for number in range(300):
        write(tmp_path / f"{number:03}.jsonl.zst", rows(rng, number * TOPICS // 300, 20))
    tokens = [len(real_tokens(PackedDataset(tmp_path, by_topic, 14, rank=rank, world_size=8))) for rank in range(8)]
    assert 1 - np.mean(tokens) / max(tokens) < 0.02


def test_lanes_take_a_rare_source_at_different_times(by_topic):
    rng = random.Random(0)
    common, rare = rows(rng, 0, 2000), [" ".join(rows(rng, 1, 2)) for _ in range(64)]
    sources = [Source(lambda: common, weight=0.995), Source(lambda: rare, weight=0.005)]
    dataset = PackedDataset(sources, by_topic, 14, epochs=None, lanes=8, buffer_bytes=4000)
    is_rare = (joined(islice(PackedLoader(dataset, 8), 220))["labels"] == 1).any(1).reshape(-1, 8)
    firsts = sorted(is_rare.int().argmax(0).tolist())
    assert is_rare.any(0).all() and firsts[-1] > 120 and max(np.diff(firsts)) < 60


def test_no_rank_unpacks_two_large_files(tmp_path, by_topic, monkeypatch, become_rank):
    rng, opened, original = random.Random(0), set(), Disk.read
    for number in range(3):
        write(tmp_path / f"{number}.jsonl.zst", rows(rng, 0, 400))
    monkeypatch.setattr(Disk, "read", lambda self, file, *where: opened.add(file) or original(self, file, *where))
    become_rank()
    next(iter(PackedDataset(tmp_path, by_topic, 14)))  # one rank takes the samples for all
    for rank in range(26):
        become_rank(), opened.clear()
        assert list(PackedDataset(tmp_path, by_topic, 14, rank=rank, world_size=26)) and len(opened) == 1


@pytest.fixture(scope="module")
def many_tables(tmp_path_factory):
    rng, folder = random.Random(0), tmp_path_factory.mktemp("tables")
    for number in range(200):
        write(folder / f"{number:03}.parquet", rows(rng, number % TOPICS, 40))
    return folder


@pytest.mark.parametrize(("sources", "lanes"), [(1, 1), (8, 8), (1, 48)])
@pytest.mark.slow
def test_a_process_has_one_budget_of_open_parquet_files(many_tables, by_topic, monkeypatch, sources, lanes):
    def counted(*arguments):
        open_now.append(None)
        counts.append(len(open_now))
        try:
            yield from original(*arguments)
        finally:
            open_now.pop()

    def make():
        mixture = [Source(many_tables, weight=1) for _ in range(sources)]
        return PackedLoader(PackedDataset(mixture, by_topic, 14, lanes=lanes, epochs=None, buffer_bytes=9000), 48)

    open_now, counts, original = [], [], ParquetReader._record_batches
    monkeypatch.setattr(ParquetReader, "_record_batches", counted)
    found = digests(make(), 40)
    assert 20 <= max(counts) <= 32
    monkeypatch.setattr("streampack.corpus.resources._MOST_HEAVY_READERS", 10**6)
    assert digests(make(), 40) == found


@pytest.mark.slow
@pytest.mark.parametrize(
    "suffix", ["jsonl", "jsonl.gz", "json", "csv.xz", "parquet", "arrow", "arrow.zst", "txt", "txt.bz2"]
)
def test_the_pace_of_large_files_does_not_depend_on_storage_or_resumes(tmp_path, by_topic, suffix):
    def make(source):
        return PackedLoader(PackedDataset(source, by_topic, 64, lanes=2, buffer_bytes=50_000), 16)

    rng = random.Random(0)
    for topic, count in enumerate([2600, 1500, 900]):
        write(tmp_path / f"{topic}.{suffix}", rows(rng, topic, count))
    local, resumed = make(tmp_path), make(tmp_path)
    expected, states = zip(*((digest(batch), local.state_dict()) for batch in local), strict=True)
    with Server(tmp_path) as server:
        assert tuple(digests(make([f"{server.url}/{topic}.{suffix}" for topic in range(TOPICS)]))) == expected
    resumed.load_state_dict(states[step := len(states) * 2 // 3])
    assert tuple(digests(resumed, 5)) == expected[step + 1 :][:5]


def test_remote_parquet_with_long_row_groups_and_several_columns(tmp_path, by_topic, monkeypatch):
    monkeypatch.setattr("streampack.formats.parquet._BLOCK_BYTES", 5000)
    monkeypatch.setattr("streampack.formats.parquet._BUFFER_BYTES", 3000)
    texts = rows(random.Random(0), 2, 3000)
    table = pa.table({"title": [text[:9] for text in texts], "text": texts})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1000, data_page_size=4000, write_batch_size=16)
    with Server(tmp_path) as server:
        for text in ("text", lambda row: f"{row['title']} {row['text']}"):
            remote, local = (
                digests(PackedLoader(PackedDataset(source, by_topic, 64, text=text, lanes=4, buffer_bytes=30_000), 16))
                for source in (f"{server.url}/a.parquet", tmp_path)
            )
            assert remote == local


@given(count=st.integers(0, 3000), key=st.integers(0, 2**64 - 1))
def test_spread_is_a_permutation_whose_halves_are_even_samples(count, key):
    order = spread(key, count)
    assert sorted(order) == list(range(count))
    below = np.cumsum(np.isin(np.arange(count), order[: count // 2]))
    assert np.abs(below - np.arange(1, count + 1) / 2).max(initial=0) <= 2


@pytest.mark.parametrize("most_weighed", [1 << 18, 0], ids=["tracks", "rotation"])
def test_reading_in_strides_gives_every_row_once_and_resumes(tmp_path, monkeypatch, most_weighed):
    monkeypatch.setattr("streampack.corpus.files.MOST_WEIGHED", most_weighed)
    corpus = unique.Corpus(tmp_path)
    source = Source(corpus.fill("a", files=7, words=1200, suffixes=["jsonl"]), open_files=3)
    without_strides = digests(unique.loader(source, lanes=3))
    monkeypatch.setattr(Strides, "of", lambda *_: Strides(length=5, at_once=3))  # real ones need thousands of files
    batches = list(unique.loader(source, lanes=3))
    assert digests(batches) != without_strides and unique.words_of(batches) == corpus.words()
    assert_resumes(lambda: unique.loader(source, lanes=3), every=29, following=3)
