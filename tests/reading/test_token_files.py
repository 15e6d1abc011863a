"""Files of ready tokens. The small ones in token_files/ come from the real writers."""

import gzip
import random
import shutil
import struct
from collections import Counter
from itertools import chain, islice

import fsspec
import numpy as np
import pytest
import unique
from servers import Server
from support import assert_resumes, digests, joined, put, split_after, write
from token_files.write import BOS, DOCUMENTS, EOS, HERE

from streampack import Chat, DataError, MaskedLM, PackedLoader, Source, StateError, TokenIds
from streampack.cli import main
from streampack.formats.tokens import PIECE_TOKENS
from streampack.storage.disk import Disk

VOCABULARY = 2000
KINDS = ["megatron", "sentences", "datatrove", "nanogpt", "llmc", "llama", "olmo", "numpy"]
REAL = ["megatron/eod_text_document", "megatron/bare_text_sentence", "datatrove", "datatrove_wide_masked"]


def documents(count, seed=0, longest=40):
    """No two are alike, since the first two ids number them."""
    rng = random.Random(seed)
    lengths = (rng.choice([0, 1, 3, 3, 9, longest]) for _ in range(count))
    return [
        [5 + seed * 20 + number // 1000, 5 + number % 1000, *rng.choices(range(5, VOCABULARY), k=length)]
        for number, length in enumerate(lengths)
    ]


def write_tokens(stem, kind, docs):
    """Gives the path, and the dtype that the file does not tell."""
    marked = {"llmc": ([EOS], []), "llama": ([BOS], []), "sentences": ([], []), "datatrove": ([BOS], [EOS])}
    before, after = marked.get(kind, ([], [EOS]))
    docs, dtype = [[*before, *ids, *after] for ids in docs], "<u4" if kind in ("sentences", "llama", "olmo") else "<u2"
    ids = np.array(list(chain.from_iterable(docs)), dtype)
    path = stem.with_name(stem.name + {"datatrove": ".ds", "olmo": ".npy", "numpy": ".npy"}.get(kind, ".bin"))
    magic = {"llmc": (20240520, 1), "llama": (20240801, 7)}.get(kind)
    put(path, (struct.pack("<3i", *magic, len(ids)).ljust(1024, b"\0") if magic else b"") + ids.tobytes())
    if kind == "numpy":
        np.save(path, ids.astype(np.int64))
    elif kind == "olmo":
        put(path.with_suffix(".csv.gz"), gzip.compress(b"0,7,a,b.json.gz,1\n"))
    elif kind == "datatrove":
        put(path.with_suffix(".ds.index"), np.cumsum(list(map(len, docs)), dtype="<u8").tobytes())
        put(path.with_suffix(".ds.metadata"), f"words|2\n{len(ids)}\n1 kT")
    elif kind in ("megatron", "sentences"):
        step = 9 if kind == "sentences" else len(ids)
        parts = [[min(step, len(doc) - at) for at in range(0, len(doc), step)] for doc in docs]
        lengths, firsts = np.array(list(chain.from_iterable(parts))), np.cumsum([0, *map(len, parts)])
        header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 16 // ids.itemsize, len(lengths), len(firsts))
        columns = lengths.astype("<i4"), (np.cumsum(lengths) - lengths).astype("<i8") * ids.itemsize, firsts
        put(path.with_suffix(".idx"), header + b"".join(column.tobytes() for column in columns))
    return path, {"nanogpt": "uint16", "olmo": "uint32"}.get(kind)


def folder_of(folder, kind, docs, **options):
    """In uneven files."""
    edges = [0, len(docs) // 50, len(docs) // 4, len(docs)]
    for number in range(3):
        _, dtype = write_tokens(folder / f"part-{number}", kind, docs[edges[number] : edges[number + 1]])
    return Source(folder, dtype=dtype, **options)


def texts_of(docs):
    return [" ".join(f"w{id}" for id in ids) for ids in docs]


def dataset(source, block_size=64, **options):
    return unique.dataset(source, block_size, VOCABULARY, **{"buffer_bytes": 1 << 15, **options})


def loader(source, **options):
    return PackedLoader(dataset(source, **options), 16, threads=1)


def found_in(data):
    """Each document's ids without its markers, from a pass that must not cut any."""
    ids = joined(PackedLoader(data, 64, threads=1).with_guarded_loss())["input_ids"].flatten()
    docs = split_after(ids[ids != 0].tolist(), EOS)
    assert all(doc[0] == BOS for doc in docs)
    return [list(doc[1:-1]) for doc in docs]


def read(source, **options):
    return found_in(dataset(source, **{"shuffle": False, **options}))


@pytest.mark.parametrize("name", REAL)
def test_files_of_the_real_writers(name):
    data = dataset(str(HERE / name), buffer_bytes=1500, packing="best-fit")
    assert sorted(found_in(data)) == DOCUMENTS
    assert data.estimate().tokens == sum(len(ids) + 2 for ids in DOCUMENTS)


def test_the_larger_files_of_these_tests_are_laid_out_as_the_real_ones(tmp_path):
    for kind, name in (
        ("megatron", REAL[0]),
        ("sentences", REAL[1]),
        ("datatrove", "datatrove/00000_00000_doc_shuffled"),
    ):
        path, _ = write_tokens(
            tmp_path / kind, kind, read(str(HERE / "datatrove")) if kind == "datatrove" else DOCUMENTS
        )
        for ending in (path.suffix, ".ds.index" if kind == "datatrove" else ".idx"):
            assert path.with_suffix(ending).read_bytes() == (HERE / f"{name}{ending}").read_bytes()


def test_datatroves_loss_mask_is_heeded_and_loses_no_token():
    source = HERE / "datatrove_wide_masked"
    batches = list(loader(source, block_size=16).with_guarded_loss())
    assert unique.words_of(batches) == Counter(chain.from_iterable(DOCUMENTS))
    assert unique.targets_of(batches) == Counter(id for ids in DOCUMENTS for id in (ids[2:] if len(ids) > 2 else ids))
    cut = loader(Source(source, processor=TokenIds(too_long="drop")), block_size=16).with_guarded_loss()
    assert unique.words_of(cut) == Counter(id for ids in DOCUMENTS if len(ids) <= 14 for id in ids)
    with pytest.raises(DataError, match="loss mask, which only"):
        list(loader(source, objective="mlm"))


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_give_the_batches_that_their_text_gives(tmp_path, kind):
    source, text = (
        folder_of(tmp_path / "ids", kind, docs := documents(200)),
        write(tmp_path / "a.jsonl", texts_of(docs)),
    )
    for options in ({"isolate": "positions"}, {"packing": "none"}):
        ours, theirs = (joined(loader(each, shuffle=False, **options)) for each in (source, text))
        assert all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_each_document_comes_once_shuffled_and_whole(tmp_path, kind):
    source = folder_of(tmp_path, kind, docs := documents(9000 if kind in KINDS[:3] else 3000))
    found = found_in(data := dataset(source, packing="best-fit", lanes=3))
    assert sorted(found) == docs
    first = [docs.index(doc) / len(docs) for doc in found[: len(docs) // 5 : 20]]
    assert 0.3 < np.mean(first) < 0.7
    estimate = data.estimate()
    assert (estimate.documents, estimate.tokens) == (len(docs), sum(len(ids) + 2 for ids in docs))


def test_an_index_of_very_uneven_documents_and_empty_ones(tmp_path):
    docs = [
        *documents(5000, longest=0),
        *[[]] * 3000,
        *[[7 + at % 900] * 3000 for at in range(40)],
        *documents(5000, 1),
    ]
    for kind in ("sentences", "datatrove"):
        assert read(write_tokens(tmp_path / kind, kind, docs)[0], block_size=512, buffer_bytes=1 << 18) == [
            *filter(None, docs)
        ]


@pytest.mark.parametrize("kind", ["megatron", "nanogpt"])
def test_a_very_long_document_is_read_in_pieces(tmp_path, kind, caplog):
    rng = np.random.default_rng(0)
    docs = [rng.integers(5, VOCABULARY, length).tolist() for length in (3 * PIECE_TOKENS + 9, 50, PIECE_TOKENS - 1, 7)]
    path, dtype = write_tokens(tmp_path / "books", kind, docs)
    options = {"block_size": 4096, "buffer_bytes": 1 << 19, "extras": ["document_ids"]}
    data = dataset(source := Source(path, dtype=dtype), shuffle=False, **options)
    assert found_in(data) == docs and data.estimate().documents == 4
    assert ("no separator" in caplog.text) == (kind == "nanogpt")
    blocks = joined(loader(source, shuffle=False, isolate="positions", **options))
    assert (blocks["position_ids"][:, 1:][blocks["input_ids"][:, 1:] > EOS] > 0).all()
    places = data.locate(blocks["document_ids"].unique()[1:])
    assert [(at.row, at.start) for at in places] == [
        (0, 0),
        (0, PIECE_TOKENS),
        (0, 2 * PIECE_TOKENS),
        (1, 0),
        (2, 0),
        (3, 0),
    ]
    assert unique.words_of(loader(source, lanes=2, **options).with_guarded_loss()) == Counter(chain.from_iterable(docs))
    assert "max_characters" not in caplog.text


def test_the_rows_of_an_array_are_documents_and_padding_is_skipped(tmp_path):
    docs = documents(300, longest=13)
    rows = [[*ids, EOS, *[at % 2 * EOS] * 15][:15] for at, ids in enumerate(docs)]
    np.save(tmp_path / "a.npy", np.array(rows, ">i4"))
    assert read(tmp_path, buffer_bytes=2000) == docs


def test_a_mixture_with_text_resumes_and_takes_changes(tmp_path):
    corpus = unique.Corpus(tmp_path)
    ready = [[int(word[1:]) for word in text.split()] for text in corpus.documents(3000)]
    text = corpus.fill("text", words=300)

    def sources(weight=3):
        return [Source(tmp_path / "ids", name="ids", weight=weight), Source(text, name="text", weight=1)]

    folder_of(tmp_path / "ids", "megatron", ready[:-20])
    assert_resumes(lambda: unique.loader(sources(), vocabulary=6000, lanes=2), every=17, following=5)
    first, state = unique.begun(sources(), vocabulary=6000)
    assert sum(id <= ready[-1][-1] for id in first) / len(first) == pytest.approx(0.75, abs=0.08)
    write_tokens(tmp_path / "ids" / "later", "megatron", ready[-20:])
    rest = unique.loader(sources(1), state, vocabulary=6000, allow_changes=["weights", "files"])
    assert first + unique.words_of(rest.with_guarded_loss()) == corpus.words() + Counter(chain.from_iterable(ready))


def test_a_source_of_tokens_can_be_paused_or_removed(tmp_path):
    ready = folder_of(tmp_path / "ids", "nanogpt", docs := documents(600), name="ids", weight=1)
    text = Source(write(tmp_path / "a.jsonl", texts_of(others := documents(200, 1))), name="text", weight=1)
    found, state = Counter(), None
    for sources, steps in (([ready, text], 2), ([text], 1), ([ready, text], None)):
        made = unique.loader(sources, state, 16, vocabulary=VOCABULARY, allow_changes="sources").with_guarded_loss()
        found, state = found + unique.words_of(islice(made, steps)), made.state_dict()
    assert found == Counter(chain(*docs, *others))


@pytest.mark.parametrize("kind", ["megatron", "olmo"])
def test_a_resume_reads_as_much_late_as_early(tmp_path, kind, monkeypatch, no_read_ahead):
    source = folder_of(tmp_path, kind, documents(12_000))
    first, states, sizes, real = loader(source), [], [], Disk.read
    for _ in first:
        states.append(first.state_dict())
    for state in (states[10], states[-30]):
        resumed = dataset(source)
        resumed.load_state_dict(state)
        sizes.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "read", lambda *given: sizes.append(sizes.pop() + 1) or real(*given))
            next(iter(resumed))
    assert 0 < sizes[1] < 2 * sizes[0]


@pytest.mark.parametrize("kind", ["sentences", "llmc"])
def test_split_and_locate(tmp_path, kind):
    path, _ = write_tokens(tmp_path / "a", kind, docs := documents(3000))
    write_tokens(tmp_path / "b", kind, docs[::-1])  # so that every held-out document has a copy
    train, held_out = dataset(Source(tmp_path, allow_copies=True), packing="best-fit").split(validation=0.05)
    trained, held = ({*map(tuple, found_in(side))} for side in (train, held_out))
    assert not trained & held and trained | held == {*map(tuple, docs)} and 150 < len(held) < 450
    data = dataset(path, packing="none", extras=["document_ids"])
    batch = next(iter(PackedLoader(data, 40)))
    for ids, place in zip(batch["input_ids"].tolist(), data.locate(batch["document_ids"][:, 0]), strict=True):
        assert place.file == str(path) and ids[1:3] == docs[place.row - (kind == "llmc")][:2]


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "nanogpt"])
def test_remote_files_give_the_same_batches(tmp_path, kind):
    path, dtype = write_tokens(tmp_path / "ids" / "a_text_document", kind, documents(1500))
    expected, memory = digests(loader(Source(path, dtype=dtype))), fsspec.filesystem("memory")
    memory.put(str(tmp_path / "ids"), str(tmp_path), recursive=True)
    with Server(tmp_path) as server:
        server.commits = ["c" * 40]
        shutil.copytree(tmp_path / "ids", tmp_path / server.commits[0])
        urls = [f"{server.url}/ids/{path.name}", f"memory://{tmp_path}"]
        urls += [f"{server.url}/ids/{path.stem}"] * (kind == "megatron")
        hub = Source.from_hub("org/data", dtype=dtype, storage_options={"endpoint": server.url})
        for source in (hub, *(Source(url, dtype=dtype) for url in urls)):
            assert digests(loader(source)) == expected
        server.has_ranges = False
        with pytest.raises(DataError, match=r"range requests\. Download it"):
            dataset(Source(urls[0], dtype=dtype, sequential=True))
    memory.rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize("names", [[""], ["*"], ["*.*"], ["*.idx"], ["*.bin"], ["a"], ["a.idx"], ["a.bin", "a.idx"]])
def test_ways_to_name_a_pair_of_files(tmp_path, names):
    write_tokens(tmp_path / "a", "megatron", DOCUMENTS)
    put(tmp_path / "notes.txt", "w9")
    np.save(tmp_path / "a_train_indexmap_doc_idx.npy", np.arange(5000))
    assert read(paths := [f"{tmp_path}/{name}" for name in names]) == DOCUMENTS
    write_tokens(tmp_path / "b", "megatron", documents(50))
    for exclude in {"": ["b.bin", "b.idx"], "*.idx": ["b.bin", "b.idx"], "*.bin": ["b.bin"]}.get(names[0], []):
        assert read(Source(paths, exclude=exclude)) == DOCUMENTS


@pytest.mark.parametrize(
    ("kind", "train", "held"),
    [
        ("nanogpt", "train", "val"),
        ("nanogpt", "shard0", "val"),
        ("llmc", "fineweb_train_000001", "fineweb_val_000000"),
        ("megatron", "pile_text_document", "val_text_document"),
        ("datatrove", "web_00000_doc_shuffled", "test_00000_doc_shuffled"),
        ("olmo", "train/part-0-00000", "val/part-0-00000"),
    ],
)
def test_held_out_files_are_left_out(tmp_path, kind, train, held):
    path, dtype = write_tokens(tmp_path / train, kind, DOCUMENTS[:40])
    write_tokens(tmp_path / held, kind, DOCUMENTS[40:])
    for name in ("prepare.py", "readme.md", "meta.pkl") if kind in ("nanogpt", "llmc") else ():
        put(tmp_path / name, "w9 " * 500)
    for data in (tmp_path, f"{tmp_path}/**/*{path.suffix}"):
        assert read(Source(data, dtype=dtype)) == DOCUMENTS[:40]
    assert read(Source(tmp_path, dtype=dtype, split="test" if "test" in held else "val")) == DOCUMENTS[40:]


@pytest.mark.parametrize("text", ["a.jsonl", "a.txt", "a", "a.py", "embeddings.csv.gz"])
def test_stray_arrays_leave_a_folder_of_text_as_it_is(tmp_path, text):
    (write if text.startswith(("a.j", "e")) else lambda path, texts: put(path, texts[0]))(tmp_path / text, ["w9 w8"])
    np.save(tmp_path / "embeddings.npy", np.arange(5, 1000))
    write_tokens(tmp_path / "model", "nanogpt", documents(900))
    assert read(tmp_path) == [[9, 8]]
    assert read(Source(tmp_path, dtype=np.uint16)) == documents(900)


def test_text_stays_the_default_beside_its_own_tokens(tmp_path, caplog):
    write(tmp_path / "a.jsonl", texts_of(DOCUMENTS[:30]))
    path, _ = write_tokens(tmp_path / "a_text_document", "megatron", DOCUMENTS[30:])
    assert read(tmp_path) == DOCUMENTS[:30] and "left out" in caplog.text
    assert read(Source(tmp_path, format="tokens")) == DOCUMENTS[30:]
    assert read([tmp_path / "a.jsonl", path]) == DOCUMENTS
    other, _ = write_tokens(tmp_path / "other", "llmc", DOCUMENTS)
    with pytest.raises(DataError, match="format='tokens'"):
        read(other := other.rename(tmp_path / "shard"))
    assert read(Source(other, format="tokens")) == DOCUMENTS


@pytest.mark.parametrize("written", ["uint16", "uint32", "int64"])
def test_a_missing_or_wrong_width_is_refused_with_the_right_one(tmp_path, written):
    np.array([id for ids in DOCUMENTS for id in (*ids, EOS)], written).tofile(path := tmp_path / "train.bin")
    for dtype in {None, "uint16", "uint32", "int64"} - {written}:
        with pytest.raises(DataError, match=rf"Source\(..., dtype='{written}'\)"):
            dataset(Source(path, dtype=dtype, on_error="skip-file"))
    assert read(Source(path, dtype=written)) == DOCUMENTS


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "llmc"])
def test_a_width_that_the_file_contradicts(tmp_path, kind):
    with pytest.raises(DataError, match=r"ids are uint16, and not uint32\. Leave dtype= out"):
        dataset(Source(write_tokens(tmp_path / "a", kind, DOCUMENTS)[0], dtype="uint32"))


