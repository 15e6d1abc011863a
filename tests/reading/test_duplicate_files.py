"""Folders that hold their text twice, or only a part of it. Each gives every document once, or a remedy that does."""

import ast
import re
import shutil
from collections import Counter

import datasets
import pytest
from servers import Server
from support import documents, expected_counts, put, real_tokens, trained_texts, write

from streampack import DataError, PackedDataset, PackedLoader, Source
from streampack.cli.flags import parse
from streampack.cli.wording import Wording
from streampack.corpus import duplicate_files

TEXTS = documents(120, seed=7, lines=3)


def export(folder, pattern, count, texts=TEXTS):
    """In shards of uneven size."""
    edges = [len(texts) * number**2 // count**2 for number in range(count + 1)]
    return [write(folder / pattern.format(at, count), texts[edges[at] : edges[at + 1]]) for at in range(count)]


def refusal(source, tokenizer, match):
    with pytest.raises(DataError, match=match) as caught:
        PackedDataset(source, tokenizer)
    return str(caught.value)


def offered(message):
    return ast.literal_eval(re.search(r"exclude=(\[.*?'\])", message)[1])


SHARDS = "data/train-{:05}-of-{:05}.parquet"
TWICE = {  # each export's names, its number of files and its texts; and what the message says
    "two exports": ([(SHARDS, 2), (SHARDS, 3, TEXTS[::-1])], "several exports, with 2 of 2 and 3 of 3"),
    "two exports with hashes": (
        [(f"train-{{:05}}-of-{{:05}}-{'ab' * 8}.jsonl", 1), (f"train-{{:05}}-of-{{:05}}-{'12' * 8}.csv", 1)],
        "one shard of two exports",
    ),
    "another format and name": ([("corpus.parquet", 1), ("export.jsonl.gz", 1)], "same documents"),
    "shards beside the whole": ([("part-{:03}.jsonl", 5), ("corpus.csv", 1)], "same documents"),
    "versions in folders": ([("v1/{}.jsonl", 6), ("v2/{}.jsonl", 5)], "same documents"),
    "the first rows": ([("web/{:02}.jsonl.zst", 2), ("try.jsonl", 1, TEXTS[:9])], "same documents"),
    "a filtered version": ([("web.jsonl", 1), ("english.parquet", 1, TEXTS[::2])], "same documents"),
    "a sample folder": ([("data/{}.jsonl", 3), ("sample/10BT/{}.jsonl", 1, TEXTS[50::7])], "a sample of the data"),
    "a sample file": ([("train.jsonl", 1), ("train_small.jsonl", 1, TEXTS[:-4:-1])], "a sample of the data"),
    "two sizes": ([("train_100M/{}.csv", 2), ("train_10M/{}.csv", 1, TEXTS[50::7])], "train_10M is a sample"),
    "all in one": ([("{}.jsonl", 7), ("all.jsonl", 1, TEXTS[::-1])], "in one piece"),
    "both splits": ([("train.jsonl", 1), ("trainval.jsonl", 1, ["held out", *TEXTS[::-1]])], "in one piece"),
    "before cleaning": ([("clean/a.jsonl", 1), ("raw/a.jsonl", 1, [f"<p>{t}" for t in TEXTS])], "earlier version"),
}


@pytest.mark.parametrize("name", TWICE)
def test_text_that_is_there_twice_is_refused_and_both_remedies_work(tmp_path, small, name):
    exports, fact = TWICE[name]
    for each in exports:
        export(tmp_path, *each)
    message = refusal(tmp_path, small, f"{fact}.*allow_changes='files'.*allow_copies=True")
    dataset = PackedDataset(Source(tmp_path, exclude=offered(message)), small, 256, buffer_bytes=4000, lanes=2)
    assert Counter(real_tokens(PackedLoader(dataset, 16))) == expected_counts(small, TEXTS)
    every = [text for each in exports for text in (*each, TEXTS)[2]]
    assert sorted(trained_texts(Source(tmp_path, allow_copies=True), small)) == sorted(every)
    assert "pass --allow-copies." in Wording(parse(["peek", "a", "--tokenizer", "b"]).flags)(message)


def test_a_file_named_for_two_splits_is_asked_about(tmp_path, small):
    write(tmp_path / "train.jsonl", TEXTS), write(tmp_path / "train_val.jsonl", ["held out", *TEXTS[::-1]])
    message = refusal(tmp_path, small, "train_val.jsonl may be held out")
    assert trained_texts(Source(tmp_path, exclude=offered(message)), small) == TEXTS


def test_copies_are_found_in_a_list_on_a_server_and_without_calling_a_function(tmp_path, small):
    paths, calls = [write(tmp_path / name, TEXTS) for name in ("a.jsonl", "b.parquet")], []
    with Server(tmp_path) as server:
        for source in (paths, f"{server.url}/", Source(paths, text=calls.append)):
            refusal(source, small, "same documents")
    assert not calls
    assert PackedDataset([Source(path, weight=1) for path in paths], small)


def test_files_that_share_only_a_little_are_no_copies(tmp_path, small):
    for number, name in enumerate(["news.jsonl", "web.jsonl", "one.txt", "other.txt"]):
        write(tmp_path / name, [*(text.replace("\n", " ") for text in TEXTS[:8]), *TEXTS[10 + 20 * number :][:20]])
    assert len(trained_texts(Source(tmp_path, sample_by="line"), small)) >= 4 * 28


@pytest.mark.parametrize("place", ["disk", "web", "Hub"])
def test_identical_files_are_read_once(tmp_path, small, caplog, place):
    folder = tmp_path / ("c" * 40)
    first, second, _ = export(folder, "data/{}.jsonl", 3)
    shutil.copytree(folder / "data", folder / "old")
    shutil.copy(first, folder / "data" / "0 (1).jsonl")
    (folder / "data" / "latest.jsonl").symlink_to(second)
    with Server(tmp_path) as server:
        server.commits = [folder.name]
        hub = Source("hf://datasets/org/data", storage_options={"endpoint": server.url})
        source = {"disk": folder, "web": f"{server.url}/{folder.name}/", "Hub": hub}[place]
        assert trained_texts(source, small) == TEXTS
    assert re.search("left out as copies of other files.*latest", caplog.text)


def test_one_folder_by_two_paths(tmp_path, small):
    export(tmp_path / "data", "{}.jsonl", 3)
    (tmp_path / "link to it").symlink_to(tmp_path / "data")
    assert trained_texts([tmp_path / "data", tmp_path / "link to it"], small) == TEXTS
    refusal([tmp_path / "data", tmp_path / "data" / "1.jsonl"], small, "named 2 times")


def test_more_copies_than_are_compared_are_refused(tmp_path, small, monkeypatch):
    monkeypatch.setattr(duplicate_files, "_MOST_COMPARED", 8)
    for number, text in enumerate(TEXTS[:30]):
        put(tmp_path / "books" / f"{number:02}.txt", text), put(tmp_path / "from bob" / f"{number:02}.txt", text)
    message = refusal(tmp_path, small, "as are most others")
    assert trained_texts(Source(tmp_path, exclude=offered(message)), small) == TEXTS[:30]


def test_save_to_disk_twice_gives_the_later_export(tmp_path, small):
    datasets.Dataset.from_dict({"text": TEXTS[:50]}).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=2)
    assert len(list(tmp_path.glob("*.arrow"))) == 5 and trained_texts(tmp_path, small) == TEXTS


