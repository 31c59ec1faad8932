"""Overlaps the making of pages with their use."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def one_ahead(pages: Iterator[T]) -> Iterator[T]:
    """Yields the pages, while a thread computes the next one."""
    worker = ThreadPoolExecutor(1)
    try:
        following = worker.submit(next, pages, None)
        while (page := following.result()) is not None:
            following = worker.submit(next, pages, None)
            yield page
    finally:
        worker.shutdown(wait=False)


def two_at_once(work: Callable[[T], U], parts: Iterable[T]) -> Iterator[U]:
    """Like map(), in two threads. So the server can answer one query while Python decodes the last answer."""
    workers = ThreadPoolExecutor(2)
    running: deque[Future[U]] = deque()
    try:
        for part in parts:
            running.append(workers.submit(work, part))
            if len(running) > 2:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        workers.shutdown(wait=False, cancel_futures=True)


async def awaited_ahead(work: Iterable[Awaitable[U]]) -> AsyncIterator[U]:
    """Yields the results in order, while the next one is being awaited."""
    started: deque[asyncio.Future[U]] = deque()
    try:
        for each in work:
            started.append(asyncio.ensure_future(each))
            if len(started) > 1:
                yield await started.popleft()
        while started:
            yield await started.popleft()
    finally:
        for task in started:
            if not task.cancel() and not task.cancelled():
                task.exception()  # nobody wants it, and asyncio would print it
