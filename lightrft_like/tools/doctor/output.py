"""How `doctor` prints. All text goes through `printable`, since it quotes rows and samples."""

import textwrap

import torch

from lightrft_like.runs.text import printable

GB = 2**30


def print_title(text: str) -> None:
    print(f"\n{printable(text)}", flush=True)


def print_line(text: str) -> None:
    print(f"  {printable(text)}", flush=True)


def print_fact(name: str, value: object) -> None:
    print_line(f"{name:16} {value}")


def print_quote(text: str, max_characters: int = 4000) -> None:
    """Behind a margin. A long text loses its middle."""
    if len(text) > max_characters:
        half = max_characters // 2
        text = f"{text[:half]} [... {len(text) - max_characters} characters ...] {text[-half:]}"
    quoted = textwrap.indent(printable(text), "    | ", predicate=lambda line: True)  # blank lines too
    print(quoted.rstrip("\n") or "    |", flush=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
