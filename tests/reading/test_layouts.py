"""Folders as corpora are published in: splits, strays and copies."""

import ast
import json
import re
import shutil

import datasets
import pytest
from support import jsonl, put, trained_texts, write

from streampack import DataError, PackedDataset, PackedLoader, Source, StateError

# Each file holds its own name. "+" marks those for training, "v" and "t" the held-out ones, and "-" the rest.
# "?" marks those that are asked about, and trained on once they are named.
LAYOUTS = {
    "C4": "+en/c4-train.00000-of-01024.json.gz +en/c4-train.00001-of-01024.json.gz "
    "ven/c4-validation.00000-of-00008.json.gz",
    "pushed to the Hub": "+data/train-00000-of-00001-2d5a1467fff1081b.parquet "
    "tdata/test-00000-of-00001-abcdef0123456789.parquet "
    "vdata/validation-00000-of-00001-869c898b519ad725.parquet",
    "SlimPajama": "+train/chunk1/example_train_0.jsonl.zst vvalidation/chunk1/example_holdout_0.jsonl.zst "
    "ttest/chunk1/example_holdout_0.jsonl.zst",
    "WikiText": "+wiki.train.raw vwiki.valid.raw twiki.test.raw",
    "BabyLM": "+train_100M/childes.train vdev/childes.dev ttest/childes.test",
    "the Pile": "+train/00.jsonl.zst +train/01.jsonl.zst vval.jsonl.zst ttest.jsonl.zst",
    "One Billion Words": "+training-monolingual.shuffled/news.en-00001-of-00100 "
    "vheldout-monolingual.shuffled/news.en.heldout-00000-of-00050",
    "TinyStories": "+TinyStoriesV2-GPT4-train.txt vTinyStoriesV2-GPT4-valid.txt",
    "UltraChat": "+train_sft-00000.parquet ttest_sft-00000.parquet",
    "joined words": "+wikiTrain.txt twikiTest.txt +trainset.jsonl vdevset.jsonl",
    "inside a folder for training": "+more/a.jsonl +training_data/a.jsonl ttraining_data/test.jsonl",
    "ordinary names": "+train_stories.jsonl ?web_dev_blogs.jsonl ?test_kitchen_recipes.jsonl "
    "+contest.jsonl +medieval.jsonl",
    "no train split": "+news.jsonl ?dev/posts.jsonl",
    "a twin without a word": "+training_data/owt.jsonl vtraining_data/owt_val.jsonl "
    "ttraining_data/owt_test.jsonl +b.jsonl",
    "an ordinary name beside splits": "+train.jsonl vvalidation.jsonl ?web_dev_blogs.jsonl ?train/web_dev_notes.jsonl",
    "scripts beside splits": f"+wiki.train.{'long' * 60} vwiki.valid.{'long' * 60} -a.py -b.sh -c.py",
    "a codec in the name": "+a.snappy.parquet -a.jsonl",
    "both words": "?train_test_split/a.jsonl +train/a.jsonl",
    "source code": "+src/train.py +src/test.py +src/test/a.py +src/train/a.py +eval.py +pom.xml",
    "source code in splits": "+train/a.py +train/test.py ttest/a.py",
    "strays": "+a.jsonl -urls.txt -vocab.txt -merges.txt -tokenizer.json -urls/arxiv.txt -wet.paths.gz -run.log",
    "strays beside text": "+book.txt -download_links.txt -bert-vocab.txt",
    "a script beside text": "+AA/wiki_00_with_a_longer_name +AA/wiki_01_with_a_longer_name +AA/wiki_02 -x.py",
    "only logs": "+server.log +other.log",
    "Spark": "+part-00000-c000.snappy.parquet -_SUCCESS -_temporary/0/task_1/part-00001.parquet -_spark_metadata/0",
    "datatrove": "+output/00000.jsonl.gz -removed/1_url/00000.jsonl.gz -logs/executor.json -logs/stats/00000.json "
    "-logs/stats.json -logs/logs/task_00000.log -logs/completions/00000 -logs/ranks_to_run.json",
    "two formats": "+a.parquet -a.jsonl +b.jsonl -b.jsonl.gz +c.csv -c.txt +d.jsonl.zst",
    "a folder for each format": "+parquet/a.parquet -jsonl/a.jsonl +jsonl/b.jsonl",
    "the Pile without its folder": "+00.jsonl.zst +01.jsonl.zst vval.jsonl.zst ttest.jsonl.zst",
    "set aside": "+en/0.jsonl +en/1.jsonl -en/rejected/0.jsonl -Duplicates/0.jsonl -filtered_out_docs/0.csv "
    "-dropped_by_length/0.jsonl",
    "set aside in files": "+web.jsonl -web_rejected.jsonl +code_kept.jsonl -code_removed.jsonl -discarded-01.jsonl",
    "caches and backups": "+a.txt +b.txt -a.txt.bak -b.txt~ -cache/c.txt -out/checkpoint-500/trainer_state.json",
    "words that set nothing aside": "+pii_removed/a.jsonl +no_duplicates.jsonl +old_english.jsonl +cache_papers/a.csv "
    "+wiki_sample.jsonl +all_the_news.jsonl +small_talk.jsonl",
    "only what was set aside": "+rejected/a.jsonl +duplicates/b.jsonl",
    "a description beside each text": "+1.txt -1.json +2.txt -2.json",
    "the same names in two languages": "+en/a.parquet +fr/a.jsonl",
}


