"""Replaces some tables of one database by those of another, in one transaction. It needs no superuser.

The tables are dropped, and made anew by pg_dump's script. Meanwhile the views on them, and the foreign keys to them,
are set aside.
"""

import contextlib
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from pgfs.api.connection import ServerConnection
from pgfs.api.databases.present import client_environment
from pgfs.api.databases.schema import FIRST_USER_OID
from pgfs.api.databases.session import Session
from pgfs.daemon.services import postgres
from pgfs.errors import ConflictError, PgfsError
from pgfs.model.dsn import Dsn
from pgfs.model.sql_text import literal, quoted
from pgfs.store.attached.restores import copy_script, portable

_OPENING = """
    begin; set search_path = pg_catalog; set lock_timeout = '30s'; set statement_timeout = 0;
    set idle_in_transaction_session_timeout = 0;
"""
_NAME = "regexp_replace({}::regclass::text, '^public[.]', '')"
# A name is taken as SQL spells it, or else exactly as it is stored.
_FIND = f"""
    select {_NAME.format("c.oid")}, {_NAME.format("pg_partition_root(c.oid)")}
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and c.oid >= {FIRST_USER_OID} and relpersistence <> 't'
      and ($1 in ({_NAME.format("c.oid")}, c.oid::regclass::text)
           or not $2 and ($1 in (relname, nspname || '.' || relname) or lower($1) = {_NAME.format("c.oid")}))
"""
_FAMILY = f"""
    select coalesce(p.relid::oid, c.oid), coalesce(p.relid, c.oid::regclass)::text
    from pg_class c left join pg_partition_tree(c.oid) p on true
    where relkind in ('r', 'p') and {_NAME.format("c.oid")} = any($1)
"""
_KEYS = f"""
    select conname::text, conrelid::regclass::text, conrelid = any($1),
           {_NAME.format("coalesce(pg_partition_root(conrelid), conrelid)")},
           {_NAME.format("coalesce(pg_partition_root(confrelid), confrelid)")}, pg_get_constraintdef(oid)
    from pg_constraint where contype = 'f' and conparentid = 0 and (conrelid = any($1)) <> (confrelid = any($1))
"""
_VIEWS = """
    with recursive view(oid, depth) as (
        select unnest($1::oid[]), 0
        union
        select ev_class, depth + 1 from view, pg_depend d, pg_rewrite r
        where (refclassid, refobjid) = ('pg_class'::regclass, view.oid) and (classid, objid) = (r.tableoid, r.oid)
          and rulename = '_RETURN' and ev_class <> view.oid and depth < 100)
    select oid::regclass::text, relkind = 'm' from view join pg_class using (oid) where depth > 0
    group by oid, relkind order by max(depth) desc
"""
# What the tables depend on, such as schemas, types, functions and shared sequences; but no other table.
_NEEDED = f"""
    with recursive needed(class, oid) as (
        select 'pg_class'::regclass::oid, unnest($1::oid[])
        union
        select next.* from needed n, lateral (
            select refclassid, refobjid from pg_depend where (classid, objid) = (n.class, n.oid)
            union all
            select classid, objid from pg_depend
            where (refclassid, refobjid) = (n.class, n.oid) and deptype in ('a', 'i')
              and classid <> 'pg_rewrite'::regclass
        ) next(class, oid)
        where next.oid >= {FIRST_USER_OID} and (next.class <> 'pg_class'::regclass or next.oid in (
            select oid from pg_class where relkind in ('c', 'S', 'i'))))
    select class, oid, o.type || ' ' || o.identity, case when o.type = 'sequence' then o.identity end
    from needed, pg_identify_object(class, oid, 0) o
    where o.type in ('schema', 'type', 'function', 'extension', 'collation', 'sequence')
      and not exists (select from pg_depend where (classid, objid) = (class, oid) and deptype in ('a', 'i', 'e'))
"""
_EXISTING = f"""
    select o.type || ' ' || o.identity
    from (select tableoid, oid from pg_namespace union all select tableoid, oid from pg_type
          union all select tableoid, oid from pg_proc union all select tableoid, oid from pg_extension
          union all select tableoid, oid from pg_collation union all select tableoid, oid from pg_class) e(class, oid),
         pg_identify_object(class, oid, 0) o
    where oid >= {FIRST_USER_OID} or class = 'pg_namespace'::regclass
"""
# What a table loses when it is dropped, and what pg_dump leaves out of a dump of single tables.
_STATISTICS = "select pg_get_statisticsobjdef(oid) from pg_statistic_ext where stxrelid = any($1)"
_PUBLICATIONS = """
    select concat_ws(' ', format('alter publication %I add table only %s', pubname, prrelid::regclass),
               (select '(' || string_agg(quote_ident(attname), ', ') || ')' from pg_attribute
                where attrelid = prrelid and to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)),
               (select 'where (' || (to_jsonb(t) ->> 'rowfilter') || ')' from pg_publication_tables t
                where t.pubname = p.pubname and format('%I.%I', schemaname, tablename) = prrelid::regclass::text))
    from pg_publication_rel r join pg_publication p on p.oid = prpubid where prrelid::regclass::text = any($1)
"""
_KEY_COMMENTS = """
    select format('comment on constraint %I on %s is %L', conname, conrelid::regclass, description)
    from pg_constraint c join pg_description on (classoid, objoid) = (c.tableoid, c.oid)
    where confrelid = any($1) and conrelid <> all($1)
"""
_SEQUENCES = """
    select name, last_value, increment_by from pg_sequences, format('%I.%I', schemaname, sequencename) name
    where name = any($1)
"""
_UNLOGGED = f"select {_NAME.format('oid')} from pg_class where oid = any($1) and relpersistence = 'u'"


