"""Posting JSON to a reward server: credentials, retries, and messages that hold no secret."""

import base64
import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from lightrft_like.config.rewards import RemoteRewardConfig, reward_token
from lightrft_like.errors import MASK, TrainingError, UserError, first_line, import_extra

log = logging.getLogger(__name__)
T = TypeVar("T")
_BACKOFF = tenacity.wait_exponential(max=30)  # 1, 2, 4, ... seconds
_LONGEST_RETRY_AFTER = 600  # seconds
_QUOTED_CHARACTERS = 300  # of a reply, in a message
_SHORTEST_SECRET = 4  # masking a value such as the 1 of `?v=1` wherever it occurs would garble a reply


class TooLarge(TrainingError):
    """The server refused the request for its size."""


class _Failure(Exception):
    """One request failed. The message says why, and holds no secret."""

    def __init__(self, cause: str, transient: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.transient = transient
        self.retry_after = retry_after


class JsonClient:
    """It uses httpx's transport directly.

    httpx's Client logs every URL with its query. It also honours SSL_CERT_FILE only together with the environment's
    proxies, which are meant for downloads and would get the samples.
    """

    def __init__(self, config: RemoteRewardConfig) -> None:
        assert config.url is not None  # `resolve` has also refused a masked one, naming its place in `rewards`
        self.config = config
        self._httpx = import_extra("httpx", "the reward 'remote'", "serve")
        try:
            self._url = self._httpx.URL(config.url.get_secret_value().strip())
        except self._httpx.InvalidURL:  # its message may quote a part of the password
            raise UserError(f"rewards: {config.url} is no valid URL; percent-encode a password's symbols") from None
        self._headers = {"User-Agent": "lightrft-like"}
        self._secrets = [self._url.password, self._url.query.decode(), *self._url.params.values()]
        if self._url.userinfo:
            self._authorise("Basic", base64.b64encode(f"{self._url.username}:{self._url.password}".encode()).decode())
        elif token := reward_token():
            self._authorise("Bearer", token.get_secret_value())
        self._transport = self._httpx.HTTPTransport(verify=self._url.scheme == "https")
        self._closed = threading.Event()

    def _authorise(self, scheme: str, credentials: str) -> None:
        self._headers["Authorization"] = f"{scheme} {credentials}"
        self._secrets.append(credentials)

    def close(self) -> None:
        self._closed.set()
        self._transport.close()

    def post(self, body: Any, read: Callable[[Any], T], wanted: str) -> T:
        """What `read` makes of the reply. If that raises, the reply lacks what is `wanted`, and is asked for again."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _Failure) and error.transient),
            stop=tenacity.stop_after_attempt(1 + self.config.retries) | tenacity.stop_when_event_set(self._closed),
            wait=lambda state: max(_BACKOFF(state), min(_failure_of(state).retry_after, _LONGEST_RETRY_AFTER)),
            before_sleep=self._warn,
            sleep=self._pause,
            reraise=True,
        )
        try:
            return retrying(self._post_once, body, read, wanted)
        except _Failure as failure:
            raise TrainingError(f"{self._message(str(failure))}; once it is back, the run resumes") from None

    def _post_once(self, body: Any, read: Callable[[Any], T], wanted: str) -> T:
        try:
            response = self._send(body)
        except self._httpx.RequestError as error:
            raise _Failure(f"{type(error).__name__}: {self._masked(first_line(error))}") from None
        pause = retry_after(response.headers.get("retry-after", ""))
        if not response.is_success:
            cause = f"status {response.status_code}: {self._quoted(response)}"
            if response.status_code == 413:
                raise TooLarge(self._message(cause))
            raise _Failure(cause, response.is_server_error or response.status_code in (408, 429), pause)
        try:
            return read(response.json())
        except (ValueError, KeyError, TypeError):
            raise _Failure(f"it sent no {wanted}: {self._quoted(response)}", retry_after=pause) from None

    def _warn(self, state: tenacity.RetryCallState) -> None:
        message = "The reward server at %s failed (%s); trying again in %.0f s."
        log.warning(message, self.config.url, _failure_of(state), state.upcoming_sleep)

    def _pause(self, seconds: float) -> None:
        """`close` ends it early, so that a job which is stopping sends nothing more."""
        if self._closed.wait(seconds):
            raise _Failure("the client was closed")

    def _send(self, body: Any) -> Any:
        timeout = self._httpx.Timeout(self.config.timeout_seconds).as_dict()
        request = self._httpx.Request(
            "POST", self._url, headers=self._headers, json=body, extensions={"timeout": timeout}
        )
        with closing(self._transport.handle_request(request)) as response:
            response.read()
        return response

    def _message(self, cause: str) -> str:
        return f"the reward server at {self.config.url} failed ({cause})"

    def _quoted(self, response: Any) -> str:
        return repr(self._masked(response.text)[:_QUOTED_CHARACTERS])

    def _masked(self, text: str) -> str:
        """An error page often repeats the request."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, MASK)
        return text


def _failure_of(state: tenacity.RetryCallState) -> _Failure:
    failure = state.outcome.exception() if state.outcome else None
    assert isinstance(failure, _Failure)
    return failure


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date; 0 if it is neither."""
    try:
        return max(0.0, float(header))
    except ValueError:
        date = parsedate_tz(header)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
