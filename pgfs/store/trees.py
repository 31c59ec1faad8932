"""Reads the tree of a version: its attributes, listings and content.

Each query calls `pgfs_data.readable` itself, so that gc cannot thin the tree between the check and the read.
"""

import stat
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pgfs.errors import DamageError
from pgfs.model import paths
from pgfs.model.blocks import Block, BlockKey
from pgfs.model.limits import LAYER_DIRECTORY
from pgfs.model.operations import ROOT, Attributes
from pgfs.model.versions import View, first_version, not_in_all, reach_of, segment_of, view_within
from pgfs.store.content import chunks, keyring, slices
from pgfs.store.content.disk_cache import STAMP, CacheLookup, DiskCache
from pgfs.store.content.slices import PACKED_BYTES, Slice
from pgfs.store.pg.database import Database
from pgfs.util.overlap import awaited_ahead

_DIRECTORIES_PER_QUERY = 200
_VERSIONS_PER_CONNECTION = 10_000
_FEW_LAYERS, _FEW_SLICES = 2, 160
_BLOCKS = """
    with layers as materialized (
        select w.n, r.version, r.slices, count(*) over (partition by w.n) as count
        from unnest($3::bigint[], $4::bigint[], $5::bigint[]) with ordinality w(inode, generation, block, n),
             pgfs_data.block_rows($1, w.inode, w.generation, w.block, $2) r
        where pgfs_data.readable($1, $2)
    )
    select n - 1, version, slices, null::bytea from layers
    union all
    select null, null, named.hash, c.data
    from (select substring(packed from at + 17 for 32)
          from (select slices || '' from layers where count <= $6 and octet_length(slices) <= $7 offset 0) l(packed),
               generate_series(0, octet_length(packed) - 48, 48) at
          except select unnest($8::bytea[])) named(hash),
         lateral (select pgfs_data.data_of(c) from pgfs_data.chunk c
                  where workspace = $1 and hash = named.hash offset 0) c(data)
"""
_STAMP_ROW = -1
_BLOCKS_AND_STAMP = f"{_BLOCKS} union all select {_STAMP_ROW}, null, {STAMP}, null"

Entries = list[tuple[bytes, int, Attributes]]


class InodeChange(NamedTuple):
    inode: int
    attributes: Attributes | None
    """In the new view. None if the inode is not in that view."""
    entries: list[tuple[bytes, int | None, int | None]]
    """(name, old inode, new inode)."""


