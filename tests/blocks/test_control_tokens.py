"""The name of a control token in a document is text, unless the corpus means it."""

import copy
import pickle
import random
from itertools import islice

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from support import (
    ROBERTA,
    T5,
    assert_resumes,
    digests,
    documents,
    expected_stream,
    ids_of,
    joined,
    masked_documents,
    pretrained,
    prose,
    put,
    real_tokens,
    split_after,
    stream_of,
    through_json,
    write,
    write_files,
)
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer

from streampack import Completion, DataError, FillInMiddle, PackedDataset, PackedLoader, Source, StateError, TokenIds
from streampack.cli import main
from streampack.tokenization.adapter import TokenizerAdapter
from streampack.tokenization.cutting import Cutter
from streampack.tokenization.encoder import Encoder
from streampack.tokenization.quoting import Quoting

ENGINES = ["auto", "tokenizers"]


def mentioning(names, count=40):
    """Texts with these names at their ends, inside words, between spaces and next to each other."""
    rng = random.Random(0)
    parts = [*names, *names, " ", " ", "\n", "a", "The end.", "中", "<", ">"]
    noise = ["".join(rng.choices(parts, k=8)) + rng.choice(names) for _ in range(count)]
    return [*noise, *(f"{text[:40]}{rng.choice(names)}{text[40:]}" for text in documents(count))]


def as_text(rows):
    return Source(rows.copy, special_tokens="text")


def split_ids(backend, text):
    backend.encode_special_tokens = True
    try:
        return backend.encode(text, add_special_tokens=False)
    finally:
        backend.encode_special_tokens = False


@pytest.mark.parametrize("name", ["small", "bert", "mistral"])
def test_names_are_text_on_every_engine(request, name, fast_engines_made):
    tokenizer = request.getfixturevalue(name)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    controls = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
    rows, end = mentioning(list(controls)), max(controls.values())
    rows.append(" ".join(rows[:3] * 1500))  # it is cut into pieces
    start = backend.encode("").ids[:1] * (name == "bert")
    expected = [id for row in rows for id in (*start, *split_ids(backend, row).ids, end)]
    for engine in ENGINES:
        assert stream_of(as_text(rows), backend, 2048, separator=end, engine=engine) == expected
    assert len(fast_engines_made) == 1


def test_a_model_that_has_the_control_tokens_as_pieces_gives_what_sentencepiece_gives(fast_engines_made):
    t5, rows = pretrained(T5), mentioning(["</s>", "<pad>", "<unk>", "<extra_id_0>", "＜/s＞"])
    assert t5.eos_token_id in split_ids(t5.backend_tokenizer, "a</s>b").ids
    oracle = sentencepiece.SentencePieceProcessor(hf_hub_download(T5, "spiece.model"))
    for engine in ENGINES:
        assert split_after(stream_of(as_text(rows), t5, engine=engine), 1) == [(*oracle.encode(row), 1) for row in rows]
    assert len(fast_engines_made) == 1


def test_a_bpe_that_merges_its_way_to_a_control_token_stops_short_of_it():
    backend = Tokenizer(models.BPE())
    backend.train_from_iterator(["a</s>b</s>c</s>"] * 9, trainers.BpeTrainer(vocab_size=10, show_progress=False))
    backend.add_special_tokens(["</s>"])
    end = backend.token_to_id("</s>")
    assert end in split_ids(backend, "a</s>b").ids
    *ids, last = stream_of(as_text(["a</s>b"]), backend)
    assert last == end not in ids and "".join(map(backend.id_to_token, ids)) == "a</s>b"


def test_a_tokenizer_without_a_backend_keeps_text_too():
    found = stream_of(as_text(["a </s> b"]), ByT5Tokenizer())
    assert found == [*(byte + 3 for byte in b"a </s> b"), 1]


