"""What scripts/start repairs, and where it links pgfs. Its copy has a scratch directory in place of /usr/local/bin."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.plain_user import ACCOUNT

SCRIPT = Path(__file__).parents[2] / "scripts/start"


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def link(tmp_path):
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared/pgfs"


@pytest.fixture
def start(tmp_path, link):
    """Returns whether it took the shared link. It installs nothing, mounts nothing, and has a sudo that never asks."""
    script = program(tmp_path / "pgfs/scripts/start", SCRIPT.read_text().replace("/usr/local/bin", str(link.parent)))
    own = program(tmp_path / "pgfs/.venv/bin/pgfs", "#!/bin/sh\n")
    program(tmp_path / "pgfs/scripts/setup", "#!/bin/sh\n")
    program(tmp_path / "programs/sudo", '#!/bin/sh\nshift\nexec "$@"\n')

    def run():
        environment = {"HOME": str(tmp_path / "home"), "PATH": f"{tmp_path}/programs:{link.parent}:/usr/bin:/bin"}
        done = subprocess.run([script, tmp_path / "work"], env=environment, capture_output=True, text=True, check=True)
        if not (has_taken := link.resolve() == own):
            assert ((tmp_path / "home/.local/bin/pgfs").resolve(), "export PATH=" in done.stderr) == (own, True)
        return has_taken

    return run


def test_it_takes_a_free_name_and_the_link_of_the_users_other_checkout(start, link, tmp_path):
    assert start()
    for other in (program(tmp_path / "old/.venv/bin/pgfs", ""), tmp_path / "deleted/.venv/bin/pgfs"):
        link.unlink()
        link.symlink_to(other)
        assert start()


def test_it_leaves_another_program(start, link):
    program(link, "another")
    assert not start()
    assert link.read_text() == "another"


def test_it_leaves_the_link_of_another_user(start, link, tmp_path):
    """Only root can give files away. To anyone else, / is another user's."""
    targets = [Path("/out-of-sight/.venv/bin/pgfs")]
    if os.geteuid() == 0:
        targets = [program(tmp_path / "theirs/.venv/bin/pgfs", ""), tmp_path / "theirs/out-of-sight/.venv/bin/pgfs"]
        subprocess.run(["chown", "-R", ACCOUNT.pw_name, tmp_path / "theirs"], check=True)
    for target in targets:
        link.symlink_to(target)
        assert not start()
        assert link.readlink() == target
        link.unlink()


def test_setup_repairs_an_environment_whose_python_was_upgraded(tmp_path):
    """For a stand-in project, which has nothing to compile."""
    shutil.copytree(SCRIPT.parent, tmp_path / "scripts")
    program(tmp_path / "pgfs/__init__.py", "def main():\n    print('it runs')\n")
    program(tmp_path / "pyfuse3.py", "")
    (tmp_path / "pyproject.toml").write_text(
        'build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}\n'
        'project = {name = "pgfs", version = "1", scripts = {pgfs = "pgfs:main"}, optional-dependencies = {all = []}}\n'
    )

    def run(path):
        environment = os.environ | {"PGFS_DSN": "host=unused", "PYTHONPATH": ""}
        return subprocess.run([tmp_path / path], env=environment, capture_output=True, text=True, timeout=280)

    assert run("scripts/setup").returncode == 0
    (libraries,) = tmp_path.glob(".venv/lib/python3.*")
    libraries.rename(libraries.with_name("python3.10"))  # the interpreter still starts, and looks elsewhere
    assert run(".venv/bin/pgfs").stderr.endswith(f"hint: {tmp_path}/scripts/setup\n")
    assert run("scripts/setup").returncode == 0
    assert run(".venv/bin/pgfs").stdout == "it runs\n"
    assert run("scripts/setup").stderr == ""
