"""Corpora in the shapes that large ones have, made of real text. Each is built once in the scratch folder."""

import gzip
import json
import random
import shutil
import sys
from functools import cache, partial, wraps
from itertools import islice

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer, Tokenizer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROW = 2000  # characters
END = "<|endoftext|>"
SORTED_ROWS = {"prose": 16_000, "code": 6400, "multilingual": 1600}  # in all the files that are sorted inside
FRAMES = 72  # so many of a quarter of the corpus make a gigabyte
TRAINING_ROW = 400
TRAINING_SHARDS = {"prose": (160, 14), "multilingual": (10, 42), "code": (5, 140)}  # the shards, and the rows of each


@cache
def read_pieces(path, size):
    """A topic in shuffled rows of one length, so that no long document passes for an unfair order."""
    with path.open("rb") as file:
        texts = [json.loads(line)["text"] for line in file]
    pieces = [text[at : at + size] for text in texts for at in range(0, len(text) - size + 1, size)]
    random.Random(0).shuffle(pieces)
    return [piece for piece in pieces if piece.strip()]


def take(rows, count):
    if len(taken := list(islice(rows, count))) < count:
        raise SystemExit("The corpus is too small; see make_corpus.py.")
    return taken


def lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def packed(texts):
    return zstd.compress(lines(texts))


