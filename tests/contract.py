"""What every engine must do. Run as a script on an engine and a model, it writes each check's failure, or null.

One process serves all checks, since vLLM and SGLang take half a minute to start.
"""

import ipaddress
import json
import sys
import traceback
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import tiny_media
import torch
import transformers
from helpers import dataset_of

from lightrft_like.config import ModelConfig, OptimConfig, RolloutConfig, StrategyConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt
from lightrft_like.distributed import join
from lightrft_like.engines import external, weight_sync_check
from lightrft_like.engines.base import Request
from lightrft_like.engines.factory import make_engine
from lightrft_like.errors import TrainingError
from lightrft_like.experience.episodes import EpisodeRunner
from lightrft_like.models.batching import rollouts_of, split_by_context
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.media import stock_inputs
from lightrft_like.strategies import make_strategy

CHECKS = {}
TEMPERATURE, NEW_TOKENS = 0.7, 12


def check(function):
    CHECKS[function.__name__] = function
    return function


class Bench:
    def __init__(self, name, path, kinds, world):
        self.name, self.on_gpu = name, world.device.type == "cuda"
        self.tolerance = 0.1 if self.on_gpu else 1e-4
        self.pretrained = Pretrained(config := ModelConfig(path=path))
        # The text fills several blocks of a prefix cache.
        rows = [{"prompt": "Count with me: " + "one, two. " * 30}, *tiny_media.mixed_rows(kinds)]
        self.dataset = dataset = dataset_of(path, rows)
        self.prompts = [dataset.group(row).prompt for row in range(len(rows))]
        strategy = make_strategy(StrategyConfig(), "bf16" if self.on_gpu else "fp32", world)
        self.actor = strategy.learner(ModelLoader(config, self.pretrained, [], world).actor(), OptimConfig())
        self.stock = getattr(transformers, self.pretrained.model_class).from_pretrained(path, dtype=torch.float32)
        rollout = RolloutConfig(
            engine=name,
            max_new_tokens=NEW_TOKENS,
            cache_gb=0.05,
            stop=["zq"],
            first_token_temperature=10,
            first_token_top_k=4,
        )
        self.engine = make_engine(rollout, self.pretrained, strategy, 1500)

    def sample(self, prompts=None, seed=0, samples=3, temperature=TEMPERATURE):
        seeds = [(seed, member) for member in range(samples)]
        with self.engine.awake(self.actor):
            groups = self.engine.generate([Request(p, seeds, temperature) for p in prompts or self.prompts])
        self.drop_weights()
        return groups

    def drop_weights(self):
        """On a GPU, sleep itself drops the weights."""
        if self.name == "vllm" and not self.on_gpu:
            self.engine.llm.apply_model(weight_sync_check.fill_with_nan)
        elif self.name == "sglang" and not self.on_gpu:
            self.engine._call_host("begin_update", True)
            self.engine._call_host("end_update", False)

    @torch.no_grad()
    def expected(self, prompt, ids, temperature=TEMPERATURE):
        """By the stock forward pass, over the tokenizer's ids. A placeholder in a response is beyond it."""
        ids = ids[: next((i + 1 for i, token in enumerate(ids) if token in self.pretrained.control_ids), None)]
        logits = self.stock(**stock_inputs(prompt, ids[:-1], torch.device("cpu")), use_cache=False).logits[0]
        distribution = (logits[-len(ids) :, : self.pretrained.vocabulary] / temperature).log_softmax(-1)
        return distribution[range(len(ids)), ids], distribution

    def assert_tracks(self, prompts=None):
        prompts = prompts or self.prompts
        for prompt, rollouts in zip(prompts, self.sample(prompts), strict=True):
            for rollout in rollouts:
                expected = self.expected(prompt, rollout.ids)[0]
                gap = (rollout.sampler_logprobs[: len(expected)] - expected).abs().mean()
                assert gap < self.tolerance, (gap, prompt.text[:80])

    @torch.no_grad()
    def change(self, wanted):
        generator, model = torch.Generator().manual_seed(1), self.actor.module.backbone.model
        chosen = [parameter for name, parameter in model.named_parameters() if wanted(name)]
        assert chosen
        for parameter in chosen:
            parameter += (torch.randn(parameter.shape, generator=generator) * 0.05).to(parameter.device)
        self.stock.load_state_dict(model.state_dict())


@check
def logprobs_equal_the_stock_forward_for_text_and_media(bench):
    bench.assert_tracks()


@check
def logprobs_follow_a_change_to_the_first_layer(bench):
    bench.change(lambda name: ".0." in name and not any(name.startswith(t) for t in bench.actor.module.backbone.towers))
    bench.assert_tracks(bench.prompts[:1])


@check
def logprobs_follow_a_change_to_the_towers(bench):
    if towers := tuple(bench.actor.module.backbone.towers):
        bench.change(lambda name: name.startswith(towers))
        bench.assert_tracks()


@check
def logprobs_follow_a_change_to_every_weight_through_three_sleeps(bench):
    bench.change(lambda name: True)
    for _ in range(3):
        bench.assert_tracks(bench.prompts[:2])


@check
def seeds_repeat_and_samples_differ(bench):
    first, again, other = ([r.ids for r in bench.sample(bench.prompts[:1], s, 4, 1.5)[0]] for s in (5, 5, 6))
    assert first == again
    assert len({tuple(ids) for ids in first + other}) == 8


@check
def temperature_zero_is_greedy(bench):
    (rollout,) = bench.sample(bench.prompts[:1], samples=1, temperature=0)[0]
    logprobs, distribution = bench.expected(bench.prompts[0], rollout.ids, 1.0)
    assert (distribution.amax(1) - logprobs).max() <= bench.tolerance


