"""Holds what the writers of bench.faults were told against the log, and the log against the stored tree."""

import os
import stat

from bench.counting_worker import payload, was_refused
from bench.rig import Failure
from bench.stored import stored_tree

_LOG = """
    select o.version, o.kind, o.pid, coalesce(o.old_path, o.path) as subject, o.path, o.inode, o.size, s.base
    from pgfs_data.log o
    join pgfs_data.segment s on s.workspace = o.workspace and s.number = pgfs_data.segment_of(o.version)
    where o.workspace = $1 and o.version > $2 order by o.version
"""
_COUNTED = ("create", "write", "rename", "unlink")


class Ledger:
    def __init__(self, rig):
        self._rig = rig
        self.head = rig.head()
        self._files = self._stored_files()
        self._files_at = {self.head: dict(self._files)}

    def settle(self, calls_by_pid, commands, durable_before):
        """Accounts for one round, and returns how many acknowledged calls it lost.

        Only calls that ended after `durable_before` may be lost, and only with all that came after them.
        """
        log = self._rig.fetch(_LOG, self._rig.branch.workspace_id, self.head)
        calls, lost = _match(log, calls_by_pid)
        latest_start = 0
        for version, call in sorted(calls.items()):
            if call.ended < latest_start and not call.error:
                raise Failure(f"v{version} is logged after a call that began when it had ended: {call}")
            latest_start = max(latest_start, call.started)
        for call in lost:
            if call.ended < durable_before:
                raise Failure(f"an acknowledged call is lost: {call}")
            if call.ended < latest_start:
                raise Failure(f"the log is not a prefix: it has later calls than the lost {call}")
        self._require_commands_once(log, commands)
        self._replay(log, calls, commands.saved.values())
        if wrong := {path for path, _ in self._stored_files().items() ^ self._files.items()}:
            raise Failure(f"the stored tree is not what the log adds up to, at {sorted(wrong)}")
        return len(lost)

    def require_shown(self):
        for path, (_, content) in self._files.items():
            with open(f"{self._rig.path}{path}", "rb") as file:
                if file.read() != content:
                    raise Failure(f"the mount shows other bytes in {path} than the database has")
        shown = {f"/{top.name}/{name}" for top in self._rig.path.iterdir() for name in os.listdir(top)}
        if wrong := shown ^ self._files.keys():
            raise Failure(f"the mount and the database disagree on the names {sorted(wrong)}")

    def _require_commands_once(self, log, commands):
        logged = {row["version"] for row in log if row["kind"] == "rollback"}
        if not set(commands.rolled_back) <= logged or len(logged) > len(commands.rolled_back) + commands.failures:
            raise Failure(f"rollbacks returned {commands.rolled_back}, but the log has {sorted(logged)}")
        stored = self._rig.fetch(
            "select message, array_agg(version) from pgfs_data.savepoint where workspace = $1 group by message",
            self._rig.branch.workspace_id,
        )
        versions = dict(map(tuple, stored))
        for message in versions.keys() | commands.saved.keys():
            found = versions.get(message, [])
            if len(found) != 1 or found[0] != commands.saved.get(message, found[0]):
                raise Failure(f"savepoint {message} is stored at {found}")

    def _replay(self, log, calls, saved_versions):
        for row in log:
            if row["kind"] == "rollback":
                self._files = dict(self._files_at[row["base"]])
            elif row["kind"] == "create":
                self._files[row["path"]] = (row["inode"], b"")
            elif row["kind"] == "rename":
                self._files[row["path"]] = self._files.pop(row["subject"])
            elif row["kind"] == "unlink":
                del self._files[row["path"]]
            elif row["kind"] == "write":
                # A write that raced a rollback is logged, but goes to an inode that has no name.
                for path, (inode, content) in self._files.items():
                    if inode == row["inode"]:
                        self._files[path] = (inode, content + payload(*calls[row["version"]].data))
            self.head = row["version"]
            if self.head in saved_versions or row is log[-1]:
                self._files_at[self.head] = dict(self._files)

    def _stored_files(self):
        tree = stored_tree(self._rig)
        return {path: (inode, content) for path, (inode, a, content) in tree.items() if stat.S_ISREG(a.mode)}


def _match(log, calls_by_pid):
    """Each writer's part of the log must be the start of its calls. Returns the calls by version, and the lost."""
    calls, lost = {}, []
    counted = [row for row in log if row["kind"] in _COUNTED]
    for pid, made in calls_by_pid.items():
        possible = [call for call in made if call.kind in _COUNTED and not was_refused(call)]
        own = [row for row in counted if row["pid"] == pid]
        for row, call in zip(own, possible, strict=False):
            # A write is logged under the name that its file has by then, which a rollback may have changed.
            if row["kind"] != call.kind or (call.kind != "write" and row["subject"] != call.path):
                raise Failure(f"the log has {dict(row)} where its writer made {call}")
            calls[row["version"]] = call
        lost += [call for call in possible[len(own) :] if not call.error]
    if extra := [dict(row) for row in counted if row["version"] not in calls]:
        raise Failure(f"the log has operations that nobody made, or made only once: {extra}")
    return calls, lost
