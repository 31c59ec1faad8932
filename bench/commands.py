"""The commands through the CLI, the Python API, MCP, SQL and the console, on a small and a large real project."""

import contextlib
import itertools
import os
import random
import re
import shlex
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import asyncpg

import pgfs
from bench.lab import Lab, Samples, expect, say, unique
from bench.report import Table, number
from pgfs.store.pg.trio_bridge import Bridge
from tests.support.consoles import Console
from tests.support.mcp_client import connected

WAYS = ("CLI", "API", "MCP", "SQL", "console")
_SIZES = {"small": (1_000, 20), "large": (20_000, 300)}
"""Files and steps."""
_EDITS_PER_STEP, _LARGEST_FILE = 5, 1 << 20
_QUICK_SECONDS = 0.3
"""Slower work is timed only once."""
_FILE, _DIRECTORY, _MARK = "python/json/decoder.py", "python/json", "edited in step"


@dataclass
class Work:
    """How each front end does one thing. `{new}` stands for an unused name, and `{out}` for an unused path."""

    label: str
    cli: str
    api: Callable[..., object] | None = None
    mcp: tuple[str, dict[str, Any]] | None = None
    sql: str | None = None
    console: tuple[str, dict[str, Any]] | None = None
    shows: str = ""
    """A pattern that each answer must match."""
    before: Callable[["Project"], object] | None = None
    leaves: Callable[["Project"], bool] | None = None
    """What must be true afterwards."""


@dataclass
class Project:
    top: Path
    workspace: pgfs.Workspace
    files: list[Path]
    names: dict[str, str] = field(default_factory=dict)

    def spoil(self) -> None:
        """One step that changes one file, after a savepoint."""
        self.workspace.savepoint(self.names["new"])
        with self.workspace.step("edit", actor=self.names["new"]) as step:
            (self.top / _FILE).write_text("a mistake\n")
        self.names["step"] = str(step.number)

    def is_spoiled(self) -> bool:
        return (self.top / _FILE).read_text() == "a mistake\n"

    def is_mended(self) -> bool:
        return _MARK in (self.top / _FILE).read_text()

    def spoil_and_undo(self) -> None:
        self.spoil()
        self.workspace.restore(self.names["new"], _FILE)
        self.workspace.undo()

    def add_on_a_fork(self) -> None:
        self.workspace.fork(name := self.names["new"], at="init")
        self.workspace.run(["sh", "-c", f"echo new >{name}"], branch=name)

    def has_new_file(self) -> bool:
        return (self.top / self.names["new"]).exists()

    def has_new_branch(self) -> bool:
        return self.names["new"] in [branch.name for branch in self.workspace.branches()]

    def has_output(self) -> bool:
        return Path(self.names["out"]).stat().st_size > 0

    def back_up(self) -> None:
        if "backup" not in self.names:
            self.workspace.backup(self.names.setdefault("backup", self.names["out"]))


