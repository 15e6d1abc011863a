"""The runs behind tests/golden/format2.json, which release 0.2 wrote. No later one can, so never edit them.

A run is a list of jobs. Each but the last takes some steps and hands its state on, and the last one is followed.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import corpora
import deep_cases
from corpora import GOLDEN
from jobs import Job

from streampack import Chat, Completion, FillInMiddle, MaskedLM, Source, TokenIds

STATES = GOLDEN / "format2.json"
OF_FORMAT_1 = [  # the cases that are repeated under the new order
    *("later epoch", "later pass, reached by looping", "all defaults", "one lane", "three lanes", "open_files"),
    *("mixture", "mixture, a source has run out", "mixture, many lanes", "mixture, unshuffled", "bad rows"),
    *("64 Parquet files", "65 Parquet files", "71 JSONL files", "70 JSON arrays", "70 JSON files, the first an array"),
    *("shared compressed file", "shared compressed file among others", "sequential file", "Dataset"),
    *("IterableDataset", "Feistel, Dataset", "running text, two files", "pairs, own options", "extras, masked"),
    *(f"misread: {name}" for name in ("held out", "tar headers", "WARC headers", "article tags", "own EOS")),
]


TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


PROSE = [  # each line tries a rule for the end of a sentence
    "Ma za na. Ba ro fe! Ka po ra? Zu ri di.",
    "Dr. Maza met J. R. Naro at 3.5 p.m. in the U.S. with Baro et al. and left. Feka stayed.",
    '"Ma za." Na said (ba ro.) Fe ka... Po ra.[12] Zu ri.',
    "ma za na . ba ro fe . ka po ra .",
    "\u4e2d\u6587\u3002\u300c\u4e2d\u6587\uff01\u300d\u6587\u4e2d\uff1f\u4e2d",
]


def _processed_sources(folder):
    """Also writes a tokenizer with T5's sentinels."""
    tokenizer = json.loads((GOLDEN / "tokenizer.json").read_bytes())
    special = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [special | {"id": 400 + n, "content": f"<extra_id_{n}>"} for n in range(9)]
    (folder / "sentinels.json").write_text(json.dumps(tokenizer))
    rows = []
    for text in corpora.documents("turns", 80):
        prompt, completion = text.partition(" ")[::2]
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}] * 2
        row = {"text": text, "messages": messages, "prompt": prompt, "completion": f" {completion}"}
        rows.append(json.dumps(row | {"input_ids": list(text.encode())}) + "\n")
    processors = [
        Chat(template=TEMPLATE),
        Chat(template=TEMPLATE, train="last", too_long="truncate"),
        Completion(too_long="drop"),
        FillInMiddle(sentinels=[5, 6, 7]),
        TokenIds(),
        lambda row, seed: [(row["text"], True), (str(seed), False)],
    ]
    for number in range(len(processors)):
        (folder / f"rows {number}.jsonl").write_text("".join(rows[number:]))
    return [
        Source(folder / f"rows {n}.jsonl", name=str(n), weight=1, processor=each) for n, each in enumerate(processors)
    ]


def cases(folder):
    def job(source, after=0, **options):
        return Job(source, after, 40, {"allow_changes": True, **options})

    def mixture(**weights):
        return [Source(folder / f"{name}.jsonl", name=name, weight=weight) for name, weight in weights.items()]

    small, medium, shared = (folder / name for name in ("small.jsonl", "medium.jsonl", "shared.jsonl.gz"))
    suffixes = ("jsonl", "jsonl.gz", "json", "csv", "parquet")
    formats = [*(shutil.copy(GOLDEN / f"a.{suffix}", folder) for suffix in suffixes), folder / "a.arrow", shared]
    long_text = shutil.copy(GOLDEN / "long.txt.xz", folder)
    pairs, both = {"objective": "mlm-nsp", "extras": ["document_ids"]}, mixture(medium=1, small=1)
    processed = _processed_sources(folder)
    of_format_1 = deep_cases.cases(folder)
    paragraphs = folder / "paragraphs.jsonl"
    paragraphs.write_bytes(corpora.jsonl(f"{first} {line}\n{line}" for first in PROSE for line in PROSE))
    splittable = {
        "every format": [*formats, long_text, folder / "large.jsonl"],
        "small files": folder / "many",
        **{name: of_format_1[name].source for name in ("64 Parquet files", "Dataset", "IterableDataset")},
    }
    sides = {
        f"{side_name} side, {name}": [Job(source, 3, 40, {"block_size": 256}, side=side)] * 2
        for side, side_name in enumerate(["training", "held-out"])
        for name, source in splittable.items()
    }
    return {name: [of_format_1[name]] * 2 for name in OF_FORMAT_1} | {
        **sides,
        "after a skip": [Job(both, 2, 40, skips=25), Job(both, 0, 40)],
        "pairs from prose": [job(paragraphs, 3, block_size=128, **pairs)] * 2,
        "cut documents": [job(Source(medium, max_characters=30), 9)] * 2,
        "every format": [job([*formats, long_text], 50, block_size=128)] * 2,
        "fewer tracks than strata": [job(Source(formats, open_files=2), 20)] * 2,
        "whole lanes": [job([shared, Path(shutil.copy(shared, folder / "copy.jsonl.gz"))], 20, lanes=17)] * 2,
        "strides, too many to list": [
            replace(of_format_1["Feistel, files"], options={"lanes": 8192, "buffer_bytes": 500}, resumed_on=(77, 8192))
        ]
        * 2,
        "strides": [
            replace(
                of_format_1["4 GiB"],
                source=["vast://524288.jsonl", "vast://900.jsonl", "vast://901.jsonl"],
                options={"lanes": 1400, "buffer_bytes": 500},
                resumed_on=(77, 1400),
            )
        ]
        * 2,
        "processors": [job(processed, 20, extras=["source_ids"])] * 2,
        "processors, one is paused": [
            job(processed, 9),
            job([replace(processed[0], weight=0), *processed[1:]], block_size=48, packing="best-fit"),
        ],
        "span corruption": [Job(medium, 9, 40, {"objective": "t5"}, tokenizer=folder / "sentinels.json")] * 2,
        "own objective": [job(medium, 9, objective=lambda ids, seed: {"input_ids": ids, "seed": seed})] * 2,
        "rare source": [job(mixture(medium=99, digits=1), 30, lanes=3)] * 2,
        "schedule": [job(mixture(medium={0: 1, 9000: 0, 14_000: 2}, digits=1), 30)] * 2,
        "capped source": [job([Source(medium, weight=1), Source(small, weight=3, epochs=2)], 10)] * 2,
        "change at the load": [job(both, 12), job(mixture(digits=1, medium=3, small=0), block_size=48)],
        "inside a handover": [job(both, 12), *[job(mixture(medium=1, small=4), 1, packing="best-fit")] * 2],
        "paused and back": [job(both, 9), job(mixture(medium=1, small=0), 9), job(both)],
        "other files": [
            job([medium, small], 12, epochs=2),
            *[job([medium, shared], 9, epochs=2, extras=["document_ids"])] * 2,
        ],
        "longer pairs": [job(medium, 9, **pairs), job(medium, block_size=64, **pairs)],
        "other masks": [job(medium, 9, objective="mlm"), job(medium, objective=MaskedLM(0.3, whole_word=True))],
    }
