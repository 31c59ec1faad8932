"""Groups changes into one atomic edit."""

import os
import threading
from typing import Any

import fsspec.transaction

from pgfs.api import shared_connections
from pgfs.api.connection import ServerConnection
from pgfs.api.edits.open_edits import OpenEdit
from pgfs.errors import UsageError
from pgfs.fsspec.os_errors import as_os_errors


class Changes:
    """One edit for each branch that is changed. Threads may share it."""

    def __init__(self, is_for_one_branch: bool = False) -> None:
        self._is_for_one_branch = is_for_one_branch
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._edits: dict[tuple[str, str], OpenEdit] = {}

    def edit(self, server: ServerConnection, workspace: str, branch: str) -> OpenEdit:
        if self._pid != os.getpid():
            raise UsageError("A forked process cannot join its parent's transaction.", "start it outside the block")
        with self._lock:
            if (workspace, branch) not in self._edits:
                found = shared_connections.branch_to_change(server, workspace, branch)
                if self._edits and self._is_for_one_branch:
                    (first,) = self._edits.values()
                    raise UsageError(
                        f"A transaction changes one branch, and this one has begun with {first.branch}.",
                        f"change {found.branch} after it",
                    )
                self._edits[workspace, branch] = OpenEdit(found)
            return self._edits[workspace, branch]

    def end(self, commit: bool) -> None:
        with self._lock, as_os_errors():
            edits, self._edits = self._edits.values(), {}
            try:
                for edit in edits if commit else ():
                    with shared_connections.turn(edit.branch):
                        edit.commit()
            finally:
                for edit in edits:
                    edit.discard()


class Transaction(fsspec.transaction.Transaction):
    """All writes, removals and moves until its end are one edit. Reads do not see them before that."""

    def __init__(self, fs: Any, **options: Any) -> None:
        super().__init__(fs, **options)
        self.changes = Changes(is_for_one_branch=True)

    def start(self) -> None:
        if self.fs._intrans:
            with as_os_errors():
                raise UsageError("A transaction is open on this filesystem already.", "end it first")
        super().start()

    def complete(self, commit: bool = True) -> None:
        is_whole = False
        try:
            while self.files:
                if not (file := self.files.pop()).closed:
                    file.close() if commit else file.discard()
            is_whole = commit
        finally:
            self.fs._intrans, self.fs._transaction = False, None
            self.changes.end(is_whole)
