"""Exports (their type, their model card, uploading them), and what a run shows in the terminal."""

import base64
import functools
import io
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
import yaml
from helpers import ROWS, low_ids, settings_for
from huggingface_hub import HfApi, constants
from markdown_it import MarkdownIt
from rich.console import Console
from safetensors.torch import load_file

import lightrft_like
from lightrft_like.cli import main
from lightrft_like.config import load_config
from lightrft_like.config.commands import for_command
from lightrft_like.runs import hub, progress
from lightrft_like.runs.model_card import model_card
from lightrft_like.runs.state import read_state

HOSTILE = "```\n---\n# Title <img src=x> [a](b) \x1b[31m"


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    """A LoRA run, with what it printed. Importing DeepSpeed would fail it."""
    folder = tmp_path_factory.mktemp("my secret place")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = settings_for(llama, folder / "run", model__lora_rank=2, model__lora_targets="q_proj")
    terminal = io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "_console", Console(file=terminal, markup=False, soft_wrap=True))
        patch.setattr("logging.root.handlers", [])
        patch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: True)
        patch.setitem(sys.modules, "deepspeed", None)
        result = lightrft_like.train(settings, [low_ids], folder / "rows.jsonl", ROWS[:2])
    return result, terminal.getvalue()


def export(run, target, *flags):
    return main(["export", str(run[0].output_dir), str(target), *flags])


def parsed(card):
    """The header, and each section's code block."""
    _, header, body = card.split("---\n", 2)
    tokens = MarkdownIt().parse(body)
    inline = [child.type for token in tokens for child in token.children or []]
    assert set(inline) <= {"text", "code_inline"} and not any(token.type.startswith("html") for token in tokens)
    titles = [
        tokens[index + 1].content for index, token in enumerate(tokens) if token.tag == "h2" and token.nesting > 0
    ]
    blocks = [yaml.safe_load(token.content) for token in tokens if token.type == "fence"]
    return yaml.safe_load(header), dict(zip(titles, blocks, strict=True))


