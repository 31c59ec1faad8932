"""The commands, from a shell."""

import os
import pty
import select
import subprocess
import tarfile

import pytest

from tests.support import plain_user
from tests.support.harness import PGFS, Machine
from tests.transfer.samples import awkward_tree, kept

pytestmark = pytest.mark.timeout(120)


def test_archives_go_through_pipes(machine, new_workspace, scratch):
    first, second = new_workspace().branch.workspace, new_workspace().branch.workspace
    source = awkward_tree(scratch / "source")
    script = f"""
        pgfs -w {first} import source
        pgfs -w {first} export now - | gzip -1 | pgfs -w {second} import -
        pgfs -w {second} export now copy
        pgfs -w {first} hash; pgfs -w {second} hash
    """
    done = machine.execute(["bash", "-eo", "pipefail", "-c", script], cwd=scratch)
    *_, one, other = done.stdout.splitlines()
    assert (len(one), one, done.stderr) == (64, other, "")
    assert kept("copy") == kept(source)
    assert "not a whole tar archive" in machine.refused("-w", first, "import", "-", input="text")


def test_a_terminal_shows_progress(machine, new_workspace):
    """The archive stays unfinished until a line has been seen."""
    terminal, slave = pty.openpty()
    command = [*PGFS, "-w", new_workspace().branch.workspace, "import", "-"]
    with subprocess.Popen(command, env=machine.environment, stdin=subprocess.PIPE, stderr=slave) as process:
        os.close(slave)
        member = tarfile.TarInfo("large")
        member.size = 1 << 32
        process.stdin.write(member.tobuf())
        while not select.select([terminal], [], [], 0.02)[0]:
            process.stdin.write(bytes(1 << 20))
        assert b"\rReading: " in os.read(terminal, 1000)
    assert process.returncode == 1
    os.close(terminal)


def test_a_plain_user_adopts_and_ejects_from_inside(machines):
    home = machines.scratch / "user"
    home.mkdir()
    os.chown(home, plain_user.ACCOUNT.pw_uid, plain_user.ACCOUNT.pw_gid)
    script = """
        trap 'cd /; pgfs server stop --force' EXIT
        mkdir -p project/closed; cd project; echo text > closed/file; chmod 400 closed/file; chmod 500 closed
        touch secret; chmod 0 secret
        if pgfs init; then exit 1; fi
        chmod 600 secret; pgfs init; cd "$PWD"; mountpoint .
        echo hidden > secret; chmod 0 secret; mkdir -p shut/inner; chmod 0 shut
        pgfs eject .; cd "$PWD"; stat -c '%n %a %s' secret closed/file; stat -c '%n %a' closed shut; ! mountpoint .
    """
    machine = Machine(home / "pgfs", home)
    done = machine.execute(plain_user.command("bash", "-ec", script), cwd=home)
    assert "/project/secret: Permission denied" in done.stderr
    assert done.stderr.count(f"in a shell run: cd {home}/project\n") == 2
    assert {"secret 0 7", "closed/file 400 5", "closed 500", "shut 0"} <= set(done.stdout.splitlines())
