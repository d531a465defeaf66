"""`lightrft-like doctor`: what is installed, and how a job would start. It writes nothing."""

import math
import os
import platform
import random
import shutil
import textwrap
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import get_args

import numpy as np
import torch
import torch.distributed as dist

from lightrft_like import kernels
from lightrft_like.config import Config, StrategyConfig
from lightrft_like.config.inference import run_of
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.recorded import is_recorded
from lightrft_like.data.feed import batches_of
from lightrft_like.data.files.sources import open_source
from lightrft_like.data.layouts.pair_formats import PairTable
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import Group, MediaKind, Rollout, RowError
from lightrft_like.data.validation import Survey, survey
from lightrft_like.distributed import World
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.errors import UserError, first_line
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.flash import kernel_for
from lightrft_like.models.loading import ModelLoader, empty_model
from lightrft_like.rewards.base import GroupReward
from lightrft_like.runs.disk import disk_use
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies.factory import compute_dtype
from lightrft_like.strategies.placement import memory_of
from lightrft_like.tools.data_findings import data_findings
from lightrft_like.tools.terminal import printable
from lightrft_like.trainers.collecting import Collector
from lightrft_like.trainers.job import Job, Trainer
from lightrft_like.trainers.plans import Plan, make_plan
from lightrft_like.trainers.setup import footprint_of, make_job

_PACKAGES = ("lightrft-like", "torch", "transformers", "datasets", "peft", "bitsandbytes", "flash-attn", "deepspeed",
             "vllm", "sglang", "tensorboard", "wandb")  # fmt: skip
_MEASURED_ROWS, _MEASURED_MEDIA_ROWS = 1000, 32
_CHECKED_ROWS = 5000
_SHOWN_SAMPLES, _SHOWN_CHARACTERS = 4, 4000
_GB = 2**30


def _title(text: str) -> None:
    print(f"\n{printable(text)}", flush=True)


def _fact(name: str, value: object) -> None:
    print(printable(f"  {name:16} {value}"), flush=True)


def _quote(text: str, most: int = _SHOWN_CHARACTERS) -> None:
    if len(text) > most:
        text = f"{text[: most // 2]} [... {len(text) - most} characters ...] {text[-most // 2 :]}"
    print(textwrap.indent(printable(text), "    | ", lambda line: True).rstrip("\n") or "    |", flush=True)


def describe_machine() -> None:
    print("Versions")
    _fact("python", platform.python_version())
    for package in _PACKAGES:
        version = "not installed"
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(package)
        _fact(package, version)
    _title("Devices")
    _fact("cpu", f"{platform.machine()}, {os.cpu_count()} cores, {memory_of(torch.device('cpu'))[1] / _GB:.0f} GB")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        _fact(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / _GB:.0f} GB, CUDA {torch.version.cuda}")
    if not torch.cuda.is_available():
        _fact("cuda", "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA")
    _fact("precision", f"`auto` is {str(compute_dtype('auto', World.single().device))[6:]}")
    usable = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available() and torch.cuda.is_available()}
    _fact("collectives", ", ".join(name for name, there in usable.items() if there))


