"""`Chat` with the templates of real models, as TRL ships them, and with SmolLM3's."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_support import expected, of_rows, trained_text
from support import SMOL3, masked_documents, pretrained, write_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from streampack import Chat, DataError, PackedDataset, PackedLoader, Source
from streampack.cli import main

TRL = find_spec("trl")
FOLDER = Path(TRL.origin if TRL else "").parent / "chat_templates"
pytestmark = pytest.mark.skipif(not (FOLDER / "glm5_1_training.jinja").exists(), reason="it needs TRL's templates")

_TOKEN = re.compile(
    r"""<[|\uff5c][^\s<>'"{}]+>|<\w+\|>|</?(?:assistant|user|start_of_turn|end_of_turn)>|\[/?[A-Z_]{4,}\]"""
)
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}]
# The tokens with which each model stops, after an answer and after a call.
STOPS = {
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5_1"], ("<|user|>", "<|observation|>")),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6_v2", "nemotron_3_nano"], ("<|im_end|>",)),
    **dict.fromkeys(["smollm2", "lfm2_2_5_v3"], ("<|im_end|>",)),
    **dict.fromkeys(["deepseek_r1_distill", "deepseekv4_1_flash"], ("<\uff5cend\u2581of\u2581sentence\uff5c>",)),
    "gptoss": ("<|return|>", "<|end|>", "<|call|>"),
    "gemma3": ("<end_of_turn>",),
    "gemma4_v5": ("<turn|>", "<|tool_response>"),
    "llama3_1": ("<|eot_id|>",),
    "laguna_v3": ("</assistant>",),
    "muse_spark": ("<|eot|>", "<|eom|>"),
    "mistral_medium_3_5": ("</s>",),
    "phi3_5": ("<|end|>",),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def tokenizer_for(name):
    """With a token for each byte, so that a mask shows each character, and with the template's control tokens."""
    bytes_only = Tokenizer(models.BPE({c: id for id, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytes_only.pre_tokenizer, bytes_only.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    bytes_only.add_special_tokens(sorted({"<s>", "</s>", *_TOKEN.findall(source_of(name))}))
    bytes_only.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
    )


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*numbers):
    function = [{"name": "add", "arguments": {"a": f"KEEP-{number}"}} for number in numbers]
    calls = [{"id": f"12345678{at}", "type": "function", "function": each} for at, each in enumerate(function)]
    results = [
        {"role": "tool", "content": f"SEEN-{at}", "name": "add", "tool_call_id": f"12345678{at}"} for at in (0, 1)
    ]
    return [answer("", tool_calls=calls), *results[: len(numbers)]]


ROWS = [
    [user("SEEN-a"), answer("KEEP-a"), user("SEEN-b"), answer("KEEP-b")],
    [{"role": "system", "content": "SEEN-a"}, user("SEEN-b"), answer("KEEP-a")],
    [user("SEEN-a"), answer("<think>\nKEEP-a\n</think>\n\nKEEP-b")],
    [user("SEEN-a"), answer("KEEP-b", reasoning_content="KEEP-a")],
    [user("SEEN-a"), answer("KEEP-b", reasoning="KEEP-a"), user("Thanks.")],
    [user("SEEN-a"), calling(1)[0]],
    [user("SEEN-a"), *calling(1), answer("KEEP-a")],
    [user("SEEN-a"), *calling(1, 2), answer("KEEP-a")],
]


def by_row(rows, tokenizer, chat=None):
    """Each row's ids and mask, without the bad rows."""
    source = Source(lambda: rows, on_error="skip", processor=chat or Chat())
    dataset = PackedDataset(source, tokenizer, 4096, shuffle=False, extras=["document_ids"], engine="tokenizers")
    found = {}
    for batch in PackedLoader(dataset, 1):
        for document in batch["document_ids"].unique().tolist():
            if document >= 0:
                ids, labels = (batch[name][batch["document_ids"] == document] for name in ("input_ids", "labels"))
                found.setdefault(dataset.locate(document).row, []).extend(
                    zip(ids.tolist(), (labels != -100).tolist(), strict=True)
                )
    return found


def turns_of(tokenizer, document):
    runs = re.finditer("1+", "".join("01"[is_trained] for _, is_trained in document))
    return [tokenizer.decode([id for id, _ in document[run.start() : run.end()]]) for run in runs]


@pytest.mark.parametrize("name", STOPS)
def test_a_row_is_refused_or_has_all_its_text_a_trained_stop_and_an_untrained_prompt(name):
    tokenizer = tokenizer_for(name)
    rows = [{"messages": each, "tools": TOOLS if "tool_calls" in each[1] else None} for each in ROWS]
    found = by_row(rows, tokenizer)
    assert {0, 1} <= found.keys() and (3 in found) == (4 in found)
    for number, document in found.items():
        text, turns = tokenizer.decode([id for id, _ in document]), turns_of(tokenizer, document)
        assert all(word in text for word in re.findall(r"SEEN-\w", str(ROWS[number])))
        assert all(word in "".join(turns) for word in re.findall(r"KEEP-\w", str(ROWS[number])))
        assert all("SEEN" not in turn and turn.rstrip().endswith(STOPS[name]) for turn in turns), turns
    first = next(at for at, (_, is_trained) in enumerate(found[1]) if is_trained)
    prompt = tokenizer.apply_chat_template(ROWS[1][:2], add_generation_prompt=True, return_dict=True)["input_ids"]
    shared = next((at for at, id in enumerate(prompt) if found[1][at][0] != id), len(prompt))
    assert first >= shared
    for number in set(range(len(ROWS))) - found.keys():  # it was refused with reason
        try:
            text = tokenizer.apply_chat_template(ROWS[number], tools=rows[number]["tools"], tokenize=False)
        except Exception:
            continue
        assert not all(word in text for word in re.findall(r"(?:SEEN|KEEP)-\w", str(ROWS[number])))


@pytest.mark.parametrize("name", ["glm4moe", "gemma4_v5", "laguna_v3", "muse_spark"])
def test_the_mask_is_that_of_trls_template_for_training(name):
    tokenizer, chats = tokenizer_for(name), [ROWS[at] for at in (0, 1, 5, 6, 7)]
    found, wanted = (
        [([id for id, _ in each], [turn.strip() for turn in turns_of(tokenizer, each)]) for each in documents]
        for documents in (
            of_rows(chats, tokenizer, 2048, engine="tokenizers"),
            expected(tokenizer, chats, source_of(f"{name}_training")),
        )
    )
    assert found == wanted


@pytest.mark.parametrize("train", ["assistant", "all"])
def test_glm_learns_to_stop_and_not_to_write_its_prompt(train):
    tokenizer = tokenizer_for("glm4_7")
    (found,) = of_rows(ROWS[:1], tokenizer, 2048, Chat(train=train), engine="tokenizers")
    text = tokenizer.apply_chat_template(ROWS[0], tokenize=False) + "<|user|>"
    assert tokenizer.decode([id for id, _ in found]) == text
    assert turns_of(tokenizer, found) == ([text] if train == "all" else ["KEEP-a<|user|>", "KEEP-b<|user|>"])


def in_the_content(row):
    *earlier, last = row
    return [*earlier, answer(f"<think>\n{last['reasoning_content']}\n</think>\n{last['content']}")]


def one_call_each(row):
    question, calls, *results, last = row
    pairs = zip(calls["tool_calls"], results, strict=True)
    return [question, *(each for call, result in pairs for each in ({**calls, "tool_calls": [call]}, result)), last]


@pytest.mark.parametrize(
    ("name", "row", "what", "kind", "remedy"),
    [
        ("deepseek_r1_distill", 2, "the reasoning", "reasoning", None),
        (SMOL3, 3, "the reasoning", "reasoning", in_the_content),
        ("gptoss", 7, "a tool call", "calls", one_call_each),
    ],
)
def test_what_is_dropped_stops_the_run_and_each_remedy_works(name, row, what, kind, remedy):
    tokenizer = pretrained(name) if name == SMOL3 else tokenizer_for(name)

    def trained(chat=None, text=None):
        source = Source(lambda: [ROWS[row]], processor=chat or Chat(), text=text)
        return trained_text(tokenizer, *masked_documents(source, tokenizer, 2048, engine="tokenizers"))

    with pytest.raises(DataError, match=rf"row 0: the chat template leaves out {what}.*may_drop=\['{kind}'\]"):
        trained()
    words = set(re.findall(r"KEEP-\w", str(ROWS[row])))
    mended = trained(text=remedy) if remedy else trained(Chat(template=source_of(f"{name}_training")))
    assert set(re.findall(r"KEEP-\w", mended)) == words > set(re.findall(r"KEEP-\w", trained(Chat(may_drop=kind))))
    with pytest.raises(DataError, match="leaves out"):
        trained(Chat(may_drop=["messages"]))


@pytest.mark.parametrize(
    ("name", "row", "what"),
    [
        ("phi3_5", [user("a"), {"role": "tool", "content": "b"}, answer("c")], "the role 'tool'"),
        ("qwen3", [{"role": "developer", "content": "a"}, user("b"), answer("c")], "the role 'developer'"),
        ("qwen3", [user("a"), answer("b</think>c</think>d")], "the reasoning"),
        ("llama3_1", [user("a"), {**calling(1)[0], "content": "b"}], "text of the last answer"),
        ("qwen2_5", [user("a"), answer("b", function_calls="f(a=1)")], "`function_calls`"),
        ("glm4moe", [user([{"type": "image"}, {"type": "text", "text": "a"}]), answer("b")], "not text"),
        ("smollm2", {"messages": ROWS[0], "tools": TOOLS}, "`tools`"),
        ("qwen2_5", {"messages": ROWS[0], "documents": [{"title": "a", "text": "b"}]}, "`documents`"),
    ],
)
def test_other_things_that_templates_pass_over(name, row, what):
    with pytest.raises(DataError, match=f"leaves out .*{what}"):
        of_rows([row], tokenizer_for(name), 2048, engine="tokenizers")


def test_a_result_that_is_an_object_becomes_json_for_a_template_that_would_drop_it():
    tokenizer, (calls, result) = tokenizer_for("qwen3"), calling(1)
    one, other = ([user("a"), calls, result | {"content": each}, answer("b")] for each in ({"c": 1}, '{"c": 1}'))
    assert len(set(of_rows([one, other], tokenizer, 2048, engine="tokenizers"))) == 1


def test_the_command_line_names_its_flag(tmp_path, capsys):
    tokenizer_for("deepseek_r1_distill").save_pretrained(tmp_path / "tokenizer")
    path = write_rows(tmp_path / "a.jsonl", [{"messages": ROWS[2]}])
    arguments = ["peek", str(path), "--tokenizer", str(tmp_path / "tokenizer"), "--processor", "chat"]
    assert main(arguments) and "pass --may-drop reasoning." in capsys.readouterr().err
    assert not main([*arguments, "--may-drop", "reasoning"]) and "KEEP-b" in capsys.readouterr().out


def test_a_template_with_no_stop_token_gets_an_eos_after_each_answer():
    tokenizer = tokenizer_for("smollm2")
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n\\n' }}{% endfor %}"
    for ending in ("", "{{ eos_token }}"):
        (found,) = of_rows(ROWS[:1], tokenizer, 2048, Chat(template=template + ending), engine="tokenizers")
        assert turns_of(tokenizer, found) == ["KEEP-a</s>", "KEEP-b\n\n</s>" if ending else "KEEP-b</s>"]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5"])
def test_untrained_parts_survive_a_template_that_takes_the_answer_apart(name):
    tokenizer, thought = tokenizer_for(name), {"type": "text", "text": "<think>\nWrong.\n</think>\n\n", "train": False}
    parts = [thought, {"type": "text", "text": "Right."}]
    (found,) = of_rows([[user("Why?"), answer(parts)]], tokenizer, 2048, engine="tokenizers")
    plain = [user("Why?"), answer("".join(part["text"] for part in parts))]
    assert turns_of(tokenizer, found)[-1] in (f"Right.{stop}" for stop in STOPS[name])
    assert "Wrong" not in trained_text(tokenizer, found)
    assert [id for id, _ in found] in [
        tokenizer.apply_chat_template(each, return_dict=True)["input_ids"]
        for each in [plain, *[[plain[0], answer(parts)]] * (name == "gemma4_v5")]
    ]
