"""The C engine alone against `tokenizers` and tiktoken, on random tokenizers and random texts.

FUZZ_TIMES=50 runs fifty times as many cases, and `make test-sanitized` also checks every use of memory.
"""

import json
import os
import random
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import msgspec
import numpy as np
import pytest
import tiktoken
import tokenizers
from support import BERT, T5, pretrained, prose
from tokenizers import AddedToken, Regex, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from streampack.tokenization.fast_engines import ForTiktoken
from streampack.tokenization.libraries import Tiktoken
from streampack.tokenization.native.tokenizer import Description, NativeTokenizer
from streampack.tokenization.spelling import SPELLING

TIMES = int(os.environ.get("FUZZ_TIMES", 1))
PARTS = [
    *"      \n\n\t\r\xa0\u3000\u180e\x00\x1c\x85'''sStlaAbéß1²٣.,-/(<>▁▁中文あ한İ",
    *"\u0301\u0323\u200d\U0001f600\U0010ffff",
    *("the", " of", "ing", "Word", "re", "LL", "234", "##", "``", "<s>", "<x>", "<unk>", "    ", "=====", "<0x0A>"),
]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDING, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDING}?|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDING}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + SPACES,
]
BLOOM, KIMI = r" ?[^(\s|[.,!?…。，、।۔،])]+", r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}|\s+$|\s"


def native(backend):
    return NativeTokenizer(msgspec.json.decode(backend.to_str(), type=Description), backend.encode_special_tokens)


def noise(rng, count, parts=PARTS, longest=14):
    return ["".join(rng.choices(parts, k=rng.randrange(longest))) for _ in range(count)]


def given_up(engine, backend, texts):
    """How many texts it has left to the tokenizer. All the others must have the tokenizer's ids."""
    ids, lengths = engine.encode(texts)
    for text, length, own in zip(texts, lengths, np.split(ids, np.cumsum(lengths.clip(0))), strict=False):
        if length >= 0:
            assert own.tolist() == backend.encode(text, add_special_tokens=False).ids, f"{text!a}: {backend}"[:3000]
    return int((lengths < 0).sum())


def showing_words(characters, **steps):
    """Its ids give each character, and whether that begins a word."""
    tokens = ["[UNK]", *(mark + own for own in sorted(set(characters)) for mark in ("", "##"))]
    backend = tokenizers.Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}))
    backend.model.max_input_chars_per_word = 10_000
    for name, step in steps.items():
        setattr(backend, name, step)
    return backend


@pytest.mark.parametrize("patterns", [[O200K], DEEPSEEK, [BLOOM], [KIMI]], ids=["o200k", "DeepSeek", "BLOOM", "Kimi"])
@pytest.mark.parametrize("behavior", [("isolated", False), ("removed", True)])
def test_patterns_like_those_of_real_tokenizers(patterns, behavior):
    steps = p.Sequence([p.Split(Regex(pattern), *behavior) for pattern in patterns])
    backend = showing_words("".join(PARTS), pre_tokenizer=steps)
    assert not given_up(native(backend), backend, noise(random.Random(0), 1000 * TIMES))


def random_pattern(rng, depth=2):
    def part():
        atom = rng.choice(["a", "b", " ", "é", ".", r"\s", r"\S", r"\n", "[ab]", "[^a]", r"\p{L}", "(?i:b)"])
        kinds = [atom] * 8 + [f"(?:{random_pattern(rng, depth - 1)})" if depth else atom] * 2
        repeats = [*[""] * 9, "?", "*", "+", "+", "?+", "*+", "++", "{2}", "{1,2}", "{2,}", "{0,2}", "{1,2}+"]
        return rng.choice(kinds) + rng.choice(repeats) + rng.choice([*[""] * 12, f"(?!{atom})", "(?!a)", "$"])

    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


