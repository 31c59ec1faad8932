"""Processes that use a mount without pause, and can be halted between two of their steps."""

import contextlib
import json
import select
import subprocess
import sys
from pathlib import Path

from bench.rig import HANG_SECONDS, Failure

_PROJECT = Path(__file__).resolve().parent.parent


class Workers:
    def __init__(self, module, argument_lists):
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_PROJECT,
            )
            for arguments in argument_lists
        ]  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def go(self):
        self._exchange()

    def halt(self):
        """Returns each worker's report on what it did since go()."""
        return self._exchange()

    def _exchange(self):
        for process in self.processes:
            process.stdin.write(b".")
            process.stdin.flush()
        replies = []
        for process in self.processes:
            if not select.select([process.stdout], [], [], HANG_SECONDS + 10)[0]:
                raise Failure(f"worker {process.pid} hangs")
            if not (line := process.stdout.readline()):
                raise Failure(f"worker {process.pid} ended with status {process.wait()}")
            replies.append(json.loads(line))
        return replies
