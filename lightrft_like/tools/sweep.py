"""`lightrft-like sweep`: trials one after another, each an ordinary run in a process of its own."""

import csv
import ctypes
import fcntl
import io
import itertools
import json
import logging
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightrft_like.config import Config, load_config
from lightrft_like.config.defaults import keeping_defaults, with_defaults
from lightrft_like.config.resuming import conflicts
from lightrft_like.config.secrets import handover_environment, hidden
from lightrft_like.config.sweep import Range, SweepConfig
from lightrft_like.errors import TrainingError, UserError, import_extra
from lightrft_like.runs import files
from lightrft_like.runs.folder import read_records
from lightrft_like.runs.progress import messages_shown

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_STOP_SECONDS = 600  # for a trial to save, once it is told to stop
_MAY_CHANGE = ("trials", "ranks", "prune")


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


class Sweep:
    def __init__(self, config: SweepConfig) -> None:
        self.optuna = import_extra("optuna", "sweep", "sweep")
        self.optuna.logging.set_verbosity(logging.ERROR)
        self.settings, self.folder = config.sweep, Path(config.run.output_dir).expanduser()
        self.tree = config.run_tree()
        self.base = load_config(self.tree)
        self.earlier = self.base  # the run's settings when the sweep began, whose defaults all trials must share
        # Optuna stores plain values only, so a choice is its JSON.
        self.choices = {
            k: [json.dumps(hidden(v, k)) for v in own]
            for k, own in self.settings.space.items()
            if isinstance(own, list)
        }

    def run(self) -> None:
        optuna, settings, states = self.optuna, self.settings, self.optuna.trial.TrialState
        self.study = optuna.create_study(
            storage=f"sqlite:///{self.folder / 'sweep.db'}",
            study_name="sweep",
            direction={"max": "maximize", "min": "minimize"}[settings.goal],
            pruner=optuna.pruners.MedianPruner(2, 1) if settings.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self._claim()
        grid = (
            [dict(zip(self.choices, own, strict=True)) for own in itertools.product(*self.choices.values())]
            if settings.search == "grid"
            else []
        )
        total = min(settings.trials or len(grid), len(grid)) if grid else settings.trials or 20
        while (number := sum(trial.state.is_finished() for trial in self.study.trials)) < total:
            kind = optuna.samplers.TPESampler if settings.search == "bayes" else optuna.samplers.RandomSampler
            self.study.sampler = kind(seed=(self.base.run.seed * 100_003 + number) % 2**32)  # also after a restart
            if grid and len(self.study.trials) == number:
                self.study.enqueue_trial(grid[number])
            interrupted = self.study.get_trials(states=[states.RUNNING])
            self._try(optuna.trial.Trial(self.study, interrupted[0]._trial_id) if interrupted else self.study.ask())
            self._write_table()
        log.info("%s", self._write_table().rstrip())
        if not self.study.get_trials(states=[states.COMPLETE]):
            raise TrainingError(f"no trial finished; see {self.folder / 'trials.csv'}")
        best = self._trial_folder(self.study.best_trial.number)
        files.write_text(self.folder / "best.yaml", (best / "config.yaml").read_text(encoding="utf-8"))
        log.info("The best is %s, and its configuration is %s.", best, self.folder / "best.yaml")

    def _claim(self) -> None:
        own = hidden(self.settings.model_dump(mode="json", exclude=set(_MAY_CHANGE)))
        stored = self.study.user_attrs
        if not stored:
            self.study.set_user_attr("given", {"sweep": own, "run": _given(self.base)})
            return
        self.earlier = load_config(stored["given"]["run"])
        now = with_defaults(keeping_defaults(self.base, self.earlier), self.settings.command)
        changed = [f"sweep.{key}" for key in own if own[key] != hidden(stored["given"]["sweep"]).get(key)]
        changed += ["run.max_steps"] * (self.base.run.max_steps != self.earlier.run.max_steps)
        if changed := changed + conflicts(now, with_defaults(self.earlier, self.settings.command)):
            raise UserError(
                f"run.output_dir: '{self.folder}' holds another sweep; use a new folder ({'; '.join(changed)})"
            )

    def _trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:03d}"

    def _suggest(self, trial: Any, key: str, values: list[Any] | Range) -> Any:
        if isinstance(values, list):
            choice = trial.suggest_categorical(key, self.choices[key])
            return values[self.choices[key].index(choice)]
        if isinstance(values.low, int) and isinstance(values.high, int) and not isinstance(values.step, float):
            return trial.suggest_int(key, values.low, values.high, step=values.step or 1, log=values.log)
        return trial.suggest_float(key, values.low, values.high, step=values.step, log=values.log)

    def _try(self, trial: Any) -> None:
        states, folder = self.optuna.trial.TrialState, self._trial_folder(trial.number)
        values = {key: self._suggest(trial, key, own) for key, own in self.settings.space.items()}
        log.info("Trial %d: %s", trial.number, json.dumps(hidden(values)))
        try:
            config = load_config(self.tree, values | {"run.output_dir": str(folder)})
            result = self._watch(trial, keeping_defaults(config, self.earlier), folder)
            self.study.tell(trial, result, states.PRUNED if result is None else states.COMPLETE)
        except (UserError, TrainingError) as error:
            log.warning("Trial %d failed: %s", trial.number, error)
            trial.set_user_attr("error", str(error))
            self.study.tell(trial, state=states.FAIL)

    def _watch(self, trial: Any, config: Config, folder: Path) -> float | None:
        """The trial's result; None if it was pruned."""
        given, output, metric = folder.with_suffix(".yaml"), folder.with_suffix(".log"), self.settings.metric
        files.write_text(given, yaml.safe_dump(_given(config), sort_keys=False))
        if (folder / ".lock").exists():
            with (folder / ".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the process of a sweep that was killed may still be saving
        environment = handover_environment(_given(config), config.dump_with_secrets(exclude_unset=True))
        process = self._start(given, output, environment)
        try:
            if not self._follow(trial, process, folder):
                return None
        finally:
            process.terminate()
            process.wait(_STOP_SECONDS)
        if process.returncode:
            lines = output.read_text(errors="replace").strip().splitlines() or [f"status {process.returncode}"]
            raise TrainingError(next((line[7:] for line in reversed(lines) if line.startswith("error: ")), lines[-1]))
        values = [record[metric] for record in read_records(folder / "metrics.jsonl") if metric in record]
        if not values or values[-1] is None:
            raise TrainingError(f"the run's last '{metric}' is {'not finite' if values else 'missing'}")
        return values[-1]

    def _start(self, given: Path, output: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        ranks = self.settings.ranks
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *launcher * (ranks > 1), "-m", "lightrft_like", self.settings.command]
        with output.open("ab") as file:
            return subprocess.Popen(
                [*command, "--config", given],
                env=environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=_stop_with_parent,
            )

    def _follow(self, trial: Any, process: subprocess.Popen[bytes], folder: Path) -> bool:
        """Report its metric as it comes. Returns whether it ran to its end."""
        reported = set(self.study.trials[trial.number].intermediate_values)
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            ended = process.returncode is not None
            for record in read_records(folder / "metrics.jsonl"):
                if record.get(self.settings.metric) is not None and record["step"] not in reported:
                    trial.report(record[self.settings.metric], record["step"])
                    reported.add(record["step"])
            if ended or trial.should_prune():
                return ended

    def _write_table(self) -> str:
        writer = csv.writer(table := io.StringIO(), lineterminator="\n")
        writer.writerow(["trial", "state", self.settings.metric, *self.settings.space, "error"])
        for trial in self.study.trials:
            values = [
                json.loads(trial.params[k]) if k in self.choices else trial.params.get(k)
                for k in self.settings.space
                if k in trial.params
            ]
            writer.writerow(
                map(
                    _cell, [trial.number, trial.state.name.lower(), trial.value, *values, trial.user_attrs.get("error")]
                )
            )
        files.write_text(self.folder / "trials.csv", table.getvalue())
        return table.getvalue()


def _given(config: Config) -> dict[str, Any]:
    """Keys that were left open stay so, since their defaults depend on the trial's other settings and its model."""
    return config.model_dump(mode="json", exclude_unset=True)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def sweep(config: SweepConfig) -> None:
    search = Sweep(config)
    if not (search.folder / "sweep.db").exists() and any(search.folder.glob("[!.]*")):
        raise UserError(f"run.output_dir: '{search.folder}' is not empty; a sweep needs a folder of its own")
    search.folder.mkdir(parents=True, exist_ok=True)
    with (search.folder / ".lock").open("a") as lock, messages_shown(True):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.output_dir: another job is writing to '{search.folder}'") from None
        search.run()
