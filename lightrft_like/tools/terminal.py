"""Text for the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# Control characters but for tab and newline, overrides of the writing direction, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SHARES = ("accuracy", "pass@", "majority", "truncated", "unanswered")


def printable(text: str) -> str:
    """What a terminal would obey is spelt out instead."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """An evaluation's summary as a table."""
    for name, value in summary.items():
        if name == "sources":
            for source in value:
                yield from ("", *summary_lines(source))
        elif name != "config" and not name.endswith("_interval") and value is not None:
            form = "{:.1%}" if name.startswith(_SHARES) else "{:.4g}" if isinstance(value, float) else "{}"
            interval = summary.get(f"{name}_interval")
            bounds = f"  (95% interval {' to '.join(map(form.format, interval))})" if interval else ""
            yield printable(f"{name.replace('_', ' '):24} {form.format(value)}{bounds}")
