"""Finds the versions that gc must keep, so that the remaining branches merge as they would have without gc."""

import itertools
from collections.abc import Mapping, Sequence

from pgfs.history.merge.merge_base import Ancestry, versions_in
from pgfs.model.versions import View, first_version, not_in_all, segment_of
from pgfs.store.pg.database import Database, Row
from pgfs.util.ranges import Ranges

_PAIRED_BRANCHES, _MOST_EARLIER_PAIRS = 40, 5000


async def needs(
    database: Database,
    workspace: int,
    branches: Sequence[Row],
    kept: Ranges,
    segment_bases: Mapping[int, int | None],
    edits: Sequence[tuple[int, int]],
) -> tuple[set[int], Ranges]:
    """The bases of merges, and the versions between those and the heads."""
    ancestry, heads = await Ancestry.load(database, workspace), {branch["id"]: branch["head"] for branch in branches}

    def bases_of(pairs: Sequence[tuple[int, ...]]) -> set[int]:
        return {
            version for pair in set(pairs) for base in ancestry.bases(*pair).values() for version in versions_in(base)
        }

    def view_of(version: int | None) -> View:
        ranges = []
        while version:
            ranges.append((first_version(segment_of(version)), version))
            version = segment_bases[segment_of(version)]
        return tuple(reversed(ranges))

    pairs = list(itertools.combinations(heads.values(), 2)) if len(heads) <= _PAIRED_BRANCHES else []
    pairs += [(heads[other], b["head"]) for b in branches for other in (min(heads), b["parent"]) if other in heads]
    bases = bases_of(pairs) | {branch["base"] for branch in branches if branch["base"]}
    if len(heads) == 1:
        return bases, Ranges()
    unmerged = Ranges((first, last + 1) for first, last in not_in_all([*map(view_of, {*heads.values(), *bases})]))
    # A branch may be rolled back to any kept tree. All trees between two edits have the same merge bases.
    edges = sorted({*map(first_version, [*segment_bases, max(segment_bases) + 1]), *(last for _, last in edits)})
    earlier = [found[0][0] for stretch in itertools.pairwise(edges) if (found := kept.within(*stretch))]
    more = [(version, head) for version in earlier for head in heads.values()][-_MOST_EARLIER_PAIRS:]
    return bases | bases_of(more), unmerged
