"""A model that is split over real processes on gloo, against the same model in one."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from forked import run_ranks
from parallel_models import TRAINING, Attender, dataset, llama, outcome
from support import ROOT, digests, finish, needs, start_ranks

from streampack import CausalLM, PackedLoader, PackedTrainer, evaluate

pytestmark = [pytest.mark.slow, needs("torch", "2.10"), needs("transformers", "5.27")]
DEEPSPEED = Path(sys.prefix, "deepspeed")


@pytest.fixture
def run(tmp_path, small_folder):
    def run(world_size, scenario):
        command = world_size, Path(__file__).with_name("parallel_program.py"), scenario, tmp_path, small_folder
        if scenario.endswith("ulysses"):  # Accelerate looks for DeepSpeed when it is imported
            paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests", DEEPSPEED]))
            finish(start_ranks(*command, env={"PYTHONPATH": paths, "DS_ACCELERATOR": "cpu"}))
        else:
            run_ranks(*command)
        return [torch.load(tmp_path / f"{rank}.pt", weights_only=False)[scenario] for rank in range(world_size)]

    return run


def assert_refused(refusals):
    assert all(expected in str(message) for expected, message in refusals.items()), refusals


def test_the_ranks_of_a_replica_get_the_same_batches(run, small):
    ranks = run(4, "replicas")
    assert len({results["before any mesh"][0] for results in ranks}) == 4
    for mesh, replicas in (("dp tp", [0, 0, 1, 1]), ("pp ep dp_shard", [0, 1, 0, 1])):
        for results, replica in zip(ranks, replicas, strict=True):
            found, twin = results[mesh], ranks[replicas.index(replica)][mesh]
            alone, resumed = (PackedLoader(dataset(small, rank=replica, world_size=2), 2) for _ in range(2))
            resumed.load_state_dict(ranks[3][mesh]["state"])
            assert found["batches"] == digests(alone, 5) and found["rest"] == twin["rest"]
            assert found["rest"][:1] == digests(resumed, 1) and len(found["rest"]) == len(ranks[0][mesh]["rest"])
    for results in ranks:
        assert results["by hand"] == results["pp ep dp_shard"]["batches"]
        assert results["evaluation"] == pytest.approx(evaluate(llama(small), dataset(small, lanes=2)), rel=1e-5)
        assert_refused(results["refusals"])


def test_ranks_of_one_replica_with_different_seeds_are_stopped(run):
    assert all("not at the same place in the same stream" in str(message) for message in run(2, "other_seeds"))


def test_context_ranks_get_the_loss_and_gradients_of_one_rank_on_whole_blocks(run, small):
    ranks = run(4, "context")
    for isolate, model in ((None, llama(small)), ("flex", Attender(len(small)))):
        options = {"isolate": isolate and "mask", "packing": "best-fit" if isolate else "none"}
        replicas = [PackedLoader(dataset(small, rank=rank, world_size=2, **options), 2) for rank in range(2)]
        for step in range(3):
            model.zero_grad()
            for replica, loader in enumerate(replicas):
                batch = next(loader)
                targets = batch.pop("labels")[:, 1:].flatten()
                loss = torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].flatten(0, 1), targets)
                (loss / 2).backward()
                losses, counts, _ = zip(*(each[isolate][0][step] for each in ranks[2 * replica :][:2]), strict=True)
                torch.testing.assert_close(sum(losses) / 2, loss)
                assert counts == ((targets != -100).sum(),) * 2
            expected = [own.grad for own in model.parameters()]
            torch.testing.assert_close(ranks[3][isolate][0][step][2], expected, atol=1e-5, rtol=1e-4)
        alone = evaluate(model, dataset(small, is_mixture=True, **options))
        assert len(alone) == 6 and all(results[isolate][1] == pytest.approx(alone, rel=1e-5) for results in ranks)
    assert_refused(ranks[0]["refusals"])
    assert ranks[0]["with its own attention"] > 16


@pytest.mark.parametrize("kind", ["tensor_parallelism", "context_parallelism", "ulysses"])
def test_trainer_gives_the_losses_of_one_process_and_its_position(run, small, tmp_path, kind):
    if kind == "ulysses" and not DEEPSPEED.exists():
        pytest.skip("it needs DeepSpeed, which `make test` installs")
    arguments, model = transformers.TrainingArguments(tmp_path, **TRAINING), llama(small)
    losses, *position = outcome(PackedTrainer(model, arguments, train_dataset=dataset(small, packing="none")))
    figures = evaluate(model, dataset(small, packing="none", is_mixture=True))
    for found, logged in run(2, f"trainer_with_{kind}"):
        assert found == (pytest.approx(losses, rel=1e-4), *position) and len(losses) == 4
        assert {name: logged[f"eval_{name}"] for name in figures} == pytest.approx(figures, rel=1e-4)


def test_accelerate_tells_the_loader_of_its_replicas(run, small):
    batch, model = next(PackedLoader(dataset(small, packing="none"), 2)), llama(small)
    shifted = next(PackedLoader(dataset(small, packing="none", objective=CausalLM(shift=True)), 2))["shift_labels"]
    model(**batch).loss.backward()
    for results in run(2, "with_accelerate"):
        assert digests([results["tp_size"]]) == digests([batch])
        assert results["cp_size"]["shift_labels"][:, :-1].equal(shifted[:, :-1])
        torch.testing.assert_close(results["gradients"], [own.grad for own in model.parameters()], atol=1e-5, rtol=1e-4)


def test_lightning_tells_the_loader_of_its_replicas(run, small):
    expected = digests(PackedLoader(dataset(small), 2)), digests(PackedLoader(dataset(small), 3))
    assert run(2, "with_lightning") == [expected] * 2
