"""Real text, writers for every format, and an oracle that shares no code with the package."""

import bz2
import csv
import gzip
import hashlib
import importlib.metadata
import json
import lzma
import os
import random
import socket
import subprocess
import sys
import sysconfig
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from packaging.version import Version

from streampack import Function, PackedDataset, PackedLoader, Source
from streampack.storage.compression import zstd

ROOT = Path(__file__).parent.parent
GPT2, ROBERTA, BERT = "openai-community/gpt2", "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
SMOL2, SMOL3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
T5, XLMR = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


@cache
def pretrained(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@cache
def prose():
    """Lines of Python's language reference."""
    return [line.strip() for topic in topics.values() for line in topic.splitlines() if len(line.split()) > 5]


@cache
def source_code():
    return [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def documents(count, seed=0, lines=6, joiner="\n"):
    """Different documents of real text, of very uneven length."""
    rng, pool = random.Random(seed), prose()
    texts = []
    for number in range(count):
        start, length = rng.randrange(len(pool)), 1 + int(rng.expovariate(1 / lines))
        ending = ["", " naïve café", " 中文。", " \U0001f600"][number % 4]
        texts.append(f"Text {seed}-{number}: " + joiner.join(pool[start : start + length]) + ending)
    return texts


def write(path, texts):
    """Write documents, or whole rows given as dicts, in the format that the name implies."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    suffixes = [suffix[1:].lower() for suffix in path.suffixes]
    compress = COMPRESSORS[suffixes.pop()] if suffixes[-1] in COMPRESSORS else None
    if texts and isinstance(texts[0], dict):
        rows, table = texts, pa.Table.from_pylist(texts)
    else:
        rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
        table = pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())})
    match suffixes[-1]:
        case "jsonl" | "ndjson":
            path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
        case "json":
            path.write_bytes(json.dumps(rows, indent=1).encode())
        case "csv" | "tsv" as kind:
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, table.column_names, delimiter="," if kind == "csv" else "\t")
                writer.writeheader()
                writer.writerows(rows)
        case "parquet":
            pq.write_table(table, path, row_group_size=max(7, len(texts) // 9))
        case "arrow" | "feather" as kind:
            with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(str(path), table.schema) as writer:
                writer.write_table(table, max_chunksize=11)
        case "txt":
            path.write_bytes("".join(text + "\n" for text in texts).encode())
    if compress:
        path.write_bytes(compress(path.read_bytes()))
    return str(path)


def write_files(folder, texts, count, suffix="jsonl"):
    for index in range(count):
        write(
            folder / f"part-{index:03}.{suffix}", texts[len(texts) * index // count : len(texts) * (index + 1) // count]
        )
    return str(folder)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def trained_texts(source, tokenizer, **options):
    """The documents that a pass gives, in the order of the files."""
    return tokenizer.decode(stream_of(source, tokenizer, 512, **options)).split(tokenizer.eos_token)[:-1]


def ids_of(tokenizer, texts):
    return tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]


def expected_documents(tokenizer, texts):
    bos = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
    return [(*bos, *ids, tokenizer.eos_token_id) for ids in ids_of(tokenizer, texts)]


def expected_stream(tokenizer, texts):
    return [id for document in expected_documents(tokenizer, texts) for id in document]


def expected_counts(tokenizer, texts, epochs=1):
    return Counter(expected_stream(tokenizer, texts) * epochs)


def real_tokens(batches):
    """The tokens of causal batches, without padding."""
    return [id for batch in batches for id in batch["input_ids"][batch["labels"] != -100].tolist()]


def split_after(ids, separator):
    ends = [index + 1 for index, id in enumerate(ids) if id == separator]
    return [tuple(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def stream_of(source, tokenizer, block_size=64, **options):
    """All the tokens, in the order of the files."""
    return real_tokens(PackedLoader(PackedDataset(source, tokenizer, block_size, shuffle=False, **options), 16))


def digest(batch):
    parts = [(name, value.tolist() if torch.is_tensor(value) else value) for name, value in sorted(batch.items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def digests(batches, count=None):
    return [digest(batch) for batch in islice(batches, count)]


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0] if name != "use_cache"}


def through_json(state):
    return json.loads(json.dumps(state))


def assert_resumes(make_loader, every=1, following=None, limit=None):
    """From every `every`-th batch, a fresh loader goes on as the original did."""
    loader = make_loader()
    states, expected = [through_json(loader.state_dict())], []
    for batch in islice(loader, limit):
        expected.append(digest(batch))
        states.append(through_json(loader.state_dict()))
    assert expected
    resumed = make_loader()
    for step in [*range(0, len(expected), every), len(expected)]:
        resumed.load_state_dict(states[step])
        count = following if limit is None else min(following or limit, limit - step)
        assert digests(resumed, count) == expected[step:][:count], f"after batch {step}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(world_size, *arguments, env=None, **options):
    """Python processes with a launcher's variables, on loopback."""
    port = free_port()
    processes = []
    for rank in range(world_size):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
        variables = variables if world_size > 1 else {}
        variables |= {
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            **(env or {}),
        }
        processes.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                **options,
            )
        )
    return processes


