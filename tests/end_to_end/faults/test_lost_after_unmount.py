"""A mount point remembers the last commit that it saw."""

import shutil


def test_the_next_mount_tells_of_history_that_the_server_has_lost(own_machine):
    machine, mount = own_machine, own_machine.mount()
    data, behind = machine.home / "server/cluster/data", machine.scratch / "behind"
    mount.sh("echo kept > a")
    mount.unmount()
    machine.run("server", "stop")
    machine.execute(["cp", "-a", data, behind])
    assert machine.json("mount", mount.path)["warnings"] == []
    mount.sh("echo lost > a")
    machine.run("unmount", mount.path)
    machine.run("server", "stop")
    shutil.rmtree(data)
    behind.rename(data)

    (warning,) = machine.json("mount", mount.path)["warnings"]
    assert warning.startswith("History is missing")
    assert mount.sh("cat a") == "kept\n"
    machine.run("unmount", mount.path)
    assert machine.json("mount", mount.path)["warnings"] == []
