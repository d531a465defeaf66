"""Users' and models' text, made safe to show. Nothing here imports torch."""

import re

# Control characters but for tab and newline, overrides of the writing direction, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `printable`, and with line breaks and tabs spelt out too."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
