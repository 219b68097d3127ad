"""What a function does that running it on stand-ins would not reveal."""

import dis
import functools
import inspect
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType

from .decline import Decline

_TESTED_VERSIONS = ((3, 10), (3, 11), (3, 12), (3, 13), (3, 14))

# Each of these asks its operands, and so reaches a stand-in's methods, or touches only the frame.
# `with` is among them, since no stand-in can be entered. The tests for None and `is` ask nothing,
# and are dealt with below, as handlers are.
_ALLOWED = tuple(
    """
    BEFORE_WITH BINARY_ BUILD_ CALL CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP
    CONVERT_VALUE COPY DELETE_ATTR DELETE_FAST DELETE_SUBSCR DICT_ DUP_TOP END_FOR END_SEND
    FORMAT_ FOR_ITER GEN_START GET_ITER GET_YIELD_FROM_ITER IMPORT_FROM IMPORT_NAME INPLACE_ IS_OP
    JUMP_ KW_NAMES LIST_ LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_GLOBAL LOAD_METHOD LOAD_SMALL_INT LOAD_SPECIAL
    LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD NOP POP_ PRECALL PUSH_ RAISE_VARARGS RERAISE
    RESUME RETURN_ ROT_ SEND SETUP_FINALLY SETUP_WITH SET_ STORE_ATTR STORE_DEREF STORE_FAST
    STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_ UNPACK_ WITH_EXCEPT_START YIELD_
    """.split()  # noqa: SIM905
)
_REASONS = {"GLOBAL": "writes a global", "MATCH_": "uses `match`", "GET_LEN": "uses `match`"}

Path = tuple[str, ...]  # a global's or a closed-over name, and attributes of it

# Those that may be read from the result of an untraced child, and give a stand-in.
UNKNOWNS_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "T", "mT")


@dataclass
class Scan:
    """Of a function and those that it defines."""

    # `x is y` asks nothing of x, so a stand-in that may be for None would answer wrongly.
    tested_arguments: set[str] = field(default_factory=set)
    tests_results: bool = False
    tests_constants: bool = False  # what may be computed, against a constant other than None
    compared_with: set[Path] = field(default_factory=set)  # what follows an `is`
    reads_classes: bool = False  # a constant gives its class away unasked, and not as a stand-in
    tried_lines: set[int] = field(default_factory=set)  # those within a `try`
    runs_later: bool = False  # it is a generator, or defines a function


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """In one spelling for all versions, with each pair that the later ones join taken apart."""
    found, is_target = [], False
    for i in dis.get_instructions(code):
        is_target = is_target or i.is_jump_target
        if i.opname in ("EXTENDED_ARG", "NOT_TAKEN"):
            continue
        if is_target and not i.is_jump_target:
            found.append(i._replace(opname="NOP"))  # so that no operand is read across the jump
        is_target = False
        name = i.opname.replace("_BORROW", "")
        if name.count("_FAST") == 2:
            first, _, second = name.partition("_FAST_")
            found += (
                i._replace(opname=first + "_FAST", argval=i.argval[0]),
                i._replace(opname=second, argval=i.argval[1]),
            )
        else:
            found.append(i._replace(opname=name))
    return found


def _path_ending_at(instructions: list[dis.Instruction], end: int) -> tuple[str, Path]:
    """The load and the attributes that make the value at `end`; nothing if it may be another."""
    start = end
    while instructions[start].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        start -= 1
    if any(i.is_jump_target for i in instructions[start + 1 : end + 2]):
        return "", ()
    return instructions[start].opname, tuple(i.argval for i in instructions[start : end + 1])


