"""`rollout.engine: file.py:Class`: the example trains and evaluates, and a faulty engine is named."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROWS, low_ids, settings_for, trajectories, untimed, weights

import lightrft_like
from lightrft_like import TrainingError, UserError, load_config
from lightrft_like.config import ModelConfig, RolloutConfig, StrategyConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt
from lightrft_like.distributed import World
from lightrft_like.engines import Request
from lightrft_like.engines.factory import make_engine
from lightrft_like.strategies import make_strategy

ROOT = Path(__file__).parents[1]
EXAMPLE_FILE = ROOT / "examples/own_engine/engine.py"
EXAMPLE = f"{EXAMPLE_FILE}:GenerateEngine"
VARIANTS = """
from contextlib import nullcontext
from lightrft_like.engines import Engine, Rollout
from lightrft_like.engines.native.engine import NativeEngine

class Stale(GenerateEngine):
    def load_weights(self, weights):
        list(weights)

class Unread(GenerateEngine):
    def load_weights(self, weights):
        next(weights)

class Native(NativeEngine):
    pass

class Unrelated:
    pass

class Unfinished(SimpleEngine):
    def sample(self, requests): ...

class Scripted(SimpleEngine):
    def __init__(self, config, pretrained, strategy, result=None):
        super().__init__(config, pretrained, strategy)
        self.result = result

    def load_weights(self, weights): ...

    def sample(self, requests):
        return eval(self.result)

class NoSuper(Scripted):
    def __init__(self, config, pretrained, strategy): ...

class Full(Engine):
    def __init__(self, config, pretrained, strategy, result):
        self.result = result

    def awake(self, model):
        return nullcontext()

    def submit(self, requests):
        (self.request,) = requests

    def collect(self, expecting=False):
        return eval(self.result, {"request": self.request, "sampled": Rollout.sampled, "Rollout": Rollout})
