"""A state that an earlier release saved goes on with nothing lost. Mend a failure in the code, never in the files."""

import logging
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile

import corpora
import counted_cases
import format3_cases
import numpy as np
import oracle
import pytest
from counted_cases import MARKUP, UNKNOWN, words_in
from format3_cases import loader_at
from jobs import END, digest, steps

import streampack
from streampack import DataError, PackedLoader, Source, StateError, StreamPackError
from streampack.blocks import windows
from streampack.corpus.copies import HeldOutTexts
from streampack.corpus.corpus import segment_size
from streampack.storage import compression

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

COUNTED = oracle.read(counted_cases.STATES)
OF_FORMAT_3 = oracle.read(format3_cases.STATES)
OLDER = {name: facts | oracle.older_states()[name] for name, facts in oracle.read(oracle.OLDER_FACTS).items()}
OLDER["format2: pairs from prose"] |= {"is_exact": False, "same_steps": 0}  # 0.2 made too few random pairs
WITH_MARKUP = [name for name in COUNTED if "markup" in name]
WITH_SPLIT = [name for name in COUNTED if "split" in name]
# Files that 0.1 misread. Today's readers number the rows of these differently, so they start again.
RENUMBERED = [
    *(f"format1_deep: misread: {name}" for name in ("tar headers", "WARC headers", "article tags")),
    "format1_deep: array rows, read as scraps",
    "format1_deep: text that is named like brotli",
]
# These have the same rows, but give less text, or are refused until the source gets the option that the error names.
SHORTENED = [f"format1_deep: misread: {name}" for name in ("JSON encoded twice", "NUL bytes")]
REMEDIES = {
    "format1_deep: misread: JSON syntax": {"format": "text"},
    "format1_deep: misread: no header": {"csv_options": {"fieldnames": None}},
    "format1_deep: misread: NUL bytes": {"on_error": "skip"},
}
# Today's rules would add these files, which 0.1 did not know, and one of them is no valid file.
NEVER_OPENED = {"format1_deep: misread: strays": {"exclude": "more.*"}}
# These corpora hold the same rows several times on purpose.
WITH_COPIES = ("several files", "Parquet files", "every format", "fewer tracks than strata", "whole lanes", ": strides")
# These also trained on copies of their held-out rows. What they owe includes those, so other tests leave them out.
WITH_HELD_OUT_COPIES = [f"format2: training side, {name}" for name in ("every format", "64 Parquet files")]
# These have examples that 0.2 cut. Many do not fit the old blocks, so they need larger ones to lose nothing.
LARGER_BLOCKS = ["0.2: chat", "0.2: chat, best-fit", "format2: processors", "format2: processors, one is paused"]


def with_room_for_examples(job, facts):
    facts = facts | {"is_exact": False, "same_steps": 0}
    return job.with_options(block_size=512, allow_changes=True), facts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return counted_cases.runs(counted_cases.write(tmp_path_factory.mktemp("counted")))


@pytest.fixture(scope="module")
def format3_runs(tmp_path_factory):
    return format3_cases.runs(counted_cases.write(tmp_path_factory.mktemp("counted")))


@pytest.fixture(scope="module")
def older_jobs(tmp_path_factory):
    jobs = oracle.older_jobs(corpora.write(tmp_path_factory.mktemp("corpus")))
    for name in (name for name in jobs if name.endswith(WITH_COPIES)):
        jobs[name] = replace(jobs[name], source=replace(jobs[name].sources["source0"], allow_copies=True))
    return {name: job.with_options(allow_changes=OLDER[name]["changes"]) for name, job in jobs.items()}


@dataclass
class Continued:
    """The rest of a pass."""

    dataset: streampack.PackedDataset
    batches: list
    repeated_tokens: int | None  # as the stats give them. torchdata's loader has none.
    dropped_tokens: int


