"""Starts processes, passes signals on to them, and ends them all if one fails."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .logs import Relay, hold_closed_streams, say, start_relays
from .placement import LaunchError

# A terminal sends these to a whole group. The others are meant for the script alone: they would
# kill its DataLoader's workers while it saves a checkpoint.
_FOR_THE_GROUP = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTSTP", "SIGWINCH")
_FOR_THE_SCRIPT = ("SIGTERM", "SIGUSR1", "SIGUSR2")
_REQUESTS_TO_END = ("SIGINT", "SIGQUIT", "SIGTERM")
_GRACE_SECONDS = 10  # between SIGTERM and SIGKILL, once an instance has failed
_FLUSH_SECONDS = 2  # how long a reader may keep a launcher that was asked to end
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    environment: dict[str, str]
    cpus: Sequence[int]
    log: Path | None


def _start(job: Job, relays: Sequence[Relay], has_input: bool) -> "subprocess.Popen[bytes]":
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        os.sched_setaffinity(0, job.cpus)
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)  # in case we are killed outright

    try:
        return subprocess.Popen(
            job.command,
            env=job.environment,
            stdin=None if has_input else subprocess.DEVNULL,
            stdout=relays[0].pipe if relays else None,
            stderr=relays[-1].pipe if relays else None,
            close_fds=False,  # those that we opened ourselves close on exec
            preexec_fn=prepare,
            # Its own group: Ctrl-C then arrives once, through us, and its children can be found.
            start_new_session=True,
        )
    except OSError as error:
        raise LaunchError(f"cannot start '{job.command[0]}': {error.strerror}") from None
    finally:
        for relay in relays:
            relay.pipe.close()


def _status(pid: int) -> int | None:
    """As a shell reports it. The process is not reaped, so that its group's id stays ours."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)


def _any_runs(groups: Collection[int]) -> bool:
    """`killpg` cannot tell, since it counts the dead until they are reaped."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, _, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z" and int(group) in groups:
                return True
    return False


def _send(number: int, pids: Collection[int], kill: Callable[[int, int], None] = os.killpg) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, number)


class _Instances:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.received: list[int] = []
        self.request_to_end = 0  # the signal

    def note(self, number: int, frame: Any) -> None:
        """Signals are passed on by `_pause`, so that an instance that is starting gets them."""
        self.received.append(number)

    def _unsuccessful(self) -> list[int]:
        """Whatever a script that succeeded has left running is no longer our business."""
        return [process.pid for process in self.processes if _status(process.pid) != 0]

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        while self.received:
            number, pids = signal.Signals(self.received.pop(0)), self._unsuccessful()
            if number.name in _REQUESTS_TO_END:
                self.request_to_end = number
            if number == signal.SIGTSTP:
                _send(signal.SIGSTOP, pids)  # a group without a terminal ignores SIGTSTP
                signal.raise_signal(signal.SIGSTOP)
                _send(signal.SIGCONT, pids)
            else:
                _send(number, pids, os.killpg if number.name in _FOR_THE_GROUP else os.kill)

    def wait(self) -> int:
        """Until all have ended, or one has failed while the others were not asked to end."""
        failure = 0
        while True:
            self._pause()
            statuses = [_status(process.pid) for process in self.processes]
            failure = failure or next(filter(None, statuses), 0)
            if None not in statuses or (failure and not self.request_to_end):
                return failure

    def end(self) -> None:
        groups = self._unsuccessful()
        if groups and _any_runs(groups):
            _send(signal.SIGTERM, groups)
            say("the run has failed, so what is left of it gets SIGTERM")
            deadline = time.monotonic() + _GRACE_SECONDS
            while _any_runs(groups := self._unsuccessful()) and time.monotonic() < deadline:
                self._pause()
        _send(signal.SIGKILL, groups)
        while self.processes:
            self.processes.pop().wait()

    def flush(self, relays: Sequence[Relay], status: int) -> int:
        """Waits for the output to be written, as the script itself would have."""
        if not status:
            self.request_to_end = 0  # the script has dealt with any
        for relay in relays:
            relay.flush()
        deadline = time.monotonic() + _FLUSH_SECONDS
        while None in (statuses := [relay.status() for relay in relays]):
            if self.request_to_end and time.monotonic() > deadline:
                return status or 128 + self.request_to_end
            self._pause()
        return status or next(filter(None, statuses), 0)


def supervise(jobs: Sequence[Job]) -> int:
    """Returns the exit status of the first job to fail, or else that of writing their output."""
    instances = _Instances()
    with ExitStack() as stack:
        hold_closed_streams(stack)
        if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:  # which discards exit statuses
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
        relays = [start_relays(job.log, stack) if job.log else [] for job in jobs]
        for name in (*_FOR_THE_GROUP, *_FOR_THE_SCRIPT):
            number = signal.Signals[name]
            if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
                stack.callback(signal.signal, number, signal.signal(number, instances.note))
        try:
            for job, own in zip(jobs, relays, strict=True):
                instances.processes.append(_start(job, own, has_input=job is jobs[0]))
            status = instances.wait()
        finally:
            instances.end()
        return instances.flush([relay for own in relays for relay in own], status)
