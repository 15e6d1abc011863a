"""Causal blocks: every token, once, in the right order."""

import gc
import logging
import random
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
import unique
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GPT2,
    ROBERTA,
    T5,
    digests,
    documents,
    expected_counts,
    expected_documents,
    expected_stream,
    joined,
    pretrained,
    real_tokens,
    run_python,
    split_after,
    stream_of,
    write,
    write_files,
)

from streampack import CausalLM, DataError, PackedDataset, PackedLoader, Source
from streampack._util.randomness import hashes, permute


@pytest.mark.parametrize("name", [GPT2, ROBERTA, T5])
def test_unshuffled_stream_is_concatenate_and_cut(name, corpus, texts):
    tokenizer = pretrained(name)
    blocks = joined(PackedLoader(PackedDataset(corpus, tokenizer, 100, shuffle=False, buffer_bytes=5000), 7))
    expected = expected_stream(tokenizer, texts)
    padding = -len(expected) % (7 * 100)
    assert set(blocks) == {"input_ids", "labels"}
    assert blocks["input_ids"].dtype == blocks["labels"].dtype == torch.int64
    assert blocks["input_ids"].shape[1] == 100
    assert blocks["input_ids"].flatten().tolist()[: len(expected)] == expected
    assert blocks["labels"].flatten().tolist() == expected + [-100] * padding


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    corpus = unique.Corpus(tmp_path_factory.mktemp("words"))
    corpus.fill("a", files=5, words=200)
    return corpus


@given(
    block_size=st.integers(2, 300),
    buffer_bytes=st.integers(200, 10_000),
    lanes=st.integers(1, 9),
    world_size=st.integers(1, 4),
    epochs=st.integers(1, 2),
    shuffle=st.booleans(),
    seed=st.integers(0, 99),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
)
def test_every_token_arrives_once_an_epoch(words, world_size, **options):
    found = Counter()
    for rank in range(world_size):
        found.update(
            real_tokens(unique.loader(words.folder, batch_size=32, rank=rank, world_size=world_size, **options))
        )
    markers = Counter(
        [1, 2] * sum(map(len, words.texts.values())) * options["epochs"]
    )  # a BOS and an EOS for each text
    assert found == unique.times(words.words(), options["epochs"]) + markers


def test_shuffled_blocks_hold_whole_documents_in_order(corpus, texts, small):
    dataset = PackedDataset(corpus, small, 50, buffer_bytes=6000, extras=["document_ids", "offsets"])
    blocks = {name: values.flatten(0, 1) for name, values in joined(PackedLoader(dataset, 8)).items()}
    found = []
    for document in blocks["document_ids"].unique()[1:]:
        at = blocks["document_ids"] == document
        found.append(sorted(blocks["input_ids"][at].tolist()))
    assert sorted(found) == sorted(sorted(document) for document in expected_documents(small, texts))


def test_only_the_last_block_is_padded_and_epochs_stay_apart(corpus, texts, small):
    batches = list(PackedLoader(PackedDataset(corpus, small, 64, epochs=3), 1))
    assert all((batch["labels"] != -100).all() for batch in batches[:-1])
    first_epoch = Counter(real_tokens(batches[: len(expected_stream(small, texts)) // 64]))
    assert not first_epoch - expected_counts(small, texts)


def test_corpus_smaller_than_a_block(tmp_path, small):
    path = write(tmp_path / "a.jsonl", ["One line."])
    (batch,) = PackedLoader(PackedDataset(path, small, 64), 4)
    assert batch["input_ids"].shape == (4, 64)
    assert real_tokens([batch]) == expected_stream(small, ["One line."])
    endless = next(iter(PackedLoader(PackedDataset(path, small, 64, epochs=None, lanes=3), 4)))
    assert endless["labels"].min() >= 0


@pytest.mark.parametrize("block_size", [2, 7, 64])
def test_shift_loses_no_target_between_blocks(corpus, texts, small, block_size):
    dataset = PackedDataset(corpus, small, block_size, objective=CausalLM(shift=True), shuffle=False, buffer_bytes=3000)
    loader = PackedLoader(dataset, 64)
    blocks, expected = joined(loader), expected_stream(small, texts)
    has_target = blocks["shift_labels"] != -100
    assert set(blocks) == {"input_ids", "shift_labels"}
    assert blocks["input_ids"][has_target].tolist() == expected[:-1]
    assert blocks["shift_labels"][has_target].tolist() == expected[1:]
    assert loader.stats.targets == len(expected) - 1


def test_stats_count_everything(tmp_path, texts, small):
    loader = PackedLoader(PackedDataset(write(tmp_path / "a.jsonl", [*texts, None, "", " \n"]), small, 64), 4)
    blocks, stats = joined(loader), loader.stats
    assert (stats.documents, stats.skipped_rows) == (len(texts), 3)
    assert stats.bytes == sum(len(text.encode()) for text in texts)
    assert stats.tokens == len(expected_stream(small, texts)) == stats.sources["source0"].tokens
    assert stats.targets == (blocks["labels"][:, 1:] != -100).sum()
    assert stats.padding == (blocks["labels"] == -100).sum()
    assert stats.wait_seconds > 0


def test_data_depends_on_the_seed_and_not_on_threads_engine_or_global_rng(corpus, small):
    def run(threads=1, **options):
        random.seed(time.time_ns())
        state = torch.random.get_rng_state()
        found = digests(
            PackedLoader(PackedDataset(corpus, small, 64, buffer_bytes=90_000, **options), 4, threads=threads)
        )
        assert torch.equal(state, torch.random.get_rng_state())
        return found

    assert run() == run(threads=3) == run(threads=2, engine="tokenizers")
    assert run() != run(seed=1)


def test_text_function_can_drop_and_build_rows(corpus, texts, small):
    kept = [text.upper() for index, text in enumerate(texts) if index % 60 % 2]
    found = stream_of(corpus, small, text=lambda row: row["text"].upper() if row["id"] % 2 else None)
    assert found == expected_stream(small, kept)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "csv"])
def test_one_file_feeds_every_lane_evenly(tmp_path, small, suffix):
    path = write(tmp_path / f"a.{suffix}", documents(2000, lines=2))
    counts = [len(real_tokens(PackedDataset(path, small, 64, rank=rank, world_size=4))) for rank in range(4)]
    assert min(counts) > 0.85 * max(counts)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "allowed"), [("jsonl", 1.5), ("jsonl.gz", 2.5)])
