"""The shapes in which datasets hold conversations, and the forms that templates need."""

import json

import datasets
import numpy as np
import pytest
from chat_support import CHATML, CHATS, TOOLS, expected, of_rows, trained_text, with_calls
from chat_templates import TRAPS, WITH_TOOLS, stock, twin
from support import masked_documents, write, write_rows

from streampack import Chat, DataError, PackedDataset, PackedLoader, Source


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("text", ["turns", lambda row: row["turns"]])
def test_messages_from_another_column_keep_the_tools_of_their_row(chatty, tmp_path, suffix, text):
    template, chat = WITH_TOOLS["calls follow the content"], CHATS[1][-2:]
    table = datasets.Dataset.from_list([{"turns": chat, "tools": json.dumps(TOOLS), "system": "Be brief."}])
    (table.to_json if suffix == "jsonl" else table.to_parquet)(path := tmp_path / f"a.{suffix}")
    assert masked_documents(Source(path, text=text), chatty, processor=Chat(template=stock(template))) == expected(
        chatty, [[{"role": "system", "content": "Be brief."}, *chat]], twin(template), tools=TOOLS
    )


def test_rows_as_other_tools_write_them(chatty):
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
    wanted = expected(chatty, [chat], twin(template), enable_thinking=False)
    assert of_rows(rows, chatty, chat=Chat(template=stock(template))) == wanted * 3


def test_a_template_that_needs_arguments_as_json_and_one_that_ignores_calls(chatty):
    template = WITH_TOOLS["calls follow the content"].replace(
        "call.function.arguments | tojson", "'' + call.function.arguments"
    )
    as_json = with_calls(lambda value: json.dumps(value, ensure_ascii=False))
    assert of_rows([with_calls()], chatty, chat=Chat(template=stock(template))) == expected(
        chatty, [as_json], twin(template)
    )
    with pytest.raises(DataError, match=r"leaves out a tool call.*may_drop=\['calls'\]"):
        of_rows([with_calls()], chatty)
    (found,) = of_rows([with_calls()], chatty, chat=Chat(may_drop=["calls"]))
    assert trained_text(chatty, found) == "<|im_end|>It is 3.<|im_end|>"


def test_a_table_adds_no_null_keys(chatty, tmp_path):
    chats = [with_calls(lambda value: {"a": 1}), with_calls(lambda value: {"b": "x"})]
    table, template = (
        datasets.Dataset.from_list([{"messages": chat} for chat in chats]),
        WITH_TOOLS["calls follow the content"],
    )
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, table.to_iterable_dataset(), tmp_path / "a.parquet"):
        assert masked_documents(source, chatty, processor=Chat(template=stock(template))) == expected(
            chatty, chats, twin(template)
        )


def test_the_shapes_of_rows(chatty):
    chat = [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(["system", *["user", "assistant"] * 2])]
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in chat
    ]
    (wanted,) = expected(chatty, [chat], twin(TRAPS["ChatML"]))
    rows = [
        chat,
        {"messages": json.dumps(chat)},
        {"conversations": shared},
        {"conversations": shared[1:], "system": "system 0"},
    ]
    assert of_rows(rows, chatty) == [wanted] * 4
    assert masked_documents(Source(lambda: [{"a": {"b": chat}}], text="a.b", processor=Chat()), chatty) == [wanted]
    (last,), (completion,) = (
        of_rows([chat], chatty, chat=Chat(train="last")),
        of_rows([{"prompt": chat[:4], "completion": chat[4:]}], chatty),
    )
    assert last == completion and trained_text(chatty, last) == "assistant 4<|im_end|>"
    assert of_rows([chat], chatty, chat=Chat(train="all")) == [tuple((id, True) for id, _ in wanted)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "user", "content": "a"}, {"role": "Ann", "content": "b"}]}, "the role 'Ann'"),
        ({"messages": [{"role": "user", "content": "a"}]}, "no assistant turn"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": []}, "no messages"),
        ({"instruction": "a", "output": "b", "history": [1, 2]}, "the wrong type"),
        ({"messages": ["a", "b"]}, "must have a `role`"),
        ({"messages": [{"role": "user"}, {"role": "assistant", "content": "b"}]}, "no `content`"),
        (
            {"messages": [{"role": "user", "content": 5}, {"role": "assistant", "content": "b"}]},
            "the chat template raised",
        ),
        ({"text": "a"}, "no `messages`.*'text'"),
    ],
)
def test_bad_rows_follow_on_error(tmp_path, chatty, row, message):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": CHATS[1]}, row, {"messages": CHATS[2]}])
    with pytest.raises(DataError, match=rf"a\.jsonl, line 2: .*{message}"):
        masked_documents(path, chatty, processor=Chat())
    loader = PackedLoader(PackedDataset(Source(path, on_error="skip", processor=Chat()), chatty), 1)
    list(loader)
    assert (loader.stats.documents, loader.stats.bad_rows) == (2, 1)


