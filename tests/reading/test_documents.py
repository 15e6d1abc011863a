"""What a document is: a story between two markers, a whole book, or the rows that make up an article."""

import gzip
import json
import random
from collections import Counter
from dataclasses import replace
from itertools import islice

import datasets
import pytest
from servers import Server
from support import (
    assert_resumes,
    digests,
    documents,
    expected_counts,
    expected_documents,
    joined,
    prose,
    put,
    real_tokens,
    through_json,
    write,
)
from test_archives import packed

from streampack import DataError, PackedDataset, PackedLoader, Source, StateError

MARKER = "<|endoftext|>"
STORIES = documents(420, seed=9)


def loader_of(source, tokenizer, block_size=256, **options):
    return PackedLoader(PackedDataset(source, tokenizer, block_size, **options), 16, threads=1)


def documents_in(dataset, tokenizer):
    """Each document's text, put together from the blocks by its id. It must have its own EOS, and only one."""
    blocks, found = joined(PackedLoader(dataset, 64, threads=1)), {}
    for document, id in zip(*(blocks[name].flatten().tolist() for name in ("document_ids", "input_ids")), strict=True):
        found.setdefault(document, []).append(id)
    found.pop(-1, None)
    assert all(ids.index(tokenizer.eos_token_id) == len(ids) - 1 for ids in found.values())
    return sorted(tokenizer.backend_tokenizer.decode(ids[:-1]) for ids in found.values())


def whole(source, tokenizer, block_size=4096, **options):
    options = {"packing": "best-fit", "buffer_bytes": 20_000, "lanes": 3} | options
    return PackedDataset(source, tokenizer, block_size, extras=["document_ids"], **options)


STORY_FILES = {
    "a.txt": lambda texts: "".join(f"{text}\n{MARKER}\n" for text in texts),
    "crlf.txt": lambda texts: f"\n{MARKER}\n".join(texts).replace("\n", "\r\n"),
    "cr.txt": lambda texts: f"\n{MARKER}\n".join(texts).replace("\n", "\r"),
    "glued": MARKER.join,
    "at line ends.txt": lambda texts: "".join(f"{text}<|end_of_text|>\n" for text in texts),
    "in front.txt": lambda texts: "".join(f"{MARKER}{text}\n" for text in texts),
    "utf-16.txt": lambda texts: "\n</s>\n".join(texts).encode("utf-16"),
    "a.txt.gz": lambda texts: gzip.compress(f"\n\n{MARKER}\n\n".join(texts).encode()),
    "a.tar": lambda texts: packed({f"{at}.txt": f"\n{MARKER}\n".join(texts[at::3]) for at in range(3)}),
}


@pytest.mark.parametrize("name", STORY_FILES)
def test_each_story_is_a_document(tmp_path, small, name):
    path = put(tmp_path / name, STORY_FILES[name](STORIES))
    assert documents_in(whole(path, small), small) == sorted(STORIES)


def test_stories_win_over_a_default_of_lines_and_no_line_is_a_marker(tmp_path, small):
    path = put(tmp_path / "a.txt", STORY_FILES["a.txt"](texts := STORIES[:40]))
    assert documents_in(whole(path, small, packing="none"), small) == sorted(texts)
    assert documents_in(whole(Source(path, sample_by="line"), small), small) == sorted("\n".join(texts).split("\n"))


def test_a_split_holds_out_whole_stories_and_a_run_resumes(tmp_path, small):
    path = put(tmp_path / "a.txt", STORY_FILES["a.txt"](STORIES))
    train, held_out = (documents_in(side, small) for side in whole(path, small).split(validation=0.6))
    assert train and held_out and sorted(train + held_out) == sorted(STORIES)
    assert_resumes(lambda: loader_of(path, small, buffer_bytes=9000, lanes=2), every=7, following=2)


