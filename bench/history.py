"""Questions and edits on a history of real source files, against git with the same edits as commits."""

import contextlib
import itertools
import os
import random
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pgfs
from bench.lab import Lab, Samples, expect
from bench.report import HEADER, Table, duration, number, slowdown

_FILES_PER_PACKAGE, _LARGEST_FILE, _FILES_PER_STEP, _ACTORS = 3000, 64 << 10, 100, 3
_FEW_STEPS, _MANY_STEPS, _MANY_PACKAGES = 3, 300, 15
_QUICK_ROUNDS = 3
"""For each round of slow work."""
_DIRECTORY, _FILE, _NEW_FILE = "notes", "notes/0.py", "notes/new.py"
_QUESTIONS = {
    "`diff -- FILE`": ("diff", "start", "now", "--", _FILE),
    "`diff -- DIRECTORY`": ("diff", "start", "now", "--", _DIRECTORY),
    "`du DIRECTORY`": ("du", _DIRECTORY),
    "`grep PATTERN FILE`": ("grep", "step", _FILE),
    "`log -n 10`": ("log", "-n", 10),
    "`log FILE`": ("log", _FILE),
}
_MERGE = "`merge` of one new file from an old fork"
_STAT, _RESTORE = "`diff --stat`", "`restore REF .`"
_LOG, _LOG_NAMES = "`log`; `git log --stat`", "`log`; `git log --name-status`"
_ARCHIVE, _EXPORT = "`export` to a tar file; `git archive`", "`export` to a directory; `git archive | tar -x`"
_UNDO, _LATE_UNDO, _REVERT = "`undo` of the restore", "the same after another write", "`revert --actor`"


def sources(count: int) -> dict[str, bytes]:
    """Python files of the standard library and of the installed packages, by their paths."""
    tops = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
    found = ((top, file) for top in tops for file in sorted(top.rglob("*.py")))
    small = ((top, file) for top, file in found if file.is_file() and file.stat().st_size <= _LARGEST_FILE)
    return {str(file.relative_to(top)): file.read_bytes() for top, file in itertools.islice(small, count)}


class Project:
    """The same history in a workspace and in a git repository. Both are kept for the next run."""

    def __init__(self, lab: Lab, name: str, packages: int, steps: int) -> None:
        self.lab, self.packages, self.steps = lab, packages, steps
        self.git = lab.kept / f"{name}-{lab.scale:g}"
        self._database = lab.kept_database(name, self._fill)

    @contextlib.contextmanager
    def mounted_copy(self, database: str) -> Iterator[Path]:
        """Edits go to a copy, so that each run meets the same history."""
        copying = f"create database {database} template {self._database} strategy file_copy"
        self.lab.sql(f"drop database if exists {database} with (force); {copying}", "template1")
        with self.lab.mounted("project", self.lab.dsn(database)) as (mount, _):
            self.lab.start_command_server(mount)
            yield mount
        self.lab.sql(f"drop database {database} with (force)", "template1")

    def _fill(self, database: str) -> None:
        lab, chance, dsn = self.lab, random.Random(0), self.lab.dsn(database)
        shutil.rmtree(self.git, ignore_errors=True)
        library = sources(lab.sized(_FILES_PER_PACKAGE, 50))
        originals = {f"package{n}/{path}": text for n in range(self.packages) for path, text in library.items()}
        files = list(originals)
        originals |= {f"{_DIRECTORY}/{n}.py": text for n, text in enumerate(list(library.values())[:10])}
        for path, text in originals.items():
            (self.git / path).parent.mkdir(parents=True, exist_ok=True)
            (self.git / path).write_bytes(f"# {path}\n".encode() + text)  # so that no two files are equal
        commits = lab.path("commits")
        with lab.mounted("project", dsn) as (mount, _), pgfs.open(mount) as workspace, commits.open("wb") as stream:
            workspace.import_(self.git)
            workspace.savepoint("start")
            workspace.fork("old")
            self._commit(stream, "start", list(originals))
            for step in range(self.steps):
                picked = chance.sample(range(len(files)), lab.sized(_FILES_PER_STEP, 10))
                changed = [_FILE] * (step < _FEW_STEPS) + [files[index] for index in picked]
                with workspace.step("edit", actor=f"agent{step % _ACTORS}"):
                    for path in changed:
                        self._edit(mount, path, step, chance)
                    files[picked[0]] = renamed = f"{files[picked[0]]}.{step}"
                    for top in (mount, self.git):
                        (top / changed[-len(picked)]).rename(top / renamed)
                self._commit(stream, str(step), [*changed, renamed])
            workspace.savepoint("end")
        with lab.mounted("project/old", dsn) as (mount, _):
            (mount / _NEW_FILE).write_text("new\n")
        lab.sh("git init -qb main && git config gc.auto 0", self.git)
        lab.sh(f"git fast-import --quiet --depth=0 <{commits} && rm {commits} && git reset -q", self.git)
        lab.sh(f"git tag start HEAD~{self.steps} && git tag end && git repack -adq --window=0", self.git)

    def _edit(self, mount: Path, path: str, step: int, chance: random.Random) -> None:
        lines = (self.git / path).read_bytes().splitlines(keepends=True)
        lines.insert(chance.randrange(len(lines)), f"# step {step}\n".encode())
        for top in (mount, self.git):
            (top / path).write_bytes(b"".join(lines))

    def _commit(self, stream: BinaryIO, message: str, paths: list[str]) -> None:
        """Adds a commit of these paths, as they are now, to the input of `git fast-import`."""
        stream.write(f"commit refs/heads/main\ncommitter bench <> 0 +0000\ndata {len(message)}\n{message}\n".encode())
        for path in paths:
            if (self.git / path).exists():
                content = (self.git / path).read_bytes()
                stream.write(f"M 644 inline {path}\ndata {len(content)}\n".encode() + content)
            else:
                stream.write(f"D {path}\n".encode())


