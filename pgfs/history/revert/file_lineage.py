"""Follows each file and directory through a stretch of the log: through renames, and saves that give it a new inode."""

import stat
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from pgfs.history.clauses import CHANGES_TREE, SETS_UP_SANDBOX
from pgfs.history.edits.work_choice import IS_CHOSEN, IS_LATE
from pgfs.history.revert import databases
from pgfs.history.revert.chosen_work import ChosenWork
from pgfs.model import database_files
from pgfs.model.operations import ROOT
from pgfs.model.versions import View, view_within
from pgfs.store import name_history
from pgfs.store.pg.database import Database

_NAMING = ["create", "mkdir", "mknod", "symlink", "link", "unlink", "rmdir", "rename", "exchange"]

Spot = tuple["FileLineage", bytes]
"""(directory, name)."""


@dataclass(slots=True)
class Turn:
    """From this version on, one side had the file to itself. Its inode and spots are how it found it."""

    version: int
    is_own: bool
    inode: int
    spots: frozenset[Spot]
    latest: int = 0
    """The last change of a name in it, or else its start."""
    is_late: bool = False
    """It is that of a program which the work left running."""


@dataclass(eq=False, slots=True)
class FileLineage:
    inode: int
    is_directory: bool
    spots: frozenset[Spot] = frozenset()
    """Its names now. Without any, it is gone."""
    last_spot: Spot | None = None
    turns: list[Turn] = field(default_factory=list)
    ended: int = 0
    """The version at which it last lost a name."""
    arrived: int = 0
    is_database: bool = False
    """What happens to its side files counts as happening to it. They have no lives of their own."""

    @property
    def is_gone(self) -> bool:
        return not self.spots and self.last_spot is not None

    @property
    def is_fresh(self) -> bool:
        """One side made it, and the other has not touched it: it may be a temporary file."""
        return bool(self.turns) and not self.turns[-1].spots

    @property
    def path(self) -> bytes:
        """Its latest."""
        return path_of(self.last_spot) if self.last_spot else b""


def path_of(spot: Spot) -> bytes:
    names = [spot[1]]
    while spot[0].last_spot:
        spot = spot[0].last_spot
        names.append(spot[1])
    return b"/" + b"/".join(reversed(names))


class _Event(NamedTuple):
    version: int
    is_own: bool
    is_late: bool
    inode: int
    mode: int
    kind: str
    replaced: int | None
    origin: int | None
    is_inverse: bool


