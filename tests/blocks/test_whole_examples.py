"""An example lies in one block, with its prompt, however it is packed and whatever changes."""

import random
import re
from collections import Counter
from itertools import chain, groupby, islice

import pytest
import unique
from chat_support import CHATML, expected
from chat_templates import TRAPS, twin
from support import (
    assert_resumes,
    conversations,
    digests,
    documents,
    expected_stream,
    ids_of,
    joined,
    prose,
    put,
    source_code,
    through_json,
    write_files,
    write_rows,
)
from tokenizers import SentencePieceBPETokenizer, processors
from transformers import AutoTokenizer
from unique import letter, targets_of, words_of

from streampack import (
    CausalLM,
    Chat,
    Completion,
    DataError,
    FillInMiddle,
    Function,
    PackedDataset,
    PackedLoader,
    Source,
    TokenIds,
)
from streampack.cli import main

SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
PACKINGS = ["concat", "best-fit", "none"]
KINDS = {
    "chat": lambda **options: Chat(template=unique.CHAT_TEMPLATE, **options),
    "completion": Completion,
    "function": lambda **options: Function(
        lambda row, seed: [(row["prompt"], False), (row["completion"], True)], **options
    ),
    "ids": TokenIds,
}


def spelled(ids):
    return "".join(letter(id) + ("\n" if id % 7 == 0 else " ") for id in ids)


def row_of(prompt, answer):
    """For any of the kinds."""
    turns = {"user": prompt, "assistant": answer}
    return {
        "messages": [{"role": role, "content": spelled(ids).strip()} for role, ids in turns.items()],
        "prompt": spelled(prompt),
        "completion": spelled(answer),
        "input_ids": prompt + answer,
        "labels": [-100] * len(prompt) + answer,
    }


class Words:
    """Examples, code and plain text in which no word occurs twice."""

    def __init__(self, folder, examples, most):
        rng, ids = random.Random(0), iter(range(len(unique.SPECIAL), unique.LETTERS))

        def take(most):
            return list(islice(ids, rng.randint(2, most)))

        self.examples = [(take(most), take(most)) for _ in range(examples)]
        self.code, self.text = ([take(120) for _ in range(18)] for _ in range(2))
        assert next(ids)
        self.paths = {
            "examples": write_files(folder / "examples", [row_of(*each) for each in self.examples], 3),
            "code": write_files(folder / "code", list(map(spelled, self.code)), 2),
            "text": write_files(folder / "text", list(map(spelled, self.text)), 2),
        }
        self.all = Counter(id for each in (*chain(*self.examples), *self.code, *self.text) for id in each)

    def loader(self, processor, block_size, state=None, weights=(1, 1, 1), **options):
        kinds = zip(self.paths.items(), weights, (processor, FillInMiddle(0.8), None), strict=True)
        sources = [Source(path, name=name, weight=weight, processor=kind) for (name, path), weight, kind in kinds]
        options = {"buffer_bytes": 2500, "lanes": 2, "allow_changes": True, **options}
        loader = PackedLoader(PackedDataset(sources, unique.letter_tokenizer(), block_size, **options), 2, threads=1)
        if state:
            loader.load_state_dict(through_json(state))
        return loader.with_guarded_loss()  # a stand-in would repeat words

    def check(self, batches):
        """Gives how many examples were met, whole or not."""
        starts = {id: (prompt + answer) for prompt, answer in self.examples for id in prompt + answer}
        names, met = dict(enumerate("uaPSM", unique.WORDS)) | {2: "."}, 0
        for ids in (ids for batch in batches for ids in batch["input_ids"].tolist()):
            words = [id for id in ids if id in starts]
            for example, own in groupby(words, starts.get):
                found, met = list(own), met + 1
                assert found == example[: len(found)]
            assert not re.search("[PSM]", re.sub(r"PSM\.", "", "".join(names.get(id, "") for id in ids)))
        return met


