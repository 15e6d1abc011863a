"""Many ranks: simulated in this process, and real ones on gloo."""

import json
import shutil
import signal
import sys
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import unique
from forked import run_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Server
from support import digests, expected_counts, finish, free_port, put, real_tokens, start_ranks, write, write_files

from streampack import PackedDataset, PackedLoader, Preemption, StateError, guard_loss
from streampack.runtime.cluster import usable_cpus

PROGRAM = Path(__file__).with_name("ranks_program.py")


def loaders(source, tokenizer, world_size, batch_size, **options):
    options = {"buffer_bytes": 5000, "world_size": world_size, **options}
    return [
        PackedLoader(PackedDataset(source, tokenizer, 32, rank=rank, **options), batch_size)
        for rank in range(world_size)
    ]


def global_batch(ranks, accumulation):
    batches = [batch for loader in ranks for batch in islice(loader, accumulation)]
    return sorted(row for batch in batches for row in torch.cat([batch["input_ids"], batch["labels"]], 1).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"objective": "mlm", "packing": "best-fit"}])
def test_global_batches_survive_changes_of_hardware(corpus, small, options, caplog):
    reference, states = loaders(corpus, small, 4, 6, epochs=None, **options), None
    for world_size, batch_size in ((4, 6), (3, 4), (8, 3), (1, 8), (6, 2)):
        ranks = loaders(corpus, small, world_size, batch_size, epochs=None, **options)
        for loader in ranks if states else ():
            loader.load_state_dict(states)
        for _ in range(25):
            assert global_batch(ranks, 24 // world_size // batch_size) == global_batch(reference, 1)
        states = [loader.state_dict() for loader in ranks]
    assert "replayed" not in caplog.text


@pytest.mark.slow
@settings(max_examples=12)
@given(jobs=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 12)), min_size=2, max_size=4))
def test_any_change_of_ranks_and_batch_size_loses_nothing(corpus, texts, small, jobs):
    found, states = Counter(), None
    for number, (world_size, batch_size, steps) in enumerate(jobs, 1):
        ranks = loaders(corpus, small, world_size, 64 if number == len(jobs) else batch_size)
        for loader in ranks:
            if states:
                loader.load_state_dict(states)
            found.update(real_tokens(loader if number == len(jobs) else islice(loader, steps)))
        states = [loader.state_dict() for loader in ranks]
    assert found == expected_counts(small, texts)


def test_states_of_different_steps_are_refused(corpus, small):
    ranks = loaders(corpus, small, 2, 2)
    digests(ranks[0], 2), digests(ranks[1], 3)
    with pytest.raises(StateError, match="different steps"):
        ranks[0].load_state_dict([loader.state_dict() for loader in ranks])


def test_warnings_name_the_remedy_once(corpus, small, caplog):
    for loader in loaders(corpus, small, 9, 2, lanes=2):
        next(iter(loader))
    assert caplog.text.count("init_process_group") == caplog.text.count("would suit better: 1, 2.") == 1


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3"}, (1, 3)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_NTASKS": "3"}, (2, 3)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, (0, 1)),  # sbatch without srun starts one process
    ],
)
def test_rank_comes_from_the_launcher(corpus, small, monkeypatch, variables, rank):
    dataset = PackedDataset(corpus, small, 32, buffer_bytes=5000)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert digests(PackedLoader(dataset, 2), 5) == digests(loaders(corpus, small, rank[1], 2)[rank[0]], 5)


@pytest.mark.parametrize("objective", ["clm", "mlm", "mlm-nsp"])
def test_filler_adds_no_gradient_and_no_nan(small, objective):
    import transformers

    sizes = {"vocab_size": len(small), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    kind = {"clm": "GPT2LMHeadModel", "mlm": "BertForMaskedLM", "mlm-nsp": "BertForPreTraining"}[objective]
    model = getattr(transformers, kind)(getattr(transformers, kind).config_class(**sizes))
    rows = ["one\ntwo\nthree"] * 12
    (batch,) = loaders(lambda: rows, small, 2, 32, objective=objective)[0]
    filler = {name: values[-2:] for name, values in batch.items()}
    loss = model(**filler).loss
    assert loss.isnan() and guard_loss(loss, filler) == 0
    guard_loss(loss, filler).backward()
    assert all(not parameter.grad.any() for parameter in model.parameters() if parameter.grad is not None)
    assert guard_loss(loss, batch).isnan()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, corpus, texts):
    folder = tmp_path_factory.mktemp("ranks")
    shutil.copytree(corpus, folder / "corpus")
    for name, rows in (("a.jsonl.gz", texts[:100]), ("b.jsonl.gz", texts[100:110]), ("c.jsonl", [])):
        write(folder / "uneven" / name, rows)
    write_files(folder / "one", texts[:110], 1)
    write_files(folder / "tiny", texts[:1], 1)
    return folder


