"""Answers an event once, although the hooks in the user's settings and in the project's may both send it."""

import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

import trio

# An agent runs its hooks together or one right after the other. A later copy is a new attempt.
_REMEMBERED_SECONDS = 5


@dataclass
class _First:
    content: object
    is_over: trio.Event = field(default_factory=trio.Event)
    answer: str | None = None
    answered_at: float = float("inf")


class DuplicateEvents:
    def __init__(self) -> None:
        self._latest: dict[Hashable, _First] = {}

    async def once(self, subject: Hashable, content: object, answer: Callable[[], Awaitable[str]]) -> str:
        """Calls `answer`, unless the latest event about `subject` had the same content.

        Then it shares that event's answer.
        """
        oldest = time.monotonic() - _REMEMBERED_SECONDS
        self._latest = {each: first for each, first in self._latest.items() if first.answered_at > oldest}
        if (first := self._latest.get(subject)) and first.content == content:
            await first.is_over.wait()
            return await self.once(subject, content, answer) if first.answer is None else first.answer
        first = self._latest[subject] = _First(content)
        try:
            first.answer = await answer()
            return first.answer
        finally:
            first.answered_at = float("-inf") if first.answer is None else time.monotonic()
            first.is_over.set()

    def forget(self, subject: Hashable) -> None:
        self._latest.pop(subject, None)
