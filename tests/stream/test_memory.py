"""Memory is set by the window and the largest row. Each case runs in a new process."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, GPT2, documents, prose, run_python, write, write_files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

PROGRAM = """
import json, os, re, sys, tokenizers, pyarrow.parquet
from streampack import DataError, PackedDataset, PackedLoader

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024

name, options, *paths = sys.argv[1:]
tokenizer = name if name.endswith(".json") else tokenizers.Tokenizer.from_pretrained(name)
# Files are also counted as each is opened, since they are closed again before a window's first batch.
def count_files(event, arguments):
    if event == "open":
        counts.add(len(os.listdir("/proc/self/fd")))

counts = set()
sys.addaudithook(count_files)
for path in paths:
    loader = PackedLoader(PackedDataset(path, tokenizer, **json.loads(options)), 64, threads=1)
    counts.clear()
    try:
        for batch in loader:
            counts.add(len(os.listdir("/proc/self/fd")))
    except DataError:
        print("refused", file=sys.stderr)
    print("measured", peak(), max(counts, default=0), loader.stats.bytes)
"""


def measure(tokenizer, *paths, **options):
    """After each corpus: the peak in MB, the most open files, and the bytes of text."""
    lines = run_python(PROGRAM, tokenizer, json.dumps(options), *paths).splitlines()
    return [tuple(map(int, line.split()[1:])) for line in lines if line.startswith("measured")]


@pytest.mark.parametrize(
    ("name", "options", "joiner", "megabytes"),
    [
        (GPT2, {}, " ", 15),
        (GPT2, {"engine": "tokenizers"}, " ", 6),
        (GPT2, {}, "", 15),
        (BERT, {"objective": "mlm"}, " ", 15),
    ],
)
def test_a_huge_row_takes_at_most_twelve_times_its_size(tmp_path, name, options, joiner, megabytes):
    words = joiner.join(" ".join(prose()).split())
    row = "\U0001f600" + (words * 60)[: megabytes * 10**6]
    usual, huge = write(tmp_path / "a.jsonl", documents(300)), write(tmp_path / "b.jsonl", [row])
    (before, _, _), (after, _, size) = measure(name, usual, huge, **options)
    assert size >= megabytes * 10**6 and after - before <= 12 * megabytes, after - before


def test_flat_over_many_shards_of_distinct_long_rows(tmp_path, small_file):
    rng = np.random.default_rng(0)
    rows = [rng.integers(97, 123, 6000, np.uint8).tobytes().decode() for _ in range(15_000)]
    # The engine's word cache is full after 68 MB of such words, and so within the first corpus.
    few = write_files(tmp_path / "a", rows[:12_000], 40, "jsonl.zst")
    many = write_files(tmp_path / "b", rows, 400, "jsonl.zst")
    # Each has its own process, since the allocator does not give a new thread what an old one has freed.
    (peak, files, _), (later_peak, later_files, size) = (
        measure(small_file, folder, buffer_bytes=1 << 19)[0] for folder in (few, many)
    )
    assert size == 6000 * 15_000 and later_peak - peak < 40 and later_files <= files + 2


def test_neither_a_row_above_the_limit_nor_a_whole_row_group_is_loaded(tmp_path, small_file):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.writelines([b'{"text": "', *[b"a" * 1_000_000] * 280, b'"}\n'])
    line = " ".join(prose())[:10_000]
    chunk = pa.array([f"{number} {line}" for number in range(1000)])
    table = pa.table({"text": pa.chunked_array([chunk] * 60)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, compression="zstd")
    assert pq.read_metadata(tmp_path / "a.parquet").row_group(0).total_byte_size > 6e8
    usual = write(tmp_path / "b.parquet", documents(300))
    (before, _, _), refused, (after, _, size) = measure(small_file, usual, tmp_path / "a.jsonl", tmp_path / "a.parquet")
    assert refused[2] == 0 and refused[0] - before < 50
    assert size > 6e8 and after - before < 180
