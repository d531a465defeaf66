"""A checker process: reads [reference, candidate] lines, and answers each with true or false."""

import json
import logging
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

_ORPHAN_SECONDS = 60


def _parse(text: str) -> Any:
    # The parent keeps the time: math-verify's own alarm cannot interrupt a long integer power.
    return parse(f"\\boxed{{{text.strip('$')}}}", [LatexExtractionConfig()], parsing_timeout=None)


def main() -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    _parse("\\frac{1}{2}")
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)  # ends a check that hangs after the parent was killed
        reference, candidate = json.loads(line)
        print(json.dumps(bool(verify(_parse(reference), _parse(candidate), timeout_seconds=None))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
