"""The built-in engine with real tokenizers, and each derived offset and word, against `tokenizers`."""

import copy
import json
import logging
import random
import threading
from functools import cache

import pytest
import tokenizers
import transformers
from support import (
    BERT,
    GPT2,
    ROBERTA,
    SMOL3,
    T5,
    XLMR,
    digests,
    documents,
    expected_stream,
    needs,
    pretrained,
    prose,
    source_code,
    stream_of,
)
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from torch.utils.data import DataLoader

from streampack import MaskedLM, PackedDataset, PackedLoader, StreamPackError
from streampack.blocks import tokenizing
from streampack.tokenization import encoder, fast_engines
from streampack.tokenization.adapter import TokenizerAdapter
from streampack.tokenization.engines import Tokenizers
from streampack.tokenization.fast_engines import PROBES, fast_engine

MODERN_BERT, MBERT = "answerdotai/ModernBERT-base", "google-bert/bert-base-multilingual-cased"
PARTS = [
    " ", " ", "  ", "\n", "\n", "\r", "\t", "\xa0", "\u3000", "'", "'", "s", "t", "re", "ll", "S", "ſ", "Ve",
    "a", "word", "The", "é", "e\u0301", "\u0323", "1", "234", "²", ".", ",", "--", "(", "中", "文", "。", "한",
    "İ", "ß", "\U0001f600", "\U0001f63f", "\u200d", "\ufe0f", "\x00", "\x1c", "\x85", "\u200b", "�", "ｶ",
    "ﾞ", "ﬁ", "क", "्", "ि", "ำ", "≠", "##", "▁", "<", ">", "</", "<0x0A>", "[UNK]", "=====", "一", "丂",
    "\U0010ffff",
]  # fmt: skip


def texts_for(tokenizer):
    rng, added = random.Random(0), [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    kinds = [
        lambda: rng.choice(PARTS),
        lambda: rng.choice(PARTS),
        lambda: rng.choice([*PARTS, *added[:3] * 3, *added[-4:] * 3]),
        lambda: rng.choice([rng.choice(PARTS), chr(rng.randrange(0xD800)), chr(rng.randrange(0xE000, 0x20000))]),
    ]
    noise = ["".join(kinds[at % 4]() for _ in range(rng.randrange(14))) for at in range(5000)]
    # What an added token is without its first character, and what normalizes to one.
    noise += [
        f"{near} a {near}" for token in added[:4] + added[-4:] for near in (token[1:], token.replace("<", "\uff1c"))
    ]
    return [*noise, *documents(100), *(code[:3000] for code in source_code()[:40]), *PROBES]


def changed(backend, added=(), **steps):
    backend = copy.deepcopy(backend)
    for name, step in steps.items():
        setattr(backend, name, step)
    backend.add_tokens(list(added))
    return backend


def as_gemma(mistral):
    """Gemma's pipeline, with the kinds of tokens that set its vocabulary apart."""
    model = json.loads(mistral.to_str())["model"]
    more = {token: len(model["vocab"]) + at for at, token in enumerate(["\n", "\n\n", ">▁</", "\t"])}
    merges = [(">", "▁</"), ("\n", "\n"), *map(tuple, model["merges"])]
    backend = transformers.GemmaTokenizer(model["vocab"] | more, merges, eos_token="</s>").backend_tokenizer
    return changed(backend, [AddedToken(token, normalized=False) for token in ("\n\n", "▁▁")])


ODD_TOKENS = ["of the", "word", AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True, normalized=False)]
LLAMA2 = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
SENTENCEPIECE = {
    "Mistral": lambda own: own,
    "added tokens": lambda own: changed(own, ODD_TOKENS),
    "an added token with a space": lambda own: changed(own, [" word"]),
    "a space after each added token": lambda own: changed(own, pre_tokenizer=pre_tokenizers.Metaspace(split=False)),
    "words": lambda own: changed(own, pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="never")),
    "Llama 2": lambda own: changed(own, ["▁<PRE>", "of the"], pre_tokenizer=None, normalizer=LLAMA2),
    "Gemma": as_gemma,
}


