import asyncio
import contextlib

import trio
from trio.testing import wait_all_tasks_blocked

from pgfs.config import Limits
from pgfs.model.versions import first_version
from pgfs.store.pg.trio_bridge import Bridge
from pgfs.vfs.gate import Gate
from pgfs.vfs.loader import Loader
from pgfs.vfs.queue import Queue

BASE = first_version(1)


async def test_a_load_that_hangs_holds_up_one_swap_and_not_each(autojump_clock):
    """As one does while the object store is away."""

    async def holds_up():
        with trio.move_on_after(1) as waiting:
            await loader.finish_running()
        return waiting.cancelled_caught

    with contextlib.closing(Bridge()) as bridge:
        loader = Loader(bridge, None, ((BASE, BASE),), Queue(None, BASE, 0, Limits(), print), Gate(30))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(loader.miss("block", lambda *_: asyncio.Event().wait(), print).until)
            await wait_all_tasks_blocked()
            assert await holds_up()
            loader.switch(((BASE, BASE + 1),))
            assert loader.is_loading("block")
            assert not await holds_up()
            nursery.cancel_scope.cancel()