class Plan(NamedTuple):
    names: list[str]
    programs: Path
    replaced: list[str]
    """Those that the target has, with their partitions."""
    clearing: list[str]
    """The statements that make room."""
    needed: set[tuple[str, str]]
    """The catalog and the OID of each object that the tables need, and that the target lacks."""
    relations: list[str]
    """What to dump: the tables, their partitions, and the shared sequences that the target lacks."""
    views: list[str]
    keys: list[tuple[str, str]]
    """The statement that brings back each foreign key from another table, with that table."""
    referenced: dict[str, set[str]]
    """The other tables that the restored tables' foreign keys lead to, by the keys' names."""
    finishing: list[str]
    """The statements that follow all others."""
    unlogged: list[str]
    warnings: list[str]


def plan(connection: ServerConnection, source: Dsn, target: Dsn, wanted: Iterable[str], ref: str) -> Plan:
    with Session(connection, source) as then, Session(connection, target) as now:
        names = list(dict.fromkeys(_find((then, now), each, ref) for each in wanted))
        old, new = (dict(map(tuple, side.rows(_FAMILY, names))) for side in (then, now))
        referenced: dict[str, set[str]] = {}
        for key, _, is_from_them, _, other, _ in then.rows(_KEYS, list(old)):
            if is_from_them:
                referenced.setdefault(key, set()).add(other)
        if gone := {each for others in referenced.values() for each in others if not now.rows(_FIND, each, True)}:
            raise _conflict("A foreign key leads to a table that is gone", gone)
        views, clearing, keys = now.rows(_VIEWS, list(new)), [], []
        for key, table, is_from_them, other, _, definition in now.rows(_KEYS, list(new)):
            if not is_from_them:
                clearing.append(f"alter table {table} drop constraint {quoted(key)}")
                keys.append((f"alter table {table} add constraint {quoted(key)} {definition}", other))
        clearing += [f"drop {'materialized ' * is_stored}view {view}" for view, is_stored in views]
        clearing += [f"drop table {', '.join(new.values())}"] * bool(new)
        existing = {row[0] for row in now.rows(_EXISTING)}
        used = then.rows(_NEEDED, list(old))
        lacking = [row for row in used if row[2] not in existing]
        kept = [(then, _STATISTICS, [*old]), (now, _PUBLICATIONS, [*old.values()]), (now, _KEY_COMMENTS, [*new])]
        finishing = [row[0] for side, query, tables in kept for row in side.rows(query, tables)]
        finishing += _advances(then, now, [row[3] for row in used if row[3]])
        unlogged = sorted({row[0] for side, own in ((then, old), (now, new)) for row in side.rows(_UNLOGGED, [*own])})
        absent = _dependents(then, old) - _dependents(now, new)
        major = int(then.value("show server_version_num")) // 10_000
    needed = {(str(row[0]), str(row[1])) for row in lacking if not row[3]}
    relations = [*old.values(), *(row[3] for row in lacking if row[3])]
    programs, view_names = postgres.programs(major)[0], [view for view, _ in views]
    warning = (
        f"This leaves out what used those tables at {ref}: {', '.join(sorted(absent))}."
        " A foreign key comes back with its own table, and a view with the whole database."
    )
    return Plan(
        names, programs, list(new.values()), clearing, needed, relations, view_names, keys, referenced, finishing,
        unlogged, [warning] * bool(absent),
    )  # fmt: skip


