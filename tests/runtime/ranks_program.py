"""What each process does in test_ranks.py: `ranks_program.py SCENARIO FOLDER TOKENIZER`."""

import copy
import json
import os
import signal
import sys
import time
from itertools import chain, islice, repeat
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import unique
from support import digests, real_tokens
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, Preemption, Source, StreamPackError
from streampack.errors import logger
from streampack.runtime import coordinator, lookups, votes
from streampack.runtime import store as our_store
from streampack.storage.sharing import once_a_job
from streampack.tokenization.encoder import Encoder


def dataset(name="corpus", **options):
    return PackedDataset(folder / name, tokenizer, 64, **{"buffer_bytes": 6000, **options})


def repeated_by(loader):
    stats = loader.stats if isinstance(loader, PackedLoader) else loader.dataset.runtime.registry.own.stats
    return stats.repeated_tokens


def finite_passes():
    results = {}
    cases = {name: PackedLoader(dataset(name), 4) for name in ("uneven", "one", "tiny")}
    cases["more lanes"] = PackedLoader(dataset("uneven", lanes=7), 1)
    cases["DataLoader"] = DataLoader(dataset("uneven"), 4)
    for name, loader in cases.items():
        for number in range(2):
            batches, before = [], repeated_by(loader)
            for batch in loader:
                dist.barrier()
                batches.append(batch)
            results[f"{name} {number}"] = {
                "shapes": [len(batch["labels"]) for batch in batches],
                "tokens": real_tokens(batches),
                "repeated": repeated_by(loader) - before,
            }
    return results


def uneven_ranks_and_two_loaders():
    """The loaders look alike, and differ in their text function. Only rank 0 saves, with no collective."""
    loaders = [
        PackedLoader(dataset(text=text, epochs=None), 4) for text in (lambda r: r["text"], lambda r: r["text"][:99])
    ]
    found = [digests(loader, 40 if rank == 0 else 40 + 25 * rank) for loader in loaders]
    dist.barrier()
    states = [loader.state_dict() for loader in loaders] if rank == 0 else None
    return {"states": states, "after": [found[i][40:] + digests(loader, 10) for i, loader in enumerate(loaders)]}


def save_with_dcp():
    loader = PackedLoader(early, 4)
    for _ in islice(loader, 30):
        dist.barrier()
    dcp.save({"loader": loader}, checkpoint_id=folder / "dcp")
    return [batch["input_ids"].tolist() for batch in islice(loader, 3)]


def load_with_dcp():
    loader = PackedLoader(early, 6)
    dcp.load({"loader": loader}, checkpoint_id=folder / "dcp")
    bookmarks = len(loader.state_dict()["bookmarks"])
    return {"bookmarks": bookmarks, "batches": [batch["input_ids"].tolist() for batch in islice(loader, 3)]}


def changing_run():
    """Each job changes the run, and rank 0 alone saves. The last one reads to the end."""
    job, path = json.loads(os.environ["JOB"]), folder / "changing.json"
    sources = [Source(folder / "words" / name, name=name, **options) for name, options in job["sources"].items()]
    loader = unique.loader(sources, json.loads(path.read_text()) if job["resumes"] else None, 2, **job["options"])
    batches = [dist.barrier() or batch for batch in islice(loader, job["steps"])]
    if rank == 0:
        path.write_text(json.dumps(loader.state_dict()))
    dist.barrier()
    words = list(unique.words_of(batches).elements())
    return {"steps": len(batches), "words": words, "repeated": loader.stats.repeated_tokens}


def rows_of(batch):
    return torch.cat([batch["input_ids"], batch["labels"]], 1).tolist()


