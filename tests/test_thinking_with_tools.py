"""A tiny model learns a family's way of reasoning and calling a tool by `sft`, and then the right call by GRPO."""

import pytest
from chat_families import save
from helpers import settings_for, trajectories
from transformers.utils import get_json_schema

import lightrft_like
from lightrft_like.data.chat.tool_calls import calling

STOCK = {"A": "7", "B": "3"}


def count(shelf: str) -> str:
    """Count.

    Args:
        shelf: A or B.
    """
    return STOCK[shelf]


def demonstration(shelf):
    messages = [
        {"role": "user", "content": "How many?"},
        {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [calling("count", {"shelf": shelf})]},
        {"role": "tool", "content": STOCK[shelf]},
        {"role": "assistant", "reasoning_content": "Seen.", "content": STOCK[shelf]},
    ]
    return {"messages": messages, "tools": [get_json_schema(count)]}


@pytest.mark.full
@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma4_v5", "gptoss"])
def test_sft_then_grpo(template, tmp_path):
    thinking = {} if template == "gptoss" else {"data__chat_template_kwargs": {"enable_thinking": True}}
    changes = {"optim__learning_rate": 3e-3, "optim__schedule": "cosine", "run__max_steps": 400, "run__save_every": 0}
    settings = settings_for(
        save(template, tmp_path, 64), tmp_path / "sft", True, data__rows_per_step=2, **changes, **thinking
    )
    taught = lightrft_like.sft(settings, [demonstration("A"), demonstration("B")])

    # The demonstrations take either shelf, and only the first is rewarded. The result remembers to think.
    changes = {"rollout__prompts_per_step": 1, "rollout__group_size": 16, "rollout__max_new_tokens": 400}
    changes |= {"optim__learning_rate": 1e-4, "run__max_steps": 16, "rollout__temperature": 0.7}
    settings = settings_for(str(taught.model_dir), tmp_path / "grpo", **changes)
    rows = [{"prompt": "How many?", "answer": "7"}]
    metrics = lightrft_like.train(settings, "math", rows, tools=[count]).metrics

    rewards = [line["reward"] for line in metrics]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:2]) / 2 + 0.15
    assert max(line["logprob_gap"] for line in metrics) < 1e-3
    best = max(trajectories(tmp_path / "grpo")[-16:], key=lambda sample: sample["reward"])
    assert "".join(best["completion"].split()) == "<think>Seen.</think>7"
    assert [turn["role"] for turn in best["turns"]] == ["assistant", "tool", "assistant"]
