"""`chat`, with piped input."""

import io
import os
import sys

import pytest
import tiny
import tiny_media
import torch
import transformers
from helpers import settings_for, stock_model
from launch import PAIRS
from test_media_data import write_clip, write_tone

import lightrft_like
from lightrft_like.cli import main
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.errors import UserError
from lightrft_like.runs.text import printable


@pytest.fixture
def chat(monkeypatch, capsys):
    def talk(text, *flags, tokens=5):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(text)), "utf-8", newline="\n"))
        status = main(["chat", "--rollout.max_new_tokens", str(tokens), *map(str, flags), "--model.precision=fp32"])
        return status, *capsys.readouterr()

    return talk


@pytest.fixture
def prompts(monkeypatch):
    seen, submit = [], NativeEngine.submit
    monkeypatch.setattr(NativeEngine, "submit", lambda self, asked: seen.append(asked[0].prompt) or submit(self, asked))
    return seen


def test_a_run_answers_with_its_system_prompt_and_remembers_until_it_is_reset(llama, tmp_path, chat):
    settings = settings_for(llama, tmp_path, True, data__system_prompt="Be brief.")
    folder = lightrft_like.sft(settings, [{"prompt": "a", "completion": "b"}]).model_dir
    model, tokenizer = stock_model(folder), transformers.AutoTokenizer.from_pretrained(folder)

    def reply(*turns):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("Be brief.", *turns), strict=False)]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        output = model.generate(ids, max_new_tokens=5, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    expected = [first := reply("one"), reply("one", first, "two\nlines"), reply("/two")]
    for name in (tmp_path, folder):
        status, out, _ = chat("\ufeffone\r\n\ntwo\\\r\nlines\n/reset\n//two\n/quit\nunheard\n", name)
        assert (status, out) == (0, printable("\n".join(expected) + "\n"))


@pytest.mark.parametrize(("family", "kind"), [("qwen2.5-omni", "audio"), ("qwen2.5-vl", "video")])
def test_media_stays_in_the_conversation(media_model, tmp_path, chat, prompts, family, kind):
    tiny_media.make_media("image", 0).save(tmp_path / "a picture.png")
    clip = write_tone(tmp_path / "a.wav", 16000) if kind == "audio" else write_clip(tmp_path / "a.mp4")
    text = f"/image '{tmp_path}/a picture.png'\nthis?\n/{kind} {clip}\nand <|image_pad|>?\n"
    status, _, err = chat(text, media_model(family), tokens=2)
    assert status == 0, err
    counts = [{kind: len(items) for kind, items in prompt.decoded.items()} for prompt in prompts]
    assert counts == [{"image": 1}, {"image": 1, kind: 1}]
    assert torch.equal(prompts[0].media["pixel_values"], prompts[1].media["pixel_values"])


def test_control_characters_do_not_reach_the_terminal(tmp_path, chat):
    path = tiny.save_text_model(tmp_path, "phi-head-bias")
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    model.lm_head.bias.data[tiny.make_tokenizer().encode("\x1b", add_special_tokens=False)] += 50
    model.save_pretrained(path)
    assert chat("hello\n", path, tokens=2)[:2] == (0, "\\x1b\\x1b\n")
    assert printable("a\tb\n\r\x07\x9b\u202eé") == "a\tb\n\\r\\x07\\x9b\\u202eé"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("/image a.png\n", (), "message 1: the model"),
        ("hi\n/imag a.png\n", (), "message 2: unknown command '/imag'"),
        ("caf\udce9\n", (), "not UTF-8"),
        ("x" * 600, (), "no room in the model's context"),
        ("", ("--rollout.group_size", "2"), "no effect in `chat`"),
        ("", ("another",), "unexpected argument"),
    ],
)
def test_piped_input_stops_at_a_mistake(llama, chat, text, flags, message):
    status, _, err = chat(text, llama, *flags)
    assert status == 2 and message in err


def test_a_reward_model_is_refused(llama, tmp_path, chat):
    lightrft_like.reward(settings_for(llama, tmp_path, True, run__max_steps=1), PAIRS)
    assert "is a reward model" in chat("hi\n", tmp_path)[2]


def test_generate_refuses_settings_that_it_would_ignore(llama):
    with pytest.raises(UserError, match="generate: group_size has no effect"):
        lightrft_like.generate(llama, ["a"], group_size=4)
