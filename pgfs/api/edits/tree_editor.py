"""Workspace.edit(), write(), mkdir(), remove() and rename(): a program changes a branch's files, mounted or not."""

import errno
import functools
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pgfs import processes
from pgfs.api import identity, read_checks, step_reads
from pgfs.api.edits import atomic_edit
from pgfs.api.edits.content_intake import ContentIntake, Data, is_small
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import ConflictError, PathError, UsageError, path_error
from pgfs.history.edits import file_calls
from pgfs.history.edits.draft import Draft, DraftEntry
from pgfs.history.trees import tree_reader
from pgfs.model import paths
from pgfs.model.changes import Edit
from pgfs.model.edits import programs_option
from pgfs.model.history import Entry
from pgfs.model.operations import Attributes
from pgfs.model.paths import PathLike
from pgfs.model.versions import advanced
from pgfs.store.content.file_content import FileContent
from pgfs.store.log import appender

if TYPE_CHECKING:
    from pgfs.history.unreadable import ReadCheck


class TreeEditor:
    """A branch's tree inside `with workspace.edit()`. It shows its own changes, which nobody else sees yet."""

    def __init__(self, workspace: WorkspaceHandle, resources: ExitStack, guess: appender.Base | None = None) -> None:
        """With a `guess` at the branch's state, it must be committed with _commit_guess()."""
        workspace.require_writable_place()
        self._workspace, self._call = workspace, workspace.connection.call
        database, branch = workspace.connection.database, workspace.branch
        self._record_read = step_reads.recorder(workspace.connection, branch)
        previous = left = None
        with suppress(IndexError):
            previous, left = workspace.last_edit.pop()
        base = guess or (None if workspace.daemon() else self._call(appender.base(database, branch)))
        if not (base and base.is_free):
            workspace.flush()
            base = self._call(appender.base(database, branch))
        self._base = base
        # An older handle may not know that its mount has steps, one of which may cover this thread.
        asking = workspace.for_branch(branch) if identity.steps_elsewhere(branch) else workspace
        # The program's own name, as in a mount's log: these are its writes, and not the work of a pgfs command.
        self._caller = replace(asking.caller(), process=_process_name())
        self._draft = Draft(database, branch, self._base.view, "edit", self._caller)
        self._is_open = True
        if previous and left and (left.view, left.purges) == (base.view, base.purges):
            self._draft.follow(previous)
        self._intake = ContentIntake(workspace, resources)
        self._umask = processes.umask()
        self._calls: list[atomic_edit.Build] = []
        """All that has been done, to do it again if the branch changes before the commit."""
        self.result: Edit | None = None
        """The report, once the block has ended."""

    def write(self, path: PathLike, data: Data, *, mode: int | None = None) -> None:
        """As Workspace.write()."""
        if mode is not None and not (isinstance(mode, int) and 0 <= mode <= 0o7777):
            raise UsageError(f"{mode!r} is not a file's mode.", "give permission bits, such as 0o755")
        place = self._place(path, is_file=True)
        draft = self._open()
        if not is_small(data):  # refuse before a long upload
            self._call(file_calls.writable(draft, place))
        content = self._intake.take(data)
        self._do(lambda draft: file_calls.write(draft, place, content, mode, self._umask))

    def mkdir(self, path: PathLike, *, exist_ok: bool = True) -> None:
        """As Workspace.mkdir()."""
        place = self._place(path)
        self._do(lambda draft: file_calls.mkdir(draft, place, exist_ok, self._umask))

    def remove(self, path: PathLike, *, recursive: bool = False, missing_ok: bool = False) -> None:
        """As Workspace.remove()."""
        place = self._place(path)
        self._do(lambda draft: file_calls.remove(draft, place, recursive, missing_ok))

    def rename(self, old: PathLike, new: PathLike) -> None:
        """As Workspace.rename()."""
        places = self._place(old), self._place(new)
        if check := self._read_check:
            path, entry = self._call(file_calls.existing(self._open(), places[0], follows=False))
            self._call(check.require_movable(paths.spelled(path), stat.S_ISDIR(entry.attributes.mode)))
        self._do(lambda draft: file_calls.rename(draft, *places, self._umask))

    def copy(self, source: PathLike, destination: PathLike, *, ref: str | None = None) -> None:
        """Writes one file's content to another path, without storing it again. `ref` names the source's tree."""
        place, own = self._place(destination, is_file=True), self._open()
        if ref is None:
            found = self._look(source)
        else:
            own = Draft(own.database, own.branch, self._workspace.history().view(ref), "edit", self._caller)
            found = self._call(file_calls.existing(own, self._place(source)))
        content = self._content(own, *found)
        umask = self._umask | ~found[1].attributes.mode & 0o777
        mode = stat.S_IMODE(found[1].attributes.mode) & ~umask & 0o777

        async def write(draft: Draft) -> None:
            is_new = (await file_calls.writable(draft, place)).entry is None
            await file_calls.write(draft, place, content, mode if is_new else None, self._umask)

        self._do(write)

    def read(self, path: PathLike) -> bytes:
        """The whole content of a file."""
        draft = self._open()
        content = self._content(draft, *self._look(path))
        stored = FileContent(draft.database, draft.branch.workspace_id)
        return self._call(stored.read([content], self._intake.chunks))[0]

    def exists(self, path: PathLike) -> bool:
        """Whether anything is at the path, even a symlink that leads nowhere."""
        place = self._place(path)

        async def is_there(draft: Draft) -> bool:
            try:
                return (await file_calls.resolve(draft, place, follows=False)).entry is not None
            except NotADirectoryError:
                return False

        answer = self._call(is_there(self._open()))

        async def confirm(draft: Draft) -> None:
            if await is_there(draft) != answer:
                raise _changed_meanwhile(place)

        self._calls.append(confirm)
        return answer

    def ls(self, path: PathLike = ".") -> list[Entry]:
        """The entries of a directory. For any other kind of file, that file's own entry."""
        draft = self._open()
        real, entry = self._call(file_calls.existing(draft, self._place(path)))
        found = self._call(draft.listing(real)) if stat.S_ISDIR(entry.attributes.mode) else {real: entry}
        return [tree_reader.entry(paths.spelled(at), found[at].attributes) for at in sorted(found)]

    @functools.cached_property
    def _read_check(self) -> "ReadCheck | None":
        return read_checks.of(self._workspace.connection, self._workspace.branch, lambda: self._caller)

    def _content(self, draft: Draft, path: bytes, entry: DraftEntry) -> file_calls.Content:
        content = self._call(file_calls.content_of(draft, path, entry))
        if check := self._read_check:
            self._call(check.require("read", {entry.inode: paths.spelled(path)}))
        self._record_read(paths.spelled(path))
        return content

    def _look(self, path: PathLike) -> tuple[bytes, DraftEntry]:
        """Finds a file to read, and makes the commit depend on its staying as it is."""
        place, own = self._place(path), self._open()
        found = self._call(file_calls.existing(own, place))

        def state(draft: Draft, entry: DraftEntry | None) -> tuple[int, Attributes] | bool | None:
            if entry is None or entry.inode in draft.bodies:
                return entry and True
            return entry.inode, replace(entry.attributes, nlink=0, ctime=0, ctime_ns=0, atime=0, atime_ns=0)

        seen = state(own, found[1])

        async def confirm(draft: Draft) -> None:
            if state(draft, (await file_calls.resolve(draft, place)).entry) != seen:
                raise _changed_meanwhile(place)

        self._calls.append(confirm)
        return found

    def _do(self, call: atomic_edit.Build) -> None:
        self._call(call(self._open()))
        self._calls.append(call)

    def _open(self) -> Draft:
        if not self._is_open:
            raise UsageError("This edit has ended.", "use the tree only inside its with block")
        return self._draft

    def _place(self, path: PathLike, is_file: bool = False) -> bytes:
        if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or not text:
            raise UsageError(f"{path!r} is not a path.", "give a str or a Path, such as src/app.py")
        if not self._workspace.location and posixpath.normpath(text.lstrip("/")).split("/")[0] == "..":
            raise UsageError(f"{text} is outside the tree.", "give a path from the tree's root")
        if is_file and text.endswith("/"):
            raise path_error(errno.EISDIR, f"{text} names a directory, and not a file.", "leave out the last slash")
        return paths.in_tree(self._workspace.path(text))

    def _commit(self, force: bool) -> None:
        async def build(draft: Draft) -> None:
            self._draft, draft.caller = draft, self._caller
            draft.chunks.update(self._intake.chunks)
            for call in self._calls:
                await call(draft)

        self._draft.chunks.update(self._intake.chunks)
        self.result = atomic_edit.apply(
            self._workspace, "edit", build, programs=programs_option(False, force),
            prepared=atomic_edit.Prepared(self._draft, self._base),
        )  # fmt: skip
        self._leave_for_next(self.result)

    def _commit_guess(self) -> Edit | None:
        """None if the branch is not as it was assumed to be. The commit itself checks that, which saves a query."""
        self._draft.chunks.update(self._intake.chunks)
        if made := atomic_edit.apply_if_free(self._workspace, self._draft, self._base):
            self._leave_for_next(made)
        return made

    def _leave_for_next(self, made: Edit) -> None:
        draft, base = self._draft, self._base
        draft.chunks.clear()
        if made.version:
            base = base._replace(view=advanced(draft.view, int(made.version)), head_at=draft.operations[-1].at)
        elif draft.view != base.view:
            return
        self._workspace.last_edit.append((draft, base))


