"""Acts as Claude Code in this directory. An argument is a shell command, or `write PATH TEXT`."""

import contextlib
import os
import sys
from pathlib import Path

from tests.support.agent import Agent
from tests.support.harness import AGENT_HOMES, Machine, Mount

if __name__ == "__main__":
    mount = Mount(Machine(os.environ["PGFS_HOME"], Path.home()), Path.cwd())
    for name in AGENT_HOMES:  # the reader's settings are in the home
        del mount.machine.environment[name]
    with contextlib.closing(Agent(mount, "claude")) as agent:
        agent.event("UserPromptSubmit", prompt="Lower the timeout")
        for call in sys.argv[1:]:
            if call.startswith("write "):
                assert agent.write(*call.split(" ", 2)[1:]) is None
            else:
                outcome = agent.shell(call)
                assert outcome[0] == 0, outcome
