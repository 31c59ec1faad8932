"""The results of `doctor`, which checks the machine, and of `check`, which checks a workspace's stored data."""

from datetime import datetime

import msgspec


class Finding(msgspec.Struct, frozen=True):
    """One line of `doctor`."""

    name: str
    ok: bool
    detail: str
    hint: str | None = None
    optional: bool = False
    """Only an optional feature needs this, so `doctor` passes without it."""


class Problem(msgspec.Struct, frozen=True):
    kind: str
    """tree, chunk, object or log."""
    detail: str


class Seal(msgspec.Struct, frozen=True):
    """The record that a purge changed history. It does not say what was removed."""

    id: int
    at: datetime
    actor: str | None


class Check(msgspec.Struct, frozen=True):
    ok: bool
    head: str
    """The branch's last version, and the hash that covers all history up to it."""
    operations: int
    batches: int
    chunks: int
    inodes: int
    problem_count: int
    problems: list[Problem]
    unverified: str | None = None
    """What it could not verify, and why."""
    purges: list[Seal] = []
