"""Recipes, against the same datasets written in Python; and `inspect` and `peek` on them."""

import csv
import inspect
import json
import re
import shutil
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
import torch
from servers import Server
from support import digests, documents, expected_documents, expected_stream, put, through_json, write, write_files

from streampack import Chat, FillInMiddle, MaskedLM, PackedDataset, PackedLoader, Source, balance
from streampack.cli import main
from streampack.inspection import breakdown, survey

from_config = PackedDataset.from_config
HEAD = "tokenizer: tokenizer.json\nblock_size: 64\nbuffer_bytes: 8e3\n"
SPELLINGS = {
    "yaml": HEAD
    + """
epochs: null
shuffle: yes
objective: {name: mlm, probability: 2e-1}
source:
  - &shared
    data: ./en
    name: en
    on_error: skip
    weight: {0: 0.8, 1e4: .1}
  - <<: *shared
    data: [no/*-000.jsonl, no/part-001.jsonl]
    name: no
    weight: 0.2
    epochs: 1_0
""",
    "toml": """
tokenizer = "tokenizer.json"
block_size = 64
buffer_bytes = 8e3
epochs = "none"
objective = {name = "mlm", probability = 0.2}
[[source]]
data = "en"
name = "en"
weight = {0 = 0.8, 10_000 = 0.1}
[[source]]
data = "no"
name = "no"
weight = 0.2
epochs = 10
""",
    "json": """{"tokenizer": "tokenizer.json", "block_size": 64, "buffer_bytes": 8e3, "epochs": null,
"objective": {"name": "mlm", "probability": 0.2},
"source": [{"data": "en", "name": "en", "weight": {"0": 0.8, "1e4": 0.1}},
           {"data": "no", "name": "no", "weight": 0.2, "epochs": 10}]}""",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, small_file):
    home = tmp_path_factory.mktemp("recipes") / "[a] b"
    write_files(home / "en", documents(150), 3)
    write_files(home / "no", documents(40, 1), 2)
    shutil.copy(small_file, home)
    return home


@pytest.fixture
def recipe(home):
    return lambda text, suffix="yaml": put(home / f"data.{suffix}", text)


@pytest.fixture
def python(home, small_file):
    return lambda sources, **options: PackedDataset(sources, small_file, 64, buffer_bytes=8000, **options)


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        found = capsys.readouterr()
        return found.err if code else json.loads(found.out) if "--json" in arguments else found.out

    return run


def assert_same(dataset, expected):
    one, other = PackedLoader(dataset, 8), PackedLoader(expected, 8)
    assert digests(one, 40) == digests(other, 40) and one.state_dict()["sources"] == other.state_dict()["sources"]
    dataset.load_state_dict(through_json(other.state_dict()))


@pytest.mark.parametrize("form", [*SPELLINGS, "mapping", "omegaconf", "windows"])
def test_every_form_is_the_dataset_that_python_gives(home, recipe, python, form, monkeypatch):
    sources = [Source(home / "en", name="en", weight={0: 0.8, 10_000: 0.1})]
    sources += [Source(home / "no", name="no", weight=0.2, epochs=10)]
    if form in SPELLINGS:
        config = recipe(SPELLINGS[form], form)
    elif form == "windows":
        config = recipe(SPELLINGS["toml"].replace("\n", "\r\n").encode("utf-8-sig"), "TOML")
    else:
        monkeypatch.chdir(home)
        config = json.loads(SPELLINGS["json"])
    if form == "omegaconf":
        config["source"][1]["weight"] = "${rate}"
        config = pytest.importorskip("omegaconf").OmegaConf.create({"rate": 0.2, "data": config}).data
    assert_same(from_config(config), python(sources, epochs=None, objective=MaskedLM(0.2)))


def test_a_list_of_paths_is_one_corpus_and_python_arguments_come_first(home, recipe, python, small, monkeypatch):
    path = recipe("source: [en, ~/no]\ntokenizer: missing\nblock_size: 8\nbuffer_bytes: 8000")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home.parent)
    dataset = from_config(path.relative_to(home.parent), tokenizer=small, block_size=64)
    monkeypatch.chdir("/")
    assert_same(dataset, python([home / "en", home / "no"]))


