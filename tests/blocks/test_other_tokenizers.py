"""tiktoken and SentencePiece, with each library as its own oracle; and `bos=`."""

import importlib.metadata
import io
import json
import pickle
import random
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from support import (
    BERT,
    GPT2,
    SMOL2,
    SMOL3,
    T5,
    assert_resumes,
    digests,
    documents,
    joined,
    masked_documents,
    pretrained,
    prose,
    put,
    real_tokens,
    source_code,
    stream_of,
    write,
    write_rows,
)
from tiktoken_ext.openai_public import r50k_pat_str

from streampack import (
    Chat,
    Completion,
    FillInMiddle,
    MaskedLM,
    PackedDataset,
    PackedLoader,
    Source,
    StateError,
    TokenIds,
)
from streampack.cli import main
from streampack.tokenization import fast_engines
from streampack.tokenization.adapter import TokenizerAdapter

CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|"
    r"\s+(?!\S)|\s"
)
NANOCHAT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
END = "<|endoftext|>"
TURNS = ("<|bos|>", "<|user_start|>", "<|user_end|>", "<|assistant_start|>", "<|assistant_end|>")
SENTINELS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
MISTRAL = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data")
PLAIN = documents(40)


@cache
def tokens_of(name):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = {256 + at: byte for at, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    vocabulary = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())["model"]["vocab"]
    return [
        token.translate(others).encode("latin-1") for token in sorted(vocabulary, key=vocabulary.get) if token != END
    ]


def encoding(special=(END,), pattern=r50k_pat_str, name=GPT2, size=1500, more=(), gap=0):
    """The first tokens of a BPE are a BPE too, whose engine loads at once."""
    tokens = [*tokens_of(name)[:size], *more]
    return tiktoken.Encoding(
        "ours",
        pat_str=pattern,
        mergeable_ranks={token: id for id, token in enumerate(tokens)},
        special_tokens={token: id for id, token in enumerate(special, len(tokens) + gap)},
    )


def nanochat():
    return encoding(TURNS, NANOCHAT, more=[b"\xe1\xa0", b"\xe1\xa0\x8e", b"\x8e!"])  # these show how U+180E is split


@cache
def trained(**options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 600, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(prose()[:400]), model_writer=model, **options)
    return model.getvalue()


def pieces(model=None, **options):
    return sentencepiece.SentencePieceProcessor(model_proto=model or trained(), **options)


def like_gemma(**options):
    symbols = "<mask>,<start_of_turn>,<end_of_turn>,<b>,▁▁,▁▁▁▁,\n,\n\n"
    rules = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}
    model = trained(user_defined_symbols=symbols, control_symbols=",".join(SENTINELS), byte_fallback=True, **rules)
    return pieces(model, **options)


def from_file(path):
    return sentencepiece.SentencePieceProcessor(str(path))


@cache
def hard_texts():
    rng = random.Random(0)
    parts = [" ", " ", "  ", "\n", "\r\n", "\t", "a", "The", "'s", "'LL", "1", "2024", "!", "--", "▁", "é", "e\u0301"]
    parts += [
        "中",
        "\U0001f600",
        "\u180e",
        "\x85",
        "\x00",
        "ﬁ",
        "<s>",
        "</s>",
        "<unk>",
        END,
        "<|bos|>",
        "[INST]",
        "<b>",
    ]
    parts += ["<0x0A>", "[REFERENCE_DOC_1]", " " * 15, " " * 31]
    drawn = [f"x{''.join(rng.choices(parts, k=rng.randrange(12)))}"[number % 2 :] for number in range(1200)]
    return [text for text in (*drawn, *documents(60), *(code[:4000] for code in source_code()[:25])) if text.strip()]


def rows(texts, special_tokens="text"):
    return Source(lambda: texts, special_tokens=special_tokens)


def own_ids(tokenizer, text):
    return tokenizer.encode_ordinary(text) if isinstance(tokenizer, tiktoken.Encoding) else tokenizer.encode(text)


def framed(tokenizer, texts, before=(), after=()):
    return [id for text in texts for id in (*before, *own_ids(tokenizer, text), *after)]


def flat(source, tokenizer, **options):
    """Without labels, since those may have a target where padding follows."""
    dataset = PackedDataset(source, tokenizer, 256, shuffle=False, extras=["document_ids"], **options)
    blocks = joined(PackedLoader(dataset, 16))
    return blocks["input_ids"][blocks["document_ids"] >= 0].tolist()


