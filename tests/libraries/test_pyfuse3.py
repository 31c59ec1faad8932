"""Each assumption that pgfs/fuse/pyfuse3_internals.py makes about pyfuse3 and libfuse, on a mount without pgfs."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pyfuse3
import pytest

CHANGED = f"pyfuse3 {pyfuse3.__version__} breaks pgfs/fuse/pyfuse3_internals.py"


class TinyMount:
    def __init__(self, path):
        self.path, self.connection, self.server = path, None, None

    def serve(self):
        """The second time, on the connection that the first made."""
        inherited = [] if self.connection is None else [self.connection]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, Path(__file__).with_name("tiny_mount.py"), self.path, *map(str, inherited)]
            self.server = subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True, pass_fds=inherited)
            theirs.close()
            ours.settimeout(60)
            descriptors = []
            with contextlib.suppress(TimeoutError):
                descriptors = socket.recv_fds(ours, 16, 1)[1]
        assert descriptors, f"{CHANGED}: its main loop does not wait through the replaced name `trio`"
        self._replace_connection(descriptors[0])

    def sh(self, script):
        return subprocess.run(["timeout", "-sKILL", "30", "sh", "-c", script, "sh", self.path], timeout=60).returncode

    def stop(self):
        """Returns the requests that it printed."""
        self.server.kill()
        return self.server.communicate()[0].splitlines()

    def close(self):
        if self.server and self.server.returncode is None:
            self.stop()
        self._replace_connection(None)
        subprocess.run(["fusermount3", "-uz", self.path], timeout=60)

    def _replace_connection(self, connection):
        if self.connection is not None:
            os.close(self.connection)
        self.connection = connection


@pytest.fixture
def tiny(tmp_path):
    with contextlib.closing(TinyMount(tmp_path)) as mount:
        mount.serve()
        yield mount


def test_a_flag_can_be_added_to_the_reply_to_init(tiny):
    tiny.sh('umask 077; mkdir "$1/new"')
    assert tiny.stop() == ["mkdir 777"], f"{CHANGED}: the reply to INIT is not written right after init() returns"


def test_flags_can_be_added_to_the_reply_to_opendir(tiny):
    assert tiny.sh('ls "$1" && ls "$1" && ls "$1"') == 0
    assert tiny.stop() == ["readdir"], f"{CHANGED}: a worker does not wait again right after its reply to opendir"


def test_an_existing_connection_is_served_after_a_made_up_init(tiny):
    tiny.sh('mkdir "$1/first"')
    tiny.stop()
    tiny.serve()
    tiny.sh('mkdir "$1/second"')
    assert tiny.stop() == ["mkdir 777"], f"{CHANGED}: libfuse does not serve a descriptor that is swapped after INIT"