def test_a_mapping_can_hold_objects(python, small):
    sources = [Source(lambda: documents(30), weight=1), {"data": lambda: documents(9, 1), "weight": 2}]
    config = {"source": sources, "tokenizer": small, "block_size": 64, "buffer_bytes": 8000, "objective": MaskedLM()}
    assert_same(from_config(config), python([sources[0], Source(**sources[1])], objective="mlm"))


def test_every_argument_has_a_key(home, small):
    def defaults(function):
        return {one.name: one.default for one in inspect.signature(function).parameters.values()}

    config = defaults(PackedDataset) | {"source": defaults(Source) | {"data": home / "en"}, "tokenizer": small}
    assert_same(from_config(config), PackedDataset(home / "en", small))


def test_processors_dialects_and_types(home, recipe, python):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    template = "{% for m in messages %}{{ m.role }}{{ mark }}{{ m.content }}<|endoftext|>{% endfor %}"
    write(home / "chat.jsonl", [{"messages": turns}] * 30)
    put(home / "rows.csv", "".join(f'{number};"line {number}\n' for number in range(50)))
    path = recipe(f"""{HEAD}
isolate: mask
mask_dtype: bfloat16
source:
  - data: chat.jsonl
    weight: 1
    processor: {{name: chat, train: all, template: "{template}", template_kwargs: {{mark: 1:30}}}}
  - {{data: rows.csv, weight: 1, text: 007, csv_options: {{delimiter: ;, quoting: QUOTE_NONE, fieldnames: [id, 007]}}}}
  - {{data: en, weight: 1, processor: {{name: fill-in-middle, rate: 1, sentinels: [<mask>, 5, 6]}}}}
""")
    dialect = {"delimiter": ";", "quoting": csv.QUOTE_NONE, "fieldnames": ["id", "007"]}
    chat = Chat(train="all", template=template, template_kwargs={"mark": "1:30"})
    sources = [
        Source(home / "chat.jsonl", weight=1, processor=chat),
        Source(home / "rows.csv", weight=1, text="007", csv_options=dialect),
        Source(home / "en", weight=1, processor=FillInMiddle(1, sentinels=["<mask>", 5, 6])),
    ]
    assert next(iter(from_config(path)))["attention_mask"].dtype == torch.bfloat16
    assert_same(from_config(path), python(sources, isolate="mask", mask_dtype=torch.bfloat16))


def test_a_hub_source_at_a_commit_that_looks_like_a_number(tmp_path, recipe, python):
    old = "1234567e89" + "0" * 30
    folder = write_files(tmp_path / old, documents(40), 2)
    write_files(tmp_path / ("f" * 40), documents(9), 1)
    with Server(tmp_path) as hub:
        hub.commits = [old, "f" * 40]
        options = f"name: web, storage_options: {{endpoint: '{hub.url}'}}"
        dataset = from_config(recipe(f"{HEAD}source: {{from_hub: {{name: org/data, revision: {old}}}, {options}}}"))
        assert digests(dataset) == digests(python(folder)) and list(dataset.estimate().sources) == ["web"]
        assert from_config(recipe(f"{HEAD}source: {{from_hub: org/data, {options}}}")).estimate().documents == 9


def test_balance_of_all_sources_and_of_some(home, recipe, python, small):
    pair = [Source(home / "en"), Source(home / "no")]
    assert_same(from_config(recipe(f"{HEAD}source: [en, no]\nbalance: {{}}")), python(balance(pair, small)))
    other = write(home / "other.jsonl", documents(20, 5))
    group = "{sources: [en, no], tokens: 3e4, max_epochs: 1, weight: 0.4}"
    path = recipe(f"{HEAD}source:\n- balance: {group}\n- {{data: other.jsonl, weight: 0.6}}")
    sources = [*balance(pair, small, tokens=30_000, max_epochs=1, weight=0.4), Source(other, weight=0.6)]
    assert_same(from_config(path), python(sources))


