"""Which files get the present time, which keep theirs, and for whom."""

import contextlib
import os
import time
import uuid

import pytest

import pgfs
from pgfs.history.builds.moved_sources import MOST_RETURNING
from pgfs.history.builds.recipes import Recipes
from tests.release import reader
from tests.support.agent import Agent
from tests.support.harness import Mount, wait_until
from tests.support.trees import snapshot

LONG_AGO = 1_500_000_000
AGE = f"find . -exec touch -h -d @{LONG_AGO} {{}} +"


def times(root):
    return {path[1:]: entry["mtime"] for path, entry in snapshot(root).items() if "/.git/" not in path + "/"}


def renewed(pair, command, before, work):
    """The paths that have the present time once the command has taken the work back. The others have their old one."""
    pair.ours.sh(f"{before}\n{AGE}")
    saved = pair.main.savepoint().name
    pair.ours.sh(work)
    began = pair.ours.machine.scratch / "began"
    began.touch()
    pair.main.rollback(saved) if command == "rollback" else pair.main.restore(saved, pair.ours.path)
    found = times(pair.ours)
    fresh = {path for path, time in found.items() if time >= began.stat().st_mtime_ns}
    files = {path for path in found if not (pair.ours / path).is_dir()}
    assert {found[path] for path in files - fresh} <= {LONG_AGO * 10**9}
    return fresh if command == "rollback" else fresh & files


both = pytest.mark.parametrize("command", ["rollback", "restore"])


@both
def test_a_source_is_new_however_its_path_came_to_hold_something_else(pair, command):
    before = "mkdir d e kept; for f in rewritten replaced removed moved mode same d/a e/a kept/a; do echo $f >$f; done"
    work = """
        echo REWRITTEN >rewritten; sed -i s/r/R/ replaced; rm removed; mv moved away; chmod +x mode
        mv d t; mv e d; mv t e
    """
    fresh = renewed(pair, command, before, work)
    assert fresh - {"", "d", "e"} == {"rewritten", "replaced", "removed", "moved", "d/a", "e/a"}
    assert command == "restore" or {"", "d", "e"} <= fresh


@both
def test_an_output_is_known_by_its_writer_its_name_its_place_or_its_recipe(pair, command):
    before = r"""
        echo 'int main() {}' >main.c; cc -S -o listing main.c; cc -o linked main.c; cp linked copied
        mkdir cache node_modules
        printf 'PAGE = page\n$(PAGE): main.c\n\tcat $< >$@\n%%.txt: %%.c\n\tcp $< $@\nnotes: main.c\n' >Makefile
        printf '# ninja log v5\n0\t1\t2\tgenerated\t3\n' >.ninja_log
        for f in a.o cache/CACHEDIR.TAG cache/x node_modules/x page main.txt other.txt notes generated
        do echo 1 >$f; done
    """
    work = "rm -r listing linked copied a.o cache node_modules page main.txt other.txt notes generated"
    assert renewed(pair, command, before, work) - {""} == {"other.txt", "notes"}


@both
def test_what_git_ignores_is_an_output_unless_it_is_tracked_or_was_edited(pair, command):
    before = """
        git init -q; printf '*.gen\n*.h\n.env\nvendor/\n' >.gitignore; echo excluded >.git/info/exclude; mkdir vendor
        for f in a.gen tracked.gen edited.gen edited-later.gen .env excluded local.h vendor/{a.h,b}
        do echo 1 >$f; done
        git add -f tracked.gen; sed -i s/1/2/ edited.gen
    """
    work = """
        for f in a.gen tracked.gen edited.gen .env excluded local.h vendor/a.h; do echo 3 >$f; done
        sed -i s/1/3/ edited-later.gen vendor/b
    """
    wanted = {"tracked.gen", "edited.gen", "edited-later.gen", ".env", "local.h", "vendor/b"}
    assert renewed(pair, command, before, work) - {""} == wanted


def test_a_writer_is_followed_through_earlier_edits(pair):
    pair.ours.sh("echo 'int main() {}' >main.c; cc -S -o listing main.c")
    built = (pair.ours / "listing").stat().st_mtime_ns
    for _ in range(3):
        saved = pair.main.savepoint().name
        (pair.ours / "listing").unlink()
        pair.main.restore(saved, pair.ours / "listing")
        assert (pair.ours / "listing").stat().st_mtime_ns == built


@both
def test_files_that_are_renewed_together_keep_their_order(pair, command):
    pair.ours.sh("for f in c a b; do echo 1 >$f; done; touch -d @1000 c; touch -d @2000 a; touch -d @3000 b")
    saved = pair.main.savepoint().name
    pair.ours.sh("rm a b c")
    pair.main.rollback(saved) if command == "rollback" else pair.main.restore(saved, pair.ours.path)
    found = times(pair.ours)
    assert 3000 * 10**9 < found["c"] < found["a"] < found["b"]


