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

_STDIN = 0
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


@dataclass(frozen=True)
class Limits:
    """All in seconds."""

    report: float = 120  # time without progress before the log names what the rank is doing
    frozen: float = 20  # time without a heartbeat before the GIL counts as held
    blocked: float = 60  # time after a signal in which a user's function must give the main thread back
    heartbeat: float = 1  # time between two heartbeats


@dataclass
class Activity:
    """Something that the rank is doing. Its `kind` is one of:

    - "phase": a part of the step, such as sampling.
    - "call": a user's function, such as a reward or a tool, on a worker thread.
    - "main call": a user's function on the main thread.
    - "wait": waiting for other ranks, or for requests.
    """

    kind: str
    name: str
    since: float  # when it began; for a phase, when it last made progress


class RankState:
    """What the watchdog knows of its rank. It reads no clock: the caller passes the time as `now`."""

    def __init__(self, rank: int, limits: Limits, now: float) -> None:
        self.rank = rank
        self.limits = limits
        self.activities: dict[int, Activity] = {}  # the unfinished ones by id, oldest first
        self.longest: dict[str, float] = {}  # by name, the longest that an activity has been seen to take
        self.last_heartbeat = now
        self.main_thread_line = ""
        self.signalled: float | None = None  # when the rank first got SIGINT or SIGTERM

    def receive(self, message: list, now: float) -> None:
        match message:
            case ["heartbeat", line]:
                self.last_heartbeat = now
                self.main_thread_line = line
            case ["begin", activity_id, kind, name]:
                self._note_progress(now)
                self.activities[activity_id] = Activity(kind, name, now)
            case ["end", activity_id]:
                self._note_progress(now)
                self._end(activity_id, now)

    def _end(self, activity_id: int, now: float) -> None:
        ended = self.activities.pop(activity_id, None)
        if ended is None:
            return
        self._note_duration(ended, now)
        if ended.kind == "phase":
            # Its calls on the main thread have ended too, though a signal may have kept them from saying so.
            for other_id, other in list(self.activities.items()):
                if other_id > activity_id and other.kind == "main call":
                    del self.activities[other_id]

    def _note_progress(self, now: float) -> None:
        phases = self._of_kind("phase")
        if phases and not self._of_kind("wait"):  # time spent waiting says nothing about how slow a phase is
            self._note_duration(phases[-1], now)
        for phase in phases:
            phase.since = now

    def _note_duration(self, activity: Activity, now: float) -> None:
        self.longest[activity.name] = max(self.longest.get(activity.name, 0), now - activity.since)

    def _of_kind(self, *kinds: str) -> list[Activity]:
        return [activity for activity in self.activities.values() if activity.kind in kinds]

    def _gil_is_held(self, now: float) -> bool:
        return now - self.last_heartbeat > self.limits.frozen

    def warnings(self, now: float) -> list[str]:
        """An activity is reported when it takes twice as long as ever before, so slow work is not named every step."""
        lines = []
        for activity in self._possibly_stuck():
            allowed = max(self.limits.report, 2 * self.longest.get(activity.name, 0))
            if now - activity.since > allowed:
                self._note_duration(activity, now)
                lines.append(self._warning(activity, now))
        return lines

    def _possibly_stuck(self) -> list[Activity]:
        """All calls of users' functions, and the innermost phase unless something else explains its delay."""
        calls = self._of_kind("call", "main call")
        phases = self._of_kind("phase")
        waits_for_peers = bool(self._of_kind("wait"))  # then the stuck rank is another one
        waits_for_call = any(call.since >= phase.since for call in calls for phase in phases)
        return calls if waits_for_peers or waits_for_call else calls + phases[-1:]

    def _warning(self, activity: Activity, now: float) -> str:
        line = f"warning: rank {self.rank} may be stuck: it has spent {now - activity.since:.0f} s in {activity.name}."
        if self._gil_is_held(now):
            return f"{line} The GIL is held, so no timeout can act; run such code in a process of its own."
        return line if activity.kind == "call" else f"{line} Its main thread is at {self.main_thread_line}."

    def call_blocking_signal(self, now: float) -> str | None:
        """The name of the user's function that keeps the rank from obeying a signal, if there is one."""
        if self.signalled is None or now - self.signalled < self.limits.frozen:
            return None
        calls = self._of_kind("call", "main call")
        if calls and self._gil_is_held(now):
            return calls[-1].name
        for call in self._of_kind("main call"):
            if now - max(call.since, self.signalled) > self.limits.blocked:
                return call.name
        return None


def _print_error(line: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        os.write(2, f"{line}\n".encode(errors="replace"))


def watch(rank_pid: int, rank: int, signal_pipe: int, limits: Limits) -> None:
    """Runs until the rank ends. watchdog.py describes what comes on standard input and on `signal_pipe`."""
    state = RankState(rank, limits, time.monotonic())
    partial_line = b""
    while os.getppid() == rank_pid:
        readable, _, _ = select.select([_STDIN, signal_pipe], [], [], limits.heartbeat)
        now = time.monotonic()
        if _STDIN in readable:
            data = os.read(_STDIN, 2**16)
            if not data:
                return
            *lines, partial_line = (partial_line + data).split(b"\n")
            for line in lines:
                state.receive(json.loads(line), now)
        if signal_pipe in readable and _STOP_SIGNALS.intersection(os.read(signal_pipe, 64)):
            state.signalled = state.signalled or now
        for warning in state.warnings(now):
            _print_error(warning)
        if name := state.call_blocking_signal(now):
            _print_error(f"error: rank {rank} cannot leave {name}, so it is killed. The latest checkpoint stays whole.")
            os.kill(rank_pid, signal.SIGKILL)
            return


def main() -> None:
    for stop_signal in _STOP_SIGNALS:  # they are sent to the whole process group, but are meant for the rank
        signal.signal(stop_signal, signal.SIG_IGN)
    rank_pid, rank, signal_pipe, limits = json.loads(sys.argv[1])
    watch(rank_pid, rank, signal_pipe, Limits(**limits))


if __name__ == "__main__":
    main()