def _handler_names_a_class(handler: list[dis.Instruction]) -> bool:
    """Most classes are stand-ins, which catch nothing. A bare `except` would catch our errors."""
    names = [i.opname for i in handler if i.opname not in ("DUP_TOP", "PUSH_EXC_INFO")]
    if not (match := next((i for i, name in enumerate(names) if "EXC_MATCH" in name), 0)):
        return False
    is_named = all(name in ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE") for name in names[:match])
    jump = next(i for i in handler if "JUMP" in i.opname)
    otherwise = [i for i in handler if i.offset >= jump.argval]
    return is_named and (otherwise[0].opname == "RERAISE" or _handler_names_a_class(otherwise))


def _handlers(instructions: list[dis.Instruction]) -> list[list[dis.Instruction]]:
    starts = [i.argval for i in instructions if i.opname == "SETUP_FINALLY"]
    starts += [i.offset for i in instructions if i.opname == "PUSH_EXC_INFO"]
    handlers = ([i for i in instructions if i.offset >= start] for start in starts)
    return [handler for handler in handlers if handler[1].opname != "WITH_EXCEPT_START"]


def _tried_lines(code: CodeType) -> set[int]:
    spans = [(e.start, e.end) for e in getattr(dis.Bytecode(code), "exception_entries", ())]
    spans += [(i.offset, i.argval) for i in _instructions(code) if i.opname == "SETUP_FINALLY"]
    return {
        line
        for first, end, line in code.co_lines()
        if line is not None and any(first < stop and start < end for start, stop in spans)
    }


def _note_test(
    found: Scan, instructions: list[dis.Instruction], end: int, is_for_none: bool = True
) -> None:
    """Of the value that ends at that instruction."""
    load, path = _path_ending_at(instructions, end)
    assigned = {i.argval for i in instructions if i.opname == "STORE_FAST"}
    if (
        instructions[end].opname in ("LOAD_ATTR", "LOAD_GLOBAL")
        and not instructions[end + 1].is_jump_target
        and not (is_for_none and instructions[end].argval in UNKNOWNS_ATTRIBUTES)
    ):
        # Nothing that is computed can be stored there.
        found.tests_constants |= not is_for_none and instructions[end].argval == "dtype"
        return
    found.tests_constants |= not is_for_none
    if load == "LOAD_FAST" and path[0] not in assigned:
        found.tested_arguments.add(path[0])
    else:
        found.tests_results = True


@functools.lru_cache(maxsize=1024)
def scan(code: CodeType, is_tidy: bool = False) -> Scan:
    """Declines what it cannot follow. If it `is_tidy`, its handlers may be left out of a trace."""
    if sys.version_info[:2] not in _TESTED_VERSIONS:
        raise Decline("runs on a version of Python that the tracer has not been tested with")
    instructions = _instructions(code)
    found = Scan(runs_later=bool(code.co_flags & inspect.CO_GENERATOR))
    found.reads_classes = "__class__" in code.co_names
    for index, i in enumerate(instructions):
        if not i.opname.startswith(_ALLOWED):
            reasons = (reason for word, reason in _REASONS.items() if word in i.opname)
            raise Decline(next(reasons, f"uses Python's `{i.opname}`"))
        if i.opname.startswith("POP_JUMP") and i.opname.endswith("NONE"):
            _note_test(found, instructions, index - 1)
        # Python 3.14 asks by itself whether `all` and its kin are the builtins, and they are.
        elif i.opname == "IS_OP" and instructions[index - 1].opname != "LOAD_COMMON_CONSTANT":
            load, path = _path_ending_at(instructions, index - 1)
            other = instructions[index - 1].argval
            if load == "LOAD_GLOBAL" or (load == "LOAD_DEREF" and path[0] in code.co_freevars):
                found.compared_with.add(path)
            elif load != "LOAD_CONST" or len(path) > 1 or type(other) in (int, float):
                raise Decline("compares objects with `is`")
            _note_test(found, instructions, index - len(path) - 1, path[0] is None)

    handlers = [] if is_tidy else _handlers(instructions)
    found.tried_lines = _tried_lines(code) if handlers else set()
    if handlers and (found.runs_later or not all(map(_handler_names_a_class, handlers))):
        raise Decline("uses `try`")
    for inner_code in filter(inspect.iscode, code.co_consts):
        inner = scan(inner_code)
        if inner.tried_lines:
            raise Decline("uses `try`")
        if any(path[0] in inner_code.co_freevars for path in inner.compared_with):
            raise Decline("compares objects with `is`")
        found.runs_later = True
        found.compared_with |= inner.compared_with
        found.reads_classes |= inner.reads_classes
        found.tests_constants |= inner.tests_constants
        found.tests_results |= inner.tests_results or bool(inner.tested_arguments)
    return found


@functools.lru_cache(maxsize=1024)
def global_paths(code: CodeType) -> set[Path]:
    instructions = _instructions(code)
    ends = (_path_ending_at(instructions, index) for index in range(len(instructions)))
    return {path for load, path in ends if load == "LOAD_GLOBAL"}


@functools.lru_cache(maxsize=1024)
def _unpackings(code: CodeType) -> dict[int, int]:
    if not {"map", "filter", "chain"}.isdisjoint(code.co_names):
        return {}  # while one of these is unpacked, it may loop over another value
    return {i.offset: i.argval for i in _instructions(code) if i.opname == "UNPACK_SEQUENCE"}


def unpack_count(frame: FrameType) -> int | None:
    """How many names the frame is unpacking a sequence into, if it is."""
    return _unpackings(frame.f_code).get(frame.f_lasti)


def defined_by(module: object, name: str) -> set[CodeType]:
    """The code of the functions inside that function, if the module has it."""
    found: set[CodeType] = set()
    pending = [inspect.unwrap(getattr(module, name, lambda: None)).__code__]
    while pending:
        pending += (inner := list(filter(inspect.iscode, pending.pop().co_consts)))
        found.update(inner)
    return found
