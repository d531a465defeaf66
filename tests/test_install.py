"""What a newcomer gets: the committed tree, installed into a fresh environment with its declared dependencies only."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import read_lines
from shell import ROOT, blocks

pytestmark = pytest.mark.full  # it downloads torch, and needs 6 GB for each installer
UV = [sys.executable, "-m", "uv"]
JOB = """train --model.path HuggingFaceTB/SmolLM2-135M-Instruct --data.train sums.csv --rewards [math,mine.py:variety]
    --rollout.prompts_per_step 1 --rollout.max_new_tokens 12 --run.max_steps 1"""


def run(*command, cwd=None):
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    outside["PIP_COMPILE"] = "0"  # it would compile all of torch
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    run(*UV, "build", cwd=clone)  # the source archive, and from that the wheel
    return next(clone.glob("dist/*.whl"))


@pytest.fixture(scope="module", params=["uv", "pip"])
def environment(request, clone):
    """Its folder, and its installer. Both sources go into one, which saves unpacking torch again."""
    folder = clone / ".venv"
    if request.param == "pip":
        (install,) = [code for _, code in blocks("docs/installation.md") if "pip install" in code]
        run("bash", "-ec", install, cwd=clone)
        yield folder, lambda verb, *words: run(folder / "bin/pip", verb, *["-y"] * (verb == "uninstall"), *words)
    else:
        run(*UV, "venv", "--python", sys.executable, folder)
        yield folder, lambda verb, *words: run(*UV, "pip", verb, "--python", folder, *words)
    shutil.rmtree(folder)


def test_the_wheel_holds_every_file_of_the_package_and_no_other(clone, wheel):
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(run("git", "ls-files", "lightrft_like", cwd=clone).split())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(environment, source, clone, wheel, tmp_path):
    folder, installer = environment
    installer("uninstall", "lightrft-like")
    installer("install", wheel if source == "wheel" else f"git+{clone.as_uri()}")
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 2 + 3?,5\n")
    (tmp_path / "mine.py").write_text("def variety(completions):\n    return [len(set(c)) / 99 for c in completions]\n")

    run(folder / "bin/lightrft-like", *JOB.split(), cwd=tmp_path)

    (line,) = read_lines(tmp_path / "out/metrics.jsonl")
    assert line["grad_norm"] > 0
    assert line["reward/math"] > 0
    assert "What is 2 + 3?" in read_lines(next(tmp_path.glob("out/trajectories/*.jsonl")))[0]["prompt"]
    assert (tmp_path / "out/report.html").stat().st_size
    assert (tmp_path / "out/model/model.safetensors").stat().st_size
    where = run(folder / "bin/python", "-c", "import lightrft_like; print(lightrft_like.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(folder)
    shutil.rmtree(tmp_path / "out")
