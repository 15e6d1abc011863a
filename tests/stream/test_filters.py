"""`Source(filters=...)` and `Source.by`, against conditions that are written out in Python."""

import json
import logging
import random
import sys
import weakref
from collections import Counter
from datetime import date, datetime, timedelta, timezone
from itertools import count, islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import unique
from servers import Server
from support import assert_resumes, digests, run_python, through_json, write, write_rows
from unique import times, words_in, words_of

from streampack import DataError, PackedLoader, Source, StateError
from streampack.corpus import corpus as corpus_module
from streampack.storage.base import File

VOCABULARY = 4000
LANGUAGES = ["en", "de", "sw", "fr"]
FORMATS = ["jsonl", "jsonl.zst", "json", "csv", "tsv", "parquet", "arrow", "feather"]
GOOD = [("score", ">=", 3)]


def make_rows(number=600, seed=0):
    rng, ids = random.Random(seed), count(5)
    return [
        {
            "id": f"doc-{row}",
            "text": " ".join(f"w{id}" for id in islice(ids, rng.choice([1, 2, 4, 12]))),
            "score": rng.choice([0, 1, 2, 3, 4, 10, None]),
            "share": rng.choice([0.25, 0.5, 1.0, None]),
            "language": rng.choice([*LANGUAGES, "en", None]),
            "checked": rng.choice([True, False, None]),
        }
        for row in range(number)
    ]


ROWS = make_rows()


def words(rows=ROWS, keeps=lambda row: True):
    return words_in(row["text"] for row in rows if keeps(row))


def is_good(row):
    return row["score"] in (3, 4, 10)


def dataset(source, **options):
    return unique.dataset(source, vocabulary=VOCABULARY, **options)


