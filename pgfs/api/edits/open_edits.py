"""An edit that is ended by a call, and not by a `with` block. Threads may write its files piece by piece."""

import errno
import stat
import threading
from contextlib import ExitStack, nullcontext
from typing import Literal

from pgfs.api import identity
from pgfs.api.edits.tree_editor import TreeEditor
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import path_error
from pgfs.history.edits import file_calls
from pgfs.history.edits.draft import Draft
from pgfs.history.edits.file_calls import Content
from pgfs.model import paths
from pgfs.model.blocks import BLOCK_SIZE
from pgfs.model.paths import PathLike
from pgfs.store.content.file_content import Buffer

Manner = Literal["overwrite", "append", "create"]

_UPLOAD_BYTES = 16 * BLOCK_SIZE


class OpenEdit(TreeEditor):
    def __init__(self, workspace: WorkspaceHandle) -> None:
        self._resources = ExitStack()
        steps = identity.steps_elsewhere(workspace.branch)
        with identity.as_caller(workspace.branch, steps[0]) if len(steps) == 1 else nullcontext():
            super().__init__(workspace, self._resources)
        self.branch = workspace.branch
        self.lock = threading.RLock()
        """Hold it around the calls that TreeEditor defines."""

    def commit(self) -> None:
        with self.lock, self._resources:
            self._open()
            self._is_open = False
            self._workspace.find_daemon()
            self._commit(force=False)

    def discard(self) -> None:
        with self.lock, self._resources:
            self._is_open = False

    def is_directory(self, path: PathLike) -> bool:
        """False for a symlink to one. It raises if nothing is at the path."""
        _, entry = self._call(file_calls.existing(self._open(), self._place(path), follows=False))
        return stat.S_ISDIR(entry.attributes.mode)

    def start_file(self, path: PathLike, manner: Manner) -> int:
        """Refuses early what put() would refuse. Returns the position at which the new content will begin."""
        with self.lock:
            return self._call(_kept(self._open(), self._place(path, is_file=True), manner)).size

    def take(self, data: Buffer, after: Content | None) -> Content:
        with self.lock:
            self._open()
            return self._intake.take(data, after)

    def put(self, path: PathLike, content: Content, manner: Manner) -> None:
        """The manner holds at the commit. So no append is lost, and only one of two creations succeeds."""
        place = self._place(path, is_file=True)

        async def write(draft: Draft) -> None:
            whole = file_calls.joined(await _kept(draft, place, manner), content)
            await file_calls.write(draft, place, whole, None, self._umask)

        with self.lock:
            self._do(write)


async def _kept(draft: Draft, path: bytes, manner: Manner) -> Content:
    """What stays of the file's present content."""
    if manner == "create" and (await file_calls.resolve(draft, path, follows=False)).entry:
        raise path_error(errno.EEXIST, f"{paths.spelled(path)} exists on {draft.branch}.", "use another path")
    real, entry = await file_calls.writable(draft, path)
    return await file_calls.content_of(draft, real, entry) if entry and manner == "append" else Content({}, 0)


class Upload:
    """One file of an OpenEdit. Its content is stored as it arrives, and finish() adds the file to the edit."""

    def __init__(self, edit: OpenEdit, path: PathLike, manner: Manner) -> None:
        self._edit, self._path, self._manner = edit, path, manner
        self.start = edit.start_file(path, manner)
        self._taken: Content | None = None
        self._waiting = bytearray()
        self._failure: BaseException | None = None

    def add(self, data: memoryview) -> None:
        while len(data) >= (room := _UPLOAD_BYTES - len(self._waiting)):
            self._waiting += data[:room]
            self._send()
            data = data[room:]
        self._waiting += data

    def finish(self) -> None:
        self._edit.put(self._path, self._send(), self._manner)

    def _send(self) -> Content:
        """After one failure all later calls fail too, so that no file is written with a gap."""
        if self._failure:
            raise self._failure
        waiting, self._waiting = self._waiting, bytearray()
        try:
            self._taken = self._edit.take(waiting, self._taken)
        except BaseException as error:
            self._failure = error
            raise
        return self._taken
