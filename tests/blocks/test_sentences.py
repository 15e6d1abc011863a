"""Sentence pairs on text as people have it: prose, WikiText, and BookCorpus's three layouts."""

import json
import random
import re
import textwrap
from dataclasses import replace
from functools import cache
from itertools import islice
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from block_support import without_filler
from support import BERT, assert_resumes, digests, ids_of, put, write, write_files

from streampack import DataError, PackedDataset, PackedLoader, SentencePairs, Source
from streampack.blocks.packing.pairs import make_pairs
from streampack.cli import main
from streampack.tokenization.processors.sentences import sentences_in


@pytest.mark.parametrize(
    "marked",
    [
        "It rained.| Did it stop?| No!| It went on.",
        'He said "Go."| She went (far.)| The town is old.[12]| It has a wall.',
        "Mr. Smith met Dr. J. R. Jones in the U.S. Army, e.g. at 3.5 km, etc. and so on.",
        '"Go!" he said, and yahoo! , too.',
        "the book was new .| mr . smith read it .| it was long .",
        "all in small letters.| and a second one.",
        "Он пришёл.| Она ушла, т. е. уехала.",
        "今天下雨了。|你好吗？|我很好！",
        "「行こう。」|彼は言った。| それで終わり。",
        "यह एक है।| वह दो है।",
        "A trailing stop. ",
    ],
)
def test_where_a_line_is_cut(marked):
    assert sentences_in(marked.replace("|", ""), is_alone=True) == marked.split("|")


@cache
def sentences():
    """Real ones, of 23 words on average, as in an encyclopaedia."""
    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][^.!?]{60,330}[a-z]{4}\.(?= [A-Z])", text)
    assert len(found) > 800
    return found


def paragraphs(rng, count):
    return [" ".join(rng.sample(sentences(), 1 + int(rng.expovariate(1 / 4)))) for _ in range(count)]


def layout(kind, folder):
    rng = random.Random(0)
    if kind == "Wikipedia":
        rows = ["\n\n".join(["Title", *paragraphs(rng, rng.randint(1, 9))]) for _ in range(300)]
    elif kind == "Chinese":
        words = "我们 今天 城市 历史 发展 一个 重要 中国 时间 可以".split()  # noqa: SIM905
        rows = [
            "".join("".join(rng.choices(words, k=14)) + "。" for _ in range(rng.randint(4, 30))) for _ in range(300)
        ]
    else:  # WikiText has spaces around its stops, and a line for each paragraph and each heading
        sections = ([" = Title = ", "", *paragraphs(rng, rng.randint(1, 4)), ""] for _ in range(500))
        rows = [f" {line.replace('.', ' .')} \n" for section in sections for line in section]
    if kind == "WikiText as rows":
        return Source(write(folder / "a.jsonl", rows), join_rows="wikitext")
    return put(folder / "a.txt", "".join(rows)) if kind == "WikiText" else write(folder / "a.jsonl", rows)


def figures(source, tokenizer, block_size=128, objective="mlm-nsp"):
    loader = PackedLoader(PackedDataset(source, tokenizer, block_size, objective=objective), 64)
    blocks = without_filler(loader)
    is_random, second = blocks["next_sentence_label"], blocks["token_type_ids"].sum(1)
    kept = (blocks["attention_mask"].sum(1) - 3 - (second - 1) * is_random).sum().item()
    return is_random.double().mean().item(), loader.stats.dropped_tokens / (kept + loader.stats.dropped_tokens)


@pytest.mark.parametrize("kind", ["Wikipedia", "WikiText", "WikiText as rows", "Chinese"])
def test_prose_gives_balanced_pairs_and_loses_little(tmp_path, bert, kind, caplog):
    random_share, dropped = figures(layout(kind, tmp_path), bert)
    print(f"{kind}: {random_share:.1%} random, {dropped:.1%} dropped")
    assert 0.45 < random_share < 0.6 and dropped < 0.25 and "sentence pairs are random" not in caplog.text


def test_half_of_the_pairs_are_random_although_many_sentences_are_alone():
    rng = np.random.default_rng(0)
    firsts = np.cumsum([0, *rng.choice([1, 2, 3, 9], 5000)])
    edges = np.cumsum([0, *rng.integers(14, 42, firsts[-1])])
    is_random = make_pairs(edges, firsts, np.arange(5000), 125, 0, short=0.1, random_next=0.5, is_prose=True)[2]
    assert is_random.mean() == pytest.approx(0.5, abs=0.01)


def test_a_huge_row_is_not_all_short_pairs_or_all_long_ones(bert):
    rows = [" ".join(sentences() * 4), " ".join(sentences()[::-1] * 4)]
    for seed in range(3):
        dataset = PackedDataset(rows.copy, bert, 128, objective=SentencePairs(short_probability=0.3), seed=seed)
        assert 0.1 < (without_filler(PackedLoader(dataset, 64))["attention_mask"].sum(1) < 64).double().mean() < 0.45


