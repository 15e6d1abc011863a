"""`streampack inspect` and `streampack peek`, and the estimate behind the first."""

import json
import os
import random
import re
from itertools import islice

import datasets
import pytest
import torch
from support import (
    BERT,
    T5,
    documents,
    expected_documents,
    expected_stream,
    put,
    source_code,
    write,
    write_files,
    write_rows,
)

from streampack import Completion, DataError, PackedDataset, PackedLoader, Source
from streampack.cli import main
from streampack.inspection import survey


@pytest.fixture
def run(capsys, small_file):
    def run(command, *arguments, code=0, tokenizer=small_file):
        assert main([command, *map(str, arguments), "--tokenizer", tokenizer]) == code
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def mixed():
    """Sorted by kind, as corpora often are."""
    return documents(9000, lines=12) + source_code() + ["中文很长。" * n for n in range(1, 700)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "arrow", "csv", "txt", "Dataset"])
def test_estimate_is_within_five_percent_and_its_own_error(tmp_path, mixed, gpt2, monkeypatch, suffix):
    monkeypatch.setattr(survey, "_MOST_SEGMENTS", 100)
    source = (
        datasets.Dataset.from_dict({"text": mixed}) if suffix == "Dataset" else write_files(tmp_path, mixed, 2, suffix)
    )
    dataset = PackedDataset(source, gpt2)
    loader, estimate = PackedLoader(dataset, 64), dataset.estimate()
    steps = sum(1 for _ in loader)
    assert 0 < estimate.error < 0.1
    assert estimate.tokens == pytest.approx(loader.stats.tokens, rel=min(0.05, 1.5 * estimate.error))
    assert estimate.steps(64) == pytest.approx(steps, rel=0.06)
    assert dataset.estimate() == estimate


@pytest.mark.parametrize("objective", ["clm", "mlm", "mlm-nsp"])
@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_full_count_is_exact(corpus, small, objective, packing):
    options = {"objective": objective, "packing": "concat" if objective == "mlm-nsp" else packing}
    loader = PackedLoader(PackedDataset(corpus, small, 100, extras="source_ids", **options), 64)
    estimate = loader.dataset.estimate(full=True)
    blocks = sum(int((batch["source_ids"] == 0).any(1).sum()) for batch in loader)  # without filler
    stats = loader.stats
    assert (estimate.error, estimate.documents, estimate.bytes) == (0, stats.documents, stats.bytes)
    assert estimate.blocks == blocks and estimate.steps(64) * 64 == stats.blocks
    # Pairs repeat some of the corpus's tokens, and drop others.
    assert loader.progress()["source0"].tokens == (stats.tokens if objective == "mlm-nsp" else estimate.tokens)
    assert estimate.repeats(loader.progress()["source0"].tokens) == {"source0": pytest.approx(1)}


