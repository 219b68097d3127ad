"""Copies its standard input to its standard output and to a log, until every writer has gone.

`logs.py` runs this file as a program, with only the standard library. It is a process of its own
because it must outlive the launcher: a script's background jobs may write long afterwards.
"""

import fcntl
import os
import select
import signal
import sys
import termios
from contextlib import suppress

_SOURCE, _CONSOLE, _ERRORS = 0, 1, 2
_READ_BYTES = 1 << 16  # what a pipe holds


def _ready(descriptors: list[int], event: int) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, event)
    return [descriptor for descriptor, _ in poller.poll()]


def _write(descriptor: int, data: bytes) -> None:
    """In whole lines of PIPE_BUF bytes at most, into which no other instance's output can cut."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", start, end) + 1 or end
        try:
            start += os.write(descriptor, data[start:end])
        except BlockingIOError:
            _ready([descriptor], select.POLLOUT)


def _read_waiting() -> bytes:
    count = fcntl.ioctl(_SOURCE, termios.FIONREAD, bytes(4))
    return os.read(_SOURCE, int.from_bytes(count, sys.byteorder))


class _Relay:
    def __init__(self, log: int, log_name: str, console_name: str) -> None:
        self.log = log
        self.targets = {log: f"'{log_name}'", _CONSOLE: console_name}
        self.status = 0

    def _give_up(self, target: int, error: OSError) -> None:
        name = self.targets.pop(target)
        if isinstance(error, BrokenPipeError):  # as after `head`, which needs no comment
            self.status = self.status or 128 + signal.SIGPIPE
            return
        self.status = 1
        with suppress(OSError):
            _write(_ERRORS, os.fsencode(f"intel-ext: cannot write {name}: {error.strerror}\n"))

    def _copy(self, data: bytes) -> None:
        for target in list(self.targets):
            try:
                _write(target, data)
            except OSError as error:
                self._give_up(target, error)

    def _report(self, launcher: int) -> None:
        if self.log in self.targets:
            try:
                os.close(os.dup(self.log))  # a network file system reports its errors only now
            except OSError as error:
                self._give_up(self.log, error)
        with suppress(OSError):
            os.write(launcher, bytes([self.status]))

    def run(self, launcher: int) -> None:
        """The launcher shuts its socket when the script has ended, and is sent the status.

        Once the console fails this ends, so that the script's next write fails too.
        """
        watched = [_SOURCE, launcher]
        while _CONSOLE in self.targets:
            if launcher in _ready(watched, select.POLLIN):
                self._copy(_read_waiting())
                self._report(watched.pop())
            elif data := os.read(_SOURCE, _READ_BYTES):
                self._copy(data)
            else:
                break
        self._copy(_read_waiting())
        os.close(_SOURCE)
        if launcher in watched:
            self._report(launcher)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the script may have last words.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    if os.fork() == 0:  # the launcher then has no child that it would have to wait for
        _Relay(int(sys.argv[2]), *sys.argv[3:]).run(int(sys.argv[1]))