@pytest.mark.parametrize(("text", "validation"), [("1e-1", 0.1), ("{en: 2e3, no: 0.2}", {"en": 2000, "no": 0.2})])
def test_a_split(home, recipe, python, text, validation):
    listed = "source: [{data: en, name: en, weight: 1}, {data: no, name: no, weight: 0}]"
    dataset = from_config(recipe(f"{HEAD}{listed}\nvalidation: {text}"))
    sources = [Source(home / "en", name="en", weight=1), Source(home / "no", name="no", weight=0)]
    train, held_out = python(sources).split(validation=validation)
    assert digests(dataset.held_out()) == (expected := digests(held_out))
    assert_same(dataset, train)
    assert digests(dataset.held_out()) == expected
    with pytest.raises(ValueError, match="the key 'validation'"):
        held_out.held_out()


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sources: en", "line 4, at sources: there is no key 'sources'. Did you mean 'source'?"),
        (
            "source:\n- data: en\n  weight: 1\n- data: no\n  wieght: 1",
            "line 8, at source[1].wieght: there is no key 'wieght'. Did you mean 'weight'?",
        ),
        (
            "source: en\nobjective: {name: mlm, probabilty: 1}",
            "at objective.probabilty: there is no key 'probabilty'. Did you mean 'probability'?",
        ),
        (
            "source: {data: en, processor: Chatt}",
            "at source.processor: there is no processor 'Chatt'. Did you mean 'chat'?",
        ),
        (
            "source: {from_hub: {name: a/b, confg: c}}",
            "at source.from_hub.confg: there is no key 'confg'. Did you mean 'config'?",
        ),
        ("source: en\nbalance: {alpa: 1}", "at balance.alpa: there is no key 'alpa'. Did you mean 'alpha'?"),
        ("source: en\n_target_: os.system", "no key '_target_'. The choices here are source, tokenizer"),
        ("source: en\nobjective: os.system", "no objective 'os.system'"),
        ("seed: 1", "the key 'source' is missing"),
        ("source: {name: en}", "one of the keys 'data'"),
        ("source:\n", "at source: expected text"),
        ("source: {data: en, on_error: ignore}", "line 4, at source: on_error must be one of"),
        ("source: en\nseed: 010", "line 5, at seed: expected a whole number, not '010'"),
        ("source: en\nepochs: 1.5", "expected a whole number"),
        ("source: en\nshuffle: 'fals'", "expected true or false"),
        ("source: {data: en, weight: '0,5'}", "expected a number or a mapping"),
        ("source: en\nseparator: no", "Write false, or 'no' in quotes"),
        ("source: {data: en, storage_options: {anon: off}}", "Write false, or 'off' in quotes"),
        ("source: en\nblock_size: 9", "line 5: the key 'block_size' is there twice"),
        ("source: {data: en, weight: {0: 1, 1e3: 2, 1000: 3}}", "the key 1000 is there twice"),
        ("source: [{data: en, weight: 1}, no]", "at source[1]: each source of a mixture needs a weight"),
        ("source: [{data: en, weight: 1}, no]\nbalance: {}", "at source[0]: balance would replace this weight"),
        ("source: [en, no]\nbalance:", "at balance: expected keys such as 'alpha'"),
        ("source: en\nvalidation:", "at validation: expected a number"),
        ("source: {data: en, filters: [[id, !=, 3]]}", "Put quotes around"),
        ("source: {data: en, filters: [[id, =>, 3]]}", "line 4, at source: "),
        ("source: {data: en, by: {colum: id}}", "at source.by.colum: there is no key 'colum'. Did you mean 'column'?"),
        ("source: {data: en, by: {column: id, values: [1, 2]}}", "needs a weight"),
        ("source: {data: en, by: {column: id, values: [1, 2], weights: [1]}}", "an entry for each of the 2 values"),
        ("source: {data: en, by: {column: id, weights: {1: 1}}}\nbalance: {}", "balance would replace this weight"),
        ("source: *.jsonl", "Put quotes around"),
        ("source:\n\t- en", "Use plain spaces"),
        ("source: en\n---\nsource: no", "line 5: expected a single document"),
        ("source: &a [*a]", "an alias inside the value that it names"),
        (BOMB, "the aliases stand for more than"),
        ("source: 'reference://'", "takes no reference:// address"),
        ("source: 'simplecache::file://en'", "takes no simplecache:// address"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_get_their_place(recipe, text, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        from_config(path := recipe(HEAD + text))
    assert str(caught.value).startswith(str(path))


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("json", '{"seed": 1, "seed": 2}', "the key 'seed' is there twice"),
        ("json", '{"seed": 1,}', "line 1 column"),
        ("json", '{"source": {"data": "en", "name": false}, "tokenizer": "tokenizer.json"}', "Put it in quotes"),
        ("toml", "seed = 1\nseed = 2\n", "line 2"),
        ("yaml", "", "expected keys such as 'source'"),
        ("yaml", "source: café".encode("cp1252"), "Save the file as UTF-8"),
        ("py", "", "must end in .yaml"),
    ],
)
def test_broken_files(recipe, suffix, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_config(recipe(text, suffix))


def test_no_code_runs(home, recipe, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    with pytest.raises(ValueError, match="takes no tag such as !!python/object/apply"):
        from_config(recipe(f"{HEAD}source: !!python/object/apply:os.mkdir ['{mark}']"))
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir('{mark}') }}}}"
    write(
        home / "talk.jsonl", [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    )
    with pytest.raises(Exception, match="unsafe"):
        list(from_config(recipe(f'{HEAD}source: talk.jsonl\nprocessor: {{name: chat, template: "{template}"}}')))
    put(tmp_path / "own" / "code.py", f"import os\nos.mkdir({str(mark)!r})")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["code.Own", None]}}
    put(tmp_path / "own" / "tokenizer_config.json", json.dumps(settings))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(ValueError, match="pass tokenizer= to from_config"):
        from_config(recipe(f"source: en\ntokenizer: {tmp_path / 'own'}"))
    assert not mark.exists()


