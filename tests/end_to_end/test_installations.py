"""pgfs as users install it, away from the checkout. These tests fetch libraries, and compile pyfuse3."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pgfs.extras import FEATURES
from tests.support.agent import Agent
from tests.support.buckets import dead_end
from tests.support.consoles import Console
from tests.support.harness import GIT_IDENTITY
from tests.support.trees import returning, snapshot

__all__ = ["dead_end"]
pytestmark = pytest.mark.timeout(1800)

CHECKOUT = Path(__file__).parents[2]
PYTHON = os.environ.get("PGFS_TEST_PYTHON") or os.path.realpath(sys.executable)
UV = Path(sys.executable).with_name("uv")
INSTALLING_SECONDS = 900


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the files as they are now, committed or not. The wheel is built from the sdist."""
    top = tmp_path_factory.mktemp("sources")
    script = f"""
        git -C "$0" ls-files -z --cached --others --exclude-standard |
            tar -C "$0" --null --ignore-failed-read -cT - | tar -x --one-top-level=repository
        cd repository && git init -q && git add -A && git commit -qm release
        {shlex.quote(str(UV))} build -q --python "$1" --out-dir ..
    """
    command = ["bash", "-euo", "pipefail", "-c", script, CHECKOUT, PYTHON]
    subprocess.run(command, cwd=top, env=os.environ | GIT_IDENTITY, check=True, timeout=INSTALLING_SECONDS)
    (wheel,) = top.glob("*.whl")
    return {"wheel": wheel, "git": f"git+{(top / 'repository').as_uri()}", "directory": top / "repository"}


@pytest.fixture
def user(machines):
    """Its pgfs is the one that the test installs, at a path that needs quoting. Its systemctl does nothing."""
    place = machines.scratch / "my programs"
    (place / "bin").mkdir(parents=True)
    (place / "bin/uv").symlink_to(UV)
    (place / "bin/systemctl").symlink_to(shutil.which("true"))
    machine = machines(
        PATH=f"{place}/bin:{place}/venv/bin:{os.defpath}", PYTHONPATH="", XDG_CONFIG_HOME=str(place / "config"),
        UV_TOOL_DIR=str(place / "tools"), UV_TOOL_BIN_DIR=str(place / "bin"), UV_PYTHON_DOWNLOADS="never",
        PYTHONDONTWRITEBYTECODE="",  # uv installs no bytecode, so each command would compile every library again
    )  # fmt: skip
    machine.program, machine.place = ["pgfs"], place
    return machine


def install(user, installer, source):
    venv = user.place / "venv"
    if installer == "uv-tool":
        user.execute(["uv", "tool", "install", "--python", PYTHON, source], timeout=INSTALLING_SECONDS)
    else:
        user.execute([PYTHON, "-m", "venv", venv])
        user.execute([venv / "bin/pip", "install", source], timeout=INSTALLING_SECONDS)


def follow_hint(user, refusal, extra):
    assert f"pgfs[{extra}], which is not installed" in refusal
    user.execute(["sh", "-c", refusal.partition("\nhint: ")[2]], timeout=INSTALLING_SECONDS)


def extras_of(user):
    return {finding["name"] for finding in user.json("doctor") if finding["ok"]} & FEATURES.keys()


def do_the_main_job(user):
    work = user.mount("work")
    work.sh("seq 100000 > numbers && seq 9 > lines && git init -q && git add -A && git commit -qm first")
    before = snapshot(work)
    work.sh("pgfs savepoint good && rm -rf ./* .git")
    with returning(work, before):
        work.sh("pgfs rollback")
    work.sh("pgfs fork try && pgfs run --branch try -- sed -i s/1/one/ lines && sed -i s/9/nine/ lines")
    assert work.sh("pgfs merge try >&2; sed -n '1p;$p' lines") == "one\nnine\n"
    assert snapshot(user.mount("past", "-w", "work", "--at", "good")) == before
    assert work.sql("select pgfs.read(:ws, '/lines', 'good') = pgfs.read(:ws, '/lines', 'now') same") == [
        {"same": False}
    ]
    assert "pgfs_up" in work.run("metrics").stdout
    work.run("backup", user.scratch / "backup")

    work.run("hooks", "install", "claude")
    with contextlib.closing(Agent(work, "claude")) as agent:
        assert agent.shell("rm numbers") == (0, "")
    work.run("revert", "--actor", agent.actor)
    assert (work / "numbers").exists()

    unit = Path(user.json("service", "install")["file"]).read_text()
    environment = [shlex.split(line)[0] for line in re.findall("^Environment=(.*)", unit, re.MULTILINE)]
    before = snapshot(work)
    for key, is_mounted in (("ExecStop", False), ("ExecStart", True)):
        for line in re.findall(f"^{key}=-:(.*)", unit, re.MULTILINE):
            user.execute(["env", "-i", *environment, *shlex.split(line)])
        assert work.path.is_mount() == is_mounted
    assert snapshot(work) == before
    work.check()
    return work