class Contest:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.samples = lab, Samples()

    def pgfs(self, what: str, where: str, mount: Path, *arguments: object) -> str:
        with self.samples.timing(what, where):
            return self.lab.command(mount, *arguments)

    def git(self, what: str, repository: Path, script: str) -> str:
        with self.samples.timing(what, "git"):
            return self.lab.sh(script, repository)

    def questions(self, mounts: dict[str, Path]) -> None:
        for what, arguments in _QUESTIONS.items():
            for size, mount in mounts.items():
                answer = self.pgfs(what, size, mount, *arguments)
                expect(f"whether {what} names a file", ".py" in answer, True)
        for size, mount in mounts.items():
            self.pgfs(_MERGE, size, mount, "merge", "old")
            expect("the merged file", (mount / _NEW_FILE).read_text(), "new\n")
            self.lab.command(mount, "rollback", "end")

    def readings(self, mount: Path, git: Path) -> None:
        ours = self.pgfs(_STAT, "pgfs", mount, "diff", "--stat", "start", "end")
        theirs = self.git(_STAT, git, "git diff --stat start end")
        expect("the last line of --stat", ours.splitlines()[-1].strip(), theirs.splitlines()[-1].strip())
        self.pgfs(_LOG, "pgfs", mount, "log")
        self.samples.taken[_LOG_NAMES]["pgfs"] = self.samples.taken[_LOG]["pgfs"]
        self.git(_LOG, git, "git log --stat")
        self.git(_LOG_NAMES, git, "git log --name-status")
        (out := self.lab.path("export")).mkdir()
        self.pgfs(_ARCHIVE, "pgfs", mount, "export", "end", out / "pgfs.tar")
        self.git(_ARCHIVE, git, f"git archive -o {out}/git.tar end")
        os.sync()
        self.pgfs(_EXPORT, "pgfs", mount, "export", "end", out / "pgfs")
        os.sync()
        self.git(_EXPORT, git, f"mkdir {out}/git && git archive end | tar -xC {out}/git")
        self.lab.sh("diff -r pgfs git", out)
        shutil.rmtree(out)

    def edits(self, mount: Path, git: Path) -> None:
        def differences(ref: str) -> list[str]:
            return self.lab.command(mount, "diff", "--name-status", ref).splitlines()

        def restore() -> None:
            os.sync()
            self.pgfs(_RESTORE, "pgfs", mount, "restore", "start", ".")

        self.lab.sh("git reset -q --hard end", git)
        os.sync()
        self.git(_RESTORE, git, "git restore --source start --staged --worktree .")
        restore()
        expect("differences after the restore", differences("start"), [])
        self.pgfs(_UNDO, "pgfs", mount, "undo")
        expect("differences after the undo", differences("end"), [])
        restore()
        self.pgfs(_UNDO, "rollback", mount, "rollback", "end")
        restore()
        (mount / _NEW_FILE).write_text("new\n")
        self.pgfs(_LATE_UNDO, "pgfs", mount, "undo")
        expect("differences after the later undo", differences("end"), [f"A\t{_NEW_FILE}"])

    def revert(self, mount: Path) -> None:
        self.pgfs(_REVERT, "pgfs", mount, "revert", "--actor", "agent0", "--ours")
        expect("the reverted actor's line", "# step 0\n" in (mount / _FILE).read_text(), False)


def run(lab: Lab) -> Table:
    small = Project(lab, "history_small", 1, _FEW_STEPS)
    large = Project(lab, "history_large", lab.sized(_MANY_PACKAGES), lab.sized(_MANY_STEPS, _FEW_STEPS))
    contest = Contest(lab)
    with small.mounted_copy("small") as few, large.mounted_copy("large") as many:
        files = lab.count_files(many)
        for _ in range(_QUICK_ROUNDS * lab.rounds):
            contest.questions({"small": few, "large": many})
    with large.mounted_copy("large") as mount:
        for _ in range(lab.rounds):
            contest.readings(mount, large.git)
    for _ in range(lab.rounds):
        with large.mounted_copy("large") as mount:
            contest.edits(mount, large.git)
        with large.mounted_copy("large") as mount:
            contest.revert(mount)

    median = contest.samples.median
    table = Table(f"History of {files:,} files and {large.steps} steps", ["Work", "Against", "That", "pgfs", *HEADER])
    for what in (*_QUESTIONS, _MERGE):
        table.add(what, f"{small.steps} steps", *slowdown(median(what, "small"), median(what, "large"), 2))
    for what in (_STAT, _LOG, _LOG_NAMES, _RESTORE, _ARCHIVE, _EXPORT):
        table.add(what, "git", *slowdown(median(what, "git"), median(what, "pgfs"), 1.5))
    rollback = median(_UNDO, "rollback")
    table.add(_UNDO, "`rollback`", *slowdown(rollback, median(_UNDO, "pgfs"), 2))
    for what in (_LATE_UNDO, _REVERT):
        seconds = median(what, "pgfs")
        table.add(what, "`rollback`", duration(rollback), duration(seconds), f"{number(seconds / rollback)}x")
    return table