def test_added_tokens_stay_unless_they_are_control_tokens(small):
    tokenizer = copy.deepcopy(small)
    tokenizer.add_tokens(["<code>", "    ", "<|file_sep|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    code, spaces, *controls = range(len(small), len(tokenizer))
    rows = ["a<code>    <|file_sep|> <fim_prefix> <fim_middle> <mask> <|endoftext|>"] * 30
    found = stream_of(as_text(rows[:1]), tokenizer)
    assert found[1:3] == [code, spaces] and not {*controls, *small.all_special_ids} & set(found[:-1])
    assert tokenizer.decode(found[:-1]) == rows[0]
    found = stream_of(as_text(rows), tokenizer, 512, processor=FillInMiddle(rate=1))
    assert [found.count(id) for id in (*controls, small.eos_token_id, small.mask_token_id)] == [0, 30, 30, 30, 30, 0]
    assert len(tokenizer.decode(found)) == 30 * len(f"{rows[0]}<fim_prefix><fim_suffix><fim_middle><|endoftext|>")
    own = FillInMiddle(rate=1, sentinels=["<code>", "<fim_suffix>", "<fim_middle>"])
    assert stream_of(as_text(rows), tokenizer, 512, processor=own).count(code) == 30


def test_an_estimate_counts_parsed_tokens(tmp_path, small):
    source = Source(write(tmp_path / "a.jsonl", ["<|endoftext|>a" * 100] * 1600), special_tokens="parse")
    assert PackedDataset(source, small).estimate().tokens == pytest.approx(1600 * 200, rel=0.1)


@pytest.mark.parametrize("engine", ENGINES)
def test_offsets_and_words_are_those_of_the_text(bert, engine):
    for tokenizer in (bert, pretrained(ROBERTA))[: 1 + (engine == "auto")]:
        rows = mentioning(tokenizer.all_special_tokens, 15)
        options = {"objective": "tokens", "extras": ["offsets", "word_ids"], "shuffle": False, "engine": engine}
        blocks = joined(PackedLoader(PackedDataset(as_text(rows), tokenizer, 256, **options), 8))
        wanted, is_text = [split_ids(tokenizer.backend_tokenizer, row) for row in rows], blocks["word_ids"] >= 0
        assert blocks["input_ids"][is_text].tolist() == [id for each in wanted for id in each.ids]
        assert blocks["offsets"][is_text].tolist() == [list(pair) for each in wanted for pair in each.offsets]
        assert blocks["word_ids"][is_text].tolist() == [word for each in wanted for word in each.word_ids]


def test_sentence_pairs_have_only_their_own_control_tokens(bert):
    rows = ["\n".join(f"See [SEP] or [CLS] or [MASK]. {line}" for line in prose()[at : at + 9]) for at in range(30)]
    blocks = joined(PackedLoader(PackedDataset(as_text(rows), bert, 96, objective="mlm-nsp"), 1))
    ids = blocks["input_ids"].where(blocks["labels"] == -100, blocks["labels"])
    counts = [(ids == id).sum(1).unique().tolist() for id in (bert.cls_token_id, bert.sep_token_id, bert.mask_token_id)]
    assert counts == [[1], [2], [0]]


@pytest.mark.parametrize("pipeline", ["first", "always", "normalizer"])
def test_a_quoting_has_the_tokenizers_own_spaces_around_its_real_tokens(pipeline):
    """The oracle is a tokenizer in which only the real tokens are added ones."""

    def with_tokens(*names):
        backend = Tokenizer(model)
        if pipeline == "normalizer":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=pipeline)
        backend.add_special_tokens([AddedToken(name, rstrip=name == "<a>", normalized=False) for name in names])
        return backend

    model = models.BPE({letter: id for id, letter in enumerate("▁<>abcx\n\U00020000")}, [])
    adapter, oracle, rng = (
        TokenizerAdapter(with_tokens("<a>", "<b>", "<c>")),
        with_tokens("<a>", "<b>"),
        random.Random(0),
    )
    encoder = pickle.loads(pickle.dumps(Encoder(adapter, Cutter(adapter), False, True)))
    for _ in range(60):
        text = "".join(rng.choices(["<a>", "<b>", "<c>", " ", "x", "\n", "\U00020000a>"], k=9))
        found = encoder.encode([Quoting.of(text, [(at, at + 1) for at, own in enumerate(text) if own == "c"])])
        wanted = oracle.encode(text)
        assert found.ids.tolist() == wanted.ids
        assert list(map(tuple, found.columns["offsets"].tolist())) == wanted.offsets


MEANT = {
    "a template": lambda number, text: f"<mask>user {text}<|endoftext|>\n",
    "an EOS on a part of the rows": lambda number, text: text + "<|endoftext|>" * (number % 5 == 0),
    "inside most rows": lambda number, text: f"{text} <mask> {text}",
}


@pytest.mark.parametrize("kind", MEANT)
def test_control_tokens_on_purpose_stop_the_run_until_the_user_chooses(tmp_path, texts, small, kind):
    rows = [MEANT[kind](*pair) for pair in enumerate(texts)]
    path = write_files(tmp_path, rows, 3)
    with pytest.raises(DataError, match=r"sampled documents.*special_tokens='parse'.*special_tokens='text'"):
        next(iter(PackedDataset(path, small)))
    bodies = [row.removesuffix("\n").removesuffix(small.eos_token) for row in rows]
    assert stream_of(Source(path, special_tokens="parse"), small) == expected_stream(small, bodies)
    splitting = copy.deepcopy(small)
    splitting.split_special_tokens = True
    wanted = expected_stream(splitting, rows)
    assert stream_of(Source(path, special_tokens="text"), small) == stream_of(path, splitting) == wanted


def test_a_source_that_joins_later_is_asked_about_before_the_first_batch(
    corpus, texts, small, small_file, tmp_path, capsys
):
    path = write(tmp_path / "chats.jsonl", [f"{text}<|endoftext|>" for text in texts[:9]])
    late = [Source(corpus, name="web", weight=1), Source(path, name="chat", weight={0: 0, 10**9: 1})]
    with pytest.raises(DataError, match=r"chats\.jsonl"):
        next(iter(PackedDataset(late, small, epochs=None)))
    next(iter(first := PackedLoader(PackedDataset(late[:1], small, epochs=None), 2)))
    second = PackedLoader(PackedDataset(late, small, epochs=None, allow_changes=True), 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(DataError, match=r"chats\.jsonl"):
        next(iter(second))
    for command in ("inspect", "peek"):
        assert main([command, path, "--tokenizer", small_file]) == 1
        assert "--special-tokens parse" in capsys.readouterr().err
    assert main(["peek", path, "--tokenizer", small_file, "--special-tokens", "parse"]) == 0


def test_only_the_control_tokens_in_a_functions_rows_count(texts, small):
    def with_mask(row, seed):
        return [(row["text"], False), ("<mask>", True)]

    assert stream_of(lambda: [{"text": "a"}] * 9, small, processor=with_mask).count(small.mask_token_id) == 9
    with pytest.raises(DataError, match="special_tokens"):
        stream_of(lambda: [{"text": "<mask>a"}] * 9, small, processor=with_mask)


def test_a_few_mentions_and_a_file_of_stories_do_not_stop_it(tmp_path, texts, small):
    rows = [
        f"Models end with <|endoftext|> or <mask>. {text}" if at % 7 == 0 else text for at, text in enumerate(texts)
    ]
    rows[1:3] = "<|endoftext|> is a token.", "The token is <|endoftext|>"
    assert stream_of(rows.copy, small).count(small.eos_token_id) == len(rows)
    assert stream_of(lambda: ["One page on <|endoftext|> alone."], small).count(small.eos_token_id) == 1
    stories = put(tmp_path / "stories.txt", "".join(f"{text}\n<|endoftext|>\n" for text in texts))
    assert stream_of(stories, small) == expected_stream(small, texts)


def test_each_source_has_its_own_meaning_and_a_run_can_change_it(tmp_path, texts, small):
    paths = [write(tmp_path / f"{at}.jsonl", [f"a <mask> {text}" for text in texts[at:120:2]]) for at in range(2)]

    def make(first="parse", **options):
        sources = [Source(path, weight=1, special_tokens=own) for path, own in zip(paths, (first, "text"), strict=True)]
        return PackedLoader(PackedDataset(sources, small, 64, buffer_bytes=4000, extras="source_ids", **options), 8)

    blocks = joined(make())
    assert blocks["source_ids"][blocks["input_ids"] == small.mask_token_id].tolist() == [0] * 60
    assert_resumes(make, every=15, following=3)
    head = list(islice(loader := make(), 20))
    state = through_json(loader.state_dict())
    (unsaid := make(None)).load_state_dict(state)
    assert digests(unsaid) == digests(loader)
    with pytest.raises(StateError, match=r"special_tokens.*allow_changes=\['objective'\]"):
        make("text").load_state_dict(state)
    (changed := make("text", allow_changes="objective")).load_state_dict(state)
    tail = real_tokens(changed)
    assert tail.count(small.mask_token_id) <= 2  # a document that was begun keeps its tokens
    assert [*real_tokens(head), *tail].count(small.eos_token_id) == 120


@pytest.fixture(scope="module")
def base(chatty):
    tokenizer = copy.deepcopy(chatty)
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", None
    return tokenizer


def test_an_instruct_tokenizer_ends_documents_with_its_end_of_text_and_answers_with_its_eos(chatty, base, texts):
    assert chatty.eos_token == "<|im_end|>"
    assert stream_of(lambda: texts, chatty) == expected_stream(base, texts)
    assert stream_of(lambda: texts, chatty, separator="<|im_end|>").count(chatty.eos_token_id) == len(texts)
    (answer,) = masked_documents(lambda: [{"prompt": "Hi", "completion": " there"}], chatty, processor=Completion())
    assert answer[-1] == (chatty.eos_token_id, True)
    (turn,) = ids_of(chatty, ["<|im_start|>user\nHi<|im_end|>\n"])
    assert stream_of(lambda: [{"input_ids": turn}], chatty, processor=TokenIds()) == turn


@pytest.mark.parametrize(
    ("eos", "others", "wanted"),
    [
        ("<|eot_id|>", ["<|begin_of_text|>", "<|end_of_text|>"], "<|end_of_text|>"),  # Llama 3
        ("<end_of_turn>", ["<eos>"], "<eos>"),  # Gemma
        ("<|return|>", ["<|endoftext|>"], "<|endoftext|>"),  # gpt-oss
        ("<|end|>", ["</s>", "<|endoftext|>"], "<|endoftext|>"),  # Phi
        ("<|im_end|>", [], "<|im_end|>"),
        ("</s>", ["<|endoftext|>"], "</s>"),
        ("<|my_end|>", ["<|endoftext|>"], "<|my_end|>"),
    ],
)
def test_the_end_of_text_of_other_families(eos, others, wanted):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"a": 0}, "a"))
    backend.add_special_tokens([eos, *others])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos)
    assert stream_of(lambda: ["a"], tokenizer) == [0, backend.token_to_id(wanted)]


def test_a_run_goes_from_the_base_tokenizer_to_the_instruct_one(corpus, texts, chatty, base):
    def make(tokenizer, **options):
        return PackedLoader(PackedDataset(corpus, tokenizer, 64, buffer_bytes=8000, **options), 8)

    head = real_tokens(islice(first := make(base), 30))
    state = through_json(first.state_dict())
    (second := make(chatty)).load_state_dict(state)
    assert digests(second) == digests(first)

    with_more = copy.deepcopy(chatty)
    with_more.add_tokens(["<think>", "Text 0-"])
    with pytest.raises(StateError, match=r"allow_changes=\['added_tokens'\]"):
        make(with_more).load_state_dict(state)
    (third := make(with_more, allow_changes="added_tokens")).load_state_dict(state)
    tail = real_tokens(islice(third, 2))
    (fourth := make(with_more)).load_state_dict(through_json(third.state_dict()))
    tail += real_tokens(fourth)
    assert len(with_more) - 1 in tail and 0 < third.stats.repeated_tokens < 16_000
    assert len(texts) <= [*head, *tail].count(base.eos_token_id) < len(texts) + 40
