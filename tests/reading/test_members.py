"""Compressed JSON lines that are shared out by a map of their members."""

import gzip
import random
from itertools import pairwise

import pytest
import unique
from servers import Server
from support import COMPRESSORS, assert_resumes, digests, joined, jsonl, put

from streampack import DataError, PackedLoader, Source
from streampack.corpus.drift import Drift
from streampack.corpus.files import FileCorpus
from streampack.formats import mapped
from streampack.inspection.predictions import unpacking_factor
from streampack.storage import compression

SHARED, SLICED = Drift(largest_mapped=1 << 30), Drift(largest_mapped=1 << 30, has_members=True)
DECOY = jsonl(["w1 w2 w3"]).encode()


@pytest.fixture
def presume(monkeypatch):
    monkeypatch.setattr("streampack.corpus.files.SMALL_FILE", 0)
    monkeypatch.setattr("streampack.order.tracks._LEAST_SLICE", 100)
    return lambda drift: monkeypatch.setattr(FileCorpus, "drift", lambda self: drift)


def with_decoy(data, suffix):
    """A member that holds a whole other one where only a search for magic bytes would find it."""
    decoy = COMPRESSORS[suffix](DECOY)
    if suffix == "zst":
        return b"\x50\x2a\x4d\x18" + len(decoy).to_bytes(4, "little") + decoy + COMPRESSORS[suffix](data)
    packed = gzip.compress(data)
    return packed[:3] + b"\4" + packed[4:10] + len(decoy).to_bytes(2, "little") + decoy + packed[10:] + bytes(3)


