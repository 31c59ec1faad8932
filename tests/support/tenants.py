"""Two workspaces on a server with passwords, whose owner may create roles but is no superuser."""

import asyncio
import contextlib

import asyncpg

import pgfs
from pgfs.api.connection import ServerConnection
from pgfs.model.dsn import Dsn
from pgfs.model.operations import Caller
from pgfs.store import workspaces
from tests.support.servers import ForeignServer

SECRET = "hush-hush"
COMMON = "both tenants have this\n"
# Every table needs a row of each workspace. These are the ones that an import and a savepoint do not fill.
SEEDS = """
    insert into pgfs_data.checkpoint select {ws}, 1, pgfs_data.first_version(1), '{{}}', '{{}}';
    insert into pgfs_data.member values ({ws}, gen_random_uuid(), 1, '{word}', null, false, now(), null, 0);
    insert into pgfs_data.tally values ({ws}, 1, 1, 1, now(), now(), null, null, 0, 0, '{word}');
    insert into pgfs_data.seal values ({ws}, 1, now(), 'gc', '{word}', '', '');
    insert into pgfs_data.thinned values ({ws}, true, 1, 2, now());
    insert into pgfs_data.misdated_hour values ({ws}, '2000-01-01Z', 'late');
    insert into pgfs_data.pin values ({ws}, gen_random_uuid(), pgfs_data.first_version(1), now());
    insert into pgfs_data.supervisor values ({ws}, gen_random_uuid(), null, now());
    insert into pgfs_data.step (workspace, id, branch, tool, command, arguments_hash, risk, status, started_at,
                                ended_at)
    values ({ws}, 1, 1, 'run', '{word}', '', 'low', 'done', now(), now());
    insert into pgfs_data.step_read values ({ws}, 1, '{word}');
    update pgfs_data.workspace set next_step = 2 where id = {ws};
    insert into pgfs_data.effect values ({ws}, pgfs_data.next_entry({ws}), 1, now(), '{word}', null, '/', 'undone');
    insert into pgfs_data.review values ({ws}, pgfs_data.next_entry({ws}), pgfs_data.first_version(1), 1, 0, false);
    insert into pgfs_data.drill (workspace, id, at, seconds, branch, command)
    values ({ws}, pgfs_data.next_entry({ws}), now(), 1, 'main', '{word}');
    insert into pgfs_data.bucket values ({ws}, 's3://{word}', 'no endpoint', null, null, gen_random_uuid());
    insert into pgfs_data.pack values ({ws}, 1, gen_random_uuid(), gen_random_uuid(), 'deleted');
"""


class Session:
    """Raw SQL, with none of pgfs's settings."""

    def __init__(self, loop, dsn):
        self._run = loop.run_until_complete
        self._connection = self._run(asyncpg.connect(dsn))

    def rows(self, query, *arguments):
        return [tuple(row) for row in self._run(self._connection.fetch(query, *arguments, timeout=30))]

    def column(self, query, *arguments):
        return [row[0] for row in self.rows(query, *arguments)]

    def value(self, query, *arguments):
        return self.rows(query, *arguments)[0][0]

    def execute(self, script):
        return self._run(self._connection.execute(script, timeout=30))

    def refusal(self, script):
        """The message, or None if it went through. Either way nothing is kept."""
        self.execute("begin")
        try:
            self.execute(script)
        except asyncpg.PostgresError as error:
            return f"{error.sqlstate} {error}"
        finally:
            self.execute("rollback")

    def close(self):
        self._connection.terminate()


