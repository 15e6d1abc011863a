"""`Completion`, `FillInMiddle`, `TokenIds` and a function as the processor."""

import copy
import pickle
import random
import re
from collections import Counter
from itertools import islice

import datasets
import pytest
import torch
from block_support import short_xlmr
from support import (
    ROBERTA,
    assert_resumes,
    digests,
    documents,
    expected_documents,
    expected_stream,
    ids_of,
    joined,
    masked_documents,
    pretrained,
    put,
    real_tokens,
    split_after,
    splitting,
    stream_of,
    write_files,
    write_rows,
)
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from streampack import Completion, DataError, FillInMiddle, PackedDataset, PackedLoader, Source, StateError, TokenIds

SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


@pytest.fixture(scope="module")
def coder(small_folder):
    tokenizer = AutoTokenizer.from_pretrained(small_folder)
    tokenizer.add_tokens(SENTINELS, special_tokens=True)
    return tokenizer


def by_offsets(tokenizer, parts):
    """A token is trained on if it holds a character of a trained part. BOS and EOS go with their neighbours."""
    flags = [is_trained for text, is_trained in parts for _ in text]
    found = tokenizer("".join(text for text, _ in parts), add_special_tokens=False, return_offsets_mapping=True)
    spans = [
        (end - len(tokenizer.decode([id])) if start == end else start, end)
        for id, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
    ]
    pairs = [(id, any(flags[start:end])) for id, (start, end) in zip(found["input_ids"], spans, strict=True)]
    bos = [(tokenizer.bos_token_id, pairs[0][1])] * (tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    return (*bos, *pairs, (tokenizer.eos_token_id, pairs[-1][1]))


@pytest.mark.parametrize(
    ("name", "suffix"), [("small", "jsonl"), ("small", "parquet"), ("small", "csv"), ("XLM-R", "jsonl")]
)
def test_completion(tmp_path, small, texts, name, suffix):
    # XLM-R's masks never come from its fast engine.
    tokenizer, engine = (small, "auto") if name == "small" else (short_xlmr(), "tokenizers")
    rows = [
        {"prompt": text[: 12 + at % 30], "completion": text[12 + at % 30 :] + "."} for at, text in enumerate(texts[:80])
    ]
    table, path = datasets.Dataset.from_list(rows), tmp_path / f"a.{suffix}"
    {"jsonl": table.to_json, "parquet": table.to_parquet, "csv": table.to_csv}[suffix](path)
    wanted = [by_offsets(tokenizer, [(row["prompt"], False), (row["completion"], True)]) for row in rows]
    assert masked_documents(path, tokenizer, 7, processor=Completion(), buffer_bytes=900, engine=engine) == wanted
    cut = masked_documents(
        path, tokenizer, 40, processor=Completion(too_long="truncate"), packing="none", engine=engine
    )
    assert cut == [each[:40] for each in wanted if any(is_target for _, is_target in each[:40])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "no column 'prompt'.*a function"),
        ({"prompt": "a", "completion": ""}, "not be empty"),
        ({"prompt": [], "completion": []}, r"Chat\(\)"),
    ],
)
def test_bad_completions(small, row, message):
    with pytest.raises(DataError, match=message):
        masked_documents(lambda: [row], small, processor=Completion())


def test_other_columns_reach_completion_through_text(small):
    source = Source(
        lambda: [{"q": "One ", "a": "two"}],
        processor=Completion(),
        text=lambda row: {"prompt": row["q"], "completion": row["a"]},
    )
    assert masked_documents(source, small) == [by_offsets(small, [("One ", False), ("two", True)])]


def test_a_function_gets_a_seed_for_each_document_and_epoch(tmp_path, small, texts, monkeypatch):
    monkeypatch.setattr("streampack.state.run.check_repeatable", lambda corpus: None)  # its calls would count too

    def parts(row, seed):
        seen.setdefault(row["id"], []).append(seed)
        rng = random.Random(seed)
        return None if row["id"] == 7 else [(word, rng.random() < 0.5) for word in re.findall(r"\s*\S+", row["text"])]

    path, seen = write_rows(tmp_path / "a.jsonl", [{"id": at, "text": text} for at, text in enumerate(texts[:50])]), {}
    source = Source(path, special_tokens="text")  # so that the function is not called for a sample as well
    found = masked_documents(source, small, processor=parts)
    assert found == [
        by_offsets(small, parts({"id": at, "text": texts[at]}, seen[at][0])) for at in range(50) if at != 7
    ]

    def loader():
        return PackedLoader(
            PackedDataset(source, small, 64, processor=splitting(parts), epochs=2, buffer_bytes=3000), 8
        ).with_guarded_loss()

    seen.clear()
    both_passes = loader()
    list(both_passes), list(both_passes)
    assert len({seed for seeds in seen.values() for seed in seeds}) == 200
    assert_resumes(loader, every=9, following=3)


