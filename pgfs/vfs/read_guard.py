"""Refuses an agent's reads of the files that the policy makes unreadable.

The check is at `open`. The kernel always asks for that, even if it has all of the file's pages.
"""

import errno
import stat
from collections.abc import Collection
from itertools import islice

from pgfs.history.unreadable import matched_paths
from pgfs.model import paths
from pgfs.model.operations import Caller, Operation
from pgfs.policy.unreadable import Unreadable, reason
from pgfs.vfs.callers import Callers, Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.guard import Guard
from pgfs.vfs.inode_table import InodeTable
from pgfs.vfs.loader import Loader
from pgfs.vfs.queue import Queue
from pgfs.vfs.tree_cache import TreeCache

_REMEMBERED_FILES, _SIBLINGS_PER_LOAD = 100_000, 500


class ReadGuard:
    """Each method does nothing under a policy without unreadable paths."""

    def __init__(
        self, guard: Guard, callers: Callers, known: InodeTable, tree: TreeCache, loader: Loader, queue: Queue
    ) -> None:
        self._guard, self._callers, self._known = guard, callers, known
        self._tree, self._loader, self._queue = tree, loader, queue
        self._rules: Unreadable | None = None
        self._matched: dict[int, Collection[str]] = {}
        """For each file that has been looked into, the unreadable paths that it has had."""
        self._changed_at = 0
        """The last version that may have given a file such a path."""

    def admit(self, credentials: Credentials, inode: int) -> None:
        """Before a file of the present tree is opened for reading."""
        if (rules := self._guard.unreadable) and (agent := self._agent(credentials, raw := self._known.path(inode))):
            path, directory = paths.as_text(raw), self._known.place(inode)[0]
            matched = [path] if rules.matches(path) else self._former_paths(rules, inode, directory)
            self._require_reader(credentials, agent, "read", path, matched)

    def admit_stored(self, credentials: Credentials, inode: int) -> None:
        """Before a file of any past tree is opened."""
        if (rules := self._guard.unreadable) and (agent := self._agent(credentials, b"")):
            matched = self._former_paths(rules, inode, None)
            self._require_reader(credentials, agent, "read a past version of", min(matched, default=""), matched)

    def admit_creation(self, credentials: Credentials, raw: bytes) -> None:
        """Before a file is created open for reading. That descriptor would show what a person writes later."""
        rules, path = self._guard.unreadable, paths.as_text(raw)
        if rules and rules.matches(path) and (agent := self._agent(credentials, raw)):
            self._require_reader(credentials, agent, "read", path, [path])

    def admit_new_name(self, credentials: Credentials, kind: str, raw: bytes, is_directory: bool) -> None:
        """Before a rename or a link. The file would stay unreadable, but its new name would not show that."""
        rules, path = self._guard.unreadable, paths.as_text(raw)
        objection = rules.objection_to_moving(path, is_directory) if rules else None
        if objection and (agent := self._agent(credentials, raw)):
            self._require_reader(credentials, agent, kind, path, [path], objection)

    def note(self, operation: Operation) -> None:
        """After an operation that adds or moves a name."""
        if not (rules := self._guard.unreadable):
            return
        path, is_directory = paths.as_text(operation.path), stat.S_ISDIR(operation.attributes.mode)
        if operation.old_path and (is_directory or operation.kind == "exchange"):
            if rules.shape(path) != rules.shape(paths.as_text(operation.old_path)):
                self.forget()
        elif rules.matches(path):
            self._matched.pop(operation.inode, None)
            self._changed_at = operation.version
        elif operation.kind == "create" and len(self._matched) < _REMEMBERED_FILES:
            self._matched[operation.inode] = ()

    def forget(self) -> None:
        self._matched, self._changed_at = {}, self._queue.head

    def _agent(self, credentials: Credentials, path: bytes) -> Caller | None:
        caller = self._callers.identify(credentials, path)
        return caller if self._guard.policy.binds(caller) else None

    def _former_paths(self, rules: Unreadable, inode: int, directory: int | None) -> Collection[str]:
        if rules is not self._rules:
            self._rules = rules
            self.forget()
        if inode in self._matched:
            return self._matched[inode]
        if len(self._matched) >= _REMEMBERED_FILES:
            self._matched = {}
        cache, siblings = self._matched, (directory and self._tree.cached_listing(directory)) or {}
        wanted = {inode, *islice((each for each in siblings.values() if each not in cache), _SIBLINGS_PER_LOAD)}
        changed_at = self._changed_at

        def keep(found: dict[int, set[str]], _: int) -> None:
            if self._changed_at == changed_at:
                cache.update({each: found.get(each, ()) for each in wanted})

        is_uncommitted = self._queue.progress.committed < changed_at
        raise self._loader.miss(
            ("unreadable", inode), lambda trees, _: matched_paths(trees, rules, wanted), keep, is_uncommitted
        )

    def _require_reader(
        self, credentials: Credentials, caller: Caller, action: str, path: str, matched: Collection[str],
        objection: str | None = None,
    ) -> None:  # fmt: skip
        if not (matched and (rules := self._guard.unreadable)):
            return
        commands = self._callers.commands(credentials, self._guard.policy.binds) if rules.has_readers else []
        if not all(rules.lets_through(commands, each) for each in matched):
            self._guard.on_refusal(caller, f"{action} {path}", objection or reason(path, matched))
            raise refusal(errno.EACCES)
