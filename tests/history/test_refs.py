import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest


def test_every_form_of_ref(mount):
    mount.sh("printf then > a && pgfs savepoint v1 && pgfs savepoint 'two words'")
    version = mount.json("status")["version"]
    nanoseconds = time.time_ns()
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    mount.sh("printf now > a")
    tokyo = moment.astimezone(ZoneInfo("Asia/Tokyo"))
    epoch = "@{}.{:09}".format(*divmod(nanoseconds, 10**9))
    past = [
        "v1",
        "two words",
        version,
        f"v{version}",
        epoch,
        f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z",
        f"{moment + timedelta(hours=1):%Y-%m-%d %H:%M:%S.%f}+01",
        f"{tokyo:%Y-%m-%d %H:%M:%S.%f}",
        f"{tokyo:%H:%M:%S.%f}",
        "main@v1",
        f"main@{epoch}",
        f"main{epoch}",
    ]
    for ref, content in [*((ref, "then") for ref in past), *((ref, "now") for ref in ("now", "main", "main@0s ago"))]:
        assert mount.run("cat", ref, "a", env={"TZ": "Asia/Tokyo"}).stdout == content, ref
    for zone in ("JST-9", ":/usr/share/zoneinfo/Asia/Tokyo", "<+09>-9"):
        assert mount.run("cat", f"{tokyo:%H:%M:%S.%f}", "a", env={"TZ": zone}).stdout == "then", zone
    mount.run("rollback", f"{tokyo:%H:%M:%S.%f}", env={"TZ": "Asia/Tokyo"})  # the daemon is in another zone
    assert (mount / "a").read_text() == "then"


def parsed(machine, spelled, present):
    query = f"select pgfs_data.moment_text(pgfs_data.parse_moment('{spelled}', '{present}')) as at"
    return machine.sql(query, env={"TZ": "Europe/Berlin"})[0]["at"]


@pytest.mark.parametrize(
    ("spelled", "present", "meant"),
    [
        ("14:03", "2026-12-25 14:00Z", "2026-12-25T13:03:00.000000Z"),
        ("14:03", "2026-12-25 13:00Z", "2026-12-24T13:03:00.000000Z"),
        ("2:30", "2026-10-25 03:00Z", "2026-10-25T01:30:00.000000Z"),
        ("2:30", "2026-10-25 01:00Z", "2026-10-25T00:30:00.000000Z"),
        ("2:30", "2026-03-29 12:00Z", "2026-03-28T01:30:00.000000Z"),
        ("2026-07-01 14:03", "2026-12-25", "2026-07-01T12:03:00.000000Z"),
        ("2026-12-25 14:03:07.1+01", "2026-12-25", "2026-12-25T13:03:07.100000Z"),
        ("2026-12-25T14:03:07,999999999Z", "2026-12-25", "2026-12-25T14:03:07.999999Z"),
        ("@1798207387.123456789", "2026-12-25", "2026-12-25T14:03:07.123456Z"),
        ("10m ago", "2026-12-25 14:00Z", "2026-12-25T13:50:00.000000Z"),
        ("2 hours ago", "2026-12-25 14:00Z", "2026-12-25T12:00:00.000000Z"),
        ("1h30m ago", "2026-12-25 14:00Z", "2026-12-25T12:30:00.000000Z"),
        ("10m", "2026-12-25", None),
    ],
)
def test_times(machine, spelled, present, meant):
    assert parsed(machine, spelled, present) == meant


def test_a_time_outside_history_is_refused_with_the_nearest_refs(mount):
    first = mount.json("log")[-1]
    early = mount.refused("ls", "3 days ago")
    assert "before the workspace began" in early
    assert first["version"] in early
    assert mount.json("ls", early.split()[-3]) == []
    assert "in the future" in mount.refused("ls", "2999-01-01")
    for invalid in ("2026-13-45 10:00", "25:61", "@" + "9" * 40, "9" * 30 + " days ago"):
        assert "not a valid time" in mount.refused("ls", invalid)
    for unknown in ("v5", "v" + "9" * 30, "v" + "9" * 18):
        assert "no version" in mount.refused("ls", unknown)
    for junk in ("", "@", "a@", "'; drop table x; --", "caf\udce9"):
        assert "is not a savepoint" in mount.refused("ls", junk)


def test_a_ref_that_could_mean_two_things_is_refused_with_both(mount):
    berlin = {"TZ": "Europe/Berlin"}
    twice = mount.refused("ls", "2026-10-25 02:30", env=berlin)
    assert "2026-10-25T00:30:00.000000Z or 2026-10-25T01:30:00.000000Z" in twice
    assert "never showed" in mount.refused("ls", "2026-03-29 02:30", env=berlin)

    mount.sh("pgfs savepoint clash && touch a")
    own = f"workspace = (pgfs_data.find_branch('{mount.workspace}')).workspace"
    mount.machine.psql(f"update pgfs_data.savepoint set name = 'main' where {own}")
    assert "main@main for the savepoint, or main@now for the branch" in mount.refused("ls", "main")
    assert [len(mount.json("ls", ref)) for ref in ("main@main", "main@now")] == [0, 1]


def test_a_time_means_what_the_branch_held_then_even_if_that_was_rolled_back(mount):
    mount.sh("printf one > a && pgfs savepoint one && printf two > a && pgfs savepoint two")
    during = f"@{time.time():.6f}"
    mount.run("rollback", "one")
    after = f"@{time.time():.6f}"
    mount.sh("printf three > a")
    assert [mount.run("cat", ref, "a").stdout for ref in (during, "two", after)] == ["two", "two", "one"]