def end_of_a_pass():
    """A job of some steps, or to the end of the second pass. Rank 0 alone looks at a block first, and alone saves."""
    job, path = json.loads(os.environ["JOB"]), folder / "ending.json"
    made = unique.dataset(folder / "lopsided", **job["options"])
    loader = PackedLoader(made, job["global_batch"] // world_size, peer_timeout=3)
    if job["resumes"]:
        loader.load_state_dict(json.loads(path.read_text()))
    elif rank == 0:
        next(iter(made))
    dist.barrier()
    passes = chain.from_iterable(repeat(loader, 2 - loader.state_dict()["pass"]))
    steps, ends = [], []
    for batch in islice(passes, job["steps"]):
        steps.append(rows_of(batch))
        ends.append(loader.is_at_end())
        dist.barrier()
    if rank == 0:
        path.write_text(json.dumps(loader.state_dict()))
    dist.barrier()
    return {"steps": steps, "ends": ends, "repeated": loader.stats.repeated_tokens}


def lagging_rank():
    """Rank 1 sets out when rank 0 has withdrawn most of the blocks that it could spare."""
    coordinator._STEPS_OFFERED = 1
    loader, rows = PackedLoader(unique.dataset(folder / "lopsided"), 6, peer_timeout=0.9), []
    for step, batch in enumerate(loader):
        rows += rows_of(batch)
        time.sleep(0.02 * (rank == int(os.environ["SLOW"])) * (1 + 150 * (step == 2)) + 0.02)
    return rows


def shared_lanes():
    """For each case: the first batches or a whole pass, and the bytes that this rank has tokenized for them."""
    coordinator._LONGEST_VALUE, encode, sizes, results = 200, Encoder.encode, [], []
    Encoder.encode = lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)
    for options, steps, is_late in json.loads(os.environ["JOB"]):
        made, before = unique.dataset(folder / "plain", **options), sum(sizes)
        with PackedLoader(made, 2, processes=0, peer_timeout=0.6 if is_late else 120) as loader:
            rows = []
            if is_late and rank:  # so rank 0 first has to build what it should borrow
                dist.barrier()
            for batch in islice(loader, steps):
                rows.append(rows_of(batch))
                if is_late and not rank and len(rows) == 30:
                    dist.barrier()
            dist.barrier()
            results.append({"rows": rows, "tokenized": sum(sizes) - before, "read": loader.stats.bytes})
    return results


def old_loans():
    """How many keys the store has after some windows, and after many more."""
    store, counts = dist.distributed_c10d._get_default_store(), []
    batches = iter(PackedLoader(unique.dataset(folder / "plain", lanes=1, epochs=None), 4, peer_timeout=0.6))
    for steps in (10, 100):
        for _ in islice(batches, steps):
            dist.barrier()
        time.sleep(0.8), dist.barrier()
        counts.append(store.num_keys())
    dist.barrier()
    return counts


def workers_in_a_group():
    def steps(dataset, count=None):
        return len(list(islice(DataLoader(dataset, 100, num_workers=1), count)))

    endless = dataset(epochs=None)
    errors = {"finite": error_of(lambda: steps(dataset()))}
    steps(endless, 4)
    errors["unfinished"] = error_of(lambda: steps(endless, 1))
    endless.set_epoch(1)
    return errors | {"remedy": steps(endless, 2)}


