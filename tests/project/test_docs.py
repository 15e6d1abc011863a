"""The README's and the docs' code runs. A block marked `py` is a fragment, and is only compiled."""

import inspect
import json
import re
import runpy
import shlex
from functools import cache

import pytest
from support import ROOT, documents, source_code, write
from torch.utils.data import DataLoader

import streampack
from streampack.cli import main
from streampack.tokenization import adapter

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
load_each_once = cache(adapter.load_tokenizer)


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name} {number}")
        for page in PAGES
        if page.name != "getting-started.md"  # its blocks build on each other
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.M))
    ]


@pytest.fixture(autouse=True)
def folder_with_corpora(tmp_path, monkeypatch):
    write(tmp_path / "corpus" / "a.jsonl.zst", documents(120))
    write(tmp_path / "code" / "a.jsonl", source_code()[:5])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapter, "load_tokenizer", load_each_once)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_code_runs(code):
    names = {}
    exec(code, names)
    assert any(
        isinstance(value, streampack.PackedDataset | streampack.PackedLoader | DataLoader) for value in names.values()
    )


@pytest.mark.slow
def test_getting_started_is_the_notebook_and_its_model_learns():
    notebook, names = json.loads((ROOT / "examples" / "getting_started.ipynb").read_text()), {}
    assert notebook == runpy.run_path(ROOT / "examples" / "make_notebook.py")["notebook"]()
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            if "after" in names:  # the model has learnt, so a few steps will do for the plain loop
                names["train"] = streampack.PackedDataset(names["rows"].select(range(40)), names["tokenizer"], 64)
    assert names["after"] < names["before"] - 1


@pytest.mark.parametrize("code", blocks("py"))
def test_fragments_compile(code):
    assert compile(code, "fragment", "exec")


@pytest.mark.parametrize("code", blocks("console"))
def test_commands_run(code):
    for line in code.splitlines():
        assert main(shlex.split(line.removeprefix("$ streampack "))) == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], (page.name, anchor)


def test_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text()
    for name in streampack.__all__:
        public = getattr(streampack, name)
        arguments = [] if name.endswith("Error") else inspect.signature(public).parameters
        arguments = [argument for argument in arguments if not argument.startswith("_")]
        assert not [word for word in (name, *arguments) if not re.search(rf"\b{word}\b", page)]
