"""Which variables a piece of code uses, and how much of each."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

#: What code does with a value straight after loading it: `config["a"][0].b` takes `[("item", "a"), ("item", 0),
#: ("attribute", "b")]`. Only what is left at the end can go anywhere else.
Route: TypeAlias = tuple[tuple[str, Any], ...]
#: In a route, the key of `table[variable]`.
ANY_KEY = object()

_LOAD_VARIABLE = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL")
_READ_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_WRITE_GLOBAL = ("STORE_GLOBAL", "DELETE_GLOBAL")
_READ_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Uses(NamedTuple):
    """What one code object uses, without the functions that are defined in it."""

    #: Each global, or variable of a closure, that it reads or writes, with the route that it takes from there.
    globals: list[tuple[str, Route]]
    closure: list[tuple[str, Route]]
    #: By the offset of the instruction that reads an attribute, its name and the route from there.
    attributes: dict[int, tuple[str, Route]]
    #: The modules that it imports, without the dots of a relative import.
    imports: list[str]
    #: All names and strings in it.
    words: frozenset[str]
    #: Whether it calls `id`, or applies `is` to anything but a constant such as `None`.
    compares_identities: bool


def _is_new_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"  # from Python 3.14 on


def _route(following: list[dis.Instruction]) -> Route:
    if following and following[0].opname in _READ_ATTRIBUTE:
        return (("attribute", following[0].argval), *_route(following[1:]))
    if len(following) > 1 and (following[1].opname == "BINARY_SUBSCR" or _is_new_subscript(following[1])):
        if following[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(following[0].argval) in (str, int):
            return (("item", following[0].argval), *_route(following[2:]))
        if following[0].opname in _LOAD_VARIABLE:
            return (("item", ANY_KEY), *_route(following[2:]))
    return ()


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """Read the instructions of `code`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    strings = [constant for constant in code.co_consts if type(constant) is str]
    has_is = any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(instructions))
    uses = Uses([], [], {}, [], frozenset([*code.co_names, *strings]), has_is or "id" in code.co_names)
    for i, each in enumerate(instructions):
        is_read = each.opname.startswith("LOAD_")
        use = each.argval, _route(instructions[i + 1 : i + 17]) if is_read else ()
        if each.opname in (*_READ_GLOBAL, *_WRITE_GLOBAL):
            uses.globals.append(use)
        elif each.opname.endswith("DEREF") and each.argval in code.co_freevars:
            uses.closure.append(use)
        elif each.opname in _READ_ATTRIBUTE:
            uses.attributes[each.offset] = use
        elif each.opname == "IMPORT_NAME":
            uses.imports.append(each.argval)
    return uses


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of each function, class and comprehension that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


@functools.lru_cache(maxsize=4096)
def globals_read_by(code: CodeType) -> frozenset[str]:
    """The globals that a function or its inner functions use."""
    return frozenset([name for inner in with_inner_code(code) for name, _ in uses_of(inner).globals])


def sets_globals(code: CodeType) -> bool:
    """Whether a function or its inner functions assign to a global."""
    instructions = itertools.chain.from_iterable(map(dis.get_instructions, with_inner_code(code)))
    return any(each.opname in _WRITE_GLOBAL for each in instructions)
