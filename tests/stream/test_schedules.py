"""Changes that are planned in advance: weight schedules, limits on a source's epochs, and a growing batch."""

from dataclasses import replace
from itertools import islice

import pytest
import unique
from support import assert_resumes, digests, joined
from unique import loader, times, words_of

from streampack import Source, StateError, StreamPackError
from streampack.corpus.segments import OpenSegment


@pytest.fixture
def files(tmp_path):
    made = unique.Corpus(tmp_path)
    for name in "ab":
        made.fill(name, 4, 900)
    made.add("c/0.jsonl", 150)
    return made


@pytest.fixture
def mix(files):
    return lambda **weights: [Source(files.folder / name, name=name, weight=weight) for name, weight in weights.items()]


def share_of_second(batches):
    return (joined(batches)["source_ids"] == 1).float().mean().item()


@pytest.mark.parametrize("lanes", [1, 3])
def test_weights_switch_at_the_tokens_given(mix, lanes):
    sources = mix(a={0: 1, 6400: 1, 12_800: 0}, b={0: 0, 6400: 3, 12_800: 1})
    batches = list(islice(loader(sources, epochs=None, lanes=lanes, buffer_bytes=20_000, extras=["source_ids"]), 300))
    # A step has 64 tokens, and a window would last over 50 steps.
    assert share_of_second(batches[:100]) == 0
    assert share_of_second(batches[100:120]) == pytest.approx(0.75, abs=0.08)
    assert share_of_second(batches[100:200]) == pytest.approx(0.75, abs=0.03)
    assert share_of_second(batches[200:]) == 1


@pytest.mark.parametrize("lanes", [1, 3])
def test_many_steps_lose_and_repeat_nothing_and_open_no_file_again(files, mix, monkeypatch, lanes):
    def opened_by(sources):
        opened.clear()
        sources = [replace(source, open_files=16) for source in sources]  # by default it goes by the largest weight
        assert words_of(loader(sources, lanes=lanes)) == files.words("a", "b")
        return len(opened)

    opened, original = [], OpenSegment.__init__
    monkeypatch.setattr(OpenSegment, "__init__", lambda *arguments: opened.append(None) or original(*arguments))
    assert opened_by(mix(a={200 * step: 1 + step % 3 for step in range(30)}, b=1)) == opened_by(mix(a=1, b=1))


def test_a_schedule_resumes_anywhere_and_on_any_ranks(mix):
    sources = mix(a={0: 5, 900: 1, 2000: 0, 2500: 1}, b={0: 0.1, 1500: 4})
    assert_resumes(lambda: loader(sources, epochs=None, lanes=2), every=3, following=5, limit=60)
    ranks = [joined(islice(loader(sources, None, 2, epochs=None, lanes=2, rank=r, world_size=2), 60)) for r in range(2)]
    whole = joined(islice(loader(sources, epochs=None, lanes=2), 60))["input_ids"]
    assert all(whole[rank::2].equal(found["input_ids"]) for rank, found in enumerate(ranks))


def test_a_schedule_counts_tokens_through_a_longer_block_and_into_the_next_pass(files, mix):
    sources, options = mix(c=1, b={0: 0, 2000: 1}), {"epochs": None, "extras": ["source_ids"]}
    _, state = unique.begun(sources, 15, **options)  # 960 tokens
    batches = list(islice(loader(sources, state, block_size=32, allow_changes="block_size", **options), 30))
    assert share_of_second(batches[:8]) == 0 and share_of_second(batches[12:]) == pytest.approx(0.5, abs=0.06)

    passes = loader(mix(c=1, b={0: 1, 7000: 0}), extras=["source_ids"])
    first = list(passes)
    assert 7000 / 2 < 64 * len(first) < 7000 and words_of(first) == files.words("b", "c")
    resumed = loader(mix(c=1, b={0: 1, 7000: 0}), passes.state_dict(), extras=["source_ids"])
    assert 7000 < 64 * (len(first) + len(digests(resumed))) < 7400


def test_a_schedule_refuses_a_pass_whose_start_is_unknown(files, mix, caplog):
    jumped = loader(mix(a={0: 1, 99: 2}, b=1))
    jumped.set_epoch(3)
    with pytest.raises(StreamPackError, match="plain weights"):
        next(iter(jumped))
    plain = loader(mix(a=2, b=1), jumped.state_dict(), allow_changes="weights")
    anew = loader(
        mix(a={0: 1, 640: 0}, b={0: 0, 640: 1}), plain.state_dict(), allow_changes="weights", extras=["source_ids"]
    )
    assert words_of(plain) == files.words("a", "b")
    assert share_of_second(islice(anew, 10)) == 0 and "counts from the start of that pass" in caplog.text


