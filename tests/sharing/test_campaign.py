"""Three mounts claim tasks and append to one log, while their processes are killed and their connections cut."""

import contextlib
import errno
import itertools
import os
import random
import threading
import time
from collections import Counter

import pytest

from tests.support import crashes
from tests.support.effort import LONG, SEED
from tests.support.fleets import contents
from tests.support.harness import wait_until
from tests.support.proxy import Proxy
from tests.support.trees import fsync

_TASKS_PER_FAULT = 150


class Worker(threading.Thread):
    """Records what it tried, what the mount acknowledged, and what an fsync then vouched for."""

    def __init__(self, mount, network, name, frontier):
        super().__init__(name=name)
        self.mount, self.network, self._frontier = mount, network, frontier
        self._random = random.Random(f"{SEED}{name}")
        self.tried, self.acknowledged, self.synced, self.surprises = [], [], [], []
        self.kills, self.is_down, self.is_over = 0, False, False

    def run(self):
        unsynced, kills = [], 0
        for number in itertools.takewhile(lambda _: not self.is_over, itertools.count()):
            time.sleep(self._random.random() / 100)
            if self.is_down or kills != self.kills:
                unsynced, kills = [], self.kills
                continue
            try:
                unsynced += self._claim() if self._random.random() < 0.3 else self._append(number)
                if self._random.random() < 0.2:
                    fsync(self.mount / self._random.choice(["log", "doing"]))
                    self.synced += unsynced if kills == self.kills else []
                    unsynced = []
            except OSError as error:
                unsynced = []
                if error.errno != errno.EIO and not (self.is_down or kills != self.kills):
                    self.surprises.append(error)

    def _claim(self):
        """Among the first that none has tried, so that they meet."""
        task = self._frontier[0] + self._random.randrange(3)
        self.tried.append(claim := f"{task}.{self.name}")
        try:
            os.rename(self.mount / f"todo/{task}", self.mount / "doing" / claim)
        except FileNotFoundError:
            return []
        finally:
            self._frontier[0] = max(self._frontier[0], task)
        self.acknowledged.append(claim)
        return [claim]

    def _append(self, number):
        """Its length divides a page, so that a kill leaves all of a line or none."""
        self.tried.append(line := f"{self.name} {number:013}")
        descriptor = os.open(self.mount / "log", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{line}\n".encode())
        finally:
            os.close(descriptor)
        self.acknowledged.append(line)
        return [line]


def _kill(worker, *helpers):
    worker.is_down, worker.kills = True, worker.kills + 1
    crashes.end_mount(worker.mount.pid, *(crashes.helper(worker.mount.pid, name) for name in helpers))
    time.sleep(0.3)
    wait_until(lambda: worker.mount.machine.run("unmount", worker.mount.path, status=None).returncode == 0)
    worker.mount.mount()
    worker.is_down, worker.kills = False, worker.kills + 1


def _cut(worker, seconds):
    worker.network.refusing = True
    worker.network.cut()
    time.sleep(seconds)
    worker.network.heal()


def _strand_holder(workers, server):
    """Until another has written, whatever it had queued."""
    query = "select place from pgfs_data.member m join pgfs_data.branch b on b.lease_holder = m.id and b.name = 'main'"
    place = wait_until(lambda: server.psql(query))
    (holder,) = [worker for worker in workers if f"{worker.mount.path} on" in place]
    holder.network.flowing.clear()
    for other in set(workers) - {holder}:
        seen = len(other.synced)
        wait_until(lambda: len(other.synced) > seen + 20, 90)  # noqa: B023
    _cut(holder, 0)


FAULTS = {
    "kill the daemon": lambda worker, *_: _kill(worker),
    "kill the machine": lambda worker, *_: _kill(worker, "committer"),
    "kill the committer": lambda worker, *_: crashes.kill(crashes.helper(worker.mount.pid, "committer")),
    "cut its connections": lambda worker, *_: _cut(worker, 0),
    "cut it off for a moment": lambda worker, *_: _cut(worker, 0.5),
    "lose the reply to a batch": lambda worker, *_: worker.network.lose_reply(rb"commit_batch").wait(10),
    "lose the reply to a claim": lambda worker, *_: worker.network.lose_reply(rb"with taken as").wait(10),
    "strand the holder": lambda _, workers, server: _strand_holder(workers, server),
}


def _facts(server, branch):
    """Its claims and lines, each as often as it has them."""
    run = lambda *words: server.run("-w", f"work/{branch}", *words).stdout.splitlines()  # noqa: E731
    claims = server.sql(f"select path from pgfs.tree('work', '{branch}') where path ^@ '/doing/'")
    return [row["path"].removeprefix("/doing/") for row in claims] + run("cat", "now", "log")


@pytest.mark.timeout(600 * LONG)
@pytest.mark.parametrize("rounds", [1, 5 * LONG], ids=["short", "long"])
def test_nothing_synced_is_lost_nothing_is_applied_twice_and_all_end_equal(machines, own_machine, rounds):
    chance, faults = random.Random(SEED), list(FAULTS) * rounds
    chance.shuffle(faults)
    tasks, frontier = range(_TASKS_PER_FAULT * len(faults)), [0]
    own_machine.run("server", "start")
    with contextlib.ExitStack() as stack:
        workers = []
        for name in "abc":
            network = stack.enter_context(Proxy(own_machine.home))
            workers.append(Worker(machines(dsn=network.dsn).mount(name, "-w", "work"), network, name, frontier))
        workers[0].mount.sh(f"mkdir todo doing; touch log; cd todo; seq 0 {tasks[-1]} | xargs touch; sync .")
        for worker in workers:
            wait_until((worker.mount / f"todo/{tasks[-1]}").exists)
            worker.start()
        try:
            for fault in faults:
                time.sleep(chance.random() / 2)
                FAULTS[fault](chance.choice(workers), workers, own_machine)
        finally:
            for worker in workers:
                worker.is_over = True
                worker.network.heal()
            for worker in workers:
                worker.join()
        for worker in workers:
            wait_until(lambda mount=worker.mount: mount.machine.execute(["sync", mount.path], None).returncode == 0)
        own_machine.run("-w", "work", "export", "now", machines.scratch / "stored")
        stored = contents(machines.scratch / "stored")
        for worker in workers:
            wait_until(lambda mount=worker.mount: contents(mount) == stored)
            worker.mount.unmount()

    facts, rescues = _facts(own_machine, "main"), own_machine.json("-w", "work", "status")["rescue_branches"]
    rescued = {fact for branch in rescues for fact in _facts(own_machine, branch)} - {*facts}
    assert max(Counter(facts).values()) == 1
    assert {*facts} <= {fact for worker in workers for fact in worker.tried}
    placed = [path.partition("/")[2].partition(".")[0] for path in stored if "/" in path]
    assert sorted(map(int, placed)) == list(tasks)
    for worker in workers:
        assert worker.surprises == []
        assert {*worker.synced} <= {*facts}
        assert {*worker.acknowledged} <= {*facts} | rescued
        assert any(" " in fact for fact in worker.synced)
        own = [fact for fact in facts if fact.startswith(f"{worker.name} ")]
        assert own == sorted(own)
    # Every logged operation left one fact, on main or on a rescue branch, so none was applied to both.
    logged = own_machine.sql(
        "select count(*) from pgfs.operations where workspace = 'work' and kind in ('write', 'rename')"
    )
    assert logged[0]["count"] == len(facts) + len(rescued)
    claims = [fact for worker in workers for fact in worker.synced if "." in fact]
    assert len({claim[-1] for claim in claims}) > 1
    own_machine.run("-w", "work", "check")
    print(f"{len(faults)} faults, {len(facts)} facts, {len(claims)} synced claims, {len(rescued)} facts rescued")
