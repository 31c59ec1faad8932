"""What was left undone in object storage."""

from typing import NamedTuple

from pgfs.model.text import hinted


class Note(NamedTuple):
    cause: str
    hint: str


def as_text(notes: list[Note]) -> list[str]:
    return [hinted(*note) for note in notes]
