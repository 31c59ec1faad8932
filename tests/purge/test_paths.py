"""purge PATH."""

import errno
import os

import pytest

import pgfs
from pgfs.errors import UsageError
from tests.support.pairs import files
from tests.support.random_operations import EXCHANGE, renameat2


def tree(work, ref):
    """Each file with its content."""
    found, waiting = {}, ["."]
    for directory in waiting:
        for entry in work.ls(ref, directory):
            if entry.kind == "directory":
                waiting.append(entry.path[1:])
            else:
                found[entry.path[1:]] = work.read(ref, entry.path[1:]).decode()
    return found


def test_a_file_leaves_all_history_and_the_rest_goes_on_working(mount, work, secret, is_dumped):
    name, text = f"env-{mount.workspace}", secret.decode()
    (mount / "app").write_text("one\n")
    work.run(["sh", "-c", f"echo {text} > tmp1; mv tmp1 {name}; echo two >> app"], actor="agent")
    work.savepoint("first")
    with work.step("Read", {"file_path": f"/somewhere/{name}"}) as step:
        step.result = text
    work.run(["true", "innocent"])
    work.fork("side", mount=(side := mount.machine.scratch / "side"))
    (side / name).write_text(f"side {text}")
    work.merge("side", name)
    work.savepoint("second")
    (mount / name).unlink()
    work.rollback("second")
    head, reader = work.check().head, os.open(mount / name, os.O_RDONLY)
    assert os.read(reader, 4) == b"side"

    preview = work.purge(name, dry_run=True)
    assert (mount / name).exists()
    report = work.purge(name)

    assert (report.paths, report.rows, report.chunks) == ([f"/{name}", "/tmp1"], preview.rows, 2)
    assert not is_dumped(secret)
    assert not is_dumped(name.encode())
    assert os.listdir(mount) == os.listdir(side) == ["app"]
    assert not (mount / name).exists()
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        os.pread(reader, 4, 0)
    os.close(reader)
    assert tree(work, "first") == tree(work, "second") == {"app": "one\ntwo\n"}
    assert [step.command for step in work.steps()] == ["(purged)", "(purged)", "true innocent"]
    assert work.check(head).ok
    assert "/(purged)" in {entry.path for entry in work.log(kinds=["purged"])}
    assert "(purged)" in mount.run("log").stdout
    with pytest.raises(UsageError, match="Nothing has ever been at"):
        work.log(name)
    assert list(work.deleted()) == list(work.grep("side")) == work.diff("first") == []
    assert [line.actor for line in work.blame("app")][1] == "agent"
    assert {row["path"] for row in mount.sql("select path, text from pgfs.file_history where workspace = :ws")} == {
        "/app"
    }
    assert work.du().rows
    work.revert(actor="agent")
    (mount / name).write_text("anew")
    (side / "more").write_text("more")
    work.merge("side")
    assert tree(work, "now") == {"app": "one\n", name: "anew", "more": "more"}


def test_only_what_was_ever_at_the_path_goes(mount, work):
    mount.sh(
        """
        mkdir early; echo 1 > early/f; mv early conf        # came with its directory
        mv conf late; echo 2 > late/g; echo 3 > late/h      # never there
        mkdir conf; echo 4 > conf/f; ln conf/f twin
        """
    )
    work.savepoint("all")
    assert work.purge("conf/f").paths == ["/conf/f", "/early/f", "/late/f", "/twin"]
    assert tree(work, "all") == tree(work, "now") == {"late/g": "2\n", "late/h": "3\n"}
    assert "No file was ever at /conf/g" in mount.refused("purge", "conf/g", "--yes")

    mount.sh("mv late conf/in; mv conf/in late; echo 5 > late/i; mkfifo conf/pipe; ln -s x conf/link")
    work.purge("conf")
    assert tree(work, "now") == {"late/i": "5\n"}
    assert sorted(os.listdir(mount)) == ["conf", "late"]
    assert os.listdir(mount / "conf") == os.listdir(mount / ".pgfs/savepoints/all/late") == []


