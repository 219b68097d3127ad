"""What a function does that running it on stand-ins would not reveal."""

import dis
import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FrameType

_REFUSED = {
    "STORE_GLOBAL": "writes a global",
    "DELETE_GLOBAL": "writes a global",
    **dict.fromkeys(("MATCH_SEQUENCE", "MATCH_MAPPING", "MATCH_CLASS"), "uses `match`"),
    "IMPORT_NAME": "imports a module",
    **dict.fromkeys(("BEFORE_WITH", "SETUP_WITH", "WITH_EXCEPT_START"), "uses `with`"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY"), "uses `try`"),
}


@dataclass(frozen=True)
class Scan:
    refusal: str | None = None
    # `x is None` asks nothing of x, so a stand-in for what may be None would answer wrongly.
    tests_arguments: bool = False
    tests_results: bool = False
    compared_with: frozenset[str] = frozenset()  # the globals and closed-over names after an `is`
    catches: bool = False  # KeyError, and nothing else


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.opname not in ("EXTENDED_ARG", "NOT_TAKEN")]


def _catches_key_error(handler: list[dis.Instruction]) -> bool:
    """Mappings do, and a stand-in never raises one of its own."""
    if [i.opname for i in handler[:2]] != ["LOAD_GLOBAL", "CHECK_EXC_MATCH"]:
        return False
    otherwise = next(i for i in handler if i.offset >= handler[2].argval)
    return handler[0].argval == "KeyError" and otherwise.opname == "RERAISE"


@functools.lru_cache(maxsize=1024)
def scan(code: CodeType) -> Scan:
    instructions = _instructions(code)
    assigned: set[str] = set()
    catches = False
    for index, i in enumerate(instructions):
        # A generator's body runs after its call has been checked.
        at_once = not code.co_flags & inspect.CO_GENERATOR
        if (
            i.opname == "PUSH_EXC_INFO"
            and at_once
            and _catches_key_error(instructions[index + 1 :])
        ):
            catches = True
        elif i.opname in _REFUSED:
            return Scan(_REFUSED[i.opname])
        if "STORE_FAST" in i.opname:
            assigned.update(i.argval if isinstance(i.argval, tuple) else (i.argval,))

    arguments = results = False
    compared_with = set()
    for index, i in enumerate(instructions):
        if i.opname == "IS_OP":
            other = instructions[index - 1]
            outside = other.opname == "LOAD_GLOBAL" or (
                other.opname == "LOAD_DEREF" and other.argval in code.co_freevars
            )
            if outside and not i.is_jump_target:
                compared_with.add(other.argval)
                results = True
                continue
            if instructions[index - 1].opname != "LOAD_CONST":
                return Scan("compares objects with `is`")
            test, subject = instructions[index - 1], instructions[index - 2]
            # A computed bool would not be `True` or `False` either, but a module's own flag is.
            own_flag = subject.opname == "LOAD_ATTR" and instructions[index - 3].argval == "self"
            if test.argval is not None and not own_flag:
                return Scan("compares objects with `is`")
        elif i.opname.startswith("POP_JUMP") and i.opname.endswith("NONE"):
            test, subject = i, instructions[index - 1]
        else:
            continue
        if test.is_jump_target:
            results = True
        elif subject.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and subject.argval not in assigned:
            arguments = True
        elif subject.opname not in ("LOAD_ATTR", "LOAD_GLOBAL"):
            results = True

    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = scan(constant)
            if inner.refusal:
                return inner
            if inner.compared_with:
                return Scan("compares objects with `is`")
            if inner.catches:
                return Scan("uses `try`")
            results = results or inner.tests_arguments or inner.tests_results
    return Scan(None, arguments, results, frozenset(compared_with), catches)


def _from_current(frame: FrameType) -> list[dis.Instruction]:
    instructions = _instructions(frame.f_code)
    passed = sum(i.offset <= frame.f_lasti for i in instructions)
    return instructions[passed - 1 :]


def unpack_count(frame: FrameType) -> int | None:
    """How many names the frame is unpacking a sequence into, if it is."""
    current = _from_current(frame)[0]
    return int(current.argval) if current.opname == "UNPACK_SEQUENCE" else None


def _leads_to_raise(instructions: list[dis.Instruction]) -> bool:
    for i in instructions:
        if i.opname == "RAISE_VARARGS":
            return True
        if any(word in i.opname for word in ("JUMP", "RETURN", "YIELD", "FOR_ITER")):
            break
    return False


def surviving_outcome(frame: FrameType, is_equality: bool) -> bool | None:
    """If the frame is testing a condition that raises one way, the other way."""
    ahead = _from_current(frame)
    # From Python 3.13 on, a comparison asks for the truth itself. But any comparison of tuples asks
    # whether their items are equal, and only for `==` does the whole hold just if each does.
    if ahead[0].opname == "COMPARE_OP" and is_equality:
        return True if ahead[0].argval == "==" and _way_on(frame, ahead[1:]) else None
    return _way_on(frame, ahead[ahead[0].opname in ("TO_BOOL", "COMPARE_OP") :])


def _way_on(frame: FrameType, ahead: list[dis.Instruction]) -> bool | None:
    jump = ahead[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    if _leads_to_raise(ahead[1:]):
        return jumps_on
    if _leads_to_raise([i for i in _instructions(frame.f_code) if i.offset >= jump.argval]):
        return not jumps_on
    return None