@pytest.mark.parametrize(("kind", "shift"), list(zip(KINDS, [False, True, False, True], strict=True)))
def test_examples_stay_whole_among_plain_text_and_every_target_comes_once(tmp_path, kind, shift):
    words = Words(tmp_path, 90, most=21)

    def loader():
        return words.loader(KINDS[kind](), 48, objective=CausalLM(shift))

    batches = list(loader())
    assert words.check(batches) == 90 and words_of(batches) == words.all
    assert targets_of(batches) == words.all - Counter(id for prompt, _ in words.examples for id in prompt)
    if kind == "chat":
        assert_resumes(loader, every=25, following=3)


@pytest.mark.parametrize(("kind", "packing"), list(zip(KINDS, [*PACKINGS, "concat"], strict=True)))
def test_what_does_not_fit_is_cut_or_left_out_and_counted(tmp_path, caplog, kind, packing):
    words, added = Words(tmp_path, 70, most=36), {"chat": 2}.get(kind, 1)
    words.examples.sort(key=lambda example: len(example[0]))
    rows = [row_of(*each) for each in words.examples if sum(map(len, each)) < 28 or each[0][0] % 4 == 0]
    dataset = PackedDataset(rows.copy, unique.letter_tokenizer(), 32, processor=KINDS[kind](), packing=packing)
    batches = list(loader := PackedLoader(dataset, 4))
    # A BOS and an EOS, or two roles and two EOS.
    sizes = [(len(row["input_ids"]) + 2 * added, row["labels"].count(-100) + 2 * added - 1) for row in rows]
    long = [(size, prompt) for size, prompt in sizes if size > 32]
    dropped = [size for size, prompt in long if prompt >= 32]
    stats = loader.stats
    assert words.check(batches) == len(rows) - len(dropped) and dropped and not stats.blocks_without_targets
    assert (stats.dropped_documents, stats.truncated_documents) == (len(dropped), len(long) - len(dropped))
    assert stats.tokens + stats.dropped_tokens == sum(size for size, _ in sizes)
    assert f"{len(long)} are longer than a block" in caplog.text


@pytest.mark.parametrize(("kind", "packing"), list(zip(KINDS, [*PACKINGS, "concat"], strict=True)))
def test_a_corpus_of_mostly_long_examples_is_refused_with_remedies_that_work(tmp_path, kind, packing):
    words = Words(tmp_path, 60, most=30)
    with pytest.raises(DataError, match=r"from examples.*too_long='truncate'") as caught:
        next(iter(words.loader(KINDS[kind](), 20, packing=packing, buffer_bytes=20_000)))
    size = int(re.search(r"block_size=(\d+)", str(caught.value))[1])
    assert words.check(words.loader(KINDS[kind](), size, packing=packing, buffer_bytes=20_000)) == 60
    assert words.check(words.loader(KINDS[kind](too_long="truncate"), 20, packing=packing)) > 15
    assert words_of(words.loader(KINDS[kind](too_long="split"), 20, packing=packing)) == words.all


def test_the_command_line_has_the_remedy(tmp_path, small_folder, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "Go:", "completion": text} for text in documents(20)])
    command = ["peek", str(path), "--tokenizer", small_folder, "--processor", "completion", "--block-size", "16"]
    assert main(command) and "--too-long truncate" in " ".join(capsys.readouterr().err.split())
    assert not main([*command, "--too-long", "truncate"])


def test_smaller_blocks_that_few_examples_fit_are_refused_at_the_change(tmp_path):
    words = Words(tmp_path, 90, most=21)
    digests(first := words.loader(Completion(), 48, buffer_bytes=20_000), 3)
    with pytest.raises(DataError, match="longer than a block of 12"):
        next(iter(words.loader(Completion(), 12, first.state_dict(), buffer_bytes=20_000)))


@pytest.mark.parametrize("seed", range(2))
def test_changes_cut_no_example_and_lose_nothing_uncounted(tmp_path, seed):
    rng, words = random.Random(seed), Words(tmp_path, 130, most=10)
    kind, state, batches, dropped = list(KINDS.values())[seed % 4], None, [], 0
    sizes = iter([90, 24, 40, 90, 40, 24])
    for steps in (3, 1, 4, 0, 5, None):
        size, weights = next(sizes), [rng.choice([1, 1, 5]) for _ in range(3)]
        loader = words.loader(kind(), size, state, weights, packing=rng.choice([*PACKINGS, "concat"]))
        batches += islice(loader, steps)
        state, dropped = loader.state_dict(), dropped + loader.stats.dropped_tokens
    assert words.check(batches) == 130 and words_of(batches) == words.all and not dropped


