"""What helps with a loss spike: the batch of any step, skipping, and the guard against repetition."""

import json
import pickle
import random
from itertools import accumulate, islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import unique
from support import digests, joined, put, through_json, write

from streampack import PackedDataset, PackedLoader, Source, StateError
from streampack.blocks import windows
from streampack.blocks.repetition import is_repetitive
from streampack.cli import main


@pytest.fixture
def words(tmp_path):
    corpus = unique.Corpus(tmp_path)
    corpus.fill("a"), corpus.fill("b", words=150)
    return corpus


def rows_of(*batches):
    """Without filler, in any order."""
    blocks = joined(batches)
    pairs = zip(blocks["input_ids"].tolist(), blocks["labels"].tolist(), strict=True)
    return sorted((ids, labels) for ids, labels in pairs if max(ids) >= len(unique.SPECIAL) or max(labels) >= 0)


def run_on_ranks(source, world_size, steps, states=None, **options):
    """Each step's blocks, and the ranks' states after it. A step has 6 blocks."""
    ranks = [
        unique.loader(source, states, 6 // world_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for _ in range(steps):
        yield rows_of(*(next(iter(loader)) for loader in ranks)), [loader.state_dict() for loader in ranks]


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_peek_shows_any_step_from_an_earlier_or_a_later_state(words, objective):
    options = {"epochs": None, "objective": objective}
    steps, states = zip(*run_on_ranks(words.folder / "a", 3, 90, **options), strict=True)
    dataset = unique.dataset(words.folder / "a", **options)
    before = digests(PackedLoader(dataset, 4), 3)
    for state in (states[0], states[44], states[44][1], states[-1]):
        for step in (1, 2, 30, 44, 45, 46, 90):
            assert rows_of(dataset.peek(state, step, 6).batch) == steps[step - 1], step
    assert digests(PackedLoader(dataset, 4), 3) == before


def test_peek_names_the_file_and_row_of_each_document(words):
    _, state = unique.begun(words.folder / "a")
    step = unique.dataset(words.folder / "a").peek(state, 7, 4)
    for id, document in zip(*(step.batch[name].flatten() for name in ("input_ids", "document_ids")), strict=True):
        if id >= len(unique.SPECIAL):
            where = step.locate(document)
            texts = words.texts[where.file.removeprefix(f"{words.folder}/")]
            if where.file.endswith(".csv"):  # by line, of which the header has one
                texts = dict(zip(accumulate((text.count("\n") + 1 for text in texts), initial=1), texts, strict=False))
            assert f"w{id}" in texts[where.row].split()


def test_peek_counts_steps_over_passes_skips_and_changes(words):
    def sources(weight):
        return [Source(words.folder / name, name=name, weight=own) for name, own in (("a", 1), ("b", weight))]

    loader, steps = unique.loader(sources(1), batch_size=7, lanes=1), []
    early = through_json(loader.state_dict())
    steps += map(rows_of, loader)
    assert rows_of(unique.dataset(sources(1)).peek(early, len(steps) + 3, 7).batch) == rows_of(
        list(islice(unique.loader(sources(1), loader.state_dict(), 7), 3))[-1]
    )
    steps += map(rows_of, islice(loader, 5))
    loader.skip(6)
    steps += map(rows_of, islice(loader, 5))
    for step in range(1, len(steps) + 1, 3):
        assert rows_of(unique.dataset(sources(1)).peek(loader.state_dict(), step, 7).batch) == steps[step - 1]
    in_first_pass = len(steps) - 10
    changed = unique.loader(sources(3), loader.state_dict(), 7, block_size=24, allow_changes=True)
    steps += map(rows_of, islice(changed, 3))
    for step in range(in_first_pass + 1, len(steps) + 1):
        assert rows_of(changed.dataset.peek(changed.state_dict(), step, 7).batch) == steps[step - 1]
    with pytest.raises(StateError, match="Use a checkpoint from that pass"):
        changed.dataset.peek(changed.state_dict(), 1, 7)


def test_peek_near_a_checkpoint_builds_few_windows_however_long_the_run(words, monkeypatch, caplog, no_read_ahead):
    _, state = unique.begun(words.folder / "a", 600, epochs=None, lanes=2)
    built, build = [], windows.WindowBuilder.build
    monkeypatch.setattr(windows.WindowBuilder, "build", lambda self: built.append(self) or build(self))
    for step in (580, 590, 601, 610):
        built.clear()
        unique.dataset(words.folder / "a", epochs=None).peek(state, step, 4)
        assert 2 <= len(built) <= 6
    assert "can take long" not in caplog.text
    unique.dataset(words.folder / "a", epochs=None).peek(state, 400, 4)
    assert "can take long" in caplog.text


def test_peek_is_right_when_one_rank_has_lanes_of_several_lengths(words):
    loader = unique.loader(words.folder / "a", lanes=3)
    steps = [rows_of(next(iter(loader)))]
    state = loader.state_dict()
    steps += [*map(rows_of, loader), *map(rows_of, islice(loader, 3))]
    assert [rows_of(loader.dataset.peek(state, step + 1, 4).batch) for step in range(len(steps))] == steps


def test_peek_is_right_or_refuses_in_a_run_that_began_without_a_process_group(words):
    ((first, states),) = run_on_ranks(words.folder / "a", 3, 1)
    loader = unique.loader(words.folder / "a", states, 6)
    steps = [first, rows_of(next(iter(loader)))]
    state, shown = loader.state_dict(), 0
    steps += [*map(rows_of, loader), *map(rows_of, islice(loader, 3))]
    with pytest.raises(StateError, match=r"after the end of a lane.*skip\(\)"):
        for shown, wanted in enumerate(steps, 1):
            assert rows_of(loader.dataset.peek(state, shown, 6).batch) == wanted
    assert shown > len(steps) / 2
    (resumed := unique.loader(words.folder / "a", state, 6)).skip(shown - 3)
    assert rows_of(next(iter(resumed))) == steps[shown - 1]


def test_peek_refuses_what_it_cannot_know(words):
    dataset = unique.dataset(Source(words.folder / "b", epochs=1))
    with pytest.raises(StateError, match="how many lanes"):
        dataset.peek(dataset.state_dict(), 1, 4)
    assert unique.dataset(Source(words.folder / "b", epochs=1), lanes=1).peek(dataset.state_dict(), 1, 4).batch
    with pytest.raises(StateError, match="ends before step 999"):
        dataset.peek(unique.begun(Source(words.folder / "b", epochs=1), 2)[1], 999, 4)


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_command_reads_every_kind_of_checkpoint_and_runs_no_code(tmp_path, corpus, small, small_file, capsys):
    def peek(state, *more):
        code = main(["peek", corpus, "--tokenizer", small_file, "--state", str(state), "--step", "9", *more])
        return code, "".join(capsys.readouterr())

    options = {"buffer_bytes": 5000, "lanes": 3, "extras": ["document_ids"]}
    train, _ = PackedDataset(corpus, small, 32, **options).split(validation=0.1)
    loader = PackedLoader(train, 6)
    wanted = list(islice(loader, 40))[8]
    put(tmp_path / "state.json", json.dumps(loader.state_dict()))
    torch.save({"model": torch.ones(3), "data": loader.state_dict()}, tmp_path / "all.pt")
    dcp.save({"model": torch.ones(3), "app": {"data": loader}}, checkpoint_id=tmp_path / "dcp")
    dcp.save({"model": torch.ones(3), "data": loader}, checkpoint_id=tmp_path / "flat")
    code, shown = peek(tmp_path / "state.json", "--batch-size", "6")
    assert code == 0 and shown.count("=== Block") == 6
    for where in map(train.locate, wanted["document_ids"].unique()):
        assert f"--- {where.file}, line {where.row + 1} ---" in shown
    assert peek(tmp_path / "all.pt", "--batch-size", "6") == peek(tmp_path / "flat", "--batch-size", "6") == (0, shown)
    assert "needs --state, and --batch-size" in peek(tmp_path / "all.pt")[1]
    torch.save({"data": loader.state_dict(), "more": Touches(tmp_path / "ran")}, tmp_path / "code.pt")
    put(tmp_path / "flat" / ".metadata", pickle.dumps(Touches(tmp_path / "ran")))
    assert peek(tmp_path / "code.pt", "--batch-size", "6")[0] == peek(tmp_path / "flat", "--batch-size", "6")[0] == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [{}, {"objective": "mlm", "lanes": 3}])
@pytest.mark.parametrize(("before", "count"), [(0, 0), (0, 5), (3, 1), (3, 24)])
def test_skip_gives_the_batches_after_those_skipped_and_is_part_of_the_state(words, options, before, count):
    wanted, loader = digests(unique.loader(words.folder / "a", **options)), unique.loader(words.folder / "a", **options)
    batches = iter(loader)
    assert digests(batches, before) == wanted[:before] and loader.skip(count) == count
    resumed = unique.loader(words.folder / "a", loader.state_dict(), **options)
    assert digests(batches) == digests(resumed) == wanted[before + count :]
    assert loader.stats.skipped_blocks == 4 * count
    assert loader.stats.blocks == resumed.stats.blocks + 4 * before


def test_skip_makes_no_batch_and_stops_at_the_end_of_the_pass(words):
    calls = []
    options = {"objective": lambda ids, seed: calls.append(seed) or {"input_ids": ids}}
    length = len(list(unique.loader(words.folder / "a", **options)))
    loader = unique.loader(words.folder / "a", **options)
    calls.clear()
    assert loader.skip(10**9) == length
    assert calls in ([], [0])  # one call with the seed 0 finds the fields of the last batch's filler
    assert not list(loader) and len(list(loader)) == length


def test_a_skip_after_a_resume_is_not_undone_by_a_loop_that_counts_from_0(words):
    first = unique.loader(words.folder / "a")
    digests(first), digests(first, 2)
    resumed = unique.loader(words.folder / "a", first.state_dict())
    resumed.skip(3)
    resumed.set_epoch(0)
    assert digests(resumed) == digests(first)[3:]
    resumed.set_epoch(1)
    assert digests(resumed) == digests(first)


def test_the_command_takes_a_states_shares_as_they_are(tmp_path, texts, small, small_file):
    paths = [write(tmp_path / f"{number}.jsonl", texts[number::3]) for number in range(3)]
    sources = [Source(path, weight=weight) for path, weight in zip(paths, (1, 1, 4), strict=True)]
    digests(loader := PackedLoader(PackedDataset(sources, small, 32), 2), 3)
    state = put(tmp_path / "state", json.dumps(loader.state_dict()))
    assert main(["peek", *paths, "--tokenizer", small_file, "--state", str(state)]) == 0


def test_ranks_skip_alike(words):
    steps, states = zip(*run_on_ranks(words.folder / "a", 3, 40, epochs=None), strict=True)
    ranks = [unique.loader(words.folder / "a", states[4], 3, rank=rank, world_size=2, epochs=None) for rank in range(2)]
    assert [loader.skip(30) for loader in ranks] == [30, 30]
    assert rows_of(*(next(iter(loader)) for loader in ranks)) == steps[35]


def repeats_32_times(ids):
    return any(
        ids[start : start + period] * 32 == ids[start : start + 32 * period]
        for period in range(1, 14)
        for start in range(len(ids) - 32 * period + 1)
    )


@pytest.mark.parametrize("width", [31, 32, 67, 450])
def test_repetition_is_found_as_a_plain_search_finds_it(width):
    rng, rows = random.Random(width), []
    for _ in range(300):
        unit = [rng.randrange(3) for _ in range(rng.choice([1, 1, 2, 2, 3, 7, 13, 14]))]
        run = (unit * 33)[: 32 * len(unit) - rng.choice([0, 0, 1])]
        row = [
            *rng.sample(range(9, 999), rng.randrange(max(1, width + 3 - len(run)))),
            *run,
            *range(1000, 1000 + width),
        ]
        rows.append(row[:width])
    filled = np.array([rng.choice([width, width, rng.randrange(width)]) for _ in rows])
    wanted = [repeats_32_times(row[:size]) for row, size in zip(rows, filled, strict=True)]
    assert is_repetitive(np.array(rows, np.int32), filled).tolist() == wanted
    assert sum(wanted) > 9 or width == 31


@pytest.mark.parametrize("options", [{}, {"packing": "none"}, {"objective": "mlm"}])
def test_the_guard_takes_only_labels_and_can_be_switched_on_at_a_resume(tmp_path, small, texts, options):
    path = write(tmp_path / "a.jsonl", [text + " the a" * 50 * (number % 9 == 0) for number, text in enumerate(texts)])
    plain, guarded = (
        PackedLoader(PackedDataset(path, small, 128, buffer_bytes=9000, skip_repetition=on, **options), 4)
        for on in (False, True)
    )
    digests(plain, 9)
    guarded.load_state_dict(plain.state_dict())
    before, after = joined(plain), joined(guarded)
    tokens = torch.where(before["labels"] == -100, before["input_ids"], before["labels"])
    is_real = before["labels"] != -100 if "attention_mask" not in before else before["attention_mask"].bool()
    wanted = torch.tensor([repeats_32_times(row[real].tolist()) for row, real in zip(tokens, is_real, strict=True)])
    assert after["input_ids"].equal(before["input_ids"])
    assert after["labels"].equal(before["labels"].masked_fill(wanted[:, None], -100))
    assert guarded.stats.repetitive_blocks == guarded.metrics()["data/repetitive_blocks"] == wanted.sum() > 9
    assert guarded.stats.targets == (after["labels"][:, "objective" not in options :] != -100).sum()
