import hashlib
import json
import os
import subprocess

import pytest

from pgfs.api.reading.log import deleted, follow, log
from pgfs.errors import PgfsError, UsageError
from pgfs.history.search import log_selection
from pgfs.model import paths
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.harness import PGFS
from tests.support.proxy import Proxy
from tests.support.random_operations import Generator
from tests.support.trees import snapshot, timestamp

VERSIONS = ["close", "rename", "unlink", "rollback", "merge", "restore", "undo", "redo"]


def story(workspace, path=None, kinds=VERSIONS, **options):
    """Oldest first."""
    return [(e.kind, e.old_path, e.path) for e in log(workspace.history(), path, kinds=kinds, **options)][::-1]


def removed(workspace, path=None, **options):
    """Oldest first, each with what its ref holds."""
    history = workspace.history()

    def held(gone):
        if gone.file_kind == "directory":
            return [entry.name for entry in history.ls(gone.ref, gone.path[1:])]
        return b"".join(history.cat(gone.ref, gone.path[1:])).decode()

    return [(gone.kind, gone.path, held(gone)) for gone in deleted(history, path, **options)][::-1]


def test_a_path_is_followed_through_renames_and_filters_narrow_it(mount, workspace, monkeypatch):
    mount.sh("""
        mkdir -p old/sub && echo stranger > old/sub/a && mv old/sub/a elsewhere
        echo one > old/sub/a && echo other > old/other && mv old/sub/a old/sub/b && echo stranger > old/sub/a
    """)
    workspace.savepoint("named")
    mount.sh("echo two > old/tmp && mv old/tmp old/sub/b && mv old new", env={"PGFS_ACTOR": "it's 100%"})
    moved = timestamp()
    mount.sh("echo three > new/sub/b && mkdir newer && touch newer/x")
    whole = [
        ("close", None, "/old/sub/a"),
        ("rename", "/old/sub/a", "/old/sub/b"),
        ("rename", "/old/tmp", "/old/sub/b"),
        ("rename", "/old", "/new"),
        ("close", None, "/new/sub/b"),
    ]
    assert story(workspace, "new/sub/b") == whole
    assert story(workspace, "old/sub/b") == whole[:4]
    assert story(workspace, "new/sub/b", actor="it's 100%") == whole[2:4]
    assert story(workspace, "new/sub/b", since="named") == whole[2:]
    assert story(workspace, "new/sub/b", until=moved) == whole[:4]
    assert story(workspace, "new/sub/b", until="named") == whole[:2]
    assert story(workspace, "new/sub/b", since="named", until=moved, limit=1) == whole[3:4]
    assert story(workspace, "new/sub/b", since="1 week ago") == whole
    assert story(workspace, until="1 week ago") == story(workspace, actor="it%") == []
    with pytest.raises(UsageError, match="Nothing has ever been at /ne,"):
        story(workspace, "ne")
    assert story(workspace, "new", ["mkdir"]) == [("mkdir", None, "/old"), ("mkdir", None, "/old/sub")]

    unpaged = [story(workspace, path, ()) for path in (None, "new")]
    monkeypatch.setattr(log_selection, "PAGE", 2)
    monkeypatch.setattr(log_selection, "_VERSIONS_PER_SEARCH", 3)
    assert [story(workspace, path, ()) for path in (None, "new")] == unpaged

    mount.sh("ln newer/x link && echo through >> newer/x")
    last = next(log(workspace.history()))
    assert (last.kind, [next(log(workspace.history(), name)) for name in ("link", "newer/x")]) == ("close", [last] * 2)

    with pytest.raises(UsageError, match='"delete" is not a kind'):
        story(workspace, kinds=["delete"])
    with pytest.raises(UsageError, match="negative"):
        story(workspace, limit=-1)


def test_a_forks_log_goes_on_into_its_parents_even_when_that_is_deleted(mount, workspace):
    mount.sh("echo one > a")
    workspace.fork("child", mount=mount.machine.scratch / "child")
    mount.sh("echo later > a; mv ../child/a ../child/b")
    with Workspace.open(name=f"{mount.workspace}/child") as child:
        child.fork("grandchild")
    mount.sh("rm ../child/b; pgfs unmount ../child")
    workspace.delete_branch("child")
    with Workspace.open(name=f"{mount.workspace}/grandchild") as grandchild:
        history = grandchild.history()
        assert [(e.kind, e.branch) for e in log(history, "b", kinds=VERSIONS)] == [
            ("rename", "child@deleted-2"),
            ("close", "main"),
        ]
        assert [(e.kind, e.source_branch) for e in log(history, since="main")] == [
            ("fork", "child@deleted-2"),
            ("rename", None),
            ("fork", "main"),
        ]
        assert removed(grandchild) == []


