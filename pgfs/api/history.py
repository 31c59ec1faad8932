"""History, which the services that only read take."""

import copy
import functools
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from pgfs.api import discovery, identity, read_checks, step_reads
from pgfs.api.arguments import spelled_task
from pgfs.api.connection import ServerConnection
from pgfs.api.path_filter import PathFilter
from pgfs.api.stored_file import StoredFile
from pgfs.daemon import registry
from pgfs.daemon.control import protocol
from pgfs.errors import LockedError, PgfsError, UsageError
from pgfs.history import check, refs, savepoints
from pgfs.history.databases.writers import are_possible
from pgfs.history.edits import removals, rollback
from pgfs.history.trees import tree_reader
from pgfs.history.trees.diff import Comparison
from pgfs.model.blocks import Block
from pgfs.model.branches import Branch
from pgfs.model.changes import Difference, Rollback
from pgfs.model.checks import Check
from pgfs.model.git.patches import Patch
from pgfs.model.history import Entry
from pgfs.model.operations import Attributes, Caller
from pgfs.model.paths import PathLike, each
from pgfs.model.progress import Show, unseen
from pgfs.model.refs import Ref
from pgfs.model.savepoints import Savepoint
from pgfs.model.versions import View
from pgfs.store import workspaces
from pgfs.store.log import writers
from pgfs.store.trees import Trees

if TYPE_CHECKING:
    from pgfs.history.unreadable import ReadCheck

_SMALL_FILE_BYTES = 64 << 10


def catch_up(
    connection: ServerConnection, workspace: int | None = None, seconds: float | None = None, only: Branch | None = None
) -> None:
    """Commits the writes that this machine has queued, in running mounts and in the spools of dead ones.

    With `seconds`, it waits only that long for each mount. With `only`, it leaves out all other branches.
    """
    database = connection.database
    # A workspace may have thousands of branches, and few of them are written here.
    keys = {record.branch.key for record in registry.records() if record.writes} | writers.with_queues()
    if not (keys := keys & {only.key} if only else keys):
        return
    ids = [int(key.rpartition("-")[2]) for key in keys]
    branches = {b.key: b for b in connection.call(workspaces.branches(database, workspace, ids)) if b.key in keys}
    for daemon in discovery.daemons(lambda record: record.writes and record.branch.key in branches):
        daemon.ask_if_running(protocol.Drain(seconds=seconds), type(None))
    for branch in branches.values():
        try:
            connection.call(writers.recover(database, branch))
        except LockedError:
            if workspace is not None:  # one workspace's missing key must not block all the others
                raise