def test_a_function_on_the_lines_of_a_text_file_and_its_faults(tmp_path, small):
    source = Source(put(tmp_path / "a.txt", "one|two\nthree|four\n"), sample_by="line")
    found = masked_documents(
        source, small, processor=lambda line, seed: zip(line.split("|"), [False, True], strict=True)
    )
    assert found == [
        by_offsets(small, list(zip(pair, [False, True], strict=True))) for pair in (("one", "two"), ("three", "four"))
    ]
    for function, message in (
        (lambda row, seed: row, r"\(text, is_trained\) pairs"),
        (lambda row, seed: 1 / 0, "ZeroDivisionError"),
    ):
        with pytest.raises(DataError, match=rf"a\.txt, line 1: .*{message}"):
            masked_documents(source, small, processor=function)


def test_an_edited_mask_is_noticed_at_a_resume(small, texts):
    def loader(is_trained):
        return PackedLoader(
            PackedDataset(
                lambda: texts, small, processor=lambda text, seed: [(text[:9], is_trained), (text[9:], True)]
            ),
            1,
        )

    saved, resumed = loader(False), loader(True)
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(StateError, match="data changed"):
        next(iter(resumed))


def undone(tokenizer, ids):
    """The order, the text and the two cuts of one document."""
    pre, suf, mid = tokenizer.convert_tokens_to_ids(SENTINELS)
    if ids[0] != pre:
        return "plain", tokenizer.decode(ids[:-1]), None
    before, suffix, rest = (
        tokenizer.decode(part)
        for part in (ids[1 : ids.index(suf)], ids[ids.index(suf) + 1 : ids.index(mid)], ids[ids.index(mid) + 1 : -1])
    )
    text = before + rest + suffix
    if before:
        assert list(ids[1:-1]) == [
            *ids_of(tokenizer, [before])[0],
            suf,
            *ids_of(tokenizer, [suffix])[0],
            mid,
            *ids_of(tokenizer, [rest])[0],
        ]
    return "PSM" if before else "SPM", text, (len(before) / len(text), 1 - len(suffix) / len(text))


@pytest.mark.slow
def test_fill_in_middle_loses_nothing_and_follows_its_rates(tmp_path, coder):
    texts = documents(1500, lines=2)
    folder = write_files(tmp_path, texts, 4)

    def loader(**options):
        return PackedLoader(
            PackedDataset(
                folder, coder, 2048, processor=FillInMiddle(0.7, 0.25), packing="none", buffer_bytes=30_000, **options
            ),
            64,
        )

    twice = split_after(real_tokens(loader(epochs=2)), coder.eos_token_id)
    found = [undone(coder, ids) for ids in twice]
    assert Counter(text for _, text, _ in found) == Counter(texts * 2)
    shares = {order: count / 3000 for order, count in Counter(order for order, _, _ in found).items()}
    assert shares == pytest.approx({"plain": 0.3, "PSM": 0.525, "SPM": 0.175}, abs=0.025)
    cuts = [cuts for order, _, cuts in found if order == "PSM"]
    assert [sum(each) / len(cuts) for each in zip(*cuts, strict=True)] == pytest.approx([1 / 3, 2 / 3], abs=0.02)
    assert len(set(twice)) == pytest.approx(3000 - 1500 * 0.3**2, abs=40)
    assert_resumes(loader, every=9, following=1)