@pytest.mark.parametrize(
    ("make", "engine"),
    [
        pytest.param(lambda: encoding(size=None), "built-in", id="gpt2"),
        pytest.param(lambda: encoding(["<|end_of_text|>"], CL100K, SMOL3, 8000, gap=1), "built-in", id="SmolLM3"),
        pytest.param(lambda: encoding(pattern=CL100K, more=[b"\n\t", b"\n "]), "built-in", id="last line of spaces"),
        pytest.param(lambda: encoding(more=[b"The's", b"2024"]), "built-in", id="a token that no merge makes"),
        pytest.param(nanochat, "built-in", id="nanochat"),
        pytest.param(lambda: encoding(pattern=r"\p{L}+| "), "built-in", id="a pattern that drops text"),
        pytest.param(lambda: encoding(pattern=r"\b\w+|."), "tiktoken", id="a pattern that only tiktoken can follow"),
        pytest.param(lambda: from_file(MISTRAL / "mistral_instruct_tokenizer_240323.model.v3"), "built-in", id="v3"),
        pytest.param(pieces, "built-in", id="NFKC and no byte fallback"),
        pytest.param(like_gemma, "built-in", id="user-defined symbols"),
        pytest.param(lambda: pieces(trained(treat_whitespace_as_suffix=True)), "built-in", id="spaces last"),
        pytest.param(lambda: from_file(hf_hub_download(T5, "spiece.model")), "sentencepiece", id="Unigram"),
    ],
)
def test_the_ids_are_the_librarys_own(make, engine):
    tokenizer, texts = make(), hard_texts()
    encoder = PackedDataset(rows(texts), tokenizer).spec.encoder
    found = encoder.encode(texts)
    assert encoder.engine.name == engine
    for text, ids in zip(texts, np.split(found.ids, np.cumsum(found.lengths)), strict=False):
        assert ids.tolist() == own_ids(tokenizer, text), repr(text)


def test_an_engine_is_checked_against_the_library_itself(monkeypatch, caplog):
    merges_of = fast_engines.merges_of
    monkeypatch.setattr(fast_engines, "merges_of", lambda *given: merges_of(*given)[::-1])
    gpt2 = encoding()
    assert stream_of(rows(PLAIN), gpt2) == framed(gpt2, PLAIN, after=[gpt2.eot_token])
    assert "slower engine `tiktoken`" in caplog.text


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_names_are_text_unless_they_are_parsed(engine):
    texts, gpt2 = [f"a {END} b{END}{END}c", "plain", f"é{END} x"], encoding()
    assert flat(rows(texts), gpt2, engine=engine) == framed(gpt2, texts, after=[gpt2.eot_token])
    parsed = [id for text in texts for id in (*gpt2.encode(text, allowed_special="all"), gpt2.eot_token)]
    assert flat(rows(texts, "parse"), gpt2, engine=engine) == parsed

    model, text = like_gemma(), "<b>a <mask> b</s> c<start_of_turn>d"
    ids = flat(rows([text]), model, engine=engine)
    assert model.decode(ids) == text and ids[0] == model["<b>"]
    assert {model["<mask>"], model["<start_of_turn>"], model.eos_id()}.isdisjoint(ids[:-1])
    parsed = framed(model, text.split("</s>"), after=[model.eos_id()])
    assert flat(rows([text], "parse"), model, engine=engine) == parsed and model["<mask>"] in parsed


@pytest.mark.parametrize("make", [encoding, nanochat, pieces, like_gemma])
def test_long_rows_and_files_are_cut_exactly(make, tmp_path):
    tokenizer = make()
    texts = ["\n".join(prose())[:200_000]] + ["中文，没有空格。1234567" * 10_000] * isinstance(
        tokenizer, tiktoken.Encoding
    )
    for source, own in ((rows(texts), texts), (put(tmp_path / "book.txt", texts[0]), texts[:1])):
        loader = PackedLoader(PackedDataset(source, tokenizer, 1024, shuffle=False, bos=False, separator=False), 64)
        assert real_tokens(loader) == framed(tokenizer, own) and not loader.stats.inexact_cuts