class History:
    """Reads a branch's history. It sees everything that this machine had written when the object was created."""

    def __init__(
        self,
        connection: ServerConnection,
        branch: Branch,
        tree_path: Callable[[PathLike], str],
        caller: Callable[[], Caller] = identity.caller,
        only_now: bool = False,
    ) -> None:
        """With `only_now`, the caller reads no ref but "now", and so need not wait for the mounts of other branches."""
        self._caller = caller
        self.connection = connection
        self._call = connection.call
        self._database = connection.database
        self.branch = branch
        self.tree_path = tree_path
        self._trees = Trees(self._database, branch.workspace_id, lists_layer=False)
        catch_up(connection, branch.workspace_id, only=branch if only_now else None)

    @functools.cached_property
    def read_check(self) -> "ReadCheck | None":
        """None if the caller may read every file. Whatever gives out content must ask it first."""
        return read_checks.of(self.connection, self.branch, self._caller)

    @functools.cached_property
    def has_had_databases(self) -> bool:
        return self._call(are_possible(self._database, self.branch.workspace_id))

    def from_root(self) -> "History":
        """The same history, for paths that begin at the tree's root."""
        rooted = copy.copy(self)
        rooted.tree_path = discovery.tree_path
        return rooted

    def version(self, ref: str) -> int:
        return self._call(refs.resolve(self._database, self.branch, Ref.here(ref)))

    def savepoints(self) -> list[Savepoint]:
        """The savepoints that this branch can name, oldest first."""
        return self._call(savepoints.of(self._database, self.branch))

    def diff(
        self,
        old: str | None = None,
        new: str = "now",
        paths: PathLike | Sequence[PathLike] = (),
        *,
        renames: bool = True,
        sandbox: bool = False,
        task: int | str | None = None,
        exclude: str | Sequence[str] = (),
        ignored: bool = True,
    ) -> list[Difference]:
        """The paths that differ between two trees. `old` defaults to the savepoint that a rollback would return to.

        With `sandbox`, it compares the sandbox's layer instead of the tree. With `task` in place of the refs, it lists
        that task's own changes, without what others wrote meanwhile.

        `exclude` leaves out what matches these globs, and `ignored=False` leaves out `.git` and what git ignores.
        A path that has never existed is an error.
        """
        chosen = self.path_filter(paths, exclude, ignored)
        comparison = self.compare(old, new, chosen.given, renames, sandbox, task)
        return chosen.of_comparison(comparison, self._call(comparison.differences()))

    def patches(
        self,
        old: str | None = None,
        new: str = "now",
        paths: PathLike | Sequence[PathLike] = (),
        *,
        renames: bool = True,
        sandbox: bool = False,
        task: int | str | None = None,
        exclude: str | Sequence[str] = (),
        ignored: bool = True,
    ) -> Iterator[Patch]:
        """A patch for each path that diff() lists. Together, their `lines()` are a patch for `git apply`."""
        chosen = self.path_filter(paths, exclude, ignored)
        comparison = self.compare(old, new, chosen.given, renames, sandbox, task)
        found = {change.difference: change for change in self._call(comparison.changes())}
        wanted = [found[each] for each in chosen.of_comparison(comparison, list(found))]
        return self.connection.iterate_pages(comparison.patches(self.connection.iterate, wanted))

    def path_filter(
        self, paths: PathLike | Sequence[PathLike], exclude: str | Sequence[str] = (), ignored: bool = True
    ) -> PathFilter:
        return PathFilter(self.connection, self.branch, self.tree_path, paths, exclude, ignored)

    def ls(self, ref: str, path: PathLike = ".") -> list[Entry]:
        """The entries of a directory at `ref`. For any other kind of file, that file's own entry."""
        return self._call(tree_reader.entries(self._trees, self.view(ref), self.tree_path(path), ref))

    def open(self, ref: str, path: PathLike, reads_all: bool = False) -> StoredFile:
        """Opens whatever is at the path, for reading. With `reads_all`, a small file's content comes at once."""
        spelled, most = self.tree_path(path), _SMALL_FILE_BYTES * reads_all
        if not (found := self._call(refs.open_path(self._database, self.branch, Ref.here(ref), spelled, most))):
            raise tree_reader.absent(spelled, ref)
        view, inode, attributes, content, has_policy = found
        if not has_policy:
            return StoredFile(self.connection, self._trees, view, inode, attributes, spelled, content)
        return self.open_inode(view, inode, attributes, spelled, content)

    def open_inode(
        self, view: View, inode: int, attributes: Attributes, spelled: str, content: Block | None = None
    ) -> StoredFile:
        """If the workspace has a policy, all reads of one file pass through here, which applies it."""
        if stat.S_ISREG(attributes.mode) and self.read_check:
            self._call(self.read_check.require("read", {inode: spelled}))
        return StoredFile(self.connection, self._trees, view, inode, attributes, spelled, content)

    def cat(self, ref: str, path: PathLike) -> Iterator[bytes]:
        """The content of a file at `ref`, in pieces. For a symlink, its target."""
        record = step_reads.recorder(self.connection, self.branch)
        file = self.open(ref, path, reads_all=True)
        if file.entry.kind not in ("file", "symlink"):
            raise PgfsError(f"{file.entry.path} is a {file.entry.kind} in {ref}.", "pgfs ls REF PATH describes it")
        record(file.entry.path)
        return file.stream()

    def preview_rollback(self, ref: str | None) -> Rollback:
        head = self._call(workspaces.head(self._database, self.branch)).version
        plan = self._call(rollback.plan(self._database, self.branch, head, None if ref is None else Ref.here(ref)))
        doomed = self._call(removals.for_tree(self._database, self.branch, plan.new, plan.old))
        plan = msgspec.structs.replace(plan, removals=doomed)
        workspace = self.branch.workspace_id
        changes = self._call(removals.changes(self._database, workspace, plan.old, plan.new, plan.removals))
        effects = self._call(rollback.lasting_effects(self._database, self.branch, plan))
        return msgspec.structs.replace(plan.report(None, effects), changes=changes, dry_run=True)

    def check(self, head: str | None = None, *, progress: Show = unseen) -> Check:
        """Verifies the whole workspace. Given the `head` of an earlier check, also verifies that history still contains
        it.
        """
        return self._call(check.check(self._database, self.branch, head, progress))

    def view(self, ref: str) -> View:
        return self._call(self._trees.view(self.version(ref)))

    def compare(
        self,
        old: str | None,
        new: str,
        paths: PathLike | Sequence[PathLike],
        renames: bool,
        sandbox: bool,
        task: int | str | None = None,
        step: int | None = None,
    ) -> Comparison:
        if task is not None or step is not None:
            if (old, new) != (None, "now") or None not in (task, step):
                what = "step" if task is None else "task"
                raise UsageError(f"A {what}'s changes cannot be combined with refs.", f"give either refs or --{what}")
            return self._own_changes(task, step, paths, renames, sandbox)
        _, version = self._call(rollback.target(self._database, self.branch, None if old is None else Ref.here(old)))
        old_view, spelled = (
            self._call(self._trees.view(version)),
            [(discovery.tree_path if sandbox else self.tree_path)(path) for path in each(paths)],
        )
        return Comparison(
            self._database,
            self.branch.workspace_id,
            old_view,
            self.view(new),
            spelled,
            renames,
            "layer" if sandbox else "tree",
            self.read_check,
        )

    def _own_changes(
        self, task: int | str | None, step: int | None, paths: PathLike | Sequence[PathLike], renames: bool,
        sandbox: bool,
    ) -> Comparison:  # fmt: skip
        from pgfs.history.journal import steps, tasks
        from pgfs.history.revert.own_changes import OwnChanges

        database, workspace = self._database, self.branch.workspace_id
        if task is not None:
            number = self._call(tasks.find(database, self.branch, spelled_task(task)))
            bounds = self._call(tasks.bounds(database, self.branch, number))
            family = self._call(tasks.family(database, workspace, number))
        else:
            bounds = self.version(f"step:{step}^"), self.version(f"step:{step}")
            family = self._call(steps.family(database, workspace, [step or 0]))
        old, new = (self._call(self._trees.view(version)) for version in bounds)
        within = [(discovery.tree_path if sandbox else self.tree_path)(path) for path in each(paths)]
        return OwnChanges(
            database, workspace, old, new, within, renames, "layer" if sandbox else "tree", self.read_check, family
        )