def test_each_removal_comes_with_a_ref_that_still_has_it(mount, workspace):
    mount.sh("""
        mkdir -p d/sub && printf x > d/sub/x && printf y > d/y && printf early > d/early && rm d/early
        printf one > saved && sed -i s/one/two/ saved
        printf precious > notes && printf junk > junk && mv junk notes
        mv d e && rm -r e
        exec 3>open; printf unclosed >&3; rm open; exec 3>&-
    """)
    workspace.savepoint()
    mount.sh("printf new > new && mv notes moved", env={"PGFS_ACTOR": "agent"})
    workspace.rollback()
    found = removed(workspace)
    assert found[:2] == [("unlink", "/d/early", "early"), ("rename", "/notes", "precious")]
    assert sorted(found[2:5]) == [("rmdir", "/e/sub", ["x"]), ("unlink", "/e/sub/x", "x"), ("unlink", "/e/y", "y")]
    assert found[5:] == [("rmdir", "/e", ["sub", "y"]), ("unlink", "/open", "unclosed"), ("rollback", "/new", "new")]
    assert removed(workspace, "e") == [found[0], *found[2:6]]
    assert removed(workspace, "e/y") == [("unlink", "/e/y", "y")]
    assert removed(workspace, "saved", expand=True) == [("rename", "/saved", "one")]
    assert removed(workspace, kinds=["rollback"]) == removed(workspace, limit=1) == found[-1:]
    assert removed(workspace, actor="agent") == []


def test_log_and_deleted_miss_nothing_in_a_random_history(mount, workspace):
    generator, lost, moments, before = Generator(SEED), [], [], snapshot(mount)
    for number in range(1, 200 * LONG):
        if number % 50:
            generator.next(mount.path)(mount)
        else:
            workspace.rollback(generator.random.choice(moments[-30:]))
        moments.append(timestamp())
        after = snapshot(mount)
        living = {entry["inode"] for entry in after.values()}
        lost += [
            (paths.as_text(os.fsencode(path)), entry.get("content"))
            for path, entry in before.items()
            if entry["inode"] not in living and (number % 50 or path not in after)
        ]
        before = after
    history = workspace.history()

    def raw(path):
        return os.fsdecode(paths.as_bytes(path[1:]))

    def digest(gone):
        is_file = gone.file_kind == "file"
        return hashlib.sha256(b"".join(history.cat(gone.ref, raw(gone.path)))).hexdigest() if is_file else None

    assert lost
    assert set(lost) <= {(gone.path, digest(gone)) for gone in deleted(history, expand=True)}

    # By inode, which needs no following. A file's time as a temporary one is left out, as is one with two names.
    expected = workspace.connection.call(
        workspace.connection.database.fetch(
            """
            with logged as (select * from pgfs_data.log o where workspace = $1 and version in (
                                select version from pgfs.operations where workspace = $2 and in_effect))
            select t.path, array_agg(o.version::text) from pgfs.tree($2) t join logged o using (inode)
            where not exists (select from logged l where l.inode = t.inode and (
                l.kind = 'link' or l.version > o.version and l.kind = 'rename' and l.change = 'modified'))
            group by 1
            """,
            workspace.branch.workspace_id, mount.workspace,
        )
    )  # fmt: skip
    assert expected
    for path, versions in expected:
        assert set(versions) <= {entry.version for entry in log(history, raw(path))}, path


def test_the_feed_gives_each_entry_once_and_in_order(mount, workspace):
    mount.sh("mkdir d && touch d/early")
    workspace.savepoint()
    history = workspace.history()
    feeds = {None: follow(history, limit=1), "d": follow(history, "d", limit=1)}
    start = int(next(log(history)).version)
    mount.sh("echo x > d/a; echo y > b; mv b d/b")
    workspace.rollback()
    mount.sh("mkdir d/last")
    for path, feed in feeds.items():
        seen = []
        while not seen or seen[-1].path != "/d/last":
            seen += next(feed)
        logged = [e.version for e in log(workspace.history(), path) if int(e.version) >= start][::-1]
        fed = [entry.version for entry in seen]
        # What a file did before it came into the directory is in the feed only if one poll saw both.
        assert fed == [version for version in logged if path is None or version in fed]
        assert [e.kind for e in seen if e.path != "/b"][1:] == [
            "create",
            "write",
            "close",
            "rename",
            "rollback",
            "mkdir",
        ]

    workspace.fork("doomed")
    with Workspace.open(name=f"{mount.workspace}/doomed") as doomed:
        feed = follow(doomed.history(), since="now")
        workspace.delete_branch("doomed")
        with pytest.raises(PgfsError, match="has been deleted"):
            next(feed)


