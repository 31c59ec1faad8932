"""Asks this machine's daemons for their health and metrics.

It never touches a mount or the database, so it cannot hang when they do.
"""

import os
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from pgfs import config
from pgfs.api import disk
from pgfs.daemon import mount_table, registry
from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import NotRunning, Unresponsive, ask_within
from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError
from pgfs.model import names, paths
from pgfs.model.measurements import Health, Measurements, MountHealth, State

T = TypeVar("T")
_Verdict = tuple[State, str | None, str | None]
"""A state, its cause and a hint."""

_AT_ONCE = 256
_REPLY_SECONDS = 1
_LOOK_SECONDS = 1  # a healthy mount polls its branch at least this often
_SYMLINKS = 40


def measurements(workspace: str | None, seconds: float) -> list[tuple[Record, Measurements | None]]:
    """Each mount with its measurements, or with None if its daemon is dead or stuck."""

    def measure(record: Record) -> tuple[Record, Measurements | None]:
        try:
            return record, ask_within(record, protocol.Measure(), Measurements, seconds)
        except PgfsError:
            return record, None

    return _of_each(measure, _expected(workspace))


def health(directory: str | None, workspace: str | None, seconds: float, most_lag: float) -> Health:
    """Checks the mount that the directory is in, or else all mounts. It takes at most about twice `seconds`."""

    deadline, reserves = time.monotonic() + seconds, list[int]()

    def examine(record: Record) -> MountHealth:
        found, reserve = _examine(record, seconds, most_lag), record.limits.reserve_mib
        reserves.append(reserve)
        if found.state == "ok" and record.writes:
            warning = disk.warning(deadline - time.monotonic(), reserve)
            if warning and warning.level == "full":
                return replace(found, state="full", cause=warning.cause, hint=warning.hint)
        return found

    if directory is None:
        found = _of_each(examine, _expected(workspace))
    else:
        path = _resolved(Path(directory).absolute())
        key = mounted.key if (mounted := mount_table.containing(path)) else None
        record = registry.read(key) if key else None
        found = [examine(record) if record else _unmounted(path, is_foreign=bool(key))]
    warning = disk.warning(deadline - time.monotonic(), max(reserves, default=None))
    return Health(bool(found) and all(mount.state == "ok" for mount in found), found, warning)


def _examine(record: Record, seconds: float, most_lag: float) -> MountHealth:
    rescue = None
    try:
        measured = ask_within(record, protocol.Measure(), Measurements, seconds)
        rescue = measured.backlog.rescue_branch
        answer: type[str | None] = str | None  # type: ignore[assignment]
        if problem := ask_within(record, protocol.Probe(seconds), answer, seconds + _REPLY_SECONDS):
            verdict: _Verdict = "unreachable", problem, "pgfs doctor; the mount carries on when the database is back"
        else:
            verdict = _judge(record, measured, most_lag)
    except PgfsError as error:
        state: State = (
            "dead" if isinstance(error, NotRunning) else "stuck" if isinstance(error, Unresponsive) else "failing"
        )
        verdict = state, error.cause, error.hint
        if state == "dead" and not (mount_table.at(record.path) or record.why_ended()):
            why = f"{record.spelled_path} is not mounted, as after a reboot or pgfs unmount --all."
            verdict = state, why, f"pgfs mount --all; or give up on it: pgfs unmount {shlex.quote(str(record.path))}"
    state, *said = verdict
    cause, hint = (text and paths.storable(text) for text in said)
    return MountHealth(record.spelled_path, record.branch.workspace, record.branch.name, state, cause, hint, rescue)


def _judge(record: Record, measured: Measurements, most_lag: float) -> _Verdict:
    """The verdict on a mount whose database answers."""
    backlog, share = measured.backlog, measured.share
    log, load = f"read {record.log}", "look for locks and load in pg_stat_activity"
    if backlog.problem:
        return "failing", backlog.problem, backlog.hint or log
    if share and share.rejoining:
        return "rejoining", f"Another writer took over {record.branch}, and this mount has not rejoined it yet.", log
    if backlog.seconds > most_lag:
        cause = f"The oldest of {backlog.operations:,} queued operations has waited for {backlog.seconds:.1f} seconds."
        return "stalled", cause, load
    if share and share.stale_seconds > most_lag + _LOOK_SECONDS:
        return (
            "behind",
            f"The mount has not caught up with {record.branch} for {share.stale_seconds:.1f} seconds.",
            load,
        )
    if share and share.waiting_seconds > most_lag:
        holder = share.holder or "another writer"
        cause = f"Writes have waited for {share.waiting_seconds:.1f} seconds for {holder} to release the branch."
        return "waiting", cause, "run pgfs health on the machine of that writer"
    return "ok", None, None


def _unmounted(path: Path, is_foreign: bool) -> MountHealth:
    spelled = paths.from_disk(path)
    if is_foreign:
        cause = f"{spelled} was not mounted from {paths.storable(str(config.home()))}."
        return MountHealth(
            spelled, None, None, "unmounted", cause, "ask as the user who mounted it, with its PGFS_HOME"
        )
    hint = shlex.join(["pgfs", "mount", spelled])
    return MountHealth(spelled, None, None, "unmounted", f"{spelled} is not in a pgfs mount.", hint)


def _expected(workspace: str | None) -> list[Record]:
    """The mounts that exist, and those that are missing although nobody has unmounted them. One for each path."""
    name, branch = names.split(workspace) if workspace else (None, None)
    keys, by_path = {mounted.key for mounted in mount_table.table()}, dict[str, Record]()
    for record in registry.records():
        is_asked_for = not workspace or (
            record.branch.workspace == name and ("/" not in workspace or record.branch.name == branch)
        )
        if is_asked_for and record.key in keys:
            by_path[record.spelled_path] = record
        elif is_asked_for and record.wanted and not record.private:
            by_path.setdefault(record.spelled_path, record)
    return list(by_path.values())


def _of_each(ask: Callable[[Record], T], records: list[Record]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(ask, records))


def _resolved(path: Path) -> Path:
    """Like realpath(), but it never accesses a pgfs mount, which might hang."""
    tops = {mounted.path for mounted in mount_table.table() if mounted.key}
    reached, parts, links = Path("/"), list(path.parts), 0
    while parts:
        reached = Path(os.path.normpath(reached / parts.pop(0)))
        if links < _SYMLINKS and tops.isdisjoint((reached, *reached.parents)) and os.path.islink(reached):
            reached, parts, links = reached.parent, [*reached.readlink().parts, *parts], links + 1
    return reached
