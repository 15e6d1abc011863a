"""`Chat`, against transformers' own ids and its mask from a tagged twin of each template."""

import datetime
import json
import re
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest
from chat_templates import TRAPS, WITH_TOOLS, stock, twin
from support import (
    SMOL2,
    SMOL3,
    XLMR,
    assert_resumes,
    conversations,
    digests,
    is_older,
    joined,
    masked_documents,
    pretrained,
    write_rows,
)
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from streampack import CausalLM, Chat, DataError, PackedDataset, PackedLoader, Source, StateError
from streampack.processors.templates import Template

OLD_MASKS = "the mask of transformers 4 goes wrong where a character has no token, or several"
CHATS = conversations(60)
CHATML = stock(TRAPS["ChatML"])
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "integer"}}}}]


@pytest.fixture(scope="module")
def smol():
    return pretrained(SMOL2)


def expected(tokenizer, chats, template=None, **options):
    found = (
        tokenizer.apply_chat_template(
            chat, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **options
        )
        for chat in chats
    )
    return [tuple(zip(each["input_ids"], map(bool, each["assistant_masks"]), strict=True)) for each in found]


def of_rows(rows, tokenizer, block_size=64, chat=None, **options):
    return masked_documents(Source(lambda: rows, processor=chat or Chat()), tokenizer, block_size, **options)


def trained_text(tokenizer, document):
    return tokenizer.decode([id for id, is_trained in document if is_trained])


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_smollm2_needs_no_tags(smol, engine):
    line = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    tagged = "{{'<|im_start|>assistant\n'}}«{{message['content'] + '<|im_end|>'}}»{{'\n'}}"
    template = smol.chat_template.replace(
        line, f"{{% if message.role == 'assistant' %}}{tagged}{{% else %}}{line}{{% endif %}}"
    )
    found = of_rows(CHATS, smol, engine=engine)
    assert found == expected(smol, CHATS, twin(template))
    assert [[id for id, _ in each] for each in found] == smol.apply_chat_template(CHATS, return_dict=True)["input_ids"]


@pytest.mark.parametrize("thinks", [True, False])
def test_smollm3_with_its_tags_and_without(thinks):
    tokenizer, variables = pretrained(SMOL3), {"enable_thinking": thinks}
    assert of_rows(CHATS, tokenizer, chat=Chat(template_kwargs=variables)) == expected(tokenizer, CHATS, **variables)
    untagged = re.sub(r" *{% (end)?generation %}\n", "", tokenizer.chat_template)
    up_to_the_end_token = tokenizer.chat_template.replace(
        '+ "<|im_end|>\\n" -}}\n        {% endgeneration %}', '+ "<|im_end|>" -}}{% endgeneration %}{{ "\\n" -}}'
    )
    assert "generation %}" not in untagged
    rows = [{"messages": chat, **variables} for chat in CHATS]
    assert of_rows(rows, tokenizer, chat=Chat(template=untagged)) == expected(
        tokenizer, CHATS, up_to_the_end_token, **variables
    )


@pytest.mark.parametrize("name", TRAPS)
def test_templates_with_traps(smol, name):
    if "next role" in name and is_older("transformers", "5"):
        pytest.skip(OLD_MASKS)
    wanted = expected(smol, CHATS, twin(TRAPS[name]))
    for form in (stock, twin):
        assert of_rows(CHATS, smol, chat=Chat(template=form(TRAPS[name]))) == wanted


def test_an_end_of_turn_outside_the_tags_is_trained_on(smol):
    template = twin(TRAPS["ChatML"].replace("«{{ m.content + '<|im_end|>' }}»", "«{{ m.content }}»{{ '<|im_end|>' }}"))
    assert of_rows(CHATS, smol, chat=Chat(template=template)) == expected(smol, CHATS, twin(TRAPS["ChatML"]))


