"""Repositories in a pair of mounts."""

import re
import uuid

KINDS = {
    "plain": "git init -q -b main",
    "SHA-256": "git init -q -b main --object-format=sha256",
    "split index": "git init -q -b main; git config core.splitIndex true; git config splitIndex.maxPercentChange 100",
    "index version 4": "git init -q -b main; git config index.version 4",
    "sparse index": (
        "git init -q -b main; mkdir -p far/away; echo 1 > far/away/f; git add far; git commit -qm far;"
        " git sparse-checkout set --sparse-index near"
    ),
}


def commit(name):
    return f"echo {name} > {name}; git add {name}; git commit -qm {name} -- {name}"


START = f"{KINDS['plain']}; {commit('first')}"


def step(pair, script, actor=None):
    command = ["bash", "-euc", script]
    ran = pair.main.run(command, actor=actor or uuid.uuid4().hex, environment=pair.ours.machine.environment)
    assert ran.exit_status == 0
    return ran.step


def state(mount, directory="."):
    """The branch, the subjects of its commits, and the status. It also checks the repository."""
    script = "git fsck --strict --no-dangling 2>&1; git branch --show-current; git log --topo-order --format=%s"
    return " ".join(mount.sh(f"cd {directory}; {script}; git status --short").splitlines())


def commands_in(warnings):
    return [match[1] for warning in warnings if (match := re.search(r"\. To [^:]+: (.*)", warning, re.DOTALL))]