def _advances(then: Session, now: Session, shared: list[str]) -> Iterator[str]:
    """Other tables may use these sequences too, so they only move on, past the values of the restored rows."""
    present = {name: value for name, value, _ in now.rows(_SEQUENCES, shared)}
    for name, value, step in then.rows(_SEQUENCES, shared):
        if name in present and value is not None and (present[name] is None or (value - present[name]) * step > 0):
            yield f"select pg_catalog.setval({literal(name)}, {value})"


def _dependents(side: Session, tables: Iterable[int]) -> set[str]:
    views = {f"view {row[0].removeprefix('public.')}" for row in side.rows(_VIEWS, list(tables))}
    return views | {f"foreign key {row[0]} of {row[3]}" for row in side.rows(_KEYS, list(tables)) if not row[2]}


def apply(plan: Plan, source: Dsn, target: Dsn, when_locked: Callable[[], object] | None = None) -> None:
    """`when_locked` is called before anything changes, when others can read the tables but no longer write to them."""
    views = portable(_run(plan, target, "pg_dump", *_patterns(plan.views), str(target))) if plan.views else b""
    needed = portable(_needed(plan, source)) if plan.needed else b""
    psql: list[str | Path] = [
        plan.programs / "psql",
        "-XAtq",
        "-v",
        "ON_ERROR_STOP=1",
        "-v",
        "VERBOSITY=verbose",
        "-o",
        "/dev/null",
        str(target),
    ]
    with tempfile.TemporaryFile() as said:
        # Without the last line, the end of the input rolls everything back.
        with (
            contextlib.suppress(BrokenPipeError),
            subprocess.Popen(
                psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=said, env=_environment(target)
            ) as client,
        ):
            script = client.stdin
            assert script
            assert client.stdout
            locks = [f"lock table {table} in exclusive mode;\n" for table in plan.replaced if when_locked]
            script.write("".join([_OPENING, *locks, "\\echo locked\n"]).encode())
            script.flush()
            if client.stdout.readline() and when_locked:
                when_locked()
            script.write(_script(plan.clearing) + needed)
            try:
                if plan.relations:
                    _dump_into(script, plan, source)
            except PgfsError:
                script.close()
                if not client.wait():  # otherwise psql's error came first
                    raise
            else:
                for number, (statement, _) in enumerate(plan.keys):
                    script.write(f"\\warn pgfs key {number}\n{statement};\n".encode())
                script.write(b"\\warn pgfs key none\n" + views + _script([*plan.finishing, "commit"]))
        if client.returncode:
            said.seek(0)
            raise _failure(plan, said.read().decode(errors="replace"))


def options(tables: Iterable[str]) -> list[str]:
    """The arguments of `db restore` that name these tables."""
    return [word for table in tables for word in ("--table", table)]


def _script(statements: Iterable[str]) -> bytes:
    return "".join(f"{each};\n" for each in statements).encode()


