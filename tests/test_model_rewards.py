"""The rewards `model`, `judge` and `remote`, and the server."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import launch
import numpy as np
import pytest
import tiny
import tiny_media
import torch
import transformers
from helpers import ROWS, low_ids, settings_for, trajectories
from launch import PAIRS
from test_pair_data import png

import lightrft_like
from lightrft_like.cli import main
from lightrft_like.config import MediaConfig
from lightrft_like.config.rewards import TOKEN_VARIABLE
from lightrft_like.data.media.decoding import decode_audio, decode_image, decode_video
from lightrft_like.data.media.markers import media_of
from lightrft_like.data.types import Example
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.rewards import get
from lightrft_like.rewards.base import group_of
from lightrft_like.rewards.judge import Judge
from lightrft_like.rewards.protocol import Native, write_native
from lightrft_like.runs.checkpoints import list_checkpoints

MEDIA_ROWS = [{"prompt": "what?", kind: tiny_media.make_media(kind, 1)} for kind in ("image", "audio", "video")]


@pytest.fixture(scope="module")
def scalar(media_model, tmp_path_factory):
    settings = settings_for(
        media_model("qwen2.5-omni"), tmp_path_factory.mktemp("scalar"), True, optim__learning_rate=0.03
    )
    return str(lightrft_like.reward(settings, PAIRS).model_dir)


def classifier(folder, kind, pad, labels=1):
    tokenizer = tiny.make_tokenizer(["<other>"], model_max_length=60)
    tokenizer.chat_template = tiny.TEMPLATE.replace("<|end|>\n", "</s>") if kind == "llama" else None
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), pad_token_id=pad, num_labels=labels, **sizes
    )
    model = tiny.randomise(transformers.AutoModelForSequenceClassification.from_config(config)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(("kind", "pad"), [("llama", 2), ("llama", None), ("bert", 0)])
def test_a_classifier_scores_as_it_does_alone_whatever_its_padding(tmp_path, kind, pad):
    model, tokenizer = classifier(tmp_path, kind, pad)
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), "abc", strict=True)]
    prompt, answers = turns if kind == "llama" else "abc", ["x", "y", "a longer one"]
    if kind == "llama":
        inputs = [
            tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": a}], return_tensors="pt")
            for a in answers
        ]
    else:
        inputs = [tokenizer(prompt + answer, return_tensors="pt") for answer in answers]
    expected = [model(own["input_ids"]).logits.item() for own in inputs]
    scores = get("model", path=str(tmp_path))([prompt] * 4, [*answers, "too long " * 20])
    assert scores[:3] == pytest.approx(expected, abs=1e-5) and scores[3] is None
    assert len(set(expected)) == 3


def test_a_classifier_with_several_labels_needs_one_named(tmp_path, llama):
    model, tokenizer = classifier(tmp_path, "bert", 0, labels=2)
    with pytest.raises(UserError, match=r"\['LABEL_0', 'LABEL_1'\]; name one as `head`"):
        get("model", path=str(tmp_path))(["a"], ["b"])
    with pytest.raises(UserError, match="takes no image; with_prompt: false"):
        get("model", path=str(tmp_path), head="LABEL_1")(["a"], ["b"], image=[MEDIA_ROWS[0]["image"]])
    with pytest.raises(UserError, match="neither a trained reward model nor a sequence classifier"):
        get("model", path=llama)(["a"], ["b"])
    scores = get("model", path=str(tmp_path), head="LABEL_1", with_prompt=False)(
        ["a"], ["b"], image=[MEDIA_ROWS[0]["image"]]
    )
    assert scores == pytest.approx([model(torch.tensor([tokenizer.encode("b")])).logits[0, 1].item()], abs=1e-5)


def test_our_model_sees_the_prompts_media_and_a_response_cannot_pose_as_media(scalar):
    pictures = [tiny_media.make_media("image", seed) for seed in (0, 0, 1, 1)]
    scores = get("model", path=scalar)(["what?"] * 4, ["a", "<|image_pad|>", "a", None], image=pictures)
    assert len(set(scores)) == 4 and None not in scores


def judged_by(monkeypatch, llama, answer, **settings):
    """The judge's answers are scripted, so that the arithmetic around them can be checked."""

    def ask(_, questions):
        return [answer(*re.findall(r"Response(?: \d)?:\n(.*)\n", question.prompt)) for question in questions]

    monkeypatch.setattr(Judge, "_ask", ask)
    logged = {}

    def score(texts):
        judge = get("judge", path=llama, **settings)
        return judge(
            ["p"] * len(texts), texts, log_metric=lambda name, value: logged.setdefault(name, []).append(value)
        )

    return score, logged


