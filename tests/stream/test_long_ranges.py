"""A large corpus of plain files is cut into long ranges. Many of those are read at once, and each in parts."""

import random
from itertools import islice

import datasets
import numpy as np
import pytest
from servers import Server
from support import digests, documents, expected_documents, put, real_tokens, split_after, through_json, write

from streampack import PackedDataset, PackedLoader, Source
from streampack.corpus import corpus, files, objects
from streampack.state.migrations.first_release import old_plan
from streampack.storage.disk import Disk

FILES, ROWS, ROW_BYTES = 9, 4096, 1024


def row(number):
    return f"{number:05} and the same words again".ljust(ROW_BYTES - len('{"text": ""}\n'), "-")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its 36 MB are enough for ranges of 128 KB. Each row begins with its number in the corpus."""
    folder = tmp_path_factory.mktemp("large")
    for file in range(FILES):
        write(folder / f"{file:02}.jsonl", [{"text": row(file * ROWS + at)} for at in range(ROWS)])
    return folder


def numbers_in(batches, gpt2):
    texts = gpt2.batch_decode([ids[:5] for ids in split_after(real_tokens(batches), gpt2.eos_token_id)])
    return [int(text[:5]) for text in texts if text[:5].isdecimal() and text[5:9] == " and"]


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(("is_table", "rows_a_range"), [(False, 64), (False, 128), (False, 256), (True, 256)])
def test_the_lanes_windows_draw_on_over_a_hundred_ranges(large, gpt2, monkeypatch, is_table, rows_a_range, lanes):
    for module, name in ((files, "range_size"), (objects, "segment_size")):  # 256 KB are those of a corpus of 4 GB
        monkeypatch.setattr(module, name, lambda *sizes: rows_a_range * ROW_BYTES)
    data = datasets.Dataset.from_dict({"text": list(map(row, range(FILES * ROWS)))}) if is_table else large
    loader = PackedLoader(PackedDataset(data, gpt2, 256, lanes=lanes, buffer_bytes=(8 << 20) // lanes), 64)
    assert len({number // rows_a_range for number in numbers_in(islice(loader, 8), gpt2)}) > 100


def test_every_row_comes_once_and_a_resume_is_exact(large, gpt2):
    def loader():
        return PackedLoader(PackedDataset(large, gpt2, 256, packing="best-fit"), 64)

    first = loader()
    batches = list(islice(first, 30))
    (second := loader()).load_state_dict(through_json(first.state_dict()))
    assert digests(second) == digests(rest := list(first))
    assert sorted(numbers_in([*batches, *rest], gpt2)) == list(range(FILES * ROWS))


def test_a_state_of_0_1_gets_the_shorter_ranges_of_that_release(large, gpt2):
    """Such a state does not say how its files were cut."""
    found = PackedDataset(large, gpt2).spec.sources[0].corpus
    old = old_plan(found.source, found.options, found.listing, 8 << 20, "")
    assert (found.plan("").step, old.step) == (128 << 10, corpus.segment_size(found.stored_bytes, 8 << 20))
    assert old.step == 64 << 10


@pytest.mark.parametrize("kind", ["jsonl", "line", "paragraph", "delimiter", "document", "joined rows", "tokens"])
def test_the_batches_are_the_same_however_a_storage_parts_a_range(tmp_path, small, monkeypatch, kind):
    rng = random.Random(0)
    texts = [text * rng.choice([1] * 50 + [30]) for text in documents(600, joiner=" ")]
    options = {
        "line": {"sample_by": "line"},
        "paragraph": {"sample_by": "paragraph"},
        "delimiter": {"delimiter": "<end of a text>"},
        "joined rows": {"join_rows": 3},
        "tokens": {"dtype": "uint16"},
    }.get(kind, {})
    if kind == "tokens":
        path = put(tmp_path / "a.bin", np.concatenate(expected_documents(small, texts)).astype("<u2").tobytes())
    elif kind in ("jsonl", "joined rows"):
        path = write(tmp_path / "a.jsonl", texts)
    else:
        path = put(tmp_path / "a.txt", options.get("delimiter", "\n\n").join(texts).encode())

    def batches(data):
        source = Source(data, open_files=4, **options)
        return digests(PackedLoader(PackedDataset(source, small, 128, buffer_bytes=140_000), 16))

    expected = batches(path)
    with Server(tmp_path) as server:
        assert batches(f"{server.url}/{next(tmp_path.iterdir()).name}") == expected
    for part, overshoot in ((11, 100), (1000, 1)):
        monkeypatch.setattr(Disk, "largest_part", part if kind != "tokens" else 100 * part)
        monkeypatch.setattr(Disk, "overshoot", overshoot)
        assert batches(path) == expected and len(expected) > 20
