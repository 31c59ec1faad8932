"""Parses JSON from other programs, which may hold lone surrogates. JavaScript writes those, and msgspec refuses
them.
"""

import json
from typing import Any

_DEEPEST = 100
_TOO_DEEP = f"it is nested more than {_DEEPEST} deep"


class ExcessError(ValueError):
    """The text may be valid JSON, but is nested too deeply or has a huge number."""


def parse(text: str, whole: bool = False) -> Any:
    """Raises ValueError. Values nested very deeply are emptied, or with `whole` refused, to bound later recursion."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ExcessError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise ExcessError("it has a number with thousands of digits") from None
    level: list[Any] = [[value]]
    for _ in range(_DEEPEST):
        members = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in members if each and isinstance(each, dict | list)]):
            break
    if level and whole:
        raise ExcessError(_TOO_DEEP)
    for container in level:
        container.clear()
    return value
