"""The tree at time T holds exactly the operations made up to T."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs.api.mounts import mounting
from tests.support.effort import LONG, SEED
from tests.support.random_operations import Generator
from tests.support.trees import returning, snapshot

OPERATIONS = 120 * LONG


def timestamp():
    return "@{}.{:09}".format(*divmod(time.time_ns(), 10**9))


@pytest.mark.timeout(300 * LONG**2)
@pytest.mark.usefixtures("api")
def test_the_mount_at_the_time_after_each_operation_is_the_tree_of_then(mount):
    scratch = mount.machine.scratch
    model = scratch / "model"
    model.mkdir()
    generator, script = Generator(SEED), []
    while len(script) < OPERATIONS:
        operation = generator.next(model)
        if operation(model) == 0:
            script.append((operation, snapshot(model, exact=False)))

    # Nothing but the operations and a look at the clock, so that many share one batch.
    moments = [(operation(mount), timestamp()) for operation, _ in script]
    assert [error for error, _ in moments] == [0] * OPERATIONS
    batches = mount.json("check")["batches"]
    assert batches < OPERATIONS / 10

    def tree_at(index):
        if index % 10:  # a mount for each would take minutes
            return snapshot(mount / ".pgfs/at" / moments[index][1], exact=False)
        past = scratch / f"past-{index}"
        mounting.mount(past, mount.workspace, at=moments[index][1])
        try:
            return snapshot(past, exact=False)
        finally:
            mounting.unmount(past)

    with ThreadPoolExecutor(2) as pool:
        for index, tree in enumerate(pool.map(tree_at, range(OPERATIONS))):
            assert tree == script[index][1], f"after operation {index} of seed {SEED}"


def test_the_past_has_the_times_and_inode_numbers_of_then_also_across_rollbacks(mount):
    generator, states = Generator(SEED + 1), []
    for round_number in range(6):
        for _ in range(40):
            generator.next(mount.path)(mount)
            states.append((timestamp(), snapshot(mount)))
        moment, tree = random.Random(round_number).choice(states)
        with returning(mount, tree):
            mount.run("rollback", moment)
        states.append((timestamp(), snapshot(mount)))
    for moment, tree in states[::17]:
        past = mount.machine.mount("past", "-w", mount.workspace, "--at", moment)
        assert snapshot(past) == tree
        past.unmount()
