"""The loader for torchtitan, against its own loader, and inside its own training script."""

import importlib
import json
import sys
from collections import Counter
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from forked import run_ranks
from support import documents, prose, write, write_files
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing

from streampack import Chat, StreamPackError

pytestmark = [
    pytest.mark.skipif(not find_spec("torchtitan"), reason="torchtitan is not installed; `make test` installs it"),
    pytest.mark.slow,
    pytest.mark.xdist_group("torchtitan"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
TEXTS = documents(90, lines=1)
BLOCK, BOS, EOS = 32, 0, 1


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Not at the top, where every run of pytest would wait for it."""
    global TitanLoader, HuggingFaceTokenizer
    import torchtitan_shims

    torchtitan_shims.allow_import()
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    from streampack.integrations.torchtitan import TitanLoader


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("titan"), TEXTS, 4)


@pytest.fixture(scope="module")
def wrap(imported, tmp_path_factory):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(prose()[:500], 500, show_progress=False, special_tokens=["<s>", "</s>", "<|im_end|>"])

    def wrap(frame="$A", **names):
        folder = tmp_path_factory.mktemp("assets")
        trained.post_processor = TemplateProcessing(frame, special_tokens=[("<s>", BOS), ("</s>", EOS)])
        trained.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(names))
        return HuggingFaceTokenizer(tokenizer_path=str(folder))

    return wrap


@pytest.fixture(scope="module")
def tokenizer(wrap):
    return wrap(bos_token="<s>", eos_token="</s>")


def build(config, tokenizer, block=BLOCK, tokens=4 * BLOCK):
    sizes = {"max_context_length": block, "num_tokens_per_microbatch": tokens}
    return config.build(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, **sizes)


def once(source, **fields):
    return TitanLoader.Config(source=source, repeat=False, **fields)


def pairs(batches):
    """How often each input has each target."""
    found = (zip(batch.input.tolist(), batch.labels.tolist(), strict=True) for batch in batches)
    return Counter(pair for own in found for pair in own if pair[1] != -100)


def targets_of(texts, tokenizer):
    return Counter(id for text in texts for id in tokenizer.encode(text, add_bos=False, add_eos=True))


def sequences(batch):
    """The inputs and labels of each stretch that attention keeps to itself, without the padding."""
    starts = (batch.positions == 0).nonzero().flatten().tolist()
    for start, end in zip(starts, [*starts[1:], len(batch.input)], strict=True):
        assert batch.positions[start:end].tolist() == list(range(end - start))
        assert len(set(batch.padding_mask[start:end].tolist())) == 1
        if not batch.padding_mask[start]:
            yield batch.input[start:end].tolist(), batch.labels[start:end].tolist()


@pytest.mark.parametrize(
    "assets",
    [
        {"bos_token": "<s>", "eos_token": "</s>"},
        {"bos_token": "<s>", "eos_token": "</s>", "frame": "<s> $A </s>"},
        {"bos_token": "</s>", "eos_token": "</s>"},
        {"eos_token": "<|im_end|>", "frame": "<s> $A"},
    ],
)
def test_it_trains_on_what_torchtitans_own_loader_does(corpus, wrap, assets):
    from torchtitan.components import data
    from torchtitan.components.data.text_datasets import TextProcessor

    tokenizer = wrap(**assets)
    before = tokenizer.tokenizer.to_str()
    rows = data.IndexedJsonlSource.Config(patterns=(f"{corpus}/*.jsonl",))
    packed = data.ConcatThenSplitPackingConfig(
        dataset=data.SingleDatasetConfig(source=rows, processor=TextProcessor.Config())
    )
    theirs = list(build(data.GrainDataLoader.Config(dataset=packed, repeat=False, max_num_documents=99), tokenizer))
    ours = list(build(once(corpus), tokenizer))
    assert pairs(ours) == pairs(theirs) and pairs(ours).total() > 3000
    assert type(ours[0]) is type(theirs[0]) and tokenizer.tokenizer.to_str() == before
    for name in ("input", "labels", "positions", "padding_mask", "loss_token_counts", "routing_token_counts"):
        assert len({(getattr(one, name).shape, getattr(one, name).dtype) for one in ours + theirs}) == 1


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
@pytest.mark.parametrize("depth", [0, 2])
def test_positions_padding_and_counts(corpus, tokenizer, packing, depth):
    from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document as edges_of

    config = once(corpus, options={"packing": packing}, num_mtp_layers=depth)
    batches, real = list(build(config, tokenizer, tokens=7 * BLOCK)), 0
    for batch in batches:
        own = list(sequences(batch))
        assert all(ids[1:] == labels[:-1] and BOS not in ids[1:] and EOS not in ids[:-1] for ids, labels in own)
        assert batch.positions.max() < BLOCK and (batch.labels[batch.padding_mask] == -100).all()
        targets = [sum(label != -100 for _, labels in own for label in labels[ahead:]) for ahead in range(depth + 1)]
        assert batch.loss_token_counts.tolist() == (targets if depth else targets[0])
        routed = [sum(len(ids[ahead:]) for ids, _ in own) for ahead in range(depth + 1)]
        assert batch.routing_token_counts.tolist() == routed
        # It asserts that the documents and the stretches of padding fit its fixed room.
        edges_of(batch.positions, padding_mask=batch.padding_mask, max_num_documents=len(own), max_context_length=BLOCK)
        real += routed[0]
    expected = targets_of(TEXTS, tokenizer)
    assert Counter(target for _, target in pairs(batches).elements()) == expected
    assert real == expected.total() + len(TEXTS) and batches[-1].padding_mask.any()


def test_a_prompt_has_no_target_and_is_no_padding(chatty, tokenizer, tmp_path):
    turns = [{"role": "user", "content": "Say a number."}, {"role": "assistant", "content": "Seven."}]
    write(tmp_path / "chats.jsonl", [{"messages": turns}])
    config = once(tmp_path / "chats.jsonl", options={"tokenizer": chatty, "processor": Chat()})
    (batch,) = build(config, tokenizer, block=256, tokens=256)
    assert chatty.decode(batch.labels[batch.labels >= 0]) == "Seven.<|im_end|>"
    assert "Say a number." in chatty.decode(batch.input[~batch.padding_mask]) and batch.padding_mask.any()


def test_a_microbatch_with_no_target_gets_no_stand_in(tokenizer, tmp_path):
    write(tmp_path / "a.jsonl", TEXTS[:1])
    size = len(tokenizer.encode(TEXTS[0], add_bos=True, add_eos=False))  # so that the EOS alone is left over
    batches = build(once(tmp_path / "a.jsonl", options={"packing": "none"}), tokenizer, block=size, tokens=size)
    assert sorted(int(batch.loss_token_counts) for batch in batches) == [0, size]


def test_repeat_and_epochs(corpus, tokenizer):
    single = list(build(once(corpus), tokenizer))
    assert pairs(build(once(corpus, options={"epochs": 2}), tokenizer)) == pairs(single + single)
    endless = list(islice(build(TitanLoader.Config(source=corpus), tokenizer), 3 * len(single)))
    assert len(endless) == 3 * len(single) and not any(batch.padding_mask.any() for batch in endless)


def test_a_run_that_has_had_its_last_batch_stays_finished(corpus, tokenizer):
    loader, resumed = build(once(corpus), tokenizer), build(once(corpus), tokenizer)
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[-1])
    assert not list(resumed)


def test_too_many_documents_stop_the_run_and_it_resumes_with_more_room(corpus, tokenizer):
    whole = list(build(once(corpus), tokenizer))
    counts = [len(list(sequences(batch))) for batch in whole]
    first = counts.index(most := max(counts))
    assert len(list(build(once(corpus, max_num_documents=most), tokenizer))) == len(whole)
    loader = build(once(corpus, max_num_documents=most - 1), tokenizer)
    states = [loader.state_dict()]
    with pytest.raises(StreamPackError, match=f"has {most} documents.*Set max_num_documents={4 * most} "):
        states.extend(loader.state_dict() for _ in loader)
    resumed = build(once(corpus, max_num_documents=4 * most), tokenizer)
    resumed.load_state_dict(states[-1])
    assert [batch.input.tolist() for batch in resumed] == [batch.input.tolist() for batch in whole[first:]]


def test_held_out_rows_come_once_each_time_and_are_not_trained_on(corpus, tokenizer):
    config = once(corpus, validation=0.2)
    held_out = config.held_out()
    held_out.repeat = True  # as the validator sets it
    alone = pairs(build(held_out, tokenizer))
    loader = build(config, tokenizer)
    for _ in range(2):
        validation = build(held_out, tokenizer)
        assert pairs(validation) == alone
        validation.close()
    assert alone and alone + pairs(loader) == pairs(build(once(corpus), tokenizer))
    with pytest.raises(ValueError, match=r"held_out\(\).*close the first"):
        build(config, tokenizer)
    loader.close()
    assert alone + pairs(build(config, tokenizer)) == pairs(build(once(corpus), tokenizer))


def test_validation_keeps_its_rows_when_a_resumed_run_has_more_files(tokenizer, tmp_path):
    def start():
        config = once(tmp_path, validation=600, options={"allow_changes": "files"})
        return build(config, tokenizer), config.held_out()

    write(tmp_path / "a.jsonl", TEXTS)
    loader, held_out = start()
    next(iter(loader))
    before = pairs(build(held_out, tokenizer))
    write(tmp_path / "b.jsonl", documents(300, seed=1, lines=1))
    resumed, held_out = start()
    assert not pairs(build(held_out, tokenizer)) >= before  # a new run holds out other rows
    resumed.load_state_dict(loader.state_dict())
    assert pairs(build(held_out, tokenizer)) >= before


def test_mistakes_are_refused_before_the_first_batch(corpus, tokenizer, wrap):
    with pytest.raises(ValueError, match="a multiple, such as 96"):
        build(once(corpus), tokenizer, tokens=100)
    with pytest.raises(ValueError, match="decides block_size and objective"):
        build(once(corpus, options={"objective": "mlm", "block_size": 8}), tokenizer)
    with pytest.raises(ValueError, match="repeat=False"):
        build(TitanLoader.Config(source=corpus, options={"epochs": 2}), tokenizer)
    with pytest.raises(ValueError, match="Nothing is held out"):
        once(corpus).held_out()

    expected, unnamed = pairs(build(once(corpus), wrap(eos_token="</s>"))), wrap()
    with pytest.raises(ValueError, match="names no eos_token"):
        build(once(corpus), unnamed)
    assert pairs(build(once(corpus, options={"separator": "</s>"}), unnamed)) == expected

    class Own(HuggingFaceTokenizer):
        def encode(self, text, **_):
            return list(text.encode())

    own = Own(tokenizer_path=unnamed.tokenizer_path)
    with pytest.raises(TypeError, match="how Own makes its ids"):
        build(once(corpus), own)
    assert pairs(build(once(corpus, options={"tokenizer": unnamed.tokenizer}), own)) == expected


@pytest.mark.parametrize("release", ["0.3.0", "0.5.0"])
def test_another_release_is_refused(monkeypatch, release):
    monkeypatch.setattr("importlib.metadata.version", lambda name: release)
    with pytest.raises(ImportError, match=f"torchtitan 0.4.0, and you have {release}"):
        importlib.reload(sys.modules[TitanLoader.__module__])


JOBS = [
    {"name": "killed", "output": "killed", "ranks": 2, "killed_at": 4},  # before it can save that step
    {"name": "resumed", "output": "killed", "ranks": 2, "async_mode": "async"},
    {"name": "alone", "output": "killed", "ranks": 1, "from": 2},
    {"name": "dry", "output": "dry", "ranks": 1, "pretends": 2},
    {"name": "pairs", "output": "pairs", "ranks": 4, "in_pairs": True},
]


@pytest.fixture(scope="module")
def jobs_folder(corpus, tokenizer, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("jobs"), Path(__file__).with_name("torchtitan_program.py")
    run_ranks(1, program, corpus, tokenizer.tokenizer_path, folder, json.dumps(JOBS))
    return folder


@pytest.fixture
def noted(jobs_folder):
    def noted(job, key, rank=0):
        lines = map(json.loads, (jobs_folder / f"{job}-{rank}.jsonl").read_text().splitlines())
        return [line[key] for line in lines if key in line]

    return noted


def test_the_example_is_killed_and_resumes_exactly(noted):
    assert noted("killed", "step") == [1, 2, 3, 4] and noted("resumed", "step") == [3, 4]
    assert noted("resumed", "loss") == noted("killed", "loss")[2:]
    first, last = noted("killed", "validation")
    assert noted("resumed", "validation") == [last] and last < first
    for rank in range(2):
        assert noted("resumed", "blocks", rank) == noted("killed", "blocks", rank)[4:]
    assert len({tuple(block) for rank in range(2) for own in noted("killed", "blocks", rank) for block in own}) == 32


def test_the_example_resumes_on_one_rank_with_the_same_steps(noted):
    for step in range(2):
        on_two = (own for rank in range(2) for own in noted("killed", "blocks", rank)[4 + 2 * step :][:2])
        on_one = noted("alone", "blocks")[4 * step :][:4]
        assert sorted(block for own in on_one for block in own) == sorted(block for own in on_two for block in own)
    assert noted("alone", "loss") == pytest.approx(noted("killed", "loss")[2:], rel=1e-4)


def test_a_dry_run_waits_for_no_rank_that_it_only_pretends_to_have(noted):
    assert noted("dry", "blocks") == noted("killed", "blocks") and len(noted("dry", "validation")) == 2


def test_ranks_of_a_replica_share_their_batches_and_all_end_together(noted, jobs_folder, corpus, tokenizer):
    def count(steps):
        return Counter(id for targets in steps for id in targets)

    first, its_twin, second, other_twin = (noted("pairs", "targets", rank) for rank in range(4))
    assert first == its_twin and second == other_twin and len(first) == len(second) > 4
    assert count(first + second) == targets_of(TEXTS, tokenizer)
    loader = build(once(corpus, options={"buffer_bytes": 2000}), tokenizer)
    dcp.load({"dataloader": loader}, checkpoint_id=jobs_folder / "pairs")
    assert count(batch.labels[batch.labels >= 0].tolist() for batch in loader) == count(first[3:] + second[3:])
