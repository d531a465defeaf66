"""The README and the quick start run as written, and the manual names what exists. `make docs` checks its links."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import shell
import tiny
from helpers import read_lines

from lightrft_like.config import Config, RewardConfig, ServeConfig, dotted_fields, load_config
from lightrft_like.config.inference import EvalConfig
from lightrft_like.config.sweep import SweepConfig

MANUAL = sorted(f"docs/{path.name}" for path in shell.ROOT.glob("docs/*.md"))
KEYS = dict(item for root in (Config, EvalConfig, SweepConfig) for item in dotted_fields(root))
# page: the steps of each run that it leaves
PAGES = {
    "README.md": {"quickstart": 10, "brief": 2},
    "docs/quickstart.md": {"quickstart": 12, "with_brevity": 3, "mentions": 2},
}


def text_of(page):
    return (shell.ROOT / page).read_text()


def run_for_real(*command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(command, env=os.environ | {"PATH": path}, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.full)], ids=["tiny", "as-written"])
@pytest.mark.parametrize("page", PAGES)
def test_commands_and_snippets_run(page, real, tmp_path, monkeypatch):
    """But for installing, which test_install.py does, and for the command that needs GPUs."""
    shell.enter(tmp_path, monkeypatch)
    run = run_for_real if real else shell.run
    if not real:
        tiny.save_text_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for language, code in shell.blocks(page):
        if language == "python":
            Path("snippet.py").write_text(code)
            run("bash", "-c", "python snippet.py")
        elif language != "bash":
            assert any(text_of(path).startswith(code) for path in Path("examples/quickstart").iterdir())
        elif code.startswith("torchrun"):
            load_config(code.split()[-1]).check_for("train")
        elif "pip install" not in code:
            run("bash", "-eo", "pipefail", "-c", code)

    metrics = {path.parent.name: read_lines(path) for path in Path("out").glob("*/metrics.jsonl")}
    assert {name: lines[-1]["step"] for name, lines in metrics.items()} == PAGES[page]
    if real:
        assert metrics["quickstart"][-1]["eval/reward"] > metrics["quickstart"][0]["eval/reward"] + 0.4


def test_the_reference_has_every_setting():
    reference = runpy.run_path(str(shell.ROOT / "docs/conf.py"))["reference"]()
    server = [key for key, _ in dotted_fields(ServeConfig) if key.startswith("server.")]
    wanted = {*KEYS, *RewardConfig.model_fields, *server} - {"rewards"}
    assert not wanted - set(re.findall(r"^\| `([\w.]+)`", reference, re.MULTILINE))
    assert "| `strategy.zero_stage` | `3` | integer ≥ 1, ≤ 3 | For `deepspeed`: shard" in reference
    assert "| `run.max_steps` | `null` | integer > 0 or null |" in reference


@pytest.mark.parametrize("page", ["README.md", "examples/README.md", *MANUAL])
def test_settings_that_the_manual_names_exist(page):
    text = text_of(page)
    if Path(page).name == "migration.md":
        text = re.sub(r"^\| `[^|]*", "", text, flags=re.MULTILINE)  # the peers' own names
    sections = "|".join({key.split(".")[0] for key in KEYS})
    named = re.findall(rf"(?:`|--)((?:{sections})\.[a-z_.0-9]*[a-z_0-9])(?:: ([a-z_0-9]+)`)?", text)
    for key, value in named:
        if Path(key).suffix in (".yaml", ".sh", ".db", ".json", ".jsonl", ".safetensors", ".ground_truth"):
            continue  # a file, or verl's column
        mappings = [known for known in KEYS if key.startswith(f"{known}.")]
        assert mappings or any(f"{known}.".startswith(f"{key}.") for known in KEYS), key
        if value and key in KEYS and "Literal" in (kind := str(KEYS[key].annotation)):
            assert repr(value) in kind, f"{key}: {value}"


def test_messages_that_troubleshooting_quotes_exist():
    source = "".join(path.read_text() for path in shell.ROOT.glob("lightrft_like/**/*.py"))
    quoted = re.findall(r'^\| "(.+?)" \|', text_of("docs/troubleshooting.md"), re.MULTILINE)
    assert quoted
    assert not [message for message in quoted if message not in source]


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "examples/README.md"])
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text_of(page))
    assert targets
    assert not [target for target in targets if not (shell.ROOT / page).parent.joinpath(target).exists()]
