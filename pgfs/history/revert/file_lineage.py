"""Follows each file and directory through a range of the log, across renames and saves that give it a new inode."""

import stat
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

from pgfs.history.clauses import CHANGES_TREE, IN_DATABASES, SETS_UP_SANDBOX
from pgfs.history.edits.work_choice import IS_CHOSEN, IS_LATE
from pgfs.history.revert import databases
from pgfs.history.revert.chosen_work import ChosenWork
from pgfs.model import database_files
from pgfs.model.limits import LAYER
from pgfs.model.operations import ROOT
from pgfs.model.versions import View, view_within
from pgfs.store import name_history
from pgfs.store.pg.database import Database

_NAMING = ["create", "mkdir", "mknod", "symlink", "link", "unlink", "rmdir", "rename", "exchange"]

Link = tuple["FileLineage", bytes]
"""One name of a file: its directory, and its name there."""


@dataclass(slots=True)
class ChangeRun:
    """Consecutive changes to one file that are all chosen, all late, or all someone else's.

    The run starts at `version`. `inode` and `links` describe the file just before that.
    """

    version: int
    is_chosen: bool
    inode: int
    links: frozenset[Link]
    latest: int = 0
    """The version of the run's last change of a name, or else of its start."""
    is_late: bool = False
    """A program that the chosen work left running made these changes, after its step had ended."""


@dataclass(eq=False, slots=True)
class FileLineage:
    """One file or directory as a user thinks of it, whichever inodes and names it has had. `inode` is the latest."""

    inode: int
    is_directory: bool
    links: frozenset[Link] = frozenset()
    """Its present names. Empty if it is deleted, and for the root."""
    last_link: Link | None = None
    """A present name, or else the last one that it had. None for the root."""
    runs: list[ChangeRun] = field(default_factory=list)
    ended: int = 0
    """The version at which it last lost a name."""
    arrived: int = 0
    """The version at which it last got a name."""
    is_database: bool = False
    """Changes to its side files count as changes to it. The side files have no lineages of their own."""
    former_inodes: tuple[tuple[int, int], ...] = ()
    """For a directory that was made anew, its earlier inodes, each after the version of its successor."""

    def inode_at(self, version: int) -> int:
        return next((inode for replaced, inode in self.former_inodes if version < replaced), self.inode)

    @property
    def is_gone(self) -> bool:
        return not self.links and self.last_link is not None

    @property
    def is_fresh(self) -> bool:
        """Its latest run created it, so it may be a temporary file."""
        return bool(self.runs) and not self.runs[-1].links

    @property
    def path(self) -> bytes:
        """The path of its last link."""
        return path_of(self.last_link) if self.last_link else b""


def path_of(link: Link) -> bytes:
    names = [link[1]]
    while link[0].last_link:
        link = link[0].last_link
        names.append(link[1])
    return b"/" + b"/".join(reversed(names))


class _Event(NamedTuple):
    version: int
    is_chosen: bool
    is_late: bool
    inode: int
    mode: int
    kind: str
    replaced: int | None
    origin: int | None
    is_inverse: bool
    is_in_git: bool | None
    """By its path. None for git's locks and temporary files."""


