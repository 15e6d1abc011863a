"""`balance`, against sizes that the tokenizer itself counts."""

import json
import pickle
from dataclasses import replace

import pytest
from servers import Server
from support import digests, documents, expected_stream, through_json, write, write_files

from streampack import Chat, PackedDataset, PackedLoader, Source, StateError, balance
from streampack.inspection import survey
from streampack.recipes import weights as module

COUNTS = {"en": 400, "de": 90, "sw": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    for seed, (name, count) in enumerate(COUNTS.items()):
        write_files(folder / name, documents(count, seed), 3)
    return folder


@pytest.fixture(scope="module")
def sizes(small):
    return [len(expected_stream(small, documents(count, seed))) for seed, count in enumerate(COUNTS.values())]


def sources_in(folder):
    return [Source(folder / name, name=name) for name in COUNTS]


def weights_of(sources):
    return [source.weight for source in sources]


def shares(amounts, total=1):
    return pytest.approx([total * amount / sum(amounts) for amount in amounts], rel=1e-5)


def loader_of(sources, tokenizer, **options):
    return PackedLoader(PackedDataset(sources, tokenizer, 64, **{"buffer_bytes": 8000, "epochs": None} | options), 8)


@pytest.mark.parametrize("alpha", [None, 0, 0.7, 1])
def test_weights_are_the_tokens_to_a_power(folder, sizes, small, alpha):
    found = balance(sources_in(folder), small, alpha=alpha)
    assert weights_of(found) == shares([size ** (0.3 if alpha is None else alpha) for size in sizes])
    assert [replace(source, weight=None) for source in found] == sources_in(folder)


@pytest.mark.parametrize("part", [0.01, 0.2, 0.6, 1])
def test_unimax_is_as_even_as_the_epochs_allow(folder, sizes, small, part):
    tokens, low, high = part * 2 * sum(sizes), 0, 2 * sum(sizes)
    for _ in range(60):  # the level to which every source is filled
        level = (low + high) / 2
        low, high = (level, high) if sum(min(level, 2 * size) for size in sizes) < tokens else (low, level)
    found = balance(sources_in(folder), small, tokens=tokens, max_epochs=2)
    assert weights_of(found) == shares([min(level, 2 * size) for size in sizes])


def test_a_unimax_run_reads_the_small_sources_as_often_as_it_may(folder, sizes, small):
    loader = loader_of(balance(sources_in(folder), small, tokens=sum(sizes), max_epochs=1.5), small)
    digests(loader, sum(sizes) // 512)
    assert loader.progress()["de"].tokens == pytest.approx(1.5 * sizes[1], rel=0.05)
    assert loader.progress()["sw"].tokens == pytest.approx(1.5 * sizes[2], rel=0.15)


def test_a_sources_own_epochs_a_pause_and_a_total(folder, sizes, small):
    en, de, sw = sources_in(folder)
    found = balance(
        [en, replace(de, weight=0), replace(sw, epochs=1)], small, tokens=sizes[0], max_epochs=4, weight=0.2
    )
    assert weights_of(found) == shares([sizes[0] - sizes[2], 0, sizes[2]], 0.2)


def test_the_column_the_processor_and_a_tokenizer_with_no_eos(tmp_path, small, bert):
    texts = documents(30)
    one = Source(write(tmp_path / "a.jsonl", [{"body": text} for text in texts]))
    two = Source(write(tmp_path / "b.jsonl", [{"body": text} for text in texts[:9]]))
    expected = [len(expected_stream(small, part)) for part in (texts, texts[:9])]
    assert weights_of(balance([one, two], small, alpha=1, text="body")) == shares(expected)
    expected = [sum(len(bert(text)["input_ids"]) for text in part) for part in (texts, texts[:9])]
    assert weights_of(balance([one, two], bert, alpha=1, text="body")) == pytest.approx(
        shares(expected).expected, rel=0.01
    )
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    chats = [Source(write(tmp_path / f"{count}.jsonl", [{"messages": turns}] * count)) for count in (30, 10)]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    assert weights_of(balance(chats, small, alpha=1, processor=Chat(template=template))) == shares([3, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 3.33}, "pass 1 / T"),
        ({"tokens": 1e4}, "both tokens= and max_epochs="),
        ({"alpha": 0.3, "tokens": 1e4, "max_epochs": 1}, "or both"),
        ({"tokens": 1e4, "max_epochs": 0}, "max_epochs must be"),
        ({"tokens": 1e9, "max_epochs": 4}, "less than 1,000,000,000. Raise max_epochs="),
    ],
)
def test_wrong_arguments(folder, small, options, message):
    with pytest.raises(ValueError, match=message):
        balance(sources_in(folder), small, **options)


