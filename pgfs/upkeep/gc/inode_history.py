"""Decides which of an inode's states, slices and logged changes the kept trees need."""

import stat
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from pgfs.model.operations import Attributes
from pgfs.model.versions import segment_of
from pgfs.store.content import slices
from pgfs.store.content.slices import HOLE, Slice
from pgfs.store.log import rows
from pgfs.store.log.row_rewriter import RowRewriter
from pgfs.store.pg.database import Row
from pgfs.upkeep.gc.reachability import Reachability, Span
from pgfs.util.ranges import Ranges


class InodeHistory(NamedTuple):
    """One inode's rows, each list in the order of its table's key."""

    inodes: list[Row]
    blocks: list[Row]
    changes: list[Row]
    """The operations that have a `change`, oldest first."""


@dataclass
class Thinning:
    """What one transaction of gc will change."""

    rewrite: RowRewriter = field(default_factory=RowRewriter)
    partial: Ranges = field(default_factory=Ranges)
    """The ranks of trees in which a file loses its content."""
    files: int = 0
    chunks: set[bytes] = field(default_factory=set)
    """The chunks that the remaining rows refer to."""


class _State(NamedTuple):
    version: int
    attributes: Attributes


class FileThinner:
    def __init__(
        self,
        reach: Reachability,
        is_sealed: Callable[[int], bool],
        before: Callable[[int], int],
        retire: Callable[[Row, RowRewriter], None],
        result: Thinning,
    ) -> None:
        self._reach, self._is_sealed, self._before, self._result = reach, is_sealed, before, result
        self._retire = retire

    def thin(self, history: InodeHistory, is_held: bool, ruled: Ranges | None) -> None:
        """`is_held` says that the inode may be open, and so stays even without a name.

        If a rule for paths applies, `ruled` has the ranks of the only trees in which the file keeps its content.
        """
        runs = [[_State(*state) for state in rows.states_of(row)] for row in history.inodes]
        states = [state for run in runs for state in run]
        alive: defaultdict[int, Ranges] = defaultdict(Ranges)
        seen, living = set(), []
        for state, ranks in zip(states, self._reach.newest_in([state.version for state in states]), strict=True):
            seen.update([state.version] * bool(ranks))
            if ranks and (state.attributes.nlink or is_held):
                living.append(state)
                for span in ranks:
                    alive[state.attributes.generation].add(*span)
        written = [[*slices.unpack(row["version"], row["slices"])] for row in history.blocks]
        write_versions = sorted({part.version for parts in written for part in parts})
        needed = (seen if living else set()) | self._thin_changes(history.changes, states, living, write_versions)
        for row, run in zip(history.inodes, runs, strict=True):
            kept = [(s.version, s.attributes) for s in run if s.version in needed or self._reach.is_kept(s.version)]
            if len(kept) < len(run):
                self._result.rewrite.remove("inode_version", row)
                self._result.rewrite.added["inode_version"] += (
                    [rows.inode_row(row["workspace"], row["inode"], kept)] if kept else []
                )
        is_file, has_lost = stat.S_ISREG(states[0].attributes.mode), False
        pairs = zip(history.blocks, written, strict=True)
        for (generation, _), block in groupby(pairs, lambda pair: (pair[0]["generation"], pair[0]["block"])):
            has_lost |= self._thin_block(
                _Block(self._reach, list(block)), alive[generation], ruled if is_file else None
            )
        self._result.files += has_lost

    def _thin_changes(
        self, changes: list[Row], states: list[_State], living: list[_State], write_versions: list[int]
    ) -> set[int]:
        """Keeps a logged change while a kept tree has its content. Returns the versions of the states those need."""
        needed = set()
        # A rollback gives a file a new time in a new segment, and so a new state with the old content.
        firsts = [next(run) for _, run in groupby(living, lambda state: segment_of(state.version))]
        for change in changes:
            if self._reach.is_kept(version := change["version"]):
                continue
            if change["change"] == "deleted":
                stays = self._reach.is_kept(self._before(version))
            else:
                index = bisect_right(states, version, key=lambda state: state.version) - 1
                own = states[max(index, 0)]
                later = living[bisect_left(living, own.version, key=lambda state: state.version) :][:1]
                stays = (
                    index >= 0
                    and change["kind"] != "exchange"
                    and (
                        any(_is_intact(own, version, s, write_versions) for s in later)
                        or any(self._inherits(own, version, s, write_versions) for s in firsts)
                    )
                )
                needed.update([own.version] * stays)
            if not stays:
                self._retire(change, self._result.rewrite)
        return needed

    def _inherits(self, own: _State, version: int, later: _State, write_versions: list[int]) -> bool:
        """As _is_intact, for a state in a later segment."""
        rank = self._reach.span(later.version)[0]

        def is_seen(earlier: int) -> bool:
            start, end = self._reach.span(earlier)
            return start <= rank < end

        if not (segment_of(own.version) == segment_of(version) < segment_of(later.version) and _may_match(own, later)):
            return False
        between = range(bisect_right(write_versions, own.version), bisect_right(write_versions, later.version))
        return is_seen(version) and not any(is_seen(write_versions[index]) for index in between)

    def _thin_block(self, block: "_Block", alive: Ranges, ruled: Ranges | None) -> bool:
        """Returns whether the rule took any of its content."""
        chains = block.chains(alive)
        needed = block.visible(chains, alive)
        spared = needed
        if ruled is not None:
            confined = Ranges(part for span in alive for part in ruled.within(*span))
            spared = block.visible(block.chains(confined), confined)
        in_chain, lost = {index for _, chain in chains for index in chain}, set()
        for index, (row, parts) in enumerate(block.rows):
            kept = []
            for position, part in enumerate(parts):
                is_needed = (index, position) in needed
                if is_needed or self._reach.is_kept(part.version):
                    is_ruled_out = is_needed and (index, position) not in spared and self._is_sealed(part.version)
                    if is_ruled_out and part.chunk != HOLE and not slices.is_lost(part.chunk):
                        lost.add((index, part.version))
                        part = part._replace(chunk=slices.lost(part.chunk))
                    kept.append(part)
            self._result.chunks.update(part.chunk for part in kept)
            if not kept and index not in in_chain and not self._reach.is_kept(row["version"]):
                self._result.rewrite.remove("block_version", row)
            elif kept != parts:  # an empty row still counts in the depth of those above it
                self._result.rewrite.replace("block_version", row, slices=slices.pack(kept, row["version"]))
        if lost and ruled is not None:
            self._note_partial(chains, lost, ruled)
        return bool(lost)

    def _note_partial(
        self, chains: list[tuple[list[Span], list[int]]], lost: set[tuple[int, int]], ruled: Ranges
    ) -> None:
        by_row: defaultdict[int, Ranges] = defaultdict(Ranges)
        for index, version in lost:
            by_row[index].add(*self._reach.span(version))
        for ranks, chain in chains:
            for part in (part for index in chain for span in ranks for part in by_row[index].within(*span)):
                for gap in ruled.gaps(*part):
                    self._result.partial.add(*gap)


