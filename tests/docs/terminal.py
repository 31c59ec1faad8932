"""An interactive bash on a terminal, into which commands are typed."""

import re

import pexpect

from tests.docs import pages
from tests.support.harness import COMMAND_SECONDS

# The trap also sees a failure in the middle of a loop or a list.
_SETUP = r"""
set -o pipefail -o errtrace; trap 'failed=$?' ERR; PS2=''; \
PROMPT_COMMAND='last=$?; status=${failed:-$last}; unset failed'; PS1='<ended with $status>'
"""
_PROMPT = r"<ended with (\d+)>"


class Terminal:
    def __init__(self, directory, environment):
        self._shell = pexpect.spawn(
            "bash", ["--norc", "--noprofile", "--noediting", "+o", "history", "-i"], cwd=directory,
            env=environment | {"NO_COLOR": "1", "PAGER": "cat"}, echo=False, dimensions=(1000, 200),
            encoding="utf-8", codec_errors="replace", timeout=COMMAND_SECONDS,
        )  # fmt: skip
        self._shell.delaybeforesend = None
        self.type(_SETUP.strip())

    def close(self):
        self._shell.close(force=True)

    def type(self, command, answers=(), status=0):
        """Returns what the screen then shows of it."""
        self._shell.sendline(command)
        printed = ""
        for pattern, keys in [*answers, (_PROMPT, "")]:
            found = self._shell.expect([pattern, _PROMPT, pexpect.TIMEOUT, pexpect.EOF])
            printed += self._shell.before
            assert found == 0, f"$ {command}\n{printed}\nThis did not come: {pattern}"
            if keys:
                printed += self._shell.after
                self._shell.send(keys)
        lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", printed).split("\n")
        shown = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
        ended = int(self._shell.match[1])
        assert ended == status, f"$ {command}\n{shown}It ended with {ended}, not {status}."
        print(f"$ {command}\n{shown}", end="")
        return shown

    def paste(self, script):
        for command in pages.commands(script):
            self.type(command)
