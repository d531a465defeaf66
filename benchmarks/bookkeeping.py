"""What a step spends on its records: summaries, trajectory lines, gathering, writing, and the report page.

    python benchmarks/bookkeeping.py
    torchrun --nproc-per-node 2 benchmarks/bookkeeping.py

A step is made up, in the shape of GRPO on maths: 128 groups of 8 samples of 2,000 tokens, with rewards of 0 or 1.
With `--dense` all tokens are equally common, and each has an advantage of its own and no number near 0, so that all
digits are in use.

The page is rewritten at every step, as it is when steps take a minute or more.
"""

import argparse
import statistics
import string
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models

from lightrft_like import load_config
from lightrft_like.data.types import Example, Group, Prompt, Rollout
from lightrft_like.distributed import join
from lightrft_like.runs import monitor
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.trajectories import TrajectoryWriter
from lightrft_like.trainers import summaries, trajectories

GROUPS, GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS, VOCABULARY = 128, 8, 100, 2000, 50_000
SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # in a byte-level vocabulary


def make_tokenizer():
    """Its tokens have four characters, as English has on average. A few are words of reflection."""
    random, words = np.random.default_rng(0), dict.fromkeys([f"{SPACE}wait", f"{SPACE}actually"])
    while len(words) < VOCABULARY:
        letters = "".join(random.choice(list(string.ascii_lowercase), 4))
        words[letters if random.random() < 0.5 else SPACE + letters[1:]] = None
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def make_group(step, slot, tokenizer, dense):
    random = np.random.default_rng([step, slot])

    def token_ids(count):
        """By Zipf's law, with the common tokens first, as in a BPE vocabulary."""
        ids = random.integers(VOCABULARY, size=count) if dense else VOCABULARY ** random.random(count) - 1
        return ids.astype(int).tolist()

    def surprises():
        """A trained model is nearly sure of most tokens."""
        values = random.exponential(0.5, RESPONSE_TOKENS) if dense else random.gamma(0.25, 2, RESPONSE_TOKENS)
        return torch.from_numpy(values).float()

    rewards = (random.random(GROUP_SIZE) < random.random()).astype(float)
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
    rollouts = []
    for reward, advantage in zip(rewards.tolist(), advantages.tolist(), strict=True):
        rollout = Rollout.sampled(token_ids(RESPONSE_TOKENS), (-surprises()).tolist(), "stop")
        rollout.text = tokenizer.backend_tokenizer.decode(rollout.ids)
        rollout.reward, rollout.rewards = reward, {"math": reward}
        per_token = random.normal(size=RESPONSE_TOKENS) if dense else np.full(RESPONSE_TOKENS, advantage)
        rollout.advantages = torch.from_numpy(per_token).float()
        rollout.entropy = surprises()
        rollouts.append(rollout)
    ids = token_ids(PROMPT_TOKENS)
    prompt = Prompt(ids, tokenizer.decode(ids))
    return Group(prompt, rollouts, row=slot, slot=slot, example=Example([], [], prompt.text, {"answer": "7"}))


class Clock:
    def __init__(self):
        self.wall, self.cpu = defaultdict(list), defaultdict(list)  # by part, a value for each step

    @contextmanager
    def part(self, name):
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.wall[name].append(time.perf_counter() - wall)
        self.cpu[name].append(time.process_time() - cpu)

    def show(self):
        print("| Part | Seconds | CPU seconds |\n|---|---|---|")
        for name in self.wall:
            print(f"| {name} | {statistics.median(self.wall[name]):.2f} | {statistics.median(self.cpu[name]):.2f} |")


def measure(path, world, steps, dense):
    config, folder, clock = load_config({"model": {"path": "made-up"}}), RunFolder(path), Clock()
    tokenizer, page = make_tokenizer(), monitor.Monitor(path, ())
    monitor._LEAST_SECONDS, monitor._SHARE = 0, float("inf")
    world.on_main(lambda: (path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json"))))
    world.on_main(lambda: page.begin(resumed=False))
    writer = TrajectoryWriter(folder.trajectories, config.run, world)
    for step in range(1, steps + 1):
        groups = [make_group(step, slot, tokenizer, dense) for slot in range(GROUPS)]
        world.gather(None)  # the ranks start together
        with clock.part("**the step's path**"):
            with clock.part("summaries"):
                record = {"step": step, **summaries.of_samples(groups, [])}
            with clock.part("building lines"):
                lines = trajectories.lines(step, groups[world.rank :: world.size], tokenizer)
                trajectories.add_entropy_and_advantages(lines, groups, groups)
            with clock.part("encoding, gathering and writing"):
                writer.add(step, lines)
                del lines
            with clock.part("metrics and the page"):
                world.on_main(lambda record=record: folder.add_metrics(record))
                page.add(record)
    with clock.part("waiting for the disk, once a checkpoint"):
        writer.flush()
    if world.is_main:
        assert page.page.stat().st_size > 1e6, "the page holds no samples"
        clock.show()
        sizes = [file.stat().st_size for file in folder.trajectories.glob("*.jsonl")]
        print(f"\n{statistics.median(sizes) / 1e6:.1f} MB a step; medians of {steps} steps on {world.size} rank(s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--dense", action="store_true")
    arguments = parser.parse_args()
    with join(10) as world, tempfile.TemporaryDirectory() as name:
        measure(Path(world.gather(name)[0]), world, arguments.steps, arguments.dense)
