"""Keeps a sandbox's processes in step with its files across savepoints, rollbacks, edits and forks."""

import contextlib
import logging
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Set
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from pgfs import config, processes
from pgfs.daemon.background_queries import BackgroundQueries
from pgfs.daemon.control import protocol
from pgfs.daemon.live.tree_changes import LiveBranch
from pgfs.daemon.registry import Record
from pgfs.daemon.sandbox import criu, process_dumps
from pgfs.daemon.sandbox.instance import SandboxInstance
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.sandbox.process_table import SandboxProcess
from pgfs.errors import PgfsError
from pgfs.history import process_images, refs, sandbox_layer, savepoints
from pgfs.history.edits.rollback import RollbackRequest
from pgfs.history.process_images import Image
from pgfs.model.changes import Rollback
from pgfs.model.refs import Ref, spelled_as
from pgfs.model.sandboxes import Aftermath
from pgfs.model.savepoints import Savepoint
from pgfs.store import local_files, quotas
from pgfs.store.pins import Pin

log = logging.getLogger(__name__)


class CheckpointRestore:
    def __init__(self, record: Record, sandbox: Sandbox, live: LiveBranch, queries: BackgroundQueries) -> None:
        self._record, self._sandbox, self._live, self._queries = record, sandbox, live, queries
        self._database, self._workspace = queries.database, record.branch.workspace_id

    async def save(self, request: protocol.Save) -> Savepoint:
        """Takes a savepoint with processes. They stay frozen only until they are dumped and the files are committed."""
        program = await trio.to_thread.run_sync(criu.program)
        await self._queries.run_once(
            lambda: quotas.require_room(self._database, self._record.branch, "a savepoint with processes")
        )
        if request.name is not None:
            await self._live.query(
                lambda: savepoints.require_free(self._database, self._record.branch, request.name or "")
            )
        async with self._sandbox.taking_turn():
            with self._scratch() as directory:
                async with self._frozen() as running:
                    await process_dumps.dump(self._sandbox.instance, running, program, directory)
                    version, at = await self._live.settled_head(), datetime.now(UTC)

                async def store() -> Savepoint:
                    async with Pin(self._database, self._workspace, None):
                        image = await process_images.store(self._database, self._workspace, directory, _signing_key())
                        attached = [*msgspec.json.decode(request.extras.attachments), image]
                        extras = replace(request.extras, attachments=msgspec.json.encode(attached).decode())
                        described = request.name, request.message, request.caller.actor, extras, at
                        return await savepoints.create(self._database, self._record.branch, version, *described)

                return await self._queries.run_once(store)

    async def roll_back(self, order: RollbackRequest, perform: Callable[[], Awaitable[Rollback]]) -> Rollback:
        async with self._sandbox.taking_turn():
            result, image = Aftermath(), None
            async with self._frozen():
                report = await perform()
                with _noting(result, "The sandbox was not brought in step with the files."):
                    image = await self._live.query(
                        lambda: process_images.find(self._database, self._workspace, report.ref, int(report.target))
                    )
                    if instance := self._sandbox.instance:
                        image = await self._prune(instance, order, report, image, result)
            if image:
                await self._restore(image, result)
        if result == Aftermath():
            return report
        gone = {process.host_pid for process in result.stopped}
        return replace(
            report, processes=result, open_for_writing=[h for h in report.open_for_writing if h.pid not in gone]
        )

    async def would_stop(self, order: RollbackRequest, ref: Ref, target: int) -> set[int]:
        """The pids of the sandboxed processes that the rollback would end anyway."""
        if not (instance := self._sandbox.instance):
            return set()
        image = await self._live.query(lambda: process_images.find(self._database, self._workspace, ref.text, target))
        doomed, _ = await self._doomed(instance, await instance.members(), order, ref, target, image)
        return {member.host_pid for member in doomed}

    async def follow_edit(self, before: int, after: int, is_purge: bool) -> None:
        """Renews the sandbox's overlay if a change of the tree has touched its layer."""
        if self._sandbox.instance and (before != after or is_purge):
            async with self._sandbox.taking_turn():
                try:
                    if (instance := self._sandbox.instance) and (
                        is_purge or await self._has_layer_changed(before, after)
                    ):
                        async with instance.frozen():
                            await instance.renew()
                except PgfsError as error:
                    log.warning("the sandbox may show files as they were before an edit: %s", error.cause)

    async def resume(self, request: protocol.Resume) -> Aftermath:
        result = Aftermath()
        async with self._sandbox.taking_turn():
            image = await self._live.query(
                lambda: process_images.find(self._database, self._workspace, request.savepoint, request.version)
            )
            if image and not self._sandbox.instance:
                await self._restore(image, result)
        return result

    async def _prune(
        self,
        instance: SandboxInstance,
        order: RollbackRequest,
        report: Rollback,
        image: Image | None,
        result: Aftermath,
    ) -> Image | None:
        """Kills the processes that the rollback takes back. Returns the image, if it can be restored."""
        found, ref = await instance.members(), spelled_as(order.ref, report.ref)
        doomed, obstacle = await self._doomed(instance, found, order, ref, int(report.target), image)
        if obstacle:
            result.problems.append(f"The saved processes did not come back, since {obstacle}.")
            image = None
        result.stopped.extend(await instance.describe(doomed))
        if len(doomed) == len(found):
            await self._sandbox.close_instance()
        else:
            await instance.kill(doomed)
            if report.version and await self._has_layer_changed(int(report.before), int(report.version)):
                await instance.renew()
        return image

    async def _doomed(
        self,
        instance: SandboxInstance,
        found: list[SandboxProcess],
        order: RollbackRequest,
        ref: Ref,
        target: int,
        image: Image | None,
    ) -> tuple[list[SandboxProcess], str | None]:
        """The processes that a rollback kills, and the reason why it cannot restore the image, if there is one."""
        asker, obstacle = {each.pid for each in processes.lineage(order.caller.pid or 0)}, None
        spared = {each for each in found if each.host_pid in asker or not _may_stop(instance, each, order)}
        if image and not spared:
            return found, None
        if image:
            is_inside = asker & {each.host_pid for each in spared}
            obstacle = "the rollback was asked from inside" if is_inside else "other actors' processes are running"
        since = await self._live.query(lambda: refs.instant(self._database, self._record.branch, ref, target))
        services = {job.tag for job in self._sandbox.services.values()}
        return [m for m in found if m not in spared and (m.started_at > since or m.tag in services)], obstacle

    async def _restore(self, image: Image, result: Aftermath) -> None:
        with _noting(result, "The saved processes did not come back."), self._scratch() as directory:
            program = await trio.to_thread.run_sync(criu.program)

            async def unpack(names: Set[str]) -> None:
                await self._queries.run_once(
                    lambda: process_images.unpack(
                        self._database, self._workspace, image, names, directory, _signing_key()
                    )
                )

            restored = await process_dumps.restore(self._sandbox, program, directory, image.files.keys(), unpack)
            for field in ("restored", "problems", "notes"):
                getattr(result, field).extend(getattr(restored, field))

    async def _has_layer_changed(self, old: int, new: int) -> bool:
        return await self._live.query(lambda: sandbox_layer.may_differ(self._database, self._workspace, old, new))

    @contextlib.asynccontextmanager
    async def _frozen(self) -> AsyncIterator[list[SandboxProcess]]:
        if not self._sandbox.instance:
            yield []
            return
        async with self._sandbox.instance.frozen() as running:
            yield running

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        directory = self._record.directory / "processes"
        shutil.rmtree(directory, ignore_errors=True)
        try:
            directory.mkdir(0o700)
            yield directory
        except OSError as error:
            raise PgfsError(f"Cannot keep the processes in {directory}: {error.strerror}.", "pgfs doctor") from None
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _may_stop(instance: SandboxInstance, member: SandboxProcess, order: RollbackRequest) -> bool:
    job = instance.jobs.get(member.tag or 0)
    return not order.only_own or (job is not None and job.recipe.caller.actor == order.caller.actor)


@contextlib.contextmanager
def _noting(result: Aftermath, outcome: str) -> Iterator[None]:
    """Reports an error as a problem in `result`. The files are rolled back already, so the rollback must not fail."""
    try:
        yield
    except PgfsError as error:
        result.problems.append(f"{outcome} {error.cause}")


def _signing_key() -> bytes:
    """This machine's key for process images, made on first use.

    CRIU runs as root, so it restores only images signed here.
    """
    path = config.private_directory("keys") / "processes"
    if not path.exists():
        local_files.create(draft := path.with_suffix(f".{os.urandom(4).hex()}"), os.urandom(32))
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
        local_files.sync_names(path.parent)
    return path.read_bytes()