class FileLineages:
    def __init__(self, start: View) -> None:
        self.start = start
        """The tree before the first operation."""
        self.root = FileLineage(ROOT, True)
        self.all = [self.root]
        self._by_inode = {ROOT: self.root}
        self._occupants: dict[Spot, FileLineage] = {}
        self._leavers: dict[Spot, FileLineage] = {}
        self._relinked: set[tuple[int, int | None]] = set()
        """An edit gives a file new content under one name, and then links that under the others."""
        self._databases: set[tuple[int, bytes]] = set()
        self._side_files: dict[int, tuple[Spot, int]] = {}
        """For each log and journal, the spot of its database, and the version at which it came there."""
        self._unlinked: set[int] = set()
        self._written_by_work: dict[int, int] = {}
        """With the version at which it last began to."""
        self._written_astray: set[int] = set()
        """By others, when they were no longer a part of any file that has a name."""
        self.orphaned_logs: dict[int, int] = {}
        """DuckDB makes its log when it first needs one, even beside a deleted database. By the inode of that."""

    @classmethod
    async def follow(cls, database: Database, workspace: int, work: ChosenWork) -> Self:
        start = view_within(work.view, work.first - 1)
        assert start
        lives, events = cls(start), await _events(database, workspace, work)
        entries = await name_history.changes_in(database, workspace, work.versions)
        made = {e.inode for e in events if e.kind in _NAMING[:4]}
        named = {e.inode for e in events} | {e.replaced for e in events if e.replaced}
        named |= {directory for changed in entries.values() for directory, _, _ in changed}
        lives._relinked = {(e.inode, e.replaced) for e in events if e.kind == "link" and e.replaced}
        await lives._begin(database, workspace, named - made)
        directories = {inode for inode, life in lives._by_inode.items() if life.is_directory}
        directories |= {e.inode for e in events if e.kind == "mkdir"}
        if found := await databases.find(database, workspace, directories, start, work.view):
            await lives._begin(database, workspace, {inode for each in found for inode in each.at_start.values()})
            for each in found:
                lives._begin_database(each)
        for event in events:
            lives._apply(event, entries.get(event.version, []))
        return lives

    def has_outlived(self, inodes: set[int]) -> bool:
        """Whether someone went on writing to one of these after their file was deleted or replaced."""
        return not (self._written_astray.isdisjoint(inodes) and self.orphaned_logs.keys().isdisjoint(inodes))

    def is_written_by_work(self, inodes: set[int], since: int) -> bool:
        return any(self._written_by_work.get(inode, 0) >= since for inode in inodes)

    async def _begin(self, database: Database, workspace: int, inodes: set[int]) -> None:
        rows = await database.fetch(
            """
            with recursive up(inode, directory, name) as (
                select i, p.* from unnest($2::bigint[]) i, pgfs_data.places_at($1, i, $3) p
                union
                select up.directory, p.* from up, pgfs_data.places_at($1, up.directory, $3) p
            )
            select up.*, a.mode from up, pgfs_data.inode_at($1, up.inode, $3) a
            """,
            workspace, list(inodes), self.start,
        )  # fmt: skip
        for inode, _, _, mode in rows:
            if inode not in self._by_inode:
                self._born(inode, stat.S_ISDIR(mode))
        for inode, directory, name, _ in rows:
            self._enter(self._by_inode[inode], (self._by_inode[directory], name))

    def _begin_database(self, found: databases.FoundDatabase) -> None:
        self._databases.add((found.directory, found.name))
        for suffix, inode in found.at_start.items():
            life, directory = self._by_inode[inode], self._by_inode[found.directory]
            if not suffix:
                life.is_database = True
                continue
            del self._occupants[spot := (directory, found.name + suffix)]
            life.spots -= {spot}
            life.last_spot = next(iter(life.spots), None)
            if not life.spots:
                self.all.remove(self._by_inode.pop(inode))
            if suffix != database_files.SHM:
                self._side_files[inode] = (directory, found.name), 0

    def _apply(self, event: _Event, entries: list[tuple[int, bytes, int | None]]) -> None:
        if gone := event.inode if event.kind == "unlink" else event.kind != "exchange" and event.replaced:
            self._unlinked.add(gone)
        if not entries:
            self._note_write(event)
            if event.inode in self._side_files:
                self._touch_database(self._side_files[event.inode][0], event)
            life = self._by_inode.get(event.inode)
            if life and life.inode == event.inode and not life.is_gone:
                _take_turn(life, event)
            return
        changes = []
        for directory, name, inode in entries:
            main = database_files.main_of(name) if self._databases and stat.S_ISREG(event.mode) else None
            if main is None or (directory, main) not in self._databases:
                changes.append(((self._by_inode[directory], name), inode))
            elif not name.endswith(database_files.SHM):
                self._touch_database(spot := (self._by_inode[directory], main), event)
                self._side_files |= {inode: (spot, event.version)} if inode else {}
                if name.endswith(database_files.DUCKDB_WAL) and not event.is_own:
                    self._note_orphaned_log(spot, inode)
        for spot, _ in changes:
            if life := self._occupants.pop(spot, None):
                _take_turn(life, event)
                life.spots, life.ended = life.spots - {spot}, event.version
                life.last_spot = next(iter(life.spots), spot)
                self._leavers[spot] = life
        for spot, inode in changes:
            if inode is not None:
                self._arrive(event, spot, inode)

    def _note_write(self, event: _Event) -> None:
        if event.kind == "chown" and event.inode in self._side_files:
            return  # SQLite does that when root merely reads
        if event.is_own:
            self._written_by_work[event.inode] = event.version
        elif self._is_astray(event.inode):
            self._written_astray.add(event.inode)

    def _is_astray(self, inode: int) -> bool:
        if inode in self._side_files:
            spot, since = self._side_files[inode]
            main = self._occupants.get(spot)
            return inode in self._unlinked or not main or main.arrived > since
        life = self._by_inode.get(inode)
        return life is not None and (life.is_gone or life.inode != inode)

    def _note_orphaned_log(self, spot: Spot, inode: int | None) -> None:
        if spot not in self._occupants and (main := self._leavers.get(spot)):
            self.orphaned_logs.pop(main.inode, None)
            self.orphaned_logs |= {main.inode: inode} if inode else {}

    def _touch_database(self, spot: Spot, event: _Event) -> None:
        if life := self._occupants.get(spot):
            _take_turn(life, event)

    def _arrive(self, event: _Event, spot: Spot, inode: int) -> None:
        is_directory, life = stat.S_ISDIR(event.mode), self._by_inode.get(inode)
        if not life or (event.kind == "rename" and life.is_fresh and not life.spots and not is_directory):
            life = self._forerunner(event, spot, life) or life or self._born(inode, is_directory)
        self._by_inode[inode] = life
        _take_turn(life, event)
        life.inode, life.arrived = inode, event.version
        life.is_database |= (spot[0].inode, spot[1]) in self._databases
        self._enter(life, spot)

    def _forerunner(self, event: _Event, spot: Spot, temporary: FileLineage | None) -> FileLineage | None:
        """The file that a new inode is a new version of."""
        original, former = self._by_inode.get(event.origin or 0), self._leavers.get(spot)
        if original and original.is_gone:
            return original  # an edit has brought it back
        if not former or former is temporary or former.is_directory != stat.S_ISDIR(event.mode):
            return None
        if not former.is_directory and self._has_become_a_backup(former, spot, event):
            self._part_from_backup(former, event)
        return former if not former.spots or (event.inode, event.replaced) in self._relinked else None

    def _has_become_a_backup(self, life: FileLineage, spot: Spot, event: _Event) -> bool:
        """As when an editor renames f to f~, and then writes f, or an edit takes back a rename over f."""
        is_put_back = self._by_inode.get(event.origin or 0) is life and life.inode != event.origin
        is_beside = [is_put_back or (parent is spot[0] and spot[1] in name) for parent, name in life.spots] == [True]
        return is_beside and life.turns[-1].is_own == event.is_own and life.turns[-1].version <= life.ended

    def _part_from_backup(self, life: FileLineage, event: _Event) -> None:
        backup = self._born(life.inode, False)
        backup.turns.append(Turn(life.ended, event.is_own, life.inode, frozenset()))
        self._enter(backup, *life.spots)
        life.spots = frozenset()

    def _born(self, inode: int, is_directory: bool) -> FileLineage:
        life = self._by_inode[inode] = FileLineage(inode, is_directory)
        self.all.append(life)
        return life

    def _enter(self, life: FileLineage, spot: Spot) -> None:
        life.spots, life.last_spot = life.spots | {spot}, spot
        self._occupants[spot] = life


