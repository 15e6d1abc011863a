"""Programs written against a release keep working. A later release may add optional arguments, fields and flags."""

import dataclasses
import inspect
import json
from functools import reduce
from importlib import import_module
from importlib.metadata import entry_points

import pytest
import torch
from corpora import GOLDEN
from signatures import FIELDS, SIGNATURES

import streampack

CORPUS, TOKENIZER = str(GOLDEN / "a.jsonl"), str(GOLDEN / "tokenizer.json")
NEW_DEFAULTS = {"too_long": None, "processes": None}  # each is in the changelog


def find(name):
    module, _, path = name.rpartition(":")
    return reduce(getattr, path.split("."), import_module(f"streampack.{module}") if module else streampack)


def test_names_are_exported():
    errors = {"DataError", "StateError", "StreamPackError"}
    names = {name for _, name in [*SIGNATURES, *FIELDS] if name.isidentifier()}
    assert names | errors <= set(streampack.__all__)
    assert all(hasattr(streampack, name) for name in streampack.__all__)
    assert isinstance(streampack.__version__, str)


@pytest.mark.parametrize(("release", "name"), SIGNATURES)
def test_signature_takes_the_released_calls(release, name):
    released, current = (inspect.signature(each).parameters for each in (SIGNATURES[release, name], find(name)))
    for position, old in enumerate(released.values()):
        new = current[old.name]
        assert new.kind == old.kind, old.name
        assert old.kind == old.KEYWORD_ONLY or list(current)[position] == old.name
        assert old.default is old.empty or new.default == NEW_DEFAULTS.get(old.name, old.default), old.name
    for new in (new for new in current.values() if new.name not in released):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), new.name


@pytest.mark.parametrize(("release", "name"), FIELDS)
def test_dataclass_keeps_its_fields(release, name):
    assert set(FIELDS[release, name].split()) <= {field.name for field in dataclasses.fields(find(name))}


def test_classes_keep_their_bases():
    from lightning.pytorch import Callback
    from transformers import Trainer

    for name, base in [
        ("DataError", streampack.StreamPackError),
        ("StateError", streampack.StreamPackError),
        ("StreamPackError", Exception),
        ("SentencePairs", streampack.MaskedLM),
        ("PackedDataset", torch.utils.data.IterableDataset),
        ("integrations.trainer:PackedTrainer", Trainer),
        ("integrations.trainer:PackedTrainer", find("integrations.trainer:PackedTrainerMixin")),
        ("PackedTrainer", find("integrations.trainer:PackedTrainer")),
        ("integrations.lightning:SaveOnPreemption", Callback),
        ("integrations.lightning:LogData", Callback),
    ]:
        assert issubclass(find(name), base), name


def test_loader_keeps_its_attributes():
    dataset = streampack.PackedDataset(CORPUS, TOKENIZER, 32, extras=["document_ids"])
    with streampack.PackedLoader(dataset, 4) as loader:
        batch = next(iter(loader))
    assert (loader.dataset, loader.batch_size, loader.stats.blocks) == (dataset, 4, 4)
    assert isinstance(loader.stats, streampack.Stats)
    assert isinstance(loader.stats.sources["source0"], streampack.SourceStats)
    assert {batch[name].dtype for name in ("input_ids", "labels", "document_ids")} == {torch.int64}
    assert isinstance(dataset.locate(batch["document_ids"][0, 0]), streampack.Location)
    assert isinstance(dataset.estimate(), streampack.Estimate)


def test_other_objects_keep_their_attributes(tmp_path):
    with streampack.Preemption() as preemption:
        assert not preemption.should_stop()
    assert preemption.stopped is False
    assert find("integrations.lightning:SaveOnPreemption")(tmp_path / "last.ckpt").preempted is False
    assert streampack.Source.from_hub("owner/name", weight=2, text="body").weight == 2


def test_trainer_keeps_its_attributes(tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = find("integrations.trainer:PackedTrainer")(torch.nn.Linear(1, 1), args=arguments, time_limit=60)
    assert (trainer.preempted, trainer.train_loader) == (False, None)


@pytest.fixture
def run(capsys):
    """Runs the installed command in this process, and gives what it printed."""
    (script,) = entry_points(group="console_scripts", name="streampack")

    def run(*arguments):
        try:
            code = script.load()(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        printed = capsys.readouterr()
        assert code == 0, printed.err
        return printed.out

    return run


@pytest.mark.parametrize(("command", "expected"), [("inspect", "110"), ("peek", "Block 0")])
@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("a.jsonl", "--block-size 64 --objective clm --packing concat --separator <pad> --seed 3 --engine auto"),
        ("a.json", "--no-shuffle --buffer-bytes 4000 --engine tokenizers --format json --text text --on-error raise"),
        ("a.jsonl", "--format jsonl --on-error skip --sequential --max-row-bytes 9000 --encoding utf-8"),
        ("a.csv", "--format csv --objective mlm --packing best-fit"),
        ("a.parquet", "--format parquet --objective mlm-nsp"),
        ("a.arrow", "--format arrow --packing none"),
        ("a.txt", "--format text --sample-by paragraph"),
    ],
)
def test_flags_of_both_commands(run, command, expected, file, flags):
    assert expected in run(command, GOLDEN / file, "--tokenizer", TOKENIZER, *flags.split())


def test_inspect_keeps_its_flags_defaults_and_keys(run):
    report = json.loads(run("inspect", CORPUS, "--tokenizer", TOKENIZER, "--json"))
    expected = {"block_size": 1024, "global_batch": 512, "objective": "clm", "packing": "concat", "files": 1}
    assert expected.items() <= report.items()
    report = json.loads(run("inspect", CORPUS, "--tokenizer", TOKENIZER, "--json", "--full", "--global-batch", 2))
    assert {"global_batch": 2, "documents": 110, "error": 0}.items() <= report.items()
    assert {"tokens", "blocks", "steps", "text_bytes", "file_bytes", "packings", "bad_rows"} <= report.keys()


def test_peek_keeps_its_flags_and_defaults(run):
    common = "--tokenizer", TOKENIZER, "--block-size", 32
    assert run("peek", CORPUS, *common).count("=== Block") == 2
    mixed = run("peek", CORPUS, GOLDEN / "a.csv", *common, "--weights", 1, 2, "--batch-size", 30)
    assert mixed.count("=== Block") == 30
    assert "a.csv" in mixed.replace("\n", "")


@pytest.mark.parametrize("name", ["jsonl", "mlm-nsp", "shift, best-fit"])
def test_peek_takes_the_settings_from_a_released_state(run, tmp_path, name):
    state = tmp_path / "state.json"
    state.write_text(json.dumps(json.loads((GOLDEN / "states.json").read_text())[name]["state"]))
    assert run("peek", CORPUS, "--tokenizer", TOKENIZER, "--state", state, "--batch-size", 4).count("=== Block") == 4


def test_version_and_help(run):
    assert run("--version").split() == ["streampack", streampack.__version__]
    assert all(choice in run("peek", "--help") for choice in ("tsv", "document", "line"))


@pytest.mark.parametrize(("command", "own"), [("inspect", "--tokens --ranks"), ("peek", "--step --lanes")])
def test_commands_keep_the_flags_of_0_2(run, command, own):
    shared = "--processor --split --delimiter --field --csv-options --exclude --max-characters"
    assert set(f"{shared} {own}".split()) <= set(run(command, "--help").split())