def test_shuffle_mixes_files_sorted_by_topic(tmp_path, gpt2, suffix, allowed):
    texts = documents(10_000, lines=50)
    dataset = PackedDataset(write_files(tmp_path, texts, 32, suffix), gpt2, extras=["document_ids"])
    ids = torch.cat([batch["document_ids"] for batch in PackedLoader(dataset, 64)])[:-1].numpy()
    unique, inverse, lengths = np.unique(ids, return_inverse=True, return_counts=True)
    topics = unique % 32 // 8
    assert dataset.locate(unique[-1]).file.endswith(f"{unique[-1] % 32:03}.{suffix}")

    def distance(blocks):
        groups = blocks[: len(blocks) // 64 * 64].reshape(-1, 64 * 1024)
        shares = np.stack([(groups == topic).mean(axis=1) for topic in range(4)], axis=1)
        return np.abs(shares - shares.mean(axis=0)).sum(axis=1).mean() / 2

    rng = np.random.default_rng(0)
    order = rng.permutation(len(unique))
    perfect = rng.permutation(np.repeat(topics[order], lengths[order]).reshape(-1, 1024))
    assert distance(topics[inverse].reshape(-1, 1024)) <= allowed * distance(perfect)


@given(count=st.integers(1, 5000), key=st.integers(0, 2**64 - 1))
def test_feistel_permutation_is_a_bijection(count, key):
    assert sorted(permute(key, count, np.arange(count))) == list(range(count))


def test_hashes_are_splitmix64():
    assert hashes(0, np.array([1, 2])).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_plan_without_a_list_of_segments_covers_the_corpus(corpus, texts, small, monkeypatch):
    def read():
        dataset = PackedDataset(corpus, small, 2048, buffer_bytes=4000, lanes=3, packing="none")
        return split_after(real_tokens(PackedLoader(dataset, 8)), small.eos_token_id)

    with_a_list = read()
    monkeypatch.setattr("streampack.corpus.files.MOST_WEIGHED", 10)
    found = read()
    assert found != with_a_list and sorted(found) == sorted(expected_documents(small, texts))


@pytest.mark.slow
def test_nothing_is_written_to_disk(tmp_path, small_file):
    for number, suffix in enumerate(["jsonl", "jsonl.zst", "parquet", "csv.gz", "arrow", "txt"]):
        write(tmp_path / "data" / f"in-{suffix.replace('.', '-')}.{suffix}", documents(300, seed=number))
    before = set(tmp_path.rglob("*"))
    program = """
import sys
from streampack import PackedDataset, PackedLoader
import pyarrow.parquet
written = []
sys.addaudithook(lambda event, args: written.append(args) if event == "open" and args[2] & 3 else None)
loader = PackedLoader(PackedDataset("data", sys.argv[1], 64, epochs=2), 8)
assert list(loader) and loader.stats.documents == 2 * (5 * 300 + 1)
assert not written, written
"""
    homes = dict.fromkeys(["HOME", "TMPDIR", "HF_HOME", "XDG_CACHE_HOME"], tmp_path)
    run_python(program, small_file, cwd=tmp_path, env={**homes, "PYTHONDONTWRITEBYTECODE": 1})
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_process_exits_after_break_in_every_format_and_while_stuck(tmp_path, texts, small_file):
    paths = [write(tmp_path / f"a.{suffix}", texts) for suffix in ("jsonl.gz", "parquet", "arrow", "csv", "txt")]
    program = """
import sys, threading
from streampack import PackedDataset, PackedLoader
def stuck():
    yield from ["some words"] * 200
    threading.Event().wait()
loaders = [
    PackedLoader(PackedDataset(source, sys.argv[1], 16, epochs=None, buffer_bytes=2000), 2)
    for source in [*sys.argv[2:], stuck]
]
for loader in loaders:
    for batch in loader:
        break
print("left the loops")
"""
    assert "left the loops" in run_python(program, small_file, *paths)


def test_a_stall_is_logged_with_its_cause(small, monkeypatch, caplog):
    def slow_rows():
        yield "first"
        time.sleep(0.5)
        yield "second"

    monkeypatch.setattr("streampack._util.threads.STALL_SECONDS", 0.1)
    with caplog.at_level(logging.WARNING):
        stream_of(slow_rows, small)
    assert "still reading the function slow_rows" in caplog.text


@pytest.mark.parametrize("wrap", [lambda dataset: PackedLoader(dataset, 4), lambda dataset: dataset])
def test_an_error_reaches_the_loop_and_never_looks_like_the_end(tmp_path, texts, small, wrap):
    path = tmp_path / "a.jsonl"
    write(path, texts)
    path.write_bytes(path.read_bytes() + b"{broken\n")
    batches = iter(wrap(PackedDataset(path, small, 64, shuffle=False, buffer_bytes=4000)))
    for _ in range(2):
        with pytest.raises(DataError, match=r"a\.jsonl, line 301: not valid JSON"):
            list(batches)


@pytest.mark.parametrize("lanes", [1, 3])
def test_batch_size_may_change_and_batches_be_overwritten_in_a_loop(corpus, small, lanes):
    dataset = PackedDataset(corpus, small, 32, buffer_bytes=20_000, lanes=lanes)
    loader, found, sizes, wanted = PackedLoader(dataset, 1), [], [], []
    for batch in loader:
        sizes.append(len(batch["labels"]))
        wanted.append(loader.batch_size)
        found += batch["input_ids"].tolist()
        batch["input_ids"].zero_()
        assert batch["labels"].any()
        loader.batch_size = 1 + len(found) // 10 % 7
    dataset.set_epoch(0)
    blocks = [block["input_ids"].tolist() for block in dataset]
    assert sizes == wanted and found[: len(blocks)] == blocks and len(found) - len(blocks) < sizes[-1]


def test_another_default_device_changes_nothing(corpus, small):
    with torch.device("meta"):
        found = digests(PackedDataset(corpus, small, 64), 5)
        dataset = PackedDataset(corpus, small, 64)
        dataset.load_state_dict(dataset.state_dict())
    assert found == digests(dataset, 5)


def test_dropping_a_loader_ends_its_threads(corpus, small, request):
    gc.disable()  # a collection would hide a cycle
    request.addfinalizer(gc.enable)
    before = set(threading.enumerate())
    loader = PackedLoader(PackedDataset(corpus, small, 64, epochs=None), 4, threads=2)
    next(iter(loader))
    threads = set(threading.enumerate()) - before
    del loader
    for thread in threads:
        thread.join(30)
    assert threads and not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 1}, "no room"),
        ({"packing": "bestfit"}, "'best-fit'"),
        ({"objective": "gpt"}, "'clm'"),
        ({"extras": ["offset"]}, "'offsets'"),
        ({"isolate": True}, "'positions'"),
        ({"epochs": 0}, "epochs"),
        ({"rank": 1}, "both"),
        ({"rank": 2, "world_size": 2}, "world_size"),
        ({"objective": "mlm-nsp", "packing": "none"}, "leave out packing"),
    ],
)
def test_bad_arguments_name_the_fix(corpus, small, options, message):
    with pytest.raises(ValueError, match=message):
        PackedDataset(corpus, small, **options)


def test_bad_sources_name_the_fix(corpus, small):
    with pytest.raises(TypeError, match="only once"):
        PackedDataset(iter(["a"]), small)
    with pytest.raises(ValueError, match="with a weight"):
        PackedDataset([Source(corpus, weight=1), Source(corpus)], small)
