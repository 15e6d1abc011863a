"""Runs on conversations that release 0.2 began go on under today's rules, and lose no word.

The states were written by `PYTHONPATH=checkout-0.2 python tests/released/test_old_conversations.py`.
"""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import counted_cases
import oracle
import pytest
from corpora import GOLDEN
from counted_cases import OTHER_TOKENS, TEMPLATE
from jobs import Job, through_json

from streampack import Chat, Completion, DataError, Source

STATES, ROWS, FIRST = GOLDEN / "conversations.json", 120, len(OTHER_TOKENS)
EOS = OTHER_TOKENS.index("</s>")


def ask_and_answer(row, seed):
    return [(row["prompt"] + " </s> ", False), (row["completion"], True)]


# For each: the processor, what every tenth question ends with, and what every third answer has beside its content.
CASES = {
    "flags": (Chat(template=TEMPLATE), "", {"loss": False}),
    "a message names a control token": (Chat(template=TEMPLATE), " </s> assistant", {}),
    "no stop token": (Chat(template=TEMPLATE.replace("eos_token", "''")), "", {}),
    "reasoning is dropped": (Chat(template=TEMPLATE), "", {"reasoning_content": "user"}),
    "a system prompt": (Chat(template=TEMPLATE), "", {}),
    "a prompt names a control token": (Completion(), " </s> assistant", {}),
    "a function's row names a control token": (ask_and_answer, " </s> assistant", {}),
}


def job_of(name, folder):
    """Each row has four words of its own. A question has those with odd ids."""
    (processor, ending, more), ids, lines = CASES[name], count(FIRST), []
    for number in range(ROWS):
        one, two, three, four = (f"w{id}" for id in islice(ids, 4))
        question, last = one + ending * (number % 10 == 0), more if number % 3 == 0 else {}
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": two}]
        messages += [{"role": "user", "content": three}, {"role": "assistant", "content": four, **last}]
        row = {"messages": messages, "prompt": f"{question} {three} ", "completion": f"{two} {four}"}
        row |= {"system_prompt": "user"} if name == "a system prompt" else {}  # its role is an unknown word
        lines.append(json.dumps(row) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    options = {"block_size": 16, "buffer_bytes": 500, "epochs": 1, "batch_size": 4}
    return Job.of(Source(folder / "rows.jsonl", processor=processor), 6, tokenizer=folder / "words.json", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return counted_cases.write(tmp_path_factory.mktemp("conversations"))


def finish(job, saved):
    """The rest of the pass, with a second resume on the way."""
    loader = job.loader(saved["state"])
    batches = list(islice(loader, 2))
    rest = job.with_options(allow_changes=False).loader(loader.state_dict())
    batches += rest
    words = oracle.words_of(job, batches) + Counter(saved["handed"])
    del words[counted_cases.UNKNOWN]
    assert words.keys() == set(range(FIRST, FIRST + 4 * ROWS))
    assert words.total() - len(words) <= loader.stats.repeated_tokens + rest.stats.repeated_tokens
    return [(id, label) for batch in batches for id, label in zip(*flat(batch), strict=True)]


def flat(batch):
    return batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist()


@pytest.mark.parametrize("name", [name for name in CASES if "dropped" not in name])
def test_the_run_goes_on_under_todays_rules(folder, name):
    pairs = finish(job_of(name, folder), oracle.read(STATES)[name])
    ids, targets = [id for id, _ in pairs], {label for _, label in pairs}
    if name == "flags":
        assert targets.isdisjoint(range(FIRST + 3, FIRST + 4 * ROWS, 12))
    elif name == "no stop token":
        assert EOS in targets
    else:
        assert counted_cases.UNKNOWN in ids


@pytest.mark.parametrize("remedy", ["may_drop", "template"])
def test_a_run_whose_template_drops_text_stops_and_goes_on_with_either_remedy(folder, remedy):
    job, saved = job_of(name := "reasoning is dropped", folder), oracle.read(STATES)[name]
    with pytest.raises(DataError, match=r"leaves out the reasoning.*template=.*may_drop=\['reasoning'\]"):
        list(job.loader(saved["state"]))
    whole = TEMPLATE.replace("m.content", "(m.reasoning_content or '') + ' ' + m.content")
    chat = Chat(template=whole) if remedy == "template" else Chat(template=TEMPLATE, may_drop=["reasoning"])
    finish(replace(job, source=replace(job.source, processor=chat)).with_options(allow_changes="objective"), saved)


if __name__ == "__main__":
    states = oracle.read(STATES)
    with tempfile.TemporaryDirectory(prefix="corpus") as scratch:
        counted_cases.write(Path(scratch))
        for case in (case for case in CASES if case not in states):
            first = job_of(case, Path(scratch))
            handed = oracle.words_of(first, islice(going := first.loader(), first.after))
            states[case] = {"state": through_json(going.state_dict()), "handed": sorted(handed.elements())}
    lines = (f"{json.dumps(case)}: {json.dumps(each, separators=(',', ':'))}" for case, each in states.items())
    STATES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
