"""Every shipped configuration loads, and every example runs."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import launch
import pytest
import shell
from helpers import read_lines

import lightrft_like
from lightrft_like import load_config
from lightrft_like.config.commands import for_command
from lightrft_like.tools.terminal import printable

EXAMPLES = shell.ROOT / "examples"
# script: (its command, its configuration). Sorted backwards, a judge's sft comes before its GRPO.
RECIPES = {
    str(path.relative_to(shell.ROOT)): found.groups()
    for path in sorted(EXAMPLES.glob("*/*.sh"), reverse=True)
    if (found := re.search(r'recipe\.sh" (\w+) (\S+)', path.read_text()))
}
CHAINS = {"examples/reward_models/scalar_chain.sh": 3, "examples/reward_models/judge_chain.sh": 3}
# command: what it prints in the end
PROGRAMS = {
    "demo/demo.py": "Held-out accuracy",
    "charts/charts.py": "with shuffled pictures",
    "sentiment/sentiment.py": "Held-out sentiment",
    "maze/maze.py": "Escaped from",
    "calculator/calculator.py": "after GRPO",
    "spoken_digits/spoken_digits.py recordings": "after GRPO",
    "reward_models/pictures.py": "Held-out accuracy",
    "reward_models/clips.py recordings": "Held-out accuracy",
    "t5/t5.py ppo": "Largest log-prob gap",
    "random_walks/random_walks.py": "PPO:",
}
# Sets that the recipes download or expect, each with the made-up one in its layout.
STAND_INS = {
    "hiyouga/geometry3k": "geo3k",
    "declare-lab/audio-alpaca": "audio_alpaca",
    "trl-lib/Capybara": "dialogues",
    "data/avqa": "avqa",
    "data/video_qa": "video_qa",
    "data/HPDv3": "hpdv3",
    "data/ImageGen-CoT-Reward-5K": "imagegen_cot",
}


def variant(name, cpu):
    return EXAMPLES / f"{name.replace('/', '/cpu/' if cpu else '/')}.yaml"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One working directory for all, since some examples go on from others."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        shell.enter(folder, patch, shell.save_hub(tmp_path_factory.mktemp("hub")))
        shell.shrink(patch)
        for _, name in RECIPES.values():
            shell.call("python", "examples/samples.py", str(variant(name, cpu=True)))
        for name, samples in STAND_INS.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).symlink_to(folder / "out/samples" / samples)
        Path("gsm8k.jsonl").write_text(json.dumps({"question": "2 + 3?", "answer": "Add them.\n#### 5"}))
        Path("recordings").mkdir()
        for index in range(4):
            Path(f"recordings/{index % 2}_name_{3 * index}.wav").symlink_to(folder / f"out/samples/avqa/{index}.wav")
        yield folder


def own_data(config):
    is_gsm8k = config.data.train[0].path == "openai/gsm8k"
    return ["--data.train", "gsm8k.jsonl", "--data.eval", "gsm8k.jsonl"] * is_gsm8k


def assert_finished(folder):
    assert [line["step"] for line in read_lines(Path(folder, "metrics.jsonl")) if "grad_norm" in line] == [1]
    assert Path(folder, "model/model.safetensors").is_file()


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.yaml")), ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_shipped_configurations_are_valid(path):
    config = load_config(path)
    command = "reward" if "reward_models" in path.parts else "sft" if path.stem == "sft" else "train"
    for_command(config, command).check(eval_given=True)
    assert load_config(config) == config


def test_every_example_is_tested_and_in_the_index():
    scripts = {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.glob("*/*.sh")}
    programs = {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.glob("*/*.py") if "__main__" in path.read_text()}
    programs.remove("reward_models/reviews.py")  # the chains run it
    tested = {name.split()[0].removeprefix("examples/") for name in (*RECIPES, *CHAINS, *PROGRAMS)}
    assert scripts | programs == tested | {"mathvision/run.sh", "chat/chat.sh"}
    assert not [name for name in scripts | programs if name not in (EXAMPLES / "README.md").read_text()]


@pytest.mark.parametrize("script", RECIPES)
def test_the_cpu_variant_takes_the_same_path(script):
    def path(config):
        choices = (config.algorithm, config.rewards, config.strategy, len(config.rollout.tools), config.data.judge)
        return *choices, config.model.freeze_towers, config.reward_model.pooling

    large, small = (load_config(variant(RECIPES[script][1], cpu)) for cpu in (False, True))
    assert path(large) == path(small)


@pytest.mark.parametrize("cpu", [False, True], ids=["gpu", "cpu"])
@pytest.mark.parametrize("script", RECIPES)
def test_recipes_run(project, script, cpu):
    config = load_config(variant(RECIPES[script][1], cpu))
    shell.run(script, *own_data(config), "--run.seed", "7", CPU=str(int(cpu)), GPUS_PER_NODE="8")
    assert_finished(config.run.output_dir)
    stored = load_config(Path(config.run.output_dir, "config.yaml"))
    assert (stored.model.path, stored.run.seed) == (config.model.path, 7)


def test_the_chat_script_talks_to_the_result(project, capsys):
    shell.run("examples/chat/sft.sh", "--run.seed", "7", CPU="1")  # it may be done already
    capsys.readouterr()
    shell.run("bash", "-c", "echo Hello | examples/chat/chat.sh --rollout.max_new_tokens 5", CPU="1")
    (reply,) = lightrft_like.generate("out/cpu/chat/model", ["Hello"], max_new_tokens=5)
    assert capsys.readouterr().out == f"{printable(reply)}\n"


def test_the_mathvision_example_runs(project):
    row = {"question": "How many? <image1>", "options": [], "image": "0_chosen_image.png", "answer": "1"}
    (data := project / "out/samples/hpdv3/testmini.jsonl").write_text(json.dumps(row))
    shell.run("examples/mathvision/run.sh", "--data.train", data, GPUS_PER_NODE="1")
    assert_finished("out/mathvision")


@pytest.mark.parametrize("script", CHAINS)
def test_chains_run(project, script):
    folder = project / Path(script).stem
    shell.run(script, folder, PORT=str(launch.free_port()))
    runs = [path.parent for path in folder.glob("*/metrics.jsonl")]
    assert len(runs) == CHAINS[script]
    for run in runs:
        assert_finished(run)


@pytest.mark.parametrize("command", PROGRAMS)
def test_programs_run(project, command, capsys):
    shell.call("python", *f"examples/{command}".split())
    assert PROGRAMS[command] in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize("script", RECIPES)
def test_recipes_run_on_two_ranks(project, script):
    command, name = RECIPES[script]
    config, folder = load_config(variant(name, cpu=False)), f"two/{name}"
    settings = shell.smaller(config, command) | {"run.output_dir": folder}
    if name == "judge/grpo":
        settings["model.path"] = "two/judge/sft/model"
    flags = [*own_data(config), *(f"--{key}={value}" for key, value in settings.items())]
    job = {"CPU": "0", "GPUS_PER_NODE": "2", "MASTER_PORT": str(launch.free_port()), "PYTHON": sys.executable}
    done = subprocess.run([script, *flags], env=os.environ | job, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "on 2 cpu rank(s)" in done.stderr
    assert_finished(folder)


def test_the_calculator_works_out_arithmetic_and_nothing_else():
    calculator = runpy.run_path(str(Path(__file__).parents[1] / "examples/calculator/arithmetic.py"))["calculator"]
    assert [calculator(text) for text in ("(12.5 + 3) * 4 / 5", "0.1 + 0.2", "-6/2")] == ["12.4", "0.3", "-3"]
    for text in ("9**9**9", "print(1)", "'a' * 3"):
        with pytest.raises(ValueError, match="expected only numbers"):
            calculator(text)
