"""A damaged file in the middle of a run: every way on that an error names is followed here."""

import ast
import bz2
import re
from itertools import islice

import pyarrow.parquet as pq
import pytest
import unique
from servers import Server
from support import COMPRESSORS, assert_resumes, digests, zstd
from unique import loader, words_in, words_of

from streampack import DataError, Source
from streampack.cli import main

SUFFIXES = [
    "jsonl.gz",
    "jsonl.zst",
    "jsonl.xz",
    "jsonl.bz2",
    "json",
    "csv",
    "csv.gz",
    "arrow",
    "feather",
    "parquet",
    "txt.gz",
]


def damage(path, suffix):
    """Break the file about three quarters in. Gives its bytes as they were."""
    data = path.read_bytes()
    kind, at = suffix.rpartition(".")[2], len(data) * 3 // 4
    if kind in ("zst", "bz2"):  # these unpack whole blocks or nothing, so the file gets several
        plain = {"zst": zstd, "bz2": bz2}[kind].decompress(data)
        data = b"".join(COMPRESSORS[kind](plain[start : start + 900]) for start in range(0, len(plain), 900))
        path.write_bytes(data[: len(data) * 3 // 4])
    elif kind == "parquet":
        start = pq.read_metadata(path).row_group(7).column(1).dictionary_page_offset
        path.write_bytes(data[:start] + bytes(40) + data[start + 40 :])
    elif kind == "csv":  # inside a quoted field of several lines
        path.write_bytes(data[: re.compile(rb'"[^"\r,]*\n[^"\r,]*\n').search(data, at).end()])
    else:
        path.write_bytes(data[:at])
    return data


@pytest.fixture
def files(tmp_path):
    made = unique.Corpus(tmp_path / "data")
    made.fill("a", 3, 300, ["jsonl"])
    return made


def until_error(source, **options):
    """The words up to the last checkpoint before the error, that checkpoint, and the error's message."""
    stopped, batches = loader(source, **options), []
    with pytest.raises(DataError) as error:
        for batch in stopped:
            batches.append(batch)
    assert batches
    return words_of(batches), stopped.state_dict(), str(error.value)


def exclusion_in(message):
    return ast.literal_eval(re.search(r"exclude=(\[.*?'\])", message)[1])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_way_on_works(files, caplog, monkeypatch, suffix):
    name, folder = f"a/b[1].{suffix}", files.folder / "a"
    files.add(name, 3000)
    path, sound = files.folder / name, files.words("a/0", "a/1", "a/2")
    good = damage(path, suffix)
    options = {"shuffle": suffix != "parquet"}  # or the bad row group might come first
    if suffix == "arrow":  # a cut stream is noticed at the start, unless the source has too many files to look into
        with pytest.raises(DataError, match="no end marker"):
            unique.dataset(folder)
        monkeypatch.setattr("streampack.corpus.files._MOST_SURVEYED", 0)
    before, state, message = until_error(Source(folder, sample_by="line"), **options)
    assert str(path) in message and "on_error='skip-file'" in message and "allow_changes='files'" in message

    def source(**more):
        return Source(folder, sample_by="line", **more)

    skipping = loader(source(on_error="skip-file"), state, **options)
    found, texts = before + words_of(skipping), files.texts[name]
    assert max(found.values()) == 1 and found >= sound + words_in(texts[: len(texts) * 6 // 10])
    assert found == words_of(loader(source(on_error="skip-file"), **options)) and not found >= words_in(texts)
    assert skipping.stats.damaged_files == [str(path)] and f"damaged file. {path}" in caplog.text

    excluding = loader(source(exclude=exclusion_in(message)), state, allow_changes="files", **options)
    assert words_of(excluding) == sound - before

    path.write_bytes(good)
    mended = loader(source(), state, allow_changes="files", **options)
    found = before + words_of(mended)
    assert found.keys() == files.words().keys() and (found - files.words()).total() <= mended.stats.repeated_tokens

    path.unlink()
    assert not sound - before - words_of(loader(source(), state, allow_changes="files", **options))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl.gz", "json", "arrow", "parquet"])
def test_skipping_is_the_same_on_any_lanes_storage_and_resume(files, suffix):
    files.add(f"a/b.{suffix}", 3000)
    damage(files.folder / "a" / f"b.{suffix}", suffix)
    source = Source(files.folder / "a", on_error="skip-file")
    assert_resumes(lambda: loader(source, lanes=3), every=23, following=5)
    if suffix != "parquet":  # lanes that share a bad row group may each get further in it
        three, one = (words_of(loader(source, lanes=lanes).with_guarded_loss()) for lanes in (3, 1))
        assert three == one
    with Server(files.folder / "a") as server:
        urls = [f"{server.url}/{path.name}" for path in sorted((files.folder / "a").iterdir())]
        remote, options = Source(urls, on_error="skip-file"), {"lanes": 3, "buffer_bytes": 9000}
        assert digests(loader(remote, **options)) == digests(loader(source, **options))


def test_a_long_text_keeps_its_start_and_a_wrong_byte_the_rows_before_it(files, tmp_path):
    texts = files.documents(9000)
    packed = COMPRESSORS["gz"]((" " * 30).join(" ".join(texts).split()).encode())
    (tmp_path / "a.txt.gz").write_bytes(packed[: len(packed) * 3 // 4])
    found = words_of(loader(Source(tmp_path / "a.txt.gz", on_error="skip-file")))
    assert found >= words_in(texts[: len(texts) * 7 // 10])
    lines = [text.replace("\n", " ") for text in texts]
    (tmp_path / "b.txt").write_bytes("\n".join(lines[:50]).encode() + b"\n\x81\n" + lines[50].encode())
    source = Source(tmp_path / "b.txt", encoding="cp1252", sample_by="line", on_error="skip-file")
    assert words_of(loader(source)) == words_in(lines[:50])


def test_a_truncated_parquet_file_is_refused_at_once_and_can_be_passed_over(files, tmp_path, capsys):
    files.add("a/b.parquet")
    before, state = unique.begun(files.folder / "a", 10)
    path, sound = files.folder / "a" / "b.parquet", files.words("a/0", "a/1", "a/2")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match="skip-file") as error:
        unique.dataset(files.folder / "a")
    for options in ({"on_error": "skip-file"}, {"exclude": exclusion_in(str(error.value))}):
        source = Source(files.folder / "a", **options)
        assert not sound - before - words_of(loader(source, state, allow_changes="files"))
        assert unique.dataset(source).estimate().tokens > sound.total()
    unique.tokenizer().save(str(tmp_path / "tokenizer.json"))
    command = ["inspect", str(files.folder / "a"), "--tokenizer", str(tmp_path / "tokenizer.json")]
    assert [main([*command, *flags]) for flags in ([], ["--on-error", "skip-file"], ["--exclude", "b.*"])] == [1, 0, 0]


@pytest.mark.parametrize(
    "content", [b"title,body\n1,w9\n", b"version https://git-lfs.github.com/spec/v1\n"], ids=["column", "pointer"]
)
def test_an_error_that_is_no_damage_is_never_skipped_and_names_a_way_on(files, content):
    (files.folder / "a" / "b.csv").write_bytes(content)
    before, state, message = until_error(Source(files.folder / "a", on_error="skip-file"), shuffle=False)
    source = Source(files.folder / "a", exclude=exclusion_in(message))
    assert before + words_of(loader(source, state, allow_changes="files", shuffle=False)) == files.words()


@pytest.mark.parametrize("fault", ["deleted", "shortened"])
def test_a_file_that_changes_under_a_running_job(files, fault):
    running = loader(Source(files.folder / "a", on_error="skip-file"), shuffle=False)
    batches, path = list(islice(running, 3)), files.folder / "a" / "2.jsonl"
    path.unlink() if fault == "deleted" else unique.write(path, files.texts["a/2.jsonl"][:9])
    with pytest.raises(DataError, match="allow_changes='files'"):
        batches.extend(running)
    rest = words_of(loader(files.folder / "a", running.state_dict(), allow_changes="files", shuffle=False))
    assert words_of(batches) + rest == files.words("a/0", "a/1") + words_in(
        files.texts["a/2.jsonl"][: 9 * (fault != "deleted")]
    )


def test_a_network_failure_is_no_damage(files, pauses):
    with Server(files.folder / "a") as server:
        source = Source([f"{server.url}/{number}.jsonl" for number in range(3)], on_error="skip-file", retry_seconds=9)
        running = loader(source, shuffle=False)
        batches = list(islice(running, 1))
        server.fault = lambda number: 503
        with pytest.raises(DataError, match="HTTP 503"):
            batches.extend(running)
        server.fault = lambda number: None
        assert words_of([*batches, *loader(source, running.state_dict(), shuffle=False)]) == files.words()


def test_a_function_that_fails_can_be_paused(files):
    def failing():
        yield from rows
        raise OSError("the database went away")

    def sources(weight):
        return [Source(files.folder / "a", name="a", weight=1), Source(failing, name="f", weight=weight)]

    rows = files.documents(1200)
    before, state, message = until_error(sources(1))
    assert "weight 0" in message and "allow_changes='weights'" in message
    assert words_of(loader(sources(0), state, allow_changes="weights")) == files.words("a") - before


@pytest.mark.parametrize(
    ("globs", "left"),
    [
        ("*-1.*", ["en/x-0", "en/early/x-2", "fr/x-0"]),
        (["early", "fr/*"], ["en/x-0", "en/x-1"]),
        (["en/**/x-2.jsonl", "./fr/"], ["en/x-0", "en/x-1"]),
        (["*data*", "0.jsonl"], ["en/x-0", "en/x-1", "en/early/x-2", "fr/x-0"]),
    ],
)
def test_exclude(tmp_path, caplog, globs, left):
    files = unique.Corpus(tmp_path / "data")
    for name in ("en/x-0", "en/x-1", "en/early/x-2", "fr/x-0"):
        files.add(f"{name}.jsonl", 30)
    assert words_of(loader(Source(files.folder, exclude=globs))) == files.words(*left)
    assert ("matches no file" in caplog.text) == (len(left) == 4)
    with pytest.raises(DataError, match="every file"):
        unique.dataset(Source(files.folder, exclude="*.jsonl"))
