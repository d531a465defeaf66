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
from lightrft_like.runs.progress import messages_shown

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_STOP_SECONDS = 600  # for a trial to save, once it is told to stop
_MAY_CHANGE = {"trials", "ranks", "prune"}  # when a sweep goes on in its folder
_DEFAULT_TRIALS = 20
_PR_SET_PDEATHSIG = 1


def _stop_with_parent() -> None:
    """Have the kernel send SIGTERM to this trial if the sweep is killed, so that it saves and stops."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class Sweep:
    def __init__(self, config: SweepConfig) -> None:
        self.optuna = import_extra("optuna", "sweep", "sweep")
        self.optuna.logging.set_verbosity(logging.ERROR)
        self.states = self.optuna.trial.TrialState
        self.settings = config.sweep
        self.folder = Path(config.run.output_dir).expanduser()
        self.base_tree = config.run_tree()  # the settings that all trials share
        self.base = load_config(self.base_tree)
        self.first_base = self.base  # as it was when the sweep began; all trials must share its defaults
        # Optuna stores plain values only, so a choice is its JSON.
        self.choices = {
            key: [json.dumps(hidden(value, key)) for value in values]
            for key, values in self.settings.space.items()
            if isinstance(values, list)
        }

    def run(self) -> None:
        self.study = self._open_study()
        self._record_or_check_settings()
        grid = self._grid()
        total = min(self.settings.trials or len(grid), len(grid)) if grid else self.settings.trials or _DEFAULT_TRIALS
        while (finished := sum(trial.state.is_finished() for trial in self.study.trials)) < total:
            self._run_trial(self._next_trial(finished, grid))
            self._write_table()
        log.info("%s", self._write_table().rstrip())
        if not self.study.get_trials(states=[self.states.COMPLETE]):
            raise TrainingError(f"no trial finished; see {self.folder / 'trials.csv'}")
        best = self._trial_folder(self.study.best_trial.number)
        files.write_text(self.folder / "best.yaml", (best / "config.yaml").read_text(encoding="utf-8"))
        log.info("The best is %s, and its configuration is %s.", best, self.folder / "best.yaml")

    def _open_study(self) -> Any:
        pruners = self.optuna.pruners
        median_pruner = pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=1)
        return self.optuna.create_study(
            storage=f"sqlite:///{self.folder / 'sweep.db'}",
            study_name="sweep",
            direction="maximize" if self.settings.goal == "max" else "minimize",
            pruner=median_pruner if self.settings.prune else pruners.NopPruner(),
            load_if_exists=True,
        )

    def _record_or_check_settings(self) -> None:
        """A new sweep stores its settings. One that goes on must have the same, or its trials would not compare."""
        sweep_settings = hidden(self.settings.model_dump(mode="json", exclude=_MAY_CHANGE))
        if not self.study.user_attrs:
            self.study.set_user_attr("given", {"sweep": sweep_settings, "run": _given_settings(self.base)})
            return
        stored = self.study.user_attrs["given"]
        stored_sweep = hidden(stored["sweep"])
        self.first_base = load_config(stored["run"])
        changed = [f"sweep.{key}" for key, value in sweep_settings.items() if value != stored_sweep.get(key)]
        if self.base.run.max_steps != self.first_base.run.max_steps:
            changed.append("run.max_steps")
        now = with_defaults(keeping_defaults(self.base, self.first_base), self.settings.command)
        changed += conflicts(now, with_defaults(self.first_base, self.settings.command))
        if changed:
            raise UserError(
                f"run.output_dir: '{self.folder}' holds another sweep; use a new folder ({'; '.join(changed)})"
            )

    def _grid(self) -> list[dict[str, str]]:
        """Every combination of the choices; none unless the search is `grid`."""
        if self.settings.search != "grid":
            return []
        return [dict(zip(self.choices, values, strict=True)) for values in itertools.product(*self.choices.values())]

    def _next_trial(self, number: int, grid: list[dict[str, str]]) -> Any:
        """The trial that was interrupted, if there is one, or else a new one."""
        samplers = self.optuna.samplers
        sampler = samplers.TPESampler if self.settings.search == "bayes" else samplers.RandomSampler
        # A seed for each trial, so that a sweep that was restarted draws the same values.
        self.study.sampler = sampler(seed=(self.base.run.seed * 100_003 + number) % 2**32)
        if grid and len(self.study.trials) == number:
            self.study.enqueue_trial(grid[number])
        interrupted = self.study.get_trials(states=[self.states.RUNNING])
        return self.optuna.trial.Trial(self.study, interrupted[0]._trial_id) if interrupted else self.study.ask()

    def _trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:03d}"

    def _suggest(self, trial: Any, key: str, values: list[Any] | Range) -> Any:
        if isinstance(values, list):
            choice = trial.suggest_categorical(key, self.choices[key])
            return values[self.choices[key].index(choice)]
        if isinstance(values.low, int) and isinstance(values.high, int) and not isinstance(values.step, float):
            return trial.suggest_int(key, values.low, values.high, step=values.step or 1, log=values.log)
        return trial.suggest_float(key, values.low, values.high, step=values.step, log=values.log)

    def _run_trial(self, trial: Any) -> None:
        """A trial that fails is recorded, and the sweep goes on."""
        folder = self._trial_folder(trial.number)
        values = {key: self._suggest(trial, key, space) for key, space in self.settings.space.items()}
        log.info("Trial %d: %s", trial.number, json.dumps(hidden(values)))
        try:
            config = load_config(self.base_tree, values | {"run.output_dir": str(folder)})
            result = self._train(trial, keeping_defaults(config, self.first_base), folder)
            self.study.tell(trial, result, self.states.PRUNED if result is None else self.states.COMPLETE)
        except (UserError, TrainingError) as error:
            log.warning("Trial %d failed: %s", trial.number, error)
            trial.set_user_attr("error", str(error))
            self.study.tell(trial, state=self.states.FAIL)

    def _train(self, trial: Any, config: Config, folder: Path) -> float | None:
        """The last value of the trial's metric; None if it was pruned."""
        config_file = folder.with_suffix(".yaml")
        log_file = folder.with_suffix(".log")
        files.write_text(config_file, yaml.safe_dump(_given_settings(config), sort_keys=False))
        if (folder / ".lock").exists():
            with (folder / ".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the process of a sweep that was killed may still be saving
        environment = handover_environment(_given_settings(config), config.dump_with_secrets(exclude_unset=True))
        process = self._start(config_file, log_file, environment)
        try:
            if not self._follow(trial, process, folder):
                return None
        finally:
            process.terminate()
            process.wait(_STOP_SECONDS)
        if process.returncode:
            raise TrainingError(_failure_in(log_file) or f"status {process.returncode}")
        metric = self.settings.metric
        values = [record[metric] for record in files.read_records(folder / "metrics.jsonl") if metric in record]
        if not values or values[-1] is None:
            raise TrainingError(f"the run's last '{metric}' is {'not finite' if values else 'missing'}")
        return values[-1]

    def _start(self, config_file: Path, log_file: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        arguments = [sys.executable]
        if self.settings.ranks > 1:
            arguments += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            arguments.append(f"--nproc-per-node={self.settings.ranks}")
        arguments += ["-m", "lightrft_like", self.settings.command, "--config", str(config_file)]
        with log_file.open("ab") as output:
            return subprocess.Popen(
                arguments,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C then reaches only the sweep, which stops the trial once
                preexec_fn=_stop_with_parent,
            )

    def _follow(self, trial: Any, process: subprocess.Popen[bytes], folder: Path) -> bool:
        """Report its metric as it comes. Returns whether it ran to its end."""
        reported = set(self.study.trials[trial.number].intermediate_values)
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            ended = process.returncode is not None
            for record in files.read_records(folder / "metrics.jsonl"):
                if record.get(self.settings.metric) is not None and record["step"] not in reported:
                    trial.report(record[self.settings.metric], record["step"])
                    reported.add(record["step"])
            if ended or trial.should_prune():
                return ended

    def _write_table(self) -> str:
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["trial", "state", self.settings.metric, *self.settings.space, "error"])
        for trial in self.study.trials:
            values = [
                json.loads(trial.params[key]) if key in self.choices else trial.params[key]
                for key in self.settings.space
                if key in trial.params
            ]
            row = [trial.number, trial.state.name.lower(), trial.value, *values, trial.user_attrs.get("error")]
            writer.writerow(map(_cell, row))
        files.write_text(self.folder / "trials.csv", table.getvalue())
        return table.getvalue()


def _failure_in(log_file: Path) -> str | None:
    """The trial's last error message, or else its last line of output."""
    lines = log_file.read_text(errors="replace").strip().splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (errors or lines)[-1] if lines else None


def _given_settings(config: Config) -> dict[str, Any]:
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
