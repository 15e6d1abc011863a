"""The runs behind tests/golden/counted.json. No word occurs twice in their files, so a count shows every fault.

The word "w7" is the token 7, and all markup is the unknown token. The saved states depend on every byte of the files
and on every setting, so never edit them. Files that a library writes are kept in tests/golden/counted/.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, islice

from corpora import GOLDEN, draws, jsonl, stored_gzip, tar
from jobs import Job

import streampack
from streampack import Source

STATES, KEPT_FILES = GOLDEN / "counted.json", GOLDEN / "counted"
OTHER_TOKENS = ["<pad>", "<s>", "</s>", "<mask>", "<unk>", "user", "assistant"]
UNKNOWN, VOCABULARY_SIZE = OTHER_TOKENS.index("<unk>"), 4000
DELETED = "web/9.jsonl"  # it is there only while the states are made
MARKUP = ("dump/pages", "dump/wiki_00", "list/pages.tar", "list/wiki_00")
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ' ' + m.content + ' ' + eos_token + ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
# The rows of each file, and the most words in a row. A run reads the files of one group, and groups share their words.
_GROUPS = [
    {
        **dict.fromkeys(["web/0.jsonl", "web/1.jsonl.gz", "web/2.parquet", "web/3.csv"], (50, 12)),
        **dict.fromkeys(["web/8.jsonl", DELETED], (30, 12)),
        **dict.fromkeys(["code/0.jsonl", "code/1.jsonl", "books/0.jsonl"], (20, 40)),
        "chat/0.jsonl": (40, 16),
    },
    dict.fromkeys(
        ["wide/0.jsonl.gz", "wide/1.jsonl.zst", "wide/2.jsonl.bz2", "wide/3.parquet", "wide/4.csv", "wide/5.jsonl"],
        (300, 3),
    ),
    {
        **dict.fromkeys(["dump/train-0.txt", "dump/train-1.txt", "dump/test.txt"], (50, 12)),
        **dict.fromkeys(["list/data/train.jsonl", "list/data/test.jsonl"], (70, 12)),
        **dict.fromkeys(MARKUP, (50, 12)),
    },
]


@cache
def rows():
    """The ids of the words in each row of each file."""
    found = {}
    for group in _GROUPS:
        ids = count(len(OTHER_TOKENS))
        for name, (number, most) in group.items():
            found[name] = [list(islice(ids, 1 + draw % most)) for draw in islice(draws(name), number)]
        assert next(ids) <= VOCABULARY_SIZE
    return found


def words_in(name):
    return [id for row in rows()[name] for id in row]


def _text(ids):
    return " ".join(f"w{id}" for id in ids)


def table(name):
    """The rows of a file. A wide file has a second column, which compresses well in some places and badly in others."""
    found = [{"text": _text(row)} for row in rows()[name]]
    for number, row in enumerate(found if name.startswith("wide") else ()):
        noise = hashlib.shake_128(f"{name} {number}".encode()).hexdigest(420 * (number // 10 % 12 in (0, 1, 7)))
        row["notes"] = noise + "ab" * 2500 * (".jsonl." in name)
    return found


def _conversation(ids):
    if len(ids) < 2:
        return [{"role": "user", "content": "user"}, {"role": "assistant", "content": _text(ids)}]
    middle = len(ids) // 2
    return [{"role": "user", "content": _text(ids[:middle])}, {"role": "assistant", "content": _text(ids[middle:])}]


def content(name):
    """The bytes of a file that needs no library."""
    texts = list(map(_text, rows()[name]))
    if name.startswith("chat"):
        return "".join(json.dumps({"messages": _conversation(row)}) + "\n" for row in rows()[name]).encode()
    if "pages" in name:  # 0.1 refuses a file that starts with many NUL bytes, hence the long name and the spaces
        lines = [f" {text}".ljust(300) + "\n" for text in texts]
        return tar({"0" * 90 + ".txt": "".join(lines[:30]).encode(), "1.txt": "".join(lines[30:]).encode()})
    if "wiki" in name:
        return "".join(f'<doc id="1" title="T">\nT\n\n{text}\n</doc>\n' for text in texts).encode()
    if name.endswith(".txt"):
        return "".join(f"{text}\n" for text in texts).encode()
    if name.endswith(".csv"):
        return "".join(
            ",".join(row) + "\n" for row in [table(name)[0], *(row.values() for row in table(name))]
        ).encode()
    if name.startswith("wide"):
        return "".join(json.dumps(row) + "\n" for row in table(name)).encode()
    return stored_gzip(jsonl(texts)) if name.endswith(".gz") else jsonl(texts)


def is_kept(name):
    return name.endswith(".parquet") or (name.startswith("wide") and ".jsonl." in name)


def _tokenizer():
    words = [*OTHER_TOKENS, *(f"w{id}" for id in range(len(OTHER_TOKENS), VOCABULARY_SIZE))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in enumerate(words[: UNKNOWN + 1])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "sep": ["</s>", 2], "cls": ["<s>", 1]},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {word: id for id, word in enumerate(words)}},
    }


def write(folder, with_deleted=False):
    """Put all the files into an empty folder."""
    for name in rows():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if is_kept(name):
            shutil.copyfile(KEPT_FILES / name, folder / name)
        elif with_deleted or name != DELETED:
            (folder / name).write_bytes(content(name))
    (folder / "words.json").write_text(json.dumps(_tokenizer()))
    return folder


@dataclass(frozen=True)
class Run:
    """Some jobs, each of which goes on from the state of the one before, and the job that loads the last state."""

    jobs: list[Job]
    resumed: Job
    files: list[str]  # that are to be trained on from then on
    later: Job | None = None  # to which the run changes after that

    @property
    def last(self):
        return self.later or self.resumed


class Parts:
    """What the runs are made of."""

    def __init__(self, folder):
        self.folder = folder

    def job(self, source, after=0, **options):
        defaults = {"block_size": 16, "buffer_bytes": 800, "epochs": 1, "batch_size": 4}
        return Job.of(source, after, tokenizer=self.folder / "words.json", **defaults | options)

    def source(self, name, numbers="0123", **options):
        """The files of a folder whose names start with these digits."""
        paths = [self.folder / file for file in rows() if file.startswith(tuple(f"{name}/{at}" for at in numbers))]
        return Source(paths, name=name, **options)

    def mixture(self, **weights):
        return [self.source(name, weight=weight) for name, weight in weights.items()]

    def run(self, *jobs, resumed=None, later=None, without=()):
        """The jobs after the first allow changes. The one that resumes is like the last, but allows none."""
        resumed = resumed.with_options(allow_changes=True) if resumed else jobs[-1]
        sources = (source for source in (later or resumed).sources.values() if source.weight != 0)
        paths = [path for each in sources for path in (each.data if isinstance(each.data, list) else [each.data])]
        files = [name for name in rows() if any((self.folder / name).is_relative_to(path) for path in paths)]
        jobs = [jobs[0], *(job.with_options(allow_changes=True) for job in jobs[1:])]
        return Run(jobs, resumed, [name for name in files if not name.endswith(without)], later)


def begun_with_0_1(folder):
    """Runs whose first job was made by release 0.1, and any other by 0.2."""
    parts = Parts(folder)
    job, run, mixture, web = parts.job, parts.run, parts.mixture, parts.source("web")
    dump = Source(folder / "dump", name="dump", sample_by="line")
    listed = Source(
        [folder / "list" / name for name in ("data", "pages.tar", "wiki_00")], name="list", sample_by="line"
    )
    ranks = {"lanes": 4, "saved_on": ((0, 2), (1, 2))}
    firsts = {
        "one source": job(web, 9),
        "later epoch": job(web, 32, epochs=2, lanes=3),
        "later pass": job(web, 38),
        "endless mixture": job(mixture(web=3, code=1), 45, epochs=None),
        "unshuffled": job(web, 9, shuffle=False),
        "masked": job(web, 9, objective="mlm", packing="best-fit"),
        "compressed shards": job(parts.source("wide", "012345"), 25, buffer_bytes=2000),
        "two ranks": job(web, 5, **ranks),
        "workers": job(web, 9, workers=2, lanes=None),
        "folder with test files and markup": job(dump, 15),
        "list with test files and markup": job(listed, 25, epochs=2),
    }
    found = {}
    for name, first in firsts.items():
        found[f"0.1: {name}"] = run(first, without=("test.txt", "test.jsonl"))
        found[f"0.1, then 0.2: {name}"] = run(first, replace(first, after=4), without=("test.txt", "test.jsonl"))
    both, changed = firsts["endless mixture"], job(mixture(web=1, code=2, books=1), epochs=None, block_size=24)
    return found | {
        "0.1, then 0.2: saved at once": run(both, replace(both, after=0)),
        "0.1, then 0.2: just changed": run(both, replace(changed, after=1)),
        "0.1, then 0.2: changed long ago": run(both, replace(changed, after=30)),
        "0.1, then 0.2: files added": run(job(web, 9), job(web, 2), job(parts.source("web", "01238"), 12)),
        "0.1: changed at the upgrade": run(both, resumed=changed),
    }


def begun_with_0_2(folder):
    parts = Parts(folder)
    job, run, source, mixture, web = parts.job, parts.run, parts.source, parts.mixture, parts.source("web")
    both, paused, wide = mixture(web=3, code=1), mixture(web=3, code=0), source("wide", "012345")
    chat = [source("web", weight=1), source("chat", weight=1, processor=streampack.Chat(template=TEMPLATE))]
    schedule = mixture(web={0: 3, 4000: 1}, code={0: 1, 4000: 3})
    split = {"side": 0, "validation": 0.5, "buffer_bytes": 2000}
    found = {
        "before the first step": run(job(web, 0)),
        "first window": run(job(web, 2)),
        "mid-epoch": run(job(web, 13)),
        "one lane": run(job(web, 13, lanes=None)),
        "later epoch": run(job(web, 38, epochs=3, lanes=3)),
        "later pass": run(job(both, 55)),
        "endless": run(job(web, 65, epochs=None)),
        "endless mixture": run(job(both, 65, epochs=None)),
        "unshuffled": run(job(web, 13, shuffle=False)),
        "best-fit": run(job(both, 13, packing="best-fit", isolate="positions")),
        "masked": run(job(web, 13, objective="mlm")),
        "chat": run(job(chat, 9)),
        "chat, best-fit": run(job(chat, 30, packing="best-fit", epochs=None)),
        "compressed shards": run(job(wide, 45, buffer_bytes=2000, lanes=3)),
        "split, early": run(job(wide, 5, **split)),
        "split, late": run(job(wide, 45, **split)),
        "split, later epoch": run(job(wide, 110, **split, epochs=None, lanes=3)),
        "schedule, before its step": run(job(schedule, 12, epochs=None)),
        "schedule, at its step": run(job(schedule, 62, epochs=None)),
        "schedule, after its step": run(job(schedule, 90, epochs=None)),
        "three ranks to one": run(job(both, 5, lanes=6, saved_on=((0, 3), (1, 3), (2, 3)))),
        "two ranks to three": run(job(both, 21, epochs=None, saved_on=((0, 2), (1, 2)), lanes=6, resumed_on=(1, 3))),
        "DataLoader": run(job(web, 13, workers=0, lanes=None)),
        "workers": run(job(both, 13, workers=2, lanes=None)),
        "workers, changed": run(
            job(both, 9, workers=2, lanes=None), job(mixture(web=1, code=3), 2, workers=2, lanes=None)
        ),
        "two ranks, changed": run(
            *(job(sources, 4, saved_on=((0, 2), (1, 2))) for sources in (both, mixture(web=1, code=3)))
        ),
        "changed twice": run(job(both, 9), job(mixture(web=1, code=3), 1), job(both, 1, block_size=24)),
        "changed at the upgrade": run(job(both, 13), resumed=job(mixture(web=1, code=2, books=1), block_size=24)),
        "changed in an earlier pass": run(job(both, 9), job(mixture(web=1, books=1), 45)),
        "paused, and back at the upgrade": run(job(both, 9), job(paused, 15), resumed=job(both)),
        "paused, and back already": run(job(both, 9), job(paused, 9), job(both, 1)),
    }
    changes = {
        "weights": (both, mixture(web=1, code=3), {}),
        "source added": (both, mixture(web=3, code=1, books=2), {}),
        "source removed": (mixture(web=3, code=1, books=2), both, {}),
        "source paused": (both, paused, {}),
        "file added": (web, source("web", "01238"), {}),
        "file excluded": (source("web", "01238"), source("web", "01238", exclude="8.jsonl"), {}),
        "file deleted": (source("web", "01239"), web, {}),
        "block size": (web, web, {"block_size": 24}),
    }
    # The window that was handed over at the change, the window after it, and one far on.
    for when, after in {"just now": 1, "a window ago": 4, "long ago": 45}.items():
        for name, (before, now, options) in changes.items():
            epochs = None if name in ("weights", "file added") else 3
            found[f"{name}, {when}"] = run(
                job(before, 7, epochs=epochs),
                job(now, after, epochs=epochs, **options),
                later=job(both, epochs=epochs) if now is paused else None,
                without=("8.jsonl",) * (name == "file excluded"),
            )
    return found


def runs(folder):
    return begun_with_0_1(folder) | {f"0.2: {name}": run for name, run in begun_with_0_2(folder).items()}
