"""Every argument of every public class and function is checked. The signatures say which there are."""

import dataclasses
import inspect
import json
import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Any, get_args

import numpy as np
import pytest
import torch
from support import digests

import streampack
from streampack import MaskedLM, PackedDataset, PackedLoader, Preemption, Source, StateError, guard_loss
from streampack.integrations.isolation import check_isolation
from streampack.integrations.lightning import SaveOnPreemption
from streampack.integrations.trainer import PackedTrainerMixin, last_complete_checkpoint

RESULTS = ("Estimate", "Location", "SourceProgress", "SourceStats", "Stats", "Step")  # only the package makes these
OPEN_ENDED = ("time_limit", "retry_seconds", "peer_timeout")  # infinity means "never"
CHECKED_LATER = {("Source", "data"), ("Source", "processor")}  # by the dataset, as its own `source` and `processor`


class Junk:
    pass


def public_methods(kind):
    """A class's docstring and source put the public ones first."""
    source = inspect.getsource(kind).partition("# The rest is for the package's own use")[0]
    inner = {"stages", "counts", "processor", "has_rows_of", "prepare_batch"}  # that users do not call
    return [name for name in vars(kind) if f"def {name}(" in source and name[0] != "_" and name not in inner]


def wrong_values(name, annotation):
    def leaves(kind):
        return [leaf for inner in get_args(kind) for leaf in leaves(inner)] if get_args(kind) else [kind]

    kinds = get_args(annotation) if "|" in str(annotation) or "Union" in str(annotation) else [annotation]
    values = [Junk(), [Junk()]]
    if int in kinds or float in kinds:
        values += [math.nan, 1j, np.array([0.5, 2])] + [-1] * (name != "time_limit")
        values += [math.inf, 1e308, 10**5000] * (name not in OPEN_ENDED)
        values += ["1"] * (str not in kinds) + [True] * (bool not in kinds) + [1.5] * (float not in kinds)
    elif bool in kinds:
        values += [2, 0.5] + ["False"] * (str not in kinds)
    elif Any not in leaves(annotation):
        values += [7]
    return values


@pytest.fixture
def calls(corpus, small, tmp_path):
    """Each public function and method, with good values for the arguments that it needs."""
    dataset = PackedDataset(corpus, small, 32, lanes=1)
    loader, state = PackedLoader(dataset, 2), dataset.state_dict()
    good = {"source": corpus, "data": corpus, "sources": [Source(corpus)], "tokenizer": small, "dataset": dataset}
    good |= dict.fromkeys(("batch_size", "global_batch_size", "step", "epoch", "batches", "document_id"), 1)
    good |= {"state": state, "validation": 0.1, "config": {}, "name": "a/b", "column": "a", "weights": {"a": 1}}
    good |= {"function": max, "model": max, "path": tmp_path, "output_dir": tmp_path, "tokens": 9}
    good |= {"loss": torch.ones(()), "batch": {"labels": torch.ones(1, 2)}}
    made = {"PackedDataset": dataset, "PackedLoader": loader, "Source": Source(corpus), "Preemption": Preemption()}
    made |= {"Estimate": dataset.estimate(), "Step": dataset.peek(state, 1, 1)}
    found = [check_isolation, last_complete_checkpoint, SaveOnPreemption, PackedTrainerMixin]
    for name in streampack.__all__:
        if isinstance(one := getattr(streampack, name), type) and issubclass(one, Exception):
            continue
        found += [one] * (name not in RESULTS)
        for method in public_methods(one) if isinstance(one, type) and "Stats" not in name else ():
            if not isinstance(vars(one)[method], property):
                found.append(getattr(made[name], method))
    return found, good


def test_every_argument_is_checked(calls):
    (functions, good), tried, let_through = calls, 0, []
    for function in functions:
        parameters = [one for one in inspect.signature(function).parameters.values() if "*" not in str(one)[:2]]
        for one in parameters:
            if (function.__name__, one.name) in CHECKED_LATER:
                continue
            for value in wrong_values(one.name, one.annotation):
                given = {each: good[each.name] for each in parameters if each.default is each.empty} | {one: value}
                first = [given[each] for each in given if each.kind is each.POSITIONAL_ONLY]
                try:
                    function(*first, **{each.name: given[each] for each in given if each.kind != each.POSITIONAL_ONLY})
                    outcome = "accepted"
                except (TypeError, ValueError, StateError) as error:
                    outcome = None if one.name.removeprefix("earlier_") in str(error) else str(error)
                tried += 1
                let_through += [f"{function.__qualname__}, {one.name}, {type(value)}: {outcome}"] * bool(outcome)
    assert tried > 900 and not let_through, "\n".join(let_through)


