"""Compares the rows of one table in two databases, in bounded memory.

Each server first sums up its rows' hashes in buckets. Only the rows of buckets that differ are then sorted and merged.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from pgfs.api.databases.session import Session
from pgfs.model.database_changes import Change
from pgfs.model.sql_text import literal, quoted

Values = dict[str, Any] | None
ShowRow = Callable[[Change, Values, Values], None]

_BUCKETS = 1 << 14


class Rows(NamedTuple):
    """One side of a comparison."""

    session: Session
    heaps: Mapping[str, Sequence[range] | None]
    """The pages to read in each table or partition, or None for all."""
    columns: Sequence[str]
    compared: Sequence[str]
    """The columns that both sides have, in the same order."""
    key: Sequence[str]

    def buckets(self) -> Iterator[Any]:
        summed = "select {bucket}, count(*), sum(hashtextextended({row}, 0))::text from {source} group by 1"
        return self.session.stream(summed.format_map(self._parts()))

    def total(self) -> int:
        return int(self.session.value("select count(*) from {source}".format_map(self._parts())))

    def ordered(self, buckets: Sequence[int], with_values: bool) -> Iterator[Any]:
        """Shorter keys come first, which puts numbers in their order."""
        parts, wanted = self._parts(), literal("{" + ",".join(map(str, buckets)) + "}")
        identity = f"convert_to({parts['key']}, 'UTF8')" if self.key else "d.digest"
        return self.session.stream(f"""
            select length(identity), identity, digest, shown
            from (select {identity}, d.digest, {"to_json(t.*)::text" if with_values else "null"}
                  from {parts["source"]}, lateral (select decode(md5({parts["row"]}), 'hex')) d(digest)
                  where {parts["bucket"]} = any({wanted}::bigint[])) r(identity, digest, shown)
            order by 1, 2""")

    def _parts(self) -> dict[str, str]:
        row, key = _as_text(self.compared), _as_text(self.key or self.compared)
        source = " union all ".join(self._select(heap, pages) for heap, pages in self.heaps.items())
        return {
            "row": row,
            "key": key,
            "bucket": f"(hashtextextended({key}, 0) & {_BUCKETS - 1})",
            "source": f"({source}) t",
        }

    def _select(self, heap: str, pages: Sequence[range] | None) -> str:
        select = f"select {', '.join(f'h.{quoted(name)}' for name in self.columns)} from only {heap} h"
        if pages is None:
            return select
        lows, highs = (",".join(f'"({getattr(each, end)},0)"' for each in pages) for end in ("start", "stop"))
        return (
            f"select p.* from unnest('{{{lows}}}'::tid[], '{{{highs}}}'::tid[]) r(low, high),"
            f" lateral ({select} where h.ctid >= r.low and h.ctid < r.high offset 0) p"
        )


def compare(old: Rows | None, new: Rows | None, show: ShowRow | None) -> Counter[Change]:
    """A side is None if it has no rows to read."""
    counts = Counter[Change]()
    if not (show or (old and new)):
        return Counter({"deleted": old.total() if old else 0, "added": new.total() if new else 0})
    streams = [side.buckets() if side else iter(()) for side in (old, new)]
    before, after = ({bucket: (count, digest) for bucket, count, digest in stream} for stream in streams)
    differing = []
    for bucket in before.keys() | after.keys():
        if before.get(bucket) == after.get(bucket):
            continue
        if show or (bucket in before and bucket in after):
            differing.append(bucket)
        else:
            counts["deleted" if bucket in before else "added"] += (before.get(bucket) or after[bucket])[0]
    if differing:
        streams = [side.ordered(differing, bool(show)) if side else iter(()) for side in (old, new)]
        for change, old_row, new_row in _merged(*streams):
            counts[change] += 1
            if show:
                show(change, old_row and _decode(old_row[3]), new_row and _decode(new_row[3]))
    return counts


def _merged(old: Iterator[Any], new: Iterator[Any]) -> Iterator[tuple[Change, Any, Any]]:
    before, after = next(old, None), next(new, None)
    while before or after:
        if before and after and before[1] == after[1]:
            if before[2] != after[2]:
                yield "changed", before, after
            before, after = next(old, None), next(new, None)
        elif before and (not after or before[:2] < after[:2]):
            yield "deleted", before, None
            before = next(old, None)
        else:
            yield "added", None, after
            after = next(new, None)


def _as_text(columns: Sequence[str]) -> str:
    listed = ", ".join(f"t.{quoted(name)}" for name in columns)
    return f'(row({listed})::text collate "C")'


def _number(text: str) -> float | str:
    """A number that a float would round stays text."""
    return number if Decimal(repr(number := float(text))) == Decimal(text) else text


_decode = msgspec.json.Decoder(float_hook=_number).decode