@pytest.mark.parametrize("written", ["''", "m.content | tojson", "m.content", "m.content[0]"])
def test_parts_are_joined_for_a_template_that_would_drop_or_garble_them(chatty, written):
    content = f"(m.content if m.content is string else {written}) | string"
    template = TRAPS["ChatML"].replace("m.content", content)
    chat = [{"role": "user", "content": "user"}, {"role": "assistant", "content": "assistant"}]  # also in the headers
    rows = [
        [{**each, "content": kind([{"type": "text", "text": each["content"]}])} if at == listed else each
         for at, each in enumerate(chat)]
        for listed in (0, 1) for kind in (list, np.array)
    ]  # fmt: skip
    assert of_rows(rows, chatty, chat=Chat(template=stock(template))) == expected(chatty, [chat] * 4, twin(template))


def test_what_a_template_leaves_out_is_an_error(chatty):
    template = "{{ tools | tojson }}" + CHATML.replace("in messages", "in messages if m.role != 'developer'")
    chat, options = with_calls(), {"chat": Chat(template=template)}
    with pytest.raises(DataError, match=r"leaves out a tool call\. "):
        of_rows([{"messages": chat, "tools": TOOLS}], chatty, **options)  # the tools hold the function's name too
    rows = [[{"role": "developer", "content": "user"}, chat[0], chat[-1]]]
    with pytest.raises(DataError, match="leaves out messages with the role 'developer'"):
        of_rows(rows, chatty, **options)
    renamed = Source(lambda: rows, text=lambda row: [{**row[0], "role": "system"}, *row[1:]], processor=options["chat"])
    assert "system\nuser" in chatty.decode([id for id, _ in masked_documents(renamed, chatty)[0]])


@pytest.mark.parametrize(
    "written",
    ["{{ call.function.arguments | tojson }}", "{{ '{' + given + '}' if given is string else given | tojson }}"],
)
def test_arguments_of_every_kind_in_one_conversation(chatty, written):
    written = "{% set given = call.function.arguments %}" + written
    template = WITH_TOOLS["calls follow the content"].replace("{{ call.function.arguments | tojson }}", written)

    def chat(*arguments):
        calls = [{"type": "function", "function": {"name": "add", "arguments": each}} for each in arguments]
        return [with_calls()[0], {"role": "assistant", "content": "", "tool_calls": calls}]

    found = of_rows([chat('{"a": 1}', {"a": 2}, "")], chatty, chat=Chat(template=stock(template)))
    assert found == expected(chatty, [chat({"a": 1}, {"a": 2}, {})], twin(template))


def test_keys_that_other_tools_add_or_spell_differently(chatty):
    template = WITH_TOOLS["calls replace the content, and end with another token"]
    template = template.replace("{% if m.tool_calls %}", "{% if 'tool_calls' in m %}")
    question, calls, result, answer = with_calls()
    function = calls["tool_calls"][0]["function"]
    chat = [{"role": "system", "content": "Be brief."}, question, {**calls, "tool_calls": calls["tool_calls"][:1]}]
    chat += [result, answer]
    rows = [
        {"messages": [*chat[:4], {**answer, "tool_calls": []}], "tools": [json.dumps(TOOLS[0])]},
        {"messages": [*chat[:2], {"role": "assistant", "function_call": function}, *chat[3:]], "tools": TOOLS},
        {"messages": chat[1:], "system": "Be brief.", "tools": TOOLS},
        {"prompt": chat[1:2], "completion": chat[2:], "system": "Be brief.", "tools": TOOLS},
    ]
    options = {"chat": Chat(template=stock(template))}
    assert of_rows(rows, chatty, **options) == expected(chatty, [chat] * 4, twin(template), tools=TOOLS)
    untrained = {"from": "function_call", "value": json.dumps(function), "weight": 0}
    assert (
        trained_text(chatty, *of_rows([[question, untrained, result, answer]], chatty, **options))
        == "It is 3.<|im_end|>"
    )


@pytest.mark.parametrize("key", ["value", "content"])
def test_a_share_gpt_turn_keeps_its_text(chatty, key):
    row = {"conversations": [{"from": "human", key: "Hi"}, {"from": "gpt", key: "Hello"}]}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert of_rows([row], chatty, chat=Chat(template=CHATML)) == expected(chatty, [chat], twin(TRAPS["ChatML"]))


@pytest.mark.parametrize("turn", [{"from": "gpt", "text": "Hello"}, {"from": "gpt", "value": None}])
def test_a_share_gpt_turn_without_text_is_a_bad_row(chatty, turn):
    with pytest.raises(DataError, match="has no `content`"):
        of_rows([{"conversations": [{"from": "human", "value": "Hi"}, turn]}], chatty)


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(texts)]