def tensor_parallel():
    return digests(PackedLoader(dataset(rank=rank // 2, world_size=2), 4))


def error_of(action):
    try:
        action()
    except StreamPackError as error:
        return str(error)


def misuse():
    errors = {"iterator from before the group": error_of(lambda: next(too_early))}
    errors["own seed"] = error_of(lambda: list(PackedLoader(dataset(seed=rank), 4, peer_timeout=1)))
    return errors


def peer_dies():
    def loop():
        for number, _ in enumerate(PackedLoader(dataset(), 4, peer_timeout=1.5)):
            if rank == int(os.environ["VICTIM"]) and number == 3:
                os._exit(0)

    return error_of(loop)


def store_host_freezes():
    logger.addHandler(handler := BufferingHandler(99))
    loader = PackedLoader(dataset(), 4, peer_timeout=1.5)
    batches, host = iter(loader), [os.getpid()]
    next(batches)
    dist.broadcast_object_list(host)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        return None
    try:
        time.sleep(0.3)
        state = loader.state_dict()
        return {"slot": state["slot"], "error": error_of(lambda: list(batches)), "log": handler.buffer[0].getMessage()}
    finally:
        os.kill(host[0], signal.SIGCONT)


def slow_rank():
    """Rank 1 begins late, in a store that holds what it said before a restart. Then it lags by over 64 passes."""
    store = dist.distributed_c10d._get_default_store()
    store.set("streampack/openings/1", json.dumps(["a place in the attempt before"]))
    store.set("streampack/alive/2/1", json.dumps([0, 99]))
    dist.barrier()
    loader = PackedLoader(dataset("one", epochs=None), 1, peer_timeout=1)

    def linger():
        for _ in islice(loader, 20):
            time.sleep(0.1)

    def hurry(passes):
        for number in passes:
            loader.set_epoch(number)
            next(iter(loader))

    if rank == 0:
        linger(), hurry(range(1, 71)), dist.barrier(), linger()
    else:
        dist.barrier(), linger()
    dist.barrier()
    most = store.num_keys()
    hurry(range(71 if rank == 0 else 1, 80))
    dist.barrier()
    deadline = time.monotonic() + 20
    while store.num_keys() > most / 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    dist.barrier()
    return {"most": most, "left": store.num_keys()}


def shared_listing():
    source = Source.from_hub("org/data", storage_options={"endpoint": os.environ["HUB"]})
    return PackedDataset(source, tokenizer).state_dict()["sources"]["files"]


def slow_look_up():
    """It takes three times as long as a rank may be silent, so only the heartbeat keeps the other from taking over."""
    lookups._SILENCE = 0.8
    dataset(), dist.barrier()
    return once_a_job("who is first", lambda: time.sleep(2.4) or [rank])


def signals():
    stops = []
    plain, copied = dataset(epochs=None), copy.deepcopy(dataset(epochs=None))
    cases = [(signal.SIGUSR1, False, plain), (signal.SIGTERM, True, plain), (signal.SIGUSR1, True, plain)]
    for epoch, (number, whole_group, blocks) in enumerate([*cases, (signal.SIGTERM, True, copied)]):
        blocks.set_epoch(epoch)
        with Preemption() as preemption:
            batches = iter(DataLoader(blocks, 2, num_workers=2))
            for step, _ in enumerate(batches):
                if step == 5 and whole_group:
                    os.killpg(os.getpid(), number)  # this process leads a group of its own
                    time.sleep(0.5)
                    digests(batches, 8)
                elif step == 5 and rank == 1:
                    os.kill(os.getpid(), number)
                if preemption.should_stop():
                    break
            del batches
        stops.append(step)
    with Preemption(time_limit=0.3 if rank else 999) as preemption:
        steps = next(step for step in range(2000) if time.sleep(0.01) or preemption.should_stop())
    return {"signalled": stops, "timed": steps, "restored": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL}


def signals_with_only_nccl():
    """The ranks drift apart, as CPUs do that never wait for their GPUs. Each in turn gets the signal."""
    dist.get_backend_config, dist.all_reduce, votes._STEPS_KEPT = lambda: "cuda:nccl", None, 30
    stops = []
    for signalled in range(world_size):
        with Preemption() as preemption:
            for step in range(100):
                if step % 10 == 0:
                    dist.barrier()
                if step == 41 and rank == signalled:
                    os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(0.2 * (step == 41 and rank == 1))
                if preemption.should_stop():
                    break
        stops.append(step)
    return stops


if __name__ == "__main__":
    scenarios, folder, tokenizer = sys.argv[1].split(","), Path(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    our_store.HEARTBEAT_SECONDS = coordinator.HEARTBEAT_SECONDS = 0.1
    coordinator._SWEEP_SECONDS = 0.3
    rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    early, too_early = dataset(), iter(PackedLoader(dataset(), 4))
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    results = {scenario: globals()[scenario]() for scenario in scenarios}
    (folder / f"rank{rank}.json").write_text(json.dumps(results))
    if {
        "misuse",
        "signals",
        "signals_with_only_nccl",
        "store_host_freezes",
        "slow_rank",
        "shared_listing",
        "slow_look_up",
        "workers_in_a_group",
    } & set(scenarios):
        dist.barrier()
