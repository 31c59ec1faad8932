import trio

from pgfs.vfs.gate import Gate
from pgfs.vfs.past.reader import LoadingCache


async def test_misses_share_a_load_and_take_over_from_one_that_gave_up(autojump_clock):
    cache, loads, results = LoadingCache(Gate(60), 100), [], []

    async def load():
        loads.append(trio.current_time())
        await trio.sleep(5)
        return "value"

    async def get(start, patience):
        await trio.sleep(start)
        with trio.move_on_after(patience):
            results.append(await cache.get("key", load))

    async with trio.open_nursery() as nursery:
        for start, patience in ((0, 2), (1, 30), (1, 30), (20, 1)):
            nursery.start_soon(get, start, patience)
    assert (len(loads), results) == (2, ["value"] * 3)


def test_it_drops_the_oldest_beyond_its_weight():
    cache = LoadingCache(Gate(60), 100, len)
    for key in range(50):
        cache.put(key, b"12345")
    assert [key for key in range(50) if key in cache] == list(range(30, 50))
