"""Running shipped scripts as written, but small: on tiny models, and with their Python commands in this process."""

import dataclasses
import io
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tiny
import tiny_media
import transformers

from lightrft_like import cli, load_config
from lightrft_like.config.commands import for_command
from lightrft_like.trainers import setup

ROOT = Path(__file__).parents[1]
# It hands its arguments and its input to `run`, and waits for the status. A server needs a process of its own.
_SHIM = """#!/usr/bin/env bash
[[ $1 != serve-reward ]] || exec "{python}" -m lightrft_like "$@"
cat > "{folder}/input"
printf '%s\\0' "${{0##*/}}" "$@" > "{folder}/asked"
exit "$(< "{folder}/answered")"
"""


def blocks(page):
    """The language and the code of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run(*command, **environment):
    """Bash runs the script. Starting Python with torch for each of its commands would take minutes in all."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.mkfifo(asked := folder / "asked"), os.mkfifo(answered := folder / "answered")
        for program in ("python", "lightrft-like", "torchrun"):
            (folder / program).write_text(_SHIM.format(python=sys.executable, folder=folder))
            (folder / program).chmod(0o700)
        environment = os.environ | environment | {"PYTHON": "python", "PATH": f"{folder}:{os.environ['PATH']}"}
        wrapped = ["bash", "-c", '"$@"; status=$?; : > "$0"; exit $status', asked, *command]
        with subprocess.Popen(wrapped, env=environment, stdin=subprocess.DEVNULL) as script:
            while words := asked.read_text().split("\0")[:-1]:
                try:
                    with mock.patch("sys.stdin", io.StringIO((folder / "input").read_text())):
                        answered.write_text(str(call(*words)))
                except BaseException:
                    answered.write_text("1"), asked.read_text()
                    raise
        assert script.returncode == 0


def call(program, *words):
    """Runs a command in this process. A launch by torchrun becomes a single rank."""
    if program == "torchrun":
        words = ("-m", "torch.distributed.run", *words)
    if words[:2] == ("-m", "torch.distributed.run"):
        parser = pkgutil.resolve_name("torch.distributed.run:get_args_parser")()
        given = parser.parse_args(words[2:])
        words = (*["-m"] * given.module, given.training_script, *given.training_script_args)
    if program == "lightrft-like":
        return cli.main(words)
    if words[:2] == ("-m", "lightrft_like"):
        return cli.main(words[2:])
    with mock.patch("sys.argv", list(words)):
        runpy.run_path(words[0], run_name="__main__")
    return 0


def save_hub(folder):
    """Tiny models under the names of real ones. A folder of such a name in the working directory is taken first."""
    text = tiny.save_text_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=2048)
    for name in ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct"):
        path = tiny.save_text_model(folder / name, max_position_embeddings=2048)
        Path(path, "chat_template.jinja").write_text((ROOT / "tests/tools.jinja").read_text())
    for name in ("openai-community/gpt2", "distilbert/distilgpt2"):
        Path(tiny.save_text_model(folder / name, "gpt2-learned-positions"), "chat_template.jinja").unlink()
    tiny.save_t5(folder / "google/flan-t5-small")
    for name, family in {
        "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "smolvlm2",
        "Qwen/Qwen2.5-VL-7B-Instruct": "qwen2.5-vl",
        "Qwen/Qwen2-Audio-7B-Instruct": "qwen2-audio",
    }.items():
        tiny_media.save_media_model(folder / name, family)
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    whisper = transformers.WhisperConfig(decoder_layers=1, decoder_attention_heads=2, **sizes)
    transformers.WhisperModel(whisper).save_pretrained(folder / "openai/whisper-tiny")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        text, id2label={0: "NEGATIVE", 1: "POSITIVE"}
    )
    for part in (classifier, tiny.make_tokenizer()):
        part.save_pretrained(folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    return folder


def enter(folder, monkeypatch, hub=None):
    """Work in `folder` as if it were the project's."""
    for path in [ROOT / "examples", *(hub.iterdir() if hub else ())]:
        (folder / path.name).symlink_to(path)
    monkeypatch.chdir(folder)


def shrink(monkeypatch):
    """Jobs are checked as written, and then run for a step on a few short rows."""
    whole = setup.run

    def small(plan, data, eval_data):
        command = plan.config.command
        config = for_command(load_config(plan.config, smaller(plan.config, command)), command)
        return whole(dataclasses.replace(plan, config=config), few(data), few(eval_data))

    def few(rows):
        return rows[:: 1 + len(rows) // 12] if isinstance(rows, list) else rows

    monkeypatch.setattr(setup, "run", small)


def smaller(config, command):
    # A tiny processor has sizes of its own.
    sizes = {"run.max_steps": 1, "model.processor_kwargs": {}}
    if config.data.eval:
        sizes["data.max_eval_rows"] = 2
    if config.reward_model.layer > 0:
        sizes["reward_model.layer"] = 1
    if command != "train":
        return sizes | {"data.rows_per_step": 2}
    sizes["rollout.max_new_tokens"] = min(config.rollout.max_new_tokens, 12)
    return sizes | {"rollout.prompts_per_step": 2, "optim.updates_per_step": min(config.optim.updates_per_step, 2)}