def check_place(loader, job, facts):
    """Before the first batch. Counts are estimates inside a window, so they may move where that is built anew."""
    if job.workers is not None:
        return
    saved, now = oracle.parts_of(facts["state"])[0], loader.state_dict()
    assert (now["pass"], now["slot"]) == (saved["pass"], saved["slot"])
    progress = loader.progress()
    assert progress.keys() == facts["progress"].keys()
    for name, (tokens, epochs) in facts["progress"].items():
        if facts["is_exact"]:
            assert progress[name].tokens == pytest.approx(tokens, rel=0.01), name
            assert progress[name].epochs == pytest.approx(epochs, abs=0.01), name
        else:
            assert abs(progress[name].tokens - tokens) <= facts["two_windows"], name
            # Format 1 counts only whole epochs.
            assert abs(progress[name].epochs - epochs) <= 1 + epochs * facts["two_windows"] / max(1, tokens), name


def leave(loader):
    """Or it would go on building windows that nothing reads."""
    if isinstance(loader, PackedLoader):
        loader.close()


def check_same(batches, released, hidden):
    """`hidden` is an extra that the release's batches lack. A lone rank's last batch also lacked its filler rows."""
    assert len(batches) >= len(released)
    for step, (batch, wanted, following) in enumerate(zip(batches, released, [*released[1:], END], strict=False)):
        if batch is not END:
            batch = {key: batch[key] for key in batch.keys() - {*hidden, "use_cache"}}
            while following == END and digest(batch) != wanted and (batch["labels"][-1] == -100).all():
                batch = {key: rows[:-1] for key, rows in batch.items()}
        assert digest(batch) == wanted, step


def in_the_pass_under_way(facts):
    """The batches that must be the release's own. A pass that begins after the upgrade has today's order."""
    same = facts["following"][: facts["same_steps"] * any(part["slot"] for part in oracle.parts_of(facts["state"]))]
    return same[: same.index(END) + 1] if END in same else same


def go_on(job, facts, last=None, hidden=(), steps_before_saving=oracle.STEPS_BEFORE_SAVING, steps_compared=0):
    """Load a golden state, take some steps and save. Then resume from that, and finish the pass as the job `last`.

    On the way it checks the place, the batches that must be the release's own, and that the new state resumes exactly
    for `steps_compared` steps.
    """
    whole, same = oracle.on_all_lanes(job), in_the_pass_under_way(facts)
    if same and whole.resumed_on != job.resumed_on:
        check_same(list(islice(steps(loader_at(job, facts["state"])), len(same))), same, hidden)
        same = []
    loader = loader_at(whole, facts["state"])
    check_place(loader, job, facts)
    going = steps(loader)
    batches = list(islice(going, steps_before_saving * (job.side != 1)))  # each loop over held-out rows starts anew
    state, stats = loader.state_dict(), [] if job.workers is not None else [loader.stats]
    following = list(map(digest, islice(going, steps_compared)))

    must_change = bool(last or facts["last_epochs"])  # in order to finish
    if steps_compared or not must_change:
        leave(loader)
        going = steps(loader := loader_at(whole.with_options(allow_changes=False), state))
    rest = list(islice(going, max(steps_compared, len(same) - len(batches))))
    assert list(map(digest, rest[:steps_compared])) == following
    check_same([*batches, *rest], same, hidden)
    if must_change:
        leave(loader)
        loader = loader_at(oracle.finishing(oracle.on_all_lanes(last or job), facts["last_epochs"]), state)
        rest, going = [], steps(loader)
    batches = list(takewhile(lambda batch: batch is not END, chain(batches, rest, going)))
    stats += [] if job.workers is not None else [loader.stats]
    leave(loader)
    repeated = sum(each.repeated_tokens for each in stats) if stats else None
    return Continued(loader.dataset, batches, repeated, sum(each.dropped_tokens for each in stats))


def check_repeats(repeats, most, continued, caplog):
    assert repeats <= most
    if continued.repeated_tokens is not None:
        assert continued.repeated_tokens >= repeats
        assert most or not continued.repeated_tokens
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert not repeats or any(re.search("twice|repeat", text) for text in warnings)


def check_words(run, facts, continued, caplog, may_repeat):
    arrived, owed = oracle.words_of(run.resumed, continued.batches), oracle.owed_words(run, facts)
    assert not owed - arrived, "These words are lost."
    # Only words of the run's files can repeat, and only those that had been handed out.
    handed, repeats = oracle.unpack(facts["handed"]), arrived - owed
    assert not repeats - Counter({id: handed[id] for name in run.files for id in words_in(name)})
    started_again = sum(handed[id] for name in run.files if name in MARKUP for id in words_in(name))
    check_repeats(repeats.total(), (facts["two_windows"] + started_again) * may_repeat, continued, caplog)


