"""JSON from other programs. msgspec would refuse the lone surrogates of JavaScript."""

import json
from typing import Any

_DEEPEST = 100
_TOO_DEEP = f"it is nested more than {_DEEPEST} deep"


class ExcessError(ValueError):
    """It may well be JSON."""


def parse(text: str, whole: bool = False) -> Any:
    """Raises ValueError. What lies very deep is left out, or with `whole` refused, so no walk runs out of stack."""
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
