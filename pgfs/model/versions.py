"""Arithmetic on versions and views.

A version is a segment number in its high bits and a counter in its low bits. A fork or a rollback starts a new segment.
A view lists the stretches of segments whose operations make up one tree.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

COUNTER_BITS = 36

View = tuple[tuple[int, int], ...]
"""The versions that make up a tree: one (first, last) pair for each segment, in rising order."""


def segment_of(version: int) -> int:
    return version >> COUNTER_BITS


def first_version(segment: int) -> int:
    return segment << COUNTER_BITS


def tip_of(view: View) -> int:
    return view[-1][1]


def includes(view: View, version: int) -> bool:
    return any(first <= version <= last for first, last in view)


def reach_of(view: View, version: int) -> int:
    """The view's last version in the segment of `version`, which the view must include."""
    return view[bisect_right(view, version, key=itemgetter(0)) - 1][1]


def view_within(view: View, version: int) -> View | None:
    """The view of `version`, if that is in one of this view's segments."""
    index = bisect_right(view, version, key=itemgetter(0)) - 1
    if index < 0 or segment_of(view[index][0]) != segment_of(version):
        return None
    return (*view[:index], (view[index][0], version))


def advanced(view: View, version: int) -> View:
    """The view of a later version in the same segment."""
    return (*view[:-1], (view[-1][0], version))


def count_missing(view: View, other: View) -> int:
    """How many operations of `view` are not in `other`. Those that start a segment change no file, and do not count."""
    reach = dict(other)
    return sum(max(0, last - reach.get(first, first)) for first, last in view)


def distance(one: View, other: View) -> int:
    """How many operations lie between two trees."""
    return count_missing(one, other) + count_missing(other, one)


def not_in_all(views: Sequence[View]) -> View:
    """The versions that some of the views have and others lack."""
    reaches = [dict(view) for view in views]
    ends = {first: [reach.get(first, first - 1) for reach in reaches] for view in views for first, _ in view}
    return tuple((min(lasts) + 1, max(lasts)) for _, lasts in sorted(ends.items()) if min(lasts) < max(lasts))


def missing_from(view: View, other: View) -> View:
    """The versions of `view` that are not in `other`."""
    reach = dict(other)
    return tuple((reach.get(first, first - 1) + 1, last) for first, last in view if reach.get(first, first - 1) < last)


def same_trees(view: View) -> list[int]:
    """The versions with the same tree as the tip: the last write, and the forks and rollbacks that follow it."""
    last_written = max((index for index, (first, last) in enumerate(view) if first < last), default=0)
    return [last for _, last in view[last_written:]]


def last_shared(one: View, other: View) -> int:
    reach = dict(one)
    return max(min(last, reach[first]) for first, last in other if first in reach)


def from_on(view: View, first: int) -> View:
    return tuple((max(low, first), high) for low, high in view if high >= first)


def spell(version: int | str) -> str:
    """A version as it is shown to people, such as v68719476741."""
    return f"v{version}"
