"""After each command, the next incremental build gives the same program as a clean build.

One tree holds a project for each tool, with a .gitignore and without, so that they share each command.
"""

import functools
import subprocess
import tempfile

import pytest

from tests.support.builds import TOOLS, building, writing

pytestmark = pytest.mark.timeout(1500)  # for the mounts that all these share

PROJECTS = {f"{tool}-{kind}": tool for tool in TOOLS for kind in ("ignoring", "plain")}
# Python's bytecode cannot tell two edits of one size in one second apart. So only pgfs brings back the same size.
FIRST, UNBUILT, WORKED = "first", "not-yet-built", "worked"


@functools.cache
def clean_build(tool, library, main):
    own = TOOLS[tool]
    script = writing("p", own.fixed) + writing("p", own.library, library) + writing("p", own.main, main)
    with tempfile.TemporaryDirectory() as top:
        command = ["bash", "-euc", script + building("p", tool, "out")]
        said = subprocess.run(command, cwd=top, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout
    assert said.split()[1:3] == [library, main]
    return said.split()[1:]


class Scene:
    def __init__(self, pair, scratch, is_inside, is_built):
        self.pair, self.scratch, self.is_inside, self.is_built = pair, scratch, is_inside, is_built
        self.library = FIRST if is_built else UNBUILT

    def editing(self, part, word=""):
        return "".join(writing(name, getattr(TOOLS[tool], part), word) for name, tool in PROJECTS.items())

    def building(self, side="ours"):
        outs = {name: "out" if self.is_inside else self.scratch / side / name for name in PROJECTS}
        return "".join(building(name, tool, outs[name]) for name, tool in PROJECTS.items())

    def start(self, builds=True):
        script = self.editing("fixed") + self.editing("library", FIRST) + self.editing("main", FIRST)
        for name in (name for name in PROJECTS if name.endswith("ignoring")):
            script += (
                f"printf 'out/\\n__pycache__/\\nCargo.lock\\n' >{name}/.gitignore; git init -q --template= {name}\n"
            )
            script += f"git -C {name} add -A\n"
        self.pair.ours.sh(script + self.building() * builds)

    def edit_without_building(self):
        if not self.is_built:
            self.pair.ours.sh(self.editing("library", UNBUILT))

    def save(self):
        self.start()
        self.edit_without_building()
        return self.pair.main.savepoint().name

    def work(self, side="ours"):
        """An edit and a build, in a step. Returns its number."""
        mount = getattr(self.pair, side)
        mount.run("run", "--", "bash", "-euc", self.editing("main", WORKED) + self.building(side), cwd=mount.path)
        return max(step["step"] for step in mount.json("steps"))

    def work_on_a_fork(self):
        """Which builds after our edit, and without it. Where there is such an edit, only the fork has outputs."""
        self.start(builds=self.is_built or not self.is_inside)
        self.pair.side.rollback("main")
        self.edit_without_building()
        return self.work("theirs")

    def assert_builds(self, main):
        said = dict(line.split(": ") for line in self.pair.ours.sh(self.building()).splitlines())
        wanted = {name: " ".join(clean_build(tool, self.library, main)) for name, tool in PROJECTS.items()}
        assert said == wanted


@pytest.fixture(params=["inside-clean", "inside-unbuilt", "outside-clean", "outside-unbuilt"])
def scene(request, pair, tmp_path):
    return Scene(pair, tmp_path, "inside" in request.param, "clean" in request.param)


def test_rollback(scene, pair):
    saved = scene.save()
    scene.work()
    pair.main.rollback(saved)
    scene.assert_builds(FIRST)


def test_restore(scene, pair):
    saved = scene.save()
    scene.work()
    pair.main.restore(saved, pair.ours.path)
    scene.assert_builds(FIRST)


def test_revert(scene, pair):
    scene.save()
    step = scene.work()
    pair.ours.sh("echo later >notes")
    pair.ours.run("revert", "--step", step)
    scene.assert_builds(FIRST)


def test_undo_and_redo(scene, pair):
    """With outputs outside, nothing is written in between, so the redo returns to the very tree."""
    scene.save()
    scene.work()
    pair.main.undo()
    scene.assert_builds(FIRST)
    pair.main.redo(prefer="theirs")
    scene.assert_builds(WORKED)


def test_merge(scene, pair):
    scene.work_on_a_fork()
    pair.main.merge("side", include_ignored=True)
    scene.assert_builds(WORKED)


def test_replay(scene, pair):
    step = scene.work_on_a_fork()
    pair.ours.run("replay", "--step", step)
    scene.assert_builds(WORKED)


def test_import(scene, pair, tmp_path):
    pair.ours.run("export", scene.save(), tmp_path / "saved")
    scene.work()
    pair.ours.run("import", tmp_path / "saved")
    scene.assert_builds(FIRST)
