"""`pgfs log`: the operations on a branch's timeline, with each edit folded into one entry."""

import stat
from collections import Counter
from collections.abc import AsyncIterator
from operator import itemgetter

from msgspec.structs import replace

from pgfs.errors import PgfsError
from pgfs.history import refs
from pgfs.history.databases.log_entries import DatabaseEntries
from pgfs.history.search import log_selection
from pgfs.history.search.log_selection import LogSelection
from pgfs.history.trees import content_equality
from pgfs.model.branches import Branch
from pgfs.model.edits import Detail
from pgfs.model.history import LogEntry
from pgfs.model.limits import ASIDE_PREFIX, DATABASES
from pgfs.model.refs import Ref
from pgfs.store.pg.database import Database, Row
from pgfs.util.ranges import Ranges

_ATTRIBUTE_KINDS = ("chmod", "chown", "setxattr")
_NO_DETAIL = Detail()
_ASIDE = "/" + ASIDE_PREFIX


async def bound(database: Database, branch: Branch, ref: Ref) -> int:
    """The last version on the timeline that a ref covers. For another branch, that is the last which both share."""
    if (moment := await refs.moment(database, ref)) and await database.value(
        "select $3 < at and not exists (select from pgfs_data.versions_at($1, $2, $3, $4, false))"
        " from pgfs_data.log_forwards($1, 0) limit 1",
        branch.workspace_id, branch.id, moment, ref.present,
    ):  # fmt: skip
        return 0
    shared: int = await database.value(
        "select upper(pgfs_data.timeline($1, $2) * pgfs_data.view_of($1, $3)) - 1",
        branch.workspace_id, branch.id, await refs.locate(database, branch, ref),
    )  # fmt: skip
    return shared


async def head(database: Database, branch: Branch) -> int:
    query = "select head from pgfs_data.branch where workspace = $1 and id = $2 and deleted_at is null"
    version: int | None = await database.value(query, branch.workspace_id, branch.id)
    if version is None:
        raise PgfsError(f"{branch} has been deleted.", "pgfs branches")
    return version


async def entries(database: Database, branch: Branch, wanted: LogSelection) -> AsyncIterator[list[LogEntry]]:
    """A page at a time."""
    summary = DatabaseEntries(is_newest_first=not wanted.oldest_first)
    async for page in _entries(database, branch, wanted):
        yield summary.of(page) if wanted.path == "/" else page


async def _entries(database: Database, branch: Branch, wanted: LogSelection) -> AsyncIterator[list[LogEntry]]:
    edit: _EditSummary | None = None
    async for versions in log_selection.pages(database, branch, wanted):
        rows = await _rows(database, branch, versions, wanted)
        folded = list({row["edit"] for row in rows if row["edit"] and not wanted.expand})
        headers = {row["version"]: row for row in await _rows(database, branch, folded, wanted)} if folded else {}
        page = []
        for row in rows:
            if edit and row["edit"] != edit.header["version"]:
                page.append(edit.entry())
                edit = None
            if row["edit"] in headers:
                edit = edit or _EditSummary(headers[row["edit"]], wanted.path)
                edit.add(row)
            elif row["effect"] == "modified" and await content_equality.was_kept(
                database, branch.workspace_id, wanted.path, row["replaced"], row["source"]
            ):
                page.append(replace(_entry(row, wanted.path), change=None))
            else:
                page.append(_entry(row, wanted.path))
        yield page
    if edit:
        yield [edit.entry()]


class _EditSummary:
    """Sums up the operations of one edit that concern the log's path."""

    def __init__(self, header: Row, path: str) -> None:
        self.header, self._path = header, path
        self._changes: Counter[str] = Counter()
        self._own: list[Row] = []
        """The operations on the path itself. Without any, up to two below it, since a single changed file is named."""
        self._has_own = False

    def add(self, row: Row) -> None:
        if change := _counted_change(row):
            self._changes[change] += 1
        is_own = not any((row[end] or "").startswith(self._path + "/") for end in ("path", "old_path"))
        if is_own and not self._has_own:
            self._has_own, self._own = True, []
        if is_own or (change and not self._has_own and len(self._own) < 2):
            self._own.append(row)

    def entry(self) -> LogEntry:
        entry = replace(_entry(self.header, self._path), path=self._path, changes=dict(sorted(self._changes.items())))
        parts = sorted(self._own, key=lambda row: row["version"])
        changes = [change for row in parts if (change := _counted_change(row))]
        lasting = [row for row in parts if _ASIDE not in row["path"]]
        if not lasting or len(changes) != self._changes.total() or (len(parts) > 1 and not self._has_own):
            return entry
        path = former = lasting[-1]["path"]
        for row in reversed(parts):
            if row["old_path"] and f"{former}/".startswith(row["path"] + "/"):
                former = row["old_path"] + former.removeprefix(row["path"])
        if changes[-1:] == ["created"] and "deleted" in changes:
            changes.append("modified")
        return replace(
            entry, path=path, old_path=None if former == path else former, size=lasting[-1]["size"],
            change=changes[-1] if changes else None,
        )  # fmt: skip