def finish(processes, code=0, timeout=240):
    """The outputs. With `code=None`, any exit code is accepted."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert code is None or all(process.returncode == code for process in processes), "\n".join(outputs)
    return outputs


def run_python(program, *arguments, **options):
    """What it prints, without the lines of a run's start."""
    quiet = "import logging; logging.getLogger('streampack.start').setLevel(logging.WARNING)\n"
    return finish(start_ranks(1, "-c", quiet + program, *arguments, **options))[0]


def conversations(count, seed=0, most_rounds=4):
    """Of real text, with what trips up a search for the answers: repeats, headers, thinking and odd spaces."""
    rng, pool = random.Random(seed), prose()
    found = []
    for number in range(count):
        messages = [{"role": "system", "content": rng.choice(["Be brief.", "Be kind. /no_think"])}] * (number % 3 == 0)
        for _ in range(rng.randint(1, most_rounds)):
            question, answer = f"{number} {rng.choice(pool)}", " ".join(rng.sample(pool, rng.randint(1, 3)))
            answer = rng.choice(
                [
                    answer,
                    answer,
                    question,
                    f"\n {answer} ",
                    f"<think>\nHm, {question}\n</think>\n\n{answer}",
                    "中文 é \U0001f600",
                    "a",
                ]
            )
            question += rng.choice(["", "", " ", " Assistant: ### Response:\n [/INST] assistant\nno"])
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        found.append([*messages, {"role": "user", "content": "Thanks."}] if number % 5 == 0 else messages)
    return found


def write_rows(path, rows):
    return put(path, "".join(json.dumps(row) + "\n" for row in rows))


def splitting(processor):
    """The same, but keeping all of a row that is longer than a block, unless it says otherwise."""
    processor = Function(processor) if callable(processor) else processor
    return replace(processor, too_long="split") if getattr(processor, "too_long", True) is None else processor


def masked_documents(source, tokenizer, block_size=64, **options):
    """Each document's ids and loss mask, in the order of the rows, put together again from the blocks."""
    if isinstance(source, Source) and source.processor:
        source = replace(source, processor=splitting(source.processor))
    options["processor"] = splitting(options.get("processor"))
    dataset = PackedDataset(source, tokenizer, block_size, shuffle=False, extras=["document_ids"], **options)
    blocks, found = joined(PackedLoader(dataset, 16)), {}
    for document, id, label in zip(
        *(blocks[name].flatten().tolist() for name in ("document_ids", "input_ids", "labels")), strict=True
    ):
        assert label in (id, -100)
        found.setdefault(document, []).append((id, label == id))
    return [tuple(pairs) for document, pairs in sorted(found.items()) if document >= 0]


def tiny_model(tokenizer):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1, **drops))


def is_older(package, wanted):
    return Version(importlib.metadata.version(package)) < Version(wanted)


def needs(package, wanted):
    """For a test of what the oldest admitted release of a package cannot do."""
    return pytest.mark.skipif(is_older(package, wanted), reason=f"it needs {package} {wanted}")
