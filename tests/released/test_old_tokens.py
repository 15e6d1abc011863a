"""A run that 0.2 began goes on under today's defaults for control tokens, and loses no word."""

from collections import Counter
from itertools import islice

import oracle
import pytest
from jobs import digest, through_json
from token_cases import (
    BOS,
    END_OF_TEXT,
    END_OF_TURN,
    MASK,
    STATES,
    UNKNOWN,
    WORDS,
    cases,
    dataset_of,
    ids_in,
    tokenizer_with,
)

from streampack import PackedLoader

SAVED = oracle.read(STATES)
SAVED_SPLIT = SAVED.pop("split")
FROM_THEN_ON = {  # the control tokens in its blocks
    "mentions": {END_OF_TEXT, UNKNOWN},  # as a word, "<mask>" is unknown
    "a template": {END_OF_TEXT, MASK},
    "answers": {END_OF_TURN},
    "no separator": {BOS},
    "RoBERTa": {BOS, END_OF_TEXT},
}


@pytest.fixture(scope="module")
def todays_cases():
    found = cases()
    return found | {"base, then instruct": (found["instruct"][0], tokenizer_with("<|im_end|>"), {})}


@pytest.mark.parametrize("name", SAVED)
def test_no_word_is_lost_and_todays_tokens_come(tmp_path, todays_cases, name):
    def loader_at(state):
        loader = PackedLoader(dataset_of(tmp_path / "rows.jsonl", *todays_cases[name]), 4)
        loader.load_state_dict(state)
        return loader

    batches = list(islice(loader := loader_at(SAVED[name]["state"]), 2))
    state, rest = through_json(loader.state_dict()), list(loader)
    assert list(map(digest, loader_at(state))) == list(map(digest, rest))
    ids = ids_in([*batches, *rest])
    words = Counter(oracle.unpack(SAVED[name]["handed"])) + Counter(id for id in ids if id in WORDS)
    assert words.keys() == set(WORDS) and words.total() - len(WORDS) <= loader.stats.repeated_tokens < 800
    assert set(ids) - {*WORDS, 1} == FROM_THEN_ON.get(name, {END_OF_TEXT})
    assert not loader.stats.repeated_tokens or name not in (
        "a template",
        "base, then instruct",
        "no separator",
        "RoBERTa",
    )


def test_the_held_out_side_goes_on_parsing_too(tmp_path, todays_cases):
    train, held_out = dataset_of(tmp_path / "rows.jsonl", *todays_cases["a template"]).split(validation=0.2)
    train.load_state_dict(SAVED_SPLIT["state"])
    assert MASK in ids_in(PackedLoader(held_out, 4))
