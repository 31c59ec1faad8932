"""Backups and their restore. The tests share one workspace, whose history grows."""

import io
import os
import pty
import random
import stat
import uuid

import msgspec
import pytest

import pgfs
from pgfs.store.log import audit, backup_tables, seals
from pgfs.store.log.rows import Batch
from pgfs.store.log.tables import TABLES
from pgfs.transfer.backup import frames
from tests.transfer.samples import awkward_tree

LOCAL = "'{workspace,writer,lease_epoch,lease_holder}'::text[]"


def taken(workspace, since=None):
    workspace.backup(stream := io.BytesIO(), since=since and io.BytesIO(since))
    return stream.getvalue()


def streams(*backups):
    return [io.BytesIO(backup) for backup in backups]


def noise(seed, size=300_000):
    return random.Random(seed).randbytes(size)


def rows_of(sql, workspace, names=backup_tables.CARRIED):
    names = [name for name in names if name != "misdated_hour"]  # a restore adds its own
    query = "select md5((to_jsonb(t) - {})::text) from pgfs_data.{} t where workspace = :ws order by 1"
    return {table: sql(query.format(LOCAL, table), of=workspace.name) for table in names}


def rewritten(backup, page):
    """With other contents, and checksums that fit them."""
    reader, stream = frames.FrameReader(io.BytesIO(backup), None), io.BytesIO()
    writer = frames.FrameWriter(stream, None, reader.header)
    for each in reader.pages():
        writer.add(page(each))
    writer.finish()
    return io.BytesIO(stream.getvalue())


def add_seal(sql, workspace, kind, change=0):
    async def append():
        async with sql.connection.database.transaction() as connection:
            await seals.append(connection, number, kind, None, change)

    [(number,)] = sql("select :ws", of=workspace.name)
    sql.connection.call(append())


def seal_last_batch(sql, workspace):
    """As gc does. The batch must not start a segment."""
    [(first, last)] = sql(
        "update pgfs_data.batch set digest = null where workspace = :ws and last_version = $1"
        " returning first_version, last_version",
        int(workspace.version()), of=workspace.name,
    )  # fmt: skip
    query = "select * from pgfs_data.{} where workspace = :ws and version between $1 and $2"
    rows = [sql(query.format(table), first, last, of=workspace.name) for table in list(backup_tables.HISTORY)[1:]]
    add_seal(sql, workspace, "gc", audit.total_of(Batch(*rows, []), ()))


def test_every_table_of_a_workspace_is_known(sql):
    keyed = sql(
        "select relname::text from pg_class c join pg_attribute a on a.attrelid = c.oid"
        " where relnamespace = 'pgfs_data'::regnamespace and relkind = 'r' and attname = 'workspace'"
    )
    assert {name for (name,) in keyed} - {"token", "member", "bucket", "pack"} <= set(TABLES)


def test_damage_anywhere_is_refused_and_leaves_nothing(pair, sql):
    (pair.ours / "f").write_text("one")
    whole = taken(pair.main)
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    damaged = [*flipped[:60], *flipped[60::23], *(whole[:at] for at in range(0, len(whole), 29)), whole + b"\0"]
    for each in damaged:
        with pytest.raises(pgfs.PgfsError):
            pgfs.verify_backup(io.BytesIO(each))
    for each, fault in ((whole[:-1], "cut short"), (flipped[-1], "is damaged"), (whole * 2, "goes on after its end")):
        with pytest.raises(pgfs.DamageError, match=fault):
            pgfs.restore_backup(io.BytesIO(each), name="damaged")
    with pytest.raises(pgfs.DamageError, match="cut short"):
        taken(pair.main, since=whole[:-1])

    def other_path(page):
        return msgspec.structs.replace(page, rows=[tuple("/g" if v == "/f" else v for v in row) for row in page.rows])

    with pytest.raises(pgfs.DamageError, match="fails its check"):
        pgfs.restore_backup(rewritten(whole, page=other_path), name="damaged")
    original = frames.FrameReader(io.BytesIO(whole), None).header
    for change in ({"migrations": ["9999_later"]}, {"tables": original.tables | {"step": [("later", "text")]}}):
        header = msgspec.structs.replace(original, **change)
        frames.FrameWriter(newer := io.BytesIO(), None, header).finish()
        with pytest.raises(pgfs.PgfsError, match=r"later.*newer pgfs"):
            pgfs.restore_backup(io.BytesIO(newer.getvalue()), name="damaged")
    with pytest.raises(pgfs.PgfsError, match="already"):
        pgfs.restore_backup(io.BytesIO(whole))
    assert sql("select name from pgfs_data.workspace where name = 'damaged'") == []