_HERE = "workspace = '{name}' and branch = 'main'"
_STEM = Path(_FILE).name
# fmt: off
WORK = [
    Work("status", "status", lambda w, n: w.status(), shows="main"),
    Work("savepoints", "savepoints", lambda w, n: w.savepoints(), ("savepoints", {"limit": 200}),
         f"select * from pgfs.savepoints where {_HERE}", shows="init"),
    Work("branches", "branches", lambda w, n: w.branches(), ("branches", {}), None, ("/branches", {}), "main"),
    Work("latest 20 steps", "steps -n 20", lambda w, n: w.steps(limit=20), ("steps", {}),
         f"select * from pgfs.steps where {_HERE} order by step desc limit 20", ("/", {}), "agent-1"),
    Work("latest 20 changes", "log -n 20", lambda w, n: list(w.log(limit=20)), ("log", {"limit": 20}),
         f"select path, actor from pgfs.file_history where {_HERE} order by changed_at desc limit 20", shows="agent-"),
    Work("log of one file", f"log {_FILE}", lambda w, n: list(w.log(_FILE)), ("log", {"path": _FILE}),
         f"select version, actor from pgfs.file_history where {_HERE} and path = '/{_FILE}'",
         ("/versions", {"path": _FILE}), "agent-1"),
    Work("log of everything", "log", lambda w, n: list(w.log()),
         sql=f"select path, actor from pgfs.file_history where {_HERE}", shows="agent-1"),
    Work("deleted files", "log --deleted", lambda w, n: list(w.deleted()), ("log", {"deleted": True}),
         f"select path from pgfs.file_history where {_HERE} and change = 'deleted'", ("/deleted", {}), "scratch"),
    Work("diff of one file", f"diff init -- {_FILE}", lambda w, n: list(w.patches("init", "now", [_FILE])),
         ("diff", {"old": "init", "paths": [_FILE]}), None, ("/diff", {"from": "init", "path": _FILE}), _STEM),
    Work("all changed paths", "diff --name-status init", lambda w, n: w.diff("init"),
         ("diff", {"old": "init", "names_only": True}), "select * from pgfs.diff('{name}', 'init', 'now')",
         ("/diff", {"from": "init"}), r"\.(py|h)\b"),
    Work("diff of everything", "diff init", lambda w, n: list(w.patches("init")), shows=_STEM),
    Work("ls", f"ls init {_DIRECTORY}", lambda w, n: w.ls("init", _DIRECTORY),
         ("ls", {"ref": "init", "path": _DIRECTORY}),
         f"select path from pgfs.tree('{{name}}', 'init', '/{_DIRECTORY}')",
         ("/files", {"at": "init", "path": _DIRECTORY}), _STEM),
    Work("cat", f"cat init {_FILE}", lambda w, n: w.read("init", _FILE), ("read", {"ref": "init", "path": _FILE}),
         f"select pgfs.read('{{name}}', '/{_FILE}', 'init')", ("/files", {"at": "init", "path": _FILE}), "JSONDecoder"),
    Work("blame", f"blame {_FILE}", lambda w, n: w.blame(_FILE), console=("/blame", {"path": _FILE}), shows="agent-1"),
    Work("grep in one file", f"grep '{_MARK}' {_FILE}", lambda w, n: list(w.grep(_MARK, [_FILE])),
         sql=f"select path from pgfs.file_history where {_HERE} and path = '/{_FILE}' and text like '%{_MARK}%'",
         shows=_STEM),
    Work("grep in everything", f"grep '{_MARK} 1$'", lambda w, n: list(w.grep(f"{_MARK} 1$")),
         sql=f"select path from pgfs.file_history where {_HERE} and text like '%{_MARK} 1%'", shows=_STEM),
    Work("du of one directory", f"du {_DIRECTORY}", lambda w, n: w.du(_DIRECTORY, totals=False), shows=_STEM),
    Work("du of everything", "du", lambda w, n: w.du(), console=("/storage", {}), shows="python"),
    Work("hash", "hash", lambda w, n: w.hash()),
    Work("check", "check", lambda w, n: w.check()),
    Work("savepoint", "savepoint {new}", lambda w, n: w.savepoint(n["new"]), ("savepoint", {"name": "{new}"}),
         console=("/savepoint", {"name": "{new}"}), leaves=lambda p: bool(p.workspace.version(p.names["new"]))),
    Work("rollback of one edit", "rollback {new}", lambda w, n: w.rollback(n["new"]),
         console=("/rollback", {"to": "{new}"}), before=Project.spoil, leaves=Project.is_mended),
    Work("restore of one file", f"restore {{new}} {_FILE}", lambda w, n: w.restore(n["new"], _FILE),
         ("restore", {"ref": "{new}", "paths": [_FILE]}), console=("/restore", {"at": "{new}", "path": _FILE}),
         before=Project.spoil, leaves=Project.is_mended),
    Work("revert of one step", "revert --actor {new}", lambda w, n: w.revert(actor=n["new"]),
         ("revert", {"actor": "{new}"}), console=("/revert", {"actor": "{new}"}), before=Project.spoil,
         leaves=Project.is_mended),
    Work("undo of one step", "undo step:{step}", lambda w, n: w.undo(f"step:{n['step']}"),
         ("undo", {"ref": "step:{step}"}), console=("/undo", {"target": "step:{step}"}), before=Project.spoil,
         leaves=Project.is_mended),
    Work("redo", "redo", lambda w, n: w.redo(), console=("/redo", {}), before=Project.spoil_and_undo,
         leaves=Project.is_mended),
    Work("run", "run -- touch {new}", lambda w, n: w.run(["touch", n["new"]]), leaves=Project.has_new_file),
    Work("fork", "fork {new}", lambda w, n: w.fork(n["new"]), ("fork", {"name": "{new}"}),
         console=("/fork", {"name": "{new}"}), leaves=Project.has_new_branch),
    Work("run on an unmounted fork", "run --branch {new} -- true", lambda w, n: w.run(["true"], branch=n["new"]),
         before=lambda p: p.workspace.fork(p.names["new"])),
    Work("review of one new file", "review {new}", lambda w, n: w.review(n["new"]), before=Project.add_on_a_fork),
    Work("merge of one new file", "merge {new}", lambda w, n: w.merge(n["new"]), ("merge", {"branch": "{new}"}),
         console=("/merge", {"source": "{new}"}), before=Project.add_on_a_fork, leaves=Project.has_new_file),
    Work("delete of a branch", "delete branch {new} -y", lambda w, n: w.delete_branch(n["new"]),
         console=("/delete-branch", {"name": "{new}"}), before=lambda p: p.workspace.fork(p.names["new"]),
         leaves=lambda p: not p.has_new_branch()),
    Work("import of one directory", f"import {{original}}/{_DIRECTORY} {{new}}",
         lambda w, n: w.import_(f"{n['original']}/{_DIRECTORY}", n["new"]), leaves=Project.has_new_file),
    # The rest take long, and the API runs the same code.
    Work("export", "export now {out}.tar", leaves=lambda p: Path(f"{p.names['out']}.tar").exists()),
    Work("backup", "backup {out}", leaves=Project.has_output),
    Work("backup verify", "backup verify {backup}", before=Project.back_up),
    Work("backup restore", "backup restore {backup} --as {new}", before=Project.back_up),
    Work("drill", "drill"),
    Work("purge of one file", "purge {new} -y", before=lambda p: (p.top / p.names["new"]).write_text("a secret"),
         leaves=lambda p: not p.has_new_file()),
    Work("gc with nothing to remove", "gc"),
]
LAST = [Work("gc of all history", "gc --keep 1s", leaves=Project.is_mended), Work("eject", "-C / eject {top}")]
# fmt: on


