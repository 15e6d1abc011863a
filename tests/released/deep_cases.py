"""The jobs behind tests/golden/format1_deep.json, which release 0.1 wrote. No later one can, so never edit them."""

from dataclasses import replace

import corpora
import datasets
from corpora import GOLDEN
from jobs import Job

from streampack import CausalLM, MaskedLM, SentencePairs, Source

STATES = GOLDEN / "format1_deep.json"
EXTRAS = ["offsets", "word_ids", "special_tokens_mask", "document_ids", "source_ids"]
MISREAD = [  # the folders of `corpora.misread_files`
    *("held out", "strays", "tar headers", "WARC headers", "article tags", "JSON syntax", "JSON encoded twice"),
    *("NUL bytes", "own EOS", "no header"),
]


def cases(folder):
    case = Job.of

    def alone(rank, world_size):
        """One lane of very many has a short epoch, however large the corpus."""
        return {"lanes": world_size, "saved_on": ((rank, world_size),), "resumed_on": (rank, world_size)}

    def mixture(*weights):
        return [Source(path, weight=weight) for path, weight in zip((medium, small, digits), weights, strict=True)]

    def vast_table(count):
        return Source(corpora.numbers(count), text=corpora.seemingly_vast(count))

    small, medium, large, digits = (folder / f"{name}.jsonl" for name in ("small", "medium", "large", "digits"))
    shared, running, uneven = folder / "shared.jsonl.gz", folder / "running.txt", folder / "uneven.jsonl"
    more_awkward = folder / "more awkward.txt"
    bert = {"tokenizer": folder / "word pieces.json"}
    unframed = {"tokenizer": folder / "no frame.json", "separator": "[SEP]"}
    row_by_row = {"packing": "none", "buffer_bytes": 1}
    wide = {"block_size": 512, "batch_size": 16}
    three_ranks = {"lanes": 6, "saved_on": ((0, 3), (1, 3), (2, 3)), "buffer_bytes": 600, "batch_size": 4}
    few_words = MaskedLM(0.3, True, mask_share=0.5, random_share=0.3, max_predictions=2)
    own_pairs = SentencePairs(0.2, True, sentences=str.split, short_probability=0.5, random_next_probability=0.3)
    table = datasets.Dataset.from_dict({"text": corpora.documents("table", 150)})
    as_documents = Source([running, folder / "running on.txt", folder / "a.txt"], sample_by="document")
    edges = Source(folder / "edges", sequential=True)
    large_table = datasets.Dataset.from_dict({"text": corpora.documents("large", 5000, 2, 5)})
    many_rows = Source(folder / "numbers.txt", sample_by="line", sequential=True)
    short = [
        Source(lambda: corpora.documents("short", 60, 1, 2), weight=2),
        Source(lambda: [str(3**number % 1000) for number in range(60)], weight=1),
        Source(small, weight=4),
    ]
    skewed = [Source(large, weight=7), Source(medium, weight=2), Source(digits, weight=1)]

    found = {
        "later epoch": case(medium, 30, 25, buffer_bytes=2048),
        "later pass": case(medium, 25, 30, epochs=2, first_pass=3),
        "later pass, reached by looping": case(small, 14, 14, epochs=1, buffer_bytes=400),
        "before any loop": case(medium, 0, 25, lanes=None, epochs=1),
        "before any loop, lanes chosen": case(medium, 0, 25, lanes=3, objective="mlm"),
        "before any loop, on two ranks": case(medium, 0, 15, lanes=None, resumed_on=(1, 2)),
        "before any loop, mixture": case(mixture(3, 1, 2), 0, 40),
        "before any loop, pass selected": case(medium, 0, 25, epochs=1, first_pass=2, objective="mlm-nsp"),
        "all defaults": case(large, 0, 14, **wide, buffer_bytes=8 << 20, lanes=None, epochs=1, seed=0),
        "mixture": case(mixture(3, 1, 2), 45, 45),
        "mixture, later pass": case(mixture(1, 1, 1), 12, 20, epochs=2, first_pass=1, block_size=128),
        "mixture, a source has run out": case(mixture(1, 4, 1), 20, 45, epochs=1, extras=["source_ids"]),
        "mixture, a source of weight 0": case(mixture(2, 0, 1), 30, 30, extras=["source_ids", "document_ids"]),
        "mixture, large windows": case(skewed, 12, 25, **wide, buffer_bytes=40_000),
        "mixture, many lanes": case(skewed, 4, 4, **wide, buffer_bytes=4000, lanes=8),
        "mixture, long documents": case([Source(uneven, weight=1), Source(digits, weight=3)], 20, 30, block_size=128),
        "mixture, masked": case(mixture(2, 1, 1), 30, 25, objective="mlm", packing="best-fit"),
        "mixture, unshuffled": case(mixture(2, 1, 1), 30, 25, shuffle=False),
        "mixture, many short passes": case(short, 3, 40, epochs=1, lanes=3, buffer_bytes=1000, block_size=128),
        "one lane": case(large, 12, 14, **wide, lanes=1, buffer_bytes=16_384),
        "three lanes": case(large, 12, 14, **wide, lanes=3, buffer_bytes=32_767),
        "open_files": case(Source(medium, open_files=3), 25, 25),
        "tiny windows": case(small, 9, 12, buffer_bytes=20),
        "more lanes than rows": case(lambda: corpora.documents("few", 3), 8, 8, lanes=5),
        "lane edges": case(edges, 4, 8, **wide, lanes=3, shuffle=False, buffer_bytes=8000),
        "unshuffled, later epoch": case(medium, 30, 25, shuffle=False, lanes=3),
        "bad rows": case(Source(folder / "faulty.jsonl", on_error="skip"), 18, 18),
        "three ranks to one": case(medium, 20, 45, **three_ranks),
        "three ranks to two": case(medium, 20, 25, **three_ranks, resumed_on=(1, 2), objective="mlm"),
        "three ranks to four": case(mixture(3, 1, 2), 20, 15, **three_ranks, resumed_on=(3, 4)),
        "one rank's state of two": case(medium, 15, 25, lanes=None, saved_on=((1, 2),)),
        "one rank to two, with filler": case(medium, 8, 12, epochs=1, lanes=4, resumed_on=(1, 2), objective="mlm-nsp"),
        "DataLoader": case(medium, 25, 25, epochs=2, workers=0, lanes=None),
        "workers": case(medium, 27, 25, epochs=2, workers=2, lanes=None, first_pass=1, objective="mlm"),
        "workers on a rank": case(mixture(3, 1, 2), 21, 20, workers=2, **alone(1, 2) | {"lanes": None}),
        "64 Parquet files": case(folder / "64 tables", 9, 9, block_size=256, lanes=3, buffer_bytes=4000),
        "65 Parquet files": case(folder / "65 tables", 12, 12, block_size=256, lanes=3, extras=["document_ids"]),
        "shared row groups": case(GOLDEN / "a.parquet", 35, 30, lanes=5, buffer_bytes=500),
        "71 JSONL files": case(folder / "many", 22, 22, block_size=64, extras=["document_ids"]),
        "70 JSON arrays": case(folder / "arrays", 22, 22, block_size=64),
        "shared compressed file": case(shared, 35, 30, lanes=3, buffer_bytes=800),
        "shared compressed file among others": case([small, shared, folder / "a.arrow"], 22, 20, block_size=128),
        "shared file of many rows": case(many_rows, 3, 4, **alone(5000, 8192), batch_size=4),
        "70 JSON files, the first an array": case(folder / "one array", 22, 10, block_size=64),
        "Dataset, large segments": case(large_table, 6, 8, **wide, buffer_bytes=1 << 17, lanes=3),
        "pairs, few documents a lane": case(small, 10, 20, objective="mlm-nsp", batch_size=4, **alone(0, 12)),
        "sequential file": case(Source(medium, sequential=True), 25, 25, lanes=3),
        "JSON lines named .json": case(folder / "lines.json", 25, 25),
        "array rows, read as scraps": case(Source(folder / "array rows.jsonl", text="0"), 25, 25),
        "CSV": case(GOLDEN / "a.csv", 22, 20, block_size=64),
        "paragraphs": case(Source(GOLDEN / "a.txt", sample_by="paragraph"), 22, 20, block_size=64),
        "lines": case(GOLDEN / "a.txt", 45, 40, packing="none"),
        "Dataset": case(table, 40, 30, buffer_bytes=4096),
        "IterableDataset": case(table.to_iterable_dataset(num_shards=5), 30, 25),
        "function": case(lambda: corpora.documents("function", 150), 30, 25),
        "Feistel, files": case("vast://2097160.jsonl", 9, 9, **alone(40_001, 65_536), buffer_bytes=500),
        "Feistel, Dataset": case(vast_table(2**18 + 1), 18, 14, **alone(1234, 4096), buffer_bytes=800),
        "Feistel, Dataset of an even power": case(vast_table(2**20 - 5), 4, 6, **alone(77, 32_768), buffer_bytes=800),
        "Feistel, unshuffled": case(vast_table(2**18 + 1), 8, 8, **alone(1234, 8192), shuffle=False),
        "just below Feistel, files": case("vast://2097152.jsonl", 3, 4, **alone(40_001, 131_072), buffer_bytes=500),
        "just below Feistel, Dataset": case(vast_table(2**18), 8, 8, **alone(1234, 8192), buffer_bytes=800),
        "4 GiB": case("vast://32768.jsonl", 4, 5, **alone(1001, 2048), buffer_bytes=500),
        "under 4 GiB": case("vast://32767.jsonl", 4, 5, **alone(1001, 2048), buffer_bytes=500),
        "running text": case(running, 30, 24, **wide, isolate="positions", extras=["document_ids"]),
        "running text, two files": case([running, folder / "running on.txt"], 35, 30, **wide, buffer_bytes=70_000),
        "running text, unshuffled": case(running, 8, 18, **wide, shuffle=False, lanes=1, isolate="positions"),
        "running text, compressed and shared": case(GOLDEN / "long.txt.xz", 14, 14, **wide),
        "running text, awkward cuts": case(folder / "awkward.txt", 4, 20, block_size=2048, batch_size=16),
        "running text, several pieces a range": case("vast://32768.txt", 10, 12, **wide, **alone(77, 16_384)),
        "running text, more awkward cuts": case(more_awkward, 2, 12, block_size=2048, batch_size=16),
        "running text, awkward cuts in WordPiece": case(
            more_awkward, 2, 12, **wide, **bert, objective="mlm", extras=["offsets"]
        ),
        "huge rows": case(corpora.huge_rows, 1, 4, **bert, objective="mlm", lanes=1, epochs=1, extras=["offsets"]),
        "pairs": case(medium, 20, 25, objective="mlm-nsp", epochs=2, first_pass=1),
        "pairs, own options": case(medium, 25, 25, **bert, objective=own_pairs, extras=EXTRAS),
        "pairs, long sentences": case(folder / "long lines.jsonl", 8, 25, objective="mlm-nsp", buffer_bytes=6000),
        "pairs, tiny windows": case(small, 9, 14, objective="mlm-nsp", epochs=2, lanes=1, buffer_bytes=100),
        "pairs, running text": case(
            as_documents, 20, 25, **wide, objective=SentencePairs(), lanes=1, buffer_bytes=100_000
        ),
        "pairs, even room": case(corpora.some_of_one_token, 12, 20, **bert, objective="mlm-nsp", block_size=15),
        "words, no frame": case(medium, 20, 25, **unframed, objective=MaskedLM(0.4, True), block_size=16),
        "windows of one token": case(corpora.some_of_one_token, 5, 8, **bert, **row_by_row, objective="mlm"),
        "pairs, two epochs without a true pair": case(
            lambda: ["za na.\nba ro.", *corpora.SYLLABLES[1:8]], 3, 10, **bert, objective="mlm-nsp", **alone(0, 8)
        ),
        "words": case(medium, 25, 25, objective=MaskedLM(whole_word=True)),
        "words, few predictions": case(medium, 20, 25, **bert, objective=few_words, block_size=24),
        "masked, few predictions": case(medium, 20, 25, objective=replace(few_words, whole_word=False)),
        "masked, rarely": case(medium, 20, 25, objective=MaskedLM(0.01), packing="none"),
        "separator": case(medium, 25, 25, **bert, separator="[SEP]", isolate="positions", first_position=2),
        "extras": case(medium, 25, 25, epochs=2, extras=EXTRAS),
        "extras, masked": case(medium, 25, 25, epochs=2, extras=EXTRAS, objective="mlm"),
    }
    for name in corpora.LONG_TOKENS:
        found[f"running text, {name}"] = case(folder / f"{name}.txt", 4, 20, **wide, tokenizer=folder / f"{name}.json")
    for size in (50_000, 160_000):
        found[f"pairs, windows of {size} bytes grow"] = case(
            corpora.single_lines, 3, 10, **bert, objective="mlm-nsp", shuffle=False, lanes=1, buffer_bytes=size,
            batch_size=32,
        )  # fmt: skip
    for name in MISREAD:
        options = {"text": lambda row: list(row.values())[1]} if name == "no header" else {}
        found[f"misread: {name}"] = case(Source(folder / name, **options), 3, 25, block_size=128)
    found["separator=False"] = case(medium, 9, 20, separator=False, objective="mlm")
    found["text that is named like brotli"] = case(Source(folder / "Breton.br", sample_by="line"), 9, 20)
    objectives = {"clm": "clm", "shift": CausalLM(shift=True), "mlm": "mlm"}
    ways = [("concat", None), ("concat", "positions"), ("concat", "flash"), ("best-fit", "mask"), ("none", None)]
    for name, objective in objectives.items():
        for packing, isolate in ways:
            options = {"objective": objective, "packing": packing, "isolate": isolate, "epochs": 2, "batch_size": 16}
            found[f"{name}, {packing}, {isolate}"] = case(medium, 7, 22, **options)
    return found
