"""Who asks for a generated file of .pgfs, and what the policy and the files' modes allow that caller.

Modes matter for other users, with --allow-other. The kernel checks a file's mode, and those of the directories on the
way to it. A version and a step's patch are not reached through those directories, so the same checks are made here.
"""

import errno
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from pgfs import processes
from pgfs.model import acls, paths
from pgfs.model.limits import PAST_DIRECTORY
from pgfs.model.operations import ROOT, Attributes, Caller
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.state import MountState


class Asker(NamedTuple):
    caller: Caller
    uid: int


def is_other_user(credentials: Credentials) -> bool:
    return credentials.uid not in (0, os.geteuid())


class Access:
    def __init__(self, state: MountState, source: PastReader) -> None:
        self._state, self._source = state, source

    async def asker(self, credentials: Credentials, path: bytes) -> Asker:
        """It waits for a takeover, which must first restore the running steps and the policy."""
        state = self._state
        return Asker(await state.gate.perform(state.callers.identify, credentials, path), credentials.uid)

    def is_agent(self, asker: Asker) -> bool:
        return self._state.guard.policy.binds(asker.caller)

    def has_unreadable_paths(self, asker: Asker) -> bool:
        return bool(self._state.guard.unreadable) and self.is_agent(asker)

    async def require_policy_allows(self, credentials: Credentials, inode: int) -> None:
        await self._state.gate.perform(self._state.read_guard.admit_stored, credentials, inode)

    async def note_read(self, credentials: Credentials, inode: int, path: bytes) -> None:
        """Records that the caller's step has read this path in .pgfs."""
        reads, whole = self._state.reads, b"/%s/%s" % (PAST_DIRECTORY, path)
        if reads.is_on:
            reads.note(await self._state.gate.perform(reads.unnoted, credentials, inode, os.O_RDONLY, lambda _: whole))

    async def require_control(self, credentials: Credentials) -> None:
        """For commands and the journal. Whoever may replace any name in the root can change the whole tree anyway."""
        if is_other_user(credentials):
            root = await self._state.gate.perform(self._state.tree.attributes, ROOT)
            is_fenced = root.mode & stat.S_ISVTX and root.uid != credentials.uid
            if is_fenced or not _allows(root, credentials, os.R_OK | os.W_OK | os.X_OK):
                raise refusal(errno.EACCES)

    async def require_readable(self, credentials: Credentials, version: int, wanted: Iterable[bytes]) -> None:
        """Checks these paths and the directories above them, as far as they exist at that version."""
        if is_other_user(credentials):
            on_the_way = {above for path in wanted for above in paths.upwards(path)}
            for _, attributes in (await self._source.find_all(version, list(on_the_way))).values():
                if not _allows(attributes, credentials, os.X_OK if stat.S_ISDIR(attributes.mode) else os.R_OK):
                    raise refusal(errno.EACCES)


def _allows(attributes: Attributes, credentials: Credentials, rights: int) -> bool:
    return acls.allows(attributes, credentials.uid, {credentials.gid, *processes.groups(credentials.pid)}, rights)
