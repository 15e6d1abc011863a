"""States, passes and epochs."""

import copy
import json
import shutil
from itertools import islice

import pytest
import torch
import unique
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_resumes,
    digests,
    documents,
    run_python,
    through_json,
    write,
    write_files,
)

from streampack import CausalLM, MaskedLM, PackedDataset, PackedLoader, Source, StateError
from streampack.blocks.windows import WindowBuilder
from streampack.storage.disk import Disk


@pytest.fixture
def make(corpus, small):
    def make(source=corpus, tokenizer=small, batch_size=16, **options):
        options = {"block_size": 64, "buffer_bytes": 8000, **options}
        return PackedLoader(PackedDataset(source, tokenizer, **options), batch_size)

    return make


@pytest.fixture(scope="module")
def short(texts, tmp_path_factory):
    """For tests that go through a corpus many times."""
    return write_files(tmp_path_factory.mktemp("short"), texts[:100], 5)


def state_after(loader, batches):
    digests(loader, batches)
    return through_json(loader.state_dict())


@pytest.mark.slow
def test_resume_is_exact_at_every_batch(make, short):
    assert_resumes(lambda: make(short, epochs=2, batch_size=20, buffer_bytes=5000))


@pytest.mark.slow
@given(
    block_size=st.integers(8, 200),
    buffer_bytes=st.integers(100, 15_000),
    batch_size=st.integers(1, 9),
    lanes=st.integers(1, 5),
    epochs=st.sampled_from([1, 2, None]),
    shuffle=st.booleans(),
    form=st.sampled_from(
        [
            {},
            {"objective": CausalLM(shift=True), "isolate": "positions"},
            {"packing": "best-fit", "isolate": "flash"},
            {"objective": "mlm", "extras": ["offsets", "word_ids", "document_ids"]},
            {"objective": MaskedLM(whole_word=True), "packing": "none"},
            {"objective": "mlm-nsp"},
        ]
    ),
)
def test_resume_is_exact_with_any_settings(make, short, form, **options):
    assert_resumes(lambda: make(short, **form, **options), every=13, following=4, limit=50)


@pytest.mark.slow
def test_chain_of_resumes_in_new_processes(make, corpus, small_file, tmp_path):
    program = """
import os, sys, torch, support
from streampack import PackedDataset, PackedLoader
loader = PackedLoader(PackedDataset(sys.argv[1], sys.argv[2], 64, buffer_bytes=8000, objective="mlm"), 16)
if os.path.exists("state.pt"):
    loader.load_state_dict(torch.load("state.pt", weights_only=True))
print(*support.digests(loader, int(sys.argv[3])))
torch.save(loader.state_dict(), "state.pt")
"""
    found = [run_python(program, corpus, small_file, count, cwd=tmp_path).split() for count in (9, 0, 20, 999)]
    assert [digest for part in found for digest in part] == digests(make(objective="mlm"))


def test_states_do_not_depend_on_earlier_resumes(make):
    resumed = make()
    resumed.load_state_dict(state_after(make(), 11))
    assert state_after(resumed, 20) == state_after(make(), 31)


def test_stats_of_the_jobs_add_up(make):
    whole, first, second = make(lanes=2), make(lanes=2), make(lanes=2)
    list(whole)
    second.load_state_dict(state_after(first, 17))
    list(second)
    for name in ("documents", "bytes", "tokens", "targets", "padding"):
        assert getattr(first.stats, name) + getattr(second.stats, name) == getattr(whole.stats, name)


def test_break_continues_and_the_end_starts_a_new_pass(make):
    first, second = (digests(loader) for loader in [make()] * 2)
    assert first != second and len(first) == len(second)
    loader = make()
    assert digests(loader, 5) + digests(loader) == first
    head = digests(loader, 3)
    loader.close()
    assert head + digests(loader) == second


def test_set_epoch_selects_a_pass(make):
    passes = [digests(loader) for loader in [make()] * 3]
    loader = make()
    loader.set_epoch(2)
    head = digests(loader, 4)
    loader.set_epoch(2)
    assert head + digests(loader) == passes[2]
    loader.dataset.set_epoch(0)
    assert digests(loader) == passes[0]


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["plain", "calls twice", "loads late", "new loaders"])
def test_epochs_counted_from_zero_again_repeat_nothing(make, short, habit):
    passes = [digests(loader) for loader in [make(short)] * 5]
    saved = make(short)
    saved.set_epoch(2)
    state, loader, found = state_after(saved, 4), make(short), []
    if habit != "loads late":
        loader.dataset.load_state_dict(state)
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        if habit == "calls twice":
            loader.set_epoch(epoch)
        if habit == "loads late" and epoch == 0:
            loader.load_state_dict(state)
        if habit == "new loaders":
            loader = PackedLoader(loader.dataset, 16)
        found.append(digests(loader))
    assert found == [passes[2][4:], passes[3], passes[4]]
    loader.set_epoch(0)
    assert digests(loader) == passes[0]