class FileLineages:
    """All the lineages that the log touches from the first chosen operation on, and the directories above them."""

    def __init__(self, start: View) -> None:
        self.start = start
        """The tree before the first operation."""
        self.root = FileLineage(ROOT, True)
        self.all = [self.root]
        self._by_inode = {ROOT: self.root}
        self._occupants: dict[Link, FileLineage] = {}
        self._former_occupants: dict[Link, FileLineage] = {}
        """For each name, the lineage that last lost it."""
        self._relinked: set[tuple[int, int | None]] = set()
        """(new inode, replaced inode). An edit writes a hard-linked file under one name, and then
        relinks the others.
        """
        self._databases: set[tuple[int, bytes]] = set()
        self._side_files: dict[int, tuple[Link, int]] = {}
        """Maps the inode of a WAL or a journal to its database's link, and to the version at which it appeared."""
        self._unlinked: set[int] = set()
        self._written_by_work: dict[int, int] = {}
        """Maps an inode to the version at which the chosen work last began to write to it."""
        self._written_while_unlinked: set[int] = set()
        """The inodes that others wrote to after their file was deleted or replaced."""
        self.orphaned_logs: dict[int, int] = {}
        """Maps a deleted database's inode to a WAL that DuckDB created for it after the deletion."""
        self._events: list[_Event] = []

    @classmethod
    async def follow(cls, database: Database, workspace: int, work: ChosenWork) -> Self:
        """Builds the lineages by replaying the log's events in order."""
        start = view_within(work.view, work.first - 1)
        assert start
        lineages, events = cls(start), await _events(database, workspace, work)
        entries = await name_history.changes_in(database, workspace, work.versions)
        made = {e.inode for e in events if e.kind in _NAMING[:4]}
        named = {e.inode for e in events} | {e.replaced for e in events if e.replaced}
        named |= {directory for changed in entries.values() for directory, _, _ in changed}
        lineages._relinked = {(e.inode, e.replaced) for e in events if e.kind == "link" and e.replaced}
        await lineages._begin(database, workspace, named - made)
        directories = {inode for inode, lineage in lineages._by_inode.items() if lineage.is_directory}
        directories |= {e.inode for e in events if e.kind == "mkdir"}
        if found := await databases.find(database, workspace, directories, start, work.view):
            await lineages._begin(database, workspace, {inode for each in found for inode in each.at_start.values()})
            for each in found:
                lineages._begin_database(each)
        for event in events:
            lineages._apply(event, entries.get(event.version, []))
        lineages._events = events
        return lineages

    def turns_in_git(self, files: set[FileLineage]) -> list[tuple[int, bool]]:
        """Each version from which on the changes to a repository's files are chosen, or are not."""
        sides = (
            (event.version, event.is_chosen and not event.is_inverse)
            for event in self._events
            if event.is_in_git or (event.is_in_git is False and self._by_inode.get(event.inode) in files)
        )
        return [next(run) for _, run in groupby(sides, itemgetter(1))]

    def is_written_while_unlinked(self, inodes: set[int]) -> bool:
        """Whether someone went on writing to one of these inodes after its file was deleted or replaced."""
        return not (self._written_while_unlinked.isdisjoint(inodes) and self.orphaned_logs.keys().isdisjoint(inodes))

    def is_written_by_work(self, inodes: set[int], since: int) -> bool:
        return any(self._written_by_work.get(inode, 0) >= since for inode in inodes)

    async def _begin(self, database: Database, workspace: int, inodes: set[int]) -> None:
        """Adds lineages for these inodes and the directories above them, as they were before the work."""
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
                self._add_lineage(inode, stat.S_ISDIR(mode))
        for inode, directory, name, _ in rows:
            self._add_link(self._by_inode[inode], (self._by_inode[directory], name))

    def _begin_database(self, found: databases.FoundDatabase) -> None:
        self._databases.add((found.directory, found.name))
        for suffix, inode in found.at_start.items():
            lineage, directory = self._by_inode[inode], self._by_inode[found.directory]
            if not suffix:
                lineage.is_database = True
                continue
            del self._occupants[link := (directory, found.name + suffix)]
            lineage.links -= {link}
            lineage.last_link = next(iter(lineage.links), None)
            if not lineage.links:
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
            lineage = self._by_inode.get(event.inode)
            if lineage and lineage.inode == event.inode and not lineage.is_gone:
                _add_to_run(lineage, event)
            return
        changes = []
        for directory, name, inode in entries:
            main = database_files.main_of(name) if self._databases and stat.S_ISREG(event.mode) else None
            if main is None or (directory, main) not in self._databases:
                changes.append(((self._by_inode[directory], name), inode))
            elif not name.endswith(database_files.SHM):
                self._touch_database(link := (self._by_inode[directory], main), event)
                self._side_files |= {inode: (link, event.version)} if inode else {}
                if name.endswith(database_files.DUCKDB_WAL) and not event.is_chosen:
                    self._note_orphaned_log(link, inode)
        for link, _ in changes:
            if lineage := self._occupants.pop(link, None):
                _add_to_run(lineage, event)
                lineage.links, lineage.ended = lineage.links - {link}, event.version
                lineage.last_link = next(iter(lineage.links), link)
                self._former_occupants[link] = lineage
        for link, inode in changes:
            if inode is not None:
                self._link_inode(event, link, inode)

    def _note_write(self, event: _Event) -> None:
        if event.kind == "chown" and event.inode in self._side_files:
            return  # SQLite chowns its side files when root only reads the database
        if event.is_chosen:
            self._written_by_work[event.inode] = event.version
        elif self._is_unlinked(event.inode):
            self._written_while_unlinked.add(event.inode)

    def _is_unlinked(self, inode: int) -> bool:
        if inode in self._side_files:
            link, since = self._side_files[inode]
            main = self._occupants.get(link)
            return inode in self._unlinked or not main or main.arrived > since
        lineage = self._by_inode.get(inode)
        return lineage is not None and (lineage.is_gone or lineage.inode != inode)

    def _note_orphaned_log(self, link: Link, inode: int | None) -> None:
        if link not in self._occupants and (main := self._former_occupants.get(link)):
            self.orphaned_logs.pop(main.inode, None)
            self.orphaned_logs |= {main.inode: inode} if inode else {}

    def _touch_database(self, link: Link, event: _Event) -> None:
        if lineage := self._occupants.get(link):
            _add_to_run(lineage, event)

    def _link_inode(self, event: _Event, link: Link, inode: int) -> None:
        is_directory, lineage = stat.S_ISDIR(event.mode), self._by_inode.get(inode)
        if not lineage or (event.kind == "rename" and lineage.is_fresh and not lineage.links and not is_directory):
            lineage = self._predecessor(event, link, lineage) or lineage or self._add_lineage(inode, is_directory)
        self._by_inode[inode] = lineage
        _add_to_run(lineage, event)
        if is_directory and lineage.inode != inode:
            lineage.former_inodes += ((event.version, lineage.inode),)
        lineage.inode, lineage.arrived = inode, event.version
        lineage.is_database |= (link[0].inode, link[1]) in self._databases
        self._add_link(lineage, link)

    def _predecessor(self, event: _Event, link: Link, temporary: FileLineage | None) -> FileLineage | None:
        """The file, if any, of which the event's inode is a new version."""
        original, former = self._by_inode.get(event.origin or 0), self._former_occupants.get(link)
        if original and original.is_gone:
            return original  # an edit has brought it back
        if not former or former is temporary or former.is_directory != stat.S_ISDIR(event.mode):
            return None
        if not former.is_directory and self._has_become_a_backup(former, link, event):
            self._split_off_backup(former, event)
        return former if not former.links or (event.inode, event.replaced) in self._relinked else None

    def _has_become_a_backup(self, lineage: FileLineage, link: Link, event: _Event) -> bool:
        """As when an editor renames f to f~ and then writes a new f, or when an edit takes back a rename over f."""
        is_put_back = self._by_inode.get(event.origin or 0) is lineage and lineage.inode != event.origin
        is_beside = [is_put_back or (parent is link[0] and link[1] in name) for parent, name in lineage.links] == [True]
        return is_beside and lineage.runs[-1].is_chosen == event.is_chosen and lineage.runs[-1].version <= lineage.ended

    def _split_off_backup(self, lineage: FileLineage, event: _Event) -> None:
        backup = self._add_lineage(lineage.inode, False)
        backup.runs.append(ChangeRun(lineage.ended, event.is_chosen, lineage.inode, frozenset()))
        self._add_link(backup, *lineage.links)
        lineage.links = frozenset()

    def _add_lineage(self, inode: int, is_directory: bool) -> FileLineage:
        lineage = self._by_inode[inode] = FileLineage(inode, is_directory)
        self.all.append(lineage)
        return lineage

    def _add_link(self, lineage: FileLineage, link: Link) -> None:
        lineage.links, lineage.last_link = lineage.links | {link}, link
        self._occupants[link] = lineage


