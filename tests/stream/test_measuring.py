"""A split measures every source, whatever the weights, and training never sees a copy of what it holds out."""

import random
from collections import Counter
from functools import cache
from itertools import islice

import datasets
import pytest
import torch.distributed as dist
import unique
from servers import Server
from support import assert_resumes, digests, documents, ids_of, put, real_tokens, tiny_model, write, write_files
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from unique import words_in, words_of

from streampack import Chat, Completion, DataError, PackedDataset, PackedLoader, Source, StateError, TokenIds, evaluate
from streampack.corpus import copies
from streampack.integrations.trainer import PackedTrainer
from streampack.runtime import cluster
from streampack.runtime.lookups import SharedLookups
from streampack.runtime.store import Store
from streampack.storage import sharing


@cache
def pages():
    """Each has one word that no other has, and some bytes that make a single unknown token."""
    rng = random.Random(0)
    return [f"w{5 + number} {rng.randbytes(rng.randint(20, 200)).hex()}" for number in range(4000)]


@cache
def tokenizer():
    """No larger than it must be, since each dataset goes through its vocabulary."""
    return unique._word_level(f"w{5 + number}" for number in range(len(pages())))


def dataset(source, block_size=16, **options):
    return PackedDataset(source, tokenizer(), block_size, **{"buffer_bytes": 100_000, **options})


def words(texts):
    return words_in(text.split()[0] for text in texts)


def all_words(dataset):
    return words_of(PackedLoader(dataset, 32, threads=1))


def without(counts, held):
    return Counter({word: count for word, count in counts.items() if word not in held})


def trainer(folder, model):
    return PackedTrainer(model, TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[]))


# The weights


def test_the_held_out_set_and_its_figures_do_not_depend_on_the_weights(tmp_path, small):
    paths = {name: write(tmp_path / f"{name}.jsonl", documents(40, seed, lines=1)) for seed, name in enumerate("abc")}
    model, found = tiny_model(small), []
    for weights, most in [((1, 1, 1), None), ((9, 0, 0), None), (({0: 0, 500: 5}, 0.01, 0), 1)]:
        sources = [
            Source(paths[name], name=name, weight=one, epochs=most) for name, one in zip("abc", weights, strict=True)
        ]
        whole = PackedDataset(sources, small, 64)
        _, validation = whole.split(validation=0.2)
        assert list(validation.by_source()) == list(whole.by_source()) == list("abc")
        logged = trainer(tmp_path, model).evaluate(whole)
        figures = evaluate(model, validation), evaluate(model, whole, 32)
        assert {name: logged[f"eval_{name}"] for name in figures[1]} == pytest.approx(figures[1], rel=1e-5)
        found.append((digests(PackedLoader(validation, 4)), figures))
    assert found[0] == found[1] == found[2] and {"loss", "a_loss", "b_loss", "c_bits_per_byte"} < set(found[0][1][0])


def test_a_source_with_no_weight_that_is_gone_has_to_leave_the_list(tmp_path):
    sources = [Source(write(tmp_path / f"{n}.jsonl", pages()[n : n + 300]), name=str(n), weight=1) for n in (0, 300)]
    digests(first := PackedLoader(dataset(sources).split(validation=0.1)[0], 4), 2)
    state = first.state_dict()
    (tmp_path / "300.jsonl").unlink()
    for side in dataset([sources[0], Source(sources[1].data, name="300", weight=0)]).split(validation=0.1):
        with pytest.raises(DataError, match=r"300 has the weight 0.*out of the list"):
            next(iter(side))
    train, _ = dataset(sources[0], allow_changes="sources").split(validation=0.1)
    train.load_state_dict(state)
    assert all_words(train)


def test_an_evaluation_with_nothing_to_measure_raises(tmp_path, small):
    rows = write(tmp_path / "a.jsonl", [{"prompt": "Why? " * 99, "completion": "So."}])
    empty, model = PackedDataset(rows, small, 16, processor=Completion(too_long="drop")), tiny_model(small)
    for measure in (lambda: evaluate(model, empty), lambda: trainer(tmp_path, model).evaluate(empty)):
        with pytest.raises(DataError, match="no token to predict"):
            measure()


# Small sources, and numbers of tokens


