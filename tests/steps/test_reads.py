"""Which files a step read."""

import os
import shlex
import subprocess
import sys

import pytest

import pgfs
from pgfs.model.credentials import is_secret_file
from tests.support import crashes
from tests.support.consoles import Console
from tests.support.harness import wait_until
from tests.support.mcp_client import connected

# Reads each file that it is told to, and answers when it has.
READER = 'while read -r name; do cat "$name" >/dev/null; echo; done'


def run(mount, script, *options):
    mount.run("run", *options, "--", "bash", "-ec", script)
    return mount.json("steps", "-n", "1")[0]["step"]


def stored(mount, step):
    """In SQL, so that a path that is there twice shows."""
    rows = mount.sql(f"select path from pgfs.reads where workspace = :ws and step = {step}")
    return sorted(row["path"] for row in rows)


class RunningReader:
    def __init__(self, mount):
        self.process = subprocess.Popen(
            [*mount.machine.program, "-C", mount.path, "run", "--", "bash", "-c", READER],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/", env=mount.machine.environment,
        )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)

    def read(self, *names):
        for name in names:
            print(name, file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == "\n"


def test_each_way_to_read_counts_once_and_nothing_else_does(pair):
    mount = pair.ours
    mount.sh("mkdir d; for f in d/a mapped both emptied appended listed old target; do echo x > $f; done")
    mount.sh("cp /bin/true program; ln -s target link; echo x > $'odd\\xff\\nname'")
    saved = pair.main.savepoint().name
    python = (
        "import mmap; f = open('mapped'); mmap.mmap(f.fileno(), 0, prot=1); open('both', 'r+'); open('emptied', 'w+')"
    )
    step = run(
        mount,
        f"cat d/a d/a link odd*; cat d/a; ./program; {sys.executable} -c {shlex.quote(python)}; echo >> appended;"
        f"echo > new; ls -l . d; cat old; mv old d/moved; cat d/moved .pgfs/savepoints/{saved}/d/a; ! cat missing",
        "--actor", "reader",
    )  # fmt: skip
    mount.sh("cat listed")

    wanted = [f"/.pgfs/savepoints/{saved}/d/a", "/both", "/d/a", "/d/moved", "/mapped", "/odd\\xff\nname", "/old"]
    wanted += ["/program", "/target"]
    assert stored(mount, step) == wanted
    assert list(pair.main.reads(step)) == [pgfs.Read("main", step, "reader", path, False) for path in wanted]
    assert [read["path"] for read in mount.json("steps", step, "--reads")] == wanted
    listed = mount.run("steps", step, "--reads").stdout.splitlines()
    assert (len(listed), listed[1:3]) == (len(wanted), ["both", "d/a"])
    assert mount.sql(f"select * from pgfs.reads where workspace = :ws and step = {step} and path = '/both'") == [
        {"workspace": mount.workspace, "branch": "main", "step": step, "actor": "reader", "path": "/both"}
    ]

    pair.empty()
    assert stored(mount, step) == wanted
    mount.refused("steps", "--reads", status=2)
    assert "no step 99999" in mount.refused("steps", "99999", "--reads")


def test_a_read_belongs_to_the_step_whose_process_made_it(pair):
    mount = pair.ours
    mount.sh("touch a b c mine")
    inner = shlex.join([*map(str, mount.machine.program), "run", "--", "cat", "a", "b"])
    with RunningReader(mount) as reader:
        reader.read("c")
        mount.sh("cat mine")
        last = run(mount, f"cat a; {inner}")
        assert [read.path for read in pair.main.reads(last - 2)] == ["/c"]  # while it runs
    assert [stored(mount, step) for step in (last - 2, last - 1, last)] == [["/c"], ["/a"], ["/a", "/b"]]
    assert mount.run("steps", last - 1, "--reads").stdout == "a\nb\n"
    assert mount.run("steps", last - 2, last, "--reads").stdout == f"{last - 2}  c\n{last}  a\n{last}  b\n"


def test_a_file_that_a_step_reads_often_is_listed_again_under_a_new_path(pair):
    mount = pair.ours
    mount.sh("mkdir one; touch one/a")
    again = "for _ in 1 2 3; do read -r < {0}/a || true; done"
    step = run(mount, f"{again.format('one')}; mv one two; {again.format('two')}")
    assert stored(mount, step) == ["/one/a", "/two/a"]


def test_reads_are_noted_only_while_some_step_has_a_process(machine, tmp_path):
    """The daemon writes down each of its searches for such a process, and each time that it looks at a reader."""
    notes, gate = tmp_path / "notes", tmp_path / "gate"
    notes.touch()
    os.mkfifo(gate)
    spying = machine.patching_daemons(f"""
from pgfs.daemon.steps import read_recorder
from pgfs.vfs.reads import ReadLog
read_recorder._STORING_SECONDS = 0.05
def spy(owner, name):
    real = getattr(owner, name)
    def call(*arguments):
        result = real(*arguments)
        with open({str(notes)!r}, "a") as file:
            print(name, file=file)
        return result
    setattr(owner, name, call)
spy(ReadLog, "_reader"), spy(ReadLog, "turn_off"), spy(read_recorder.ReadRecorder, "_find_survivor")
""")
    mount = machine.mount(env=spying)
    mount.sh("touch early late; cat early")
    assert notes.read_text() == ""

    step = run(mount, f"(read -r < {gate}; cat late; true) >/dev/null 2>&1 &")
    wait_until(lambda: "_find_survivor" in notes.read_text())
    gate.write_text("\n")
    wait_until(lambda: "turn_off" in notes.read_text())
    before = notes.read_text()
    mount.sh("cat early")
    assert notes.read_text() == before
    assert [read["path"] for read in mount.json("steps", step, "--reads")] == ["/late"]


def test_a_killed_daemon_neither_loses_nor_repeats_a_read(machine):
    unhurried = "from pgfs.daemon.steps import read_recorder; read_recorder._STORING_SECONDS = 600"
    mount = machine.mount(env=machine.patching_daemons(unhurried))
    mount.sh("touch stored pending after")
    with RunningReader(mount) as reader:
        reader.read("stored")
        assert stored(mount, 1) == ["/stored"]
        reader.read("pending")
        crashes.kill(mount.pid)
        reader.read("after", "stored", "pending")
    mount.find_daemon()
    assert stored(mount, 1) == ["/after", "/pending", "/stored"]


def test_a_step_reads_on_through_an_outage_and_memory_stays_bounded(own_machine):
    cramped = "from pgfs.vfs import reads; reads.MOST_PENDING, reads._ROOM_SECONDS = 3, 0.1"
    mount = own_machine.mount(env=own_machine.patching_daemons(cramped))
    mount.sh("touch 1 2 3 4 5 6; cat ?; sync .pgfs")
    with RunningReader(mount) as reader:
        reader.read("1")
        assert stored(mount, 1) == ["/1"]
        own_machine.run("server", "stop", "--force")
        reader.read("2", "3", "4", "5")
        own_machine.run("server", "start")
        wait_until(lambda: len(stored(mount, 1)) == 4)
        assert len(mount.json("steps", 1, "--reads")) == 4
        reader.read("6")
    assert stored(mount, 1) == ["/1", "/2", "/3", "/4", "/6"]
    assert "further reads are not recorded" in mount.log_text()


def test_a_refused_open_is_no_read(pair):
    pair.ours.sh("touch hidden open")
    pair.main.set_policy('unreadable = ["hidden"]')
    step = run(pair.ours, "cat open; ! cat hidden .pgfs/at/now/hidden", "--actor", "agent")
    pair.main.set_policy("")
    assert stored(pair.ours, step) == ["/open"]


def test_a_review_flags_secret_files_and_each_front_end_shows_reads(pair):
    pair.main.set_policy("")
    pair.diverge("echo KEY=1 > .env; touch .env.example 'a<b>'")
    run(pair.ours, "cat .env")
    step = run(pair.theirs, "cat .env .env.example a*; touch made", "--actor", "agent")

    review = pair.main.review("side")
    assert (review.passed, review.secret_reads) == (True, [pgfs.Read("side", step, "agent", "/.env", True)])
    assert f"Secret files read: 1 file\nstep {step}  agent  .env\n" in pair.ours.run("review", "side").stdout
    assert pair.theirs.run("steps", step, "--reads").stderr == "These may hold secrets: .env\n"
    with Console(pair.ours.machine, "-C", pair.ours.path) as console:
        assert f"Secret files read Step {step} by agent: .env" in console.get("/review", source="side").text
        page = console.get("/step", branch="side", number=step).text
        assert "Secretsread .env" in page
        assert "Read 3 files .env.env.examplea<b>" in page
    with connected(pair.ours.machine, cwd=pair.theirs.path) as call:
        assert call.lines("steps", reads=step, limit=2) == [".env", ".env.example", "a<b>"]


@pytest.mark.parametrize(
    ("is_secret", "paths"),
    [
        (True, ".env app/.env.local .env.production.local prod.env .envrc .ssh/id_ed25519 tls/server.key key.pem"),
        (True, ".aws/credentials .netrc config/secrets.yml prod.tfvars .pgfs/at/now/.env"),
        (False, ".env.example .env.sample env.py .env/bin/python id_rsa.pub src/credentials.py keys.txt cert.pem"),
        (False, ".venv/lib/site-packages/certifi/cacert.pem node_modules/x/test.key .git/refs/heads/id_fix"),
    ],
)
def test_which_names_are_secret_files(is_secret, paths):
    assert [path for path in paths.split() if is_secret_file(f"/{path}") != is_secret] == []


def test_reads_are_compact_counted_backed_up_and_removed_with_their_step(mount, api, tmp_path):
    machine = mount.machine
    mount.sh("mkdir -p src/deep; for n in {1..1500}; do : > src/deep/$RANDOM-$n-$RANDOM.py; done")
    with pgfs.open(mount) as workspace:
        number = machine.psql(f"select id from pgfs_data.workspace where name = '{mount.workspace}'")
        own_rows = f"from pgfs_data.step_read r where workspace = {number}"
        step = run(mount, "cat src/deep/*")
        size = int(machine.psql(f"select sum(pg_column_size(r.*)) {own_rows}"))
        assert (len(stored(mount, step)), size < 1500 * 30) == (1500, True)
        assert int(machine.psql(f"select pgfs_data.record_bytes({number})")) > size

        mount.run("backup", tmp_path / "backup")
        copy = f"{mount.workspace}-copy"
        machine.run("backup", "restore", tmp_path / "backup", "--as", copy)
        with pgfs.open(name=copy) as restored:
            assert list(restored.reads(step)) == list(workspace.reads(step))
            restored.delete()
        assert machine.sql(f"select path from pgfs.reads where workspace ^@ '{copy}'") == []

        assert (workspace.gc().steps, len(stored(mount, step))) == (0, 1500)
        workspace.set_retention(journal=0)
        assert (workspace.gc().steps, machine.psql(f"select count(*) {own_rows}")) == (1, "0")
