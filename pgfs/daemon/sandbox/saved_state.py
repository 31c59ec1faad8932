"""A sandbox's state in the recovery log, for the mount's next daemon."""

import os
from pathlib import Path

import msgspec

from pgfs.daemon.sandbox.jobs import Job
from pgfs.daemon.sandbox.process_table import SandboxProcess
from pgfs.model.sandboxes import CommandSpec, Place
from pgfs.processes import Birth


class SavedJob(msgspec.Struct):
    recipe: CommandSpec
    tag: int
    leader: int | None
    command: SandboxProcess | None
    returncode: int | None
    streams: dict[str, bool]
    log: bytes | None
    is_displaced: bool
    is_starting: bool
    client: Birth | None

    @classmethod
    def of(cls, job: Job) -> "SavedJob":
        return cls(
            job.recipe, job.tag, job.leader, job.command, job.returncode if job.ended.is_set() else None, job.streams,
            os.fsencode(job.log) if job.log else None, job.is_displaced, job.is_starting, job.client,
        )  # fmt: skip

    def restored(self) -> Job:
        job = Job(self.recipe, self.tag, self.leader, returncode=self.returncode or 0, streams=self.streams)
        job.command, job.client = self.command, self.client
        job.is_displaced, job.is_starting = self.is_displaced, self.is_starting
        job.log = Path(os.fsdecode(self.log)) if self.log else None
        if self.returncode is not None:
            job.ended.set()
        return job


class SavedInstance(msgspec.Struct):
    keeper: Birth
    places: list[Place]
    former: list[bytes]
    is_frozen: bool
    jobs: list[int]
    credentials: tuple[str, ...]
    hidden: set[bytes]


class SavedSandbox(msgspec.Struct):
    jobs: list[SavedJob]
    """The other fields refer to jobs by their index in this list."""
    box: SavedInstance | None
    services: list[int]
    attended: dict[int, int]
