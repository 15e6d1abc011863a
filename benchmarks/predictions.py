"""The memory that `streampack inspect` predicts for a rank, against what the loader takes."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from harness import BATCH, BERT, BLOCK, GPT2, SMOL3, Meter, parser, print_table, read_texts, run_case, write_jsonl

CASES = [  # the files, the tokenizer and the window in MiB
    ("jsonl", GPT2, 8),
    ("jsonl", GPT2, 32),
    ("jsonl.zst", GPT2, 8),
    ("parquet", GPT2, 8),
    ("jsonl", BERT, 8),
    ("jsonl", SMOL3, 8),
]


def measure(folder, name, window):
    from transformers import AutoTokenizer

    from streampack import PackedDataset, PackedLoader
    from streampack.cli import main

    tokenizer, meter = AutoTokenizer.from_pretrained(name), Meter()
    options = {"objective": "mlm" if name == BERT else "clm", "buffer_bytes": window << 20}
    for _ in PackedLoader(PackedDataset(folder, tokenizer, BLOCK, **options), BATCH):
        pass
    memory = meter.finish()["memory"]
    with contextlib.redirect_stdout(io.StringIO()) as report:
        main(["inspect", folder, "--tokenizer", name, "--buffer-bytes", str(window << 20), "--json"])
    return {"measured": memory, "predicted": json.loads(report.getvalue())["memory_bytes"] / 1e6}


def main():
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = read_texts(parser(__doc__).parse_args().corpus)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "jsonl.zst").mkdir(), (folder / "parquet").mkdir()
        for index, path in enumerate(write_jsonl(folder / "jsonl", texts, 32).iterdir()):
            (folder / "jsonl.zst" / f"{index}.jsonl.zst").write_bytes(pa.compress(path.read_bytes(), "zstd", True))
            pq.write_table(pa.table({"text": texts[index::32]}), folder / "parquet" / f"{index}.parquet")
        rows = []
        for files, name, window in CASES:
            found = run_case("predictions", "measure", folder / files, name, window)
            rows.append([files, name.partition("/")[2], window, round(found["predicted"]), round(found["measured"])])
    print_table(["Files", "Tokenizer", "Window, MiB", "Predicted, MB", "Measured, MB"], rows)


if __name__ == "__main__":
    main()