@contextmanager
def edit(workspace: WorkspaceHandle, *, force: bool = False) -> Iterator[TreeEditor]:
    """Yields the tree, to change several files. All changes are made at once when the block ends, or none if it raises.

    If someone else has changed a file that the block has read, ConflictError is raised. So it is if a running program
    has a changed file open as a database, or locked, unless `force` is set.
    """
    with ExitStack() as resources:
        tree = TreeEditor(workspace, resources)
        try:
            yield tree
        finally:
            tree._is_open = False
        tree._commit(force)


def write(workspace: WorkspaceHandle, path: PathLike, data: Data, *, mode: int | None = None) -> Edit:
    """Creates or overwrites a file, and makes the missing directories above it.

    `data` is bytes, text to store as UTF-8, a file that is open in binary mode, or an iterable of bytes. An existing
    file keeps its hard links, its extended attributes and, without `mode`, its mode. Symlinks are followed.
    """
    left = next((base for _, base in workspace.last_edit.copy()), None)
    if left and left.is_free and not (left.has_rules or workspace.daemon()) and is_small(data):
        with suppress(PathError):  # the tree may have changed
            tree = TreeEditor(workspace, ExitStack(), guess=left)
            tree.write(path, data, mode=mode)
            if made := tree._commit_guess():
                return made
    with edit(workspace) as tree:
        tree.write(path, data, mode=mode)
    return _result(tree)


