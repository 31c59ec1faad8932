import errno

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from pgfs.vfs.gate import Gate, NotYet

STALL = 60


def _lacking(until):
    def request():
        raise NotYet(until)

    return request


async def _seconds_until_it_fails(gate, request):
    started = trio.current_time()
    with pytest.raises(OSError, match="has not answered") as failure:
        await gate.perform(request)
    assert failure.value.errno == errno.EIO
    assert gate.waiting == 0
    return trio.current_time() - started


async def test_a_request_starts_again_when_what_it_lacked_has_come():
    cache = {}

    async def load():
        cache["a"] = 1

    def request(key):
        if key not in cache:
            raise NotYet(load)
        return cache[key]

    assert await Gate(STALL).perform(request, "a") == 1


async def test_a_closed_gate_holds_back_new_requests_and_those_that_were_waiting(nursery):
    gate, loaded, performed = Gate(STALL), trio.Event(), []

    def waiting():
        if not loaded.is_set():
            raise NotYet(loaded.wait)
        performed.append("waiting")

    nursery.start_soon(gate.perform, waiting)
    await wait_all_tasks_blocked()
    gate.close()
    loaded.set()
    nursery.start_soon(gate.perform, performed.append, "new")
    await wait_all_tasks_blocked()
    assert (performed, gate.waiting) == ([], 2)
    gate.open()
    await wait_all_tasks_blocked()
    assert (sorted(performed), gate.waiting) == (["new", "waiting"], 0)


async def test_the_bound_covers_all_the_waits_of_a_request(autojump_clock):
    assert await _seconds_until_it_fails(Gate(STALL), _lacking(lambda: trio.sleep(7))) == STALL


async def test_a_gate_that_stays_closed_fails_its_requests(autojump_clock):
    gate = Gate(STALL)
    gate.close()
    assert await _seconds_until_it_fails(gate, dict) == STALL


async def test_hurrying_shortens_present_and_later_waits(autojump_clock, nursery):
    async def hurry():
        await trio.sleep(10)
        gate.hurry(5)

    gate, stuck = Gate(STALL), _lacking(trio.sleep_forever)
    nursery.start_soon(hurry)
    assert await _seconds_until_it_fails(gate, stuck) == 15
    gate.note_progress()
    assert await _seconds_until_it_fails(gate, stuck) == 5


async def test_after_one_stall_requests_fail_quickly_until_there_is_progress(autojump_clock):
    gate, stuck = Gate(STALL), _lacking(trio.sleep_forever)
    assert await _seconds_until_it_fails(gate, stuck) == STALL
    assert await _seconds_until_it_fails(gate, stuck) == 1
    assert await gate.perform(lambda: "cached") == "cached"
    gate.note_progress()
    assert await _seconds_until_it_fails(gate, stuck) == STALL