def test_bf16_is_the_merged_model_rounded_once(run, tmp_path):
    assert export(run, tmp_path / "half", "--dtype", "bf16") == 0
    full, half = (load_file(folder / "model.safetensors") for folder in (run[0].model_dir, tmp_path / "half"))
    assert {tensor.dtype for tensor in full.values()} == {torch.float32}
    assert half.keys() == full.keys() and all(torch.equal(half[key], full[key].bfloat16()) for key in full)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype="auto").dtype == torch.bfloat16
    assert export(run, tmp_path / "adapter", "--dtype", "bf16", "--no-merge") == 0
    assert {t.dtype for t in load_file(tmp_path / "adapter/adapter_model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(("folder", "library"), [("model", "transformers"), ("adapter", "peft")])
def test_a_card_says_how_the_model_was_made(run, llama, folder, library):
    result = run[0]
    card = (result.output_dir / folder / "README.md").read_text()
    header, sections = parsed(card)
    assert header == {"library_name": library, "tags": ["lightrft-like", "grpo"]}
    assert sections["Data"] == {"train": [{"path": "rows.jsonl"}], "eval": "rows that were passed from Python"}
    assert sections["Settings"].items() >= {"optim.learning_rate": 1e-3, "model.lora_rank": 2}.items()
    for name in ("reward", "eval/reward"):
        assert sections["Final figures"][name] == pytest.approx(result.metrics[-1][name], rel=1e-3)
    assert "secret" not in card and llama not in card


@pytest.mark.parametrize("base", ["org/model-1.5b", "/home/me/`<img src=x>`\n# y"])
def test_a_card_keeps_text_as_text_and_leaves_out_secrets_and_folders(run, tmp_path, base):
    checkpoint = shutil.copytree(run[0].output_dir / "checkpoints/step-000002", tmp_path / "alone")
    changes = {
        "model.path": base,
        "model.processor_kwargs": {"api_key": "HUSH", "cache": "/home/me/my files/cache"},
        "data.system_prompt": f"{HOSTILE} see /home/me/notes.txt or https://me:HUSH@host/a/b?key=HUSH",
        "rollout.engine": "vllm",
        "rollout.engine_options": {"anything": "HUSH"},
        "rewards": ["/home/me/mine.py:shaped", {"name": "remote", "url": "http://me:HUSH@host/HUSH"}],
    }
    config = for_command(load_config(read_state(checkpoint)["config"], changes), "train")
    card = model_card(checkpoint, config, "actor", is_adapter=False)
    header, sections = parsed(card)
    assert header.get("base_model") == (base if base.startswith("org") else None)
    assert list(sections) == ["Data", "Settings"]  # the metrics were not copied with the checkpoint
    assert sections["Settings"]["data.system_prompt"].startswith(f"{HOSTILE} see notes.txt or https://")
    assert [reward["name"] for reward in sections["Settings"]["rewards"]] == ["mine.py:shaped", "remote"]
    assert not any(text in card for text in ("HUSH", "home", "my files", "\x1b"))


@pytest.fixture
def stand_in_hub(monkeypatch):
    """The four requests of an upload, on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = {}
            if self.path == "/api/repos/create":
                server.created.append(json.loads(body))
                reply = {"url": f"{address}/me/{server.created[-1]['name']}"}
            elif self.path == "/api/models/me/tuned/preupload/main":
                paths = [file["path"] for file in json.loads(body)["files"]]
                reply = {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
            elif self.path == "/api/models/me/tuned/commit/main":
                uploads = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                server.files |= {file["path"]: base64.b64decode(file["content"]) for file in uploads}
                reply = {"commitUrl": f"{address}/me/tuned/commit/{'0' * 40}", "commitOid": "0" * 40}
            content = json.dumps(reply).encode()
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.created, server.files, server.status = [], {}, 200
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hub, "HfApi", functools.partial(HfApi, endpoint=address, token="hf_made_up"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_push_makes_a_private_repository_with_the_exports_files(run, stand_in_hub, tmp_path):
    assert export(run, tmp_path, "--push-to-hub", "tuned") == 0
    (request,) = stand_in_hub.created
    assert request.get("visibility") == "private" or request.get("private") is True  # by the client's version
    assert stand_in_hub.files == {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    assert {"README.md", "model.safetensors"} <= stand_in_hub.files.keys()


def test_a_bad_name_is_refused_first_and_a_failed_upload_keeps_the_export(run, stand_in_hub, tmp_path, capsys):
    assert export(run, tmp_path, "--push-to-hub", "a/b/c") == 2
    assert not stand_in_hub.created and not any(tmp_path.iterdir())
    stand_in_hub.status = 400
    assert export(run, tmp_path, "--push-to-hub", "me/tuned") == 2
    assert "is whole" in capsys.readouterr().err and (tmp_path / "model.safetensors").exists()


def test_the_terminal_shows_parameters_a_steps_figures_and_a_sample(run, llama):
    result, output = run
    base = transformers.AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    adapter = sum(t.numel() for t in load_file(result.output_dir / "adapter/adapter_model.safetensors").values())
    assert f"Training {adapter:,} of the model's {base + adapter:,} parameters" in output
    line = next(line for line in output.splitlines() if line.startswith("step 2/2  reward"))
    last = result.metrics[-1]
    assert f"length {last['completion_length']:.0f}  truncated {last['truncated']:.0%}" in line
    assert f"entropy {last['entropy']:.2f}" in line and f"grad {last['grad_norm']:.2g}" in line
    assert len(line) <= 100 and output.count("response:") == 1


def test_a_sample_is_shown_as_one_inert_line(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(progress._console, "_file", terminal)
    sample = {"prompt": "[bold]:smile:\x1b[2J\u202e", "completion": "a\nstep 9/9\r" + "b" * 500 + "end", "reward": None}
    progress.Display(0, 9, True).show_sample({"step": 1, "completion_length": 1, "tokens_per_second": 1}, [sample])
    lines = terminal.getvalue().splitlines()
    assert lines[1].endswith(r"[bold]:smile:\x1b[2J\u202e") and r"a\nstep 9/9\r" in lines[2]
    assert lines[2].endswith("bend") and len(lines) == 4 and max(map(len, lines)) <= 100