def assert_same(backend, in_detail=False, is_stock=False):
    adapter, texts = TokenizerAdapter(backend), texts_for(backend)
    engine = fast_engine(adapter, in_detail)
    assert engine.name == "built-in"
    for start in range(0, len(texts), 50):
        own = texts[start : start + 50]
        found, end = (engine.encode_in_detail if in_detail else engine.encode)(own), 0
        columns = {"ids": found.ids.tolist()}
        if in_detail:
            columns["offsets"] = list(map(tuple, found.columns["offsets"].tolist()))
            columns["word_ids"] = found.word_ids().tolist()
        for text, length in zip(own, found.lengths, strict=True):
            wanted, end = backend.encode(text, add_special_tokens=False), end + length
            for what, column in columns.items():
                assert column[end - length : end] == getattr(wanted, what), ascii(text)
    if is_stock:
        assert_leaves_little_to_the_reference(adapter, engine, "encode_in_detail" if in_detail else "encode")


def assert_leaves_little_to_the_reference(adapter, engine, way):
    """Of ordinary text. The ids would still be right, so nothing else would notice that the gain is gone."""
    slowly, left = getattr(adapter.reference, way), []
    setattr(adapter.reference, way, lambda texts: left.extend(texts) or slowly(texts))
    texts = [*documents(100), *(code[:3000] for code in source_code()[:40]), *["{ \U00013000 }"] * 20]
    getattr(engine, way)(texts)
    assert len(left) < len(texts) // 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_sentencepiece_bpe(mistral, kind):
    assert_same(SENTENCEPIECE[kind](mistral), is_stock=kind in ("Mistral", "Gemma"))


@cache
def trained_unigram():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
        pre_tokenizers.Metaspace(),
    )
    options = {"vocab_size": 600, "unk_token": "<unk>", "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    backend.train_from_iterator(prose()[:3000], tokenizers.trainers.UnigramTrainer(**options))
    return tokenizers.Tokenizer.from_str(backend.to_str())


@pytest.mark.slow
@pytest.mark.parametrize("name", [T5, XLMR, "trained here"])
def test_unigram(name):
    backend = trained_unigram() if name == "trained here" else pretrained(name).backend_tokenizer
    assert_same(backend, is_stock=name != "trained here")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"added": [AddedToken("word", lstrip=True, rstrip=True, single_word=True, normalized=False)]},
        {"added": [AddedToken("a b", normalized=False), "of the"]},
        {"normalizer": normalizers.Replace("a b", "c")},
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    ],
)
def test_the_texts_that_are_left_to_the_reference_keep_their_places(change):
    backend, rng = changed(pretrained(T5).backend_tokenizer, **change), random.Random(0)
    engine, noise = fast_engine(TokenizerAdapter(backend), False), texts_for(backend)[:5000]
    joints = ["a b", "word word", " ", "\n", *[""] * 30]
    texts = ["".join(rng.choice(noise) + rng.choice(joints) for _ in range(rng.randrange(30))) for _ in range(300)]
    found, wanted = engine.encode(texts), [backend.encode(text, add_special_tokens=False).ids for text in texts]
    assert found.lengths.tolist() == list(map(len, wanted))
    assert found.ids.tolist() == [id for ids in wanted for id in ids]


def as_qwen(backend):
    pattern = json.loads(pretrained(SMOL3).backend_tokenizer.pre_tokenizer.__getstate__())["pretokenizers"][0][
        "pattern"
    ]
    split = pre_tokenizers.Split(tokenizers.Regex(pattern["Regex"].replace("{1,3}", "")), "isolated")
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return changed(backend, pre_tokenizer=steps, normalizer=normalizers.NFC())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, None) for name in (GPT2, ROBERTA, SMOL3, MODERN_BERT, BERT, MBERT)),
        (GPT2, as_qwen),
        (GPT2, lambda own: changed(own, ["\xe9", "\xe4", "\u0120word"])),  # also the names of other bytes
        (GPT2, lambda own: changed(own, ODD_TOKENS, post_processor=processors.ByteLevel(trim_offsets=True))),
        (BERT, lambda own: changed(own, ["of the", "wordy"])),
    ],
)
def test_offsets_and_words(name, change):
    backend = pretrained(name).backend_tokenizer
    assert_same(change(backend) if change else backend, True, is_stock=not change and name in (ROBERTA, BERT))