def test_fill_in_middle_neither_adds_nor_drops_a_space_and_takes_given_sentinels():
    tokenizer, texts = (
        copy.deepcopy(short_xlmr()),
        [f"extraordinarily{at} a b  c longwords" for at in range(40)],
    )
    with pytest.raises(ValueError, match=r"no sentinels.*add_tokens"):
        PackedDataset(lambda: texts, tokenizer, processor=FillInMiddle())
    tokenizer.add_tokens(names := ["<a>", "<b>", "<c>"], special_tokens=True)
    found = stream_of(lambda: texts, tokenizer, processor=FillInMiddle(1, 0, sentinels=names), engine="tokenizers")
    parts = re.findall("<s><a>(.*?)<b>(.*?)<c>(.*?)</s>", "".join(tokenizer.convert_ids_to_tokens(found)))
    assert sorted((prefix + middle + suffix).replace("▁", " ").split() for prefix, suffix, middle in parts) == sorted(
        text.split() for text in texts
    )


def test_offsets_of_moved_parts_and_another_rate_at_a_resume(coder, texts):
    texts = [text.encode("ascii", "ignore").decode() for text in texts]  # so that no block ends inside a character

    def loader(processor, **options):
        return PackedLoader(
            PackedDataset(lambda: texts[::4], coder, 64, processor=processor, buffer_bytes=3000, **options), 4
        )

    blocks = joined(loader(FillInMiddle(1), extras=["offsets", "document_ids"], shuffle=False))
    for id, row, (start, end) in islice(
        zip(*(blocks[name].flatten(0, 1).tolist() for name in ("input_ids", "document_ids", "offsets")), strict=True),
        3000,
    ):
        assert id in coder.added_tokens_decoder or coder.decode([id]) == texts[4 * row][start:end]
    first = loader(FillInMiddle(1))
    head = list(islice(first, 9))
    with pytest.raises(StateError, match=r"the processor.*rate=1.*allow_changes=\['objective'\]"):
        loader("text").load_state_dict(first.state_dict())
    (second := loader("text", allow_changes="objective")).load_state_dict(first.state_dict())
    tail = list(second)
    characters = Counter(re.sub("<fim_.*?>|<.endoftext.>", "", coder.decode(real_tokens(head + tail))))
    assert characters == Counter("".join(texts[::4])) and "<fim_" not in coder.decode(real_tokens(tail[-20:]))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "Dataset"])
def test_token_ids_are_framed_like_any_document(tmp_path, texts, suffix):
    tokenizer = pretrained(ROBERTA)
    framed = expected_documents(tokenizer, texts[:60])
    table = datasets.Dataset.from_dict(
        {"input_ids": [ids[at % 2 : len(ids) - at // 2 % 2] for at, ids in enumerate(framed)]}
    )
    source = table.with_format("numpy") if suffix == "Dataset" else tmp_path / f"a.{suffix}"
    {"jsonl": table.to_json, "parquet": table.to_parquet, "Dataset": id}[suffix](source)
    assert stream_of(source, tokenizer, processor=TokenIds(), engine="tokenizers") == expected_stream(
        tokenizer, texts[:60]
    )
    as_ids, as_text = (
        PackedDataset(data, tokenizer, 64, objective="mlm", shuffle=False, processor=kind, engine="tokenizers")
        for data, kind in ((source, TokenIds()), (lambda: texts[:60], None))
    )
    assert digests(as_ids) == digests(as_text)


def test_the_masks_of_token_ids(small):
    ids, eos = [5, 6, 7], small.eos_token_id
    rows = [
        {"input_ids": ids, "labels": [-100, 6, 7]},
        {"input_ids": [*ids, eos], "loss_mask": [False, True, True, True]},
        {"input_ids": ids, "label_mask": [False, True, True]},
        {"input_ids": [*ids, 1, 1], "attention_mask": [1, 1, 1, 0, 0], "completion_mask": [0, 1, 1, 1, 1]},
        {"input_ids": ids, "assistant_masks": [1, 0, 0]},
        {"input_ids": ids, "labels": None},
    ]
    wanted = [[False, True, True, True]] * 4 + [[True, False, False, False], [True] * 4]
    assert masked_documents(lambda: rows, small, processor=TokenIds()) == [
        tuple(zip([*ids, eos], mask, strict=True)) for mask in wanted
    ]
    with pytest.raises(DataError, match=r"has a loss mask.*text='input_ids'"):
        list(PackedDataset(lambda: rows, small, processor=TokenIds(), objective="mlm"))
    assert list(PackedDataset(lambda: rows, small, processor=TokenIds(), objective="mlm", text="input_ids"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 600]}, "the tokenizer has 600 tokens"),
        ({"input_ids": [-1]}, "goes from -1"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [[1], [2, 3]]}, "whole numbers"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 entries"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "not a shifted one"),
        ({"tokens": [1]}, "no column 'input_ids'"),
    ],
)
def test_bad_token_ids(small, row, message):
    with pytest.raises(DataError, match=f"row 0: .*{message}"):
        stream_of(lambda: [row], small, processor=TokenIds())


