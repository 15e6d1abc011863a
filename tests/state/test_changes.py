"""Changing a run at a resume: each kind of change by itself, and what is refused."""

import json
import re
import shutil
import statistics
from collections import Counter
from dataclasses import replace
from itertools import islice

import datasets
import pytest
import torch.distributed.checkpoint as dcp
import unique
from released import golden_cases
from servers import Server
from support import digests, joined, through_json
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from unique import begun, loader, times, words_of

from streampack import CausalLM, FillInMiddle, MaskedLM, PackedDataset, PackedLoader, SentencePairs, Source, StateError
from streampack.blocks.windows import WindowBuilder

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:torch.distributed is")


@pytest.fixture
def files(tmp_path):
    made = unique.Corpus(tmp_path / "data")
    for name in "abc":
        made.fill(name, 4, 600)
    return made


@pytest.fixture
def mix(files):
    return lambda **weights: [Source(files.folder / name, name=name, weight=weight) for name, weight in weights.items()]


CHANGES = {
    "weights": ({"a": 1, "b": 5}, {}, r"the weights \(were a 0.5, b 0.5; are a 0.1667, b 0.8333\)"),
    "sources": ({"a": 1, "b": 1, "c": 1}, {}, "the source c was added"),
    "block_size": ({"a": 1, "b": 1}, {"block_size": 40}, r"block_size \(was 16, is 40\)"),
    "packing": ({"a": 1, "b": 1}, {"packing": "best-fit"}, "packing"),
    "epochs": ({"a": 1, "b": 1}, {"epochs": 3}, r"epochs \(was 1, is 3\)"),
    "objective": ({"a": 1, "b": 1}, {"objective": MaskedLM(0.4, whole_word=True)}, "probability"),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_refused_and_the_remedy_then_loses_and_repeats_nothing(files, mix, caplog, kind):
    weights, options, named = CHANGES[kind]
    before, state = begun(mix(a=1, b=1), objective="mlm", lanes=2)
    options = {"objective": "mlm", **options}
    with pytest.raises(StateError, match=named):
        loader(mix(**weights), state, allow_changes=[other for other in CHANGES if other != kind], **options)
    with pytest.raises(StateError, match=named) as refusal:
        loader(mix(**weights), state, **options)
    offered = json.loads(re.search(r"allow_changes=(\[.*?\])", str(refusal.value))[1].replace("'", '"'))
    changed = loader(mix(**weights), state, allow_changes=offered, **options)
    assert offered == [kind] and re.search(f"the run changes after 80 blocks of pass 0: .*{named}", caplog.text)
    assert before + words_of(changed) == times(files.words(*weights), options.get("epochs", 1))
    assert changed.stats.repeated_tokens == 0


@pytest.mark.parametrize("change", [{"seed": 1}, {"buffer_bytes": 900}, {"shuffle": False}, {"objective": "mlm"}])
def test_some_settings_never_change(mix, change):
    with pytest.raises(StateError, match=f"{next(iter(change))}.*cannot change"):
        loader(mix(a=1), begun(mix(a=1))[1], allow_changes=True, **change)


def test_another_tokenizer_and_other_rows_never_fit(files, mix, small):
    with pytest.raises(StateError, match="the tokenizer"):
        PackedDataset(mix(a=1), small, 16, buffer_bytes=1500, allow_changes=True).load_state_dict(begun(mix(a=1))[1])
    rows = files.documents(2000)
    old, new = (datasets.Dataset.from_dict({"text": texts}) for texts in (rows[:-9], rows))
    before, state = begun([Source(old, name="old")])
    with pytest.raises(StateError, match="add others as a new Source"):
        loader([Source(new, name="old")], state, allow_changes=True)
    sources = [Source(old, name="old", weight=1), Source(lambda: rows[-9:], name="new", weight=1)]
    assert before + words_of(loader(sources, state, allow_changes=True)) == unique.words_in(rows)
    with pytest.raises(ValueError, match="'block_size'"):
        unique.dataset(mix(a=1), allow_changes=["length"])


@pytest.mark.parametrize("objective", ["clm", "mlm-nsp"])
def test_order_names_and_folders_are_no_change(files, mix, tmp_path, objective):
    options = {"objective": objective, "extras": ["source_ids"]}
    original = loader(mix(a=1, b=2, c=3), **options)
    digests(original, 20)
    state, moved = original.state_dict(), shutil.copytree(files.folder, tmp_path / "moved")
    expected = joined(islice(original, 30))
    nameless = [Source(files.folder / name, weight=weight) for name, weight in (("c", 3), ("b", 2), ("a", 1))]
    elsewhere = [Source(moved / name, name=name, weight=weight) for name, weight in (("c", 6), ("b", 4), ("a", 2))]
    for sources in (mix(c=3, b=2, a=1), nameless, elsewhere):
        found = joined(islice(loader(sources, state, **options), 30))
        assert found["input_ids"].equal(expected["input_ids"])
        assert found["source_ids"].equal((2 - expected["source_ids"]).where(expected["source_ids"] >= 0, -1))


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("shuffle", [True, False])
def test_new_weights_hold_from_the_next_batches_on(files, mix, lanes, shuffle):
    """A window lasts over 100 steps here, so none of this may wait for the old one to end."""
    options = {"epochs": None, "buffer_bytes": 40_000, "lanes": lanes, "shuffle": shuffle, "extras": ["source_ids"]}
    changed = loader(mix(a=1, b=3, c=4), begun(mix(a=9, b=1), 3, **options)[1], allow_changes=True, **options)
    counts = joined(islice(changed, 40))["source_ids"].flatten().bincount()
    assert (counts / counts.sum()).tolist() == pytest.approx([1 / 8, 3 / 8, 4 / 8], abs=0.06)


def test_the_text_that_was_read_ahead_is_the_next_that_its_source_gives(mix):
    options = {"shuffle": False, "buffer_bytes": 6000}
    whole = joined(loader(mix(a=1), **options))["input_ids"].flatten()
    first = loader(mix(a=1), **options)
    start = joined(islice(first, 3))["input_ids"].flatten()
    rest = joined(loader(mix(a=1, b=5), first.state_dict(), allow_changes=True, extras=["source_ids"], **options))
    assert [*start.tolist(), *rest["input_ids"][rest["source_ids"] == 0].tolist()] == whole[whole != 0].tolist()


def test_rows_that_come_back_are_counted_once(files, mix):
    first = loader(mix(a=1, b=1))
    digests(first, 5)
    second = loader(mix(a=1, b=4), first.state_dict(), allow_changes=True)
    last = joined(second)["labels"]
    texts = [text for name, texts in files.texts.items() if name[0] in "ab" for text in texts]
    assert first.stats.documents + second.stats.documents == len(texts)
    assert first.stats.bytes + second.stats.bytes == sum(map(len, texts))
    assert sum(one.tokens for one in second.progress().values()) == 5 * 64 + (last != -100).sum()


def test_a_new_processor_acts_at_once_and_a_row_that_was_begun_keeps_its_tokens(files):
    def source(rate):
        return Source(files.folder / "a", processor=FillInMiddle(rate=rate, sentinels=["<pad>", "<mask>", "<unk>"]))

    options = {"buffer_bytes": 40_000, "extras": ["document_ids"]}
    first = loader(source(0), **options)
    before = list(islice(first, 3))
    after = list(loader(source(1), first.state_dict(), allow_changes="objective", **options))
    marked = {id for batch in after for id in batch["document_ids"][batch["input_ids"] == 3].tolist()}
    begun_before, later = (set(joined(each)["document_ids"].flatten().tolist()) - {-1} for each in (before, after))
    assert begun_before & later and marked == later - begun_before


@pytest.mark.parametrize("without", [{"a": 0, "b": 1}, {"b": 1}], ids=["paused", "removed"])
def test_a_source_that_leaves_gives_nothing_and_comes_back_where_it_stopped(files, mix, without):
    first, state = begun(mix(a=1, b=1), lanes=2)
    second, state = begun(mix(**without), 25, state=state, allow_changes="sources")
    assert second.keys() <= files.words("b").keys()
    third = words_of(loader(mix(b=1, a=1), state, allow_changes=["sources", "block_size"], block_size=24))
    assert first + second + third == files.words("a", "b")


def test_removing_the_first_of_sources_without_names(files):
    a, b = (Source(files.folder / name, weight=1) for name in "ab")
    before, state = begun([a, b])
    after = words_of(loader([b], state, allow_changes="sources"))
    assert after == files.words("b") - before


def test_a_source_that_gets_a_name_and_other_files_is_recognised(files):
    before, state = begun(files.folder / "a")
    files.add("a/late.jsonl")
    after = words_of(loader(Source(files.folder / "a", name="web", exclude="0.*"), state, allow_changes="files"))
    assert after == files.words("a") - files.words("a/0") - before


@pytest.mark.parametrize("how", ["carved out", "merged"])
def test_files_cannot_move_to_another_source_in_one_step(files, mix, how):
    before, state = begun(mix(a=1, b=1), 40)
    rest = [Source(files.folder / "a", name="a", weight=1, exclude="0.*"), *mix(b=1)]
    moved = [*rest, Source(files.folder / "a" / "0.jsonl", name="new", weight=1)]
    if how == "merged":
        rest, moved = mix(a=1), [Source([files.folder / "a", files.folder / "b"], name="a")]
    with pytest.raises(StateError, match=r"now has .*0\.jsonl.*remove them at one resume"):
        loader(moved, state, allow_changes=True)
    changed = loader(moved, loader(rest, state, allow_changes=True).state_dict(), allow_changes=True)
    found = before + words_of(changed)
    assert found.keys() == files.words("a", "b").keys()
    assert 0 < (found - files.words()).total() <= changed.stats.repeated_tokens


def test_two_columns_of_one_file_are_two_sources(files, tmp_path):
    en, de = files.documents(1400)[:60], files.documents(1400)[:60]
    (tmp_path / "both.jsonl").write_text(
        "".join(json.dumps({"en": a, "de": b}) + "\n" for a, b in zip(en, de, strict=True))
    )
    english, german = (Source(tmp_path / "both.jsonl", text=column, weight=1) for column in ("en", "de"))
    before, state = begun([english, german], 8)
    assert before + words_of(loader([german, english], state)) == unique.words_in(en + de)
    _, state = begun([replace(english, name="en")], 4)
    assert words_of(loader([replace(german, name="de")], state, allow_changes="sources")) == unique.words_in(de)


def test_a_dataset_with_other_shards_or_one_more_row_is_refused(files):
    table = datasets.Dataset.from_dict({"text": files.documents(2000)})
    with pytest.raises(StateError, match=r"4 shard.*2 shard"):
        loader(table.to_iterable_dataset(2), begun(table.to_iterable_dataset(4))[1], allow_changes=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_in_an_endless_run_an_added_file_gets_the_share_of_its_size(files, shuffle):
    options = {"epochs": None, "shuffle": shuffle}
    _, state = begun(files.folder / "a" / "0.jsonl", 200, **options)
    both = [files.folder / "a" / "0.jsonl", files.add("a/late.jsonl", 300)]
    found = words_of(islice(loader(both, state, allow_changes=True, **options), 150))
    assert found.keys() == files.words("a/0", "a/late").keys() and max(found.values()) - min(found.values()) <= 2


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_replaced_file_begins_in_the_epoch_that_is_under_way(files, lanes):
    options = {"epochs": 4, "lanes": lanes}
    before, state = begun(files.folder / "a", len(digests(loader(files.folder / "a", **options))) * 9 // 10, **options)
    unique.write(files.folder / "a" / "0.jsonl", [*files.texts["a/0.jsonl"], ""])
    changed = loader(files.folder / "a", state, allow_changes="files", **options)
    found, expected = before + words_of(changed), times(files.words("a"), 4)
    assert found >= expected and (found - expected).total() <= changed.stats.repeated_tokens
    assert max(found.values()) <= 5


@pytest.mark.parametrize("unread", ["rows that were given back", "an added file"])
def test_a_replaced_file_loses_no_epoch_while_the_rest_of_its_source_is_further(files, mix, unread):
    options, name = {"epochs": 4, "allow_changes": True}, "small/0.jsonl"
    files.add(name, 150)
    if unread == "an added file":
        before, state = begun(mix(small=1), 9, **options)
        files.add(name := "small/late.jsonl", 150)
        between, state = begun(mix(small=1), 0, state=state, **options)
    else:
        before, state = begun(mix(small=3, b=1), 1, **options)
        between, state = begun(mix(small=0, b=1), 1, state=state, **options)
    unique.write(files.folder / name, [*files.texts[name], ""])
    changed = loader(mix(small=1), state, **options)
    found, expected = before + between + words_of(changed), times(files.words("small"), 4)
    assert found >= expected
    assert (found - expected - files.words("b")).total() <= changed.stats.repeated_tokens


def test_a_file_that_is_replaced_after_its_source_has_finished_is_still_read(files, mix):
    before, state = begun(mix(a=99, b=1), 95)
    assert before >= files.words("a")
    unique.write(files.folder / "a" / "0.jsonl", more := files.documents(50))
    assert words_of(loader(mix(a=99, b=1), state, allow_changes="files")) >= unique.words_in(more)


def test_a_renamed_file_is_pointed_out(files, caplog):
    _, state = begun(files.folder / "a")
    (files.folder / "a" / "0.jsonl").rename(files.folder / "a" / "mended.jsonl")
    assert words_of(loader(files.folder / "a", state, allow_changes="files")) >= files.words("a/0")
    assert "only renamed: mended.jsonl" in caplog.text


def test_a_listed_file_that_is_excluded_need_not_be_there(files):
    paths = sorted((files.folder / "a").iterdir())
    before, state = begun(paths)
    paths[0].unlink()
    after = words_of(loader(Source(paths, exclude=paths[0].name), state, allow_changes="files"))
    assert not files.words("a") - files.words("a/0") - before - after


def test_files_are_named_added_and_excluded(files, caplog):
    before, state = begun(files.folder / "a", lanes=3)
    files.add("a/more/0.jsonl"), files.add("a/00.jsonl.zst")
    source = Source(files.folder / "a", exclude=["2.*"])
    with pytest.raises(StateError, match=r"added 00.jsonl.zst, more/0.jsonl; removed 2.parquet.*\['files'\]"):
        loader(source, state)
    after = words_of(loader(source, state, allow_changes="files"))
    assert after == files.words("a") - files.words("a/2") - before and "twice" not in caplog.text


def test_files_are_known_again_when_their_shared_folder_changes(files):
    pattern = str(files.folder / "x" / "*" / "*.jsonl")
    files.add("x/one/0.jsonl", 900), files.add("x/one/1.jsonl", 900)
    first, state = begun(pattern, 8)
    files.add("x/two/0.jsonl", 900), files.add("x/two/1.jsonl", 900)
    second, state = begun(pattern, 8, state=state, allow_changes="files")
    third, state = begun(Source(pattern, exclude="one"), 15, state=state, allow_changes="files")
    shutil.rmtree(files.folder / "x" / "one")
    moved = (files.folder / "x").rename(files.folder / "y")
    rest = words_of(loader(str(moved / "*" / "*.jsonl"), state))
    assert (first + second).total() == len(first + second) and third + rest == files.words("x/two") - second


def test_added_files_are_spread_over_the_rest_of_the_run(files):
    _, state = begun(files.folder / "a", 10)
    files.add("a/late.jsonl.gz", 1500)
    batches, late = list(loader(files.folder / "a", state, allow_changes="files"))[8:], files.words("a/late")
    thirds = [words_of(batches[len(batches) * at // 3 : len(batches) * (at + 1) // 3]) for at in range(3)]
    shares = [(third & late).total() / third.total() for third in thirds]
    assert min(shares) > 0.2 and max(shares) - min(shares) < 0.12


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_deleted_file_repeats_at_most_two_windows_a_lane(files, caplog, lanes):
    before, state = begun(files.folder / "a", 30, lanes=lanes)
    (files.folder / "a" / "1.jsonl.gz").unlink()
    changed, left = loader(files.folder / "a", state, allow_changes="files"), files.words("a") - files.words("a/1")
    after = words_of(changed)
    assert after.keys() <= left.keys() and not left - before - after and max(after.values()) == 1
    assert 0 < (before & after).total() <= changed.stats.repeated_tokens <= lanes * 2 * 1500 // 4
    assert "trained on twice" in caplog.text
    with pytest.raises(StateError, match="cannot be replayed"):
        next(iter(loader(files.folder / "a", state | {"bookmarks": []}, allow_changes="files")))


@pytest.mark.parametrize("steps", [0, 1, 20])
def test_an_excluded_file_may_be_deleted_at_any_time(files, steps):
    first, state = begun(files.folder / "a", 10)
    second, state = begun(Source(files.folder / "a", exclude="0.*"), steps, state=state, allow_changes=True)
    (files.folder / "a" / "0.jsonl").unlink()
    resumed, left = loader(files.folder / "a", state), files.words("a") - files.words("a/0")
    found = (first & left) + second + words_of(resumed)
    assert not left - found and (found - left).total() <= resumed.stats.repeated_tokens
    assert bool(resumed.stats.repeated_tokens) == (steps == 0)  # one block from each lane is enough


def test_a_file_rewritten_at_its_size_is_an_error_whose_remedy_works(files):
    before, state = begun(files.folder / "a", 30)
    path = files.folder / "a" / "0.jsonl"
    path.write_bytes(path.read_bytes().replace(b"1", b"2"))
    with pytest.raises(StateError, match=r"edited.*0\.jsonl"):
        loader(files.folder / "a", state)
    after = words_of(loader(Source(files.folder / "a", exclude="0.jsonl"), state, allow_changes="files"))
    assert not files.words("a") - files.words("a/0") - before - after


def test_remote_files_change_as_local_ones_do(files):
    files.add("a/late.parquet")
    with Server(files.folder / "a") as server:
        urls = [f"{server.url}/{path.name}" for path in sorted((files.folder / "a").iterdir())]
        before, state = begun(urls[:-1], lanes=2)
        remote, local = (Source(data, exclude="1.*") for data in (urls, files.folder / "a"))
        batches = list(loader(remote, state, allow_changes="files"))
    assert words_of(batches) == files.words("a") - files.words("a/1") - before
    assert digests(batches) == digests(loader(local, state, allow_changes="files"))


def test_document_ids_and_extras_stay_true(files, mix):
    options = {"extras": ["document_ids", "offsets", "word_ids"], "isolate": "positions"}
    first = loader(mix(a=1, b=1), **options)
    batches = list(islice(first, 20))
    files.add("a/00.jsonl")
    changed = loader(mix(c=1, a=1), first.state_dict(), allow_changes=True, block_size=21, **options)
    blocks = [
        block
        for batch in [*batches, *changed]
        for block in zip(*(batch[name] for name in ("input_ids", *options["extras"])), strict=True)
    ]
    texts = {}
    for ids, documents, offsets, words in blocks:
        for id, document, (start, end), word in zip(
            *(values.tolist() for values in (ids, documents, offsets, words)), strict=True
        ):
            if id >= len(unique.SPECIAL):
                if document not in texts:
                    where = changed.dataset.locate(document)
                    name = "/".join(where.file.split("/")[-2:])
                    assert where.source == name[0]
                    texts[document] = next(text for text in files.texts[name] if f"w{id}" in text.split())
                assert texts[document][start:end] == texts[document].split()[word] == f"w{id}"
    assert len(texts) == len(set(texts.values())) > 200


def test_sentence_pairs_go_from_short_to_long(files):
    def pairs(**options):
        return {"objective": SentencePairs(short_probability=0, **options), "lanes": 2}

    first = loader(files.folder / "a", block_size=32, **pairs())
    before = words_of(islice(first, 12))
    changed = loader(
        files.folder / "a", first.state_dict(), block_size=128, allow_changes=True, **pairs(max_predictions=5)
    )
    batches = list(changed)
    found = before + words_of(batches)
    assert max(found.values()) == 1 and batches[0]["labels"].shape[1] == 128
    assert 0 <= (files.words("a") - found).total() <= first.stats.dropped_tokens + changed.stats.dropped_tokens
    assert (joined(batches)["labels"] != -100).sum(1).max() == 5


def test_the_first_long_pairs_are_long_and_true(tmp_path):
    words = iter(range(len(unique.SPECIAL), unique.WORDS))
    texts = ["\n".join(" ".join(f"w{word}" for word in islice(words, 4)) for _ in range(100)) for _ in range(38)]
    options = {"objective": SentencePairs(short_probability=0), "buffer_bytes": 1 << 20}
    path, batches = unique.write(tmp_path / "a.jsonl", texts), []
    for seed in range(4):  # one has too few blocks for a sure mean
        _, state = begun(path, 90, block_size=32, seed=seed, **options)
        batches += loader(path, state, block_size=128, allow_changes=True, seed=seed, **options)
    blocks = joined(batches)
    sizes = blocks["attention_mask"].sum(1)
    assert sizes[sizes > 1].float().mean() > 90  # the others only fill the last batch
    ids = blocks["input_ids"].where(blocks["labels"] == -100, blocks["labels"])
    seconds, is_true = blocks["token_type_ids"].argmax(1), blocks["next_sentence_label"] == 0
    steps = [row[at] - row[at - 2] for row, at in zip(ids[is_true].tolist(), seconds[is_true].tolist(), strict=True)]
    assert 0.35 < is_true.float().mean() < 0.6 and statistics.median(steps) <= 3 and min(steps) > 0


def test_shift_and_long_text_files_survive_a_change(tmp_path):
    files = unique.Corpus(tmp_path)
    text = " ".join(files.documents(15_000)).replace(" ", " " * 12)
    (tmp_path / "a.txt").write_text(text)
    options = {"objective": CausalLM(shift=True), "buffer_bytes": 70_000}
    before, state = begun(tmp_path, 30, **options)
    with pytest.raises(StateError, match="sample_by='document'"):
        loader(tmp_path, state, packing="none", allow_changes=True, **options)
    changed = loader(Source(tmp_path, sample_by="document"), state, packing="none", allow_changes=True, **options)
    assert before + words_of(changed) == unique.words_in([text])


def test_the_next_pass_has_the_last_settings_and_no_past(files, mix):
    _, state = begun(mix(a=1, b=1))
    files.add("a/late.jsonl")
    changed = loader([Source(files.folder / "a", name="a", exclude="0.*")], state, allow_changes=True, block_size=32)
    digests(changed)
    shutil.rmtree(files.folder / "b")
    again = loader([Source(files.folder / "a", name="a", exclude="0.*")], changed.state_dict(), block_size=32)
    assert words_of(again) == words_of(changed) == files.words("a") - files.words("a/0")


def test_a_resume_after_many_changes_builds_one_window_and_the_bookmarks_stay_small(mix, monkeypatch, no_read_ahead):
    options, sizes = {"epochs": None, "allow_changes": True, "buffer_bytes": 6000}, []
    state, built, original = begun(mix(a=1, b=1, c=1), 2, **options)[1], [], WindowBuilder.build
    for turn in range(40):
        state = begun(mix(a=turn % 2, b=1 - turn % 2, c=1), 1, state=state, **options)[1]
        sizes.append(len(json.dumps(state["bookmarks"])))
    assert max(sizes[30:]) < 2 * max(sizes[5:15])
    resumed = loader(mix(a=1, b=0, c=1), state, **options)
    monkeypatch.setattr(WindowBuilder, "build", lambda self: built.append(None) or original(self))
    next(iter(resumed))
    assert len(built) == 1


def test_dataloader_and_torchdata(files, mix):
    first, second = unique.dataset(mix(a=1)), unique.dataset(mix(a=1, b=1), 24, allow_changes=True)
    before = words_of(islice(DataLoader(first, 4), 20))
    second.load_state_dict(first.state_dict())
    assert before + words_of(DataLoader(second, 4, num_workers=1)) == files.words("a", "b")

    def stateful(sources, **options):
        return StatefulDataLoader(unique.dataset(sources, **options), 4, num_workers=2)

    first, second = stateful(mix(a=1)), stateful(mix(a=1, b=1), block_size=24, allow_changes=True)
    before = words_of(islice(first, 21))
    second.load_state_dict(first.state_dict())
    assert before + words_of(second) == files.words("a", "b")


def test_workers_that_share_lanes_cannot_change(mix):
    first = StatefulDataLoader(unique.dataset(mix(a=1), lanes=3), 4, num_workers=2)
    digests(first, 5)
    state = first.state_dict()["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]
    with pytest.raises(StateError, match="multiple of its workers"):
        unique.dataset(mix(a=1), 24, allow_changes=True).load_state_dict(state)


def test_distributed_checkpoint_loads_changed_runs_and_format_1(files, mix, tmp_path):
    def through_dcp(state, into):
        dcp.save({"loader": state}, checkpoint_id=tmp_path / "dcp")
        dcp.load({"loader": into}, checkpoint_id=tmp_path / "dcp")
        return into

    first, state = begun(mix(a=1))
    changed = through_dcp(state, loader(mix(a=1, b=1), allow_changes=True))
    second = words_of(islice(changed, 2))
    rest = words_of(through_dcp(changed, loader(mix(c=1, b=1, a=1), allow_changes=True)))
    assert first + second + rest == files.words()
    old = json.loads(golden_cases.STATES.read_text())["mixture"]
    assert digests(through_dcp(old["state"], golden_cases.loader("mixture")), 30) == old["following"]


def test_a_state_of_format_1_takes_every_change_and_files_after_one_save(tmp_path):
    folder = shutil.copytree(golden_cases.FOLDER, tmp_path / "golden")
    state = json.loads(golden_cases.STATES.read_text())["finite"]["state"]

    def resumed(source, state, **options):
        options = {"block_size": 128, "buffer_bytes": 1500, "seed": 5, "allow_changes": True, **options}
        made = PackedLoader(PackedDataset(source, str(folder / "tokenizer.json"), **options), 4)
        made.load_state_dict(through_json(state))
        return made

    def tokens(batches):
        return Counter(id for batch in batches for id in batch["labels"][batch["labels"] != -100].tolist())

    old, new = folder / "a.jsonl", folder / "a.csv"
    rest, whole = (
        tokens(resumed(old, state)),
        tokens(PackedLoader(PackedDataset(new, str(folder / "tokenizer.json")), 4)),
    )
    mixture = [Source(new, name="new", weight=2), Source(old, name="old", weight=1)]
    assert rest and tokens(resumed(mixture, state, block_size=50, packing="best-fit")) == rest + whole
    both = Source([old, new], allow_copies=True)
    for changed in (both, replace(both, name="named at last")):
        with pytest.raises(StateError, match="Resume once with the files as they were"):
            resumed(changed, state)
    assert tokens(resumed(both, resumed(old, state).state_dict())) == rest + whole
