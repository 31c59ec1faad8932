import os
import sys
import zipfile

import pytest

import pgfs
from tests.support import plain_user
from tests.support.trees import snapshot

SYSTEM_PYTHON = sys._base_executable
MODULE = "pgfs_sandbox_probe"


def wheel_in(directory):
    path, about = directory / f"{MODULE}-1-py3-none-any.whl", f"{MODULE}-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{MODULE}.py", "print('installed')")
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {MODULE}\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


@pytest.fixture
def host(machine):
    """A home on the host."""
    top = machine.scratch / "host"
    (top / "notes/deep").mkdir(parents=True)
    (top / "notes/deep/todo").write_text("todo\n")
    (top / ".profile").write_text("one\n")
    return top


def test_one_rollback_takes_back_a_whole_run_and_the_host_is_never_touched(mount, box, host):
    wheel, before, temporary = wheel_in(host), snapshot(host, exact=False), f"/tmp/{mount.workspace}"
    look = f"""cd {host}; {SYSTEM_PYTHON} -Bc 'import {MODULE}' 2>/dev/null || echo missing
               cat .profile {temporary} 2>/dev/null || true; echo */deep/todo"""
    mount.run("savepoint", "clean")
    box.sh(f"""
        {sys.executable} -m pip --python {SYSTEM_PYTHON} install -q --no-index --break-system-packages {wheel}
        sed -i s/one/two/ {host}/.profile; echo scratch > {temporary}; echo work > file
        {sys.executable} -c 'import os; os.rename("{host}/notes", "{host}/moved")' || mv {host}/notes {host}/moved
        {box.server} >/dev/null 2>&1 &
    """)
    assert box.count() == 1
    assert box.sh(look).split() == ["installed", "two", "scratch", "moved/deep/todo"]
    untouched = ["missing", "one", "notes/deep/todo"]
    assert (mount.sh(look).split(), snapshot(host, exact=False)) == (untouched, before)

    said = mount.run("rollback", "clean").stdout
    assert f"Stopped {box.server}" in said
    assert (box.is_serving(), box.commands(), os.listdir(mount)) == (False, [], ["counter.py"])
    assert box.sh(look).split() == untouched
    mount.run(*said.splitlines()[1].split()[-2:])
    assert box.sh(look).split()[:2] == ["installed", "two"]


def test_the_layer_is_stored_and_logged_but_is_no_part_of_the_tree(mount, box, host, api):
    mount.run("savepoint", "clean")
    digest, out = mount.json("hash")["hash"], mount.machine.scratch / "out"
    box.sh(f"echo two >> {host}/.profile; rm {host}/notes/deep/todo", "--actor", "ann")
    mount.remount()
    assert box.sh(f"cat {host}/.profile; ls -A {host}/notes/deep .").split() == [
        "one",
        "two",
        ".:",
        "counter.py",
        f"{host}/notes/deep:",
    ]
    mount.run("export", "now", out)
    listings = [os.listdir(each) for each in (mount, out, mount / ".pgfs/at/now")]
    assert [*listings, [entry["name"] for entry in mount.json("ls", "now")]] == [["counter.py"]] * 4
    assert (mount.json("hash")["hash"], mount.json("diff")) == (digest, [])
    assert mount.sql("select path from pgfs.tree(:ws) union all select path from pgfs.diff(:ws, 'clean')") == [
        {"path": "/counter.py"}
    ]
    mount.run("grep", "two", status=1)
    assert "two" in mount.run("grep", "two", ".pgfs-layer").stdout

    changes = {each["path"]: each["change"] for each in mount.json("diff", "--sandbox")}
    assert changes == {f"{host}/.profile": "added", f"{host}/notes/deep/todo": "deleted"}
    assert "+two" in mount.run("diff", "--sandbox", "--", f"{host}/.profile").stdout
    stored = f"/.pgfs-layer/files{host}/.profile"
    assert mount.sql(f"select actor, step, text from pgfs.history(:ws, '{stored}')")[-1] == {
        "actor": "ann",
        "step": 1,
        "text": "one\ntwo\n",
    }
    with pgfs.open(mount) as workspace:
        assert stored in [change.path for change in workspace.rollback("clean", dry_run=True).changes]
        workspace.restore("clean", ".")
        assert workspace.read("now", stored[1:]) == b"one\ntwo\n"


def test_a_fork_has_the_layer_and_a_merge_leaves_it(mount, box, host):
    box.sh(f"echo main > {host}/new")
    mount.run("fork", "side")
    assert box.sh(f"cat {host}/new; echo side | tee {host}/new file; pwd", "--branch", "side").split() == [
        "main",
        "side",
        str(mount.path),
    ]
    mount.run("merge", "side")
    assert box.sh(f"cat {host}/new file").split() == ["main", "side"]


