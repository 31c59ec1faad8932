"""A bounded cache of what never changes."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import trio

from pgfs.vfs.waiting import Gate

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_FEWEST = 8  # a walk needs a few directories at once, however large they are


class Cache(Generic[K, V]):
    def __init__(self, gate: Gate, limit: int, weigh: Callable[[V], int] = lambda _: 1) -> None:
        self._gate = gate
        self._limit = limit
        self._weigh = weigh
        self._weight = 0
        self._values: OrderedDict[K, V] = OrderedDict()
        self._loading: dict[K, trio.Event] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._values

    async def get(self, key: K, load: Callable[[], Awaitable[V]]) -> V:
        """Misses with one key share a load."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        return await self._gate.wait(lambda: self._load(key, load))

    def put(self, key: K, value: V) -> None:
        if key in self._values:
            self._values.move_to_end(key)
            return
        self._values[key] = value
        self._weight += self._weigh(value)
        while self._weight > self._limit and len(self._values) > _FEWEST:
            self._weight -= self._weigh(self._values.popitem(last=False)[1])

    async def _load(self, key: K, load: Callable[[], Awaitable[V]]) -> V:
        while key in self._loading:
            await self._loading[key].wait()
        if key in self._values:
            return self._values[key]
        self._loading[key] = trio.Event()
        try:
            value = await load()
            self.put(key, value)
            return value
        finally:
            self._loading.pop(key).set()
