"""The queue on a real spool. The test plays the committer."""

import errno

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from pgfs.config import MIB, Limits
from pgfs.model.progress import Progress
from pgfs.model.versions import first_version
from pgfs.store.log.spool import SpoolReader
from pgfs.vfs.gate import Gate
from pgfs.vfs.queue import BATCH_SECONDS, Queue
from tests.support.operations import write
from tests.support.outcomes import errno_of

BASE = first_version(1)


@pytest.fixture
def requested():
    return []


@pytest.fixture
def make_queue(tmp_path, requested):
    made = []

    def make(**limits):
        made.append(Queue(tmp_path, BASE, 0, Limits(reserve_mib=1, **limits), requested.append))
        made[-1].lease.grant()
        return made[-1]

    yield make
    for queue in made:
        queue.close()


async def test_operations_are_spooled_in_order_before_append_returns(make_queue, tmp_path):
    queue, operations = make_queue(), [write() for _ in range(100)]
    for operation in operations:
        queue.append(operation, True)
    assert SpoolReader(tmp_path, BASE).read() == operations
    assert [operation.version - BASE for operation in operations] == list(range(1, 101))
    times = [operation.at for operation in operations]
    assert times == sorted(set(times))


@pytest.mark.parametrize(
    ("limits", "data"),
    [({"queue_operations": 4}, b"x"), ({"queue_mib": 1}, bytes(MIB // 4))],
    ids=["operations", "bytes"],
)
async def test_a_full_queue_holds_writers_back_until_there_is_room(make_queue, requested, nursery, limits, data):
    queue, gate = make_queue(**limits), Gate(60)
    for _ in range(7):
        nursery.start_soon(gate.perform, queue.append, write(data), True)
    await wait_all_tasks_blocked()
    assert (queue.head, queue.backlog().operations, gate.waiting, requested) == (BASE + 4, 4, 3, [BASE + 4])
    queue.note(Progress(BASE + 2))
    await wait_all_tasks_blocked()
    assert (queue.head, queue.backlog().operations, gate.waiting) == (BASE + 6, 4, 1)
    queue.note(Progress(BASE + 6))
    await wait_all_tasks_blocked()
    assert (queue.head, queue.backlog().operations, gate.waiting) == (BASE + 7, 1, 0)


async def test_writers_wait_while_the_queue_is_held(make_queue, nursery):
    queue, gate = make_queue(), Gate(60)
    with queue.held():
        nursery.start_soon(gate.perform, queue.append, write(), True)
        await wait_all_tasks_blocked()
        assert (queue.head, gate.waiting) == (BASE, 1)
    await wait_all_tasks_blocked()
    assert (queue.head, gate.waiting) == (BASE + 1, 0)


async def test_a_write_that_gave_up_did_not_happen(make_queue, tmp_path, autojump_clock):
    queue = make_queue(queue_operations=1)
    queue.append(first := write(), True)
    with pytest.raises(OSError, match="has not answered"):
        await Gate(60).perform(queue.append, write(), True)
    assert queue.head == first.version
    assert SpoolReader(tmp_path, BASE).read() == [first]


async def test_a_batch_leaves_by_itself(make_queue, requested, nursery, autojump_clock):
    queue = make_queue()
    nursery.start_soon(queue.send_batches)
    for _ in range(3):
        queue.append(write(), True)
        await trio.sleep(BATCH_SECONDS / 4)
    assert requested == []
    await trio.sleep(10)
    assert requested == [BASE + 3]


async def test_a_batch_ends_before_a_files_writes_which_wait_no_longer_for_that(
    make_queue, requested, nursery, autojump_clock
):
    queue = make_queue()
    nursery.start_soon(queue.send_batches)
    for data in (b"", b"one", b"", b"two", b"two"):
        queue.append(write(data), True)
        await trio.sleep(BATCH_SECONDS * 0.21)
    assert requested == [BASE + 3]
    queue.append(write(b"two"), True)
    await trio.sleep(BATCH_SECONDS * 0.6)
    assert requested == [BASE + 3, BASE + 6]


async def test_a_batch_that_is_full_ends_before_a_files_writes_unless_they_fill_one(make_queue, requested):
    queue = make_queue()
    for mebibytes in (3, 0, 1, 1, 1):
        queue.append(write(bytes(mebibytes * MIB)), True)
    assert requested == [BASE + 2]
    queue.append(write(bytes(MIB)), True)
    assert requested == [BASE + 2, BASE + 6]


async def test_draining_waits_for_earlier_operations_and_not_for_later_ones(make_queue, nursery):
    queue, gate = make_queue(), Gate(60)
    queue.append(write(), True)
    queue.append(write(), True)
    nursery.start_soon(gate.wait, queue.drain)
    await wait_all_tasks_blocked()
    queue.append(write(), True)
    queue.note(Progress(BASE + 1))
    await wait_all_tasks_blocked()
    assert gate.waiting == 1
    queue.note(Progress(BASE + 2))
    await wait_all_tasks_blocked()
    assert gate.waiting == 0


async def test_without_room_in_the_database_only_deleting_is_queued(make_queue):
    queue = make_queue(queue_operations=1)
    queue.note(Progress(BASE, "The disk is full.", no_room=True))
    assert errno_of(queue.append, write(), True) == errno.ENOSPC
    assert errno_of(queue.append, write(b""), False) == 0
    assert errno_of(queue.append, write(b""), False) == errno.ENOSPC


async def test_a_new_committer_takes_back_neither_progress_nor_a_rescue(make_queue):
    queue = make_queue()
    for _ in range(3):
        queue.append(write(), True)
    queue.note(Progress(BASE + 1))
    queue.note(Progress(BASE + 3, rescue_branch="rescue"))
    queue.note(Progress(0, "The committer ended unexpectedly."))
    assert (queue.progress.committed, queue.readable, queue.backlog().rescue_branch) == (BASE + 3, BASE + 1, "rescue")
    assert not queue.lease.is_held


async def test_a_rollback_that_the_committer_sees_first_is_not_read_from_before_the_swap(make_queue):
    queue = make_queue()
    queue.append(write(), True)
    queue.note(Progress(first_version(2)))
    assert queue.readable == BASE + 1
