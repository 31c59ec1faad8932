"""Dumps a frozen sandbox's processes into a directory, and restores them. CRIU runs once for each process tree."""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Set
from pathlib import Path

import msgspec
import trio
from msgspec.structs import astuple, replace

from pgfs.daemon.sandbox import criu, jobs, process_table
from pgfs.daemon.sandbox.instance import SandboxInstance
from pgfs.daemon.sandbox.jobs import Job
from pgfs.daemon.sandbox.manager import Sandbox
from pgfs.daemon.sandbox.process_table import SandboxProcess
from pgfs.errors import PgfsError
from pgfs.model.sandboxes import Aftermath, CommandSpec, Place

_MANIFEST = "manifest.json"
_SPARE_PIDS = 1000


class _Tree(msgspec.Struct, frozen=True):
    pid: int
    command: str


class _Job(msgspec.Struct, frozen=True):
    recipe: CommandSpec
    is_displaced: bool
    streams: dict[str, bool]
    files: dict[str, tuple[int, int]]
    """The size and mode of those streams that are files."""
    trees: list[_Tree]
    ports: list[int]


class _Manifest(msgspec.Struct, frozen=True):
    jobs: list[_Job] = []
    places: list[Place] = []
    former: list[str] = []
    running: list[int] = []
    """The pids to continue after a restore. The others were stopped already before the savepoint."""
    last_pid: int = 0


async def dump(instance: SandboxInstance | None, running: list[SandboxProcess], program: str, directory: Path) -> None:
    manifest = _Manifest()
    if instance:
        trees = _trees(await instance.members())
        targets = await trio.to_thread.run_sync(
            lambda: {root: set().union(*map(process_table.descriptor_targets, tree)) for root, tree in trees.items()}
        )
        _require_apart(instance, targets)
        saved = []
        for job in instance.jobs.values():
            if roots := [root for root in trees if root.tag == job.tag]:
                saved.append(await _dump_job(instance, job, roots, targets, program, directory))
        if strays := [root.pid for root in trees if root.tag not in instance.jobs]:
            raise PgfsError(f"Process {strays[0]} is just starting or ending.", "try again")
        last = await trio.to_thread.run_sync(process_table.last_thread, [m for tree in trees.values() for m in tree])
        manifest = _Manifest(saved, instance.places, instance.former, [member.pid for member in running], last)
    (directory / _MANIFEST).write_bytes(msgspec.json.encode(manifest))


async def restore(
    sandbox: Sandbox, program: str, directory: Path, files: Set[str], unpack: Callable[[Set[str]], Awaitable[None]]
) -> Aftermath:
    """The sandbox must be closed. If a job cannot be restored, that is reported and the other jobs go on."""
    await unpack({_MANIFEST})
    manifest, result = msgspec.json.decode((directory / _MANIFEST).read_bytes(), type=_Manifest), Aftermath()
    if not manifest.jobs:
        return result
    async with _meanwhile(lambda: unpack(files - {_MANIFEST})):
        instance = await sandbox.open_for(replace(manifest.jobs[0].recipe, places=manifest.places))
        listening = await trio.to_thread.run_sync(process_table.listening_ports, "self")
    await instance.stand_in_for(manifest.former)
    online = [job for job in manifest.jobs if not job.recipe.is_offline or job.is_displaced]
    taken = sorted({port for job in online for port in job.ports} & {*listening.values()})
    if taken:
        result.notes.append(
            f"Port {taken[0]} is in use, so the processes have a network of their own, which this branch's next"
            " sandboxed runs join."
        )
    for saved in manifest.jobs:
        job = await instance.new_job(replace(saved.recipe, is_offline=bool(taken) or saved not in online))
        job.is_displaced = bool(taken) and saved in online
        if problems := await _restore_job(instance, job, saved, program, directory, manifest.last_pid + _SPARE_PIDS):
            result.problems.extend(problems)
        elif job.recipe.is_service:
            sandbox.services[job.recipe.caller.step] = job
    found = await instance.members()
    process_table.thaw([member for member in found if member.pid in manifest.running])
    result.restored.extend(await instance.describe(found))
    return result