def lay_out(folder, layout):
    marks = {entry[1:]: entry[0] for entry in layout.split()}
    for name in marks:
        if {"jsonl", "json", "parquet", "csv"} & set(name.split(".")):
            write(folder / name, [name])
        else:
            put(folder / name, name)
    return marks


@pytest.mark.parametrize("name", LAYOUTS)
def test_only_the_training_files_are_read_and_the_rest_are_named(tmp_path, small, caplog, name):
    marks = lay_out(tmp_path, LAYOUTS[name])

    def marked(wanted):
        return sorted(name for name, mark in marks.items() if mark in wanted)

    for source in (tmp_path, f"{tmp_path}/*"):
        if asked := [tmp_path / name for name in marked("?")]:
            with pytest.raises(DataError, match=f"{asked[0]}.* may be held out"):
                PackedDataset(source, small)
        assert trained_texts([source, *asked], small) == marked("+?")
    told = "\n".join(line for line in caplog.messages if "left out" in line)
    assert all(name in told for name in marked("vt-")) and not any(
        f"{tmp_path}/{name}," in f"{told}," for name in marked("+")
    )
    assert trained_texts(Source(tmp_path, split="all"), small) == marked("+?vt")
    for split, mark in (("validation", "v"), ("test", "t")):
        if marked(mark):
            assert trained_texts(Source(tmp_path, split=split), small) == marked(mark)


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if re.search(r"(^| )[vt]", layout)])
def test_the_splits_of_an_archives_members_are_told_as_those_of_files_are(tmp_path, small, name):
    marks = lay_out(tmp_path / "folder", LAYOUTS[name])
    path = shutil.make_archive(tmp_path / "a", "tar", tmp_path / "folder")
    for split, mark in ((None, "+?"), ("validation", "v"), ("test", "t")):
        if expected := sorted(file for file in marks if marks[file] in mark):
            assert sorted(trained_texts(Source(path, split=split), small)) == expected


def test_splits_in_a_glob_in_a_list_and_on_their_own(tmp_path, small):
    train, _, held = names = list(lay_out(tmp_path, LAYOUTS["C4"]))
    for source in (f"{tmp_path}/en/*.json.gz", [tmp_path / name for name in names]):
        assert trained_texts(source, small) == names[:2]
    for source in (tmp_path / held, f"{tmp_path}/en/c4-val*", Source(tmp_path / held, split="validation")):
        assert trained_texts(source, small) == [held]
    with pytest.raises(DataError, match=r"has no split 'test'. It has: train, validation"):
        PackedDataset(Source(tmp_path, split="test"), small)
    with pytest.raises(DataError, match="leaves out every file"):
        PackedDataset(Source(tmp_path, exclude="c4-train*"), small)
    assert trained_texts(Source(tmp_path, exclude=train), small) == names[1:2]


def test_a_folder_that_is_itself_the_split(tmp_path, small):
    write(tmp_path / "validation" / "a.jsonl", ["held out"])
    assert trained_texts(Source(tmp_path / "validation", split="validation"), small) == ["held out"]


def test_a_name_that_may_mean_a_held_out_split_is_asked_about(tmp_path, small):
    marks = lay_out(tmp_path, "+train/a.jsonl +train/my_test_rows_1.jsonl +train/my_test_rows_2.jsonl +b.jsonl")
    with pytest.raises(DataError, match=r"my_test_rows_1.jsonl.* may be held out") as refusal:
        PackedDataset(tmp_path, small)
    offered = ast.literal_eval(re.search(r"exclude=(\[.*?\])\)", str(refusal.value))[1])
    assert trained_texts(Source(tmp_path, exclude=offered), small) == ["b.jsonl", "train/a.jsonl"]
    assert trained_texts([tmp_path, f"{tmp_path}/train/my_*"], small) == sorted(marks)
    assert trained_texts([tmp_path / name for name in marks], small) == list(marks)


def test_among_many_text_files_a_name_is_a_title(tmp_path, small):
    marks = lay_out(tmp_path, " ".join(f"+{name}.txt" for name in ["Train", "Turing_test", *range(100)]))
    assert trained_texts(tmp_path, small) == sorted(marks)


