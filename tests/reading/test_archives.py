"""tar and zip archives, whose members are read as a folder's files would be."""

import io
import lzma
import os
import random
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from servers import Server
from support import (
    assert_resumes,
    digests,
    documents,
    expected_counts,
    jsonl,
    prose,
    put,
    real_tokens,
    stream_of,
    trained_texts,
    write,
)

from streampack import DataError, PackedDataset, PackedLoader, Source, StateError


def packed(members, suffix="tar"):
    """`members` are contents by their names."""
    out, members = (
        io.BytesIO(),
        {name: data.encode() if isinstance(data, str) else data for name, data in members.items()},
    )
    if suffix == "zip":
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=out, mode={"tar": "w", "tar.gz": "w:gz", "tgz": "w:gz"}[suffix]) as archive:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def pack_folder(folder, suffix):
    return packed(
        {f"./{p.relative_to(folder)}": p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}, suffix
    )


def pages(texts, ending="txt"):
    return {f"{number:05}.{ending}": text for number, text in enumerate(texts)}


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "zip"])
@pytest.mark.parametrize("count", [3, 60], ids=["few members", "many members"])
def test_an_archive_gives_what_its_folder_gives(tmp_path, small, texts, suffix, count, caplog):
    folder = tmp_path / "folder"
    for name, text in pages(texts[:count]).items():
        put(folder / "a" / name, text)
    for number, ending in enumerate(["jsonl", "jsonl.zst", "json", "parquet", "feather", "arrow", "csv", "txt"]):
        write(folder / "b" / f"train-{number}.{ending}", texts[100 + 20 * number :][:20])
    for name in ("README.md", "b/test-0.jsonl", "b/train-3.jsonl", "c/vocab.txt", "c/logo.png", ".git/x.txt"):
        put(folder / name, jsonl(["not for training"]))
    path = put(tmp_path / f"a.{suffix}", pack_folder(folder, suffix))
    found = trained_texts(path, small)
    assert f"a.{suffix}/b/test-0.jsonl" in caplog.text and not [text for text in found if "not for training" in text]
    assert found == trained_texts(folder, small) and len(found) == count + 141
    assert trained_texts(Source(path, split="test"), small) == ["not for training"]
    assert sorted(tmp_path.iterdir()) == [path, folder]


def test_held_out_members_that_come_first(tmp_path, small, texts):
    members = {
        f"{split}/{name}": f"{split} {text}" for split in ("test", "train") for name, text in pages(texts[:50]).items()
    }
    assert trained_texts(put(tmp_path / "a.tgz", packed(members, "tgz")), small) == [
        f"train {text}" for text in texts[:50]
    ]


def test_archives_that_are_themselves_the_splits(tmp_path, small):
    for split in ("train", "test"):
        put(tmp_path / f"{split}-0.tar", packed({"0.txt": split}))
    assert trained_texts(tmp_path, small) == ["train"]
    assert (
        trained_texts(Source(tmp_path, split="test"), small)
        == trained_texts(tmp_path / "test-0.tar", small)
        == ["test"]
    )


def test_a_held_out_archive_does_not_stand_in_for_a_missing_training_split(tmp_path, small):
    put(tmp_path / "test.tar", packed({"0.txt": "held out"}))
    with pytest.raises(DataError, match="no split 'train'"):
        stream_of(Source(tmp_path, split="train"), small)


def test_archives_in_the_folder_of_a_split(tmp_path, small):
    for split in ("train", "validation"):
        put(tmp_path / split / "shard-0.tar", packed({"0.txt": split}))
    assert trained_texts(Source(tmp_path, split="validation"), small) == ["validation"]
    with pytest.raises(DataError, match="holds no text"):
        stream_of(Source(tmp_path / "train", split="test"), small)


@pytest.mark.parametrize("other", ["part0.tar", "part0.zip", "loose"])
@pytest.mark.parametrize("name", ["test/a.txt", "c4-validation.0.txt", "c4-test.0.txt"])
def test_a_held_out_member_whose_training_split_lies_elsewhere_is_left_out(tmp_path, small, caplog, name, other):
    twin = name.replace("test", "train").replace("validation", "train")
    first = put(tmp_path / twin, "a") if other == "loose" else put(tmp_path / other, packed({twin: "a"}, other[-3:]))
    alone = put(tmp_path / "part1.tar", packed({name: "held out"}))
    mixed = put(tmp_path / "part2.tar", packed({"web_dev_blogs.txt": "b", name: "held out", "z.txt": "c"}))
    assert trained_texts([first, alone, mixed], small) == ["a", "b", "c"]
    assert f"part1.tar/{name}, and any like it" in caplog.text
    assert trained_texts(alone, small) == ["held out"]
    assert trained_texts(Source([first, alone], split="all"), small) == ["a", "held out"]


