"""Starts processes, passes signals on to them, and leaves none of them behind."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from .placement import LaunchError

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH")
_GRACE_SECONDS = 10  # between SIGTERM and SIGKILL, once another instance has failed
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    environment: dict[str, str]
    cpus: Sequence[int]
    log: Path | None


def _copy(source: BufferedReader, log: BinaryIO, console: TextIO) -> None:
    with source:
        while data := source.read1():
            # The script must not block on a full pipe because the disk is full, or `head` ended.
            with suppress(OSError, ValueError):
                log.write(data)
            with suppress(OSError):
                console.buffer.write(data)
                console.buffer.flush()


def _start(job: Job, has_input: bool) -> "subprocess.Popen[bytes]":
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        os.sched_setaffinity(0, job.cpus)
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)  # in case we are killed outright

    output = subprocess.PIPE if job.log else None
    try:
        return subprocess.Popen(
            job.command,
            env=job.environment,
            stdin=None if has_input else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=prepare,
            # Its own group: Ctrl-C then arrives once, through us, and its children can be found.
            start_new_session=True,
        )
    except OSError as error:
        raise LaunchError(f"cannot start '{job.command[0]}': {error.strerror}") from None


def _status(pid: int) -> int | None:
    """As a shell reports it. The process is not reaped, so that its group's id stays ours."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)


class _Group:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.received: list[int] = []

    def send(self, number: int) -> None:
        for process in self.processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def note(self, number: int, frame: Any) -> None:
        """Signals are passed on by `wait`, so that an instance that is just starting gets them."""
        self.received.append(number)

    def _pass_on_signals(self) -> None:
        while self.received:
            number = self.received.pop(0)
            if number != signal.SIGTSTP:
                self.send(number)
                continue
            self.send(signal.SIGSTOP)  # a group without a terminal ignores SIGTSTP
            signal.raise_signal(signal.SIGSTOP)
            self.send(signal.SIGCONT)

    def wait(self) -> int:
        failure, deadline = 0, float("inf")
        while True:
            self._pass_on_signals()
            statuses = [_status(process.pid) for process in self.processes]
            if not failure and (failure := next(filter(None, statuses), 0)):
                deadline = time.monotonic() + _GRACE_SECONDS
                if None in statuses:
                    self.send(signal.SIGTERM)
            if None not in statuses or time.monotonic() > deadline:
                return failure
            time.sleep(_POLL_SECONDS)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        for process in self.processes:
            process.wait()


def supervise(jobs: Sequence[Job]) -> int:
    """Returns the exit status of the first job to fail, which ends the others, or else 0."""
    group = _Group()
    with ExitStack() as stack:
        try:
            logs = [job.log and stack.enter_context(job.log.open("wb", 0)) for job in jobs]
        except OSError as error:
            raise LaunchError(f"cannot write '{error.filename}': {error.strerror}") from None
        for name in (*_PASSED_ON, "SIGTSTP"):
            number = signal.Signals[name]
            if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
                stack.callback(signal.signal, number, signal.signal(number, group.note))
        try:
            for job in jobs:
                group.processes.append(_start(job, has_input=job is jobs[0]))
            for process, log in zip(group.processes, logs, strict=True):
                pipes = (process.stdout, sys.stdout), (process.stderr, sys.stderr)
                for pipe, console in pipes if log else ():
                    copier = threading.Thread(target=_copy, args=(pipe, log, console), daemon=True)
                    copier.start()
                    stack.callback(copier.join, _GRACE_SECONDS)
            return group.wait()
        finally:
            group.end()
