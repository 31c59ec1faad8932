"""An attempt of an agent loop: fork, write 10 files, read them back and delete the branch, against `git worktree`.

Each side is driven from Python, as a harness would. git neither commits nor syncs the ten files, whereas each write of
pgfs is in the database when it returns.
"""

import subprocess
from collections.abc import Callable
from pathlib import Path

import pgfs
from bench.lab import COMMAND_SECONDS, Lab, Samples, expect, unique
from bench.report import HEADER, Table, Target, duration
from bench.savepoints import project

_FILES, _WRITTEN, _QUICK_ROUNDS = 5000, 10, 5
_TARGET = Target(10, at_least=True)

Files = dict[str, bytes]


def with_git(top: Path, name: str, files: Files) -> Files:
    def git(*arguments: object) -> None:
        subprocess.run(["git", *map(str, arguments)], cwd=top, check=True, capture_output=True, timeout=COMMAND_SECONDS)

    git("worktree", "add", "-b", name, tree := top.with_name(name))
    for path, data in files.items():
        (tree / path).parent.mkdir(exist_ok=True)
        (tree / path).write_bytes(data)
    found = {path: (tree / path).read_bytes() for path in files}
    git("worktree", "remove", "--force", tree)
    git("branch", "-D", name)
    return found


def with_pgfs(main: pgfs.Workspace, name: str, files: Files, write: Callable[[pgfs.Workspace, Files], None]) -> Files:
    main.fork(name)
    with pgfs.open(name=f"{main.name}/{name}") as fork:
        write(fork, files)
        found = {path: fork.read("now", path) for path in files}
    main.delete_branch(name)
    return found


def separately(fork: pgfs.Workspace, files: Files) -> None:
    for path, data in files.items():
        fork.write(path, data)


def at_once(fork: pgfs.Workspace, files: Files) -> None:
    with fork.edit() as tree:
        for path, data in files.items():
            tree.write(path, data)


def run(lab: Lab) -> Table:
    size, samples, top = lab.sized(_FILES, 50), Samples(), lab.path("repository")
    source = project(lab, size)
    lab.sh(f"cp -a {source} {top}; cd {top}; git init -qb main; git config gc.auto 0", lab.work)
    lab.sh("git add -A; git commit -qm first; git gc -q", top)
    existing = sorted(str(file.relative_to(source)) for file in source.rglob("*.txt"))
    ways = {"ten calls of `write()`": separately, "one `edit()`": at_once}
    with pgfs.create(unique("loop"), source) as main:
        for turn in range(lab.rounds * _QUICK_ROUNDS):
            for way in ("git", *ways):
                # Half of them overwrite files all over the tree, and half are new.
                name, old = unique("try"), existing[turn :: size // (_WRITTEN // 2)][: _WRITTEN // 2]
                wanted = old + [f"new/{number}.txt" for number in range(_WRITTEN - len(old))]
                files = {path: f"{name} {path}\n".encode() * 64 for path in wanted}
                lab.make_durable(lab.work)
                with samples.timing("attempt", way):
                    found = with_git(top, name, files) if way == "git" else with_pgfs(main, name, files, ways[way])
                expect("the files that were read back", found, files)
        expect("the origin", main.read("now", existing[0]), (source / existing[0]).read_bytes())
    table = Table(f"An attempt on {size:,} files, without a mount", ["Writing with", "`git worktree`", "pgfs", *HEADER])
    for way in ways:
        git, own = samples.median("attempt", "git"), samples.median("attempt", way)
        table.add(way, duration(git), duration(own), *_TARGET.judge(git / own))
    return table