@pytest.mark.slow
def test_a_mixture_of_processors_keeps_its_shares_whatever_the_engine_threads_or_workers(tmp_path, coder, texts):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": text[:20], "completion": text[20:]} for text in texts])
    ready = write_rows(tmp_path / "ready.jsonl", [{"input_ids": ids} for ids in ids_of(coder, texts)])
    prose = write_rows(tmp_path / "prose.jsonl", [{"body": text} for text in texts])
    processors = {"text": prose, Completion(too_long="truncate"): pairs, TokenIds(): ready, None: prose}
    sources = [Source(path, weight=weight, processor=kind) for weight, (kind, path) in enumerate(processors.items(), 1)]

    def dataset(**options):
        return PackedDataset(
            sources,
            coder,
            128,
            text="body",
            processor=FillInMiddle(),
            epochs=None,
            buffer_bytes=200_000,
            extras=["source_ids"],
            **options,
        )

    owners = joined(islice(PackedLoader(dataset(), 16), 400))["source_ids"]
    counts = owners[owners >= 0].bincount()  # a gap beside examples may stay padding
    assert (counts / counts.sum()).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    wanted = digests(PackedLoader(dataset(), 16, threads=1), 70)
    assert digests(PackedLoader(dataset(engine="tokenizers"), 16, threads=3), 70) == wanted
    assert digests(DataLoader(pickle.loads(pickle.dumps(dataset())), 16, num_workers=1), 70) == wanted


def test_processors_that_do_not_suit(coder, texts):
    for options, message in (
        ({"processor": Completion}, "processor must be"),
        ({"processor": FillInMiddle(), "objective": "mlm-nsp"}, "need plain text"),
        ({"processor": TokenIds(), "extras": ["offsets"]}, "no offsets"),
    ):
        with pytest.raises(ValueError, match=message):
            PackedDataset(lambda: texts, coder, **options)


def test_token_ids_keep_a_line_end_after_their_own_eos(small):
    ids = [5, 6, small.eos_token_id, *small("\n")["input_ids"]]
    rows = [{"input_ids": ids, "loss_mask": [0, 1, 1, 0]}]
    assert masked_documents(lambda: rows, small, processor=TokenIds()) == [
        tuple(zip(ids, [False, True, True, False], strict=True))
    ]


def test_fill_in_middle_cuts_no_special_token_and_leaves_the_eos_at_the_end(small_folder):
    tokenizer = AutoTokenizer.from_pretrained(small_folder)
    tokenizer.add_tokens([*SENTINELS, "<filename>"], special_tokens=True)
    rows = [f"a<filename>b{tokenizer.eos_token}\n"] * 200
    found = masked_documents(Source(lambda: rows, special_tokens="parse"), tokenizer, processor=FillInMiddle(rate=1))
    wanted = tokenizer.convert_tokens_to_ids([*SENTINELS, "a", "<filename>", "b", tokenizer.eos_token])
    assert len(found) == 200 and len(set(found)) > 9
    for each in found:
        assert sorted(id for id, _ in each) == sorted(wanted) and each[-1][0] == tokenizer.eos_token_id
    with pytest.raises(ValueError, match="three different"):
        PackedDataset(lambda: rows, tokenizer, processor=FillInMiddle(sentinels=[*SENTINELS[:2], wanted[0]]))


@pytest.mark.parametrize("value", [torch.ones(2, dtype=torch.bfloat16), "text", [[1], [2, 3]]])
def test_functions_that_give_the_wrong_types_are_told_so(small, value):
    with pytest.raises(TypeError, match="function's 'noise' must be"):
        list(PackedDataset(lambda: ["one"], small, objective=lambda ids, seed: {"noise": value}))
    with pytest.raises(DataError, match=r"\(text, is_trained\) pairs"):
        list(PackedDataset(lambda: ["one"], small, processor=lambda row, seed: [(row, value)]))