def _find(sides: Sequence[Session], given: str, ref: str) -> str:
    for is_exact in (True, False):
        found = {row[0]: row[1] for side in sides for row in side.rows(_FIND, given, is_exact)}
        if len(found) > 1:
            raise PgfsError(f"{given} may mean {' or '.join(sorted(found))}.", "give one of those")
        for name, root in found.items():
            if root and root != name:
                raise PgfsError(f"{name} is a partition of {root}.", f"restore all of it: --table {shlex.quote(root)}")
            return str(name)
    raise PgfsError(f"There is no table {given}, neither at {ref} nor now.", "pgfs db diff names the tables")


def _needed(plan: Plan, source: Dsn) -> bytes:
    """pg_dump can choose only relations by name, but pg_restore can choose anything by its OID."""
    archive = _run(plan, source, "pg_dump", "--schema-only", "--format=custom", str(source))
    lines = _run(plan, source, "pg_restore", "--list", given=archive).decode(errors="replace").splitlines()
    with tempfile.NamedTemporaryFile("w") as chosen:
        chosen.writelines(f"{words[0]}\n" for line in lines if tuple((words := line.split())[1:3]) in plan.needed)
        chosen.flush()
        return _run(plan, source, "pg_restore", "--use-list", chosen.name, "--file=-", given=archive)


def _patterns(relations: Iterable[str]) -> list[str]:
    return ["--encoding=UTF8", *(f"--table={each}" for each in relations)]


def _run(plan: Plan, dsn: Dsn, program: str, *arguments: str, given: bytes = b"") -> bytes:
    done = subprocess.run(
        [plan.programs / program, *arguments], input=given, capture_output=True, env=_environment(dsn)
    )
    if done.returncode:
        raise _has_failed(program, done.stderr)
    return done.stdout


def _dump_into(script: IO[bytes], plan: Plan, source: Dsn) -> None:
    command: list[str | Path] = [plan.programs / "pg_dump", *_patterns(plan.relations), str(source)]
    with tempfile.TemporaryFile() as said:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=said, env=_environment(source)) as dump:
            assert dump.stdout
            copy_script(dump.stdout, script)
        if dump.returncode:
            said.seek(0)
            raise _has_failed("pg_dump", said.read())


def _has_failed(program: str, said: bytes) -> PgfsError:
    cause = postgres.cause_in(said.decode(errors="replace"))
    return PgfsError(f"{program} failed, so nothing was changed{cause}.", "restore the whole database")


def _environment(dsn: Dsn) -> Mapping[str, str]:
    return client_environment(dsn) | {"LC_ALL": "C", "PGCLIENTENCODING": "UTF8"}


def _failure(plan: Plan, said: str) -> PgfsError:
    if not (error := re.search(r"ERROR:  (\w{5}): (.*)", said)):
        return PgfsError(
            f"psql failed{postgres.cause_in(said)}.", "pgfs db diff shows whether the tables were restored"
        )
    state, message = error.groups()
    if (reached := re.findall(r"^pgfs key (\w+)$", said, re.MULTILINE)) and reached[-1].isdigit():
        other = plan.keys[int(reached[-1])][1]
        return _conflict(f"A foreign key of {other} would not hold", {other})
    key = re.search(r"^CONSTRAINT NAME:  (.*)", said, re.MULTILINE)
    if state == "23503" and key and (others := plan.referenced.get(key[1])):
        return _conflict(f"The foreign key {key[1]} would not hold", others)
    if state == "55P03":
        return ConflictError("Another session is using those tables, so nothing was changed.", "end its transaction")
    detail = re.search(r"^DETAIL:  (.*)", said[error.end() :], re.MULTILINE)
    return ConflictError(
        f"Nothing was changed, since {message}{f' ({detail[1]})' if detail else ''}.",
        "add the tables that belong with these, or leave out --table to restore the whole database",
    )


def _conflict(cause: str, tables: Iterable[str]) -> ConflictError:
    return ConflictError(f"{cause}, so nothing was changed.", f"add {shlex.join(options(sorted(tables)))}")