def test_a_copy_has_every_row_and_a_life_of_its_own(pair, sql, restored, tmp_path):
    awkward_tree(pair.ours / "awkward")
    pair.main.set_policy("")
    with pair.main.step("edit", {"é": [1.5, None]}) as step:
        step.effect("sent mail", "true")
        (pair.theirs / "side").write_text("side")
    pair.main.merge("side")
    pair.main.savepoint("rich", "a\nmessage", metadata={"a": 1}, attachments={"notes": noise(1)})
    (pair.ours / "queued").write_text("not yet committed")

    done = pair.main.backup(tmp_path / "full")
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir()] == [("full", 0o600)]
    assert pgfs.verify_backup(tmp_path / "full") == [done]
    assert done.bytes == (tmp_path / "full").stat().st_size
    copy = restored(tmp_path / "full")
    assert rows_of(sql, copy) == rows_of(sql, pair.main)
    assert copy.read("now", "queued") == b"not yet committed"
    assert copy.attachment("rich", "notes") == noise(1)
    for shared in ("uuid from pgfs_data.workspace where id", "writer from pgfs_data.batch where workspace"):
        assert not set(sql(f"select {shared} = :ws")) & set(sql(f"select {shared} = :ws", of=copy.name))
    copy.restore("empty", "queued")
    assert (pair.ours / "queued").exists()
    assert copy.check().ok


def test_a_backup_is_one_snapshot_while_writers_go_on(pair, restored):
    class Meddling(io.BytesIO):
        def write(self, data):
            if self.tell() < 2000:
                (pair.ours / "f").write_bytes(noise(self.tell(), 100))
                pair.main.savepoint()
            return super().write(data)

    before = pair.main.version()
    pair.main.backup(stream := Meddling())
    assert restored(io.BytesIO(stream.getvalue())).version() == before != pair.main.version()


def test_increments_hold_only_what_is_new_and_must_come_in_order(pair, sql, restored):
    (pair.ours / "old").write_bytes(noise(2))
    pair.main.savepoint("doomed", attachments={"notes": noise(3)})
    pair.main.fork("again")
    full = taken(pair.main)
    (pair.ours / "copy").write_bytes(noise(2))
    (pair.theirs / "new").write_bytes(noise(4, 50_000))
    pair.main.savepoint(attachments={"old": noise(3), "new": noise(5, 50_000)})
    pair.main.delete_branch("again")
    pair.main.fork("again")
    first = taken(pair.main, since=full)
    pair.main.rollback("doomed")
    pair.main.delete_savepoint("doomed")
    (pair.ours / "last").write_text("last")
    second = taken(pair.main, since=first)
    third = taken(pair.main, since=second)

    assert 100_000 < len(first) < 250_000
    assert pgfs.verify_backup(*streams(third))[0].rows.keys() & {"chunk", *backup_tables.HISTORY} == set()
    assert rows_of(sql, restored(*streams(full, first, second, third))) == rows_of(sql, pair.main)
    for wrong in ((full, second), (full, second, first), (first, full), (full, full), (full, first, first)):
        with pytest.raises(pgfs.PgfsError, match="follow"):
            pgfs.verify_backup(*streams(*wrong))
    for wrong in ((first,), (full, second)):
        with pytest.raises(pgfs.PgfsError, match="is missing"):
            pgfs.restore_backup(*streams(*wrong), name="gapped")