@pytest.mark.parametrize("library", ["tokenizers", "tiktoken"])
def test_random_patterns(library):
    rng, letters, tried = random.Random(0), "abB é\n", 0
    # Every word of up to four letters is a token, so that an end in the wrong place gives other ids.
    words = ["".join(own).encode() for size in range(1, 5) for own in product(letters, repeat=size)]
    ranks = {token: id for id, token in enumerate(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *words]))}
    for _ in range((300 if library == "tokenizers" else 60) * TIMES):
        pattern, texts = random_pattern(rng), noise(rng, 30, letters)
        try:
            if library == "tiktoken":
                reference = Tiktoken(tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}))
                engine = ForTiktoken(reference)
            else:
                engine = native(backend := showing_words(letters, pre_tokenizer=p.Split(Regex(pattern), "isolated")))
            engine.encode([letters])
        except ValueError as error:
            assert "its pattern has something unusual" in str(error) or "too intricate" in str(error)
            continue
        tried += 1
        if library == "tiktoken":
            for text in texts:
                assert engine.encode([text]).ids.tolist() == reference.backend.encode_ordinary(text), (pattern, text)
        else:
            assert not given_up(engine, backend, texts), pattern
    assert tried > 20 * TIMES


@pytest.mark.parametrize("pattern", [r"\ba", "^a", "a+?", "(?=a)a", "(?<=a)b", "(?>a+)", "a*", "(?i:ss)", r"(a)\1"])
def test_a_pattern_that_it_cannot_follow_is_refused(pattern):
    with pytest.raises(ValueError, match="its pattern has something unusual"):
        native(showing_words("ab", pre_tokenizer=p.Split(Regex(pattern), "isolated")))


@cache
def precompiled():
    return pretrained(T5).backend_tokenizer.normalizer


def normalizers():
    spaces = n.Replace(Regex(" {2,}"), "▁")
    return [
        *[None] * 4,
        *(n.NFC(), n.NFKC(), n.Nmt(), n.BertNormalizer(), n.BertNormalizer(False, lowercase=False), precompiled()),
        n.Sequence([n.NFD(), n.Lowercase(), n.StripAccents()]),
        n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]),
        n.Replace(" ", "▁"),
        n.Sequence([n.Nmt(), n.NFKC(), n.Strip(left=False), spaces]),
        n.Sequence([n.Strip(), n.NFKD(), n.Replace(Regex(" {2,}"), " ")]),
        n.Sequence([n.Replace("``", '"'), n.NFKD(), n.Lowercase()]),  # the engine leaves these two to the tokenizer
        n.Sequence([spaces, n.NFC()]),
    ]