class Trees:
    """Reads the trees of one workspace. Most methods take a view, which view() makes from a version."""

    def __init__(
        self,
        database: Database,
        workspace: int,
        lists_layer: bool = True,
        cache: DiskCache | None = None,
        known: View = (),
    ) -> None:
        """Only mounts pass a cache. Code that verifies the stored bytes must read them from the database.

        A `known` view of this workspace spares view() a query for each version in its segments.
        """
        self._cache = cache
        self._hidden = None if lists_layer else (ROOT, LAYER_DIRECTORY)
        self._database = database
        self._workspace = workspace
        self._latest = known

    async def view(self, version: int) -> View:
        """A segment's base never changes, so most of a view can be reused from the previous call."""
        latest = self._latest
        if view := view_within(latest, version):
            return view
        if latest:
            base = await self._database.value(
                "select base from pgfs_data.segment where workspace = $1 and number = $2",
                self._workspace, segment_of(version),
            )  # fmt: skip
            if view := base and view_within(latest, base):
                self._latest = (*view, (first_version(segment_of(version)), version))
                return self._latest
        whole: View = await self._database.value("select pgfs_data.view_of($1, $2)", self._workspace, version)
        self._latest = whole
        return self._latest

    async def attributes(self, view: View, inodes: Sequence[int]) -> dict[int, Attributes]:
        rows = await self._database.fetch(
            "select wanted, a.* from unnest($2::bigint[]) wanted, pgfs_data.inode_at($1, wanted, $3) a"
            " where pgfs_data.readable($1, $3)",
            self._workspace, inodes, view,
        )  # fmt: skip
        return {row[0]: Attributes(*row[1:]) for row in rows}

    async def states(self, view: View, wanted: Collection[tuple[int, int]]) -> dict[tuple[int, int], Attributes]:
        """The attributes of each (inode, version). The view must include those versions."""
        if not wanted:
            return {}
        rows = await self._database.fetch(
            "select wanted, t.tip, a.*"
            " from (select tip, array_agg(inode) as inodes from unnest($3::bigint[], $4::bigint[]) w(inode, tip)"
            "       group by tip) t,"
            " pgfs_data.readable_up_to($1, $2, t.tip) view, unnest(t.inodes) wanted,"
            " pgfs_data.inode_at($1, wanted, view) a",
            self._workspace, view, *zip(*wanted, strict=True),
        )  # fmt: skip
        return {(row[0], row[1]): Attributes(*row[2:]) for row in rows}

    async def listing(self, view: View, directory: int) -> list[tuple[bytes, int, Attributes]]:
        return (await self.listings(view, [directory]))[directory]

    async def listings(self, view: View, directories: Sequence[int]) -> dict[int, Entries]:
        found: dict[int, Entries] = {}
        for first in range(0, len(directories), _DIRECTORIES_PER_QUERY):
            found |= await self.some_listings(view, directories[first : first + _DIRECTORIES_PER_QUERY], None)
        return found

    async def some_listings(self, view: View, directories: Sequence[int], most: int | None) -> dict[int, Entries]:
        """Lists the leading directories, as many as fit completely in `most` entries."""
        directories = list(dict.fromkeys(directories))
        rows = await self._database.fetch(
            """
            select e.n, e.name, e.inode, a.*
            from (select d.n, e.* from unnest($2::bigint[]) with ordinality d(inode, n),
                                       pgfs_data.entries_at($1, d.inode, $3) e
                  order by d.n limit $4) e
            left join pgfs_data.inode_at($1, e.inode, $3) a on true
            where pgfs_data.readable($1, $3)
            """,
            self._workspace, directories, view, most,
        )  # fmt: skip
        whole = max(row[0] for row in rows) - 1 if len(rows) == most else len(directories)
        found: dict[int, Entries] = {directory: [] for directory in directories[:whole]}
        for row in rows:
            if row[3] is None:
                raise DamageError(
                    f"Directory {directories[row[0] - 1]} names an inode that is not stored.", "pgfs check"
                )
            if row[0] <= whole and (directories[row[0] - 1], row[1]) != self._hidden:
                found[directories[row[0] - 1]].append((row[1], row[2], Attributes(*row[3:])))
        return found

    async def walk(self, view: View, top: int, path: bytes = b"") -> AsyncIterator[list[tuple[bytes, int, Attributes]]]:
        """Yields (path, inode, attributes) for everything below a directory, parents first."""
        waiting = deque([(path, top)])
        while waiting:
            taken = [waiting.popleft() for _ in range(min(len(waiting), _DIRECTORIES_PER_QUERY))]
            listings = await self.listings(view, [directory for _, directory in taken])
            found = [(at + b"/" + name, inode, a) for at, directory in taken for name, inode, a in listings[directory]]
            waiting.extend((at, inode) for at, inode, a in found if stat.S_ISDIR(a.mode))
            yield found

    async def find_all(self, view: View, wanted: Sequence[bytes]) -> dict[bytes, tuple[int, Attributes]]:
        """The inode and attributes of each path that exists."""
        rows = await self._database.fetch(
            "select path, inode, a.* from unnest($2::text[]) path, pgfs_data.find($1, path, $3) inode,"
            " pgfs_data.inode_at($1, inode, $3) a where pgfs_data.readable($1, $3)",
            self._workspace, [paths.as_text(path) for path in wanted], view,
        )  # fmt: skip
        return {paths.as_bytes(row[0]): (row[1], Attributes(*row[2:])) for row in rows}

    async def follow(self, view: View, directory: int, names: Sequence[bytes]) -> list[tuple[int, Attributes]]:
        """The directory, and then what each name in turn leads to, for as long as there is something."""
        query = "select inode, (state).* from pgfs_data.follow_names($1, $2, $3, $4)"
        rows = await self._database.fetch(query, self._workspace, directory, names, view)
        if any(row[1] is None for row in rows):
            raise DamageError(f"A path below directory {directory} names an inode that is not stored.", "pgfs check")
        return [(row[0], Attributes(*row[1:])) for row in rows]

    async def first_block(
        self, view: View, version: int, packed: bytes, stored: dict[bytes, bytes | None]
    ) -> Block | None:
        """From what pgfs_data.open_path() has brought. None if a chunk must be fetched from elsewhere."""
        parts = _visible(view, [0], [(0, version, packed)])[0]
        if any(stored.get(part.chunk) is None for part in parts):
            return None
        cipher = await keyring.cipher(self._database, self._workspace)
        return assemble(parts, {part.chunk: cipher.decode(part.chunk, stored[part.chunk]) for part in parts})

    async def find_siblings(self, view: View, wanted: Collection[bytes]) -> dict[bytes, tuple[int, Attributes]]:
        """As find_all, but faster for many paths in few directories: it walks to each directory only once."""
        if not wanted:
            return {}
        places = [paths.split(path) for path in wanted]
        parents = {parent: number for number, parent in enumerate({parent for parent, _ in places}, 1)}
        rows = await self._database.fetch(
            """
            with parents as materialized (
                select array(select pgfs_data.find($1, path, $2) from unnest($3::text[]) path) as inodes
            )
            select w.n - 1, e.inode, a.*
            from parents, unnest($4::integer[], $5::bytea[]) with ordinality w(parent, name, n),
                 lateral (select directory from pgfs_data.entry_version  -- most names were never there
                          where workspace = $1 and directory = inodes[w.parent] and name = w.name limit 1) ever,
                 lateral (select inode from pgfs_data.entry_at($1, ever.directory, w.name, $2)
                          where inode is not null offset 0) e,
                 pgfs_data.inode_at($1, e.inode, $2) a
            where pgfs_data.readable($1, $2)
            """,
            self._workspace, view, [paths.as_text(parent) for parent in parents],
            [parents[parent] for parent, _ in places], [name for _, name in places],
        )  # fmt: skip
        return {b"/".join(places[row[0]]): (row[1], Attributes(*row[2:])) for row in rows}

    async def find(self, view: View, path: str) -> int | None:
        query = "select pgfs_data.find($1, $2, $3) where pgfs_data.readable($1, $3)"
        found: int | None = await self._database.value(query, self._workspace, path, view)
        return found

    async def places(self, view: View, inode: int) -> list[tuple[int, bytes]]:
        """(directory, name) for each name that the inode has."""
        return [(directory, name) for _, directory, name in await self.places_of(view, [inode])]

    async def places_of(self, view: View, inodes: Sequence[int]) -> list[tuple[int, int, bytes]]:
        """(inode, directory, name) for each name that these have."""
        query = (
            "select inode, p.* from unnest($2::bigint[]) inode, pgfs_data.places_at($1, inode, $3) p"
            " where pgfs_data.readable($1, $3)"
        )
        rows = await self._database.fetch(query, self._workspace, inodes, view) if inodes else []
        return [(row[0], row[1], row[2]) for row in rows]

    async def all_places(self, inodes: Sequence[int]) -> set[tuple[int, int, bytes]]:
        """(inode, directory, name) for each name that these have in any view."""
        rows = await self._database.fetch(
            "select distinct e.* from unnest($2::bigint[]) wanted, lateral (select inode, directory, name"
            " from pgfs_data.entry_version where inode = wanted and workspace + 0 = $1 offset 0) e",
            self._workspace, inodes,
        )  # fmt: skip
        return {(row[0], row[1], row[2]) for row in rows}

    async def all_places_above(self, inodes: Collection[int]) -> list[tuple[int, int, bytes]]:
        """As all_places(), and also for every directory that those lead up to."""
        rows = await self._database.fetch(
            """
            with recursive up(inode, directory, name) as (
                select null::bigint, unnest($2::bigint[]), null::bytea
                union
                select e.* from up, lateral (select inode, directory, name from pgfs_data.entry_version
                                             where inode = up.directory and workspace + 0 = $1 offset 0) e
            )
            select * from up where inode is not null
            """,
            self._workspace, list(inodes),
        )  # fmt: skip
        return [(row[0], row[1], row[2]) for row in rows]

    async def has_had(self, top: bytes, name: bytes) -> bool:
        """Whether any view has the path /top/name."""
        query = """
            select exists (select from pgfs_data.entry_version above, pgfs_data.entry_version below
                           where (above.workspace, above.directory, above.name) = ($1, $2, $3)
                             and (below.workspace, below.directory, below.name) = ($1, above.inode, $4))
        """
        return bool(await self._database.value(query, self._workspace, ROOT, top, name))

    async def next_replacement(self, branch: str, after: int, directory: int, name: bytes) -> int | None:
        """For a name that only edits change: the end of the branch's next edit that puts a file there."""
        found: int | None = await self._database.value(
            """
            select (select version + span from pgfs_data.log_edits($1) where version <= e.version
                    order by version desc limit 1)
            from pgfs_data.entry_version e, pgfs_data.branch b
            where (e.workspace, e.directory, e.name) = ($1, $2, $3) and e.version > $4 and e.inode is not null
              and (b.workspace, b.name) = ($1, $5) and e.version <@ pgfs_data.timeline($1, b.id)
            order by e.version limit 1
            """,
            self._workspace, directory, name, after, branch,
        )  # fmt: skip
        return found

    async def sources(self, inodes: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs each file with itself, and with every file from which a merge or a restore may have taken its bytes."""
        rows = await self._database.fetch(
            """
            with recursive made(inode, source) as (
                select inode, inode from unnest($2::bigint[]) inode
                union
                select made.inode, earlier
                from made, lateral (select origin, replaced from pgfs_data.log_changes_of($1, made.source)
                                    where origin is not null limit 1) o, unnest(array[o.origin, o.replaced]) earlier
                where earlier is not null
            )
            select * from made
            """,
            self._workspace, inodes,
        )  # fmt: skip
        return [(row[0], row[1]) for row in rows]

    async def unknown(self, inodes: Sequence[int]) -> set[int]:
        """The inodes that are stored in no version."""
        rows = await self._database.fetch(
            "select wanted from unnest($2::bigint[]) wanted"
            " where (select true from pgfs_data.inode_version where workspace = $1 and inode = wanted limit 1) is null",
            self._workspace, inodes,
        )  # fmt: skip
        return {row[0] for row in rows}

    async def linked_inodes(self, view: View) -> set[int]:
        """Every inode with a link count above 0, whether or not a path leads to it."""
        linked = await self._database.value(
            "select array_agg(inode) from (select distinct inode from pgfs_data.inode_version where workspace = $1) i,"
            " pgfs_data.inode_at($1, inode, $2) a where a.nlink > 0",
            self._workspace, view,
        )  # fmt: skip
        return set(linked or ())

    async def false_checkpoints(self, view: View, directories: Sequence[int]) -> set[int]:
        """The directories whose checkpoint does not match their entries. No digest covers checkpoints."""
        rows = await self._database.fetch(
            """
            select d.inode from unnest($2::bigint[]) d(inode), pgfs_data.checkpoint_at($1, d.inode, $3) c
            where array(select (name, inode) from unnest(c.names, c.inodes) kept(name, inode) order by name)
               <> array(select (name, inode)
                        from (select distinct on (name) name, inode from pgfs_data.entry_version
                              where workspace = $1 and directory = d.inode
                                and version <= c.version and version <@ $3::int8multirange
                              order by name, version desc) newest
                        where inode is not null order by name)
            """,
            self._workspace, directories, view,
        )  # fmt: skip
        return {row[0] for row in rows}

    async def changes(self, old: View, new: View, among: Sequence[int] | None) -> list[InodeChange]:
        """The inodes that may differ between two views. `among` limits the search, which is faster if it is short."""
        candidates = (
            "pgfs_data.stamped_inodes($1, d.versions) inode where $4::bigint[] is null"
            if among is None
            else "unnest($4::bigint[]) inode where pgfs_data.is_stamped($1, inode, d.versions)"
        )
        rows = await self._database.fetch(
            f"""
            select c.inode,
                   array(select (e.name, e.old, e.new)
                         from pgfs_data.changed_entries($1, c.inode, $2, $3, d.versions) e
                         where a.mode is null or pgfs_data.kind_of(a.mode) = 'directory'),
                   a.*
            from (select pgfs_data.difference($2, $3) offset 0) d(versions)
            cross join lateral (select inode from {candidates} offset 0) c
            left join pgfs_data.inode_at($1, c.inode, $3) a on true
            where pgfs_data.readable($1, $2) and pgfs_data.readable($1, $3)
            """,
            self._workspace, old, new, among,
        )  # fmt: skip
        return [InodeChange(row[0], None if row[2] is None else Attributes(*row[2:]), row[1]) for row in rows]

    async def touched(self, views: Sequence[View]) -> set[int]:
        """The inodes that may differ among these trees, and the directories above them in the first."""
        query = """
            with recursive up(inode) as (
                select inode from pgfs_data.stamped_inodes($1, $2) inode where inode % $4 = $5
                union
                select p.directory from up, pgfs_data.places_at($1, up.inode, $3) p
            )
            select array(select inode from up where pgfs_data.readable($1, $3))
        """
        versions = not_in_all(views)
        parts = 1 if sum(last - first for first, last in versions) < _VERSIONS_PER_CONNECTION else 2
        work = (self._database.value(query, self._workspace, versions, views[0], parts, n) for n in range(parts))
        return {inode async for found in awaited_ahead(work) for inode in found}

    async def relisted(self, views: Sequence[View]) -> set[int]:
        """The directories that have entries or a checkpoint in only some of these trees. It reads all entries."""
        rows = await self._database.fetch(
            "select directory from pgfs_data.entry_version where workspace = $1 and version + 0 <@ $2::int8multirange"
            " union select directory from pgfs_data.checkpoint where workspace = $1 and version + 0 <@ $2",
            self._workspace, not_in_all(views),
        )  # fmt: skip
        return {row[0] for row in rows}

    async def stamped(self, views: Sequence[View], among: Collection[int]) -> set[int]:
        """Those of the inodes that may differ among these trees."""
        rows = await self._database.fetch(
            "select inode from unnest($3::bigint[]) inode where pgfs_data.is_stamped($1, inode, $2)",
            self._workspace, not_in_all(views), list(among),
        )  # fmt: skip
        return {row[0] for row in rows}

    async def descents(self, versions: View) -> list[tuple[int, int | None, int | None]]:
        """(inode, origin, replaced inode) for the copies and replacements among these versions."""
        rows = await self._database.fetch(
            """
            select inode, origin, case when kind <> 'exchange' then replaced end from pgfs_data.log_in($1, $2)
            where coalesce(origin, replaced) is not null
            """,
            self._workspace, versions,
        )  # fmt: skip
        return [(row[0], row[1], row[2]) for row in rows]

    async def written_blocks(self, inode: int, generation: int, first: int = 0) -> list[int]:
        """The numbers of the blocks that have data in any version. All other blocks are holes."""
        rows = await self._database.fetch(
            "select n from pgfs_data.written_blocks($1, $2, $3) n where n >= $4 order by n",
            self._workspace, inode, generation, first,
        )  # fmt: skip
        return [row[0] for row in rows]

    async def slices(self, view: View, inode: int, generation: int, blocks: Sequence[int]) -> dict[int, list[Slice]]:
        """The visible slices of each block."""
        rows = await self._database.fetch(
            "select n, r.version, r.slices"
            " from unnest($4::bigint[]) n, pgfs_data.block_rows($1, $2, $3, n, $5) r"
            " where pgfs_data.readable($1, $5) order by r.version",
            self._workspace, inode, generation, blocks, view,
        )  # fmt: skip
        return _visible(view, blocks, rows)

    async def blocks(self, view: View, inode: int, generation: int, blocks: Sequence[int]) -> dict[int, Block]:
        found = await self.blocks_of(view, [(inode, generation, block) for block in blocks])
        return {key[2]: block for key, block in found.items()}

    async def blocks_of(self, view: View, keys: Sequence[BlockKey]) -> dict[BlockKey, Block]:
        """Takes one query. A block with many overwrites takes two, to avoid fetching chunks that are not visible."""
        cache = self._cache
        cached = CacheLookup(cache, keys) if cache else None
        rows = await self._database.fetch(
            _BLOCKS_AND_STAMP if cached else _BLOCKS,
            self._workspace, view, *zip(*keys, strict=True), _FEW_LAYERS, _FEW_SLICES * PACKED_BYTES,
            cached.hashes() if cached else [],
        )  # fmt: skip
        layers = sorted((tuple(row[:3]) for row in rows if row[1] is not None), key=lambda row: row[1])
        visible = _visible(view, range(len(keys)), layers)
        needed = {part.chunk for parts in visible.values() for part in parts}
        cipher = await keyring.cipher(self._database, self._workspace)
        found = cached.take(needed, cipher) if cached else {}
        stored: dict[bytes, bytes | None] = {row[2]: row[3] for row in rows if row[3] is not None}
        stored |= await self._stored(needed - found.keys() - stored.keys(), view)
        found |= {digest: cipher.decode(digest, stored[digest]) for digest in needed - found.keys()}
        if cache and cached:
            stamp = next(row[2] for row in rows if row[0] == _STAMP_ROW)
            await cache.follow(self._database, stamp)
            # The cache also gets overwritten chunks, or the next query would send them again.
            named = ((n, part.chunk) for n, version, packed in layers for part in slices.unpack(version, packed))
            cached.complete(stamp, stored, named)
        return {keys[index]: assemble(parts, found) for index, parts in visible.items()}

    async def chunks(self, hashes: set[bytes], view: View | None = None) -> dict[bytes, bytes]:
        """The chunks' content, verified by hash. With the view that uses them, a missing one is reported as either
        thinned or damaged.
        """
        if not (stored := await self._stored(hashes, view)):
            return {}
        cipher = await keyring.cipher(self._database, self._workspace)
        return {digest: cipher.decode(digest, data) for digest, data in stored.items()}

    async def _stored(self, hashes: set[bytes], view: View | None) -> dict[bytes, bytes | None]:
        if any(map(slices.is_lost, hashes)):
            raise slices.thinned("that file")
        return await chunks.fetch(self._database, self._workspace, hashes, view) if hashes else {}


def _visible(view: View, blocks: Iterable[int], oldest_first: Iterable[Iterable[Any]]) -> dict[int, list[Slice]]:
    """Each block's visible slices, from rows of (block, version, slices)."""
    layers: dict[int, list[Slice]] = {block: [] for block in blocks}
    for block, version, packed in oldest_first:
        last = reach_of(view, version)
        layers[block] += [s for s in slices.unpack(version, packed) if s.version <= last]
    return {block: slices.visible(parts) for block, parts in layers.items()}


def assemble(parts: Iterable[Slice], chunks: dict[bytes, bytes]) -> Block:
    """The parts must be in order, and not overlap."""
    block, reached = Block(), 0
    pieces: list[bytes | memoryview] = []
    for _, start, length, skip, chunk in parts:
        data = chunks[chunk]
        if skip + length > len(data):
            raise DamageError(f"A slice reaches beyond chunk {chunk.hex()}.", "pgfs check")
        if start > reached:
            pieces.append(bytes(start - reached))
        pieces.append(data if length == len(data) else memoryview(data)[skip : skip + length])
        block.filled.add(start, reached := start + length)
    block.data = b"".join(pieces)
    return block
