"""Overlaps the making of pages with their use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(pages: Iterator[T]) -> Iterator[T]:
    """Yields the pages, while a thread computes the next one."""
    worker = ThreadPoolExecutor(1)
    try:
        following = worker.submit(next, pages, None)
        while (page := following.result()) is not None:
            following = worker.submit(next, pages, None)
            yield page
    finally:
        worker.shutdown(wait=False)