def test_a_file_that_it_replaced_or_swapped_with_is_not_uncovered(mount, work):
    mount.sh("echo old > target; echo other > other; echo key > key")
    start = work.version()
    with work.step("move", actor="mover"):
        mount.sh("mv key target")
        renameat2(mount / "target", mount / "other", EXCHANGE)
    swapped = work.version()
    mount.sh("echo new > new; mv new other")
    work.purge("key")
    assert tree(work, start) == {"target": "old\n", "other": "other\n"}
    assert tree(work, swapped) == {"target": "other\n"}
    assert tree(work, "now") == {"target": "other\n", "other": "new\n"}
    assert [(gone.path, gone.kind) for gone in work.deleted()] == [("/target", "unlink")]
    work.rollback(swapped)
    work.revert(actor="mover")
    assert tree(work, "now") == {"target": "old\n", "other": "other\n"}


def test_a_checkpoint_does_not_bring_it_back(mount, work):
    (mount / "key").write_text("key")
    for number in range(400):
        (mount / f"t{number}").touch()
        (mount / f"t{number}").unlink()
    work.savepoint()
    where = f"where workspace = (select id from pgfs_data.workspace where name = '{mount.workspace}')"
    mount.machine.psql(f"select pgfs_data.checkpoint_if_wasteful(workspace, 1, head) from pgfs_data.branch {where}")
    assert mount.machine.psql(f"select count(*) > 0 from pgfs_data.checkpoint {where}") == "t"
    work.purge("key")
    assert files(mount) == {}


def test_copies_and_git_blobs_are_reported(mount, work, secret):
    (mount / "key").write_bytes(secret)
    work.savepoint(attachments={"note": secret})
    first = mount.sh(
        "cp key copy; git init -q; git add key; git commit -qm key; git gc -q; git hash-object key"
    ).strip()
    mount.sh("mkdir sub; cd sub; git init -q; echo a > a; git add a; git commit -qm a; git gc -q")
    (pack,) = (mount / ".git/objects/pack").glob("*.pack")
    report = work.purge("key")
    assert [(r.kind, r.path) for r in report.remnants if r.kind.startswith(("git", "copy"))] == [
        ("git-object", f"/.git/objects/{first[:2]}/{first[2:]}"),
        ("git-pack", f"/.git/objects/pack/{pack.name}"),
        ("copy", "/copy"),
        ("copy", None),
    ]
    assert (report.chunks, (mount / "copy").read_bytes()) == (0, secret)


def test_a_file_that_is_open_for_writing_is_refused(mount, work):
    with open(mount / "key", "w") as file:
        file.write("key")
        assert "open for writing" in mount.refused("purge", "key", "--yes", status=3)
    assert (mount / "key").read_text() == "key"
    work.purge("key")
    assert files(mount) == {}


def test_after_gc_a_thinned_tree_does_not_mislead(mount, work):
    mount.sh("mkdir conf; echo 1 > conf/f")
    work.savepoint("kept")
    mount.sh("mv conf late; echo 2 > late/g; mkdir early; echo 3 > early/g; mv early conf; touch last")
    work.gc(keep="0s")
    work.purge("conf/g")
    assert tree(work, "now") == {"late/f": "1\n", "late/g": "2\n", "last": ""}
    assert tree(work, "kept") == {"conf/f": "1\n"}
    work.gc(keep="0s")


def test_an_edit_that_a_purge_overtakes_is_drafted_again(mount, work):
    mount.sh("echo base > shared")
    work.fork("side", mount=(side := mount.machine.scratch / "side"))
    (side / "key").symlink_to("the key")
    (side / "shared").write_text("theirs")
    (mount / "shared").write_text("ours")
    purges = []

    def driver(*_):
        purges.append(purges or mount.run("purge", "key", "--yes"))
        return b"merged"

    work.merge("side", drivers={"shared": driver})
    assert tree(work, "now") == {"shared": "merged"}
    with pytest.raises(pgfs.PgfsError, match="No file was ever"):
        work.purge("key")
