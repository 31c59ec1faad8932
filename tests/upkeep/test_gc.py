import os
import re
import threading
import time

import pytest

import pgfs
from tests.support.harness import wait_until
from tests.support.proxy import Proxy
from tests.support.stored import database_bytes
from tests.support.trees import commit, timestamp

MB = 1_000_000


@pytest.fixture
def ws(mount, api):
    with pgfs.open(mount) as opened:
        yield opened


def write(ws, mount, name, content):
    (mount / name).write_bytes(content)
    (mount / "mark").touch()  # the close reaches the mount a moment after it returns
    return ws.version("now")


def test_a_thinned_ref_is_refused_everywhere_with_the_nearest_that_are_kept(mount, ws):
    write(ws, mount, "f", b"kept")
    before = ws.savepoint("kept").version
    version, moment = write(ws, mount, "f", b"thinned"), timestamp()
    write(ws, mount, "f", b"present")
    ws.gc(keep=0)
    nearest = f"v{before} .* and v{ws.version('now').lstrip('v')}"
    for ref in (version, moment):
        for command in (("cat", ref, "f"), ("ls", ref), ("diff", ref), ("rollback", ref), ("restore", ref, "f"),
                        ("fork", "b", "--at", ref), ("export", ref, mount.machine.scratch / "out"),
                        ("mount", mount.machine.scratch / "past", "-w", mount.workspace, "--at", ref)):  # fmt: skip
            assert re.search(f"thinned.\nhint: .*{nearest}", mount.refused(*command))
        for function in ("tree(:ws, '{}')", "read(:ws, '/f', '{}')", "diff(:ws, '{}')"):
            query = "select * from pgfs." + function.format(ref).replace(":ws", f"'{mount.workspace}'")
            assert "thinned" in mount.machine.psql(query, status=1)
        assert not (mount / ".pgfs/at" / ref).exists()
        assert [entry.path for entry in ws.log(since=ref)]
    assert (ws.read("kept", "f"), (mount / "f").read_bytes()) == (b"kept", b"present")
    assert [row["text"] for row in mount.sql("select text from pgfs.history(:ws, '/f')")] == ["kept", "present"]


def test_a_dry_run_says_what_would_go_and_removes_nothing(mount, ws):
    versions = [write(ws, mount, "f", os.urandom(100_000)) for _ in range(4)]
    ws.savepoint("brief", expires="1ms")
    foreseen = mount.json("gc", "--keep", "0s", "--dry-run")
    assert [len(ws.read(version, "f")) for version in versions] == [100_000] * 4
    assert (foreseen["savepoints"], 300_000 <= foreseen["bytes"] < 301_000) == (["brief"], True)
    done = mount.json("gc", "--keep", "0s")
    # `returned` is measured on the database's files, before and after a vacuum. A dry run has no such figure.
    assert foreseen == done | {"dry_run": True, "returned": 0}
    assert not done["dry_run"]
    assert mount.run("gc", "--keep", "0s").stdout == "There is nothing to remove.\n"


def test_what_is_mounted_or_open_stays_readable(mount, ws):
    contents = [os.urandom(3 * MB) for _ in range(4)]
    first, second = (write(ws, mount, "f", content) for content in contents[:2])
    write(ws, mount, "unlinked", contents[2])
    ws.savepoint("before")
    write(ws, mount, "rolled-back", contents[3])
    mount.remount()  # so that nothing is cached
    past = mount.machine.mount("past", "-w", mount.workspace, "--at", first)
    names = (f".pgfs/at/{second}/f", "unlinked", "rolled-back")
    opened = [(mount / name).open("rb") for name in names]
    ws.rollback("before")
    ws.delete_savepoint("before")
    mount.sh("rm f unlinked")
    ws.gc(keep=0)
    assert [(past / "f").read_bytes(), *(file.read() for file in opened)] == contents
    for file in opened:
        file.close()
    past.unmount()
    assert ws.gc(keep=0).bytes >= 12 * MB