@pytest.mark.parametrize("suffix", SPELLINGS)
def test_inspect_shows_each_sources_tokens_share_and_repeats(recipe, run, small, suffix):
    report = run("inspect", recipe(SPELLINGS[suffix], suffix), "--json", "--tokens", 40_000, "--objective", "clm")
    for name, texts, read in (("en", documents(150), 18_000), ("no", documents(40, 1), 22_000)):
        own, tokens = report["sources"][name], sum(map(len, expected_documents(small, texts)))
        assert (own["tokens"], own["share"], own["repeats"]) == pytest.approx((tokens, read / 40_000, read / tokens))


def test_inspect_knows_the_split_the_runs_length_and_each_sources_on_error(home, recipe, run):
    put(home / "bad.jsonl", '{"text": "one"}\n{oh\n{"text": "two"}\n{"text": "three"}\n')
    text = HEAD + "source: [en, {data: no, weight: 0}, {data: bad.jsonl, on_error: skip}]\nvalidation: 0.1\n"
    shown = run("inspect", recipe(text + "balance: {tokens: 2e4, max_epochs: 2}"))
    assert "in a run of 20,000 tokens" in shown and "weight of 0: source1" in shown and "Held out" in shown
    run("inspect", recipe(HEAD + "source: bad.jsonl"), code=1)
    assert "line 4, at sourc:" in run("inspect", recipe(HEAD + "sourc: en"), code=1)
    with pytest.raises(SystemExit):
        run("inspect", recipe(HEAD + "source: en"), "--text", "body")


def test_peek_shows_the_steps_of_the_recipes_run(recipe, run, small, tmp_path):
    path = recipe(HEAD + "source: [en, no]\nbalance: {}\nvalidation: 0.1\nisolate: flash")
    loader = PackedLoader(from_config(path, isolate=None), 1)
    texts = [small.decode(next(loader)["input_ids"][0]) for _ in range(3)]
    state = put(tmp_path / "state.json", json.dumps(loader.state_dict()))
    texts.append(small.decode(next(loader)["input_ids"][0]))
    for step, flags in ((0, []), (3, ["--state", state]), (1, ["--state", state, "--step", 2])):
        shown = run("peek", path, "--batch-size", 1, *flags)
        assert "".join(re.sub(r"(?m)^(---|===) .* (---|===)$", "", shown).split()) == "".join(texts[step].split())