MENTIONS = {
    "a.py": f'TEMPLATE = """\nOne.\n{MARKER}\nTwo.\n{MARKER}\n"""\n',
    "a.md": f"Write this:\n\nOne.\n{MARKER}\nTwo.\n",
    "sentence.txt": f"GPT-2 puts {MARKER} between texts.\n{MARKER} is its name.\nIt ends with {MARKER}\nThat is all.",
    "quoted.txt": f"Use `{MARKER}` or '{MARKER}'.\neos = \"{MARKER}\"\n",
    "string.txt": f'a = "Tea? {MARKER} In the sun"\nb = "One.{MARKER}Two."\n',
    "listing.txt": f"For example:\n```\nOne.\n{MARKER}\nTwo.\n```\nThat is all.",
    "struck.txt": "It costs <s>ten</s>Five\nand takes <s>days</s>\nhours.",
}


def test_a_marker_that_is_only_mentioned_parts_nothing(tmp_path, small):
    stories = put(tmp_path / "stories.txt", f"One.\n{MARKER}\nTwo.")
    for name, text in MENTIONS.items():
        source = Source(put(tmp_path / name, text), special_tokens="text")
        assert documents_in(whole(source, small), small) == [text], name
    source = Source(stories, delimiter=False, special_tokens="text")
    assert documents_in(whole(source, small), small) == [stories.read_text()]
    texts = [*STORIES[:9], MENTIONS["quoted.txt"].strip(), *STORIES[9:20]]
    source = Source(put(stories, f"\n{MARKER}\n".join(texts)), special_tokens="text")
    assert documents_in(whole(source, small), small) == sorted(texts)


def book(number, size):
    rng, lines = random.Random(number), []
    while (size := size - len(line := rng.choice(prose())) - 1) > 0:
        lines.append(line)
    return f"Book {number}. " + "\n".join(lines)


def test_markers_are_found_after_a_long_first_story_and_a_change_loses_none_of_them(tmp_path, small):
    texts = [book(0, 70_000), *STORIES[:150], book(1, 80_000)]
    path = put(tmp_path / "a.txt", f"\n{MARKER}\n".join(texts))
    first, second = loader_of(path, small, lanes=2), loader_of(path, small, 512, allow_changes=True)
    batches = list(islice(first, 5))
    second.load_state_dict(through_json(first.state_dict()))
    assert Counter(real_tokens([*batches, *second])) == expected_counts(small, texts)
    assert_resumes(lambda: loader_of(path, small, buffer_bytes=9000), every=19, following=2)


BOOKS = [book(number, size) for number, size in enumerate([100_000] * 9 + [3_000])]


@pytest.fixture(scope="module")
def book_lengths(small):
    return sorted(map(len, expected_documents(small, BOOKS)))


def stretch(batches):
    """The mean length of the run of one document that a token lies in."""
    positions = joined(batches)["position_ids"].double()
    return 2 * positions.mean().item()


@pytest.mark.parametrize("form", ["txt", "txt.gz", "tar"])
def test_a_book_is_one_document(tmp_path, small, book_lengths, form):
    files = {f"{number}.txt": text.encode() for number, text in enumerate(BOOKS)}
    if form == "tar":
        files = {"a.tar": packed(files)}
    for name, data in files.items():
        put(tmp_path / (name + ".gz" * (form == "txt.gz")), gzip.compress(data, 1) if form == "txt.gz" else data)
    dataset = PackedDataset(tmp_path, small, 512, extras=["document_ids"], buffer_bytes=300_000, lanes=3)
    blocks = joined(PackedLoader(dataset, 256, threads=1))
    ids = blocks["document_ids"][blocks["document_ids"] >= 0]
    assert sorted(ids.unique(return_counts=True)[1].tolist()) == book_lengths


