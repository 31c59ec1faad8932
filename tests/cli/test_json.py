"""What --json prints is what the reference says."""

import json
import re

import msgspec

from scripts.reference import SHAPES


def check_forms(value, key=None):
    if isinstance(value, dict):
        for name, each in value.items():
            check_forms(each, name)
    elif isinstance(value, list):
        for each in value:
            check_forms(each, key)
    elif isinstance(value, str) and key:
        if key in ("at", "mtime", "thinned_until") or key.endswith("_at"):
            assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", value), (key, value)
        if key in ("version", "before", "base", "source", "target", "good", "bad"):
            assert value.isdigit(), (key, value)
        if key in (
            "path",
            "paths",
            "old_path",
            "first_path",
            "file",
            "directory",
            "mount",
            "mounts",
            "log",
            "original",
        ):
            assert value.startswith("/"), (key, value)


def test_each_report_has_its_shape_and_its_values_their_forms(new_machine):
    scratch, seen = new_machine.scratch, set()
    (scratch / "work/d").mkdir(parents=True)
    (scratch / "work/d/a").write_text("one\n")
    (scratch / "policy.toml").write_text("")

    def report(shape, *words, cwd=scratch / "work/d", status=0):
        command = [word for word in shape.split() if word != "NAME"]
        zone = {"env": {"TZ": "Asia/Tokyo"}} if shape in ("savepoint", "token create", "ls", "sql", "log") else {}
        done = new_machine.run(*command, "--json", *words, cwd=cwd, status=status, **zone)
        printed = json.loads(done.stdout)
        assert json.loads(msgspec.json.encode(msgspec.json.decode(done.stdout, type=SHAPES[shape]))) == printed, shape
        check_forms(printed)
        if isinstance(printed, dict):
            assert printed.get("dry_run", False) == ("--dry-run" in (*command, *words)), shape
        seen.add(shape)
        return printed

    def tried_and_done(shape, *words, **options):
        report(shape, "--dry-run", *words, **options)
        return report(shape, *words, **options)

    def step(script, *options):
        new_machine.run("run", *options, "--", "sh", "-c", script, cwd=scratch / "work/d")

    tried_and_done("init", "work", cwd=scratch)
    report("savepoint", "start", "--expires", "7d")
    report("fork", "side")
    step("echo two >> a; touch gone; rm gone")
    step("echo side > b", "--branch", "side")
    report("effect", "sent mail", "--step", 1)
    report("bisect", "start", "--", "sh", "-c", "! grep two a")
    report("review", "side")
    for shape, *words in (
        ["merge", "side"], ["undo"], ["redo"], ["replay", "--step", 1, "--onto", "side"], ["revert", "--step", 1],
        ["restore", "side", "a"], ["rollback", "start"], ["hooks install", "claude"], ["hooks uninstall", "claude"],
        ["policy set", "../../policy.toml"], ["gc"], ["delete", "branch", "side", "--yes"],
    ):  # fmt: skip
        tried_and_done(shape, *words)
    for shape, *words in (
        ["undelete", "branch"], ["undelete NAME", "branch", "side"], ["status"], ["workspaces"], ["savepoints"],
        ["log"], ["log --deleted"], ["diff", "side"], ["ls", "now"], ["blame", "a"], ["grep", "one"], ["hash"],
        ["sql", "select version, at, path from pgfs.operations"], ["branches"], ["tasks"], ["steps"],
        ["effects"], ["decisions"],
        ["hooks status"], ["policy show"], ["export", "now", "../../copy"], ["backup create", "../../full"],
        ["backup verify", "../../full"], ["backup restore --dry-run", "../../full", "--as", "again"],
        ["backup restore", "../../full", "--as", "again"], ["drill"], ["drills"],
        ["du"], ["quota"], ["retention"], ["token create", "t", "--read", "--expires", "1d"], ["token list"],
        ["key create", "../../key"], ["objects show"], ["server status"], ["server start"], ["server dsn"], ["check"],
        ["health"], ["metrics"], ["doctor"],
    ):  # fmt: skip
        assert report(shape, *words), shape
    assert report("approvals") == report("ps") == []
    tried_and_done("db create", "shop")
    report("savepoint", "empty")
    assert report("db sql", "shop", "create table item as select 1 as id; table item") == [{"id": 1}]
    for shape, *words in (["db url", "shop"], ["db list"], ["db diff", "shop"]):
        assert report(shape, *words), shape
    tried_and_done("db restore", "shop", "empty")
    tried_and_done("db remove", "shop")
    tried_and_done("token revoke", "t")
    tried_and_done("import", "../../copy", "copy")
    tried_and_done("purge", "copy", "--yes")
    assert report("mount", "past", "-w", "work", "--at", "start", cwd=scratch)["version"]
    report("unmount", "past", cwd=scratch)
    assert report("unmount --all", cwd=scratch)
    assert report("mount --all", cwd=scratch)
    tried_and_done("eject", "work", cwd=scratch)
    report("server upgrade", "--dry-run", cwd=scratch)
    report("server stop", cwd=scratch)
    unseen = SHAPES.keys() - seen - {"db attach"}  # which has the shape of db create
    assert {shape.split()[0] for shape in unseen} == {"approve", "stop", "objects", "service"}


def test_a_limit_keeps_the_latest(pair):
    for name in ("first", "second", "third"):
        pair.main.savepoint(name)
    assert [each["name"] for each in pair.ours.json("savepoints", "-n", 2)] == ["second", "third"]
    assert pair.ours.json("savepoints", "--limit", 0) == pair.ours.json("drills", "-n", 1) == []