def test_what_a_glob_names_on_purpose_is_read(tmp_path, small):
    lay_out(tmp_path, "+.a.jsonl +b.jsonl +lost+found/c.jsonl")
    put(tmp_path / "b.parquet", "")
    assert trained_texts(f"{tmp_path}/.*.jsonl", small) == [".a.jsonl"]
    assert trained_texts(tmp_path, small) == ["b.jsonl", "lost+found/c.jsonl"]
    (tmp_path / "loop").symlink_to("loop")
    assert trained_texts(f"{tmp_path}/*.jsonl", small) == ["b.jsonl"]


def test_saved_dataset_dict(tmp_path, small):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "unsupervised")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert trained_texts(tmp_path, small) == ["train"]
    assert trained_texts(Source(tmp_path, split="unsupervised"), small) == ["unsupervised"]


def test_text_files_beside_tables_are_never_read_in_silence(tmp_path, small, caplog):
    lay_out(tmp_path, "+a.jsonl +notes.txt")
    assert trained_texts(tmp_path, small) == ["a.jsonl", "notes.txt"]
    assert "beside tables of rows" in caplog.text and "notes.txt" in caplog.text


def test_the_other_copy_can_be_chosen(tmp_path, small):
    lay_out(tmp_path, "+a.parquet -a.jsonl")
    assert trained_texts(Source(tmp_path, exclude="*.parquet"), small) == ["a.jsonl"]


def test_delta_table_gives_its_latest_version(tmp_path, small):
    lay_out(tmp_path, "+day=1/new%.parquet -day=1/old.parquet +kept.parquet -uncommitted.parquet")

    def commit(version, *actions):
        put(tmp_path / "_delta_log" / f"{version:020}.json", "\n".join(map(json.dumps, actions)))

    commit(0, {"metaData": {}}, {"add": {"path": "day%3D1/old.parquet"}}, {"add": {"path": "kept.parquet"}})
    commit(1, {"add": {"path": "day=1/new%25.parquet"}}, {"remove": {"path": "day%3D1/old.parquet"}})
    assert trained_texts(tmp_path, small) == ["day=1/new%.parquet", "kept.parquet"]
    assert trained_texts(f"{tmp_path}/**/*.parquet", small) == ["day=1/new%.parquet", "kept.parquet"]
    commit(
        2, {"remove": {"path": "kept.parquet"}}, {"add": {"path": "kept.parquet", "deletionVector": {"cardinality": 1}}}
    )
    with pytest.raises(DataError, match=r"Delta Lake table.*exclude=\['_delta_log'\]"):
        PackedDataset(tmp_path, small)
    assert len(trained_texts(Source(tmp_path, exclude=["_delta_log"]), small)) == 4


@pytest.mark.parametrize("suffix", ["json.gz", "parquet", "csv"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_side_folder_gets_the_advice_to_narrow_the_path(tmp_path, small, suffix, on_error):
    write(tmp_path / "documents" / "0.jsonl", ["a text"])
    scores = datasets.Dataset.from_dict({"id": [0], "score": [0.5]})
    writer = {"json.gz": scores.to_json, "parquet": scores.to_parquet, "csv": scores.to_csv}[suffix]
    writer(put(tmp_path / "attributes" / "x" / f"0.{suffix}", ""))
    with pytest.raises(
        DataError, match=rf"narrow the source's path to {tmp_path}/documents,.*exclude=\['attributes'\]"
    ):
        trained_texts(Source(tmp_path, on_error=on_error), small)
    for source in (tmp_path / "documents", Source(tmp_path, exclude=["attributes"])):
        assert trained_texts(source, small) == ["a text"]


def test_braces(tmp_path, small):
    names = [f"{language}/s-{number:03}.jsonl" for language in ("en", "fr") for number in range(8, 12)]
    lay_out(tmp_path, " ".join(f"+{name}" for name in [*names, "en/s-012.jsonl", "{a,b}.jsonl"]))
    assert trained_texts(f"{tmp_path}/{{en,fr}}/s-{{008..011}}.jsonl", small) == names
    assert trained_texts(tmp_path / "{a,b}.jsonl", small) == ["{a,b}.jsonl"]
    with pytest.raises(DataError, match=r"fr/s-012\.jsonl: No such file"):
        PackedDataset(f"{tmp_path}/fr/s-{{008..012}}.jsonl", small)


def test_another_split_or_delimiter_is_a_change_of_the_run(tmp_path, small, texts):
    put(tmp_path / "train.txt", "\n=\n".join(texts))
    put(tmp_path / "test.jsonl", jsonl(["held out"]))
    state = PackedLoader(PackedDataset(Source(tmp_path, delimiter="\n=\n"), small), 1).state_dict()
    with pytest.raises(StateError, match=r"added test\.jsonl"):
        PackedDataset(Source(tmp_path, delimiter="\n=\n", split="all"), small).load_state_dict(state)
    with pytest.raises(StateError, match=r"delimiter.*cannot change"):
        PackedDataset(tmp_path, small, allow_changes=True).load_state_dict(state)