def _counted_change(row: Row) -> str | None:
    """Ignores a rename to a temporary name from Draft.step_aside(). _rows() counts the same way."""
    if row["kind"] == "rename" and _ASIDE in row["path"]:
        return None
    return "modified" if row["kind"] in _ATTRIBUTE_KINDS else row["change"]


def _entry(row: Row, path: str) -> LogEntry:
    detail = Detail.decode(row["detail"]) if row["detail"] else _NO_DETAIL
    source = None if row["source"] is None else str(row["source"])
    starts_segment, effect = row["starts_segment"], row["effect"]
    return LogEntry(
        str(row["version"]), row["at"], row["kind"], path if starts_segment else row["path"], row["old_path"],
        row["size"], row["actor"], row["process"], row["pid"], row["step"], row["in_effect"], row["branch"],
        effect or row["change"], row["savepoints"] or [],
        target=source if starts_segment else None,
        source=None if starts_segment else source,
        source_branch=row["source_branch"],
        source_savepoint=row["source_savepoint"],
        reverses=None if detail.reverses is None else str(detail.reverses),
        databases=list(detail.databases),
        changes=None if row["changes"] is None else dict(sorted(row["changes"])),
        via=row["via"],
        thinned=row["thinned"],
    )  # fmt: skip


async def _rows(database: Database, branch: Branch, versions: list[int], wanted: LogSelection) -> list[Row]:
    """Most operations are plain writes, so each look-up is guarded by a test that needs none."""
    stretches = tuple((first, end - 1) for first, end in Ranges((version, version + 1) for version in sorted(versions)))
    rows = await database.fetch(
        f"""
        with saved as materialized (
            select version, array_agg(name order by created_at) as names
            from pgfs_data.savepoints_of($1, $2) group by version
        ), page as materialized (
            select (select pgfs_data.view_of($1, head) from pgfs_data.branch where workspace = $1 and id = $2) as view,
                   (select range_agg(int8range(version, version, '[]')) from saved) as saved,
                   (select range_agg(int8range(version, version + span, '(]')) from pgfs_data.log_edits($1)
                    where version < upper($3::int8multirange) and version + span >= lower($3)
                      and ($5 or kind <> 'edit')) as edits,
                   pgfs_data.last_thinned($1, $3) is not null as has_thinned
        )
        select o.version, o.at, o.kind, o.path, o.old_path, o.actor, o.process, o.pid, o.step, o.change, o.detail,
               case when o.mode >> 12 <> {stat.S_IFDIR >> 12} then o.size end as size,
               o.version <@ page.view as in_effect, o.branch,
               case when o.version + case when $5 then 0 else coalesce(o.span, 0) end <@ page.saved then (
                   select names from saved where version = o.version + case when $5 then 0 else coalesce(o.span, 0) end
               ) end as savepoints,
               e.version as edit, e.kind as via, s.number is not null as starts_segment,
               coalesce(s.base, o.source) as source,
               case when coalesce(s.base, o.source) <@ page.saved then (
                   select names[1] from saved where version = coalesce(s.base, o.source)
               ) end as source_savepoint,
               pgfs_data.branch_name_of($1, coalesce(s.base, o.source)) as source_branch,
               case when page.has_thinned or coalesce(e.version, o.span) is not null
                    then pgfs_data.is_thinned_at($1, o.version) else false end as thinned,
               case when o.span is not null and $4 = '/' and not pgfs_data.is_thinned($1, o.version) then array(
                   select (change, count(*)) from (
                       select case when p.kind = any ($6) then 'modified' else p.change end as change
                       from pgfs_data.log_in($1, multirange(int8range(o.version, o.version + o.span, '(]'))) p
                       where (p.kind <> 'rename' or strpos(p.path, $7) = 0) and not p.path ^@ '{DATABASES}/'
                   ) parts where change is not null group by change
               ) end as changes,
               case when s.replaced is not null and $4 <> '/' then (
                   select case when r.inode is null then 'deleted'
                               when pgfs_data.find($1, $4, before) is null then 'created' else 'modified' end
                   from pgfs_data.view_of($1, s.replaced) before,
                        pgfs_data.rollback_effect($1, $4, before, pgfs_data.view_of($1, o.version), true) r
               ) end as effect, s.replaced
        from page cross join unnest($3) stretch
        cross join lateral (select o.*, branch from pgfs_data.branch_name_of($1, lower(stretch)) branch,
                                                    pgfs_data.log_in($1, multirange(stretch)) o offset 0) o
        left join lateral (select * from pgfs_data.edit_around($1, o.version)
                           where o.version <@ page.edits offset 0) e on true
        left join lateral (select * from pgfs_data.segment
                           where o.version = pgfs_data.first_version(pgfs_data.segment_of(o.version))
                             and workspace = $1 and number = pgfs_data.segment_of(o.version) offset 0) s on true
        """,
        branch.workspace_id, branch.id, stretches, wanted.path, wanted.expand, _ATTRIBUTE_KINDS, _ASIDE,
    )  # fmt: skip
    return sorted(rows, key=itemgetter(0), reverse=not wanted.oldest_first)
