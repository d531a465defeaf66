"""run.init_from: what a new run takes from another run's checkpoint.

It always takes the weights, the optimizer, the step count and the reference. Everything else is carried over for as
long as the settings and the data behind it are unchanged, so a branch that changes nothing equals the unbroken run.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightrft_like.config import load_config
from lightrft_like.config.resuming import may_change_on_resume
from lightrft_like.errors import UserError
from lightrft_like.runs.checkpoints import Shapes, stored_shapes
from lightrft_like.runs.model_fingerprints import refuse_other_model
from lightrft_like.runs.state import Branch, LoopState, read_state
from lightrft_like.strategies import Learner
from lightrft_like.trainers.fingerprints import Fingerprints
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.resuming import check_optimizer_layout

log = logging.getLogger(__name__)
# Settings that leave the training samples alone, or whose effect on them is compared by a fingerprint.
_NOT_ABOUT_SAMPLES = (
    "optim.",
    "run.",
    "model.path",
    "model.critic_path",
    "model.adapter",
    "data.train",
    "data.eval",
    "data.mixed",
    "data.max_eval_rows",
    "rollout.eval_temperature",
)
# These fit any shapes, but give the same weights another meaning.
_REINTERPRETING = ("model.lora_alpha", "reward_model.heads")


class BranchSource:
    """A verified checkpoint, compared with the job that starts from it. It is only read. All ranks use it together."""

    def __init__(self, checkpoint: Path, job: Job, fingerprints: Fingerprints) -> None:
        self.checkpoint = checkpoint
        self.job = job
        self.fingerprints = fingerprints
        self.stored = job.world.on_main(lambda: read_state(checkpoint))
        self.shapes = job.world.on_main(lambda: stored_shapes(checkpoint))  # by part, such as "actor"
        self.config = load_config(self.stored["config"])
        self.changes = job.config.differences(self.config)

        changed_settings = [key for key in self.changes if not may_change_on_resume(key)]
        source_code = self.stored.get("code_fingerprints", {})
        template = fingerprints.model["template"]
        self.has_same_order = self._has_same_order("train")
        self.has_same_rewards = (
            self.has_same_order
            and not any(key.startswith(("rewards", "rollout.environment")) for key in changed_settings)
            and not fingerprints.has_other_rewards(source_code)
        )
        # If so, the stored samples (the replay buffer, and those drawn ahead) are what this job would have drawn.
        self.has_same_samples = (
            self.has_same_order
            and self.stored["command"] == job.config.command
            and all(key.startswith(_NOT_ABOUT_SAMPLES) for key in changed_settings)
            and not fingerprints.changed_code(source_code)
            and self.stored.get("model_fingerprints", {}).get("template", template) == template
        )

    def _has_same_order(self, role: str) -> bool:
        """Whether a position in the source's data means the same row in this job's."""
        has_same_rows = self.fingerprints.has_same_rows(role, self.stored)
        if has_same_rows is None:  # format 1 cannot always tell, so the data's names decide
            has_same_rows = f"data.{role}" not in self.changes
        weights, source_weights = (
            [source.weight for source in getattr(config.data, role) if source.weight]
            for config in (self.job.config, self.config)
        )
        return has_same_rows and weights == source_weights and not {"run.seed", "data.shuffle"} & self.changes.keys()

    def check_settings(self) -> None:
        """Refuse what can be told before a model is loaded."""
        job = self.job
        optim = job.config.optim
        self._check_base_model()
        if "optim.optimizer" in self.changes:
            raise UserError(
                f"optim.optimizer: {self.checkpoint} holds the state of {self.config.optim.optimizer}, "
                f"which {optim.optimizer} cannot take"
            )
        check_optimizer_layout(job, self.stored)
        # Weight decay splits the parameters into two groups, and 8-bit state is stored in the order of the groups.
        if optim.optimizer != "adamw" and bool(optim.weight_decay) != bool(self.config.optim.weight_decay):
            raise UserError("optim.weight_decay: with 8-bit optimizer state, a branch cannot switch it on or off")
        for key in _REINTERPRETING:
            if key in self.changes:
                log.warning(
                    "%s was %r in the source, so the same weights now give other outputs.", key, self.changes[key][0]
                )

    def _check_base_model(self) -> None:
        """The reference and the frozen weights are not in the checkpoint. They are read from the base again."""
        remedy = "a branch needs its source's base model. To go on from other weights, leave out run.init_from"
        if bool(self.job.config.model.adapter) != bool(self.config.model.adapter):
            raise UserError(f"model.adapter: it was {self.config.model.adapter!r} in {self.checkpoint}; {remedy}")
        if "model_fingerprints" not in self.stored and "model.path" in self.changes:
            log.warning(
                "%s was trained from '%s', and is too old to tell whether model.path is a copy of that.",
                self.checkpoint,
                self.config.model.path,
            )
        fingerprints = {name: value for name, value in self.fingerprints.model.items() if name != "template"}
        if "critic" not in self.shapes:  # a new critic may start from any model
            fingerprints.pop("critic", None)
        elif self.job.config.algorithm.has_critic and self.config.model.critic_path:
            fingerprints.setdefault("critic", fingerprints["weights"])  # without critic_path, that is model.path
        self.job.world.on_main(lambda: refuse_other_model(fingerprints, self.job.pretrained, self.checkpoint, remedy))

    def check_shapes(self, learners: Mapping[str, Learner]) -> None:
        """The job must train exactly the weights that the source trained. A part that the source lacks starts fresh."""
        for part, learner in learners.items():
            if part not in self.shapes:
                log.info("The source has no %s, so that starts fresh.", part)
                continue
            local_shapes = [(name, tuple(tensor.shape)) for name, tensor in learner.tensors().items()]
            shapes = dict(self.job.world.concatenate(local_shapes))  # under ZeRO, each rank has only some tensors
            if mismatch := _first_mismatch(self.shapes[part], shapes):
                raise UserError(
                    f"run.init_from: {self.checkpoint} does not fit this run's {part}: {mismatch}.{self._suspects()} "
                    "To train other weights, export the checkpoint and give the result as model.path."
                )

    def _suspects(self) -> str:
        changes = [
            f"{key} was {old!r}"
            for key, (old, _) in self.changes.items()
            if key.startswith(("model.", "reward_model.")) and not may_change_on_resume(key)
        ]
        if self.stored["command"] != self.job.config.command:
            changes.append(f"the command was `{self.stored['command']}`")
        return f" There, {', '.join(changes)}." if changes else ""

    def carry_over(self, state: LoopState) -> None:
        """Turn the state of a new run into that of a branch. `best` stays empty: that checkpoint is the source's."""
        stored = self.stored
        state.step = stored["step"]
        state.trainer = state.trainer | self._trainer_state(state.trainer)
        if state.unlogged:
            state.unlogged = {"step": state.step}  # like any run, a branch starts with an evaluation
        if self.has_same_order:
            state.position = stored["position"]
        else:
            log.info("The rows or their order differ from the source's, so the data starts from its beginning.")

        branch = Branch(step=state.step, pass_step=state.step, pass_position=state.position)
        if self.has_same_samples:
            state.dropped_rows = stored["dropped_rows"]
            state.skipped_steps = stored["skipped_steps"]
            earlier_branch = stored.get("branch") or {}
            branch["pass_step"] = earlier_branch.get("pass_step", 0)
            branch["pass_position"] = earlier_branch.get("pass_position", 0)
        state.branch = branch

    def _trainer_state(self, fresh: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the source's values that still hold. One without a rule here holds if the samples are the same."""
        algorithm = self.job.config.algorithm
        still_holds = {
            # An adaptive coefficient goes on from where it was, unless the user has chosen a new one.
            "kl_coef": algorithm.kl_target is not None and "algorithm.kl_coef" not in self.changes,
            "reward_moments": self.has_same_rewards,
            "mixed_position": self._has_same_order("mixed"),
        }
        return {
            name: value
            for name, value in self.stored["trainer"].items()
            if name in fresh and still_holds.get(name, self.has_same_samples)
        }


def _first_mismatch(stored: Shapes, wanted: Shapes) -> str | None:
    for name, shape in wanted.items():
        if name not in stored:
            return f"it did not train '{name}'"
        if stored[name] != shape:
            return f"its '{name}' has the shape {list(stored[name])}, not {list(shape)}"
    for name in stored:
        if name not in wanted:
            return f"it trained '{name}', which this run does not"
    return None
