"""Object storage in use, on a real S3 server."""

import io
import os
import tarfile

import fsspec
import pytest

from tests.support.buckets import MIB, cat, dead_end, folder, host, in_rows, noise, seaweed, work, write_committed
from tests.support.seaweed import CREDENTIALS, KEY, READER, SECRET, Folder

__all__ = ["dead_end", "folder", "host", "seaweed", "work"]


def test_a_large_file_lives_in_the_bucket_until_gc_removes_it(work, folder):
    kept, gone = noise(3 * MIB), noise(2 * MIB, 1)
    write_committed(work / "small", b"small")
    write_committed(work / "kept", kept)
    write_committed(work / "gone", gone)
    assert in_rows(work) < 2 * MIB
    assert folder.total() + in_rows(work) == 5 * MIB + 5
    write_committed(work / "gone", b"")
    assert work.json("gc", "--keep", "0s")["objects"] > 0
    assert (folder.total(), in_rows(work)) == (3 * MIB, 5)
    work.remount()
    assert (work / "kept").read_bytes() == kept


def test_fsspec_writes_to_the_bucket_and_downloads_only_a_range(work, folder, api, monkeypatch):
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    fs, path, data = fsspec.filesystem("pgfs"), f"{work.workspace}/big", noise(17 * MIB)
    fs.pipe(path, data)
    assert (folder.total(), in_rows(work)) == (len(data), 0)
    before = sum(folder.relay.sizes("GET"))
    assert fs.cat_file(path, 9 * MIB, 9 * MIB + 10) == data[9 * MIB :][:10]
    assert 0 < sum(folder.relay.sizes("GET")) - before <= 2 * MIB
    assert fs.cat(path) == (work / "big").read_bytes() == data


