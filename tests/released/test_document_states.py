"""A run that began when stories, books and rows were read otherwise loses no word, and holds out the same ones."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import document_cases
import oracle
import pytest
from counted_cases import UNKNOWN
from document_cases import WORDS
from jobs import digest

from streampack import DataError

STATES = oracle.read(document_cases.STATES)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return document_cases.cases(document_cases.write(tmp_path_factory.mktemp("documents")))


@pytest.mark.parametrize("name", STATES)
def test_the_run_goes_on(jobs, name):
    job, facts = jobs[name].with_options(extras=["document_ids"]), STATES[name]
    handed, held_out = (set(oracle.unpack(facts[key])) for key in ("handed", "held_out"))
    if "cut" in name:
        with pytest.raises(DataError, match="skip-file"):
            list(job.loader(facts["state"]))
        job = replace(job, source=replace(job.source, on_error="skip-file"))
    loader = job.loader(facts["state"])
    batches, state = list(islice(loader, 3)), loader.state_dict()
    rest, repeated = list(loader), loader.stats.repeated_tokens
    assert list(map(digest, islice(job.loader(state), 3))) == list(map(digest, rest[:3]))

    arrived = oracle.words_of(job, batches + rest)
    assert UNKNOWN not in arrived, "A marker or a quote is trained on as text."
    assert arrived.keys() | handed == set(WORDS) - held_out
    assert max(arrived.values()) == 1 and len(arrived.keys() & handed) <= repeated < len(WORDS) / 2

    following = list(loader)
    assert oracle.words_of(job, following) == Counter(set(WORDS) - held_out)
    if name.endswith("books"):
        assert len({id for batch in following for id in batch["document_ids"].flatten().tolist()} - {-1}) == 9
    if held_out:
        train, validation = job.whole_dataset().split(validation=job.validation)
        train.load_state_dict(facts["state"])
        assert oracle.words_of(job, job.loader_of(validation)) == Counter(held_out)


def test_every_case_has_its_state(jobs):
    assert STATES.keys() == jobs.keys()
