"""What a run says at its start."""

import logging
import os
import re
from itertools import islice

import pytest
from servers import Server
from support import finish, put, start_ranks, write, write_files

from streampack import PackedDataset, PackedLoader, Source


@pytest.fixture
def lines(caplog):
    """Gives those that were logged since the last call. Logging is as a program has it that sets no level."""

    def lines():
        found = [record.getMessage() for record in caplog.records if record.name == "streampack.start"]
        caplog.clear()
        return [line.removeprefix("streampack: ") for line in found]

    (start := logging.getLogger("streampack.start")).setLevel(logging.NOTSET)
    yield lines
    start.setLevel(logging.WARNING)


def test_it_says_what_is_read_once_for_a_run(tmp_path, texts, small, lines, caplog):
    paths = [write(tmp_path / name, texts[at::2][:20]) for at, name in enumerate(["a\x1b[2J\n.jsonl", "b.jsonl"])]
    put(tmp_path / "test\x07.jsonl", '{"text": "held out"}')
    dataset = PackedDataset(tmp_path, small, 64, isolate="positions", engine="tokenizers")
    assert "left out" in caplog.text and "\x07" not in caplog.text
    next(iter(PackedLoader(dataset, 8, evaluation=True)))
    assert not lines()
    list(loader := PackedLoader(dataset, 8))
    found, left_out, *rest = lines()
    size = sum(map(os.path.getsize, paths)) / 1000
    assert found == rf"found 2 files of {size:.3g} kB: {tmp_path}/a\x1b[2J\n.jsonl (and 1 more file)"
    assert re.fullmatch(r"left out 1 file as held out for evaluation .*/test\\x07\.jsonl", left_out)
    assert rest == [
        f"blocks of 64 tokens (clm, concat); the separator is '<|endoftext|>' (id {small.eos_token_id})",
        "documents are isolated from each other, with isolate='positions'",
        "starting from the beginning",
        "the engine that tokenizes is tokenizers",
    ]
    list(loader), list(PackedLoader(dataset, 8)), list(islice(loader, 3))
    assert not lines()
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    assert lines() == ["resuming pass 2 after 24 blocks (1,536 tokens)"]


def test_only_rank_0_speaks_and_no_held_out_side(corpus, small, lines, monkeypatch):
    next(iter(PackedDataset(corpus, small, rank=1, world_size=2, epochs=None)))
    train, held_out = PackedDataset(corpus, small).split(validation=0.1)
    next(iter(held_out))
    with monkeypatch.context() as patch:  # the second rank of one replica of a model
        patch.setenv("RANK", "1"), patch.setenv("WORLD_SIZE", "2")
        next(iter(PackedDataset(corpus, small, rank=0, world_size=1)))
    assert not lines()
    next(iter(train))
    assert "without the rows of" in (said := lines())[0] and "not isolated" in said[2]


@pytest.mark.parametrize(("name", "level"), [("streampack", logging.WARNING), (None, logging.ERROR)])
def test_a_level_silences_it(corpus, small, lines, name, level):
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        next(iter(PackedDataset(corpus, small)))
    finally:
        logger.setLevel(before)
    assert not lines()


def test_a_large_mixture_takes_few_lines_and_shows_no_credentials(tmp_path, texts, small, lines):
    write_files(tmp_path, texts[:20], 1)
    with Server(tmp_path) as server:
        url = f"{server.url.replace('://', '://me:secret@')}/{os.listdir(tmp_path)[0]}?token=secret"
        others = [Source(texts[:5].copy, weight=1) for _ in range(19)]
        next(iter(PackedDataset([Source(url, name=url, weight=1), *others], small, buffer_bytes=20_000)))
    said = lines()
    assert "(5.0%): found 1 file" in said[0] and "and 14 more sources" in said[6] and len(said) == 11
    assert "secret" not in str(said)


PROGRAM = """
import sys, torch.utils.data, streampack
dataset = streampack.PackedDataset(*sys.argv[1:], 512)
for epoch in range(2):
    dataset.set_epoch(epoch)
    list(torch.utils.data.DataLoader(dataset, num_workers=2))
with streampack.PackedLoader(streampack.PackedDataset(*sys.argv[1:], 512), 64, processes=1) as loader:
    list(loader), list(loader)
"""


@pytest.mark.slow
def test_it_shows_with_no_logging_set_up_and_once_for_all_workers_and_helpers(corpus, small_file):
    program = f"import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 1)\n{PROGRAM}"
    said = re.findall("^streampack: (.*)", finish(start_ranks(1, "-c", program, corpus, small_file))[0], re.MULTILINE)
    assert [line.split()[0] for line in said] == 2 * ["found", "blocks", "documents", "starting", "the"]
    assert said[9] == f"{said[4]}, in a helper process"
