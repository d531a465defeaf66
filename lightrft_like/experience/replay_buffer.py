"""The replay buffer: it cuts a step's samples into minibatches, and keeps samples for later steps.

It is the same on every rank. A step changes it only at its end, so a step that is abandoned leaves no trace.
"""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightrft_like.config import AlgorithmConfig, OptimConfig
from lightrft_like.data.types import Group, Media, Prompt, Rollout, computed, select


@dataclass(frozen=True)
class StepBatch:
    """One step's new groups, and the metrics of all that was sampled for them."""

    groups: list[Group]
    metrics: dict[str, Any]


class _Entry(NamedTuple):
    group: Group
    priority: float  # its mean absolute advantage, in the last step that used it


class ReplayBuffer:
    """By default it keeps nothing from one step to the next, and training is on-policy."""

    def __init__(self, algorithm: AlgorithmConfig, optim: OptimConfig, seed: int) -> None:
        self.algorithm = algorithm
        self.optim = optim
        self.seed = seed
        self.queued: list[StepBatch] = []  # under rollout.sync_every: sampled already, for the coming steps
        self._entries: list[_Entry] = []  # under algorithm.replay_groups: trained on already

    def sample(self, step: int) -> list[Group]:
        """Up to `replay_groups` distinct groups of earlier steps, drawn by priority."""
        if not self._entries:
            return []
        # The Gumbel-top-k trick: the largest log-priorities, after Gumbel noise, are a draw without replacement.
        keys = self.algorithm.replay_priority * np.log([entry.priority + 1e-6 for entry in self._entries])
        keys += np.random.default_rng((self.seed, step)).gumbel(size=len(keys))
        drawn = np.argsort(-keys)[: self.algorithm.replay_groups]
        return [reusable_copy(self._entries[index].group) for index in sorted(drawn)]

    def minibatches(self, groups: Sequence[Group], step: int) -> Iterator[list[Group]]:
        """One for each update of the step. Their sizes differ by at most one sample.

        Groups are shuffled whole, so that the samples of a minibatch still share their prompts.
        """
        random = np.random.default_rng((self.seed, step))
        updates = self.optim.updates_per_step
        for _ in range(self.optim.epochs_per_step):
            order = random.permutation(len(groups)) if updates > 1 else range(len(groups))
            rollouts = [rollout for index in order for rollout in groups[index].rollouts]
            for update in range(updates):
                start = len(rollouts) * update // updates
                stop = len(rollouts) * (update + 1) // updates
                members = set(rollouts[start:stop])
                if members:
                    yield select(groups, members.__contains__)

    def add(self, groups: Sequence[Group], queued: list[StepBatch], step: int) -> None:
        """End a step: keep all of its `groups` for replay, and the batches `queued` for the next steps."""
        self.queued = queued
        if not self.algorithm.replay_groups:
            return
        # A group that was replayed takes the place of its old entry, with its new priority.
        entries = {(entry.group.step, entry.group.slot): entry for entry in self._entries}
        for group in groups:
            advantages = torch.cat([computed(rollout.advantages) for rollout in group.rollouts])
            entries[group.step, group.slot] = _Entry(reusable_copy(group), advantages.abs().mean().item())
        oldest_step = step + 1 - self.algorithm.replay_max_age
        self._entries = [entry for entry in entries.values() if entry.group.step >= oldest_step]

    def to_json(self) -> dict[str, Any]:
        """Its part of a checkpoint's experience.json."""
        user_advantage = self.algorithm.user_advantage()
        each_reward = user_advantage is not None and "rewards_by_name" in user_advantage.inputs
        return {
            "waiting": [
                {"groups": [_group_to_json(group, each_reward) for group in batch.groups], "record": batch.metrics}
                for batch in self.queued
            ],
            "replay": [
                {"group": _group_to_json(entry.group, each_reward), "size": entry.priority} for entry in self._entries
            ],
        }

    def load_json(self, stored: dict[str, Any]) -> None:
        self.queued = [
            StepBatch([_group_from_json(group) for group in batch["groups"]], batch["record"])
            for batch in stored["waiting"]
        ]
        self._entries = [_Entry(_group_from_json(entry["group"]), entry["size"]) for entry in stored["replay"]]


def reusable_copy(group: Group) -> Group:
    """A copy for a later step: without media, and without what was computed from the weights of an earlier one."""
    group = group.without_media()
    outdated = ("old_logprobs", "entropy", "reference_logprobs", "values", "advantages", "returns", "high_entropy")
    cleared: dict[str, Any] = dict.fromkeys(outdated)
    group.rollouts = [replace(rollout, **cleared) for rollout in group.rollouts]
    return group


def _group_to_json(group: Group, each_reward: bool) -> dict[str, Any]:
    return {
        "row": group.row,
        "slot": group.slot,
        "step": group.step,
        "holder": group.media_rank,
        "prompt": _prompt_to_json(group.prompt),
        "rollouts": [_rollout_to_json(rollout, each_reward) for rollout in group.rollouts],
    }


def _group_from_json(stored: dict[str, Any]) -> Group:
    return Group(
        _prompt_from_json(stored["prompt"]),
        [_rollout_from_json(rollout) for rollout in stored["rollouts"]],
        row=stored["row"],
        slot=stored["slot"],
        step=stored["step"],
        media_rank=stored["holder"],
    )


def _rollout_to_json(rollout: Rollout, each_reward: bool) -> dict[str, Any]:
    arrays = {"sampler_logprobs": rollout.sampler_logprobs, "token_rewards": rollout.token_rewards}
    stored = {
        "ids": rollout.ids,
        "finish_reason": rollout.finish_reason,
        "reward": rollout.reward,
        "covered": rollout.covered,
        "mask": rollout.mask.int().tolist(),
        "context": _prompt_to_json(rollout.context) if rollout.context else None,
        "arrays": {name: array.tolist() for name, array in arrays.items() if array is not None},
    }
    return stored | {"rewards": rollout.rewards} if each_reward else stored


def _rollout_from_json(stored: dict[str, Any]) -> Rollout:
    arrays = {name: torch.tensor(values) for name, values in stored["arrays"].items()}
    return Rollout(
        stored["ids"],
        torch.tensor(stored["mask"]).bool(),
        stored["finish_reason"],
        reward=stored["reward"],
        rewards=stored.get("rewards", {}),
        context=_prompt_from_json(stored["context"]) if stored["context"] else None,
        covered=stored["covered"],
        sampler_logprobs=arrays["sampler_logprobs"],
        token_rewards=arrays.get("token_rewards"),
    )


def _prompt_to_json(prompt: Prompt) -> dict[str, Any]:
    """The row's own media is read from the dataset again. An observation's picture is stored here, as a PNG."""
    pictures = [base64.b64encode(media.source).decode() for media in prompt.added]
    return {"ids": prompt.ids, "patches": prompt.patches, "pieces": prompt.pieces, "pictures": pictures}


def _prompt_from_json(stored: dict[str, Any]) -> Prompt:
    added = [Media("image", base64.b64decode(picture)) for picture in stored["pictures"]]
    return Prompt(stored["ids"], patches=stored["patches"], pieces=stored["pieces"], added=added)
