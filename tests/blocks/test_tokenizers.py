"""Any tokenizer, with the ids that transformers gives; and long documents."""

import copy
import logging
import pickle
import random
from functools import cache

import numpy as np
import pytest
import tokenizers
from block_support import short_xlmr
from support import (
    BERT,
    GPT2,
    ROBERTA,
    T5,
    XLMR,
    assert_resumes,
    expected_stream,
    ids_of,
    pretrained,
    prose,
    real_tokens,
    source_code,
    stream_of,
    write,
)
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from streampack import PackedDataset, PackedLoader, Source, StreamPackError
from streampack.formats.long_text import decoded
from streampack.runtime import cluster
from streampack.tokenization import fast_engines

LLAMA3_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA3_SPLIT += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Unigram scores several splits of these alike, so the last digit of a score decides.
TIES = [mark * count for mark in "-.=*0" for count in range(2, 30)]


@pytest.fixture(scope="module")
def family(gpt2):
    def llama2():
        """SentencePiece BPE: no pre-tokenizer, and a space put before the text."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        special = ["<unk>", "<s>", "</s>", "<mask>"]
        backend.train_from_iterator(prose(), tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=special))
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.pre_tokenizer, backend.normalizer = None, tokenizers.normalizers.Sequence(steps)
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")

    def changed_gpt2(pre_tokenizer):
        backend = tokenizers.Tokenizer.from_str(gpt2.backend_tokenizer.to_str())
        backend.pre_tokenizer = pre_tokenizer
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=gpt2.eos_token)

    def added():
        tokenizer = copy.deepcopy(gpt2)
        tokenizer.add_tokens(["of the", "is a", tokenizers.AddedToken("class", lstrip=True, rstrip=True)])
        return tokenizer

    def with_eos(name):
        tokenizer = copy.deepcopy(pretrained(name))
        tokenizer.eos_token = tokenizer.sep_token
        return tokenizer

    pre = tokenizers.pre_tokenizers
    llama3 = [pre.Split(tokenizers.Regex(LLAMA3_SPLIT), "isolated"), pre.ByteLevel(False, use_regex=False)]
    makers = {
        "llama2": llama2,
        "llama3": lambda: changed_gpt2(pre.Sequence(llama3)),
        "prefix space": lambda: changed_gpt2(pre.ByteLevel(add_prefix_space=True)),
        "by script": lambda: changed_gpt2(pre.Sequence([pre.ByteLevel(), pre.UnicodeScripts()])),
        "added": added,
        "bytes": ByT5Tokenizer,
        BERT: lambda: with_eos(BERT),
        XLMR: short_xlmr,
    }
    return cache(lambda name: makers[name]() if name in makers else pretrained(name))


FAMILIES = [GPT2, ROBERTA, BERT, T5, XLMR, "llama2", "llama3", "prefix space", "added"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "bytes"])
def test_ids_are_the_tokenizers_own(family, name, texts):
    tokenizer, rng = family(name), random.Random(0)
    noise = ["".join(chr(rng.choice([32, rng.randrange(0xD7FF)])) for _ in range(60)) for _ in range(100)]
    rows = [
        *texts[:60],
        *noise,
        *filter(str.strip, fast_engines.PROBES),
        f"a{tokenizer.eos_token} b",
        "  kept as it is \n",
    ]
    rows += [*TIES, *(code[:3000] for code in source_code()[:20])]
    assert stream_of(Source(lambda: rows, special_tokens="parse"), tokenizer) == expected_stream(tokenizer, rows)


@pytest.mark.parametrize("name", [T5, "added", "llama2"])
def test_ids_survive_pickling(tmp_path, family, name):
    tokenizer, rows = family(name), [*TIES, "one of the class </s> is a"]
    dataset = PackedDataset(Source(write(tmp_path / "a.jsonl", rows), special_tokens="parse"), tokenizer, shuffle=False)
    assert real_tokens(PackedLoader(pickle.loads(pickle.dumps(dataset)), 4)) == expected_stream(tokenizer, rows)


def test_later_changes_to_the_tokenizer_have_no_effect(corpus, texts, small):
    tokenizer = copy.deepcopy(small)
    loader = PackedLoader(PackedDataset(corpus, tokenizer, shuffle=False), 4)
    expected = stream_of(corpus, small)
    tokenizer.add_tokens(["of the"])
    tokenizer("a", truncation=True, max_length=2)
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    assert real_tokens(loader) == expected


@pytest.mark.parametrize(
    ("name", "engine"),
    [*((name, "built-in") for name in (GPT2, ROBERTA, BERT, T5, "llama2")), ("by script", "tokenizers")],
)
def test_engine_choice(family, fast_engines_made, name, engine):
    assert stream_of(lambda: ["one"], family(name), engine="tokenizers") and not fast_engines_made
    assert stream_of(lambda: ["one"], family(name))
    assert [made.name for made in fast_engines_made] == [engine] * (engine != "tokenizers")


def test_name_bare_tokenizer_and_object_agree(corpus, gpt2):
    assert stream_of(corpus, GPT2) == stream_of(corpus, gpt2.backend_tokenizer) == stream_of(corpus, gpt2)


def test_saved_truncation_has_no_effect_and_the_object_is_untouched(corpus, texts, small):
    tokenizer = copy.deepcopy(small)
    tokenizer.backend_tokenizer.enable_truncation(5)
    tokenizer.backend_tokenizer.enable_padding(length=900)
    before = tokenizer.backend_tokenizer.to_str()
    assert stream_of(corpus, tokenizer) == expected_stream(small, texts)
    assert tokenizer.backend_tokenizer.to_str() == before


def test_split_special_tokens_is_honoured(small):
    tokenizer, rows = copy.deepcopy(small), ["a <|endoftext|> b"]
    tokenizer.split_special_tokens = True
    assert stream_of(lambda: rows, tokenizer) == expected_stream(tokenizer, rows) != expected_stream(small, rows)


def test_no_eos_needs_a_separator(bert):
    with pytest.raises(ValueError, match="separator="):
        PackedDataset(lambda: ["a"], bert)
    with pytest.raises(ValueError, match="one token"):
        PackedDataset(lambda: ["a"], bert, separator="two words")
    assert stream_of(lambda: ["a b"], bert, separator="[SEP]") == [*ids_of(bert, ["a b"])[0], bert.sep_token_id]


def test_dropout_is_refused(small):
    tokenizer = copy.deepcopy(small)
    tokenizer.backend_tokenizer.model.dropout = 0.1
    with pytest.raises(ValueError, match="dropout"):
        PackedDataset(lambda: ["a"], tokenizer)


def spoil_engine(monkeypatch, trigger):
    original = fast_engines.ForTokenizers.encode
    monkeypatch.setattr(
        fast_engines.ForTokenizers,
        "encode",
        lambda self, texts: original(self, [text.replace(trigger, "?") for text in decoded(texts)]),
    )


def test_engine_that_fails_a_probe_is_not_used(corpus, texts, small, monkeypatch, caplog):
    spoil_engine(monkeypatch, "<mask>")
    with caplog.at_level(logging.WARNING):
        assert stream_of(corpus, small) == expected_stream(small, texts)
    assert "because the built-in one gives other ids" in caplog.text


def test_engine_that_fails_on_real_text_stops_the_run(corpus, small, monkeypatch):
    spoil_engine(monkeypatch, "Text 0-")
    with pytest.raises(StreamPackError, match=r"part-\d+\.jsonl, line \d+.*engine='tokenizers'"):
        stream_of(corpus, small)


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "6(x2)"}, 2),
        ({"SLURM_CPUS_PER_TASK": "5"}, 5),
    ],
)
def test_threads_are_a_share_of_the_usable_cpus(monkeypatch, variables, threads):
    monkeypatch.setattr(cluster, "usable_cpus", lambda: 12)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cluster.default_threads() == threads


def long_text():
    return "\n".join([*prose()[:3000], source_code()[3][:40_000], "中文，很长。" * 3000, *prose()[:2000]])


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_long_row_and_long_file_give_the_ids_of_the_whole(family, name, tmp_path):
    tokenizer, text = family(name), long_text()
    (tmp_path / "a.txt").write_bytes(text.encode())
    expected = expected_stream(tokenizer, [text])
    for source in (lambda: [text], tmp_path / "a.txt"):
        loader = PackedLoader(PackedDataset(source, tokenizer, 512, shuffle=False, buffer_bytes=70_000), 16)
        assert real_tokens(loader) == expected
        assert loader.stats.documents == 1


@pytest.mark.parametrize(("name", "is_exact"), [(GPT2, True), (BERT, True), (T5, False)])
def test_text_without_spaces_is_cut_exactly_or_counted(family, monkeypatch, name, is_exact):
    monkeypatch.setattr("streampack.tokenization.encoder._LONGEST_WHOLE", 140_000)
    tokenizer, text = family(name), "".join("".join(prose()).split())[:280_000]
    loader = PackedLoader(PackedDataset(lambda: [text], tokenizer, 512, shuffle=False), 16)
    found, expected = real_tokens(loader), expected_stream(tokenizer, [text])
    assert (loader.stats.inexact_cuts == 0) == is_exact
    assert found == expected if is_exact else tokenizer.decode(found) == tokenizer.decode(expected)


def test_one_endless_word_keeps_its_text(gpt2):
    text = "".join(np.random.default_rng(0).choice(list("acgt"), 2_300_000))
    loader = PackedLoader(PackedDataset(lambda: [text], gpt2, 512, shuffle=False), 16)
    assert gpt2.decode(real_tokens(loader)) == text + gpt2.eos_token
    assert loader.stats.inexact_cuts > 0


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
@pytest.mark.parametrize("name", [GPT2, T5])
def test_a_long_word_is_not_cut_while_there_is_memory_for_it(family, name, engine):
    tokenizer, word = family(name), "".join(np.random.default_rng(0).choice(list("acgt"), 200_000))
    texts = [word, f"{' '.join(prose())[:150_000]} {word} and the end"]
    loader = PackedLoader(PackedDataset(lambda: texts, tokenizer, 512, shuffle=False, engine=engine), 16)
    assert real_tokens(loader) == expected_stream(tokenizer, texts) and not loader.stats.inexact_cuts


def test_resume_inside_a_huge_row(tmp_path, texts, small, caplog):
    path = write(tmp_path / "a.jsonl", [*texts[:40], long_text(), *texts[40:80]])
    assert_resumes(lambda: PackedLoader(PackedDataset(path, small, 512, buffer_bytes=9000), 16), every=4, following=3)
    assert "come mostly from this one row" in caplog.text
