"""Masked language modelling and sentence pairs."""

import random
import re
import threading
import time
from collections import Counter
from operator import itemgetter

import fsspec
import numpy as np
import pytest
import torch
from block_support import short_xlmr, without_filler
from support import BERT, ROBERTA, XLMR, documents, ids_of, jsonl, pretrained, prose

from streampack import DataError, MaskedLM, PackedDataset, PackedLoader, SentencePairs, Source
from streampack.blocks.objectives.masked import choose_words


def blocks_of(texts, tokenizer, size=128, **options):
    blocks = without_filler(PackedLoader(PackedDataset(lambda: texts, tokenizer, size, **options), 64))
    blocks["is_target"] = blocks["labels"] != -100
    blocks["original"] = torch.where(blocks["is_target"], blocks["labels"], blocks["input_ids"])
    return blocks


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_blocks_are_contiguous_text_in_the_tokenizers_frame(name, texts):
    tokenizer = pretrained(name)
    blocks = blocks_of(texts, tokenizer, objective="mlm", shuffle=False, buffer_bytes=5000)
    stream = [id for ids in ids_of(tokenizer, texts) for id in (*ids, tokenizer.sep_token_id)][:-1]
    framed = [
        [tokenizer.cls_token_id, *stream[at : at + 126], tokenizer.sep_token_id] for at in range(0, len(stream), 126)
    ]
    assert blocks["original"].tolist() == [row + [tokenizer.pad_token_id] * (128 - len(row)) for row in framed]
    assert blocks["attention_mask"].sum(1).tolist() == [len(row) for row in framed]


def test_shares_are_the_recipes_and_special_tokens_stay_out(bert):
    blocks = blocks_of([*documents(3000), "[MASK] [CLS] \U0001f600 [SEP] word " * 50], bert, objective="mlm")
    chosen, special = blocks["is_target"], torch.tensor(bert.all_special_ids)
    inputs, labels = blocks["input_ids"][chosen], blocks["labels"][chosen]
    is_masked, is_kept = inputs == bert.mask_token_id, inputs == labels
    assert chosen.sum(1)[:-1].eq(19).all()
    assert is_masked.float().mean() == pytest.approx(0.8, abs=0.01)
    assert is_kept.float().mean() == pytest.approx(0.1, abs=0.01)
    assert not torch.isin(labels, special).any() and not torch.isin(inputs[~is_masked], special).any()
    assert inputs[~is_masked & ~is_kept].float().mean() == pytest.approx(len(bert) / 2, rel=0.05)
    assert chosen[:, 1:-1].float().mean(0).std() < 0.012


def test_options(bert, texts):
    blocks = blocks_of(texts, bert, objective=MaskedLM(0.5, mask_share=1, random_share=0, max_predictions=40))
    assert blocks["is_target"].sum(1).max() == 40
    assert (blocks["input_ids"][blocks["is_target"]] == bert.mask_token_id).all()


@pytest.mark.parametrize("whole_word", [False, True])
def test_short_text_has_a_target(bert, whole_word):
    blocks = blocks_of(["a", "unbelievability"], bert, objective=MaskedLM(whole_word=whole_word), packing="none")
    assert blocks["is_target"].any(1).all()


def test_masks_differ_by_block_epoch_and_pass(bert):
    text = "one two three four five six seven eight nine ten " * 5
    dataset = PackedDataset(lambda: [text] * 10, bert, 64, objective="mlm", packing="none", shuffle=False, epochs=2)
    loader = PackedLoader(dataset, 64)
    assert len({tuple(row) for _ in range(2) for row in without_filler(loader)["labels"].tolist()}) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_whole_words(name, texts):
    tokenizer = short_xlmr() if name == XLMR else pretrained(name)
    texts = [*texts, "an un\U00013000known sign " * 99]
    blocks = blocks_of(texts, tokenizer, 512, objective=MaskedLM(whole_word=True), packing="none", shuffle=False)
    chosen = blocks["is_target"][blocks["attention_mask"].bool() & (blocks["attention_mask"].roll(-1, 1).bool())]
    rows = iter(blocks["is_target"].tolist())
    pieces = Counter()
    for text in texts:
        encoding = tokenizer(text, add_special_tokens=False, verbose=False)
        words, ids = encoding.word_ids(), encoding["input_ids"]
        for start in range(0, len(words), 510):
            fates = {}
            for word, id, is_chosen in zip(words[start : start + 510], ids[start:], next(rows)[1:], strict=False):
                if id != tokenizer.unk_token_id:  # special, so never chosen
                    fates.setdefault(word, []).append(is_chosen)
            assert all(len(set(fate)) == 1 for fate in fates.values())
            pieces.update(len(fate) for fate in fates.values() if fate[0])
    assert pieces[2] > 20 and pieces[3] > 5
    assert chosen.float().mean() == pytest.approx(0.15, abs=0.01)


