"""The manual's code runs, the manual stays short, and the reference is complete. `make docs` checks the links."""

import ast
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from forked import run_ranks
from support import GPT2, ROOT, conversations, documents, put, tiny_model
from transformers import TrainingArguments

import streampack
from streampack.cli import main
from streampack.tokenization import adapter

README = ROOT / "README.md"
PAGES = {page.stem: page for page in [README, *sorted((ROOT / "docs").glob("*.md"))]}
# These have tests of their own below, but for the benchmarks, whose commands take an hour.
SPECIAL = {"README", "getting-started", "slurm", "many-gpus", "migrating", "benchmarks"}
load_each_once = cache(adapter.load_tokenizer)


def blocks(page):
    """The language and the code of each block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.M)


def code_in(page, language):
    return [code for found, code in blocks(page) if found == language]


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "streampack" and main(arguments) == 0


@pytest.fixture
def with_data(tmp_path, monkeypatch):
    """In a new folder, after the README's first program."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapter, "load_tokenizer", load_each_once)
    exec(code_in("README", "python")[0], {})


@pytest.mark.slow
def test_the_readme_runs_and_its_model_learns(with_data, capsys):
    _, training, mixture = code_in("README", "python")
    torch.manual_seed(0)
    exec(training, {})
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)", capsys.readouterr().out, re.M)]
    assert len(losses) == 20 and losses[-1] < losses[0] - 1
    exec(mixture, {})
    assert re.search("'prose_loss'.*'code_loss'", capsys.readouterr().out)
    shutil.copy(README, ".")
    peek, *others = re.findall(r"streampack .*", "".join(code_in("README", "bash")))
    run_command(peek)
    assert re.search(r"Block 0 ===\n--- .*README\.md", capsys.readouterr().out)
    for command in others:
        run_command(command)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no clone")
def test_the_readmes_url_installs(tmp_path):
    (url,) = re.findall(r'pip install "(git\+.*?)"', code_in("README", "bash")[0])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*pip, url.replace("$PWD", str(ROOT))], check=True)
    committed = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", "streampack"], cwd=ROOT)
    assert not [path for path in ["bin/streampack", *committed.decode().split()] if not (tmp_path / path).exists()]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in SPECIAL and code_in(page, "python")])
def test_a_guide_runs_from_top_to_bottom(with_data, page):
    names = {}
    for language, code in blocks(page):
        assert language in ("python", "bash", "yaml", "text")
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("mixture.yaml").write_text(code)
        elif language == "bash":
            for line in code.splitlines():
                run_command(line)
    assert isinstance(names["dataset"], streampack.PackedDataset)


@pytest.mark.slow
def test_the_first_run_is_the_notebook_and_its_model_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook, names = json.loads((ROOT / "examples" / "getting_started.ipynb").read_text()), {}
    assert notebook == runpy.run_path(ROOT / "examples" / "make_notebook.py")["notebook"]()
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            has_learnt = "after" in names
            exec("".join(cell["source"]), names)
            if "after" in names and not has_learnt:  # a few steps will do for the plain loop
                names["train"] = streampack.PackedDataset(names["rows"].select(range(20)), names["tokenizer"], 64)
    assert names["after"] < names["before"] - 1


@pytest.mark.slow
def test_the_slurm_program_stops_at_a_signal_and_goes_on(with_data, monkeypatch):
    program, change = code_in("slurm", "python")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(torch.optim.AdamW, "zero_grad", lambda self: signal.raise_signal(signal.SIGUSR1))
        exec(program, {})
    assert torch.load("checkpoint.pt")["step"] == 1
    exec(program, names := {})
    assert (names["step"], names["loader"].stats.blocks, names["loader"].state_dict()["slot"]) == (10, 18, 20)
    exec(change, names)
    assert next(names["loader"])["input_ids"].shape == (2, 256)


@pytest.mark.parametrize(("status", "asked"), [(75, "requeue 7\n"), (138, "requeue 7\n"), (0, ""), (1, "")])
def test_the_job_script_requeues_only_an_unfinished_run(status, asked):
    (script,) = code_in("slurm", "sh")
    slurm = f'SLURM_JOB_ID=7; srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    ended = subprocess.run(["bash", "-c", slurm + script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (status, asked)


@pytest.mark.slow
def test_the_page_on_many_gpus_runs_on_two_ranks(with_data, tmp_path):
    end = "dist.destroy_process_group()\n"
    program = "".join(code_in("many-gpus", "python")).replace(end, "") + "print('first', batch['input_ids'].tolist())\n"
    script = put(tmp_path / "train.py", f"import os\nos.chdir({os.getcwd()!r})\n{program}{end}")
    first, second = (re.search("first .*", output)[0] for output in run_ranks(2, script))
    assert first == second  # the two ranks hold one model
    assert torch.load("checkpoint.pt")["loader"]["slot"] == 12


def migrate(script, **names):
    """Runs the lines to add, among the names that the script has."""
    section = PAGES["migrating"].read_text().partition(f"\n## {script}")[2]
    diff = re.search(r"^```diff\n(.*?)^```", section, re.DOTALL | re.M)[1]
    exec("\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")), names)
    return names


