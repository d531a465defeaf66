"""report.html: one offline page of bounded size, for one run or several. Nothing here imports torch."""

import base64
import functools
import hashlib
import itertools
import json
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml

from lightrft_like.config.base import shareable
from lightrft_like.runs import files
from lightrft_like.runs.files import Record, read_records
from lightrft_like.runs.report.history import History
from lightrft_like.runs.report.samples import GROUPS_PER_STEP, MOST_STEPS, Samples, ShownGroup, script_json
from lightrft_like.runs.report.verdict import judge

MOST_BYTES = 10_000_000
MOST_RUNS = 40
SIGNATURE = '<meta name="generator" content="lightrft-like">'
_CURVE_POINTS = 400  # of one run's curve
_CHART_POINTS = 2000  # of all runs' curves of one metric
_MOST_CURVES = 100  # of one run
_MOST_SETTINGS = 40
# In characters. A longer value of a setting is cut down to the places where it differs from the other runs' values.
_WHOLE_VALUE = 200
_BEFORE_DIFFERENCE = 40
_AFTER_DIFFERENCE = 80
_SCRIPTS = ("report_dom", "report_curves", "report_prompts", "report_samples", "report_filters", "report")  # in order
_RESERVE = 2000  # bytes, for the sentence that counts the groups


def settings_of(folder: Path) -> dict[str, Any]:
    """A run's settings by dotted keys, without those that may hold a secret."""
    tree = shareable(yaml.safe_load((folder / "config.yaml").read_bytes()))
    rewards = tree.pop("rewards")
    sections = tree | {f"rewards.{index}": reward for index, reward in enumerate(rewards)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


class Run:
    """What a report holds of a run. Each line of metrics and each group of samples is read once."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.settings = settings_of(folder)
        self.history = History(read_records(folder / "metrics.jsonl"))
        self.samples = Samples(folder / "trajectories", self.history.step)

    def add(self, record: Record) -> None:
        self.history.add(record)
        self.samples.add_step(record["step"])


def write_report(runs: Sequence[Run], path: Path) -> None:
    points = min(_CURVE_POINTS, _CHART_POINTS // len(runs))
    curves = [_curves(run, points) for run in runs]
    render = functools.partial(
        _template().render,
        runs=[(run, judge(run.history, run.settings)) for run in runs],
        differences=_differences([run.settings for run in runs]),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        curves=script_json(curves),
        points=points,
        averaged=any(run_curves["firstSteps"] for run_curves in curves),
        curves_left_out=sum(max(0, len(run.history.columns) - _MOST_CURVES) for run in runs),
    )
    bytes_without_samples = len(render().encode(errors="backslashreplace"))
    groups, media = _groups_that_fit(runs, MOST_BYTES - _RESERVE - bytes_without_samples)
    page = render(
        groups=",".join(f"[{run_index},{group.json}]" for run_index, group in groups),
        media=script_json(media),
        shown=len(groups),
        steps=len({(run_index, group.step) for run_index, group in groups}),
    )
    files.write_text(path, page)


def _curves(run: Run, points: int) -> Record:
    history = run.history
    names = sorted(history.columns, key=lambda name: name.count("/"))[:_MOST_CURVES]  # the main metrics first
    averaged = [name for name in names if len(history.steps(name)) > points]
    return {
        "name": run.name,
        "curves": {name: history.curve(name, points) for name in names},
        "firstSteps": {name: history.first_steps(name, points) for name in averaged},
        "changes": [step for step, _ in history.changes],
    }


def _groups_that_fit(runs: Sequence[Run], room: int) -> tuple[list[tuple[int, ShownGroup]], dict[str, str]]:
    """Groups from each run in turn, with the run's index, up to `room` bytes. Media that they share is held once."""
    groups: list[tuple[int, ShownGroup]] = []
    media: dict[str, str] = {}
    for one_of_each in itertools.zip_longest(*(run.samples.groups() for run in runs)):
        for run_index, group in enumerate(one_of_each):
            if group is None:
                continue
            new_media = {name: url for name, url in group.media.items() if name not in media}
            room -= len(f"[{run_index},],") + len(group.json)
            room -= sum(len(f'"{name}":"{url}",') for name, url in new_media.items())
            if room < 0:
                return groups, media
            groups.append((run_index, group))
            media |= new_media
    return groups, media


def _differences(settings: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[str]]]:
    """The keys whose values differ among the runs, each with every run's value as text."""
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings if key != "run.output_dir")
    differences = []
    for key in keys:
        values = [json.dumps(run_settings.get(key), ensure_ascii=False, default=str) for run_settings in settings]
        if len(set(values)) > 1:
            differences.append((key, [_shortened(value, values) for value in values]))
    return differences


def _shortened(value: str, others: Sequence[str]) -> str:
    """A long value is cut down to its start, and to the places where it first differs from each of the others."""
    if len(value) <= _WHOLE_VALUE:
        return value
    places = {0} | {_first_difference(value, other) for other in others if other != value}
    shown = ""
    end = 0
    for place in sorted(places):
        start = max(end, place - _BEFORE_DIFFERENCE)
        if start > end:
            shown += "…"
        end = place + _AFTER_DIFFERENCE
        shown += value[start:end]
    return f"{shown}…" if end < len(value) else shown


def _first_difference(one: str, other: str) -> int:
    pairs = enumerate(itertools.zip_longest(one, other))
    return next(place for place, (left, right) in pairs if left != right)


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    page = _resource("report.html.jinja")
    style = _resource("report.css")
    script = "\n".join(['"use strict";', *(_resource(f"{name}.js") for name in _SCRIPTS)])
    template = jinja2.Template(page, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # The page's content security policy lets only the script with this digest run.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    limits = {"bytes": MOST_BYTES, "steps": MOST_STEPS, "groups": GROUPS_PER_STEP, "settings": _MOST_SETTINGS}
    template.globals.update(style=style, script=script, digest=digest, signature=SIGNATURE, most=limits)
    return template
