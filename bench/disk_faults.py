"""Faults for bench.faults on the disk of PGFS_HOME: another program fills it, or it loses power. They need root."""

import contextlib
import errno
import os
import shutil
import time

from bench.rig import Failure
from pgfs.api import disk
from pgfs.api.admin import server
from pgfs.daemon import registry
from pgfs.store.private_server.disk_space import HomeDisk
from tests.support import crashes, disks
from tests.support.trees import commit


class DiskFaults:
    """No command helps a mount on a full disk. It commits its queue before the other program frees anything."""

    def __init__(self, rig, random):
        self._rig, self._random, self._filler = rig, random, rig.home.with_name("filler")
        self.filling = [self.fill_disk, self.fill_disk_and_kill_server, self.reach_reserve] * rig.has_own_disk
        self.fatal = [self.cut_power_of_disk] * rig.has_own_disk
        self.all = self.filling + self.fatal

    def cut_power_of_disk(self):
        """Takes what the kernel had not written yet, of the spool and of the server."""
        crashes.cut_power(self._rig.home, self._rig.daemon)
        disks.cut_power(self._rig.home.parent)
        server.start()

    def fill_disk(self):
        disks.fill(self._filler)
        self._carry_on()

    def fill_disk_and_kill_server(self):
        disks.fill(self._filler)
        crashes.kill_server(self._rig.home)
        disks.fill(self._filler)
        self._carry_on()

    def reach_reserve(self):
        with self._filler.open("wb") as file:
            while (usable := HomeDisk().usable_now()) > 1 << 20:  # the log's share shrinks with the room
                end = os.fstat(file.fileno()).st_size
                os.posix_fallocate(file.fileno(), end, usable - self._random.randrange(1 << 19))
        self._carry_on()

    @contextlib.contextmanager
    def around(self, fault, dsn):
        """For these, the mount uses the server as its private one, and not through the proxy."""
        if (fault in self.all) != (registry.read(registry.key_of(self._rig.path)).server is None):
            self._remount(None if fault in self.all else dsn)
        yield
        if fault not in self.filling:
            return
        self._filler.unlink()
        HomeDisk().maintain()
        if shutil.disk_usage(self._rig.path).free == 0 or disk.warning():
            raise Failure("the disk has room again, and pgfs still takes it for full")

    def require_right_refusals(self, fault, calls):
        refused = [call for call in calls if call.error == errno.ENOSPC]
        if wrong := [call for call in refused if fault not in self.filling or call.kind not in ("create", "write")]:
            raise Failure(f"calls were refused for lack of room: {wrong}")
        return len(refused)

    def _carry_on(self):
        time.sleep(self._random.uniform(0.1, 0.4))
        commit(self._rig.path)

    def _remount(self, dsn):
        self._rig.unmount()
        registry.forget(registry.key_of(self._rig.path))
        self._rig.mount(self._rig.branch.workspace, dsn)
