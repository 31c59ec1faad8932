"""Machines whose clocks disagree."""

from pathlib import Path

from tests.support.harness import wait_until


def test_history_keeps_the_order_in_which_things_happened(machines, own_machine):
    dsn = own_machine.run("server", "dsn").stdout.strip()
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    skewed = {"LD_PRELOAD": str(library), "FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1"}
    right = own_machine.mount("work")
    behind, ahead = (machines(dsn=dsn, FAKETIME=skew, **skewed).mount(skew, "-w", "work") for skew in ("-3h", "+3h"))
    turns = [right, behind, right, ahead, behind, right]
    for number, mount in enumerate(turns):
        mount.sh(f"echo {number} >> log")
        mount.run("savepoint", f"turn-{number}")
    lines = ["".join(f"{number}\n" for number in range(count + 1)) for count in range(len(turns))]

    versions = right.sql("select changed_at, text from pgfs.file_history where path = '/log' order by version")
    assert [row["text"] for row in versions] == lines
    assert right.sql("select text from pgfs.file_history where path = '/log' order by changed_at") == [
        {"text": text} for text in lines
    ]
    for mount in (right, behind, ahead):
        assert [mount.run("cat", row["changed_at"], "log").stdout for row in versions] == lines
        assert mount.run("cat", "now", "log").stdout == lines[-1]
        assert mount.json("status")["savepoint"]["name"] == "turn-5"
    behind.run("rollback", "turn-1")
    ahead.sh("echo last >> log")
    wait_until(lambda: (right / "log").read_text() == "0\n1\nlast\n")
    assert right.json("status")["rescue_branches"] == []
    right.check()