@pytest.fixture(scope="module")
def run(folder, small_file):
    def run(world_size, scenarios, is_forked=True, **env):
        for old in folder.glob("rank*.json"):
            old.unlink()
        command = world_size, PROGRAM, scenarios, folder, small_file
        outputs = run_ranks(*command, env=env) if is_forked else finish(start_ranks(*command, env=env))
        assert "replayed" not in "".join(outputs)
        return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]

    return run


@pytest.mark.slow
def test_finite_pass_gives_equal_batches_and_every_token(run, small, texts):
    results = [result["finite_passes"] for result in run(3, "finite_passes")]
    for case in results[0]:
        assert results[0][case]["shapes"] == results[1][case]["shapes"] == results[2][case]["shapes"], case
        found = Counter(id for result in results for id in result[case]["tokens"])
        expected = expected_counts(small, texts[: 1 if "tiny" in case else 110])
        assert not expected - found, case
        assert (found - expected).total() <= sum(result[case]["repeated"] for result in results) < 3 * 64, case


@pytest.mark.slow
def test_rank_zeros_state_serves_all_and_dcp_changes_the_world_size(run, folder, small):
    results = run(3, "uneven_ranks_and_two_loaders,save_with_dcp")
    uneven = [result["uneven_ranks_and_two_loaders"] for result in results]
    for index, text in enumerate((lambda row: row["text"], lambda row: row["text"][:99])):
        state = uneven[0]["states"][index]
        assert len(state["bookmarks"]) == 3
        for rank in range(3):
            options = {"text": text, "epochs": None, "buffer_bytes": 6000, "rank": rank, "world_size": 3}
            loader = PackedLoader(PackedDataset(folder / "corpus", small, 64, **options), 4)
            loader.load_state_dict(state)
            assert digests(loader, 10) == uneven[rank]["after"][index][:10]

    resumed = [result["load_with_dcp"] for result in run(2, "load_with_dcp")]
    assert [result["bookmarks"] for result in resumed] == [3, 3]
    for step in range(3):
        expected = sorted(row for result in results for row in result["save_with_dcp"][step])
        assert sorted(row for result in resumed for row in result["batches"][step]) == expected


@pytest.mark.slow
def test_a_run_changes_on_real_ranks_where_rank_zero_alone_saves(run, folder):
    files, found = unique.Corpus(folder / "words"), Counter()
    files.fill("a", 5, 500), files.fill("b", 3, 500)
    jobs = [
        (3, 25, {"a": {"weight": 1}}, {}),
        (2, 2, {"b": {"weight": 3}, "a": {"weight": 1}}, {"block_size": 24, "allow_changes": True}),
        (3, None, {"a": {"weight": 1}, "b": {"weight": 1}}, {"packing": "best-fit", "allow_changes": True}),
    ]
    for number, (world_size, steps, sources, options) in enumerate(jobs):
        job = json.dumps({"resumes": number > 0, "steps": steps, "sources": sources, "options": options})
        # Only new interpreters hash strings differently, so one job has those.
        results = [result["changing_run"] for result in run(world_size, "changing_run", number != 1, JOB=job)]
        assert len({result["steps"] for result in results}) == 1
        found.update(word for result in results for word in result["words"])
        if steps:
            files.add(f"a/late{number}.jsonl.gz")
            assert max(found.values()) == 1
    # A rank for which the last step has no block gets a stand-in.
    stand_ins = [result["repeated"] for result in results]
    assert not files.words() - found and (found - files.words()).total() <= sum(stand_ins)
    assert min(stand_ins) == 0 and max(stand_ins) <= 16


@pytest.fixture(scope="module")
def lopsided(folder):
    """One row holds most of the text, so one lane is far longer than the others."""
    files = unique.Corpus(folder / "lopsided")
    files.fill("a", 3, 300)
    files.texts["long"] = [" ".join(files.documents(2500))]
    write(folder / "lopsided" / "a" / "long.jsonl", files.texts["long"])
    return files