class Landlord:
    def __init__(self, machine):
        machine.execute(
            ["psql", "-Xq", machine.run("server", "dsn").stdout.strip(),
             "-c", "create role landlord login createrole password 'keys'",
             "-c", "create database house owner landlord"]
        )  # fmt: skip
        self.machine, self.server = machine, ForeignServer(machine)
        self.dsn = self.server.uri("landlord", "keys", "house")
        self._loop, self._sessions = asyncio.new_event_loop(), []

    def furnish(self):
        self.sql = self.session(self.dsn)
        self.ours, self.theirs = self.workspace("ours", "plain"), self.workspace(SECRET, SECRET)
        with self.open(self.dsn) as ours:
            self.dsns = {access: ours.create_token(access, access).dsn for access in ("read", "write", "admin")}
        with self.open(self.dsn, SECRET) as theirs:
            theirs.create_token("write", SECRET)
        for ws, word in ((self.ours, "plain"), (self.theirs, SECRET)):
            self.sql.execute(SEEDS.format(ws=ws, word=word))

    def workspace(self, name, word):
        with ServerConnection(Dsn.parse(self.dsn)) as connection:
            branch = connection.call(workspaces.create(connection.database, name, Caller(word)))
        source = self.machine.scratch / f"source-{name}"
        source.mkdir()
        (source / word).write_text(word)
        (source / "common").write_text(COMMON)
        with self.open(self.dsn, name) as workspace:
            workspace.import_(source)
            workspace.savepoint("start", word, attachments={word: word.encode()})
            workspace.set_policy(f"# {word}\n")
            workspace.fork(word)
        return branch.workspace_id

    def open(self, dsn, name="ours"):
        return pgfs.open(name=name, dsn=dsn)

    def session(self, dsn):
        self._sessions.append(Session(self._loop, dsn))
        return self._sessions[-1]

    def relations(self, kind):
        return self.sql.column(
            "select oid::regclass::text from pg_class where relkind::text = any($1)"
            " and relnamespace::regnamespace::text in ('pgfs', 'pgfs_data') order by 1",
            list(kind),
        )

    def tables(self):
        """Each with the column that names its workspace."""
        found = dict.fromkeys(self.relations("rp"), "workspace") | {"pgfs_data.workspace": "id"}
        del found["pgfs_data.migration"]
        return found

    def contents(self, ws):
        return {
            table: set(self.sql.column(f"select t::text from {table} t where {key} = {ws}"))
            for table, key in self.tables().items()
        }

    def calls(self, ws, name):
        """A call of each function, with arguments that are valid in that workspace."""
        head = self.sql.value("select head from pgfs_data.branch where workspace = $1 and id = 1", self.theirs)
        chunk = self.sql.value("select encode(min(hash::text)::bytea, 'hex') from pgfs_data.chunk"
                               " where workspace = $1", self.theirs)  # fmt: skip
        by_name = {"ws": ws, "workspace": f"'{name}'", "spelled": f"'{name}'", "savepoint": "'start'"}
        by_name |= {"started": f"row({ws}, 3, 3, {head}, null)", "token_name": f"'{SECRET}'", "existing": "null"}
        by_name |= dict.fromkeys(["path", "file"], "'/common'") | dict.fromkeys(["ino", "ino_a", "ino_b"], 2)
        by_name |= dict.fromkeys(["tip", "version", "expected_head", "made", "base", "replaced", "part"], head)
        by_name |= {"gen": 0, "number": 0, "entry": "'common'"}
        by_type = {"integer": 1, "bigint": 1, "text": "'now'", "boolean": "false", "bytea": rf"'\x{chunk}'"}
        by_type |= {"int8multirange": f"'{{[1,{head}]}}'", "pgfs_data.access": "'read'", "name": "current_user"}
        by_type |= {"timestamp with time zone": "now()", "uuid": "gen_random_uuid()"}
        for function, kind, names, types in self.sql.rows(
            "select pronamespace::regnamespace || '.' || proname, prokind::text, proargnames,"
            " proargtypes::regtype[]::text[] from pg_proc"
            " where pronamespace::regnamespace::text in ('pgfs', 'pgfs_data') order by oid"
        ):
            given = []
            for argument, type_ in zip(names or [], types, strict=False):
                value = "'{}'" if type_.endswith("[]") else by_name.get(argument, by_type.get(type_, "null"))
                given.append(f"({value})::{type_}")
            call = f"{function}({', '.join(given)})"
            yield f"call {call}" if kind == "p" else f"select ({call})::text"

    def close(self):
        for session in self._sessions:
            with contextlib.suppress(asyncpg.InterfaceError):
                session.close()
        self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.close()
        self.machine.unmount_all()
        self.server.stop()
