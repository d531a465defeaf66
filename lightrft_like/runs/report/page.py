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
from lightrft_like.runs.report.samples import GROUPS_PER_STEP, MOST_STEPS, Samples, embedded
from lightrft_like.runs.report.verdict import judge

MOST_BYTES, MOST_RUNS = 10_000_000, 40
SIGNATURE = '<meta name="generator" content="lightrft-like">'
_CURVE_POINTS, _PAGE_POINTS, _MOST_CURVES = 400, 2000, 100  # a metric's points: for one run, and for all
_MOST_SETTINGS = 40
_WHOLE_VALUE, _BEFORE_DIFFERENCE, _AFTER_DIFFERENCE = 200, 40, 80  # characters of a setting
_SCRIPTS = ("report_dom", "report_curves", "report_prompts", "report_samples", "report_filters", "report")  # in order
_RESERVE = 2000  # bytes, for the sentence that counts the groups


def settings_of(folder: Path) -> dict[str, Any]:
    """By dotted keys."""
    tree = shareable(yaml.safe_load((folder / "config.yaml").read_bytes()))
    rewards = tree.pop("rewards")
    sections = tree | {f"rewards.{index}": reward for index, reward in enumerate(rewards)}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


class Run:
    """What a report holds of a run. Each line of metrics and each group of samples is read once."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.settings = name, settings_of(folder)
        self.history = History(read_records(folder / "metrics.jsonl"))
        self.samples = Samples(folder / "trajectories", self.history.step)

    def add(self, record: Record) -> None:
        self.history.add(record)
        self.samples.note(record["step"])


def write_report(runs: Sequence[Run], path: Path) -> None:
    points = min(_CURVE_POINTS, _PAGE_POINTS // len(runs))
    render = functools.partial(
        _template().render,
        runs=[(run, judge(run.history, run.settings)) for run in runs],
        differences=_differences([run.settings for run in runs]),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        curves=embedded([_curves(run, points) for run in runs]),
        points=points,
        averaged=any(run.history.step > points for run in runs),
        curves_left_out=sum(max(0, len(run.history.columns) - _MOST_CURVES) for run in runs),
    )
    groups, media = _groups(runs, MOST_BYTES - _RESERVE - len(render().encode(errors="backslashreplace")))
    counts = {"shown": len(groups), "steps": len({place for place, _ in groups})}
    listing = ",".join(f"[{run},{group}]" for (run, _), group in groups)
    files.write_text(path, render(groups=listing, media=embedded(media), **counts))


def _curves(run: Run, points: int) -> Record:
    history = run.history
    names = sorted(history.columns, key=lambda name: name.count("/"))[:_MOST_CURVES]
    averaged = [name for name in names if len(history.steps(name)) > points]
    return {
        "name": run.name,
        "curves": {name: history.curve(name, points) for name in names},
        "firstSteps": {name: history.first_steps(name, points) for name in averaged},
        "changes": [step for step, _ in history.changes],
    }


def _groups(runs: Sequence[Run], room: int) -> tuple[list[tuple[tuple[int, int], str]], dict[str, str]]:
    """As many as fit, from each run in turn, each with its run and step. Media that groups share is held once."""
    groups, media = list[tuple[tuple[int, int], str]](), dict[str, str]()
    for turn in itertools.zip_longest(*(run.samples.groups() for run in runs)):
        for index, group in enumerate(turn):
            if group:
                new = {name: url for name, url in group.media.items() if name not in media}
                room -= len(f"[{index},],") + len(group.json) + sum(len(f'"{name}":"{new[name]}",') for name in new)
                if room < 0:
                    return groups, media
                groups.append(((index, group.step), group.json))
                media |= new
    return groups, media


def _differences(settings: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[str]]]:
    keys = dict.fromkeys(key for own in settings for key in own if key != "run.output_dir")
    table = {key: [json.dumps(own.get(key), ensure_ascii=False, default=str) for own in settings] for key in keys}
    return [(key, [_told_apart(value, row) for value in row]) for key, row in table.items() if len(set(row)) > 1]


def _told_apart(value: str, others: Sequence[str]) -> str:
    """A long value is cut down to its start, and to the places where it first differs from each of the others."""
    if len(value) <= _WHOLE_VALUE:
        return value
    places = {0} | {_first_difference(value, other) for other in others if other != value}
    shown, end = "", 0
    for place in sorted(places):
        start = max(end, place - _BEFORE_DIFFERENCE)
        if start > end:
            shown += "…"
        end = place + _AFTER_DIFFERENCE
        shown += value[start:end]
    return f"{shown}…" if end < len(value) else shown


def _first_difference(one: str, other: str) -> int:
    pairs = enumerate(itertools.zip_longest(one, other))
    return next(place for place, (own, theirs) in pairs if own != theirs)


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    page, style = _resource("report.html.jinja"), _resource("report.css")
    script = "\n".join(['"use strict";', *(_resource(f"{name}.js") for name in _SCRIPTS)])
    template = jinja2.Template(page, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    limits = {"bytes": MOST_BYTES, "steps": MOST_STEPS, "groups": GROUPS_PER_STEP, "settings": _MOST_SETTINGS}
    template.globals.update(style=style, script=script, digest=digest, signature=SIGNATURE, most=limits)
    return template
