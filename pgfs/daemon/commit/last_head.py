"""Remembers the last commit that a mount saw, so that the next mount at its path can tell if a failover lost it."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from pgfs.daemon.registry import Record
from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.store import local_files
from pgfs.store.log import operations
from pgfs.store.log.batches import missing_history
from pgfs.store.pg.database import Database
from pgfs.util.decoding import UNREADABLE


class _LastHead(msgspec.Struct, frozen=True):
    branch: Branch
    version: int
    at: datetime


def remember(record: Record, version: int, at: datetime) -> None:
    with suppress(OSError):  # a full disk must not prevent an unmount
        local_files.replace(_file(record), msgspec.json.encode(_LastHead(record.branch, version, at)))


async def warnings(database: Database, record: Record) -> list[str]:
    """Reports a lost commit, once. Call after mounting, since a replayed spool may have brought the commit back."""
    with suppress(OSError, PgfsError, *UNREADABLE):
        last = local_files.read_json(_file(record), _LastHead)
        is_lost = last.branch.key == record.branch.key and await operations.is_missing(
            database, record.branch.workspace_id, last.version, last.at
        )
        _file(record).unlink()
        if is_lost:
            return [f"{missing_history(last.version)} The mount shows what is left; keep the old primary's data."]
    return []


def _file(record: Record) -> Path:
    return record.directory / "head.json"
