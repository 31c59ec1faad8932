"""Encrypted workspaces, on real mounts."""

import contextlib
import io
import random
import tarfile
import uuid
from pathlib import Path

import pytest

import pgfs
from pgfs.api.connection import ServerConnection, chosen_dsn
from pgfs.store.private_server import server
from tests.support import crashes
from tests.support.harness import children

SECRET = b"attack-at-dawn"
LINES = [b"%d %s\n" % (number, SECRET) for number in range(12)]


class Site:
    """An encrypted workspace, mounted at `path`."""

    def __init__(self, machine):
        self.machine, self.name = machine, f"secret-{uuid.uuid4().hex[:12]}"
        self.path, self.key = machine.scratch / "work", Path(pgfs.create_key(machine.scratch / "key"))
        self.wrong = Path(pgfs.create_key(machine.scratch / "wrong"))
        self.connection = ServerConnection(chosen_dsn(None))
        self.mount(encrypt=True, key_file=self.key)

    def mount(self, **options):
        mounted = pgfs.mount(self.path, self.name, **options)
        self.machine.daemons.append(mounted.pid)
        assert mounted.encrypted
        self.pid = mounted.pid

    def open(self, branch="main", **options):
        return pgfs.open(name=f"{self.name}/{branch}", **options)

    def sql(self, query):
        query = query.replace(":ws", f"'{self.name}'")
        query = query.replace(":id", f"(select id from pgfs_data.workspace where name = '{self.name}')")
        return [tuple(row) for row in self.connection.call(self.connection.database.fetch(query))]

    @contextlib.contextmanager
    def without_key(self):
        away = self.key.rename(self.key.with_name("away"))
        try:
            with self.open() as workspace:
                yield workspace
        finally:
            away.rename(self.key)

    def assert_nothing_is_stored_in_the_clear(self):
        assert self.sql("select count(*) > 0 from pgfs_data.chunk where workspace = :id") == [(True,)]
        dsn = self.machine.dsn or server.PrivateServer().dsn().reveal()
        dump = self.machine.execute(["pg_dump", "--data-only", dsn]).stdout
        assert self.name in dump
        key = self.key.read_text().strip().removeprefix("pgfs-key-")
        assert [s for s in (SECRET.decode(), SECRET.hex(), key, key.encode().hex()) if s in dump] == []


