"""Every state of a run comes back as it was, in Python, in SQL, and by the specification."""

from collections import defaultdict
from random import Random

import msgspec

from pgfs.model.operations import Attributes
from pgfs.model.versions import first_version
from pgfs.store.log import inode_states
from tests.release import reader

BASE = first_version(1)
_BITS = (31, 32, 32, 31, 63, 63, 63, 63, 63, 30, 63, 30, 63, 30)
_SECONDS = (8, 10, 12)


def _run(seed):
    chance, values, version, run = Random(seed), [0] * len(_BITS), BASE, []
    changes, gaps = chance.choice(((0, 1, 1, 14), (0,) * 50 + (3,), (0, 0, 2))), chance.choice(((1,), (1, 1, 2, 400)))
    for _ in range(chance.choice((1, 2, 3, 4, 9, 200, 700))):
        for field in chance.sample(range(len(_BITS)), chance.choice(changes)):
            bits = chance.choice([bits for bits in (0, 7, 8, 15, 16, 31, 32, 63) if bits <= _BITS[field]])
            value = chance.choice(((1 << bits) - 1, chance.getrandbits(bits)))
            values[field] = ~value if field in _SECONDS and chance.random() < 0.5 else value
        values[5] = values[4] if seed % 2 else values[5]
        if seed % 3 == 0:  # a size that rises evenly for a while, and a ctime that is the mtime until the end
            values[4], values[13] = seed + 8192 * min(len(run), seed), values[11]
        version += chance.choice(gaps)
        run.append((version, Attributes(*values)))
    return [*run[:-1], (version, msgspec.structs.replace(run[-1][1], ctime_ns=seed))]


def test_states_of_any_width_and_sign_come_back():
    for run in map(_run, range(400)):
        assert inode_states.unpack(run[0][0], inode_states.pack(run), run[-1][1]) == run[:-1]


def test_a_file_that_is_written_through_a_buffer_and_renamed_stores_little_but_its_times():
    def state(size, mtime, ctime):
        return Attributes(0o100644, 0, 0, 1, size, size, 0, 0, 5, 0, 5, mtime, 5, ctime)

    states = [state(min(8192 * n, 10**6), 40_001 * n * n, 40_001 * n * n) for n in range(124)]
    run = list(enumerate([*states, state(10**6, states[-1].mtime_ns, 999_999_999)], BASE))
    assert len(inode_states.pack(run)) < 4 * len(run) + 50
    assert inode_states.unpack(BASE, inode_states.pack(run), run[-1][1]) == run[:-1]


def test_the_specification_finds_each_state():
    fields = Attributes.__struct_fields__[:-2]
    for run in map(_run, range(100)):
        row = {"inode": 2, "version": run[0][0], "last_version": run[-1][0], "earlier": inode_states.pack(run)}
        row |= msgspec.structs.asdict(run[-1][1])
        tables = defaultdict(list, segment=[{"number": 1, "base": None}], inode_version=[row])
        for version, state in run[:: 1 + len(run) // 10]:
            found = reader.Tree(tables, version)._state(2)
            assert tuple(found[field] for field in fields) == _numbers(state)


def test_sql_finds_the_state_at_every_version(machine):
    fields = ", ".join(Attributes.__struct_fields__[:-2])
    machine.sql("select 1")  # the first use migrates
    for run in map(_run, range(40)):
        (first, _), (last, final), packed = run[0], run[-1], inode_states.pack(run)
        earlier = f"'\\x{packed.hex()}'" if packed else "null"
        tips = sorted({tip for version, _ in run for tip in (version, version + 1)})
        found = machine.psql(f"""
            begin;
            insert into pgfs_data.inode_version (workspace, inode, version, last_version, earlier, {fields})
            values (0, 2, {first}, {last}, {earlier}, {", ".join(map(str, _numbers(final)))});
            select {fields} from unnest(array{tips}) tip,
                pgfs_data.inode_at(0, 2, int8multirange(int8range({BASE}, tip, '[]'))) order by tip;
            rollback
        """)
        wanted = [_numbers([state for version, state in run if version <= tip][-1]) for tip in tips]
        assert [tuple(map(int, line.split("|"))) for line in found.splitlines()] == wanted


def _numbers(state):
    return msgspec.structs.astuple(state)[:-2]
