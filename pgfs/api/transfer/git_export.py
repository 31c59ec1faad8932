"""Exports a tree as a branch of this tree's git repository."""

import os
import stat
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.mounts import private_mounts
from pgfs.errors import PgfsError
from pgfs.model import paths
from pgfs.model.paths import PathLike
from pgfs.model.transfers import GitBranch
from pgfs.store.trees import Trees
from pgfs.transfer import git_branch


def export_git_branch(
    workspace: WorkspaceHandle, ref: str, name: str, path: PathLike = ".", *, message: str | None = None
) -> GitBranch:
    """Makes the git branch `name` from the commits at a ref, and one more for what was not committed there.

    The repository is the one that holds `path`. Its files, its index and its other branches stay as they are.
    """
    workspace.require_writable()
    connection, branch, root = workspace.connection, workspace.branch, workspace.root()
    history = workspace.history()
    version, within = history.version(ref), paths.in_tree(workspace.path(path))
    with (
        connection.pinning(branch.workspace_id, version),
        nullcontext(Path(root)) if root else private_mounts.borrowed(connection, branch, ()) as here,
        # Unlike .pgfs, a mount shows the inode numbers that git's index has, so git reads only the changed files.
        private_mounts.borrowed(connection, branch, (), at=version) as there,
    ):
        tops = (os.fsdecode(above[1:]) for above in paths.upwards(within))
        if (top := next((top for top in tops if (here / top / ".git").exists()), None)) is None:
            raise PgfsError(f"{paths.spelled(within)} is in no git repository.", "run this inside one, or git init")
        if not (there / top / ".git").exists():
            raise PgfsError(f"There is no {os.path.join(top, '.git')} in {ref}.", "export it to a directory instead")
        admit = partial(_require_readable, history, version, top)
        made = git_branch.make(there / top, here / top, name, message or f"Add the uncommitted work of {ref}", admit)
    workspace.flush()
    return GitBranch(name, made.commit, made.is_new, "/" + paths.from_disk(top), str(version), made.warnings)


def _require_readable(history: History, version: int, top: str, names: list[str]) -> None:
    if check := history.read_check:
        call, trees = history.connection.call, Trees(history.connection.database, history.branch.workspace_id)
        wanted = [os.fsencode(os.path.join("/", top, name)) for name in names]
        found = call(trees.find_all(call(trees.view(version)), wanted))
        files = {inode: paths.spelled(path) for path, (inode, a) in found.items() if stat.S_ISREG(a.mode)}
        call(check.require("commit", files))
