"""Passwords and tokens reach the client that needs them, and no file, log or message."""

import base64
import json
import logging
import pickle
import socket
import traceback

import pytest
import yaml
from helpers import ROWS, settings_for
from hypothesis import given
from hypothesis import strategies as st
from test_reward_server import mock_server

import lightrft_like
from lightrft_like import TrainingError, UserError, load_config
from lightrft_like.cli import main
from lightrft_like.config.rewards import TOKEN_VARIABLE
from lightrft_like.config.secrets import handed_over, handover_environment, revealed
from lightrft_like.errors import masked_url
from lightrft_like.rewards import get

PASSWORD, KEY, TOKEN = "pass-1a2b", "key-3c4d", "token-5e6f"
BASIC = base64.b64encode(f"me:{PASSWORD}".encode()).decode()


def with_secrets(url):
    return url.replace("://", f"://me:{PASSWORD}@") + f"?key={KEY}"


def assert_no_secret(*texts, folder=None):
    files = {path: path.read_bytes() for path in (folder.rglob("*") if folder else ()) if path.is_file()}
    for origin, content in (files | {text: text.encode() for text in texts}).items():
        assert not [secret for secret in (PASSWORD, KEY, TOKEN, BASIC) if secret.encode() in content], origin


def scores(request):
    """Only for the right login and key. As many servers do, the error page repeats the request."""
    if request.headers["authorization"] != f"Basic {BASIC}" or request.path != f"/?key={KEY}":
        return 401, {}, f"no: {request.path} {request.headers['authorization']}"
    count = sum(len(group["completions"]) for group in request.body["groups"])
    return 200, {}, json.dumps({"rewards": [n % 2 for n in range(count)]})


def test_a_run_its_evaluation_and_its_report_store_no_secret(llama, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[:2])))
    folder, stored = tmp_path / "run", str(tmp_path / "run/config.yaml")
    with mock_server(scores) as server:
        url = with_secrets(server.url)
        options = {"data__train": str(data), "data__eval": str(data), "run__trackers": "tensorboard"}
        config = settings_for(llama, folder, rewards=[{"name": "remote", "url": url}], **options)
        assert lightrft_like.train(config).metrics[-1]["reward"] == 0.5
        assert main(["eval", "--config", stored]) == 2
        refusal = capfd.readouterr().err
        assert "--rewards.0.url VALUE" in refusal
        assert main(["eval", "--config", stored, "--rewards.0.url", url]) == 0
        assert lightrft_like.evaluate(config, overrides={"model.path": llama}).summary["unscored"] == 0
    assert f"@127.0.0.1:{server.port}/?" in (folder / "config.yaml").read_text()
    assert_no_secret(refusal, caplog.text, *capfd.readouterr(), repr(config), config.model_dump_json(), folder=folder)


def test_a_run_folder_with_a_clear_url_resumes(llama, tmp_path):
    with mock_server(scores) as server:
        url = with_secrets(server.url)
        lightrft_like.train(settings_for(llama, tmp_path, rewards=[{"name": "remote", "url": url}]), data=ROWS)
        stored = tmp_path / "config.yaml"
        stored.write_text(stored.read_text().replace(masked_url(url), url))
        assert PASSWORD in stored.read_text()
        assert len(lightrft_like.train(load_config(stored, {"run.max_steps": 3}), data=ROWS).metrics) == 3
    assert_no_secret(folder=tmp_path)