def test_a_sentence_on_each_line_is_left_as_it_is(bert):
    rng, pool = random.Random(0), [*sentences(), "Mr. X came. He left.", "It was 5 p.m. When he came, we left."]
    rows = ["\n".join(rng.sample(pool, rng.randint(2, 30))) for _ in range(200)]
    default, by_lines = (
        digests(PackedLoader(PackedDataset(rows.copy, bert, 128, objective=SentencePairs(sentences=split)), 64))
        for split in (None, str.splitlines)
    )
    assert default == by_lines


@pytest.mark.parametrize("in_a_mixture", [False, True])
@pytest.mark.parametrize("kind", ["a sentence a row", "one file", "one file that is too long"])
def test_bookcorpus_without_documents_gets_a_remedy_that_works(tmp_path, bert, kind, in_a_mixture):
    lines = [line.lower() for line in sentences() * 3]
    path = write(tmp_path / "books.txt", lines)
    given = Source(write(tmp_path / "books.jsonl", lines) if kind == "a sentence a row" else path)
    given = replace(given, max_row_bytes=99_000) if "too long" in kind else given

    def mixed(source):
        other = Source(layout("Wikipedia", tmp_path), weight=1)
        return [replace(source, weight=1), other] if in_a_mixture else source

    if kind == "one file" and in_a_mixture:  # its random segments come from other places in it
        assert figures(mixed(given), bert)[0] < 0.6
        return
    with pytest.raises(DataError, match="join_rows=200"):
        figures(mixed(given), bert)
    random_share, dropped = figures(mixed(replace(given, join_rows=200)), bert)
    assert random_share < 0.6 and dropped < 0.25


def test_a_folder_of_books_works_or_gets_a_remedy_that_works(tmp_path, bert):
    rng = random.Random(0)
    for folder, between in (("lines", "\n"), ("spaced", "\n\n")):
        for number in range(5):
            put(tmp_path / folder / f"{number}.txt", between.join(rng.sample(sentences(), 700)))
    with pytest.raises(DataError, match="sample_by='document'"):
        figures(tmp_path / "spaced", bert)
    for source in (tmp_path / "lines", Source(tmp_path / "spaced", sample_by="document")):
        random_share, dropped = figures(source, bert)
        assert random_share < 0.6 and dropped < 0.25


def test_skewed_or_padded_pairs_get_a_warning_and_inspect_shows_the_figures(tmp_path, bert, caplog, capsys):
    path = layout("Wikipedia", tmp_path)
    figures(path, bert, 48, SentencePairs(sentences=lambda text: text.split("\n\n")))
    assert re.search(r"\d+% of the sentence pairs are random ones, and \d+% of the tokens are dropped", caplog.text)
    figures(layout("WikiText", tmp_path), bert, 512)
    assert "of each block of sentence pairs is padding" in caplog.text
    command = ["inspect", path, "--tokenizer", BERT, "--objective", "mlm-nsp", "--block-size", "128"]
    main([*command, "--json"])
    shown = json.loads(capsys.readouterr().out)["pairs"]
    assert (shown["random"], shown["dropped"]) == pytest.approx(figures(path, bert)) and 0 < shown["padding"] < 0.4
    main(command)
    assert f"Random       {shown['random']:.0%} of the pairs" in capsys.readouterr().out