def use_the_console(work):
    with Console(work.machine, "-C", work.path) as console:
        assert "good" in console.get("/").text
        assert "nine" in console.get("/diff", from_="good", to="now").text
        assert console.get("/assets/page.css").body


def use_mcp(work):
    client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    greeting = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client})
    assert json.loads(work.run("mcp", input=greeting + "\n").stdout)["result"]["serverInfo"]["name"] == "pgfs"


def use_fsspec(work):
    (python,) = [*work.machine.place.glob("venv/bin/python"), *work.machine.place.glob("tools/pgfs/bin/python")]
    script = """if True:
        import fsspec
        fs = fsspec.filesystem("pgfs")
        with fs.transaction, fs.open("pgfs://work/copy", "w") as file:
            file.write(fs.read_text("pgfs://work@good/lines"))
    """
    work.machine.execute([python, "-c", script])
    assert (work / "copy").read_text() == work.sh("seq 9")


def use_encryption(user):
    secret = user.mount("secret", "--encrypt", "--key-file", user.scratch / "key")
    secret.sh("seq 100000 > numbers")
    assert secret.run("cat", "now", "numbers").stdout == (secret / "numbers").read_text()
    return secret


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv-tool"])
def test_the_core_does_the_main_job_and_each_hint_adds_its_extra(user, sources, installer, source, dead_end):
    install(user, installer, sources[source])
    work = do_the_main_job(user)
    assert extras_of(user) == set()

    user.run("key", "create", key := user.scratch / "key")
    (project := user.scratch / "project").mkdir()
    assert "pgfs[encryption]" in user.refused("init", project, "--encrypt", "--key-file", key)
    refusal = user.refused("mount", user.scratch / "secret", "--encrypt", "--key-file", key)
    assert "pgfs[s3]" in user.refused("init", project, "--objects", "s3://bucket", "--endpoint", dead_end)
    assert [each["name"] for each in user.json("workspaces")] == ["work"]
    assert not (user.scratch / "secret").exists()
    follow_hint(user, refusal, "encryption")
    use_encryption(user)

    follow_hint(user, work.refused("console"), "console")
    use_the_console(work)
    follow_hint(user, work.refused("mcp"), "mcp")
    use_mcp(work)
    follow_hint(user, work.refused("objects", "set", "s3://bucket", "--endpoint", dead_end), "s3")
    (finding,) = [finding for finding in user.json("doctor") if finding["name"] == "fsspec"]
    user.execute(["sh", "-c", finding["hint"]], timeout=INSTALLING_SECONDS)
    use_fsspec(work)
    assert extras_of(user) == FEATURES.keys()


def test_the_lowest_versions_that_are_declared_work(user, sources):
    user.execute(["uv", "venv", "--python", PYTHON, user.place / "venv"])
    adding, directory = ["uv", "pip", "install", "--python", user.place / "venv/bin/python"], sources["directory"]
    lowest = ["--resolution", "lowest-direct", "--requirements", directory / "pyproject.toml", "--extra", "all"]
    user.execute([*adding, *lowest], timeout=INSTALLING_SECONDS)
    user.execute([*adding, "--no-deps", sources["wheel"]])
    work = do_the_main_job(user)
    use_the_console(work)
    use_mcp(work)
    use_fsspec(work)
    user.run("key", "create", user.scratch / "key")
    use_encryption(user)


def test_pyfuse3_can_be_left_out(sources, tmp_path):
    def requirements(wheel):
        with zipfile.ZipFile(wheel) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("/METADATA")]
            return set(re.findall(r"^Requires-Dist: ([\w.-]+)", archive.read(name).decode(), re.MULTILINE))

    command = [UV, "build", "-q", "--wheel", "--python", PYTHON, "--out-dir", tmp_path, sources["directory"]]
    subprocess.run(command, env=os.environ | {"PGFS_NO_FUSE": "1"}, check=True, timeout=INSTALLING_SECONDS)
    (without,) = tmp_path.glob("*.whl")
    assert requirements(sources["wheel"]) ^ requirements(without) == {"pyfuse3"}
    assert "pyfuse3" not in requirements(without)
