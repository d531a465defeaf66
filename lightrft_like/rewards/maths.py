"""The `math` reward. Symbolic checks can run for ever, so they run in processes that can be killed."""

import atexit
import json
import os
import queue
import re
import select
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from lightrft_like.answers import conclusion, marked_answer, references_of, text_of
from lightrft_like.rewards.rules import choice

TIMEOUT_SECONDS = 5.0
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_PLAIN_NUMBER = re.compile(rf"-?(?:{_DIGITS})", re.ASCII)
_LAST_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS})(?:/\d+)?", re.ASCII)
_MATHS = re.compile(
    r"\\\((.+?)\\\)|\\\[(.+?)\\\]|\$\$(.+?)\$\$|(?<![\\\d])\$(?=\S)([^$\n]+?)(?<=\S)\$(?!\d)", re.DOTALL
)
_WORDS = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,} +[a-zA-Z\d$]|\d +[a-zA-Z]{3,}")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:\s\d{3})+(?:\.\d+)?")
_MAGNITUDES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"(?<![\d.,])(\d{{1,9}}(?:\.\d{{1,9}})?) +({'|'.join(_MAGNITUDES)})\b")
_ASCII = {ord("\N{MINUS SIGN}"): ord("-")} | {code + 0xFEE0: code for code in b"0123456789.-/"}  # full-width forms
_TAIL = 2000  # an unmarked answer is near the end; marked ones are found anywhere


def math(
    completions: Sequence[Any],
    answer: Sequence[Any],
    log_metric: Callable[[str, float], None] | None = None,
    choices: Sequence[Any] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the final answer equals the reference mathematically, else 0, as also when the check times out."""
    cases = [
        [(_tidied(reference), final_value(text_of(completion))) for reference in references_of(references)]
        for completion, references in zip(completions, answer, strict=True)
    ]
    distinct = list(dict.fromkeys(case for alternatives in cases for case in alternatives))
    with ThreadPoolExecutor(_WORKERS) as threads:
        verdicts = dict(zip(distinct, threads.map(lambda case: equal(*case), distinct), strict=True))
    if log_metric:
        log_metric("math_timeouts", sum(any(verdicts[case] is None for case in options) for options in cases))
    scores = [float(any(verdicts[case] for case in options)) if options else None for options in cases]
    for index, options in enumerate(choices or ()):  # sets such as MATH-Vision mix open and lettered questions
        if options and re.fullmatch(r"\(?[A-Z]\)?", str(answer[index])):
            (scores[index],) = choice([completions[index]], [answer[index]], [options])
    return scores


def final_value(completion: str) -> str:
    """The marked answer; failing that, the last formula or number."""
    marked = marked_answer(text := conclusion(completion))
    text = _tidied(text[-_TAIL:] if marked is None else marked)
    if marked is not None and (len(text) > _TAIL or not _WORDS.search(_bare(text))):
        return text
    formulas, numbers = list(_MATHS.finditer(text)), list(_LAST_NUMBER.finditer(text))
    loose = [number for number in numbers if not any(f.start() <= number.start() < f.end() for f in formulas)]
    found = sorted([*formulas, *loose], key=lambda match: match.start())
    if marked is not None and len(found) > 1:
        return ""  # a sentence with several values, such as "3 or 4", commits to none of them
    return next((group for group in found[-1].groups() if group), found[-1][0].replace("$", "")) if found else text


def _tidied(text: str) -> str:
    text = text.strip().translate(_ASCII)
    text = _SCALED.sub(lambda match: f"{Decimal(match[1]).scaleb(_MAGNITUDES[match[2]]):f}", text)
    return "".join(text.split()) if _SPACED_THOUSANDS.fullmatch(text) else text


def _bare(answer: str) -> str:
    """Empty for LaTeX, in which words are units and conditions; in plain text they make it a sentence."""
    return "" if "\\" in answer and not _MATHS.search(answer) else answer


def equal(reference: str, candidate: str) -> bool | None:
    """None if the check was killed."""
    if not candidate or candidate == reference:
        return bool(candidate)
    if all(len(text) < 100 and _PLAIN_NUMBER.fullmatch(text) for text in (reference, candidate)):
        return Fraction(reference.replace(",", "")) == Fraction(candidate.replace(",", ""))
    worker = _idle.get()
    try:
        return worker.check(reference, candidate)
    finally:
        _idle.put(worker)


class _Worker:
    """Started on first use. A plain subprocess: multiprocessing would import the user's script again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self.stop)

    def check(self, reference: str, candidate: str) -> bool | None:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not self._read(timeout=None):  # start-up does not count against the first check
                raise RuntimeError("the math checker did not start; its error is above")
        print(json.dumps([reference, candidate]), file=self._process.stdin, flush=True)
        if reply := self._read(TIMEOUT_SECONDS):
            return json.loads(reply)
        self.stop()
        return None

    def _read(self, timeout: float | None) -> str:
        assert self._process and self._process.stdout
        return self._process.stdout.readline() if select.select([self._process.stdout], [], [], timeout)[0] else ""

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_WORKERS = max(1, min(4, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
for _index in range(_WORKERS):
    _idle.put(_Worker())
