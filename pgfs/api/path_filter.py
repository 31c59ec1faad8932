"""Chooses the paths that `diff`, `log` and `grep` look at: the given ones, less those that are excluded."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pgfs.api.connection import ServerConnection
from pgfs.errors import UsageError
from pgfs.history.generated.classifier import GeneratedPaths
from pgfs.history.search import path_operations
from pgfs.history.trees.diff import Comparison
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Difference
from pgfs.model.paths import PathLike
from pgfs.model.versions import View
from pgfs.policy.globs import Globs
from pgfs.store import workspaces
from pgfs.store.trees import Trees

T = TypeVar("T")

_EXCLUSION = re.compile(r":(?:[!^]|\(exclude\))(.+)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


class UnknownPathError(UsageError):
    pass


class PathFilter:
    """`given` may hold git's `:!PATH`. `ignored=False` leaves out `.git` and what git ignores."""

    def __init__(
        self,
        connection: ServerConnection,
        branch: Branch,
        tree_path: Callable[[PathLike], str],
        given: PathLike | Iterable[PathLike],
        exclude: str | Sequence[str] = (),
        ignored: bool = True,
    ) -> None:
        self._connection, self._branch, self._tree_path, self._ignored = connection, branch, tree_path, ignored
        self._generated: GeneratedPaths | None = None
        self.views: Sequence[View] = ()
        """The trees whose ignore rules count, newest first. By default the present one."""
        self.given: list[PathLike] = []
        """Without the exclusions."""
        self._tops: list[str] = []
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        for path in paths.each(given):
            if not (match := isinstance(path, str) and _EXCLUSION.fullmatch(path)):
                self.given.append(path)
            elif _WILDCARD.search(match[1]):
                patterns.append(match[1])
            else:
                self._tops.append(tree_path(match[1]))
        self._globs = Globs(patterns)
        self.keeps_all = ignored and not (patterns or self._tops)

    def kept(self, items: list[T], ends: Callable[[T], tuple[str, str | None, bool]]) -> list[T]:
        return items if self.keeps_all else self._connection.call(self.select(items, ends))

    async def select(self, items: list[T], ends: Callable[[T], tuple[str, str | None, bool]]) -> list[T]:
        """`ends` gives an item's path, its former path, and whether it is a directory. Either path can keep it."""
        if self.keeps_all:
            return items
        own = [[(each, is_directory) for each in (path, old) if each] for path, old, is_directory in map(ends, items)]
        left = {
            (path, is_directory)
            for path, is_directory in set().union(*own)
            if not (self._globs.matches(path, is_directory) or any(paths.contains(top, path) for top in self._tops))
        }
        if not self._ignored:
            wanted = {(paths.in_tree(path), is_directory): (path, is_directory) for path, is_directory in left}
            found = await (await self._classifier()).classify(wanted)
            left -= {end for (path, _), end in wanted.items() if path in found and found[path].reason != "temporary"}
        return [item for item, its in zip(items, own, strict=True) if not left.isdisjoint(its)]

    def of_comparison(self, comparison: Comparison, differences: list[Difference]) -> list[Difference]:
        self.views = [comparison.new, comparison.old]
        if comparison.part == "layer":  # the host's paths, of which neither history nor git knows
            self._ignored = True
        else:
            self.require_known([each.path for each in differences] if self.given else ())
        return self.kept(differences, lambda each: (each.path, each.old_path, each.kind == "directory"))

    def require_known(self, matched: Sequence[str] = ()) -> None:
        """Raises for a given path that has never existed. The `matched` paths are known to have."""
        for given in self.given:
            path = self._tree_path(given)
            if path == "/" or any(paths.contains(path, each) for each in matched):
                continue
            database, workspace = self._connection.database, self._branch.workspace_id
            if not self._connection.call(path_operations.has_existed(database, workspace, path, self.views)):
                is_pattern = _WILDCARD.search(path) or str(given).startswith(":")
                raise UnknownPathError(
                    f"Nothing has ever been at {path}, as far as history goes back.",
                    "name a file or a directory, not a pattern; --exclude GLOB leaves paths out"
                    if is_pattern
                    else "check the spelling; pgfs log --deleted lists what was removed",
                )

    async def _classifier(self) -> GeneratedPaths:
        if self._generated is None:
            database, branch = self._connection.database, self._branch
            trees = Trees(database, branch.workspace_id)
            views = self.views or [await trees.view((await workspaces.head(database, branch)).version)]
            self._generated = GeneratedPaths(database, branch.workspace_id, views)
        return self._generated
