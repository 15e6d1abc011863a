"""The Hub's quotas, redirects and tokens, against a stand-in that behaves as the Hub is documented to."""

from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from servers import Server
from support import digests, documents, jsonl, needs, put, run_python, stream_of, trained_texts, write, write_files

from streampack import DataError, PackedDataset, PackedLoader, Source
from streampack.runtime import lookups
from streampack.runtime.store import Store

COMMIT = "d" * 40


@pytest.fixture
def hub(tmp_path):
    with Server(tmp_path) as hub, Server(tmp_path) as hub.cdn:
        hub.commits, hub.cdn.epoch = [COMMIT], 0
        (tmp_path / COMMIT).mkdir()
        yield hub


def from_hub(hub, token=None, **options):
    return Source.from_hub("org/data", storage_options={"endpoint": hub.url, "token": token}, **options)


def loader_of(source, tokenizer):
    return PackedLoader(PackedDataset(source, tokenizer, 64, buffer_bytes=8000), 16)


def test_a_source_from_the_hub_can_be_named(hub, small, texts):
    write(hub.root / COMMIT / "train.jsonl", texts[:9])
    with pytest.raises(TypeError, match=r"source_name='web'.*config='web'"):
        from_hub(hub, name="web")
    loader = loader_of(from_hub(hub, source_name="web"), small)
    assert next(loader) and list(loader.progress()) == ["web"]
    assert Source.from_hub(name="org/data").name is None


def test_a_signed_url_is_used_unchanged_until_it_is_refused(hub, small, texts):
    folder = write_files(hub.root / COMMIT, texts, 3)
    expected, loader = digests(loader_of(folder, small)), loader_of(from_hub(hub, "dummy"), small)
    head = digests(loader, 5)
    assert (hub.count("api"), hub.count("resolvers")) == (2, 3) and len(hub.cdn.requests) > 30
    hub.cdn.epoch += 1
    assert head + digests(loader) == expected and hub.count("resolvers") == 6


def test_a_few_refusals_from_the_cdn_pass_and_many_do_not(hub, small, texts):
    write(hub.root / COMMIT / "a.jsonl.gz", texts)
    hub.cdn.fault = lambda number: 403 if number < 3 else None
    assert trained_texts(from_hub(hub), small) == texts
    hub.cdn.fault = lambda number: 403
    with pytest.raises(DataError, match="HTTP 403") as caught:
        stream_of(from_hub(hub), small)
    assert "Signature" not in str(caught.value)


@needs("huggingface_hub", "1")
def test_a_netrc_entry_beside_a_token_that_rotates(hub, small, texts, monkeypatch, tmp_path_factory):
    netrc = put(tmp_path_factory.mktemp("home") / "netrc", "machine 127.0.0.1 login user password other\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("HF_TOKEN", "first")
    hub.token = "first"
    write(hub.root / COMMIT / "a.jsonl.gz", texts)
    dataset = PackedDataset(from_hub(hub), small)
    monkeypatch.setenv("HF_TOKEN", "second")
    hub.token = "second"
    assert len(list(dataset)) > 9


def test_waiting_for_the_rate_limit_is_no_failure(hub, small, texts, caplog, pauses):
    def skip_pauses(number):
        while pauses:
            hub.window_began -= pauses.pop()

    write_files(hub.root / COMMIT, texts, 4, "jsonl.gz")
    hub.quotas, hub.page_size, hub.fault = {"api": 2, "resolvers": 3}, 2, skip_pauses
    assert trained_texts(from_hub(hub, retry_seconds=30), small) == texts
    assert "the rate limit for api requests to reset" in caplog.text and "trying again" not in caplog.text
    assert hub.count("api") <= 5


def test_a_card_with_two_hundred_paths_takes_two_requests(hub, small):
    names = [f"part {number}/data.jsonl" for number in range(200)]
    for name in names:
        write(hub.root / COMMIT / name, [name])
    hub.card = {"configs": [{"config_name": "default", "data_files": names}]}
    for source in (
        from_hub(hub),
        Source([f"hf://datasets/org/data/{n}" for n in names], storage_options={"endpoint": hub.url}),
    ):
        hub.requests.clear()
        assert len(PackedDataset(source, small).runtime.spec.sources[0].corpus.files) == 200
        assert len(hub.requests) == 2


@pytest.mark.parametrize("path", ["", "/en", "/en/", "/en/*", "/*/*.jsonl", "/**/b*", "/en/a.jsonl", "/e?/[ab].jsonl"])
def test_a_path_on_the_hub_means_what_it_means_on_disk(hub, small, path):
    for name in ("en/a.jsonl", "en/b.jsonl", "en/deep/b.jsonl", "fr/a c.jsonl", "top.jsonl"):
        write(hub.root / COMMIT / name, [name])
    remote = Source(f"hf://datasets/org/data{path}", storage_options={"endpoint": hub.url})
    assert trained_texts(remote, small) == trained_texts(f"{hub.root}/{COMMIT}{path}", small)


def test_a_plain_path_keeps_its_commit_within_a_job(hub, small):
    write(hub.root / COMMIT / "a.jsonl", ["old"])
    dataset = PackedDataset(Source("hf://datasets/org/data/a.jsonl", storage_options={"endpoint": hub.url}), small)
    write(hub.root / ("e" * 40) / "a.jsonl", ["new"])
    hub.commits.append("e" * 40)
    assert small.decode(next(iter(dataset))["input_ids"]).startswith("old")


@pytest.mark.slow
def test_offline_mode_is_named_at_once(hub, small_file):
    program = """
import sys
from streampack import DataError, PackedDataset, Source
try:
    PackedDataset(Source.from_hub("org/data"), sys.argv[1])
except DataError as error:
    print(error)
"""
    output = run_python(program, small_file, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 1})
    assert "HF_HUB_OFFLINE is set" in output and "trying again" not in output and not hub.requests