@pytest.mark.parametrize("kind", KINDS)
def test_ids_past_the_vocabulary(tmp_path, kind):
    source = folder_of(tmp_path, kind, [*DOCUMENTS[:50], [9, VOCABULARY, 9], *DOCUMENTS[50:]])
    with pytest.raises(DataError, match=r"part-2.*the document at token \d+: it has the id 2,000, but the tokenizer"):
        read(source)
    assert read(Source(tmp_path, dtype=source.dtype, on_error="skip")) == DOCUMENTS


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_stops_the_run_before_it_begins(tmp_path, kind):
    source = folder_of(tmp_path, kind, DOCUMENTS)
    for path in (path for path in sorted(tmp_path.glob("part-2.*")) if path.suffix not in (".gz", ".metadata")):
        whole = path.read_bytes()
        # A file with no header that ends between two ids cannot be told from a whole one.
        for size in (0, len(whole) - 1, *([] if source.dtype else [20, len(whole) - 8])):
            path.write_bytes(whole[:size])
            with pytest.raises(DataError, match=f"{path.name}.* truncated"):
                dataset(source)
        assert read(Source(tmp_path, dtype=source.dtype, on_error="skip-file")) == DOCUMENTS[:15]
        path.write_bytes(whole)


def test_a_datatrove_file_needs_only_one_of_its_sidecars(tmp_path):
    for lost in (".ds.index", ".ds.metadata"):
        path, _ = write_tokens(tmp_path / "a", "datatrove", DOCUMENTS)
        path.with_suffix(lost).unlink()
        assert read(tmp_path) == DOCUMENTS