def test_a_time_never_goes_back_under_the_same_content(pair):
    pair.ours.sh(f"echo 1 >a; echo 1 >b; echo 1 >ahead; {AGE}")
    saved = pair.main.savepoint().name
    pair.ours.sh("echo 2 >a; echo 2 >b; echo 1 >b; touch -d '+1 year' ahead")
    written = times(pair.ours)["b"]
    pair.main.rollback(saved)
    first = times(pair.ours)
    assert first["b"] == written < first["a"]
    assert first["ahead"] < time.time_ns()
    assert pair.main.rollback(saved).version is None

    pair.ours.sh("echo 1 >c")
    pair.main.rollback(saved)
    assert times(pair.ours) | {"": 0} == first | {"": 0}


def test_a_savepoint_keeps_its_own_times_and_every_mount_sees_the_new_ones(machine, mount):
    mount.sh(f"mkdir d; echo 1 >d/a; echo 1 >b; {AGE}")
    exact = snapshot(mount)
    mount.run("savepoint", "s")
    other = machine.mount("other", "-w", mount.workspace)
    mount.sh("mv d e; echo 2 >b")
    wait_until(lambda: (other / "e/a").exists() and (other / "b").read_text() == "2\n")
    mount.run("rollback", "s")
    seen = snapshot(mount)
    assert min(seen["/d/a"]["mtime"], seen["/b"]["mtime"]) > LONG_AGO * 10**9
    wait_until(lambda: (other / "d/a").exists() and snapshot(other) == seen)
    other.unmount()
    mount.remount()
    assert snapshot(mount) == seen

    past = Mount(machine, machine.scratch / "past", ("-w", mount.workspace, "--at", "s"))
    past.mount()
    assert times(past) == {path[1:]: entry["mtime"] for path, entry in exact.items()}


@pytest.mark.parametrize("command", [("rollback", "s"), ("restore", "s", "/a")])
def test_it_needs_no_mount(machine, mount, command):
    mount.sh(f"echo 1 >a; echo 1 >b; {AGE}; pgfs savepoint s; echo 2 >a")
    written = times(mount)["a"]
    mount.unmount()
    machine.run("-w", mount.workspace, *command)
    mount.mount()
    assert times(mount)["a"] > written
    assert times(mount)["b"] == LONG_AGO * 10**9


def test_new_times_are_in_a_backup_as_the_format_describes_them(mount, tmp_path):
    mount.sh(f"mkdir d; echo 1 | tee a d/b; {AGE}; pgfs savepoint s; pgfs gc --keep 0")
    mount.sh("echo 2 >a; pgfs rollback s; pgfs run -- mv d e; pgfs undo")
    mount.run("backup", tmp_path / "backup")
    tables = reader.tables_of((tmp_path / "backup").read_bytes())
    reader.verify(tables)
    tree = reader.Tree(tables, int(mount.json("status")["version"]))
    stored = {path[1:]: state["mtime"] * 10**9 + state["mtime_ns"] for path, _, state, _ in tree.walk()}
    assert stored == times(mount)
    assert min(stored.values()) > LONG_AGO * 10**9


def many(directory):
    return f"mkdir -p {directory}; (cd {directory}; seq {MOST_RETURNING + 100} | xargs touch)"


@pytest.mark.parametrize("removal", ["rm -r big", "rm -r big/*", "mv big away"])
def test_very_many_files_that_only_come_back_keep_their_times(pair, removal):
    before = f"{many('big')}; mkdir big/z; for f in rewritten replaced z/a; do echo 1 >big/$f; done"
    work = f"echo 2 >big/rewritten; sed -i s/1/2/ big/replaced; mv big/z old; mkdir new; mv new big/z; {removal}"
    assert renewed(pair, "rollback", before, work) == {"", "big", "big/rewritten", "big/replaced", "big/z", "big/z/a"}


def test_outputs_do_not_count_among_very_many(pair):
    before = f"{many('node_modules')}; mkdir src; echo 1 >src/a; echo 1 >node_modules/patched"
    work = "sed -i s/1/2/ node_modules/patched; rm -r node_modules src"
    assert renewed(pair, "rollback", before, work) == {"", "src", "src/a", "node_modules/patched"}