def loader(source, state=None, **options):
    """Without stand-in blocks, which would repeat words."""
    made = PackedLoader(dataset(source, **options), 4, threads=1).with_guarded_loss()
    if state is not None:
        made.load_state_dict(through_json(state))
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Uneven files in five formats."""
    folder, edges = tmp_path_factory.mktemp("rows"), [0, 200, 240, 450, 520, 600]
    for number, suffix in enumerate(["jsonl", "jsonl.gz", "parquet", "csv", "arrow"]):
        write(folder / f"{number}.{suffix}", ROWS[edges[number] : edges[number + 1]])
    return str(folder)


CASES = [
    (GOOD, is_good),
    ([("score", "!=", 3), ("share", "<", 0.75)], lambda r: r["score"] not in (3, None) and r["share"] in (0.25, 0.5)),
    ([("language", "not in", {"en", "de"})], lambda r: r["language"] in ("sw", "fr")),
    (
        [[("checked", "=", True), ("score", "in", np.array([0, 10]))], [("len(text)", ">", 30)], [("share", "==", 1)]],
        lambda r: (r["checked"] and r["score"] in (0, 10)) or len(r["text"]) > 30 or r["share"] == 1,
    ),
]


@pytest.mark.parametrize("kind", [*FORMATS, "Dataset", "iterable", "function"])
def test_every_format_keeps_the_same_rows_and_counts_the_others(tmp_path, kind):
    rows = ROWS[:200]
    objects = {
        "Dataset": lambda: datasets.Dataset.from_list(rows),
        "iterable": lambda: datasets.Dataset.from_list(rows).to_iterable_dataset(3),
        "function": lambda: rows.copy,
    }
    data = objects[kind]() if kind in objects else write(tmp_path / f"a.{kind}", rows)
    for filters, keeps in CASES:
        made = loader(Source(data, name="web", filters=filters), lanes=2)
        left_out = sum(not keeps(row) for row in rows)
        assert words_of(made) == words(rows, keeps)
        assert made.stats.filtered_rows == made.stats.sources["web"].filtered_rows == left_out
        assert made.stats.skipped_rows == 0
    found = made.dataset.estimate()
    assert (found.documents, found.sources["web"].filtered_rows) == (len(rows) - left_out, left_out)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "Dataset"])
def test_nested_fields_lists_and_dates(tmp_path, kind):
    start = datetime(2024, 1, 1, tzinfo=timezone.utc)
    rows = [
        {
            "text": row["text"],
            "meta": {"score": row["score"], "tags": ["a"] * (at % 4)} if at % 5 else None,
            "day": (start + timedelta(at)).isoformat() if kind == "jsonl" else start + timedelta(at),
            "odd": float("nan") if at % 2 else 0.5,
        }
        for at, row in enumerate(ROWS[:120])
    ]
    data = datasets.Dataset.from_list(rows) if kind == "Dataset" else write(tmp_path / f"a.{kind}", rows)
    filters = [("meta.score", ">=", 3), ("len(meta.tags)", "<", 3), ("day", ">=", date(2024, 1, 21)), ("odd", "!=", 1)]
    kept = [row for at, row in enumerate(ROWS[:120]) if at % 5 and is_good(row) and at % 2 == 0 and at >= 20]
    first, state = unique.begun(Source(data, filters=filters), 1, vocabulary=VOCABULARY, batch_size=1)
    assert first + words_of(loader(Source(data, filters=filters), state)) == words(kept)


def test_a_key_that_a_row_lacks_is_a_null_and_bad_lines_are_still_reported(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{key: row[key] for key in row if row[key] is not None} for row in ROWS])
    assert words_of(loader(Source(path, filters=GOOD))) == words(keeps=is_good)
    path.write_bytes(path.read_bytes() + b'\n{"text": \n{"score": "high", "text": "w3999"}\n')
    with pytest.raises(DataError, match="not valid JSON"):
        list(loader(Source(path, filters=GOOD), shuffle=False))
    made = loader(Source(path, filters=GOOD, on_error="skip"))
    assert words_of(made) == words(keeps=is_good) and made.stats.bad_rows == 2


@pytest.mark.parametrize(
    "options", [{"text": lambda row: row["text"]}, {"processor": lambda row, _: [(row["text"], 1)]}]
)
def test_functions_see_only_the_rows_that_are_kept(folder, options):
    assert words_of(loader(Source(folder, filters=GOOD, **options))) == words(keeps=is_good)


def test_resume_peek_and_locate(folder):
    source = Source(folder, filters=GOOD)
    assert_resumes(lambda: loader(source, lanes=3), every=5, following=4)
    made = loader(source, extras=["document_ids"])
    batch = list(islice(made, 9))[-1]
    step = made.dataset.peek(made.state_dict(), 9, 4)
    assert step.batch["input_ids"].equal(batch["input_ids"])
    firsts = {"0.jsonl": 0, "1.jsonl.gz": 200, "2.parquet": 240, "3.csv": 449, "4.arrow": 520}
    for ids, places in zip(batch["input_ids"].tolist(), step.locate(batch["document_ids"]), strict=True):
        for id, place in zip(ids, places, strict=True):
            assert id < 5 or f"w{id}" in ROWS[firsts[place.file.rpartition("/")[2]] + place.row]["text"].split()


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("statistics", [True, False])
def test_parquet_reads_a_tenth_of_a_sorted_file(tmp_path, monkeypatch, statistics, is_remote):
    rng = random.Random(0)
    texts = [f"w{5 + row} {rng.randbytes(1000).hex()}" for row in range(2000)]
    table = pa.table({"text": texts, "score": [row // 20 for row in range(2000)]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=50, write_statistics=statistics)
    reads, read = [], File.read
    with Server(tmp_path) as server:
        made = loader(Source(f"{server.url}/a.parquet" if is_remote else path, filters=[("score", ">=", 90)]))
        monkeypatch.setattr(File, "read", lambda file, start, end: reads.append(end - start) or read(file, start, end))
        assert words_of(made) == Counter(range(1805, 2005))
    assert made.stats.filtered_rows == 1800
    assert sum(reads) < 0.16 * path.stat().st_size and (len(reads) < 25) == statistics


def test_statistics_never_skip_a_row_that_matches(tmp_path):
    rows = sorted(ROWS[:150], key=lambda row: (row["score"] is None, row["score"], row["language"] or ""))
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=6)
    for sign, value in [("<", 2), ("<=", 2), (">", 2), (">=", 2), ("==", 2), ("!=", 2), ("in", [1, 2.5, 10])]:
        kept = pq.read_table(path, filters=[("score", sign, value)]).to_pylist()
        assert words_of(loader(Source(path, filters=[("score", sign, value)]))) == words(kept), sign
    source = Source(path, filters=[("score", "not in", [0, 1, 2])])
    assert words_of(loader(source)) == words(rows, is_good)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow", "Dataset"])
def test_mistakes_stop_the_run_with_what_exists(tmp_path, kind):
    data = datasets.Dataset.from_list(ROWS[:90]) if kind == "Dataset" else write(tmp_path / f"a.{kind}", ROWS[:90])
    for filters, message in [
        ([[("scor", ">", 1)], GOOD], "no column 'scor'; the columns are: 'id', 'text', 'score'.* filters="),
        ([("score", ">=", "3")], "compares with a string, but the column holds .*a number"),
        ([("language", "==", 3)], "compares with a number, but the column holds '..', which is a string"),
        ([("language", "==", "english")], "keeps no text .* language has the values 'en', '..', '..', '..'"),
        ([("len(text)", ">", 900), ("score", ">", 0)], "keeps no text .* score has the values"),
    ]:
        with pytest.raises(DataError, match=message):
            list(loader(Source(data, filters=filters), epochs=None))
    with pytest.raises(DataError, match="keeps no text"):
        dataset(Source(data, filters=filters)).estimate()


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (("score", ">", 1), "must be a list of"),
        ("score > 1", "must be a list of"),
        ([("score", ">")], "no such condition"),
        ([GOOD, []], "must be a list of"),
        ([("score", "=>", 1)], "operator"),
        ([("score", "==", [1, 2])], "use 'in'"),
        ([("language", "in", "en")], "a list or a set"),
        ([("score", "!=", None)], "a null never matches"),
        ([("score", "in", [1, "2"])], "not int and str"),
        ([("score", "in", [[1], [2]])], "not list"),
        ([("len(text)", ">", "9")], "must be numbers"),
    ],
)
def test_filters_of_the_wrong_form_are_refused_at_once(filters, message):
    with pytest.raises(ValueError, match=message):
        Source("a", filters=filters)


def test_a_file_without_columns_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5, 500, dtype=np.uint16))
    for path in (write(tmp_path / "a.txt", ["w5", "w6"]), tmp_path / "a.npy"):
        with pytest.raises(DataError, match="has no columns"):
            list(loader(Source(path, filters=GOOD)))


def test_a_long_search_is_logged_and_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(corpus_module, "_MANY_FILTERED", 100)
    activities = []
    monkeypatch.setattr(corpus_module, "report", activities.append)
    source = Source(write(tmp_path / "a.parquet", ROWS), filters=[("id", "==", "doc-599")], special_tokens="text")
    with caplog.at_level(logging.WARNING):
        assert words_of(loader(source, shuffle=False)) == words(ROWS[-1:])
    assert "has kept none of the first 100 rows" in caplog.text and "'doc-0'" in caplog.text
    assert any("has left out the last 528 rows" in activity for activity in activities)


def assert_changes_cleanly(before, after, old, new):
    """`old` and `new` are the words that each filter keeps."""
    assert before and after and not before - old and not after - new
    assert not before & after and not (old & new) - (before + after)


@pytest.mark.parametrize(("steps", "lanes", "packing"), [(1, 1, "concat"), (9, 3, "best-fit")])
def test_a_changed_filter_acts_at_once_and_loses_and_repeats_nothing(folder, steps, lanes, packing):
    options = {"lanes": lanes, "packing": packing, "vocabulary": VOCABULARY}
    cases = [(None, lambda row: True), *CASES]
    for (old, kept), (new, keeps) in zip(cases, [*cases[1:], cases[0]], strict=True):
        before, state = unique.begun(Source(folder, filters=old), steps, **options)
        with pytest.raises(StateError, match=r"filters \(were .*allow_changes=\['filters'\]"):
            loader(Source(folder, filters=new), state, packing=packing)
        changed = loader(Source(folder, filters=new), state, packing=packing, allow_changes="filters")
        after, later = words_of(islice(changed, 2)), changed.state_dict()
        rest = list(loader(Source(folder, filters=new), later, packing=packing))
        assert digests(rest) == digests(changed) and changed.stats.repeated_tokens == 0
        assert_changes_cleanly(before, after + words_of(rest), words(keeps=kept), words(keeps=keeps))


def test_a_long_list_takes_no_room_and_a_change_of_it_needs_the_old_one(folder):
    def leaked(step):
        return [("id", "not in", {f"doc-{row}" for row in range(0, 30_000, step)})]

    def clean(step):
        return words(row for at, row in enumerate(ROWS) if at % step)

    options = {"vocabulary": VOCABULARY, "lanes": 2}
    before, state = unique.begun(Source(folder, filters=leaked(3)), 9, **options)
    assert len(json.dumps(state)) - len(json.dumps(unique.begun(folder, 9, **options)[1])) < 300
    same = [("id", "not in", [f"doc-{row}" for row in reversed(range(0, 30_000, 3))] * 2)]
    assert before + words_of(loader(Source(folder, filters=same), state)) == clean(3)
    narrower = loader(Source(folder, filters=leaked(3) + GOOD), state, allow_changes=True)
    assert_changes_cleanly(before, words_of(narrower), clean(3), clean(3) & words(keeps=is_good))
    with pytest.raises(StateError, match="earlier_filters="):
        loader(Source(folder, filters=leaked(5)), state, allow_changes=True)
    changed = loader(Source(folder, filters=leaked(5), earlier_filters=leaked(3)), state, allow_changes="filters")
    after = words_of(islice(changed, 2))
    after += words_of(loader(Source(folder, filters=leaked(5)), changed.state_dict()))
    assert_changes_cleanly(before, after, clean(3), clean(5))


def test_the_digest_of_a_set_is_the_same_in_every_process():
    program = """