def test_what_smaller_blocks_cut_from_rows_that_were_read_ahead_is_counted_once(tmp_path):
    rows = [row_of([5], list(range(10, 70)))] * 40
    stats, state = [], None
    for size, steps in ((50, 2), (30, None)):
        options = {"processor": TokenIds(too_long="truncate"), "allow_changes": True}
        loader = PackedLoader(PackedDataset(rows.copy, unique.letter_tokenizer(), size, **options), 2)
        if state:
            loader.load_state_dict(state)
        digests(loader, steps)
        state = loader.state_dict()
        stats.append(loader.stats)
    assert sum(each.tokens + each.dropped_tokens for each in stats) == 40 * 63
    assert sum(each.truncated_documents for each in stats) == 40


@pytest.mark.parametrize(("text_weight", "most_padding"), [(0, 0.5), (1, 0.01)])
def test_plain_text_fills_the_gaps_between_real_conversations(tmp_path, chatty, text_weight, most_padding):
    chats = conversations(400)
    whole = expected(chatty, chats, twin(TRAPS["ChatML"]))
    chats, whole = zip(*(pair for pair in zip(chats, whole, strict=True) if 260 < len(pair[1]) <= 512), strict=True)
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    texts = documents(70, lines=60)
    sources = [
        Source(path, weight=1, processor=Chat(template=CHATML)),
        Source(write_files(tmp_path / "text", texts, 3), weight=text_weight),
    ]
    options = {"buffer_bytes": 50_000, "extras": ["source_ids", "document_ids"], "separator": chatty.eos_token}
    dataset = PackedDataset(sources, chatty, 512, **options)
    blocks, found, plain = joined(loader := PackedLoader(dataset, 8)), [], Counter()
    for block in zip(
        *(blocks[name].tolist() for name in ("source_ids", "document_ids", "input_ids", "labels")), strict=True
    ):
        last = None
        for (source, _), own in groupby(zip(*block, strict=True), lambda token: token[:2]):
            pairs = tuple((id, id == label) for *_, id, label in own)
            if source == 0:
                assert last in (None, chatty.eos_token_id), "a conversation follows a text that breaks off"
                found.append(pairs)
            elif source == 1:
                plain.update(id for id, is_target in pairs if is_target)
                last = pairs[-1][0]
    assert sorted(found) == sorted(whole) and len(found) > 100
    assert plain == Counter(expected_stream(chatty, texts) * text_weight)
    assert loader.stats.padding < most_padding * 512 * loader.stats.blocks
    assert dataset.estimate(full=True).blocks == pytest.approx(loader.stats.blocks, rel=0.03)


def test_unshuffled_examples_and_text_keep_their_order(tmp_path):
    words = Words(tmp_path, 90, most=21)
    batches = list(words.loader(Completion(), 48, weights=(1, 0, 1), shuffle=False, lanes=1))
    ids = joined(batches)["input_ids"].flatten().tolist()
    for wanted in ([id for example in words.examples for id in chain(*example)], list(chain(*words.text))):
        assert list(filter(set(wanted).__contains__, ids)) == wanted
    assert words.check(batches) == 90


def test_ready_rows_without_a_prompt_are_plain_text(small, texts):
    rows = [{"input_ids": ids, "labels": ids if len(ids) % 2 else [-100, *ids[1:]]} for ids in ids_of(small, texts)]
    plain, ready = (
        joined(PackedLoader(PackedDataset(data.copy, small, 64, shuffle=False, processor=kind), 64))["input_ids"]
        for data, kind in ((texts, None), (rows, TokenIds()))
    )
    assert ready.equal(plain)


