"""The files of .pgfs with which a program that has no pgfs command reads history, saves, rolls back and reverts."""

import errno
import json
import os
import sqlite3
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from pgfs.daemon.control import protocol
from pgfs.daemon.control.client import Daemon
from pgfs.daemon.registry import key_of, read
from pgfs.errors import UsageError
from pgfs.vfs.past.control_requests import arguments, request_in
from tests.end_to_end.faults.test_takeover import can_resend
from tests.support import crashes
from tests.support.calls import NOBODY, fails_with, opened
from tests.support.harness import wait_until

AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


@pytest.fixture
def tree(pair):
    return pair.ours


def unique():
    return f"n{uuid.uuid4().hex[:12]}"


def step(mount, actor, script, *options):
    """Returns its number."""
    command = f"echo ${{PGFS_STEP#*:}}; {script}"
    return int(mount.run("run", *options, "--", "bash", "-ec", command, env={"PGFS_ACTOR": actor}).stdout.split()[0])


def versions(mount, path):
    return [file.read_bytes() for file in sorted((mount / ".pgfs/history" / path).iterdir())]


def log(mount):
    return mount.json("log", "-n", "1"), mount.json("savepoints")


def test_history_has_each_version_that_sql_has_and_nothing_else(pair, tree):
    top = unique()
    tree.sh(rf"""
        mkdir {top}; cd {top}; for n in {{1..11}}; do echo $n > old; done; sed -i s/11/12/ old; mv old f
        mkdir ../.pgfs/savepoints/{top}; head -c 2500000 /dev/urandom > f; echo {top} > ../.pgfs/rollback
        ln f link; echo more >> link; rm f; ln -s elsewhere f; echo odd > $'\xe9 \n'
    """)
    rows = tree.sql(f"select encode(content, 'hex') from pgfs.history(:ws, '{top}/f') where size is not null")
    found = versions(tree, f"{top}/f")
    assert found == [bytes.fromhex(row["encode"]) for row in rows]
    assert found[:12] == [b"%d\n" % n for n in range(1, 13)]
    assert (len(found[-4]), found[-3:]) == (2_500_000, [b"12\n", b"12\nmore\n", b"elsewhere"])
    assert versions(tree, f"{top}/\udce9 \n") == [b"odd\n"]
    assert versions(tree, top) == versions(tree, ".") == []

    assert not (tree / f".pgfs/history/{top}/new").exists()
    for count in range(1, 4):
        (tree / top / "new").write_text("x" * count)
        assert versions(tree, f"{top}/new") == [b"x" * n for n in range(1, count + 1)]
    tree.sh(f"rm -r {top}; cp .pgfs/history/{top}/new/0002_* back")
    assert (tree / "back").read_text() == "xx"
    assert not (pair.theirs / f".pgfs/history/{top}/new").is_file()
    assert versions(pair.theirs, f"{top}/new") == []
    with fails_with(errno.EROFS):
        next((tree / f".pgfs/history/{top}/new").iterdir()).write_text("changed")


def test_a_steps_files_are_its_own_changes_and_follow_it_while_it_runs(pair, tree):
    tree.sh("seq 20 > shared")
    outside = tree.machine.scratch / unique()
    os.mkfifo(outside)
    script = f"sed -i s/^2$/two/ shared; echo $PGFS_STEP; read < {outside}; echo new > own"
    command, environment = [*tree.machine.program, "run", "--", "bash", "-c", script], tree.machine.environment
    with subprocess.Popen(command, cwd=tree, env=environment | {"PGFS_ACTOR": "bot"}, stdout=subprocess.PIPE) as run:
        number = int(run.stdout.readline().rpartition(b":")[2])
        diff, entry = (tree / f".pgfs/steps/{number}/{name}" for name in ("diff", "step.json"))
        try:
            early, status = diff.read_text(), json.loads(entry.read_bytes())["status"]
            tree.sh("sed -i s/^19$/nineteen/ shared; echo theirs > other")
        finally:
            outside.write_text("\n")
    assert ("+two" in early, "+new" in early, status) == (True, False, "running")
    assert [line for line in diff.read_text().splitlines() if line[0] == "+"] == [
        "+++ b/own",
        "+new",
        "+++ b/shared",
        "+two",
    ]
    assert diff.read_text() == tree.run("diff", "--step", number).stdout
    assert [json.loads(entry.read_bytes())] == tree.json("steps", number)
    assert [file.stat().st_size for file in (diff, entry)] == [len(file.read_bytes()) for file in (diff, entry)]
    assert os.listdir(tree / ".pgfs/steps") == [str(each["step"]) for each in tree.json("steps")]
    assert os.listdir(pair.theirs / ".pgfs/steps") == []
    assert (tree / f".pgfs/steps/{step(tree, 'bot', ':')}/diff").read_text() == ""
    for name in ("0", f"0{number}", "999999", "9" * 30, "x", f"{number}/x"):
        assert not (tree / ".pgfs/steps" / name).exists()
    tree.sh(f"git apply -R .pgfs/steps/{number}/diff; grep -qx 2 shared; grep -qx nineteen shared; test ! -e own")