def test_every_assignment_is_checked(corpus, small):
    loader = PackedLoader(PackedDataset(corpus, small, 32), 2)
    options = [getattr(streampack, name) for name in streampack.__all__ if name not in (*RESULTS, "Source", "Function")]
    others = [kind() for kind in options if dataclasses.is_dataclass(kind)]
    for one in (loader, loader.dataset, Preemption(), Source(corpus), *others):
        for name in {*inspect.signature(type(one)).parameters, *getattr(one, "_settable", ())} - {"runtime", "_others"}:
            for value in (-1, "False", 10**30):
                with pytest.raises((AttributeError, ValueError), match=name):
                    setattr(one, name, value)
    assert loader.batch_size == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "False"}, "shuffle must be True or False, not 'False'"),
        ({"shuffle": None}, "shuffle must be True or False"),
        ({"block_size": 10**9}, "at most 16,777,216"),
        ({"lanes": 10**10}, "at most 262,144"),
        ({"objective": MaskedLM}, r"Pass MaskedLM\(\)"),
        ({"extras": iter(lambda: "offsets", None)}, "more than the 1,000,000 entries"),
    ],
)
def test_the_refusal_says_what_is_wanted(corpus, small, options, message):
    with pytest.raises(ValueError, match=message):
        PackedDataset(corpus, small, **options)


def test_a_batch_size_in_tokens_is_refused(corpus, small):
    loader = PackedLoader(PackedDataset(corpus, small, 4096), 512)
    with pytest.raises(ValueError, match="It counts blocks"):
        loader.batch_size = 512 * 4096
    with pytest.raises(ValueError, match="It counts blocks"):
        loader.change(block_size=1 << 20)


def test_numbers_of_other_libraries_mean_the_same(corpus, bert):
    def loader(whole, share, truth):
        sources = [
            Source(corpus, weight=share(0.25), epochs=whole(2), sequential=truth(False)),
            Source(corpus, weight={whole(0): share(0.5), whole(640): whole(1)}),
        ]
        objective = MaskedLM(share(0.25), truth(True), max_predictions=whole(3))
        dataset = PackedDataset(sources, bert, whole(32), objective=objective, seed=whole(5), shuffle=truth(True))
        return PackedLoader(dataset, whole(4), pin_memory=truth(False))

    expected = digests(plain := loader(int, float, bool), 8)
    for kinds in ((np.int64, np.float32, np.bool_), (torch.tensor,) * 3, (float, Fraction, int), (int, Decimal, int)):
        assert digests(other := loader(*kinds), 8) == expected
        assert json.dumps(other.state_dict()) == json.dumps(plain.state_dict())


def test_the_largest_values_work(corpus, small):
    most = sys.maxsize
    sources = [
        Source(corpus, weight=1e30, epochs=most, max_characters=most, max_row_bytes=most, retry_seconds=math.inf),
        Source(corpus, weight={0: 1e-280, most: 1}),
    ]
    saved, resumed = (
        PackedLoader(
            PackedDataset(sources, small, 32, seed=1 << 128, epochs=most), 2, steps=most, peer_timeout=math.inf
        )
        for _ in range(2)
    )
    digests(saved, 3)
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert digests(resumed, 3) == digests(saved, 3)


def test_a_window_may_be_as_large_as_the_corpus(corpus, small):
    large, largest = (PackedDataset(corpus, small, 32, buffer_bytes=size) for size in (1 << 30, sys.maxsize))
    assert len(list(largest)) == len(list(large))


def test_a_checked_function_can_be_compiled():
    compiled = torch.compile(guard_loss, fullgraph=True, backend="eager")
    assert compiled(torch.tensor(2.0), {"labels": torch.ones(1, 2)}) == 2
