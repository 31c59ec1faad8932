"""Loads, checks and saves a workspace's retention settings. Only those that differ from the defaults are stored."""

import msgspec

from pgfs.errors import UsageError
from pgfs.model.retention import DAY, LONGEST_DELETED, SHORTEST_DELETED, Retention
from pgfs.policy.globs import Globs
from pgfs.store.pg.database import Database

_MOST_RULES = 200
_SHORTEST_SCHEDULE = 1
_FORMER_DEFAULTS = (["*.log", 3 * DAY], [".cache/", 3 * DAY])
"""Format 1 stored these default rules along with the user's. They are ignored, unless the key below is present."""
_AS_CHOSEN = "paths_as_chosen"
_AGE = "abs(extract(epoch from clock_timestamp() - coalesce(collected_at, created_at)))::float"
"""The seconds since gc last ran. abs() keeps a run that is dated in the future from postponing the next."""


async def load(database: Database, workspace: int) -> Retention:
    return decode(await database.value("select retention from pgfs_data.workspace where id = $1", workspace))


def decode(text: str | None) -> Retention:
    stored = msgspec.json.decode(text or "{}")
    if "paths" in stored:
        stored["paths"] = dict(rule for rule in stored["paths"] if _AS_CHOSEN in stored or rule not in _FORMER_DEFAULTS)
    return msgspec.convert(stored, Retention)


async def save(database: Database, workspace: int, retention: Retention) -> None:
    defaults = msgspec.structs.asdict(Retention())
    own = {name: value for name, value in msgspec.structs.asdict(retention).items() if value != defaults[name]}
    if "paths" in own:
        own["paths"] = list(retention.paths.items())  # jsonb would not keep their order
        own[_AS_CHOSEN] = True
    await database.fetch(
        "update pgfs_data.workspace set retention = $2 where id = $1", workspace, msgspec.json.encode(own).decode()
    )


def validate(retention: Retention) -> None:
    if not SHORTEST_DELETED <= retention.deleted <= LONGEST_DELETED:
        raise UsageError(
            f"What is deleted stays recoverable for {SHORTEST_DELETED // DAY} to {LONGEST_DELETED // DAY} days.",
            "to free it sooner, run pgfs gc --keep DURATION",
        )
    if 0 < retention.every < _SHORTEST_SCHEDULE:
        raise UsageError(f"gc can run at most every {_SHORTEST_SCHEDULE} s.", "give a longer time, or off")
    if len(retention.paths) > _MOST_RULES:
        raise UsageError(f"There may be at most {_MOST_RULES} rules for paths.", "use wider globs")
    for glob in retention.paths:
        require_glob(glob)


def require_glob(glob: str) -> None:
    if glob.startswith("!") or not glob.isprintable():
        raise UsageError(
            f"{glob!r} cannot be a rule for paths.",
            "give printable text without a leading !; to make an exception, add a later rule",
        )
    Globs([glob])


async def schedule(database: Database, workspace: int) -> tuple[float, float]:
    """The interval between runs of gc, and the time since the last run, in seconds."""
    row = await database.row(f"select retention, {_AGE} from pgfs_data.workspace where id = $1", workspace)
    return (decode(row[0]).every, row[1]) if row else (0, 0)


async def claim_run(database: Database, workspace: int, every: float = 0) -> bool:
    """Records the start of a run, unless one began within `every` seconds. Of several mounts, only one succeeds."""
    return bool(
        await database.value(
            "update pgfs_data.workspace set collected_at = clock_timestamp()"
            f" where id = $1 and ($2 = 0::float or {_AGE} >= $2) returning true",
            workspace, every,
        )
    )  # fmt: skip