def test_a_step_that_opens_them_has_read_them(tree):
    top = unique()
    writing = step(tree, "bot", f"mkdir {top}; echo KEY=1 > {top}/.env")
    reading = step(tree, "bot", f"cat .pgfs/history/{top}/.env/* .pgfs/steps/{writing}/diff")
    (name,) = os.listdir(tree / f".pgfs/history/{top}/.env")
    assert {each["path"]: each["secret"] for each in tree.json("steps", reading, "--reads")} == {
        f"/.pgfs/at/{name.split('_')[2]}/{top}/.env": True,
        f"/.pgfs/steps/{writing}/diff": False,
    }


def test_each_way_to_write_rolls_back_once_and_before_it_returns(tree):
    name = f"é {unique()}"
    tree.sh(f"echo good > f; mkdir '.pgfs/savepoints/{name}'")
    python = f"{sys.executable} -Sc"
    ways = [
        'echo "$R" > $F', 'printf %s "$R" > $F', 'echo "$R" | tee $F > /dev/null', 'echo "$R" >> $F',
        r'printf "\xef\xbb\xbf \t%s \r\n\r\n" "$R" > $F', '{ printf %s "$R"; echo; } > $F',
        r'printf "# why\n%s\n" "$R" | dd of=$F conv=fsync status=none',
        f"""{python} 'import sys; f = open(sys.argv[1], "w"); f.write(sys.argv[2]); f.close()' $F "$R" """,
    ]  # fmt: skip
    before = len(tree.json("log", "--kind", "rollback"))
    script = "".join(f"rm f; mkdir d; {way}; cat f; ls; head -2 $F | cut -c-13\n" for way in ways)
    output = tree.sh(script, env={"R": name, "F": ".pgfs/rollback"})
    assert output == "good\nf\n# done: rollb\n# Rolled back\n" * len(ways)
    assert len(tree.json("log", "--kind", "rollback")) == before + len(ways)


def test_bad_input_changes_nothing_and_the_file_says_why(tree):
    name, file = unique(), tree / ".pgfs/rollback"
    tree.sh(f"mkdir .pgfs/savepoints/{name}; echo kept > f")
    before = log(tree)
    for data, reason in [
        (b"nothing\n", "is not a savepoint"),
        (b"-w other\n", "is not a savepoint"),
        (b"--force\n", "does not begin with a ref"),
        (f"{name} --stop-programs".encode(), "does not take --stop-programs"),
        (f"{name}\n{name}\n".encode(), "one line"),
        (name.encode("utf-16"), "one line"),
        (b"x" * 300_000, "one line"),
    ]:
        with fails_with(errno.EINVAL):
            file.write_bytes(data)
        assert (file.read_text()[:9], reason in file.read_text()) == ("# failed:", True)
        assert file.stat().st_size == len(file.read_bytes()) < 1000
    result = file.read_text()
    tree.sh(": > .pgfs/rollback; echo > .pgfs/rollback; printf ' \r\n' >> .pgfs/rollback")
    assert file.read_text() == result
    with opened(file, os.O_RDWR) as both:
        os.write(both, f"{name} --dry-run".encode())
        assert b"# D\tf\n" in os.pread(both, 4096, 0)
        with fails_with(errno.EINVAL):
            os.write(both, name.encode())
        assert b"several writes" in os.pread(both, 4096, 0)
    for bad, number in [("now", errno.EINVAL), ("-m", errno.EINVAL), ("\udcff", errno.EINVAL), (name, errno.EEXIST)]:
        with fails_with(number):
            os.mkdir(tree / ".pgfs/savepoints" / bad)
    assert log(tree) == before


