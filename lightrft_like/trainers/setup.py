"""From a plan to a job and its trainer, and the run from start to end."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from lightrft_like.config import Config
from lightrft_like.config.commands import (
    DpoTrainerConfig,
    IlqlTrainerConfig,
    OnlineTrainerConfig,
    RewardTrainerConfig,
    SftTrainerConfig,
    TrainerConfig,
)
from lightrft_like.config.defaults import with_defaults
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World, join
from lightrft_like.distributed.phases import PhaseTimer
from lightrft_like.errors import UserError
from lightrft_like.models.loading import empty_model
from lightrft_like.runs.files import Record, read_records
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies import Footprint, make_strategy
from lightrft_like.trainers.ilql import IlqlTrainer
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.loop import Loop
from lightrft_like.trainers.pairs import DpoTrainer, RewardTrainer
from lightrft_like.trainers.plans import Plan
from lightrft_like.trainers.ppo import PPOTrainer
from lightrft_like.trainers.process_state import process_restored
from lightrft_like.trainers.sft import SftTrainer

_ADAPTER_SHARE = 0.02  # of a model's parameters, generously


@dataclass(frozen=True)
class Result:
    """What a trainer returns."""

    output_dir: Path
    """The run's folder."""
    model_dir: Path
    """The trained model, as a transformers folder."""
    metrics: list[Record]
    """The lines of metrics.jsonl, a dict for each step."""


def run(plan: Plan, data: Any, eval_data: Any) -> Result:
    config = plan.config
    folder = RunFolder(Path(config.run.output_dir).expanduser())
    with join(config.strategy.timeout_minutes) as world, messages_shown(world.is_main), process_restored():
        try:
            world.on_main(lambda: folder.claim(config))
            folder.check_shared(world)
            if in_memory := plan.model_in_memory:
                world.on_main(lambda: in_memory.store_as_base(config.model, folder))
            job = make_job(config, world, data, eval_data)
            with closing(make_trainer(plan, job)) as trainer:
                Loop(trainer, folder, plan).run()
            return Result(folder.path, folder.model, world.on_main(lambda: read_records(folder.metrics)))
        finally:
            folder.release()


def make_trainer(plan: Plan, job: Job) -> Trainer:
    match job.config:
        case OnlineTrainerConfig():
            return PPOTrainer(job, plan.rewards, plan.tools, plan.environment)
        case SftTrainerConfig():
            return SftTrainer(job)
        case DpoTrainerConfig():
            return DpoTrainer(job)
        case RewardTrainerConfig():
            return RewardTrainer(job)
        case IlqlTrainerConfig():
            return IlqlTrainer(job, plan.rewards)
    raise NotImplementedError(f"`{job.config.command}` has no trainer")


def make_job(config: TrainerConfig, world: World, data: Any, eval_data: Any) -> Job:
    """`data` and `eval_data` are rows from Python, or None for the sources in the configuration."""
    transformers.set_seed(config.run.seed % 2**32)
    pretrained = Pretrained(config.model)
    config = with_defaults(config, config.command, pretrained.context)  # the response limit must fit the context
    _check_model(config, pretrained)
    if config.head == "scalar":
        pretrained.keep_layers(config.reward_model.layer)

    encoder = Encoder(pretrained, config.data)
    datasets = {}
    for role, rows, task in (("train", data, config.task), ("eval", eval_data, config.eval_task)):
        new_tokens = config.rollout.max_new_tokens if task == "prompts" else 0
        limit = prompt_limit(config, pretrained.context, new_tokens)
        datasets[role] = Dataset(role, rows, encoder, task, limit, config.run.seed)
        # Q-learning follows one chain of tokens to its reward, so a dialogue may not become several sequences.
        datasets[role].one_sequence = config.head == "q_and_v"
    mixed = Dataset("mixed", None, encoder, "supervised", pretrained.context)

    may_shard = config.strategy.name == "auto" and world.size > 1 and not config.model.load_in_4bit
    footprint = footprint_of(config, pretrained) if may_shard else None
    strategy = make_strategy(config.strategy, config.model.precision, world, footprint)
    timer = PhaseTimer(world.device)
    return Job(config, world, strategy, timer, pretrained, datasets["train"], datasets["eval"], mixed)


def _check_model(config: TrainerConfig, pretrained: Pretrained) -> None:
    reads_pairs = config.task in ("replies", "scores") or config.data.judge
    if pretrained.seq2seq and (reads_pairs or config.rollout.has_episodes):
        raise UserError("model.path: an encoder-decoder model takes neither preference pairs nor episodes")
    if config.optim.aux_loss_coef and not getattr(pretrained.config.get_text_config(), "num_experts_per_tok", None):
        raise UserError("optim.aux_loss_coef has no effect: this model has no experts")


def prompt_limit(config: Config, context: int | None, new_tokens: int) -> int | None:
    """The most tokens that a prompt may have, so that `new_tokens` more still fit the model's context."""
    wanted = config.data.max_prompt_tokens
    if context is None:
        return wanted
    if new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens: {new_tokens} leaves no room in the model's context of {context}")
    if wanted and wanted + new_tokens > context:
        raise UserError(f"data.max_prompt_tokens: the model's context of {context} allows {context - new_tokens}")
    return wanted or context - new_tokens


def footprint_of(config: TrainerConfig, pretrained: Pretrained) -> Footprint:
    """An estimate of the trained and the frozen parameters in all of a job's models, made without their weights."""
    model = empty_model(config.model, pretrained)
    model_size = model.num_parameters()
    learners_size = 2 * model_size if config.algorithm.has_critic else model_size
    if config.model.uses_lora:
        trained = int(learners_size * _ADAPTER_SHARE)
        frozen = learners_size
    elif config.model.train_layers:
        layers = config.model.train_layers + 1  # the output layer counts as one more
        trained = int(learners_size * min(1.0, layers / pretrained.config.get_text_config().num_hidden_layers))
        frozen = learners_size - trained
    else:
        trained = learners_size
        frozen = model_size if config.has_reference else 0
    if config.head == "q_and_v":
        # Two Q heads, each about twice the output layer. They train whole, and have targets and their averages.
        heads_size = 4 * model.get_output_embeddings().weight.numel()
        trained += heads_size
        frozen += 3 * heads_size
    return Footprint(trained, frozen, config.optim.optimizer)
