"""Blocks of one row are kept apart in time, and are otherwise the blocks that a plain shuffle gives."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import assert_resumes, documents, expected_counts, ids_of, joined, real_tokens, write, write_files

from streampack import CausalLM, Chat, MaskedLM, PackedDataset, PackedLoader, Source
from streampack.blocks import spreading
from streampack.blocks.spec import StreamSpec
from streampack.blocks.windows import WindowBuilder
from streampack.errors import ChangedDataError

LONG = "\n".join(documents(150, seed=7))  # several windows


@pytest.fixture(scope="module")
def rows():
    short = documents(1500, lines=3)
    return [*short[:200], LONG, *short[200:]]


@pytest.fixture(autouse=True)
def small_windows_hold_short_rows_too(monkeypatch):
    """As windows of 32 KB do, on a quarter of the text."""
    monkeypatch.setattr(spreading, "_LEAST_BYTES", 16_000)


def loader_of(source, tokenizer, batch_size=8, **options):
    options = {"buffer_bytes": 9000, "extras": ["document_ids"]} | options
    return PackedLoader(PackedDataset(source, tokenizer, 64, **options), batch_size)


def blocks_of(loader):
    fields = joined(loader)
    rows = zip(*(values.flatten(1).tolist() for values in fields.values()), strict=True)
    return Counter(tuple(map(tuple, row)) for row in rows)


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_a_row_of_several_windows_is_a_small_part_of_every_stretch(tmp_path, rows, small, packing, caplog):
    batches = list(loader_of(write(tmp_path / "a.jsonl.gz", rows), small, packing=packing))
    assert Counter(real_tokens(batches)) == expected_counts(small, rows)
    ids = joined(batches)["document_ids"][:, 0].numpy()
    is_long = ids == Counter(ids.tolist()).most_common(1)[0][0]
    assert is_long.sum() > 200
    assert max(stretch.mean() for stretch in np.array_split(is_long, len(ids) // 100)) < 2 * is_long.mean()
    assert "from this one row" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"isolate": "positions", "objective": CausalLM(shift=True)},
        {"packing": "best-fit", "objective": CausalLM(shift=True), "bos": True, "separator": False},
        {"packing": "none", "extras": ["offsets", "word_ids", "document_ids", "special_tokens_mask"]},
    ],
    ids=["concat", "best-fit", "none"],
)
def test_only_the_order_differs_from_a_plain_shuffle(tmp_path, rows, small, options, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows[:500])
    spread = blocks_of(loader_of(path, small, **options))
    monkeypatch.setattr(StreamSpec, "spreads", False)
    assert spread == blocks_of(loader_of(path, small, **options))


def test_a_windows_blocks_give_every_step_its_share_of_each_source(small):
    sources = [Source(lambda seed=seed: documents(900, seed), weight=weight) for seed, weight in enumerate([3, 1])]
    loader = loader_of(sources, small, 16, packing="none", buffer_bytes=300_000, extras=["source_ids"])
    counts = [int(batch["source_ids"][:, 0].sum()) for batch in islice(loader, 60)]
    assert np.std(counts) < 0.8  # at random it would be 1.7


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst"])
def test_a_resume_is_exact_while_blocks_are_held(tmp_path, rows, small, suffix):
    turns = ["user", "assistant"]
    chats = [{"messages": [{"role": role, "content": text[:60]} for role in turns]} for text in rows[300:600]]
    chat = Chat(template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", too_long="truncate")
    sources = [
        Source(write_files(tmp_path / "text", rows[100:400], 3, suffix), weight=4),
        Source(write(tmp_path / "chat.jsonl", chats), processor=chat, weight=1),
    ]
    assert_resumes(lambda: loader_of(sources, small, 32, objective=CausalLM(shift=True), lanes=2), every=4, following=2)


def test_masks_of_held_blocks_resume_exactly(rows, bert):
    options = {"objective": MaskedLM(whole_word=True), "extras": ["word_ids"]}
    assert_resumes(lambda: loader_of(lambda: rows[150:400], bert, 32, **options), every=3, following=2)


@pytest.mark.parametrize("change", [{"block_size": 48}, {"weights": {"a": 1, "b": 5}}])
def test_a_change_gives_the_held_blocks_back(tmp_path, rows, small, change):
    parts = {"a": rows[190:500], "b": rows[500:700]}
    sources = [Source(write(tmp_path / f"{name}.jsonl.gz", part), name=name, weight=1) for name, part in parts.items()]
    loader = loader_of(sources, small)
    batches = list(islice(loader, 25))
    loader.change(**change)
    assert Counter(real_tokens([*batches, *loader])) == expected_counts(small, rows[190:700])
    assert not loader.stats.repeated_tokens


def test_a_long_row_does_not_cost_its_source_its_share(small):
    books = ["\n".join(documents(8, seed)) for seed in range(60)]
    sources = [Source(lambda: books, weight=1), Source(lambda: documents(2000, 99, lines=1), weight=1)]
    loader = loader_of(sources, small, 256, epochs=None, buffer_bytes=100_000, extras=["source_ids"])
    shares = [float(batch["source_ids"].float().mean()) for batch in islice(loader, 8)]
    assert shares == pytest.approx([0.5] * 8, abs=0.03)


def test_the_held_tokens_are_bounded(small, monkeypatch):
    books, held, build = ["\n".join(documents(8, seed)) for seed in range(100)], [], WindowBuilder.build

    def watched(builder):
        held.append(sum(len(row.starts) for row in builder._carried.held.rows) * 64)
        return build(builder)

    monkeypatch.setattr(WindowBuilder, "build", watched)
    list(loader_of(lambda: books, small, 64))
    assert 9000 / 2 < max(held) <= 9000 + max(map(len, ids_of(small, books)))


def test_a_held_row_that_was_edited_is_noticed(rows, small):
    edited = list(rows)
    loader = loader_of(lambda: edited, small)
    list(islice(loader, 150))
    state = loader.state_dict()
    loader.close()
    edited[200] = LONG[::-1]
    with pytest.raises(ChangedDataError):
        (resumed := loader_of(lambda: edited, small)).load_state_dict(state)
        list(islice(resumed, 30))


def test_a_resume_in_plain_files_tokenizes_one_window(tmp_path, small, monkeypatch):
    path = write(tmp_path / "a.jsonl", [text[:150] for text in documents(3000)])
    list(islice(loader := loader_of(path, small), 40))
    state, windows, read = loader.state_dict(), [], WindowBuilder._read
    loader.close()
    monkeypatch.setattr(WindowBuilder, "_read", lambda self, number: windows.append(number) or read(self, number))
    (resumed := loader_of(path, small)).load_state_dict(state)
    next(resumed)
    assert min(windows) == loader._position.position_now().bookmarks[-1].window > 2
