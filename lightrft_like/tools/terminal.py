"""An evaluation's summary, for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightrft_like.runs.text import printable

_SHARES = ("accuracy", "pass@", "majority", "truncated", "unanswered")


def summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """An evaluation's summary as a table."""
    for name, value in summary.items():
        if name == "sources":
            for source in value:
                yield from ("", *summary_lines(source))
        elif name != "config" and not name.endswith("_interval") and value is not None:
            line = f"{name.replace('_', ' '):24} {_formatted(name, value)}"
            if interval := summary.get(f"{name}_interval"):
                low, high = interval
                line += f"  (95% interval {_formatted(name, low)} to {_formatted(name, high)})"
            yield printable(line)


def _formatted(name: str, value: Any) -> str:
    if name.startswith(_SHARES):
        return f"{value:.1%}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