def in_members(data, count, suffix, rng):
    """They end anywhere in a row, and some are empty."""
    edges = sorted([0, len(data), *(rng.choices(range(len(data)), k=count - 1) * 2)[: count * 5 // 4]])
    pack = with_decoy if suffix in ("gz", "zst") else lambda part, suffix: COMPRESSORS[suffix](part)
    return b"".join(pack(data[start:end], suffix) for start, end in pairwise(edges))


def ids_of_words(dataset):
    """In one batch, since a batch with no target would get a stand-in."""
    batch = joined(PackedLoader(dataset, 256, threads=1))
    pairs = zip(batch["input_ids"].flatten().tolist(), batch["document_ids"].flatten().tolist(), strict=True)
    return sorted(pair for pair in pairs if pair[0] >= len(unique.SPECIAL))


@pytest.mark.parametrize("seed", range(8))
def test_every_row_comes_once_on_its_side_and_with_its_id(tmp_path, presume, monkeypatch, seed):
    def sides(**options):
        dataset = unique.dataset(path, vocabulary=4000, extras=["document_ids"], **options)
        return list(map(ids_of_words, dataset.split(validation=0.1) if seed % 3 else [dataset]))

    rng, corpus, suffix = random.Random(seed), unique.Corpus(tmp_path, seed), ["gz", "zst", "gz", "bz2"][seed // 2]
    data = jsonl(texts := corpus.documents(2500)).replace('w7"}\n', 'w7"}\r\n\n').encode()
    data = rng.choice([b"", b"\xef\xbb\xbf"]) + data[: len(data) - seed % 2]
    path = put(tmp_path / f"a.jsonl.{suffix}", in_members(data, [1, 5, 150][seed % 3], suffix, rng))
    expected = sides(shuffle=False)
    assert sorted(word for side in expected for word, _ in side) == sorted(unique.words_in(texts))
    presume([SHARED, SLICED][seed % 2])
    monkeypatch.setattr(mapped.JsonReader, "read", refuse_shares)
    lanes = rng.choice([[4, 7], [1, 3]][seed % 2])
    assert sides(lanes=lanes) == expected
    assert_resumes(lambda: unique.loader(path, vocabulary=4000, lanes=lanes, batch_size=21), every=4, following=2)


def refuse_shares(self, segment, skip=0, read=mapped.JsonReader.read):
    assert not segment.sharers, "the file has no map"
    return read(self, segment, skip)


def test_rows_that_were_read_ahead_come_back_after_a_change(tmp_path, presume):
    texts = (corpus := unique.Corpus(tmp_path)).documents(3000)
    path = put(tmp_path / "a.jsonl.gz", in_members(jsonl(texts).encode(), 200, "gz", random.Random(0)))
    other = corpus.add("b.jsonl", 500)
    presume(SLICED)
    before, state = unique.begun([Source(path, weight=1), Source(other, weight=1)], 12, lanes=2)
    after = unique.loader([Source(path, weight=3), Source(other, weight=1)], state, allow_changes="weights")
    assert before + unique.words_of(after) == unique.words_in(texts) + corpus.words()


@pytest.mark.parametrize("fault", ["cut", "flipped", "array", "utf-16"])
def test_a_file_with_no_map_gives_the_rows_that_it_gives_from_the_top(tmp_path, presume, fault):
    text = jsonl(unique.Corpus(tmp_path).documents(1500))
    text = f"[{','.join(text.splitlines())}]" if fault == "array" else text
    data = bytearray(in_members(text.encode(fault if fault == "utf-16" else "utf-8"), 40, "gz", random.Random(0)))
    if fault == "flipped":
        data[data.index(b"\0\0\0\x1f\x8b\x08\x04", len(data) // 2) - 6] ^= 1  # in a member's checksum
    source = Source(put(tmp_path / "a.json.gz", data[:-900] if fault == "cut" else data), on_error="skip-file")
    expected = unique.words_of(unique.loader(source, shuffle=False))
    presume(SHARED)
    assert len(expected) > 500 and unique.words_of(unique.loader(source, lanes=4)) == expected
    if fault in ("cut", "flipped"):
        with pytest.raises(DataError, match="truncated or corrupt"):
            list(unique.loader(source.data, lanes=4))


def test_a_remote_file_gives_the_same_batches(tmp_path, presume):
    data = jsonl(unique.Corpus(tmp_path).documents(1500)).encode()
    path = put(tmp_path / "a.jsonl.zst", in_members(data, 60, "zst", random.Random(0)))
    presume(SHARED)
    with Server(tmp_path) as server:
        assert digests(unique.loader(f"{server.url}/a.jsonl.zst", lanes=4)) == digests(unique.loader(path, lanes=4))


@pytest.mark.slow
def test_a_helper_process_gets_the_map_from_its_rank(tmp_path):
    rng = random.Random(0)
    members = (gzip.compress(jsonl([f"w{5 + at % 5} {rng.randbytes(2000).hex()}"]).encode()) for at in range(200))
    path = put(tmp_path / "a.jsonl.gz", b"".join(members))
    with PackedLoader(unique.dataset(path, vocabulary=10, lanes=4), 4, processes=1) as loader:
        batches = digests(loader)
    assert any(str(path) in key for key, _ in mapped._maps)
    assert batches == digests(unique.loader(path, vocabulary=10, lanes=4))


@pytest.mark.parametrize(("members", "most"), [(1, 6.5), (150, 3)])
def test_ranks_unpack_little_and_as_much_as_was_predicted(tmp_path, monkeypatch, become_rank, members, most):
    def counted(*arguments):
        for start, chunk in original(*arguments[:2], 1 << 14):
            unpacked.append(len(chunk))
            yield start, chunk

    rng, unpacked, original = random.Random(0), [], compression.members
    data = jsonl(f"w5 {rng.randbytes(2000).hex()}" for _ in range(1200)).encode()
    parts = (data[len(data) * at // members : len(data) * (at + 1) // members] for at in range(members))
    path = put(tmp_path / "a.jsonl.gz", b"".join(gzip.compress(part, 1) for part in parts))
    predicted = unpacking_factor(unique.dataset(path, vocabulary=10).runtime.run.spec, 8)
    monkeypatch.setattr(mapped, "members", counted)
    words = 0
    for rank in range(8):
        become_rank(), mapped._maps.clear()
        words += unique.words_of(unique.loader(path, vocabulary=10, rank=rank, world_size=8, buffer_bytes=1 << 20))[5]
    factor = sum(unpacked) / len(data)
    assert words == 1200 and factor < most and factor == pytest.approx(predicted, rel=0.15)