def test_what_was_set_aside_in_an_archive_is_left_out(tmp_path, small, texts):
    folders = {"good": texts[:40], "rejected": texts[40:80], "more": texts[80:90], "more/cache": texts[90:99]}
    members = {f"tmp/{folder}/{name}": text for folder, own in folders.items() for name, text in pages(own).items()}
    assert trained_texts(put(tmp_path / "a.tar", packed(members)), small) == texts[:40] + texts[80:90]


def test_two_exports_or_a_delta_table_in_an_archive(tmp_path, small):
    names = ["d/a-00000-of-00001.jsonl", "d/a-00000-of-00002.jsonl"]
    path = put(tmp_path / "a.zip", packed({name: jsonl([name]) for name in names}, "zip"))
    with pytest.raises(DataError, match=r"several exports.*exclude=\['a.zip/\*\*/a-\*-of-00002.jsonl'\]"):
        stream_of(path, small)
    assert trained_texts(Source(path, exclude="a.zip/**/a-*-of-00002.jsonl"), small) == names[:1]
    path = put(tmp_path / "b.tar", packed({"_delta_log/0.json": "{}", "a.jsonl": jsonl(["a"])}))
    with pytest.raises(DataError, match=r"Delta Lake table.*allow_copies=True"):
        stream_of(path, small)
    assert trained_texts(Source(path, allow_copies=True), small) == ["a"]


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_copies_that_come_late_in_an_archive_are_left_out(tmp_path, small, texts, suffix):
    for format in ("jsonl", "parquet"):
        for number, text in enumerate(texts[:40]):
            write(tmp_path / "folder" / format / f"{number:02}.{format}", [text])
    assert trained_texts(put(tmp_path / f"a.{suffix}", pack_folder(tmp_path / "folder", suffix)), small) == texts[:40]


def test_zeros_in_a_tar_never_cost_members_in_silence(tmp_path, small, caplog):
    data = packed(pages(["a page"] * 200))
    with pytest.raises(DataError, match="a long run of NUL bytes"):
        stream_of(put(tmp_path / "a.tar", data[: 100 << 10].ljust(len(data), b"\0")), small)
    assert len(trained_texts(put(tmp_path / "a.tar", data[:4096] + bytes(4096) + data[8192:]), small)) == 196
    assert "NUL bytes between two members" in caplog.text


def test_webdataset(tmp_path, small, texts):
    parts = {"jpg": lambda text: os.urandom(300), "json": lambda text: jsonl([f"about {text}"]), "txt": str}
    members = {f"{n:05}.{ending}": make(text) for n, text in enumerate(texts[:50]) for ending, make in parts.items()}
    path = put(tmp_path / "shard-0.tar", packed(members))
    assert trained_texts(path, small) == texts[:50]
    assert trained_texts(Source(path, exclude="*.tar/*.txt"), small) == [f"about {text}" for text in texts[:50]]
    with pytest.raises(StateError, match=r"exclude.*cannot change"):
        PackedDataset(Source(path, exclude="*.tar/*.txt"), small).load_state_dict(
            PackedDataset(path, small).state_dict()
        )


@pytest.fixture
def open_web_text(tmp_path):
    """Tars of compressed tars that have no extension of their own."""
    texts = documents(900, seed=4)
    for outer in range(3):
        inner = [
            lzma.compress(packed(pages(texts[start : start + 60])), preset=0)
            for start in range(300 * outer, 300 * outer + 300, 60)
        ]
        members = {f"openwebtext/urlsf_subset0{outer}-{n}_data.xz": data for n, data in enumerate(inner)}
        put(tmp_path / "subsets" / f"urlsf_subset0{outer}.tar", packed(members))
    return tmp_path / "subsets", texts


@pytest.mark.slow
def test_nested_archives_give_every_token_once_and_resume(open_web_text, small):
    folder, texts = open_web_text

    def make(source=folder, format=None):
        return PackedLoader(PackedDataset(Source(source, format=format), small, 256, buffer_bytes=20_000, lanes=2), 8)

    assert Counter(real_tokens(make())) == expected_counts(small, texts)
    assert_resumes(make, every=47, following=4)
    assert Counter(real_tokens(make(format="text"))) == expected_counts(small, texts)
    with Server(folder) as server:
        assert digests(make([f"{server.url}/{path.name}" for path in sorted(folder.iterdir())])) == digests(make())


@pytest.mark.parametrize("suffix", ["tar.gz", "zip"])
def test_large_members_and_their_locations(tmp_path, small, suffix):
    book, rows = " ".join(prose()) * 4, documents(4000, seed=2)
    members = {"a.jsonl": jsonl(rows), "b.txt": book, "c.txt": "the end"}
    path = put(tmp_path / f"a.{suffix}", packed(members, suffix))
    assert min(len(members["a.jsonl"]), len(book)) > 1 << 20
    assert trained_texts(path, small) == [*rows, book, "the end"]
    dataset = PackedDataset(path, small, 4096, shuffle=False, extras=["document_ids"])
    ids = sorted({id for block in dataset for id in block["document_ids"].tolist()} - {-1})
    found = [dataset.locate(id) for id in (ids[-1], ids[3999], ids[-2])]
    assert [(Path(each.file).name, each.row) for each in found] == [("c.txt", 0), ("a.jsonl", 3999), ("b.txt", 0)]
    assert len(book) - 300_000 < found[2].start < len(book)