@pytest.mark.slow
def test_the_loader_gives_the_same_batches_with_either_engine(mistral, fast_engines_made):
    rows = [*documents(150), "\n".join(prose()[:2600]) + " e\u0301"]
    assert len(rows[-1]) > encoder._LONGEST_UNCUT
    cases = [
        (mistral, {}),
        (pretrained(T5), {"objective": "t5"}),
        (pretrained(ROBERTA), {"objective": MaskedLM(whole_word=True), "extras": ["offsets", "word_ids"]}),
        (pretrained(BERT), {"objective": "mlm-nsp", "extras": ["offsets", "word_ids"]}),
    ]
    for tokenizer, options in cases:
        fast, slow = (PackedDataset(rows.copy, tokenizer, 128, engine=way, **options) for way in ("auto", "tokenizers"))
        assert digests(PackedLoader(fast, 64)) == digests(PackedLoader(slow, 64))
    assert len(fast_engines_made) == len(cases)


def test_datasets_share_the_engine_of_equal_tokenizers_only(small, monkeypatch):
    loads, load = [], fast_engines.NativeTokenizer
    monkeypatch.setattr(fast_engines, "NativeTokenizer", lambda *given: loads.append(1) or load(*given))
    tokenizer, rows = small, ["shared by two datasets, and not by a third"]
    for token, count in (("two datasets", 1), ("two datasets", 1), ("a third", 2)):
        (tokenizer := copy.deepcopy(tokenizer)).add_tokens([token])
        assert stream_of(rows.copy, tokenizer) == expected_stream(tokenizer, rows) and len(loads) == count


@needs("transformers", "5")
def test_the_probes_catch_rounded_scores(monkeypatch, caplog):
    """The last digit of a score decides ties, and the JSON parser of `tokenizers` can change it."""
    backend, load = pretrained(T5).backend_tokenizer, fast_engines._load
    misread = tokenizers.Tokenizer.from_str(backend.to_str()).to_str()
    monkeypatch.setattr(fast_engines, "_load", lambda saved, *others: load(misread, *others))
    assert fast_engine(TokenizerAdapter(backend), False) is None
    assert "because the built-in one gives other ids for '-- --- ----" in caplog.text


def two_spellings():
    return tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "colour": 1, "color": 1}))


def encoder_of(backend, engine):
    return PackedDataset(lambda: ["a"], backend, separator=False, engine=engine).spec.encoder


def test_a_long_text_is_not_cut_where_rounding_over_the_whole_of_it_decides_ties():
    pieces = [("<unk>", 0.0), ("▁", -2.1), ("a", -3.3), ("-", -4.71), ("--", -5.987654321)]
    backend, text = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0)), "a --- " * 40_000
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    for engine in ("auto", "tokenizers"):
        assert encoder_of(backend, engine).encode([text]).ids.tolist() == backend.encode(text).ids


def test_a_long_text_that_the_engine_gives_up_on_reaches_the_tokenizer_in_pieces(monkeypatch):
    backend, sizes, slowly = pretrained(BERT).backend_tokenizer, [], Tokenizers.encode
    monkeypatch.setattr(Tokenizers, "encode", lambda self, texts: sizes.extend(map(len, texts)) or slowly(self, texts))
    texts = ["short", "plain words " * 12_000 + "\ufffd" * 70, "plain words " * 12_000]
    found = encoder_of(backend, "auto").encode(texts)
    assert found.ids.tolist() == [id for text in texts for id in backend.encode(text, add_special_tokens=False).ids]
    assert 60_000 < max(sizes) <= encoder._LONGEST_UNCUT and sum(sizes) < 200_000


