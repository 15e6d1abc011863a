"""Whatever our own parsers are given, only our own errors come out.

The changes are seeded. For a longer search: FUZZ_TIMES=50 pytest tests/fuzzing
"""

import base64
import json
import logging
import os
import random
import re
import shutil
import traceback
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tokenizers
from support import ROOT, put

from streampack import PackedDataset, PackedLoader, Source, StreamPackError
from streampack._util.packed_json import checksum, pack, unpack
from streampack.state.codec import _PRIMER
from streampack.state.snapshot import _PLAN_PRIMER

TIMES = int(os.environ.get("FUZZ_TIMES", 1))
GOLDEN, TOKEN_FILES = ROOT / "tests/golden", ROOT / "tests/reading/token_files"
TOKENIZER = tokenizers.Tokenizer.from_file(str(GOLDEN / "tokenizer.json"))
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    1000,
    1 << 40,
    1 << 70,
    0.5,
    1e308,
    float("nan"),
    "",
    "a",
    "\0",
    [],
    [0],
    [[]],
    {},
]
SCRAPS = [
    b"\0" * 9,
    b"\xff" * 8,
    b"\x7f",
    b"\x80",
    b"\n",
    b"\r\n\r\n",
    b"9" * 5000,
    b"-1",
    b"\xed\xa0\x80",
    b"\xc2\xb2",
]


def fuzz(rounds, attempt):
    """`attempt` takes a source of random numbers. Some inputs must pass and some fail, or it tries nothing."""
    outcomes, strange = Counter(), {}
    logging.disable(logging.WARNING)
    try:
        for seed in range(rounds * TIMES):
            try:
                attempt(random.Random(seed))
                outcomes["passed"] += 1
            except StreamPackError:
                outcomes["refused"] += 1
            except Exception as error:
                frame = [one for one in traceback.extract_tb(error.__traceback__) if "streampack/" in one.filename][-1:]
                where = [f"{Path(one.filename).name}:{one.lineno}" for one in frame]
                strange.setdefault(f"{where} {type(error).__name__}", f"seed {seed}, {error!s:.100}")
    finally:
        logging.disable(logging.NOTSET)
    assert not strange, "\n".join(map(str, strange.items()))
    assert outcomes["passed"] and outcomes["refused"], outcomes


def with_other_bytes(data, rng, scraps=SCRAPS):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(min(len(data), rng.choice([40, 130, len(data)])) + 1)  # headers are at the start
        end, other = at + rng.choice([0, 1, 1, 4, 8, 60]), rng.randrange(len(data) + 1)
        scrap = rng.choice([rng.choice(scraps), rng.choice(scraps), rng.randbytes(1), data[other:][:20], b""])
        data = rng.choices(
            [data[:at] + scrap + data[end:], (data[:at] + scrap + data[at + len(scrap) :])[: len(data)], data[:at]],
            [4, 5, 1],
        )[0]
    return data


@dataclass
class Packed:
    """A string of a state, opened up."""

    way: Any
    value: Any


def opened(value, primer=_PRIMER):
    if isinstance(value, dict):
        primers = {"plan": _PLAN_PRIMER, "backlog": b""}
        return {key: opened(item, primers.get(key, primer)) for key, item in value.items()}
    if isinstance(value, list):
        return [opened(item, primer) for item in value]
    if isinstance(value, str) and value.startswith("KLUv"):
        return Packed(lambda inner: pack(inner, primer), opened(unpack(value, primer=primer)))
    if isinstance(value, str) and value.startswith("{"):
        return Packed(json.dumps, opened(json.loads(value)))
    with suppress(TypeError, ValueError, zlib.error):
        inner = json.loads(zlib.decompress(base64.b64decode(value)))
        return Packed(lambda inner: base64.b64encode(zlib.compress(json.dumps(inner).encode())).decode(), inner)
    return value


def closed(value):
    if isinstance(value, dict):
        return {key: closed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(closed, value))
    return value.way(closed(value.value)) if isinstance(value, Packed) else value


def places_in(tree):
    tree = vars(tree) if isinstance(tree, Packed) else tree
    for key in sorted(tree.keys() - {"way"}) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list | Packed):
            yield from places_in(tree[key])


def with_another_value(tree, rng):
    owner, key = rng.choice(list(places_in(tree)))
    old, way = owner[key], rng.random()
    if way < 0.1 and key != "value":
        del owner[key]
    elif way < 0.5 and type(old) is int:
        owner[key] = rng.choice([old + 1, old - 1, 0, 2 * old + 50, 1 << 40])
    elif way < 0.5 and isinstance(old, list):
        owner[key] = rng.choice([old[1:], old + old[-1:], old[::-1]])
    else:
        owner[key] = rng.choice(VALUES)
    return tree


def sealed(state, version):
    """With the checksums that its format asks for, as far as it still has their places."""
    with suppress(LookupError, TypeError):
        where = [state[key] for key in ("version", "pass", "slot", "lanes", "worker")]
        summary, seal = (state["settings"], state["sources"]), state["seal"]
        if version == 1:
            state["seal"] = checksum([*where, *summary])
        else:
            seal[0] = checksum(where, seal[1], checksum(*summary, seal[2:] if version == 2 else seal[2]))
        for mark in state["bookmarks"]:
            mark[-1] = checksum(state["pass"], state["lanes"], mark[:-1])
    return state


def mixture():
    sources = [Source(GOLDEN / "a.jsonl", weight=2, name="a"), Source(GOLDEN / "a.csv", weight=1, name="b")]
    return PackedLoader(PackedDataset(sources, TOKENIZER, 128, buffer_bytes=4000, allow_changes=True), 4, threads=1)


