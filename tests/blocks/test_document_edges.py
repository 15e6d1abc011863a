"""Each document has one separator, or else a start token that its model learns to stop with."""

import copy
from collections import Counter
from itertools import accumulate, islice, pairwise

import pytest
from support import assert_resumes, ids_of, joined, real_tokens, stream_of, through_json
from tokenizers.processors import TemplateProcessing

from streampack import CausalLM, Completion, DataError, PackedDataset, PackedLoader, TokenIds

EOS, BOS = 0, 1


@pytest.fixture(scope="module")
def starting(small):
    """It puts a BOS before each text."""
    backend = copy.deepcopy(small.backend_tokenizer)
    backend.post_processor = TemplateProcessing("<mask> $A", special_tokens=[("<mask>", BOS)])
    return backend


@pytest.fixture(scope="module")
def lists(small, texts):
    return [ids[: 3 + at % 40] for at, ids in enumerate(ids_of(small, texts[:120]))]


def loader_of(rows, tokenizer, block_size=64, **options):
    options = {"processor": TokenIds(), "buffer_bytes": 1500, "engine": "tokenizers"} | options
    return PackedLoader(PackedDataset(rows.copy, tokenizer, block_size, **options), 8)


def predictions(loader):
    """How often each token is followed by each target."""
    blocks = joined(loader)
    targets = blocks["shift_labels"] if "shift_labels" in blocks else blocks["labels"][:, 1:]
    inputs, is_target = blocks["input_ids"][:, : targets.shape[1]], targets != -100
    assert loader.stats.targets == is_target.sum()
    return Counter(zip(inputs[is_target].tolist(), targets[is_target].tolist(), strict=True))


@pytest.mark.parametrize(
    ("packing", "isolate", "shift"),
    [("concat", "positions", True), ("best-fit", "mask", True), ("none", None, False), ("none", "positions", False)],
)
def test_without_a_separator_every_document_ends_in_a_predicted_bos(starting, lists, packing, isolate, shift):
    rows = [*lists, [*range(300, 450)]] if shift else lists  # a document that is cut goes on, and does not stop there
    loader = loader_of(rows, starting, separator=False, packing=packing, isolate=isolate, objective=CausalLM(shift))
    assert predictions(loader) == Counter(pair for ids in rows for pair in pairwise([BOS, *ids, BOS]))


def test_an_answer_ends_in_a_predicted_bos_too(starting, small):
    rows = [{"prompt": "a", "completion": "\n"}] * 9
    prompt, answer = ids_of(small, ["a\n"])[0]
    found = predictions(loader_of(rows, starting, separator=False, processor=Completion()))
    assert found == {(prompt, answer): 9, (answer, BOS): 9}


def test_a_rows_own_start_token_stays_a_target(small, lists):
    blocks = joined(
        loader_of([[EOS, *ids] for ids in lists], small, separator=False, isolate="positions", extras="source_ids")
    )
    is_start = (blocks["input_ids"] == EOS) & (blocks["position_ids"] == 0) & (blocks["source_ids"] == 0)
    assert is_start.sum() == len(lists) and (blocks["labels"] == EOS)[:, 1:].equal(is_start[:, 1:])


@pytest.mark.parametrize("end", [[], [EOS]])
def test_a_leading_separator_is_not_doubled(small, lists, end):
    found = real_tokens(loader_of([[EOS, *ids, *end] for ids in lists], small, shuffle=False))
    assert found == [id for ids in lists for id in (*ids, EOS)]


def packed(documents, form):
    lengths, ids = list(map(len, documents)), [id for own in documents for id in own]
    positions = [at for length in lengths for at in range(length)]
    numbers = [number + 1 for number, length in enumerate(lengths) for _ in range(length)]
    return {
        "seq_lengths": {"input_ids": ids, "seq_lengths": lengths},
        "cu_seqlens, padded": {"input_ids": [*ids, 7, 7], "cu_seqlens": [0, *accumulate(lengths)]},
        "position_ids": {"input_ids": ids, "position_ids": positions},
        "position_ids, padded": {"input_ids": [*ids, 7, 7], "position_ids": [*positions, 0, 0]},
        "attention_mask": {"input_ids": [7, *ids], "attention_mask": [0, *numbers]},
    }[form]


def in_rows(documents):
    edges = [0, 1, *range(4, len(documents), 5), len(documents)]
    return [documents[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize(
    "form", ["seq_lengths", "cu_seqlens, padded", "position_ids", "position_ids, padded", "attention_mask"]
)
def test_a_packed_row_gives_the_blocks_of_its_documents(starting, lists, form):
    marked = [[*[[], [BOS], [EOS]][at % 3], *ids, *[EOS] * (at % 2)] for at, ids in enumerate(lists)]
    rows = [packed(own, form) for own in in_rows(marked)]
    blocks = joined(loader_of(rows, starting, shuffle=False, isolate="positions"))
    expected = [id for ids in lists for id in (BOS, *ids, EOS)]
    assert blocks["input_ids"].flatten()[: len(expected)].tolist() == expected
    assert (blocks["position_ids"] == 0)[:, 1:].equal((blocks["input_ids"] == BOS)[:, 1:])


@pytest.mark.parametrize("separator", [None, False])
def test_packed_examples_stay_whole_and_resume(starting, lists, separator):
    masks = [[at >= len(ids) // 2 for at in range(len(ids))] for ids in lists]
    rows = [
        packed(own, "seq_lengths") | {"completion_mask": [flag for mask in flags for flag in mask]}
        for own, flags in zip(in_rows(lists), in_rows(masks), strict=True)
    ]
    options = {"separator": separator, "isolate": "positions", "packing": "best-fit"}
    end = BOS if separator is False else EOS
    expected = Counter(pair for ids in lists for pair in pairwise([*ids[len(ids) // 2 - 1 :], end]))
    options["objective"] = CausalLM(shift=True)
    assert predictions(loader_of(rows, starting, **options)) == expected
    assert_resumes(lambda: loader_of(rows, starting, **options), every=3, following=2)

    head = list(islice(first := loader_of(rows, starting, **options), 3))
    second = loader_of(rows, starting, 96, allow_changes=True, **options)
    second.load_state_dict(through_json(first.state_dict()))
    labels = Counter(id for batch in [*head, *second] for id in batch["shift_labels"].flatten().tolist() if id > BOS)
    assert labels == Counter(id for ids in lists for id in ids[len(ids) // 2 :])


def test_lengths_that_do_not_fit_the_row_are_a_bad_row(small):
    for lengths in ([2, 9], [1, 1], [5, -1]):
        with pytest.raises(DataError, match="`seq_lengths` must cover the 4 tokens"):
            list(loader_of([{"input_ids": [5, 6, 7, 8], "seq_lengths": lengths}], small))


def test_a_ready_row_that_is_marked_as_not_to_be_learnt_is_left_out(small):
    rows = [{"input_ids": [5, 6], "loss": False}, {"input_ids": [7, 8], "label": False}]
    assert stream_of(rows.copy, small, processor=TokenIds()) == [7, 8, small.eos_token_id]