def test_ranks_share_the_look_into_a_few_files(hub, small, texts, become_rank):
    write_files(hub.root / COMMIT, texts, 9, "parquet")
    states = [become_rank() or PackedDataset(from_hub(hub), small).state_dict() for _ in range(4)]
    assert (hub.count("api"), hub.count("resolvers")) == (2, 9) and states == states[:1] * 4


@pytest.mark.parametrize("text", ["text", lambda row: row["text"]])
def test_ranks_share_the_samples_of_rows_and_what_they_show(hub, small, become_rank, text):
    write(hub.root / COMMIT / "lines" / "a.jsonl", [" = Title = \n", "", " A line. \n"] * 30)
    write(hub.root / COMMIT / "ended" / "a.jsonl", [f"{each}<|endoftext|>" for each in documents(9)])
    for folder, remedy in {"lines": "join_rows=", "ended": "special_tokens="}.items():
        source = Source(f"hf://datasets/org/data/{folder}", text=text, storage_options={"endpoint": hub.url})
        for is_first in (True, False):
            become_rank(), hub.requests.clear()
            with pytest.raises(DataError, match=remedy):
                next(iter(loader_of(source, small)))
            assert hub.count("resolvers") == is_first


def test_another_rank_takes_over_a_look_up_from_one_that_died_or_failed(monkeypatch):
    monkeypatch.setattr(lookups, "_SILENCE", 0.2)
    store = Store(dist.HashStore)
    dead, second, third = (lookups.SharedLookups(store) for _ in range(3))
    monkeypatch.setattr(dead, "_compute", lambda key, compute: None)
    dead("files", list)
    assert second("files", lambda: ["second"]) == third("files", lambda: ["third"]) == ["second"]
    with pytest.raises(ZeroDivisionError):
        second("files", lambda: 1 / 0)
    assert third("files", lambda: ["third"]) == ["third"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_512_ranks_on_25000_files_stay_within_the_quotas(hub, gpt2, become_rank, format):
    """One rank starts for all. Another reads its share of five minutes at 20M tokens a second."""
    rows, path = documents(20_000, lines=12), hub.root / f"shard.{format}"
    if format == "jsonl":
        put(path, jsonl(rows) * 6)
    else:
        pq.write_table(pa.table({"text": rows * 6}), path, row_group_size=1000, compression="none")
    hub.copies = {f"data/{number:05}.{format}": path.name for number in range(25_000)}
    source, ranks, resolves = from_hub(hub), 512, []
    for rank, steps in ((7, 1), (300, 20_000_000 * 300 // ranks // (8 * 4096))):
        become_rank()
        before = hub.count("resolvers")
        with PackedLoader(PackedDataset(source, gpt2, 4096, rank=rank, world_size=ranks, epochs=None), 8) as loader:
            assert len(list(islice(loader, steps))) == steps
        resolves.append(hub.count("resolvers") - before)
    print(format, path.stat().st_size, "bytes a file;", hub.count("api"), "API requests; resolves by rank:", resolves)
    assert hub.count("api") == 26 and resolves[0] + resolves[1] * ranks <= 5000
