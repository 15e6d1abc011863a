"""`Chat`, against transformers' own ids and its mask from a tagged twin of each template."""

import datetime
import json
import re
from collections import Counter
from itertools import islice, product

import pytest
from block_support import short_xlmr
from chat_support import CHATML, CHATS, TOOLS, expected, of_rows, trained_text, with_calls
from chat_templates import TRAPS, WITH_TOOLS, stock, twin
from support import (
    SMOL3,
    assert_resumes,
    conversations,
    digests,
    is_older,
    joined,
    pretrained,
    splitting,
    write_rows,
)
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

from streampack import CausalLM, Chat, DataError, PackedDataset, PackedLoader, Source, StateError
from streampack.tokenization.processors.templates import Template

OLD_MASKS = "the mask of transformers 4 goes wrong where a character has no token, or several"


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
    found = of_rows(CHATS, tokenizer, chat=Chat(template_kwargs=variables), engine="tokenizers")
    assert found == expected(tokenizer, CHATS, **variables)
    untagged = re.sub(r" *{% (end)?generation %}\n", "", tokenizer.chat_template)
    up_to_the_end_token = tokenizer.chat_template.replace(
        '+ "<|im_end|>\\n" -}}\n        {% endgeneration %}', '+ "<|im_end|>" -}}{% endgeneration %}{{ "\\n" -}}'
    )
    assert "generation %}" not in untagged
    rows = [{"messages": chat, **variables} for chat in CHATS]
    assert of_rows(rows, tokenizer, chat=Chat(template=untagged), engine="tokenizers") == expected(
        tokenizer, CHATS, up_to_the_end_token, **variables
    )


@pytest.mark.parametrize("name", TRAPS)
def test_templates_with_traps(chatty, name):
    if "next role" in name and is_older("transformers", "5"):
        pytest.skip(OLD_MASKS)
    wanted = expected(chatty, CHATS, twin(TRAPS[name].replace("{% if not loop.last %}", "{% if true %}")))
    if "next role" in name:  # which the last turn gets too
        assert all(trained_text(chatty, each).endswith("<|im_end|>") for each in wanted)
    for form in (stock, twin):
        assert of_rows(CHATS, chatty, chat=Chat(template=form(TRAPS[name]))) == wanted


def test_an_end_of_turn_outside_the_tags_is_trained_on(chatty):
    template = twin(TRAPS["ChatML"].replace("«{{ m.content + '<|im_end|>' }}»", "«{{ m.content }}»{{ '<|im_end|>' }}"))
    assert of_rows(CHATS, chatty, chat=Chat(template=template)) == expected(chatty, CHATS, twin(TRAPS["ChatML"]))


@pytest.mark.parametrize("kind", ["SentencePiece", "NFC", "a token that takes up spaces"])
def test_tokenizers_whose_tokens_do_not_add_up_to_the_text(kind, small_folder):
    if kind == "SentencePiece" and is_older("transformers", "5"):
        pytest.skip(OLD_MASKS)
    tokenizer = (
        short_xlmr() if kind == "SentencePiece" else AutoTokenizer.from_pretrained(small_folder, bos_token="<mask>")
    )
    if kind == "NFC":
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    elif kind != "SentencePiece":
        tokenizer.add_tokens([AddedToken("the", lstrip=True, rstrip=True)])
    chats = [
        [{**message, "content": "cafe\u0301 \u0958 " + message["content"]} for message in chat] for chat in CHATS[:9]
    ] + CHATS[9:20]
    template = TRAPS["its spaces merge with the answer"]
    engine = "tokenizers" if kind == "SentencePiece" else "auto"  # whose masks never come from a fast engine
    found = of_rows(chats, tokenizer, chat=Chat(template=stock(template)), engine=engine)
    assert found == expected(tokenizer, chats, twin(template))


def with_tools(name):
    return Chat(template=stock(WITH_TOOLS[name]), may_drop=["tools", *["calls"] * ("first call" in name)])


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_as_objects_or_as_json(chatty, name):
    wanted = expected(chatty, [with_calls()], twin(WITH_TOOLS[name]), tools=TOOLS)
    assert "<tool_call>add" in trained_text(chatty, wanted[0])
    for row in (
        {"messages": with_calls(), "tools": TOOLS},
        {"messages": with_calls(json.dumps), "tools": json.dumps(TOOLS)},
    ):
        assert of_rows([row], chatty, chat=with_tools(name)) == wanted


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("result", ["Add them.", "0", "a longer result"])
def test_calls_in_a_row_are_trained_on_and_their_results_are_not(chatty, name, result):
    question, calls, _, answer = with_calls()
    results = [{"role": "tool", "content": result}] * 2
    one_call = {**calls, "tool_calls": calls["tool_calls"][:1]}
    chats = [[question, calls, *results, one_call, results[0], answer] * 2, [question, answer, question, calls]]
    assert of_rows(chats, chatty, chat=with_tools(name)) == expected(chatty, chats, twin(WITH_TOOLS[name]))


