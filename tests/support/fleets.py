"""One branch, mounted on several machines."""

import os
import uuid

from tests.support.harness import wait_until


def contents(top):
    """None while it changes under the walk."""
    try:
        return {
            os.path.relpath(path := os.path.join(directory, name), top): _read(path)
            for directory, directories, files in os.walk(top)
            for name in directories + files
        }
    except OSError:
        return None


def _read(path):
    if os.path.isdir(path):
        return None
    with open(path, "rb") as file:
        return file.read()


class Fleet:
    def __init__(self, make, host):
        self.dsn, self.name = host.dsn or host.run("server", "dsn").stdout.strip(), f"test-{uuid.uuid4().hex[:12]}"
        self.a, self.b = (make(dsn=self.dsn).mount(name, "-w", self.name) for name in "ab")
        self.follower = make(dsn=self.dsn).mount("follower", "-w", self.name, "--read-only")
        self.unmounted = make(dsn=self.dsn)

    def empty(self):
        self.a.sh("touch . && find . -mindepth 1 -delete")
        self.await_contents({})

    def await_contents(self, expected):
        for mount in (self.a, self.b, self.follower):
            wait_until(lambda: contents(mount) == expected)  # noqa: B023

    def run(self, *arguments, **options):
        """On a machine that has no mount."""
        return self.unmounted.run("-w", self.name, *arguments, **options)