def test_wrong_sources(folder, small):
    with pytest.raises(TypeError, match="list of Source"):
        balance([str(folder)], small)
    with pytest.raises(ValueError, match="schedule"):
        balance([Source(folder, weight={0: 1, 100: 2})], small)


def test_a_sample_gives_the_same_weights_wherever_the_files_lie(tmp_path, small, monkeypatch):
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    found = []
    for place in ("here", "some/where else"):
        folders = [write_files(tmp_path / place / name, documents(count), 2) for name, count in COUNTS.items()]
        found.append(weights_of(balance(map(Source, folders), small)))
    with Server(tmp_path / "here") as server:
        urls = [f"{server.url}/{name}/part-{{000..001}}.jsonl" for name in COUNTS]
        assert found[0] == found[1] == weights_of(balance(map(Source, urls), small))
    exact = weights_of(balance(map(Source, folders), small, full=True))
    assert exact != found[0] == pytest.approx(exact, rel=0.02)


def test_one_rank_reads_for_all(folder, small, become_rank, monkeypatch):
    monkeypatch.setattr(module, "share_lookups", lambda: None)
    become_rank()
    first = balance(sources_in(folder), small)
    become_rank()
    monkeypatch.setattr(module, "estimate", None)
    assert balance(sources_in(folder), small) == first


def test_a_run_keeps_its_weights_when_the_estimates_move(folder, small, monkeypatch):
    def make(**options):
        sources = pickle.loads(pickle.dumps(balance(sources_in(folder)[1:], small, weight=0.5)))
        return loader_of([*sources, Source(lambda: documents(20, 9), weight=0.5)], small, epochs=1, **options)

    whole, loader = make(), make()
    expected, found = digests(whole) + digests(whole, 10), digests(loader, 5)
    for job, counts in enumerate([[None, 5], [5]]):  # as with other releases, and into the next pass
        monkeypatch.setattr(module, "_sizes", lambda request, full, job=job: [1000, 2000 + 5000 * job])
        state, loader = through_json(loader.state_dict()), make(allow_changes=bool(job))
        loader.load_state_dict(state)
        found += [digest for count in counts for digest in digests(loader, count)]
    assert found == expected


def test_a_live_change_outlasts_a_restart_with_other_estimates(folder, small, monkeypatch):
    digests(loader := loader_of(balance(sources_in(folder), small), small), 5)
    loader.change(weights={"sw": 0.9})
    state, expected = through_json(loader.state_dict()), digests(loader, 20)
    monkeypatch.setattr(module, "_sizes", lambda request, full: [1, 2, 3])
    (resumed := loader_of(balance(sources_in(folder), small), small)).load_state_dict(state)
    assert digests(resumed, 20) == expected


def test_a_run_keeps_its_weights_when_the_hub_has_a_new_commit(tmp_path, small):
    def make():
        hub = Source.from_hub("org/data", storage_options={"endpoint": server.url})
        return balance([hub, Source(local)], small)

    local = write(tmp_path / "local.jsonl", documents(50, 1))
    with Server(tmp_path) as server:
        server.commits = ["a" * 40]
        write(tmp_path / ("a" * 40) / "a.jsonl", documents(60))
        digests(loader := loader_of(before := make(), small), 9)
        state, expected = through_json(loader.state_dict()), digests(loader, 40)
        server.commits.append("b" * 40)
        write(tmp_path / ("b" * 40) / "a.jsonl", documents(200))
        (resumed := loader_of(after := make(), small)).load_state_dict(state)
        assert weights_of(before) != weights_of(after) and digests(resumed, 40) == expected


def test_other_arguments_or_files_are_a_change_of_weights(tmp_path, small):
    def resumed(alpha=1, **options):
        loader = loader_of(balance(sources, small, alpha=alpha), small, **options)
        loader.load_state_dict(state)
        return json.dumps(loader.state_dict()["sources"])

    sources = [Source(write_files(tmp_path / name, documents(40, seed), 2)) for seed, name in enumerate("ab")]
    digests(loader := loader_of(balance(sources, small, alpha=1), small), 9)
    state = loader.state_dict()
    before = resumed()
    with pytest.raises(StateError, match=r"allow_changes=\['weights'\]"):
        resumed(alpha=0.5)
    assert resumed(alpha=0.5, allow_changes="weights") != before
    write(tmp_path / "a" / "more.jsonl", documents(40, 7))
    with pytest.raises(StateError, match=r"allow_changes=\['weights', 'files'\]"):
        resumed(allow_changes="files")
    assert resumed(allow_changes=["weights", "files"]) != before
