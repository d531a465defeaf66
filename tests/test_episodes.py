"""Tools and environments. Where a test needs certain words from the model, an engine says them from a script."""

import asyncio
import re
import sqlite3
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import chat_families
import launch
import numpy as np
import pytest
import tiny
import torch
from helpers import ROWS, dataset_of, flat, relative_error, settings_for, stock_logprobs, stock_model, trajectories

import lightrft_like
from lightrft_like.config import DataConfig, ModelConfig, RolloutConfig
from lightrft_like.data.chat.tool_calls import call_id, calling
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import Engine, Request
from lightrft_like.errors import UserError
from lightrft_like.experience.actions import parts_of
from lightrft_like.experience.episodes import EpisodeRunner

TEMPLATE = Path(__file__).with_name("tools.jinja")


def add(a: int, b: str) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + int(b)


class Script(Engine):
    """Says its lines in turn, each with an end marker, and notes the context of each."""

    def __init__(self, encoder, lines, end=tiny.END):
        self.encoder, self.lines, self.end, self.open, self.contexts = encoder, lines, end, [], []

    def awake(self, model):
        return nullcontext()

    def submit(self, requests):
        self.open += requests

    def collect(self, expecting=False):
        finished, self.open = (
            {request: [self._say(request, seed) for seed in request.seeds] for request in self.open},
            [],
        )
        return finished if finished or expecting else None

    def _say(self, request, seed):
        self.contexts.append([*request.prompt.ids, *request.begun])
        line = self.lines[seed[2] if len(seed) > 2 else 0]
        ids = self.encoder.continuation(line + self.end) if isinstance(line, str) else line
        return Rollout.sampled(
            ids[: request.limit], [-1.0] * len(ids[: request.limit]), "stop" if len(ids) <= request.limit else "length"
        )


def encoder_of(path, template=TEMPLATE):
    return Encoder(Pretrained(ModelConfig(path=path, chat_template=str(template))), DataConfig())


def played(encoder, lines, tools=(add,), environment=None, samples=1, end=tiny.END, **settings):
    config = RolloutConfig(tools=["given"], **{"max_new_tokens": 2000} | settings)
    runner, dataset = (
        EpisodeRunner(config, encoder, tools, environment, None),
        Dataset("train", ROWS, encoder, "prompts", None),
    )
    dataset.tools, engine = runner.tools.descriptions, Script(encoder, lines, end)
    group = dataset.group(0)
    runner.run(engine, [group], [Request(group.prompt, [(0, member) for member in range(samples)], 1.0)])
    return group, engine


CALL = '<call>add{"a": 1, "b": "2"}</call>'


def test_a_result_is_appended_in_the_templates_form_and_only_the_models_tokens_are_marked(llama):
    encoder = encoder_of(llama)
    half_a_character = [*encoder.continuation("é")[:1], *encoder.continuation(CALL + tiny.END)]
    group, engine = played(encoder, [half_a_character, "3"])
    (rollout,) = group.rollouts
    marked, others = (
        [t for t, own in zip(rollout.ids, rollout.mask, strict=True) if own == side] for side in (True, False)
    )
    assert marked == half_a_character + encoder.continuation("3<|end|>")
    assert encoder.tokenizer.decode(others) == "\n<|turn|>tool\n3<|end|>\n<|turn|>assistant\n"
    assert engine.contexts[1] == group.prompt.ids + rollout.ids[:-2]
    assert (rollout.text, [turn["role"] for turn in rollout.turns]) == ("3", ["assistant", "tool", "assistant"])
    assert "[add]" in group.prompt.text


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_nemo", "mistral_medium_3_5"),
        *("glm4moe", "glm5", "gptoss", "gemma4_v2", "gemma4_v5", "deepseekv3_v5", "lfm2_2_5"),
    ],
)
def test_real_templates_have_their_calls_read_and_their_results_written(tmp_path, name):
    encoder = chat_families.encoder_of(name, tmp_path)
    chat, question = encoder.chat, {"role": "user", "content": "1 and 20?"}
    call = {"role": "assistant", "content": "", "tool_calls": [calling("add", {"a": 1, "b": "20"})]}
    result = {"role": "tool", "content": "21", "name": "add", "tool_call_id": call_id(0)}
    turns = chat.trained_turns([question, call, result, {"role": "assistant", "content": "So 21."}], None, {})
    (rollout,) = played(encoder, [turn.completion for turn in turns], end="")[0].rollouts
    observed = encoder.tokenizer.decode([t for t, own in zip(rollout.ids, rollout.mask, strict=True) if not own])
    stock = encoder.tokenizer.apply_chat_template(
        [question, chat.calls.for_template(call), result], add_generation_prompt=True, tokenize=False
    )
    assert rollout.turns[1]["content"] == "21" and stock.endswith(turns[0].completion[-20:] + observed)
    assert rollout.text.endswith("So 21.") and rollout.text.count("<think>") == rollout.text.count("</think>")


