"""Takes back what a step, an actor, a rollback or an edit did to the databases: all of a database, or nothing."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple

from pgfs.errors import ThinnedError
from pgfs.history.databases.commits import Change, Commits, Write, wal_of
from pgfs.history.databases.copier import put_database, require_whole
from pgfs.history.databases.timeline import DatabaseTimeline, Replacement, Stretch
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import IS_CHOSEN, WorkChoice
from pgfs.model import conflict_choices, databases
from pgfs.model.changes import Conflict
from pgfs.model.databases import SERVER_ACTOR, SHARED_MARK
from pgfs.model.edits import Side
from pgfs.model.versions import View, spell, tip_of

_FOREVER = 1 << 62


class Reversal(NamedTuple):
    """A database goes back to a version."""

    name: str
    version: int
    obstacle: str | None = None
    """Why that might lose someone else's work."""


class _Session(NamedTuple):
    """A chosen step that was connected to the database."""

    version: int
    start: int
    end: int
    is_shared: bool
    """Another client was connected at some time during the step."""


async def of_work(
    draft: Draft, view: View, choice: WorkChoice, excludes: Callable[[str, bool], bool] | None
) -> list[Reversal]:
    timeline, found = await DatabaseTimeline.load(draft.database, draft.branch.workspace_id, choice), []
    for name in timeline.names:
        if not (excludes and excludes(databases.directory_of(name), True)):
            line = await timeline.of(name, view, lambda edit: not edit.write.is_chosen)
            found.append(await _WorkInDatabase(draft, view, name, choice).reversal(line) if line else None)
    return list(filter(None, found))


async def of_edit(draft: Draft, before: int, after: int) -> list[Reversal]:
    """For the rollback or the edit that led from one version to the other."""
    timeline, found = await DatabaseTimeline.load(draft.database, draft.branch.workspace_id), []
    if timeline.names:
        old, new = await draft.trees.view(before), await draft.trees.view(after)
        for name in await timeline.differing(old, new):
            if not await timeline.differs(name, new, draft.view):
                found.append(Reversal(name, before))
            elif await timeline.differs(name, old, draft.view):
                found.append(Reversal(name, before, "it has been changed since"))
    return found


async def apply(draft: Draft, reversals: list[Reversal], preferred: Side | None) -> None:
    """Call it after the files are drafted. It adds its conflicts to theirs."""
    for name, version, obstacle in reversals:
        try:
            await require_whole(draft.database, draft.branch.workspace_id, name, version)
            theirs = f"puts all of it back as it was at {spell(version)}, and loses every change since"
        except ThinnedError:
            obstacle, theirs = "gc has thinned its earlier state", conflict_choices.CANNOT
        if obstacle and preferred == "ours":
            draft.warnings.append(f"Database {name} stays as it is, with the changes that were to be taken back.")
        elif obstacle and (not preferred or theirs == conflict_choices.CANNOT):
            if theirs != conflict_choices.CANNOT:
                obstacle += f"; to see what differs: pgfs db diff {name} {spell(version)} {spell(tip_of(draft.view))}"
            ours = f"keeps database {name} as it is now, with the changes that were to be taken back"
            draft.conflicts.append(Conflict(databases.directory_of(name), "database", obstacle, ours, theirs))
        elif not draft.conflicts:
            await put_database(draft, name, version)