def test_the_feed_outlasts_an_outage(own_machine, monkeypatch):
    monkeypatch.setenv("PGFS_HOME", str(own_machine.scratch / "elsewhere"))
    mount = own_machine.mount()
    with Proxy(own_machine.home) as network, Workspace.open(name=mount.workspace, dsn=network.dsn) as workspace:
        feed = follow(workspace.history())
        network.refusing = True
        network.cut()
        mount.sh("mkdir unseen && sync .pgfs")
        assert [next(feed) for _ in range(3)] == [[], [], []]
        network.heal()
        assert [entry.path for entry in next(filter(None, feed))] == ["/unseen"]


def test_the_command_follows_until_its_reader_leaves(mount):
    command = [*PGFS, "-C", mount.path, "log", "--follow", "--json", "--kind", "init,mkdir"]
    with subprocess.Popen(command, env=mount.machine.environment, stdout=subprocess.PIPE) as feed:
        try:
            assert json.loads(feed.stdout.readline())["kind"] == "init"
            mount.sh("touch other; mkdir live", env={"PGFS_ACTOR": "agent"})
            entry = json.loads(feed.stdout.readline())
            assert (entry["path"], entry["actor"], entry["process"]) == ("/live", "agent", "mkdir")
            feed.stdout.close()
            assert feed.wait(30) == 141
        finally:
            feed.kill()
    assert "does not go with --until" in mount.refused("log", "--follow", "--until", "now", status=2)


def test_an_edit_is_one_entry_that_says_what_it_did_to_a_path(mount, workspace):
    mount.sh("mkdir d gone; seq 9 > d/f; seq 20 30 > p; seq 40 50 > q; printf x > gone/x; touch same")
    workspace.savepoint("start")
    workspace.fork("try", mount=mount.machine.scratch / "try")
    mount.sh("cd ../try; mv d e; echo 10 >> e/f; mv p t; mv q p; mv t q; rm -r gone; printf new > new")
    merged = workspace.merge("try")

    def latest(path=None):
        entry = next(log(workspace.history(), path))
        return entry.kind, entry.change, entry.old_path, entry.path

    (entry,) = log(workspace.history(), since="start")
    assert (entry.kind, entry.source, entry.source_branch) == ("merge", merged.source, "try")
    assert entry.changes == {"created": 1, "deleted": 1, "modified": 1, "moved": 3}
    assert {e.via for e in log(workspace.history(), since="start", expand=True)} == {"merge", None}
    assert [latest(path) for path in ("e/f", "p", "q", "new", "gone/x", "same")] == [
        ("merge", "modified", "/d/f", "/e/f"),
        ("merge", "moved", "/q", "/p"),
        ("merge", "moved", "/p", "/q"),
        ("merge", "created", None, "/new"),
        ("merge", "deleted", None, "/gone/x"),
        ("close", "created", None, "/same"),
    ]
    assert story(workspace, "e/f")[0] == ("close", None, "/d/f")
    assert removed(workspace) == [("merge", "/gone/x", "x"), ("merge", "/gone", ["x"])]

    workspace.undo()
    assert next(log(workspace.history())).reverses == entry.version
    assert latest("new") == ("undo", "deleted", None, "/new")
    assert removed(workspace, "new") == [("undo", "/new", "new")]
    mount.sh("touch meanwhile")
    workspace.redo()
    assert latest("new") == ("redo", "created", None, "/new")

    hint = mount.machine.run("log", "--deleted", "../gone", cwd=mount / "e").stderr
    mount.sh(f"cd e; {hint.rpartition(': ')[2]}")
    assert (mount / "gone/x").read_text() == "x"
    kinds = [line.split()[5] for line in mount.run("log", "gone/x", "--since", "start").stdout.splitlines()]
    assert kinds == ["restore", "redo", "undo", "merge"]