def test_a_copied_loader_still_obeys_its_dataset(make):
    loader = make()
    state, copied = state_after(loader, 20), copy.deepcopy(make())
    copied.dataset.load_state_dict(state)
    assert digests(copied) == digests(loader)


@pytest.mark.slow
def test_stats_add_up_wherever_ranks_are_stopped(make, texts):
    options = {"batch_size": 1, "block_size": 512, "buffer_bytes": 3000, "lanes": 6, "packing": "best-fit"}
    ranks, stops = [make(rank=rank, world_size=2, **options) for rank in range(2)], []
    for _ in zip(*ranks, strict=False):
        stops.append(([rank.state_dict() for rank in ranks], sum(rank.stats.documents for rank in ranks)))
    for states, documents_before in stops[-25:]:
        resumed = make(**options)
        resumed.load_state_dict(states)
        digests(resumed)
        assert documents_before + resumed.stats.documents == len(texts)


def test_saving_just_before_or_after_the_end_loses_no_epoch(make):
    passes = [digests(loader) for loader in [make()] * 2]
    before, after = make(), make()
    before.load_state_dict(state_after(make(), len(passes[0])))
    after.load_state_dict(state_after(make(), None))
    assert digests(before) == []
    assert digests(before) == digests(after) == passes[1]


def test_step_budget_and_evaluation(make):
    dataset, expected = make(objective="mlm").dataset, digests(make(objective="mlm"))
    limited = PackedLoader(dataset, 16, steps=4)
    assert digests(limited) + digests(limited) == expected[:8]
    evaluation = PackedLoader(dataset, 16, evaluation=True)
    assert digests(evaluation, 3) == expected[:3]
    assert digests(evaluation) == digests(evaluation) == expected


def test_step_budget_goes_on_through_set_epoch_and_a_resume(make):
    passes = [digest for loader in [make(batch_size=64)] * 2 for digest in digests(loader)]
    loader, found = PackedLoader(make().dataset, 64, steps=4), []
    for epoch in range(8):
        if epoch in (2, 6):
            state, loader = loader.state_dict(), PackedLoader(make().dataset, 64, steps=4)
            loader.load_state_dict(state)
        (loader if epoch % 2 else loader.dataset).set_epoch(epoch)
        found += digests(loader)
    assert len(found) > len(passes) / 2 and found == passes[: len(found)]


def test_dataset_and_loader_states_are_interchangeable(make):
    loader, other, dataset = make(), make(), make().dataset
    state = state_after(loader, 5)
    assert loader.dataset.state_dict() == state
    other.dataset.load_state_dict(state)
    dataset.load_state_dict(state)
    assert digests(other) == digests(PackedLoader(dataset, 16)) == digests(loader)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "jsonl.gz"])
def test_resume_reads_as_little_late_as_early(make, tmp_path, monkeypatch, no_read_ahead, suffix):
    folder = write_files(tmp_path, documents(8000), 400, suffix)
    whole = make(folder, batch_size=512)
    states = [whole.state_dict() for _ in whole]
    states = [states[int(len(states) * share)] for share in (0.1, 0.9)]
    read, original = [], Disk.read
    monkeypatch.setattr(Disk, "read", lambda self, *where: read.append(where[0]) or original(self, *where))
    opened = []
    for state in states:
        with make(folder, batch_size=1) as loader:
            read.clear()  # of the sample that tells an edited file, which test_edits.py holds to its limit
            loader.load_state_dict(state)
            next(iter(loader))
        opened.append(len(set(read) & set(loader.dataset.runtime.spec.sources[0].corpus.files)))
    assert opened[1] <= 2 * opened[0] and opened[1] < 400 / 2


def test_lost_bookmarks_cost_time_and_nothing_else(make, caplog):
    saved, loader = make(lanes=3), make()
    loader.load_state_dict(state_after(saved, 20) | {"bookmarks": []})
    assert digests(loader) == digests(saved)
    assert "replayed" in caplog.text


def test_older_bookmarks_give_the_same_batches(make):
    saved, loader = make(), make()
    old = state_after(saved, 5)["bookmarks"]
    loader.load_state_dict(state_after(saved, 30) | {"bookmarks": old})
    assert digests(loader) == digests(saved)


