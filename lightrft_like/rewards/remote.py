"""The `remote` reward: a client for `serve-reward`, and for servers written for LightRFT or OpenRLHF."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

from lightrft_like.config.rewards import RemoteRewardConfig
from lightrft_like.data.types import Example, Group, RowError
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.base import GroupReward, LogMetric
from lightrft_like.rewards.http import JsonClient, TooLarge
from lightrft_like.rewards.protocol import write_legacy, write_native

_MEDIA_OF_DIALECT = {"native": {"image", "video", "audio"}, "lightrft": {"image"}, "openrlhf": set()}


@dataclass(frozen=True)
class _Reply:
    scores: list[float | None]
    logged: dict[str, Any]


class RemoteReward(GroupReward):
    config: RemoteRewardConfig

    def check_row(self, example: Example) -> None:
        dialect = self.config.dialect
        if unsupported := {item.kind for item in example.media} - _MEDIA_OF_DIALECT[dialect]:
            raise RowError(f"the dialect '{dialect}' cannot carry its {min(unsupported)} to the reward server")

    def score(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        # Unlike an executor's, these threads do not keep a stopped job alive while a server hangs.
        with closing(JsonClient(self.config)) as client, ThreadPool(self.config.concurrency) as pool:
            parts = pool.imap(partial(self._post, client), self._batches(groups))
            replies = [reply for part in parts for reply in part]
        for reply in replies:
            for name, values in reply.logged.items():
                for value in values if isinstance(values, list) else [values]:
                    if isinstance(value, int | float):
                        log_metric(name, value)
        return [score for reply in replies for score in reply.scores]

    def _batches(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        size = self.config.batch_size or (1 if self.config.dialect == "openrlhf" else 32)
        batch: list[Group] = []
        if self.config.dialect != "native":  # the others know no groups
            groups = [replace(group, rollouts=[rollout]) for group in groups for rollout in group.rollouts]
        for group in groups:
            if batch and len(rollouts_of([*batch, group])) > size:
                yield batch
                batch = []
            batch.append(group)
        yield batch

    def _post(self, client: JsonClient, batch: list[Group]) -> list[_Reply]:
        """One reply, or several if the server finds the batch too large and it has to be halved."""
        if self.config.dialect == "native":
            body = write_native(batch, self.media)
        else:
            body = write_legacy(batch, self.config.dialect, self.media, self.tokenizer)
        count = len(rollouts_of(batch))
        try:
            return [client.post(body, partial(_read, count), wanted=f"{count} rewards")]
        except TooLarge:
            if len(batch) == 1:
                raise
        middle = len(batch) // 2
        return self._post(client, batch[:middle]) + self._post(client, batch[middle:])


def _read(count: int, reply: Any) -> _Reply:
    scores = reply["rewards"] if isinstance(reply["rewards"], list) else [reply["rewards"]]
    if len(scores) != count:
        raise ValueError(f"{len(scores)} rewards for {count} samples")
    return _Reply([None if score is None else float(score) for score in scores], dict(reply.get("extra_logs") or {}))