def test_results_in_parts_or_inside_a_message_are_not_trained_on(chatty):
    template = WITH_TOOLS["results lie inside the turn, and only after their calls"]
    question, calls, result, answer = with_calls()
    chats = [
        [question, calls, {**result, "content": [{"type": "text", "text": "three"}]}, answer],
        [question, {**calls, "tool_responses": [{"sum": "three"}]}, answer],
    ]
    found = of_rows(chats, chatty, chat=Chat(template=stock(template)))
    assert found == expected(chatty, chats, twin(template))
    assert all("three" in chatty.decode([id for id, _ in each]) for each in found)
    assert not any("three" in trained_text(chatty, each) for each in found)


def test_a_result_whose_end_cannot_be_told_is_an_error(chatty):
    template = WITH_TOOLS["the question brings the header, and no header follows a result"]
    template = template.replace("<file_sep>", " ").replace("<repo_name>", " ")
    question, calls, result, answer = with_calls()
    chats = [[question, calls, result, calls, result, answer]]
    with pytest.raises(DataError, match="cannot be found"):
        of_rows(chats, chatty, chat=Chat(template=stock(template)))
    assert of_rows(chats, chatty, chat=Chat(template=twin(template))) == expected(chatty, chats, twin(template))


def test_equal_results_after_arguments_of_different_types(chatty):
    name = "it writes only a turn's first call, and names that in the result"
    question, _, result, answer = with_calls()
    calls = [with_calls(lambda _, last=last: {"a": last})[1] for last in (3, "x", [1], "y")]
    chats = [[question, *(message for call in calls for message in (call, result)), answer]]
    assert of_rows(chats, chatty, chat=with_tools(name)) == expected(chatty, chats, twin(WITH_TOOLS[name]))


def test_a_question_is_never_taken_for_the_start_of_a_call(chatty):
    header = "{{ '<|im_start|>assistant\\n' }}"
    template = WITH_TOOLS["a result needs its call"].replace("m.content + '<|im_end|>\\n'", "m.content")
    template = template.replace(header, "{% if not (m.tool_calls and loop.index > 3) %}" + header + "{% endif %}", 1)
    template = template.replace("'\\n' + m.content", "'\\n' + m.content + '<file_sep>' * (m.role == 'tool')")
    question, calls, result, answer = with_calls()
    chats = [[question, calls, result, answer, *[{**question, "content": "Again, and with more words. " * 4}, calls]]]
    with pytest.raises(DataError, match="cannot be found"):
        of_rows(chats, chatty, chat=Chat(template=stock(template)))
    assert of_rows(chats, chatty, chat=Chat(template=twin(template))) == expected(chatty, chats, twin(template))


@pytest.mark.parametrize("form", [stock, twin])
@pytest.mark.parametrize("joint", ["", " "])
def test_turns_that_the_template_joins_are_trained_on_together_or_not_at_all(chatty, form, joint):
    template = form(
        "{% for m in messages %}{% if m.role == 'user' %}{{ '<|im_start|>' + m.content + '<|endoftext|>' }}"
        "{% elif loop.previtem.role == 'user' %}«{{ m.content }}{% if loop.nextitem and loop.nextitem.role == m.role %}"
        "{{ joint + loop.nextitem.content }}{% endif %}{{ '<|im_end|>' }}»{% endif %}{% endfor %}"
    )
    roles, chat = (
        ["user", "assistant", "assistant", "user", "assistant"],
        Chat(template=template, template_kwargs={"joint": joint}),
    )

    def trained(*weights):
        row = [{"role": role, "content": str(at), "weight": weights[at]} for at, role in enumerate(roles)]
        return trained_text(chatty, *of_rows([row], chatty, chat=chat))

    assert trained(0, 1, 1, 0, 0) == f"1{joint}2<|im_end|>" and trained(0, 0, 0, 0, 1) == "4<|im_end|>"
    for weights in ((0, 1, 0, 0, 0), (0, 0, 1, 0, 1)):
        with pytest.raises(DataError, match="joins two"):
            trained(*weights)


