"""Restored history ages from its restore."""

from tests.support.clocks import DAY, FakeClock


def test_gc_keeps_the_history_of_an_old_backup_as_if_it_were_new(machines):
    clock = FakeClock(machines().scratch / "clock")
    clock.set(-60 * DAY)
    machine = machines(**clock.environment)
    mount = machine.mount()
    mount.sh("echo one > a; sync .pgfs")
    first = "v" + mount.json("log", "a")[0]["version"]
    mount.sh("echo two > a; sync .pgfs")
    mount.run("backup", backup := machine.scratch / "backup")
    mount.unmount()
    clock.set(0)
    machine.run("backup", "restore", backup, "--as", "copy")

    done = machine.json("-w", "copy", "gc")
    assert machine.run("-w", "copy", "cat", first, "a").stdout == "one\n"
    assert (done["versions"], "ages from its restore" in done["notes"][0]) == (0, True)
    assert machine.json("-w", "copy", "gc", "--trust-clock", "--dry-run")["versions"] > 0
    machine.psql(f"update pgfs_data.misdated_hour set noted = noted - {40 * DAY}")
    machine.run("-w", "copy", "gc")
    assert "thinned" in machine.refused("-w", "copy", "cat", first, "a")
