"""Requests on the parts of .pgfs that are in no stored tree. It passes each to the module for that part."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from pgfs.model.limits import MAX_NAME_BYTES
from pgfs.model.operations import Attributes
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.past import control_requests
from pgfs.vfs.past.access import Access, Asker
from pgfs.vfs.past.control_files import Answering, ControlFiles
from pgfs.vfs.past.history_files import HistoryFiles
from pgfs.vfs.past.nodes import UNSIZED, Node, Nodes, own_attributes
from pgfs.vfs.past.step_files import StepFiles
from pgfs.vfs.past.trees import TOP
from pgfs.vfs.recovery_log import RecoveryTable

_README = Path(__file__).with_name("README.txt").read_bytes()

Listed = Node | bytes
"""A name alone is a file that is made when it is looked up."""


class OpenFile(msgspec.Struct, array_like=True):
    """A row of the recovery log."""

    node: int
    asker: Asker
    result: int = 0
    """For a control file, the result that it reads."""


class GeneratedFiles:
    def __init__(
        self,
        nodes: Nodes,
        files: RecoveryTable[OpenFile],
        access: Access,
        history: HistoryFiles,
        steps: StepFiles,
        control: ControlFiles,
    ) -> None:
        self.nodes, self.control = nodes, control
        self._files, self._access, self._history, self._steps = files, access, history, steps
        self._contents: dict[int, bytes] = {}
        """Of the open files of steps. After a takeover they are made again."""
        readme = Node("readme", TOP, b"README", own_attributes(stat.S_IFREG | 0o444, len(_README)))
        directories = Node.directory("history", TOP, b"history"), Node.directory("steps", TOP, b"steps")
        self._in_top = {node.name: node for node in (readme, *directories)}

    async def lookup(self, credentials: Credentials, directory: int, name: bytes) -> tuple[int, Attributes] | None:
        if len(name) > MAX_NAME_BYTES:
            raise refusal(errno.ENAMETOOLONG)
        node = await self._find(credentials, directory, name)
        return self.nodes.count_lookup(node) if node else None

    async def _find(self, credentials: Credentials, directory: int, name: bytes) -> Node | None:
        if directory == TOP:
            is_control = name in control_requests.NAMES
            return await self.control.file(credentials, name) if is_control else self._in_top.get(name)
        match self.nodes[directory].kind:
            case "history":
                return await self._history.lookup(credentials, directory, name)
            case "steps":
                return await self._steps.directory(directory, name)
            case "step":
                await self._access.require_control(credentials)
                return await self._steps.file(credentials, directory, name)
        return None

    async def listing(self, directory: int) -> Sequence[Listed]:
        if directory == TOP:
            return [*self._in_top.values(), *control_requests.NAMES]
        match (node := self.nodes[directory]).kind:
            case "history":
                return await self._history.versions(directory)
            case "steps":
                return await self._steps.directories(directory)
            case "step":
                return await self._steps.names(node.step)
        return []

    def offer(self, entry: Listed, emit: Callable[[bytes, int, Attributes], bool]) -> bool:
        """Gives the kernel one name of a listing. False if there was no room."""
        if isinstance(entry, bytes):
            return emit(entry, UNSIZED, self.nodes[UNSIZED].attributes)
        number, attributes = self.nodes.count_lookup(entry)
        if not (has_room := emit(entry.name, number, attributes)):
            self.nodes.forget(number, 1)
        return has_room

    async def open(self, credentials: Credentials, number: int, flags: int, answering: Answering) -> tuple[int, bool]:
        """Returns the handle, and whether the kernel must pass on each read and write as it is."""
        node, writes = self.nodes[number], bool(flags & (os.O_ACCMODE | os.O_TRUNC))
        if writes and node.kind != "control":
            raise refusal(errno.EROFS)
        file, content = OpenFile(number, await self.control.asker(credentials, node.name)), None
        match node.kind:
            case "control":
                if writes:
                    await self.control.admit(credentials)
                file.result = self.control.last_result(credentials, file.asker, node.name)
            case "version":
                await self._history.admit(credentials, node)
            case "step file":
                await self._access.require_control(credentials)
                content = await self._steps.open(credentials, file.asker, node)
        if self.nodes[number].kind == "purged":
            raise refusal(errno.ESTALE)
        answering()
        self._files.put(handle := next(self.nodes.free_numbers), file)
        if writes:
            self.control.open_for_writing(handle)
        if content is not None:
            self._contents[handle] = content
        return handle, node.kind == "control"

    async def read(self, handle: int, offset: int, length: int) -> bytes:
        file = self._files[handle]
        match (node := self.nodes[file.node]).kind:
            case "version":
                return await self._history.read(node, offset, length)
            case "step file":
                content = self._contents.get(handle) or await self._steps.content(file.asker, node)
            case "control":
                content = self.control.text(file.result)
            case "readme":
                content = _README
            case _:
                raise refusal(errno.EIO)
        return content[offset : offset + length]

    async def write(self, handle: int, offset: int, data: bytes, answering: Answering) -> int:
        file = self._files[handle]
        result, failure = await self.control.write(
            handle, file.asker, self.nodes[file.node].name, offset, data, answering
        )
        if result:
            file.result = result
            self._files.touch(handle)
        if failure:
            raise refusal(failure)
        return len(data)

    def release(self, handle: int) -> None:
        self._files.remove(handle)
        self._contents.pop(handle, None)
        self.control.release(handle)

    def open_versions(self) -> set[int]:
        return {self.nodes[file.node].version for file in self._files.values()} - {0}

    def forget(self) -> list[int]:
        """After a purge. Returns the inodes that the kernel must drop."""
        self._contents.clear()
        self._steps.forget()
        self.control.forget()
        return self.nodes.purge()
