"""Each private part of asyncpg that pgfs/store/pg/asyncpg_internals.py uses, on a plain connection of asyncpg's own."""

import asyncio
import inspect

import asyncpg
import pytest

from pgfs.store.pg import asyncpg_internals

CHANGED = f"asyncpg {asyncpg.__version__} breaks pgfs/store/pg/asyncpg_internals.py"


class Spy(asyncpg.Connection):
    """Notes the calls of the private methods that pgfs overrides or avoids."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.calls = []

    async def _do_execute(self, query, executor, *more, **named):
        self.calls.append(("execute", query, list(inspect.signature(executor).parameters)))
        return await super()._do_execute(query, executor, *more, **named)

    async def _get_statement(self, query, timeout, **options):
        self.calls.append(("statement", query, bool(options.get("named"))))
        return await super()._get_statement(query, timeout, **options)

    async def _introspect_types(self, *arguments):
        self.calls.append(("types",))
        return await super()._introspect_types(*arguments)


@pytest.fixture
def check(machine):
    dsn = machine.dsn or machine.run("server", "dsn").stdout.strip()

    async def run(function):
        connection = await asyncpg.connect(dsn, connection_class=Spy, statement_cache_size=0 if machine.dsn else 100)
        try:
            await function(connection)
        except (AttributeError, TypeError) as error:
            pytest.fail(f"{CHANGED}: {error}")
        finally:
            connection.terminate()

    return lambda function: asyncio.run(run(function))


def test_statements_pass_through_the_overridden_methods(check):
    async def statements(connection):
        await connection.fetch("select 1")
        await connection.prepare("select 2")
        assert connection.calls == [
            ("execute", "select 1", ["stmt", "timeout"]),
            ("statement", "select 1", False),
            ("statement", "select 2", bool(connection._stmt_cache_enabled)),
        ], f"{CHANGED}: _do_execute() or _get_statement() is called differently"

    check(statements)


def test_statements_have_no_names_once_the_cache_is_off(check):
    async def unnamed(connection):
        assert isinstance(connection._stmt_cache_enabled, bool)
        connection._stmt_cache_enabled = False
        named = await connection.fetchval("select count(*) from pg_prepared_statements where statement ~ 'count'")
        assert named == 0, f"{CHANGED}: _stmt_cache_enabled no longer decides whether statements have names"

    check(unnamed)


def test_registered_types_are_not_looked_up(check):
    async def types(connection):
        asyncpg_internals._register_types(connection)
        values = (((1, 5), (9, 9)), [b"x"], [1], [2])
        query = "select $1::int8multirange, $2::bytea[], $3::int4[], $4::int8[], array[(1, 2)]"
        assert tuple(await connection.fetchrow(query, *values)) == (*values, [(1, 2)]), CHANGED
        assert ("types",) not in connection.calls, f"{CHANGED}: it looks up types that were registered"

    check(types)


def test_looking_up_a_type_leaves_jit_alone_if_the_server_is_said_to_lack_it(check):
    async def jit(connection):
        connection._server_caps = connection._server_caps._replace(jit=False)
        await connection.fetchval("select array[int4range(1, 2)]")
        assert ("types",) in connection.calls, CHANGED
        assert not [call for call in connection.calls if "'jit'" in str(call)], f"{CHANGED}: it sets jit regardless"

    check(jit)


def test_a_statement_can_be_sent_ahead_of_the_next_in_its_transaction(check):
    async def pipelined(connection):
        statement = await connection.prepare("select current_setting('lock_timeout')")
        sent = connection._protocol.queries_count
        ahead = "select from (select count(set_config('lock_timeout', '7s', true))) done(n) where n < 0"
        connection._transport.write(asyncpg_internals._unsynced(ahead))
        assert await statement.fetchval() == "7s", f"{CHANGED}: it does not skip the replies to a statement sent ahead"
        assert connection._protocol.queries_count == sent + 1, f"{CHANGED}: queries_count does not count statements"

    check(pipelined)
