"""Finds attached databases and their URLs, dumps them, and reads their snapshots.

The tree holds the latest snapshot, so each ref has one. What the real database holds is noted in PGFS_HOME, where no
rollback changes it.
"""

import contextlib
import hashlib
import os
import posixpath
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from pgfs import config
from pgfs.api.handle import WorkspaceHandle
from pgfs.api.stored_file import StoredFile
from pgfs.daemon.services import postgres
from pgfs.errors import PgfsError, RefusedError
from pgfs.model import databases, paths
from pgfs.model.databases import DEFINITION, MANIFEST, SNAPSHOT, Address, Attachment, Manifest
from pgfs.model.dsn import Dsn
from pgfs.model.limits import DATABASES
from pgfs.model.operations import Attributes
from pgfs.model.versions import View
from pgfs.store import locks, workspaces
from pgfs.store.attached import dumps, urls
from pgfs.store.attached.probe import Probe
from pgfs.store.trees import Trees
from pgfs.util import atomic_files, sizes
from pgfs.util.decoding import UNREADABLE

_LONGEST_FILE, _MOST_LINKS, _KEPT_FILES = 1 << 20, 8, 64


class Attached(NamedTuple):
    """An attached database, as one tree has it."""

    name: str
    variable: str
    attachment: Attachment
    view: View
    manifest: Manifest | None = None
    """None only while it is being attached."""
    is_replaced: bool = False
    """A database in the branch has taken over its variable."""

    @property
    def top(self) -> bytes:
        return paths.in_tree(databases.directory_of(self.name))


class Note(msgspec.Struct, frozen=True):
    """What this machine last saw of a database."""

    mark: str = ""
    digest: str = ""
    """Of its content at that mark."""
    rows: dict[str, str] = {}
    failure: str | None = None
    seen_at: float = 0
    since: float = 0
    """As in the manifest."""


def note_of(address: Address) -> Note:
    with contextlib.suppress(OSError, *UNREADABLE):
        return msgspec.json.decode(_note_file(address).read_bytes(), type=Note)
    return Note()


def note_failure(address: Address, cause: str) -> None:
    _keep(address, replace(note_of(address), failure=cause))