@pytest.mark.parametrize("name", COUNTED)
def test_every_word_arrives_and_a_later_state_resumes_exactly(runs, caplog, name):
    run, facts = runs[name], COUNTED[name]
    if name in LARGER_BLOCKS:
        job, facts = with_room_for_examples(run.resumed, facts)
        run = replace(run, resumed=job)
    # It saves straight after the load, in the window that the upgrade began, or in a later one.
    taken = [0, 1, 9][list(COUNTED).index(name) % 3]
    continued = go_on(run.resumed, facts, run.last, steps_before_saving=taken, steps_compared=4)
    check_words(run, facts, continued, caplog, may_repeat=not facts["is_exact"])


@pytest.mark.parametrize("name", OF_FORMAT_3)
def test_every_word_arrives_after_a_state_of_format_3(format3_runs, caplog, name):
    """Only the release that wrote it has to give the same batches."""
    run, is_exact = format3_runs[name], streampack.__version__ == format3_cases.RELEASE
    facts = OF_FORMAT_3[name] | {"is_exact": is_exact, "same_steps": run.resumed.following * is_exact}
    continued = go_on(run.resumed, facts, run.last)
    check_words(run, facts, continued, caplog, may_repeat=not is_exact or name in format3_cases.UPGRADED)


@pytest.mark.slow
@pytest.mark.parametrize("name", OLDER)
def test_every_document_that_is_owed_arrives(older_jobs, caplog, monkeypatch, name):
    job, facts = older_jobs[name], OLDER[name]
    if name in WITH_HELD_OUT_COPIES:
        monkeypatch.setattr(HeldOutTexts, "copies_among", lambda self, texts: np.zeros(len(texts), bool))
    if options := (REMEDIES | NEVER_OPENED).get(name):
        job = replace(job, source=replace(job.source, **options))
    if name in LARGER_BLOCKS:
        job, facts = with_room_for_examples(job, facts)
    hidden = {"document_ids"} - set(job.settings.get("extras", ()))
    continued = go_on(oracle.with_document_ids(job), facts, hidden=hidden)
    arrived, owed = oracle.documents_of(job, continued.batches), oracle.unpack_documents(facts["owed"])
    if name in RENUMBERED:
        once = oracle.tokens_of(job, job.with_options(epochs=1).loader())
        tokens = oracle.tokens_of(job, continued.batches)
        epochs = tokens.total() // once.total()
        assert epochs and tokens == Counter({id: count * epochs for id, count in once.items()})
    elif name in SHORTENED:
        assert owed and owed.keys() <= arrived.keys()
    else:
        # The recipe for sentence pairs drops some tokens, and which those are depends on the windows.
        assert (owed - arrived).total() <= continued.dropped_tokens * oracle.makes_pairs(job)
        if name in LARGER_BLOCKS:
            # The blocks grow at the load. Rows that 0.2 had read ahead, and dropped or cut as too long, now fit.
            cut = (id for id in arrived - owed if continued.dataset.locate(id).source in ("1", "2"))
            owed |= Counter({id: arrived[id] for id in cut})
        repeats = max(0, (arrived - owed).total() - facts["dropped"])
        check_repeats(repeats, facts["two_windows"] * (not facts["is_exact"]), continued, caplog)


@pytest.mark.parametrize("name", REMEDIES)
def test_a_file_that_0_1_misread_is_refused_with_its_remedy(older_jobs, name):
    (option,) = REMEDIES[name]
    with pytest.raises(StreamPackError, match=option):
        list(islice(older_jobs[name].loader(OLDER[name]["state"]), 25))