@pytest.fixture
def site(machine, api, monkeypatch):
    for name in ("PGFS_KEY", "PGFS_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)
    site = Site(machine)
    with site.connection:
        yield site
    with contextlib.suppress(pgfs.PgfsError):
        pgfs.unmount(site.path)


def archive(**files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return io.BytesIO(stream.getvalue())


def test_every_way_in_is_encrypted_and_every_way_out_reads_it(site):
    large = random.Random(1).randbytes(1_500_000) + SECRET * 100_000
    (site.path / "large").write_bytes(large)
    (site.path / "text").write_bytes(b"".join(LINES))
    with site.open() as main:
        base = main.savepoint("base", attachments={"transcript": SECRET * 3})
        main.fork("try")
        (site.path / "text").write_bytes(b"".join([b"ours\n", *LINES]))
        with site.open("try") as fork:
            theirs = b"".join([*LINES, b"theirs\n"])
            assert len(fork.import_(archive(text=theirs, imported=SECRET)).edit.changes) == 2
            assert fork.import_(archive(text=theirs), dry_run=True).edit.changes == []
        main.merge("try")
        merged = b"".join([b"ours\n", *LINES, b"theirs\n"])
        assert (site.path / "text").read_bytes() == merged
        with main.step("edit", {}) as step:
            (site.path / "text").write_bytes(merged.replace(b"5 ", b"five "))
        (site.path / "text").write_bytes(merged.replace(b"5 ", b"five ") + b"later\n")
        main.revert(step.number)

        assert main.read("now", "text") == merged + b"later\n"
        assert (site.path / ".pgfs/at/base/large").read_bytes() == large
        assert (main.attachment("base", "transcript"), base.attachments[0].sha256) == (SECRET * 3, None)
        assert {match.path for match in main.grep("^theirs")} == {"/text"}
        assert len(main.blame("text")) == len(LINES) + 3
        assert b"+ours\n" in b"".join(line for patch in main.patches("base") for line in patch.lines())
        assert main.status().encrypted
        checked = main.check()
        assert (checked.ok, checked.unverified) == (True, None)
        assert main.run(["grep", "-q", "theirs", "text"], branch="try").exit_status == 0
        main.export("now", copy := site.machine.scratch / "copy")
        tree_hash = main.hash().hash
    assert (copy / "large").read_bytes() == large

    adopted = pgfs.init(copy, f"{site.name}-copy", encrypt=True, key_file=site.key)
    with pgfs.open(copy) as workspace:
        assert (workspace.hash().hash, workspace.status().encrypted) == (tree_hash, True)
    assert pgfs.eject(copy).entries == adopted.entries == 3
    assert (copy / "large").read_bytes() == large
    site.assert_nothing_is_stored_in_the_clear()

    key = site.key.read_bytes().strip()
    local = [file for file in site.machine.home.glob("[km]*/**/*") if file.is_file()]
    local += [Path(f"/proc/{pid}/{name}") for pid in (site.pid, *children(site.pid)) for name in ("cmdline", "environ")]
    assert [file for file in local if key in file.read_bytes()] == []


def test_sql_and_commands_without_the_key_do_what_needs_no_content(site):
    (site.path / "same").write_bytes(SECRET)
    (site.path / "other").write_bytes(SECRET)
    with site.open() as workspace:
        workspace.savepoint("base", attachments={"note": SECRET})
        with (site.path / "same").open("r+b") as file:
            file.write(SECRET[:3])
        (site.path / "other").write_bytes(SECRET.upper())
        assert [change.path for change in workspace.diff("base")] == ["/other"]
        assert site.sql("select path from pgfs.diff(:ws, 'base')") == [("/other",), ("/same",)]
        with (site.path / "huge").open("wb", buffering=0) as file:
            file.write(SECRET)
            file.truncate(17 << 20)
            whole = workspace.version()
            file.seek(0)
            file.write(SECRET[:3])
        (site.path / "huge").rename(site.path / "moved")
        assert [(change.path, change.similarity) for change in workspace.diff(whole)] == [("/moved", 100)]
        (site.path / "moved").unlink()
        edited = workspace.version()
        pgfs.unmount(site.path)

    with site.without_key() as workspace:
        assert [change.path for change in workspace.rollback("base", dry_run=True).changes] == ["/other", "/same"]
        workspace.rollback("base")
        workspace.savepoint("later")
        workspace.fork("try")
        with site.open("try") as fork:
            assert [change.path for change in fork.restore(whole, "huge").changes] == ["/huge"]
        assert [entry.name for entry in workspace.ls(edited, "/")] == ["other", "same"]
        assert next(workspace.log("other")).kind == "rollback"
        checked = workspace.check()
        assert checked.ok
        assert "not decrypted" in checked.unverified
        head, out = workspace.version(), io.BytesIO()
        for refused in (
            lambda: site.mount(),
            lambda: workspace.read("now", "same"),
            lambda: workspace.attachment("base", "note"),
            lambda: workspace.savepoint(attachments={"note": SECRET}),
            lambda: workspace.import_(archive(new=SECRET)),
            lambda: workspace.export("now", out),
            lambda: workspace.grep("dawn"),
            lambda: workspace.blame("same"),
            lambda: workspace.hash(),
            lambda: list(workspace.patches(edited)),
        ):
            with pytest.raises(pgfs.LockedError, match="Cannot read the key file"):
                refused()
        assert (workspace.version(), out.getvalue()) == (head, b"")

    with site.open() as workspace:
        assert [next(workspace.log(path)).change for path in ("same", "other")] == [None, "modified"]
        found = [match.path for match in workspace.grep("dawn", every_version=True) if match.version == head]
        assert found == ["/other"]
    for source in ("pgfs.file_history where workspace = :ws", "pgfs.history(:ws, '/other')"):
        assert site.sql(f"select count(*) > 2, count(content), count(text) from {source}") == [(True, 0, 0)]
    assert site.sql("select distinct encrypted from pgfs.workspaces where workspace = :ws") == [(True,)]
    for call in ("read(:ws, '/same')", "attachment(:ws, 'base', 'note')"):
        with pytest.raises(pgfs.PgfsError, match="is encrypted, so SQL cannot read"):
            site.sql(f"select pgfs.{call}")


def test_a_dead_mounts_spool_waits_for_the_key(site):
    crashes.freeze(committer := crashes.helper(site.pid, "committer"))
    (site.path / "queued").write_bytes(SECRET)
    crashes.end_mount(site.pid, committer)

    with site.without_key() as workspace:
        for refused in (workspace.savepoint, workspace.savepoints):
            with pytest.raises(pgfs.LockedError) as error:
                refused()
            assert "writes wait for it in" in error.value.hint
        status = workspace.status()
        assert "key file" in status.problem
        assert "writes wait for it in" in status.hint
        assert site.sql("select count(*) from pgfs_data.chunk where workspace = :id") == [(0,)]
    site.mount()
    assert (site.path / "queued").read_bytes() == SECRET
    site.assert_nothing_is_stored_in_the_clear()


def test_bad_keys_and_damage_are_told_apart(site, monkeypatch):
    scratch, text, new = site.machine.scratch, site.key.read_text().strip(), f"{site.name}-new"
    (site.path / "file").write_bytes(SECRET)
    (scratch / "short").write_text(text[:-1])
    (scratch / "project").mkdir()
    (scratch / "link").symlink_to(inner := pgfs.create_key(scratch / "project/key"))
    for message, refused in (
        ("is the wrong key for workspace", lambda: pgfs.mount(scratch / "m", site.name, at="now", key_file=site.wrong)),
        ("is the wrong key for workspace", lambda: site.open(key_file=site.wrong)),
        ("does not hold a pgfs key", lambda: site.open(key_file=scratch / "short")),
        ("in place of its file's name", lambda: site.open(key_file=text)),
        ("needs a key", lambda: pgfs.mount(scratch / "m", new, encrypt=True)),
        ("only if it is to be encrypted", lambda: pgfs.mount(scratch / "m", new, key_file=site.key)),
        ("only if it is to be encrypted", lambda: pgfs.init(scratch / "project", new, key_file=site.key)),
        ("is inside", lambda: pgfs.init(scratch / "project", new, encrypt=True, key_file=inner)),
        ("is inside", lambda: pgfs.init(scratch / "project", new, encrypt=True, key_file=scratch / "link")),
        ("is inside", lambda: pgfs.create_key(site.path / "key")),
    ):
        with pytest.raises(pgfs.PgfsError, match=message) as error:
            refused()
        assert text[9:40] not in error.value.cause + error.value.hint
    assert new not in [workspace.name for workspace in pgfs.workspaces()]
    assert not (scratch / "m").exists()
    wrong = {"PGFS_KEY": site.wrong.read_text()}
    assert "The key in PGFS_KEY is the wrong key" in site.machine.refused("-C", site.path, "check", env=wrong)

    with monkeypatch.context() as patch, site.without_key() as workspace:
        patch.setenv("PGFS_KEY", text)
        assert workspace.read("now", "file") == SECRET
    pgfs.unmount(site.path)

    site.sql("update pgfs_data.chunk set data = set_byte(data, 30, get_byte(data, 30) # 1) where workspace = :id")
    with site.without_key() as workspace:
        assert ["damaged; /file" in problem.detail for problem in workspace.check().problems] == [True]
    site.sql(
        "update pgfs_data.chunk set data = substring(sha256(hash || substring(data from 9)) for 8)"
        " || substring(data from 9) where workspace = :id"
    )
    with site.without_key() as workspace:
        assert workspace.check().ok
    with site.open() as workspace:
        assert ["damaged; /file" in problem.detail for problem in workspace.check().problems] == [True]
        with pytest.raises(pgfs.DamageError):
            workspace.read("now", "file")

    site.sql("update pgfs_data.workspace set key_check = null where name = :ws")
    with pytest.raises(pgfs.DamageError, match="was encrypted when it was last mounted"):
        site.mount()
    with site.open() as workspace:
        workspace.delete()


def test_from_the_command_line_and_back_after_a_reboot(machines, server):
    machine = machines(dsn=server[1] or machines(*server).run("server", "dsn").stdout.strip())
    key, other = machine.scratch / "key", pgfs.create_key(machine.scratch / "other")
    assert "If the key is lost" in machine.run("key", "create", key).stderr
    mount = machine.mount("work", "-w", f"secret-{uuid.uuid4().hex[:12]}", "--encrypt", "--key-file", key)
    (mount / "file").write_bytes(SECRET)
    machine.run("unmount", "--all")
    (back,) = machine.json("mount", "--all", env={"PGFS_KEY_FILE": other})
    machine.daemons.append(back["pid"])
    assert (mount / "file").read_bytes() == SECRET


def test_without_the_extra_only_what_needs_content_is_refused(machine, tmp_path):
    key = pgfs.create_key(machine.scratch / "key")
    mount = machine.mount("work", "-w", f"secret-{uuid.uuid4().hex[:12]}", "--encrypt", "--key-file", key)
    (mount / "file").write_bytes(SECRET)
    mount.unmount()
    (tmp_path / "cryptography.py").write_text("raise ModuleNotFoundError(name='cryptography')")
    lacking = {"env": {"PYTHONPATH": str(tmp_path)}}
    for words in (["mount", mount.path], ["-w", mount.workspace, "cat", "now", "file"]):
        assert "pgfs[encryption], which is not installed" in machine.refused(*words, **lacking)
    assert not mount.path.is_mount()
    assert "file" in machine.run("-w", mount.workspace, "log", **lacking).stdout


def test_the_journal_does_not_quote_what_tools_write_and_read(site):
    text = SECRET.decode()
    patch = f"*** Begin Patch\n*** Add File: plan\n+{text}\n*** End Patch"
    with pgfs.open(site.path) as workspace:
        for tool, arguments in (
            ("Write", {"file_path": "notes", "content": text}),
            ("apply_patch", {"command": patch}),
        ):
            with workspace.step(tool, arguments):
                (site.path / tool).write_text(text)
        with workspace.step("Bash", command="cat Write") as step:
            step.result = text
        assert [step.subject for step in workspace.steps()] == ["notes", "plan", "cat Write"]
    site.assert_nothing_is_stored_in_the_clear()