class Checkup:
    def __init__(self, plan: Plan, ranks: int | None, prompts: int) -> None:
        self.plan, self.config, self.prompts, self.world = plan, plan.config, prompts, World.single()
        self.ranks = ranks or torch.cuda.device_count() or 1
        self.findings: list[str] = []
        self.prompt_tokens = 0.0  # the mean over data.train

    def run(self) -> None:
        job, trainer = self._build()
        with closing(trainer):
            surveys = {}
            for dataset in filter(None, (job.train, job.eval, job.mixed)):
                surveys[dataset.role] = found = survey(dataset, self.world, partial(trainer.check_row, dataset.role))
                trainer.check_data(dataset.role, found)
                self._data(dataset, found)
                self._check_rows(dataset, found)
            self._folder()
            self._memory(job)
            self._disk(job, math.ceil(sum(map(len, surveys["train"].rows)) / trainer.rows_per_step))
            collector = getattr(trainer, "collector", None) if self.plan.command == "train" else None
            path = self._try_model(job, collector, surveys["train"])
            self._fast_paths(job, collector, path)
        _title(f"{len(self.findings)} warning(s)" if self.findings else "No problem was found.")
        for finding in self.findings:
            print(printable(f"  - {finding}"))

    def _build(self) -> tuple[Job, Trainer]:
        """As one rank, whatever the job's strategy."""
        config = self.config
        for key, size in {
            "strategy.sequence_parallel": config.strategy.sequence_parallel,
            "strategy.shard_ranks": config.strategy.shard_ranks or 1,
            "rollout.tensor_parallel": config.rollout.tensor_parallel,
        }.items():
            if self.ranks % size:
                self.findings.append(f"{key}: {size} does not divide {self.ranks} rank(s); see --ranks.")
        if config.strategy.name == "deepspeed" and not any(metadata.distributions(name="deepspeed")):
            self.findings.append("strategy.name: deepspeed is not installed here.")
        strategy = StrategyConfig(max_tokens_per_batch=config.strategy.max_tokens_per_batch)
        rollout = config.rollout.model_copy(update={"tensor_parallel": 1})
        config = config.model_copy(update={"strategy": strategy, "rollout": rollout})
        job = make_job(config, self.world, None, None)
        job.last_step = config.run.max_steps or 1
        try:
            return job, self.plan.trainer(job)
        except UserError as error:  # the job may be meant for another machine, which has that engine or a GPU
            native = rollout.model_copy(update={"engine": "native", "memory_fraction": None})
            job.config = config.model_copy(update={"rollout": native})
            trainer = self.plan.trainer(job)
            self.findings.append(f"On this machine the job would stop: {error}")
            return job, trainer

    def _data(self, dataset: Dataset, found: Survey) -> None:
        rows = np.concatenate(found.rows)
        count = min(len(rows), _MEASURED_MEDIA_ROWS if found.samples else _MEASURED_ROWS)
        lengths: dict[str, list[int]] = {}
        for groups in batches_of(dataset, _some(rows, count), 8, self.world):
            for group in groups:
                for name, values in _lengths(group, dataset.task).items():
                    lengths.setdefault(name, []).extend(values)
        _title(f"data.{dataset.role}: {len(rows):,} rows" + f", and {found.dropped:,} dropped" * bool(found.dropped))
        for name, values in lengths.items():
            shares = np.percentile(values, [0, 50, 90, 99, 100], method="higher")
            _fact(name, "least {}, median {}, 90% {}, 99% {}, most {}".format(*shares))
        _fact("limit", f"{dataset.limit or 'none'}" + f" (lengths are of {count} random rows)" * (count < len(rows)))
        if found.dropped > len(dataset) / 10:
            self.findings.append(f"data.{dataset.role}: {found.dropped} of {len(dataset)} rows are dropped.")
        if dataset.role == "train":
            self.prompt_tokens = fmean(lengths.get("prompt tokens", [0]))
            for (group,) in filter(None, batches_of(dataset, rows[:1].tolist(), 1, self.world)):
                _show_row(dataset, group)

    def _check_rows(self, dataset: Dataset, found: Survey) -> None:
        rows = _some(np.concatenate(found.rows), _CHECKED_ROWS)
        self.findings += data_findings(dataset, rows, self.plan.rewards, self.plan.environment is not None)

    def _disk(self, job: Job, steps_in_a_pass: int) -> None:
        config, steps = job.config, job.config.run.max_steps or steps_in_a_pass
        parameters = empty_model(config.model, job.pretrained).num_parameters()
        footprint = footprint_of(config, job.pretrained)
        use = disk_use(config, job.command, footprint, parameters, steps, self.prompt_tokens)
        _title(f"Disk, for {steps:,} step(s)")
        _fact("checkpoints", f"{use.checkpoints / _GB:.2f} GB at their peak")
        _fact("result", f"{use.export / _GB:.2f} GB")
        if use.trajectories:
            _fact("trajectories", f"{use.trajectories / _GB:.2f} GB, if every response reaches the limit")
        folder = Path(config.run.output_dir).expanduser().absolute()
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        _fact("in all", f"{use.total / _GB:.2f} GB, and {free / _GB:.0f} GB are free here")
        if use.total > free:
            self.findings.append("The run may fill the disk; see run.keep_checkpoints and run.save_trajectories_every.")

    def _folder(self) -> None:
        folder = Path(self.config.run.output_dir).expanduser()
        if run_of(folder) == folder:
            _title(f"'{folder}' holds a run, which the job would resume.")
        try:
            RunFolder(folder).check(self.config)
        except UserError as error:
            self.findings.append(str(error))

    def _memory(self, job: Job) -> None:
        settings, footprint = self.config.strategy, footprint_of(self.config, job.pretrained)
        _title(f"Memory on each of {self.ranks} rank(s), before activations and the rollout's cache")
        _fact("parameters", f"{footprint.trained / 1e6:,.1f}M trained, {footprint.frozen / 1e6:,.1f}M frozen")
        chosen = {"auto": ["ddp", "fsdp"], "deepspeed": [f"zero{settings.zero_stage}"]}.get(settings.name)
        needs = {}
        for name in ("ddp", "fsdp", "zero1", "zero2", "zero3"):
            ranks = settings.shard_ranks if name == "fsdp" and settings.shard_ranks else self.ranks
            need = footprint.bytes_per_rank(name, ranks, job.strategy.dtype.itemsize)
            if name in (chosen or [settings.name]):
                needs[name] = need
            _fact(name, f"{need / _GB:.2f} GB" + f"  (strategy.name {settings.name})" * (name in needs))
        have = memory_of(self.world.device)[1] / (1 if self.world.device.type == "cuda" else self.ranks)
        _fact("available", f"{have / _GB:.2f} GB here")
        if min(needs.values()) > have and settings.offload == "none" and not self.config.model.load_in_4bit:
            self.findings.append("The models do not fit here; use more ranks, strategy.offload or model.lora_rank.")

    def _try_model(self, job: Job, collector: Collector | None, found: Survey) -> str | None:
        """The attention path, if the weights could be loaded."""
        config, rows, actor = job.config, np.concatenate(found.rows), None
        weights = 4 * empty_model(config.model, job.pretrained).num_parameters()
        fits = all(weights < 0.8 * memory_of(device)[0] for device in (torch.device("cpu"), self.world.device))
        if self.prompts and fits:
            loader = ModelLoader(config.model, job.pretrained, found.samples, self.world)
            dtype = job.strategy.dtype
            actor = loader.scalar(config.reward_model, dtype) if job.command == "reward" else loader.actor(dtype)
        elif self.prompts:
            self.findings.append(f"The weights ({weights / _GB:.0f} GB) do not fit here, so the model was not tried.")
        if collector:
            groups = [g for own in batches_of(job.train, _some(rows, self.prompts or 8), 64, self.world) for g in own]
            if actor:
                collector.start(job.strategy.frozen(actor))
                self._samples(job, collector, groups)
            else:
                collector.scorer.load(self.world, config.data.media, job.pretrained.tokenizer)
            self._idle_answers(job, collector, groups)
        return actor.backbone.path if actor else None

    def _samples(self, job: Job, collector: Collector, groups: list[Group]) -> None:
        _title(f"Samples: {job.config.rollout.group_size} for each of {len(groups)} prompts")
        for slot, group in enumerate(groups):
            group.slot = slot
        with job.phase("sample"), collector.engine.awake(collector.actor):
            collector.maker.sample(groups, 1)
        collector.scorer.score(groups, 1, job.last_step)
        rollouts = rollouts_of(groups)
        for group in groups[:_SHOWN_SAMPLES]:
            best = max(group.rollouts, key=lambda rollout: -np.inf if rollout.reward is None else rollout.reward)
            totals = " ".join(_number(rollout.reward) for rollout in group.rollouts)
            print(printable(f"  {job.train.where(group.row)}: rewards {totals}"))
            parts = ", ".join(f"{label} {_number(value)}" for label, value in best.rewards.items())
            print(printable(f"  The best has {parts}; it ended by '{best.finish_reason}':"))
            _quote(best.text, 600)
        varied = sum(len({rollout.reward for rollout in group.rollouts} - {None}) > 1 for group in groups)
        _fact("useful groups", f"{varied} of {len(groups)} have rewards that differ")
        _fact("truncated", f"{(truncated := fmean(rollout.truncated for rollout in rollouts)):.0%}")
        constant = {label: {rollout.rewards[label] for rollout in rollouts} for label in rollouts[0].rewards}
        constant = {label: values for label, values in constant.items() if len(values) == 1 < len(rollouts)}
        for label, (value,) in constant.items():
            self.findings.append(
                f"The reward '{label}' is constant: it gave {_number(value)} to all {len(rollouts)} samples, and "
                "teaches nothing until that changes. --prompts tries more."
            )
        if not (varied or constant) and self.config.algorithm.needs_groups():
            self.findings.append("Within each group all rewards are equal, so every advantage is 0.")
        if truncated > 0.5:
            self.findings.append(f"{truncated:.0%} of the samples were cut off; see rollout.max_new_tokens.")

    def _idle_answers(self, job: Job, collector: Collector, groups: list[Group]) -> None:
        """Responses that take no effort should earn nothing."""
        _title("Rewards without effort")
        encoder, sampled = job.train.encoder, [r.reward for r in rollouts_of(groups) if r.reward is not None]
        for name, copies in (("an empty answer", False), ("a copy of the prompt", True)):
            tried = []
            for group in groups:
                assert group.example is not None
                text = "\n".join(map(encoder.content, group.example.messages)) * copies
                ids = [*encoder.tokenizer.encode(text, add_special_tokens=False), min(job.pretrained.eos_ids or [0])]
                rollout = replace(Rollout.sampled(ids, [0.0] * len(ids), "stop"), text=text)
                tried.append(replace(group, rollouts=[rollout]))
            try:
                collector.scorer.score(tried, 1, job.last_step)
            except UserError:
                raise
            except Exception as error:  # the user's own function, which training would meet with the same input
                self.findings.append(f"A reward raises {type(error).__name__} on {name}: {first_line(error)}")
                continue
            rollouts, means = rollouts_of(tried), {}
            for reward in collector.scorer.rewards:
                values = [value for rollout in rollouts if (value := rollout.rewards[reward.label]) is not None]
                means[reward.label] = fmean(values) if values else None
                # A model's score has no zero; and a prompt may well hold its own answer now and then.
                earned = sum(value * reward.config.weight > 0 for value in values) > copies * len(rollouts) / 2
                if earned and not isinstance(reward.function, GroupReward):
                    self.findings.append(
                        f"{name.capitalize()} already earns {_number(means[reward.label])} of '{reward.label}'."
                    )
            print(printable(f"  {name}: {', '.join(f'{k} {_number(v)}' for k, v in means.items()) or 'no functions'}"))
            totals = [rollout.reward for rollout in rollouts if rollout.reward is not None]
            if totals and sampled and fmean(totals) > fmean(sampled):
                self.findings.append(
                    f"{name.capitalize()} scores {fmean(totals):.3g} in all, above the samples' {fmean(sampled):.3g}, "
                    "so the model may learn to give it."
                )

    def _fast_paths(self, job: Job, collector: Collector | None, path: str | None) -> None:
        config, dtype = self.config, job.strategy.dtype
        _title("Fast paths on this machine")
        shared = "shared: a group pays for its prompt once"
        _fact("attention", {None: "not probed", "shared": shared}.get(path, f"plain ({path}): prompts are not shared"))
        heads = torch.empty(1, 8, 1, 128, dtype=dtype, device=self.world.device)
        kernel = kernel_for(heads, heads) if path == "shared" else None
        plain = "ours for x86" if path == "shared" and kernels.serve(heads) else "PyTorch"
        name = plain if kernel is None else "flash-attn" if "flash_attn" in kernel.__name__ else "PyTorch's varlen"
        _fact("kernel", f"{name}, in {str(dtype)[6:]}")
        if collector:
            _fact("engine", getattr(collector.engine, "name", "native"))
            if path == "shared" and isinstance(collector.engine, NativeEngine):
                _fact("decoding", collector.engine.speed_ups)
            updates = config.optim.updates_per_step * config.optim.epochs_per_step
            _fact("updates a step", "1, so none needs clipping" if updates == 1 else f"{updates}, after an extra pass")
        reference = "the actor's own frozen weights" if config.model.trains_part else "a second model"
        _fact("reference", reference if config.needs_reference(job.command) else "none is loaded")
        if job.pretrained.multimodal:
            frozen = config.model.freeze_towers or config.model.train_layers
            _fact("towers", "frozen, so media is encoded once a step" if frozen else "trained")


