"""A clock that jumps, for the commands, the daemon and the private server at once."""

import re
import time
from datetime import UTC, datetime, timedelta

import pytest

from pgfs.api.connection import ServerConnection
from pgfs.history.timeline.pages import page as timeline_page
from pgfs.model.dsn import Dsn
from pgfs.store import workspaces
from tests.support.clocks import DAY, HOUR, YEAR, FakeClock
from tests.support.consoles import Console
from tests.support.harness import wait_until


class Laptop:
    """Its file `f` gets a new word at each write."""

    def __init__(self, machines, machine):
        self.clock = FakeClock(machine.scratch / "clock")
        self.machine = machines(machine.home, **self.clock.environment)
        self.mount = self.machine.mount("work")
        self.plain = machine
        """For what must not depend on the asker's clock. Its commands start faster."""
        self.dsn = machine.run("server", "dsn").stdout.strip()

    def write(self, word):
        """Returns what the clock shows afterwards, well clear of any write: a jump is measured only to 10 ms."""
        self.mount.sh(f"echo {word} > f; sync .pgfs; sleep 0.03")
        shown = self.clock.ref()
        time.sleep(0.03)
        return shown

    def psql(self, query, status=0):
        done = self.plain.execute(["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", self.dsn, "-c", query], status)
        return done.stderr if status else done.stdout.strip()

    def read(self, ref):
        return self.psql(f"select convert_from(pgfs.read('work', '/f', '{ref}'), 'UTF8')")

    def choices(self, ref):
        said = self.psql(f"select pgfs.version('work', '{ref}')", status=1)
        assert "could mean two trees" in said
        return [self.read(version) for version in re.findall(r"v\d{11,}", said)]

    def reboot(self, offset):
        """All that tells of the last boot is gone, as it would be."""
        self.mount.unmount()
        self.psql("update pgfs_data.workspace set clock = clock - 'boots'")
        self.plain.run("server", "stop")
        (self.machine.home / "clock").unlink()
        self.clock.set(offset)
        self.mount.mount()

    def await_gc(self):
        """One that has begun since this call."""
        runs = self._runs()
        self.plain.run("-C", self.mount.path, "retention", "every=1s")
        wait_until(lambda: self._runs() > runs, 90)
        self.plain.run("-C", self.mount.path, "retention", "every=off")

    def _runs(self):
        (log,) = self.machine.home.glob("mounts/*/daemon.log")
        text = log.read_text()
        assert "Traceback" not in text, text
        return text.count("gc thinned")

    def let_pass(self, seconds):
        """As if it had been running for so long."""
        self.psql(
            "update pgfs_data.workspace set clock = jsonb_set(clock, '{boots,0,1}',"
            f" to_jsonb((clock #>> '{{boots,0,1}}')::float + {seconds}))"
        )
        self.clock.set(self.clock.offset + seconds)

    def make_history(self):
        """One of each kind that expires."""
        self.mount.sh(
            "echo 1 > thesis; echo 2 > thesis; rm thesis; pgfs savepoint brief --expires 2d; pgfs run -- touch ran;"
            "touch a; pgfs fork try; touch b; pgfs delete branch try --yes"
        )

    def remains(self):
        return self.psql(
            "select (select count(*) from pgfs_data.thinned) = 0, (select count(*) from pgfs.savepoints),"
            " (select count(*) from pgfs.steps), (select count(*) from pgfs.decisions)"
        )


@pytest.fixture
def laptop(machines, own_machine):
    made = Laptop(machines, own_machine)
    yield made
    made.mount.check()


def test_a_year_ahead_and_back_erases_nothing_and_bends_no_time(laptop):
    mount, clock = laptop.mount, laptop.clock
    laptop.make_history()
    times, remains = {"before": laptop.write("before")}, laptop.remains()
    clock.set(YEAR)
    times["ahead"] = laptop.write("ahead")
    true_time = f"@{float(clock.ref()[1:]) - YEAR:.6f}"
    laptop.await_gc()
    assert "365 days" in mount.json("gc")["notes"][0]
    times["still"] = laptop.write("still")
    clock.set(0)
    corrected = clock.ref()
    for _ in range(2):  # before the next write, and after it
        assert [laptop.read(ref) for ref in (times["before"], true_time, corrected)] == ["before", "ahead", "still"]
        times["after"] = laptop.write("after")
    times["last"] = laptop.write("last")
    assert {word: laptop.read(ref) for word, ref in times.items()} == {word: word for word in times}
    assert laptop.remains() == remains
    (removal,) = mount.json("log", "--deleted")
    assert mount.run("cat", removal["ref"], "thesis").stdout == "2\n"

    newest = mount.json("log", "--since", times["after"])
    assert {entry["path"] for entry in newest} == {"/f"}
    assert all(abs(datetime.fromisoformat(e["at"]) - datetime.now(UTC)) < timedelta(hours=1) for e in newest)
    assert re.findall("still|last", mount.run("grep", "l", "f", "--since", times["after"]).stdout) == ["last"]
    assert (mount / f".pgfs/at/{times['after']}/f").read_text() == "after\n"
    assert "in the future" in laptop.psql(f"select pgfs.version('work', '@{float(corrected[1:]) + DAY}')", status=1)
    mount.run("savepoint", "newest")
    with Console(laptop.machine, "-C", mount.path) as console:
        page = console.get("/").text
    assert page.rindex("newest") < page.rindex(str(datetime.now(UTC).year + 1)) < page.rindex("brief"), page
    mount.run("rollback", times["after"])
    assert (mount / "f").read_text() == "after\n"

    # The last gc is dated next year, and so is some history. Neither holds up the next.
    laptop.let_pass(1)
    laptop.await_gc()
    laptop.let_pass(8 * DAY)
    laptop.await_gc()
    assert "thinned" in laptop.psql(f"select pgfs.version('work', '{times['ahead']}')", status=1)
    assert mount.run("cat", removal["ref"], "thesis").stdout == "2\n"