def test_choosing_words_is_the_recipes_greedy_walk():
    rng = np.random.default_rng(0)
    ranks, starts = rng.permutation(200 * 40).reshape(200, 40).astype(np.uint64), rng.random((200, 40)) < 0.4
    starts[:, 0], starts[:, 1], counts = True, True, rng.integers(1, 12, 200)
    found = choose_words(ranks, np.ones_like(starts), starts, counts, None)
    for row in range(200):
        words, expected = np.split(np.arange(40), np.flatnonzero(starts[row])[1:]), []
        for word in sorted(words, key=lambda word, row=row: ranks[row, word[0]]):
            if len(expected) + len(word) <= counts[row]:
                expected += word.tolist()
        assert np.flatnonzero(found[row]).tolist() == sorted(expected)


def test_tokenizer_without_a_mask_token(gpt2):
    with pytest.raises(ValueError, match="no mask token"):
        PackedDataset(lambda: ["a"], gpt2, objective="mlm")


def original_recipe(sentence_lengths, room, rng):
    """The recipe step by step, on lengths alone: each pair's lengths and label."""
    for index, document in enumerate(sentence_lengths):
        target = rng.randint(2, room) if rng.random() < 0.1 else room
        at = 0
        while at < len(document):
            end = at + 1
            while end < len(document) and sum(document[at:end]) < target:
                end += 1
            middle = at + (rng.randint(1, end - at - 1) if end - at > 1 else 1)
            a, b, is_random = sum(document[at:middle]), sum(document[middle:end]), end - at == 1 or rng.random() < 0.5
            if is_random:
                other = sentence_lengths[index - rng.randrange(1, len(sentence_lengths))]
                b, end = 0, middle
                for length in other[rng.randrange(len(other)) :]:
                    if (b := b + length) >= target - a:
                        break
            while a + b > room:
                a, b = (a - 1, b) if a > b else (a, b - 1)
            yield a, b, is_random
            at = end


@pytest.mark.slow
def test_pair_statistics_match_the_original_recipe(bert):
    texts = documents(2500, lines=25)
    blocks = blocks_of(
        texts, bert, objective=SentencePairs(max_predictions=20, sentences=str.splitlines), buffer_bytes=1 << 20
    )
    second, filled = blocks["token_type_ids"].sum(1), blocks["attention_mask"].sum(1)
    found = np.stack([filled - second - 2, second - 1, blocks["next_sentence_label"]], 1)
    lengths = [list(map(len, ids_of(bert, text.split("\n")))) for text in texts]
    # One run's count varies by 2%, with the few documents that draw a very short target.
    expected = np.array([pair for seed in range(10) for pair in original_recipe(lengths, 125, random.Random(seed))])
    assert len(found) == pytest.approx(len(expected) / 10, rel=0.04)
    assert found.mean(0) == pytest.approx(expected.mean(0), rel=0.04)
    assert (found[:, :2].sum(1) < 64).mean() == pytest.approx((expected[:, :2].sum(1) < 64).mean(), abs=0.03)
    assert torch.equal(
        blocks["is_target"].sum(1), (filled * 0.15).double().round(decimals=4).round().clamp(1, 20).long()
    )