def test_a_new_machine_needs_only_the_dsn_and_credentials(host, machines, folder, dead_end):
    first = machines(host.home, host.dsn, **CREDENTIALS, AWS_ENDPOINT_URL=folder.relay.endpoint)
    work, data = first.mount("first", "-w", "travelling"), noise(2 * MIB)
    shown = work.json("objects", "set", folder.url + "/", "--threshold", "64K")
    assert (shown["url"], shown["endpoint"], shown["threshold"]) == (folder.url, folder.relay.endpoint, 64 << 10)
    write_committed(work / "f", data)
    assert work.json("objects", "show")["bytes"] == folder.total() == 2 * MIB
    work.unmount()
    dsn = host.dsn or host.run("server", "dsn").stdout.strip()
    (file := host.scratch / "credentials").write_text(
        f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    # Its own endpoint must not lead it to another store.
    settings = {"AWS_SHARED_CREDENTIALS_FILE": str(file), "AWS_ENDPOINT_URL": dead_end}
    assert (machines(None, dsn, **settings).mount("second", "-w", "travelling") / "f").read_bytes() == data
    rows = host.psql("select b::text from pgfs_data.bucket b")
    assert folder.url in rows
    assert KEY not in rows
    assert SECRET not in rows


def test_a_bucket_that_does_not_work_is_refused(host, machines, folder, dead_end, tmp_path):
    work, at = host.mount("work", "-w", "refusing"), ("--endpoint", folder.relay.endpoint)
    for words, expected in [
        ((), "no bucket yet"),
        (("bucket", *at), "not the URL of a bucket"),
        (("s3://shared/../x", *at), "not the URL of a bucket"),
        ((f"s3://{KEY}:{SECRET}@shared", *at), "AWS_ACCESS_KEY_ID"),
        ((folder.url, "--endpoint", dead_end.replace("//", f"//{KEY}:{SECRET}@")), "may not hold credentials"),
        ((folder.url, "--endpoint", dead_end.removeprefix("http://")), "not an endpoint"),
        ((folder.url, *at, "--threshold", "1K"), "at least 64.0 KiB"),
        ((folder.url, *at, "--region", "a b"), "not a region"),
    ]:
        said = work.refused("objects", "set", *words, status=2)
        assert expected in said
        assert SECRET not in said
    (tmp_path / "botocore.py").write_text("raise ImportError")
    for settings, words, status, expected in [
        (CREDENTIALS, (folder.url, "--endpoint", dead_end), 1, "does not answer"),
        ({}, (folder.url, *at), 1, "no AWS credentials"),
        (CREDENTIALS | {"AWS_SECRET_ACCESS_KEY": "wrong"}, (folder.url, *at), 3, "SignatureDoesNotMatch"),
        (CREDENTIALS | {"AWS_ACCESS_KEY_ID": READER}, (folder.url, *at), 3, "AccessDenied"),
        (CREDENTIALS | {"AWS_PROFILE": "absent"}, (folder.url, *at), 1, "ProfileNotFound"),
        (CREDENTIALS | {"PYTHONPATH": str(tmp_path)}, (folder.url, *at), 1, "pgfs[s3]"),
    ]:
        other = machines(host.home, host.dsn, **settings)
        assert expected in other.refused("-C", work.path, "objects", "set", *words, status=status)
    assert (work.json("objects", "show")["url"], folder.sizes()) == (None, {})
    assert "no object storage" in work.refused("objects", "move", status=2)


def test_a_workspace_without_a_bucket_never_loads_the_library(machines, server, tmp_path):
    (tmp_path / "botocore.py").write_text("raise SystemExit('botocore was imported')")
    work, data = machines(*server, PYTHONPATH=str(tmp_path)).mount("work", "-w", "plain"), noise(3 * MIB)
    write_committed(work / "f", data)
    for words in (["objects", "show"], ["gc"], ["check"], ["backup", tmp_path / "backup"], ["objects", "off"]):
        work.run(*words)
    assert cat(work, "f") == data


def test_a_workspace_with_a_bucket_is_not_mounted_without_the_library(work, tmp_path):
    (tmp_path / "botocore.py").write_text("raise ModuleNotFoundError(name='botocore')")
    work.unmount()
    assert "pgfs[s3]" in work.machine.refused("mount", work.path, env={"PYTHONPATH": str(tmp_path)})
    assert not work.path.is_mount()
    work.mount()


def test_stored_content_is_not_sent_again_and_reads_take_only_their_range(work, folder, tmp_path):
    data = noise(7 * MIB)
    (tmp_path / "f").write_bytes(data)
    (tmp_path / "text").write_bytes(b"".join(b"line %d of a text that compresses well\n" % n for n in range(100_000)))
    (tmp_path / "small").write_bytes(noise(MIB - 1, 1))
    work.run("import", tmp_path)
    assert in_rows(work) == MIB - 1
    assert 7 * MIB < folder.total() < 7 * MIB + 400_000
    sent = len(folder.relay.sizes("PUT"))
    work.run("import", tmp_path, "again")
    assert len(folder.relay.sizes("PUT")) == sent
    write_committed(work / "edited", data[: 3 * MIB] + b"inserted" + data[3 * MIB :])
    assert sum(folder.relay.sizes("PUT")[sent:]) < 2 * MIB
    folder.relay.requests.clear()  # both have verified the chunks that they share

    with open(work / "f", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 100, 4 * MIB + 5000) == data[4 * MIB + 5000 :][:100]
    assert folder.relay.sizes("GET") == [MIB]
    folder.relay.requests.clear()
    assert cat(work, "f") == data
    assert 0 < len(folder.relay.sizes("GET")) <= 2
    assert cat(work, "text") == (tmp_path / "text").read_bytes()

    # A small write needs no upload.
    write_committed(work / "f", b"appended", "ab")
    assert folder.relay.sizes("PUT") == []
    assert work.json("gc")["moved"] >= 8
    assert cat(work, "f") == data + b"appended"


def test_every_command_reads_packed_files_and_sql_says_that_it_cannot(work, host, folder):
    lines = [f"line {n} {noise(12, n).hex()}\n" for n in range(40_000)]
    text = "".join(lines).encode()
    write_committed(work / "big.txt", text)
    write_committed(work / "small.txt", b"small")
    work.run("savepoint", "one")
    work.run("objects", "move")
    assert in_rows(work) == 5

    work.run("fork", "other")
    other = host.mount("other", "-w", f"{work.workspace}/other")
    write_committed(other / "big.txt", text.replace(b"line 10 ", b"theirs "))
    write_committed(work / "big.txt", text.replace(b"line 39000 ", b"ours "))
    assert f"+{lines[39000].replace('line 39000', 'ours')}" in work.run("diff", "one").stdout
    assert lines[123].strip() in work.run("grep", "line 123 ").stdout
    work.run("merge", "other")
    merged = text.replace(b"line 10 ", b"theirs ").replace(b"line 39000 ", b"ours ")
    assert (work / "big.txt").read_bytes() == merged
    assert len(work.run("blame", "big.txt").stdout.splitlines()) == len(lines)
    with tarfile.open(fileobj=io.BytesIO(work.run("export", "now", "-", text=False).stdout)) as archive:
        assert archive.extractfile(next(m for m in archive if m.name.endswith("big.txt"))).read() == merged
    assert (host.mount("past", "-w", work.workspace, "--at", "one") / "big.txt").read_bytes() == text

    # The same bytes, cut otherwise.
    work.run("savepoint", "two")
    with open(work / "big.txt", "r+b") as file:
        file.seek(5000)
        file.write(merged[5000:6000])
    assert work.run("diff", "two").stdout == ""

    work.run("objects", "move")  # what the merge stored again is in rows until then
    for length in ("", ", 'now', 100000, 1"):
        assert "in object storage" in host.refused("sql", f"select pgfs.read('{work.workspace}', '/big.txt'{length})")
    assert work.sql(
        "select distinct path, text from pgfs.file_history where workspace = :ws and size > 0 order by 1"
    ) == [{"path": "/big.txt", "text": None}, {"path": "/small.txt", "text": "small"}]
    assert work.sql("select path from pgfs.diff(:ws, 'one')") == [{"path": "/big.txt"}]


def test_older_content_moves_out_and_all_of_it_comes_back(host, folder):
    work, old, new = host.mount("work", "-w", "moving"), noise(20 * MIB), noise(2 * MIB, 1)
    write_committed(work / "f", old)
    work.run("savepoint", "old")
    work.run("objects", "set", folder.url, "--endpoint", folder.relay.endpoint)
    assert (in_rows(work), folder.total()) == (20 * MIB, 0)
    stored = work.json("du")["stored"]
    assert work.json("objects", "move")["moved"] == folder.total() == 20 * MIB
    assert (in_rows(work), len(folder.sizes())) == (0, 3)
    assert stored <= work.json("du")["stored"] == work.json("quota")["stored"] < stored * 1.01
    write_committed(work / "f", new)

    work.run("quota", "10M")
    with pytest.raises(OSError, match="quota"):
        write_committed(work / "more", b"more")
    work.run("quota", "off")

    held = folder.total()
    assert (work.json("objects", "off", "--dry-run")["dry_run"], folder.total()) == (True, held)
    done = work.json("objects", "off")
    assert (done["url"], done["notes"], folder.sizes(), in_rows(work)) == (None, [], {}, 22 * MIB)
    folder.relay.cut_off()
    write_committed(work / "g", noise(2 * MIB, 2))
    assert (cat(work, "f", "old"), cat(work, "f")) == (old, new)
    assert work.sql("select length(pgfs.read(:ws, '/f')) as n") == [{"n": 2 * MIB}]
    work.check()


def test_the_objects_can_move_to_another_bucket(work, folder, seaweed):
    write_committed(work / "f", data := noise(2 * MIB))
    other = Folder(seaweed)
    other.relay.close()
    assert "lacks" in work.refused("objects", "set", other.url)
    for key in folder.sizes():
        other.put(key.replace(folder.prefix, other.prefix), folder.get(key))
    assert "delete that folder" in work.run("objects", "set", other.url).stderr
    for key in folder.sizes():
        folder.delete(key)
    write_committed(work / "g", noise(2 * MIB, 1))
    work.remount()
    assert ((work / "f").read_bytes(), folder.sizes()) == (data, {})


def test_init_sends_only_ciphertext(host, folder, dead_end):
    (project := host.scratch / "project").mkdir()
    text = b"".join(b"a plain line %s\n" % noise(8, n).hex().encode() for n in range(100_000))
    (project / "big").write_bytes(text)
    host.run("key", "create", key := host.scratch / "key")
    words = ("init", project, "-w", "adopted", "--encrypt", "--key-file", key, "--objects", folder.url)
    assert "does not answer" in host.refused(*words, "--endpoint", dead_end)
    host.run(*words, "--endpoint", folder.relay.endpoint)
    write_committed(project / "more", data := noise(2 * MIB))
    assert host.json("-C", project, "objects", "show")["bytes"] == folder.total() > 2 * MIB + 500_000
    everything = folder.everything()
    assert data[MIB : MIB + 16] not in everything
    assert b"\x28\xb5\x2f\xfd" not in everything  # the start of compressed plain text
    assert (project / "big").read_bytes() == text
    assert host.json("-C", project, "check")["unverified"] is None
    host.run("-C", project, "backup", file := host.scratch / "backup")
    host.run("-C", project, "objects", "off")
    host.run("backup", "restore", file, "--as", "adopted-again")
    for name in ("adopted", "adopted-again"):
        assert host.run("-w", name, "cat", "now", "more", text=False, env={"PGFS_KEY_FILE": str(key)}).stdout == data


def test_tokens_use_the_bucket_but_cannot_change_it(work, host, machines, folder):
    def tenant(access):
        dsn = work.json("token", "create", f"--{access}")["dsn"]
        return machines(None, dsn, **CREDENTIALS)

    reader, writer, admin, name = tenant("read"), tenant("write"), tenant("admin"), work.workspace
    work.unmount()
    theirs, data = writer.mount("theirs", "-w", name), noise(2 * MIB)
    write_committed(theirs / "f", data)
    write_committed(theirs / "g", noise(2 * MIB, 1))
    (theirs / "g").unlink()
    theirs.unmount()
    assert folder.total() > 3 * MIB
    assert reader.run("-w", name, "cat", "now", "f", text=False).stdout == data
    reader.run("-w", name, "check")
    for words in (["set", "--threshold", "2M"], ["off"], ["claim", "--yes"]):
        assert "No token" in admin.refused("-w", name, "objects", *words, status=3)
    assert "permission denied" in admin.psql("update pgfs_data.bucket set url = 's3://other'", status=1)
    writer.refused("-w", name, "objects", "move", status=3)
    admin.run("-w", name, "gc", "--keep", "0s")
    assert folder.total() == 2 * MIB
    work.mount()


def test_gc_packs_patches_and_the_bases_of_patches_that_stay(work, folder):
    data = noise(6000)
    for name, content in (("large", data), ("small", data + b"small"), ("large", data + b"large")):
        write_committed(work / name, content)
        work.run("savepoint")
    assert in_rows(work) == 6000
    os.truncate(work / "large", 2 * MIB)
    work.run("gc")
    assert (in_rows(work), folder.total()) == (6000, 6005)
    write_committed(work / "other", data + b"other")
    os.truncate(work / "other", 2 * MIB)
    write_committed(work / "base", data)
    os.truncate(work / "base", 2 * MIB)
    work.run("gc")
    assert (in_rows(work), cat(work, "small")) == (6005, data + b"small")
    assert cat(work, "large").startswith(data + b"large")
