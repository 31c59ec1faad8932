"""Speaks MCP on stdin and stdout. This is the only importer of the SDK."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import anyio.to_thread
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from pgfs import __version__, chdir
from pgfs.api import discovery
from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import PgfsError, UsageError, of_system
from pgfs.mcp import database_tools, read_tools, results, write_tools
from pgfs.mcp.tool import Tool

log = logging.getLogger(__name__)

TOOLS: dict[str, type[Tool]] = {
    tool.called(): tool
    for tool in (
        write_tools.SavepointTool,
        read_tools.SavepointsTool,
        read_tools.TasksTool,
        read_tools.StepsTool,
        read_tools.LogTool,
        read_tools.DiffTool,
        read_tools.ReadTool,
        read_tools.LsTool,
        write_tools.RestoreTool,
        write_tools.RevertTool,
        write_tools.UndoTool,
        write_tools.ForkTool,
        read_tools.BranchesTool,
        write_tools.MergeTool,
        database_tools.DbQueryTool,
        database_tools.DbDiffTool,
    )
}

_CALLS_AT_ONCE = 4
_INSTRUCTIONS = (
    "This project is on pgfs, which logs every write, including shell commands' and those to git-ignored files. "
    "Take a savepoint before something risky. To undo a mistake, find it with the steps tool and revert that step: "
    "the work of others stays. Paths are relative to the project's directory. Never work around a refusal."
)


def serve(directory: str, name: str | None, dsn: str | None) -> None:
    """Until stdin closes. Each call opens the workspace anew, so the mount and the database may come and go."""
    opener = functools.partial(WorkspaceHandle.open, discovery.absolute(directory), name, chdir.absolute_dsn(dsn))
    chdir.leave_directory()
    anyio.run(_serve, opener)


async def _serve(opener: Callable[[], WorkspaceHandle]) -> None:
    limiter = anyio.CapacityLimiter(_CALLS_AT_ONCE)

    async def list_tools(_: ServerRequestContext[Any], __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_described(tool) for tool in TOOLS.values()])

    async def call_tool(_: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        # When the agent dies, a change is finished, but a read must not keep this process and its query running.
        only_reads = call.name in TOOLS and TOOLS[call.name].access == "reads"
        return await anyio.to_thread.run_sync(
            _answer, opener, call.name, call.arguments or {}, abandon_on_cancel=only_reads, limiter=limiter
        )

    server = Server(
        "pgfs", version=__version__, instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _described(tool: type[Tool]) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.access == "reads",
        destructive_hint=tool.access == "rewrites",
        idempotent_hint=tool.access == "reads",
        open_world_hint=False,
    )
    return types.Tool(name=tool.called(), description=tool.description(), input_schema=tool.schema(), annotations=hints)


def _answer(opener: Callable[[], WorkspaceHandle], name: str, arguments: Mapping[str, object]) -> types.CallToolResult:
    try:
        if name not in TOOLS:
            raise UsageError(f'There is no tool named "{name}".', f"choose from {', '.join(TOOLS)}")
        call = TOOLS[name].parse(arguments)
        with opener() as workspace:
            return _result(call.run(workspace))
    except PgfsError as error:
        return _failure(error)
    except OSError as error:
        return _failure(of_system(error))
    except Exception as error:
        log.exception("the tool %s failed", name)
        return _failure(PgfsError(f"pgfs has a bug: {error!r}.", "report it, with what the server wrote to stderr"))


def _failure(error: PgfsError) -> types.CallToolResult:
    return _result(
        f"{results.clipped(error.cause, results.BODY_BYTES)}\nhint: {results.clipped(error.hint)}", is_error=True
    )


def _result(text: str, is_error: bool = False) -> types.CallToolResult:
    content = types.TextContent(type="text", text=results.clipped(text, results.RESULT_BYTES))
    return types.CallToolResult(content=[content], is_error=is_error)
