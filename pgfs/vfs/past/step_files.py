"""Answers for .pgfs/steps/N/, whose files hold what `pgfs diff --step N` and `pgfs steps N --json` give the reader."""

import errno
import hashlib
import re
import stat

import msgspec

from pgfs.history.journal import policies, steps
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.changes import Difference
from pgfs.store.pg.database import Database
from pgfs.util.lru_cache import LruCache
from pgfs.vfs.callers import Credentials
from pgfs.vfs.gate import refusal
from pgfs.vfs.past.access import Access, Asker, is_other_user
from pgfs.vfs.past.commands import Commands, Outcome
from pgfs.vfs.past.nodes import Node, Nodes, own_attributes
from pgfs.vfs.past.reader import PastReader
from pgfs.vfs.past.resolver import RefResolver
from pgfs.vfs.past.trees import AT

_DIFF, _ENTRY = b"diff", b"step.json"
_NUMBER = re.compile(rb"[1-9][0-9]{0,17}")
_MOST_BYTES = 16 << 20
"""Of one file, and of all that are cached."""
_KEY_BYTES = 1000
_TOO_LARGE = b"# This patch is larger than %d MiB, so only its paths are listed.\n" % (_MOST_BYTES >> 20)
_REFUSED = 3


class StepFiles:
    def __init__(
        self,
        nodes: Nodes,
        source: PastReader,
        resolver: RefResolver,
        access: Access,
        commands: Commands,
        database: Database,
        branch: Branch,
    ) -> None:
        self._nodes, self._source, self._resolver, self._access = nodes, source, resolver, access
        self._commands, self._database, self._branch = commands, database, branch
        self.forget()

    def forget(self) -> None:
        """Commands that are still running end up in the old cache."""
        self._made = LruCache[object, Outcome](_MOST_BYTES)

    async def directories(self, number: int) -> list[Node]:
        await self._resolver.present()
        found = await self._source.fetch(lambda: steps.numbers(self._database, self._branch))
        return [Node.directory("step", number, b"%d" % step, step=step) for step in found]

    async def directory(self, number: int, name: bytes) -> Node | None:
        if known := self._nodes.known(number, name):
            return known
        exists = _NUMBER.fullmatch(name) and await self._progress(int(name))
        return Node.directory("step", number, name, step=int(name)) if exists else None

    async def names(self, step: int) -> list[bytes]:
        return _names(await self._progress(step))

    async def file(self, credentials: Credentials, number: int, name: bytes) -> Node | None:
        """A file that cannot be made is empty, and opening it gives the error."""
        step = self._nodes[number].step
        if name not in await self.names(step):
            return None
        asker = await self._access.asker(credentials, b"")
        outcome = await self._outcome(asker, step, name)
        attributes = own_attributes(stat.S_IFREG | 0o444, len(outcome.output))
        return Node("step file", number, name, attributes, _variant(outcome), step=step)

    async def open(self, credentials: Credentials, asker: Asker, node: Node) -> bytes:
        if node.name == _DIFF and is_other_user(credentials):
            await self._require_readable(credentials, asker, node.step)
        content = await self.content(asker, node)
        await self._access.note_read(credentials, 0, b"steps/%d/%s" % (node.step, node.name))
        return content

    async def content(self, asker: Asker, node: Node) -> bytes:
        """Always what this asker may see. If the node stands for other content, ESTALE has the kernel look again."""
        outcome = await self._outcome(asker, node.step, node.name)
        content = _successful(outcome)
        if _variant(outcome) != node.variant:
            raise refusal(errno.ESTALE)
        return content

    async def _outcome(self, asker: Asker, step: int, name: bytes) -> Outcome:
        """It is cached for one actor, under one policy, and for as long as the step has not moved on."""
        head = await self._resolver.present()
        rules_as_of = head if self._access.has_unreadable_paths(asker) else None  # a rename can make a file unreadable
        caller, made = asker.caller, self._made
        policy, _ = await self._source.fetch(lambda: policies.overseers(self._database, self._branch))
        key = step, name, caller.actor, caller.is_agent, policy, rules_as_of, await self._progress(step)
        if (outcome := made.get(key)) is None:
            outcome = await (self._patch if name == _DIFF else self._entry)(asker, step)
            if outcome.status == 0:
                made.put(key, outcome, len(outcome.output) + _KEY_BYTES)
        return outcome

    async def _patch(self, asker: Asker, step: int) -> Outcome:
        if len((patch := await self._diff(asker, step)).output) <= _MOST_BYTES:
            return patch
        listed = await self._diff(asker, step, "--name-status")
        lines = (b"# " + line for line in listed.output.splitlines(keepends=True))
        return listed if listed.status else Outcome(listed.status, _TOO_LARGE + b"".join(lines))

    async def _entry(self, asker: Asker, step: int) -> Outcome:
        listed = await self._commands.read(asker.caller, ["steps", str(step), "--json"], _MOST_BYTES)
        if listed.status != 0:
            return listed
        (entry,) = msgspec.json.decode(listed.output, type=list[msgspec.Raw])
        return Outcome(0, msgspec.json.format(entry, indent=2) + b"\n")

    async def _diff(self, asker: Asker, step: int, *options: str) -> Outcome:
        return await self._commands.read(asker.caller, ["diff", "--step", str(step), *options], _MOST_BYTES)

    async def _require_readable(self, credentials: Credentials, asker: Asker, step: int) -> None:
        changed = msgspec.json.decode(_successful(await self._diff(asker, step, "--json")), type=list[Difference])
        wanted = [paths.in_tree(path) for each in changed for path in (each.path, each.old_path) if path]
        for ref in (b"step:%d^" % step, b"step:%d" % step):
            if (version := await self._resolver.version((AT, ref), None)) is None:
                raise refusal(errno.EIO)
            await self._access.require_readable(credentials, version, wanted)

    async def _progress(self, step: int) -> steps.Progress | None:
        return await self._source.fetch(lambda: steps.progress(self._database, self._branch.workspace_id, step))


def _names(progress: steps.Progress | None) -> list[bytes]:
    return [] if progress is None else [_ENTRY] if progress.is_thinned else [_DIFF, _ENTRY]


def _variant(outcome: Outcome) -> str:
    return hashlib.sha256(outcome.output).hexdigest()


def _successful(outcome: Outcome) -> bytes:
    if outcome.status != 0:
        raise refusal(errno.EACCES if outcome.status == _REFUSED else errno.EIO)
    return outcome.output