def small_source(folder, kind, name):
    if kind == "books":
        for number in range(5):
            put(folder / f"{name}-{number}.txt", "\n".join(pages()[number * 800 :][:800]))
        return Source(folder), pages()
    if kind == "notes":
        for number, text in enumerate(pages()[:80]):
            put(folder / f"{name}-{number}.txt", text)
        return Source(folder), pages()[:80]
    texts = pages()[: 2 + name if kind.startswith("few") else 300]
    if kind.endswith("rows"):
        return Source(texts.copy if name % 2 else datasets.Dataset.from_dict({"text": texts})), texts
    for number in range(files := 1 if kind.startswith("few") else 6):
        write(folder / f"{name}-{number}.{kind.removeprefix('few ')}", texts[number::files])
    return Source(folder), texts


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        *[("books", 0.02), ("notes", 0.002), ("jsonl.gz", 0.1), ("parquet", 0.1), ("csv", 1e-6), ("rows", 1e-6)],
        *[("few jsonl", 0.01), ("few jsonl.gz", 0.95), ("few parquet", 0.95), ("few rows", 0.95)],
    ],
)
def test_a_small_source_has_text_on_both_sides(tmp_path, kind, share):
    for name in range(2):  # a file's name decides its draw
        source, texts = small_source(tmp_path / str(name), kind, name)
        train, held = map(all_words, dataset(source, 256, buffer_bytes=1 << 20).split(validation=share))
        assert train and held and train + held == words(texts)
        assert share != 0.1 or 15 <= held.total() <= 50


@pytest.mark.parametrize("wanted", [8000, {"a": 3000, "b": 0.1, "c": 12_000}])
def test_a_number_of_tokens_for_each_source(tmp_path, small, wanted):
    own = {name: documents(500, seed, lines=2) for seed, name in enumerate("abc")}
    data = write_files(tmp_path / "a", own["a"], 3, "jsonl.gz"), write(tmp_path / "b.parquet", own["b"]), own["c"].copy
    sources = [Source(one, name=name, weight=weight) for one, name, weight in zip(data, own, (5, 1, 0), strict=True)]
    for name, held in PackedDataset(sources, small, 512).split(validation=wanted)[1].by_source().items():
        size = wanted[name] if isinstance(wanted, dict) else wanted
        size *= sum(map(len, ids_of(small, own[name]))) if size < 1 else 1
        assert len(real_tokens(PackedLoader(held, 8))) == pytest.approx(size, rel=0.15), name


def test_a_large_number_of_tokens_is_worked_out_from_a_sample(tmp_path, small, monkeypatch):
    monkeypatch.setattr("streampack.inspection.portions._TRIAL_BYTES", 20_000)
    monkeypatch.setattr("streampack.inspection.portions._TRIAL_TOKENS", 8000)
    _, held = PackedDataset(write_files(tmp_path, documents(1500, lines=3), 4), small, 512).split(validation=50_000)
    assert len(real_tokens(PackedLoader(held, 8))) == pytest.approx(50_000, rel=0.1)


def test_more_tokens_than_a_source_can_spare(tmp_path):
    sources = [Source(write(tmp_path / f"{n}.jsonl", pages()[n : 2 * n]), name=f"s{n}", weight=1) for n in (50, 900)]
    with pytest.raises(ValueError, match=r"s50 has only about 2\d\d tokens.*validation=\{'s50': 0.1"):
        dataset(sources).split(validation=400)
    with pytest.raises(ValueError, match="an entry for each"):
        dataset(sources).split(validation={"s50": 0.1})
    assert len(dataset(sources).split(validation={"s50": 0.1, "s900": 400})[1].by_source()) == 2


@pytest.mark.parametrize("validation", [1e-6, 400])
def test_a_run_keeps_its_held_out_rows_when_its_source_grows(tmp_path, validation):
    def split(size=validation):
        return dataset(tmp_path, allow_changes="files").split(validation=size)

    write(tmp_path / "b.jsonl", pages()[:600])
    train, held = split()
    first = all_words(held)
    seen = words_of(islice(loader := PackedLoader(train, 4), 9))
    write(tmp_path / "a.jsonl", pages()[600:3000])
    train, held = split()
    early = PackedLoader(held, 32)
    assert words_of(early) != first
    (resumed := PackedLoader(train, 32)).load_state_dict(loader.state_dict())
    assert words_of(early) == first and seen + words_of(resumed) + first == words(pages()[:3000])
    with pytest.raises(StateError, match="is the training side of validation=1_000"):
        split(1000)[0].load_state_dict(loader.state_dict())


