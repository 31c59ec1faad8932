"""What a newer pgfs wrote is refused as that, and stays as it is. tests/backup has the same for a backup's header."""

import json
import uuid

from tests.release import homes
from tests.support import crashes


def refuses(machine, *arguments, **options):
    return "upgrade pgfs" in machine.refused(*arguments, **options)


def test_a_mount_point_a_plan_and_a_backup(own_machine):
    machine = own_machine
    running, newer = machine.mount("running"), machine.mount("newer")
    newer.unmount()
    (project := machine.scratch / "project").mkdir()
    record = machine.home / "mounts" / homes.key_of(newer.path) / "mount.json"
    plan, backup = machine.home / "moves" / f"{homes.key_of(project)}.json", machine.scratch / "backup"
    plan.parent.mkdir()
    contents = {
        record: json.dumps(json.loads(record.read_text()) | {"format": 2, "branch": "otherwise"}),
        plan: '{"format": 2}',
        backup: "pgfs backup 10\notherwise",
    }
    for file, content in contents.items():
        file.write_text(content)
    for arguments in (
        ("mount", newer.path), ("-C", newer.path, "savepoint"), ("mount", "--all"), ("init", project),
        ("backup", "restore", backup),
    ):  # fmt: skip
        assert refuses(machine, *arguments)
    assert f"{record} was written by a newer pgfs" in machine.run("doctor", status=1).stdout
    running.sh("echo one >a; pgfs savepoint; echo two >a; pgfs rollback")
    assert {file: file.read_text() for file in contents} == contents


def test_a_spool_whatever_its_label(own_machine):
    mount = own_machine.mount()
    (spools,) = own_machine.home.glob("spool/*")
    label = next(spools.glob("*/label.json")).read_text()
    mount.unmount()
    (spool := spools / uuid.uuid4().hex).mkdir()
    (file := spool / f"{(1 << 36) + 1:020}").write_bytes(b"pgfs spool 2\notherwise")
    for content in (label, '{"otherwise": 1}'):
        (spool / "label.json").write_text(content)
        assert refuses(own_machine, "-w", mount.workspace, "ls", "now")
    assert refuses(own_machine, "mount", mount.path)
    assert file.read_bytes() == b"pgfs spool 2\notherwise"


def test_a_database_while_a_spool_waits_for_it(own_machine):
    mount = own_machine.mount()
    psql = ["psql", "-Xq", own_machine.run("server", "dsn").stdout.strip(), "-c"]
    mount.sh("echo committed >a; sync .pgfs")
    own_machine.run("server", "stop", "--force")
    mount.sh("echo queued >>a")
    crashes.kill(*crashes.freeze(mount.pid))
    own_machine.run("server", "start")
    own_machine.execute([*psql, "insert into pgfs_data.migration values ('9999_later', now())"])
    assert refuses(own_machine, "mount", mount.path)
    assert refuses(own_machine, "-w", mount.workspace, "ls", "now")
    own_machine.execute([*psql, "delete from pgfs_data.migration where name = '9999_later'"])
    assert own_machine.run("-w", mount.workspace, "cat", "now", "a").stdout == "committed\nqueued\n"
