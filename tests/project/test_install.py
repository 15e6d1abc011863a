"""An install compiles the built-in engine where it can, and still works where it cannot."""

import os
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from support import ROOT

PROGRAM = """
import tokenizers, streampack.tokenization.adapter as adapter, streampack.tokenization.fast_engines as engines
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2, "?": 3}, [("a", "b")], unk_token="?"))
engine = engines.fast_engine(adapter.TokenizerAdapter(tokenizer), False)
print(engines.__file__, engine and engine.encode(["abba"]).ids.tolist())
"""


def run(program, folder=ROOT, **variables):
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, env=os.environ | variables, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return (done.stdout + done.stderr).decode()


def installed(folder, **variables):
    """What the program prints with the wheel that pip would build."""
    run(f"import hatchling.build as backend; backend.build_wheel({str(folder)!r})", **variables)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    output = run(PROGRAM, folder)
    assert str(folder) in output
    return output


@pytest.mark.slow
def test_without_a_compiler_the_tokenizer_does_the_work_until_another_install(tmp_path):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\necho "$@" | grep -q trial.c\n')  # it passes only the trial
    compiler.chmod(0o755)
    output = installed(tmp_path / "without", CC=str(compiler))
    assert "None" in output and "is not compiled for this machine. To compile it, repeat" in output
    output = installed(tmp_path / "with")
    assert "[2, 1, 0]" in output and "slower" not in output
    assert not next((tmp_path / "with").glob("*.whl")).name.endswith("-any.whl")


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", "false", "cc -x c++"])
def test_a_compiler_is_fetched_only_if_the_machine_has_none_and_there_is_a_wheel(compiler):
    program = "import hatchling.build as backend; print(*backend.get_requires_for_build_wheel(), sep='\\n')"
    needs = list(map(Requirement, filter(None, run(program, CC=compiler).splitlines())))
    assert [need.name for need in needs] == ["ziglang"] * (compiler != "cc")
    platforms = {"linux x86_64": True, "darwin arm64": True, "win32 AMD64": True, "freebsd14 amd64": False}
    for need in needs:
        for platform, is_wanted in (platforms | {"linux ppc64": False}).items():
            names = dict(zip(("sys_platform", "platform_machine"), platform.split(), strict=True))
            assert need.marker.evaluate(names) == is_wanted