def in_frames(data, count):
    size = -(-len(data) // count)
    return b"".join(zstd.compress(data[start : start + size]) for start in range(0, len(data), size))


def topic_edges(files):
    """The rows at which the topic changes in each file that is sorted inside."""
    return np.cumsum([rows // files for rows in SORTED_ROWS.values()])[:-1]


def write_shards(folder, topic, rows, shards, size):
    for index in range(shards):
        (folder / f"{topic}-{index:04}.jsonl.zst").write_bytes(packed(take(rows, size)))


def sorted_rows(files):
    """The rows of prose and then of code in each sorted Parquet file. Any number of files holds about the same text."""
    return 20_480 // files, 4096 // files


def train_tokenizer(texts, vocabulary):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocabulary, special_tokens=[END], show_progress=False)
    return Tokenizer.from_str(tokenizer.to_str())


def kept(build):
    """Turn a method that fills a folder into one that returns the folder, and builds it only if it is missing."""

    @wraps(build)
    def folder(self, *arguments):
        path = self.scratch / "-".join(map(str, [build.__name__, *arguments]))
        if not path.exists():
            # An interrupted build must not pass for a corpus.
            unfinished = path.with_name(f"{path.name}.partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            build(self, unfinished, *arguments)
            unfinished.rename(path)
        return path

    return folder


class Corpora:
    def __init__(self, corpus, scratch):
        self.corpus, self.scratch = corpus.resolve(), scratch.resolve()

    def rows(self, topic, size=ROW):
        return iter(read_pieces(self.corpus / f"{topic}.jsonl", size))

    @kept
    def uneven(self, folder):
        write_shards(folder, "prose", self.rows("prose"), 200, 100)
        write_shards(folder, "code", self.rows("code"), 4, 1000)

    @kept
    def sorted_parquet(self, folder, files):
        prose, code, (top, bottom) = self.rows("prose"), self.rows("code"), sorted_rows(files)
        for index in range(files):
            table = pa.table({"text": take(prose, top) + take(code, bottom)})
            # With few row groups, chance alone would put a tenth of a fair order beyond the bound.
            pq.write_table(table, folder / f"{index:04}.parquet", row_group_size=3)

    @kept
    def sorted_inside(self, folder, files, suffix):
        topics = [(self.rows(topic), count // files) for topic, count in SORTED_ROWS.items()]
        pack = {"jsonl": bytes, "jsonl.gz": partial(gzip.compress, compresslevel=3)}.get(suffix)
        for index in range(files):
            data = lines(text for rows, count in topics for text in take(rows, count))
            (folder / f"{index:04}.{suffix}").write_bytes(pack(data) if pack else in_frames(data, 700))

    @kept
    def gigabytes(self, folder, frames):
        """Links to one zstd file of 1 GB, which has one frame, or else one for each quarter of the corpus."""
        frame, path = (self.originals() / "shard.jsonl.zst").read_bytes(), folder / "gigabyte.jsonl.zst"
        data, packer = zstd.decompress(frame), zstd.ZstdCompressor(1)
        with path.open("wb") as file:
            while file.tell() < 1e9:
                file.write(frame if frames > 1 else packer.compress(data))
            file.write(b"" if frames > 1 else packer.flush())
        (folder / "links").mkdir()
        for index in range(30):
            (folder / "links" / f"{index:04}.jsonl.zst").symlink_to(f"../{path.name}")

    @kept
    def by_topic(self, folder):
        for topic, shards, size in (("prose", 800, 14), ("code", 200, 50), ("multilingual", 100, 30)):
            write_shards(folder, topic, self.rows(topic), shards, size)

    @kept
    def embeddings(self, folder):
        rows, rng = self.rows("prose"), np.random.default_rng(0)
        for index in range(100):
            columns = {"text": take(rows, 200)}
            if index >= 50:
                columns["embedding"] = list(rng.random((200, 384), np.float32))
            pq.write_table(pa.table(columns), folder / f"{index:04}.parquet", row_group_size=50)

    @kept
    def plain(self, folder, topic):
        harness.write_jsonl(folder / "files", take(self.rows(topic), 10_000))

    @kept
    def topics(self, folder):
        """The training shards, and rows that are held out of them in the same proportions."""
        (folder / "train").mkdir()
        held_out = []
        for index, (topic, (shards, size)) in enumerate(TRAINING_SHARDS.items()):
            rows = self.rows(topic, TRAINING_ROW)
            write_shards(folder / "train", f"{index}-{topic}", rows, shards, size)
            held_out += take(rows, shards * size // 35)
        (folder / "validation.jsonl.zst").write_bytes(packed(held_out))

    @kept
    def topics_as(self, folder, shape):
        """The same training rows in plain files, or in 32 gzip shards that each hold the topics one after another."""
        shards = {path.stem: zstd.decompress(path.read_bytes()) for path in sorted((self.topics() / "train").iterdir())}
        rows = b"".join(shards.values()).splitlines(keepends=True)
        if shape == "sorted":
            shards = {f"{index:04}.jsonl.gz": gzip.compress(b"".join(rows[index::32])) for index in range(32)}
        for name, data in shards.items():
            (folder / name).write_bytes(data)

    @kept
    def originals(self, folder):
        """The files that links multiply. The length of their rows decides the size of a Parquet page, and so memory."""
        texts = harness.read_texts(self.corpus)
        some = texts[: len(texts) // 4]
        (folder / "shard.jsonl.zst").write_bytes(packed(some))
        (folder / "frames.jsonl.zst").write_bytes(in_frames(lines(some), FRAMES))
        pq.write_table(pa.table({"text": some}), folder / "shard.parquet", row_group_size=200)
        pq.write_table(pa.table({"text": take(self.rows("prose"), 4000)}), folder / "short.parquet", row_group_size=200)

    @kept
    def links(self, folder, name, sources, files):
        """A folder for each source, in which every file is the same original."""
        target = self.originals() / name
        for source in range(sources):
            (folder / f"{source:03}").mkdir()
            for index in range(files):
                (folder / f"{source:03}" / f"{index:04}-{name}").symlink_to(target)

    def linked(self, name, files, sources=1):
        self.originals()  # kept links may have outlived them
        return sorted(self.links(name, sources, files).iterdir())

    def small_tokenizer(self):
        """For rows that make a loader for every rank: gpt2's engine takes longer to load than a rank does to run."""
        return train_tokenizer(take(self.rows("prose"), 1000), 2048)