def steps_of_one_rank(folder, global_batch, passes=2, **options):
    loader = unique.loader(folder, batch_size=global_batch, **options)
    batches = [batch for _ in range(passes) for batch in loader]
    steps = [torch.cat([batch["input_ids"], batch["labels"]], 1).tolist() for batch in batches]
    return [[row for row in step if any(row[:16])] for step in steps]  # without filler


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lanes": 3}, {"lanes": 4, "objective": "mlm"}])
def test_ranks_share_the_last_blocks_and_get_the_steps_of_one_rank(run, folder, lopsided, options):
    expected, steps, repeated = steps_of_one_rank(lopsided.folder, 6, **options), [], 0
    first_pass = len(steps_of_one_rank(lopsided.folder, 6, 1, **options))
    for world_size, count in ((3, first_pass - 7), (2, 4), (3, None)):
        job = json.dumps({"options": options, "global_batch": 6, "resumes": bool(steps), "steps": count})
        results = [result["end_of_a_pass"] for result in run(world_size, "end_of_a_pass", JOB=job)]
        first = len(steps) + 1
        steps += zip(*(result["steps"] for result in results), strict=True)
        ends = [number in (first_pass, len(expected)) for number in range(first, len(steps) + 1)]
        assert all(result["ends"] == ends for result in results)
        repeated += sum(result["repeated"] for result in results)
    stand_ins = 0
    for step, rows in zip(steps, expected, strict=True):
        assert all(any(label != -100 for row in batch for label in row[17:]) for batch in step), "a loss of NaN"
        found = Counter(tuple(row) for batch in step for row in batch if any(row[:16]))
        assert sum(map(len, step)) == 6 and not Counter(map(tuple, rows)) - found
        stand_ins += sum(sum(map(bool, row[:16])) for row in (found - Counter(map(tuple, rows))).elements())
    assert stand_ins == repeated < 2 * 6 * 16

    state, dataset = json.loads((folder / "ending.json").read_text()), unique.dataset(lopsided.folder, **options)
    for step in (2, first_pass - 5, first_pass, first_pass + 1, len(expected) - 1):
        batch = dataset.peek(state, step, 6).batch
        assert torch.cat([batch["input_ids"], batch["labels"]], 1).tolist() == expected[step - 1]


@pytest.mark.slow
def test_a_rank_makes_the_spare_blocks_that_it_has_come_too_late_for(run, lopsided):
    lanes = [len(list(unique.dataset(lopsided.folder, rank=rank, world_size=2))) for rank in range(2)]
    results = run(2, "lagging_rank", SLOW=lanes.index(min(lanes)))
    ids = torch.tensor([row[:16] for result in results for row in result["lagging_rank"]])
    assert max(lanes) > 3 * min(lanes) and len(ids) < sum(lanes) + 12
    assert not lopsided.words() - unique.words_of([{"input_ids": ids}])


@pytest.mark.slow
def test_a_shared_lane_is_tokenized_once_and_a_late_owner_changes_no_batch(run, folder):
    files = unique.Corpus(folder / "plain")
    files.fill("a", 8, 900, ["jsonl"])
    size = sum(len(text) for texts in files.texts.values() for text in texts)
    masked = {"objective": "mlm", "packing": "best-fit", "extras": ["document_ids"]}
    cases = [({"lanes": 4}, None, False), ({"lanes": 2, **masked}, None, False), ({"lanes": 1}, None, False)]
    cases += [({"lanes": 5, "epochs": None}, 90, False), ({"lanes": 2, "epochs": None}, 90, True)]
    results = run(3, "shared_lanes,old_loans", JOB=json.dumps(cases))
    for number, (options, steps, is_late) in enumerate(cases):
        ranks = [result["shared_lanes"][number] for result in results]
        alone = unique.loader(files.folder, batch_size=6, **options)
        expected = [torch.cat([batch["input_ids"], batch["labels"]], 1).tolist() for batch in islice(alone, steps)]
        found = [list(chain(*step)) for step in zip(*(rank["rows"] for rank in ranks), strict=True)]
        assert len(found) == len(expected) and list(map(sorted, found[:-1])) == list(map(sorted, expected[:-1]))
        tokenized, read = (sum(rank[key] for rank in ranks) for key in ("tokenized", "read"))
        if not steps:
            assert read == size <= tokenized < 1.1 * size  # the last step may need stand-ins
        else:  # each lane is a window ahead
            assert read == alone.stats.bytes and (is_late or tokenized < 1.25 * read)
    early, late = results[0]["old_loans"]
    assert late < early + 20


