"""`python tiny_mount.py PATH [DESCRIPTOR]` serves one empty directory through pgfs/fuse/pyfuse3_internals.py alone.

It prints a line for each request that the tests count. With a descriptor, it serves that existing connection.
"""

import errno
import socket
import stat
import sys
from types import SimpleNamespace

import pyfuse3
import trio

from pgfs.fuse.pyfuse3_internals import Poller


class Tiny(pyfuse3.Operations):
    def init(self):
        poller.ask_for_features()

    async def getattr(self, inode, ctx):
        entry = pyfuse3.EntryAttributes()
        entry.st_ino, entry.st_mode = inode, stat.S_IFDIR | 0o777
        return entry

    async def lookup(self, parent, name, ctx):
        raise pyfuse3.FUSEError(errno.ENOENT)

    async def mkdir(self, parent, name, mode, ctx):
        print(f"mkdir {stat.S_IMODE(mode):o}", flush=True)
        raise pyfuse3.FUSEError(errno.EROFS)

    async def opendir(self, inode, ctx):
        poller.cache_listing(keeps_earlier=True)
        return inode

    async def readdir(self, handle, start, token):
        print("readdir", flush=True)

    async def releasedir(self, handle):
        pass


async def serve():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(poller.main)
        await poller.connected.wait()
        with socket.socket(fileno=0) as tests:
            socket.send_fds(tests, [b"connected"], [poller.descriptor])


poller = Poller(SimpleNamespace(waiting=0), lambda: None, int(sys.argv[2]) if sys.argv[2:] else None)
poller.init(Tiny(), sys.argv[1], set())
trio.run(serve)