def test_the_held_out_side_stays_at_the_commit_of_the_run(tmp_path):
    with Server(tmp_path) as hub:
        source, sides = Source.from_hub("org/data", storage_options={"endpoint": hub.url}), []
        for commit, rows in (("d" * 40, 400), ("e" * 40, 401)):
            write(tmp_path / commit / "train.jsonl", pages()[:rows])
            hub.commits.append(commit)
            sides.append(dataset(source, buffer_bytes=1 << 20).split(validation=0.1))
        (old, old_held), (new, new_held) = sides
        assert all_words(new_held) != all_words(old_held)
        new.load_state_dict(old.state_dict())
        assert all_words(new_held) == all_words(old_held)


def test_a_source_that_never_ends_holds_out_among_its_first_rows(monkeypatch):
    monkeypatch.setattr("streampack.inspection.portions._UNSIZED_ROWS", 1000)

    def endless():
        yield from pages()
        raise AssertionError("read too far")

    train, held = dataset(endless).split(validation=0.1)
    held, seen = all_words(held), words_of(islice(PackedLoader(train, 32), 14))
    assert held.total() == pytest.approx(100, abs=3) and seen.keys() | held.keys() >= set(range(5, 1300))


# Copies


def crawl(folder, weights=(1, 1, 0)):
    """A third of the pages come twice: in their own source, or in another with another format."""
    rng, texts = random.Random(1), pages()[:1500]
    again = rng.sample(texts, 500)
    own = {"a": texts[:700] + again[:200], "b": texts[700:1200] + again[200:400], "c": texts[1200:] + again[400:]}
    for (name, rows), suffix in zip(own.items(), ("jsonl", "jsonl.gz", "parquet"), strict=True):
        rng.shuffle(rows)
        if not (folder / name).exists():
            write(folder / name / f"0.{suffix}", rows[:90]), write(folder / name / f"1.{suffix}", rows[90:])
    sources = [Source(folder / name, name=name, weight=weight) for name, weight in zip(own, weights, strict=False)]
    return sources, {name: words(rows) for name, rows in own.items()}


def split_crawl(folder, weights=(1, 1, 0), **options):
    return dataset(crawl(folder, weights)[0], **{"buffer_bytes": 40_000, **options}).split(validation=0.15)


def test_copies_are_left_out_and_counted_on_every_rank_helper_and_worker(tmp_path):
    rows, (train, validation) = crawl(tmp_path)[1], split_crawl(tmp_path)
    held = {name: all_words(own) for name, own in validation.by_source().items()}
    left = rows["a"] + rows["b"] - held["a"] - held["b"]
    wanted = without(left, sum(held.values(), Counter()))
    assert held["c"].keys() & left and held["a"].keys() & rows["b"]
    ranks = [PackedLoader(split_crawl(tmp_path, rank=rank, world_size=3)[0], 8) for rank in range(3)]
    assert sum(map(words_of, ranks), Counter()) == wanted
    assert sum(loader.stats.held_out_copies for loader in ranks) == left.total() - wanted.total() > 50
    with PackedLoader(train, 8, processes=1) as helped:
        assert words_of(helped) == wanted and helped.stats.held_out_copies == left.total() - wanted.total()
    assert train.estimate(full=True).documents == wanted.total()
    assert all_words(train.by_source()["a"]) == without(rows["a"] - held["a"], sum(held.values(), Counter()))
    assert words_of(DataLoader(train, 8, num_workers=2, multiprocessing_context="fork")) == wanted


def test_a_run_without_copies_resumes_exactly(tmp_path):
    assert_resumes(lambda: PackedLoader(split_crawl(tmp_path, lanes=2)[0], 8), every=9, following=3)


