"""A run's trajectories as data. Their ids are trained as they were sampled, so a cut-off answer gains no end marker."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.cells import number_in
from lightrft_like.data.media.markers import kind_of, media_of
from lightrft_like.data.types import Example, Prompt, Rollout, Row, RowError


def is_recorded(row: Row) -> bool:
    return all(isinstance(row.get(name), list) for name in ("prompt_ids", "completion_ids")) and "finish_reason" in row


def reward_of(example: Example) -> float | None:
    return number_in(example.columns, "reward")


def recorded_example(row: Row) -> Example:
    names = row.get("media") or []
    if any(name.startswith("embedded ") for name in names):
        raise RowError("its media was embedded in the run's data, so the trajectory does not hold it")
    media = [media_of(kind_of(name), name, Path.cwd(), None) for name in names]
    text = str(row.get("prompt"))
    columns = {name: value for name, value in row.items() if name != "prompt"}
    return Example([{"role": "user", "content": text}], media, text, columns, plain=True, recorded=True)


def recorded_samples(encoder: Encoder, example: Example) -> tuple[Prompt, list[Rollout]]:
    """The line's own sample and, in a pair, its `rival`."""
    prompt = encoder.prompt(str(example.prompt), example.media)
    if prompt.ids != example.columns["prompt_ids"]:
        raise RowError("it was sampled with another tokenizer or processor; give its text as prompt and completion")
    rollouts = []
    for row in filter(None, (example.columns, example.columns.get("rival"))):
        ids = row["completion_ids"]
        mask = torch.tensor(row.get("mask") or [1] * len(ids)).bool()
        observed = {token for token, sampled in zip(ids, mask, strict=True) if not sampled}
        if observed & encoder.pretrained.placeholder_ids:
            raise RowError("an observation had a picture, which the trajectory does not hold")
        rollouts.append(Rollout(ids, mask))
    return prompt, rollouts


def best_and_worst(rows: Iterable[Row]) -> Iterator[tuple[int, Row]]:
    """Of each group whose rewards differ: the best sample's index, and what is needed of the worst."""
    groups: dict[tuple[int, ...], list[tuple[float, int, Row]]] = {}
    for index, row in enumerate(rows):
        if row.get("reward") is not None:
            needed = {name: row.get(name) for name in ("completion", "completion_ids", "mask")}
            group = (row["step"], row["group"], *row["prompt_ids"])
            groups.setdefault(group, []).append((row["reward"], index, needed))
    for samples in groups.values():
        best_reward, best_index, _ = max(samples)
        worst_reward, _, worst = min(samples)
        if best_reward > worst_reward:
            yield best_index, worst
