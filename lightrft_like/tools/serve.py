"""`lightrft-like serve-reward`: the configured rewards behind HTTP."""

import asyncio
import hmac
import ipaddress
import json
import logging
import os
import queue
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from pydantic import ValidationError

from lightrft_like.config import ServeConfig
from lightrft_like.config.rewards import TOKEN_VARIABLE
from lightrft_like.data.types import Group, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError, import_extra
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.base import GroupReward
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.protocol import Legacy, Native
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.progress import messages_shown

log = logging.getLogger(__name__)
_MAX_PENDING = 256  # requests in memory; more get status 503, and clients try again
Job = tuple[list[Group], Future[dict[str, Any]]]


class Batcher:
    """One thread scores, taking all the requests that have arrived meanwhile."""

    def __init__(self, scorer: Scorer, size: int) -> None:
        self.scorer, self.size, self.waiting = scorer, size, queue.SimpleQueue[Job]()
        threading.Thread(target=self._run, name="scoring", daemon=True).start()

    def submit(self, groups: list[Group]) -> Future[dict[str, Any]]:
        for example in (group.example for group in groups if group.example):
            self.scorer.check_row(example)
            self.scorer.require_columns(example.columns, "the request")
        future: Future[dict[str, Any]] = Future()
        self.waiting.put((groups, future))
        return future

    def _run(self) -> None:
        while True:
            jobs = [self.waiting.get()]
            while not self.waiting.empty() and sum(len(rollouts_of(groups)) for groups, _ in jobs) < self.size:
                jobs.append(self.waiting.get())
            self._answer([job for job in jobs if job[1].set_running_or_notify_cancel()])

    def _answer(self, jobs: list[Job]) -> None:
        everyone = [group for groups, _ in jobs for group in groups]
        self.scorer.columns = {name for group in everyone if group.example for name in group.example.columns}
        try:
            logged = self.scorer.score(everyone, 0, 0)
        except Exception as error:
            for job in jobs:  # one bad request must not fail those that came with it
                self._answer([job]) if len(jobs) > 1 else job[1].set_exception(error)
            return
        means = {name: sum(values) / len(values) for name, values in logged.items()}
        for groups, future in jobs:
            rollouts = rollouts_of(groups)
            rewards = [rollout.reward for rollout in rollouts]
            parts = {label: [r.rewards[label] for r in rollouts] for label in rollouts[0].rewards}
            future.set_result({"rewards": rewards, "scores": rewards, "extra_logs": means | parts})


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Service:
    def __init__(self, batcher: Batcher, max_bytes: int, token: str | None) -> None:
        self.fastapi = import_extra("fastapi", "serve-reward", "serve")
        self.batcher, self.max_bytes, self.token, self.pending = batcher, max_bytes, token, 0
        self.app = self.fastapi.FastAPI(openapi_url=None)
        for path in ("/", "/get_reward"):
            self.app.add_route(path, self._score, ["POST"])
        self.app.add_route("/health", lambda _: self.fastapi.responses.JSONResponse({"ready": True}))

    async def _score(self, request: Any) -> Any:
        refuse = self.fastapi.HTTPException
        self._admit(request)
        self.pending += 1
        try:
            body = await self._body(request)
            future = await asyncio.to_thread(lambda: self.batcher.submit(_parsed(body)))
            return self.fastapi.responses.JSONResponse(await asyncio.wrap_future(future))
        except ValidationError as error:
            problem = error.errors()[0]
            raise refuse(422, ascii(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")[1:-1]) from None
        except RowError as error:
            raise refuse(422, ascii(str(error))[1:-1]) from None
        finally:
            self.pending -= 1

    def _admit(self, request: Any) -> None:
        refuse, headers = self.fastapi.HTTPException, request.headers
        if self.token:
            if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.token}".encode()):
                raise refuse(401, f"send the token that the server has in {TOKEN_VARIABLE}")
        elif not _is_loopback(request.url.hostname or ""):  # a web page could reach it under a name of its own
            raise refuse(403, "without a token, the server answers only to a loopback address")
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise refuse(415, "send application/json")
        if self.pending >= _MAX_PENDING:
            raise refuse(503, "too many requests are waiting")

    async def _body(self, request: Any) -> bytes:
        body, announced = bytearray(), int(request.headers.get("content-length", 0))
        if announced <= self.max_bytes:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.max_bytes:
                    break
        if max(announced, len(body)) > self.max_bytes:
            raise self.fastapi.HTTPException(413, "over server.max_request_megabytes; lower the client's batch_size")
        return bytes(body)


def _parsed(body: bytes) -> list[Group]:
    try:
        native = "groups" in json.loads(body)
    except (ValueError, TypeError, RecursionError):
        raise RowError("the body is not a JSON object") from None
    return (Native if native else Legacy).model_validate_json(body).read()


def serve(config: ServeConfig, rewards: Sequence[Reward]) -> None:
    server, token = config.server, os.environ.get(TOKEN_VARIABLE)
    if not (token or _is_loopback(server.host)):
        raise UserError(
            f"server.host: '{server.host}' is open to others; set {TOKEN_VARIABLE} here and for the clients"
        )
    uvicorn = import_extra("uvicorn", "serve-reward", "serve")
    try:
        listener = socket.create_server(
            (server.host, server.port), family=socket.AF_INET6 if ":" in server.host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(f"server: cannot listen on {server.host}, port {server.port}: {error.strerror}") from None
    with listener, messages_shown(True), closing(Scorer(rewards)) as scorer:
        for reward in scorer.rewards:
            if isinstance(reward.function, GroupReward):
                reward.function.rests = False
        scorer.load(World.single(), config.media)
        service = Service(Batcher(scorer, server.batch_size), int(server.max_request_megabytes * 2**20), token)
        log.info("Serving at http://%s:%d/", server.host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(service.app, log_level="warning")).run([listener])
