"""Savepoints, rollbacks, forks and adoption of a large project, against git used for the same."""

import os
import random
import shutil
import time
from pathlib import Path

import pgfs
from bench.lab import Lab, Samples, expect, unique
from bench.report import HEADER, Table, Target, duration, number
from tests.support.harness import PGFS

_FILES_PER_DIRECTORY, _DIRECTORIES_PER_PACKAGE = 20, 50
_EDITED = "src/0/0/0.txt"
_QUICK_ROUNDS = 3
"""For each round of slow work."""
_COMMIT, _RESET = "git add -A && git commit -qm saved", "git reset -q --hard && git clean -qfd"
_SAVE, _UNDO = "savepoint after one edit", "rollback of one edit"
_RUN = "`run --branch` on an unmounted fork, until its program starts"
_REMOVAL, _FORK, _INIT = "rollback of `rm -rf`", "`fork --mount`; `git worktree add`", "`init`; git's first commit"


def project(lab: Lab, files: int) -> Path:
    """Files of about 2 KB, each with its own content."""
    top, unfinished = lab.kept / f"project-{files}", lab.path("project")
    if not top.exists():
        chance = random.Random(0)
        words = [chance.randbytes(4).hex() for _ in range(2000)]
        for file in range(files):
            directory = file // _FILES_PER_DIRECTORY
            path = unfinished / f"src/{directory // _DIRECTORIES_PER_PACKAGE}/{directory}/{file}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(" ".join(chance.choices(words, k=chance.randrange(20, 400))))
        unfinished.rename(top)
    return top


class Contest:
    """One round, on two new copies of the project."""

    def __init__(self, lab: Lab, samples: Samples, files: int) -> None:
        self.lab, self.samples, self.files = lab, samples, files
        self.parent = lab.path("contest")
        self.parent.mkdir()
        self.git, self.mount = self.parent / "git", self.parent / unique("project")

    def run(self) -> None:
        self.adopt()
        self.lab.start_command_server(self.mount)
        with pgfs.open(self.mount) as workspace:
            for _ in range(_QUICK_ROUNDS):
                self.one_edit(workspace)
        self.removal()
        self.fork()
        pgfs.unmount(self.mount)
        self.lab.machine.daemons.clear()
        shutil.rmtree(self.parent)

    def with_git(self, what: str, script: str) -> None:
        with self.samples.timing(what, "git"):
            self.lab.sh(script, self.git)

    def with_pgfs(self, what: str, *arguments: object) -> None:
        with self.samples.timing(what, "command"):
            self.lab.command(self.mount, *arguments)

    def walk(self, *tops: Path) -> None:
        """Also fills the kernel's caches."""
        for top in tops:
            expect(f"files in {top.name}", self.lab.count_files(top), self.files)
        os.sync()

    def adopt(self) -> None:
        for copy in (self.git, self.mount):
            shutil.copytree(project(self.lab, self.files), copy)
        self.walk(self.git, self.mount)
        self.with_git(_INIT, f"git init -q && git config gc.auto 0 && {_COMMIT}")
        os.sync()
        with self.samples.timing(_INIT, "command"):
            self.lab.command(self.parent, "init", self.mount)
        with pgfs.open(self.mount) as workspace:
            self.lab.machine.daemons += [mount.pid for mount in workspace.status().mounts]
        expect("files in git", int(self.lab.sh("git ls-files | wc -l", self.git)), self.files)
        self.walk(self.git, self.mount)
        self.lab.sh("git status", self.git)  # git reads again the files that are as new as its index

    def one_edit(self, workspace: pgfs.Workspace) -> None:
        ways = {
            "git": (self.git, lambda: self.lab.sh(_COMMIT, self.git), lambda: self.lab.sh(_RESET, self.git)),
            "command": (
                self.mount,
                lambda: self.lab.command(self.mount, "savepoint"),
                lambda: self.lab.command(self.mount, "rollback"),
            ),
            "own process": (
                self.mount,
                lambda: self.lab.machine.execute([*PGFS, "savepoint"], cwd=self.mount),
                lambda: self.lab.machine.execute([*PGFS, "rollback"], cwd=self.mount),
            ),
            "API": (self.mount, workspace.savepoint, workspace.rollback),
        }
        for way, (top, save, undo) in ways.items():
            (top / _EDITED).write_text(saved := unique("saved"))
            with self.samples.timing(_SAVE, way):
                save()
            (top / _EDITED).write_text("a mistake")
            with self.samples.timing(_UNDO, way):
                undo()
            expect(f"the file after a rollback by {way}", (top / _EDITED).read_text(), saved)
            self.walk(top)

    def removal(self) -> None:
        for top in (self.git, self.mount):
            saved = (top / _EDITED).read_text()
            self.lab.sh("rm -rf src", top)
            self.lab.settle(top)
            if top == self.git:
                self.with_git(_REMOVAL, "git reset -q --hard")
            else:
                self.with_pgfs(_REMOVAL, "rollback")
            expect("a file that was removed", (top / _EDITED).read_text(), saved)
            self.walk(top)

    def fork(self) -> None:
        worktree, fork = self.parent / "worktree", self.parent / "fork"
        self.with_git(_FORK, "git worktree add -q ../worktree")
        self.walk(worktree)
        self.with_pgfs(_FORK, "fork", "attempt", "--mount", fork)
        self.walk(fork)
        expect("a file in the fork", (fork / _EDITED).read_text(), (self.mount / _EDITED).read_text())
        pgfs.unmount(fork)
        started = time.time()
        reached = self.lab.command(self.mount, "run", "--branch", "attempt", "--", "date", "+%s.%N")
        self.samples.taken[_RUN]["command"].append(float(reached) - started)
        self.samples.taken[_RUN]["git"] = self.samples.taken[_FORK]["git"]


def run(lab: Lab) -> Table:
    files, samples = lab.sized(50_000), Samples()
    for _ in range(lab.rounds):
        lab.new_database("pgfs")  # so that each `init` meets empty tables, as git does
        Contest(lab, samples, files).run()
    table = Table(f"Savepoints of {files:,} files", ["Work", "git", "pgfs", *HEADER])
    table.note = "The figure is how many times faster pgfs is. Both trees were walked just before."
    targets = [
        (_SAVE, "command", 6), (_UNDO, "command", 6), (_SAVE, "own process", None), (_UNDO, "own process", None),
        (_SAVE, "API", 50), (_UNDO, "API", 50), (_REMOVAL, "command", 40), (_FORK, "command", 12),
        (_RUN, "command", 12), (_INIT, "command", 1.5),
    ]  # fmt: skip
    for what, way, least in targets:
        git, ours = samples.median(what, "git"), samples.median(what, way)
        label = what + {"API": ", Python API", "own process": ", without the command server"}.get(way, "")
        judged = Target(least, at_least=True).judge(git / ours) if least else [f"{number(git / ours)}x"]
        table.add(label, duration(git), duration(ours), *judged)
    return table
