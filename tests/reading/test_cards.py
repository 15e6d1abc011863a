"""Repositories give the files that `datasets` gives, from the Hub and from a clone."""

import ast
import re
from pathlib import Path

import datasets
import pytest
import yaml
from servers import Server
from support import put, trained_texts, write

from streampack import DataError, PackedDataset, Source

COMMIT = "c" * 40
TINY_STORIES = (
    "data/train-00000-of-00001-2d5a.parquet data/validation-00000-of-00001-869c.parquet TinyStories-train.txt"
)


def config(name="default", **splits):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


REPOSITORIES = {  # the files, and the configs of the card
    "TinyStories": (TINY_STORIES, []),
    "TinyStories with its card": (TINY_STORIES, [config(train="data/train-*", validation="data/validation-*")]),
    "a folder with a split's word": (
        "training_data/train.jsonl training_data/test.jsonl other/a.jsonl",
        [{"config_name": "default", "data_dir": "training_data"}],
    ),
    "no split": ("a.jsonl b/c.jsonl.gz notes.txt .hidden/d.jsonl __pycache__/e.jsonl", []),
    "folders win over files": ("train/a.jsonl train/test-1.jsonl dev/b.jsonl test.jsonl", []),
    "numbered shards": ("data/train-00000-of-00001.parquet data/extra-00000-of-00001.parquet train.parquet", []),
    "numbered splits": ("data/part1-00000-of-00001.parquet data/part2-00000-of-00001.parquet", []),
    "numbered folders": (
        "v1/train-1.jsonl v1/train-2.jsonl v1/test-1.jsonl v2/train-1.jsonl v2/test-1.jsonl",
        [{"config_name": "default", "data_dir": "v1"}],
    ),
    "a plain list": ("a.csv b.csv c.csv", [{"config_name": "default", "data_files": ["a.csv", "./c.csv"]}]),
    "globs": ("x/1/a.jsonl x/b.jsonl x/1/2/c.jsonl y/d.jsonl", [config(train=["x/*/*", "y/[cd].jsonl"], test="x/b*")]),
    "a sample beside the whole": (
        "data/2024/0.parquet data/2025/0.parquet sample/10BT/0.parquet",
        [config(train="data/*/*"), config("sample", train="sample/10BT/*")],
    ),
    "a marked default": (
        "en/train.jsonl en/test.jsonl fr/train.jsonl",
        [{"config_name": "fr", "data_dir": "fr"}, {"config_name": "en", "data_dir": "en", "default": True}],
    ),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    with Server(tmp_path) as server:
        yield server


def publish(server, names, configs):
    """Each file holds its own name."""
    clone = server.root / COMMIT
    for name in names.split():
        put(clone / name, name) if name.endswith((".txt", ".py", ".train", ".test")) else write(clone / name, [name])
    server.commits, server.card = [COMMIT], {"configs": configs} if configs else {"license": "mit"}
    put(clone / "README.md", f"---\n{yaml.safe_dump(server.card)}---\nAbout.")
    return clone


def from_hub(server, *arguments, **options):
    return Source.from_hub("org/data", *arguments, storage_options={"endpoint": server.url}, **options)


@pytest.mark.parametrize("name", REPOSITORIES)
def test_the_files_are_those_that_datasets_loads(server, small, caplog, name):
    names, configs = REPOSITORIES[name]
    clone = publish(server, names, configs)
    for chosen in [None, *(each["config_name"] for each in configs)]:
        splits = datasets.load_dataset_builder(str(clone), chosen).config.data_files
        expected = {
            str(split): sorted(str(Path(path).relative_to(clone)) for path in paths) for split, paths in splits.items()
        }
        for split, files in expected.items():
            assert sorted(trained_texts(from_hub(server, chosen, split), small)) == files
            if configs and not chosen:
                assert sorted(trained_texts(Source(clone, split=split), small)) == files
        everything = {file for files in expected.values() for file in files}
        assert sorted(trained_texts(from_hub(server, chosen, "all"), small)) == sorted(everything)
    if len(configs) < 2:
        told = "\n".join(line for line in caplog.messages if "in none of the splits" in line)
        assert all(name in told for name in set(names.split()) - everything if not name.startswith((".", "__")))


def test_a_split_that_is_missing_names_the_files_outside_all(server, small):
    publish(server, "news.jsonl web_dev_blogs.jsonl", [])
    with pytest.raises(DataError, match=r"no split 'train'. It has: validation.*no split.*news\.jsonl"):
        PackedDataset(from_hub(server), small)


@pytest.mark.parametrize(
    ("names", "configs", "split", "expected"),
    [
        ("all.jsonl test.jsonl", [config(all="all.jsonl", test="test.jsonl")], "all", ["all.jsonl"]),
        ("a-en-0.jsonl a-fr-0.jsonl", [], "en", ["a-en-0.jsonl"]),
        ("data/wiki.train", [config(train="data/*")], "train", ["data/wiki.train"]),
        ("data/a.jsonl b.jsonl", [config(train="data")], "train", ["data/a.jsonl"]),
        ("corpus.txt vocab.txt LICENSE.txt", [], "train", ["corpus.txt"]),
        ("a.jsonl manifest.json", [], "train", ["a.jsonl"]),
        ("boat_tales.csv rejected.csv train_tales.csv", [], "train", ["boat_tales.csv", "train_tales.csv"]),
        ("a.jsonl holdout.jsonl rejected/a.jsonl", [], "train", ["a.jsonl"]),
    ],
)
def test_repositories_that_need_more_than_datasets_gives(server, small, names, configs, split, expected):
    publish(server, names, configs)
    assert trained_texts(from_hub(server, None, split), small) == expected


@pytest.mark.parametrize(
    ("names", "loaded", "missed"),
    [
        ("train.jsonl test.jsonl extra.jsonl", ["train.jsonl"], ["extra.jsonl"]),
        ("a/train/0.jsonl a/more/0.jsonl", ["a/train/0.jsonl"], ["a/more/0.jsonl"]),
        ("a.jsonl b.jsonl c.csv", ["a.jsonl", "b.jsonl"], ["c.csv"]),
    ],
)
def test_without_a_card_no_data_file_is_passed_over_unasked(server, small, names, loaded, missed):
    publish(server, names, [])
    with pytest.raises(DataError, match=f"No dataset card.*and not {missed[0]}") as refusal:
        PackedDataset(from_hub(server), small)
    exclude, path = re.search(r"exclude=(\[.*\]).*Source\('(.*)'\)", str(refusal.value)).groups()
    assert trained_texts(from_hub(server, exclude=ast.literal_eval(exclude)), small) == loaded
    assert trained_texts(Source(path, storage_options={"endpoint": server.url}), small) == sorted(loaded + missed)


@pytest.mark.parametrize("configs", [[], [config(train="a-en-0.jsonl")]])
def test_a_split_that_no_name_and_no_card_has(server, small, configs):
    publish(server, "a-en-0.jsonl", configs)
    with pytest.raises(DataError, match=r"no split 'fr'\. It has: train\."):
        PackedDataset(from_hub(server, None, "fr"), small)


def test_a_doubt_about_what_datasets_gives_is_told(server, small, caplog):
    publish(server, "a.jsonl holdout.jsonl", [config(train=["a.jsonl", "absent.jsonl", "holdout.jsonl"])])
    PackedDataset(from_hub(server), small)
    assert "names absent.jsonl" in caplog.text and "holdout.jsonl are trained on, although" in caplog.text


def test_a_loading_scripts_lists_of_urls_are_not_trained_on(server, small):
    clone = publish(server, "data.py", [])
    put(clone / "urls" / "arxiv.txt", "".join(f"https://example.org/arxiv_{n}.jsonl\n" for n in range(100)))
    with pytest.raises(DataError, match=r"arxiv\.txt is a list of URLs"):
        trained_texts(from_hub(server), small)


def test_files_that_datasets_does_not_know_are_read_as_a_folder(server, small, caplog):
    publish(server, "wiki.train wiki.test", [])
    assert trained_texts(from_hub(server), small) == ["wiki.train"]
    assert trained_texts(from_hub(server, None, "test"), small) == ["wiki.test"]
    assert "no file that `datasets` would load" in caplog.text


def test_a_clone_with_several_configs_or_with_a_part_of_its_files(server, small):
    configs = [config(name, train=f"{name}/train-*", test=f"{name}/test-*") for name in ("raw", "clean")]
    clone = publish(server, "raw/train-0.jsonl raw/test-0.jsonl clean/train-0.jsonl", configs)
    with pytest.raises(DataError, match=rf"several configs.*raw is \['{clone}/raw/train-\*'\].*split='all'"):
        PackedDataset(clone, small)
    assert trained_texts([f"{clone}/raw/train-*"], small) == ["raw/train-0.jsonl"]
    assert len(trained_texts(Source(clone, split="all"), small)) == 3
    (clone / "clean" / "train-0.jsonl").unlink()
    assert trained_texts(clone, small) == ["raw/train-0.jsonl"]


def test_a_card_that_cannot_be_read(server, small):
    clone = publish(server, "a.jsonl", [])
    put(clone / "README.md", "---\nconfigs:\n  - a: [\n---\n")
    with pytest.raises(DataError, match=r"README\.md cannot be read.*exclude=\['README.md'\]"):
        PackedDataset(clone, small)
    assert trained_texts(Source(clone, exclude=["README.md"]), small) == ["a.jsonl"]
