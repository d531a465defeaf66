"""Fingerprints of what a job reads and a checkpoint does not hold: its data, its base model and the user's code."""

from collections.abc import Mapping
from typing import Any

from lightrft_like.config.code_fingerprints import code_fingerprint
from lightrft_like.config.importing import import_function, is_import_path, name_of
from lightrft_like.config.rewards import LocalModelConfig
from lightrft_like.data.fingerprints import data_fingerprint
from lightrft_like.data.format_1 import matches_format_1
from lightrft_like.runs.model_fingerprints import model_fingerprints, weights_fingerprint
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.plans import Plan


class Fingerprints:
    """All ranks compute them together."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._world = job.world
        self._datasets = {dataset.role: dataset for dataset in (job.train, job.eval, job.mixed) if dataset}
        self.data = {role: data_fingerprint(dataset, job.world) for role, dataset in self._datasets.items()}
        self.model = job.world.on_main(lambda: model_fingerprints(job.config.model, job.pretrained))
        self.code = job.world.on_main(lambda: _code_fingerprints(plan))

    def has_same_rows(self, role: str, stored: Mapping[str, Any]) -> bool | None:
        """Whether the data is that of a checkpoint with this state.json. None if its format cannot tell."""
        earlier = stored["data_fingerprints"].get(role)
        if role not in self._datasets or earlier is None:
            return role not in self._datasets and earlier is None
        if stored["format_version"] == 1:
            return matches_format_1(self._datasets[role], self._world, earlier)
        return earlier == self.data[role]

    def changed_code(self, earlier: Mapping[str, str]) -> list[str]:
        """The functions whose code differs from an `earlier` value of `code`, each as in "reward accuracy"."""
        return [name for name, fingerprint in self.code.items() if earlier.get(name, fingerprint) != fingerprint]

    def has_other_rewards(self, earlier: Mapping[str, str]) -> bool:
        """Whether any of the changed code gives rewards."""
        return any(name.startswith(("reward ", "environment ")) for name in self.changed_code(earlier))


def _code_fingerprints(plan: Plan) -> dict[str, str]:
    """Of the user's functions and of reward models. Each key is a kind and a name, as in "reward accuracy"."""
    fingerprints = {}
    for reward in plan.rewards:
        path = reward.config.path if isinstance(reward.config, LocalModelConfig) else None
        fingerprint = weights_fingerprint(path, "rewards") if path else code_fingerprint(reward.function)
        fingerprints[f"reward {reward.label}"] = fingerprint

    functions = [("tool", tool) for tool in plan.tools]
    if plan.environment:
        functions.append(("environment", plan.environment))
    for kind, key, name in (
        ("loss", "algorithm.loss", plan.config.algorithm.loss),
        ("advantage", "algorithm.advantage", plan.config.algorithm.advantage),
        ("loss", "dpo.loss", plan.config.dpo.loss),
    ):
        if is_import_path(name):
            functions.append((kind, import_function(name, key)))
    for kind, function in functions:
        short_name = name_of(function).rpartition(":")[2]
        fingerprints[f"{kind} {short_name}"] = code_fingerprint(function)
    return fingerprints