def test_a_split_run_loses_only_the_copies_of_its_held_out_documents(older_jobs):
    name = "format2: training side, every format"
    job, facts = oracle.with_document_ids(older_jobs[name]), OLDER[name]
    tokens = defaultdict(list)
    in_order = replace(job, side=None).with_options(epochs=1, lanes=1, shuffle=False)
    for batch in in_order.loader():
        for document, id in zip(*(batch[key].flatten().tolist() for key in ("document_ids", "input_ids")), strict=True):
            tokens[document].append(id)
    train, validation = job.whole_dataset().split(validation=job.validation)
    train.load_state_dict(facts["state"])
    owed, measured = oracle.unpack_documents(facts["owed"]), oracle.documents_of(job, job.loader_of(validation))
    assert measured >= oracle.unpack_documents(OLDER[name.replace("training", "held-out")]["owed"])
    held_out = {tuple(tokens[document]) for document in measured}
    copies = {document for document, ids in tokens.items() if tuple(ids) in held_out}

    arrived = oracle.documents_of(job, go_on(job, facts | {"is_exact": False, "same_steps": 0}).batches)
    assert set() < (owed - arrived).keys() <= copies and copies.isdisjoint(arrived)


def test_a_split_run_with_nothing_but_copies_left_stops(older_jobs):
    name = "format2: training side, 64 Parquet files"
    with pytest.raises(DataError, match="each of its documents is a copy"):
        list(islice(older_jobs[name].loader(OLDER[name]["state"]), 25))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", ["0.1: two ranks", "0.2: three ranks to one", "0.2: two ranks, changed"])
def test_one_ranks_state_loses_nothing_of_the_other_ranks_lanes(runs, caplog, name, rank):
    facts = COUNTED[name] | {"state": COUNTED[name]["state"][rank], "is_exact": False, "same_steps": 0}
    check_words(runs[name], facts, go_on(runs[name].resumed, facts), caplog, may_repeat=True)


def test_one_ranks_state_is_refused_if_the_other_ranks_lanes_cannot_be_replayed(older_jobs, monkeypatch):
    """That is so where a replay of the rank's own lane does not arrive at its bookmark."""
    monkeypatch.setattr(windows, "_checksum", lambda *window: 0)
    name = "format1_deep: one rank's state of two"
    with pytest.raises(StateError, match="all the ranks' states"):
        next(iter(older_jobs[name].loader(OLDER[name]["state"])))


@pytest.mark.parametrize("name", [*WITH_MARKUP, "0.1, then 0.2: files added", "0.2: file excluded, just now"])
def test_the_next_pass_has_all_the_training_text_and_nothing_else(runs, name):
    job = runs[name].resumed
    list(loader := replace(job, batch_size=64).loader(COUNTED[name]["state"]))
    words = [id for file in runs[name].files for id in words_in(file)]
    assert oracle.words_of(job, loader) == Counter(words * job.settings["epochs"])


@pytest.mark.parametrize("name", WITH_MARKUP)
def test_a_run_from_0_1_stops_training_on_test_files_and_markup_and_says_so(runs, caplog, name):
    job, handed = runs[name].resumed, oracle.unpack(COUNTED[name]["handed"])
    test_file = "dump/test.txt" if "folder" in name else "list/data/test.jsonl"
    assert handed[UNKNOWN] and any(handed[id] for id in words_in(test_file))
    loader = job.loader()
    caplog.clear()  # of what any new run is told
    loader.load_state_dict(COUNTED[name]["state"])
    assert oracle.words_of(job, loader).keys().isdisjoint([UNKNOWN, *words_in(test_file)])
    (line,) = [message for message in caplog.messages if test_file.rpartition("/")[2] in message]
    assert "\n" not in line and re.search("markup|wiki_00", line)


def check_held_out_rows(job, state, facts):
    train, validation = job.whole_dataset().split(validation=job.validation)
    train.load_state_dict(state)
    assert oracle.words_of(job, job.loader_of(validation)) == Counter(oracle.unpack(facts["held_out"]))


