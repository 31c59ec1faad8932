"""A relative path in a variable or a DSN keeps its meaning in each process that leaves its directory."""

import os
from pathlib import Path

from pgfs import chdir
from pgfs.model.dsn import Dsn
from tests.support.harness import mounted_paths


def test_only_what_is_relative_changes(tmp_path, monkeypatch):
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    relative = {"PGFS_KEY_FILE": "../key", "AWS_CA_BUNDLE": "ca.pem", "PGFS_DSN": "host=db password=x sslkey=my.key"}
    others = {"PGFS_HOME": "~/home", "PGFS_CRIU": "criu", "PGSSLROOTCERT": "system", "PGPASSFILE": "", "PATH": "bin"}
    variables = relative | others
    with monkeypatch.context() as patch:  # pytest's plugins need the real environment back before the test's report
        patch.setattr(os, "environ", variables)
        chdir.leave_directory()
    settings = Dsn.parse(variables.pop("PGFS_DSN")).settings
    assert (Path.cwd(), settings["sslkey"], settings["password"]) == (Path("/"), f"{tmp_path}/deep/my.key", "x")
    assert variables == others | {"PGFS_KEY_FILE": f"{tmp_path}/key", "AWS_CA_BUNDLE": f"{tmp_path}/deep/ca.pem"}
    assert chdir.absolute_dsn("sslkey='unclosed") == "sslkey='unclosed"


def test_a_project_is_adopted_unmounted_and_ejected_from_inside_with_a_relative_home(machine):
    (project := machine.scratch / "project").mkdir()
    (project / "a").write_text("kept")
    inside = {"cwd": project, "env": {"PGFS_HOME": os.path.relpath(machine.home, project), "AWS_CA_BUNDLE": "../ca"}}
    machine.run("init", **inside)
    pid = machine.json("status", **inside)["mounts"][0]["pid"]
    assert f"AWS_CA_BUNDLE={machine.scratch}/ca" in Path(f"/proc/{pid}/environ").read_text().split("\0")
    machine.run("unmount", ".", **inside)
    assert project not in mounted_paths()
    machine.run("eject", ".", **inside)
    assert (project / "a").read_text() == "kept"