def test_requests_become_arguments():
    assert arguments(b"rollback", b"10m ago  --force") == ["rollback", "--force", "--", "10m ago"]
    assert arguments(b"revert", b"4, 7 9-11 --inverses skip") == ["revert", "--inverses=skip", "--step=4,7,9-11"]
    assert arguments(b"revert", b"task:last") == ["revert", "--task=last"]
    for request in (b"4 --inverses run", b"4 --dsn x", b"4 --ours x", b"4\0"):
        with pytest.raises(UsageError):
            arguments(b"revert", request)
    result = b"# done: revert 4\n# 5\n"
    for cut in range(len(result)):
        first, is_in_comment = request_in(result[:cut], False)
        assert (first, request_in(result[cut:] + b"6\n", is_in_comment)) == (b"", (b"6", False))


def test_the_policy_and_the_log_see_the_writer(tree):
    name, bot = unique(), {"PGFS_ACTOR": "bot"}
    saving = step(tree, "bot", f"seq 3 > f; mkdir .pgfs/savepoints/{name}")
    own, theirs = step(tree, "bot", "echo own > own"), step(tree, "rival", "echo theirs > f")
    assert [each["actor"] for each in tree.json("savepoints") if each["name"] == name] == ["bot"]
    for file, request, reason in [("rollback", name, "what rival did"), ("revert", theirs, f"step {theirs} of rival")]:
        said = tree.sh(f"! echo {request} 2>&1 > .pgfs/{file}; cat .pgfs/{file}", env=bot)
        assert f"Operation not permitted\n# refused: {file} {request} (asked by bot)\n" in said
        assert reason in said
        assert [(each["actor"], each["verdict"]) for each in tree.json("decisions", "-n", "1")] == [("bot", "refused")]
    conflict = tree.sh(f"! echo {saving} > .pgfs/revert; cat .pgfs/revert", env=bot)
    assert (conflict[:10], "conflict" in conflict, (tree / "f").read_text()) == ("# refused:", True, "theirs\n")

    reverting = step(tree, "bot", f"echo {own} > .pgfs/revert; test ! -e own")
    assert [(e["kind"], e["actor"], e["step"]) for e in tree.json("log", "-n", "1")] == [("revert", "bot", reverting)]

    marker = tree.machine.scratch / name
    acting = step(tree, "bot", f"touch g; pgfs effect deployed --inverse 'touch {marker}'")
    assert "may not run an inverse" in tree.sh(f"! echo {acting} > .pgfs/revert; cat .pgfs/revert", env=bot)
    tree.sh(f"echo {acting} --inverses skip > .pgfs/revert; test ! -e g; test ! -e {marker}", env=bot)


def test_agents_that_write_at_once_each_read_their_own_result(tree):
    numbers = {actor: step(tree, actor, f"touch {actor}") for actor in ("one", "two", "three")}
    requests = numbers | {"four": numbers["one"]}

    def revert(actor):
        return tree.sh(f"echo {requests[actor]} > .pgfs/revert || :; head -1 .pgfs/revert", env={"PGFS_ACTOR": actor})

    with ThreadPoolExecutor(len(requests)) as pool:
        said = list(pool.map(revert, requests))
    verdicts = zip(["done"] * 3 + ["refused"], requests.items(), strict=True)
    assert said == [f"# {verdict}: revert {number} (asked by {actor})\n" for verdict, (actor, number) in verdicts]
    assert os.listdir(tree) == []
    assert tree.sh("head -1 .pgfs/revert") == tree.sh("head -1 .pgfs/revert", env={"PGFS_ACTOR": "five"}) in said