def test_a_past_mount_on_another_machine_is_kept(machine, machines, mount, ws):
    version = write(ws, mount, "f", b"then")
    write(ws, mount, "f", b"now")
    other = machines(dsn=machine.dsn or machine.run("server", "dsn").stdout.strip())
    past = other.mount("past", "-w", mount.workspace, "--at", version)
    with (mount / "open").open("w+b", buffering=0) as file:
        file.write(b"nameless")
        (mount / "open").unlink()
        commit(file.name)
        other.run("-w", mount.workspace, "gc", "--keep", "0s")
        assert mount.sql("select count(*) from pgfs_data.chunk where data = 'nameless'") == [{"count": 1}]
    ws.gc(keep=0)
    assert (past / "f").read_bytes() == b"then"


def test_writers_that_bring_back_old_content_never_lose_it_to_a_sweep(mount, ws):
    pool, expected, stop = [os.urandom(20_000) for _ in range(23)], {}, threading.Event()
    source = mount.machine.scratch / "source"
    source.mkdir()

    def collect():
        with pgfs.open(mount) as own:
            while not stop.is_set():
                runs.append(own.gc(keep=0).chunks)

    runs, thread = [], threading.Thread(target=collect)
    thread.start()
    try:
        turn = 0
        while len(runs) < 15 or sum(runs) < 5:  # a run sweeps only what did not come back meanwhile
            turn += 1
            name, content = f"f{turn % 2}", pool[turn % len(pool)]
            expected[name] = content
            if turn % 7:
                (mount / name).write_bytes(content)
                commit(mount / name)
            else:
                (source / name).write_bytes(content)
                ws.import_(source)
                (source / name).unlink()
            assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    mount.remount()
    assert {name: (mount / name).read_bytes() for name in expected} == expected


@pytest.mark.parametrize(
    "statement", ["into pgfs_data.thinned", "set digest = null", "into pgfs_data.seal", "delete from pgfs_data.chunk"]
)
def test_a_dropped_connection_loses_nothing_and_the_next_run_finishes(own_machine, statement):
    mount = own_machine.mount()
    mount.sh("for i in 1 2 3; do head -c 99999 /dev/urandom > f; done; pgfs savepoint kept; echo 1 > f; echo 2 > f")
    kept, present = (mount.json("hash", ref)["hash"] for ref in ("kept", "now"))
    with Proxy(own_machine.home) as proxy:
        proxy.lose_reply(statement.encode())
        assert "database" in own_machine.refused("-w", "work", "--dsn", proxy.dsn, "gc", "--keep", "0s").lower()
    for _ in range(2):
        mount.check()
        assert [mount.json("hash", ref)["hash"] for ref in ("kept", "now")] == [kept, present]
        mount.run("gc", "--keep", "0s")
    assert int(own_machine.psql("select sum(length(data)) from pgfs_data.chunk")) == 99_999 + 2


def test_space_comes_back_and_a_steady_workload_reaches_a_steady_size(own_machine):
    mount, sizes = own_machine.mount(), []
    empty = database_bytes(own_machine)
    for _ in range(7):
        mount.sh("rm -rf d; mkdir d; for i in $(seq 300); do echo $RANDOM$i > d/$RANDOM; done")
        for _ in range(10):
            (mount / "big").write_bytes(os.urandom(MB))
        commit(mount / "big")
        full = database_bytes(own_machine)
        mount.run("gc", "--keep", "0s")
        sizes.append(database_bytes(own_machine))
        assert sizes[-1] - empty < 4 * MB < full - empty
    assert max(sizes[4:]) < 1.15 * max(sizes[:4])
    mount.check()


def test_gc_refuses_to_seal_rows_that_were_tampered_with(own_machine):
    mount = own_machine.mount()
    mount.sh("echo 1 > f; sync .pgfs; echo 2 > f; sync .pgfs")
    own_machine.psql("update pgfs_data.operation set actor = actor || '!' where path = '/f'")
    assert "not those that were written" in mount.refused("gc", "--keep", "0s")
    own_machine.psql("update pgfs_data.operation set actor = rtrim(actor, '!')")
    mount.run("gc", "--keep", "0s")
    mount.check()
    own_machine.psql("update pgfs_data.inode_version set uid = uid + 1")
    assert "not those that they sealed" in mount.run("check", status=1).stdout