def test_thinning_is_carried_and_increments_mind_gc_and_purge(pair, sql, restored):
    (pair.ours / "f").write_text("one")
    work = restored(*streams(taken(pair.main)))
    base = work.version()
    work.fork("erased")
    work.restore("empty", "f")
    thin = "insert into pgfs_data.thinned values (:ws, false, $1, $1, null)"
    sql(thin, int(base), of=work.name)
    before_seal = taken(work)
    with pytest.raises(pgfs.PgfsError, match="another workspace"):
        taken(pair.main, since=before_seal)

    seal_last_batch(sql, work)
    [(erased,)] = sql("select id from pgfs_data.branch where workspace = :ws and name = 'erased'", of=work.name)
    for table, key in (("operation", "version >> 36"), ("batch", "last_version >> 36"), ("segment", "number")):
        sql(f"delete from pgfs_data.{table} where workspace = :ws and {key} = $1", erased, of=work.name)
    sql("delete from pgfs_data.branch where workspace = :ws and id = $1", erased, of=work.name)
    work.fork("erased")
    work.restore("side", ".")
    increment = taken(work, since=before_seal)
    copy = restored(*streams(before_seal, increment))
    assert sql("select first from pgfs_data.thinned where workspace = :ws", of=copy.name) == [(int(base),)]
    assert (copy.branches(), copy.hash()) == (work.branches(), work.hash())
    assert rows_of(sql, restored(*streams(taken(work)))) == rows_of(sql, work)

    work.import_(os.path.dirname(__file__))
    seal_last_batch(sql, work)
    with pytest.raises(pgfs.PgfsError, match="gc has thinned") as refusal:
        taken(work, since=increment)
    assert "full" in refusal.value.hint
    full = taken(work)
    sql("update pgfs_data.batch set chain = sha256(chain) where workspace = :ws", of=work.name)
    with pytest.raises(pgfs.PgfsError, match="no longer leads through"):
        taken(work, since=full)
    add_seal(sql, work, "purge")
    with pytest.raises(pgfs.PgfsError, match="purged"):
        taken(work, since=full)


def test_a_pipe_moves_it_to_a_database_whose_owner_is_no_superuser(pair, sql):
    name = f"owner_{uuid.uuid4().hex[:8]}"
    sql(f"create role {name}")
    sql(f"create database {name} owner {name}")
    for setting in (f"role = {name}", "datestyle = 'SQL, DMY'", "timezone = 'Asia/Kolkata'", "bytea_output = escape"):
        sql(f"alter database {name} set {setting}")
    settings = sql.connection.database.dsn.settings | {"dbname": name}
    dsn = " ".join(f"{key}='{value}'" for key, value in settings.items())
    (pair.ours / "f").write_text("moved")
    os.setxattr(pair.ours / "f", "user.a", b'\\"{\0')

    said = pair.ours.sh('pgfs backup | pgfs --dsn "$NEW" backup restore -', env={"NEW": dsn})
    assert said.startswith(f"Restored {pair.main.name} ")
    with pgfs.open(name=pair.main.name, dsn=dsn) as moved:
        assert moved.check() == pair.main.check()
        assert moved._handle.branch.workspace_uuid == pair.main._handle.branch.workspace_uuid
        database = moved._handle.connection
        query = "select rolsuper from pg_roles where rolname = current_user"
        assert database.call(database.database.value(query)) is False
        assert pgfs.restore_backup(*streams(taken(moved)), name=name, dsn=dsn).check == moved.check()
        database.call(database.database.fetch(f"revoke insert on pgfs_data.workspace from {name}"))
        with pytest.raises(pgfs.RefusedError, match="may not make a workspace"):
            moved.drill(backups=streams(taken(moved)))
        assert moved.drills() == []


def test_a_backup_replaces_nothing_and_avoids_terminals(pair, tmp_path):
    (tmp_path / "taken").write_text("precious")
    for place, fault in ((tmp_path / "taken", "exists"), (pair.ours / "b", "inside"), (tmp_path / "no/b", "Cannot")):
        with pytest.raises(pgfs.PgfsError, match=fault):
            pair.main.backup(place)
    with pytest.raises(pgfs.DamageError, match="not a pgfs backup"):
        pair.main.backup(tmp_path / "new", since=tmp_path / "taken")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken": "precious"}
    ours, theirs = pty.openpty()
    with open(ours, "rb"), open(theirs, "wb") as terminal, pytest.raises(pgfs.UsageError, match="terminal"):
        pair.main.backup(terminal)