def _add_to_run(lineage: FileLineage, event: _Event) -> None:
    """Extends the file's last run, or starts a new one if the event belongs to the other party.

    Writes by an effect's inverse command are kept, unless they directly follow a chosen run on the same file.
    """
    is_chosen = event.is_chosen and (not event.is_inverse or (bool(lineage.runs) and lineage.runs[-1].is_chosen))
    if not lineage.runs or (lineage.runs[-1].is_chosen, lineage.runs[-1].is_late) != (is_chosen, event.is_late):
        lineage.runs.append(ChangeRun(event.version, is_chosen, lineage.inode, lineage.links, is_late=event.is_late))
    lineage.runs[-1].latest = event.version


async def _events(database: Database, workspace: int, work: ChosenWork) -> list[_Event]:
    """The operations that a lineage needs: each change of a name, and the first write of each run.

    The files of a database share their runs, and so do those of git.
    A chown starts a new run here, since _note_write() may ignore it.
    """
    rows = await database.fetch(
        f"""
        with sided as (
            select o.version, case when o.path = '{LAYER}' then 'other'  -- it may hold databases
                                   when o.version <@ $10::int8multirange then 'own' when not {IS_CHOSEN} then 'other'
                                   when not $12 and {IS_LATE} then 'late' else 'own' end as side,
                   o.inode, o.mode, o.kind, o.replaced, o.origin, o.path,
                   coalesce(o.step = any(array(select id from pgfs_data.step
                                               where workspace = $1 and id = any($3) and tool = 'inverse')), false)
                   as is_inverse,
                   case when o.path not like '%.git/%' then false when o.path !~ '[.]lock$|/tmp_[^/]+$' then true
                   end as is_in_git
            from pgfs_data.log_in($1, $2) o
            where ({CHANGES_TREE} or {SETS_UP_SANDBOX} and o.kind = any($11)) and o.kind <> 'utimes' and o.span is null
              and not {IN_DATABASES}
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
            union all
            select version, side || is_inverse::text, lag(side || is_inverse::text) over (order by version)
            from sided where is_in_git
        )
        select version, side = 'own', side = 'late', inode, mode, kind, replaced, origin, is_inverse, is_in_git
        from sided
        where version in (select version from changes_of_side where side is distinct from former
                          union all
                          select version from sided where kind = any($11))
        order by version
        """,
        workspace, work.versions, *work.choice.arguments, tuple(work.reversals), _NAMING, work.choice.includes_late,
    )  # fmt: skip
    return [_Event(*row) for row in rows]