def test_a_long_removal_hides_nothing_that_happens_meanwhile(pair):
    """Its middle is not read. A file that is written there is closed later, and one directory's removal is short."""
    before = f"for d in a b; do {many('$d/node_modules')}; done; mkdir -p c/src; echo 1 | tee c/src/x c/open"
    work = """
        exec 3<>c/open; cd a/node_modules; rm $(seq 600); echo 2 >&3; rm *; cd ../..
        rm -r a/node_modules c/src b/node_modules
    """
    assert renewed(pair, "rollback", before, work) == {"a", "b", "c", "c/src", "c/src/x", "c/open"}


def test_an_edited_file_among_outputs_stays_new_through_a_later_rollback(pair):
    assert renewed(pair, "rollback", "mkdir node_modules; echo 1 >node_modules/a", "sed -i s/1/2/ node_modules/a")
    first = times(pair.ours)["node_modules/a"]
    pair.ours.sh("touch b")
    pair.main.rollback()
    assert times(pair.ours)["node_modules/a"] == first > LONG_AGO * 10**9


def test_gc_takes_away_neither_a_new_time_nor_the_writer_of_a_file_that_has_one(mount, api):
    workspace = pgfs.open(mount)
    mount.sh(f"{many('big')}; echo 1 >big/a; {AGE}; echo 1 >f; pgfs savepoint s; echo 2 | tee f big/a; rm -r big")
    workspace.gc(keep=0)
    workspace.rollback("s")
    assert times(mount)["big/a"] > LONG_AGO * 10**9

    workspace.delete_savepoint("s")
    mount.sh("touch later")
    workspace.gc(keep=0)
    workspace.close()
    assert mount.sql(
        "select process from pgfs.operations where workspace = :ws and path = '/f' and kind = 'close'"
    ) == [{"process": "bash"}]


def test_what_an_edit_moves_onto_a_path_is_new(pair):
    pair.ours.sh(f"mkdir d; echo 1 >d/a; echo 1 >d/a.o; echo 1 >b; echo 1 >c; {AGE}")
    pair.ours.run("run", "--", "sh", "-c", "mv d e; mv b f", cwd=pair.ours.path)
    pair.main.undo()
    assert {path for path, time in times(pair.ours).items() if time > LONG_AGO * 10**9} == {"", "d", "d/a", "b"}


def test_an_output_from_a_fork_is_older_than_each_source_that_differs_there(pair):
    pair.diverge(f"echo 1 >a.c; {AGE}", theirs="echo 2 >a.c; echo 1 >a.o; echo 1 >b.o; touch -d '-1 min' b.o")
    pair.main.restore("side", pair.ours / "a.o", pair.ours / "b.o")
    found = times(pair.ours)
    assert found["b.o"] < found["a.o"] < found["a.c"] == LONG_AGO * 10**9


def test_an_output_from_a_fork_keeps_its_time_if_no_source_stays_different(pair):
    pair.diverge("echo 1 >a.c", ours="echo 1 >dev.log", theirs="echo 2 >a.c; echo 1 >a.o")
    pair.main.merge("side")
    assert times(pair.ours)["a.c"] > times(pair.ours)["a.o"] == times(pair.theirs)["a.o"]


def test_a_merged_script_is_newer_than_what_either_side_built_from_it(pair):
    pair.diverge("seq 9 >run; chmod +x run", "sed -i s/1/one/ run", "sed -i s/9/nine/ run; cp run built")
    pair.main.merge("side")
    assert times(pair.ours)["run"] > times(pair.ours)["built"]


def test_an_output_that_a_revert_takes_lines_from_is_out_of_date(pair):
    pair.ours.sh(f"printf 'all: a b\\n\\tcat a b >all\\n' >Makefile; seq 5 >a; seq 6 9 >b; make -s; {AGE}")
    pair.ours.sh("sed -i s/1/one/ a")
    pair.ours.run("run", "--", "make", "-s", cwd=pair.ours.path)
    step = max(step["step"] for step in pair.ours.json("steps"))
    pair.ours.sh("sed -i s/9/nine/ b; make -s")
    pair.main.revert(step)
    assert pair.ours.sh("head -1 all; tail -1 all; make -s; head -1 all") == "1\nnine\none\n"


def test_a_rollback_needs_no_key(machine):
    key = pgfs.create_key(machine.scratch / "key")
    mount = machine.mount("work", "-w", f"secret-{uuid.uuid4().hex[:12]}", "--encrypt", "--key-file", key)
    mount.sh(f"echo '*.o' >.gitignore; echo 'a: b' >Makefile; echo 12345 | tee a b.o; chmod +x a; {AGE}")
    mount.sh("pgfs savepoint s; echo 54321 | tee a b.o")
    written = times(mount)["a"]
    mount.unmount()
    os.rename(key, f"{key}.away")
    machine.run("-w", mount.workspace, "rollback", "s")
    os.rename(f"{key}.away", key)
    mount = machine.mount("work", "-w", mount.workspace)
    assert times(mount)["a"] > written > times(mount)["b.o"] == LONG_AGO * 10**9