def pre_tokenizers(is_byte_level):
    firsts = [p.Digits(True), p.Digits(), p.Punctuation(), p.Punctuation("contiguous"), p.Split("-", "isolated")]
    firsts += [p.Whitespace(), p.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated"), p.Split("'", "merged_with_next")]
    first_only = p.Metaspace(prepend_scheme="first")
    if is_byte_level:
        alone = [p.ByteLevel(adds, use_regex=splits) for adds in (False, True) for splits in (False, True)]
        return [*alone, *(p.Sequence([first, p.ByteLevel(False)]) for first in firsts)]
    return [
        *(
            p.Metaspace(prepend_scheme=way, split=splits)
            for way in ("always", "first", "never")
            for splits in (True, False)
        ),
        *(
            None,
            p.BertPreTokenizer(),
            p.WhitespaceSplit(),
            p.Whitespace(),
            p.Sequence([p.WhitespaceSplit(), p.Metaspace()]),
        ),
        *(p.Sequence([first, p.BertPreTokenizer()]) for first in (p.Digits(), p.UnicodeScripts(), first_only)),
        *(p.Sequence([first, p.Punctuation()]) for first in (p.WhitespaceSplit(), p.BertPreTokenizer())),
    ]


@cache
def trained(kind):
    """A small model, as in `tokenizer.json`. It lacks some of the characters of `PARTS`."""
    options = {"vocab_size": 700, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    model, trainer, step = {
        "bytes": (models.BPE(), trainers.BpeTrainer(**options), p.ByteLevel(False, use_regex=False)),
        "BPE": (models.BPE(), trainers.BpeTrainer(**options), p.Split(Regex(r"▁*[^▁]+(▁the)?"), "isolated")),
        "WordPiece": (models.WordPiece(), trainers.WordPieceTrainer(**options), p.WhitespaceSplit()),
        "Unigram": (models.Unigram(), trainers.UnigramTrainer(**options, unk_token="<unk>"), p.Metaspace()),
    }[kind]
    (backend := tokenizers.Tokenizer(model)).pre_tokenizer = step
    parts = [part for part in PARTS if part not in "文\U0001f600\x1cİ" and "0x" not in part]
    texts = [*prose()[:200], *noise(random.Random(0), 300, parts)]
    backend.train_from_iterator([text.replace(" ", "▁") for text in texts] if kind == "BPE" else texts, trainer)
    return json.loads(backend.to_str())["model"]


def random_tokenizer(rng):
    model = dict(trained(kind := rng.choice(["bytes", "BPE", "WordPiece", "Unigram"])))
    of_bytes = [f"<0x{byte:02X}>" for byte in range(256) if byte != rng.choice([0x1C, None])]
    if kind == "WordPiece":
        model |= {"unk_token": "<unk>", "max_input_chars_per_word": rng.choice([5, 100])}
    elif kind == "Unigram":
        model |= {
            "vocab": [*model["vocab"], *([token, -9.0] for token in of_bytes)],
            "byte_fallback": rng.random() < 0.5,
        }
    else:
        model["vocab"] = model["vocab"] | {token: len(model["vocab"]) + at for at, token in enumerate(of_bytes)}
        model |= {option: rng.random() < 0.4 for option in ("fuse_unk", "byte_fallback", "ignore_merges")}
        model["unk_token"] = rng.choice(["<unk>", "<unk>", None])
    backend = tokenizers.Tokenizer.from_str(json.dumps({"model": model}))
    steps = {"normalizer": rng.choice(normalizers()), "pre_tokenizer": rng.choice(pre_tokenizers(kind == "bytes"))}
    for name, step in steps.items():
        if step:
            setattr(backend, name, step)
    for name in rng.sample(
        ["<s>", "<x>", "<x>a", "s><", "  ", "    ", "\n\n", "the", " of", "▁▁", "Wordé"], rng.randrange(5)
    ):
        flags = {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized", "special")}
        backend.add_tokens([AddedToken(name, single_word=rng.random() < 0.05, **flags)])
    backend.encode_special_tokens = rng.random() < 0.5
    return backend


@pytest.mark.slow
def test_random_tokenizers():
    rng, tried, left = random.Random(0), 0, 0
    for _ in range(150 * TIMES):
        backend = random_tokenizer(rng)
        try:
            engine = native(backend)
        except ValueError as error:
            assert "leaves nothing of the added token" in str(error) or "its unknown token" in str(error)
            continue
        left += sum(given_up(engine, backend, noise(rng, 40, longest=longest)) for longest in (5, 14, 40))
        tried += 120
    assert tried > 150 * TIMES * 100 and left < tried / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NFC", "NFKC", "NFKD", BERT, T5])
def test_characters_that_act_together_are_normalized_together(name):
    normalizer = getattr(n, name)() if name.startswith("NF") else pretrained(name).backend_tokenizer.normalizer
    rng, every = random.Random(0), [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    by_class = {}
    for own in every:
        by_class.setdefault((unicodedata.category(own), min(unicodedata.combining(own), 10)), []).append(own)
    composed = [own for own in every if unicodedata.decomposition(own)]
    tricky = (
        "a \r\n\x01\u200d\ufe0f\u0301\u0600\u094d\u093c\u0915\u0958©™\u1100\u1161\u11a8가\u3131\u314fｶﾞ\u0e33\U0001f1e6"
    )
    pools = [*by_class.values(), *[composed] * 8, *[tricky] * 25]

    def part():
        own = rng.choice(rng.choice(pools))
        return unicodedata.normalize(rng.choice(["NFC", "NFD"]), own)

    texts = ["".join(part() for _ in range(rng.randrange(8))) for _ in range(4000 * TIMES)]
    texts += every[:: max(1, 50 // TIMES)]
    backend = showing_words("".join(map(normalizer.normalize_str, texts)), normalizer=normalizer)
    engine = native(backend)
    left = sum(given_up(engine, backend, texts[start : start + 500]) for start in range(0, len(texts), 500))
    assert left < len(texts) / 100


def test_more_clusters_than_its_table_holds_are_left_to_the_tokenizer_for_one_call():
    rng, marks = random.Random(0), list(map(chr, range(0x300, 0x340)))
    texts = ["x" + "".join(rng.choices(marks, k=30)) for _ in range(12_000)] + ["x" + "\u0300" * 100]
    backend = showing_words("".join(map(n.NFC().normalize_str, texts)), normalizer=n.NFC())
    engine = native(backend)
    assert 0 < given_up(engine, backend, texts) < len(texts)
    assert given_up(engine, backend, texts[-100:]) == 1


@pytest.mark.slow
def test_the_cache_never_gives_the_ids_of_another_word():
    """There are more words than it holds, and many differ only in the middle. Each id is a byte of the text."""
    backend = tokenizers.Tokenizer(models.BPE({own: byte for byte, own in SPELLING.items()}, []))
    backend.pre_tokenizer, rng = p.ByteLevel(False), np.random.default_rng(0)
    engine, texts = native(backend), []
    for size, count in (
        (3, 20_000),
        (4, 20_000),
        (9, 600_000),
        (15, 5000),
        (16, 5000),
        (40, 40_000),
        (255, 9),
        (256, 9),
    ):
        words = np.full((count, size), ord("x"), np.uint8)
        middle = words[:, max(1, size - 16) : size - 8] if size > 16 else words[:, -8:]
        middle[:], words[:, 0] = rng.integers(ord("a"), ord("z"), middle.shape), ord(" ")
        texts += [part.tobytes().decode() for part in np.array_split(words, 9)]
    with ThreadPoolExecutor(3) as pool:
        found = [*map(engine.encode, zip(texts * 2)), *pool.map(engine.encode, zip(texts))]
    for text, (ids, _) in zip(texts * 3, found, strict=True):
        assert ids.astype(np.uint8).tobytes() == text.encode()


@pytest.mark.parametrize("tokens", [["a", "b", "ab"], ["a", "b", "#", "#b"], ["a", "ab", "##a"]])
def test_word_pieces_that_cannot_go_on(tokens):
    backend = tokenizers.Tokenizer(models.WordPiece({token: id for id, token in enumerate(["[UNK]", *tokens])}))
    texts = ["".join(word) for size in range(5) for word in product("ab#", repeat=size)]
    assert not given_up(native(backend), backend, texts)


@pytest.mark.parametrize("kind", ["bytes", "BPE", "WordPiece", "Unigram"])
def test_one_long_word(kind):
    backend = tokenizers.Tokenizer.from_str(json.dumps({"model": trained(kind) | {"unk_token": "<unk>"}}))
    if kind == "bytes":
        backend.pre_tokenizer = p.ByteLevel(False)
    rng = random.Random(0)
    texts = ["".join(rng.choices(["the", "ing", "e"], k=count)) for count in (*range(140), 20_000)] + ["=" * 50_000]
    assert not given_up(native(backend), backend, texts)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_it_goes_on_in_a_forked_process():
    backend, texts = showing_words("".join(PARTS), pre_tokenizer=p.BertPreTokenizer()), noise(random.Random(0), 200)
    engine = native(backend)
    assert not given_up(engine, backend, texts[:5])
    if not (child := os.fork()):
        try:
            os._exit(given_up(engine, backend, texts))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
