"""How the tracer gives up."""


class Decline(Exception):
    """The code cannot be traced faithfully. The message completes "it ...", for `explain`."""
