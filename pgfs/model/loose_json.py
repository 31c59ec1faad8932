"""JSON from other programs. msgspec would refuse the lone surrogates of JavaScript."""

import json
from typing import Any

_DEEPEST = 100


def parse(text: str) -> Any:
    """Raises ValueError. What lies very deep is left out, so that no later walk runs out of stack."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level: list[Any] = [[value]]
    for _ in range(_DEEPEST):
        members = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in members if each and isinstance(each, dict | list)]):
            break
    for container in level:
        container.clear()
    return value
