"""A plain install brings each fast engine where that has a wheel, and nowhere else."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ENGINES = {"fastokens", "nanotoken", "splintr-rs"}
WHEELS = {  # as published for the versions in constraints.txt
    ("linux", "x86_64", "cpython"): ENGINES,
    ("linux", "aarch64", "cpython"): ENGINES,
    ("linux", "ppc64le", "cpython"): {"fastokens"},
    ("linux", "ppc64", "cpython"): set(),
    ("linux", "s390x", "cpython"): set(),
    ("linux", "riscv64", "cpython"): set(),
    ("linux", "x86_64", "pypy"): set(),
    ("darwin", "arm64", "cpython"): ENGINES,
    ("darwin", "x86_64", "cpython"): ENGINES,
    ("win32", "AMD64", "cpython"): ENGINES,
    ("win32", "ARM64", "cpython"): {"splintr-rs"},
    ("freebsd14", "amd64", "cpython"): set(),
}


@pytest.mark.parametrize("platform", WHEELS, ids="-".join)
def test_a_plain_install_asks_for_the_engines_that_have_wheels(platform):
    environment = dict(zip(("sys_platform", "platform_machine", "implementation_name"), platform, strict=True))
    needs = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["fast"]])
    asked = {need.name for need in needs if not need.marker or need.marker.evaluate(environment)}
    assert asked & ENGINES == WHEELS[platform]
