"""Manages the free space on the disk of PGFS_HOME, so that the private server keeps working when the disk fills up.

New data must leave a *reserve* free, and also the space that the write-ahead log (WAL) may still grow by. Other
programs ignore those limits. So pgfs also keeps the *ballast*: a file of allocated blocks, which it truncates when it
needs space, and extends again afterwards.
"""

import contextlib
import os
import time
from typing import NamedTuple

from pgfs import config
from pgfs.config import MIB
from pgfs.errors import DiskLimitError, NoRoomError
from pgfs.model.disk_usage import Level
from pgfs.store.locks import locked
from pgfs.store.private_server import wal
from pgfs.util.sizes import spell

BALLAST, _ADVICE = "ballast", "disk-advice.json"
AMPLE = 16 << 30
"""With this much free space, the WAL has its full size."""
ELSEWHERE = "on that disk, or set PGFS_HOME to a larger one; pgfs du --by workspace shows what pgfs takes"
BYTES_PER_OPERATION = 2048
"""An estimate for the rows of one operation, with their indexes."""

_BALLAST_BYTES, _BALLAST_BYTES_FOR_SPOOLS = 256 * MIB, 16 * MIB
_BYTES_TO_WORK, _BYTES_TO_SPOOL = 32 * MIB, MIB  # the first is enough for a WAL segment and a batch
_SHORT = _BYTES_TO_WORK + wal.SMALLEST
_RELEASE_SECONDS = 1
_NEW_SERVER_BYTES = 32 * MIB
_NEARLY_NOTHING, _LITTLE, _PLENTY = 32 * MIB, 1 << 30, 10 << 30


def on_disk(content: int, operations: int = 0) -> int:
    """Estimates how much the database's files grow for `content` bytes of stored chunks, and that many operations."""
    return content + content // 11 + operations * BYTES_PER_OPERATION


