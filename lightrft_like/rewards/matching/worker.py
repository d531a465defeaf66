"""A checker process. It reads lines of [key, answer, CPU seconds], and answers each with true, false or null."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mpmath
import sympy
from math_verify import LatexExtractionConfig, parse, verify

_ORPHAN_SECONDS = 60
_MAX_DIGITS = 100_000
# The parent has removed the units. math-verify's own list would take the t off 2t.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))


class _OutOfTime(BaseException):
    """Not an Exception, because SymPy and math-verify catch those and go on."""


def _interrupt(*_: Any) -> None:
    raise _OutOfTime


def _parse(text: str) -> list[Any]:
    return parse(f"\\boxed{{{text}}}", [_LATEX], parsing_timeout=None)


def _exponents(expression: Any) -> Iterator[float]:
    """The base-10 logarithm of each constant part. Inner parts come first, so a caller can stop below a huge power."""
    if isinstance(expression, sympy.MatrixBase):
        expression = sympy.Tuple(*expression)
    if not isinstance(expression, sympy.Basic):
        return
    for part in sympy.postorder_traversal(expression):
        if isinstance(part, sympy.Expr) and part.is_number:
            size = abs(part.evalf(5))
            # A sum that cancels to zero comes back as a tiny Float with no significant digit.
            if isinstance(size, sympy.Float) and size.is_comparable and size != 0:
                yield float(mpmath.log10(mpmath.mpf(size)))


def equal(key: str, answer: str) -> bool:
    keys, answers = _parse(key), _parse(answer)
    smallest = 0.0
    for expression in (*keys, *answers):
        for exponent in _exponents(expression):
            if abs(exponent) > _MAX_DIGITS:  # too large to work out, so only the same formula is equal
                return keys[:1] == answers[:1]
            smallest = min(smallest, exponent)
    # math-verify's tolerances are absolute. Unless they shrink with the values, all tiny values are equal.
    zeros = int(-smallest)
    if verify(keys, answers, float_rounding=max(6, zeros + 5), numeric_precision=15 + zeros, timeout_seconds=None):
        return True
    return bool(keys and answers) and _same_constant(keys[0], answers[0])


def _same_constant(key: Any, answer: Any) -> bool:
    """math-verify does not simplify a formula that it compares with a plain number."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (key, answer)):
        return False
    difference = key - answer
    return difference.evalf(chop=True) == 0 and difference.equals(0) is True


def _equal_within(key: str, answer: str, seconds: float) -> bool | None:
    try:
        try:
            # CPU time, so that a busy machine does not change a grade. It repeats in case a bare `except` swallows it.
            signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)
            return bool(equal(key, answer))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        signal.setitimer(signal.ITIMER_PROF, 0)  # it may have come just as the `finally` began
        return None
    except Exception:  # SymPy raises errors of many kinds on formulas that make no sense
        return False


def main() -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    signal.signal(signal.SIGPROF, _interrupt)
    equal("\\frac{(x+1)^2}{\\sqrt{2}}", "2.5x + 1")  # the parser and SymPy load much on first use
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)  # ends a check that hangs after the parent was killed
        print(json.dumps(_equal_within(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