class _Block:
    def __init__(self, reach: Reachability, rows: Sequence[tuple[Row, list[Slice]]]) -> None:
        self._reach, self.rows = reach, rows
        self._spans = [reach.span(row["version"]) for row, _ in rows]
        self._newest_in = reach.newest_in([row["version"] for row, _ in rows])

    def chains(self, trees: Ranges) -> list[tuple[list[Span], list[int]]]:
        """For each row that is the newest in some of these trees: their ranks, and the rows to read, newest first."""
        found = []
        for top, all_ranks in enumerate(self._newest_in):
            if ranks := [part for span in all_ranks for part in trees.within(*span)]:
                chain, index, rank = [top], top, ranks[0][0]
                while len(chain) <= self.rows[top][0]["depth"] and (index := index - 1) >= 0:
                    chain += [index] * (self._spans[index][0] <= rank < self._spans[index][1])
                found.append((ranks, chain))
        return found

    def visible(self, chains: Iterable[tuple[list[Span], list[int]]], trees: Ranges) -> set[tuple[int, int]]:
        """(row, position) of each slice that shows in one of the trees."""
        reach, found = self._reach, set[tuple[int, int]]()
        spans: dict[int, list[Span]] = {}
        for ranks, chain in chains:
            for index in set(chain) - spans.keys():
                spans[index] = [reach.span(part.version) for part in self.rows[index][1]]
                own = zip(self.rows[index][1], spans[index], strict=True)
                found.update(
                    (index, n) for n, (part, span) in enumerate(own) if reach.is_kept(part.version) and span[0] in trees
                )
            layers = [(i, n, spans[i][n]) for i in chain for n in reversed(range(len(spans[i])))]
            if not (doubtful := [span for i, n, span in layers if (i, n) not in found]):
                continue
            # An overwritten slice can become visible again only at a rank where the overwriting slice ends.
            edges = {span[0] for span in doubtful} | {span[1] for _, _, span in layers}
            for rank in {rank for start, end in ranks for rank in (start, *edges) if start <= rank < end}:
                covered = Ranges()
                for index, position, (start, end) in layers:
                    if start <= rank < end:
                        part = self.rows[index][1][position]
                        found.update([(index, position)] * bool(covered.gaps(part.start, part.start + part.length)))
                        covered.add(part.start, part.start + part.length)
        return found


def _is_intact(own: _State, version: int, later: _State, write_versions: list[int]) -> bool:
    """Whether the content at a version, whose state is `own`, is that of a later state."""
    is_straight = segment_of(own.version) == segment_of(version) == segment_of(later.version)
    is_unwritten = bisect_right(write_versions, own.version) == bisect_right(write_versions, later.version)
    return is_straight and is_unwritten and _may_match(own, later)


def _may_match(own: _State, later: _State) -> bool:
    a, b = own.attributes, later.attributes
    return a.nlink > 0 and (a.generation, a.size) == (b.generation, b.size)