@pytest.mark.slow
def test_moving_from_nanogpt(with_data):
    get_batch = migrate("nanoGPT", block_size=64, batch_size=4, device="cpu", eval_iters=200)["get_batch"]
    for split in ["train", "val"] * 200:
        inputs, targets = get_batch(split)
        assert targets.min() >= -1 and (targets[:, :-1] == inputs[:, 1:])[targets[:, :-1] >= 0].all()
        assert inputs.shape == (4, 64) and targets.max() >= 0


@pytest.mark.slow
def test_moving_from_run_clm(with_data, small):
    rows = {name: Dataset.from_dict({"text": documents(20, seed)}) for seed, name in enumerate(["train", "validation"])}
    arguments = TrainingArguments("checkpoints", max_steps=2, use_cpu=True)
    model = tiny_model(small)
    names = migrate("`run_clm", raw_datasets=rows, tokenizer=small, block_size=32, model=model, training_args=arguments)
    assert names["trainer"].train().global_step == 2 and names["trainer"].evaluate()["eval_loss"] > 0


@pytest.mark.slow
def test_moving_from_trl(with_data, chatty):
    trl = pytest.importorskip("trl")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(chatty), **sizes))
    trainer = migrate(
        "TRL",
        model=model,
        tokenizer=chatty,
        chats=Dataset.from_dict({"messages": conversations(8)}),
        SFTTrainer=trl.SFTTrainer,
        SFTConfig=lambda folder: trl.SFTConfig(folder, max_steps=1, per_device_train_batch_size=1, use_cpu=True),
    )["trainer"]
    assert trainer.train().training_loss > 0
    assert 0 < trainer.train_loader.stats.targets < trainer.train_loader.stats.tokens * 0.9


@pytest.mark.slow
def test_moving_from_megatron(with_data):
    mpu = SimpleNamespace(get_data_parallel_rank=lambda: 1, get_data_parallel_world_size=lambda: 2)
    args = SimpleNamespace(tokenizer_model=GPT2, seq_length=32, micro_batch_size=2)
    batch = next(migrate("Megatron", mpu=mpu, args=args, torch=torch)["train_ds"])
    assert batch["labels"][:, :-1].equal(batch["tokens"][:, 1:]) and batch["loss_mask"].all()
    assert batch["position_ids"].tolist() == [list(range(32))] * 2


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES.values()) <= 12_000


def test_only_the_changelog_speaks_of_past_releases():
    past = re.compile(r"(?:release|version|streampack) 0\.[12]\b", re.I)
    assert not [page.name for page in [*PAGES.values(), ROOT / "ARCHITECTURE.md"] if past.search(page.read_text())]


def test_the_examples_that_the_manual_names_exist():
    named = re.findall(r"`(examples/.*?)`", "".join(page.read_text() for page in PAGES.values()))
    assert named and not [path for path in named if not (ROOT / path).exists()]


def in_the_reference():
    entries = re.findall(r"^::: (\S+)(?:\n +options:\n +members: \[(.*)\])?", PAGES["reference"].read_text(), re.M)
    return {name: re.findall(r"\w+", members) for name, members in entries}


def test_the_reference_has_every_public_name():
    assert {f"streampack.{name}" for name in streampack.__all__} <= set(in_the_reference())
    for public in (streampack.PackedDataset, streampack.PackedLoader):
        source = inspect.getsource(public).partition("no part of the public API")[0]
        methods = set(re.findall(r"^    def ([a-z]\w*)", source, re.M)) - {"dataset", "drop_last"}
        assert methods == set(in_the_reference()[f"streampack.{public.__name__}"])


@pytest.mark.parametrize("name", [name for name in in_the_reference() if "torchtitan" not in name])
def test_every_argument_is_described(name):
    owner = resolve_name(name)
    for public in (owner, *(getattr(owner, member) for member in in_the_reference()[name])):
        assert public.__doc__, public
        if isinstance(public, property) or name.endswith(("Error", "PackedTrainer")):
            continue  # the trainer's own arguments are the mixin's
        described = set(re.findall(r"^ +(\w+): \S", public.__doc__, re.M))
        arguments = inspect.signature(public).parameters.values()
        wanted = {each.name for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        assert {each for each in wanted if each != "self" and not each.startswith("_")} <= described, public


def test_every_option_for_torchtitan_is_described():
    """From the source, since torchtitan cannot be imported without stand-ins."""
    nodes = ast.walk(ast.parse((ROOT / "streampack" / "integrations" / "torchtitan.py").read_text()))
    config = next(node for node in nodes if isinstance(node, ast.ClassDef) and node.name == "Config")
    options = {node.target.id for node in config.body if isinstance(node, ast.AnnAssign) and node.target.id[0] != "_"}
    assert options == set(re.findall(r"^ +(\w+): \S", ast.get_docstring(config), re.M))


@pytest.mark.slow
def test_the_example_in_the_help_runs(with_data):
    program = re.search(r"```python\n(.*?)```", inspect.getdoc(streampack.PackedDataset), re.DOTALL)[1]
    exec(program, names := {})
    assert names["batch"]["input_ids"].shape == names["batch"]["labels"].shape
