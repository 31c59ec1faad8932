"""What pgfs says under Ubuntu's limits. The refusals are arranged by other means, so no AppArmor is needed."""

import json
import os
from pathlib import Path

import pytest

from pgfs.api.monitoring import doctor
from pgfs.daemon import apparmor
from pgfs.errors import PgfsError
from tests.support.harness import PGFS, mounted_paths


def without_namespaces(machine, setting, *arguments):
    """Runs pgfs with no rights, where no further user namespace can be made, and with Ubuntu's setting."""
    script = f"""
        mount -t tmpfs tmpfs /proc/sys/kernel
        echo {setting} >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        echo 1 >/proc/sys/user/max_user_namespaces
        exec unshare --map-user=1000 --map-group=1000 "$@"
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *PGFS, *arguments]
    return machine.execute(command, status=None).stdout


@pytest.mark.parametrize(
    ("setting", "remedy"), [(1, "apparmor_restrict_unprivileged_userns=0"), (0, "user.max_user_namespaces")]
)
def test_doctor_says_why_a_user_namespace_is_refused(new_machine, setting, remedy):
    findings = {each["name"]: each for each in json.loads(without_namespaces(new_machine, setting, "doctor", "--json"))}
    assert findings["namespaces"]["detail"].startswith("run --branch needs a user namespace")
    assert ("AppArmor" in findings["namespaces"]["detail"]) == bool(setting)
    assert remedy in findings["namespaces"]["hint"]
    assert remedy in findings["sandbox"]["hint"]


@pytest.mark.root
def test_root_unmounts_where_fusermount_may_not(machine):
    (program := machine.scratch / "bin/fusermount3").parent.mkdir()
    program.write_text('#!/bin/sh\necho "fusermount3: failed to unmount $3: Permission denied" >&2; exit 1\n')
    program.chmod(0o755)
    mount = machine.mount("work", "-w", machine.scratch.name, env={"PATH": f"{program.parent}:{os.environ['PATH']}"})
    with open(mount / "file", "w"):
        assert "is in use" in machine.refused("unmount", mount.path)
    mount.unmount()
    assert mount.path not in mounted_paths()


def test_the_profile_is_blamed_only_outside_its_places(monkeypatch):
    def refusal(path):
        with pytest.raises(PgfsError) as caught, apparmor.explaining(Path(path)):
            raise PgfsError("Cannot mount.", "pgfs doctor")
        return caught.value

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(apparmor, "confines_fusermount", lambda: True)
    for path in ("/home/ann/work", "/mnt", "/media/ann/disk", "/tmp/a/b", "/run/user/1000/work"):
        assert refusal(path).hint == "pgfs doctor"
    for path in ("/srv/work", "/home/ann", "/var/tmp/work", "/mnt2/work"):
        assert "AppArmor" in refusal(path).cause
        assert f'umount "{path}/{{,**/}}"' in refusal(path).hint
    assert r'"/srv/\*\{a\,b\}/{,**/}"' in refusal("/srv/*{a,b}").hint

    monkeypatch.setenv("PGFS_HOME", "/data/pgfs")
    (finding,) = doctor._mount_points()
    assert "run --branch mounts in /data/pgfs/runs" in finding.detail
    assert '"/data/pgfs/runs/{,**/}"' in finding.hint