def test_a_pairwise_judge_gives_the_share_of_wins_over_both_orders(monkeypatch, llama):
    def longer(first, second):
        return "no idea" if "?" in first else f"<answer>Response {1 + (len(second) > len(first))} is better</answer>"

    score, logged = judged_by(monkeypatch, llama, longer)
    assert score(["a", "bb", "cc", "ddd", "?"]) == [0, 0.5, 0.5, 1, None]
    assert (sum(logged["failures"]), len(logged["failures"])) == (4, 20)
    assert sorted(logged["position_bias"]) == [0] * 5 + [1]
    score, logged = judged_by(monkeypatch, llama, lambda *_: "<answer>2</answer>", opponents=1)
    assert score(list("abcde")) == [0.5] * 5 and logged["position_bias"] == [-1] * 5


def test_a_rubric_score_is_scaled_and_one_that_cannot_be_read_is_unscored(monkeypatch, llama):
    score, logged = judged_by(monkeypatch, llama, lambda text: f"<answer>{text}</answer>", mode="rubric", scale=[0, 5])
    assert score(["5", "1/5", "6", "3/10", "<answer>5</answer>"]) == [1, 0.2, None, None, None]
    assert logged["failures"] == [0, 0, 1, 1, 1]


def test_a_trained_judge_and_a_scalar_model_drive_one_run_together(media_model, scalar, tmp_path):
    path = media_model("qwen2.5-omni")
    rows = [
        {"prompt": f"Prompt:\n<{kind}>what?\n\nResponse:\n{'xy' * n}\n\nRate.\n", kind: row[kind], "completion": "7"}
        for n in range(4)
        for kind, row in zip(("image", "audio"), MEDIA_ROWS, strict=False)
    ]
    options = {"run__max_steps": 20, "optim__learning_rate": 2e-2, "data__rows_per_step": 2}
    judge = lightrft_like.sft(settings_for(path, tmp_path / "judge", True, **options), rows).model_dir
    rewards = [
        {
            "name": "judge",
            "path": str(judge),
            "mode": "rubric",
            "instruction": "Rate.",
            "weight": 3,
            "max_new_tokens": 3,
        },
        {"name": "model", "path": scalar, "label": "rm"},
    ]
    result = lightrft_like.train(settings_for(path, tmp_path / "run", rewards=rewards), data=MEDIA_ROWS[:2])
    assert result.metrics[0]["logged/judge_failures"] < 1
    for sample in trajectories(tmp_path / "run"):
        assert sample["rewards"]["judge"] in (None, 6 / 9)
        judged = sample["rewards"]["judge"]
        assert sample["reward"] == (judged and pytest.approx(3 * judged + sample["rewards"]["rm"]))


def test_a_sample_that_a_model_fails_on_is_unscored_whatever_the_other_rewards_say(llama, tmp_path):
    classifier(tmp_path / "rm", "bert", 0)
    rows = [{"prompt": "short"}, {"prompt": "long " * 20}]
    rewards = [{"name": "model", "path": str(tmp_path / "rm")}, low_ids]
    lightrft_like.train(settings_for(llama, tmp_path / "run", run__max_steps=1), rewards, rows)
    assert all((sample["reward"] is None) == (sample["row"] == 1) for sample in trajectories(tmp_path / "run"))


def test_a_cross_encoder_gets_prompt_and_response_as_a_pair(tmp_path):
    model, tokenizer = classifier(tmp_path, "bert", 0)
    expected = model(**tokenizer("q", "a", return_token_type_ids=True, return_tensors="pt")).logits.item()
    assert get("model", path=str(tmp_path), text_pair=True)(["q"], ["a"]) == pytest.approx([expected], abs=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_judge_answers_alike_on_every_engine(llama, tmp_path, engine):
    judge = {"name": "judge", "path": llama, "mode": "rubric", "max_new_tokens": 5}
    cases = [
        {
            "path": llama,
            "folder": tmp_path / name,
            "rewards": [judge | {"engine": name}, "launch:scripted"],
            "run__max_steps": 1,
        }
        for name in ("native", engine)
    ]
    launch.run_cases(2, tmp_path, cases)
    first, second = ([sample["extras"]["judge"] for sample in trajectories(case["folder"])] for case in cases)
    assert first == second and len(first) == 8


@contextmanager
def served(rewards, *flags, token=None):
    command = [
        sys.executable,
        "-m",
        "lightrft_like",
        "serve-reward",
        "--rewards",
        json.dumps(rewards),
        "--server.port",
        "0",
    ]
    environment = os.environ | ({TOKEN_VARIABLE: token} if token else {})
    process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True, env=environment)
    try:
        line = next(line for line in process.stderr if line.startswith(("Serving", "error", "Traceback")))
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield re.fullmatch(r"Serving at (.*)\n", line)[1]
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(scalar):
    with served([{"name": "model", "path": scalar}], "--server.max_request_megabytes", "1") as url:
        yield url