def test_the_rest_of_a_packed_row_keeps_its_prompts_in_smaller_blocks(tmp_path):
    words = Words(tmp_path, 90, most=14)
    rows = [
        {name: [id for each in own for id in each[name]] for name in ("input_ids", "labels")}
        | {"seq_lengths": [len(each["input_ids"]) for each in own]}
        for own in ([row_of(*each) for each in words.examples[at::3]] for at in range(3))
    ]
    batches, state, dropped = [], None, 0
    for size, steps in ((32, 6), (20, None)):
        dataset = PackedDataset(rows.copy, unique.letter_tokenizer(), size, processor=TokenIds(), allow_changes=True)
        loader = PackedLoader(dataset, 2)
        if state:
            loader.load_state_dict(state)
        batches += islice(loader, steps)
        state, dropped = loader.state_dict(), dropped + loader.stats.dropped_tokens
    assert words.check(batches) == 90
    assert 0 < sum(len(row["input_ids"]) for row in rows) - words_of(batches).total() < dropped


@pytest.mark.parametrize(("packing", "isolate"), [("concat", "positions"), ("none", None)])
def test_long_code_is_rearranged_in_parts_that_fit(tmp_path, small_folder, packing, isolate):
    tokenizer = AutoTokenizer.from_pretrained(small_folder)
    tokenizer.add_tokens(SENTINELS, special_tokens=True)
    files = [
        "".join(source_code()[:20])[:150_000],
        "# 中文 é\nx = 1\n" * 300,
        *(each[:2500] for each in source_code()[9:30]),
    ]
    for number, text in enumerate(files):
        put(tmp_path / f"{number}.py.txt", text)
    options = {"packing": packing, "isolate": isolate, "extras": ["document_ids", "offsets"], "buffer_bytes": 40_000}
    source = Source(tmp_path, sample_by="document", processor=FillInMiddle(1, 0))
    blocks = joined(loader := PackedLoader(PackedDataset(source, tokenizer, 512, **options), 1))
    pre, found = tokenizer.convert_tokens_to_ids(SENTINELS[0]), {}
    places = loader.dataset.locate(blocks["document_ids"])
    for row, (ids, labels) in enumerate(zip(blocks["input_ids"], blocks["labels"], strict=True)):
        starts, end = (ids == pre).nonzero().flatten().tolist(), int((labels != -100).nonzero().max()) + 1
        assert starts[0] == 0 and (
            not isolate or (blocks["position_ids"][row] == 0).nonzero().flatten().tolist() == starts
        )
        for start, stop in zip(starts, [*starts[1:], end], strict=True):
            pattern = "<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)<.endoftext.>"
            prefix, suffix, middle = re.fullmatch(pattern, tokenizer.decode(ids[start:stop]), re.S).groups()
            where, offsets = places[row][start], blocks["offsets"][row, start:stop]
            first = where.start + int(offsets[offsets[:, 1] > 0, 0].min())
            found.setdefault(where.file, []).append((first, prefix + middle + suffix))
    assert sorted("".join(text for _, text in sorted(parts)) for parts in found.values()) == sorted(files)
    assert loader.stats.documents == len(files) and not loader.stats.dropped_tokens
    assert packing == "none" or loader.stats.padding < 0.08 * loader.stats.tokens


def test_each_part_of_long_code_has_its_own_bos_and_no_new_space():
    tokenizer = SentencePieceBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", *SENTINELS]
    tokenizer.train_from_iterator(prose()[:900], 300, special_tokens=special, show_progress=False)
    tokenizer = tokenizer._tokenizer
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    text = " ".join(f"extraordinarily{at % 3}" for at in range(200))
    options = {"processor": FillInMiddle(1, 0), "packing": "none", "shuffle": False, "engine": "tokenizers"}
    pattern = "<s><fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)</s>(?:<pad>)*"
    blocks = PackedDataset(lambda: [text], tokenizer, 64, **options)
    parts = [re.fullmatch(pattern, "".join(map(tokenizer.id_to_token, each["input_ids"].tolist()))) for each in blocks]
    assert "".join(part[1] + part[3] + part[2] for part in parts).replace("▁", " ").strip() == text