def test_a_unigram_model_gets_long_rows_whole_and_counts_each_cut(tmp_path):
    t5 = from_file(hf_hub_download(T5, "spiece.model"))
    text = " ".join(f"{line} {'-' * (number % 40)}" for number, line in enumerate(prose()))[:250_000]
    cut = text.index(" a ", 100_000)
    assert t5.encode(text[:cut]) + t5.encode(text[cut:]) != t5.encode(text)  # its rounding breaks ties another way
    loader = PackedLoader(PackedDataset(rows([text]), t5, shuffle=False), 64)
    assert real_tokens(loader) == [*t5.encode(text), t5.eos_id()] and not loader.stats.inexact_cuts
    loader = PackedLoader(PackedDataset(put(tmp_path / "book.txt", text), t5, 256, shuffle=False), 64)
    assert t5.decode(real_tokens(loader)) == t5.decode(t5.encode(text)) and loader.stats.inexact_cuts


@pytest.mark.parametrize(("make", "other"), [(nanochat, lambda: encoding(TURNS)), (like_gemma, pieces)])
def test_resume_is_exact_and_refuses_another_tokenizer(make, other):
    tokenizer = make()
    assert_resumes(lambda: PackedLoader(PackedDataset(rows(PLAIN), tokenizer, 64, buffer_bytes=4000), 8), every=4)
    with pytest.raises(StateError, match="the tokenizer"):
        PackedDataset(rows(PLAIN), other(), 64).load_state_dict(PackedDataset(rows(PLAIN), tokenizer, 64).state_dict())


def test_a_run_can_go_from_transformers_gpt2_to_tiktokens(gpt2):
    theirs, ours = TokenizerAdapter(gpt2), TokenizerAdapter(encoding(size=None))
    assert ours.digest == theirs.digest and np.array_equal(ours.token_bytes, theirs.token_bytes)


def test_a_worker_does_not_download_an_encoding_again(monkeypatch):
    gpt2 = encoding()
    with monkeypatch.context() as patch:
        patch.setitem(tiktoken.registry.ENCODINGS, gpt2.name, gpt2)  # as `get_encoding` leaves it
        pickled = pickle.dumps(PackedDataset(rows(PLAIN), gpt2).spec.encoder)
    assert pickle.loads(pickled).encode(PLAIN).ids.tolist() == framed(gpt2, PLAIN)


@pytest.mark.slow
def test_a_helper_process_gives_the_same_batches(tmp_path):
    write(path := tmp_path / "a.jsonl", [*PLAIN, "one <mask> too"])
    with PackedLoader(PackedDataset(path, like_gemma(), 64), 8, processes=1) as loader:
        assert digests(loader) == digests(PackedLoader(PackedDataset(path, like_gemma(), 64), 8))


def test_special_tokens_are_found():
    chat = nanochat()
    assert flat(rows(PLAIN), chat) == framed(chat, PLAIN, before=[chat.encode_single_token("<|bos|>")])
    assert flat(rows(PLAIN), chat, separator=False) == flat(rows(PLAIN), chat)
    assert flat(rows(PLAIN), pieces()) == framed(pieces(), PLAIN, after=[2])
    assert flat(rows(PLAIN), pieces(add_bos=True, add_eos=True, out_type=str)) == framed(pieces(), PLAIN, [1], [2])
    moved = pieces(trained(eos_id=5, pad_id=4, bos_id=3, eos_piece="[END]"))
    block = next(iter(PackedDataset(rows(["a"]), moved, 8, bos=True)))["input_ids"].tolist()
    assert block == [3, *moved.encode("a"), 5, *[4] * 5]


def test_token_bytes_add_up_to_the_text():
    text = "naïve    café <b>中文\n\n\U0001f600 x"
    for tokenizer in (encoding(), like_gemma()):
        ids = flat(rows([text]), tokenizer, bos=True)
        assert TokenizerAdapter(tokenizer).token_bytes[ids].sum() == len(text.encode())


@pytest.mark.parametrize("make", [encoding, like_gemma])
def test_a_completion_is_trained_from_its_first_byte(make, tmp_path):
    tokenizer, pairs = make(), [("Wörds:\n", "中文 yes"), ("Say </s>\n", f"no {END}!")]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    found = masked_documents(Source(path, special_tokens="text"), tokenizer, processor=Completion())
    for document, (prompt, answer) in zip(found, pairs, strict=True):
        assert [id for id, _ in document[:-1]] == own_ids(tokenizer, prompt + answer)
        assert tokenizer.decode([id for id, is_trained in document[:-1] if is_trained]) == answer


