"""Each branch has a lease, and only its holder may commit. Other writers wait in line for it.

Each member of a branch polls for changes: LISTEN does not work through a pooler, and NOTIFY would make all commits wait
for each other.
"""

import asyncio
import time
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from pgfs.errors import PgfsError
from pgfs.model.branches import Branch
from pgfs.model.mounts import Member
from pgfs.store.pg.database import Connection, Database
from pgfs.store.workspaces import Head

SECONDS = 5
"""A member without a heartbeat for this long counts as dead. pgfs_data.is_alive has the same number."""
BEAT_SECONDS, _BEAT_SECONDS_IN_LINE = 1, 0.3
# After an outage every member looks dead, so one that wants the lease first gives the holder time to come back.
_GRACE_SECONDS, _GRACE_SECONDS_AFTER_OUTAGE = 2, 10
REMEMBERED = timedelta(hours=1)
"""How long gc still respects a silent member that does not hold the lease."""
RESCUE_WINDOW = timedelta(days=30)


class GoneError(PgfsError):
    """The database has no row for the branch."""


class LeaseState(NamedTuple):
    """A branch, as one of its members sees it."""

    head: int
    head_at: datetime
    epoch: int
    holder: UUID | None
    holder_place: str | None
    is_holder_alive: bool
    is_shared: bool
    """Another live member may write to the branch."""
    has_company: bool
    is_wanted: bool
    """Another member is waiting for the lease."""
    is_next: bool
    """No other member has waited longer."""
    is_deleted: bool
    has_history: bool
    """The version that the member asked about is stored."""
    last_purge: int
    policy: int
    holder_seen_at: datetime | None = None


class Membership:
    """A mount's or a command's row in `member`: its heartbeat, and its place in the line for the lease."""

    def __init__(
        self, database: Database, branch: Branch, id: UUID, place: str, mount: str | None, writes: bool
    ) -> None:
        self.database, self.id = database, id
        self._branch, self._place, self._mount, self._writes = branch, place, mount, writes
        self._key = (branch.workspace_id, branch.id, id)
        self.settled: int | None = None
        """Tells a gc on another machine that no file deleted up to this version is still open."""
        self.beat_at = 0.0
        """When the last successful heartbeat was sent."""
        self._is_in_line = False
        self._lock = asyncio.Lock()
        self._grace_until: float | None = None
        self._has_failed = False
        self._holder_seen_at: datetime | None = None

    async def join(self) -> None:
        await self.beat()
        await self.database.fetch(
            "delete from pgfs_data.member m where workspace = $1 and seen_at < now() - $2::interval"
            " and not exists (select from pgfs_data.branch where workspace = $1 and lease_holder = m.id)",
            self._branch.workspace_id, REMEMBERED,
        )  # fmt: skip

    def beat_due_in(self) -> float:
        return self.beat_at + (_BEAT_SECONDS_IN_LINE if self._is_in_line else BEAT_SECONDS) - time.monotonic()

    async def beat(self) -> None:
        async with self._lock:
            await self._beat()

    async def _beat(self) -> None:
        sent_at = time.monotonic()
        await self.database.fetch(
            """
            insert into pgfs_data.member as m
            select $1, $3, $2, $4, $5, $6, clock_timestamp(), case when $7 then clock_timestamp() end,
                   coalesce($8, head)
            from pgfs_data.branch, set_config('synchronous_commit', 'off', true) where workspace = $1 and id = $2
            on conflict (workspace, id) do update
            set seen_at = excluded.seen_at, settled = coalesce($8, m.settled),
                wanted_at = case when $7 then coalesce(m.wanted_at, excluded.wanted_at) end
            """,
            *self._key, self._place, self._mount, self._writes, self._is_in_line, self.settled,
        )  # fmt: skip
        self.beat_at = max(self.beat_at, sent_at)

    async def line_up(self, wants: bool = True) -> None:
        if wants != self._is_in_line or (wants and self.beat_due_in() < 0):
            self._is_in_line = wants
            await self.beat()

    async def look(self, known: Head | None = None) -> LeaseState:
        """Polls the branch. `known` is a version that this member has seen committed, for `has_history`."""
        try:
            row = await self.database.row(
                """
                select b.head, b.head_at, b.lease_epoch, b.lease_holder, m.*,
                       coalesce(m.first_in_line, $3) = $3,
                       coalesce(b.deleted_at, (select deleted_at from pgfs_data.workspace where id = $1)) is not null,
                       $4::bigint is null or pgfs_data.has_version($1, $4, $5),
                       (select coalesce(max(id), 0) from pgfs_data.seal where workspace = $1 and kind = 'purge'),
                       (select coalesce(max(id), 0) from pgfs_data.policy where workspace = $1),
                       (select seen_at from pgfs_data.member where workspace = $1 and id = b.lease_holder)
                from pgfs_data.branch b, lateral (
                    select max(place) filter (where id = b.lease_holder),
                           count(*) filter (where id = b.lease_holder and is_alive) > 0,
                           count(*) filter (where id <> $3 and is_alive and writes) > 0,
                           count(*) filter (where id <> $3 and is_alive) > 0,
                           count(*) filter (where id <> $3 and waits) > 0,
                           (array_agg(id order by wanted_at) filter (where waits))[1] as first_in_line
                    from (select *, pgfs_data.is_alive(seen_at) as is_alive,
                                 writes and wanted_at is not null and pgfs_data.is_recent(seen_at, 1.5) as waits
                          from pgfs_data.member
                          where workspace = $1 and (branch = $2 or id = b.lease_holder)) members
                ) m
                where b.workspace = $1 and b.id = $2
                """,
                *self._key, *(known or (None, None)),
            )  # fmt: skip
        except PgfsError:
            self._grace_until, self._has_failed = None, True
            raise
        if row is None:
            raise GoneError(f"{self._branch} no longer exists.", "pgfs workspaces")
        if self._grace_until is None:
            grace = _GRACE_SECONDS_AFTER_OUTAGE if self._has_failed else _GRACE_SECONDS
            self._grace_until = time.monotonic() + grace
        state = LeaseState(*row[:9], *row[10:])
        if state.holder_seen_at != self._holder_seen_at:  # when the clock jumps, all look dead until their next beat
            self._holder_seen_at = state.holder_seen_at
            self._grace_until = max(self._grace_until, time.monotonic() + _GRACE_SECONDS)
        return state

    def may_claim(self, state: LeaseState) -> bool:
        if state.is_deleted or not self._writes:
            return False
        return state.holder == self.id or (state.is_next and (not state.holder or self.is_deserted(state)))

    def is_deserted(self, state: LeaseState) -> bool:
        """Whether the lease's holder is dead or disconnected, and its grace period is over."""
        has_waited = state.holder_place is None or time.monotonic() > (self._grace_until or float("inf"))
        return state.holder not in (None, self.id) and not state.is_holder_alive and has_waited

    async def claim(self, state: LeaseState) -> bool:
        """Takes the lease, if may_claim() allowed it. Call look() again afterwards, since the head may have moved."""
        async with self._lock:
            if self.beat_due_in() < 0:
                await self._beat()
            async with self.database.connection(is_for_commits=False) as connection:
                is_ours = await _take(connection, *self._key, state.holder)
            self._is_in_line = self._is_in_line and not is_ours
        return is_ours

    async def give_up(self, epoch: int) -> None:
        """Releases the lease. The epoch keeps a delayed request from releasing a lease that was taken again since."""
        await self.database.fetch(
            "update pgfs_data.branch set lease_holder = null"
            " where workspace = $1 and id = $2 and lease_holder = $3 and lease_epoch = $4",
            *self._key, epoch,
        )  # fmt: skip