class Snapshotter:
    """It keeps its connections and the small files that it has read, so a process that keeps it checks quickly."""

    def __init__(self, workspace: WorkspaceHandle, environment: Mapping[str, str] = os.environ) -> None:
        self.workspace, self.environment = workspace, environment
        self.remembered: Mapping[str, Mapping[str, str]] = {}
        """By database, the settings of a URL that an earlier caller had. They serve a caller who has none."""
        self._call = workspace.connection.call
        self._trees = Trees(workspace.connection.database, workspace.branch.workspace_id)
        self._probes: dict[Address, Probe] = {}
        self._files: dict[tuple[object, ...], bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for probe in self._probes.values():
            self._call(probe.close())

    def view(self, version: int | None = None) -> View:
        """By default of the last commit."""
        database, branch = self.workspace.connection.database, self.workspace.branch
        return self._call(self._trees.view(version or self._call(workspaces.head(database, branch)).version))

    def attached(self, view: View) -> dict[str, Attached]:
        top = self._call(self._trees.find(view, DATABASES))
        names = sorted(name.decode() for name, _, _ in self._call(self._trees.listing(view, top))) if top else []
        places = {
            name: [paths.in_tree(f"{DATABASES}/{name}/{file}") for file in (DEFINITION, f"{SNAPSHOT}/{MANIFEST}")]
            for name in names
        }
        found = self._call(self._trees.find_all(view, [path for pair in places.values() for path in pair]))
        read = {path: self._content(view, *node) for path, node in found.items()}
        defined = {name: postgres.decoded(name, read.get(pair[0], b"")) for name, pair in places.items()}
        taken = {each.variable for each in defined.values() if not each.attached}
        return {
            name: Attached(
                name, each.variable, each.attached, view, _decoded(name, read.get(places[name][1], b"")),
                each.variable in taken,
            )
            for name, each in defined.items()
            if each.attached
        }  # fmt: skip

    def url_of(self, attached: Attached) -> Dsn:
        """From the environment or the .env file, whichever names the database that was attached."""
        variable, attachment, problem = attached.variable, attached.attachment, None
        for text in filter(None, self._candidates(attached)):
            try:
                url = urls.parse(text, variable, self.environment)
                if (found := urls.address_of(url)) == attachment.address:
                    return url
                raise RefusedError(
                    f"{variable} leads to {found}, but {attached.name} is {attachment.address}.",
                    f"set it back, or run pgfs db remove {attached.name} and attach the other",
                )
            except PgfsError as error:
                problem = problem or error
        earlier = Dsn(dict(self.remembered.get(attached.name, {})))
        if not problem and earlier.settings and urls.address_of(earlier) == attachment.address:
            return earlier
        raise problem or PgfsError(
            f"{variable} is neither in the environment nor in {attachment.env_file[1:]}.", "set it in one of them"
        )

    def in_env_file(self, view: View, path: str, variable: str) -> str | None:
        """It reads the stored tree, since a mount may deny the file to the agent for which pgfs is working."""
        for _ in range(_MOST_LINKS):
            if not (node := self._call(self._trees.find_all(view, [spelled := paths.as_bytes(path)])).get(spelled)):
                return None
            if not (target := node[1].target):
                return urls.in_env_file(self._content(view, *node), variable, self.environment)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), paths.as_text(target)))
        return None

    def probe(self, url: Dsn) -> Probe:
        known = self._probes.get(address := urls.address_of(url))
        if known and known.url.settings == url.settings:
            return known
        if known:
            self._call(known.close())
        self._probes[address] = Probe(url)
        return self._probes[address]

    def digest_now(self, attached: Attached, url: Dsn) -> str:
        """Of the real database. It stores nothing."""
        address = attached.attachment.address
        with self.dumped(attached, url, unless=note_of(address).digest):
            return note_of(address).digest

    @contextlib.contextmanager
    def dumped(self, attached: Attached, url: Dsn, unless: str | None = None) -> Iterator[Path | None]:
        """Yields a new dump's directory, or None if the database has the digest `unless`.

        Others wait during the block, so that an older dump is never stored after a newer one.
        """
        attachment, probe = attached.attachment, self.probe(url)
        with locks.locked(_note_file(attachment.address).with_suffix(".lock")):
            # The mark comes before the dump, so a commit between them only costs another dump.
            note, now, mark = note_of(attachment.address), time.time(), self._call(probe.mark())
            if (note.mark, note.digest, note.failure) == (mark, unless, None):
                _keep(attachment.address, replace(note, seen_at=now))
                yield None
                return
            if (facts := self._call(probe.facts())).size > attachment.max_bytes:
                size, limit = sizes.spell(facts.size), sizes.spell(attachment.max_bytes)
                raise RefusedError(
                    f"The database has {size}, and the limit for snapshots is {limit}.",
                    "attach it with a larger --max-size if agents may wait for its dumps, or develop against a smaller"
                    " one from pgfs db create",
                )
            with scratch() as directory:
                manifest, rows = dumps.make(url, facts, directory / SNAPSHOT, note.rows)
                since = note.since if manifest.digest == note.digest else note.seen_at
                (directory / SNAPSHOT / MANIFEST).write_bytes(msgspec.json.encode(replace(manifest, since=since)))
                _keep(attachment.address, Note(mark, manifest.digest, rows, None, now, since))
                yield None if manifest.digest == unless else directory / SNAPSHOT

    @contextlib.contextmanager
    def unpacked(self, attached: Attached) -> Iterator[dumps.Dump]:
        """The snapshot, as files on the local disk."""
        assert attached.manifest
        view, connection = attached.view, self.workspace.connection
        top = self._call(self._trees.find(view, f"{databases.directory_of(attached.name)}/{SNAPSHOT}"))
        assert top
        with scratch() as directory:
            for name, inode, attributes in self._call(self._trees.listing(view, top)):
                with (directory / os.fsdecode(name)).open("wb") as file:
                    file.writelines(StoredFile(connection, self._trees, view, inode, attributes, SNAPSHOT).pieces())
            yield dumps.Dump(directory, attached.manifest.tools)

    def _candidates(self, attached: Attached) -> Iterator[str | None]:
        yield self.environment.get(attached.variable)
        yield self.in_env_file(attached.view, attached.attachment.env_file, attached.variable)

    def _content(self, view: View, inode: int, a: Attributes) -> bytes:
        if (key := (inode, a.generation, a.size, a.ctime, a.ctime_ns)) not in self._files:
            if len(self._files) >= _KEPT_FILES:
                self._files.clear()
            file = StoredFile(self.workspace.connection, self._trees, view, inode, a, DATABASES)
            self._files[key] = file.read(0, _LONGEST_FILE) if stat.S_ISREG(a.mode) else b""
        return self._files[key]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Not in /tmp, which may be held in memory. It also removes what a killed process has left."""
    top = config.private_directory("attached")
    with contextlib.ExitStack() as held:
        with locks.locked(top / "dumps.lock"):
            for left in top.glob("dump-*"):
                if not locks.is_locked(left / "lock"):
                    shutil.rmtree(left, ignore_errors=True)
            directory = Path(tempfile.mkdtemp(prefix="dump-", dir=top))
            held.enter_context(locks.locked(directory / "lock"))
        held.callback(shutil.rmtree, directory, ignore_errors=True)
        (directory / "files").mkdir(mode=0o700)
        yield directory / "files"


def _decoded(name: str, content: bytes) -> Manifest:
    try:
        return msgspec.json.decode(content, type=Manifest)
    except UNREADABLE as error:
        raise PgfsError(f"The snapshot of database {name} is damaged: {error}.", f"pgfs db remove {name}") from None


def _note_file(address: Address) -> Path:
    key = hashlib.sha256(msgspec.json.encode(address)).hexdigest()[:16]
    return config.private_directory("attached") / f"{key}.json"


def _keep(address: Address, note: Note) -> None:
    """Without its note, a database only gets one more dump."""
    with contextlib.suppress(OSError), atomic_files.replacing(_note_file(address), sync=False) as file:
        file.write(msgspec.json.encode(note))
