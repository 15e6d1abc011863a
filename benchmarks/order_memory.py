"""The peak memory of one rank with the default settings. It is meant for a new process, and needs Linux."""

import re
from pathlib import Path

from harness import BATCH, BLOCK, GPT2

from streampack import PackedDataset, PackedLoader, Source


def peak():
    """In GB, and of the whole process: that is what a job is killed for."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def read(sources, text_bytes, options):
    """The peak after the first 50 MB of text, and after `text_bytes`."""
    source = [Source(data, weight=1, allow_copies=True) for data in sources]
    early = None
    with PackedLoader(PackedDataset(source, GPT2, BLOCK, epochs=None, **options), BATCH) as loader:
        for step, _ in enumerate(loader):
            if step % 100 == 0:
                if early is None and loader.stats.bytes >= 50e6:
                    early = peak()
                if loader.stats.bytes >= text_bytes:
                    break
    return {"early": early, "peak": peak()}