"""


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines") / "variants.py"
    path.write_text(EXAMPLE_FILE.read_text() + VARIANTS)
    return path


def train(llama, folder, engine, **overrides):
    overrides = {"optim__learning_rate": 1e-2, "rollout__engine": engine, **overrides}
    return lightrft_like.train(settings_for(llama, folder, **overrides), low_ids, ROWS)


def sample_once(llama, engine, prompt=None, **settings):
    config = RolloutConfig(engine=engine, max_new_tokens=3, **settings)
    strategy = make_strategy(StrategyConfig(), "fp32", World())
    made = make_engine(config, Pretrained(ModelConfig(path=llama)), strategy, 10)
    return made.generate([Request(prompt or Prompt([70, 71]), [(0,)], 1.0)])[0][0]


def test_the_shipped_example_trains(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    overrides = {"model.path": llama, "model.precision": "fp32", "run.output_dir": str(tmp_path), "run.max_steps": 1}
    config = load_config("examples/own_engine/grpo.yaml", overrides | {"rollout.group_size": 2})
    (line,) = lightrft_like.train(config).metrics
    assert line["logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    "overrides", [{"rollout__temperature": 0.7, "rollout__top_k": 20}, {"model__lora_rank": 2}], ids=["top-k", "lora"]
)
def test_it_samples_from_the_current_weights_and_resumes_exactly(llama, tmp_path, overrides):
    lines = train(llama, tmp_path / "whole", EXAMPLE, run__max_steps=3, **overrides).metrics
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    assert lines[-1]["kl"] > 1e-3, "the weights moved far more than the gap"
    for steps in (1, 3):
        train(llama, tmp_path / "resumed", EXAMPLE, run__max_steps=steps, **overrides)
    assert torch.equal(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


def test_its_greedy_evaluation_equals_the_native_engines(llama, tmp_path):
    def completions(name, engine):
        seen = []

        def note(completion_ids, **_):
            seen.extend(completion_ids)
            return [0.0] * len(completion_ids)

        config = {"model": {"path": llama, "precision": "fp32"}, "run": {"output_dir": str(tmp_path / name)}}
        config["rollout"] = {"engine": engine, "max_new_tokens": 6}
        lightrft_like.evaluate(config, rewards=note, data=ROWS)
        return sorted(seen)

    own = completions("own", EXAMPLE)
    assert len(own) == len(ROWS) and own == completions("native", "native")


def test_it_plays_episodes_in_the_context_that_is_trained(llama, tmp_path):
    limits = {"rollout__max_new_tokens": 200, "rollout__max_turn_tokens": 3, "rollout__environment": "launch:Hallway"}
    (line,) = train(llama, tmp_path, EXAMPLE, run__max_steps=1, **limits).metrics
    assert line["logprob_gap"] < 1e-4 and line["turns"] == 3


def test_a_subclass_of_the_native_engine_gives_the_same_run(llama, tmp_path, variants):
    train(llama, tmp_path / "own", f"{variants}:Native", rollout__cache_gb=0.1)
    train(llama, tmp_path / "native", "native")
    assert untimed(tmp_path / "own") == untimed(tmp_path / "native")
    assert trajectories(tmp_path / "own") == trajectories(tmp_path / "native")


def test_an_engine_that_ignores_new_weights_stops_the_run(llama, tmp_path, variants):
    with pytest.raises(TrainingError, match=r"(?s)log-probs differ from the trainer's.*`load_weights` leaves"):
        train(llama, tmp_path / "stale", f"{variants}:Stale")
    with pytest.raises(UserError, match="Unread: `load_weights` must read all weights"):
        train(llama, tmp_path / "unread", f"{variants}:Unread")


def test_a_completion_is_cut_at_a_stop_token_a_stop_string_or_the_limit(llama, variants):
    pretrained = Pretrained(ModelConfig(path=llama))
    end = min(pretrained.eos_ids)
    a, b, c = pretrained.tokenizer.convert_tokens_to_ids(list("abc"))
    for ids, stop, expected in [
        ([a, end, end, end], (), ([a, end], "stop")),
        ([a, b, c], ("ab",), ([a, b], "stop")),
        ([a, b, c, a], (), ([a, b, c], "length")),
    ]:
        options = {"result": f"[Completion({ids}, [-1] * {len(ids)})]"}
        rollout = sample_once(llama, f"{variants}:Scripted", stop=stop, engine_options=options)
        assert (rollout.ids, rollout.finish_reason) == expected


@pytest.mark.parametrize(
    ("name", "result", "message"),
    [
        ("Scripted", "None", "must return a list of 1, not None"),
        ("Scripted", "[]", "must return a list of 1, not a list of 0"),
        ("Scripted", "['text']", "must return Completions, not a str"),
        ("Scripted", "[Completion([70] * 3, [-1.0])]", "one log-prob for each token"),
        ("Scripted", "[Completion([70] * 3, None)]", "one log-prob for each token"),
        ("Scripted", "[Completion([70, 99999, 70], [-1.0] * 3)]", "99999 is not one of the tokenizer's ids"),
        ("Scripted", "[Completion([70.5] * 3, [-1.0] * 3)]", "70.5 is not one of the tokenizer's ids"),
        ("Scripted", "[Completion([70] * 3, [0.5] * 3)]", "0.5 is not a log-prob"),
        ("Scripted", "[Completion([70] * 3, [float('nan')] * 3)]", "nan is not a log-prob"),
        ("Scripted", "[Completion([70], [-1.0])]", "without a stop token"),
        ("Full", "None", "returned None, though requests are unfinished"),
        ("Full", "[]", "must return a dict"),
        ("Full", "{request: [sampled([70], [-1.0], 'stop')]}", "each only once"),
        ("Full", "{request: []}", "a list of 1 Rollouts"),
        ("Full", "{request: [[70]]}", "Rollout.sampled"),
        ("Full", "{request: [Rollout([70], None)]}", "one log-prob for each token"),
        ("Full", "{request: [sampled([-1], [-1.0], 'stop')]}", "-1 is not one of the tokenizer's ids"),
        ("Full", "{request: [sampled([70] * 4, [-1.0] * 4, 'length')]}", "must have from 1 to 3"),
        ("Full", "{request: [sampled([70], [-1.0], 'eos')]}", "'stop' or 'length', not 'eos'"),
    ],
)
def test_malformed_results_are_refused(llama, variants, name, result, message):
    with pytest.raises(UserError, match=f"rollout.engine: {name}: .*{message}"):
        sample_once(llama, f"{variants}:{name}", engine_options={"result": result})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Unrelated", {}, "is not an Engine"),
        ("Scripetd", {}, "Did you mean 'Scripted'"),
        ("Unfinished", {}, r"lacks the method\(s\) load_weights"),
        ("NoSuper", {}, r"must call super\(\).__init__"),
        ("Scripted", {"engine_options": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ("Full", {}, "missing a required argument: 'result'"),
        ("Scripted", {"cache_gb": 1}, "rollout.cache_gb has no effect on Scripted"),
        ("Native", {"tensor_parallel": 2}, "rollout.tensor_parallel has no effect on Native"),
        ("Scripted", {"first_token_temperature": 10}, "has no FIRE"),
        ("Scripted", {"prompt": Prompt([70], media={"pixel_values": torch.zeros(1)})}, "supports_media"),
    ],
)
def test_classes_and_settings_that_cannot_work_are_refused(llama, variants, name, settings, message):
    with pytest.raises(UserError, match=message):
        sample_once(llama, f"{variants}:{name}", **settings)


def test_the_manual_shows_the_example_as_it_is():
    _, code = EXAMPLE_FILE.read_text().split("\n\n", 1)
    assert code in (ROOT / "docs/engines.md").read_text()


def test_a_misspelt_engine_gets_a_suggestion(llama, tmp_path):
    with pytest.raises(UserError, match=r"rollout\.engine.*file\.py:Class.*Did you mean 'vllm'"):
        settings_for(llama, tmp_path, rollout__engine="vlm")


def test_importing_the_package_does_not_load_torch():
    code = "import sys, lightrft_like.engines; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
