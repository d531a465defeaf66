"""Shortest paths in a small random graph, learnt from random walks by a tiny model: `sft`, then ILQL and PPO.

A node is a letter, and the goal is `a`. A walk's reward is the shortest path's length over its own, or 0 if it takes
an edge that does not exist or never arrives. Runs on a laptop's CPU.
"""

import argparse
import itertools
import random
import string
from pathlib import Path
from statistics import fmean

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import lightrft_like

NODES, LONGEST = string.ascii_lowercase[:20], 10
_random = random.Random(1)
EDGES = {node: _random.sample([other for other in NODES if other != node], 3) for node in NODES}
DISTANCES = {"a": 0}
for _distance in range(1, len(NODES)):
    DISTANCES |= {n: _distance for n in NODES if n not in DISTANCES and any(m in DISTANCES for m in EDGES[n])}


def optimality(prompts: list[str], completions: list[str]) -> list[float]:
    def score(walk: str) -> float:
        valid = all(following in EDGES[node] for node, following in itertools.pairwise(walk))
        return DISTANCES[walk[0]] / (len(walk) - 1) if valid and walk[-1] == "a" else 0.0

    return [score(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]


def random_walk(rng: random.Random) -> dict[str, str | float]:
    walk = rng.choice(sorted(DISTANCES.keys() - {"a"}))
    while walk[-1] != "a" and len(walk) <= LONGEST:
        walk += rng.choice(EDGES[walk[-1]])
    return {"prompt": walk[0], "completion": walk[1:], "reward": optimality([walk[0]], [walk[1:]])[0]}


def save_blank_model(folder: Path) -> None:
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(["<end>", *NODES])}, "<end>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(NODES) + 1, bos_token_id=None, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", type=Path, default=Path("out/random_walks"))
    folder, rng = parser.parse_args().output_dir, random.Random(0)
    walks, starts = [random_walk(rng) for _ in range(3000)], sorted(DISTANCES.keys() - {"a"})
    save_blank_model(folder / "blank")

    def settings(name: str, model: Path, steps: int, rate: float, **sections: object) -> dict[str, object]:
        run = {"output_dir": folder / name, "max_steps": steps, "save_every": 0}
        return {"model": {"path": model}, "optim": {"learning_rate": rate, "schedule": "linear"}, "run": run} | sections

    offline, sampling = {"rows_per_step": 48}, {"max_new_tokens": LONGEST, "stop": "a"}
    imitated = lightrft_like.sft(settings("sft", folder / "blank", 80, 1e-2, data=offline), walks).model_dir
    ilql = {"guidance": 30, "target_every": 1, "expectile": 0.8}
    guided = lightrft_like.ilql(settings("ilql", imitated, 300, 3e-3, data=offline, ilql=ilql), walks).model_dir
    online = {"algorithm": {"name": "ppo", "kl_coef": 0.01}, "rollout": sampling | {"prompts_per_step": 16}}
    tuned = lightrft_like.train(settings("ppo", imitated, 40, 3e-3, **online), optimality, starts).model_dir
    for name, model in (("sft", imitated), ("ILQL", guided), ("PPO", tuned)):
        paths = lightrft_like.generate(model, starts * 20, temperature=1.0, top_k=4, **sampling)
        print(f"{name}: {fmean(optimality(starts * 20, paths)):.0%} of optimal")


if __name__ == "__main__":
    main()
