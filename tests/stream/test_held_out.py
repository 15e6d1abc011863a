"""`split`: each document is on one side, stays there, and is found without a scan."""

import gzip
import io
import random
import shutil
import tarfile
import zipfile
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import datasets
import msgspec
import numpy as np
import pytest
import unique
from servers import Server
from support import COMPRESSORS, assert_resumes, digests, put, write
from torch.utils.data import DataLoader
from unique import words_in, words_of

from streampack import PackedDataset, PackedLoader, Source, StateError
from streampack.formats.options import Side, SplitRule
from streampack.storage.disk import Disk

# Of the files, in documents. Only with the large ones is a small share more than the least that can be read.
SIZES, LARGE_SIZES = (2000, 100, 800, 1, 1400, 700), (6000, 300, 2500, 1, 4200, 2000)


@cache
def tokenizer(words):
    """No larger than it must be, since each dataset goes through its vocabulary."""
    return unique._word_level(f"w{5 + number}" for number in range(words))


def dataset(source, block_size=16, words=2000, **options):
    return PackedDataset(source, tokenizer(words), block_size, **{"buffer_bytes": 1500, **options})


@cache
def texts(sizes=SIZES):
    """Each has one word that no other has, and about 600 bytes that make a single unknown token."""
    rng = random.Random(0)
    return [f"w{5 + number} {rng.randbytes(rng.randint(50, 550)).hex()}" for number in range(sum(sizes))]


def of_files(sizes):
    return [texts(sizes)[sum(sizes[:number]) :][:size] for number, size in enumerate(sizes)]


def fill(folder, kind, sizes=SIZES):
    """A source of this kind with all the texts, and whether it is read from its start."""
    if kind == "Dataset":
        return Source(datasets.Dataset.from_dict({"text": texts()})), False
    if kind == "function":
        return Source(texts), False
    if kind == "IterableDataset":
        return Source(datasets.Dataset.from_dict({"text": texts()}).to_iterable_dataset(4)), False
    if kind in ("paragraph", "document", "delimiter"):
        for number, own in enumerate(of_files(sizes)):
            put(folder / f"{number}.txt", ("\n<>\n" if kind == "delimiter" else "\n\n").join(own))
        return Source(
            folder, **{"delimiter": "<>"} if kind == "delimiter" else {"sample_by": kind}
        ), kind != "paragraph"
    suffix = {"sequential": "jsonl", "tar": "jsonl"}.get(kind, kind)
    paths = [write(folder / f"{number}.{suffix}", own) for number, own in enumerate(of_files(sizes))]
    if kind == "tar":
        with tarfile.open(folder / "all.tar", "w") as archive:
            for number, path in enumerate(paths):
                archive.add(path, f"{number}.jsonl")
        return Source(folder / "all.tar"), True
    options = {"sequential": kind == "sequential", "sample_by": "line" if kind == "txt" else None}
    return Source(folder, **options), kind not in ("jsonl", "txt", "parquet")


def sides(source, share=0.05, ranks=1, block_size=512, **options):
    found = Counter(), Counter()
    for rank in range(ranks):
        whole = dataset(source, block_size, rank=rank, world_size=ranks, **{"buffer_bytes": 1 << 20, **options})
        for words, side in zip(found, whole.split(validation=share), strict=True):
            words.update(words_of(PackedLoader(side, 8)))
    return found


FILES = ["jsonl", "parquet", "jsonl.gz", "json", "arrow", "sequential", "tar", "paragraph", "document", "delimiter"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FILES, "Dataset", "IterableDataset", "function"])
def test_the_sides_are_disjoint_complete_and_the_same_under_any_settings(tmp_path, kind):
    sizes, wanted = (LARGE_SIZES, 0.05) if kind == "parquet" else (SIZES, 0.15)  # small tables have too few stripes
    source, is_sequential = fill(tmp_path, kind, sizes)
    all_sides = partial(sides, source, wanted, words=sum(sizes))
    train, held = all_sides()
    assert train + held == words_in(text.split()[0] for text in texts(sizes))
    share = len(held) / sum(sizes) / wanted
    assert 0.5 < share < 2 if is_sequential else 0.9 < share < 1.1
    if not is_sequential:
        assert np.histogram(list(held), 4, (0, sum(sizes)))[0].min() > len(held) / 10
    assert all_sides(ranks=2, block_size=300, seed=5, buffer_bytes=200_000) == (train, held)
    if kind in ("jsonl", "jsonl.gz"):  # stripes, and a head
        assert all_sides(shuffle=False, epochs=2, lanes=2, buffer_bytes=64 << 20) == (train + train, held)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "jsonl.gz", "document"])
