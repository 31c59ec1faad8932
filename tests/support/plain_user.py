"""`python plain_user.py COMMAND...` runs a command without root's powers, whoever runs the tests.

Root does it as `daemon`, in a mount namespace where that account can reach /dev/fuse, this checkout and this Python.
"""

import os
import pwd
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

ACCOUNT = pwd.getpwnam("daemon") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())


def command(*words):
    namespace = ["unshare", "--mount", sys.executable, __file__] if os.geteuid() == 0 else []
    return [*namespace, *words]


def _mount(*arguments, **options):
    subprocess.run(["mount", "--no-canonicalize", *map(str, arguments)], check=True, **options)


def _expose(paths):
    descriptors = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, descriptor in descriptors.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", parent)
        if not path.exists():
            path.mkdir(parents=True)
            _mount("--bind", f"/proc/self/fd/{descriptor}", path, pass_fds=[descriptor])


def _open_fuse():
    with tempfile.TemporaryDirectory() as devices:
        _mount("-t", "tmpfs", "tmpfs", devices)
        os.mknod(f"{devices}/fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        os.chmod(f"{devices}/fuse", 0o666)
        _mount("--bind", f"{devices}/fuse", "/dev/fuse")
        subprocess.run(["umount", devices], check=True)


if __name__ == "__main__":
    os.umask(0o022)
    _open_fuse()
    _expose({Path(__file__).resolve().parents[2], Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()})
    os.setgroups([])
    os.setgid(ACCOUNT.pw_gid)
    os.setuid(ACCOUNT.pw_uid)
    os.execvp(sys.argv[1], sys.argv[1:])
