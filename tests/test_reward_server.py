"""The reward client against servers that misbehave, and the server against rewards that do."""

import json
import math
import shutil
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from lightrft_like import TrainingError
from lightrft_like.config import ServerConfig
from lightrft_like.config.rewards import RemoteRewardConfig
from lightrft_like.rewards import get
from lightrft_like.rewards.http import JsonClient
from lightrft_like.rewards.loading import resolve
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.tools.serve import Batcher, Service

GOOD = (200, {}, '{"rewards": [0.5]}')


@contextmanager
def mock_server(answer, tls=None):
    """`answer` takes a request, and returns a status, headers and a text."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            requests.append(request := SimpleNamespace(path=self.path, headers=self.headers, body=body))
            status, headers, text = answer(request)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"
        try:
            yield SimpleNamespace(url=url, port=server.server_port, requests=requests)
        finally:
            server.shutdown()


def test_the_client_waits_as_the_server_asks_and_retries_an_empty_reply():
    def answers():
        yield 429, {"Retry-After": "60"}, ""
        yield 200, {}, ""
        yield 503, {"Retry-After": formatdate(time.time() + 300, usegmt=True)}, ""
        yield 429, {"Retry-After": "soon"}, ""
        yield 429, {"Retry-After": "86400"}, ""
        yield GOOD

    script, pauses = answers(), []
    with mock_server(lambda _: next(script)) as server:
        client = JsonClient(RemoteRewardConfig(name="remote", url=server.url))
        client._closed.wait = pauses.append
        assert client.post({}, lambda reply: reply["rewards"], "rewards") == [0.5]
    assert pauses == [60, 2, pytest.approx(300, abs=30), 8, 600]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_ssl_cert_file_is_honoured_and_a_proxy_gets_nothing(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        mock_server(lambda _: GOOD, tls) as secure,
        mock_server(lambda _: GOOD) as plain,
        mock_server(lambda _: GOOD) as proxy,
    ):
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(TrainingError, match="CERTIFICATE_VERIFY_FAILED"):
            get("remote", url=secure.url, retries=0)(["p"], ["a"])
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        for server in (secure, plain):
            assert get("remote", url=server.url, retries=0)(["p"], ["a"]) == [0.5]
    assert (len(secure.requests), len(plain.requests), len(proxy.requests)) == (1, 1, 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_server_survives_sys_exit_and_nan_and_its_health_shows_a_hang(is_async):
    released = threading.Event()

    def reward(completions, log_metric):
        log_metric("ratio", math.nan)
        if completions == ["exit"]:
            sys.exit(1)
        if completions == ["hang"]:
            released.wait(600)
        return [1.0] * len(completions)

    async def async_reward(completions, log_metric):
        return reward(completions, log_metric)

    def post(completion):
        return client.post("/", json={"groups": [{"prompt": "p", "completions": [completion]}]})

    batcher = Batcher(Scorer(resolve([async_reward if is_async else reward])), 64)
    app = Service(batcher, ServerConfig(stuck_seconds=0.05), token=None).app
    client = TestClient(app, base_url="http://127.0.0.1", raise_server_exceptions=False)
    assert post("exit").status_code == 500
    answer = post("a").json()
    assert answer["rewards"] == [1] and answer["extra_logs"]["ratio"] is None
    with ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(post, "hang")
        while (health := client.get("/health")).status_code == 200:
            assert not hanging.done()
        released.set()
    assert health.status_code == 503 and health.json()["ready"] is False
    assert hanging.result().json()["rewards"] == [1]
    assert client.get("/health").json() == {"ready": True}