class _WorkInDatabase:
    def __init__(self, draft: Draft, view: View, name: str, choice: WorkChoice) -> None:
        self._draft, self._view, self._name, self._choice = draft, view, name, choice
        self._database, self._workspace = draft.database, draft.branch.workspace_id
        self._sessions: list[_Session] = []
        self._has_steps = bool(draft.steps)

    async def reversal(self, line: list[Stretch | Replacement]) -> Reversal | None:
        """None if the work has no change in this history of the database."""
        base, is_doubtful, has_late = None, False, False
        async with aclosing(self._changes(line)) as changes:
            async for change, is_past_work in changes:
                is_own, write = self._is_own(change), change.write
                has_late |= write.is_late and is_own is False
                if base is None and is_own is False:
                    if is_past_work:
                        break
                    continue
                base, is_doubtful = base or change.start - 1, is_doubtful or is_own is None
                if is_own is False:
                    who = _who(write) if change.is_writers else "another client"
                    return Reversal(self._name, base, f"{who} has changed it since")
        if has_late:
            self._draft.warnings.append(
                f"A program that this work started changed database {self._name} after its step had ended."
                " That stays, unless you add --include-late."
            )
        doubt = "pgfs cannot tell whether this work or another client made one of its commits"
        return Reversal(self._name, base, doubt if is_doubtful else None) if base else None

    def _is_own(self, change: Change) -> bool | None:
        """None if there is no telling."""
        write = change.write
        is_writer = write.is_chosen and (self._choice.includes_late or not write.is_late)
        if change.is_writers:
            return is_writer
        if during := [each for each in self._sessions if each.start <= change.at <= each.end]:
            return True if not any(each.is_shared for each in during) else None
        is_in_range = self._choice.after < write.version <= self._choice.until
        return None if is_writer or (write.actor == SERVER_ACTOR and is_in_range and not self._has_steps) else False

    async def _changes(self, line: list[Stretch | Replacement]) -> AsyncGenerator[tuple[Change, bool], None]:
        """From the first that may be the work's. With each, whether it is sure that no later one is the work's."""
        self._sessions = await self._connected_steps()
        choice, ends = self._choice, dict[int, tuple[int, int | None]]()
        lowest = choice.after if choice.actor or choice.pid else await self._first_of_steps()
        since = min((each.start for each in self._sessions), default=_FOREVER)
        until = max((each.end for each in self._sessions), default=0)
        if not self._has_steps and choice.after:
            since, until = 0, _FOREVER
        for index, part in enumerate(line):
            if isinstance(part, Replacement):
                ends |= {index: (part.write.version, part.write.version)} if part.write.is_chosen else {}
            elif part.last > lowest and (own := await self._writes(max(part.before, lowest), part.last, since)):
                ends[index] = own
        last_own = max(((index, last) for index, (_, last) in ends.items() if last), default=(0, 0))
        for index in range(first := min(ends, default=len(line)), len(line)):
            part = line[index]
            if isinstance(part, Replacement):
                yield Change(part.write, part.write.at, True, part.write.version), False
                continue
            before = ends[index][0] - 1 if index == first else part.before
            commits = Commits(self._database, self._workspace, self._name, before, part.last, choice)
            async with aclosing(commits.changes()) as changes:
                async for change in changes:
                    yield change, (index, change.write.version) > last_own and change.at > until

    async def _writes(self, before: int, last: int, since: int) -> tuple[int, int | None] | None:
        """Of the writes to the database's log: the first that is chosen or not before a time, and the last chosen."""
        row = await self._database.row(
            f"""
            select min(version) filter (where {IS_CHOSEN} or extract(epoch from at) * 1000000 >= $11),
                   max(version) filter (where {IS_CHOSEN})
            from pgfs_data.log_in($1, $2) o where kind = 'write' and path ^@ $10
            """,
            self._workspace, ((before + 1, last),), *self._choice.arguments, wal_of(self._name), since,
        ) if before < last else None  # fmt: skip
        return (row[0], row[1]) if row and row[0] else None

    async def _first_of_steps(self) -> int:
        """A version before all that the chosen steps did."""
        first = await self._database.value(
            "select min(o.version) - 1 from unnest($2::bigint[]) step,"
            " lateral (select version from pgfs_data.log_of_step_forwards($1, step) limit 1) o",
            self._workspace, list(self._choice.steps),
        )  # fmt: skip
        return min([first or _FOREVER, *(each.version for each in self._sessions)])

    async def _connected_steps(self) -> list[_Session]:
        rows = await self._database.fetch(
            """
            select coalesce(pgfs_data.version_at($1, s.branch, s.started_at, s.started_at), 0),
                   (extract(epoch from s.started_at) * 1000000)::bigint,
                   coalesce((extract(epoch from s.ended_at) * 1000000)::bigint, $5), marks.is_shared
            from pgfs_data.step s,
                 lateral (select bool_or(path = $3 || $4) as is_shared
                          from pgfs_data.step_read r, pgfs_data.split_reads(r.paths) path
                          where r.workspace = $1 and r.step = s.id and path in ($3, $3 || $4)) marks
            where s.workspace = $1 and s.id = any($2) and marks.is_shared is not null
              and s.branch in (select branch from pgfs_data.segment
                               where workspace = $1 and pgfs_data.first_version(number) <@ $6::int8multirange)
            """,
            self._workspace, self._draft.steps, databases.directory_of(self._name), SHARED_MARK, _FOREVER,
            self._view,
        )  # fmt: skip
        return [_Session(*row) for row in rows]


def _who(write: Write) -> str:
    actor = write.actor or "someone"
    if write.is_late:
        return f"a program that {actor} left running"
    return f"step {write.step} of {actor}" if write.step else actor