def test_no_document_changes_side_when_files_come_go_or_move(tmp_path, kind):
    source, _ = fill(tmp_path / "a", kind)

    def held_out(paths):
        own = Source(paths, sample_by=source.sample_by, allow_copies=True)
        return words_of(dataset(own, 512, len(texts()), buffer_bytes=1 << 20).split(validation=0.15)[1])

    held = held_out(tmp_path / "a")
    files = sorted(shutil.copytree(tmp_path / "a", tmp_path / "b").iterdir())
    assert Counter() < held_out(files[0]) < held
    shutil.copy(files[0], files[0].with_name(f"0-more{''.join(files[0].suffixes)}"))
    with_more = held_out(tmp_path / "b")
    assert held < with_more and max(with_more - held) < 5 + SIZES[0]
    with Server(tmp_path / "a") as server:
        assert held_out([f"{server.url}/{path.name}" for path in files]) == held


@cache
def repetitive_texts():
    """They compress well and unevenly, so that every size of a read moves the end of a file's held-out head."""
    rng = random.Random(1)
    return [f"w{5 + n} " + rng.randbytes(rng.randint(5, 60)).hex() * rng.choice([1, 2, 9, 70]) for n in range(2000)]


def stored(folder, name, texts):
    """Each extension wraps the file before it, as in a.jsonl.gz.tar. No byte depends on the time or the machine."""
    inner, _, last = name.rpartition(".")
    if last == "wet":
        record = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
        return "".join(record.format(len(text), text) for text in texts).encode()
    if "." not in inner:
        return Path(write(folder / "plain" / name, texts)).read_bytes()
    data, archive = stored(folder, inner, texts), io.BytesIO()
    if last == "tar":
        (member := tarfile.TarInfo(inner)).size = len(data)
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(member, io.BytesIO(data))
    elif last == "zip":
        with zipfile.ZipFile(archive, "w") as zip_file:
            zip_file.writestr(zipfile.ZipInfo(inner), data, zipfile.ZIP_DEFLATED)
    else:
        return gzip.compress(data, mtime=0) if last == "gz" else COMPRESSORS[last](data)
    return archive.getvalue()


def side_of(whole, side):
    return whole.with_request(whole.runtime.request.on_side(side))


# The size of each file, and for each share how many rows release 0.2.0 held out, with the sum of their numbers.
# States depend on these, so they never change.
RELEASED_SHARES = (0.26, 0.33, 0.41)
RELEASED = {
    "a.jsonl": (2755885, [(490, 489303), (623, 664127), (787, 848066)]),
    "a.parquet": (310490, [(520, 483860), (660, 660330), (820, 886010)]),
    "a.csv": (2719894, [(516, 135450), (631, 201920), (769, 299141)]),
    "a.json": (2773887, [(513, 133893), (633, 203193), (769, 299141)]),
    "a.wet": (2826909, [(505, 129785), (625, 198125), (772, 301466)]),
    "a.jsonl.gz": (109693, [(506, 130295), (643, 209618), (796, 320390)]),
    "a.jsonl.zst": (90694, [(498, 126243), (613, 190643), (755, 288410)]),
    "a.jsonl.bz2": (162165, [(498, 126243), (632, 202556), (788, 314018)]),
    "a.jsonl.xz": (81788, [(498, 126243), (636, 205110), (790, 315605)]),
    "a.txt.gz": (101509, [(508, 131318), (643, 209618), (794, 318791)]),
    "a.csv.gz": (108131, [(515, 134930), (651, 214830), (789, 314811)]),
    "a.json.gz": (110023, [(508, 131318), (649, 213521), (786, 312435)]),
    "a.wet.gz": (110371, [(498, 126243), (637, 205751), (800, 323600)]),
    "a.arrow.gz": (121002, [(515, 134930), (640, 207680), (791, 316400)]),
    "a.jsonl.tar.gz": (109808, [(534, 144981), (651, 214830), (788, 314018)]),
    "a.jsonl.gz.tar": (112640, [(570, 165015), (651, 214830), (809, 330881)]),
    "a.jsonl.zip": (109784, [(582, 171981), (632, 202556), (769, 299141)]),
}