def _some(rows: np.ndarray, count: int) -> list[int]:
    return rows[sorted(random.Random(0).sample(range(len(rows)), min(count, len(rows))))].tolist()


def _number(value: float | None) -> str:
    return "None" if value is None else f"{value:.3g}"


def _lengths(group: Group, task: str) -> dict[str, Sequence[int]]:
    if task == "prompts":
        return {"prompt tokens": [len(group.prompt.ids)]}
    spare = task == "scores"
    whole = [len((r.context or group.prompt).ids) + len(r.tail) - spare for r in group.rollouts]
    return {"tokens": whole} | ({} if spare else {"trained tokens": [rollout.trained for rollout in group.rollouts]})


def _show_row(dataset: Dataset, group: Group) -> None:
    example, encoder = group.example, dataset.encoder
    assert example is not None
    _title(f"The first row as the model will see it: {dataset.where(group.row)}")
    for side in example.sides or [example]:
        for text in dataset.texts(side):
            _quote(text)
        for media in side.media:
            _fact(media.kind, media.reference)
        print()
    if example.sides:
        _fact("labels", f"{example.labels}, where 1 means that the first side wins")
    elif dataset.task == "prompts":
        _fact("tokens", f"{len(group.prompt.ids)}" + ", with the media expanded" * bool(example.media))
        _fact("answer", f"{example.columns.get('answer')!r:.400}")
    for rollout in group.rollouts if dataset.task != "scores" else ():
        ids = ((rollout.context or group.prompt).ids + rollout.ids)[-len(rollout.mask) :]
        print("  It is trained on:")
        _quote(encoder.tokenizer.decode([token for token, kept in zip(ids, rollout.mask, strict=True) if kept]))


def _holds_pairs(config: Config) -> bool:
    """As opposed to supervised rows. Whatever else is wrong shows when the rows are read in earnest."""
    layouts = Layouts(config.data, True, get_args(MediaKind))
    with suppress(UserError, RowError, IndexError):
        (table, *_), _ = open_source(config.data.train[0], "train", (*layouts.prompt_columns, "chosen"))
        row = table.row(0)
        if row.keys() & {"rejected_response", "rejected_messages"}:  # ms-swift's pairs are supervised rows too
            return True
        try:
            layouts.example(row, table.base)
        except RowError:
            return not is_recorded(row) and len(PairTable(table, False)) > 0
    return False


def doctor(plan: Plan | None, guessed: bool, ranks: int | None, prompts: int) -> None:
    describe_machine()
    if plan is None:
        return
    if guessed and plan.command == "sft" and not plan.config.data.judge and _holds_pairs(plan.config):
        plan = make_plan("reward", plan.config)
    _title(f"Checking the job as `{plan.command}`" + "; --command names another" * guessed)
    with messages_shown(True):
        Checkup(plan, ranks, prompts).run()