def test_turns_in_a_row_where_the_next_header_ends_a_turn(chatty):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ '<|im_end|>' + m.content }}{% else %}"
        "{{ '<|im_start|>[' + (m.reasoning_content or '') + ']' + m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>' }}{% endif %}"
    )
    answers = [{"role": "assistant", "content": f"answer {at}", "reasoning_content": f"hm {at}"} for at in range(2)]
    (found,) = of_rows([[with_calls()[0], *answers]], chatty, chat=Chat(template=template, train="last"))
    assert trained_text(chatty, found) == "[hm 1]answer 1<|im_end|>"


@pytest.mark.parametrize("form", [stock, twin])
def test_turns_are_chosen_whole_however_many_tags_they_have(chatty, form):
    template = form(TRAPS["ChatML"].replace("m.content + '<|im_end|>' }}»", "m.content }}»«{{ '<|im_end|>' }}»"))
    chat = [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(["user", "assistant"] * 3)]
    weighted = [{**message, "weight": int(at != 3)} for at, message in enumerate(chat)]
    for row, train, turns in (
        (chat, "last", [5]),
        ({"prompt": chat[:3], "completion": chat[3:]}, "assistant", [3, 5]),
        (weighted, "assistant", [1, 5]),
        (weighted[:4], "last", [1]),
    ):
        (found,) = of_rows([row], chatty, chat=Chat(template=template, train=train))
        assert trained_text(chatty, found) == "".join(f"assistant {at}<|im_end|>" for at in turns)


@pytest.mark.parametrize("train", ["assistant", "all"])
@pytest.mark.parametrize(("template", "message"), [("chatml", "neither the text"), ("{% for %}", "template raised")])
def test_a_mistyped_template_is_refused(chatty, train, template, message):
    with pytest.raises(ValueError, match=message):
        of_rows(CHATS, chatty, chat=Chat(template=template, train=train))


def test_turns_that_cannot_be_found_are_an_error_and_tags_mend_it(chatty, small):
    template = "{% for m in messages %}{{ m.role + ': ' }}{% if m.role == 'assistant' %}«{{ m.content | reverse }}"
    template += "{{ eos_token }}»{% else %}{{ m.content }}{% endif %}{% endfor %}"
    for silent in (stock(template), "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"):
        with pytest.raises(ValueError, match=r"cannot be found.*{% generation %}"):
            of_rows(CHATS, chatty, chat=Chat(template=silent))
    assert of_rows(CHATS, chatty, chat=Chat(template=twin(template))) == expected(chatty, CHATS, twin(template))
    fickle = "{{ messages | map(attribute='content') | join | length > 99 }}" + CHATML
    with pytest.raises(DataError, match="cannot be found"):
        of_rows(CHATS, chatty, chat=Chat(template=fickle))
    with pytest.raises(ValueError, match="no default chat template"):
        of_rows(CHATS, small)
    with pytest.raises(ValueError, match="only objective='clm'"):
        of_rows(CHATS, chatty, objective="tokens")


def test_the_template_is_rendered_twice_however_many_turns(chatty, monkeypatch):
    source = Source(lambda: [CHATS[1] * 100], special_tokens="text")  # so that no sample is rendered to tell that
    dataset, sizes = PackedDataset(source, chatty, processor=Chat(too_long="split")), []
    render = Template._render
    monkeypatch.setattr(
        Template, "_render", lambda self, messages, *rest: sizes.append(len(messages)) or render(self, messages, *rest)
    )
    assert list(dataset) and sizes == [100 * len(CHATS[1])] * 2


@pytest.fixture(scope="module")
def by_place(small):
    """Whether a token is trained on, by its row and its offsets."""
    marks = {}
    for row, (chat, pairs) in enumerate(zip(CHATS, expected(small, CHATS, twin(TRAPS["ChatML"])), strict=True)):
        text = small.apply_chat_template(chat, chat_template=CHATML, tokenize=False)
        offsets = small(text, return_offsets_mapping=True)["offset_mapping"]
        marks |= {(row, *span): mark for span, (_, mark) in zip(offsets, pairs, strict=True)}
    return marks