def test_ppo_gets_the_same_scores_in_process_and_through_the_server(media_model, scalar, server, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    rows = [
        *MEDIA_ROWS[:2],
        ROWS[0],
        {"prompt": [{"role": "user", "content": [{"type": "image", "path": str(tmp_path / "a.png")}]}]},
    ]
    options = {"algorithm__name": "ppo", "model__critic_path": scalar, "data__system_prompt": "Be kind."}
    for name, reward in (("local", {"name": "model", "path": scalar}), ("remote", {"name": "remote", "url": server})):
        lightrft_like.train(settings_for(media_model("qwen2.5-omni"), tmp_path / name, **options), [reward], rows)
    local, remote = ([sample["reward"] for sample in trajectories(tmp_path / name)] for name in ("local", "remote"))
    assert remote == pytest.approx(local, abs=1e-5) and len(set(local)) > 12


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_media_in_memory_crosses_the_wire_without_loss(kind):
    source = tiny_media.make_media(kind, 0)
    forms = [source, {"frames": list(source), "fps": 4}] if kind == "video" else [source]
    for media in (media_of(kind, form, Path(), None) for form in forms):
        group = group_of(Example([{"role": "user", "content": "p"}], [media], "p", {}), ["a"])
        group.rollouts[0].turns = turns = [
            {"role": role, "content": "a"} for role in ("assistant", "tool", "assistant")
        ]
        (received,) = Native.model_validate_json(json.dumps(write_native([group], MediaConfig()))).read()
        assert received.rollouts[0].turns == turns
        decode = {"image": decode_image, "video": decode_video, "audio": partial(decode_audio, rate=8000)}[kind]
        np.testing.assert_equal(
            *(
                np.array(d) if kind == "image" else d
                for d in (decode(m, MediaConfig()) for m in (media, *received.example.media))
            )
        )


def test_the_server_reads_both_older_dialects(scalar, server):
    head, picture = "<s><|turn|>user\n", "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
    prompts = [f"{head}{media}what?<|end|>\n<|turn|>assistant\n" for media in ("", picture)]
    queries = [f"<pad><pad>{prompt}a cat<|end|><pad><pad>" for prompt in prompts]
    expected = get("model", path=scalar)(["what?"] * 2, ["a cat"] * 2, image=[None, png()])
    body = {
        "queries": queries,
        "prompts": prompts,
        "references": [1, 2],
        "images": [None, [base64.b64encode(png()).decode()]],
    }
    assert httpx.post(server, json=body).json()["rewards"] == pytest.approx(expected, abs=1e-5)
    answer = httpx.post(
        f"{server}get_reward", json={"query": queries[:1], "prompts": prompts[:1], "labels": [None]}
    ).json()
    assert answer["rewards"] == answer["scores"] == pytest.approx(expected[:1], abs=1e-5)


def one_group(**fields):
    return {"json": {"groups": [{"prompt": "p", "completions": ["a"], **fields}]}}


def raw(content, kind="application/json"):
    return {"content": content, "headers": {"content-type": kind}}


def test_malformed_and_oversized_requests_get_a_4xx_and_name_no_file(server, tmp_path):
    (picture := tmp_path / "a.png").write_bytes(png())
    requests = [
        (422, raw(b"{")),
        (422, raw(b"[" * 100_000)),
        (422, raw(b"7")),
        (422, {"json": {}}),
        (422, {"json": {"groups": []}}),
        (422, one_group(completions=[3])),
        (422, one_group(completion_ids=[[1], [2]])),
        (422, {"json": {"queries": ["a", "b"], "prompts": ["a"]}}),
        (422, one_group(media=[{"kind": "image", "path": str(picture)}])),
        (422, one_group(media=[{"kind": "image", "file": base64.b64encode(bytes(picture)).decode()}])),
        (422, one_group(media=[{"kind": "audio", "array": "AAAA", "rate": 8000}])),
        (422, one_group(prompt=[{"role": "user", "content": [{"type": "image", "url": picture.as_uri()}]}])),
        (422, one_group(prompt=[{"role": "user", "content": [{"type": "image"}]}])),
        (422, {"json": {"queries": ["a"], "prompts": ["a"], "images": [[str(picture)]]}}),
        (413, one_group(completions=["a" * 2**20])),
        (413, raw(iter([b" " * 2**18] * 5))),
        (415, raw(b"{}", "text/plain")),
        (403, one_group() | {"headers": {"host": "rebound.invalid"}}),
    ]
    assert [httpx.post(server, **request).status_code for _, request in requests] == [status for status, _ in requests]
    plain, named = (httpx.post(server, **one_group(columns=own)).json() for own in ({}, {"image": str(picture)}))
    assert plain["rewards"] == named["rewards"]


@pytest.mark.parametrize("seconds", [2, pytest.param(60, marks=pytest.mark.full)])
def test_32_clients_get_their_own_scores_beside_one_that_sends_rubbish(scalar, server, seconds):
    texts = [[f"{client}-{n}" * (1 + n) for n in range(1 + client % 4)] for client in range(32)]
    reward, end = get("model", path=scalar), time.monotonic() + seconds
    expected = [reward([f"q{client}"] * len(own), own) for client, own in enumerate(texts)]

    def client(number):
        with httpx.Client(timeout=120) as session:
            while True:
                if number == 32:
                    assert (
                        session.post(server, **one_group(media=[{"kind": "image", "file": "AAAA"}])).status_code == 422
                    )
                else:
                    answer = session.post(server, **one_group(prompt=f"q{number}", completions=texts[number])).json()
                    assert answer["rewards"] == pytest.approx(expected[number], abs=1e-4)
                if time.monotonic() > end:
                    return number

    with ThreadPoolExecutor(33) as pool:
        assert list(pool.map(client, range(33))) == list(range(33))


def test_a_token_is_needed_beyond_loopback_and_is_checked(monkeypatch, capsys):
    assert main(["serve-reward", "--rewards", "math", "--server.host", "0.0.0.0"]) == 2
    assert TOKEN_VARIABLE in capsys.readouterr().err
    with served(["exact_match"], token="secret") as url:
        with pytest.raises(TrainingError, match="status 401"):
            get("remote", url=url)(["p"], ["4"], answer=["4"])
        monkeypatch.setenv(TOKEN_VARIABLE, "secret")
        for dialect in ("native", "lightrft", "openrlhf"):
            assert get("remote", url=url, dialect=dialect)(
                ["p", "p", "q"], ["4", "5", "5"], answer=["4", "4", "5"]
            ) == [1, 0, 1]
        with pytest.raises(TrainingError, match=r"status 422.*needs an .*answer"):
            get("remote", url=url)(["p"], ["4"])


@contextmanager
def foreign_server(answer):
    """`answer` takes the body and returns a status and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that has timed out
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_client_retries_then_stops_the_run_with_its_checkpoint_and_resumes_elsewhere(llama, tmp_path):
    bodies = []

    def flaky(body):
        bodies.append(body)
        return (200, {"rewards": [len(query) for query in body["queries"]]}) if len(bodies) == 2 else (503, {})

    def run(url):
        reward = {"name": "remote", "url": url, "dialect": "lightrft", "retries": 1}
        return lightrft_like.train(settings_for(llama, tmp_path), [reward], ROWS)

    with foreign_server(flaky) as url, pytest.raises(TrainingError, match="status 503"):
        run(url)
    assert len(bodies) == 4 and bodies[0].keys() == {"queries", "prompts", "references"}
    assert all(
        query.startswith(prompt) for query, prompt in zip(bodies[0]["queries"], bodies[0]["prompts"], strict=True)
    )
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == ["step-000001"]
    with (
        foreign_server(lambda body: (200, {"rewards": [0.5]})) as url,
        pytest.raises(TrainingError, match="no 8 rewards"),
    ):
        run(url)
    with foreign_server(lambda body: (200, {"rewards": list(range(8))})) as url:
        assert [line["step"] for line in run(url).metrics] == [1, 2]


def test_a_batch_that_is_too_large_is_sent_in_halves():
    def small(body):
        return (200, {"rewards": [len(query) for query in body["queries"]]}) if len(body["queries"]) < 3 else (413, {})

    with foreign_server(small) as url:
        assert get("remote", url=url, dialect="lightrft")(["p"] * 5, ["a" * n for n in range(5)]) == [1, 2, 3, 4, 5]


def test_a_slow_server_times_out():
    with foreign_server(lambda _: time.sleep(1) or (200, {})) as url, pytest.raises(TrainingError, match="Timeout"):
        get("remote", url=url, timeout_seconds=0.1, retries=0)(["p"], ["a"])


def test_an_older_dialect_is_refused_media_that_it_cannot_carry(media_model, tmp_path):
    reward = {"name": "remote", "url": "http://127.0.0.1:1/", "dialect": "lightrft"}
    with pytest.raises(UserError, match="row 2: the dialect 'lightrft' cannot carry its audio"):
        lightrft_like.train(settings_for(media_model("qwen2.5-omni"), tmp_path), [reward, low_ids], MEDIA_ROWS[:2])