def test_a_program_in_the_way_refuses_it_and_the_writers_own_files_do_not_block_it(tree):
    name = unique()
    tree.sh(f"mkdir d .pgfs/savepoints/{name}")
    with closing(sqlite3.connect(tree / "app.db")) as database:
        database.execute("create table t (n)")
        with fails_with(errno.EPERM):
            (tree / ".pgfs/rollback").write_text(name)
        assert "app.db" in (tree / ".pgfs/rollback").read_text()
    assert (
        tree.sh(f"exec 3<> d/open; echo x >&3; cd d; echo {name} > ../.pgfs/rollback; ls -R ..") == "..:\nd\n\n../d:\n"
    )


def test_a_sandboxed_writer_is_its_jobs_actor_and_survives_its_rollback(tree):
    name = unique()
    script = f"mkdir .pgfs/savepoints/{name}; touch f /tmp/{name}; echo {name} > .pgfs/rollback; ! ls /tmp/{name}"
    number = step(tree, "boxed", f"PGFS_ACTOR=other bash -ec '{script}'", "--sandbox")
    rollbacks = tree.json("log", "-n", "1", "--kind", "rollback")
    assert ([(each["actor"], each["step"]) for each in rollbacks], os.listdir(tree)) == ([("boxed", number)], [])


def test_tools_that_walk_or_copy_it_end_and_trigger_nothing(mount, machine):
    mount.sh("echo one > f; mkdir .pgfs/savepoints/kept .pgfs/savepoints/deleted")
    number = step(mount, "bot", "echo two > f")
    mount.sh(f"echo {number} > .pgfs/revert; echo kept > .pgfs/rollback; echo three > f")
    mount.sh("""
        cp -a .pgfs ../copy; rsync -a .pgfs/ ../synced; tar -cf ../all.tar .pgfs; mkdir ../untarred
        tar -C ../untarred -xf ../all.tar; for each in copy synced untarred/.pgfs; do diff -r .pgfs ../$each; done
        grep -rq +two .pgfs; du -s .pgfs; ls -lR .pgfs; find .pgfs -type f -exec cat {} +
    """)
    mount.run("delete", "savepoint", "deleted", "--yes")
    before, results = log(mount), mount.sh("cat .pgfs/rollback .pgfs/revert")
    assert results.count("# done") == 2
    machine.execute(["bash", "-c", """
        cp -a ../copy/. .pgfs; cp -r ../copy/. .pgfs; rsync -a ../copy/ .pgfs; rsync -rI --inplace ../copy/ .pgfs
        tar -xf ../all.tar; tar --overwrite -xf ../all.tar; dd if=../copy/revert of=.pgfs/revert bs=7
        touch .pgfs/*; chmod -R a+w .pgfs; sed -i s/#// .pgfs/rollback; truncate -s 0 .pgfs/rollback; rm -rf .pgfs
        echo kept > ../swap; mv ../swap .pgfs/rollback; true
    """], cwd=mount)  # fmt: skip
    assert (log(mount), mount.sh("cat .pgfs/rollback .pgfs/revert")) == (before, results)

    for name, options in [("follower", ["--read-only"]), ("old", ["--at", "kept"])]:
        other = machine.mount(name, "-w", mount.workspace, *options)
        assert versions(other, "f") == versions(mount, "f")
        assert (other / f".pgfs/steps/{number}/diff").read_text().endswith("+two\n")
        with fails_with(errno.EROFS):
            (other / ".pgfs/rollback").write_text("kept")
        with fails_with(errno.EROFS):
            (other / ".pgfs/savepoints/new").mkdir()