def test_state_is_small_and_plain(make, tmp_path):
    loader = make(write_files(tmp_path, documents(3000), 40, "jsonl.gz"))
    for _ in islice(loader, 200):
        state = loader.state_dict()
        assert state == through_json(state)
        assert len(json.dumps(state)) <= 2048
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(was 0, is 1\)"),
        ({"block_size": 32}, "block_size"),
        ({"objective": "mlm"}, "objective"),
        ({"objective": CausalLM(shift=True)}, "objective"),
        ({"packing": "best-fit"}, "packing"),
        ({"shuffle": False}, "shuffle"),
        ({"epochs": 2}, "epochs"),
        ({"buffer_bytes": 9000}, "buffer_bytes"),
        ({"separator": "<mask>"}, "separators"),
        ({"text": "id"}, "text"),
        ({"lanes": 2}, "lanes"),
    ],
)
def test_changed_settings_are_named(make, change, named):
    with pytest.raises(StateError, match=named):
        make(**change).load_state_dict(state_after(make(), 3))


def test_changed_tokenizer_is_named_but_another_form_of_it_fits(make, gpt2, small_file, small_folder):
    state = state_after(make(), 3)
    with pytest.raises(StateError, match="the tokenizer"):
        make(tokenizer=gpt2).load_state_dict(state)
    for form in (small_file, small_folder):
        loader = make(tokenizer=form, engine="tokenizers")
        loader.load_state_dict(state)
        assert digests(loader) == digests(make())[3:]


def test_moved_corpus_fits_and_changed_files_do_not(make, corpus, tmp_path):
    state, moved = state_after(make(), 3), shutil.copytree(corpus, tmp_path / "elsewhere")
    loader = make(moved)
    loader.load_state_dict(state)
    assert digests(loader) == digests(make())[3:]
    (moved / "part-004.jsonl").rename(moved / "part-009.jsonl")
    with pytest.raises(StateError, match="files"):
        make(moved).load_state_dict(state)
    write(moved / "new.jsonl", ["more"])
    with pytest.raises(StateError, match=r"files \(was 5 files .* is 6 files"):
        make(moved).load_state_dict(state)


def test_edit_that_keeps_the_size_is_caught(make, corpus, tmp_path):
    state, edited = state_after(make(), 12), shutil.copytree(corpus, tmp_path / "edited")
    for path in edited.iterdir():
        path.write_bytes(path.read_bytes().replace(b" the ", b" THE "))
    with pytest.raises(StateError, match="edited"):
        make(edited).load_state_dict(state)


def test_skipping_can_be_turned_on_to_get_past_a_bad_row(make, corpus):
    loader = make(Source(corpus, on_error="skip"))
    loader.load_state_dict(state_after(make(), 3))
    assert digests(loader) == digests(make())[3:]


def _shuffle_blocks_otherwise(monkeypatch):
    original = WindowBuilder._key
    monkeypatch.setattr(
        WindowBuilder, "_key", lambda self, why, number: original(self, why, number) + (why == "blocks")
    )


@pytest.mark.parametrize(
    "rework",
    [
        lambda monkeypatch: None,
        lambda monkeypatch: monkeypatch.setattr("streampack.corpus.segments.ROW_OVERHEAD", 40),
        _shuffle_blocks_otherwise,
    ],
    ids=["the same windows", "other tokens", "the same tokens in other blocks"],
)
def test_a_later_release_goes_on_with_nothing_lost(tmp_path, monkeypatch, caplog, rework, request):
    files = unique.Corpus(tmp_path)
    source = files.fill("a", 4, 900)
    first = unique.loader(source, lanes=2)
    before, state = unique.words_of(islice(first, 30)), first.state_dict()
    following, is_same = digests(first, 20), "same windows" in request.node.name
    rework(monkeypatch)
    if not is_same:  # within one release, that can only mean that the data has changed
        with pytest.raises(StateError, match="data changed"):
            next(iter(unique.loader(source, state)))
    monkeypatch.setattr("streampack.state.codec.__version__", "99.0")
    assert (digests(unique.loader(source, state), 20) == following) == is_same
    later = unique.loader(source, state)
    found = before + unique.words_of(later)
    assert not files.words() - found and ("trained on twice" in caplog.text) != is_same
    assert (found - files.words()).total() <= later.stats.repeated_tokens <= (not is_same) * 2 * 2 * 1500 // 4


def test_corrupt_and_newer_states_are_refused(make):
    state = state_after(make(), 12)
    damaged_bookmark = [["e" + state["bookmarks"][0][0], *state["bookmarks"][0][1:]]]
    broken = [None, [], {}, "state", state | {"slot": 3}, state | {"bookmarks": damaged_bookmark}]
    broken += [{key: value for key, value in state.items() if key != missing} for missing in state]
    broken += [state | {key: "x"} for key in state]
    for candidate in broken:
        with pytest.raises(StateError):
            make().load_state_dict(candidate)
    with pytest.raises(StateError, match="newer streampack"):
        make().load_state_dict(state | {"version": state["version"] + 1})