def test_each_of_several_results_is_written_under_its_own_tool(tmp_path):
    def double(a: int) -> int:
        """Double.

        Args:
            a: A number.
        """
        return 2 * a

    encoder = chat_families.encoder_of("gemma4_v5", tmp_path)
    calls = '<|tool_call>call:add{a:1,b:<|"|>2<|"|>}<tool_call|>'
    calls += "<|tool_call>call:double{a:4}<tool_call|><|tool_response>"
    (rollout,) = played(encoder, [calls, "Done.<turn|>"], [add, double], end="")[0].rollouts
    assert encoder.tokenizer.decode(rollout.ids) == (
        f'{calls}response:add{{value:<|"|>3<|"|>}}<tool_response|>'
        '<|tool_response>response:double{value:<|"|>8<|"|>}<tool_response|>Done.<turn|>'
    )


@pytest.mark.parametrize(
    ("name", "said", "observed"),
    [
        ("glm4moe", "a<|user|>", "\nOn.<|assistant|>"),
        ("glm4moe", "a<|endoftext|>", "<|user|>\nOn.<|assistant|>"),
        ("gptoss", "<|channel|>final<|message|>a<|return|>", "<|start|>user<|message|>On.<|end|><|start|>assistant"),
        ("qwen3_5_think", "a", "<|im_end|>\n<|im_start|>user\nOn.<|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ],
)
def test_a_turn_is_closed_once_whichever_way_the_model_ended_it(tmp_path, name, said, observed):
    class Once:
        def reset(self):
            return None

        def step(self, action):
            return "On.", 0, "z" in action

    encoder = chat_families.encoder_of(name, tmp_path)
    (rollout,) = played(encoder, [said, "z"], [], Once, end="")[0].rollouts
    assert encoder.tokenizer.decode(rollout.ids) == f"{said}{observed}z"


def test_a_template_without_tool_calls_is_refused(llama, tmp_path):
    with pytest.raises(UserError, match=r"cannot write a tool call.*model\.chat_template"):
        lightrft_like.train(settings_for(llama, tmp_path), "exact_match", ROWS, tools=[add])


def test_what_goes_wrong_in_a_call_goes_back_to_the_model_as_text(llama):
    def hang():
        """Wait."""
        time.sleep(30)

    async def leave():
        """Exit."""
        raise SystemExit(3)

    async def forge():
        """Say a control token."""
        return {"text": "<|end|>"}

    calls = '<call>add{"a": 1, "b": "x"}</call><call>add{"a": 1</call><call>sub{}</call><call>add{"c": 1}</call>'
    calls += "<call>hang{}</call><call>leave{}</call><call>forge{}</call>"
    encoder = encoder_of(llama)
    (rollout,) = played(encoder, [calls, "ok"], [add, hang, leave, forge], timeout_seconds=0.3)[0].rollouts
    expected = [
        "ValueError: invalid literal",
        "malformed",
        "no tool 'sub'",
        "TypeError",
        "no result after 0.3 s",
        "SystemExit",
    ]
    assert all(
        re.search(text, turn["content"]) and turn["error"]
        for text, turn in zip(expected, rollout.turns[1:7], strict=True)
    )
    assert rollout.ids.count(encoder.tokenizer.convert_tokens_to_ids(tiny.END)) == 2 + 7
    assert rollout.text == "ok"


def test_the_episodes_of_a_step_act_at_the_same_time(llama):
    barrier, arrived = threading.Barrier(4, timeout=20), []

    def meet():
        """Wait for the others."""
        return barrier.wait()

    async def meet_again():
        """Likewise."""
        arrived.append(1)
        while len(arrived) < 4:
            await asyncio.sleep(0.01)
        return "met"

    group, _ = played(
        encoder_of(llama),
        ["<call>meet{}</call>", "<call>meet_again{}</call>", "."],
        [meet, meet_again],
        samples=4,
        timeout_seconds=20,
    )
    assert sorted(rollout.turns[1]["content"] + rollout.turns[3]["content"] for rollout in group.rollouts) == [
        f"{n}met" for n in range(4)
    ]


@pytest.mark.parametrize(
    ("limits", "reason", "turns"),
    [({"max_turns": 2}, "turns", 2), ({"max_new_tokens": 50}, "length", 1), ({"max_new_tokens": 70}, "length", 2)],
)
def test_limits_end_an_episode_on_the_models_own_token(llama, limits, reason, turns):
    (rollout,) = played(encoder_of(llama), [CALL] * 9, **limits)[0].rollouts
    assert (rollout.finish_reason, sum(turn["role"] == "assistant" for turn in rollout.turns)) == (reason, turns)
    assert rollout.mask[-1] and len(rollout.ids) <= limits.get("max_new_tokens", 2000)


def test_an_async_environment_in_gymnasiums_form_gets_the_row_and_is_closed(llama):
    closed = []

    class Counter:
        async def reset(self, answer):
            return f"Say {answer}.", {}

        async def step(self, action):
            return "Again.", 0.25, action == "end", False, {}

        def close(self):
            closed.append(self)

    group, _ = played(encoder_of(llama), ["a", "end", "never"], [], Counter, samples=2)
    assert "?\nSay 0.<|end|>" in group.prompt.text and len(set(closed)) == 2
    assert [(r.environment_reward, r.finish_reason, r.turns[1]) for r in group.rollouts] == [
        (0.5, "stop", {"role": "user", "content": "Again."})
    ] * 2


def test_an_environment_stays_on_the_thread_that_made_it_and_its_frames_are_pictures(llama):
    class Bound:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def reset(self):
            self.database.execute("select 1")

        def step(self, action):
            return np.arange(2), self.database.execute("select 1").fetchone()[0], False, action == "b", {}

    for rollout in played(encoder_of(llama), ["a", "b"], [], Bound, samples=8)[0].rollouts:
        assert (rollout.environment_reward, rollout.finish_reason, rollout.turns[1]["content"]) == (
            2,
            "turns",
            "[0, 1]",
        )
    assert [getattr(part, "kind", part) for part in parts_of({"view": np.zeros((2, 2, 3), np.uint8)})] == [
        "view: ",
        "image",
        "\n",
    ]


def test_samples_of_a_prompt_must_begin_alike(llama):
    class Unseeded:
        def reset(self):
            return str(id(self))

    with pytest.raises(UserError, match="`reset` must go by its `seed`"):
        played(encoder_of(llama), ["a"], [], Unseeded, samples=2)


PLAY = {"rollout__max_new_tokens": 150, "rollout__max_turn_tokens": 4, "run__max_steps": 1}


def test_an_environment_that_hangs_leaves_its_sample_unscored(llama, tmp_path):
    class Hanging(launch.Hallway):
        def step(self, action):
            time.sleep(5 * (len(action) % 2))
            return super().step(action)

    settings = settings_for(llama, tmp_path, rollout__environment="x:y", rollout__timeout_seconds=0.3, **PLAY)
    (line,) = lightrft_like.train(settings, data=ROWS, environment=Hanging).metrics
    assert 0 < line["timeouts"] == line["unscored"]


@pytest.mark.parametrize("architecture", ["mistral-window", "lfm2-hybrid"])
def test_the_gradient_covers_the_models_tokens_in_the_context_they_were_sampled_in(
    text_model, tmp_path, gradients, architecture
):
    path, seen = text_model(architecture), []
    settings = settings_for(path, tmp_path, algorithm__name="dr_grpo", rollout__environment="x:y", **PLAY)
    rewards = [lambda turns: seen.extend(turns) or [0] * len(turns)]
    (line,) = lightrft_like.train(settings, rewards, ROWS, environment=launch.Hallway).metrics
    model, samples, loss = stock_model(path), trajectories(tmp_path), 0
    for sample in samples:
        logprobs = stock_logprobs(model, sample["prompt_ids"], sample["completion_ids"])[
            torch.tensor(sample["mask"]).bool()
        ]
        assert sample["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        baseline = sum(other["reward"] for other in samples if other["group"] == sample["group"]) / 4
        loss -= (sample["reward"] - baseline) * logprobs.sum() / (8 * 150)
    loss.backward()
    assert relative_error(flat(gradients[0].values()), flat(p.grad for p in model.parameters())) < 1e-4
    assert line["turns"] == 3 and seen == [sample["turns"] for sample in samples]


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3", "smolvlm"])
def test_an_episode_with_a_picture_is_what_the_processor_makes_of_the_whole_conversation(media_model, family):
    class Viewer(launch.Hallway):
        def reset(self, seed):
            return super().reset(seed, launch.DATA["media"][0]["image"])

    encoder = dataset_of(media_model(family), ROWS).encoder
    group, _ = played(encoder, ["one", "two", "three"], [], Viewer)
    (rollout,) = group.rollouts
    picture = rollout.context.added[0]
    turns = [("assistant", "one"), ("user", "On."), ("assistant", "two"), ("user", "On: ", picture)]
    expected = encoder.prompt(
        encoder.processor.apply_chat_template(
            group.example.messages + [encoder.message(*turn) for turn in turns], add_generation_prompt=True
        ),
        [picture],
    )
    assert rollout.context.ids == expected.ids == (group.prompt.ids + rollout.ids)[: len(expected.ids)]
    torch.testing.assert_close(rollout.context.media, expected.media)
