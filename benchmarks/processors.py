"""Conversations against `datasets.map`, and other processors and options against causal blocks."""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path

from harness import BATCH, BLOCK, GPT2, SMOL3, medians, parser, print_table, read_texts, write_jsonl

SMOL2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SLOW_SHARE = 8  # `datasets.map` reads this many times less text
CHATS = [  # the tokenizer, the turns, and the characters of a question and of an answer
    (SMOL2, 2, 300, 1200),
    (SMOL2, 40, 300, 1200),
    (SMOL3, 2, 300, 1200),
    (SMOL3, 40, 300, 1200),
    (SMOL2, 2, 50, 150),
    (SMOL2, 40, 50, 150),
]


def tagged(template):
    """transformers needs tags for its mask. SmolLM3 has them, and SmolLM2 gets them here."""
    start = "'\n' + message['content'] + '<|im_end|>' + '\n'}}"
    turn = "{{message['content'] + '<|im_end|>'}}"
    with_tags = f"{{% if message.role == 'assistant' %}}{{% generation %}}{turn}{{% endgeneration %}}{{% else %}}{turn}"
    return template.replace(start, "'\n'}}" + with_tags + "{% endif %}{{'\n'}}")


def write_chats(path, text, turns, question, answer):
    edges = range(0, len(text) - question - answer, question + answer)
    rounds = (
        [
            {"role": "user", "content": text[at : at + question]},
            {"role": "assistant", "content": text[at + question : at + question + answer]},
        ]
        for at in edges
    )
    with path.open("w") as file:
        while messages := [message for each in islice(rounds, turns // 2) for message in each]:
            print(json.dumps({"messages": messages}), file=file)
    return path


def streampack(path, name, kind):
    from transformers import AutoTokenizer

    from streampack import Chat, FillInMiddle, PackedDataset, PackedLoader

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(SENTINELS * (name == GPT2), special_tokens=True)
    chat = Chat(too_long="split")  # so that every token counts, as it does for `datasets.map`
    options = {"chat": {"processor": chat}, "fim": {"processor": FillInMiddle()}, "t5": {"objective": "t5"}}
    options["guard"] = {"skip_repetition": True}
    loader = PackedLoader(PackedDataset(path, tokenizer, BLOCK, **options.get(kind, {})), BATCH, threads=1)
    loader.dataset.runtime.spec.encoder.encode(
        ["Loading the engine is not timed, just as loading the tokenizer is not."]
    )
    began = time.process_time()
    for _ in loader:
        pass
    return {"speed": loader.progress()["source0"].tokens / (time.process_time() - began)}


def datasets_map(path, name):
    import datasets
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(name), datasets.Dataset.from_json(path)
    options = {"chat_template": tagged(tokenizer.chat_template), "return_assistant_tokens_mask": True}
    began = time.process_time()
    done = rows.map(
        lambda batch: tokenizer.apply_chat_template(batch["messages"], **options),
        batched=True,
        remove_columns="messages",
    )
    seconds = time.process_time() - began
    assert any(done[0]["assistant_masks"])
    return {"speed": sum(map(len, done["input_ids"])) / seconds}


def main():
    options = parser(__doc__).parse_args()
    texts = read_texts(options.corpus)
    text = "\n".join(texts)[:40_000_000]
    with tempfile.TemporaryDirectory() as scratch:
        folder, cases = Path(scratch), {}
        for at, (name, *shape) in enumerate(CHATS):
            size = len(text) if shape[1] > 100 else len(text) // 3
            ours = write_chats(folder / f"{at}.jsonl", text[:size], *shape)
            theirs = write_chats(folder / f"{at} less.jsonl", text[: size // SLOW_SHARE], *shape)
            cases[f"Chat {at}"] = "processors", "streampack", ours, name, "chat"
            cases[f"map {at}"] = "processors", "datasets_map", theirs, name
        path = write_jsonl(folder / "text", texts)
        for kind, name in (("fim", GPT2), ("t5", T5), ("guard", GPT2)):
            cases[kind] = "processors", "streampack", path, name, kind
            cases[f"causal for {kind}"] = "processors", "streampack", path, name, "causal"
        speeds = {name: found["speed"] / 1e6 for name, found in medians(cases, options.runs).items()}

    def pair(ours, theirs):
        return f"{speeds[ours]:.2f}", f"{speeds[theirs]:.2f}", f"{speeds[ours] / speeds[theirs]:.2f}"

    print_table(
        ["Tokenizer", "Turns", "Characters of a question and an answer", "`Chat`", "`datasets.map`", "Ratio"],
        [
            [name.partition("/")[2], turns, f"{question} and {answer}", *pair(f"Chat {at}", f"map {at}")]
            for at, (name, turns, question, answer) in enumerate(CHATS)
        ],
    )
    rows = [
        ["`FillInMiddle()`, gpt2", *pair("fim", "causal for fim")],
        ['`"t5"`, t5-small', *pair("t5", "causal for t5")],
        ["`skip_repetition=True`, gpt2", *pair("guard", "causal for guard")],
    ]
    print_table(["Case", "Its speed", "Causal blocks", "Ratio"], rows)


if __name__ == "__main__":
    main()
