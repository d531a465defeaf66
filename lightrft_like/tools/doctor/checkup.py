"""The order of `doctor`'s checks. It makes the job and its trainer as a run does, and stops before the first update."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from lightrft_like.config import Config, StrategyConfig
from lightrft_like.config.commands import SftTrainerConfig
from lightrft_like.data.encoding.recorded import is_recorded
from lightrft_like.data.feed import batches_of
from lightrft_like.data.files.sources import open_source
from lightrft_like.data.layouts.pair_formats import PairTable
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import MediaKind, RowError
from lightrft_like.data.validation import ValidatedRows, validate
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.models.loading import ModelLoader, empty_model
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies.placement import memory_of
from lightrft_like.tools.doctor import data, machine, resources, rewards
from lightrft_like.tools.doctor.data_findings import data_findings
from lightrft_like.tools.doctor.output import GB, print_line, print_title
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.plans import Plan, make_plan
from lightrft_like.trainers.setup import make_job, make_trainer

_CHECKED_ROWS = 5000
_PROMPTS_WITHOUT_MODEL = 8  # on which the rewards are tried under --prompts 0
_USABLE_SHARE = 0.8  # of the free memory, for the weights


def doctor(plan: Plan | None, guessed: bool, ranks: int | None, prompts: int) -> None:
    """`guessed` says that the plan's command was told from its settings, and not given by the user."""
    machine.describe_machine()
    if plan is None:
        return
    config = plan.config
    if guessed and isinstance(config, SftTrainerConfig) and not config.data.judge and _holds_pairs(config):
        plan = make_plan("reward", config)
    hint = "; --command names another" if guessed else ""
    print_title(f"Checking the job as `{plan.config.command}`{hint}")
    with messages_shown(True):
        warnings = _Checkup(plan, ranks or torch.cuda.device_count() or 1, prompts).run()
    print_title(f"{len(warnings)} warning(s)" if warnings else "No problem was found.")
    for warning in warnings:
        print_line(f"- {warning}")


class _Checkup:
    def __init__(self, plan: Plan, ranks: int, prompts: int) -> None:
        self.plan = plan
        self.ranks = ranks
        self.prompts = prompts
        self.world = World.single()
        self.warnings: list[str] = []

    def run(self) -> list[str]:
        config = self.plan.config
        self.warnings += resources.check_parallelism(config, self.ranks)
        with closing(self._make_trainer()) as trainer:
            job = trainer.job
            train_survey, mean_prompt_tokens = self._check_data(trainer)
            trainer.plan_steps(sum(map(len, train_survey.rows)))
            self.warnings += resources.check_folder(config)
            self.warnings += resources.check_memory(job, config.strategy, self.ranks)
            self.warnings += resources.check_disk(job, trainer.last_step, mean_prompt_tokens)
            actor = self._load_actor(trainer, train_survey)
            engine = None
            if config.is_online:
                assert trainer.experience_maker is not None
                engine = trainer.experience_maker.engine
                self._check_rewards(trainer, actor, train_survey)
            machine.describe_fast_paths(job, engine, actor.backbone.path if actor else None)
        return self.warnings

    def _make_trainer(self) -> Trainer:
        """For one rank, whatever the job's strategy is."""
        config = self.plan.config
        strategy = StrategyConfig(max_tokens_per_batch=config.strategy.max_tokens_per_batch)
        rollout = config.rollout.model_copy(update={"tensor_parallel": 1})
        job = make_job(config.model_copy(update={"strategy": strategy, "rollout": rollout}), self.world, None, None)
        try:
            return make_trainer(self.plan, job)
        except UserError as error:  # the job may be meant for another machine, which has that engine or a GPU
            trainer = make_trainer(self.plan, _with_native_engine(job))
            self.warnings.append(f"On this machine the job would stop: {error}")
            return trainer

    def _check_data(self, trainer: Trainer) -> tuple[ValidatedRows, float]:
        """Returns the validated rows of data.train, and the mean length of its prompts."""
        job = trainer.job
        results = {}
        for dataset in filter(None, (job.train, job.eval, job.mixed)):
            validated = validate(dataset, self.world, partial(trainer.check_row, dataset.role))
            trainer.check_data(dataset.role, validated)
            report = data.describe_data(dataset, validated, self.world)
            if dataset is job.train:
                data.show_first_row(dataset, validated, self.world)
            rows = data.random_rows(validated, _CHECKED_ROWS)
            self.warnings += report.warnings
            self.warnings += data_findings(dataset, rows, self.plan.rewards, self.plan.environment is not None)
            results[dataset.role] = validated, report.mean_prompt_tokens
        return results["train"]

    def _load_actor(self, trainer: Trainer, train_survey: ValidatedRows) -> Any:
        """None under --prompts 0, or if the weights do not fit on this machine."""
        if not self.prompts:
            return None
        job = trainer.job
        fp32_bytes = 4 * empty_model(job.config.model, job.pretrained).num_parameters()
        free = min(memory_of(device)[0] for device in (torch.device("cpu"), self.world.device))
        if fp32_bytes >= _USABLE_SHARE * free:
            self.warnings.append(f"The weights ({fp32_bytes / GB:.0f} GB) do not fit here, so the model was not tried.")
            return None
        return trainer.load_actor(ModelLoader(job.config.model, job.pretrained, train_survey.samples, self.world))

    def _check_rewards(self, trainer: Trainer, actor: Any, train_survey: ValidatedRows) -> None:
        job = trainer.job
        maker = trainer.experience_maker
        assert maker is not None
        rows = data.random_rows(train_survey, self.prompts or _PROMPTS_WITHOUT_MODEL)
        groups = [group for batch in batches_of(job.train, rows, 64, self.world) for group in batch]
        maker.scorer.load(self.world, job.config.data.media, job.pretrained.tokenizer)
        if actor:
            maker.start(job.strategy.frozen(actor))
            self.warnings += rewards.check_samples(job, maker, groups, trainer.last_step)
        self.warnings += rewards.check_trivial_responses(job, maker.scorer, groups, trainer.last_step)


def _with_native_engine(job: Job) -> Job:
    rollout = job.config.rollout.model_copy(update={"engine": "native", "memory_fraction": None})
    return replace(job, config=job.config.model_copy(update={"rollout": rollout}))


def _holds_pairs(config: Config) -> bool:
    """Whether the first row is a pair, and no supervised row. Validation reports anything else that is wrong."""
    layouts = Layouts(config.data, True, get_args(MediaKind))
    with suppress(UserError, RowError, IndexError):
        tables, _ = open_source(config.data.train[0], "train", (*layouts.prompt_columns, "chosen"))
        table = tables[0]
        row = table.row(0)
        if row.keys() & {"rejected_response", "rejected_messages"}:  # ms-swift's pairs are supervised rows too
            return True
        try:
            layouts.example(row, table.base)
        except RowError:
            return not is_recorded(row) and len(PairTable(table, False)) > 0
    return False
