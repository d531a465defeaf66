"""Conversations that the chat template of a reward model, a judge or `chat` refuses."""

from types import SimpleNamespace

import chat_families
import pytest
import transformers
from helpers import low_ids, settings_for

import lightrft_like
from lightrft_like.config.inference import load_inference
from lightrft_like.engines.generator import Generator
from lightrft_like.errors import UserError
from lightrft_like.rewards import get
from lightrft_like.tools.chat import Chat

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOL_CALL = [
    {"role": "user", "content": "1 + 1?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]


def classifier(template, parent):
    folder = chat_families.save(template, parent, weights=False)
    config = transformers.AutoConfig.from_pretrained(folder, num_labels=1)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    return folder


def test_a_prompt_that_the_reward_model_cannot_read_is_refused_or_dropped_at_the_start(tmp_path):
    policy = chat_families.save("qwen2_5", tmp_path)
    rewards = [low_ids, {"name": "model", "path": classifier("phi3", tmp_path)}]
    rows = [{"prompt": WITH_TOOL_CALL[:1]}, {"prompt": WITH_TOOL_CALL}]
    with pytest.raises(UserError, match=r"(?s)row 2.*the reward model .* cannot read it.*tool call"):
        lightrft_like.train(settings_for(policy, tmp_path / "refused"), rewards, rows)
    settings = settings_for(policy, tmp_path / "dropped", data__drop_invalid=True, run__max_steps=1)
    assert lightrft_like.train(settings, rewards, rows).metrics[-1]["unscored"] == 0
    assert get("model", path=rewards[1]["path"], with_prompt=False)([WITH_TOOL_CALL], ["2"]) != [None]


@pytest.mark.parametrize("template", ["mistral_v2", "mistral_medium_3_5"])
def test_a_sample_that_it_cannot_read_is_unscored(template, tmp_path, caplog):
    reward = get("model", path=classifier(template, tmp_path), precision="fp32")
    prompts = [WITH_TOOL_CALL[:1]] * 4
    scores = reward(prompts, ["two", "", "<think>x</think>", "2"])
    assert scores[1] is None
    assert [scores[0], scores[3]] == pytest.approx(reward(prompts[:2], ["two", "2"]), abs=1e-5)
    assert reward(prompts[:1], [""]) == [None]
    assert caplog.text.count("cannot read a sample") == 1


def test_a_judge_leaves_only_the_sample_unscored_that_its_template_refuses(tmp_path, monkeypatch):
    top_rating = SimpleNamespace(text="<answer>10</answer>")
    monkeypatch.setattr(Generator, "generate", lambda self, requests: [top_rating] * len(requests))
    folder = chat_families.save("qwen2_5", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    refusal = "{% if 'taboo' in messages[-1].content %}{{ raise_exception('Not that word') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    judge = get("judge", path=folder, mode="rubric", max_new_tokens=1)
    assert judge(["?"] * 2, ["taboo", "fine"]) == [None, 1]
    with pytest.raises(UserError, match=r"cannot read it.*Not that word"):
        judge(["taboo"], ["fine"])


@pytest.mark.parametrize("reply", ["", "<think>x</think>"])
def test_chat_goes_on_after_a_reply_that_its_template_refuses(reply, tmp_path, monkeypatch):
    session = Chat(load_inference("chat", {}, {"model.path": chat_families.save("mistral_v2", tmp_path)}))
    prompts = []
    monkeypatch.setattr(session, "_stream_reply", lambda prompt: prompts.append(prompt.text) or reply)
    for text in ("first", "second", "third"):
        session.handle(text)
    assert all(text in prompts[-1] for text in ("first", "second", "third"))
