"""All that programs may rely on, as names with their parts. To pin additions: python -m tests.release.surface"""

import inspect
import json
import sys
import tempfile
import uuid
from pathlib import Path

import click
import msgspec
from prometheus_client.parser import text_string_to_metric_families

import pgfs
from pgfs.cli.group import pgfs as commands
from pgfs.mcp.server import TOOLS
from pgfs.metrics.http_server import ROUTES
from scripts.reference import SHAPES
from tests.support.harness import Machine

PINNED = Path(__file__).with_name("surface.txt")
_REQUIRED = "!"
_SQL = """
    select json_object_agg(name, parts) from (
        select 'view ' || c.oid::regclass,
               array_agg(attnum || ' ' || attname || ' ' || atttypid::regtype order by attnum)
        from pg_class c join pg_attribute on attrelid = c.oid and attnum > 0
        where relnamespace = 'pgfs'::regnamespace and relkind = 'v' group by 1
        union all
        select 'function ' || oid::regprocedure,
               array['returns ' || prorettype::regtype] || array(
                   select n || ' ' || name || ' ' || coalesce(proallargtypes[n], proargtypes[n - 1])::regtype
                          || case when n <= pronargs and n > pronargs - pronargdefaults then ' optional' else '' end
                   from unnest(proargnames) with ordinality u(name, n))
        from pg_proc where pronamespace = 'pgfs'::regnamespace
    ) found(name, parts)
"""


def present(machine):
    surface = {**_python(pgfs), **_python(pgfs.aio), **_commands(commands, "pgfs"), **_tools()}
    surface |= _json() | {f"route {route}": [] for route in ROUTES}
    surface |= _metrics(machine)
    return dict(sorted((surface | json.loads(machine.psql(_SQL))).items()))


def pinned():
    lines = (line.split("\t") for line in PINNED.read_text().splitlines())
    return {name: parts for name, *parts in lines}


def breaks(old, new):
    """What a program that was written against `old` would miss."""
    found = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name in old.keys() & new.keys():
        kept = {*new[name], *(part + _REQUIRED for part in new[name])}
        found += [f"{name} has lost {part}" for part in old[name] if part not in kept]
        found += [f"{name} now needs {p}" for p in new[name] if p.endswith(_REQUIRED) and p not in old[name]]
    return sorted(found)


def _python(module):
    found = {}
    for name in module.__all__:
        spelled, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isfunction(value):
            found[spelled] = _parameters(value)
        elif inspect.isclass(value):
            found |= _members(spelled, value)
        else:
            found[spelled] = []
    return found


def _members(spelled, kind):
    """With the records that its fields hold, since those are in the JSON too."""
    bases = [f"is {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, pgfs.PgfsError)]
    found = {spelled: [*bases, f"exits {kind.exit_status}"] if issubclass(kind, pgfs.PgfsError) else []}
    for name, member in inspect.getmembers(kind):
        if inspect.isfunction(member) and (not name.startswith("_") or name.endswith(("enter__", "exit__"))):
            found[f"{spelled}.{name}"] = _parameters(member, True)
        elif isinstance(member, property) and not name.startswith("_"):
            found[spelled].append(name)
    if issubclass(kind, msgspec.Struct):
        found[spelled] += _fields(msgspec.inspect.type_info(kind), "")
    return found


def _fields(info, prefix):
    parts = []
    for field in info.fields:
        parts.append(f"{prefix}{field.name} {_shape(field.type)}")
        for inner in _leaves(field.type):
            if isinstance(inner, msgspec.inspect.StructType) and inner.cls.__name__ not in pgfs.__all__:
                parts += _fields(inner, f"{prefix}{field.name}.")
    return parts


def _leaves(info):
    inner = getattr(info, "types", None) or [
        getattr(info, name) for name in ("item_type", "value_type") if hasattr(info, name)
    ]
    return [leaf for each in inner for leaf in _leaves(each)] if inner else [info]


def _shape(info):
    if isinstance(info, msgspec.inspect.UnionType):
        return "|".join(map(_shape, info.types))
    if isinstance(info, msgspec.inspect.LiteralType):
        return type(info.values[0]).__name__
    name = info.cls.__name__ if hasattr(info, "fields") else type(info).__name__.removesuffix("Type").lower()
    return f"{name}[{_shape(info.item_type)}]" if hasattr(info, "item_type") else name


def _parameters(function, is_method=False):
    parts = ["async"] * inspect.iscoroutinefunction(function)
    given = list(inspect.signature(function).parameters.values())
    for position, each in enumerate(given[is_method:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            parts.append(f"{position} *" if each.kind == each.VAR_POSITIONAL else "**")
            continue
        default = _REQUIRED if each.default is each.empty else "" if callable(each.default) else f"={each.default!r}"
        parts.append(f"{'' if each.kind == each.KEYWORD_ONLY else f'{position} '}{each.name}{default}")
    return parts


def _commands(command, spelled):
    parts, arguments = [], 0
    for each in command.params:
        required = _REQUIRED * each.required
        if isinstance(each, click.Argument):
            parts.append(f"argument {(arguments := arguments + 1)}{required}")
            parts += [f"argument {arguments} repeats"] * (each.nargs < 0)
        else:
            parts += [f"{flag}{' VALUE' * (not each.is_flag)}{required}" for flag in (*each.opts, *each.secondary_opts)]
        parts += [f"{each.opts[-1]} {choice}" for choice in getattr(each.type, "choices", ())]
    found = {spelled: parts}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= _commands(command.get_command(context, name), f"{spelled} {name}")
    return found


def _json():
    """The fields of what the Python API also returns are pinned with that."""
    found = {}
    for command, shape in SHAPES.items():
        info = msgspec.inspect.type_info(shape)
        records = [each for each in _leaves(info) if isinstance(each, msgspec.inspect.StructType)]
        fields = [part for each in records if each.cls.__name__ not in pgfs.__all__ for part in _fields(each, "")]
        found[f"json {command}"] = [_shape(info), *fields]
    return found


def _tools():
    return {
        f"tool {name}": [field.name + _REQUIRED * field.required for field in msgspec.structs.fields(tool)]
        for name, tool in TOOLS.items()
    }


def _metrics(machine):
    """Of a mount that has every kind."""
    mount = machine.mount("measured", "-w", f"test-{uuid.uuid4().hex[:12]}", env={"PGFS_DISK_CACHE_MIB": "1"})
    mount.sh("echo one >a")
    families = text_string_to_metric_families(machine.run("-w", mount.workspace, "metrics").stdout)
    return {
        f"metric {sample.name}": [family.type, *sorted(sample.labels)]
        for family in families
        for sample in family.samples
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        machine = Machine(Path(scratch, "home"), Path(scratch).resolve())
        try:
            surface = present(machine)
        finally:
            machine.close()
    if lost := PINNED.exists() and breaks(pinned(), surface):
        sys.exit("\n".join(lost))
    PINNED.write_text("".join("\t".join([name, *parts]) + "\n" for name, parts in surface.items()))
