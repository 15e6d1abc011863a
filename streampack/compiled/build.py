"""Compiling the C files. The install runs this file, so it imports only what comes with Python."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
# A C compiler that pip can fetch. By default it would use all that this very CPU can do, which another node's may not.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
_OPTIONS = ["-std=c11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]


def library_name() -> str:
    """After its source and its platform, so that one which does not fit is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.rglob("*.[ch]")))
    return f"library-{hashlib.sha256(sources).hexdigest()[:12]}-{sys.platform}-{platform.machine().lower()}.so"


def own_compiler() -> list[str] | None:
    """The machine's, if it has one that works."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if sys.platform == "win32" or not shutil.which(command[0]):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "trial.c").write_text("#include <stdlib.h>\nint *trial(void) { return malloc(4); }\n")
        trial = subprocess.run([*command, *_OPTIONS, "trial.c", "-o", "trial.so"], cwd=scratch, capture_output=True)
    return None if trial.returncode else command


def compile_library(compiler: list[str], folder: Path) -> Path:
    """Raises CalledProcessError if the compiler fails."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # a running job may have the old file mapped
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
        made, sources = Path(scratch, library_name()), sorted(FOLDER.rglob("*.c"))
        subprocess.run([*compiler, *_OPTIONS, *sources, "-o", made], env=os.environ | caches, check=True)
        return made.replace(folder / made.name)