@pytest.mark.parametrize("kind", ["SentencePiece", "NFC", "a token that takes up spaces"])
def test_tokenizers_whose_tokens_do_not_add_up_to_the_text(kind, small_folder):
    if kind == "SentencePiece" and is_older("transformers", "5"):
        pytest.skip(OLD_MASKS)
    tokenizer = (
        pretrained(XLMR) if kind == "SentencePiece" else AutoTokenizer.from_pretrained(small_folder, bos_token="<mask>")
    )
    if kind == "NFC":
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    elif kind != "SentencePiece":
        tokenizer.add_tokens([AddedToken("the", lstrip=True, rstrip=True)])
    chats = [
        [{**message, "content": "cafe\u0301 \u0958 " + message["content"]} for message in chat] for chat in CHATS[:9]
    ] + CHATS[9:20]
    template = TRAPS["its spaces merge with the answer"]
    assert of_rows(chats, tokenizer, chat=Chat(template=stock(template))) == expected(tokenizer, chats, twin(template))


def with_calls(arguments=lambda value: value):
    def call(a):
        return {"type": "function", "function": {"name": "add", "arguments": arguments({"a": a, "é": None})}}

    return [
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": None, "tool_calls": [call(1), call(2)]},
        {"role": "tool", "content": "three"},
        {"role": "assistant", "content": "It is 3."},
    ]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_as_objects_or_as_json(smol, name):
    wanted = expected(smol, [with_calls()], twin(WITH_TOOLS[name]), tools=TOOLS)
    assert "<tool_call>add" in trained_text(smol, wanted[0])
    for row in (
        {"messages": with_calls(), "tools": TOOLS},
        {"messages": with_calls(json.dumps), "tools": json.dumps(TOOLS)},
    ):
        assert of_rows([row], smol, chat=Chat(template=stock(WITH_TOOLS[name]))) == wanted


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("result", ["Add them.", "0", "a longer result"])
def test_calls_in_a_row_are_trained_on_and_their_results_are_not(smol, name, result):
    question, calls, _, answer = with_calls()
    results = [{"role": "tool", "content": result}] * 2
    one_call = {**calls, "tool_calls": calls["tool_calls"][:1]}
    chats = [[question, calls, *results, one_call, results[0], answer] * 2, [question, answer, question, calls]]
    assert of_rows(chats, smol, chat=Chat(template=stock(WITH_TOOLS[name]))) == expected(
        smol, chats, twin(WITH_TOOLS[name])
    )


def test_results_in_parts_or_inside_a_message_are_not_trained_on(smol):
    template = WITH_TOOLS["results lie inside the turn, and only after their calls"]
    question, calls, result, answer = with_calls()
    chats = [
        [question, calls, {**result, "content": [{"type": "text", "text": "three"}]}, answer],
        [question, {**calls, "tool_responses": [{"sum": "three"}]}, answer],
    ]
    found = of_rows(chats, smol, chat=Chat(template=stock(template)))
    assert found == expected(smol, chats, twin(template))
    assert all("three" in smol.decode([id for id, _ in each]) for each in found)
    assert not any("three" in trained_text(smol, each) for each in found)


def test_a_result_whose_end_cannot_be_told_is_an_error(smol):
    template = WITH_TOOLS["the question brings the header, and no header follows a result"]
    template = template.replace("<file_sep>", " ").replace("<repo_name>", " ")
    question, calls, result, answer = with_calls()
    chats = [[question, calls, result, calls, result, answer]]
    with pytest.raises(DataError, match="cannot be found"):
        of_rows(chats, smol, chat=Chat(template=stock(template)))
    assert of_rows(chats, smol, chat=Chat(template=twin(template))) == expected(smol, chats, twin(template))


@pytest.mark.parametrize("form", [stock, twin])
def test_turns_are_chosen_whole_however_many_tags_they_have(smol, form):
    template = form(TRAPS["ChatML"].replace("m.content + '<|im_end|>' }}»", "m.content }}»«{{ '<|im_end|>' }}»"))
    chat = [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(["user", "assistant"] * 3)]
    weighted = [{**message, "weight": int(at != 3)} for at, message in enumerate(chat)]
    for row, train, turns in (
        (chat, "last", [5]),
        ({"prompt": chat[:3], "completion": chat[3:]}, "assistant", [3, 5]),
        (weighted, "assistant", [1, 5]),
        (weighted[:4], "last", [1]),
    ):
        (found,) = of_rows([row], smol, chat=Chat(template=template, train=train))
        assert trained_text(smol, found) == "".join(f"assistant {at}<|im_end|>" for at in turns)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("text", ["turns", lambda row: row["turns"]])