def test_revert_and_undo_reach_the_layer_under_a_running_sandbox(mount, box, host):
    box.sh(f"cd {host}; echo kept > kept; sleep 300 >/dev/null 2>&1 &")
    box.sh(f"cd {host}; echo two >> .profile; rm -r notes kept; mkdir new; touch new/f", "--actor", "ann")
    box.sh(f"cd {host}; touch later", "--actor", "bob")
    look = f"cd {host}; cat .profile; find . -type f | sort"
    reverted = mount.json("revert", "--actor", "ann")
    assert box.sh(look).split() == ["one", "./.profile", "./kept", "./later", "./notes/deep/todo"]
    mount.run("undo", reverted["version"])
    assert box.sh(look).split() == ["one", "two", "./.profile", "./later", "./new/f"]
    box.sh(f"rm {host}/later; false", "--rollback-on-failure", status=1)
    assert "./later" in box.sh(look)


def test_a_shell_that_rolls_back_from_inside_goes_on_with_the_restored_files(box, host):
    said = box.sh(f"""
        exec 3<{host}/.profile; pgfs savepoint here
        mv {host}/notes {host}/moved; echo two >> {host}/.profile; echo work > file; sleep 300 &
        pgfs rollback here
        cat {host}/.profile {host}/notes/deep/todo; ls; echo three >> {host}/.profile; cat {host}/.profile
    """).splitlines()
    assert said[3].startswith("Stopped sleep 300")
    assert said[4:] == ["one", "todo", "counter.py", "one", "three"]


def test_what_the_host_changes_shows_in_the_next_run(box, host):
    box.sh(f"test ! -e {host}/late; sleep 300 >/dev/null 2>&1 &")
    (host / "late").write_text("there")
    assert box.sh(f"cat {host}/late") == "there"


@pytest.mark.parametrize("is_plain", [True, False])
def test_it_works_for_a_plain_user_and_over_several_filesystems(machines, is_plain):
    top = machines.scratch / "plain"
    (top / "other").mkdir(parents=True)
    os.chown(top, plain_user.ACCOUNT.pw_uid, plain_user.ACCOUNT.pw_gid) if is_plain else None
    script = """
        trap 'cd /; pgfs unmount --all --force >&2; pgfs server stop >&2' EXIT
        unset PGFS_HOME XDG_DATA_HOME
        cd; echo one > .profile; mkdir .local/ssh; echo made-up > .local/ssh/key; ln -s .local/ssh .ssh
        pgfs mount work >&2; cd work; pgfs savepoint clean >&2
        pgfs doctor --json | grep -o 'and overlayfs'
        look='cat ~/.profile ~/other/f; ls /usr/lib/probe /var/tmp/probe 2>/dev/null | wc -l'
        pgfs run --sandbox -- sh -ec '
            id -u; sed -i s/one/two/ ~/.profile; echo changed > ~/other/f; touch /usr/lib/probe /var/tmp/probe
            cat ~/.ssh/key ~/alias/ssh/key 2>/dev/null || true
            ls ~/.local/share/pgfs ~/alias/share/pgfs | grep -v :; sleep 300 >/dev/null 2>&1 &'
        pgfs run --sandbox --no-network -- sh -ec "$look; pgfs savepoint in >&2
            rm ~/.profile; pgfs rollback >&2; $look"
        sh -c "$look"; pgfs rollback clean | grep -o 'Stopped sleep'; pgfs run --sandbox -- sh -c "$look"
    """
    command = plain_user.command("bash", "-ec", script) if is_plain else ["bash", "-ec", script]
    prepare = f"""cd {top}; mount -t tmpfs tmpfs other; echo mounted > other/f
                  mkdir -m 777 .local alias; mount --bind .local alias; exec "$@" """
    done = machines().execute(["unshare", "--mount", "sh", "-ec", prepare, "sh", *command], env={"HOME": str(top)})
    uid, changed, clean = str(plain_user.ACCOUNT.pw_uid * is_plain), ["two", "changed", "2"], ["one", "mounted", "0"]
    expected = ["and", "overlayfs", uid, "hook", "mounts", *changed, *changed, *clean, "Stopped", "sleep", *clean]
    assert done.stdout.split() == expected


@pytest.mark.root
def test_over_several_filesystems_a_changed_file_is_not_taken_for_another_in_a_later_sandbox(machines):
    (top := machines.scratch / "top").mkdir()
    script = f"""
        trap 'cd /; pgfs unmount --all --force >&2; pgfs server stop >&2' EXIT
        mount -t tmpfs tmpfs {top}; cd {top}; mkdir changed others; seq 200 | while read n; do echo $n > others/$n; done
        for n in 1 2 3; do echo old > changed/$n; done
        pgfs mount ../work >&2; cd ../work
        pgfs run --sandbox -- sh -ec 'for n in 1 2 3; do echo new >> {top}/changed/$n; done'
        pgfs run --sandbox -- sh -ec 'cd {top}; cat others/* > /dev/null; cat changed/*'
    """
    assert machines().execute(["unshare", "--mount", "bash", "-ec", script]).stdout == "old\nnew\n" * 3


def test_a_steps_reads_leave_out_the_layer(box, mount):
    mount.sh("touch inside")
    box.sh("echo x > /opt/outside; cat /opt/outside inside")
    assert mount.run("steps", "1", "--reads").stdout == "inside\n"
