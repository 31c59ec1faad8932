"""The tools for development databases: db_query and db_diff. Neither can change one."""

import json
from itertools import chain
from typing import Annotated

from msgspec import Meta

from pgfs.api.databases import diff, queries
from pgfs.api.handle import WorkspaceHandle
from pgfs.mcp.results import BODY_BYTES, clipped, row, section
from pgfs.mcp.tool import Tool
from pgfs.model.database_changes import RowChange
from pgfs.util.text import count

_LINE_BYTES, _MOST_ROWS = 1_000, 200

Name = Annotated[str, Meta(description="As `pgfs db list` names it.")]


class DbQueryTool(Tool, frozen=True):
    """Run read-only SQL on one of the project's PostgreSQL databases, as it is now or as it was at a ref."""

    name: Name
    query: str
    at: str = "now"

    def run(self, workspace: WorkspaceHandle) -> str:
        found = queries.query_database(workspace, self.name, self.query, at=self.at)
        lines = (clipped(json.dumps(each, ensure_ascii=False, default=bytes.hex), _LINE_BYTES) for each in found.rows)
        title = f"{count(len(found.rows), 'row')} of {json.dumps(found.columns, ensure_ascii=False)}"
        return "\n".join(section(title, lines, len(found.rows), BODY_BYTES, "Use LIMIT and OFFSET.") or [title])


class DbDiffTool(Tool, frozen=True):
    """Show how a database's schema changed between two refs, and count the rows added, changed and deleted."""

    name: Name
    old: Annotated[str | None, Meta(description="By default the latest savepoint.")] = None
    new: str = "now"
    rows: Annotated[bool, Meta(description="Also show the first rows that differ.")] = False

    def run(self, workspace: WorkspaceHandle) -> str:
        shown: list[str] = []

        def keep(change: RowChange) -> None:
            if len(shown) < _MOST_ROWS:
                shown.append(clipped(row(change.describe(self.name)), _LINE_BYTES))

        found = diff.diff_database(
            workspace.history(), self.name, self.old, self.new, on_row=keep if self.rows else None
        )
        counts = (row(found.label(t.database, t.table), f"+{t.added} ~{t.changed} -{t.deleted}") for t in found.tables)
        lines, total = chain(map(row, map(found.describe, found.schema)), counts), len(found.schema) + len(found.tables)
        rest = f"For all, in the shell: pgfs db diff {found.name} v{found.old} v{found.new}"
        listed = section(found.summary, lines, total, BODY_BYTES // 2, rest) or [found.summary]
        differing = sum(each.added + each.changed + each.deleted for each in found.tables)
        title = f"{len(shown):,} of {count(differing, 'row')}:"
        return "\n".join(listed + section(title, shown, differing, BODY_BYTES // 2, f"{rest} --rows"))