@check
def responses_end_at_any_end_marker_or_the_limit_and_hold_only_known_ids(bench):
    rollouts = bench.sample([Prompt([1, 70, 71])], samples=64, temperature=2.0)[0]
    assert {rollout.finish_reason for rollout in rollouts} == {"stop", "length"}
    for rollout in rollouts:
        assert max(rollout.ids) < bench.pretrained.vocabulary
        assert not bench.pretrained.eos_ids & set(rollout.ids[:-1])
        assert (rollout.finish_reason == "stop") == (rollout.ids[-1] in bench.pretrained.eos_ids)
        assert rollout.finish_reason == "stop" or len(rollout.ids) == NEW_TOKENS


@check
def a_stop_string_ends_a_response_and_stays_in_it(bench):
    free, decode = bench.sample(bench.prompts[:1], samples=8)[0], bench.pretrained.tokenizer.decode
    stops = [text for rollout in free if (text := decode(rollout.ids[2:4])).isascii() and text]
    with _configured(bench.engine, stop=tuple(stops)):
        stopped = bench.sample(bench.prompts[:1], samples=8)[0]
    assert sum(len(rollout.ids) for rollout in stopped) < sum(len(rollout.ids) for rollout in free)
    for whole, rollout in zip(free, stopped, strict=True):
        ends = (n for n in range(NEW_TOKENS) if any(stop in decode(whole.ids[:n]) for stop in stops))
        assert rollout.ids == whole.ids[: next(ends, None)]


@check
def a_hot_first_token_has_the_logprob_of_its_own_draw(bench):
    prompt = bench.prompts[-1]
    with bench.engine.awake(bench.actor):
        (rollouts,) = bench.engine.generate(
            [Request(prompt, [(n,) for n in range(12)], TEMPERATURE, limit=3, hot_start=True)]
        )
    assert len({rollout.ids[0] for rollout in rollouts}) > 2
    for rollout in rollouts:
        expected, distribution = bench.expected(prompt, rollout.ids)
        values, ids = distribution[0].topk(4)
        allowed = torch.tensor([token not in bench.pretrained.placeholder_ids for token in ids.tolist()])
        expected[0] = (values[allowed] * TEMPERATURE / 10).log_softmax(0)[ids[allowed] == rollout.ids[0]].sum()
        assert (rollout.sampler_logprobs[: len(expected)] - expected).abs().mean() < bench.tolerance
        assert len(rollout.ids) == 3 or rollout.finish_reason == "stop"


@check
def episodes_with_pictures_are_sampled_in_the_context_that_is_trained(bench):
    class Gallery:
        turn = 0

        def reset(self, seed):
            return "Look."

        def step(self, action):
            self.turn += 1
            picture = self.turn == 2 and "image" in bench.pretrained.preprocessors
            return ["See ", tiny_media.make_media("image", len(action))] if picture else f"No {action}", 1, False

    groups = [bench.dataset.group(row) for row in (1, 2)]
    with _configured(bench.engine, max_new_tokens=300, max_turn_tokens=4, max_turns=4):
        runner = EpisodeRunner(bench.engine.config, bench.dataset.encoder, [], Gallery, None)
        with bench.engine.awake(bench.actor):
            runner.run(bench.engine, groups, [Request(g.prompt, [(0, 0), (0, 1)], TEMPERATURE) for g in groups])
    assert max(rollout.environment_reward for rollout in rollouts_of(groups)) == 4
    for group in split_by_context(groups):
        with torch.no_grad():
            logprobs = bench.actor([group], TEMPERATURE)[0].cpu()
        sampled = torch.cat([rollout.sampler_logprobs for rollout in group.rollouts])
        assert (logprobs - sampled).abs().mean() < bench.tolerance


@contextmanager
def _configured(engine, **changes):
    before = engine.config, engine.sampler
    engine.config = engine.config.model_copy(update=changes)
    engine.sampler = type(engine.sampler)(engine.config, engine.sampler.pretrained)
    yield
    engine.config, engine.sampler = before


@check
def nothing_listens_beyond_loopback(bench):
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        for connection in process.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process.name(), connection)


def _refusal(action):
    try:
        action()
    except TrainingError as error:
        return str(error)
    raise AssertionError("it was accepted")


@check
def prompt_ids_that_differ_from_the_trainers_stop_the_run(bench):
    if bench.name != "native":
        prompt = replace(bench.prompts[0], bare_ids=[1, *bench.prompts[0].ids])  # a second BOS
        assert "differ from token 1 on" in _refusal(lambda: bench.sample([prompt], samples=1))
        bench.engine._sleep()


@check
def a_weight_that_is_not_sent_stops_the_run(bench):
    """Last, since it leaves the engine broken. The key projection is a third of one of the engine's parameters."""
    if bench.name != "native":
        stream, bench.engine._weight_sync_checked = external.stream_weights, False
        external.stream_weights = lambda model: (
            item for item in stream(model) if "1.self_attn.k_proj.w" not in item[0]
        )
        assert "qkv_proj.weight" in _refusal(bench.sample)


def main(name, path, kinds, output):
    failures = {}
    with join(10) as world:
        bench = Bench(name, path, kinds.split(), world)
        with closing(bench.engine):
            bench.engine.start()
            for title, function in CHECKS.items():
                try:
                    failures[title] = function(bench)
                except Exception as error:
                    failures[title] = traceback.format_exc()
                    if not isinstance(error, AssertionError):  # the engine is beyond further checks
                        break
    Path(output).write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
