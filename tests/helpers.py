"""What the tests share: the stock forward pass as an independent answer, and short ways to build things."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from lightrft_like.config import DataConfig, ModelConfig, OptimConfig, RolloutConfig, StrategyConfig, load_config
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group, Prompt, Rollout
from lightrft_like.data.validation import validate
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.models.loading import ModelLoader
from lightrft_like.strategies import make_strategy

ROWS = [{"prompt": f"{a} and {'x' * b}?", "answer": str(a + b)} for a in range(3) for b in range(2)]


def loader_of(path, samples=(), **settings):
    config = ModelConfig(path=path, **settings)
    return ModelLoader(config, Pretrained(config), samples, World())


def actor_of(path, samples=(), **settings):
    return loader_of(path, samples, **settings).actor()


def stock_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


def stock_distribution(model, prompt_ids, ids, temperature=1.0, **media):
    """[len(ids), vocabulary] log-probs, from one ordinary forward pass on one sample."""
    whole = torch.tensor([prompt_ids + ids])
    logits = model(input_ids=whole, attention_mask=torch.ones_like(whole), use_cache=False, **media).logits
    return (logits[0, len(prompt_ids) - 1 : -1] / temperature).log_softmax(-1)


def stock_logprobs(model, prompt_ids, ids, temperature=1.0, **media):
    return stock_distribution(model, prompt_ids, ids, temperature, **media)[range(len(ids)), ids]


def rollout_of(ids, **fields):
    return Rollout(ids, torch.ones(len(ids), dtype=torch.bool), **fields)


def random_groups(shapes, seed=0):
    """`shapes`: (prompt length, response lengths) for each group."""
    generator = torch.Generator().manual_seed(seed)

    def text(length):
        return torch.randint(3, 250, (length,), generator=generator).tolist()

    return [
        Group(Prompt(text(length)), [rollout_of(text(n)) for n in responses], slot=slot)
        for slot, (length, responses) in enumerate(shapes)
    ]


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def engine_of(path, actor=None, **rollout):
    strategy = make_strategy(StrategyConfig(), "fp32", World())
    learner = strategy.learner(actor or actor_of(path), OptimConfig())
    return NativeEngine(RolloutConfig(**rollout), Pretrained(ModelConfig(path=path)), strategy), learner


def generate(path, prompts, samples=4, actor=None, temperature=1.0, **rollout):
    engine, learner = engine_of(path, actor, **rollout)
    requests = [Request(p, [(len(p.ids), member) for member in range(samples)], temperature) for p in prompts]
    with engine.awake(learner):
        return engine.generate(requests)


def dataset_of(path, data, supervised=False, limit=None, role="train", task=None, **settings):
    if isinstance(data, Path):
        data, settings = None, {**settings, role: str(data)}
    encoder = Encoder(Pretrained(ModelConfig(path=path)), DataConfig(**settings))
    return Dataset(role, data, encoder, task or ("supervised" if supervised else "prompts"), limit)


def validated(dataset):
    return validate(dataset, World(), lambda example: None)


def settings_for(path, folder, supervised=False, **overrides):
    """Overrides are named section__key."""
    tree = {"model": {"path": path, "precision": "fp32"}, "optim": {"learning_rate": 1e-3}}
    tree["run"] = {"output_dir": str(folder), "max_steps": 2}
    if not supervised:
        tree["rollout"] = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6}
    return load_config(tree, {key.replace("__", "."): value for key, value in overrides.items()})


def low_ids(completion_ids, **_):
    """A reward that varies within nearly every group, and that a tiny model can learn."""
    return [sum(token < 100 for token in ids) / len(ids) + ids[0] / 1e4 for ids in completion_ids]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def trajectories(folder):
    return [line for path in sorted(Path(folder, "trajectories").glob("*.jsonl")) for line in read_lines(path)]


def untimed(folder):
    return [{k: v for k, v in line.items() if "second" not in k} for line in read_lines(Path(folder, "metrics.jsonl"))]


def weights(folder):
    tensors = load_file(Path(folder, "model", "model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