def test_a_rule_for_a_path_takes_only_its_old_content(mount, ws):
    (mount / "build").mkdir()
    write(ws, mount, "build/out", b"saved")
    ws.savepoint("named")
    write(ws, mount, "build/out", b"old output")
    old = write(ws, mount, "src", b"old source")
    write(ws, mount, "build/out", b"new")
    write(ws, mount, "src", b"new")
    assert mount.json("gc", "--keep", "0s", "--path", "build/")["files"] == 1
    assert [ws.read(old, "src"), ws.read("named", "build/out")] == [b"old source", b"saved"]
    for command in (("cat", old, "build/out"), ("restore", old, "build/out"), ("hash", old)):
        assert "/build/out" in mount.refused(*command)
    with pytest.raises(OSError, match="Input/output"):
        (mount / f".pgfs/at/{old}/build/out").read_bytes()
    assert [change.path for change in ws.diff(old)] == ["/build/out", "/src"]
    assert [patch.is_binary for patch in ws.patches(old)] == [True, False]
    assert [match.path for match in ws.grep("old")] == ["/src"]
    history = mount.sql("select text from pgfs.history(:ws, '/build/out')")
    assert [row["text"] for row in history] == ["saved", None, "new"]
    assert "of that time: /build/out." in mount.run("restore", old, ".", "--skip-thinned").stderr
    assert [(mount / name).read_bytes() for name in ("src", "build/out")] == [b"old source", b"new"]


def test_what_needs_thinned_operations_is_refused_and_later_work_can_still_be_taken_back(mount, ws):
    def step(actor, script):
        return ws.run(["sh", "-c", script], actor=actor).step

    early = step("ann", "printf 'a\\nb\\nc\\n' > f")
    ws.savepoint("good")
    step("bob", "printf 'a\\nB\\nc\\n' > f")
    ws.gc(keep=0)
    step("cy", "printf 'a\\nB\\nc\\nd\\n' > new; mv new f")
    assert [(line.actor, line.older) for line in ws.blame("f")] == [(None, True)] * 3 + [("cy", False)]
    for command in (("revert", "--step", early), ("cat", f"step:{early}", "f"), ("bisect", "good", "--", "true")):
        assert "thinned" in mount.refused(*command)
    assert "thinned" in mount.refused("rollback", "good", env={"PGFS_ACTOR": "cy"}, status=3)
    assert "thinned" in ws.revert(actor="bob").warnings[0]
    ws.revert(actor="cy")
    assert (mount / "f").read_text() == "a\nB\nc\n"
    assert [(each.actor, each.files) for each in ws.steps()] == [("ann", None), ("bob", None), ("cy", 1)]


def test_branches_still_merge_after_gc(mount, ws):
    mount.sh("seq 20 > f; echo 1 > doomed")
    side = mount.machine.scratch / "side"
    ws.fork("side", mount=side)
    for ours, theirs in ((1, 20), (5, 15)):
        mount.sh(f"sed -i {ours}s/$/ours/ f; cd {side}; sed -i {theirs}s/$/theirs/ f; rm -f doomed; touch new")
        ws.gc(keep=0)
        ws.merge("side")
    changed = [line for line in (mount / "f").read_text().split() if not line.isdigit()]
    assert (changed, sorted(os.listdir(mount))) == (["1ours", "5ours", "15theirs", "20theirs"], ["f", "new"])


def test_a_mount_runs_gc_on_schedule_unless_that_is_off(mount, ws):
    assert ws.retention().every == 86400
    old = write(ws, mount, "f", b"old")
    write(ws, mount, "f", b"new")
    ws.set_retention(moments=0, hourly=0, daily=0, every="off")
    time.sleep(2)
    assert ws.read(old, "f") == b"old"
    ws.set_retention(every="1s")
    wait_until(lambda: "gc thinned" in mount.log_text())
    ws.set_retention(every="off")
    assert "thinned" in mount.refused("cat", old, "f")


