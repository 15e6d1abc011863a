"""What each golden state still owes, and counting what a run delivers.

A state *owes* the tokens that its pass has yet to hand out. An endless run is given a last epoch for each source, so
that it owes a definite amount too. Where each word occurs once, that is the words of its files less those that had been
handed out. In the older golden files words repeat, so there it is the tokens of each document that release 0.2 gives
from the state on.
"""

import base64
import json
import zlib
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import counted_cases
import deep_cases
import golden_cases
import torch
from corpora import GOLDEN
from jobs import Job

from streampack import MaskedLM

OLDER_FACTS = GOLDEN / "owed.json"
STEPS_BEFORE_SAVING = 3  # from a golden state to the state that is taken on to the end


def pack(value):
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 9)).decode()


def unpack(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


@cache
def older_states():
    files = [golden_cases.STATES, deep_cases.STATES, GOLDEN / "format2.json"]
    return {f"{path.stem}: {name}": saved for path in files for name, saved in read(path).items()}


def older_jobs(folder):
    """The job that resumes each of those states."""
    import format2_cases  # pin.py also runs with release 0.1, which cannot import it

    firsts = {
        name: Job(source, golden_cases.SAVED_AFTER, 30, golden_cases.DEFAULTS | options, golden_cases.BATCH_SIZE)
        for name, (source, options) in golden_cases.cases().items()
    }
    lasts = {name: jobs[-1] for name, jobs in format2_cases.cases(folder).items()}
    by_file = {"states": firsts, "format1_deep": deep_cases.cases(folder), "format2": lasts}
    return {f"{file}: {name}": job for file, jobs in by_file.items() for name, job in jobs.items()}


def parts_of(state):
    """The states of streampack inside a list of ranks' states, or inside torchdata's."""
    if isinstance(state, dict) and "bookmarks" in state:
        return [state]
    inner = state.values() if isinstance(state, dict) else state if isinstance(state, list) else ()
    return [part for value in inner for part in parts_of(value)]


def on_all_lanes(job):
    """The same job as a single rank, if all ranks' states are there. Otherwise only the saver's lanes are followed."""
    saver, *_ = job.saved_on
    if job.workers is None and len(job.saved_on) == saver[1]:
        return replace(job, resumed_on=(0, 1))
    return replace(job, resumed_on=saver) if job.resumed_on == (0, 1) else job


def finishing(job, last_epochs):
    """The job that takes a run to its end, in large batches."""
    job = replace(job, batch_size=job.batch_size if job.workers is not None else 128).with_options(allow_changes=True)
    sources = [replace(source, epochs=last_epochs.get(name, source.epochs)) for name, source in job.sources.items()]
    return replace(job, source=sources)


def _objective(job):
    return job.settings.get("objective", "clm")


def makes_pairs(job):
    return _objective(job) == "mlm-nsp" or hasattr(_objective(job), "short_probability")


def _texts(job, batch):
    """The ids before masking, and where they are the block's own: a random second segment is a mere copy."""
    ids = batch["input_ids"]
    if isinstance(_objective(job), MaskedLM) or _objective(job) in ("mlm", "mlm-nsp"):
        ids = torch.where(batch["labels"] == -100, ids, batch["labels"])
    if makes_pairs(job):
        return ids, (batch["token_type_ids"] == 0) | (batch["next_sentence_label"][:, None] == 0)
    return ids, torch.ones_like(ids, dtype=torch.bool)


def words_of(job, batches):
    """Of a run on the files of `counted_cases`. All markup counts as one word, the unknown token."""
    found = Counter()
    for batch in batches:
        ids, _ = _texts(job, batch)
        found.update(ids[(ids >= len(counted_cases.OTHER_TOKENS)) | (ids == counted_cases.UNKNOWN)].tolist())
    return found


@cache
def _special_ids(tokenizer):
    added = json.loads(tokenizer.read_text())["added_tokens"]
    return torch.tensor([token["id"] for token in added if token["content"] != "[UNK]"])


def has_documents(job):
    """Other objectives do not say which document a token is from."""
    return not (_objective(job) == "t5" or callable(_objective(job)))


def with_document_ids(job):
    return job.with_options(extras=[*job.settings.get("extras", ()), "document_ids"]) if has_documents(job) else job


def tokens_of(job, batches):
    """How often each token occurs in the inputs and labels, without the special ones."""
    found, special = Counter(), _special_ids(job.tokenizer)
    for batch in batches:
        ids = torch.cat([batch[name].flatten() for name in ("input_ids", "labels") if name in batch])
        found.update(ids[(ids >= 0) & ~torch.isin(ids, special)].tolist())
    return found


def documents_of(job, batches):
    """The tokens of each document by its id, without the special ones. Where there are no ids, each token's count."""
    if not has_documents(job):
        return tokens_of(job, batches)
    found, special = Counter(), _special_ids(job.tokenizer)
    for batch in batches:
        (ids, is_own), documents = _texts(job, batch), batch["document_ids"]
        found.update(documents[is_own & (documents >= 0) & ~torch.isin(ids, special)].tolist())
    return found


def pack_documents(counts):
    """Each id is given as its distance from the one before."""
    ids = sorted(counts)
    return pack([[id - before for before, id in pairwise([0, *ids])], [counts[id] for id in ids]])


def unpack_documents(text):
    distances, counts = unpack(text)
    return Counter(dict(zip(accumulate(distances), counts, strict=True)))


def owed_words(run, facts):
    """Those of the run's files, for all their epochs, less what had been handed out in its pass."""
    handed, held_out = unpack(facts["handed"]), set(unpack(facts["held_out"]))
    epochs = run.last.settings["epochs"]
    owed = Counter()
    for name in run.files:
        times = facts["last_epochs"][name.partition("/")[0]] if epochs is None else epochs
        owed.update({id: times - handed[id] for id in counted_cases.words_in(name) if id not in held_out})
    assert min(owed.values()) >= 0
    return +owed
