"""`PackedLoader.change`, against restarts with `allow_changes` and against counted tokens."""

import json
import random
from collections import Counter
from itertools import islice

import pytest
import torch
import unique
from support import conversations, digests, documents, joined, put, through_json, write, write_rows
from unique import words_of

from streampack import Chat, PackedDataset, PackedLoader, Source, StateError, StreamPackError, config
from streampack.order import bookmarks
from streampack.state import folding, relocate_files
from streampack.state.codec import read

SCRIPT = {"a": 3, "b": 1, "c": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    made = unique.Corpus(tmp_path_factory.mktemp("live"))
    for name in SCRIPT:
        made.fill(name, words=200)
    return made


@pytest.fixture
def job(files):
    def job(state=None, weights=SCRIPT, **options):
        sources = [Source(files.folder / name.lower(), name=name, weight=weight) for name, weight in weights.items()]
        return unique.loader(sources, state, vocabulary=4500, **options)

    return job


@pytest.fixture
def few_kept(monkeypatch):
    monkeypatch.setattr(folding, "_KEPT", 2)


@pytest.mark.parametrize("seed", range(3))
def test_changes_equal_restarts_and_lose_and_repeat_nothing(files, job, few_kept, seed):
    rng = random.Random(seed)
    options = {"lanes": [1, 2, 5][seed], "packing": ["concat", "best-fit"][seed % 2], "seed": seed}
    options |= {"objective": "mlm" if seed == 2 else "clm", "isolate": "flash" if seed == 0 else None}
    live, weights, size, seen = job(**options), dict(SCRIPT), 16, []
    batches = iter(live)  # one loop goes through all the changes
    for number in range(7):
        state = live.state_dict()
        given = {rng.choice("bc"): rng.choice([0, 0.5, 2]), "a": rng.random() + 0.1} if number < 6 else {"b": 1, "c": 1}
        weights, size = weights | given, rng.choice([8, 12, 24])
        live.change(weights=given, block_size=size)
        edited = job(state, weights, block_size=size, allow_changes=["weights", "block_size"], **options)
        original = job(live.state_dict(), allow_changes=number % 2 == 0, **options)
        seen += (found := list(islice(batches, rng.choice([0, 1, 3]) if number < 6 else None)))
        assert all(batch["input_ids"].numel() == 4 * size for batch in found)
        assert digests(found) == digests(edited, len(found)) == digests(original, len(found))
    assert words_of(seen) == files.words()
    assert digests(job(live.state_dict(), **options), 3) == digests(live, 3)  # the next pass has the changed values


def test_only_the_script_that_the_run_had_goes_on_without_leave(job):
    live = job(epochs=None)
    digests(live, 5)
    live.change(weights={"a": torch.tensor(1.0), "c": 2}, block_size=8)
    state, expected = live.state_dict(), digests(live, 6)
    for same in [SCRIPT, {"c": 0, "b": 2, "a": 6}, {"A": 3, "b": 1, "c": 0}, {"a": 1, "b": 1, "c": 2}]:
        assert digests(job(state, same, epochs=None), 6) == expected
    for weights, size, text in [({"a": 4, "b": 1, "c": 0}, 16, "c was paused"), (SCRIPT, 32, r"was 8, is 32")]:
        with pytest.raises(StateError, match=text):
            job(state, weights, block_size=size, epochs=None)
    with pytest.raises(StateError, match="c was removed"):
        job(state, {"a": 3, "b": 1}, epochs=None)
    # An edited block size leaves the weights as they were changed. The first script is then a change like any other.
    edited = job(state, block_size=32, allow_changes="block_size", epochs=None, extras=["source_ids"])
    assert (batch := joined(islice(edited, 5)))["input_ids"].shape[1] == 32 and (batch["source_ids"] == 2).any()
    with pytest.raises(StateError, match="was 32, is 16"):
        job(edited.state_dict(), epochs=None)


def test_a_source_that_is_not_named_keeps_its_weight_or_schedule_across_a_restart(job):
    script = {"a": 1, "b": {0: 1, 640: 5}, "c": 0}
    live = job(weights=script, epochs=None)
    digests(live, 3)
    live.change(weights={"a": 2})
    digests(live, 3)
    again = job(state := live.state_dict(), script, epochs=None)
    again.change(weights={"c": 3})
    edited = job(state, {"a": 2, "b": {0: 1, 640: 5}, "c": 3}, epochs=None, allow_changes=True)
    assert digests(again, 20) == digests(edited, 20)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"weights": {"d": 1}}, r"no source called 'd'.*'a', 'b', 'c'"),
        ({"weights": [1, 2, 3]}, "must be a dict"),
        ({"weights": {"a": float("nan")}}, r"weights\['a'\] must be"),
        ({"weights": {"a": -1}}, r"weights\['a'\] must be"),
        ({"weights": {"a": 0, "b": 0}}, "every source has the weight 0"),
        ({"weights": {"a": 1}, "block_size": 0}, "block_size must be"),
    ],
)
def test_a_refused_change_changes_nothing(job, values, text):
    live, expected = job(), digests(job(), 6)
    found = digests(live, 3)
    with pytest.raises((TypeError, ValueError), match=text):
        live.change(**values)
    assert found + digests(live, 3) == expected and not read(live.state_dict()).run.live


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_loader_that_is_made_for_the_next_epoch_keeps_the_change(job, sets_epoch):
    live = job()
    digests(live, 2)
    live.change(weights={"b": 0}, block_size=64)
    list(live)
    expected = digests(job(live.state_dict()), 2)
    if sets_epoch:
        live.dataset.set_epoch(1)
    assert digests(PackedLoader(live.dataset, 4), 2) == expected