@pytest.mark.parametrize("name", RELEASED)
def test_the_held_out_rows_are_those_of_the_release_whatever_the_size_of_reads(tmp_path, monkeypatch, name):
    monkeypatch.setattr("streampack.storage.compression._CHUNK_BYTES", 30_000)
    monkeypatch.setattr("streampack.storage.content.STREAM_BYTES", 50_000)
    size, expected = RELEASED[name]
    path = put(tmp_path / name, stored(tmp_path, name, repetitive_texts()))
    if path.stat().st_size != size:
        pytest.skip("another version of a library writes other bytes, and a file's size decides its held-out rows")
    whole = dataset(Source(path, sample_by="line" if ".txt" in name else None), 512, buffer_bytes=1 << 20)
    held = [words_of(side_of(whole, Side(share, True))) for share in RELEASED_SHARES]
    assert [(len(words), sum(words)) for words in held] == expected
    train = words_of(side_of(whole, Side(RELEASED_SHARES[-1], False)))
    assert train + held[-1] == words_in(text.split()[0] for text in repetitive_texts())


@pytest.mark.parametrize("name", [*RELEASED, "a.arrow", "a.parquet.zip"])
def test_a_new_run_holds_out_the_same_rows_whatever_the_size_of_batches_and_reads(tmp_path, monkeypatch, name):
    def split():
        return dataset(source, 512, buffer_bytes=1 << 20).split(validation=0.3)

    path = put(tmp_path / name, stored(tmp_path, name, texts := repetitive_texts()[:600]))
    source = Source(path, sample_by="line" if ".txt" in name else None)
    held = words_of(split()[1])
    assert 140 < len(held) < 230
    for constant, size in {
        "storage.compression._CHUNK_BYTES": 7000,
        "storage.compression._BZIP2_BLOCK_BYTES": 9000,
        "storage.content.STREAM_BYTES": 20_000,
        "storage.content._LEAST_CHUNK_BYTES": 1,
        "storage.content._LEAST_STEP": 999,
        "formats.csv_rows._BATCH_BYTES": 5000,
        "formats.json_rows._MOST_BATCH_ROWS": 3,
        "formats.warc._BATCH_BYTES": 5000,
        "formats.arrow.BATCH_BYTES": 3000,
    }.items():
        monkeypatch.setattr(f"streampack.{constant}", size)
    assert list(map(words_of, split())) == [words_in(text.split()[0] for text in texts) - held, held]


def test_a_rule_that_went_through_json_decides_the_rows(tmp_path):
    def held(name, **changes):
        rule = msgspec.json.decode(msgspec.json.encode(SplitRule(**changes)), type=SplitRule)
        whole = dataset(put(tmp_path / name, stored(tmp_path, name, repetitive_texts())), 512, buffer_bytes=1 << 20)
        train, held = (words_of(side_of(whole, Side(0.26, side, rule))) for side in (False, True))
        assert train + held == words_in(text.split()[0] for text in repetitive_texts())
        return len(held), sum(held)

    assert held("a.jsonl") == RELEASED["a.jsonl"][1][0] != held("a.jsonl", key="other")
    small_reads = msgspec.structs.replace(SplitRule().reads, least_unpacked=1, most_unpacked=20_000)
    assert held("a.jsonl.gz.tar") != held("a.jsonl.gz.tar", reads=small_reads)


