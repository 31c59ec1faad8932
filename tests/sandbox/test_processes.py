import os
import pty
import select
import signal
import subprocess

import pytest

import pgfs
from tests.support import crashes
from tests.support.harness import PGFS, is_running, wait_until


def start(mount, *command, **options):
    words = [*PGFS, "-C", str(mount.path), "run", "--sandbox", "--", *command]
    return subprocess.Popen(words, env=mount.machine.environment, **options)


def test_a_command_has_its_streams_status_environment_and_signals(mount, box):
    script = "cat; echo $WORD >&2; umask; exit 7"
    done = mount.run(
        "run", "--sandbox", "--", "sh", "-c", script, status=7, input="in\n", env={"WORD": "caf\udce9"}, umask=0o27
    )
    assert (done.stdout, done.stderr) == ("in\n0027\n", "caf\udce9\n")
    assert "no command" in mount.refused("run", "--sandbox", "--", "no-such-program", status=127)
    assert "Permission" in mount.refused("run", "--sandbox", "--", "./counter.py", status=126)
    assert "--sandbox" in mount.refused("run", "--no-network", "--", "true", status=125)
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        with start(mount, "sleep", "300") as run:
            wait_until(lambda: box.commands() == ["sleep 300"])
            run.send_signal(number)
            assert run.wait(30) == status
        wait_until(lambda: not box.commands())


@pytest.mark.root
def test_a_shell_has_a_terminal_with_job_control_and_its_server_outlives_it(mount, box):
    keyboard, terminal = pty.openpty()
    shown = bytearray()

    def type_(keys, awaited):
        def has_come():
            while select.select([keyboard], [], [], 0.05)[0]:
                shown.extend(os.read(keyboard, 4096))
            return awaited in shown

        os.write(keyboard, keys.encode())
        wait_until(has_come)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with start(mount, "bash", "--norc", start_new_session=True, **streams) as run:
        type_("echo $((6*7))\n", b"42")
        type_("sleep 300\n", b"")
        wait_until(lambda: "sleep 300" in box.commands())
        type_("\x03", b"^C")
        type_(f"{box.server} & pgfs savepoint a; touch /tmp/x; pgfs rollback a; jobs; echo $((6*8))\n", b"48")
        assert (b"Running" in shown, b"Stopped" in shown) == (True, False)
        type_("exit 3\n", b"")
        assert run.wait(30) == 3
    os.close(keyboard)
    os.close(terminal)
    assert box.count() == 1
    mount.run("savepoint", "--processes", "served")
    assert box.count() == 2
    mount.run("rollback", "served")
    assert box.count() == 2


def test_a_rollback_stops_only_what_started_after_its_target(mount, box):
    box.sh("sleep 301 >/dev/null 2>&1 &")
    mount.run("savepoint", "between")
    box.sh("setsid env -i sh -c 'sleep 302 & sleep 303 & wait' >/dev/null 2>&1 &", "--actor", "ann")
    wait_until(lambda: len(box.commands()) == 4)
    listed = mount.json("ps")
    assert [(each["actor"], each["step"]) for each in listed] == [("sandbox", 1)] + [("ann", 2)] * 3
    assert mount.json("rollback", env={"PGFS_ACTOR": "bob"})["processes"] is None
    assert len(mount.json("rollback")["processes"]["stopped"]) == 3
    assert [is_running(each["host_pid"]) for each in listed] == [True, False, False, False]
    assert "may not stop" in mount.refused("stop", "--all", env={"PGFS_ACTOR": "bob"}, status=3)
    assert "sleep 301 is running" in mount.machine.refused("unmount", mount.path)
    assert "no process" in mount.refused("stop", "99999")
    mount.run("stop", listed[0]["pid"])
    mount.remount()


def test_a_service_starts_again_on_the_restored_files(mount, box, api):
    (mount / "word").write_text("old\n")
    with pgfs.open(mount) as workspace:
        workspace.savepoint("old")
        (mount / "word").write_text("new\n")
        step = workspace.run(["sh", "-c", f"cat word; exec {box.server}"], service=True).step
        assert [box.count(), box.count()] == [1, 2]
        (restarted,) = workspace.rollback("old").processes.restarted
        assert (restarted.service, box.count()) == (step, 1)
        with open(restarted.log) as log:
            assert [line for line in log.read().split() if line in ("old", "new")] == ["new", "old"]
        box.sh("pkill -f counter.p[y]")
        wait_until(lambda: [process.pid for process in workspace.processes()] == [None])
        workspace.rollback("old")
        assert box.count() == 1
        workspace.stop(services=[step])
        assert (workspace.rollback("old").processes, workspace.processes()) == (None, [])


def test_no_network_leaves_a_loopback_that_such_runs_share(box):
    box.sh(f"{box.server} >/dev/null 2>&1 &", "--no-network")
    assert box.sh(f"until {box.client} 2>/dev/null; do sleep 0.1; done", "--no-network") == "1\n"
    assert box.sh("tail -n +3 /proc/net/dev | cut -d: -f1", "--no-network").split()[0] == "lo"
    assert not box.is_serving()
    box.sh(box.client, status=1)


def test_a_mount_that_dies_takes_its_sandbox_along(mount, box):
    box.sh("echo kept > /tmp/kept; sleep 300 >/dev/null 2>&1 &")
    (process,) = mount.json("ps")
    crashes.end_mount(mount.pid)
    wait_until(lambda: not is_running(process["host_pid"]))
    mount.mount()
    assert box.sh("cat /tmp/kept") == "kept\n"