def test_pairs_are_what_their_labels_say_and_drops_are_counted(bert, texts):
    extras = ["document_ids", "offsets"]
    dataset = PackedDataset(lambda: texts, bert, 64, objective="mlm-nsp", extras=extras, buffer_bytes=20_000, lanes=2)
    loader = PackedLoader(dataset, 16)
    blocks = without_filler(loader)
    original = torch.where(blocks["labels"] == -100, blocks["input_ids"], blocks["labels"])
    shown, fronts = Counter(), 0
    for row, ids in enumerate(original.tolist()):
        middle, end = (at for at, id in enumerate(ids) if id == bert.sep_token_id)
        assert ids[0] == bert.cls_token_id and 1 < middle < end - 1
        assert blocks["token_type_ids"][row].tolist() == [0] * (middle + 1) + [1] * (end - middle) + [0] * (63 - end)
        owners, offsets = blocks["document_ids"][row].tolist(), blocks["offsets"][row].tolist()
        (first,), (second,) = set(owners[1:middle]), set(owners[middle + 1 : end])
        assert blocks["next_sentence_label"][row] == (first != second)
        own = [*range(1, middle), *(range(middle + 1, end) if first == second else [])]
        assert [offsets[at] for at in own] == sorted(offsets[at] for at in own)
        shown.update((first, *offsets[at], ids[at]) for at in own)
        before = texts[dataset.locate(first).row][: offsets[1][0]]
        fronts += bool(before) and not before.endswith("\n")
    encoded = bert(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    pairs = enumerate(zip(encoded["offset_mapping"], encoded["input_ids"], strict=True))
    everything = Counter((row, *span, id) for row, pair in pairs for span, id in zip(*pair, strict=True))
    assert not shown - everything and fronts > 20
    assert loader.stats.dropped_tokens == everything.total() - shown.total() > 0


def test_prose_without_known_stops_needs_a_splitter(bert):
    texts = [re.sub("[.!?。]", "", text) for text in documents(60, joiner=" | ")]
    with pytest.raises(DataError, match=r"no document with two sentences.*sentences="):
        blocks_of(texts, bert, objective="mlm-nsp")
    labels = blocks_of(texts, bert, objective=SentencePairs(sentences=lambda text: text.split("|")))[
        "next_sentence_label"
    ]
    assert 0.3 < labels.float().mean() < 0.85


def test_the_users_functions_run_on_one_thread(bert, corpus):
    threads = set()

    def noting(function):
        return lambda value: threads.add(threading.get_ident()) or function(value)

    objective = SentencePairs(sentences=noting(str.splitlines))
    dataset = PackedDataset(corpus, bert, 64, objective=objective, text=noting(itemgetter("text")), engine="tokenizers")
    dataset.runtime.run.check_sources()  # which looks at some rows before the reading begins
    threads.clear()
    assert len(list(PackedLoader(dataset, 64, threads=4))) > 2 and len(threads) == 1


def test_a_sample_of_remote_files_makes_one_call_of_the_users_function_at_a_time(small, tmp_path):
    def text(row):
        calls.append(row)
        time.sleep(0.002)
        at_once.append(len(calls))
        calls.remove(row)
        return row["text"]

    calls, at_once = [], []
    for number in range(3):
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{number}.jsonl", jsonl(documents(20, number)).encode())
    assert list(PackedDataset(Source(f"memory://{tmp_path.name}", text=text), small)) and set(at_once) == {1}


@pytest.mark.parametrize("epochs", [1, None])
def test_one_document_is_refused(bert, tmp_path, epochs):
    (tmp_path / "a.txt").write_bytes("\n".join(prose()).encode())
    with pytest.raises(DataError, match=r"fewer than two documents.*blank"):
        next(iter(PackedDataset(tmp_path, bert, 64, objective="mlm-nsp", epochs=epochs)))


def test_last_document_of_a_pass_gets_no_false_label(bert):
    texts = ["\n".join(prose()[start : start + 40]) for start in (0, 40, 80)]
    extras = ["document_ids", "offsets"]
    blocks = blocks_of(texts, bert, 64, objective="mlm-nsp", shuffle=False, buffer_bytes=100, extras=extras)
    owners, labels = blocks["document_ids"], blocks["next_sentence_label"]
    rows, seconds = torch.arange(len(labels)), blocks["token_type_ids"].argmax(1)
    is_last, is_same = owners[:, 1] == 2, owners[:, 1] == owners[rows, seconds]
    assert is_same[is_last].all() and is_same[~is_last].equal(labels[~is_last] == 0)
    # It has no other document, so its random segments come from other places in it.
    gaps = (blocks["offsets"][rows, seconds, 0] - blocks["offsets"][rows, seconds - 2, 1])[is_last]
    assert (gaps[labels[is_last] == 0] >= 0).all() and labels[is_last].any()
    assert not any(0 <= gap <= 1 for gap in gaps[labels[is_last] == 1])
