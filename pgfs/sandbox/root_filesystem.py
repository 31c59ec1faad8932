"""Builds a sandbox's root filesystem, in the keeper's mount namespace. Relative paths start at its stage directory.

The root is an overlay. Its layers, from the top, are the branch's layer; `shown`, with empty directories to mount on
and settings files without their secrets; `hidden`, with whiteouts for secrets; and the host. A sandboxed program may
have put symlinks anywhere in the branch's layer, so none is ever followed here.
"""

import os
import stat

from pgfs.model.limits import LAYER_DIRECTORY, LAYER_FILES
from pgfs.sandbox import syscalls
from pgfs.sandbox.syscalls import BIND, MOVE, NO_DEVICES, NO_EXEC, NO_SETUID, RECURSIVE

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))
}
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")


class RootFilesystem:
    def __init__(self, source: str, home: str, is_root: bool) -> None:
        """`source` is where the branch is mounted, and `home` is PGFS_HOME."""
        self._source, self._home, self._is_root = source, home, is_root
        self._mounted: dict[str, int] = {}
        """What is mounted on the overlay, by path."""
        self._former: list[str] = []

    def build(self, lower: str, emptied: list[str], secrets: list[str], copies: dict[str, bytes], inside: str) -> None:
        """`copies` show in place of some secrets. `inside` is the directory that shows in place of PGFS_HOME."""
        self._lower = lower
        for name in ("root", "former", "shown", "hidden"):
            os.mkdir(name)
        for path in _topmost([*emptied, *secrets, self._home]):
            os.mknod(_imitate("hidden", os.path.dirname(path)) + "/" + os.path.basename(path), stat.S_IFCHR)
        for path in (*emptied, self._home):
            _imitate("shown", os.path.dirname(path))
            os.makedirs("shown" + path, exist_ok=True)
        for path, content in copies.items():
            with open(_imitate("shown", os.path.dirname(path)) + "/" + os.path.basename(path), "wb") as file:
                file.write(content)
        self._mount_overlay("root")
        self._mount_devices(self._mount("/dev", "tmpfs", NO_SETUID, "tmpfs", "mode=755"))
        proc = self._mount("/proc", "proc", NO_SETUID | NO_DEVICES | NO_EXEC, "proc")
        for path in (f"{proc}/{name}" for name in _KERNEL_SETTINGS):
            if os.path.exists(path):
                _bind_read_only(path, path)
        syscalls.make_read_only(self._mount("/sys", "/sys", BIND | RECURSIVE))
        syscalls.make_read_only(self._mount(self._home, inside, BIND))

    def let_in(self, sockets: dict[str, str]) -> None:
        """Bind-mounts sockets of the host at paths in /dev. A socket does not work through an overlay."""
        for path, source in sockets.items():
            os.mknod(target := _link(self._mounted["/dev"]) + path.removeprefix("/dev"))
            _bind_read_only(source, target)

    def show(self, places: list[tuple[str, str]]) -> None:
        """Bind-mounts a part of the branch at each path, unless one is there already."""
        for path, part in places:
            if path not in self._mounted:
                source = open_below(self._source, part, creating=False)
                self._mount(path, _link(source), BIND)
                os.close(source)

    def renew(self) -> None:
        """Replaces the overlay with a new one, even under running programs. overlayfs allows no change to its layers.

        The old overlay stays mounted elsewhere, since CRIU needs a path for each file that a program has mapped.
        """
        os.mkdir(meeting := f"{_link(self._mounted['/dev'])}/.root")
        self._mount_overlay(meeting)
        if not (child := os.fork()):
            try:
                os.chroot("root")
                os.chdir("/dev/.root")
                syscalls.pivot_here()
            except OSError as error:
                os._exit(error.errno or 1)
            os._exit(0)
        if number := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise OSError(number, os.strerror(number), "pivot_root")
        os.mkdir(former := f"former/{os.urandom(8).hex()}")
        syscalls.mount("root", former, MOVE)
        self._former.append(former)
        os.rmdir(meeting)
        for path, mounted in sorted(self._mounted.items()):
            target = open_below("root", path)
            syscalls.mount(_link(mounted), _link(target), MOVE)
            os.close(target)

    def stand_in_for(self, former: list[str]) -> None:
        """Links the paths of former overlays to the root, for restored processes that had mapped files through them."""
        for name in former:
            os.symlink("../root", name)

    def former(self) -> list[str]:
        return self._former

    def forget_host(self) -> None:
        """Remounts, which drops the unused cached names, so that changes on the host show."""
        syscalls.mount("", "root", syscalls.REMOUNT | NO_DEVICES)

    def _mount_overlay(self, target: str) -> None:
        files, work = (open_below(self._source, path) for path in (LAYER_FILES, f"/{LAYER_DIRECTORY.decode()}/work"))
        # Only root can write the attribute that lets a directory of the host be renamed without a copy.
        own = "redirect_dir=on" if self._is_root else "userxattr"
        layers = f"lowerdir=shown:hidden:{self._lower},upperdir={_link(files)},workdir={_link(work)}"
        options = f"{layers},index=off,metacopy=off,{own}"
        try:  # without uuid=null, a random attribute on the layer would make any two branches conflict
            syscalls.mount("overlay", target, NO_DEVICES, "overlay", f"{options},uuid=null")
        except OSError:  # before Linux 6.6 there is neither the option nor the attribute
            syscalls.mount("overlay", target, NO_DEVICES, "overlay", options)
        os.close(files)
        os.close(work)

    def _mount(self, path: str, source: str, flags: int, kind: str = "", options: str = "") -> str:
        """Returns a path that leads to the new mount."""
        target = open_below("root", path)
        syscalls.mount(source, _link(target), flags, kind, options)
        os.close(target)
        self._mounted[path] = open_below("root", path)
        return _link(self._mounted[path])

    def _mount_devices(self, top: str) -> None:
        for name in _DEVICES:
            os.mknod(f"{top}/{name}")
            _bind_read_only(f"/dev/{name}", f"{top}/{name}")
        for name, target in _DEVICE_LINKS.items():
            os.symlink(target, f"{top}/{name}")
        os.mkdir(f"{top}/shm")
        os.chmod(f"{top}/shm", 0o1777)
        os.mkdir(f"{top}/pts")
        syscalls.mount("devpts", f"{top}/pts", NO_SETUID | NO_EXEC, "devpts", "newinstance,ptmxmode=666,mode=620")


def open_below(top: str, path: str, creating: bool = True) -> int:
    """The directory at a path below `top`, without following a symlink."""
    directory = os.open(top, os.O_PATH)
    for name in filter(None, path.split("/")):
        try:
            if creating and not os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False):
                os.mkdir(name, 0o755, dir_fd=directory)
            inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(directory)
        directory = inner
    return directory


def _link(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _bind_read_only(source: str, target: str) -> None:
    syscalls.mount(source, target, BIND | RECURSIVE)
    syscalls.make_read_only(target)


def _imitate(top: str, directory: str) -> str:
    """Makes a directory below `top` with the mode and owner that it has on the host, since the overlay shows this
    copy's.
    """
    made = top + directory.rstrip("/")
    if not os.path.isdir(made):
        _imitate(top, os.path.dirname(directory))
        os.mkdir(made)
        try:
            found = os.stat(directory)
        except OSError:
            return made
        if os.geteuid() == 0:
            os.chown(made, found.st_uid, found.st_gid)
        os.chmod(made, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
    return made


def _topmost(paths: list[str]) -> set[str]:
    tops = tuple(f"{path}/" for path in paths)
    return {path for path in paths if not path.startswith(tops)}
