"""`lightrft-like serve-reward`: the configured rewards behind HTTP."""

import asyncio
import hmac
import ipaddress
import json
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr, ValidationError

from lightrft_like.config import ServeConfig, ServerConfig
from lightrft_like.config.rewards import TOKEN_VARIABLE, reward_token
from lightrft_like.data.types import Group, RowError
from lightrft_like.distributed import World, watchdog
from lightrft_like.errors import UserError, import_extra
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.calling import for_future
from lightrft_like.rewards.loading import Reward
from lightrft_like.rewards.protocol import Legacy, Native
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.progress import messages_shown

log = logging.getLogger(__name__)
_MAX_PENDING = 256  # requests in memory; more get status 503, and clients try again
_SHUTDOWN_SECONDS = 10  # after a signal, for the requests that are under way
Reply = dict[str, Any]


@dataclass(frozen=True)
class _Request:
    groups: list[Group]
    reply: Future[Reply]


class Batcher:
    """One thread scores, taking all the requests that have arrived meanwhile."""

    def __init__(self, scorer: Scorer, batch_size: int) -> None:
        self.scorer = scorer
        self.batch_size = batch_size
        self._waiting = queue.SimpleQueue[_Request]()
        self._busy_since: float | None = None
        threading.Thread(target=self._run, name="scoring", daemon=True).start()

    def submit(self, groups: list[Group]) -> Future[Reply]:
        for group in groups:
            assert group.example is not None
            self.scorer.check_row(group.example)
            self.scorer.require_columns(group.example.columns, "the request")
        request = _Request(groups, Future())
        self._waiting.put(request)
        return request.reply

    def busy_seconds(self) -> float:
        """How long the current batch has taken. No other starts beside it, since a reward need not be thread-safe."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _run(self) -> None:
        while True:
            batch = [self._waiting.get()]
            while not self._waiting.empty() and sum(len(rollouts_of(r.groups)) for r in batch) < self.batch_size:
                batch.append(self._waiting.get())
            self._answer([request for request in batch if request.reply.set_running_or_notify_cancel()])

    def _answer(self, batch: list[_Request]) -> None:
        try:
            replies = self._score(batch)
        except BaseException as error:  # whatever a reward raises, this thread goes on
            if len(batch) == 1:
                batch[0].reply.set_exception(for_future(error))
            else:
                for request in batch:  # one bad request must not fail those that came with it
                    self._answer([request])
            return
        for request, reply in zip(batch, replies, strict=True):
            request.reply.set_result(reply)

    def _score(self, batch: list[_Request]) -> list[Reply]:
        groups = [group for request in batch for group in request.groups]
        self.scorer.columns = {name for group in groups if group.example for name in group.example.columns}
        self._busy_since = time.monotonic()
        try:
            logged = self.scorer.score(groups, step=0, last_step=0)
        finally:
            self._busy_since = None
        means = {name: _finite(sum(values) / len(values)) for name, values in logged.items()}
        replies = []
        for request in batch:
            rollouts = rollouts_of(request.groups)
            totals = [_finite(rollout.reward) for rollout in rollouts]
            by_label = {label: [_finite(r.rewards[label]) for r in rollouts] for label in rollouts[0].rewards}
            replies.append({"rewards": totals, "scores": totals, "extra_logs": means | by_label})
        return replies


def _finite(value: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if value is not None and math.isfinite(value) else None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Service:
    """The HTTP application: it checks a request's token and size, and hands its groups to the batcher."""

    def __init__(self, batcher: Batcher, config: ServerConfig, token: SecretStr | None) -> None:
        self.fastapi = import_extra("fastapi", "serve-reward", "serve")
        self.batcher = batcher
        self.config = config
        self.token = token
        self.pending = 0  # requests that are being read or scored
        self.max_bytes = int(config.max_request_megabytes * 2**20)
        self.app = self.fastapi.FastAPI(openapi_url=None)
        for path in ("/", "/get_reward"):
            self.app.add_route(path, self._score, ["POST"])
        self.app.add_route("/health", self._health)

    async def _health(self, _: Any) -> Any:
        respond = self.fastapi.responses.JSONResponse
        seconds = self.batcher.busy_seconds()
        if seconds > self.config.stuck_seconds:
            return respond({"ready": False, "reason": f"a reward has not returned for {seconds:.0f} seconds"}, 503)
        return respond({"ready": True})

    async def _score(self, request: Any) -> Any:
        refuse = self.fastapi.HTTPException
        self._check_headers(request)
        self.pending += 1
        try:
            body = await self._body(request)
            future = await asyncio.to_thread(lambda: self.batcher.submit(_read_groups(body)))
            return self.fastapi.responses.JSONResponse(await asyncio.wrap_future(future))
        except ValidationError as error:
            problem = error.errors()[0]
            raise refuse(422, _escaped(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")) from None
        except RowError as error:
            raise refuse(422, _escaped(str(error))) from None
        finally:
            self.pending -= 1

    def _check_headers(self, request: Any) -> None:
        refuse = self.fastapi.HTTPException
        headers = request.headers
        if self.token:
            expected = f"Bearer {self.token.get_secret_value()}"
            if not hmac.compare_digest(headers.get("authorization", "").encode(), expected.encode()):
                raise refuse(401, f"send the token that the server has in {TOKEN_VARIABLE}")
        elif not _is_loopback(request.url.hostname or ""):  # against DNS rebinding by a web page
            raise refuse(403, "without a token, the server answers only to a loopback address")
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise refuse(415, "send application/json")
        if self.pending >= _MAX_PENDING:
            raise refuse(503, "too many requests are waiting")

    async def _body(self, request: Any) -> bytes:
        body = bytearray()
        announced = int(request.headers.get("content-length", 0))
        if announced <= self.max_bytes:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.max_bytes:
                    break
        if max(announced, len(body)) > self.max_bytes:
            raise self.fastapi.HTTPException(413, "over server.max_request_megabytes; lower the client's batch_size")
        return bytes(body)


def _escaped(message: str) -> str:
    """It may quote the request, whose lone surrogates could not be sent as UTF-8."""
    return ascii(message)[1:-1]


def _read_groups(body: bytes) -> list[Group]:
    try:
        native = "groups" in json.loads(body)
    except (ValueError, TypeError, RecursionError):
        raise RowError("the body is not a JSON object") from None
    return (Native if native else Legacy).model_validate_json(body).read()


def serve(config: ServeConfig, rewards: Sequence[Reward]) -> None:
    server = config.server
    token = reward_token()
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
    with listener, messages_shown(True), watchdog.running(rank=0), closing(Scorer(rewards)) as scorer:
        for reward in scorer.group_rewards:
            reward.offload = False  # a server has the device to itself
        scorer.load(World.single(), config.media)
        service = Service(Batcher(scorer, server.batch_size), server, token)
        log.info("Serving at http://%s:%d/", server.host, listener.getsockname()[1])
        # uvloop would take over the descriptor through which the watchdog sees signals.
        settings = uvicorn.Config(
            service.app, log_level="warning", loop="asyncio", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        with watchdog.activity("wait", "requests"):
            uvicorn.Server(settings).run([listener])
