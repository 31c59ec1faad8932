import random
from datetime import UTC, datetime

import pytest

from pgfs.api.reading.blame import blame
from pgfs.errors import PgfsError
from pgfs.history.search.blame import MAX_BYTES, MAX_LINES, Text
from tests.support.effort import LONG, SEED
from tests.support.handles import Workspace
from tests.support.trees import commit, timestamp


def act(mount, actor, script, **options):
    mount.sh(script, env={"PGFS_ACTOR": actor}, **options)


def writers(workspace, path, at="now", first=None, last=None):
    return [f"{line.actor}: {line.text}" for line in blame(workspace.history(), path, at, first=first, last=last)]


def test_each_line_has_the_actor_process_and_time_of_its_write(mount, workspace):
    act(mount, "ann", r"mkdir src; printf 'one\ntwo\nthree' > src/a")
    workspace.savepoint("first")
    start = datetime.now(UTC)
    act(mount, "bob", "sed -i s/two/TWO/ src/a")
    end = datetime.now(UTC)
    act(mount, "cy", r"mv src lib; mv lib/a lib/b; chmod +x lib/b; printf '\n\033[2J caf\351\r\n' >> lib/b")
    workspace.savepoint()
    act(mount, "dan", "echo bad > lib/b")
    workspace.rollback()

    lines = blame(workspace.history(), "lib/b")
    assert [(line.line, line.actor, line.process, line.text) for line in lines] == [
        (1, "ann", "bash", "one"),
        (2, "bob", "sed", "TWO"),
        (3, "ann", "bash", "three"),
        (4, "cy", "bash", "\x1b[2J caf\\xe9\r"),
    ]
    assert lines[0].at < start < lines[1].at < end < lines[3].at
    assert writers(workspace, "src/a", "first") == ["ann: one", "ann: two", "ann: three"]
    assert [line["line"] for line in mount.json("blame", "lib/b", "-L", "2,+2")] == [2, 3]
    assert mount.run("blame", "lib/b", "-L", "4").stdout.endswith("cy (bash)  4  \\x1b[2J caf\\xe9\n")
    assert "not a range of lines" in mount.refused("blame", "lib/b", "-L", "x", status=2)

    act(mount, "eve", r"rm lib/b")
    act(mount, "fay", r"echo one > lib/b; : > lib/b; echo TWO >> lib/b; echo TWO > lib/c")
    act(mount, "gus", r": > lib/c; echo TWO > lib/c")
    assert writers(workspace, "lib/b") + writers(workspace, "lib/c") == ["fay: TWO", "gus: TWO"]


def test_writers_that_share_an_open_file_keep_their_own_lines(mount, workspace, monkeypatch):
    with open(mount / "log", "ab", buffering=0) as log:
        for number in range(40):
            log.write(b"mine %d\n" % number)
            commit(log.name)
            if number % 10 == 0:
                act(mount, "other", "echo theirs >> log")
        lines = blame(workspace.history(), "log")
    assert [line.actor == "other" for line in lines] == [line.text == "theirs" for line in lines]
    assert [line.version for line in lines] == sorted({line.version for line in lines})

    act(mount, "ann", "for n in {1..300}; do echo $n >> grown; done")
    comparisons, compare = [], Text.followed_by
    monkeypatch.setattr(Text, "followed_by", lambda *given: comparisons.append(1) or compare(*given))
    assert len({line.version for line in blame(workspace.history(), "grown")}) == 300
    assert len(comparisons) <= 2


def test_what_has_no_lines_is_refused(mount, workspace):
    mount.sh(rf"""
        mkdir d; ln -s d link; printf 'a\0' > binary; touch empty; echo one > short
        truncate -s {MAX_BYTES + 1} large; head -c {MAX_LINES + 1} /dev/zero | tr '\0' '\n' > long
    """)
    history = workspace.history()
    assert blame(history, "empty") == []
    for arguments, cause in {
        ("absent",): "nothing at /absent",
        ("d",): "is a directory",
        ("link",): "is a symlink",
        ("binary",): "is binary",
        ("large",): "at most 16 MiB",
        ("long",): "500,000 lines",
        ("short", "now", 2): "only 1 line",
        ("short", "now", 0): "count from 1",
    }.items():
        with pytest.raises(PgfsError, match=cause):
            writers(workspace, *arguments)
    act(mount, "ann", "for f in binary large long; do echo text > $f; done")
    assert [writers(workspace, name) for name in ("binary", "large", "long")] == [["ann: text"]] * 3


