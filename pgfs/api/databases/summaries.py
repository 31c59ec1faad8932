"""The changes of databases, for the report of a task, a step or a review. Each pair of versions is compared once.

The results stay in the disk cache, which a purge clears. They hold names and counts, but no definitions and no rows.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from pgfs.api.history import History
from pgfs.errors import DamageError, PgfsError
from pgfs.history.databases import writers
from pgfs.history.databases.timeline import DatabaseTimeline
from pgfs.history.journal import steps, tasks
from pgfs.model.database_changes import DatabaseDiff
from pgfs.model.versions import not_in_all, spell, tip_of
from pgfs.store.content import disk_cache, keyring
from pgfs.store.trees import Trees

if TYPE_CHECKING:
    from pgfs.api.attached.snapshots import Attached

_DIGEST_BYTES = 32
_PER_LISTING = 3

Allowance = Iterator[int] | None
"""It has an item for each further comparison that may be made. None sets no limit."""


def for_listing() -> Allowance:
    """A comparison starts two servers, so a long list of tasks would take minutes."""
    return iter(range(_PER_LISTING))


def of_task(history: History, task: int, allowance: Allowance = None) -> list[DatabaseDiff]:
    call, database, workspace = history.connection.call, history.connection.database, history.branch.workspace_id
    if not history.has_had_databases:
        return []
    from pgfs.api.attached import moments

    old, new = call(tasks.bounds(database, history.branch, task))
    found = between(history, old, new, call(tasks.family(database, workspace, task)), allowance)
    if not moments.attached_at(history, new):
        return found
    start, end = (moments.of_ref(history, f"task:{task}{caret}") for caret in ("^", ""))
    assert start
    assert end
    before, after = (moments.snapshots_at(history, each) for each in (start, end))
    return found + _of_snapshots(history, before, after, allowance)


def of_fork(history: History, base: int, tip: int) -> list[DatabaseDiff]:
    if not history.has_had_databases:
        return []
    from pgfs.api.attached.moments import attached_at

    return between(history, base, tip) + _of_snapshots(history, attached_at(history, base), attached_at(history, tip))


def of_step(history: History, step: int, old: int, new: int) -> list[DatabaseDiff]:
    connection = history.connection
    return between(
        history, old, new, connection.call(steps.family(connection.database, history.branch.workspace_id, [step]))
    )


def between(
    history: History, old: int, new: int, by_steps: Collection[int] | None = None, allowance: Allowance = None
) -> list[DatabaseDiff]:
    """It looks only at the databases that were changed, or with `by_steps` at those that these steps used."""
    if not history.has_had_databases:
        return []
    connection, workspace = history.connection, history.branch.workspace_id
    call, database = connection.call, connection.database
    views = [call(Trees(database, workspace).view(version)) for version in (new, old)]
    names = set(call(writers.among(database, workspace, not_in_all(views), by_steps)))
    used = None if by_steps is None else call(writers.visited(database, workspace, by_steps))
    if used is None or used - names:  # the server writes some commits itself
        line = call(DatabaseTimeline.load(database, workspace))
        unsure = [name for name in line.names if name not in names and (used is None or name in used)]
        names |= {name for name in unsure if call(line.differs(name, *views))}
    if names:  # attaching one, or detaching it, changes no row
        from pgfs.api.attached.moments import attached_at

        names -= {*attached_at(history, old), *attached_at(history, new)}
    found = (_summary(history, name, old, new, allowance) for name in sorted(names))
    return [each for each in found if not each.is_empty]


def _of_snapshots(
    history: History, old: Mapping[str, "Attached"], new: Mapping[str, "Attached"], allowance: Allowance = None
) -> list[DatabaseDiff]:
    """Nothing tells who has written to an attached database, so this counts everybody's changes."""
    found = (
        _summary(history, name, tip_of(before.view), tip_of(after.view), allowance)
        for name, after in new.items()
        if (before := old.get(name)) and before.manifest and after.manifest
        if before.manifest.digest != after.manifest.digest
    )
    return [each for each in found if not each.is_empty]


def _summary(history: History, name: str, old: int, new: int, allowance: Allowance) -> DatabaseDiff:
    from pgfs.api.databases import catalog, diff

    connection, nothing = history.connection, DatabaseDiff(name, str(old), str(new))
    try:
        for version in (old, new) if history.read_check else ():
            catalog.definitions(history, spell(version))  # refuses a caller who may not read the database
        cipher = connection.call(keyring.cipher(connection.database, history.branch.workspace_id))
        entry = None
        with contextlib.suppress(OSError, DamageError, msgspec.DecodeError):
            entry = (
                connection.call(disk_cache.directory(connection.database, history.branch)) / f"db-{name}-{old}-{new}"
            )
            stored = entry.read_bytes()
            return msgspec.json.decode(cipher.decode(stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]), type=DatabaseDiff)
        if allowance and next(allowance, None) is None:
            return replace(nothing, error="A list compares only a few tasks. Ask for this one by its number.")
        found = diff.between(history, name, old, new) or nothing
    except PgfsError as error:
        return replace(nothing, error=error.cause)
    bare = [each if each.change == "renamed" else replace(each, old=None, new=None) for each in found.schema]
    found = replace(found, schema=bare)
    if entry:
        digest = cipher.hash(content := msgspec.json.encode(found))
        with contextlib.suppress(OSError):
            disk_cache.add(entry, digest + cipher.encode(digest, content))
    return found
