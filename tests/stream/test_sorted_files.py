"""Files that can only be read from their start, and that are sorted inside."""

import gzip
import logging
import random
import re
import subprocess
import threading

import pytest
import unique
from servers import Server
from support import assert_resumes, digests, documents, jsonl, put, source_code, write
from test_fairness import by_topic, rows, worst_tenth  # noqa: F401

from streampack import DataError, PackedDataset, PackedLoader, Source
from streampack.corpus.drift import Drift
from streampack.corpus.files import FileCorpus
from streampack.corpus.resources import Resources
from streampack.storage import compression, content
from streampack.storage.disk import Disk

AT_ONCE, LATER = Drift(at_start=1 << 30, largest=1 << 30), Drift(largest=1 << 30)


def sorted_files(folder, files, suffix, total=2400):
    rng = random.Random(0)
    for number in range(files):
        write(folder / f"{number:02}.{suffix}", [row for at in range(3) for row in rows(rng, at, total // files // 3)])
    return folder


@pytest.fixture
def presume(monkeypatch):
    """The words of `unique` give the probe no reliable verdict, and its files are too small to be sliced."""
    monkeypatch.setattr("streampack.order.tracks._LEAST_SLICE", 100)
    return lambda drift: monkeypatch.setattr(FileCorpus, "drift", lambda self: drift)


@pytest.mark.parametrize(
    ("files", "suffix", "lanes"),
    [(32, "jsonl.gz", 1), (1, "jsonl.zst", 1), (3, "csv", 2), (2, "txt.gz", 4), (40, "jsonl.gz", 8)],
)
def test_every_tenth_is_fair(tmp_path, by_topic, files, suffix, lanes):  # noqa: F811
    source = Source(sorted_files(tmp_path, files, suffix), sample_by="line")
    assert worst_tenth(source, by_topic, lanes) <= 0.08


def drift_of(folder):
    return unique.dataset(folder).runtime.run.spec.sources[0].corpus.drift()


def test_the_probe_tells_sorted_real_text_from_shuffled(tmp_path):
    prose, code = documents(600), [text[:1500] for text in source_code() if text.strip()]
    orders = {"topic": prose + code, "length": sorted(prose, key=len)}
    for name, texts in orders.items():
        assert drift_of(write(tmp_path / f"{name}.jsonl.gz", texts)).ratio > 2
        for seed in range(3):
            found = drift_of(write(tmp_path / f"{seed}.jsonl.gz", random.Random(seed).sample(texts, len(texts))))
            assert not (found.is_sorted or found.largest)


@pytest.mark.parametrize("seed", range(6))
def test_every_word_comes_once_and_a_resume_is_exact(tmp_path, presume, seed):
    rng, corpus = random.Random(seed), unique.Corpus(tmp_path, seed)
    suffixes = rng.sample(["jsonl.gz", "jsonl.zst", "csv", "json", "arrow", "txt.bz2", "jsonl", "parquet"], 2)
    folder = corpus.fill("a", files := rng.choice([1, 2, 5, 9]), 1500 // files, suffixes)
    source = Source(folder, open_files=rng.choice([None, 2, 5]), sample_by=rng.choice(["line", "document"]))
    options = {"lanes": rng.choice([1, 2, 3]), "epochs": 2, "seed": seed, "vocabulary": 4000, "batch_size": 16}
    presume([AT_ONCE, LATER][seed % 2])
    assert unique.words_of(unique.loader(source, **options)) == unique.times(corpus.words(), 2)
    assert_resumes(lambda: unique.loader(source, **options), every=7, following=2)


@pytest.mark.parametrize("drift", [AT_ONCE, LATER])
def test_another_decompressor_and_a_change_of_weights_lose_nothing(tmp_path, presume, monkeypatch, drift):
    corpus = unique.Corpus(tmp_path)
    folders = corpus.fill("a", 2, 2500, ["jsonl.gz"]), corpus.fill("b", 1, 500, ["jsonl.zst"])
    presume(drift)
    before, state = unique.begun([Source(folder, weight=1) for folder in folders], 30)
    changed = [Source(folders[0], weight=3), Source(folders[1], weight=1)]
    assert before + unique.words_of(unique.loader(changed, state, allow_changes="weights")) == corpus.words()

    presume(Drift())  # the state has the verdict
    for name, size in ("_LEAST_STEP", 300), ("_LEAST_CHUNK_BYTES", 700), ("describe_decompressors", lambda: "new"):
        monkeypatch.setattr(content if name[0] == "_" else compression, name, size)
    words = before + unique.words_of(unique.loader([Source(folder, weight=1) for folder in folders], state))
    assert words.keys() == corpus.words().keys() and words.total() < 1.2 * len(words)


def test_ids_and_held_out_rows_are_those_of_a_file_read_from_the_top(tmp_path, presume):
    def sides():
        found = []
        for side in unique.dataset(path, extras=["document_ids"]).split(validation=0.1):
            pairs = (
                zip(*(block[name].tolist() for name in ("input_ids", "document_ids")), strict=True) for block in side
            )
            found.append([pair for block in pairs for pair in block if pair[0] >= len(unique.SPECIAL)])
        return found

    path = unique.Corpus(tmp_path).add("a.jsonl.gz", 3000)
    presume(Drift())
    trained, held_out = sides()
    presume(AT_ONCE)
    sliced = sides()
    assert held_out and sliced[1] == held_out and sliced[0] != trained and sorted(sliced[0]) == sorted(trained)


def test_damage_and_bad_rows_count_as_in_a_file_read_from_the_top(tmp_path, presume):
    def run(**options):
        loader = unique.loader(Source(path, **options), vocabulary=4000)
        return unique.words_of(loader), loader.stats.bad_rows, loader.stats.damaged_files

    lines = jsonl(unique.Corpus(tmp_path).documents(3000)).splitlines(keepends=True)
    lines[::20] = ["{\n"] * len(lines[::20])
    packed = gzip.compress("".join(lines[1:]).encode())
    path = put(tmp_path / "a.jsonl.gz", packed[: len(packed) * 2 // 3])
    presume(Drift())
    expected = run(on_error="skip-file")
    presume(AT_ONCE)
    assert all(expected) and run(on_error="skip-file") == expected
    with pytest.raises(DataError, match="truncated or corrupt"):
        run(on_error="skip")


def test_a_lane_passes_over_little_before_its_first_batch(tmp_path, by_topic, monkeypatch, no_read_ahead):  # noqa: F811
    def counted(self, file, start, end):
        read.append(end - start)
        return original(self, file, start, end)

    rng, read, original = random.Random(0), [], Disk.read
    for number in range(8):
        put(tmp_path / f"{number}.jsonl.gz", gzip.compress(jsonl(rows(rng, 2, 9000)).encode(), 1))
    monkeypatch.setattr("streampack.corpus.drift._SHORT_PROBE", 1000)  # so that the files count as huge
    dataset = PackedDataset(tmp_path, by_topic, 14, buffer_bytes=4000)
    dataset.runtime.run.check_sources()
    assert drift_of(tmp_path).largest
    monkeypatch.setattr(Disk, "read", counted)
    next(iter(dataset))
    assert sum(read) < sum(path.stat().st_size for path in tmp_path.iterdir()) / 4


def test_the_sources_share_what_may_be_passed_over_at_the_start(tmp_path):
    path = sorted_files(tmp_path, 1, "jsonl.gz", 300)
    assert drift_of(path).at_start == 4 * drift_of([Source(path, weight=1) for _ in range(4)]).at_start > 0


def test_remote_files_give_the_same_batches(tmp_path, by_topic):  # noqa: F811
    def batches(source):
        return digests(PackedDataset(source, by_topic, 256, lanes=2, buffer_bytes=20_000))

    with Server(sorted_files(tmp_path, 3, "jsonl.gz", 900)) as server:
        assert batches([f"{server.url}/{number:02}.jsonl.gz" for number in range(3)]) == batches(tmp_path)


@pytest.mark.parametrize("probe", [1 << 30, 30_000])
def test_a_run_says_when_a_file_is_too_large_to_mix(tmp_path, by_topic, monkeypatch, caplog, probe):  # noqa: F811
    folder = sorted_files(tmp_path / "it's $(my) corpus", 1, "jsonl.gz")
    monkeypatch.setattr("streampack.corpus.drift._AT_START", 1000)
    monkeypatch.setattr("streampack.corpus.drift._LONG_PROBE", probe)
    with caplog.at_level(logging.WARNING):
        assert worst_tenth(folder, by_topic, 1) > 0.5
        (message,) = caplog.messages
        assert "from top to bottom" in message
        assert (
            f"{drift_of(folder).ratio:.1f} times as far" in message if probe > 30_000 else "found no order" in message
        )
        subprocess.run(message.partition("makes them: ")[2], shell=True, check=True)
        assert worst_tenth(f"{folder}-unpacked", by_topic, 1) <= 0.08 and len(caplog.messages) == 1


@pytest.fixture
def warnings_for_huge_files(monkeypatch, caplog):
    """Files of a few KB count as too large to enter, or to look into at the start."""

    def warnings(source, tokenizer, **options):
        def held(self, name, task):
            later(self, name, lambda: has_batch.wait() and task())
            later(self, "last", is_done.set)

        has_batch, is_done = threading.Event(), threading.Event()
        monkeypatch.setattr(Resources, "later", held)
        with PackedLoader(PackedDataset(source, tokenizer, 14, buffer_bytes=4000, **options), 1) as loader:
            next(loader), has_batch.set()  # so the first batch has not waited for the look
            assert is_done.wait(60)
        return caplog.messages

    later = Resources.later
    for name in ("_SHORT_PROBE", "_LONG_PROBE", "_AT_START"):
        monkeypatch.setattr(f"streampack.corpus.drift.{name}", 100)
    monkeypatch.setattr("streampack.corpus.drift._DEEPEST", 8000)
    monkeypatch.setattr("streampack.corpus.files.SMALL_FILE", 1000)
    monkeypatch.setattr("streampack.corpus.resources._HEAD_START", 0)
    return warnings


@pytest.mark.parametrize(("lanes", "small_files"), [(1, 0), (8, 8)])
def test_a_run_says_when_many_files_are_too_large(tmp_path, by_topic, warnings_for_huge_files, lanes, small_files):  # noqa: F811
    folder = tmp_path / "it's $(my) corpus"
    sorted_files(folder / "a", 4, "jsonl.gz", 1200), sorted_files(folder / "b `c`", 4, "jsonl.gz", 1200)
    sorted_files(folder / "small", small_files, "jsonl.gz", 240)
    (message,) = warnings_for_huge_files(Source(folder, allow_copies=True), by_topic, lanes=lanes)
    assert "from top to bottom" in message and float(message.split(" times as far")[0].split()[-1]) > 2
    subprocess.run(message.partition("makes them: ")[2], shell=True, check=True)
    unpacked = {
        path.with_suffix("").relative_to(folder): gzip.decompress(path.read_bytes()) for path in folder.glob("*/*")
    }
    new = tmp_path / f"{folder.name}-unpacked"
    assert {path.relative_to(new): path.read_bytes() for path in new.glob("*/*")} == unpacked


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_late_look_at_part_of_a_remote_file_warns_only_if_it_is_sorted(
    tmp_path, small, warnings_for_huge_files, monkeypatch, is_sorted
):
    texts = documents(900) + [text[:1500] for text in source_code() if text.strip()]
    for number in range(8):
        some = random.Random(number).sample(texts, len(texts))
        write(tmp_path / f"{number}.jsonl.gz", sorted(some, key=len) if is_sorted else some)
    monkeypatch.setattr("streampack.corpus.drift._LATE_PROBE", 4 * (tmp_path / "0.jsonl.gz").stat().st_size)
    with Server(tmp_path) as server:
        found = warnings_for_huge_files([f"{server.url}/{number}.jsonl.gz" for number in range(8)], small)
    assert [bool(re.search(r"sorted inside: an eighth of its first (49|50)\.\d%", each)) for each in found] == [
        True
    ] * is_sorted


def test_a_file_of_many_members_is_mixed_with_no_rows_passed_over(tmp_path, by_topic, monkeypatch, caplog):  # noqa: F811
    rng = random.Random(0)
    members = (gzip.compress(jsonl(rows(rng, at // 400, 2)).encode()) for at in range(1200))
    path = put(tmp_path / "a.jsonl.gz", b"".join(members))
    monkeypatch.setattr("streampack.corpus.drift._AT_START", 0)
    for lanes in (1, 4):  # a tenth has so few rows that one seed's worst is anywhere from 0.06 to 0.09
        assert sum(worst_tenth(path, by_topic, lanes, seed=seed) for seed in range(5)) / 5 <= 0.08
    assert not caplog.messages