def books_and_articles(folder, books=12, scale=1):
    """Few long documents, and many short ones of which some are a lone sentence."""
    rng = random.Random(0)
    long = ["\n".join(rng.choices(sentences(), k=3000 // books // scale)) for _ in range(books)]
    short = [" ".join(rng.sample(sentences(), rng.choice([1, 2, 3, 9]))) for _ in range(1500 // scale)]
    return [
        Source(write_files(folder / "books", long, min(3, books)), name="books", weight=1),
        Source(write_files(folder / "wiki", short, 4), name="wiki", weight=2),
    ]


@pytest.mark.parametrize(("buffer_bytes", "steps"), [(60_000, 120), (500_000, 70)])
def test_a_mixture_of_pairs_has_its_shares_and_counts_and_no_label_shows_in_the_source(
    tmp_path, bert, buffer_bytes, steps
):
    sources = books_and_articles(tmp_path, 120)
    options = {"epochs": None, "buffer_bytes": buffer_bytes, "extras": ["source_ids", "document_ids"]}
    loader = PackedLoader(PackedDataset(sources, bert, 128, objective="mlm-nsp", **options), 32)
    blocks = without_filler(islice(loader, steps))
    filled, is_random = blocks["attention_mask"].sum(1), blocks["next_sentence_label"] == 1
    owners, ids = (
        blocks[name][torch.arange(len(filled))[:, None], torch.stack([filled * 0 + 1, filled - 2], 1)]
        for name in options["extras"]
    )
    assert owners[:, 0].equal(owners[:, 1]) and is_random.equal(ids[:, 0] != ids[:, 1])
    for index, name in enumerate(("books", "wiki")):
        tokens = filled[owners[:, 0] == index].sum().item()
        assert tokens / filled.sum() == pytest.approx((index + 1) / 3, abs=0.015)
        assert loader.stats.sources[name].tokens == tokens == pytest.approx(loader.progress()[name].tokens, rel=0.03)
        # A sentence on each line follows the original recipe, where lone sentences add to the half. Prose is balanced.
        assert is_random[owners[:, 0] == index].double().mean() == pytest.approx((0.55, 0.5)[index], abs=0.03)


def test_the_counts_of_pairs_stay_exact_through_a_change_and_a_resume(tmp_path, bert):
    sources = books_and_articles(tmp_path, scale=4)

    def loader(block_size=128):
        options = {"objective": "mlm-nsp", "buffer_bytes": 30_000, "allow_changes": True, "lanes": 2}
        return PackedLoader(PackedDataset(sources, bert, block_size, **options), 64)

    digests(first := loader(), 9)
    (second := loader(256)).load_state_dict(first.state_dict())
    list(second)
    for name, progress in second.progress().items():
        assert progress.tokens == first.stats.sources[name].tokens + second.stats.sources[name].tokens
    assert_resumes(loader, every=9, following=1, limit=12)


def test_a_source_of_one_document_takes_its_partners_from_other_places_in_it(tmp_path, bert):
    options = {"objective": "mlm-nsp", "extras": ["source_ids", "offsets"]}
    blocks = without_filler(
        PackedLoader(PackedDataset(books_and_articles(tmp_path, 1, scale=2), bert, 128, **options), 64)
    )
    rows = (blocks["source_ids"][:, 1] == 0).nonzero().flatten()
    seconds, is_random = blocks["token_type_ids"][rows].argmax(1), blocks["next_sentence_label"][rows] == 1
    steps = blocks["offsets"][rows, seconds, 0] - blocks["offsets"][rows, seconds - 2, 1]
    assert not blocks["source_ids"][rows, seconds].any() and 0.45 < is_random.double().mean() < 0.6
    assert (steps[~is_random] > 0).all() and (steps[is_random].abs() > 2000).double().mean() > 0.95
    assert not (steps[is_random] == 1).any()


@pytest.mark.parametrize("form", ["rows from Windows", "rows without blank lines", "files", "paragraphs"])
def test_sentences_of_wrapped_books_end_at_their_stops(tmp_path, bert, form):
    rng = random.Random(0)
    pool = [each for each in sentences() if re.fullmatch(r"[A-Za-z, ]+\.", each) and len(each) < 200]
    books = []
    for width in (60, 72, 80):
        texts = [" ".join(rng.sample(pool, rng.randint(2, 6))) for _ in range(330)]
        lines = ["CHAPTER ONE", *(textwrap.fill(text, width, initial_indent="  ") for text in texts)]
        books.append(
            ("\n" if "without" in form else "\n\n").join(lines).replace("\n", "\r\n" if "Windows" in form else "\n")
        )
    if form.startswith("rows"):
        source = write(tmp_path / "a.jsonl", books)
    else:
        paths = [put(tmp_path / f"{number}.txt", book) for number, book in enumerate(books)]
        source = Source(paths, sample_by="document" if form == "files" else None)
    objective = SentencePairs(short_probability=0, random_next_probability=0)
    dataset = PackedDataset(source, bert, 512, objective=objective, shuffle=False, extras=["offsets"])
    blocks = without_filler(PackedLoader(dataset, 64))
    ids, filled = blocks["input_ids"].where(blocks["labels"] == -100, blocks["labels"]), blocks["attention_mask"].sum(1)
    # A pair that was too long has lost tokens at the ends of its longer segment.
    seconds = blocks["token_type_ids"].argmax(1)
    is_intact = (filled < 512) | (2 * seconds < 470)
    ends = ids[torch.arange(len(ids)), seconds - 2][is_intact].tolist()
    assert len(ends) > 60 and set(ends) <= set(ids_of(bert, [". one"])[0])


@pytest.mark.parametrize(
    "text",
    [
        "a line without any stop, of forty letters\nanother line without a stop, just as long\nand a third",
        "The Heading of an Article, Rather Long\n"
        + "\n".join(["A sentence that is a good deal longer than that heading."] * 2),
        "First a whole sentence of some fifty letters in all.\nThen another, of about the same length as that.\nEnd",
    ],
)
def test_lines_that_only_look_wrapped_are_sentences(bert, text):
    default, by_lines = (
        digests(PackedDataset(lambda: [text] * 9, bert, 64, objective=SentencePairs(sentences=split)))
        for split in (None, str.splitlines)
    )
    assert default == by_lines