def single():
    return PackedLoader(PackedDataset(GOLDEN / "a.jsonl", TOKENIZER, 128, buffer_bytes=1500, seed=5), 4, threads=1)


def state_of_format(version):
    if version == 1:
        return json.loads((GOLDEN / "states.json").read_text())["finite"]["state"]
    if version == 2:  # release 0.2 wrote it for `mixture`, after a change of weights
        return json.loads(Path(__file__).with_name("format2.json").read_text())
    with mixture() as loader:
        loader.skip(5)
        loader.change(weights={"b": 3})
        list(islice(loader, 7))
        return loader.state_dict()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_states(version):
    def go_on(state):
        with single() if version == 1 else mixture() as loader:
            loader.load_state_dict(state)
            list(islice(loader, 3))
            json.dumps([loader.state_dict(), loader.metrics()])

    def attempt(rng):
        state = closed(with_another_value(opened(original), rng))
        go_on(sealed(state, version) if rng.random() < 0.9 else state)

    go_on(sealed(closed(opened(original := state_of_format(version))), version))
    fuzz(30, attempt)


def read(source, rng):
    options = {"on_error": rng.choice(["raise", "raise", "skip", "skip-file"]), "special_tokens": "text"}
    dataset = PackedDataset(Source(source, **options), TOKENIZER, 512, buffer_bytes=2000, extras=["document_ids"])
    with PackedLoader(dataset, 64, threads=1) as loader:
        for batch in loader:
            dataset.locate(batch["document_ids"][0, :2])


def test_token_indexes(tmp_path):
    def attempt(rng):
        at = Path(shutil.copytree(tmp_path / "good", tmp_path / str(rng.random())))
        path = rng.choice(
            [path for path in sorted(at.glob("*/*")) if path.suffix not in (".ds", ".bin")] + [at / "llmc/a.bin"]
        )
        put(path, with_other_bytes(path.read_bytes(), rng))
        read(path.with_suffix(".bin") if path.suffix == ".idx" else re.sub(r"(?<=\.ds)\.\w+$", "", str(path)), rng)

    shutil.copytree(TOKEN_FILES, tmp_path / "good", ignore=shutil.ignore_patterns("*.py", "__*"))
    ids = np.arange(300, dtype="<u2")
    put(tmp_path / "good/llmc/a.bin", np.array([20240520, 1, 300, *[0] * 253], "<i4").tobytes() + ids.tobytes())
    np.save(put(tmp_path / "good/numpy/a.npy", ""), ids.reshape(30, 10))
    fuzz(50, attempt)


RECORD = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 12\r\n\r\nPage {:06}.\r\n\r\n"
ARTICLE = '<doc id="{0}" url="u" title="T {0}">\nT {0}\n\nText &amp; more of {0}.\n</doc>\n'


@pytest.mark.parametrize(("name", "part"), [("a.warc.wet", RECORD), ("wiki_00", ARTICLE)], ids=["WET", "WikiExtractor"])
def test_containers_of_text(tmp_path, name, part):
    def attempt(rng):
        data = "".join(map(part.format, range(6))).encode()
        scraps = [*SCRAPS, b"</doc>", b'<doc id="', b' title="', b'">\n', b"WARC/", b"Content-Length: ", b"&#x;"]
        read(put(tmp_path / str(rng.random()) / name, with_other_bytes(data, rng, scraps)), rng)

    fuzz(25, attempt)


RECIPE = {
    "tokenizer": "tokenizer.json",
    "block_size": 64,
    "objective": {"name": "clm", "shift": True},
    "extras": ["source_ids"],
    "mask_dtype": "float16",
    "source": [
        {"data": ["a.jsonl"], "weight": {"0": 1, "99": 2}, "filters": [["id", "in", [1, 2]]], "exclude": ["x*"]},
        {"data": "a.csv", "weight": 1, "csv_options": {"quoting": "QUOTE_ALL"}, "processor": {"name": "text"}},
        {"data": "a.jsonl", "by": {"column": "id", "values": [1, 2], "weights": [1, 2], "epochs": [1, None]}},
    ],
}
YAML = """tokenizer: tokenizer.json
block_size: 6.4e1
source:
  - &a {data: ./a.jsonl, weight: {0: 1, 1_000: .5}, name: no, encoding: utf-8}
  - <<: *a
    name: "b"
    filters: [[id, ">", 3], [id, "!=", 2]]
"""
TOML = 'tokenizer = "tokenizer.json"\nseed = 1\n[[source]]\ndata = "a.jsonl"\nweight = {0 = 1}\nmax_characters = 9\n'


def test_recipes(tmp_path):
    """A recipe is refused with a ValueError that names its place, or as its arguments would be in Python."""

    def attempt(rng):
        suffix, text = rng.choice([("json", None)] * 3 + [("yaml", YAML)] * 2 + [("toml", TOML)])
        if text is None:
            recipe = json.loads(json.dumps(RECIPE))
            data = json.dumps(with_another_value(recipe, rng)).encode()
        else:
            scraps = [*SCRAPS, b"[" * 999, b"*a", b"&a ", b"<<: ", b"!!", b"? ", b"- ", b"1e999", b"~x", b"2020-13-01"]
            data = with_other_bytes(text.encode(), rng, scraps)
        path = put(tmp_path / f"recipe.{suffix}", data)
        try:
            PackedDataset.from_config(path, tokenizer=TOKENIZER)  # another name would be looked up on the Hub
        except ValueError as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if "streampack/" in last.filename and last.line.startswith("raise "):
                raise StreamPackError from error
            raise

    for name in ("a.jsonl", "a.csv"):
        shutil.copy(GOLDEN / name, tmp_path)
    fuzz(200, attempt)
