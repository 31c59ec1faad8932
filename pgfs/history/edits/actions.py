"""Finds what an undo or a redo reverses. An *action* is a step, a rollback or an edit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pgfs.errors import PgfsError, UsageError
from pgfs.history import thinning
from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.journal import steps
from pgfs.model.branches import Branch
from pgfs.model.edits import Detail, RevertedWork, name_of_reversed
from pgfs.model.versions import View, includes, spell, tip_of
from pgfs.store.log import operations
from pgfs.store.pg.database import Database

Direction = Literal["undo", "redo"]

_EDITS = """
    select o.version, o.kind, o.actor, coalesce(o.replaced, o.version - 1), o.version + coalesce(o.span, 0),
           o.detail::text, null::bigint
    from pgfs_data.segment s,
         lateral (select version, kind, actor, span, detail, s.replaced
                  from pgfs_data.log_at($1, pgfs_data.first_version(s.number)) where s.replaced is not null
                  union all
                  select version, kind, actor, span, detail, null from pgfs_data.log_edits($1) e
                  where version > pgfs_data.first_version(s.number)
                    and version < pgfs_data.first_version(s.number + 1)
                    and not (kind = 'edit' and exists (  -- a program's writes are a part of their step
                        select from pgfs_data.step t where t.workspace = $1 and t.id = e.step and t.branch = $2))) o
    where s.workspace = $1 and s.branch = $2 and o.version <= $3
"""
_STEPS = """
    select o.version, 'step', s.actor, o.version, o.version, null, s.id
    from pgfs_data.step s,
         lateral (select version from pgfs_data.log_of_step_forwards($1, s.id)
                  where process is distinct from 'pgfs'  -- its edits are actions of their own
                    and version <@ (select pgfs_data.timeline($1, $2)) limit 1) o
    where s.workspace = $1 and s.branch = $2 and s.tool <> 'inverse' and o.version <= $3
