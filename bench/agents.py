"""A hook against a bare start of Python, and reverts against the work that they take back."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pgfs
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, duration, number, slowdown
from pgfs.api.agents import hooks

_QUICK_ROUNDS = 30
_CALLS = {
    "a shell command": {"tool_name": "Bash", "tool_input": {"command": "cd src && pytest -q 2>&1 | tail -20"}},
    "a 20 KB write": {"tool_name": "Write", "tool_input": {"file_path": "f", "content": "value = f(x)  # ok\n" * 1000}},
    "a risky command": {"tool_name": "Bash", "tool_input": {"command": "rm -rf build"}},
}


def play_agent(rounds: int) -> None:
    """In a process of its own, since whatever runs a hook counts as an agent from then on."""
    installed, samples = json.loads(Path(".claude/settings.json").read_text())["hooks"], Samples()

    def fire(label: str, event: str, **fields: object) -> None:
        text = json.dumps({"hook_event_name": event, "session_id": "bench", "cwd": str(Path.cwd()), **fields}).encode()
        with samples.timing(label, "python"):
            subprocess.run([sys.executable, "-c", "pass"], input=text, capture_output=True, check=True)
        with samples.timing(label, "hook"):
            subprocess.run(installed[event][0]["hooks"][0]["command"], shell=True, input=text, capture_output=True)

    for turn in range(rounds):
        fire("at a prompt", "UserPromptSubmit", prompt="go on")
        for name, call in _CALLS.items():
            fire(f"before {name}", "PreToolUse", tool_use_id=f"{name} {turn}", **call)
            Path("f").write_text(f"{name} {turn}")
            fire(f"after {name}", "PostToolUse", tool_use_id=f"{name} {turn}", tool_response="ok\n" * 500, **call)
        fire("after a task", "Stop")
    print(json.dumps({label: [samples.median(label, who) for who in ("python", "hook")] for label in samples.taken}))


def time_hooks(lab: Lab, table: Table) -> None:
    rounds = lab.sized(lab.rounds * _QUICK_ROUNDS, 2)
    with lab.mounted(unique("hooks")) as (top, _), pgfs.open(top) as workspace:
        hooks.install("claude", top, project=True)
        program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import bench.agents as a"
        done = lab.machine.execute([sys.executable, "-c", f"{program}; a.play_agent({rounds})"], cwd=top, timeout=600)
        expect("steps", [(s.status, s.files) for s in workspace.steps()], [("done", 1)] * rounds * len(_CALLS))
        expect("savepoints", len(workspace.savepoints()), 2 * rounds)
    for label, (python, hook) in json.loads(done.stdout).items():
        table.add(f"hook {label}; `python -c pass`", *slowdown(python, hook, 3))


def time_reverts(lab: Lab, table: Table) -> None:
    files, turns = lab.sized(20_000, 100), lab.sized(500, 5)
    make = (
        f"for d in $(seq {files // 100}); do mkdir -p big/$d; for f in {{1..100}}; do echo $d$f >big/$d/$f; done; done"
    )
    edit = "sed -i -e '/^{1}$/s/$/ {0}/' shared"
    scripts = {
        f"writing {files:,} files": [("agent", make)],
        f"`rm -r` of {files:,} files": [("agent", "rm -r big")],
        f"{turns:,} edits of a file, each followed by a person's": [
            (who, edit.format(who, 2 * turn + offset))
            for turn in range(turns)
            for offset, who in ((1, "agent"), (2, "p"))
        ],
    }
    with lab.mounted(unique("reverts")) as (top, _), pgfs.open(top) as workspace:
        lab.sh(f"seq {2 * turns} > shared", top)
        for label, parts in scripts.items():
            since, started = workspace.version(), time.perf_counter()
            lines = "\n".join(f"PGFS_ACTOR={who} bash -c {shlex.quote(script)}" for who, script in parts)
            lab.machine.execute(["bash", "-e"], input=lines, cwd=top, timeout=600)
            worked, started = time.perf_counter() - started, time.perf_counter()
            workspace.revert(actor="agent", since=since)
            reverted = time.perf_counter() - started
            table.add(
                f"revert of {label}; that work", duration(worked), duration(reverted), f"{number(reverted / worked)}x"
            )
            expect("files", lab.count_files(top), 1 + files * (label != next(iter(scripts))))
            if label.startswith("writing"):
                workspace.undo()
        expect("edits", [word for word in (top / "shared").read_text().split() if word.isalpha()], ["p"] * turns)


def run(lab: Lab) -> Table:
    table = Table("Agents", ["Work; against", "That", "pgfs", *HEADER])
    time_hooks(lab, table)
    time_reverts(lab, table)
    return table
