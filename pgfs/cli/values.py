"""The kinds of value that arguments and options take."""

import click

from pgfs.errors import UsageError
from pgfs.model import durations


class Duration(click.types.FloatParamType):
    """In seconds."""

    name = "duration"

    def __init__(self, least: float = 0, most: float = durations.LONGEST) -> None:
        self._least, self._most = least, most

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = durations.seconds(str(value))
        if not self._least <= seconds <= self._most:
            bounds = f"from {durations.spell(self._least)} to {durations.spell(self._most)}"
            raise UsageError(f"{param.opts[-1] if param else 'It'} cannot be {value}.", f"give a duration {bounds}")
        return seconds