from streampack.formats.filters import Filter
print(Filter.of([("id", "in", {str(n) for n in range(5000)}), ("id", "in", set("abcdefg"))]).saved)
"""
    one, other = (run_python(program, env={"PYTHONHASHSEED": seed}) for seed in (1, 2))
    assert one == other and "digest" in one


def test_a_filter_moves_no_row_across_a_split(folder):
    train, held_out = (words_of(PackedLoader(side, 4)) for side in dataset(folder).split(validation=0.2))
    assert held_out and train + held_out == words()
    only_trained = [("id", "in", [row["id"] for row in ROWS if not words([row]) & held_out])]
    sides, kept = dataset(Source(folder, filters=GOOD)).split(validation=0.2), words(keeps=is_good)
    assert [words_of(PackedLoader(side, 4)) for side in sides] == [train & kept, held_out & kept]
    # Except one, where the source would otherwise hold out nothing.
    rest, one = (
        words_of(PackedLoader(side, 4)) for side in dataset(Source(folder, filters=only_trained)).split(validation=0.2)
    )
    assert rest + one == train and one in [words([row]) for row in ROWS]


def test_a_run_keeps_its_held_out_rows_when_its_filter_changes(folder):
    train, held_out = dataset(Source(folder, filters=GOOD)).split(validation=200)
    measured, first = words_of(PackedLoader(held_out, 4)), PackedLoader(train, 4)
    before = words_of(islice(first, 5))
    train, held_out = dataset(folder, allow_changes="filters").split(validation=200)
    train.load_state_dict(through_json(first.state_dict()))
    # A last batch of one token would otherwise get a block again.
    after, now_measured = (words_of(PackedLoader(side, 4).with_guarded_loss()) for side in (train, held_out))
    assert now_measured & words(keeps=is_good) == measured and not now_measured & (before + after)
    assert_changes_cleanly(before, after, words(keeps=is_good) - measured, words())


def language(value, keeps=lambda row: True):
    return words(keeps=lambda row: row["language"] == value and keeps(row))


def test_by_gives_each_value_its_name_its_counts_and_its_epochs(folder):
    wiki = Source(folder, name="wiki", filters=[GOOD, [("score", "==", 0)]], epochs=1)
    made = loader(wiki.by("language", {"en": 2, "de": 1, "sw": 1}, epochs={"de": 3}), epochs=None, lanes=2)
    kept = {value: language(value, lambda row: row["score"] in (0, 3, 4, 10)) for value in LANGUAGES}
    assert words_of(made) == kept["en"] + times(kept["de"], 3) + kept["sw"]
    found = made.dataset.estimate().sources
    for value, epochs in {"en": 1, "de": 3, "sw": 1}.items():
        counts, own = made.stats.sources[f"wiki/{value}"], found[f"wiki/{value}"]
        assert counts.documents == own.documents * epochs and counts.tokens == own.tokens * epochs
        assert counts.filtered_rows == own.filtered_rows * epochs == len(ROWS) * epochs - counts.documents


def test_by_follows_the_weights_and_resumes(folder):
    sources = Source(folder).by("score", {0: 0.1, 4: 0.3, 10: 0.6})
    assert_resumes(lambda: loader(sources, epochs=None), every=9, following=4, limit=30)
    made = loader(sources, epochs=None)
    digests(made, 150)
    shares = {name: own.tokens / made.stats.tokens for name, own in made.stats.sources.items()}
    assert shares == pytest.approx({"score/0": 0.1, "score/4": 0.3, "score/10": 0.6}, abs=0.02)


@pytest.mark.parametrize("validation", [0.2, 120, {"wiki/en": 0.1, "wiki/de": 0.5}])
def test_values_do_not_hold_out_each_others_rows(folder, validation):
    sides = dataset(Source(folder, name="wiki").by("language", {"en": 1, "de": 1})).split(validation=validation)
    train, held_out = (words_of(made := PackedLoader(side, 4)) for side in sides)
    assert train + held_out == language("en") + language("de")
    assert held_out & language("en") and held_out & language("de") and made.stats.held_out_copies == 0


def test_values_can_leave_and_join_and_move_in_the_list(folder):
    wiki = Source(folder, name="wiki")
    before, state = unique.begun(wiki.by("language", {"en": 1, "de": 1}), 6, vocabulary=VOCABULARY)
    changed = loader(wiki.by("language", {"fr": 1, "en": 2}), state, allow_changes="sources")
    assert before + words_of(changed) == language("en") + language("fr") + (before & language("de"))
    assert changed.stats.repeated_tokens == 0
    renamed = loader(Source(folder, name="other").by("language", {"de": 1, "en": 1}), state)
    assert before + words_of(renamed) == language("en") + language("de")
    state = unique.begun(wiki, 6, vocabulary=VOCABULARY)[1]
    with pytest.raises(StateError, match="another source than wiki now has"):
        loader(wiki.by("language", {"en": 1, "de": 1}), state, allow_changes=True)


def test_values_share_their_listing_and_their_footers(tmp_path):
    write(tmp_path / "data" / "a.parquet", ROWS)

    def requests(values):
        with Server(tmp_path) as server:
            dataset(Source(f"{server.url}/data/a.parquet").by("id", {f"doc-{row}": 1 for row in range(values)}))
            return len(server.requests)

    assert requests(30) == requests(2)


def test_mistakes_with_by(folder):
    with pytest.raises(DataError, match=r"'ger'.* keeps no text .* the values 'en'"):
        list(loader(Source(folder).by("language", {"en": 1, "ger": 1})))
    with pytest.raises(ValueError, match="leave the source's own out"):
        Source(folder, weight=1).by("language", {"en": 1})
    with pytest.raises(ValueError, match="epochs has the value 'de'"):
        Source(folder).by("language", {"en": 1}, epochs={"de": 1})
    with pytest.raises(ValueError, match="a weight for each value"):
        Source(folder).by("language", ["en"])


def test_values_take_live_changes(folder):
    made = loader(Source(folder, name="wiki").by("language", {"en": 1, "de": 1}))
    before = words_of(islice(made, 4))
    made.change(weights={"wiki/en": 1, "wiki/de": 5}, block_size=24)
    assert before + words_of(made) == language("en") + language("de")


def test_values_hold_no_parquet_reader_open(tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist(make_rows(700)), path := tmp_path / "a.parquet", row_group_size=350)
    readers, counts = weakref.WeakSet(), []

    class Counted(pq.ParquetFile):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            readers.add(self)
            counts.append(len(readers))

    monkeypatch.setattr(pq, "ParquetFile", Counted)
    sources = Source(path, special_tokens="text").by("id", {f"doc-{row}": 1 for row in range(0, 700, 20)})
    assert len(list(islice(loader(sources, epochs=None), 3))) == 3 and max(counts) < 8


def test_a_sampled_estimate_of_a_sorted_corpus(tmp_path):
    table = pa.table({"text": ["w5 w6 w7 " * 40] * 8000, "rank": range(8000)})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=100, use_dictionary=False, compression=None)
    found = dataset(Source(path, filters=[("rank", ">=", 7200)])).estimate()
    assert (found.documents, found.filtered_rows) == (800, 7200) and found.tokens == pytest.approx(800 * 122, rel=0.03)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="helper processes need Linux")
def test_helper_processes_give_the_same_batches(folder):
    source = Source(folder, text=lambda row: row["text"], filters=[*GOOD, ("id", "not in", map(str, range(2000)))])
    made = PackedLoader(dataset(source), 4, processes=2)
    assert digests(made) == digests(PackedLoader(dataset(source), 4)) and made.stats.filtered_rows