def test_many_small_files_hold_out_their_share(tmp_path):
    for number, text in enumerate(texts()[:2000]):
        put(tmp_path / f"{number}.txt", text)
    train, held = sides(Source(tmp_path, sample_by="document"), share=0.2)
    assert len(train + held) == (train + held).total() == 2000 and len(held) == pytest.approx(400, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "share"),
    [
        *((kind, 0.002) for kind in ("jsonl", "txt")),
        *((kind, 0.02) for kind in ("jsonl.gz", "csv", "json", "arrow")),
        ("jsonl.zst", 0.04),
        ("parquet", 0.06),
        ("tar", 0.4),
    ],
)
def test_an_evaluation_reads_at_most_five_times_what_is_held_out(tmp_path, kind, share, monkeypatch):
    """Smaller shares read more: a zstd block, a Parquet page and a tar's first members are read whole."""
    source, _ = fill(tmp_path, kind, LARGE_SIZES)
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.tar" if kind == "tar" else "*"))
    sizes, read = [], Disk.read
    monkeypatch.setattr(Disk, "read", lambda *given: sizes.append(len(data := read(*given))) or data)
    # Unless the source says what the names of control tokens mean, a job's first loop also samples it for them.
    for own, loops in ((replace(source, special_tokens="text"), 1), (source, 2)):
        _, validation = dataset(own, 512, sum(LARGE_SIZES), buffer_bytes=1 << 16).split(validation=share)
        for _ in range(loops):
            sizes.clear()
            held = words_of(PackedLoader(validation, 8))
        heads = len(LARGE_SIZES) << 16 if (kind, loops) == ("txt", 1) else 0  # a job looks there once for stories
        assert 0 < sum(sizes) <= heads + 5 * stored * len(held) / sum(LARGE_SIZES)


def mixture(tmp_path, **options):
    paths = write(tmp_path / "a.jsonl", texts()[:900]), write(tmp_path / "b.parquet", texts()[900:1500])
    sources = [Source(paths[0], name="a", weight={0: 1, 900: 3}), Source(paths[1], name="b", weight=9, epochs=2)]
    return dataset(sources, **{"epochs": None, "buffer_bytes": 30_000, **options})


def test_validation_is_one_pass_with_the_same_masks_each_time(tmp_path):
    _, validation = mixture(tmp_path, objective="mlm", lanes=5).split(validation=0.2)
    loader = PackedLoader(validation, 4)
    first = digests(loader)
    digests(loader, 2)
    loader.set_epoch(3)
    assert len(first) > 9 and digests(loader) == digests(DataLoader(validation, 4)) == first
    with_workers = digests(workers := DataLoader(validation, 4, num_workers=2))
    validation.set_epoch(2)
    assert digests(workers) == with_workers
    words, by_source = words_of(loader), {name: words_of(own) for name, own in validation.by_source().items()}
    assert set(words.values()) == {1} and by_source["a"] + by_source["b"] == words
    assert max(by_source["a"]) < 905 <= min(by_source["b"])


def test_the_training_side_resumes_and_keeps_its_side_through_a_change(tmp_path):
    assert_resumes(lambda: PackedLoader(mixture(tmp_path).split(validation=0.2)[0], 4), every=9, following=3, limit=60)
    path = write(tmp_path / "c" / "0.jsonl", texts()[:900])
    first = PackedLoader(dataset(tmp_path / "c", buffer_bytes=30_000).split(validation=0.2)[0], 4)
    words = words_of(islice(first, 9))
    write(tmp_path / "c" / "1.jsonl.gz", texts()[900:1500])
    train, validation = dataset(tmp_path / "c", 32, buffer_bytes=30_000, allow_changes=True).split(validation=0.2)
    (second := PackedLoader(train, 4)).load_state_dict(first.state_dict())
    held = words_of(validation)
    assert words + words_of(second) + held == words_in(text.split()[0] for text in texts()[:1500])
    assert sides(path, 0.2)[1] < held


