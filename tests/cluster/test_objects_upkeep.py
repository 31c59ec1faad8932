"""gc, purge, check, backups and deletion, with content on a real S3 server."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.buckets import MIB, cat, folder, host, in_rows, mount_with, noise, seaweed, work, write_committed
from tests.support.seaweed import CREDENTIALS, Folder

__all__ = ["folder", "host", "seaweed", "work"]

SECRET = b"hunter2-hunter2-hunter2"
TRIAL_BYTES = 64


def import_files(work, directory, **files):
    """They share packs."""
    for name, data in files.items():
        (directory / name).write_bytes(data)
    work.run("import", directory)


def kinds(report):
    return {remnant["kind"] for remnant in report["remnants"]}


def test_gc_rewrites_a_mostly_dead_pack_under_a_reader(work, folder, tmp_path):
    kept = noise(2 * MIB)
    import_files(work, tmp_path, a=noise(4 * MIB, 1), b=noise(MIB, 2), kept=kept)
    (first,) = folder.sizes()
    (work / "b").unlink()
    assert work.json("gc", "--keep", "0s")["objects"] == 0
    assert work.json("objects", "show")["unused"] == MIB
    (work / "a").unlink()
    assert work.json("gc", "--keep", "0s", "--dry-run")["bytes"] == 4 * MIB
    with ThreadPoolExecutor() as pool:
        trap = folder.relay.hold("GET", is_delivered=False)
        reading = pool.submit(cat, work, "kept")
        assert trap.sprung.wait(30)
        done = work.json("gc", "--keep", "0s")
        assert (done["objects"], done["object_bytes"], done["notes"]) == (1, 7 * MIB, [])
        assert (first in folder.sizes(), folder.total()) == (False, 2 * MIB)
        trap.released.set()
        assert reading.result() == kept


def test_gc_joins_small_packs_and_never_copies_wrong_bytes(work, folder):
    work.run("objects", "set", "--threshold", "64K")
    for n in range(10):
        write_committed(work / f"f{n}", noise(100_000, n))
    before = folder.sizes()
    assert len(before) == 10
    folder.relay.garbles = True
    assert "damaged" in work.json("gc")["notes"][0]
    assert folder.sizes() == before
    folder.relay.heal()
    assert work.json("gc")["objects"] == 10
    assert list(folder.sizes().values()) == [1_000_000]


@pytest.mark.parametrize("command", ["backup", "check"])
def test_gc_waits_for_a_snapshot_to_end_before_it_deletes(work, folder, tmp_path, command):
    write_committed(work / "f", noise(2 * MIB))
    write_committed(work / "f", b"")
    with ThreadPoolExecutor() as pool:
        trap = folder.relay.hold("GET", is_delivered=False)
        running = pool.submit(work.run, command, *[tmp_path / "backup"] * (command == "backup"))
        assert trap.sprung.wait(30)
        assert "A backup or a check" in work.json("gc", "--keep", "0s")["notes"][0]
        trap.released.set()
        running.result()
    work.run("gc")
    assert folder.sizes() == {}


def test_purge_removes_a_secret_from_every_object_and_its_old_versions(host, seaweed, tmp_path):
    seaweed.client.create_bucket(Bucket=(name := f"versioned-{uuid.uuid4().hex[:8]}"))
    seaweed.client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    seaweed.client.put_object(Bucket=name, Key="up", Body=b"up")
    folder = Folder(seaweed, name)
    work = mount_with(host, folder)
    # In the middle of a chunk, and where two blocks meet.
    data = noise(5000) + SECRET + noise(MIB - 5010 - len(SECRET), 1) + SECRET + noise(4 * MIB, 2)
    import_files(work, tmp_path, f=data)
    # In a pack that gc deletes, and in one that it leaves for the sake of its neighbour.
    write_committed(work / "gone", noise(MIB, 3) + SECRET + noise(MIB, 4))
    (tmp_path / "f").unlink()
    import_files(work, tmp_path, a=noise(5000, 5) + SECRET + noise(MIB, 6), neighbour=noise(4 * MIB, 7))
    work.sh("rm gone a")
    work.run("gc", "--keep", "0s")
    assert (folder.everything().count(SECRET), b"".join(folder.versions()).count(SECRET)) == (3, 4)

    assert work.json("purge", "--matching", "-", "--dry-run", input=SECRET.decode())["paths"] == ["/f"]
    assert "objects" not in kinds(work.json("purge", "--matching", "-", "--yes", input=SECRET.decode()))
    stored = b"".join(data for data in folder.versions() if len(data) != TRIAL_BYTES)
    assert len(stored) == folder.total() > 8 * MIB
    assert SECRET[:10] not in stored
    assert SECRET[10:] not in stored
    assert (work / "f").read_bytes() == data.replace(SECRET, b"*" * len(SECRET))
    work.check()
    folder.relay.close()


def test_a_purge_that_cannot_reach_the_store_says_so_and_gc_finishes_it(work, folder, tmp_path):
    neighbour = noise(5 * MIB, 1)
    import_files(work, tmp_path, f=noise(5000) + SECRET + noise(MIB), neighbour=neighbour)
    folder.relay.cut_off()
    assert "object storage" in work.refused("purge", "--matching", "-", "--yes", input=SECRET.decode())
    assert "objects" in kinds(work.json("purge", "f", "--yes", status=1))
    assert "left for the next run" in work.json("gc")["notes"][0]
    assert SECRET in folder.everything()
    folder.relay.heal()
    assert work.json("gc")["notes"] == []
    assert folder.everything() == neighbour


@pytest.mark.parametrize("answer", ["nothing", "NotImplemented", "AccessDenied"])
def test_a_purge_fails_where_old_versions_cannot_be_listed_and_gc_finishes_it(work, folder, tmp_path, answer):
    import_files(work, tmp_path, f=noise(5000) + SECRET + noise(MIB))
    status = {"nothing": 200, "NotImplemented": 501, "AccessDenied": 403}[answer]
    body = "<ListBucketResult/>" if status == 200 else f"<Error><Code>{answer}</Code></Error>"
    folder.relay.answer_for_versions = status, body.encode()
    done = work.json("purge", "f", "--yes", status=1)
    assert (done["complete"], "objects" in kinds(done)) == (False, True)
    assert "versions" in work.json("gc")["notes"][0]
    assert folder.relay.version_headers["x-goog-interop-list-objects-format"] == "enabled"
    folder.relay.heal()
    assert (work.json("gc")["notes"], folder.sizes()) == ([], {})


def test_a_move_that_a_purge_overtakes_does_not_keep_the_secret(host, folder):
    work = host.mount("work", "-w", "overtaken")
    write_committed(work / "f", noise(5000) + SECRET + noise(MIB))
    write_committed(work / "g", noise(4 * MIB, 1))
    work.run("objects", "set", folder.url, "--endpoint", folder.relay.endpoint)
    with ThreadPoolExecutor() as pool:
        trap = folder.relay.hold("PUT", is_delivered=False)
        moving = pool.submit(work.run, "objects", "move")
        assert trap.sprung.wait(30)
        work.run("purge", "f", "--yes")
        trap.released.set()
        moving.result()
    assert SECRET not in folder.everything()
    work.check()


def test_writing_the_bytes_of_a_lost_object_again_repairs_it(work, folder, tmp_path):
    files = {name: noise(2 * MIB, n) for n, name in enumerate(["imported", "written", "damaged"])}
    (source := tmp_path / "source").mkdir()
    import_files(work, source, imported=files["imported"])
    write_committed(work / "written", files["written"])
    for key in (lost := folder.sizes()):
        folder.delete(key)
    write_committed(work / "damaged", files["damaged"])
    for key in folder.sizes().keys() - lost.keys():
        folder.put(key, folder.get(key)[::-1])
    assert "pgfs check" in work.refused("cat", "now", "written")

    for name in ("written", "damaged"):
        write_committed(work / f"{name}-again", files[name])
        assert cat(work, f"{name}-again") == files[name]
    work.run("import", source)
    assert cat(work, "imported") == files["imported"]
    work.sh("rm written damaged; pgfs gc --keep 0s")  # their chunks may have been cut elsewhere
    assert in_rows(work) < MIB


def test_check_names_missing_and_damaged_objects_and_nothing_reads_wrong_bytes(host, folder, tmp_path):
    work, keys = mount_with(host, folder), {}
    for n, name in enumerate(["missing", "flipped", "short", "sound"]):
        (source := tmp_path / name).mkdir()
        before = folder.sizes()
        import_files(work, source, **{name: noise(2 * MIB, n)})
        (keys[name],) = folder.sizes().keys() - before
    folder.delete(keys["missing"])
    flipped = bytearray(folder.get(keys["flipped"]))
    flipped[1000] ^= 1
    folder.put(keys["flipped"], bytes(flipped))
    folder.put(keys["short"], folder.get(keys["short"])[:1000])

    problems = work.json("check", status=1)["problems"]
    assert {each["detail"] for each in problems if each["kind"] == "object"} == {
        f"Object s3://shared/{keys[name]} is {fault}."
        for name, fault in {"missing": "missing", "flipped": "damaged", "short": "damaged"}.items()
    }
    for name in ("missing", "flipped", "short"):
        assert any(f"/{name} used it" in each["detail"] for each in problems)
        assert "pgfs check" in work.refused("cat", "now", name)
        with pytest.raises(OSError, match="Input/output"):
            (work / name).read_bytes()
    assert "damaged: /flipped, /missing, /short." in work.refused("backup", tmp_path / "backup")

    assert "--force" in work.refused("objects", "off")
    assert in_rows(work) > 3 * MIB
    assert work.json("objects", "off", "--force")["url"] is None
    assert (cat(work, "sound"), folder.sizes()) == (noise(2 * MIB, 3), {})


def test_a_backup_restores_without_the_bucket_and_leaves_its_objects_alone(work, host, folder, tmp_path):
    first, second = noise(20 * MIB), b"text that repeats " * 100_000 + noise(MIB, 1)
    write_committed(work / "first", first)
    work.run("backup", full := tmp_path / "full")
    write_committed(work / "second", second)
    folder.relay.requests.clear()
    work.run("backup", increment := tmp_path / "increment", "--since", full)
    assert sum(folder.relay.sizes("GET")) < 2 * MIB
    before = folder.sizes()
    folder.relay.cut_off()
    host.run("backup", "restore", full, increment, "--as", name := f"{work.workspace}-restored")
    copy = host.mount("copy", "-w", name)
    assert ((copy / "first").read_bytes(), (copy / "second").read_bytes()) == (first, second)
    assert copy.json("objects", "show")["url"] is None
    folder.relay.heal()
    copy.unmount()
    host.run("delete", "workspace", name, "--now", "--yes")
    assert folder.sizes() == before


def test_erasing_a_workspace_deletes_its_objects(work, host, machines, folder):
    write_committed(work / "f", noise(2 * MIB))
    before = folder.sizes()

    def doomed(name):
        mount = mount_with(host, folder, name=name)
        write_committed(mount / "f", noise(2 * MIB))
        dsn = mount.json("token", "create", "--admin")["dsn"]
        mount.unmount()
        assert folder.sizes() != before
        return mount.workspace, machines(None, dsn, **CREDENTIALS)

    name, admin = doomed("now")
    assert admin.json("delete", "workspace", name, "--now", "--yes")["notes"] == []
    assert folder.sizes() == before

    name, _ = doomed("later")
    host.run("delete", "workspace", name, "--yes")
    work.run("gc")
    assert folder.sizes() != before
    host.run("-w", name, "gc", "--keep", "0s")
    assert folder.sizes() == before

    name, _ = doomed("cut-off")
    folder.relay.cut_off()
    assert folder.url in host.run("delete", "workspace", name, "--now", "--yes").stderr
    folder.relay.heal()
    work.run("gc")
    assert folder.sizes() == before
    assert host.psql(f"select count(*) from pgfs_data.bucket where url = '{folder.url}'") == "1"


@pytest.fixture
def original(machines, stopped_home, folder):
    """Unmounted, on a server of its own, with the file f."""
    machine = machines(**CREDENTIALS)
    machine.execute(["cp", "-a", stopped_home, machine.home])
    work = mount_with(machine, folder)
    write_committed(work / "f", noise(2 * MIB))
    work.unmount()
    return work


def drop_file(work):
    """Returns the notes of the gc that follows."""
    (work / "f").unlink()
    return " ".join(work.json("gc", "--keep", "0s")["notes"])


@pytest.mark.parametrize("kind", ["template", "files"])
def test_a_copy_of_the_database_deletes_only_what_it_wrote(original, machines, folder, kind):
    machine, before = original.machine, folder.sizes()
    if kind == "template":
        machine.run("-w", original.workspace, "objects", "claim", "--yes")  # a copy must not inherit that
        dsn = machine.run("server", "dsn").stdout.strip()
        machine.execute(["psql", "-X", dsn.replace("/pgfs?", "/postgres?"), "-c", "create database copy template pgfs"])
        other = machines(None, dsn.replace("/pgfs?", "/copy?"), **CREDENTIALS)
    else:
        machine.run("server", "stop")
        other = machines(**CREDENTIALS)
        other.home.mkdir()
        machine.execute(["cp", "-a", machine.home / "server", other.home])
    copy = other.mount("copy", "-w", original.workspace)
    assert (copy / "f").read_bytes() == noise(2 * MIB)
    write_committed(copy / "own", noise(2 * MIB, 1))
    original.mount()
    assert (original.json("gc")["notes"], original.json("objects", "show")["inherited"]) == ([], 0)
    assert cat(copy, "own") == noise(2 * MIB, 1)

    (copy / "own").unlink()
    assert "pgfs objects claim" in drop_file(copy)
    assert (folder.sizes(), copy.json("objects", "show")["inherited"]) == (before, len(before))
    copy.unmount()
    assert "delete that folder" in other.run("delete", "workspace", copy.workspace, "--now", "--yes").stderr
    assert folder.sizes() == before
    original.check()


def test_a_server_that_was_put_back_deletes_nothing_until_it_claims_the_objects(original, folder):
    machine, kept = original.machine, original.machine.scratch / "kept"
    machine.run("server", "stop")
    machine.execute(["cp", "-a", machine.home / "server", kept])
    original.mount()
    write_committed(original / "later", noise(2 * MIB, 1))
    original.unmount()
    machine.run("server", "stop")
    # As from a snapshot of the disk, which leaves the origin as it was.
    script = 'find "$1" -type f ! -name PG_VERSION -delete; cp -a --no-clobber "$0/." "$1" || true'
    machine.execute(["sh", "-ec", script, kept, machine.home / "server"])
    before = folder.sizes()
    original.mount()
    assert "did not write" in drop_file(original)
    assert folder.sizes() == before
    assert "--yes" in original.refused("objects", "claim", status=2)
    original.run("objects", "claim", "--yes")
    original.run("gc")
    assert folder.sizes() == {}