@pytest.mark.parametrize(
    ("make", "in_detail", "reason"),
    [
        (lambda own: changed(own, pre_tokenizer=pre_tokenizers.UnicodeScripts()), False, "the step UnicodeScripts"),
        (lambda own: changed(own, ["\x01"], normalizer=normalizers.Nmt()), False, "leaves nothing of the added token"),
        (lambda own: two_spellings(), False, "two of its tokens have the same id"),
        (lambda own: own, True, "no faster engine gives the offsets and words"),
        (
            lambda own: changed(pretrained(GPT2).backend_tokenizer, pre_tokenizer=pre_tokenizers.ByteLevel()),
            True,
            "does not find words as",
        ),
    ],
)
def test_what_is_not_known_to_be_right_falls_back_and_says_why(mistral, make, in_detail, reason, caplog):
    with caplog.at_level(logging.INFO, "streampack"):
        assert fast_engine(TokenizerAdapter(make(mistral)), in_detail) is None
    assert reason in caplog.text


def test_offsets_that_go_wrong_on_real_text_stop_the_run(corpus, small, monkeypatch):
    def spoilt_after_its_probes(*arguments):
        engine = fast_engine(*arguments)
        engine._word_starts = lambda characters, classes: classes > 0
        return engine

    monkeypatch.setattr(encoder, "fast_engine", spoilt_after_its_probes)
    with pytest.raises(StreamPackError, match="engine='tokenizers'"):
        list(PackedDataset(corpus, small, extras=["word_ids"]))


def test_the_engine_loads_in_the_background_and_a_fork_waits_for_it(corpus, small, monkeypatch):
    has_begun, may_end, loads = threading.Event(), threading.Event(), []

    def slowly(*arguments):
        loads.append(has_begun.set())
        assert may_end.wait(60)
        return fast_engine(*arguments)

    monkeypatch.setattr(encoder, "fast_engine", slowly)
    loader = PackedLoader(dataset := PackedDataset(corpus, small), 4)
    assert has_begun.wait(60)
    threading.Timer(0.3, may_end.set).start()
    assert digests(DataLoader(dataset, 4, num_workers=1, timeout=30), 3) == digests(loader, 3)
    assert len(loads) == 1


def test_only_slow_jobs_go_to_further_threads(corpus, small, monkeypatch):
    names, encode, found = set(), tokenizing._encode, []
    monkeypatch.setattr(tokenizing, "_encode", lambda *given: names.add(threading.get_ident()) or encode(*given))
    for quick_seconds in (1e9, -1):
        names.clear()
        monkeypatch.setattr(tokenizing, "_QUICK_SECONDS", quick_seconds)
        found.append(digests(PackedLoader(PackedDataset(corpus, small, 64, buffer_bytes=8000), 4, threads=3), 100))
        assert (len(names) > 1) == (quick_seconds < 0)
    assert found[0] == found[1]


def test_a_unigram_model_is_built_again_only_for_a_text_that_spells_a_control_token():
    backend = pretrained(T5).backend_tokenizer
    adapter, plain = TokenizerAdapter(backend), "a chunk { \U00013000 } < /s>"
    reference, engine = adapter.text_reference, fast_engine(adapter, False, parses=False)
    wanted = backend.encode(plain, add_special_tokens=False).ids
    assert backend.token_to_id("<unk>") in wanted
    assert reference.encode([plain]).ids.tolist() == wanted == engine.encode([plain]).ids.tolist()
    assert "strict_backend" not in vars(reference)
    texts = texts_for(backend)[2000:5016]
    found, expected = engine.encode(texts), reference.encode_in_detail(texts)
    assert found.ids.tolist() == expected.ids.tolist() == reference.encode(texts).ids.tolist()
    assert adapter.control_tokens.keys() & found.ids.tolist() == {backend.token_to_id("<unk>")}