@contextlib.asynccontextmanager
async def _meanwhile(work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Runs the work concurrently with the block. If either fails, the other still finishes."""
    failures = []

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except (PgfsError, OSError) as error:
            failures.append(error)

    async def run() -> None:
        with noting():
            await work()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        with noting():
            yield
    if failures:
        raise failures[0]


def _trees(found: list[SandboxProcess]) -> dict[SandboxProcess, list[SandboxProcess]]:
    trees: dict[SandboxProcess, list[SandboxProcess]] = {}
    roots: dict[int, SandboxProcess] = {}
    for member in found:
        root = roots[member.host_pid] = roots.get(member.parent, member)
        trees.setdefault(root, []).append(member)
    return trees


def _require_apart(instance: SandboxInstance, targets: dict[SandboxProcess, set[str]]) -> None:
    """Refuses trees that share a pipe or a socket. They are restored one by one, so each would get its own."""
    outside = {name for job in instance.jobs.values() for name in job.streams}
    counts = Counter(
        name for own in targets.values() for name in own - outside if name.startswith(("pipe:", "socket:"))
    )
    for name in (name for name, count in counts.items() if count > 1):
        first, second, *_ = (root.pid for root, own in targets.items() if name in own)
        raise PgfsError(
            f"Processes {first} and {second} share a {name.partition(':')[0]} but no parent, so they cannot be saved.",
            "start them under one shell that stays, as with pgfs run --service -- sh -c 'a | b'",
        )


async def _dump_job(
    instance: SandboxInstance,
    job: Job,
    roots: list[SandboxProcess],
    targets: dict[SandboxProcess, set[str]],
    program: str,
    directory: Path,
) -> _Job:
    trees = [
        _Tree(root.pid, process.command) for root, process in zip(roots, await instance.describe(roots), strict=True)
    ]
    outside = [f"--external={name.replace('socket:', 'unix')}" for name in job.streams if not name.startswith("pipe:")]
    options = [*outside, "--leave-stopped", "--skip-in-flight", "--ghost-limit=256M", "--ext-unix-sk"]

    async def dump_trees() -> None:
        for pid, command in map(astuple, trees):
            (images := directory / str(pid)).mkdir()
            try:
                await criu.run(
                    instance, job, [program, "dump", f"--tree={pid}", f"--images-dir={images}", *options], []
                )
            except PgfsError as error:
                raise PgfsError(f"Process {pid} ({command}) cannot be saved. {error.cause}", error.hint) from None

    async with _meanwhile(dump_trees):
        listening = await trio.to_thread.run_sync(process_table.listening_ports, roots[0].host_pid)
    ports = sorted({listening[name] for root in roots for name in targets[root] & listening.keys()})
    own = [member for member in await instance.members() if member.tag == job.tag]
    files = await trio.to_thread.run_sync(
        process_table.open_files, own, {n for n in job.streams if n.startswith("file")}
    )
    return _Job(job.recipe, job.is_displaced, job.streams, files, trees, ports)


async def _restore_job(
    instance: SandboxInstance, job: Job, saved: _Job, program: str, directory: Path, lowest_pid: int
) -> list[str]:
    problems = []
    with contextlib.ExitStack() as held:
        given = [
            _file_like(*saved.files[name], number, instance, job)
            if name in saved.files
            else _stream_like(name, is_input, instance, job)
            for number, (name, is_input) in enumerate(saved.streams.items())
        ]
        for descriptor in given:
            held.callback(os.close, descriptor)
        names = (jobs.outside_name(descriptor) or "" for descriptor in given)
        job.streams = dict(zip(names, saved.streams.values(), strict=True))
        options = [f"--inherit-fd=fd[{n}]:{name}" for n, name in enumerate(saved.streams, criu.FIRST_DESCRIPTOR)]
        options += ["--restore-detached", "--ext-unix-sk"]
        for tree in saved.trees:
            command = [program, "restore", f"--images-dir={directory / str(tree.pid)}", *options]
            try:
                await criu.run(instance, job, command, given, lowest_pid)
            except PgfsError as error:
                problems.append(f"{tree.command} (pid {tree.pid}) did not come back. {error.cause}")
    return problems


def _stream_like(name: str, is_input: bool, instance: SandboxInstance, job: Job) -> int:
    """A new stream of the same kind, as CRIU requires.

    Its old reader is gone, so output goes to a log. Input is empty.
    """
    if name.startswith("socket"):
        near, far = socket.socketpair()
        near.shutdown(socket.SHUT_WR)
        ours, theirs = near.detach(), far.detach()
    else:
        ours, theirs = os.openpty() if name.startswith("tty") else os.pipe()
    if is_input and name.startswith("pipe"):
        os.close(theirs)
        return ours
    instance.log_from(job, ours)
    return theirs


def _file_like(size: int, mode: int, number: int, instance: SandboxInstance, job: Job) -> int:
    """A new log in place of an output file. It begins with a hole, since CRIU requires the same size and mode."""
    job.log = instance.log_of(job).with_suffix(f".{number}.log")
    job.log.unlink(missing_ok=True)
    descriptor = os.open(job.log, os.O_RDWR | os.O_CREAT)
    os.fchmod(descriptor, mode)
    os.ftruncate(descriptor, size)
    return descriptor
