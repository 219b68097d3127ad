"""Replaces a file with a whole new one, or not at all."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Writer = Callable[[Path], object]


def write_atomically(caller: str, path: str | os.PathLike[str], write: Writer) -> None:
    """Has `write` fill a scratch file, which then takes the place and the permissions of `path`.

    A symbolic link is followed. A pipe or a device is written to, and never replaced.
    """
    path = os.fspath(path)
    try:
        try:
            old = os.stat(path)
        except FileNotFoundError:
            old = None
        # An open file that was deleted has no name to replace, but `/dev/fd` still reaches it.
        if old is None or (stat.S_ISREG(old.st_mode) and old.st_nlink):
            _replace(Path(os.path.realpath(path)), old, write)
        else:
            _stream(path, write)
    except OSError as error:
        raise OSError(error.errno, f"{caller}: {error.strerror or error}", path) from None


@contextmanager
def _scratch_file(folder: Path | None) -> Iterator[Path]:
    """In a private folder, so that nobody opens it before it has its permissions."""
    try:
        private = tempfile.TemporaryDirectory(".partial", ".", folder)
    except OSError as error:
        reason = f"cannot make a file in {folder or tempfile.gettempdir()}: {error.strerror}"
        raise OSError(error.errno, reason) from None
    with private as name:
        yield Path(name, "file")


def _replace(target: Path, old: os.stat_result | None, write: Writer) -> None:
    if old is not None and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "the file is read-only")
    with _scratch_file(target.parent) as scratch:
        scratch.touch()
        mode = (old or scratch.stat()).st_mode  # before safetensors makes it private
        write(scratch)
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        if old is not None:
            _take_over_access(scratch, target, old)
            if scratch.stat().st_gid != old.st_gid:  # another group gets only what everyone had
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if scratch.stat().st_mode != mode:  # a file system without modes may refuse any change
            scratch.chmod(stat.S_IMODE(mode))
        scratch.replace(target)


def _take_over_access(scratch: Path, target: Path, old: os.stat_result) -> None:
    """The group, the owner and the access list, as far as this user may set them."""
    with suppress(OSError):
        os.chown(scratch, -1, old.st_gid)
        os.chown(scratch, old.st_uid, -1)
    with suppress(OSError):
        access_list = "system.posix_acl_access"
        os.setxattr(scratch, access_list, os.getxattr(target, access_list))


def _stream(path: str, write: Writer) -> None:
    # A pipe that nobody reads is then an error, rather than a wait without end.
    with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK), "wb") as sink:
        os.set_blocking(sink.fileno(), True)
        with _scratch_file(None) as scratch:
            write(scratch)
            with scratch.open("rb") as source:
                shutil.copyfileobj(source, sink)
