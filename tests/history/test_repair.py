"""Bytes that are written again are readable although their chunk was damaged, and repair it."""

import uuid

import pytest

from tests.support.buckets import cat, noise, write_committed


def own(mount):
    return f"workspace = (select id from pgfs_data.workspace where name = '{mount.workspace}')"


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_writing_damaged_content_again_repairs_it(machine, tmp_path, is_encrypted):
    machine.run("key", "create", key := machine.scratch / "key")
    options = ("--encrypt", "--key-file", key) * is_encrypted
    mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}", *options)
    files = {"small": b"small", "bulky": noise(3 << 20), "imported": noise(100_000, 1)}
    for name in ("small", "bulky"):
        write_committed(mount / name, files[name])
    (source := tmp_path / "source").mkdir()
    (source / "imported").write_bytes(files["imported"])
    mount.run("import", source)
    machine.psql(f"update pgfs_data.chunk set data = data || 'x' where {own(mount)}")
    assert "damaged" in mount.refused("cat", "now", "small")

    for name in ("small", "bulky"):
        write_committed(mount / f"{name}-again", files[name])
        assert cat(mount, f"{name}-again") == files[name]
    mount.run("import", source)
    assert (cat(mount, "small"), cat(mount, "imported")) == (files["small"], files["imported"])


def test_a_chunk_that_the_server_cannot_read_is_replaced(own_machine):
    mount = own_machine.mount()
    write_committed(mount / "old", data := noise(8000))
    toast = own_machine.psql("select reltoastrelid::regclass from pg_class where oid = 'pgfs_data.chunk'::regclass")
    mount.unmount()
    path = own_machine.home / "server/cluster/data" / own_machine.psql(f"select pg_relation_filepath('{toast}')")
    own_machine.run("server", "stop")
    path.write_bytes(bytes(path.stat().st_size))
    mount.mount()
    mount.run("cat", "now", "old", status=1)
    write_committed(mount / "new", data)
    assert cat(mount, "new") == cat(mount, "old") == data


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_token_repairs_a_chunk_and_cannot_spoil_one(machine, is_encrypted):
    machine.run("key", "create", key := machine.scratch / "key")
    options = ("--encrypt", "--key-file", key) * is_encrypted
    mount = machine.mount("work", "-w", f"test-{uuid.uuid4().hex[:12]}", *options)
    write_committed(mount / "a", b"content")
    number, digest, data = machine.psql(f"select workspace, hash, data from pgfs_data.chunk where {own(mount)}").split(
        "|"
    )
    dsns = {each: mount.json("token", "create", each, f"--{each}")["dsn"] for each in ("read", "write")}

    def repair(access, value, status=0):
        row = f"({number}, '{digest}', {value}, null, null, null, null, null, null)::pgfs_data.chunk"
        query = f"select pgfs_data.repair_chunks({number}, array[{row}])"
        machine.execute(["psql", "-Xq", dsns[access], "-c", query], status=status)
        return machine.psql(f"select data from pgfs_data.chunk where {own(mount)}")

    with_checksum = f"substring(sha256('{digest}'::bytea || 'other'::bytea) for 8) || 'other'::bytea"
    assert repair("write", with_checksum) == data
    machine.psql(f"update pgfs_data.chunk set data = 'x' where {own(mount)}")
    assert repair("write", "'other'") == repair("read", f"'{data}'", status=1) == "\\x78"
    assert repair("write", f"'{data}'") == data
    if is_encrypted:  # with chunks that padding makes longer than 64 KiB
        (source := machine.scratch / "source").mkdir()
        (source / "noise").write_bytes(noise(2 << 20))
        mount.unmount()
        machine.run("--dsn", dsns["write"], "-w", mount.workspace, "import", source, env={"PGFS_KEY_FILE": str(key)})
