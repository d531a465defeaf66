"""report.html: the run's curves and its latest samples, in one file with no scripts."""

from importlib import resources
from typing import Any

import jinja2

from lightrft_like.runs import files
from lightrft_like.runs.folder import Record, RunFolder, read_records

_CURVES = ("reward", "eval/reward", "loss", "eval/loss", "accuracy", "eval/accuracy", "kl", "entropy",
           "completion_length", "grad_norm", "logprob_gap", "value_loss", "tokens_per_second")  # fmt: skip
_POINTS, _SAMPLES = 500, 32


def write_report(folder: RunFolder) -> None:
    records = read_records(folder.metrics)
    curves = [curve for name in _CURVES if (curve := _curve(name, records))]
    latest = max(folder.trajectories.glob("step-*.jsonl"), default=None)
    samples = read_records(latest)[:_SAMPLES] if latest else []
    template = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(name=folder.path.name, curves=curves, samples=samples)
    files.write_text(folder.path / "report.html", page)


def _curve(name: str, records: list[Record]) -> dict[str, Any] | None:
    """Points scaled to a box of 300 by 100."""
    points = [(record["step"], record[name]) for record in records if record.get(name) is not None]
    if not points:
        return None
    values = [value for _, value in points]
    first, last, low, high = points[0][0], points[-1][0], min(values), max(values)
    scaled = [
        f"{300 * (step - first) / (last - first or 1):.1f},{100 - 100 * (value - low) / (high - low or 1):.1f}"
        for step, value in [*points[:: len(points) // _POINTS + 1], points[-1]]
    ]
    return {"name": name, "points": " ".join(scaled), "steps": (first, last), "range": (low, high), "now": values[-1]}