def test_messages_from_another_column_keep_the_tools_of_their_row(smol, tmp_path, suffix, text):
    template, chat = WITH_TOOLS["calls follow the content"], CHATS[1][-2:]
    table = datasets.Dataset.from_list([{"turns": chat, "tools": json.dumps(TOOLS), "system": "Be brief."}])
    (table.to_json if suffix == "jsonl" else table.to_parquet)(path := tmp_path / f"a.{suffix}")
    assert masked_documents(Source(path, text=text), smol, processor=Chat(template=stock(template))) == expected(
        smol, [[{"role": "system", "content": "Be brief."}, *chat]], twin(template), tools=TOOLS
    )


def test_rows_as_other_tools_write_them(smol):
    template = WITH_TOOLS["calls follow the content"].replace("m.content or ''", "(m.content or '') | trim")
    template = "{{ enable_thinking is false }}" + template
    chat = with_calls()
    calls = json.dumps([call["function"] for call in chat[1]["tool_calls"]])
    texts = {"human": "Add them.", "function_call": calls, "observation": "three", "gpt": "It is 3."}
    in_parts = {"role": "assistant", "content": [{"type": "text", "text": text} for text in ("It ", "is 3.")]}
    rows = [
        {"conversations": [{"from": role, "value": text} for role, text in texts.items()], "enable_thinking": False},
        {"messages": np.array(chat), "enable_thinking": np.False_},
        {"messages": [*chat[:3], in_parts], "enable_thinking": "False"},
    ]
    wanted = expected(smol, [chat], twin(template), enable_thinking=False)
    assert of_rows(rows, smol, chat=Chat(template=stock(template))) == wanted * 3


@pytest.mark.parametrize("train", ["assistant", "all"])
@pytest.mark.parametrize(("template", "message"), [("chatml", "neither the text"), ("{% for %}", "template raised")])
def test_a_mistyped_template_is_refused(smol, train, template, message):
    with pytest.raises(ValueError, match=message):
        of_rows(CHATS, smol, chat=Chat(template=template, train=train))


def test_a_template_that_needs_arguments_as_json_and_one_that_ignores_calls(smol, caplog):
    template = WITH_TOOLS["calls follow the content"].replace(
        "call.function.arguments | tojson", "'' + call.function.arguments"
    )
    as_json = with_calls(lambda value: json.dumps(value, ensure_ascii=False))
    assert of_rows([with_calls()], smol, chat=Chat(template=stock(template))) == expected(
        smol, [as_json], twin(template)
    )
    assert "does not write tool calls" not in caplog.text
    assert trained_text(smol, of_rows([with_calls()], smol)[0]) == "<|im_end|>It is 3.<|im_end|>"
    assert "does not write tool calls" in caplog.text


def test_a_table_adds_no_null_keys(smol, tmp_path):
    chats = [with_calls(lambda value: {"a": 1}), with_calls(lambda value: {"b": "x"})]
    table, template = (
        datasets.Dataset.from_list([{"messages": chat} for chat in chats]),
        WITH_TOOLS["calls follow the content"],
    )
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, table.to_iterable_dataset(), tmp_path / "a.parquet"):
        assert masked_documents(source, smol, processor=Chat(template=stock(template))) == expected(
            smol, chats, twin(template)
        )