def test_long_blocks_get_the_stretches_of_jsonl_also_from_one_large_file_and_after_a_change(tmp_path, small):
    def stretch_of(source, state=None):
        loader = loader_of(source, small, 32_768, isolate="positions", lanes=2, allow_changes=True)
        if state:
            loader.load_state_dict(state)
            list(loader)
        return stretch(loader)

    texts, short = BOOKS[:3] * 2, loader_of(path := put(tmp_path / "all.txt", "\n".join(BOOKS[:3] * 2)), small, lanes=2)
    for number, text in enumerate(texts):
        put(tmp_path / "books" / f"{number}.txt", text)
    wanted = stretch_of(write(tmp_path / "books.jsonl", texts))
    assert stretch_of(tmp_path / "books") == pytest.approx(wanted, rel=0.15)
    next(iter(short))
    assert min(stretch_of(path), stretch_of(path, short.state_dict())) > 0.95 * 32_768


def test_one_small_file_still_feeds_every_rank_and_holds_out_the_same_text_for_any_block_size(tmp_path, small):
    path = put(tmp_path / "input.txt", text := book(0, 300_000))
    shares = [real_tokens(loader_of(path, small, rank=rank, world_size=2)) for rank in range(2)]
    assert 0.6 < len(shares[0]) / len(shares[1]) < 1.6
    held_out = []
    for block_size in (256, 16_384):
        sides = PackedDataset(path, small, block_size).split(validation=0.3)
        train, held = (Counter(real_tokens(PackedLoader(side, 64, threads=1))) for side in sides)
        assert train and held and train + held == expected_counts(small, [text])
        held_out.append(held)
    assert held_out[0] == held_out[1]


def test_a_bad_line_deep_in_a_book_is_named(tmp_path, small):
    data = BOOKS[1].encode()
    path = put(tmp_path / "a.txt", data + b"\ncaf\xe9 au lait\nThe end.")
    with pytest.raises(DataError, match=rf"line {len(data.splitlines()) + 1}: byte 0xe9"):
        list(loader_of(path, small, 8192))


def wikitext(count):
    """The rows, and the articles. As on the Hub, a blank line is an empty row, and any other ends with a line break."""
    rng, rows, articles = random.Random(1), [""], []
    for number in range(count):
        lines = [f" = Title {number} = \n", "", f" {rng.choice(prose())} \n"]
        for _ in range(rng.choice([0, 1, 2, 14])):
            lines += ["", " = = History = = \n", "", *(f" {line} \n" for line in rng.sample(prose(), 3))]
        lines += [" = Goals ; A = \n"] * (number % 7 == 0)
        rows += [*lines, "", ""]
        articles.append("".join(line or "\n" for line in lines))
    return rows, articles


ROWS, ARTICLES = wikitext(60)


def source_of(form, folder):
    if form.startswith("Dataset"):
        table = datasets.Dataset.from_dict({"text": ROWS})
        return table.to_iterable_dataset() if "iterable" in form else table
    if form == "function":
        return ROWS.copy
    if form == "tar":
        return put(folder / "a.tar", packed({"a.jsonl": "".join(json.dumps({"text": row}) + "\n" for row in ROWS)}))
    return write(folder / f"a.{form}", ROWS)


FORMS = ["parquet", "jsonl", "jsonl.gz", "json", "csv", "arrow", "tar", "Dataset", "Dataset, iterable", "function"]


@pytest.mark.parametrize("form", FORMS)
def test_wikitext_gets_a_message_whose_remedy_gives_its_articles(tmp_path, small, form):
    source = Source(source_of(form, tmp_path))
    with pytest.raises(DataError, match=r"Title 0.*join_rows='wikitext'.*join_rows=False"):
        next(iter(loader_of(source, small)))
    dataset = whole(replace(source, join_rows="wikitext"), small, buffer_bytes=9000)
    assert documents_in(dataset, small) == sorted(ARTICLES)
    train, held_out = (documents_in(side, small) for side in dataset.split(validation=0.5))
    assert train and held_out and sorted(train + held_out) == sorted(ARTICLES)


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_joined_rows_resume_and_are_located_and_counted(tmp_path, small, form):
    source = Source(source_of(form, tmp_path), join_rows="wikitext")

    def loader(source=source, **options):
        return loader_of(source, small, 128, buffer_bytes=5000, lanes=2, extras=["document_ids"], **options)

    assert_resumes(loader, every=29, following=2)
    first = loader()
    batches = list(islice(first, 3))
    assert all(ROWS[each.row].startswith(" = Title") for each in first.dataset.locate(batches[0]["document_ids"][:, 0]))
    assert first.dataset.estimate().documents == len(ARTICLES)
    (changed := loader(packing="best-fit", allow_changes=True)).load_state_dict(state := first.state_dict())
    assert Counter(real_tokens([*batches, *changed])) == expected_counts(small, ARTICLES)
    with pytest.raises(StateError, match="join_rows"):
        loader(replace(source, join_rows="blank")).load_state_dict(state)


