import contextlib
import os
import random
import re
from collections import Counter

import pytest

from pgfs.api.path_filter import UnknownPathError
from pgfs.api.reading.grep import grep
from pgfs.api.runs import run_command
from pgfs.history.search import chunk_layouts, path_operations
from pgfs.history.search import grep as searching
from pgfs.history.search.grep import WINDOW_BYTES
from pgfs.store import file_history
from pgfs.store.trees import Trees
from pgfs.util import grep_patterns
from tests.support.effort import LONG, SEED
from tests.support.random_operations import EXCHANGE, renameat2
from tests.support.trees import commit, timestamp

PATTERN = r"^né.*[0-4]$|dle \d+7 "


def found(workspace, pattern, *within, **options):
    return [(m.path, m.line, m.text) for m in grep(workspace.history(), pattern, within, **options)]


def naive(content):
    lines = content.decode("utf-8", "surrogateescape").removesuffix("\n").split("\n")
    hits = [(number, line) for number, line in enumerate(lines, 1) if re.search(PATTERN, line)]
    if b"\0" in content[:8000]:
        return [(None, None)] * bool(hits)
    return [(n, line.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")) for n, line in hits]


def naive_in_tree(root):
    files = [path for path in root.rglob("*") if path.is_file()]
    return {(f"/{path.relative_to(root)}", *hit) for path in files for hit in naive(path.read_bytes())}


def change(r, root, link=os.link):
    everything = sorted(root.rglob("*"))
    fresh = r.choice([root, *filter(os.path.isdir, everything)]) / r.choice("abcd")
    file, anything = r.choice([*filter(os.path.isfile, everything)] or [fresh]), r.choice(everything or [fresh])
    lines = [f"néedle {r.randrange(10**6)} {'-' * r.choice([0, 900])}{r.randrange(10)}\n" for _ in range(300)]
    text = "".join(lines).encode()
    data = text[r.randrange(20) :][: r.choice([5, 40, 40, 3000, len(text)])]

    def write(offset, data):
        with open(file, "r+b") as opened:
            opened.seek(offset)
            opened.write(data)

    with contextlib.suppress(OSError):
        size = file.stat().st_size if file.exists() else 0
        r.choice([
            lambda: fresh.write_bytes(data), lambda: fresh.write_bytes(data), lambda: fresh.write_bytes(b"\0" + data),
            lambda: write(size, data), lambda: write(size, data), lambda: write(r.randrange(size + 1), data[:30]),
            lambda: write(r.randrange(size + 1), data), lambda: os.truncate(file, r.randrange(size + 1)),
            lambda: fresh.write_bytes(file.read_bytes()), lambda: link(file, fresh), fresh.mkdir, fresh.mkdir,
            file.unlink, lambda: anything.rename(fresh), lambda: anything.rename(fresh),
            lambda: renameat2(anything, file, EXCHANGE), lambda: commit(root),
        ])()  # fmt: skip


@pytest.mark.parametrize("seed", range(SEED, SEED + LONG))
@pytest.mark.parametrize("link", [os.link, os.rename])
def test_grep_agrees_with_a_naive_search_of_every_version(mount, workspace, seed, link):
    r, states = random.Random(seed), []
    for number in range(120):
        if number % 40 == 25:
            workspace.rollback(r.choice(states)[0])
        else:
            change(r, mount.path, link)
        states.append((timestamp(), naive_in_tree(mount.path)))
    expected, history = set().union(*(hits for _, hits in states)), workspace.history()
    assert len(expected) > 100

    every = list(grep(history, PATTERN, every_version=True))
    assert {(m.path, m.line, m.text) for m in every} == expected
    assert [m.at for m in every] == sorted((m.at for m in every), reverse=True)
    for version, path in r.sample(sorted({(m.version, m.path) for m in every}), 10):
        content = b"".join(history.cat(f"v{version}", mount / path[1:]))
        assert {(m.line, m.text) for m in every if (m.version, m.path) == (version, path)} == set(naive(content))

    once = found(workspace, PATTERN)
    assert set(once) <= expected
    assert {text for _, _, text in once} == {text for _, _, text in expected}
    for name in (*"abcd", "a/a", "b/c", "c/d", "d/b"):
        below = {hit for hit in expected if hit[0].startswith(f"/{name}")}
        try:
            assert set(found(workspace, PATTERN, mount / name, every_version=True)) == below
        except UnknownPathError:
            assert below == set()
    for ref, hits in r.sample(states, 3):
        assert Counter(found(workspace, PATTERN, at=ref)) == Counter(hits)


@pytest.mark.parametrize("seed", range(SEED, SEED + LONG))
def test_versions_of_a_growing_file_match_as_if_each_were_searched_whole(mount, workspace, monkeypatch, seed):
    r, names = random.Random(seed), {"f": mount / "f", "g": mount / "g"}
    for number in range(400):
        file = names[key := r.choice("fffg")]
        with open(file, "ab") as opened:
            opened.write(r.choice([b"a", b"b", b"ab\n", b"\n", b"\nab", b"c" * r.choice([1, 20, 300]), b"%d" % number]))
        size, chance = file.stat().st_size, r.randrange(100)
        if chance < 4:
            with open(file, "r+b") as opened:
                opened.seek(r.choice([size - 1, r.randrange(size)]))
                opened.write(b"ab\nab")
        elif chance == 4:
            os.truncate(file, r.choice([size + 3, size - 1, size // 2]) if key == "g" else size - 1)
        elif chance == 5:
            names[key] = file.rename(file.with_name(key * r.randint(1, 2)))
        elif chance == 6 and key == "g":
            with open(file, "ab") as opened:
                opened.write(b"\0")
        if chance % 2:
            commit(mount)

    def results():
        options = [{"files_only": first, "every_version": every} for first in (False, True) for every in (False, True)]
        return [list(grep(workspace.history(), text, **each)) for text in ("ab$", r"^c*\d+$") for each in options]

    async def no_prefixes(*_):
        return set()

    by_prefix = results()
    monkeypatch.setattr(searching, "_PREFIX_BYTES", 3000)
    with_little_memory = results()
    monkeypatch.setattr(chunk_layouts, "_prefixes", no_prefixes)
    assert all(by_prefix)
    assert by_prefix == with_little_memory == results()


def test_an_overwrite_is_seen_in_a_row_that_repeats_older_slices(mount, workspace):
    (mount / "f").write_bytes(b"")
    for number in range(20):
        with open(mount / "f", "r+b") as file:
            file.write(b"%02d" % number)
        commit(mount)
    assert [text for _, _, text in found(workspace, ".")] == [f"{number:02}" for number in reversed(range(20))]


def test_work_for_a_growing_file_is_linear(mount, workspace, monkeypatch):
    for number in range(300):
        with open(mount / "log", "ab") as file:
            file.write(b"line %d\n" % number)
        if number % 8 == 0:
            commit(mount)
    counts = Counter()

    def counted(function):
        return lambda *arguments: counts.update([function.__name__]) or function(*arguments)

    monkeypatch.setattr(searching, "Match", counted(searching.Match))
    monkeypatch.setattr(chunk_layouts, "_pieces", counted(chunk_layouts._pieces))
    assert len(found(workspace, "line")) == 300
    assert counts == {"Match": 300, "_pieces": 1}
    # SQL fetches and verifies a chunk for each of these.
    [row] = mount.sql(
        f"""select count(*) as slices, count(distinct chunk) as chunks from pgfs_data.workspace w,
                pgfs_data.visible_slices(w.id, {(mount / "log").stat().st_ino}, 0, 0, '{{[0,{1 << 62}]}}')
            where w.name = :ws"""
    )
    assert 38 <= row["slices"] == row["chunks"]


def test_a_search_of_one_path_reads_only_its_operations(mount, workspace):
    mount.sh("mkdir d; echo one > d/f; for n in $(seq 50); do echo $n > d/other-$n; done; mv d e; echo two >> e/f")
    commit(mount)
    database, number = workspace.connection.database, workspace.branch.workspace_id
    assert len(workspace.connection.call(path_operations.versions(database, number, ["/e/f"], []))) == 3
    assert found(workspace, "o", mount / "e/f", every_version=True) == [
        ("/e/f", 1, "one"), ("/e/f", 2, "two"), ("/e/f", 1, "one"),
    ]  # fmt: skip
    mount.sh("mv e d; ln d/other-1 link; mv d e; echo through the link > link")
    assert found(workspace, "link", mount / "e/other-1") == [("/e/other-1", 1, "through the link")]
    linked = workspace.connection.call(file_history.hard_linked(database, number, ["/e/other-1"]))
    assert linked == [(mount / "link").stat().st_ino]
    assert len(workspace.connection.call(path_operations.versions(database, number, ["/e/other-1"], linked))) < 15


def test_a_hard_link_that_arrives_inside_a_directory_is_searched(mount, workspace):
    mount.sh("mkdir d top; echo one > d/f; ln d/f link; mv d top/d; echo through the link > link")
    assert found(workspace, "link", mount / "top") == [("/top/d/f", 1, "through the link")]


def test_shared_content_is_fetched_and_searched_once(mount, workspace, monkeypatch):
    content = b"".join(b"line %d\n" % number for number in range(50_000))
    for number in range(5):
        (mount / f"copy-{number}").write_bytes(content)
        commit(mount)  # or the appends may be cut into chunks along with it
        for _ in range(3):
            with open(mount / f"copy-{number}", "ab") as file:
                file.write(b"more\n")
    fetched, searched, chunks = Counter(), Counter(), Trees.chunks

    class Counting:
        def search(self, line, start=0):
            searched[line] += 1
            return re.search("^line 25000$", line)

    monkeypatch.setattr(Trees, "chunks", lambda self, hashes: fetched.update(hashes) or chunks(self, hashes))
    monkeypatch.setattr(grep_patterns, "compiled", lambda *_: [Counting()])
    assert [hit[1:] for hit in found(workspace, "", every_version=True)] == [(25_001, "line 25000")] * 20
    assert set(fetched.values()) == {1}
    assert 50_000 < searched.total() < 51_000


def test_matches_across_chunks_blocks_holes_and_windows(mount, workspace):
    with open(mount / "bytewise", "wb", buffering=0) as file:
        for byte in "x\nthé needle\ny".encode():
            file.write(bytes([byte]))
            commit(file.name)
    (mount / "blocks").write_bytes(b"-\n" * ((1 << 19) - 2) + b"a needle")
    with open(mount / "sparse", "wb") as file:
        file.write(b"-\n" * 5000 + b"nee")
        file.seek(1 << 40)
        file.write(b"dle\nfar needle\n")
    assert found(workspace, "needle") == [
        ("/sparse", 5002, "far needle"), ("/blocks", (1 << 19) - 1, "a needle"), ("/bytewise", 2, "thé needle"),
    ]  # fmt: skip

    (mount / "long").write_bytes(b"<" + b"ab" * WINDOW_BYTES + b"pin" + b"ab" * WINDOW_BYTES + b">")
    ((_, line, text),) = found(workspace, "bpina", mount / "long")
    assert (line, text[0], text[-1], "bpina" in text, len(text)) == (1, "…", "…", True, 2002)
    assert found(workspace, ["[ab]$", "^[ab]", r"[ab]\W[ab]"], mount / "long") == []
    assert len(found(workspace, "b>$", mount / "long")) == 1


def test_what_an_open_file_held_is_found_before_it_is_lost(mount, workspace):
    with open(mount / "log", "wb", buffering=0) as file:
        file.write(b"held: truncated")
        file.truncate(0)
        os.pwrite(file.fileno(), b"held: savepoint", 0)
        workspace.savepoint()
        os.pwrite(file.fileno(), b"held: unlinked.", 0)
        os.unlink(mount / "log")
        os.pwrite(file.fileno(), b"held: nameless.", 0)
    with open(mount / "open", "wb", buffering=0) as file:
        file.write(b"held: now")
        texts = [text for _, _, text in found(workspace, "held")]
    assert texts == ["held: now", "held: unlinked.", "held: savepoint", "held: truncated"]


def test_edits_and_other_branches_are_searched(mount, workspace):
    mount.sh("mkdir d; echo mark 1 > d/a; echo mark gone > gone")
    workspace.savepoint("start")
    workspace.fork("try")
    script = "mv d e; echo mark 2 > e/b; rm gone"
    assert run_command.run(workspace, ["sh", "-c", script], branch="try").exit_status == 0

    def places(**options):
        hits = list(grep(workspace.history(), "mark", **options))
        for hit in hits:
            assert (
                b"".join(workspace.history().cat(f"v{hit.version}", mount / hit.path[1:])).decode() == f"{hit.text}\n"
            )
        return sorted(f"{hit.branch}:{hit.path}" for hit in hits)

    assert places() == ["main:/d/a", "main:/gone"]
    assert places(all_branches=True, since="start") == ["try:/e/a", "try:/e/b"]
    workspace.merge("try")
    workspace.delete_branch("try")
    assert places(since="start") == ["main:/e/a", "main:/e/b"]
    merged = timestamp()
    workspace.restore("start", mount / "gone")
    assert places(since=merged) == ["main:/gone"]


def test_the_command(mount, workspace):
    mount.sh(r"mkdir d; printf 'Key=1\nkeys\nkeys\n' > d/env; printf 'key\0' > bin; printf 'key\033[2J' > $'caf\xe9'")
    middle = timestamp()
    mount.sh("sed -i s/1/2/ d/env; rm -r d")
    lines = [line.split(":", 1) for line in mount.run("grep", "-i", "key").stdout.splitlines()]
    assert [rest for _, rest in lines] == [
        "d/env:1:Key=2", "d/env:2:keys", "d/env:3:keys", r'"caf\351":1:key\x1b[2J', "bin matches", "d/env:1:Key=1",
    ]  # fmt: skip
    assert mount.run("cat", lines[-1][0], "d/env").stdout == "Key=1\nkeys\nkeys\n"
    listed = mount.machine.json("grep", "-w", mount.workspace, "-l", "[[:upper:]]ey", "d")
    assert [match["path"] for match in listed] == ["/d/env"]
    assert mount.run("grep", "password=absent", status=1).stderr == ""
    assert "-F" in mount.refused("grep", "(", status=2)

    assert found(workspace, "Key", since=middle) == [("/d/env", 1, "Key=2")]
    assert found(workspace, "Key", until=middle) == [("/d/env", 1, "Key=1")]
    assert found(workspace, "key", mount / "d", word=True, ignore_case=True, at=middle) == [("/d/env", 1, "Key=1")]
    assert found(workspace, "K.y", fixed=True) == []


def test_a_write_through_a_hard_link_is_found_after_gc_has_removed_the_link_from_the_log(mount, workspace):
    mount.sh("mkdir top; echo one > top/f; ln top/f link; echo two > link; touch later; sync .pgfs")
    mount.sh("sleep 1.1; pgfs gc --keep 1s")
    mount.sh("echo through the link > link")
    assert list(workspace.log(kinds=["link"])) == []
    for name in ("top/f", "link"):
        assert found(workspace, "link", mount / name) == [(f"/{name}", 1, "through the link")]
        assert next(workspace.log(mount / name)).size == len("through the link\n")
    assert {path for path, _, _ in found(workspace, "link")} == {"/link", "/top/f"}