@pytest.mark.parametrize(("name", "count"), [("old", 9), ("rejected_toxic", 9), ("cache", 118)])
def test_a_folder_that_may_have_been_set_aside_is_asked_about(tmp_path, small, name, count):
    write(tmp_path / "a.jsonl", TEXTS[count:]), write(tmp_path / name / "a.jsonl", TEXTS[:count])
    message = refusal(tmp_path, small, f"Going by its name, {tmp_path}/{name} is .*add its path")
    assert trained_texts(Source(tmp_path, exclude=offered(message)), small) == TEXTS[count:]
    assert trained_texts([tmp_path, tmp_path / name], small) == TEXTS[count:] + TEXTS[:count]


def test_what_was_set_aside_can_be_named(tmp_path, small):
    write(tmp_path / "a.jsonl", ["kept"]), write(tmp_path / "rejected" / "a.jsonl", ["rejected"])
    assert trained_texts([tmp_path, tmp_path / "rejected"], small) == ["kept", "rejected"]
    assert trained_texts(tmp_path / "rejected", small) == ["rejected"]


def test_among_many_text_files_a_name_is_a_title(tmp_path, small):
    for name, text in zip(["Trash", "Sample", "psalm-3-of-150", *(f"a{n}x" for n in range(99))], TEXTS, strict=False):
        put(tmp_path / f"{name}.txt", text)
    assert sorted(trained_texts(tmp_path, small)) == sorted(TEXTS[:102])


def shards(folder, numbers, pattern="train-{:05}-of-00006.jsonl"):
    return [write(folder / pattern.format(number), [f"shard {number}"]) for number in numbers]


@pytest.mark.parametrize(
    ("numbers", "missing"), [([0, 1, 2, 4, 5], 3), ([0, 1, 2, 3], 4), ([1, 4], 0), ([1, 2, 4, 5, 6], 3), ([0, 2], 1)]
)
def test_missing_shards_are_refused_and_the_remedy_works(tmp_path, small, numbers, missing):
    shards(tmp_path, numbers)
    for source in (tmp_path, f"{tmp_path}/train-*", f"{tmp_path}/*.jsonl"):
        refusal(
            source, small, rf"{len(numbers)} of the 6 shards.*lacks train-0000{missing}-of.*allow_missing_shards=True"
        )
    assert trained_texts(Source(tmp_path, allow_missing_shards=True), small) == [f"shard {at}" for at in numbers]


def test_a_part_that_was_chosen_is_read(tmp_path, small, caplog):
    paths = shards(tmp_path / "a", [0, 1, 2, 4, 5])
    shards(tmp_path / "from one", range(1, 7)), shards(tmp_path / "a", [0], "test-{:05}-of-00006.jsonl")
    shards(tmp_path / "spread" / "x", [0, 3, 4]), shards(tmp_path / "spread" / "y", [1, 2, 5])
    for source in (
        Source(tmp_path / "a", exclude="*00003-of*"),
        f"{tmp_path}/a/train-0000[0-2]*",
        paths[3],
        tmp_path / "from one",
        tmp_path / "spread",
    ):
        assert PackedDataset(source, small)
    assert "lacks" not in caplog.text
    shards(tmp_path / "start", [0, 1]), shards(tmp_path / "no total", [0, 1, 3, 4], "part-{:03}.jsonl")
    for source, told in (
        (paths, "5 of the 6"),
        (tmp_path / "start", "2 of the 6"),
        (tmp_path / "no total", "part-002"),
    ):
        assert PackedDataset(source, small) and told in caplog.text
