"""Enforces the policy on each write: protected paths, scopes, and the brake on bulk deletions. It never waits."""

import errno
import stat
import time
from collections import deque
from collections.abc import Callable

from pgfs.model import paths
from pgfs.model.operations import Caller, Operation
from pgfs.model.policy import BRAKE_GRACE_SECONDS, Policy
from pgfs.policy.bounds import Bounds
from pgfs.policy.globs import Globs
from pgfs.policy.unreadable import Unreadable
from pgfs.vfs.gate import refusal

_REMEMBERED_ACTORS = 1000


class _Deletions:
    def __init__(self, count: int) -> None:
        self.latest: deque[tuple[float, int]] = deque(maxlen=count)
        """The time and the version of each."""
        self.is_braked = False
        self.free_until = 0.0


class Guard:
    def __init__(self) -> None:
        self.on_refusal: Callable[[Caller, str, str], None] = lambda *_: None
        """Called with the refused operation, and the reason."""
        self.on_brake: Callable[[Caller, int], None] = lambda *_: None
        """Called at a bulk deletion, with the version before its first unlink."""
        self.paused: set[str | None] = set()
        self.obey(Policy())

    def obey(self, policy: Policy) -> None:
        self.policy, self.bounds, self._ignored = policy, Bounds(policy), Globs(policy.brake.ignore)
        self.unreadable = Unreadable(policy) if policy.unreadable else None
        self._deletions: dict[str | None, _Deletions] = {}
        self._note_change()

    def pause(self, actor: str | None) -> None:
        self.paused.add(actor)
        self._note_change()

    def release(self, actor: str | None) -> None:
        """Ends an actor's pause. Its deletions were approved, so the brake ignores it for a while."""
        self.paused.discard(actor)
        self._deletions[actor] = _Deletions(self.policy.brake.deletions)
        self._deletions[actor].free_until = time.monotonic() + BRAKE_GRACE_SECONDS
        self._note_change()

    def admit(self, operation: Operation) -> None:
        """Writes through a handle are not checked again: the check was made when it was opened."""
        if operation.kind not in ("write", "close", "flush"):
            is_directory, moves = stat.S_ISDIR(operation.attributes.mode), operation.old_path is not None
            for path in filter(None, (operation.old_path, operation.path)):
                self.admit_path(operation.caller, operation.kind, path, is_directory, moves)

    def admit_path(
        self, caller: Caller, kind: str, path: bytes, is_directory: bool = False, moves: bool = False
    ) -> None:
        if not self.policy.binds(caller):
            return
        if caller.actor in self.paused:
            raise refusal(errno.EPERM)
        if objection := self.bounds.objection(caller.actor, spelled := paths.as_text(path), is_directory, moves):
            self.on_refusal(caller, f"{kind} {spelled}", objection)
            raise refusal(errno.EACCES)

    def count_deletion(self, operation: Operation) -> None:
        brake, caller, now = self.policy.brake, operation.caller, time.monotonic()
        if not brake.deletions or (brake.ignore and self._ignored.matches(paths.as_text(operation.path))):
            return
        if not (deletions := self._deletions.get(caller.actor)):
            if len(self._deletions) >= _REMEMBERED_ACTORS:
                del self._deletions[next(iter(self._deletions))]
            deletions = self._deletions[caller.actor] = _Deletions(brake.deletions)
        latest = deletions.latest
        if deletions.is_braked and now - latest[-1][0] > brake.window:
            deletions.is_braked = False
        latest.append((now, operation.version))
        is_bulk = len(latest) == brake.deletions and now - latest[0][0] <= brake.window
        if is_bulk and not deletions.is_braked and now >= deletions.free_until:
            deletions.is_braked = True
            if brake.pause and self.policy.binds(caller):
                self.pause(caller.actor)
            self.on_brake(caller, latest[0][1] - 1)

    def _note_change(self) -> None:
        self.is_alert = bool(self.paused) or not self.bounds.is_empty
