"""How each database got to its state in a tree, and whether two trees have the same state.

An edit that takes a database from another version continues that version's history. So after the revert of a step, the
step before it is again the last that changed the database.
"""

from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple, Self

from pgfs.history import thinning
from pgfs.history.clauses import IN_DATABASES
from pgfs.history.databases.commits import Commits, Write, wal_of
from pgfs.history.edits.work_choice import IS_CHOSEN, WorkChoice
from pgfs.model import databases
from pgfs.model.changes import Difference
from pgfs.model.databases import SERVER_ACTOR
from pgfs.model.edits import Detail
from pgfs.model.versions import View, advanced, first_version, from_on, includes, segment_of, view_within
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.util.ranges import Ranges

_NOBODY = WorkChoice()


class Replacement(NamedTuple):
    """An edit that made, removed or replaced a database."""

    write: Write
    last: int
    source: int | None
    """The version that it took the whole database from."""


class Stretch(NamedTuple):
    """Versions of one segment in which only the server wrote to a database."""

    first: int
    last: int

    @property
    def before(self) -> int:
        return max(self.first - 1, first_version(segment_of(self.first)))


class DatabaseTimeline:
    def __init__(self, database: Database, workspace: int, edits: dict[str, list[Replacement]]) -> None:
        self._database, self._workspace, self._edits = database, workspace, edits
        self._trees = Trees(database, workspace)

    @classmethod
    async def load(cls, database: Database, workspace: int, choice: WorkChoice = _NOBODY) -> Self:
        rows = await database.fetch(
            f"select version, (extract(epoch from at) * 1000000)::bigint, actor, step, {IS_CHOSEN}, span, detail::text"
            " from pgfs_data.log_edits($1) o where detail -> $2::text is not null order by version desc",
            workspace, "databases", *choice.arguments,
        )  # fmt: skip
        edits: dict[str, list[Replacement]] = {}
        for version, at, actor, step, is_chosen, span, detail in rows:
            write = Write(version, at, actor, step, is_chosen, False)
            for name, source in Detail.decode(detail).databases.items():
                edits.setdefault(name, []).append(Replacement(write, version + span, source))
        return cls(database, workspace, edits)

    @property
    def names(self) -> list[str]:
        """Of each database that any branch has ever had."""
        return sorted(self._edits)

    async def of(
        self, name: str, view: View, is_followed: Callable[[Replacement], bool] = lambda _: True
    ) -> list[Stretch | Replacement]:
        """Oldest first, from the database's creation on."""
        found: list[Stretch | Replacement] = []
        while edit := next((each for each in self._edits[name] if includes(view, each.write.version)), None):
            found += [Stretch(*each) for each in reversed(from_on(view, edit.last + 1))]
            if edit.source and is_followed(edit):
                view = await self._trees.view(edit.source)
            else:
                found.append(edit)
                view = view_within(view, edit.write.version - 1) or ()
        return found[::-1]

    async def beyond(self, name: str, view: View, other: View) -> list[Stretch | Replacement]:
        """The parts of the database's history in one tree that the other tree lacks."""
        own, others = await self.of(name, view), await self.of(name, other)
        shared = Ranges((part.first, part.last + 1) for part in others if isinstance(part, Stretch))
        found: list[Stretch | Replacement] = [p for p in own if isinstance(p, Replacement) and p not in others]
        for part in (part for part in own if isinstance(part, Stretch)):
            found += [Stretch(first, end - 1) for first, end in shared.gaps(part.first, part.last + 1)]
        return found

    async def is_ahead(self, name: str, view: View, other: View) -> bool:
        """Whether one tree has a change to the database that the other lacks. Housekeeping is no change."""
        for part in await self.beyond(name, view, other):
            if isinstance(part, Replacement) or await self._has_changes(name, part):
                return True
        return False

    async def differs(self, name: str, one: View, other: View) -> bool:
        return await self.is_ahead(name, one, other) or await self.is_ahead(name, other, one)

    async def _has_changes(self, name: str, stretch: Stretch) -> bool:
        if await thinning.last_in(self._database, self._workspace, (stretch,)):
            return True
        commits = Commits(self._database, self._workspace, name, stretch.before, stretch.last)
        async with aclosing(commits.changes()) as changes:
            return await anext(changes, None) is not None

    async def count_housekeeping(self, versions: View) -> int:
        """How many of these operations the servers made."""
        if not self._edits:
            return 0
        count: int = await self._database.value(
            "select coalesce(sum(operations), 0) from unnest($2::int8multirange) stretch,"
            " pgfs_data.runs($1, lower(stretch), upper(stretch) - 1, '{}') where actor = $3 and edit is null",
            self._workspace, versions, SERVER_ACTOR,
        )  # fmt: skip
        return count

    async def differing(self, one: View, other: View) -> list[str]:
        return [name for name in self.names if await self.differs(name, one, other)]


async def differences(database: Database, workspace: int, old: View, new: View) -> list[Difference]:
    """One for each database that clients or edits have made different in the two trees."""
    names = await (await DatabaseTimeline.load(database, workspace)).differing(old, new)
    if not (tops := [databases.directory_of(name).encode() for name in names]):
        return []
    before, after = [await Trees(database, workspace).find_all(view, tops) for view in (old, new)]
    return [
        Difference(
            top.decode(), "deleted" if top not in after else "modified" if top in before else "added", "database"
        )
        for top in tops
        if top in before or top in after
    ]


async def is_housekeeping(database: Database, workspace: int, old: int, new: int) -> bool:
    """Whether only the housekeeping of database servers leads from one version to the other."""
    if old >= new or segment_of(old) != segment_of(new):
        return old == new
    if await database.value(
        "select pgfs_data.last_thinned($1, $2) is not null"
        f" or exists (select from pgfs_data.log_in($1, $2) o where not {IN_DATABASES})",
        workspace, ((old + 1, new),),
    ):  # fmt: skip
        return False
    view = await Trees(database, workspace).view(new)
    return not await (await DatabaseTimeline.load(database, workspace)).differing(advanced(view, old), view)


async def other_client(
    database: Database, workspace: int, view: View, other: View, actor: str | None
) -> tuple[str, str] | None:
    """Someone but the actor who has committed what `view` has and `other` lacks, and the database's name."""
    timeline = await DatabaseTimeline.load(database, workspace)
    for name in timeline.names:
        for part in (part for part in await timeline.beyond(name, view, other) if isinstance(part, Stretch)):
            if first := await database.value(
                "select version from pgfs_data.log_forwards($1, $2, $3) where kind = 'write' and path ^@ $4"
                " and actor is distinct from $5 and actor is distinct from $6 limit 1",
                workspace, part.first, part.last, wal_of(name), actor, SERVER_ACTOR,
            ):  # fmt: skip
                async with aclosing(Commits(database, workspace, name, first - 1, part.last).changes()) as changes:
                    async for change in changes:
                        if change.write.actor not in (actor, SERVER_ACTOR):
                            return change.write.actor or "an unknown writer", name
    return None
