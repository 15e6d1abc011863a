"""Runs that release 0.2 began under its defaults for control tokens. No word occurs twice in their rows.

tests/golden/tokens.json was written by that release, so never edit the rows or the settings:

    PYTHONPATH=checkout-0.2 python tests/released/token_cases.py
"""

import json
from itertools import count, islice

from corpora import GOLDEN
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from streampack import Completion, PackedDataset, PackedLoader, Source, TokenIds

STATES = GOLDEN / "tokens.json"
CONTROLS = ["<s>", "<pad>", "</s>", "<unk>", "<|im_end|>", "<mask>"]
BOS, _, END_OF_TEXT, UNKNOWN, END_OF_TURN, MASK = range(len(CONTROLS))
_IDS = count(len(CONTROLS))
ROWS = [list(islice(_IDS, 2 + number * 7 % 11)) for number in range(240)]
WORDS = range(len(CONTROLS), next(_IDS))


def tokenizer_with(eos, frame="$A"):
    names = [*CONTROLS, *(f"w{id}" for id in WORDS)]
    backend = Tokenizer(models.WordLevel({name: id for id, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", BOS), ("</s>", END_OF_TEXT)])
    backend.add_special_tokens(CONTROLS)
    roles = {"bos_token": "<s>", "eos_token": eos, "pad_token": "<pad>", "mask_token": "<mask>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def text(ids):
    return " ".join(f"w{id}" for id in ids)


def cases():
    """The rows, the tokenizer and the options of each."""
    base, instruct, texts = tokenizer_with("</s>"), tokenizer_with("<|im_end|>"), [{"text": text(ids)} for ids in ROWS]
    mentions = [{"text": text(ids).replace(" ", " <mask> ", at % 4 == 0)} for at, ids in enumerate(ROWS)]
    answers = [{"prompt": text(ids[:1]), "completion": f" {text(ids[1:])}"} for ids in ROWS]
    pairs = [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in zip(ROWS[::2], ROWS[1::2], strict=True)]
    ready, apart = {"processor": TokenIds()}, {"isolate": "positions"}
    return {
        "mentions": (mentions, base, {}),
        "a template": ([{"text": f"<mask> {text(ids)} </s>"} for ids in ROWS], base, {}),
        "instruct": (texts, instruct, {}),
        "base, then instruct": (texts, base, {}),
        "answers": (answers, instruct, {"processor": Completion()}),
        "no separator": (texts, tokenizer_with("</s>", "<s> $A"), {"separator": False, **apart}),
        "leading separators": ([{"input_ids": [END_OF_TEXT, *ids]} for ids in ROWS], base, ready),
        "packed rows": (pairs, base, ready | apart),
        "RoBERTa": (texts, tokenizer_with("</s>", "<s> $A </s>"), {"objective": "mlm", **apart}),
    }


def dataset_of(path, rows, tokenizer, options):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return PackedDataset(Source(path), tokenizer, 16, buffer_bytes=800, lanes=2, **options)


def ids_in(batches):
    """Before any masking."""
    return [
        id
        for batch in batches
        for id in batch["input_ids"].where(batch["labels"] <= MASK, batch["labels"]).flatten().tolist()
    ]


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    import oracle

    saved = oracle.read(STATES)
    with tempfile.TemporaryDirectory(prefix="corpus") as folder:
        for name, case in cases().items():
            loader = PackedLoader(dataset_of(Path(folder, "rows.jsonl"), *case), 4)
            handed = sorted(id for id in ids_in(islice(loader, 11)) if id in WORDS)
            saved.setdefault(name, {"state": loader.state_dict(), "handed": oracle.pack(handed)})
        train, _ = dataset_of(Path(folder, "rows.jsonl"), *cases()["a template"]).split(validation=0.2)
        next(iter(loader := PackedLoader(train, 4)))
        saved.setdefault("split", {"state": loader.state_dict()})
    STATES.write_text("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(saved[name])}" for name in saved) + "\n}\n")