def test_the_shapes_of_rows(smol):
    chat = [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(["system", *["user", "assistant"] * 2])]
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in chat
    ]
    (wanted,) = expected(smol, [chat], twin(TRAPS["ChatML"]))
    rows = [
        chat,
        {"messages": json.dumps(chat)},
        {"conversations": shared},
        {"conversations": shared[1:], "system": "system 0"},
    ]
    assert of_rows(rows, smol) == [wanted] * 4
    assert masked_documents(Source(lambda: [{"a": {"b": chat}}], text="a.b", processor=Chat()), smol) == [wanted]
    (last,), (completion,) = (
        of_rows([chat], smol, chat=Chat(train="last")),
        of_rows([{"prompt": chat[:4], "completion": chat[4:]}], smol),
    )
    assert last == completion and trained_text(smol, last) == "assistant 4<|im_end|>"
    assert of_rows([chat], smol, chat=Chat(train="all")) == [tuple((id, True) for id, _ in wanted)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}]}, "the role 'bot'"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no assistant turn"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": []}, "no messages"),
        ({"messages": ["a", "b"]}, "must have a `role`"),
        ({"messages": [{"role": "user"}, {"role": "assistant", "content": "b"}]}, "no `content`"),
        (
            {"messages": [{"role": "user", "content": 5}, {"role": "assistant", "content": "b"}]},
            "the chat template raised",
        ),
        ({"text": "a"}, "no `messages`.*'text'"),
    ],
)
def test_bad_rows_follow_on_error(tmp_path, smol, row, message):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": CHATS[1]}, row, {"messages": CHATS[2]}])
    with pytest.raises(DataError, match=rf"a\.jsonl, line 2: .*{message}"):
        masked_documents(path, smol, processor=Chat())
    loader = PackedLoader(PackedDataset(Source(path, on_error="skip", processor=Chat()), smol), 1)
    list(loader)
    assert (loader.stats.documents, loader.stats.bad_rows) == (2, 1)


def test_turns_that_cannot_be_found_are_an_error_and_tags_mend_it(smol, small):
    template = "{% for m in messages %}{{ m.role + ': ' }}{% if m.role == 'assistant' %}«{{ m.content | reverse }}»"
    template += "{% endif %}{% endfor %}"
    for silent in (stock(template), "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"):
        with pytest.raises(ValueError, match=r"cannot be found.*{% generation %}"):
            of_rows(CHATS, smol, chat=Chat(template=silent))
    assert of_rows(CHATS, smol, chat=Chat(template=twin(template))) == expected(smol, CHATS, twin(template))
    fickle = "{{ messages | map(attribute='content') | join | length > 99 }}" + CHATML
    with pytest.raises(DataError, match="cannot be found"):
        of_rows(CHATS, smol, chat=Chat(template=fickle))
    with pytest.raises(ValueError, match="no default chat template"):
        of_rows(CHATS, small)
    with pytest.raises(ValueError, match="only objective='clm'"):
        of_rows(CHATS, smol, objective="tokens")


def test_the_template_is_rendered_twice_however_many_turns(smol, monkeypatch):
    dataset, sizes = PackedDataset(lambda: [CHATS[1] * 100], smol, processor=Chat()), []
    render = Template._render
    monkeypatch.setattr(
        Template, "_render", lambda self, messages, *rest: sizes.append(len(messages)) or render(self, messages, *rest)
    )
    assert list(dataset) and sizes == [100 * len(CHATS[1])] * 2


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
@pytest.mark.parametrize("isolate", [None, "positions"])
@pytest.mark.parametrize("shift", [False, True])
def test_the_mask_is_right_in_every_part_of_a_cut_conversation(tmp_path, small, texts, packing, isolate, shift):
    """In a mixture with plain text, shuffled, over many windows."""
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    sources = [Source(path, weight=1, processor=Chat(template=CHATML)), Source(lambda: texts[:40], weight=1)]
    options = {"packing": packing, "isolate": isolate, "objective": CausalLM(shift), "buffer_bytes": 5000, "lanes": 2}
    loader = PackedLoader(
        PackedDataset(sources, small, 48, extras=["document_ids", "source_ids", "offsets"], **options), 8
    )
    blocks, by_place = joined(loader), {}
    for row, chat in enumerate(CHATS):
        text = small.apply_chat_template(chat, chat_template=CHATML, tokenize=False)
        offsets = small(text, return_offsets_mapping=True)["offset_mapping"]
        by_place |= {
            (row, *span): mark
            for span, (_, mark) in zip(offsets, expected(small, [chat], twin(TRAPS["ChatML"]))[0], strict=True)
        }
    rows = {id: loader.dataset.locate(id).row for id in blocks["document_ids"].unique().tolist() if id >= 0}
    targets = blocks["shift_labels"][:, :-1] if shift else blocks["labels"][:, 1:]
    seen = Counter()
    for block in range(len(targets)):
        columns = (blocks[name][block, 1:].tolist() for name in ("source_ids", "document_ids", "offsets"))
        for at, (source, id, span, label) in enumerate(zip(*columns, targets[block].tolist(), strict=True)):
            is_start = isolate and blocks["position_ids"][block, at + 1] == 0
            wanted = source == 1 or (source == 0 and by_place[(rows[id], *span)])
            assert (label != -100) == (wanted and not is_start)
            seen[source, wanted] += 1
    assert min(seen[0, True], seen[0, False], seen[1, True]) > 5000
    terms = (blocks["shift_labels"] if shift else targets) != -100
    assert loader.stats.targets == terms.sum() and loader.stats.blocks_without_targets == (~terms.any(1)).sum() > 0
    if shift and packing == "concat" and not isolate:  # every trained token is a target once, a block's first too
        assert abs(terms.sum() - loader.dataset.estimate(full=True).targets) <= 2


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_long_conversations_can_be_dropped_or_truncated_and_are_counted(smol, too_long):
    whole, chat = expected(smol, CHATS, twin(TRAPS["ChatML"])), Chat(template=CHATML, too_long=too_long)
    wanted = [each[:128] for each in whole if too_long == "truncate" or len(each) <= 128]
    assert of_rows(CHATS, smol, 128, chat, packing="best-fit") == wanted
    loader = PackedLoader(PackedDataset(lambda: CHATS, smol, 128, processor=chat), 8)
    list(loader)
    count = {"drop": loader.stats.dropped_documents, "truncate": loader.stats.truncated_documents}[too_long]
    assert count == sum(len(each) > 128 for each in whole) > 9
    assert loader.stats.dropped_tokens == sum(map(len, whole)) - sum(map(len, wanted))