@pytest.mark.parametrize(
    ("packing", "isolate", "shift"),
    [
        *product(["concat"], [None, "positions"], [False, True]),
        ("best-fit", None, False),
        ("best-fit", "positions", True),
        ("none", None, True),
        ("none", "positions", False),
    ],
)
def test_the_mask_is_right_in_every_part_of_a_cut_conversation(
    tmp_path, small, texts, by_place, packing, isolate, shift
):
    """In a mixture with plain text, shuffled, over many windows."""
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    sources = [
        Source(path, weight=1, processor=Chat(template=CHATML, too_long="split")),
        Source(lambda: texts[:40], weight=1),
    ]
    options = {"packing": packing, "isolate": isolate, "objective": CausalLM(shift), "buffer_bytes": 5000, "lanes": 2}
    loader = PackedLoader(
        PackedDataset(sources, small, 48, extras=["document_ids", "source_ids", "offsets"], **options), 8
    ).with_guarded_loss()
    blocks = joined(loader)
    rows = {id: loader.dataset.locate(id).row for id in blocks["document_ids"].unique().tolist() if id >= 0}
    targets = blocks["shift_labels"][:, :-1] if shift else blocks["labels"][:, 1:]
    seen = Counter()
    for block in range(len(targets)):
        columns = (blocks[name][block, 1:].tolist() for name in ("source_ids", "document_ids", "offsets"))
        positions = isolate and blocks["position_ids"][block, 1:].tolist()
        for at, (source, id, span, label) in enumerate(zip(*columns, targets[block].tolist(), strict=True)):
            is_start = isolate and positions[at] == 0
            wanted = source == 1 or (source == 0 and by_place[(rows[id], *span)])
            assert (label != -100) == (wanted and not is_start)
            seen[source, wanted] += 1
    assert min(seen[0, True], seen[0, False], seen[1, True]) > 5000
    terms = (blocks["shift_labels"] if shift else targets) != -100
    is_idle = ~terms.any(1) & (blocks["source_ids"][:, 0] >= 0)  # and no filler
    assert loader.stats.targets == terms.sum() and loader.stats.blocks_without_targets == is_idle.sum() > 0
    if shift and packing == "concat" and not isolate:  # every trained token is a target once, a block's first too
        assert abs(terms.sum() - loader.dataset.estimate(full=True).targets) <= 2


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_long_conversations_can_be_dropped_or_truncated_and_are_counted(smol, too_long):
    whole, chat = expected(smol, CHATS, twin(TRAPS["ChatML"])), Chat(template=CHATML, too_long=too_long)
    wanted = [each[:128] for each in whole if too_long == "truncate" or len(each) <= 128]
    wanted = [each for each in wanted if any(is_target for _, is_target in each)]
    assert of_rows(CHATS, smol, 128, chat, packing="best-fit") == wanted
    loader = PackedLoader(PackedDataset(lambda: CHATS, smol, 128, processor=chat), 8)
    list(loader)
    assert loader.stats.dropped_documents == len(whole) - len(wanted)
    assert (
        loader.stats.dropped_documents + loader.stats.truncated_documents == sum(len(each) > 128 for each in whole) > 9
    )
    assert loader.stats.dropped_tokens == sum(map(len, whole)) - sum(map(len, wanted))


def test_dropping_every_row_is_an_error_and_no_hang(chatty, texts):
    sources = [Source(lambda: CHATS, weight=1, processor=Chat(too_long="drop")), Source(lambda: texts, weight=1)]
    with pytest.raises(DataError, match="every row is left out"):
        digests(PackedLoader(PackedDataset(sources, chatty, 8, epochs=None, buffer_bytes=9000), 8), 10_000)


def test_a_resume_is_exact_on_another_day_and_refused_with_another_template(tmp_path, small, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    template = "{{ strftime_now('%d %B %Y') }}" + CHATML

    def loader(template=template):
        return PackedLoader(PackedDataset(path, small, 1024, processor=Chat(template=template), buffer_bytes=4000), 1)

    assert_resumes(loader, every=7, following=3)
    saved = loader()
    digests(saved, 9)
    state, rest = saved.state_dict(), digests(saved)

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    monkeypatch.setattr("streampack.tokenization.processors.chat.date", Tomorrow)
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
        Source(path, name="chat", weight=1, processor=Chat(template=CHATML, too_long="split")),
        Source(lambda: texts[:30], name="text", weight=1),
    )
    leaving = Source(other, name="leaving", weight=1, processor=splitting(Chat(template=CHATML, train="last")))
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
