"""Text for the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# Control characters but for tab and newline, overrides of the writing direction, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SHARES = ("accuracy", "pass@", "majority", "truncated", "unanswered")


def printable(text: str) -> str:
    """The text with control characters escaped, so that a model's output cannot drive the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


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
