"""Decides whether rules for paths apply to a file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pgfs.history.builds.outputs import BUILD_TOOLS
from pgfs.model import paths
from pgfs.model.ranges import Ranges
from pgfs.model.retention import OBJECT_FILES
from pgfs.policy.globs import Globs
from pgfs.store.database import Database, Row
from pgfs.upkeep.tracked import Tracked


class Rule(NamedTuple):
    glob: str
    kept: Ranges
    """The trees in which its files keep their content."""


class PathRules:
    def __init__(self, rules: Iterable[Rule], tracked: Tracked | None) -> None:
        """Without `tracked`, they apply to all that they match."""
        self._latest_first = [(Globs([rule.glob]), rule) for rule in rules][::-1]
        self._tracked = tracked
        self._moves: defaultdict[bytes, dict[bytes, int]] = defaultdict(dict)
        """From a directory's path to each that it was moved to, with the last version that did so."""

    async def load_moves(self, database: Database, workspace: int) -> None:
        for version, kind, *names in await database.fetch(
            "select version, kind, old_path, path from pgfs_data.operation"
            " where workspace = $1 and old_path is not null and mode >> 12 = 4 order by version",
            workspace,
        ):
            old, new = map(paths.in_tree, names)
            self._moves[old][new] = version
            if kind == "exchange":
                self._moves[new][old] = version

    def kept(self, changes: list[Row]) -> Ranges | None:
        """The most that a rule keeps, if each of the file's names has one. A temporary name does not count."""
        is_moved = len(changes) > 1 and changes[1]["old_path"] == changes[0]["path"]
        is_saved = is_moved and paths.looks_temporary(changes[0]["path"], changes[1]["path"])
        names = {paths.in_tree(change["path"]): change["version"] for change in reversed(changes[is_saved:])}
        found: dict[str, Ranges] = {}
        waiting = list(names)
        for path in waiting:  # it grows as it is read
            text = paths.as_text(path)
            rule = next((rule for globs, rule in self._latest_first if globs.matches(text)), None)
            if rule is None or self._is_spared(path, rule, changes):
                return None
            found[rule.glob] = rule.kept
            for above in paths.upwards(path):
                for new, version in self._moves.get(above, {}).items():
                    if version > names[path] and (moved := new + path[len(above) :]) not in names:
                        names[moved] = version
                        waiting.append(moved)
        if len(found) > 1:
            return Ranges(span for kept in found.values() for span in kept)
        return next(iter(found.values()), None)

    def _is_spared(self, path: bytes, rule: Rule, changes: list[Row]) -> bool:
        if self._tracked is None:
            return False
        return path in self._tracked or (rule.glob == OBJECT_FILES and not _is_compiled(changes))


def _is_compiled(changes: list[Row]) -> bool:
    """An object file that was copied here may have no source."""
    writers = [change["process"] or "" for change in changes if change["change"] in ("created", "modified")]
    return bool(writers) and all(re.match(BUILD_TOOLS, writer) for writer in writers)