def test_an_evaluation_cannot_change(job):
    with pytest.raises(StreamPackError, match="evaluation"):
        PackedLoader(job().dataset, 2, evaluation=True).change(block_size=8)


def test_a_change_looks_up_no_file_and_loads_no_engine(files, job, monkeypatch, caplog):
    first = job(epochs=None)
    digests(first, 3)
    sources = [Source(files.folder / name, name=name, weight=1, exclude="0.jsonl") for name in "ab"]
    live = unique.loader(sources, first.state_dict(), vocabulary=4500, epochs=None, allow_changes=True)
    digests(live, 3)
    engine = live.dataset.spec.encoder.engine
    for module, name in [(config, "open_corpus"), (relocate_files, "open_corpus"), (relocate_files, "fingerprints_of")]:
        monkeypatch.setattr(module, name, None)
    caplog.clear()
    for size, weight in [(8, 0), (24, 2), (16, 1)]:
        live.change(weights={"b": weight}, block_size=size)
        assert next(live)["input_ids"].shape == (4, size)
    assert live.dataset.spec.encoder.engine is engine and not caplog.records


def test_the_state_does_not_grow_with_the_changes_and_peek_is_right_or_refuses(job):
    live, rng, sizes, steps = job(epochs=None, buffer_bytes=600), random.Random(0), [], []
    for number in range(80):
        steps += islice(live, 1)
        live.change(weights={name: rng.random() + 0.2 for name in SCRIPT})
        sizes += [len(json.dumps(live.state_dict()))] * (number % 40 == 39)
    state = through_json(live.state_dict())
    assert sizes[-1] < 1.2 * sizes[0] and len(read(state).run.specs) < 40
    assert digests(job(state, epochs=None, buffer_bytes=600), 3) == digests(live, 3)
    for step in (74, 80):
        assert torch.equal(live.dataset.peek(state, step, 4).batch["input_ids"], steps[step - 1]["input_ids"])
    for step in (1, 40, 55):
        with pytest.raises(StateError, match="first checkpoint after it"):
            live.dataset.peek(state, step, 4)


def test_older_bookmarks_give_way_when_their_backlogs_would_fill_the_state(job, monkeypatch):
    live = job(epochs=None, lanes=2)
    for weight in range(1, 6):
        live.change(weights={"c": weight})
        digests(live, 1)
    assert len(read(live.state_dict()).bookmarks) == 4
    monkeypatch.setattr(bookmarks, "_MOST_ROW_BYTES", 100)
    state = live.state_dict()
    assert len(read(state).bookmarks) == 2
    assert digests(job(state, epochs=None), 3) == digests(live, 3)


def test_folding_old_changes_alters_no_batch(tmp_path, chatty, monkeypatch):
    """A paused source's rows wait with the tokens of their block size, and a schedule counts the forgotten tokens."""
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": one} for one in conversations(60, most_rounds=2)])
    sources = [
        Source(chats, name="chat", weight=1, processor=Chat(too_long="truncate")),
        Source(write(tmp_path / "web.jsonl", documents(60)), name="web", weight={0: 1, 2600: 9}),
    ]

    def run():
        live = PackedLoader(PackedDataset(sources, chatty, 64, epochs=None, buffer_bytes=6000), 2, threads=1)
        found = digests(live, 1)
        for size, weight in [(96, 1), (48, 0), (32, 0), (40, 0), (40, 0.0), (56, 0), (128, 1)]:
            live.change(weights={"chat": weight}, block_size=size)
            found += digests(live, 2)
        found += digests(live, 12)
        stats = live.stats
        return found, stats.dropped_tokens, stats.truncated_documents, len(read(live.state_dict()).run.specs)

    *expected, specs = run()
    monkeypatch.setattr(folding, "_KEPT", 1)
    assert specs == 7 and run() == (*expected, 3)