def test_estimate_of_a_function_and_of_a_bad_file(tmp_path, texts, small):
    estimate = PackedDataset(lambda: texts, small).estimate()
    assert estimate.tokens == pytest.approx(len(expected_stream(small, texts)), rel=0.05)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{\n')
    with pytest.raises(DataError, match="line 2"):
        PackedDataset(tmp_path, small).estimate()


def test_inspect_reports_as_json_and_as_plain_text(run, corpus, texts, small):
    report = json.loads(run("inspect", corpus, "--json", "--block-size", 64, "--global-batch", 10).out)
    lengths = [len(ids) for ids in expected_documents(small, texts)]
    assert (report["tokens"], report["documents"], report["formats"]) == (sum(lengths), 300, {"jsonl": 5})
    assert report["steps"] == -(-sum(lengths) // 640)
    assert report["packings"]["none"]["blocks"] == sum(-(-length // 64) for length in lengths)
    assert report["packings"]["best-fit"]["cut"] == sum(length > 64 for length in lengths) / 300
    assert {row["from"]: row["documents"] for row in report["lengths"]}[128] == sum(128 <= n < 256 for n in lengths)
    assert report["largest_rows"][0]["bytes"] == max(len(text.encode()) for text in texts)
    plain = run("inspect", corpus)
    assert f"{sum(lengths):,} (exact)" in plain.out and "built-in" in plain.out and "\x1b" not in plain.out + plain.err


def test_inspect_full_lists_every_bad_row_and_damaged_file(run, tmp_path, texts):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n' * 30)
    os.truncate(write(tmp_path / "b.jsonl.gz", texts), 9000)
    output = run("inspect", tmp_path, "--full", code=1).out
    assert re.findall(r"a\.jsonl, line (\d+): not valid", output) == [str(line) for line in range(2, 61, 2)]
    assert re.search(r"b\.jsonl\.gz.*truncated", output)


def test_inspect_fails_where_skipping_would_not_help(run, tmp_path, texts):
    write(tmp_path / "a.jsonl", texts)
    (tmp_path / "b.jsonl").write_text("{broken\n")
    assert "No row of it can be read" in run("inspect", tmp_path, "--full", "--on-error", "skip", code=1).out
    for name, size in (("c", 9000), ("d", 9001)):  # of two identical files, one would be left out
        os.truncate(write(tmp_path / f"{name}.parquet", texts), size)
    assert re.findall(r"(\w)\.parquet is truncated", run("inspect", tmp_path, code=1).err) == ["c", "d"]


def test_inspect_lists_what_is_left_out_and_finds_a_stray_that_no_sample_meets(run, tmp_path, texts, monkeypatch):
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    monkeypatch.setattr(survey, "_MOST_SEGMENTS", 3)
    for number, text in enumerate(texts):
        put(tmp_path / "train" / f"{number:03}.txt", text)
    held_out, vocabulary = put(tmp_path / "test" / "a.txt", "held out"), put(tmp_path / "vocab.txt", "a\nb")
    left_out = json.loads(run("inspect", tmp_path, "--json").out)["left_out"]
    assert sorted(left_out.values()) == [[str(held_out)], [str(vocabulary)]]
    assert f"Left out as a tokenizer's files\n  {vocabulary}" in run("inspect", tmp_path).out
    assert json.loads(run("inspect", tmp_path, "--json", "--split", "test").out)["files"] == 1
    put(tmp_path / "train" / "123.txt", '{"text": "a"}')
    assert "123.txt is JSON" in run("inspect", tmp_path, code=1).out


def test_inspect_peek_and_estimate_know_the_masks(run, tmp_path, small, texts, monkeypatch):
    rows = [{"prompt": text[:-9], "completion": f" {len(text)} letters"} for text in documents(2000)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    loader = PackedLoader(PackedDataset(path, small, 1024, processor=Completion(), buffer_bytes=50_000), 4)
    targets = sum(int((batch["labels"] != -100).sum()) for batch in loader)
    assert json.loads(run("inspect", path, "--processor", "completion", "--json").out)["targets"] == targets
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    assert loader.dataset.estimate().error and loader.dataset.estimate().targets == pytest.approx(targets, rel=0.1)
    shown = run("peek", path, "--processor", "completion", "--no-shuffle", "--block-size", 4096).out
    assert re.findall(r"\[\[( \d+ letters)<.endoftext.>\]\]", shown)[:5] == [row["completion"] for row in rows[:5]]
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    assert "double brackets" in run("peek", path, "--state", tmp_path / "state.json").out


def test_peek_shows_the_two_sides_of_span_corruption(run, corpus):
    shown = run("peek", corpus, "--objective", "t5", "--block-size", 32, tokenizer=T5).out
    assert re.search(r"--- input ---\n.*<extra_id_1>.*\n--- target ---\n<extra_id_0>", shown)


def test_estimate_with_a_few_huge_rows(tmp_path, mixed, gpt2, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_SEGMENTS", 60)
    rows = [*mixed[:4000], ("".join(source_code()) * 9)[:3_000_000], *mixed[4000:8000], "中文很长。 " * 150_000]
    dataset = PackedDataset(write(tmp_path / "a.jsonl", rows), gpt2)
    assert dataset.estimate().tokens == pytest.approx(dataset.estimate(full=True).tokens, rel=0.05)


def test_errors_have_no_traceback(run, corpus, tmp_path):
    (tmp_path / "state.json").write_text("{]")
    for result, message in (
        (run("inspect", tmp_path / "absent", code=1), "No such file"),
        (run("inspect", corpus, "--text", "body", code=1), "'id', 'text'"),
        (run("peek", corpus, "--encoding", "hex", code=1), "no text encoding"),
        (run("peek", corpus, "--state", tmp_path / "state.json", code=1), "neither JSON"),
        (run("peek", corpus, code=1, tokenizer=str(tmp_path)), "Cannot load the tokenizer"),
    ):
        assert result.err.startswith("streampack: error: ") and message in result.err and not result.out


def test_peek_marks_documents_masks_and_padding_and_escapes_controls(run, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", ["red \x1b[31m bell \x07 \x9b \u202e\rdone [bold]", "second"])
    output = run("peek", path, "--no-shuffle", "--block-size", 64).out
    assert r"red \x1b[31m bell \x07 \x9b \u202e\rdone [bold]<|endoftext|>" in output
    assert "a.jsonl, line 2 ---\nsecond<|endoftext|>" in output and "tokens of padding" in output
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", output)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"\x1b\[30;43m\[\[.* -> .*\]\]\x1b\[0m", run("peek", path, tokenizer=BERT).out)


@pytest.mark.parametrize("form", ["state.json", "checkpoint.pt", "folder"])
def test_peek_shows_the_batch_after_a_state(run, tmp_path, texts, small, form):
    paths = [
        write(tmp_path / f"{n}.jsonl", [text.encode("ascii", "ignore").decode() for text in texts[n::2]])
        for n in (0, 1)
    ]
    sources = [Source(paths[0], weight=2), Source(paths[1], weight=1)]
    loader = PackedLoader(PackedDataset(sources, small, 40, seed=7, buffer_bytes=5000, lanes=2, epochs=None), 3)
    list(islice(loader, 50))
    for name in ("state.json", "streampack_state.json"):
        (tmp_path / name).write_text(json.dumps(loader.state_dict()))
    torch.save({"step": 50, "data": [loader.state_dict()]}, tmp_path / "checkpoint.pt")
    output = run("peek", *paths, "--state", tmp_path / form.replace("folder", "."), "--batch-size", 3).out
    shown = [re.sub(r"\n?--- .* ---\n", "", block)[:-2] for block in re.split(r"=== Block \d ===\n", output)[1:]]
    assert shown == small.batch_decode(next(iter(loader))["input_ids"])


def test_inspect_takes_a_mixture_and_warns_of_repeats(run, tmp_path, texts, small, caplog):
    parts = {
        write(tmp_path / "web.jsonl", texts[:280]): texts[:280],
        write(tmp_path / "wiki.csv", texts[280:]): texts[280:],
    }
    report = json.loads(run("inspect", *parts, "--weights", 3, 1, "--tokens", "2e5", "--full", "--json").out)
    sizes = [len(expected_stream(small, own)) for own in parts.values()]
    assert [own["tokens"] for own in report["sources"].values()] == sizes
    assert [own["repeats"] for own in report["sources"].values()] == pytest.approx([15e4 / sizes[0], 5e4 / sizes[1]])
    assert re.findall(r"(\w+)\.\w+ is read \S+ times", caplog.text) == ["wiki"]
    assert "a weight for each" in run("inspect", *parts, "--weights", 1, code=1).err


def test_inspect_says_how_often_a_shared_file_is_unpacked(run, tmp_path):
    path = write(tmp_path / "a.jsonl.gz", random.Random(0).sample(documents(300), 300))
    assert "Unpacking    about 3.0 times" in run("inspect", path, "--ranks", 3).out