def test_an_agent_gets_no_unreadable_content_even_after_a_person_has_read_it(mount, machine):
    number = step(mount, "ann", "echo KEY=first > .env; echo KEY=later > later; echo plain > f")
    mount.sh("echo KEY=second > draft; mv draft .env; mv .env renamed")
    follower = machine.mount("follower", "-w", mount.workspace, "--read-only")
    script = f"cat .pgfs/steps/{number}/diff .pgfs/history/{{.env,renamed,draft,f}}/* 2>&1 || :"

    def seen(actor, where=mount):
        return where.sh(script, env={"PGFS_ACTOR": actor})

    assert seen("bot").count("KEY=first") > 1
    mount.run("policy", "set", "-", input='unreadable = [".env"]\n[agents]\npeople = ["ann"]\n')
    wait_until(lambda: "Permission denied" in seen("bot", follower))
    for where in (mount, follower):
        assert {"+KEY=first", "KEY=first", "KEY=second"} <= set(seen("ann", where).splitlines())
        text = seen("bot", where)
        assert [word in text for word in ("=first", "=second", "+KEY=later", "+plain", "\nplain")] == [0, 0, 1, 1, 1]
    mount.sh("mv later .env")
    assert "KEY=" not in seen("bot")
    with opened(mount / f".pgfs/steps/{number}/diff", os.O_RDONLY) as persons:
        assert b"KEY=first" in os.read(persons, 4096)
        assert mount.sh(f"! cat /proc/{os.getpid()}/fd/{persons}", env={"PGFS_ACTOR": "bot"}) == ""


def test_they_work_with_a_key_that_only_the_mount_has(machine):
    machine.run("key", "create", file := machine.scratch / "key")
    key = {"PGFS_KEY": file.read_text()}
    mount = machine.mount("work", "-w", unique(), "--encrypt", env=key)
    mount.sh("seq 9 > f; pgfs run -- sed -i s/2/two/ f; sed -i s/8/eight/ f", env=key)
    assert "+two" in mount.sh("cat .pgfs/steps/1/diff; echo 1 > .pgfs/revert")
    assert versions(mount, "f")[-1] == (mount / "f").read_bytes() == b"1\n2\n3\n4\n5\n6\n7\neight\n9\n"


def test_a_purge_reaches_what_was_read_and_what_is_open(mount):
    secret = f"secret-{uuid.uuid4().hex}"
    number = step(mount, "bot", f"echo {secret[:9]}'{secret[9:]}' > f")
    files = [mount / f".pgfs/steps/{number}/diff", next((mount / ".pgfs/history/f").iterdir())]
    with fails_with(errno.EINVAL):
        (mount / ".pgfs/revert").write_text(secret)
    with opened(files[0], os.O_RDONLY) as diff, opened(files[1], os.O_RDONLY) as version:
        assert all(secret.encode() in os.pread(each, 4096, 0) for each in (diff, version))
        mount.run("purge", "--matching", "-", "--yes", input=secret)
        for each in (diff, version):
            with fails_with(errno.EIO):
                os.pread(each, 4096, 0)
    assert not [file for file in (*files, mount / ".pgfs/revert") if secret in file.read_text()]


@pytest.mark.root
def test_another_user_needs_the_rights_that_the_files_give(machine):
    mount = machine.mount("work", "-w", unique(), "--allow-other")
    mount.sh("mkdir -m 700 closed; mkdir .pgfs/savepoints/start")
    plain, hidden = step(mount, "bot", "echo x > open"), step(mount, "bot", "echo x > closed/f; chmod 644 closed/f")
    private = step(mount, "bot", "umask 77; echo x > private")
    mount.sh("chmod 755 closed")

    def allowed(*scripts):
        done = [machine.execute([*AS_NOBODY, "sh", "-c", each], cwd=mount, status=None) for each in scripts]
        assert all("Permission denied" in each.stderr for each in done if each.returncode), done
        return [each.returncode == 0 for each in done]

    assert allowed(*(f"cat .pgfs/history/{path}/*" for path in ("open", "private", "closed/f"))) == [True, False, False]
    diffs = [f"cat .pgfs/steps/{number}/diff" for number in (plain, hidden, private)]
    changes = ["mkdir .pgfs/savepoints/theirs", "echo start > .pgfs/rollback"]
    assert not any(allowed(*diffs, *changes))
    mount.sh("chmod 1777 .")
    assert not any(allowed(*changes))
    mount.sh(f"chmod 755 .; setfacl -m u:{NOBODY}:rwx .")
    assert allowed(*diffs, *changes) == [True, False, False, True, True]
    assert [(each["kind"], each["actor"]) for each in mount.json("log", "-n", "1")] == [("rollback", "nobody")]


