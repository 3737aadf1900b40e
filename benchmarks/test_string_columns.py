"""Editing and joining a long column of strings, beside the same work on a Python list."""

import pytest

import tdfunc

ROWS = 1_000_000


@pytest.mark.parametrize("operation", ["set one row", "append a few rows", "cat"])
def test_string_columns(measure, wanted, operation):
    words = [f"word {i}" for i in range(ROWS)]
    a, b = (tdfunc.freeze({"word": words}, [ROWS]) for _ in range(2))
    sides = {
        "lists": {
            "set one row": lambda: [*words[:5], "new", *words[6:]],
            "append a few rows": lambda: words + words[:10],
            "cat": lambda: words + words,
        },
        "tdfunc": {
            "set one row": lambda: a.at[5].set({"word": "new"}),
            "append a few rows": lambda: tdfunc.cat([a, b[:10]]),
            "cat": lambda: tdfunc.cat([a, b]),
        },
    }
    measure({side: sides[side][operation] for side in wanted(sides)}, "string columns", f"{operation}, {ROWS:,} rows")