def test_dropping_every_row_is_an_error_and_no_hang(smol, texts):
    sources = [Source(lambda: CHATS, weight=1, processor=Chat(too_long="drop")), Source(lambda: texts, weight=1)]
    with pytest.raises(DataError, match="drops every row"):
        digests(PackedLoader(PackedDataset(sources, smol, 8, epochs=None, buffer_bytes=9000), 8), 10_000)


def test_a_resume_is_exact_on_another_day_and_refused_with_another_template(tmp_path, small, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    template = "{{ strftime_now('%d %B %Y') }}" + CHATML

    def loader(template=template):
        return PackedLoader(PackedDataset(path, small, 64, processor=Chat(template=template), buffer_bytes=4000), 8)

    assert_resumes(loader, every=7, following=3)
    saved = loader()
    digests(saved, 9)
    state, rest = saved.state_dict(), digests(saved)

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    monkeypatch.setattr("streampack.processors.chat.date", Tomorrow)
    assert digests(loader())[9:] != rest
    for _ in range(2):
        (resumed := loader()).load_state_dict(state)
        state = resumed.state_dict()
    assert digests(resumed) == rest
    with pytest.raises(StateError, match="the processor"):
        loader(CHATML).load_state_dict(state)


def test_changes_of_a_run_lose_no_token_and_no_target(tmp_path, small, texts):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    other = write_rows(tmp_path / "b.jsonl", [{"messages": chat} for chat in conversations(300, seed=1)])
    chat, plain = (
        Source(path, name="chat", weight=1, processor=Chat(template=CHATML)),
        Source(lambda: texts[:30], name="text", weight=1),
    )
    leaving = Source(other, name="leaving", weight=1, processor=Chat(template=CHATML, train="last"))
    found, state = Counter(), None
    for sources, block_size, packing, steps in (
        ([plain], 64, "concat", 3),
        ([plain, chat, leaving], 40, "best-fit", 9),
        ([plain, chat], 96, "concat", None),
    ):
        options = {"packing": packing, "buffer_bytes": 5000, "allow_changes": True, "extras": ["source_ids"]}
        loader = PackedLoader(PackedDataset(sources, small, block_size, **options), 8)
        if state:
            loader.load_state_dict(state)
        for batch in islice(loader, steps):
            ours = batch["source_ids"] == 1
            found.update(zip(batch["input_ids"][ours].tolist(), (batch["labels"][ours] != -100).tolist(), strict=True))
        state = loader.state_dict()
    assert found == Counter(pair for each in expected(small, CHATS, twin(TRAPS["ChatML"])) for pair in each)
    assert loader.stats.repeated_tokens == 0
