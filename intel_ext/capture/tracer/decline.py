"""How the tracer gives up."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

STORES_STATE = "stores state"


class Decline(BaseException):
    """The code cannot be traced faithfully. The message completes "it ...", for `explain`.

    It is no `Exception`, so that the traced code's own handlers let it pass.
    """


class Raised(Decline):
    """The code raised an error of its own, which it will do again when it runs as written."""


class Interrupted(BaseException):
    """Carries an error that came from outside the traced code, as a signal handler's does."""


def _origin(error: Exception) -> list[object]:
    frames = list(traceback.walk_tb(error.__traceback__))[1:]
    return [type(error), *((frame.f_code, line) for frame, line in frames)]


def declining(attempt: Callable[[], Result]) -> Result:
    """Declines if `attempt` raises. An error is its own only if a second attempt raises it too."""
    try:
        return attempt()
    except Exception as error:
        origin = _origin(error)
        try:
            with suppress(Decline):
                attempt()
        except Exception as again:
            if _origin(again) == origin:
                raise Raised(
                    f"raised {type(error).__name__} while it was traced: {error}"
                ) from None
        raise Interrupted(error) from None


def name_of(value: object) -> str:
    return f"`{getattr(value, '__name__', type(value).__name__)}`"