@pytest.mark.slow
def test_workers_that_cannot_agree_with_the_other_ranks_are_refused(run):
    for result in run(2, "workers_in_a_group"):
        found = result["workers_in_a_group"]
        assert "epochs=None" in found["finite"] and "set_epoch" in found["unfinished"] and found["remedy"] == 2


@pytest.mark.slow
def test_equal_data_ranks_get_equal_batches(run):
    first, first_twin, second, second_twin = (result["tensor_parallel"] for result in run(4, "tensor_parallel"))
    assert first == first_twin != second == second_twin and len(first) == len(second)


@pytest.mark.slow
def test_ranks_that_disagree_get_errors(run):
    results = [result["misuse"] for result in run(2, "misuse")]
    assert all("init_process_group" in result["iterator from before the group"] for result in results)
    assert all("same files, tokenizer, seed" in result["own seed"] for result in results)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "message"), [(1, "Rank 1 has given no sign of life"), (0, "Lost the other ranks")])
def test_waiting_for_a_dead_peer_ends_in_an_error(run, victim, message):
    (survivor,) = run(2, "peer_dies", VICTIM=victim)
    assert message in survivor["peer_dies"]


@pytest.mark.slow
def test_a_frozen_host_of_the_store_is_logged_and_blocks_nothing(run):
    result = run(2, "store_host_freezes")[1]["store_host_freezes"]
    assert result["slot"] == 8 and "store has not answered" in result["log"] and "does not answer" in result["error"]


@pytest.mark.slow
def test_a_late_or_slow_rank_is_no_disagreement_and_old_keys_are_deleted(run):
    for result in run(2, "slow_rank"):
        assert result["slow_rank"]["left"] <= result["slow_rank"]["most"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["a process group", "torchrun, before any group"])
def test_real_ranks_list_the_hub_once(run, tmp_path, texts, small_file, launcher):
    write_files(tmp_path / ("a" * 40), texts, 2, "jsonl.gz")
    with Server(tmp_path) as hub:
        hub.commits = ["a" * 40]
        if launcher == "a process group":
            first, second = run(2, "shared_listing", HUB=hub.url)
            assert first == second
        else:
            program = f"from streampack import *; PackedDataset(Source.from_hub('org/data'), {small_file!r})"
            options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
            command = ["-m", "torch.distributed.run", *options, sys.executable, "-c", program]
            finish(start_ranks(1, *command, env={"HF_ENDPOINT": hub.url}))
        # One rank also looks whether the two files begin with the same rows; for a run, also whether they are sorted.
        assert (hub.count("api"), hub.count("resolvers")) == (2, 4 if launcher == "a process group" else 2)


@pytest.mark.slow
def test_a_rank_that_is_slow_to_look_something_up_is_waited_for(run):
    first, second = run(2, "slow_look_up")
    assert first == second


def test_preemption_needs_no_gloo(monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(dist, "new_group", None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with Preemption() as preemption:
            assert not preemption.should_stop()
            signal.raise_signal(signal.SIGUSR1)
            assert preemption.should_stop()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": 300_000, "cpu/cpu.cfs_period_us": 100_000}, 3),
        (
            "4:cpu,cpuacct:/job/a",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": 50_000, "cpu,cpuacct/job/cpu.cfs_period_us": 100_000},
            1,
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 64),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
    ],
)
def test_cpus_are_counted_in_both_versions_of_control_groups(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    put(tmp_path / "proc/self/cgroup", f"7:memory:/other\n{groups}\n")
    for name, value in files.items():
        put(tmp_path / "sys/fs/cgroup" / name, f"{value}\n")
    assert usable_cpus(tmp_path) == cpus


@pytest.mark.slow
def test_ranks_agree_on_a_stop_without_waiting_for_each_other(run):
    first, second = (result["signals_with_only_nccl"] for result in run(2, "signals_with_only_nccl"))
    assert first == second and 41 <= first[0] <= 50 and 41 <= first[1] <= 50


@pytest.mark.slow
def test_all_ranks_stop_at_one_step(run):
    first, second = (result["signals"] for result in run(2, "signals"))
    assert first == second
    assert first["signalled"] == [5, 5, 5, 5] and first["restored"]
