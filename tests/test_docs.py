"""The README and the guides run as written, and the manual names what exists. `make docs` checks its links."""

import inspect
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import chat_families
import pytest
import shell
import tiny
import tiny_media
from helpers import read_lines

from lightrft_like.config import Config, RewardConfig, ServeConfig, dotted_fields, load_config
from lightrft_like.config.commands import for_command
from lightrft_like.config.inference import EvalConfig
from lightrft_like.config.sweep import SweepConfig
from lightrft_like.trainers.ppo import PPOTrainer

MANUAL = sorted(f"docs/{path.name}" for path in shell.ROOT.glob("docs/*.md"))
KEYS = dict(item for root in (Config, EvalConfig, SweepConfig) for item in dotted_fields(root))
# page: the steps of each run that it leaves
PAGES = {
    "README.md": {"quickstart": 10, "brief": 2},
    "docs/quickstart.md": {"quickstart": 12, "with_brevity": 3, "mentions": 2},
    "docs/thinking-models.md": {"thinking": 1, "short_reasoning": 1, "worked": 1},
    "docs/vision-models.md": {"colours": 2},
    "docs/laptop-to-gpus.md": {"laptop": 4},
    "docs/branching.md": {"trunk": 4, "slower": 4},
}
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN3 = "Qwen/Qwen3-0.6B"
# The thinking model is too large to train in a test.
RUNS = [pytest.param(page, False, id=f"{page}-tiny") for page in PAGES] + [
    pytest.param(page, True, id=f"{page}-as-written", marks=pytest.mark.full)
    for page in PAGES
    if page != "docs/thinking-models.md"
]


def text_of(page):
    return (shell.ROOT / page).read_text()


def run_for_real(*command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(command, env=os.environ | {"PATH": path}, stdin=subprocess.DEVNULL, check=True)


def save_stand_ins(page):
    """Tiny models, in folders with the names of the real models that the page uses."""
    text = text_of(page)
    if QWEN3 in text:
        Path(QWEN3).parent.mkdir()
        Path(chat_families.save("qwen3", ".")).rename(QWEN3)
    elif SMOL_VLM in text:
        tiny_media.save_media_model(Path(SMOL_VLM), "smolvlm")
    else:
        tiny.save_text_model(SMOL_LM)


@pytest.mark.parametrize(("page", "real"), RUNS)
def test_commands_and_snippets_run(page, real, tmp_path, monkeypatch):
    """Except for those that install, which test_install.py covers, and those that need GPUs."""
    shell.enter(tmp_path, monkeypatch)
    run = run_for_real if real else shell.run
    if not real:
        save_stand_ins(page)
    if QWEN3 in text_of(page):
        shell.shrink(monkeypatch)  # a random model would write every response to its limit
    for language, code in shell.blocks(page):
        if language == "python":
            Path("snippet.py").write_text(code)
            run("bash", "-c", "python snippet.py")
        elif language != "bash":
            assert any(text_of(path).startswith(code) for path in Path("examples/quickstart").iterdir())
        elif code.startswith("torchrun --nproc-per-node 8"):
            for_command(load_config(code.split()[-1]), "train").check()
        elif not code.startswith(("pip install", "make demo")):
            run("bash", "-eo", "pipefail", "-c", code)

    metrics = {path.parent.name: read_lines(path) for path in Path("out").glob("*/metrics.jsonl")}
    assert {name: lines[-1]["step"] for name, lines in metrics.items()} == PAGES[page]
    if real and "quickstart" in metrics:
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
            assert (value if value.isdigit() else repr(value)) in kind, f"{key}: {value}"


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


def test_every_page_is_in_the_index_and_the_readme():
    pages = {Path(page).stem for page in MANUAL} - {"index"}
    in_index = set(re.findall(r"^[a-z-]+$", text_of("docs/index.md"), re.MULTILINE))
    in_readme = set(re.findall(r"^\| \[.*\]\(docs/(.*)\.md\)", text_of("README.md"), re.MULTILINE))
    assert pages <= in_index
    assert pages - in_readme == {"examples", "contributing", "changelog"}  # the README links to their sources


@pytest.mark.parametrize("page", MANUAL)
def test_pages_show_no_directives_as_plain_markdown(page):
    visible = re.sub(r"<!--.*?-->", "", text_of(page), flags=re.DOTALL)
    assert not re.findall(r"^(?:```\{|:::).*|\{(?:ref|doc|func|class|py:\w+)\}`", visible, re.MULTILINE)


def test_the_built_manual_gets_the_hidden_directives():
    reveal = runpy.run_path(str(shell.ROOT / "docs/plain_markdown.py"))["reveal_directives"]
    comment = "<!-- In the built manual, this replaces the paragraph above.\n```{include} a.md\n```\n-->"
    source = [f"Stays.\n\nSee\na.md.\n\n{comment}\n"]
    reveal(None, "page", source)
    assert source == ["Stays.\n\n```{include} a.md\n```\n\n"]


PACKAGE = shell.ROOT / "lightrft_like"
# These two describe the code, so every folder that they name is a source folder. Elsewhere, data/ may be a user's.
PAGES_ON_THE_CODE = ["docs/architecture.md", "CONTRIBUTING.md"]


def source_paths(page):
    """The files and folders of the project that a page names, in prose or in code."""
    subpackages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    for name in re.findall(r"(?<![\w./-])\w+/[\w./-]*", text_of(page)):
        name = name.rstrip(".")
        first = name.split("/")[0]
        if first in ("benchmarks", "docs", "examples", "lightrft_like", "tests"):
            yield shell.ROOT / name
        elif first in subpackages and (name.endswith(".py") or page in PAGES_ON_THE_CODE):
            yield PACKAGE / name


def test_source_paths_that_the_manual_names_exist():
    pages = ["README.md", "CONTRIBUTING.md", "examples/README.md", *MANUAL]
    named = [(page, path) for page in pages for path in source_paths(page)]
    assert ("docs/architecture.md", PACKAGE / "trainers/ppo.py") in named
    assert not [(page, str(path)) for page, path in named if not path.exists()]


@pytest.mark.parametrize("page", PAGES_ON_THE_CODE)
def test_classes_and_functions_are_in_the_files_that_the_manual_says(page):
    named = re.findall(r"`(\w+)` in `(\w+/[\w/]+\.py)`", text_of(page))
    assert named
    for name, path in named:
        assert re.search(rf"^(class|def) {name}\b", (PACKAGE / path).read_text(), re.MULTILINE), (name, path)


def test_the_architecture_page_shows_the_step_as_it_is():
    step = textwrap.dedent(inspect.getsource(PPOTrainer.step))
    assert ("python", step) in shell.blocks("docs/architecture.md")


def test_the_architecture_page_lists_every_package():
    packages = {f"`{path.parent.name}/`" for path in PACKAGE.glob("*/__init__.py")}
    assert not [package for package in packages if package not in text_of("docs/architecture.md")]
