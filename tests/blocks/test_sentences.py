"""Sentence pairs on text as people have it: prose, WikiText, and BookCorpus's three layouts."""

import json
import random
import re
from dataclasses import replace
from functools import cache
from pydoc_data.topics import topics

import pytest
from support import BERT, digests, joined, put, write

from streampack import DataError, PackedDataset, PackedLoader, SentencePairs, Source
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
    random_share = joined(loader)["next_sentence_label"].double().mean().item()
    return random_share, loader.stats.dropped_tokens / sum(own.tokens for own in loader.progress().values())


@pytest.mark.parametrize("kind", ["Wikipedia", "WikiText", "WikiText as rows", "Chinese"])
def test_prose_gives_balanced_pairs_and_loses_little(tmp_path, bert, kind, caplog):
    random_share, dropped = figures(layout(kind, tmp_path), bert)
    print(f"{kind}: {random_share:.1%} random, {dropped:.1%} dropped")
    assert 0.45 < random_share < 0.6 and dropped < 0.25 and "sentence pairs are random" not in caplog.text


def test_a_huge_row_is_not_all_short_pairs_or_all_long_ones(bert):
    rows = [" ".join(sentences() * 4), " ".join(sentences()[::-1] * 4)]
    for seed in range(3):
        dataset = PackedDataset(rows.copy, bert, 128, objective=SentencePairs(short_probability=0.3), seed=seed)
        assert 0.1 < (joined(PackedLoader(dataset, 64))["attention_mask"].sum(1) < 64).double().mean() < 0.45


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

    if kind == "one file" and in_a_mixture:  # the other source gives its random segments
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
