"""Refs, timelines and views across branches."""

import time

import pytest

pytestmark = pytest.mark.usefixtures("api")


def branch_off(mount, name, ref):
    mount.run("fork", name, "--at", ref)
    return mount.machine.mount(name, "-w", f"{mount.workspace}/{name}")


def now():
    return f"@{time.time():.6f}"


def test_a_branch_shares_its_parents_past_and_nothing_after_it(mount):
    mount.sh("printf one > a && pgfs savepoint shared")
    at_one = now()
    mount.sh("printf two > a && pgfs savepoint later")
    at_two = now()
    other = branch_off(mount, "try-2", "shared")
    other.sh("printf three > a && pgfs savepoint own")
    at_three = now()
    mount.sh("printf four > a")
    other.sh("printf five > a")

    for ref, content in {
        "main": "four",
        "try-2": "five",
        "try-2@own": "three",
        "try-2@shared": "one",
        f"try-2@{at_one}": "one",
        f"try-2@{at_two}": "one",
        f"try-2@{at_three}": "three",
        "try-2@0s ago": "five",
        at_three: "two",
    }.items():
        assert mount.run("cat", ref, "a").stdout == content, ref
    assert [savepoint["name"] for savepoint in other.json("savepoints")] == ["shared", "own"]
    assert '"own" is not a savepoint' in mount.refused("ls", "own")
    assert 'no branch named "try-3"' in mount.refused("ls", "try-3@now")
    assert mount.run("diff", "--name-status", "now", "try-2").stdout == "M\ta\n"

    history = mount.sql(f"select branch, text from pgfs.history('{mount.workspace}/try-2', '/a')")
    assert [tuple(row.values()) for row in history] == [("main", "one"), ("try-2", "three"), ("try-2", "five")]
    assert [entry["kind"] for entry in other.json("log")].count("close") == 3


def test_a_rollback_may_go_to_another_branchs_tree_with_its_queued_writes(mount):
    other = branch_off(mount, "try-2", "now")
    mount.sh("printf main > a")
    other.sh("printf other > b")
    mount.run("rollback", "try-2")
    mount.sh("printf ' and main' >> b")
    assert mount.sh("ls; cat b") == "b\nother and main"
    assert other.sh("ls; cat b") == "b\nother"