def test_a_year_behind_and_back_erases_nothing(laptop):
    times = {"before": laptop.write("before")}
    laptop.await_gc()
    laptop.clock.set(-YEAR)
    times["behind"] = laptop.write("behind")
    laptop.make_history()
    remains = laptop.remains()
    laptop.clock.set(0)
    assert laptop.read(times["before"]) == "before"
    times["after"] = laptop.write("after")
    laptop.await_gc()
    assert laptop.mount.json("gc")["versions"] == 0
    assert laptop.remains() == remains
    assert {word: laptop.read(ref) for word, ref in times.items()} == {word: word for word in times}
    laptop.let_pass(15 * DAY)
    done = laptop.mount.json("gc")
    assert (done["branches"], "brief" in done["savepoints"]) == (["try"], True)


def test_a_time_that_the_clock_showed_twice_is_refused_with_both_trees(laptop):
    mount, clock = laptop.mount, laptop.clock
    early = laptop.write("early")
    laptop.write("first")
    start = float(clock.ref()[1:])
    laptop.psql("select pg_sleep(2)")
    twice = clock.ref()
    laptop.write("second")
    clock.set(round(start - float(clock.ref()[1:]) + 0.5, 3))
    wait_until(lambda: clock.ref() > twice)
    assert "two trees" in mount.refused("cat", twice, "f")  # although nothing has been written since
    laptop.write("third")
    assert laptop.read(early) == "early"
    assert laptop.choices(twice) == ["first", "second"]
    said = mount.refused("rollback", twice)
    assert not (mount / f".pgfs/at/{twice}").exists()
    assert (mount / "f").read_text() == "third\n"
    mount.run("rollback", re.findall(r"v\d{11,}", said)[0])
    assert (mount / "f").read_text() == "first\n"


def test_a_step_keeps_its_work_when_the_clock_is_set_back_under_it(laptop):
    mount, offset = laptop.mount, laptop.machine.environment["FAKETIME_TIMESTAMP_FILE"]
    laptop.clock.set(HOUR)
    mount.run("run", "--", "sh", "-c", f"echo 1 > a; echo +0 > {offset}.new; mv {offset}.new {offset}; echo 2 > b")
    mount.run("run", "--", "true")
    assert abs(datetime.fromisoformat(mount.json("steps")[-1]["ended_at"]) - datetime.now(UTC)) < timedelta(minutes=9)
    mount.run("revert", "--step", "1")
    assert list(mount.path.iterdir()) == []


def test_a_wrong_clock_after_a_reboot_and_a_month_switched_off(laptop):
    laptop.make_history()
    first, before = laptop.write("first"), laptop.write("before")
    remains = laptop.remains()
    laptop.reboot(YEAR)
    laptop.write("ahead")
    laptop.await_gc()
    laptop.reboot(0)
    after = laptop.write("after")
    assert (laptop.read(first), laptop.read(after)) == ("first", "after")
    assert laptop.choices(before) == ["before", "ahead"]  # nobody knows when the second was written

    laptop.reboot(30 * DAY)
    laptop.write("back")
    assert laptop.read("9d ago") == "after"
    laptop.await_gc()
    assert laptop.remains() == remains
    laptop.let_pass(15 * DAY)
    laptop.await_gc()
    assert "thinned" in laptop.psql(f"select pgfs.version('work', '{first}')", status=1)
    assert laptop.mount.json("undelete", "branch") == []


def test_a_mount_with_a_token_carries_on(laptop):
    laptop.mount.unmount()
    dsn = laptop.plain.run("-w", "work", "token", "create", "--write", "--expires", "7d").stdout.strip()
    laptop.mount = laptop.machine.mount("tenant", "--dsn", dsn, "-w", "work")
    times = {}
    for offset in (0, 3 * DAY, -YEAR):
        laptop.clock.set(offset)
        times[str(offset)] = laptop.write(offset)
    laptop.clock.set(YEAR)
    laptop.mount.sh("echo expired > g; sleep 1.5")
    laptop.clock.set(0)
    times["after"] = laptop.write("after")
    assert {word: laptop.read(ref) for word, ref in times.items()} == {word: word for word in times}
    assert laptop.psql("select convert_from(pgfs.read('work', '/g'), 'UTF8')") == "expired"


def test_the_timeline_pages_in_true_order_and_a_shared_branch_keeps_its_turns(laptop):
    other, names = laptop.machine.mount("other", "-w", "work"), []
    for number, offset in enumerate((0, YEAR, YEAR, 0, -HOUR, -HOUR, 0)):
        laptop.clock.set(offset)
        laptop.mount.sh(f"echo {number} >> log")
        other.sh(f"echo {number} >> log; sync .pgfs")
        laptop.plain.run("-C", other.path, "savepoint", name := f"s{number}")
        names.insert(0, name)
    assert (other / "log").read_text().split() == sorted("0123456" * 2)
    assert laptop.psql("select count(*) from pgfs.branches") == "1"
    with ServerConnection(Dsn.parse(laptop.dsn)) as connection:
        call, database = connection.call, connection.database
        branch = call(workspaces.find(database, "work", "main"))
        pages = [call(timeline_page(database, branch, None, None, 2))]
        while pages[-1].older:
            pages.append(call(timeline_page(database, branch, pages[-1].older, None, 2, pages[-1].era)))
    events = [event for page in pages for event in page.events]
    assert [event.name for event in events if event.kind == "savepoint"] == names
    written = int(laptop.psql("select count(*) - 1 from pgfs.operations"))
    assert sum(event.work.operations for event in events if event.kind == "burst") == written
