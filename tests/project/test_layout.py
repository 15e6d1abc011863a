"""The package's shape: imports point one way, and each stage can be extended from outside."""

import ast
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from typing import ClassVar

import numpy as np
import pytest
from support import ROOT, digests, expected_stream, joined, run_python

from streampack import CausalLM, PackedDataset, PackedLoader, StateError
from streampack.blocks.objectives.base import Labeler
from streampack.blocks.phases import build_window
from streampack.order.bookmarks import LaneId
from streampack.state.codec import read
from streampack.tokenization.processors.text import PlainText

PACKAGE = ROOT / "streampack"
WITHOUT_TORCH = "errors compiled _util storage formats source corpus order tokenization blocks config state inspection"
LAYERS = f"{WITHOUT_TORCH} runtime recipes dataset loader integrations cli".split()


def layer_of(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"streampack.{layer}.")), None)


@cache
def imports():
    return list(_imports())


def _imports():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((".".join(parts), f"{base}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)


def test_imports_point_one_way():
    pairs = [(module, imported) for module, imported in imports() if layer_of(module) and layer_of(imported)]
    assert len(pairs) > 300
    assert not [pair for pair in pairs if LAYERS.index(layer_of(pair[0])) < LAYERS.index(layer_of(pair[1]))]
    users = {layer_of(module) for module, imported in imports() if imported.partition(".")[0] == "torch"}
    assert "runtime" in users and not users & set(WITHOUT_TORCH.split())


def test_every_module_has_a_layer_and_few_lie_loose():
    assert {module for module, _ in imports() if not layer_of(module)} == {"streampack.__init__", "streampack.__main__"}
    assert len(list(PACKAGE.glob("*.py"))) <= 7


def test_help_does_not_import_torch():
    program = """
import contextlib, sys
from streampack.cli import main
with contextlib.suppress(SystemExit):
    main(["inspect", "--help"])
print("heavy:", sorted({"torch", "transformers", "pyarrow"} & set(sys.modules)))
"""
    output = run_python(program)
    assert "--block-size" in output and "heavy: []" in output


@pytest.mark.slow
def test_a_window_can_be_built_in_another_process(corpus, small_file):
    dataset = PackedDataset(corpus, small_file, 64, buffer_bytes=8000, lanes=2)
    loader, spec = PackedLoader(dataset, 2), dataset.runtime.spec
    blocks = joined(batch for batch, _ in zip(loader, range(250), strict=False))["input_ids"][1::2]
    bookmark = next(mark for mark in read(loader.state_dict()).bookmarks if mark.lane == 1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        window = pool.submit(build_window, spec, LaneId(0, 1, 2), bookmark).result()
    expected = blocks[bookmark.first_block :].tolist()
    assert bookmark.window > 2 and bookmark.leftover and expected
    assert window.plan.fill(window.order)["ids"].tolist()[: len(expected)] == expected


class Shouting(PlainText):
    def prepare(self, texts):
        return [text.upper() for text in texts]


class Reversing(Labeler):
    def label(self, columns, key, numbers):
        ids = columns["ids"].astype(np.int64)
        return {"input_ids": ids, "labels": ids[:, ::-1].copy()}, columns["filled"]


@dataclass(frozen=True)
class WithOneMoreOption(CausalLM):
    shouts: bool = False
    saved_options: ClassVar = (*CausalLM.saved_options, "shouts")

    def stages(self, tokenizer, config):
        stages = super().stages(tokenizer, config)
        return stages._replace(processor=Shouting(), labeler=Reversing(config)) if self.shouts else stages


def test_a_processor_and_a_labeler_can_be_added_alone(corpus, texts, small):
    blocks = joined(
        PackedLoader(PackedDataset(corpus, small, 64, shuffle=False, objective=WithOneMoreOption(shouts=True)), 8)
    )
    expected = expected_stream(small, [text.upper() for text in texts])
    assert blocks["input_ids"].flatten().tolist()[: len(expected)] == expected
    assert blocks["labels"].equal(blocks["input_ids"].flip(1))


def test_a_state_from_before_an_option_existed_stands_for_its_default(corpus, small):
    saved, resumed = (PackedDataset(corpus, small, 64, objective=kind()) for kind in (CausalLM, WithOneMoreOption))
    digests(saved, 9)
    resumed.load_state_dict(state := saved.state_dict())
    assert digests(resumed, 20) == digests(saved, 20)
    with pytest.raises(StateError, match="shouts"):
        PackedDataset(corpus, small, 64, objective=WithOneMoreOption(shouts=True)).load_state_dict(state)
