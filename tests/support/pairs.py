"""Two branches of one workspace, each mounted, and open in this process."""

import os
import stat
import uuid

import pgfs
from tests.support.harness import Mount


class Pair:
    def __init__(self, machine):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.ours = machine.mount("ours", "-w", name)
        self.main = pgfs.open(self.ours)
        self._empty = self.main.savepoint("empty").version
        self.main.fork("side")
        self.theirs = Mount(machine, machine.scratch / "theirs", ("-w", f"{name}/side"))
        self.theirs.mount()
        self.side = pgfs.open(self.theirs)

    def empty(self):
        self.main.rollback(self._empty)
        self.side.rollback(self._empty)

    def diverge(self, base=":", ours=":", theirs=":"):
        """Runs three scripts: before the branches part, and then on each."""
        self.ours.sh(base)
        self.side.rollback("main")
        self.ours.sh(ours)
        self.theirs.sh(theirs)

    def close(self):
        self.main.close()
        self.side.close()
        self.ours.check()
        for mount in (self.ours, self.theirs):
            assert "Traceback" not in mount.log_text(), mount.log_text()


def files(root):
    """A file's lines joined by spaces, a symlink's target after an arrow, an empty directory with a slash."""
    found = {}
    for top, directories, names in os.walk(root):
        directories[:] = [name for name in directories if name != ".git"]
        for name in directories + names:
            path = os.path.join(top, name)
            mode, relative = os.lstat(path).st_mode, os.path.relpath(path, root)
            if stat.S_ISLNK(mode):
                found[relative] = "-> " + os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
                    found[relative] = " ".join(file.read().split("\n")).strip()
            elif not os.listdir(path):
                found[relative + "/"] = ""
    return found