async def try_acquire(connection: Connection, workspace: int, branch: int, writer: UUID) -> bool:
    """For a spool whose writer lost the lease: takes it if it is free, without waiting in line."""
    return await _take(connection, workspace, branch, writer, None)


async def _take(connection: Connection, workspace: int, branch: int, writer: UUID, dead: UUID | None) -> bool:
    return bool(
        await connection.fetchval(
            """
            with taken as (
                update pgfs_data.branch b set lease_holder = $3, lease_epoch = lease_epoch + 1
                where workspace = $1 and id = $2 and deleted_at is null
                  and (select deleted_at is null from pgfs_data.workspace where id = $1)
                  and (lease_holder is null or lease_holder = $3 or lease_holder = $4 and not exists (
                       select from pgfs_data.member where workspace = $1 and id = $4 and pgfs_data.is_alive(seen_at)))
                returning head
            ), pinned as (  -- a writer that was cut off may come back with a queue that follows this head
                insert into pgfs_data.pin (workspace, id, version, expires_at)
                select $1, gen_random_uuid(), head, now() + $5 from taken where $4 <> $3
            ), served as (
                update pgfs_data.member set wanted_at = null, seen_at = clock_timestamp()
                where workspace = $1 and id = $3 and exists (select from taken)
            )
            select true from taken
            """,
            workspace, branch, writer, dead, RESCUE_WINDOW,
        )
    )  # fmt: skip


async def renew(database: Database, workspace: int, writer: UUID) -> None:
    """A heartbeat that waits for its commit, so a synchronous standby then has all that was visible before it."""
    await database.fetch(
        "insert into pgfs_data.member as m"
        " select $1, $2, id, 'a mount that is committing its queue', null, true, clock_timestamp(), null, head"
        " from pgfs_data.branch where workspace = $1 order by lease_holder = $2 desc nulls last limit 1"
        " on conflict (workspace, id) do update set seen_at = excluded.seen_at",
        workspace, writer,
    )  # fmt: skip


async def leave(database: Database, workspace: int, member: UUID, writes: bool = True) -> None:
    if writes:
        await database.fetch(
            "update pgfs_data.branch set lease_holder = null where workspace = $1 and lease_holder = $2",
            workspace, member,
        )  # fmt: skip
    await database.fetch("delete from pgfs_data.member where workspace = $1 and id = $2", workspace, member)


async def members(database: Database, branch: Branch) -> list[tuple[str | None, Member]]:
    """The members that are alive or hold the lease, each with its mount's key."""
    rows = await database.fetch(
        "select m.mount, m.id::text, m.place, m.writes, m.id is not distinct from b.lease_holder, m.seen_at,"
        " pgfs_data.is_alive(m.seen_at)"
        " from pgfs_data.branch b join pgfs_data.member m on m.workspace = $1 and m.branch = $2"
        " where b.workspace = $1 and b.id = $2 and (pgfs_data.is_alive(m.seen_at) or m.id = b.lease_holder)"
        " order by m.place",
        branch.workspace_id, branch.id,
    )  # fmt: skip
    return [(row[0], Member(*row[1:])) for row in rows]
