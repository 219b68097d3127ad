"""Sends an instance's output both to the console and to a log."""

import itertools
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from .placement import LaunchError

_RELAY = Path(__file__).with_name("relay.py")
_CONSOLES = {1: "the standard output", 2: "the standard error"}


def _is_inherited(descriptor: int) -> bool:
    """If we were started without it, its number may by now belong to a file of our own."""
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def say(text: str) -> None:
    """A line of the launcher's own, which must neither stop the script nor land in its output."""
    if _is_inherited(2):
        with suppress(OSError):
            os.write(2, os.fsencode(f"intel-ext: {text}\n"))


def hold_closed_streams(stack: ExitStack) -> None:
    """Keeps our own files off the numbers 0 to 2. The script still finds them closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        stack.callback(os.close, descriptor)
    os.close(descriptor)


def _create(path: Path) -> BinaryIO:
    """A new file, whose name gains a number if it is taken."""
    name, numbers = path, itertools.count(2)
    while True:
        try:
            return open(name, "xb", 0, opener=lambda n, f: os.open(n, f | os.O_APPEND, 0o666))
        except FileExistsError:
            name = path.with_stem(f"{path.stem}_{next(numbers)}")
        except OSError as error:
            raise LaunchError(f"cannot write '{name}': {error.strerror}") from None


class Relay:
    """The launcher's side of a process that runs `relay.py`. The script writes to `pipe`."""

    def __init__(self, log: BinaryIO, console: int, stack: ExitStack) -> None:
        source, sink = os.pipe()
        self.pipe = stack.enter_context(open(sink, "wb", 0))  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._socket = stack.enter_context(ours)
        self._status: int | None = None
        ours.setblocking(False)
        theirs.setblocking(True)
        passed = theirs.fileno(), log.fileno()
        output, errors = (n if _is_inherited(n) else subprocess.DEVNULL for n in (console, 2))
        with theirs, open(source, "rb", 0):
            started = subprocess.run(
                [sys.executable, "-IS", _RELAY, *map(str, passed), log.name, _CONSOLES[console]],
                stdin=source,
                stdout=output,
                stderr=errors,
                pass_fds=passed,
                start_new_session=True,
                check=False,
            )
        if started.returncode:
            raise LaunchError(f"cannot start the process that writes '{log.name}'")

    def flush(self) -> None:
        """Asks for all that has been written so far to be passed on. `status` has the answer."""
        self._socket.shutdown(socket.SHUT_WR)

    def status(self) -> int | None:
        """An exit status, which is 0 if nothing was lost, or None until that is known."""
        if self._status is None:
            with suppress(BlockingIOError):
                if not (answer := self._socket.recv(1)):
                    say("output was lost: the process that wrote the log was killed")
                self._status = answer[0] if answer else 1
        return self._status


def start_relays(path: Path, stack: ExitStack) -> list[Relay]:
    """For the standard output and error. Where they are one file, one relay keeps their order."""
    are_one = all(map(_is_inherited, _CONSOLES)) and os.path.sameopenfile(1, 2)
    with _create(path) as log:
        return [Relay(log, console, stack) for console in ([1] if are_one else [1, 2])]
