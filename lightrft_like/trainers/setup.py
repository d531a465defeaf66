"""From a configuration to a Job, and the run from start to end."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from lightrft_like.config import Config
from lightrft_like.config.defaults import with_defaults
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Task
from lightrft_like.distributed import World, join
from lightrft_like.errors import UserError
from lightrft_like.models.loading import empty_model
from lightrft_like.runs.folder import Record, RunFolder, read_records
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies import Footprint, make_strategy
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.loop import Loop
from lightrft_like.trainers.plans import Plan
from lightrft_like.trainers.process_state import process_restored

_TASKS: dict[str, Task] = {
    "train": "prompts",
    "sft": "supervised",
    "dpo": "replies",
    "reward": "scores",
    "ilql": "supervised",
}
_ADAPTER_SHARE = 0.02  # of a model's parameters, generously


@dataclass(frozen=True)
class Result:
    output_dir: Path
    model_dir: Path
    metrics: list[Record]  # the lines of metrics.jsonl


def run(plan: Plan, data: Any, eval_data: Any) -> Result:
    config = plan.config
    folder = RunFolder(Path(config.run.output_dir).expanduser())
    with join(config.strategy.timeout_minutes) as world, messages_shown(world.is_main), process_restored():
        try:
            world.on_main(lambda: folder.claim(config))
            folder.check_shared(world)
            with closing(plan.trainer(make_job(config, plan.command, world, data, eval_data))) as trainer:
                Loop(trainer, folder, plan).run()
            return Result(folder.path, folder.model, world.on_main(lambda: read_records(folder.metrics)))
        finally:
            folder.release()


def make_job(config: Config, command: str, world: World, data: Any, eval_data: Any) -> Job:
    transformers.set_seed(config.run.seed % 2**32)
    pretrained = Pretrained(config.model)
    config = with_defaults(config, command, pretrained.context)  # the default response limit must fit the context
    if pretrained.seq2seq and (command in ("dpo", "reward") or config.rollout.has_episodes or config.data.judge):
        raise UserError("model.path: an encoder-decoder model takes neither preference pairs nor episodes")
    if command == "reward":
        pretrained.keep_layers(config.reward_model.layer)
    if config.optim.aux_loss_coef and not getattr(pretrained.config.get_text_config(), "num_experts_per_tok", None):
        raise UserError("optim.aux_loss_coef has no effect: this model has no experts")
    limit = prompt_limit(config, pretrained.context, config.rollout.max_new_tokens if command == "train" else 0)
    encoder, seed = Encoder(pretrained, config.data), config.run.seed
    train, held_out = (
        Dataset(*given, encoder, _TASKS[command], limit, seed) for given in (("train", data), ("eval", eval_data))
    )
    if command == "ilql" and config.rewards:  # it is evaluated by what its guided samples earn
        limit = prompt_limit(config, pretrained.context, config.rollout.max_new_tokens)
        held_out = Dataset("eval", eval_data, encoder, "prompts", limit, seed)
    mixed = Dataset("mixed", None, encoder, "supervised", pretrained.context)
    may_shard = config.strategy.name == "auto" and world.size > 1 and not config.model.load_in_4bit
    footprint = footprint_of(config, pretrained, command) if may_shard else None
    strategy = make_strategy(config.strategy, config.model.precision, world, footprint)
    return Job(command, config, world, strategy, pretrained, train, held_out, mixed)


def prompt_limit(config: Config, context: int | None, new_tokens: int) -> int | None:
    wanted = config.data.max_prompt_tokens
    if context is None:
        return wanted
    if new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens: {new_tokens} leaves no room in the model's context of {context}")
    if wanted and wanted + new_tokens > context:
        raise UserError(f"data.max_prompt_tokens: the model's context of {context} allows {context - new_tokens}")
    return wanted or context - new_tokens


def footprint_of(config: Config, pretrained: Pretrained, command: str) -> Footprint:
    model = empty_model(config.model, pretrained)
    size = model.num_parameters()
    # ILQL's two Q heads train whole, and each has a target and its average.
    heads = 4 * model.get_output_embeddings().weight.numel() * (command == "ilql")
    learners = size * (2 if config.algorithm.has_critic else 1)
    trained, frozen = learners, size * config.needs_reference(command)
    if config.model.uses_lora:
        trained, frozen = int(learners * _ADAPTER_SHARE), learners
    elif layers := config.model.train_layers:
        trained = int(learners * min(1.0, (layers + 1) / pretrained.config.get_text_config().num_hidden_layers))
        frozen = learners - trained
    return Footprint(trained + heads, frozen + 3 * heads, config.optim.optimizer)
