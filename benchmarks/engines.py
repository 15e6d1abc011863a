"""The bare engines side by side, for each family of tokenizers. Those that are not installed are left out.

`tokenizers` 1.0 cannot be installed beside transformers, so the candidates go into a folder of their own:

    pip install --no-deps --target candidates tokenizers gigatoken

"streampack" is the built-in engine, with its probes. The others get the `tokenizer.json`.
None of them gives offsets.
"""

import json
import os
import pickle
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from families import T5, XLMR, save_sentencepiece
from harness import BERT, GPT2, SMOL3, medians, parser, print_table, read_texts

CHECKED_TEXTS, JOB = 300, 200


def streampack(adapter):
    from streampack.tokenization.fast_engines import fast_engine

    engine = fast_engine(adapter, in_detail=False)
    return lambda texts: engine.encode(texts).ids


def fastokens(saved):
    from fastokens import Tokenizer

    engine = Tokenizer.from_json_str(saved)
    return lambda texts: np.frombuffer(engine.encode_batch_flat(texts)[0], np.uint32)


def nanotoken(saved):
    from nanotoken.nanotoken_rs import WordPieceTokenizer

    engine = WordPieceTokenizer.from_json(saved)
    return lambda texts: engine.encode_batch(texts, parallel=False)[0]


def splintr(saved):
    from splintr import from_json_bytes

    engine = from_json_bytes(saved.encode())
    return lambda texts: np.frombuffer(b"".join(map(engine.encode_flat, texts)), np.uint32)


def gigatoken(saved):
    """This call holds the GIL. Its `encode_batch` does not, and needs the package awkward."""
    from gigatoken.gigatoken_rs import load_hf_json

    engine = load_hf_json(saved)
    return lambda texts: np.hstack(list(map(engine.encode, texts)))


def tokenizers_1(saved):
    import tokenizers

    engine = tokenizers.Tokenizer.from_str(saved).compile()
    return lambda texts: np.hstack([np.from_dlpack(engine.encode(text).ids_dlpack) for text in texts])


ENGINES = {make.__name__: make for make in (streampack, fastokens, nanotoken, splintr, gigatoken, tokenizers_1)}


def share_without_gil(work):
    """Of the time that the work takes, the share in which another thread never had to wait 10 ms."""
    waits, thread = [], threading.Thread(target=work)
    began = last = time.perf_counter()
    thread.start()
    while not waits or thread.is_alive():
        time.sleep(0.001)
        waits.append(-last + (last := time.perf_counter()))
    return 1 - sum(wait for wait in waits if wait > 0.01) / (last - began)


def measure(name, prepared, candidates):
    os.environ |= {"FASTOKENS_BPE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    if name != "streampack" and candidates:
        sys.path.insert(0, candidates)
    texts, saved, adapter, wanted = pickle.loads(Path(prepared).read_bytes())
    given = pickle.loads(adapter) if name == "streampack" else saved
    memory, began = psutil.Process().memory_info().rss, time.process_time()
    try:
        (encode := ENGINES[name](given))(["a"])
    except Exception:  # it is missing, or does not run this family
        return {"speed": 0}
    loaded = time.process_time()
    tokens = sum(len(encode(texts[start : start + JOB])) for start in range(0, len(texts), JOB))
    return {
        "speed": tokens / (time.process_time() - loaded) / 1e6,
        "load": loaded - began,
        "memory": (psutil.Process().memory_info().rss - memory) / 1e6,
        "wrong": sum(encode([text]).tolist() != ids for text, ids in zip(texts, wanted, strict=False)),
        "free": share_without_gil(partial(encode, ["".join(texts)[: 4 << 20]])),
    }


def prepare(path, name, texts):
    from transformers import AutoTokenizer

    from streampack.tokenization.adapter import TokenizerAdapter

    backend = (tokenizer := AutoTokenizer.from_pretrained(name)).backend_tokenizer
    saved = json.dumps(json.loads(backend.to_str()) | {"post_processor": None})
    wanted = [backend.encode(text, add_special_tokens=False).ids for text in texts[:CHECKED_TEXTS]]
    path.write_bytes(pickle.dumps((texts, saved, pickle.dumps(TokenizerAdapter(tokenizer)), wanted)))
    return path


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--candidates", type=os.path.abspath, help="the folder with the other engines")
    arguments.add_argument("--megabytes", type=float, default=15)
    arguments.add_argument("--only", default="", help="run the tokenizers that have this in their name")
    options = arguments.parse_args()
    texts = read_texts(options.corpus)
    texts = texts[: round(len(texts) * options.megabytes * 1e6 / sum(map(len, texts)))]
    with tempfile.TemporaryDirectory() as scratch:
        cases = {}
        for name in (GPT2, SMOL3, BERT, T5, save_sentencepiece(Path(scratch))["Mistral"], XLMR):
            if options.only in (label := Path(name).name):
                path = prepare(Path(scratch, f"{label}.pickle"), name, texts)
                cases |= {(label, own): ("engines", "measure", own, path, options.candidates) for own in ENGINES}
        found = medians(cases, options.runs)
    forms = {"speed": ".1f", "load": ".2f", "memory": ".0f", "wrong": ".0f", "free": ".0%"}
    rows = [[*case, *(format(own[key], forms[key]) for key in forms)] for case, own in found.items() if own["speed"]]
    header = ["M tokens a CPU second", "Load, CPU s", "Memory, MB", f"Other ids, of {CHECKED_TEXTS} texts", "GIL free"]
    print_table(["Tokenizer", "Engine", *header], rows)


if __name__ == "__main__":
    main()