@pytest.mark.parametrize(("between", "join_rows"), [("", "blank"), (MARKER, MARKER)])
def test_other_rows_that_are_lines_get_their_remedy(tmp_path, small, between, join_rows):
    texts = [f"Text {number} runs on\nInto its next\nline, and then it\nends." for number in range(40)]
    rows = [row for text in texts for row in (*text.split("\n"), between)]
    with pytest.raises(DataError) as caught:
        next(iter(loader_of(rows.copy, small)))
    assert f"join_rows={join_rows!r}" in str(caught.value)
    for data in (rows.copy, write(tmp_path / "a.txt", rows)):
        assert documents_in(whole(Source(data, join_rows=join_rows), small), small) == sorted(texts)
    source = Source("\n".join(texts).split("\n").copy, join_rows=r"Text \d")
    assert documents_in(whole(source, small), small) == sorted(texts)


def test_rows_that_are_documents_stay_so(tmp_path, small):
    lines = [row for row in ROWS if row]
    assert documents_in(whole(Source(ROWS.copy, join_rows=False), small), small) == sorted(lines)
    reviews = [row for line in prose()[:90] for row in (f"I say: {line}.", "")]
    assert digests(loader_of(reviews.copy, small)) == digests(loader_of(reviews[::2].copy, small))


def test_a_join_ends_with_its_file_and_never_grows_without_bound(tmp_path, small):
    path = put(tmp_path / "a.tar", packed({"a.txt": "# One\nmore", "b.txt": "two\n# Three"}))
    assert documents_in(whole(Source(path, join_rows="#"), small), small) == ["# One\nmore", "# Three", "two"]
    with pytest.raises(DataError, match="join_rows='Chapter' matches none"):
        list(loader_of(Source(ROWS.copy, join_rows="Chapter"), small))
    with pytest.raises(DataError, match="finds no start of a document"):
        list(loader_of(Source(ROWS.copy, join_rows=" = Title 0", max_row_bytes=9000), small))


def test_a_copy_of_a_book_lacks_the_pieces_that_are_held_out_of_it(tmp_path, small):
    lines = [f"Line {number} of {number * 7919:x}, with a few words." for number in range(6000)]
    paths = [put(tmp_path / name, "\n".join(lines)) for name in ("a.txt", "b.txt")]
    train, held_out = (
        set(small.decode(real_tokens(PackedLoader(side, 1, threads=1))).splitlines()) & set(lines)
        for side in PackedDataset(Source(paths, allow_copies=True), small, 16_384).split(validation=0.2)
    )
    assert len(held_out) > 900 and len(train | held_out) > len(lines) - 60 and not train & held_out


def test_remote_files_give_the_same_batches(tmp_path, small):
    put(tmp_path / "a.txt", STORY_FILES["a.txt"](STORIES[:60]))
    put(tmp_path / "b.txt", BOOKS[0])
    write(tmp_path / "c.parquet", ROWS)
    with Server(tmp_path) as server:
        for name, options in {"a.txt": {}, "b.txt": {}, "c.parquet": {"join_rows": "wikitext"}}.items():
            local, remote = (
                digests(loader_of(Source(path, **options), small, 2048, lanes=2))
                for path in (tmp_path / name, f"{server.url}/{name}")
            )
            assert local == remote