def test_a_server_that_is_down_or_repeats_the_request_shows_no_secret(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(TOKEN_VARIABLE, f"{TOKEN}\n")
    with socket.socket() as closed, mock_server(scores) as server:
        closed.bind(("127.0.0.1", 0))
        down = with_secrets(f"http://127.0.0.1:{closed.getsockname()[1]}/")
        invalid = with_secrets(server.url).replace("@", "/x@")
        for url in (down, server.url, with_secrets(server.url) + "&more=1", invalid):
            with pytest.raises((TrainingError, UserError), match=r"127\.0\.0\.1") as caught:
                get("remote", url=url, retries=1)(["p"], ["a"])
            assert_no_secret("".join(traceback.format_exception(caught.value)))
    assert server.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert "trying again" in caplog.text
    assert_no_secret(caplog.text)
    monkeypatch.setenv(TOKEN_VARIABLE, f"{TOKEN}\nmore")
    with pytest.raises(UserError, match=TOKEN_VARIABLE) as caught:
        get("remote", url=server.url, retries=0)(["p"], ["a"])
    assert_no_secret(str(caught.value))


URL = with_secrets("http://127.0.0.1:1/")


@pytest.mark.parametrize(
    "flags",
    [
        ["--rewards", URL],
        ["--rewards", f"{{name: remote, url: {URL}}}"],  # no YAML, for its '?'
        ["--rewards", json.dumps({"name": "remote", "url": URL.removeprefix("http://")})],
        ["--rewards", json.dumps({"name": "remote", "url": [URL]})],
        ["--rewards", json.dumps({"name": "math", "url": URL})],
        ["--rewards", json.dumps({"url": URL})],
        ["--rollout.engine_options", json.dumps([{"hf_token": TOKEN}])],
        [URL],
    ],
)
def test_a_mistake_in_the_settings_is_reported_without_the_secret(flags, capsys):
    assert main(["train", "--model.path", "m", "--data.train", __file__, *flags]) == 2
    assert_no_secret(*capsys.readouterr())


def test_engine_options_that_look_like_credentials_are_masked_and_the_others_are_kept():
    plain = {"tokenizer": "t", "max_num_batched_tokens": 9, "nested": {"eos_token": "</s>"}, "api_key": None}
    options = plain | {"hf_token": TOKEN, "store": {"AWS_SECRET_ACCESS_KEY": KEY, "mirrors": [URL]}}
    config = load_config({"model": {"path": "m"}, "rollout": {"engine": "vllm", "engine_options": options}})
    stored = config.model_dump(mode="json")
    assert_no_secret(repr(config), yaml.safe_dump(stored), str(config.model_dump()))
    assert plain.items() <= stored["rollout"]["engine_options"].items()
    for copy in (load_config(config), pickle.loads(pickle.dumps(config))):
        assert revealed(copy.rollout.engine_options, "rollout.engine_options") == options
    with pytest.raises(UserError, match=r"--rollout\.engine_options\.hf_token VALUE"):
        revealed(load_config(stored).rollout.engine_options, "rollout.engine_options")


def test_a_child_process_gets_the_secrets_through_its_environment(monkeypatch):
    config = load_config({"model": {"path": "m"}, "rewards": [{"name": "remote", "url": URL}]})
    stored = config.model_dump(mode="json")
    monkeypatch.setattr("os.environ", handover_environment(stored, config.dump_with_secrets()))
    assert load_config(stored, handed_over()).rewards[0].url.get_secret_value() == URL
    assert handed_over() == {}


@pytest.mark.full
def test_a_sweep_gives_its_trials_the_secret_and_stores_none(llama, tmp_path, capfd):
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    with mock_server(scores) as server:
        url = with_secrets(server.url)
        config = settings_for(
            llama, tmp_path / "sweep", data__train=str(data), rewards=[{"name": "remote", "url": url}]
        )
        search = {"space": {"rewards.0.url": [url]}, "search": "grid", "metric": "reward"}
        (path := tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config.dump_with_secrets() | {"sweep": search}))
        assert [main(["sweep", "--config", str(path)]) for _ in range(2)] == [0, 0]
    assert (tmp_path / "sweep/best.yaml").exists()
    assert_no_secret(*capfd.readouterr(), folder=tmp_path / "sweep")


@given(st.text("@:/?#&= \n", max_size=4), st.text("@:/?#&= \n", max_size=4))
def test_no_symbol_in_a_password_or_a_query_unmasks_it(in_password, in_query):
    masked = masked_url(f"https://me:{PASSWORD}{in_password}{PASSWORD}@host/path?a={KEY}{in_query}{KEY}")
    assert_no_secret(masked)
    assert masked_url(masked) == masked
