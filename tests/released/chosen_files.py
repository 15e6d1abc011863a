"""The runs behind tests/golden/chosen_files.json, on files that release 0.2 chose otherwise. Never edit them.

That release wrote the states: PYTHONPATH=checkout-0.2:tests python tests/released/chosen_files.py
"""

import json
import tempfile
from collections import Counter
from itertools import count, islice
from pathlib import Path

import counted_cases
import oracle
from corpora import GOLDEN, draws, jsonl, tar
from jobs import Job
from servers import Server

from streampack import Source

STATES, COMMIT = GOLDEN / "chosen_files.json", "c" * 40
# "+" marks the files that are trained on today, and "=" a copy of the file before.
FOLDERS = {
    "set aside": "+0.jsonl =more/0.jsonl +1.jsonl -rejected/0.jsonl -cache/0.jsonl -val.jsonl",
    "two exports": "+train-00000-of-00001.jsonl -train-00000-of-00002.jsonl -train-00001-of-00002.jsonl",
    "missing shard": "+train-00000-of-00003.jsonl +train-00002-of-00003.jsonl",
    "old folder": "+0.jsonl +1.jsonl -old/2.jsonl",
    "doubtful name": "+train.jsonl -my_test_rows.jsonl",
    "archives": "+0.tar/c4-train.0.jsonl -1.tar/c4-test.0.jsonl +1.tar/a.jsonl -1.tar/rejected/a.jsonl +1.tar/b.jsonl",
    COMMIT: "+boat_stories.jsonl +bus_stories.jsonl +train_stories.jsonl",
}


def write(folder, name):
    """Gives the words of the files that are trained on today."""
    ids, words, archives = count(len(counted_cases.OTHER_TOKENS)), Counter(), {}
    for mark, file in ((entry[0], entry[1:]) for entry in FOLDERS[name].split()):
        if mark != "=":
            rows = [list(islice(ids, 1 + draw % 12)) for draw in islice(draws(file), 50 + len(file))]
        words.update(id for row in rows for id in row if mark == "+")
        data, (archive, is_member, member) = (
            jsonl(" ".join(f"w{id}" for id in row) for row in rows),
            file.partition(".tar/"),
        )
        if is_member:
            archives.setdefault(archive, {})[member] = data
            file, data = f"{archive}.tar", tar(archives[archive])
        (folder / name / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / name / file).write_bytes(data)
    (folder / "words.json").write_text(json.dumps(counted_cases._tokenizer()))
    return words


def job(server, name, allow_changes=False, **options):
    server.commits = [COMMIT]
    hub = Source.from_hub("org/data", storage_options={"endpoint": server.url}, **options)
    source = hub if name == COMMIT else Source(server.root / name, **options)
    settings = {"block_size": 16, "buffer_bytes": 500, "epochs": 1, "batch_size": 4, "allow_changes": allow_changes}
    return Job.of(source, tokenizer=server.root / "words.json", **settings)


if __name__ == "__main__":
    saved = oracle.read(STATES)
    with tempfile.TemporaryDirectory() as scratch, Server(scratch) as server:
        for name in (name for name in FOLDERS if name not in saved):
            write(Path(scratch), name)
            steps = len(list(job(server, name).loader())) // 2
            handed = oracle.words_of(job(server, name), islice(loader := job(server, name).loader(), steps))
            saved[name] = {"state": loader.state_dict(), "handed": oracle.pack(sorted(handed.elements()))}
    assert all(each["state"]["version"] == 2 for each in saved.values())
    STATES.write_text(json.dumps(saved, separators=(",", ":")) + "\n")
