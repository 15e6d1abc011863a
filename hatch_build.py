"""Compiles the C files while streampack is installed. If that fails, the install goes on without it."""

import runpy
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILED = "streampack/compiled"
BUILD = runpy.run_path(str(Path(__file__).parent / COMPILED / "build.py"))
ZIG = (  # only where it has a wheel, or pip would stop
    "ziglang>=0.13; (sys_platform == 'linux' or sys_platform == 'darwin' or sys_platform == 'win32') and ("
    + " or ".join(f"platform_machine == '{name}'" for name in ("x86_64", "aarch64", "arm64", "AMD64", "ARM64"))
    + ")"
)


class EngineHook(BuildHookInterface):
    """It uses the machine's C compiler, or else has pip fetch one for the length of the install."""

    def dependencies(self):
        return [] if BUILD["own_compiler"]() else [ZIG]

    def initialize(self, version, build_data):
        self._scratch = tempfile.TemporaryDirectory()
        folder = BUILD["FOLDER"] if version == "editable" else Path(self._scratch.name)
        try:
            library = BUILD["compile_library"](BUILD["own_compiler"]() or BUILD["ZIG"], folder)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"streampack will tokenize more slowly, as its engine did not compile. {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"{COMPILED}/{library.name}"
            build_data |= {"pure_python": False, "infer_tag": True}

    def finalize(self, version, build_data, artifact_path):
        self._scratch.cleanup()
