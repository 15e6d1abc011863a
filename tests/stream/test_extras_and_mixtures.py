"""What the tokenizer knew, and mixing by tokens."""

import copy
from collections import Counter
from itertools import islice

import pytest
import torch
from support import (
    BERT,
    GPT2,
    ROBERTA,
    T5,
    assert_resumes,
    digests,
    documents,
    expected_counts,
    joined,
    pretrained,
    prose,
    real_tokens,
    write,
)

from streampack import DataError, Location, PackedDataset, PackedLoader, Source, StateError

EXTRAS = ["offsets", "word_ids", "special_tokens_mask", "document_ids", "source_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objective", "meaning"),
    [(GPT2, "clm", None), (ROBERTA, "clm", "parse"), (T5, "clm", "parse"), (BERT, "mlm", None)],
)
def test_extras_are_transformers_own_and_leave_the_tokens_alone(tmp_path, texts, name, objective, meaning):
    tokenizer, oracle = pretrained(name), copy.deepcopy(pretrained(name))
    oracle.split_special_tokens = meaning != "parse"
    rows = [*texts[:50], None, "é 中 ".join(prose()[:4500]), f"a {tokenizer.unk_token} b"]
    source = Source(path := write(tmp_path / "a.jsonl", rows), special_tokens=meaning)
    options = {"objective": objective, "shuffle": False, "buffer_bytes": 4000}
    dataset = PackedDataset(source, tokenizer, 100, extras=EXTRAS, **options)
    blocks = joined(PackedLoader(dataset, 64))
    assert all(values.dtype == torch.int64 for values in blocks.values())
    plain = joined(PackedLoader(PackedDataset(source, tokenizer, 100, **options), 64))
    assert not set(plain) & set(EXTRAS) and all(torch.equal(plain[key], blocks[key]) for key in plain)

    is_added = blocks["special_tokens_mask"].bool()
    assert (blocks["word_ids"][is_added] == -1).all() and (blocks["offsets"][is_added] == 0).all()
    located = []
    for document in blocks["document_ids"][~is_added].unique():
        located.append(location := dataset.locate(document))
        at = (blocks["document_ids"] == document) & ~is_added
        expected = oracle(rows[location.row], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        assert blocks["offsets"][at].tolist() == [list(span) for span in expected["offset_mapping"]]
        assert blocks["word_ids"][at].tolist() == expected.word_ids()
    assert located == [Location("source0", path, row, 0) for row, text in enumerate(rows) if text]


def test_offsets_in_a_long_text_file_count_from_the_pieces_start(tmp_path, gpt2):
    text = "é\n".join(prose())
    (tmp_path / "a.txt").write_bytes(text.encode())
    dataset = PackedDataset(tmp_path, gpt2, 512, shuffle=False, extras=EXTRAS)
    blocks = joined(PackedLoader(dataset, 64))
    is_text = blocks["special_tokens_mask"] == 0
    pieces, inverse = blocks["document_ids"][is_text].unique(return_inverse=True)
    starts = torch.tensor([dataset.locate(piece).start for piece in pieces])[inverse]
    expected = gpt2(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    assert len(pieces) > 2 and (blocks["offsets"][is_text] + starts[:, None]).tolist() == [list(s) for s in expected]


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    short, long = documents(9000, 1, lines=2), documents(900, 2, lines=75)
    return (
        write(folder / "short.jsonl", short),
        write(folder / "long.jsonl.gz", long),
        write(folder / "tiny.csv", ["中文"] * 99),
    )


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(7, 2, 1), (1, 1, 0.1)])
def test_shares_of_tokens_are_the_weights(unlike, gpt2, weights):
    sources = [Source(path, weight=weight) for path, weight in zip(unlike, weights, strict=True)]
    dataset = PackedDataset(sources, gpt2, epochs=None, extras=["source_ids"])
    loader = PackedLoader(dataset, 100)
    counts = sum(batch["source_ids"].flatten().bincount(minlength=3) for batch in islice(loader, 98))
    assert (counts / counts.sum()).tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.005)
    stats = loader.stats.sources
    assert stats["source2"].passes > stats["source0"].passes > 1
    assert stats["source0"].tokens / stats["source1"].tokens == pytest.approx(weights[0] / weights[1], rel=0.03)


@pytest.mark.parametrize("seed", range(2))
def test_shares_hold_although_some_documents_are_a_tenth_of_a_window(small, seed):
    short, long = documents(3000, 1, lines=2), documents(300, 2) + documents(6, 3, lines=600)
    sources = [Source(lambda: short, weight=1), Source(lambda: sorted(long, key=lambda text: text[-9:]), weight=1)]
    loader = PackedLoader(PackedDataset(sources, small, 64, epochs=None, buffer_bytes=400_000 + seed * 9000), 256)
    for _ in islice(loader, 60):
        first, second = (source.tokens for source in loader.progress().values())
        assert first / (first + second) == pytest.approx(0.5, abs=0.005)


def test_finished_source_drops_out(corpus, texts, small, caplog):
    few = documents(10, 5)
    sources = [Source(lambda: few, weight=5, name="few"), Source("absent", weight=0), Source(corpus, weight=1)]
    loader = PackedLoader(PackedDataset(sources, small, 64, epochs=2, buffer_bytes=9000, extras=["source_ids"]), 8)
    blocks = joined(loader)
    assert Counter(real_tokens([blocks])) == expected_counts(small, few + texts, epochs=2)
    assert blocks["source_ids"].unique().tolist() == [-1, 0, 2]
    assert {name: source.passes for name, source in loader.stats.sources.items()} == {
        "few": 2,
        "source1": 0,
        "source2": 2,
    }
    assert "few has finished" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [1, None])
def test_mixture_resumes_and_ignores_threads_and_engine(unlike, corpus, small, epochs):
    def make(weight=1, threads=1, **options):
        sources = [Source(corpus, weight=2), Source(unlike[2], weight=weight)]
        dataset = PackedDataset(sources, small, 64, epochs=epochs, buffer_bytes=100_000, lanes=2, **options)
        return PackedLoader(dataset, 32, threads=threads)

    assert_resumes(make, every=9, following=4, limit=90)
    assert digests(make(), 60) == digests(make(threads=2, engine="tokenizers"), 60)
    with pytest.raises(StateError, match="weight"):
        make(weight=3).load_state_dict(make().state_dict())


def test_empty_source_and_zero_weights_never_spin(corpus, small):
    with pytest.raises(DataError, match="holds no text"):
        next(iter(PackedDataset([Source(corpus, weight=1), Source(lambda: [" "], weight=1)], small, epochs=None)))
    with pytest.raises(ValueError, match="weight 0"):
        PackedDataset([Source(corpus, weight=0), Source(corpus, weight=0)], small)
