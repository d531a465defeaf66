"""How much disk a job will take."""

from dataclasses import dataclass, replace

from lightrft_like.config import Config
from lightrft_like.config.commands import for_command
from lightrft_like.runs.report.samples import GROUPS_PER_STEP
from lightrft_like.runs.trajectories import keeps_step
from lightrft_like.strategies import Footprint

_FP32 = 4  # bytes
# The size of a line in trajectories/.
_LINE_BYTES = 300
_PROMPT_TOKEN_BYTES = 11  # about 4 characters of text, and 6 of its id
_RESPONSE_TOKEN_BYTES = 33  # those, and three numbers of 6 to 8 characters
_SHOWN_TOKEN_BYTES = 8  # in the groups that the report shows, a token's text is stored once more


@dataclass(frozen=True)
class DiskUse:
    """In bytes."""

    checkpoints: int  # at their peak, when a new one is whole and the oldest has not been removed yet
    export: int  # model/, and adapter/ or model-ema/ beside it
    trajectories: int  # if every response reaches the limit; without previews, and without dynamic sampling's refills

    @property
    def total(self) -> int:
        return self.checkpoints + self.export + self.trajectories


def disk_use(
    config: Config, command: str, footprint: Footprint, parameters: int, steps: int, prompt_tokens: float
) -> DiskUse:
    """`parameters` is the size of the model at `model.path`, and `prompt_tokens` the mean length of a prompt."""
    config = for_command(config, command)
    actor_trained = footprint.trained // 2 if config.algorithm.has_critic else footprint.trained
    ilql_heads = 0
    if config.head == "q_and_v":  # a footprint holds these heads four times: once trained, and three times frozen
        ilql_heads = (footprint.trained + footprint.frozen - parameters) // 4

    averaged = ilql_heads  # parameters that a checkpoint holds a moving average of
    exported = parameters + ilql_heads
    if config.optim.ema_decay:
        averaged += actor_trained
        exported *= 2
    if config.algorithm.reference_refresh_every:
        averaged += actor_trained
    if config.model.uses_lora:
        exported += actor_trained

    training_state = replace(footprint, frozen=0).bytes_per_rank("ddp", 1, _FP32)
    gradients = _FP32 * footprint.trained
    checkpoint = int(training_state) - gradients + _FP32 * averaged
    trajectories = _trajectory_bytes(config, steps, prompt_tokens) if config.is_online else 0
    return DiskUse(checkpoint * _most_checkpoints(config, steps), _FP32 * exported, trajectories)


def _most_checkpoints(config: Config, steps: int) -> int:
    run = config.run
    keeps_best = run.keep_best and bool(config.data.eval)
    intervals = [run.save_every, run.eval_every if keeps_best else 0]
    saved = {step for interval in intervals if interval for step in range(interval, steps, interval)} | {steps}
    kept = run.keep_checkpoints + 1 if keeps_best else run.keep_checkpoints
    return min(len(saved), kept + 1)  # an old one is removed only once the new one is whole


def _trajectory_bytes(config: Config, steps: int, prompt_tokens: float) -> int:
    rollout = config.rollout
    files = sum(keeps_step(config, step, steps) for step in range(1, steps + 1, rollout.sync_every))
    groups = rollout.prompts_per_step * rollout.sync_every
    line = _LINE_BYTES + _PROMPT_TOKEN_BYTES * prompt_tokens + _RESPONSE_TOKEN_BYTES * rollout.max_new_tokens
    shown = min(groups, GROUPS_PER_STEP) * _SHOWN_TOKEN_BYTES * rollout.max_new_tokens
    return int(files * rollout.group_size * (groups * line + shown))
