"""The runs behind tests/golden/packing.json: release 0.2 cut their examples, and paired their sentences otherwise.

It wrote the states with `PYTHONPATH=checkout-0.2 python tests/released/packing_cases.py`, so never edit the runs.
A word is one letter, and none occurs twice.
"""

import json
import tempfile
import textwrap
from collections import Counter
from itertools import count, islice
from pathlib import Path

import torch
from corpora import GOLDEN, draws
from jobs import Job, through_json
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from streampack import Chat, Completion, FillInMiddle, Source, TokenIds

STATES = GOLDEN / "packing.json"
SPECIAL = ["<pad>", "<s>", "</s>", "<mask>", "<unk>", "<user>", "<assistant>"]
SPECIAL += ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
WORDS = 2600


def _text(ids):
    return " ".join(chr(0x4E00 + id) for id in ids)


def _row(ids):
    prompt, answer = ids[: len(ids) // 3], ids[len(ids) // 3 :]
    sentences = [f"{_text(ids[at : at + 7])} ." for at in range(0, len(ids), 7)]
    return {
        "text": _text(ids),
        "lines": "\n".join(sentences),
        "wrapped": textwrap.fill(" ".join(sentences), 36),
        "messages": [{"role": "user", "content": _text(prompt)}, {"role": "assistant", "content": _text(answer)}],
        "prompt": f"{_text(prompt)} ",
        "completion": _text(answer),
        "input_ids": ids,
        "labels": [-100] * len(prompt) + answer,
    }


def _parts(row, seed):
    return [(row["prompt"], False), (row["completion"], True)]


def cases(folder):
    """Writes the files. Gives each run's job, and the words of each of its rows."""
    vocabulary = {word: id for id, word in enumerate([*SPECIAL, *_text(range(len(SPECIAL), WORDS)).split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.save(str(folder / "letters.json"))
    ids, rows = count(len(SPECIAL)), {}
    for name, number, most in (("short", 80, 20), ("long", 24, 90)):
        rows[name] = [list(islice(ids, 3 + draw % most)) for draw in islice(draws(name), number)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(_row(row)) + "\n" for row in rows[name]))
    assert next(ids) <= WORDS

    def run(short=None, long=None, block_size=32, **options):
        sources = [
            Source(folder / f"{name}.jsonl", name=name, weight=1, **own)
            for name, own in (("short", short), ("long", long))
            if own is not None
        ]
        options |= {"block_size": block_size, "epochs": 1, "batch_size": 2, "tokenizer": folder / "letters.json"}
        return Job.of(sources, 7, **options), [row for source in sources for row in rows[source.name]]

    kinds = {"chat": Chat(template=TEMPLATE), "completion": Completion(), "function": _parts, "ids": TokenIds()}
    return {
        **{f"{name} and text": run({"processor": kind}, {}) for name, kind in kinds.items()},
        "chat alone, unshuffled": run({"processor": kinds["chat"]}, shuffle=False),
        "long completions": run(long={"processor": Completion()}),
        "long code": run({}, {"processor": FillInMiddle()}),
        "pairs of two sources": run({"text": "lines"}, {"text": "lines"}, objective="mlm-nsp"),
        "pairs of wrapped text": run(long={"text": "wrapped"}, objective="mlm-nsp"),
    }


def words_of(batches):
    """Before masking, and without random segments, which are copies."""
    found = Counter()
    for batch in batches:
        ids = torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
        if "next_sentence_label" in batch:
            ids = ids[(batch["token_type_ids"] == 0) | (batch["next_sentence_label"][:, None] == 0)]
        found.update(ids[ids >= len(SPECIAL)].tolist())
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="corpus") as scratch:
        saved = {}
        for name, (job, _) in cases(Path(scratch)).items():
            handed = words_of(islice(loader := job.loader(), job.after))
            facts = {"handed": sorted(handed), "dropped": loader.stats.dropped_tokens}
            saved[name] = {"state": through_json(loader.state_dict()), **facts}
    STATES.write_text("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(saved[name])}" for name in saved) + "\n}\n")
