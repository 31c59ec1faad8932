"""What a campaign runs on: a scratch PGFS_HOME with its own server, one mount point, and a watchdog."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pgfs.api.admin import server
from pgfs.api.connection import ServerConnection
from pgfs.api.mounts import mounting
from pgfs.daemon import registry
from pgfs.daemon.control.client import Daemon
from pgfs.store import workspaces
from tests.support import crashes, disks
from tests.support.harness import mounted_paths, serving

HANG_SECONDS = 120


class Failure(Exception):
    """A promise was broken."""


class Rig:
    def __init__(self, disk_mib=None):
        """With a size, root gives PGFS_HOME a disk of its own."""
        self.scratch = Path(tempfile.mkdtemp(prefix="pgfs-campaign-")).resolve()
        self.scratch.chmod(0o755)
        self.home, self.path = self.scratch / "home", self.scratch / "work"
        self._disk, self.has_own_disk = contextlib.ExitStack(), bool(disk_mib) and os.geteuid() == 0
        if self.has_own_disk:
            self.home = self._disk.enter_context(disks.small_disk(self.scratch / "disk", disk_mib)) / "home"
        os.environ["PGFS_HOME"] = str(self.home)
        os.environ.pop("PGFS_DSN", None)
        self.direct = ServerConnection(None)
        """To the server, past any proxy."""
        self.daemon = self.branch = None
        self.hung = False

    def mount(self, workspace, dsn=None):
        self.daemon = mounting.mount(self.path, workspace, dsn=dsn, start="/").pid
        self.branch = self.direct.call(workspaces.find(self.direct.database, workspace, "main"))

    def kill_daemon(self, *others):
        """The next one takes over."""
        crashes.kill(self.daemon, *others)

    def find_daemon(self):
        self.daemon = Daemon.reach(registry.read(registry.key_of(self.path))).description.pid

    def unmount(self):
        mounting.unmount(self.path)

    def fetch(self, query, *arguments):
        return self.direct.call(self.direct.database.fetch(query, *arguments))

    def head(self):
        return self.direct.call(workspaces.head(self.direct.database, self.branch)).version

    @contextlib.contextmanager
    def watched(self):
        """A call that hangs in a mount cannot be interrupted. Ending the mount ends it."""

        def bark():
            self.hung = True
            self._end_mount()

        watchdog = threading.Timer(HANG_SECONDS, bark)
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()
            if self.hung:
                raise Failure(f"a round hung for {HANG_SECONDS} seconds")

    def logs(self):
        return "".join(log.read_text() for log in self.home.glob("mounts/*/daemon.*"))

    def close(self, keep):
        self._end_mount()
        if self.path in mounted_paths():
            subprocess.run(["fusermount3", "-uz", self.path], timeout=HANG_SECONDS)
        self.direct.close()
        server.stop(force=True)
        if keep and self.has_own_disk:
            subprocess.run(["cp", "-a", self.home, self.scratch])
        self._disk.close()
        if keep:
            print(f"the logs and the database are kept in {self.scratch}", file=sys.stderr)
        else:
            shutil.rmtree(self.scratch)

    def _end_mount(self):
        crashes.kill(*serving(self.path.__eq__))


def main(campaign, description, count, disk_mib_per_round=0):
    """`campaign(rig, count, random)` yields its running totals after each round."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    rig = Rig(disk_mib_per_round and 2048 + disk_mib_per_round * arguments.count)
    started, failed = time.monotonic(), False
    try:
        with contextlib.closing(campaign(rig, arguments.count, random.Random(arguments.seed))) as rounds:
            for done, totals in enumerate(rounds, 1):
                if done % max(arguments.count // 10, 1) == 0 or done == arguments.count:
                    figures = ", ".join(f"{name} {number}" for name, number in sorted(totals.items()))
                    print(f"{done} in {time.monotonic() - started:.0f} s: {figures}", flush=True)
        if "Traceback" in rig.logs():
            raise Failure(f"the daemon met a bug:\n{rig.logs().partition('Traceback')[2][:4000]}")
        print("passed")
    except Exception:
        failed = True
        raise
    finally:
        rig.close(keep=failed)