@pytest.mark.parametrize(("name", "saved", "loaded"), [(None, 0.1, 0.2), ("web", 0.1, None), (None, None, 0.1)])
def test_a_state_with_another_split_is_refused_whatever_may_change(tmp_path, name, saved, loaded):
    source = Source(write(tmp_path / "a.jsonl", texts()[:500]), name=name)

    def loader(share):
        whole = dataset(source, allow_changes=True)
        return PackedLoader(whole.split(validation=share)[0] if share else whole, 4)

    digests(first := loader(saved), 3)
    with pytest.raises(StateError, match="validation="):
        loader(loaded).load_state_dict(first.state_dict())
    (same := loader(saved)).load_state_dict(first.state_dict())
    assert digests(same, 3) == digests(first, 3)


def test_mistakes_and_corpora_that_are_too_small(tmp_path, caplog):
    whole = dataset(write(tmp_path / "a.jsonl", texts()[:300]))
    for share in (0, 1, 100, -0.1, 200.5, "0.1", {"source0": 0}):
        with pytest.raises(ValueError, match="above 0 and below 1"):
            whole.split(validation=share)
    with pytest.raises(ValueError, match="already"):
        whole.split(validation=0.1)[0].split(validation=0.1)
    with pytest.raises(ValueError, match="nothing is held out"):
        dataset(write(tmp_path / "one.jsonl", texts()[:1])).split(validation=0.5)
    tiny = Source(write(tmp_path / "b.jsonl", ["w9"]), name="tiny", weight=1)
    _, validation = dataset([tiny, Source(tmp_path / "a.jsonl", name="a", weight=1)]).split(validation=0.05)
    assert list(validation.by_source()) == ["a"] and "tiny is too small" in caplog.text
    assert unique.words_of(validation)


@pytest.mark.parametrize("share", [None, 0.05])
def test_the_split_is_kept_when_all_the_sources_change(tmp_path, share):
    def loader(name, share):
        whole = dataset(Source(write(tmp_path / name, texts()[: 400 + len(name)]), name=name), allow_changes=True)
        return PackedLoader(whole.split(validation=share)[0] if share else whole, 4)

    digests(first := loader("a.jsonl", 0.1), 3)
    with pytest.raises(StateError, match="the split"):
        loader("other.jsonl", share).load_state_dict(first.state_dict())


@pytest.mark.parametrize(("name", "rows"), [("1.jsonl", 401), ("renamed.jsonl", 400)])
def test_a_rewritten_or_renamed_file_is_refused_and_can_be_left_out(tmp_path, name, rows):
    def loader(exclude=()):
        return PackedLoader(dataset(Source(tmp_path, exclude=exclude), allow_changes=True).split(validation=0.1)[0], 4)

    write(tmp_path / "0.jsonl", texts()[500:900]), write(tmp_path / "1.jsonl", texts()[:400])
    held = sides(tmp_path, 0.1)[1]
    digests(first := loader(), 3)
    state = first.state_dict()
    (tmp_path / "1.jsonl").unlink(), write(tmp_path / name, texts()[:rows])
    with pytest.raises(StateError, match=rf"rewritten or renamed.*{name}.*exclude="):
        loader().load_state_dict(state)
    (resumed := loader([name])).load_state_dict(state)
    assert (words := words_of(resumed)) and not words & held


def test_a_name_with_a_space_keeps_its_sides_on_a_server(tmp_path):
    path = write(tmp_path / "my data.jsonl", texts()[:900])
    with Server(tmp_path) as server:
        assert sides(f"{server.url}/my%20data.jsonl") == sides(path)


def test_held_out_rows_that_are_all_bad_are_skipped_like_any_others(tmp_path):
    path = write(tmp_path / "a.jsonl", texts()[:300])
    write(tmp_path / "b.jsonl", texts()[300:900])
    train, held = sides(tmp_path)
    lines = Path(path).read_bytes().splitlines(keepends=True)
    put(Path(path), b"".join(b"?" + line[1:] if 5 + at in held else line for at, line in enumerate(lines)))
    assert sides(Source(tmp_path, on_error="skip")) == (train, Counter(word for word in held if word >= 305))