def test_an_agents_edit_tool_writes_sources_even_where_git_ignores_them(mount):
    mount.sh(f"echo '*.conf' >.gitignore; echo 1 | tee edited.conf made.conf; {AGE}; pgfs savepoint s")
    mount.run("hooks", "install", "claude")
    with contextlib.closing(Agent(mount, "claude")) as agent:
        agent.write("edited.conf", "2")
        agent.shell("echo 2 >made.conf")
    mount.run("rollback", "s")
    assert times(mount)["edited.conf"] > times(mount)["made.conf"] == LONG_AGO * 10**9


def test_an_import_keeps_times_only_where_nothing_has_been(mount, tmp_path):
    for name in ("new", "changed", "same", "removed", "changed.o", "fresh/a", "again/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1\n")
    mount.machine.execute(["sh", "-c", AGE], cwd=tmp_path)
    mount.sh("mkdir again; echo 2 | tee changed removed changed.o again/a; echo 1 >same; rm -r removed again")
    same = times(mount)["same"]
    mount.run("import", tmp_path)
    found = times(mount)
    assert {path for path in found if found[path] > same} == {"", "changed", "removed", "again/a"}
    assert found["same"] == same
    assert {found[path] for path in ("new", "changed.o", "fresh", "fresh/a")} == {LONG_AGO * 10**9}
    assert mount.json("import", tmp_path)["edit"]["version"] is None


@both
@pytest.mark.parametrize("then", [":", "echo 'word = 333' >lib.py", "rm lib.py"])
def test_bytecode_of_the_same_second_and_size_is_not_reused(pair, tmp_path, command, then):
    run = f"python -ES -X pycache_prefix={tmp_path} -c 'import lib; print(lib.word)'"
    pair.ours.sh(f"echo 'word = 1' >lib.py; {AGE}")
    saved = pair.main.savepoint().name
    time.sleep(1.02 - time.time() % 1)
    assert pair.ours.sh(f"echo 'word = 2' >lib.py; {run}; {then}") == "2\n"
    pair.main.rollback(saved) if command == "rollback" else pair.main.restore(saved, pair.ours / "lib.py")
    assert os.stat(pair.ours / "lib.py").st_mtime <= time.time()
    assert pair.ours.sh(run) == "1\n"


def test_a_makefile_names_only_what_it_has_a_recipe_for():
    recipes = Recipes()
    recipes.read_makefile(
        b"B := build\nALL = $(B)/a \\\n  ${B}/b\nALL += c\n$(ALL): x\n# why\n\ttouch $@\nd: ; touch d\n"
        b"main.c: config.h\n\ne: X = 1\n$(patsubst %.c,%.o, f.c ): x\n\ttouch $@\n$(B)/%.html: doc/%.md\n\tmd $<\n"
    )
    recipes.read_makefile(b"Z = $(Z)$(Z) z\n" * 200)  # it would double for ever
    names = [b"build/a", b"build/b", b"c", b"d", b"x", b"main.c", b"e", b"f.c"]
    assert [name for name in names if recipes.makes(name)] == names[:4]
    assert recipes.prerequisites(b"build/x.html") == [b"doc/x.md"]
    assert recipes.prerequisites(b"x.html") == []


def test_a_rollback_reads_the_index_on_a_machine_without_certificates(machines, server):
    mount = machines(*server, SSL_CERT_FILE="/none", SSL_CERT_DIR="/none").mount("work", "-w", os.urandom(8).hex())
    mount.sh("git init -q && echo '*.txt' > .gitignore && echo one > tracked.txt && git add -f . && pgfs savepoint")
    saved = (mount / "tracked.txt").stat().st_mtime_ns
    mount.sh("echo other > tracked.txt && pgfs rollback")
    assert (mount / "tracked.txt").stat().st_mtime_ns > saved


def test_a_file_that_a_rollback_renewed_as_a_source_keeps_that_time_once_it_counts_as_an_output(pair):
    """An executable of 1 MiB or more is an output."""
    pair.ours.sh(f"head -c 2M /dev/zero >program; chmod +x program; {AGE}")
    as_output = pair.main.savepoint().name
    pair.ours.sh("chmod -x program")
    as_source = pair.main.savepoint().name
    pair.ours.sh("rm program")
    pair.main.rollback(as_source)
    renewed_at = times(pair.ours)["program"]
    pair.ours.sh("mv program away")
    pair.main.rollback(as_output)
    assert times(pair.ours)["program"] == renewed_at > LONG_AGO * 10**9