class Space(NamedTuple):
    """One measurement of the disk, in bytes."""

    total: int
    used: int
    free: int
    ballast: int
    wal: int | None
    """The WAL's present size, or None without a private server."""

    @property
    def ballast_size(self) -> int:
        """The size that the ballast should have."""
        most = _BALLAST_BYTES_FOR_SPOOLS if self.wal is None else _BALLAST_BYTES
        return min(most, self.total // 8 // MIB * MIB)

    @property
    def wal_size(self) -> int:
        """The value that max_wal_size should have."""
        return 0 if self.wal is None else wal.size_for(self.free + self.ballast + self.wal)

    def kept(self, reserve_mib: int) -> int:
        """The free space that new data must leave: the reserve, and room for the WAL and the ballast to grow."""
        return reserve_mib * MIB + max(self.wal_size - (self.wal or 0), 0) + max(self.ballast_size - self.ballast, 0)

    def usable(self, reserve_mib: int) -> int:
        """The space that new data may take. It is negative once the limit has been passed."""
        return self.free - self.kept(reserve_mib)

    def spare(self) -> int:
        """The space that deleting and rolling back may take. The rest is kept for gc and for starting the server."""
        return self.free + self.ballast - min(_BYTES_TO_WORK, self.ballast_size // 2)


class HomeDisk:
    """The disk of PGFS_HOME. It keeps no state in memory, so any process can create one at any time."""

    def __init__(self) -> None:
        self.home = config.home()
        self._ballast = self.home / BALLAST
        self.advice = self.home / _ADVICE
        self._cluster = self.home / "server" / "cluster"

    def measure(self) -> Space:
        disk = self._statvfs()
        try:
            ballast = self._ballast.stat().st_size
        except OSError:
            ballast = 0
        total, used, free = (n * disk.f_frsize for n in (disk.f_blocks, disk.f_blocks - disk.f_bfree, disk.f_bavail))
        return Space(total, used, free, ballast, wal.used(self._cluster))

    def free(self) -> int:
        disk = self._statvfs()
        return disk.f_bavail * disk.f_frsize

    def database_bytes(self) -> int:
        total = 0
        for file in self._cluster.glob("data/base/*/*"):
            with contextlib.suppress(OSError):
                total += file.stat().st_size
        return total

    def level(self, reserve_mib: int | None = None) -> Level:
        """The level is "low" once the database has taken two thirds of the space that it can get, or little is left."""
        space = self.measure()
        usable = space.usable(reserve_mib or config.Limits.from_environment().reserve_mib)
        if usable < _NEARLY_NOTHING:
            return "full"
        if usable > max(space.total // 10, _PLENTY):
            return "ok"
        return "low" if usable < min(space.total // 8, _LITTLE) or usable < self.database_bytes() // 2 else "ok"

    def forget_advice(self) -> None:
        with contextlib.suppress(OSError):
            self.advice.unlink()

    def fits_copy(self, size: int) -> bool:
        """Whether there is space to rewrite `size` bytes of a table.

        The copy also passes through the WAL. It may use the reserve, since it soon replaces the original.
        """
        return size < _BYTES_TO_WORK // 4 or 2 * size + _BYTES_TO_WORK < self.free()

    def is_full(self) -> bool:
        return self.free() < wal.SEGMENT

    def usable_now(self) -> int:
        """The space for new data in the private server. If no server exists yet, it allows for creating one."""
        return max(self._with_server().usable(config.Limits.from_environment().reserve_mib), 0)

    def require(self, size: int, action: str) -> None:
        """Raises DiskLimitError unless `size` more bytes fit. A mount applies the same limit to writes."""
        space, reserve = self.measure(), config.Limits.from_environment().reserve_mib
        if space.wal is None or size > space.usable(reserve):
            space = self._with_server()
        if size > (usable := max(space.usable(reserve), 0)):
            raise DiskLimitError(
                f"{action} needs about {spell(size)} in {self.home}, where {spell(usable)} can be used:"
                f" {spell(space.free)} is free, and {spell(space.kept(reserve))} must stay free for the server.",
                f"free {spell(size - space.usable(reserve))} {ELSEWHERE}",
            )

    def require_spare(self, size: int, action: str = "this") -> None:
        """Makes room for work that must succeed on a full disk. Raises NoRoomError if the ballast is too small."""
        if size > self.measure().spare():
            raise self.full_error(f"{action} needs {spell(size)}, so nothing was changed")
        self.make_room(size)

    def full_error(self, consequence: str) -> NoRoomError:
        return NoRoomError(
            f"The disk of {self.home} is full, and {consequence}.",
            "stop what fills it, and delete some files outside pgfs; pgfs then carries on by itself",
        )

    def make_room(self, size: int = 0, may_wait: bool = True) -> bool:
        """Shrinks the ballast until there is space to work, plus `size` bytes. Returns whether it freed any."""
        if self.free() >= size + _BYTES_TO_WORK:
            return False
        return self._release(size, 0, may_wait)

    def maintain(self) -> None:
        """Adjusts max_wal_size and the ballast to the free space."""
        with contextlib.suppress(OSError):  # a home that is missing, read-only or full
            space = self.measure()
            if space.free < _SHORT:
                # Keep half of the ballast until it is needed: a program that fills the disk takes all that is freed.
                self._release(
                    0 if space.wal is None else max(wal.SMALLEST - space.wal, 0), space.ballast_size // 2, False
                )
            elif space.ballast < space.ballast_size:
                self._refill()
            if space.wal is not None:
                wal.set_size(self._cluster, space.wal_size)

    def _with_server(self) -> Space:
        if (space := self.measure()).wal is None:
            return space._replace(wal=0, free=max(space.free - _NEW_SERVER_BYTES, 0))
        self.maintain()
        return self.measure()

    def _release(self, size: int, least: int, may_wait: bool) -> bool:
        """Truncates the ballast, but not below `least` bytes. Returns whether it did."""
        with contextlib.suppress(OSError), locked(self._ballast):
            wanted = size + (_BYTES_TO_SPOOL if self.measure().wal is None else _BYTES_TO_WORK)
            # Pause between releases, so that a program that is filling the disk fails before it gets all the ballast.
            if 0 < (pause := self._ballast.stat().st_mtime + _RELEASE_SECONDS - time.time()) <= _RELEASE_SECONDS:
                if not may_wait or self.free() >= (size + wanted) // 2:
                    return False
                time.sleep(pause)
            space = self.measure()
            left = max((space.ballast - wanted + space.free) // MIB * MIB, least)
            if space.free < wanted and left < space.ballast:
                os.truncate(self._ballast, left)
                with self._ballast.open("rb") as file:
                    os.fsync(file.fileno())  # a journalling filesystem reuses the blocks only after its commit
                return True
        return False

    def _refill(self) -> None:
        with locked(self._ballast), self._ballast.open("r+b") as file:
            space = self.measure()
            size = min(space.ballast_size, space.ballast + space.free - _SHORT) // MIB * MIB
            if size > space.ballast:
                os.posix_fallocate(file.fileno(), space.ballast, size - space.ballast)

    def _statvfs(self) -> os.statvfs_result:
        try:
            return os.statvfs(self.home)
        except OSError:
            return os.statvfs(next(filter(os.path.exists, self.home.parents)))