@pytest.mark.parametrize(
    ("before", "after", "may_repeat"),
    [
        ((1, 1), (1, 1, 1), False),
        ((1, 1, 0), (1, 3, 1), False),
        ((1, 1, 1), (1, 1, 0), False),
        ((1, 1), (1, 1, 0), True),
    ],
)
def test_a_change_keeps_out_the_copies_of_the_new_sources_and_loses_nothing(tmp_path, before, after, may_repeat):
    rows = crawl(tmp_path)[1]
    seen = words_of(islice(first := PackedLoader(split_crawl(tmp_path, before, lanes=2)[0], 4), 9))
    train, validation = split_crawl(tmp_path, after, allow_changes=True)
    (second := PackedLoader(train, 32)).load_state_dict(first.state_dict())
    rest, held = words_of(second), all_words(validation)
    owed = without(sum((rows[name] for name, weight in zip(rows, after, strict=True) if weight), Counter()), held)
    assert not rest.keys() & held and not owed - seen - rest
    assert (without(seen + rest, held) - sum(rows.values(), Counter())).total() <= second.stats.repeated_tokens
    assert may_repeat or not second.stats.repeated_tokens


def with_a_random_ending(row, seed):
    return [(row["text"], True), (f" x{seed}", True)]


@pytest.mark.parametrize("kind", ["chat", "ids", "function", "book"])
def test_copies_of_any_kind_of_row(tmp_path, kind):
    texts = pages()[: 2000 if kind == "book" else 200]
    row, processor = {
        "chat": (
            lambda text: {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]},
            Chat(template=unique.CHAT_TEMPLATE),
        ),
        "ids": (lambda text: {"input_ids": [int(text.split()[0][1:]), 4]}, TokenIds()),
        "function": (lambda text: {"text": text}, with_a_random_ending),
        "book": (None, None),
    }[kind]
    for name in "ab":
        if row:
            write(tmp_path / f"{name}.jsonl", [{"id": name, **row(text)} for text in texts])
        else:
            put(tmp_path / f"{name}.txt", "\n".join(texts))
    train, held = map(
        all_words, dataset(Source(tmp_path, allow_copies=True), 256, processor=processor).split(validation=0.2)
    )
    assert 1 in held.values() and train == without(words(texts * 2), held)


@pytest.mark.parametrize("epochs", [1, None])
def test_a_source_of_nothing_but_copies_stops_the_run(tmp_path, epochs):
    sources = [Source(pages()[:90].copy, weight=1), Source((pages()[90:92] * 50).copy, weight=1)]
    with pytest.raises(DataError, match="each of its documents is a copy"):
        all_words(dataset(sources, epochs=epochs).split(validation=0.2)[0])


@pytest.mark.parametrize(("limit", "value"), [("MOST_DOCUMENTS", 100), ("MOST_BYTES", 25_000)])
def test_past_the_limit_a_new_run_is_refused_and_one_that_has_begun_goes_on(
    tmp_path, monkeypatch, caplog, limit, value
):
    state, held = split_crawl(tmp_path)[0].state_dict(), all_words(split_crawl(tmp_path)[1])
    monkeypatch.setattr(copies, limit, value)
    train, _ = split_crawl(tmp_path)
    with pytest.raises(ValueError, match="Pass a number of tokens"):
        next(iter(train))
    assert all_words(dataset(crawl(tmp_path)[0]).split(validation=101)[0])
    train.load_state_dict(state)
    loader = PackedLoader(train, 32)
    assert words_of(loader).keys() & held and loader.stats.held_out_copies and "the first so many" in caplog.text


def test_the_ranks_of_a_job_read_the_held_out_rows_once_between_them(tmp_path, monkeypatch):
    crawl(tmp_path)
    store, found = Store(dist.HashStore), []
    monkeypatch.setattr("streampack.dataset.share_lookups", lambda: None)
    monkeypatch.setattr(cluster, "share_lookups", lambda: None)
    with Server(tmp_path) as server:
        for rank in range(3):
            monkeypatch.setattr(sharing, "_share", SharedLookups(store))
            monkeypatch.setattr(cluster, "find_rank", lambda rank=rank: (rank, 3))
            whole = dataset([Source(f"{server.url}/{name}/", weight=1) for name in "abc"], buffer_bytes=1 << 20)
            before = len(server.requests)
            train, validation = whole.split(validation=300)
            assert bool(len(server.requests) - before) == (rank == 0)
            found.append((all_words(train), all_words(validation)))
    train, held = (sum(side, Counter()) for side in zip(*found, strict=True))
    assert train == without(sum(crawl(tmp_path)[1].values(), Counter()), held)
