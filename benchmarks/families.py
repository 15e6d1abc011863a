"""Each family of tokenizers: the fast path against `engine="tokenizers"`, and the loader against its engine alone."""

import importlib.metadata
import json
import os
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path

from harness import BATCH, BERT, BLOCK, GPT2, SMOL3, medians, parser, print_table, read_texts, write_jsonl

T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
ROBERTA, MODERN_BERT = "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"
WINDOW = 2 << 20  # for both sides of a comparison with `tokenizers`, which would take minutes over larger ones
SLOW_BATCHES, FAST_BATCHES = 80, 1200
ALONE = "streampack", "fastokens"  # the second is the fastest of the other engines
CASES = [  # the family, the tokenizer, what is asked of it, and the target
    ("SentencePiece BPE", "Mistral", "ids", 5),
    ("SentencePiece BPE", "Gemma's pipeline", "ids", 5),
    ("Unigram", T5, "ids", 8),
    ("Unigram", XLMR, "ids", 8),
    ("Byte-level BPE", GPT2, "offsets and word ids", 8),
    ("Byte-level BPE", SMOL3, "offsets and word ids", 8),
    ("WordPiece", BERT, "offsets and word ids", 8),
    ("Byte-level BPE", ROBERTA, "whole-word masks", 8),
    ("Byte-level BPE", MODERN_BERT, "whole-word masks", 8),
]


def save_sentencepiece(folder):
    """Folders with Mistral's tokenizer, and with its vocabulary in Gemma's pipeline. Gemma's own is not public."""
    from transformers import AutoTokenizer, GemmaTokenizer

    (mistral := folder / "Mistral").mkdir()
    model = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(model, mistral / "tokenizer.model")
    (mistral / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    model = json.loads(AutoTokenizer.from_pretrained(mistral).backend_tokenizer.to_str())["model"]
    gemma = GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), eos_token="</s>")
    gemma.save_pretrained(folder / "Gemma's pipeline")
    return {name: str(folder / name) for name in ("Mistral", "Gemma's pipeline")}


def loader_speed(folder, name, asked, engine, batches, window):
    """Tokens a CPU second after the first batch, from one window's being ready to another's."""
    import xxhash

    from streampack import MaskedLM, PackedDataset, PackedLoader

    options = {"objective": "mlm" if name == BERT else "clm", "engine": engine, "buffer_bytes": window}
    options |= {"whole-word masks": {"objective": MaskedLM(whole_word=True)}, "ids": {}}.get(
        asked, {"extras": ["offsets", "word_ids"]}
    )
    loader = PackedLoader(PackedDataset(folder, name, BLOCK, **options), BATCH, threads=1)
    digest = xxhash.xxh32()
    for batch in islice(loader, 20):
        for values in batch.values():
            digest.update(values.numpy())
    lane = loader._position._consumer.lanes[0]

    def next_window_built():
        """Take batches up to the next window, and wait until the one after it is built."""
        known = lane.known_blocks
        while lane.known_blocks == known:
            next(taken)
        return lane.coming.result().end, time.process_time()

    taken = iter(loader)
    first, began = next_window_built()
    for _ in islice(taken, batches):
        pass
    end, ended = next_window_built()
    return {"speed": (end - first) * BLOCK / (ended - began), "digest": digest.intdigest()}


def engine_speed(folder, name, which):
    """Of an engine alone, on strings that are in memory already, once its cache of words is as warm as the loader's."""
    import engines

    from streampack.tokenization.adapter import TokenizerAdapter

    os.environ["FASTOKENS_BPE_THREADS"] = "1"
    adapter, texts = TokenizerAdapter(name), read_texts(Path(folder))
    encode = engines.ENGINES[which](adapter if which == "streampack" else adapter.reference.backend.to_str())
    jobs, tokens = [texts[start : start + 200] for start in range(0, len(texts), 200)], 0
    for job in jobs[: len(jobs) // 10]:
        encode(job)
    began = time.process_time()
    for job in jobs[len(jobs) // 10 :]:
        tokens += len(encode(job))
    return {"speed": tokens / (time.process_time() - began)}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the cases whose tokenizer has this in its name")
    options = arguments.parse_args()
    chosen = [case for case in CASES if options.only in case[1]]
    alone = [name for name in (GPT2, SMOL3) if options.only in name]
    with tempfile.TemporaryDirectory() as scratch:
        folder, saved = (
            write_jsonl(Path(scratch, "corpus"), read_texts(options.corpus)),
            save_sentencepiece(Path(scratch)),
        )
        cases = {}
        for _, name, asked, _ in chosen:
            for engine, batches in (("auto", FAST_BATCHES), ("tokenizers", SLOW_BATCHES)):
                given = folder, saved.get(name, name), asked, engine, batches, WINDOW
                cases[name, asked, engine] = "families", "loader_speed", *given
        for name in alone:
            cases[name, "loader"] = "families", "loader_speed", folder, name, "ids", "auto", 4000, 8 << 20
            cases |= {(name, which): ("families", "engine_speed", folder, name, which) for which in ALONE}
        found = medians(cases, options.runs)

    def pair(ours, theirs):
        speeds = found[ours]["speed"] / 1e6, found[theirs]["speed"] / 1e6
        return *(f"{speed:.2f}" for speed in speeds), f"{speeds[0] / speeds[1]:.2f}"

    rows = []
    for family, name, asked, target in chosen:
        fast, slow = (name, asked, "auto"), (name, asked, "tokenizers")
        assert found[fast]["digest"] == found[slow]["digest"], f"{name} gives other batches"
        rows.append([family, name.rpartition("/")[2], asked, *pair(fast, slow), target])
    print_table(
        ["Family", "Tokenizer", "Asked for", "streampack", 'With `engine="tokenizers"`', "Ratio", "Target"], rows
    )
    rows = [
        [name.partition("/")[2], own, *pair((name, "loader"), (name, own)), 0.65] for name in alone for own in ALONE
    ]
    print_table(["Tokenizer", "Engine", "The whole loader", "That engine alone", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
