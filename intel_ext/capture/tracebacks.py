"""Shows, in the traceback of an error in a plan, the code that the failing node was traced from."""

import os
import sys
from collections.abc import Mapping
from types import CodeType, FrameType, TracebackType

import torch

from ..fusion.facts import Frames

Line = tuple[str, int]  # a file's name, and a line of it

_NOT_THE_USERS = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)


def users_line(frames: Frames) -> Line | None:
    """The innermost that is neither in torch nor in this package, or else the innermost."""
    lines = [(code.co_filename, line) for code, line in frames]
    theirs = [line for line in lines if not line[0].startswith(_NOT_THE_USERS)]
    return (theirs or lines)[-1] if lines else None


def _own_frame() -> FrameType:
    return sys._getframe()


def _frame_of(code: CodeType) -> FrameType:
    names = {
        "co_filename": code.co_filename,
        "co_name": code.co_name,
        "co_firstlineno": code.co_firstlineno,
    }
    frame: FrameType = eval(_own_frame.__code__.replace(**names), {"sys": sys})  # type: ignore[arg-type]
    return frame


def add_traced_frames(error: BaseException, block: CodeType, frames: Mapping[int, Frames]) -> None:
    """`frames` are by the line of `block`, the plan's function."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code is not block:
        entry = entry.tb_next
    if entry is not None:
        for code, line in reversed(frames.get(entry.tb_lineno, ())):
            entry.tb_next = TracebackType(entry.tb_next, _frame_of(code), -1, line)