def mkdir(workspace: WorkspaceHandle, path: PathLike, *, exist_ok: bool = True) -> Edit:
    """Makes a directory, and the missing directories above it."""
    with edit(workspace) as tree:
        tree.mkdir(path, exist_ok=exist_ok)
    return _result(tree)


def remove(workspace: WorkspaceHandle, path: PathLike, *, recursive: bool = False, missing_ok: bool = False) -> Edit:
    """Removes a file, a symlink or an empty directory. With `recursive`, a directory and all that is in it."""
    with edit(workspace) as tree:
        tree.remove(path, recursive=recursive, missing_ok=missing_ok)
    return _result(tree)


def rename(workspace: WorkspaceHandle, old: PathLike, new: PathLike) -> Edit:
    """Moves a file or a directory, and makes the missing directories above `new`. It replaces as os.replace() does."""
    with edit(workspace) as tree:
        tree.rename(old, new)
    return _result(tree)


def _result(tree: TreeEditor) -> Edit:
    assert tree.result
    return tree.result


def _process_name() -> str:
    return paths.as_text((processes.read("self", "comm") or b"python").rstrip(b"\n"))


def _changed_meanwhile(path: bytes) -> ConflictError:
    return ConflictError(
        f"Someone has changed {paths.spelled(path)} since the edit read it, so nothing was changed.",
        "make the edit again",
    )
