"""Tells which paths the chosen work changed between two trees, and which paths others changed."""

from typing import NamedTuple

from pgfs.history.clauses import CHANGES_TREE
from pgfs.history.edits.work_choice import IS_CHOSEN, WorkChoice
from pgfs.model import paths
from pgfs.model.versions import View
from pgfs.store.pg.database import Database


class Authorship(NamedTuple):
    own: set[bytes]
    others: set[bytes]
    own_moves: set[bytes]
    other_moves: set[bytes]
    """The old and new paths of renames. Each also stands for everything below it."""

    def is_own(self, path: str) -> bool:
        """True unless only others' operations explain the change. A write is logged under only one hard link."""
        raw = paths.in_tree(path)
        return raw in self.own or paths.is_within(raw, self.own_moves) or not self.is_others(path)

    def is_others(self, path: str) -> bool:
        raw = paths.in_tree(path)
        return raw in self.others or paths.is_within(raw, self.other_moves)


async def among(database: Database, workspace: int, versions: View, choice: WorkChoice) -> Authorship:
    rows = await database.fetch(
        f"select distinct touched, {IS_CHOSEN}, o.old_path is not null"
        f" from pgfs_data.log_in($1, $2) o, unnest(array[o.path, o.old_path]) touched"
        f" where {CHANGES_TREE} and o.span is null and touched is not null",
        workspace, versions, *choice.arguments,
    )  # fmt: skip
    found = Authorship(set(), set(), set(), set())
    for path, is_own, is_move in rows:
        (found.own if is_own else found.others).add(raw := paths.in_tree(path))
        if is_move:
            (found.own_moves if is_own else found.other_moves).add(raw)
    return found