def test_gc_frees_a_quota_and_needs_the_right_to_erase(mount, ws):
    ws.set_quota("2M")
    with pytest.raises(OSError, match="quota"):
        (mount / "big").write_bytes(os.urandom(9 * MB))
    (mount / "big").unlink()
    for command in (("gc", "--keep", "0s"), ("retention", "moments=0s")):
        assert "agent" in mount.refused(*command, env={"PGFS_ACTOR": "bot"}, status=3)
    ws.gc(keep=0)
    assert (mount / "small").write_bytes(os.urandom(MB)) == MB


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_thinned_workspace_is_backed_up_and_restored(machine, api, encrypted):
    key = pgfs.create_key(machine.scratch / "key") if encrypted else None
    name = f"thinned-{os.urandom(4).hex()}"
    mount = machine.mount("work", "-w", name, *(["--encrypt", "--key-file", key] if key else []))
    files = [machine.scratch / each for each in ("full", "more")]
    with pgfs.open(mount) as ws:
        old = write(ws, mount, "f", b"old")
        write(ws, mount, "f", b"later")
        assert ws.gc(keep=0).chunks == 1
        write(ws, mount, "f", b"saved")
        ws.savepoint("kept")
        ws.backup(files[0])
        assert ws.gc(keep=0).chunks == 1
        write(ws, mount, "f", b"new")
        ws.backup(files[1], since=files[0])
    machine.run("backup", "restore", *files, "--as", f"{name}-copy", env={"PGFS_KEY_FILE": key} if key else {})
    with pgfs.open(name=f"{name}-copy", key_file=key) as copy:
        assert [copy.read(ref, "/f") for ref in ("kept", "now")] == [b"saved", b"new"]
        assert copy.check().ok
        with pytest.raises(pgfs.ThinnedError):
            copy.read(old, "/f")


def test_a_merge_follows_files_through_thinned_history(mount, ws):
    side = mount.machine.scratch / "side"
    ws.fork("side", mount=side)
    mount.sh(f"cd {side}; seq 20 > f; seq 21 > g; cd -; pgfs merge side; mv f t; mv g f; mv t g; echo end | tee -a f g")
    mount.sh(f"printf X | dd of={side}/f conv=notrunc status=none; touch z {side}/y")
    ws.gc(keep=0)
    assert "descent" not in mount.run("log", "--expand").stdout
    ws.merge("side")
    assert [(mount / name).read_text()[0] for name in "fg"] == ["1", "X"]


def test_a_branch_merges_again_after_a_rollback_to_before_a_merge(mount, ws):
    side = mount.machine.scratch / "side"
    ws.fork("side", mount=side)
    for name in "abc":
        mount.sh(f"touch {name} {side}/{name}2; pgfs savepoint {name}; pgfs merge side; touch z")
    ws.gc(keep=0)
    for name in "ba":
        ws.rollback(name)
        ws.merge("side")
        assert {"a2", "b2", "c2"} <= set(os.listdir(mount))


def test_gc_on_another_machine_frees_what_a_mount_deleted_and_spares_what_it_has_open(machine, machines, mount, ws):
    other = machines(dsn=machine.dsn or machine.run("server", "dsn").stdout.strip())

    def freed():
        return other.json("-w", mount.workspace, "gc", "--keep", "0s")["bytes"]

    write(ws, mount, "deleted", os.urandom(MB))
    mount.sh("rm deleted; pgfs savepoint s")
    wait_until(lambda: freed() >= MB)
    write(ws, mount, "open", content := os.urandom(MB))
    mount.remount()
    with (mount / "open").open("rb") as file:
        ws.rollback("s")
        write(ws, mount, "later", b"")
        assert (freed(), file.read()) == (0, content)