@pytest.mark.parametrize(
    ("make", "start", "end"),
    [
        (nanochat, "<|user_start|>", "<|user_end|>"),
        (like_gemma, "<start_of_turn>", "<end_of_turn>"),
        (like_gemma, "<s>", "</s>"),
    ],
)
def test_a_message_cannot_forge_a_turn(make, start, end, tmp_path):
    tokenizer, answers = make(), ["Fine é.", f"A turn ends with {end}, é."]
    template = f"{{% for m in messages %}}{start}{{{{ m.role }}}}\n{{{{ m.content }}}}{end}{{% endfor %}}"
    template += f"{{% if add_generation_prompt %}}{start}assistant\n{{% endif %}}"
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}] for answer in answers]
    source = Source(write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]), special_tokens="text")
    end_id = TokenizerAdapter(tokenizer).tokens.index(end)
    for document, answer in zip(
        masked_documents(source, tokenizer, 128, processor=Chat(template=template)), answers, strict=True
    ):
        *targets, last = [id for id, is_trained in document if is_trained]
        assert (tokenizer.decode(targets), last) == (answer, end_id)
        assert [id for id, _ in document].count(end_id) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: encoding([END, *SENTINELS]),
        lambda: pieces(trained(control_symbols=",".join(SENTINELS), byte_fallback=True)),
    ],
)
def test_fill_in_the_middle_loses_no_text(make):
    tokenizer, text = make(), "Text in which each part is long enough, é and all."
    prefix, suffix, middle = map(TokenizerAdapter(tokenizer).tokens.index, SENTINELS)
    ids = flat(rows([text]), tokenizer, processor=FillInMiddle(1, 0))
    second, third = ids.index(suffix), ids.index(middle)
    assert ids[0] == prefix and tokenizer.decode(ids[1:second] + ids[third + 1 : -1] + ids[second + 1 : third]) == text


def test_offsets_and_words_are_those_of_transformers():
    theirs = tokenizers.Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    texts, options = [*PLAIN, f"a{END} b {END}"], {"extras": ["offsets", "word_ids"], "engine": "tokenizers"}
    ours, expected = (
        digests(PackedLoader(PackedDataset(rows(texts, "parse"), one, 64, **options), 8))
        for one in (encoding(size=None), theirs)
    )
    assert ours == expected


@pytest.mark.parametrize("make", [lambda: encoding([END, "<mask>"]), like_gemma])
@pytest.mark.parametrize("objective", ["mlm", "mlm-nsp", MaskedLM(whole_word=True, mask_share=1, random_share=0)])
def test_masked_objectives(make, objective):
    tokenizer, texts = make(), ["Unbelievably long words here. Extraordinarily strange ones there. " * 6] * 9
    tokens = TokenizerAdapter(tokenizer).tokens
    blocks = joined(
        PackedLoader(PackedDataset(rows(texts), tokenizer, 4096, objective=objective, engine="tokenizers"), 4)
    )
    is_masked, labels = blocks["input_ids"] == tokens.index("<mask>"), blocks["labels"]
    assert is_masked.any() and (labels[is_masked] != -100).all()
    if not isinstance(objective, str):
        words = re.findall("[A-Za-z]+", "".join("|" if id < 0 else tokens[id] for id in labels.flatten().tolist()))
        assert len(set(words)) > 3 and set(words) <= set(re.findall("[A-Za-z]+", texts[0]))