def rows_with_columns(count):
    """Sorted by language, and the languages differ in their tokens for a byte."""
    rows = []
    for number, text in enumerate(documents(count, lines=3)):
        language = ["en", "no", "zh"][(number > count // 2) + (number > count * 0.8)]
        row = {"text": text if language != "zh" else "中文很长。" * (12 + number % 5), "language": language}
        rows.append(row | {"score": None if number % 9 == 0 else number % 4, "rating": number * 37 % 1009 / 200})
    return rows


def tokens_by(rows, tokenizer, value_of):
    found = Counter()
    for row, ids in zip(rows, expected_documents(tokenizer, [row["text"] for row in rows]), strict=True):
        found[value_of(row)] += len(ids)
    return found


@pytest.fixture
def by(run, small_file):
    def by(path, column, *flags):
        return run("inspect", path, "--tokenizer", small_file, "--json", "--by", column, *flags)["by"]["sources"][
            "source0"
        ]

    return by


@pytest.mark.parametrize("suffix", ["jsonl.gz", "json", "parquet", "arrow", "csv"])
def test_tokens_by_value_and_by_range(tmp_path, by, small, suffix):
    path = write_files(tmp_path, rows := rows_with_columns(200), 2, suffix)
    scores = {entry["value"] and int(entry["value"]): entry["tokens"] for entry in by(path, "score")}
    assert scores == tokens_by(rows, small, lambda row: row["score"]) and list(scores) == [0, 1, 2, 3, None]
    ranges, ratings = by(path, "rating"), tokens_by(rows, small, lambda row: row["rating"])
    assert 15 < len(ranges) <= 20 and all(len(str(entry["from"])) <= 4 for entry in ranges)
    for entry in ranges:
        kept = sum(tokens for rating, tokens in ratings.items() if rating >= entry["from"])
        assert entry["share_at_least"] == pytest.approx(kept / ratings.total())


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tokens_by_value_from_a_sample(tmp_path, by, small, suffix, monkeypatch):
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    monkeypatch.setattr(survey, "_MOST_SEGMENTS", 40)
    monkeypatch.setattr(survey, "_READ_BYTES", 1)
    path = write_files(tmp_path, rows := rows_with_columns(1200), 80, suffix)
    expected = tokens_by(rows, small, lambda row: row["language"])
    found = {entry["value"]: entry["share"] for entry in by(path, "language")}
    assert found == pytest.approx({name: tokens / expected.total() for name, tokens in expected.items()}, abs=0.05)


def test_a_sample_goes_through_a_long_sorted_file(tmp_path, by, small, monkeypatch):
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    monkeypatch.setattr(breakdown, "_SAMPLE_BYTES", 100_000)
    path = write(tmp_path / "a.jsonl.gz", rows := rows_with_columns(4000))
    expected = tokens_by(rows, small, lambda row: row["language"])
    found = {entry["value"]: entry["share"] for entry in by(path, "language")}
    assert found == pytest.approx({name: tokens / expected.total() for name, tokens in expected.items()}, abs=0.06)


def test_filters_and_values_of_a_column(home, recipe, python, run, small):
    rows = [row | {"day": date(2024, 1, 1) + timedelta(at)} for at, row in enumerate(rows_with_columns(200))]
    data, kept = write(home / "rows.parquet", rows), [row for row in rows if (row["score"] or 0) >= 2]
    text = "filters:\n  - [[language, in, [no, zh]], [day, <, 2024-06-01]]\n  - [[len(text), '>', 5e2]]"
    filters = [[("language", "in", ["no", "zh"]), ("day", "<", date(2024, 6, 1))], [("len(text)", ">", 500)]]
    path = recipe(f"{HEAD}source:\n  data: rows.parquet\n  {text}")
    assert_same(from_config(path), python(Source(data, filters=filters)))
    config = json.loads(SPELLINGS["json"]) | {"objective": "clm", "epochs": 1}
    config["source"] = {"data": data, "by": {"column": "score", "values": [2, 3], "weights": [1, 4], "epochs": [1, 2]}}
    sources = Source(data).by("score", {2: 1, 3: 4}, epochs={2: 1, 3: 2})
    assert_same(from_config(recipe(json.dumps(config), "json")), python(sources))
    head = HEAD + "source: {data: rows.parquet, name: w, filters: [[score, '>=', 2]], by: {column: language, "
    source = Source(data, name="w", filters=[("score", ">=", 2)])
    sources = source.by("language", {"en": 1, "no": {0: 1, 1000: 3}})
    assert_same(from_config(recipe(head + "weights: {en: 1, no: {0: 1, 1e3: 3}}}}")), python(sources))
    path, tokens = (
        recipe(head + "values: [en, no]}}\nbalance: {alpha: 1}"),
        tokens_by(kept, small, lambda row: row["language"]),
    )
    report = run("inspect", path, "--json", "--by", "len(text)")
    own, norwegian = report["sources"]["w/no"], [row for row in kept if row["language"] == "no"]
    assert own["weight"] == pytest.approx(tokens["no"] / (tokens["en"] + tokens["no"]), rel=1e-5)
    assert (own["tokens"], own["filtered_rows"]) == (tokens["no"], len(rows) - len(norwegian))
    lengths = {entry["value"]: entry["tokens"] for entry in report["by"]["sources"]["w/no"]}
    assert lengths == tokens_by(norwegian, small, lambda row: len(row["text"]))
    assert f"{own['filtered_rows']}, which leaves {len(norwegian)} documents: w/no" in run("inspect", path)


def test_token_files_beside_text(home, recipe, python, run, small):
    ids = expected_stream(small, documents(50, 3))
    np.array(ids, np.uint16).tofile(home / "ready.bin")
    path = recipe(HEAD + "source: [{data: ready.bin, dtype: uint16}, no]\nbalance: {alpha: 1}")
    sources = [Source(home / "ready.bin", dtype="uint16"), Source(home / "no")]
    assert_same(from_config(path), python(balance(sources, small, alpha=1)))
    report, others = run("inspect", path, "--json", "--by", "id"), len(expected_stream(small, documents(40, 1)))
    assert report["sources"]["source0"]["weight"] == pytest.approx(len(ids) / (len(ids) + others), rel=1e-5)
    assert list(report["by"]["sources"]) == ["source1"] and "ready.bin" in run("peek", path, "--batch-size", 9)


def test_nested_columns_dates_and_very_many_values(tmp_path, by, small, monkeypatch):
    rows = [
        row | {"meta": {"day": date(2024, 1, 1) + timedelta(number), "id": f"page {number}", "p": 1 / (number + 3)}}
        for number, row in enumerate(rows_with_columns(100))
    ]
    path = write(tmp_path / "a.parquet", rows)
    for column, most in (("day", 1000), ("p", 10)):
        monkeypatch.setattr(breakdown, "_MOST_COUNTED", most)
        entry = by(path, f"meta.{column}")[7]
        start = date.fromisoformat(entry["from"]) if column == "day" else entry["from"]
        kept = tokens_by(rows, small, lambda row, column=column, start=start: row["meta"][column] >= start)
        assert entry["share_at_least"] == pytest.approx(kept[True] / kept.total())
    entries = by(path, "meta.id")
    assert len(entries) == 12 and entries[-1]["others"] and sum(one["share"] for one in entries) == pytest.approx(1)


def test_values_are_shown_as_text_and_a_wrong_column_gets_the_right_ones(tmp_path, recipe, run):
    values = ["\x1b[2J", "[bold]a[/bold] :smile:", "a\nb\u202e", "007", 7, "null", None, ["a"], "seed=1"]
    path = put(
        tmp_path / "a.jsonl", "".join(json.dumps({"text": f"{n}", "kind": one}) + "\n" for n, one in enumerate(values))
    )
    path = recipe(f"{HEAD}source: [{{data: en, weight: 1}}, {{data: '{path}', weight: 1}}]")
    shown = run("inspect", path, "--by", "kind")
    for label in (
        r"'\x1b[2J'",
        "'[bold]a[/bold] :smile:'",
        r"'a\nb\u202e'",
        "'007'",
        "7",
        "'null'",
        "no value",
        "'seed=1'",
    ):
        assert f"  {label}\n" in shown
    assert "\x1b" not in shown and "Tokens of source0" not in shown
    assert "Its columns are: 'id', 'text'" in run("inspect", path, "--by", "knd", code=1)


def test_the_recipe_in_the_docs(tmp_path, run, small_file):
    (text,) = re.findall(r"^```yaml\n(.*?)^```", inspect.getdoc(PackedDataset.from_config), re.DOTALL | re.M)
    for seed, folder in enumerate(["web", "wiki", "code"]):
        rows = [
            {"text": one, "content": one, "int_score": at % 5, "language": ["en", "no", "sw"][at % 3]}
            for at, one in enumerate(documents(60, seed))
        ]
        write(tmp_path / folder / "a.jsonl", rows)
    report = run("inspect", put(tmp_path / "data.yaml", text), "--tokenizer", small_file, "--json")
    assert list(report["sources"]) == ["web", "wiki/en", "wiki/no", "wiki/sw", "code"]
    assert (report["sources"]["web"]["share"], report["files"]) == (pytest.approx(0.7), 3)
