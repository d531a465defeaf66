"""The README's two commands, in either order. A stand-in for Python records what make asks of it."""

import shutil
import subprocess

import pytest
from shell import ROOT

PYTHON = """#!/usr/bin/env bash
if [[ $2 == venv ]]; then mkdir -p .venv/bin && cp "$0" .venv/bin/python; else echo "$*" >> calls; fi
"""
INSTALL_FOR_TRAINING = "-m pip install --constraint constraints.txt --editable ."
DEMO = "examples/demo/demo.py"


@pytest.fixture
def make(tmp_path):
    """Runs a target in a fresh tree, and returns the arguments of each call of the environment's Python."""
    (tmp_path / "tests").mkdir()
    for name in ("Makefile", "pyproject.toml", "requirements.txt", "constraints.txt", "tests/engines.txt"):
        shutil.copy2(ROOT / name, tmp_path / name)
    python = tmp_path / "python"
    python.write_text(PYTHON)
    python.chmod(0o700)

    def run(target):
        (tmp_path / "calls").write_text("")
        subprocess.run(["make", target, f"PYTHON={python}"], cwd=tmp_path, check=True)
        return (tmp_path / "calls").read_text().splitlines()

    return run


def test_the_demo_installs_only_what_training_needs_and_the_tests_add_the_rest(make):
    assert make("demo") == [INSTALL_FOR_TRAINING, DEMO]
    tools, engines, tests = make("test")
    assert ".[dev]" in tools
    assert "vllm" in engines
    assert tests.startswith("-m pytest")
    assert make("demo") == [DEMO]


def test_the_demo_installs_nothing_after_the_tests(make):
    *_, tests = make("test")
    assert make("demo") == [DEMO]
    assert make("test") == [tests]