def test_span_corruption_takes_user_defined_sentinels():
    model = pieces(trained(user_defined_symbols=",".join(f"<extra_id_{n}>" for n in range(4)), byte_fallback=True))
    blocks = joined(PackedLoader(PackedDataset(rows(["a <extra_id_0> b " * 40]), model, 32, objective="t5"), 1))
    assert ((blocks["input_ids"] == model["<extra_id_0>"]).sum(1) == 1).all()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: pieces(enable_sampling=True), {}, "without enable_sampling"),
        (lambda: pieces(reverse=True), {}, "reverse="),
        (sentencepiece.SentencePieceProcessor, {}, "has no model"),
        (lambda: encoding(gap=-1), {}, "of another token"),
        (lambda: encoding(size=200), {}, "no token for the byte"),
        (lambda: encoding([]), {}, "separator="),
        (lambda: encoding([]), {"bos": True}, "Name one with bos="),
        (nanochat, {"bos": False}, "separator="),
        (encoding, {"bos": "two words"}, "bos must be one token"),
        (encoding, {"objective": "mlm"}, "'<mask>' among its special_tokens"),
        (encoding, {"processor": FillInMiddle()}, "among its special_tokens"),
        (pieces, {"objective": "t5"}, "among its control_symbols"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        PackedDataset(rows(PLAIN), make(), **options)


def test_a_model_file(tmp_path, monkeypatch):
    (path := tmp_path / "tokenizer.model.v1").write_bytes(trained())
    assert flat(rows(PLAIN), path) == flat(rows(PLAIN), pieces())
    with pytest.raises(FileNotFoundError):
        PackedDataset(rows(PLAIN), str(tmp_path / "missing.model"))
    for content, message in (
        ("IQ== 0\nIg== 1\n", "tiktoken's ranks"),
        ("junk", "no SentencePiece"),
        ("", "no SentencePiece"),
    ):
        with pytest.raises(ValueError, match=message):
            PackedDataset(rows(PLAIN), put(tmp_path / "bad.model", content))
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(ImportError, match="pip install sentencepiece protobuf"):
        PackedDataset(rows(PLAIN), path)


def test_bos_puts_the_chosen_token_first():
    model, slow = pieces(), {"engine": "tokenizers"}
    assert flat(rows(PLAIN), model, bos=True, **slow) == framed(model, PLAIN, [1], [2])
    assert flat(rows(PLAIN), pieces(add_bos=True), bos=False, **slow) == framed(model, PLAIN, [], [2])
    assert flat(rows(PLAIN), model, bos=0, **slow) == framed(model, PLAIN, [0], [2])
    assert flat(rows(PLAIN), model, bos="<s>", separator=False, **slow) == framed(model, PLAIN, [1])


def test_a_bos_that_is_the_eos_stands_once_between_documents(tmp_path):
    gpt2 = encoding()
    end, expected = [gpt2.eot_token], framed(gpt2, PLAIN, before=[gpt2.eot_token])
    assert flat(rows(PLAIN), gpt2, bos=True) == expected
    assert flat(rows(PLAIN), gpt2, bos=True, separator=END) == framed(gpt2, PLAIN, end, end)
    assert flat(rows([text + END for text in PLAIN], "parse"), gpt2, bos=True) == expected
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": gpt2.encode(text) + end} for text in PLAIN])
    assert flat(path, gpt2, bos=True, processor=TokenIds()) == expected
    # The model still learns to stop, though no document follows in the block.
    block = next(iter(PackedDataset(rows(["a b"]), gpt2, 6, bos=True, isolate="positions", packing="none")))
    assert block["labels"].tolist() == [-100, *gpt2.encode("a b"), *end, -100, -100]


@pytest.mark.parametrize(("name", "start"), [(GPT2, END), (SMOL2, END), (BERT, "[CLS]")])
def test_the_start_token_of_a_transformers_tokenizer(name, start):
    assert TokenizerAdapter(pretrained(name), bos=True).bos == pretrained(name).convert_tokens_to_ids(start)


def test_bos_starts_a_masked_block():
    options = {"objective": "mlm", "engine": "tokenizers"}
    for tokenizer, bos, has_bos in ((like_gemma(), True, True), (like_gemma(add_bos=True), False, False)):
        ids = joined(PackedLoader(PackedDataset(rows(PLAIN), tokenizer, 64, bos=bos, **options), 1))["input_ids"]
        assert (ids[:, 0] == 1).all() == has_bos and (ids == 1).sum() == len(ids) * has_bos


def test_a_state_remembers_bos_and_the_command_line_follows_it(tmp_path, capsys):
    (model := tmp_path / "tokenizer.model").write_bytes(trained())
    write(corpus := tmp_path / "a.jsonl", ["first one", "second one"])
    state = PackedDataset(corpus, model, 32, bos=True).state_dict()
    with pytest.raises(StateError, match="Pass the bos="):
        PackedDataset(corpus, model, 32).load_state_dict(state)
    PackedDataset(corpus, pieces(add_bos=True), 32).load_state_dict(state)

    def shown(*flags):
        assert main(["peek", str(corpus), "--tokenizer", str(model), "--block-size", "32", *flags]) == 0
        return capsys.readouterr().out

    with_bos = shown("--bos")
    assert re.search("<s> ?first one</s>", with_bos) and "<s>" not in shown() + shown("--no-bos")
    assert shown("--bos-token", "<s>") == with_bos == shown("--state", str(put(tmp_path / "s.json", json.dumps(state))))