def test_half_of_a_pair_is_an_error(tmp_path):
    for lost, message in (
        (".idx", "part-1.bin does not say.*no .idx"),
        (".bin", "part-1.idx is an index, and no .bin"),
    ):
        folder_of(tmp_path, "megatron", DOCUMENTS)
        (tmp_path / f"part-1{lost}").unlink()
        with pytest.raises(DataError, match=message):
            dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Plain words, and more of them. " * 20, "holds text"),
        (gzip.compress(bytes(range(250))), "Unpack it"),
        (b"PK\3\4" + bytes(range(250)), "zip archive"),
        (b"\0\1\1\1" * 99, "label masks"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (np.ones((9, 9)), "array of float64"),
        (np.asfortranarray(np.ones((9, 9), int)), "column by column"),
        (np.array([7, -100, EOS]), "the id -100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bytes_are_not_taken_for_tokens(tmp_path, content, message):
    (put if (is_bare := isinstance(content, bytes)) else np.save)(tmp_path / "a.npy", content)
    with pytest.raises(DataError, match=message):
        read(Source(tmp_path, dtype="uint16" if is_bare else None))


def test_options_that_do_not_suit(tmp_path):
    path, text = write_tokens(tmp_path / "a", "megatron", DOCUMENTS)[0], write(tmp_path / "b.jsonl", ["w9"])
    for source, options, message in (
        (Source(path, text="body"), {}, "text= is an option for text"),
        (Source(path, processor=Chat(template=unique.CHAT_TEMPLATE)), {}, "processor= is an option for text"),
        (Source(text, dtype="uint16"), {}, "dtype= is the type"),
        (path, {"objective": "mlm-nsp"}, "need text"),
        (path, {"extras": ["offsets"]}, "need text"),
    ):
        with pytest.raises(ValueError, match=message):
            dataset(source, **options)
    with pytest.raises(DataError, match="has no columns"):
        read(Source(path, filters=[("score", ">", 1)]))
    assert read(path, processor=Chat(template=unique.CHAT_TEMPLATE)) == read(path, text=str) == DOCUMENTS
    assert unique.words_of(loader(path, objective=MaskedLM())) == Counter(chain.from_iterable(DOCUMENTS))


@pytest.mark.slow
def test_a_helper_process_gives_the_same_batches():
    source = HERE / "datatrove_wide_masked"
    with PackedLoader(dataset(source), 16, processes=1) as helped:
        assert digests(helped) == digests(loader(source))


def test_the_state_remembers_the_width(tmp_path):
    np.array([7, EOS] * 50, "uint32").tofile(path := tmp_path / "a.bin")  # too few ids to tell the width by
    with pytest.raises(StateError, match="dtype"):
        dataset(Source(path, dtype="uint16")).load_state_dict(dataset(Source(path, dtype="uint32")).state_dict())


def test_inspect_and_peek(tmp_path, capsys):
    path, _ = write_tokens(tmp_path / "train", "nanogpt", DOCUMENTS)
    unique.tokenizer(VOCABULARY).save(tokenizer := str(tmp_path / "tokenizer.json"))
    flags = [str(path), "--tokenizer", tokenizer, "--block-size", "64"]
    assert main(["inspect", *flags]) and "--dtype" in "".join(capsys.readouterr())
    assert main(["inspect", *flags, "--dtype", "uint16"]) == 0 and "1,252" in capsys.readouterr().out
    assert main(["peek", *flags, "--dtype", "uint16", "--no-shuffle"]) == 0
    assert "the document at token 2 ---\n<s> w6 w7" in capsys.readouterr().out
    assert main(["peek", str(HERE / "datatrove_wide_masked"), *flags[1:]]) == 0 and "[[" in capsys.readouterr().out
