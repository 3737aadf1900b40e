"""Which names a function's code uses, its inner functions included."""

import dis
import functools
from types import CodeType


@functools.lru_cache(maxsize=4096)
def names_used_by(code: CodeType, *instructions: str) -> frozenset[str]:
    """The strings that these instructions, such as `"LOAD_GLOBAL"`, are given."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname in instructions]
    inner = [names_used_by(constant, *instructions) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset([name for name in own if isinstance(name, str)]).union(*inner)
