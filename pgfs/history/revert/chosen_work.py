"""Finds the operations that a revert takes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from pgfs.history import thinning
from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.work_choice import IS_CHOSEN, WorkChoice
from pgfs.model.edits import Detail, RevertedWork
from pgfs.model.versions import View, from_on, missing_from
from pgfs.store.pg.database import Database

_OF_STEPS = """
    unnest($3::bigint[]) chosen,
    lateral (select * from pgfs_data.log_of_step($1, chosen) where version <@ $2::int8multirange offset 0) o
"""


class MergeSpan(NamedTuple):
    """The versions of a merge, with the actors and steps whose work it brought in."""

    first: int
    last: int
    actors: set[str | None]
    steps: set[int | None]


@dataclass
class ChosenWork:
    """The range of the chosen operations within a view, and who made them."""

    choice: WorkChoice
    view: View
    first: int
    last: int
    actors: set[str | None]
    steps: set[int | None]
    reversals: list[tuple[int, int]] = field(default_factory=list)
    """The version ranges of earlier edits that count as chosen, such as a revert of a part of this work.

    Otherwise they would look like someone else's later changes, and conflict.
    """
    merges: list[int] = field(default_factory=list)
    """The first version of each merge that is reverted with the work."""
    is_taken_already: bool = False
    """An earlier revert took back all of the work, and has not been undone."""

    @classmethod
    async def find(
        cls, database: Database, workspace: int, view: View, choice: WorkChoice, merges: Sequence[MergeSpan] = ()
    ) -> Self | None:
        """None if no chosen operation changed the tree. The `merges` count as chosen."""
        adopted = await database.value(  # never revert `pgfs init`: that would empty the project
            "select max(version + span) from pgfs_data.log_edits($1) where kind = 'init'", workspace
        )
        versions = from_on(view, max(choice.after, adopted or 0) + 1)
        is_by_step = choice.actor is None and choice.pid is None
        among = _OF_STEPS if is_by_step else "pgfs_data.log_in($1, $2) o"
        row = await database.row(
            "select min(o.version), max(o.version), array_agg(distinct o.actor), array_agg(distinct o.step)"
            f" from {among} where {IS_CHOSEN} and {CHANGES_TREE}",
            workspace, versions, *choice.arguments,
        )  # fmt: skip
        assert row
        ends = [*filter(None, row[:2]), *(end for merge in merges for end in (merge.first, merge.last))]
        if not ends:
            return None
        actors, steps = set(row[2] or ()), set(row[3] or ())
        work = cls(
            choice,
            view,
            min(ends),
            max(ends),
            actors.union(*(m.actors for m in merges)),
            steps.union(*(m.steps for m in merges)),
        )
        await work._find_edits(database, workspace, {merge.first for merge in merges})
        return work

    @property
    def versions(self) -> View:
        return from_on(self.view, self.first)

    def taken(self, is_whole: bool) -> RevertedWork:
        """The record that the revert stores in the log."""
        steps = () if None in self.steps else tuple(sorted(step for step in self.steps if step))
        actor = next(iter(self.actors)) if len(self.actors) == 1 else None
        return RevertedWork(self.first, self.last, actor, steps, tuple(self.merges), is_whole, self.steps == {None})

    async def _find_edits(self, database: Database, workspace: int, merged: set[int]) -> None:
        rows = await database.fetch(
            f"select o.version, o.span, o.kind, o.detail::text, {IS_CHOSEN} from pgfs_data.log_edits($1) o"
            " where version <@ $2::int8multirange order by version",
            workspace, self.versions, *self.choice.arguments,
        )  # fmt: skip
        own, finishing = set(merged), set[int]()
        for version, span, kind, text, is_chosen in rows:
            detail = Detail.decode(text)
            if detail.reverses in finishing or (detail.taken and self._lies_within(detail.taken)):
                finishing.add(version)
                self.is_taken_already = not (detail.reverses in finishing and self.is_taken_already)
            if (
                is_chosen
                or not own.isdisjoint((version, detail.reverses))
                or (detail.taken and self.choice.covers(detail.taken))
            ):
                own.add(version)
                self.reversals += [(version, version + span)] * (not is_chosen)
                self.merges += [version] * (kind == "merge")

    def _lies_within(self, taken: RevertedWork) -> bool:
        """Whether that earlier revert covered all of this work."""
        is_named = self.steps <= set(taken.steps) if taken.steps else self.actors == {taken.actor} != {None}
        is_named &= self.steps == {None} or not taken.outside_steps
        return taken.is_whole and is_named and taken.first <= self.first and self.last <= taken.last


async def merges_of(draft: Draft, choice: WorkChoice) -> tuple[list[MergeSpan], list[tuple[int, str]]]:
    """The merges that brought in only chosen work, and the version and source branch of those that brought in more."""
    if choice.outside_steps:
        return [], []
    database, workspace = draft.database, draft.branch.workspace_id
    rows = await database.fetch(
        "select version, version + span, source, pgfs_data.branch_name_of($1, source) from pgfs_data.log_edits($1)"
        " where kind = 'merge' and version <@ $2::int8multirange and version > $3 and version <= $4",
        workspace, draft.view, choice.after, choice.until,
    )  # fmt: skip
    whole, mixed, anywhen = [], [], WorkChoice(choice.steps, choice.actor)
    for first, last, source, branch in rows:
        brought = missing_from(await draft.trees.view(source), draft.view)
        row = await database.row(
            f"select bool_or({IS_CHOSEN}), bool_and({IS_CHOSEN}),"
            " array_agg(distinct o.actor), array_agg(distinct o.step)"
            f" from pgfs_data.log_in($1, $2) o where {CHANGES_TREE} and o.path !~ '/\\.git/index(\\.lock)?$'",
            workspace, brought, *anywhen.arguments,
        )  # fmt: skip
        if row and row[1] and not await thinning.last_in(database, workspace, brought):
            whole.append(MergeSpan(first, last, set(row[2]), set(row[3])))
        elif row and row[0]:
            mixed.append((first, branch))
    return whole, mixed


async def rollbacks_in(database: Database, workspace: int, view: View, choice: WorkChoice) -> list[int]:
    """The head that each of the chosen rollbacks replaced."""
    rows = await database.fetch(
        "select s.replaced from pgfs_data.segment s, pgfs_data.log_at($1, pgfs_data.first_version(s.number)) o"
        f" where s.workspace = $1 and s.replaced is not null and o.version <@ $2::int8multirange and {IS_CHOSEN}"
        " order by o.version",
        workspace, view, *choice.arguments,
    )  # fmt: skip
    return [row[0] for row in rows]