SAVES = [
    'cat > "$f"',
    'exec 3<> "$f"; cat >&3; truncate -s "$size" "$f"',
    'cat > "$f.tmp"; mv "$f.tmp" "$f"',
    'mv "$f" "$f~"; cat > "$f"; rm "$f~"',
    'rm "$f"; cat > "$f"',
    'cat > tmp; rm "$f"; mv tmp "$f"',
]


def test_lines_keep_their_writers_however_a_file_is_saved_moved_and_rolled_back(mount, workspace):
    """Each line names its writer."""
    r, moments = random.Random(SEED), []
    act(mount, "first", "mkdir d; seq -f 'first %g' 20 > d/f")
    for number in range(80 * LONG):
        (file,) = mount.path.glob("*/*")
        actor, lines = f"actor-{number}", file.read_text().splitlines(keepends=True)
        new = [f"{actor} {n}{' ' * r.choice([0, 0, 0, 90_000])}\n" for n in range(r.randrange(4))]
        moments.append(timestamp())
        match r.randrange(12):
            case 0:
                act(mount, actor, f"mv {file} {file.parent}/f{number}")
            case 1:
                act(mount, actor, f"mv {file.parent} d{number}")
            case 2:
                workspace.rollback(r.choice(moments[-5:]))
            case 3 | 4:
                act(mount, actor, f"cat >> {file}", input="".join(new))
            case _:
                place = r.randrange(len(lines) + 1)
                lines[place : place + r.randrange(3)] = new
                text = "".join(lines)
                act(mount, actor, f"f={file} size={len(text)}; {r.choice(SAVES)}", input=text)
        if number % 20 == 19:
            (file,) = mount.path.glob("*/*")
            found = [(line.actor, line.text) for line in blame(workspace.history(), file)]
            assert found == [(line.split()[0], line) for line in file.read_text().splitlines()]


def test_lines_keep_their_writers_through_merges_restores_and_undos(mount, workspace):
    """Each line names its writer and its branch."""
    r, moments, merges, undoable = random.Random(SEED), [], 0, set()
    act(mount, "first", "seq -f 'first main %g' 60 > f")
    workspace.fork("try", mount=mount.machine.scratch / "try")
    with Workspace.open(mount.machine.scratch / "try") as fork:
        for number in range(40 * LONG):
            here, other = r.sample([workspace, fork], 2)
            actor, branch, file = f"actor-{number}", here.branch.name, here.location.top / "f"
            moments.append(f"{branch}@{timestamp()}")
            lines, place = file.read_text().splitlines(keepends=True), r.randrange(50)
            lines[place : place + r.randrange(3)] = [f"{actor} {branch} {n}\n" for n in range(r.randrange(1, 4))]
            text, side = "".join(lines), r.choice(["ours", "theirs"])
            match r.randrange(8):
                case 0 | 1:
                    if here.merge(other.branch.name, prefer=side).changes:
                        merges += 1
                        undoable.add(branch)
                case 2:
                    here.restore(r.choice(moments[-6:]), "f")
                case 3 if branch in undoable:
                    here.undo(prefer=side)
                    if r.randrange(2):
                        here.redo(prefer=side)
                    undoable.remove(branch)
                case _:
                    act(mount, actor, f"f={file} size={len(text)}; {r.choice(SAVES)}", input=text)
            found = [[line.actor, line.branch] for line in blame(here.history(), "f")]
            assert found == [line.split()[:2] for line in file.read_text().splitlines()], number
    assert merges