"""


class ActionEntry(NamedTuple):
    """An action as it was first made, or an undo or a redo of it."""

    version: int
    kind: str
    actor: str | None
    before: int
    after: int


@dataclass(eq=False)
class UndoableAction:
    """An action, followed by each undo and redo of it, oldest first."""

    entries: list[ActionEntry]
    step: int | None = None
    taken: RevertedWork | None = None
    """For a revert, the work that it took back."""

    @property
    def kind(self) -> str:
        return self.entries[0].kind

    @property
    def latest(self) -> ActionEntry:
        return self.entries[-1]

    @property
    def name(self) -> str:
        return name_of_reversed(self.kind, self.step)

    @property
    def ref(self) -> str:
        return f"step:{self.step}" if self.step else spell(self.entries[0].after)


class Target(NamedTuple):
    """What an undo or a redo reverses."""

    direction: Direction
    action: UndoableAction
    entry: ActionEntry


class Actions:
    """The actions of one branch, as far back as gc has kept every operation."""

    def __init__(self, database: Database, branch: Branch, view: View, actions: list[UndoableAction]) -> None:
        self._database, self._branch, self._view, self._all = database, branch, view, actions

    @classmethod
    async def load(cls, database: Database, branch: Branch, view: View) -> Self:
        workspace = branch.workspace_id
        rows = await database.fetch(f"{_EDITS} union all {_STEPS} order by 1", workspace, branch.id, tip_of(view))
        line = await database.value("select pgfs_data.timeline($1, $2)", workspace, branch.id)
        thinned = await thinning.last_in(database, workspace, line) or 0
        actions: dict[int, UndoableAction] = {}  # by the version of each of their entries
        for version, kind, actor, before, after, text, step in (row for row in rows if row[0] > thinned + 1):
            entry, detail = ActionEntry(version, kind, actor, before, after), Detail.decode(text)
            if kind not in ("init", "undo", "redo"):  # undoing `pgfs init` would empty the project
                actions[version] = UndoableAction([entry], step, detail.taken)
            elif (
                action := _of_step(actions.values(), detail.step) if detail.step else actions.get(detail.reverses or 0)
            ):
                actions[version] = action
                action.entries.append(entry)
        return cls(database, branch, view, list(dict.fromkeys(actions.values())))

    def next_of(self, actor: str | None, direction: Direction) -> Target | None:
        """What the actor's undo or redo without a ref reverses. As in an editor, a new action leaves
        nothing to redo.
        """
        own = [action for action in self._all if action.latest.actor == actor]
        if direction == "undo":
            own = [action for action in own if action.latest.kind != "undo"]
        else:
            newest = self._newest(actor)
            own = [action for action in own if action.latest.kind == "undo" and action.latest.version > newest]
        action = max(own, key=lambda action: action.latest.version, default=None)
        return Target(direction, action, action.latest) if action else None

    async def named(self, ref: str, direction: Direction) -> Target:
        """What an undo or a redo with this ref reverses. Undoing an undo is a redo."""
        action, is_an_undo = await self._find(ref.strip(), direction)
        direction = "redo" if is_an_undo else direction
        for entry in reversed(action.entries):
            if (entry.kind == "undo") == (direction == "redo"):
                return Target(direction, action, entry)
            if includes(self._view, entry.version):  # else a rollback has taken it back
                break
        name = action.name.capitalize()
        if direction == "undo":
            raise PgfsError(f"{name} is undone already.", f"pgfs redo {action.ref} brings it back")
        raise PgfsError(f"{name} is not undone, so there is nothing to redo.", f"pgfs undo {action.ref} takes it back")

    async def newer_step(self, actor: str | None, than: Target | None) -> int | None:
        """The latest step of another actor that has written since this actor's last action, and is still in the tree.

        The actor's undone steps count as its last action. Its undone rollbacks and edits do not, since they may have
        hidden the other actor's step. Writes after a step has ended do not make the step newer.
        """
        database, workspace = self._database, self._branch.workspace_id
        within = await steps.family(database, workspace, [than.action.step]) if than and than.action.step else ()
        standing = [action for action in self._all if action.latest.kind != "undo"]
        reverts = [a.taken for a in standing if a.taken and includes(self._view, a.latest.version)]
        undone = [a.step for a in self._all if a.step and a.latest.kind == "undo"]
        gone = {*within, *await steps.family(database, workspace, undone)}
        own_steps = [a.entries[0].version for a in self._all if a.step and a.entries[0].actor == actor]
        others = {a.step: a.entries[0] for a in standing if a.step and a.entries[0].actor != actor}
        rows = await database.fetch(
            f"""
            select s.id from unnest($2::bigint[], $3::bigint[]) given(id, first)
            join pgfs_data.step s on s.workspace = $1 and s.id = given.id,
                 lateral (select version from pgfs_data.log_of_step_forwards($1, s.id) o
                          where o.version > $4 and {CHANGES_TREE}
                            and o.version <@ $5::int8multirange and o.process is distinct from 'pgfs'
                            and (o.version = given.first or o.at <= coalesce(s.ended_at, 'infinity'))
                          limit 1) o
            order by s.ended_at desc, s.id desc
            """,
            workspace, list(others), [entry.version for entry in others.values()],
            max([than.entry.version, *own_steps]) if than else 0, self._view,
        )  # fmt: skip
        for (step,) in rows:
            first = others[step]
            if step not in gone and not any(
                taken.names(step, first.actor) and taken.first <= first.version <= taken.last for taken in reverts
            ):
                return int(step)
        return None

    def _newest(self, actor: str | None) -> int:
        """The version of the actor's latest action, even if that is undone."""
        return max((action.entries[0].version for action in self._all if action.entries[0].actor == actor), default=0)

    async def _find(self, ref: str, direction: Direction) -> tuple[UndoableAction, bool]:
        """The action that the ref names, and whether the ref is that of an undo of it."""
        if match := re.fullmatch(r"step:([0-9]{1,18})", ref):
            number = int(match[1])
            (found,) = await steps.numbered(self._database, self._branch.workspace_id, [number])
            action = _of_step(self._all, number)
            action.entries[0] = action.entries[0]._replace(actor=found.actor)
            return action, False
        if not (match := re.fullmatch(r"v([0-9]{1,18})|([0-9]{11,18})", ref)):
            if ref.isdigit():
                hint = f"for a step, write pgfs {direction} step:{ref}"
            else:
                hint = "give step:N, or the version that a command printed; pgfs rollback goes to a savepoint or a time"
            raise UsageError(f'"{ref}" names no step, rollback or edit.', hint)
        version = int(match[1] or match[2])
        for action in self._all:
            for entry in action.entries:
                if entry.kind != "step" and entry.version <= version <= entry.after:
                    return action, entry.kind == "undo"
        step = await operations.step_of(self._database, self._branch.workspace_id, version)
        raise PgfsError(
            f"{spell(version)} is not a rollback or an edit that can be undone on {self._branch}.",
            f"it is a part of step {step}: pgfs {direction} step:{step}" if step else "pgfs log shows what happened",
        )


def _of_step(actions: Iterable[UndoableAction], step: int) -> UndoableAction:
    """The step's action. A step from another branch, or one that wrote nothing itself, gets one with version 0."""
    return next(
        (action for action in actions if action.step == step),
        UndoableAction([ActionEntry(0, "step", None, 0, 0)], step),
    )