_DYING = """
import os, signal
from pgfs.daemon.past_commands import PastCommands

def dying_after(name, point):
    original = getattr(PastCommands, name)
    def patched(*arguments):
        result = original(*arguments)
        if os.path.exists(order := f"{os.environ['ORDERS']}/{point}"):
            os.unlink(order)
            if point == "answering":
                arguments[0]._recovery.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(PastCommands, name, patched)

dying_after("_conclude", "concluded")
dying_after("finish", "answering")
"""


@contextmanager
def held_back(mount, script):
    """Starts a script, and keeps the command that it asks for from working until the block ends."""
    (hold := mount.machine.scratch / "orders/hold").touch()
    with subprocess.Popen(["bash", "-c", script], cwd=mount, stdout=subprocess.PIPE, text=True) as writer:
        try:
            wait_until((mount.machine.scratch / "orders/held").exists)
            yield writer
        finally:
            hold.unlink()
            (mount.machine.scratch / "orders/held").unlink()
        writer.output = writer.stdout.read()


def test_a_request_is_done_once_whatever_becomes_of_the_daemon(machine, api):
    (orders := machine.scratch / "orders").mkdir()
    environment = machine.patching_daemons(f"exec({_DYING!r}, {{}})") | {"ORDERS": str(orders)}
    with (machine.scratch / "patch/sitecustomize.py").open("a") as patch:
        patch.write(f"""
import os, sys, time
if "pgfs.cli.main" in sys.orig_argv and os.path.exists("{orders}/hold"):
    open("{orders}/held", "w").close()
    while os.path.exists("{orders}/hold"):
        time.sleep(0.01)
""")
    mount = machine.mount("work", "-w", unique(), env=environment)
    mount.sh("echo good > f; mkdir .pgfs/savepoints/good")
    script = "echo bad > f; echo good > .pgfs/rollback; echo $?; cat f; sed -n 2p .pgfs/rollback | cut -c-13"
    done = "0\ngood\n# Rolled back\n"

    # The writer's inode is locked meanwhile. A link must not wait for it, whenever it has looked the name up.
    with opened(mount / ".pgfs/rollback", os.O_PATH) as early, held_back(mount, script) as writer:
        for call, path in [
            (os.link, str(early)),
            (os.link, mount / ".pgfs/rollback"),
            (os.rename, mount / ".pgfs/rollback"),
        ]:
            with opened("/proc/self/fd", os.O_RDONLY) as descriptors, fails_with(errno.EROFS):
                call(path, mount / "new", src_dir_fd=descriptors)
    assert writer.output == done

    def upgrade():
        """Another name for the interpreter counts as another installation."""
        python = Path(sys.executable).with_name("python3" if sys.executable.endswith("python") else "python")
        Daemon.reach(read(key_of(mount.path))).ask(protocol.Upgrade(os.fsencode(python)), type(None))

    for point in ("concluded", "answering") * can_resend():
        (orders / point).touch()
        assert mount.sh(script) == done
        os.statvfs(mount)  # after the release, which would take the next order
        (orders / point).touch()
        os.mkdir(mount / ".pgfs/savepoints" / point)
        assert not (orders / point).exists()
    for end in (lambda: crashes.kill(mount.pid), upgrade) * can_resend():
        last = mount.find_daemon()
        with held_back(mount, script) as writer:
            end()
            assert mount.find_daemon() != last
        assert writer.output == done
    assert len(mount.json("log", "--kind", "rollback")) == 1 + 4 * can_resend()

    with held_back(mount, "echo bad > f; ! echo good > .pgfs/rollback") as writer:
        machine.run("unmount", "--force", mount.path)
    assert (writer.returncode, machine.run("-w", mount.workspace, "cat", "now", "f").stdout) == (0, "bad\n")
    mount.check()