def test_a_later_step_never_begins_early_in_silence(files, mix, caplog):
    sources = mix(c=1, a={0: 0, 10**9: 1})
    finite, batches = loader(sources, lanes=2, buffer_bytes=300), []
    with pytest.raises(StreamPackError, match=r"epochs=None.*allow_changes='epochs'"):
        batches.extend(finite)
    options = {"buffer_bytes": 300, "epochs": None, "allow_changes": "epochs"}
    assert (
        words_of([*batches, *islice(loader(sources, finite.state_dict(), **options), 50)]).keys()
        == files.words("c").keys()
    )
    capped = loader([replace(source, epochs=1) for source in sources], finite.state_dict(), **options)
    assert words_of([*batches, *capped]) == files.words("a", "c") and "begins now" in caplog.text


def test_a_pass_with_nothing_left_in_its_step_is_an_error(files):
    sources = [
        Source(files.folder / "a", weight={0: 1, 500: 0}),
        Source(files.folder / "c", weight={0: 0, 500: 1}, epochs=1),
    ]
    passes = loader(sources, epochs=None)
    assert words_of(passes) >= files.words("c")
    with pytest.raises(StreamPackError, match="would be empty"):
        next(iter(passes))


def test_a_cap_counts_a_pass_that_was_paused_and_each_added_file_by_itself(files):
    def sources(weight):
        return [
            Source(files.folder / "c", name="c", weight=weight, epochs=1),
            Source(files.folder / "a", name="a", weight=1),
        ]

    first, state = unique.begun(sources(9), 30)
    paused = loader(sources(0), state, allow_changes=True)
    assert first >= files.words("c") and digests(paused)
    files.add("c/late.jsonl", 60)
    back = loader(sources(1), paused.state_dict(), allow_changes=True)
    assert [words_of(back), words_of(back)] == [files.words("a", "c/late"), files.words("a")]


def test_another_schedule_is_a_change_of_weights(mix):
    _, state = unique.begun(mix(a={0: 1, 5000: 2}, b=1))
    loader(mix(a={0: 2.0, 5e3: 4}, b={0: 2, 70: 2}), state)
    with pytest.raises(StateError, match=r"were a \{0: 0.5, 5_000: 0.6667\}.*\['weights'\]"):
        loader(mix(a={0: 1, 6000: 2}, b=1), state)


@pytest.mark.parametrize(
    ("weight", "message"),
    [({5: 1}, "first must be 0"), ({0: 1, 2.5: 1}, "whole number"), ({0: -1}, "at least 0"), ({0: 1, 9: 0}, "From 9")],
)
def test_bad_schedules_are_refused(mix, weight, message):
    with pytest.raises(ValueError, match=message):
        unique.dataset(mix(a=weight))


def test_a_capped_source_stops_and_the_others_go_on(files):
    sources = [Source(files.folder / "a", weight=1), Source(files.folder / "c", weight=5, epochs=4, name="c")]
    endless = loader(sources, epochs=None, lanes=2)
    found = words_of(islice(endless, 250))
    assert found & times(files.words("c"), 99) == times(files.words("c"), 4) and endless.stats.sources["c"].passes == 4
    assert min(found[word] for word in files.words("a")) >= 1 and endless.stats.padding == 0


def test_a_cap_counts_over_passes_and_can_be_raised(files):
    def sources(epochs):
        return [Source(files.folder / "c", epochs=epochs)]

    passes = loader(sources(3), epochs=2)
    assert [words_of(passes), words_of(passes)] == [times(files.words("c"), 2), files.words("c")]
    with pytest.raises(StreamPackError, match="allow_changes='epochs'"):
        next(iter(passes))
    assert words_of(loader(sources(4), passes.state_dict(), epochs=2, allow_changes="epochs")) == files.words("c")
    assert words_of(loader(sources(3), epochs=None)) == times(files.words("c"), 3)


def test_a_batch_that_grows_keeps_the_order_on_any_ranks_and_through_a_resume(mix):
    def run(rank, steps, state=None):
        made, rows = loader(mix(a=1), state, epochs=None, lanes=2, rank=rank, world_size=2), []
        batches = iter(made)
        for step in steps:
            made.batch_size = 1 + step // 3
            rows += next(batches)["input_ids"].tolist()
        return rows, made.state_dict()

    heads, states = zip(*(run(rank, range(10)) for rank in range(2)), strict=True)
    whole = joined(islice(loader(mix(a=1), epochs=None, lanes=2), 40))["input_ids"].tolist()
    for rank in range(2):
        rows = heads[rank] + run(rank, range(10, 20), list(states))[0]
        assert len(rows) == 77 and rows == whole[rank::2][:77]
