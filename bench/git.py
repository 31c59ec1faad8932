"""Reading and taking back an agent's work in a small and in a large git repository."""

import subprocess
from pathlib import Path

import pgfs
from bench.lab import COMMAND_SECONDS, Lab, Samples, expect, unique
from bench.report import Table, duration, number
from bench.savepoints import project

_FILES, _COMMITS, _SMALLER = 50_000, 5_000, 100
_EDITED = "src/0/0/0.txt"


def repository(lab: Lab, files: int, commits: int) -> Path:
    """After the first, each commit adds a line to one file. All objects are packed."""
    top = lab.path("repository")
    lab.sh(f"cp -a {project(lab, files)} {top}; cd {top}; git init -qb main; git config gc.auto 0", lab.work)
    lab.sh("echo node_modules > .gitignore; git add -A; git commit -qm first", top)
    names, stream = sorted(str(file.relative_to(top)) for file in top.rglob("*.txt")), []
    for count, name in zip(range(1, commits), names[1:], strict=False):
        text = (top / name).read_text() + f"\nline {count}"
        stream.append(
            f"commit refs/heads/main\ncommitter a <a@example.com> {1_700_000_000 + count} +0000\ndata 4\nedit\n"
        )
        stream.append("from refs/heads/main^0\n" * (count == 1) + f"M 644 inline {name}\ndata {len(text)}\n{text}\n")
    given = "".join(stream).encode()
    subprocess.run(["git", "fast-import", "--quiet"], cwd=top, input=given, check=True, timeout=COMMAND_SECONDS)
    lab.sh("git reset -q --hard; git gc -q", top)
    return top


def one_round(lab: Lab, samples: Samples, size: str, top: Path) -> None:
    def timed(what: str, *arguments: object) -> str:
        lab.settle(top)
        with samples.timing(what, size):
            return lab.command(top, *arguments)

    def agent(script: str, *options: str) -> None:
        lab.command(top, "run", "--actor", "agent", *options, "--", "sh", "-ec", script)

    name, start = unique("try"), lab.sh("git rev-parse HEAD", top)
    with samples.timing("`git status`, for comparison", size):
        lab.sh("git status", top)
    packages = f"mkdir -p node_modules/{name}; (cd node_modules/{name}; seq 1000 | xargs touch)"
    agent(f"{packages}; echo {name} >> {_EDITED}; git commit -qam edit")
    timed("`tasks`", "tasks")
    expect("the diff has the edit", name in timed("`diff --task`", "diff", "--task", "last"), True)
    timed("`revert --task` of a commit and 1,000 ignored files", "revert", "--task", "last")
    agent("git reset -q --hard HEAD~")
    lab.sh(f"git fetch -q . HEAD:refs/remotes/origin/{name}", top)
    timed("`revert --task` of a reset, after a fetch", "revert", "--task", "last")
    expect("the branch", lab.sh("git rev-parse HEAD; git status --short", top), start)

    lab.command(top, "fork", name)
    agent(f"echo 1 > {name}; git add {name}; git commit -qm fork; echo 2 >> {name}", "--branch", name)
    lab.sh(f"echo {name} >> {_EDITED}; git commit -qam main", top)
    timed("`export --git-branch`", "export", name, "--git-branch", name)
    expect("the exported file", lab.sh(f"git show {name}:{name}", top), "1\n2")
    timed("`merge`, when both sides have committed", "merge", name)
    expect("the merged file", lab.sh(f"git status --short; git add {name}; git commit -qm merged", top), f"AM {name}")


def run(lab: Lab) -> Table:
    samples, files, commits = Samples(), lab.sized(_FILES, 1000), lab.sized(_COMMITS, 300)
    for size, share in (("small", _SMALLER), ("large", 1)):
        top = repository(lab, files // share, commits // share)
        lab.command(lab.work, "init", top)
        lab.start_command_server(top)
        lab.sh("git status", top)
        for _ in range(lab.rounds):
            one_round(lab, samples, size, top)
        pgfs.unmount(top)
    table = Table("Tasks and git", ["Work", f"{files // _SMALLER:,} files", f"{files:,} files", "Ratio"])
    for what in samples.taken:
        small, large = (samples.median(what, size) for size in ("small", "large"))
        table.add(what, duration(small), duration(large), f"{number(large / small)}x")
    return table
