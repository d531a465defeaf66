"""What a run keeps from one step for later ones: samples that wait or are replayed, and prompts' pass rates.

It is the same on every rank. A step changes it only at its end, so a step that is abandoned leaves no trace.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lightrft_like.config import AlgorithmConfig
from lightrft_like.data.types import Group, Media, Prompt, Rollout

_LASTING = ("sampler_logprobs", "token_rewards")  # the other arrays depend on the weights of the moment
_LEAST_CHANCE = 0.1  # a prompt that is out of reach, or mastered, may not stay so


@dataclass(frozen=True)
class Batch:
    """One step's new groups, and the metrics of all that was sampled for them."""

    groups: list[Group]
    record: dict[str, Any]


def afresh(group: Group) -> Group:
    """A copy for one use, which holds on to no media and to nothing that was computed from it."""
    rollouts = [
        replace(r, arrays={n: a for n, a in r.arrays.items() if n in _LASTING}, context=r.context and r.context.light())
        for r in group.rollouts
    ]
    return replace(group, prompt=group.prompt.light(), rollouts=rollouts)


@dataclass
class Memory:
    waiting: list[Batch] = field(default_factory=list)
    replay: list[tuple[Group, float]] = field(default_factory=list)  # each with its mean absolute advantage
    pass_rates: dict[int, float] = field(default_factory=dict)  # by row

    def chance(self, row: int) -> float:
        """In proportion to the variance of a pass, which is what a group baseline learns from."""
        rate = self.pass_rates.get(row, 0.5)
        return max(_LEAST_CHANCE, 4 * rate * (1 - rate))

    def note_passes(self, groups: Sequence[Group], threshold: float) -> None:
        """The latest visit counts as much as all earlier ones."""
        for group in groups:
            if passes := [rollout.reward >= threshold for rollout in group.rollouts if rollout.reward is not None]:
                rate = sum(passes) / len(passes)
                self.pass_rates[group.row] = (self.pass_rates.get(group.row, rate) + rate) / 2

    def recall(self, config: AlgorithmConfig, seed: Sequence[int]) -> list[Group]:
        """Distinct groups, drawn by priority."""
        if not self.replay:
            return []
        # The largest log-priorities, after Gumbel noise, are a draw without replacement.
        keys = config.replay_priority * np.log([size + 1e-6 for _, size in self.replay])
        keys += np.random.default_rng(seed).gumbel(size=len(keys))
        return [afresh(self.replay[index][0]) for index in sorted(np.argsort(-keys)[: config.replay_groups])]

    def remember(self, groups: Sequence[Group], step: int, config: AlgorithmConfig) -> None:
        """Keep what has been trained on, with its latest advantages, if the next step may still replay it."""
        kept = {(group.step, group.slot): (group, size) for group, size in self.replay}
        for group in groups if config.replay_groups else ():
            size = torch.cat([rollout.arrays["advantages"] for rollout in group.rollouts]).abs().mean().item()
            kept[group.step, group.slot] = afresh(group), size
        self.replay = [entry for entry in kept.values() if step + 1 - entry[0].step <= config.replay_max_age]

    def to_json(self) -> dict[str, Any]:
        return {
            "waiting": [{"groups": list(map(_group_to_json, b.groups)), "record": b.record} for b in self.waiting],
            "replay": [{"group": _group_to_json(group), "size": size} for group, size in self.replay],
            "pass_rates": list(self.pass_rates.items()),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Memory":
        return cls(
            [Batch(list(map(_group_from_json, batch["groups"])), batch["record"]) for batch in stored["waiting"]],
            [(_group_from_json(entry["group"]), entry["size"]) for entry in stored["replay"]],
            dict(stored["pass_rates"]),
        )


def _prompt_to_json(prompt: Prompt) -> dict[str, Any]:
    """The row's own media is read from the data again; an observation's is a PNG."""
    pictures = [base64.b64encode(media.source).decode() for media in prompt.added]
    return {"ids": prompt.ids, "patches": prompt.patches, "pieces": prompt.pieces, "pictures": pictures}


def _prompt_from_json(stored: dict[str, Any]) -> Prompt:
    added = [Media("image", base64.b64decode(picture)) for picture in stored["pictures"]]
    return Prompt(stored["ids"], patches=stored["patches"], pieces=stored["pieces"], added=added)


def _group_to_json(group: Group) -> dict[str, Any]:
    rollouts = [
        {name: getattr(rollout, name) for name in ("ids", "finish_reason", "reward", "covered")}
        | {"mask": rollout.mask.int().tolist(), "context": rollout.context and _prompt_to_json(rollout.context)}
        | {"arrays": {name: array.tolist() for name, array in rollout.arrays.items() if name in _LASTING}}
        for rollout in group.rollouts
    ]
    places = {name: getattr(group, name) for name in ("row", "slot", "step", "holder")}
    return places | {"prompt": _prompt_to_json(group.prompt), "rollouts": rollouts}


def _group_from_json(stored: dict[str, Any]) -> Group:
    rollouts = []
    for fields in stored["rollouts"]:
        arrays = {name: torch.tensor(values) for name, values in fields["arrays"].items()}
        context = fields["context"] and _prompt_from_json(fields["context"])
        rollouts.append(
            Rollout(**fields | {"mask": torch.tensor(fields["mask"]).bool(), "arrays": arrays, "context": context})
        )
    return replace(Group(**stored), prompt=_prompt_from_json(stored["prompt"]), rollouts=rollouts)
