"""The process that watches one rank. It runs as a script and imports only the standard library, to start quickly.

It cannot be a thread: code such as `9**9**9` holds the GIL, and then neither another thread nor a signal handler runs.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


@dataclass(frozen=True)
class Limits:
    """All in seconds."""

    report: float = 120  # without progress, before the log names what the rank is doing
    frozen: float = 20  # without a heartbeat, before the GIL counts as held
    blocked: float = 60  # after a signal, for a user's function to give the main thread back
    heartbeat: float = 1


@dataclass
class Activity:
    kind: str  # "phase", "call" (a user's function), "main call" (one on the main thread), or "wait" (for other ranks)
    name: str
    since: float  # when it began; for a phase, when it last made progress


class RankState:
    def __init__(self, rank: int, limits: Limits, now: float) -> None:
        self.rank, self.limits = rank, limits
        self.open: dict[int, Activity] = {}  # oldest first
        self.longest: dict[str, float] = {}  # by name, how long it has been seen to take
        self.heartbeat, self.place = now, ""
        self.signalled: float | None = None

    def receive(self, message: list, now: float) -> None:
        match message:
            case ["heartbeat", place]:
                self.heartbeat, self.place = now, place
            case ["begin", number, kind, name]:
                self._progress(now)
                self.open[number] = Activity(kind, name, now)
            case ["end", number]:
                self._progress(now)
                self._end(number, now)

    def _end(self, number: int, now: float) -> None:
        ended = self.open.pop(number, None)
        if ended is None:
            return
        self._note_length(ended, now)
        if ended.kind == "phase":  # a signal may have interrupted the main thread before it could send a call's end
            self.open = {n: own for n, own in self.open.items() if n < number or own.kind != "main call"}

    def _progress(self, now: float) -> None:
        phases = self._of_kind("phase")
        if phases and not self._of_kind("wait"):
            self._note_length(phases[-1], now)
        for phase in phases:
            phase.since = now

    def _note_length(self, activity: Activity, now: float) -> None:
        self.longest[activity.name] = max(self.longest.get(activity.name, 0), now - activity.since)

    def _of_kind(self, *kinds: str) -> list[Activity]:
        return [activity for activity in self.open.values() if activity.kind in kinds]

    def _is_frozen(self, now: float) -> bool:
        return now - self.heartbeat > self.limits.frozen

    def warnings(self, now: float) -> list[str]:
        """Each name is reported when it takes twice as long as ever before, so slow work is not reported every step."""
        calls, phases = self._of_kind("call", "main call"), self._of_kind("phase")
        # A rank that waits for another is not the stuck one, and a call that holds up a phase is the better name.
        explained = self._of_kind("wait") or any(call.since >= phase.since for call in calls for phase in phases)
        lines = []
        for activity in calls + ([] if explained else phases[-1:]):
            if now - activity.since > max(self.limits.report, 2 * self.longest.get(activity.name, 0)):
                self._note_length(activity, now)
                lines.append(self._warning(activity, now))
        return lines

    def _warning(self, activity: Activity, now: float) -> str:
        line = f"warning: rank {self.rank} may be stuck: it has spent {now - activity.since:.0f} s in {activity.name}."
        if self._is_frozen(now):
            return f"{line} The GIL is held, so no timeout can act; run such code in a process of its own."
        return line if activity.kind == "call" else f"{line} Its main thread is at {self.place}."

    def obstacle(self, now: float) -> str | None:
        """The user's function that keeps the rank from obeying a signal, if there is one."""
        if self.signalled is None or now - self.signalled < self.limits.frozen:
            return None
        if self._is_frozen(now) and (calls := self._of_kind("call", "main call")):
            return calls[-1].name
        for call in self._of_kind("main call"):
            if now - max(call.since, self.signalled) > self.limits.blocked:
                return call.name
        return None


def _say(line: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        os.write(2, f"{line}\n".encode(errors="replace"))


def watch(parent: int, rank: int, signals: int, limits: Limits) -> None:
    """Messages come on standard input. The numbers of the signals that the rank gets come on the pipe `signals`."""
    state, unfinished = RankState(rank, limits, time.monotonic()), b""
    while os.getppid() == parent:
        ready = select.select([0, signals], [], [], limits.heartbeat)[0]
        now = time.monotonic()
        if 0 in ready:
            if not (data := os.read(0, 2**16)):
                return
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                state.receive(json.loads(line), now)
        if signals in ready and _STOP_SIGNALS.intersection(os.read(signals, 64)):
            state.signalled = state.signalled or now
        for warning in state.warnings(now):
            _say(warning)
        if name := state.obstacle(now):
            _say(f"error: rank {rank} cannot leave {name}, so it is killed. The latest checkpoint stays whole.")
            os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    for stop_signal in _STOP_SIGNALS:  # they are sent to the whole process group, and meant for the rank
        signal.signal(stop_signal, signal.SIG_IGN)
    *numbers, given = json.loads(sys.argv[1])
    watch(numbers[0], numbers[1], numbers[2], Limits(**given))