def test_the_rows_of_popular_instruction_sets(chatty):
    system = [{"role": "system", "content": "S"}]
    cases = [
        ({"instruction": "Q", "input": "", "output": "A", "text": "### Instruction"}, turns("Q", "A")),  # Alpaca
        ({"instruction": "Q", "input": "I", "output": "A"}, turns("Q\n\nI", "A")),
        ({"instruction": "Q", "input": float("nan"), "output": 42}, turns("Q", "42")),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]}, system + turns(*"qaQA")),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "c"}, turns("Q\n\nC", "A")),  # Dolly
        ({"system_prompt": "S", "question": "Q", "response": "A"}, system + turns("Q", "A")),  # OpenOrca
        ({"question": "Q", "answer": "A"}, turns("Q", "A")),  # GSM8K
        ({"Question": "Q", "Response": 1.5, "history": float("nan")}, turns("Q", "1.5")),
        ({"prompt": "Q", "completion": "A", "dialogue": "D", "context": "C"}, turns("Q", "A")),
        ({"query": "Q", "response": "A", "original_question": "O"}, turns("Q", "A")),  # MetaMathQA
        ({"problem": "Q", "answer": "4", "solution": "A"}, turns("Q", "A")),  # MATH
        ({"inputs": "Q", "targets": "A"}, turns("Q", "A")),  # FLAN
        ({"input": turns("Q"), "output": "A", "reasoning": "on"}, turns("Q", "A")),  # Llama-Nemotron
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, system + turns("Q", "A")),  # XTuner
        ({"conversation": [{"human": "q", "assistant": "a"}] * 2}, turns(*"qaqa")),  # Firefly
        ({"conversations": ["Q", "A"]}, turns("Q", "A")),  # LIMA
        ({"id": "0", "data": list("qaQA")}, turns(*"qaQA")),  # UltraChat
        ({"messages": turns("Q", "A", roles=("prompter", "assistant"), keys=("role", "text"))}, turns("Q", "A")),
        ({"conversations": turns("Q", "A", roles=("User", "Assistant"), keys=("from", "value"))}, turns("Q", "A")),
        ({"conversations": turns("Q", "A", roles=("human", "chatgpt"), keys=("from", "value"))}, turns("Q", "A")),
        ({"messages": repr(turns("Q", "A", roles=("user", "model")))}, turns("Q", "A")),
    ]
    rows, chats = zip(*cases, strict=True)
    assert of_rows([*rows, {"instruction": "Q", "output": ""}], chatty, chat=Chat(template=CHATML)) == expected(
        chatty, chats, twin(TRAPS["ChatML"])
    )
    with pytest.raises(DataError, match="leaves out the reasoning"):
        of_rows([{"question": "Q", "reasoning": "R", "answer": "A"}], chatty)
    with pytest.raises(DataError, match="choices lie in a column"):
        of_rows([{"question": "Q", "choices": ["a", "b"], "answer": 1}], chatty)


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_alpaca_files(chatty, tmp_path, texts, suffix):
    rows = [
        {"instruction": text[:30], "input": text[30:50] * (at % 2), "output": text}
        for at, text in enumerate(texts[:40])
    ]
    chats = [turns("\n\n".join(filter(None, [row["instruction"], row["input"]])), row["output"]) for row in rows]
    path = write(tmp_path / f"a.{suffix}", rows)
    assert masked_documents(path, chatty, 2048, processor=Chat(template=CHATML), buffer_bytes=3000) == expected(
        chatty, chats, twin(TRAPS["ChatML"])
    )


def test_the_rows_of_popular_tool_use_sets(chatty):
    template = WITH_TOOLS["calls follow the content"].replace("tools | tojson", "tools[0].function.name")
    function = {"name": "add", "arguments": {"a": "it's"}}
    call, result = {"type": "function", "function": function}, {"role": "tool", "content": "3"}
    question, answer = turns("Q", "A")
    chat = [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result, answer]
    twice = [question, {"role": "assistant", "content": "So.", "tool_calls": [call] * 2}, result, result, answer]
    glaive = (
        'USER: Q\n\n\nASSISTANT: <functioncall> {"name": "add", "arguments": \'{"a": "it\\\'s"}\'} <|endoftext|>'
        "\n\n\nFUNCTION RESPONSE: 3\n\n\nASSISTANT: A <|endoftext|>\n\n\n"
    )
    use, given = (
        {"type": "tool_use", "id": "1", "name": "add", "input": {"a": "it's"}},
        {"type": "tool_result", "content": "3"},
    )
    swift = [{"role": "tool_call", "content": repr(function)}] * 2 + [{"role": "tool_response", "content": "3"}] * 2
    cases = [
        ({"system": "SYSTEM: S", "chat": glaive}, [{"role": "system", "content": "S"}, *chat]),
        ({"query": "Q", "answers": json.dumps([function])}, chat[:2]),  # xLAM
        ({"messages": [*turns("Q", "So."), *swift, answer]}, twice),
        ({"messages": turns("Q", [{"type": "text", "text": "So."}, use, use], [given, given], "A")}, twice),
        ({"messages": [question, {"role": "assistant", "tool_calls": [function]}, result, answer]}, chat),
        *(({"messages": [*chat[:2], result | {"role": role}, answer]}, chat) for role in ("function", "environment")),
    ]
    rows = [row | {"tools": json.dumps([TOOLS[0]["function"]])} for row, _ in cases]
    rows.append({"messages": chat, "functions": [TOOLS[0]["function"]]})
    assert of_rows(rows, chatty, 512, Chat(template=stock(template))) == expected(
        chatty, [*(each for _, each in cases), chat], twin(template), tools=TOOLS
    )
