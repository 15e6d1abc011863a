"""The page of `streampack inspect --html`, and the same views in a notebook."""

import json
import os
import re
from html.parser import HTMLParser
from itertools import islice

import numpy as np
import pytest
from support import T5, digests, expected_documents, put, write, write_files, write_rows

from streampack import Completion, PackedDataset, PackedLoader, Source
from streampack.cli import main
from streampack.inspection import reading_order, survey

MARKUP = '</div><script>alert(1)</script><img src="//localhost/x" onerror=a()> &amp; {{ 7 * 7 }}'
TAGS = "html head meta title body style div span h1 h2 h3 p small b i bdi table tr th td details summary"


class Page(HTMLParser):
    """Fails for anything that could run or be fetched."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)
        assert not self._open
        assert not re.search(r"url\(|@import", "".join(self.texts("style")))
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", html)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split() and not any(re.match("on|src|href", name) for name, _ in attributes)
        self.elements.append(element := {"tag": tag, "text": "", **dict(attributes)})
        self._open += [element] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def find(self, name):
        return [one for one in self.elements if name in (one["tag"], *one.get("class", "").split())]

    def texts(self, name):
        return [one["text"] for one in self.find(name)]

    def heights(self, band):
        return [float(one["style"][7:-1]) for one in self.find(band) if "style" in one]


@pytest.fixture
def page_of(tmp_path, small_file):
    def page_of(*arguments, code=0):
        path = tmp_path / "report.html"
        assert main(["inspect", *map(str, arguments), "--tokenizer", small_file, "--html", str(path)]) == code
        return Page(path.read_text("utf-8"))

    return page_of


def test_text_and_names_stay_text(tmp_path, page_of):
    name = os.fsdecode(b'<img src=x onerror="a()">\xff\x1b')
    write(tmp_path / "data" / f"{name}.jsonl", [MARKUP + "\x1b\u202e", "second"])
    put(tmp_path / "data" / "test" / "<script>.jsonl", '{"text": "held out"}')
    page = page_of(tmp_path / "data", "--no-shuffle", "--block-size", 256)
    assert page.texts("text")[1:] == [MARKUP + r"\x1b\u202e", "second"]
    assert [text.rpartition("/")[2] for text in page.texts("heading")] == [
        rf'<img src=x onerror="a()">\udcff\x1b.jsonl, line {line}' for line in (1, 2)
    ]
    assert f"{tmp_path}/data/test/<script>.jsonl" in page.texts("bdi")


def test_the_views_have_the_runs_figures(tmp_path, page_of, texts, small):
    write(tmp_path / "a.jsonl", texts[:200]), write(tmp_path / "b.jsonl", texts[200:])
    sources = "- {data: a.jsonl, weight: {0: 9, 10000: 1}}\n- {data: b.jsonl, weight: 1}"
    recipe = put(tmp_path / "data.yaml", f"block_size: 100\npacking: none\nepochs: null\nsource:\n{sources}")
    page = page_of(recipe, "--tokens", 40_000)
    assert page.heights("s1") == pytest.approx([90] * 10 + [50] * 30)
    lengths = np.array([len(ids) for ids in expected_documents(small, texts)])
    rows, inside = [" ".join(text.split()) for text in page.texts("tr")], (lengths >= 128) & (lengths < 256)
    assert f"128 to 255 {inside.mean():.1%}{lengths[inside].sum() / lengths.sum():.1%}" in rows
    blocks = (-(-lengths // 100)).sum()
    assert f"none (yours) {blocks:,}{1 - lengths.sum() / blocks / 100:.1%}{(lengths > 100).mean():.1%}" in rows
    assert "Document lengths exact" in page.texts("h2")
    assert {re.search(r"\w\.jsonl", text)[0] for text in page.texts("heading")} == {"a.jsonl", "b.jsonl"}


def test_an_estimate_and_bad_rows_are_called_so(tmp_path, page_of, texts, monkeypatch):
    monkeypatch.setattr(survey, "_COUNTED_IN_FULL", 0)
    path = put(tmp_path / "a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts) + "{broken\n")
    page = page_of(path, code=1)
    assert "Document lengths estimate" in page.texts("h2") and "Tokens≈" in page.texts("tiles")[0]
    rows, blocks = page.texts("alert")
    assert "line 301" in rows and "would stop" in blocks and "--on-error skip" in blocks


@pytest.mark.parametrize("path", ["a.jsonl", "absent/report.html"])
def test_a_wrong_path_for_the_page_is_refused_at_once(tmp_path, path):
    with pytest.raises(SystemExit):
        main(["inspect", "--html", str(tmp_path / path), "b.jsonl", "--tokenizer", "none"])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "files", "shuffle", "ranks"),
    [("jsonl", 2, True, 1), ("jsonl", 2, False, 1), ("jsonl.gz", 1, True, 1), ("jsonl.gz", 4, True, 2)],
)
def test_the_order_of_reading_is_that_of_a_real_epoch(tmp_path, small, suffix, files, shuffle, ranks):
    """The files are sorted inside, so compressed ones are entered at several depths."""
    letters = np.random.default_rng(0).integers(0, 4, (4000, 40)) + (np.arange(4000) * files % 4000 // 200)[:, None]
    texts = [f"{number:04} " + "".join(map(chr, own + ord("a"))) for number, own in enumerate(letters)]
    for number in range(files):
        write(tmp_path / f"{number}.{suffix}", texts[number * 4000 // files :][: 4000 // files])
    dataset = PackedDataset(tmp_path, small, 128, packing="none", shuffle=shuffle, buffer_bytes=4000, lanes=ranks)
    rows = [text for batch in PackedLoader(dataset, 500) for text in small.batch_decode(batch["input_ids"][:, :6])]
    numbers = np.array([int(text[:4]) for text in rows if text[:4].isdecimal()])
    found = reading_order.reading_order(dataset.spec, 0, ranks, 4)
    for shares, places in zip(found, (numbers / 4000, numbers * files % 4000 / 4000), strict=True):
        real = [np.histogram(own, 5, (0, 1))[0] / len(own) for own in np.array_split(places, 4)]
        assert shares == pytest.approx(np.array(real), abs=0.1)
    assert (reading_order.distance(found.of_files) < 0.35) == shuffle and dataset.spec.sources[
        0
    ].corpus.drift().is_sorted == ("gz" in suffix)


def test_a_huge_corpus_is_followed_in_a_sample_of_its_segments(tmp_path, texts, small, monkeypatch):
    def noting(*arguments):
        opened.append(arguments)
        return open_segment(*arguments)

    opened, open_segment = [], reading_order._DrySegment
    monkeypatch.setattr(reading_order, "_DrySegment", noting)
    os.truncate(write(tmp_path / "a.jsonl", texts), 1 << 40)
    found = reading_order.reading_order(PackedDataset(tmp_path / "a.jsonl", small).spec, 0, 1, 10)
    assert reading_order.distance(found.of_corpus) < 0.1 and 1000 < len(opened) < 10_000


def test_a_notebook_shows_a_dataset_and_a_step_and_moves_nothing(tmp_path, small):
    rows = [{"prompt": f"{MARKUP[:14]} {number}?", "completion": f" It is {number}."} for number in range(300)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    shown, untouched = (PackedDataset(path, small, 64, processor=Completion(), isolate="flash") for _ in range(2))
    loader, other = PackedLoader(shown, 2), PackedLoader(untouched, 2)
    batches = list(islice(loader, 5))
    state = loader.state_dict()
    page, step = Page(shown._repr_html_()), Page(shown.peek(state, 5, 2)._repr_html_())
    assert [text.split()[0] for text in page.texts("h2")] == ["Mixture", "Document", "Padding", "Drift", "Sample"]
    labels = batches[-1]["labels"].flatten()
    assert "".join(step.texts("target")[1:]) == small.decode(labels[labels != -100])
    assert loader.state_dict() == state and digests(loader, 9) == digests(other, 14)[5:]


def test_a_notebook_shows_every_objective_and_a_function(tmp_path, texts, small, bert):
    corpus = write_files(tmp_path, texts[:30], 1)
    masked = Page(PackedDataset(corpus, bert, 64, objective="mlm-nsp", engine="tokenizers")._repr_html_())
    assert "[MASK]→" in masked.texts("seen") and "next segment" in masked.texts("h3")[-1]
    spans = Page(PackedDataset(corpus, T5, 64, objective="t5", engine="tokenizers")._repr_html_())
    assert spans.texts("heading")[:2] == ["input", "target"]
    own = PackedDataset(corpus, small, 64, objective=lambda ids, seed: {"x": ids.float()})
    assert "own function" in Page(own._repr_html_()).texts("alert")[0]
    mixture = [Source(texts[:5].copy, weight=1) for _ in range(10)]
    assert len(Page(PackedDataset(mixture, small, 64, objective="tokens")._repr_html_()).find("block")) == 4