def _sources() -> Iterator[tuple[Path, Path]]:
    """Real files and their places in the project: Python's library, the installed packages, and C headers."""
    library = Path(sysconfig.get_path("stdlib"))
    roots = {
        _DIRECTORY: library / "json", "python": library, "packages": sysconfig.get_path("purelib"), "c": "/usr/include"
    }  # fmt: skip
    for place, root in roots.items():
        for directory, below, names in os.walk(root):
            below[:] = sorted(set(below) - {"__pycache__", "site-packages", "json"})
            for file in (Path(directory, name) for name in sorted(names)):
                if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
                    yield file, Path(place, file.relative_to(root))


def _work_in(project: Project, steps: int) -> None:
    """Each step rewrites a few sources, and replaces a scratch file. Every tenth is followed by a savepoint."""
    chance, sources = random.Random(0), [file for file in project.files if file.suffix in (".py", ".h")]
    for step in range(1, steps + 1):
        with project.workspace.step("edit", actor=f"agent-{step % 2}"):
            for file in {Path(_FILE), *chance.choices(sources, k=_EDITS_PER_STEP - 1)}:
                lines = (project.top / file).read_bytes().split(b"\n")
                lines.insert(chance.randrange(len(lines)), f"# {_MARK} {step}".encode())
                (project.top / file).write_bytes(b"\n".join(lines))
            (project.top / f"scratch-{step}").write_text("for a while")
            (project.top / f"scratch-{step - 1}").unlink(missing_ok=True)
        if not step % 10:
            project.workspace.savepoint()