def _take_turn(life: FileLineage, event: _Event) -> None:
    """An inverse's writes stay, unless they merely go on from the work that it undoes."""
    is_own = event.is_own and (not event.is_inverse or (bool(life.turns) and life.turns[-1].is_own))
    if not life.turns or (life.turns[-1].is_own, life.turns[-1].is_late) != (is_own, event.is_late):
        life.turns.append(Turn(event.version, is_own, life.inode, life.spots, is_late=event.is_late))
    life.turns[-1].latest = event.version


async def _events(database: Database, workspace: int, work: ChosenWork) -> list[_Event]:
    """Of a run of one side's writes to an inode, or to the files of a database, only the first. A chown parts runs."""
    rows = await database.fetch(
        f"""
        with sided as (
            select o.version, case when o.version <@ $10::int8multirange then 'own' when not {IS_CHOSEN} then 'other'
                                   when not $12 and {IS_LATE} then 'late' else 'own' end as side,
                   o.inode, o.mode, o.kind, o.replaced, o.origin, o.path,
                   coalesce(o.step = any(array(select id from pgfs_data.step
                                               where workspace = $1 and id = any($3) and tool = 'inverse')), false)
                   as is_inverse
            from pgfs_data.log_in($1, $2) o
            where ({CHANGES_TREE} or {SETS_UP_SANDBOX} and o.kind = any($11)) and o.kind <> 'utimes' and o.span is null
        ), touches as (
            select version, side || (kind = 'chown')::text as side, inode from sided
            union all
            select version, side, replaced from sided where replaced is not null
        ), databases as (
            select distinct regexp_replace(path, '[-.][a-z]+$', '') as main from sided
            where path like '%_wal' or path like '%-journal'
        ), changes_of_side as (
            select version, side, lag(side) over (partition by inode order by version) as former from touches
            union all
            select version, side, lag(side) over (partition by main order by version)
            from databases cross join unnest(array['', '-wal', '-journal', '.wal']) suffix
            join sided on path = main || suffix
        )
        select version, side = 'own', side = 'late', inode, mode, kind, replaced, origin, is_inverse from sided
        where version in (select version from changes_of_side where side is distinct from former
                          union all
                          select version from sided where kind = any($11))
        order by version
        """,
        workspace, work.versions, *work.choice.arguments, tuple(work.reversals), _NAMING, work.choice.includes_late,
    )  # fmt: skip
    return [_Event(*row) for row in rows]