def test_errors_name_the_member_and_one_odd_page_can_be_skipped(tmp_path, small):
    path = put(
        tmp_path / "a.tar", packed({"a.txt": "fine", "b.jsonl": jsonl(["row"]) + "{broken\n", "c.txt": "<?xml ?><a/>"})
    )
    with pytest.raises(DataError, match=r"a\.tar/b\.jsonl, line 2: not valid JSON"):
        stream_of(path, small)
    assert trained_texts(Source(path, on_error="skip"), small) == ["fine", "row"]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "zip"])
def test_a_cut_or_corrupt_archive_never_ends_in_silence(tmp_path, small, texts, suffix):
    data, rng = packed(pages(texts[:40]), suffix), random.Random(0)
    end = len(data.rstrip(b"\0"))
    starts = [member.offset for member in tarfile.open(fileobj=io.BytesIO(data))][1::8] if suffix == "tar" else []  # noqa: SIM115
    damaged = [data[:cut] for cut in (*starts, *(at + 100 for at in starts), *rng.sample(range(600, end - 9), 6))]
    damaged += [data[:at] + b"#" + data[at + 1 :] for at in starts or [len(data) // 2]]
    for content in damaged:
        path = put(tmp_path / f"a.{suffix}", content)
        with pytest.raises(DataError, match=r"truncated|corrupt"):
            stream_of(Source(path, on_error="skip"), small)
    kept = trained_texts(
        Source(put(tmp_path / "b.tar", packed(pages(texts[:40]))[:30_000]), on_error="skip-file"), small
    )
    assert 9 < len(kept) < 40 and kept == texts[: len(kept)]


def test_joined_tars_are_read_to_the_end(tmp_path, small):
    assert trained_texts(put(tmp_path / "a.tar", packed({"a.txt": "a"}) + packed({"b.txt": "b"})), small) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_names_never_become_paths(tmp_path, small, suffix, monkeypatch):
    outside = put(tmp_path / "outside.arrow", "untouched")
    inside = Path(write(tmp_path / "inside.arrow", ["inside"]))
    path = put(
        tmp_path / "in" / f"a.{suffix}", packed({str(outside): inside.read_bytes(), "b/../../new.txt": "x"}, suffix)
    )
    if suffix == "tar":
        with tarfile.open(path, "a") as archive:
            link = tarfile.TarInfo("link.txt")
            link.type, link.linkname = tarfile.SYMTYPE, str(outside)
            archive.addfile(link)
    monkeypatch.chdir(tmp_path / "in")
    assert trained_texts(path, small) == ["inside"]
    assert (
        sorted(tmp_path.rglob("*")) == [tmp_path / "in", path, inside, outside] and outside.read_text() == "untouched"
    )


def test_limits_on_nesting_and_size(tmp_path, small, texts):
    data = packed({"a.txt": "deep"}, "zip")
    for depth in range(1, 5):
        path = put(tmp_path / f"{depth}.zip", data)
        data = packed({"inner.zip": data}, "zip")
    assert trained_texts(tmp_path / "3.zip", small) == ["deep"]
    table = Path(write(tmp_path / "a.parquet", texts)).read_bytes()
    with zipfile.ZipFile(tmp_path / "bzip2.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.txt", "text")
    for source, message in (
        (path, "inside 3 other archives"),
        (put(tmp_path / "row.zip", packed({"a.jsonl": "a" * 30_000_000}, "zip")), "longer than 20,000 bytes"),
        (put(tmp_path / "table.tar", packed({"a.parquet": table})), "larger than 20,000 bytes. Unpack"),
        (put(tmp_path / "name.tgz", packed({"a" * 9_000_000: "text"}, "tgz")), "a header of 9,"),
        (tmp_path / "bzip2.zip", "another method than deflate"),
        (put(tmp_path / "images.tar", packed({"a.png": "x"})), "holds no data files.*an image"),
    ):
        with pytest.raises(DataError, match=message):
            stream_of(Source(source, max_row_bytes=20_000), small)


def test_an_archive_beside_its_unpacked_files_is_left_out(tmp_path, small, texts, caplog):
    put(tmp_path / "books" / "a.txt", "a")
    put(tmp_path / "books.tar", packed({"a.txt": "a"}))
    put(tmp_path / "others.tar", packed({"b.txt": "b"}))
    assert trained_texts(tmp_path, small) == ["a", "b"]
    write(tmp_path / "rows.jsonl", texts)
    assert trained_texts(tmp_path, small) == ["a", *texts] and "others.tar" in caplog.text
