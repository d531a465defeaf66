"""The `remote` reward: a client for `serve-reward`, and for servers written for LightRFT or OpenRLHF."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from lightrft_like.config.rewards import TOKEN_VARIABLE
from lightrft_like.data.types import Example, Group, RowError
from lightrft_like.errors import TrainingError, first_line, import_extra
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.base import GroupReward, Log
from lightrft_like.rewards.protocol import write_legacy, write_native

log = logging.getLogger(__name__)
_CARRIED = {"native": {"image", "video", "audio"}, "lightrft": {"image"}, "openrlhf": set()}
_LONGEST_PAUSE = 30


class RemoteReward(GroupReward):
    def check_row(self, example: Example) -> None:
        for kind in {item.kind for item in example.media} - _CARRIED[self.config.dialect]:
            raise RowError(f"the dialect '{self.config.dialect}' cannot carry its {kind} to the reward server")

    def score(self, groups: Sequence[Group], log: Log) -> list[float | None]:
        self._httpx = import_extra("httpx", "the reward 'remote'", "serve")
        headers = {"Authorization": f"Bearer {token}"} if (token := os.environ.get(TOKEN_VARIABLE)) else {}
        pool, given_up = ThreadPoolExecutor(self.config.concurrency), threading.Event()
        # A proxy from the environment is meant for downloads, and would get the samples and the token.
        with self._httpx.Client(headers=headers, timeout=self.config.timeout_seconds, trust_env=False) as client:
            try:
                answers = list(pool.map(lambda batch: self._post(client, batch, given_up), self._batches(groups)))
            finally:
                given_up.set()
                pool.shutdown(wait=False, cancel_futures=True)
        for _, logged in answers:
            for name, values in logged.items():
                for value in values if isinstance(values, list) else [values]:
                    if isinstance(value, int | float):
                        log(name, value)
        return [score for scores, _ in answers for score in scores]

    def _batches(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        size, batch = self.config.batch_size or (1 if self.config.dialect == "openrlhf" else 32), list[Group]()
        if self.config.dialect != "native":
            groups = [replace(group, rollouts=[rollout]) for group in groups for rollout in group.rollouts]
        for group in groups:
            if batch and len(rollouts_of([*batch, group])) > size:
                yield batch
                batch = []
            batch.append(group)
        yield batch

    def _post(self, client: Any, batch: list[Group], given_up: threading.Event) -> tuple[list[Any], dict[str, Any]]:
        config, cause = self.config, ""
        if config.dialect == "native":
            body = write_native(batch, self.media)
        else:
            body = write_legacy(batch, config.dialect, self.media, self.tokenizer)
        for attempt in range(config.retries + 1):
            if attempt:
                log.warning("The reward server at %s failed (%s); trying again.", config.url, cause)
                if given_up.wait(min(2 ** (attempt - 1), _LONGEST_PAUSE)):
                    break
            try:
                response = client.post(config.url, json=body)
            except self._httpx.TransportError as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                continue
            if response.status_code == 200:
                return self._read(response, len(rollouts_of(batch)))
            if response.status_code == 413 and len(batch) > 1:
                first, second = (
                    self._post(client, half, given_up) for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :])
                )
                return first[0] + second[0], first[1]
            cause = f"status {response.status_code}: {response.text[:300]!r}"
            if response.status_code < 500 and response.status_code not in (408, 429):
                break
        raise TrainingError(f"the reward server at {config.url} failed ({cause}); once it is back, the run resumes")

    def _read(self, response: Any, count: int) -> tuple[list[Any], dict[str, Any]]:
        try:
            answer = response.json()
            scores = answer["rewards"] if isinstance(answer["rewards"], list) else [answer["rewards"]]
            if len(scores) == count:
                return [None if score is None else float(score) for score in scores], dict(
                    answer.get("extra_logs") or {}
                )
        except (ValueError, KeyError, TypeError):
            pass
        raise TrainingError(f"the reward server at {self.config.url} sent no {count} rewards: {response.text[:300]!r}")