def test_ranks_without_a_group_resume_from_all_their_states(job, few_kept, caplog):
    ranks = [job(epochs=None, rank=rank, world_size=2, batch_size=2) for rank in range(2)]
    alone = job(epochs=None, lanes=2)
    for weight in range(1, 6):
        for loader in (*ranks, alone):
            digests(loader, 2)
            loader.change(weights={"c": weight})
    assert "cannot check that all ranks" in caplog.text
    states = [loader.state_dict() for loader in ranks]
    with pytest.raises(StateError, match="list of all the ranks' states"):
        next(job(states[0], epochs=None))
    assert digests(job(states, epochs=None), 5) == digests(alone, 5)


def test_a_split_keeps_its_held_out_rows_out(files):
    sources = [Source(files.folder / name, name=name, weight=weight) for name, weight in SCRIPT.items()]
    train, held_out = unique.dataset(sources, vocabulary=4500).split(validation=0.1)
    live = PackedLoader(train, 4, threads=1)
    seen = list(islice(live, 4))
    for weights in [{"c": 1, "b": 0}, {"b": 2}]:
        live.change(weights=weights, block_size=24)
        seen += islice(live, 4)
    again = PackedLoader(unique.dataset(sources, vocabulary=4500).split(validation=0.1)[0], 4)
    again.load_state_dict(live.state_dict())
    assert digests(rest := list(live)) == digests(again)
    assert words_of(seen + rest) + words_of(PackedLoader(held_out, 4)) == files.words()


def test_sources_by_a_column_change_their_weights(tmp_path):
    rows = [{"text": text, "kind": "xyz"[at % 3]} for at, text in enumerate(unique.Corpus(tmp_path).documents(1200))]
    sources = Source(write(tmp_path / "a.parquet", rows), name="web").by("kind", {"x": 1, "y": 1, "z": 0})
    live = unique.loader(list(sources), vocabulary=2000)
    seen = list(islice(live, 3))
    live.change(weights={"web/z": 2, "web/x": 3})
    seen += islice(live, 3)
    seen += unique.loader(list(sources), live.state_dict(), vocabulary=2000)
    assert words_of(seen) == unique.words_in(row["text"] for row in rows)


def test_text_files_get_the_passages_of_the_new_block_size_in_the_next_pass(tmp_path, small):
    book = put(tmp_path / "book.txt", "\n\n".join(documents(400)))

    def make(size):
        return PackedLoader(PackedDataset(book, small, size, buffer_bytes=20_000, allow_changes=True), 2, threads=1)

    live, edited = make(32), make(8192)
    digests(live, 3)
    edited.load_state_dict(live.state_dict())
    live.change(block_size=8192)
    assert [digests(live), digests(live)] == [digests(edited), digests(edited)]


@pytest.mark.slow
def test_shares_follow_the_weights_within_100_steps_with_the_default_window(tmp_path, small):
    sources = [Source(write(tmp_path / f"{at}.jsonl", documents(600, at)), name=str(at), weight=1) for at in range(3)]
    live = PackedLoader(PackedDataset(sources, small, 128, epochs=None, lanes=2, extras=["source_ids"]), 16)
    for weights in [(0.9, 0.08, 0.02), (0.02, 0.28, 0.7)]:
        live.change(weights=dict(zip("012", weights, strict=True)))
        counts = Counter(joined(islice(live, 100))["source_ids"].flatten().tolist())
        assert [counts[at] / counts.total() for at in range(3)] == pytest.approx(weights, rel=0.1, abs=0.01)


@pytest.mark.slow
def test_a_helper_process_stays_through_changes(job):
    plain = job(epochs=None, lanes=2)
    with PackedLoader(job(epochs=None, lanes=2).dataset, 4, processes=1) as live:
        helpers = set()
        for size in (8, 24, 16):
            assert digests(live, 2) == digests(plain, 2)
            helpers.add(live._helpers._helper)
            for loader in (live, plain):
                loader.change(weights={"c": size}, block_size=size)
        assert digests(live, 9) == digests(plain, 9) and helpers == {live._helpers._helper}