@pytest.mark.parametrize("name", WITH_SPLIT)
def test_held_out_rows_stay_the_same(runs, name):
    held_out = set(oracle.unpack(COUNTED[name]["held_out"]))
    assert all(set() < held_out.intersection(words_in(file)) < set(words_in(file)) for file in runs[name].files)
    check_held_out_rows(runs[name].resumed, COUNTED[name]["state"], COUNTED[name])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("0.1: compressed shards", 5000),
        ("0.2: compressed shards", 4 << 20),
        ("0.2: split, early", 5000),
        ("0.2: split, late", 5000),
        ("0.2: split, later epoch", 4 << 20),
    ],
)
def test_the_size_of_the_decompressors_reads_may_change_with_a_release(runs, caplog, monkeypatch, name, size):
    run, facts = runs[name], COUNTED[name]
    monkeypatch.setattr(compression, "_CHUNK_BYTES", size)
    continued = go_on(run.resumed, facts | {"is_exact": False, "same_steps": 0})
    check_words(run, facts, continued, caplog, may_repeat=True)
    if name in WITH_SPLIT:
        check_held_out_rows(run.resumed, facts["state"], facts)


@pytest.mark.parametrize(
    ("corpus", "window", "size"),
    [
        (10**4, 800, 64),
        (10**6, 20_000, 1 << 10),
        (10**8, 8 << 20, 64 << 10),
        (5 * 10**9, 8 << 20, 256 << 10),
        (10**13, 99, 1 << 20),
    ],
)
def test_segments_have_the_sizes_that_the_releases_gave_them(corpus, window, size):
    """No golden state has so large a corpus, but those of 0.1 and of tables rest on it."""
    assert segment_size(corpus, window) == size


@pytest.mark.parametrize("name", ["0.2: compressed shards", "0.2: split, early"])
def test_the_size_of_the_decompressors_reads_may_change_in_the_next_release(runs, monkeypatch, name):
    job, facts = runs[name].resumed, COUNTED[name]
    loader = job.loader(facts["state"])
    batches, state = list(islice(loader, 12)), loader.state_dict()
    loader.close()
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 5000)
    release = streampack.__version__
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "streampack" and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", f"{release}.post1")
    arrived = oracle.words_of(job, [*batches, *job.loader(state)])
    assert not oracle.owed_words(runs[name], facts) - arrived
    assert arrived.keys().isdisjoint(oracle.unpack(facts["held_out"]))


@pytest.mark.parametrize("name", ["0.1: endless mixture", "0.2: endless mixture"])
@pytest.mark.parametrize(
    "change",
    [
        {"seed": 12},
        {"block_size": 33},
        {"buffer_bytes": 2049},
        {"epochs": 9},
        {"lanes": 3},
        {"shuffle": False},
        {"packing": "best-fit"},
        {"objective": "mlm"},
        {"separator": "<pad>"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_state_is_refused_with_other_settings(runs, name, change):
    with pytest.raises(StateError, match=next(iter(change))):
        runs[name].resumed.with_options(**change).loader(COUNTED[name]["state"])


@pytest.mark.parametrize("name", ["0.1: endless mixture", "0.2: endless mixture"])
def test_state_is_refused_with_other_weights_or_files(runs, name):
    web, code = runs[name].resumed.source
    for other, what in [(replace(web, weight=1), "weights"), (Source(web.data[1:], name="web", weight=3), "files")]:
        with pytest.raises(StateError, match=what):
            replace(runs[name].resumed, source=[other, code]).loader(COUNTED[name]["state"])


@pytest.mark.parametrize("name", ["0.1: workers", "0.2: workers"])
def test_workers_state_is_refused_outside_its_worker(runs, name):
    state = oracle.parts_of(COUNTED[name]["state"])[0]
    with pytest.raises(StateError, match="worker"):
        next(iter(replace(runs[name].resumed, workers=None).loader(state)))


@pytest.mark.parametrize("name", ["0.1: endless mixture", "0.2: endless mixture"])
def test_damaged_state_is_refused(runs, name):
    state = COUNTED[name]["state"]
    *mark, checksum = state["bookmarks"][0]
    for damage in ({"slot": state["slot"] + 1}, {"bookmarks": [[*mark, checksum + 1]]}):
        with pytest.raises(StateError, match="corrupt"):
            runs[name].resumed.loader(state | damage)


def test_every_case_has_its_state(runs, format3_runs, older_jobs):
    assert COUNTED.keys() == runs.keys() and OF_FORMAT_3.keys() == format3_runs.keys()
    assert OLDER.keys() == older_jobs.keys() == oracle.older_states().keys()