def _filled(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, names) for key, each in value.items()}
    return value.format(**names) if isinstance(value, str) else value


def _measure(lab: Lab, samples: Samples, size: str, files: int, steps: int) -> int:
    """Returns the number of files."""
    lab.new_database("pgfs")
    top, places = lab.path("project"), []
    for source, place in itertools.islice(_sources(), files):
        (top / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, top / place)
        places.append(place)
    with samples.timing("init", f"CLI {size}"):
        lab.command(lab.work, "init", top)
    with contextlib.ExitStack() as opened:
        workspace = opened.enter_context(pgfs.open(top))
        project = Project(top, workspace, places)
        project.names |= {"name": workspace.name, "top": str(top), "original": f"{top}.pgfs-original"}
        _work_in(project, steps)
        lab.sql("vacuum analyze")
        mcp = opened.enter_context(connected(lab.machine, cwd=top))
        console = opened.enter_context(Console(lab.machine, "-C", top))
        bridge = opened.enter_context(contextlib.closing(Bridge()))
        session = bridge.call(asyncpg.connect(lab.dsn("pgfs")))
        opened.callback(lambda: bridge.call(session.close()))

        def ask(work: Work, way: str) -> object:
            names = project.names
            match way:
                case "CLI":
                    return lab.command(top, *(_filled(word, names) for word in shlex.split(work.cli)))
                case "API":
                    return work.api(workspace, names)
                case "MCP":
                    return mcp(work.mcp[0], **_filled(work.mcp[1], names))
                case "SQL":
                    return [tuple(row) for row in bridge.call(session.fetch(_filled(work.sql, names)))]
            show = console.confirm if work.leaves else console.get
            return show(work.console[0], **_filled(work.console[1], names)).text

        def time_once(work: Work, way: str) -> float:
            project.names |= {"new": unique("new"), "out": str(lab.path("out"))}
            if work.before:
                work.before(project)
            with samples.timing(work.label, f"{way} {size}"):
                answer = ask(work, way)
            expect(f"whether {work.label} by {way} shows {work.shows}", bool(re.search(work.shows, str(answer))), True)
            expect(f"whether {work.label} by {way} had its effect", not work.leaves or work.leaves(project), True)
            return samples.taken[work.label][f"{way} {size}"][-1]

        lab.start_command_server(top)
        for work, way in itertools.product(WORK, WAYS):
            if getattr(work, way.lower()):
                for _ in range(1 if work.before is Project.add_on_a_fork else lab.rounds):
                    if time_once(work, way) > _QUICK_SECONDS:
                        break
        time.sleep(1)  # so that gc finds everything old enough
        for work in LAST:
            time_once(work, "CLI")
    return len(places)


def run(lab: Lab) -> Table:
    samples, sizes = Samples(), []
    for size, (files, steps) in _SIZES.items():
        say(f"the {size} project")
        steps = lab.sized(steps, least=2)
        sizes.append(f"{_measure(lab, samples, size, lab.sized(files, least=20), steps):,} files and {steps} steps")
    table = Table("Commands", ["Milliseconds: small / large", *WAYS])
    table.note = f"The small project has {sizes[0]}, and the large one {sizes[1]}."
    for label, taken in samples.taken.items():
        cells = (
            " / ".join(
                number(1000 * samples.median(label, f"{way} {size}")) for size in _SIZES if f"{way} {size}" in taken
            )
            for way in WAYS
        )
        table.add(label, *cells)
    return table
