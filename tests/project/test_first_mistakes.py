"""What a new user tries first gets an answer, and the answer works."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
import torch
from support import BERT, GPT2, ROOT, assert_resumes, put, run_python, trained_texts, write, write_rows
from tqdm import tqdm

import streampack
from streampack import Chat, DataError, PackedDataset, PackedLoader, Source, StateError
from streampack.cli import main
from streampack.cli.flags import parse
from streampack.cli.wording import Wording


def test_length_and_index(corpus, small):
    loader = PackedLoader(dataset := PackedDataset(corpus, small), 4)
    for own in (dataset, loader):
        with pytest.raises(TypeError, match=r"no len\(\).*estimate_batches"):
            len(own)
        assert own and not hasattr(own, "__len__")
    with pytest.raises(TypeError, match=r"next\(iter\(dataset\)\)"):
        dataset[0]


@pytest.mark.parametrize("options", [{}, {"epochs": 3}, {"rank": 1, "world_size": 2}])
def test_a_progress_bar_gets_a_total(corpus, texts, small, options):
    sources = [Source(corpus, weight=1), Source(texts[:90].copy, weight=1, epochs=2)]
    loader = PackedLoader(PackedDataset(sources, small, 64, **options), 16)
    bar = tqdm(loader, total=loader.estimate_batches(), disable=True)
    assert sum(1 for _ in bar) == pytest.approx(bar.total, abs=3 * ("rank" in options))
    endless = PackedDataset(corpus, small, epochs=None)
    assert [PackedLoader(endless, 4, steps=steps).estimate_batches() for steps in (None, 7)] == [None, 7]


def test_the_steps_of_one_epoch_do_not_pass_for_those_of_three(corpus, small, caplog):
    one, three = (PackedDataset(corpus, small, epochs=epochs).estimate() for epochs in (1, 3))
    assert one.steps(4) and not caplog.text
    assert three.steps(4) == one.steps(4) and "counts one epoch" in caplog.text


@pytest.mark.parametrize(
    ("name", "remedy"), [("shuffle", "shuffle=False"), ("num_workers", "processes=1"), ("x", "x=")]
)
def test_a_dataloaders_arguments(corpus, small, name, remedy):
    with pytest.raises(TypeError, match=remedy):
        PackedLoader(PackedDataset(corpus, small), 4, **{name: True})


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("HuggingFaceFW/fineweb-edu", r"Source.from_hub\('HuggingFaceFW/fineweb-edu'\)"),
        ("wikitext", "Source.from_hub"),
        (["The first text.", "And the second."], "lambda: texts"),
        (["Two\nlines"], "lambda: texts"),
        (["word " * 100], "lambda: texts"),
        ([{"text": "A row."}], "lambda: rows"),
        ("data/absent.jsonl", "^(?!.*(from_hub|lambda))"),
    ],
)
def test_a_name_or_texts_as_the_source(small, source, remedy):
    with pytest.raises((DataError, ValueError, TypeError), match=remedy):
        PackedDataset(source, small)


def test_berts_tokenizer_with_the_default_objective(corpus, bert):
    with pytest.raises(ValueError, match="objective='mlm'"):
        PackedDataset(corpus, bert)
    assert list(PackedDataset(corpus, bert, objective="mlm"))


def test_repr_shows_the_sources_and_settings(corpus, small):
    chat = Source(list, name="chat", weight=0, processor=Chat(template="{{ messages }}", train="all"))
    dataset = PackedDataset(
        [Source(corpus, name="web", weight=3), Source(lambda: ["a"], weight=1), chat], small, 64, seed=5
    )
    shown = repr(PackedLoader(dataset, 4))
    for part in (
        f"web: {corpus}",
        "5 files",
        "weight 0.75",
        "chat: not read",
        "block_size=64",
        "seed=5",
        "batch_size=4",
    ):
        assert part in shown


def test_locate_takes_a_tensor(corpus, small):
    dataset = PackedDataset(corpus, small, 256, packing="best-fit", extras=["document_ids"])
    ids = next(iter(PackedLoader(dataset, 999)))["document_ids"][:60, ::50]
    ids[0, 0] = -1
    assert dataset.locate(ids) == [[dataset.locate(id) if id >= 0 else None for id in row] for row in ids]
    assert dataset.locate(torch.tensor([ids[1, 0]])) == dataset.locate(int(ids[1, 0]))


def test_the_remedy_for_a_huge_row(tmp_path, texts, small, caplog):
    path = write(tmp_path / "a.jsonl", rows := [*texts[:60], "é long " * 9000])
    list(PackedDataset(path, small, buffer_bytes=20_000))
    most = int(re.search(r"max_characters=(\d+)", caplog.text)[1])
    caplog.clear()

    def loader(source=Source(path, max_characters=most)):  # noqa: B008
        return PackedLoader(PackedDataset(source, small, 64, buffer_bytes=20_000), 16)

    assert trained_texts(Source(path, max_characters=most), small) == [row[:most] for row in rows]
    list(capped := loader())
    assert capped.stats.truncated_documents == sum(len(row) > most for row in rows) and not caplog.text
    assert_resumes(loader, every=5, following=2)
    with pytest.raises(StateError, match="max_characters"):
        loader(path).load_state_dict(capped.state_dict())


@pytest.mark.slow
def test_the_trainer_is_imported_only_when_asked_for():
    assert "False" in run_python("import sys; from streampack import *; print('transformers.trainer' in sys.modules)")
    assert streampack.PackedTrainer.__name__ == "PackedTrainer"


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("Source(..., on_error='skip') skips", "--on-error skip skips"),
        ("raise Source(max_row_bytes=...). Lower block_size.", "raise --max-row-bytes. Lower --block-size."),
        ("Pass text= the right one", "Pass --text the right one"),
        ("pass shuffle=False", "pass --no-shuffle"),
        ("such as separator='[SEP]'", "such as --separator '[SEP]'"),
        ("pass csv_options={'fieldnames': None}", """pass --csv-options '{"fieldnames": null}'"""),
        ("Pass processor=Chat() for those", "Pass --processor chat for those"),
        ("Source(..., join_rows=200), or join_rows=False", "--join-rows 200, or --no-join-rows"),
        ("data/split=train/a.jsonl, line 3", "data/split=train/a.jsonl, line 3"),
        ("Source(..., exclude=['a [1]/*', '-b', \"it's\"])", "--exclude 'a [1]/*' --exclude=-b --exclude 'it'\"'\"'s'"),
        ("csv_options={'fieldnames': ['id', 'text']}", """--csv-options '{"fieldnames": ["id", "text"]}'"""),
        ("Count all of it with full=True.", "Count all of it with --full."),
        ("seed must be a number, not 'seed=1'", "--seed must be a number, not 'seed=1'"),
        ("pass Source.from_hub('a/b').", "pass hf://datasets/a/b."),
        ("the file's columns are: 'block_size'. Pass text=", "the file's columns are: 'block_size'. Pass --text"),
        ("the column holds 'a long text=1 that was cut", "the column holds 'a long text=1 that was cut"),
        ("Pass text= a function that does", "Pass text= a function (in Python) that does"),
        ("needs allow_changes='files'.", "needs allow_changes='files' (in Python)."),
    ],
)
def test_messages_name_flags(message, wanted):
    assert Wording(parse(["inspect", "a", "--tokenizer", "b"]).flags)(message) == wanted


@pytest.mark.parametrize("name", ["a seed=3 b", "block_size", "it's 'a", "pass Source(..., on_error='skip') now"])
def test_names_that_look_like_arguments_stay_as_they_are(tmp_path, small_file, capsys, name):
    path = put(tmp_path / f"in {name} too" / f"my {name} .jsonl", json.dumps({f"{name} ": "a"}))
    assert main(["peek", str(tmp_path), "--tokenizer", small_file]) == 1
    message = capsys.readouterr().err
    assert f"{path}, line 1" in message and repr(f"{name} "[:40]) in message
    assert "Pass --text the right one" in message and "--on-error skip skips" in message


ROWS = [{"id": number, "text": f'A "row" [{number}]: {{'} for number in range(40)]
PAIRS = [{"prompt": row["text"], "completion": " Yes."} for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
MISNAMED = {
    "lines.json": (LINES, [], []),
    "lines.txt": (LINES, [], ["format"]),
    "rows.json": (json.dumps({"tags": ["a"], "my data": ROWS, "n": 40}, indent=1), [], ["field"]),
    "rows.txt": (json.dumps({"data": ROWS}), [], ["format", "field"]),
    "deep.json": (json.dumps({"about": {"n": 1}, "result": {"rows": ROWS}}), [], ["field"]),
    "strings.json": (json.dumps({"data": [row["text"] for row in ROWS]}), [], ["field"]),
    "long.json": (json.dumps({"data": ROWS}), ["--max-row-bytes", "500"], ["field"]),
    "skipped.json": (json.dumps({"data": ROWS}), ["--on-error", "skip"], ["field"]),
    "pairs.json": (json.dumps({"data": PAIRS}), ["--processor", "completion"], ["field"]),
}


@pytest.mark.parametrize("name", MISNAMED)
def test_json_in_another_form_gives_the_clean_files_blocks_or_the_flag_to_paste(tmp_path, small_file, capsys, name):
    def peek(path):
        code = main(["peek", str(path), "--tokenizer", small_file, "--no-shuffle", "--engine", "tokenizers", *flags])
        printed = capsys.readouterr()
        return printed.err if code else re.sub("--- .*(line|row) .* ---", "", printed.out)

    content, flags, remedies = MISNAMED[name]
    clean, path = (
        peek(write_rows(tmp_path / "a.jsonl", PAIRS if "pairs" in name else ROWS)),
        put(tmp_path / name, content),
    )
    for remedy in remedies:
        ((advice, _),) = re.findall(rf"pass (--{remedy} (?!text)('.*?'|[\w.]*\w))", peek(path))
        flags = [*flags, *shlex.split(advice)]
    assert peek(path) == clean and "[39]" in clean


@pytest.mark.parametrize("row", [{"body": "a", "tags": ["b"]}, {"body": [1], "id": 2}])
def test_a_list_inside_each_row_is_not_taken_for_the_rows(tmp_path, small, row):
    with pytest.raises(DataError, match=r"^(?!.*field=)"):
        trained_texts(write_rows(tmp_path / "a.jsonl", [row, row]), small)


def test_a_json_corpus_is_not_just_called_a_bad_recipe(tmp_path, capsys):
    assert main(["inspect", str(put(tmp_path / "a.json", LINES))]) and "pass --tokenizer" in capsys.readouterr().err


def test_with_a_recipe_the_remedy_is_a_key_that_works(tmp_path, small_file, capsys):
    put(tmp_path / "a.jsonl", '{"text": "one"}\n{broken\n')
    recipe = put(tmp_path / "data.yaml", text := f"tokenizer: {small_file}\nsource:\n- data: a.jsonl\n")
    assert main(["peek", str(recipe)]) == 1
    put(recipe, text + "  " + re.search("`(.*?)` in the recipe skips", capsys.readouterr().err)[1])
    assert main(["peek", str(recipe)]) == 0


def test_the_commands_remedy_is_a_flag_that_works_and_its_histogram_fits(tmp_path, texts, small_file, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "one"}\n' * 9 + "{broken\n")
    command = ["peek", str(path), "--tokenizer", small_file]
    assert main(command) == 1
    assert main([*command, *re.search(r"--on-error \w+", capsys.readouterr().err)[0].split()]) == 0
    main(["inspect", write(tmp_path / "b.jsonl", texts), "--tokenizer", small_file])
    bars = [line for line in capsys.readouterr().out.splitlines() if line.endswith("#")]
    assert 70 < max(map(len, bars)) <= 80


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base"])
def test_masked_peek_keeps_words_whole_and_has_a_legend(tmp_path, capsys, name):
    text = "an unbelievably overconfident hippopotamus walked into the room " * 20 + "again"
    main(
        ["peek", write(tmp_path / "a.jsonl", [text]), "--tokenizer", name, "--objective", "mlm", "--block-size", "512"]
    )
    legend, _, shown = capsys.readouterr().out.partition("=== Block")
    words = re.findall(r"\[\[.*? -> (.*?)\]\]", shown)
    assert "what the model sees" in legend and len(words) > 20 and set(words) <= set(text.split())
    assert text in re.sub(r"\[\[.*? -> (.*?)\]\]", r"\1", shown)


@pytest.mark.slow
def test_a_terminal_sees_something_before_torch_is_imported(corpus):
    ours, theirs = pty.openpty()
    program = "import sys; sys.modules['torch'] = None; from streampack.cli import main; main(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, "peek", corpus, "--tokenizer", GPT2], stderr=theirs, cwd=ROOT)
    assert os.read(ours, 7) == b"Loading"
    os.close(ours), os.close(theirs)
