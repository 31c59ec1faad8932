"""A mount's writer and its committer. Both are replaced when their queue has gone to a rescue branch."""

from collections.abc import Callable

import trio

from pgfs.daemon.committer import Committer
from pgfs.daemon.holder import Holder
from pgfs.daemon.settings import Server
from pgfs.daemon.takeover import SPOOL, MountFacts
from pgfs.model.progress import Progress
from pgfs.store.writers import Writer


class Writing:
    def __init__(self, server: Server, writer: Writer, holder: Holder, facts: MountFacts) -> None:
        self._server, self._holder, self._facts = server, holder, facts
        self._take_on(writer)

    def start(self, nursery: trio.Nursery, note: Callable[[Progress], None], last_rescue: str | None) -> None:
        async def commit(writer: Writer, committer: Committer, ended: trio.Event) -> None:
            await committer.run(note)
            self._holder.drop(f"{SPOOL}{writer.id}")
            writer.let_go()
            ended.set()

        self._nursery, self._note = nursery, note
        self._holder.keep(f"{SPOOL}{self.writer.id}", self.writer.owner)
        self._facts.note(writer=self.writer.id, last_rescue=last_rescue)
        nursery.start_soon(commit, self.writer, self.committer, self._ended)

    def request(self, version: int) -> None:
        self.committer.request(version)

    async def finish(self) -> None:
        """Commits what it can, and leaves the branch."""
        self.committer.finish()
        await self._ended.wait()

    def replace(self, writer: Writer, rescue: str) -> None:
        """Call when finish() has returned."""
        self._take_on(writer)
        self.start(self._nursery, self._note, rescue)

    def _take_on(self, writer: Writer) -> None:
        self.writer, self.committer, self._ended = writer, Committer(self._server, writer), trio.Event()