def test_a_backup_holds_all_but_the_files_whose_chunks_are_damaged_and_no_later_one_hides_them(mount):
    machine, name = mount.machine, mount.workspace
    own = f"workspace = (select id from pgfs_data.workspace where name = '{name}')"
    mount.sh("for name in sound flipped missing old; do printf $name > $name; done; mkdir d; ln flipped d/link")
    mount.sh("echo new > old; printf note > ../note; pgfs savepoint s --attach ../note")
    machine.psql(f"update pgfs_data.chunk set data = 'flopped' where {own} and data = 'flipped'")
    machine.psql(f"delete from pgfs_data.chunk where {own} and data in ('missing', 'old', 'note')")
    machine.psql(
        f"insert into pgfs_data.chunk select workspace, sha256('x'), 'unused' from pgfs_data.branch where {own}"
    )
    full, first, second = (machine.scratch / each for each in ("full", "first", "second"))
    named = 'damaged: /d/link, /flipped, /missing, an earlier version of /old, attachment "note" of savepoint s.'
    assert named in mount.refused("backup", full)
    mount.sh("echo 1 > later")
    assert named in mount.refused("backup", first, "--since", full)
    assert named in machine.refused("backup", "verify", full, first)
    done = machine.json("backup", "restore", full, first, "--as", f"{name}-copy", status=1)
    assert (done["check"]["ok"], len(done["damaged"])) == (False, 5)
    copy = machine.mount("copy", "-w", f"{name}-copy")
    assert copy.sh("cat sound old later") == "soundnew\n1\n"
    for path in ("flipped", "missing"):
        with pytest.raises(OSError, match="Input/output"):
            (copy / path).read_bytes()
    assert named in copy.refused("backup", machine.scratch / "of-copy")

    machine.psql(f"delete from pgfs_data.chunk where {own} and data in ('flopped', 'unused')")
    machine.psql(
        "insert into pgfs_data.chunk select workspace, sha256(data), data"
        f" from pgfs_data.branch, unnest('{{flipped,missing,old,note}}'::bytea[]) data where {own}"
    )
    mount.run("backup", second, "--since", first)
    machine.run("backup", "restore", full, first, second, "--as", f"{name}-whole")
    assert machine.run("-w", f"{name}-whole", "cat", "now", "flipped").stdout == "flipped"


def test_a_backup_gets_past_a_page_that_the_server_cannot_read(machines):
    machine = machines()
    mount = machine.mount("work", "-w", "rotten")
    (mount / "rotten").write_bytes(noise(1, 100_000))
    (mount / "sound").write_bytes(noise(2))
    mount.unmount()
    toast = "(select reltoastrelid from pg_class where oid = 'pgfs_data.chunk'::regclass)"
    path = machine.home / "server/cluster/data" / machine.psql(f"select pg_relation_filepath({toast})")
    machine.run("server", "stop")
    with open(path, "r+b") as file:
        file.write(b"\xff" * 8192)
    done = machine.json("-w", "rotten", "backup", machine.scratch / "full", status=1)
    assert len(done["damaged"]) == 1
    assert done["bytes"] > 300_000


def test_an_encrypted_workspace_is_verified_and_restored_without_its_key(machine):
    key, file, name = machine.scratch / "key", machine.scratch / "backup", f"test-{uuid.uuid4().hex[:12]}"
    machine.run("key", "create", key)
    mount = machine.mount("work", "-w", name, "--encrypt", "--key-file", key)
    (mount / "a").write_text("secret")
    mount.run("backup", file)
    machine.run("backup", "restore", file, "--as", f"{name}-copy")
    assert machine.run("-w", f"{name}-copy", "cat", "now", "a", env={"PGFS_KEY_FILE": str(key)}).stdout == "secret"

    def damaged(page):
        if page.table != "chunk":
            return page
        return msgspec.structs.replace(page, rows=[(digest, data[:-1]) for digest, data in page.rows])

    with pytest.raises(pgfs.DamageError, match=r"Chunk \w+ of .* is damaged"):
        pgfs.verify_backup(rewritten(file.read_bytes(), page=damaged))
    own = f"workspace = (select id from pgfs_data.workspace where name = '{name}')"
    machine.psql(f"update pgfs_data.chunk set data = data || 'x' where {own}")
    assert "damaged: /a." in mount.refused("backup", machine.scratch / "unfit")
