"""Tells build outputs from sources. "Source or output" in docs/guides/rollback.md lists the tests in their order."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from posixpath import normpath
from typing import Literal, NamedTuple

from pgfs.errors import DamageError, LockedError, ThinnedError
from pgfs.history.builds.recipes import MAKEFILES, NINJA_LOG, Recipes
from pgfs.history.git import git_files
from pgfs.history.merge.gitignore import IgnoredPaths
from pgfs.history.merge.text_merge import TextMerger
from pgfs.history.trees.changed_subtrees import ChangedSubtrees, Listing
from pgfs.history.trees.nodes import Node, Tree
from pgfs.model import paths
from pgfs.model.limits import LAYER
from pgfs.model.objects import USUAL_THRESHOLD
from pgfs.model.steps import EDIT_TOOLS
from pgfs.model.versions import View, tip_of
from pgfs.store.content.file_content import Buffer, FileContent
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees
from pgfs.util.overlap import awaited_ahead

Find = Callable[[Collection[bytes]], Awaitable[Tree]]
"""Looks up paths in the changed tree, and leaves out those that do not exist."""
Writer = Literal["editor", "tool"]

# The kernel cuts a program's name to 15 bytes, so `x86_64-linux-gnu-ld` is logged without its end.
BUILD_TOOLS = (
    r"^((\w+-)*(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|as|ld|ar|ranlib|strip|objcopy)([-.][0-9.]+)?"
    r"|(x86_64|aarch64|i686|arm|riscv64)-.*|cc1\w*|collect2|lto1|f951|gfortran|ld\.\w+|lld|mold|rust-lld|nasm|yasm|nvcc"
    r"|rustc|javac|kotlinc|ghc|ocamlc|ocamlopt|swiftc|tsc|tsgo|esbuild|protoc|bison|flex"
    r"|g?make|ninja|cmake|meson|ccache|sccache)$"
)
"""Leaves out cargo and go, which also write manifests. Their outputs are recognised by their directories."""
_EDITORS = (
    r"^(n?vim?(\.\w+)?|gvim|nano|pico|micro|hx|kak|joe|ed|emacs.*|gedit|kate|code(-\w+)?|codium|cursor|zed(-editor)?"
    r"|sublime_text|sed|patch|apply_patch|git)$"
)
_EDIT_TOOLS = ", ".join(f"'{tool}'" for tool in sorted({*EDIT_TOOLS, "apply_patch"}))
BY_EDITOR = f"""(
    o.process ~ '{_EDITORS}' or o.step is not null and o.process <> 'pgfs'
    and (select tool from pgfs_data.step where workspace = $1 and id = o.step) in ({_EDIT_TOOLS})
)"""
"""SQL condition: operation `o` was made by an editor, or by an agent's edit tool."""
_WRITERS = f"""
    with recursive views as materialized (
        select tip, pgfs_data.view_of($1, tip) as view from (select distinct unnest($2::bigint[])) t(tip)
    ), written(n, inode, view, at, process, step) as (
        select n, inode, view, 'infinity'::timestamptz, null::text, null::bigint
        from unnest($2, $3::bigint[]) with ordinality f(tip, inode, n) join views using (tip)
        union all
        select w.n, o.origin, null, o.at, o.process, o.step
        from written w,
             lateral (select origin, at, process, step from pgfs_data.log_changes_of($1, w.inode)
                      where change in ('created', 'modified') and kind not in ('rename', 'link') and at < w.at
                      order by version <@ w.view desc, at desc limit 1) o
        where w.inode is not null
    ), writers as materialized (  -- the patterns are slow, so they are tried once for each writer
        select process, step, array_agg(n - 1) as files from written where inode is null group by process, step
    )
    select unnest(files), is_editor from writers o, lateral (select {BY_EDITOR} is true offset 0) e(is_editor)
    where is_editor or process ~ '{BUILD_TOOLS}'
"""

_OUTPUT_NAME = re.compile(
    rb".*\.(o|obj|lo|gch|pch|pyc|pyo|class|rlib|rmeta|tsbuildinfo|log)|\.ninja_(log|deps)|CMakeCache\.txt", re.DOTALL
)
_OUTPUT_DIRECTORIES = {b"__pycache__", b"node_modules", b"site-packages", b"CMakeFiles", b".fingerprint", b".deps"}
_OUTPUT_MARKS = (b"CACHEDIR.TAG", b".rustc_info.json")
_HINT_FILES = (b".gitignore", git_files.NAME, NINJA_LOG, *MAKEFILES, *_OUTPUT_MARKS)
_LARGEST_RECIPES = 4 << 20
_FILES_PER_QUERY = 10_000
_SOURCE_NAME = re.compile(rb".*\.(c|cc|cpp|cxx|h|hh|hpp|rs|go|py|mk|cmake)", re.DOTALL)
"""Such a file may be ignored because it holds local settings, like config.h."""
_LARGEST_SCRIPT = USUAL_THRESHOLD - 1
"""A larger executable is not read, since its content may be in object storage."""
_UNREADABLE = (LockedError, ThinnedError, DamageError)
"""These errors are ignored, since a rollback must work even if no content can be read."""
_ELF = b"\x7fELF"


class ReplacedFile(NamedTuple):
    """A file or directory that a rollback or an edit puts at a path."""

    path: bytes
    new: Node
    old: Node | None
    """What the path held before, if anything."""


def is_internal(path: bytes) -> bool:
    """git's own files and the sandbox's layer, which are neither sources nor outputs."""
    return b"/.git/" in path + b"/" or (path + b"/").startswith(LAYER.encode() + b"/")


async def find_stored(database: Database, workspace: int, view: View, wanted: Collection[bytes]) -> Tree:
    """Like ChangedSubtrees.find(), but walks to each directory only once."""
    found = await Trees(database, workspace).find_siblings(view, wanted)
    return {path: Node(inode, attributes, view) for path, (inode, attributes) in found.items()}


class BuildOutputs:
    """Classifies the files of one changed tree. `unstored` holds the chunks that only a draft has so far."""

    def __init__(self, database: Database, workspace: int, find: Find, unstored: Mapping[bytes, Buffer] = {}) -> None:
        self._database, self._workspace, self._find, self._unstored = database, workspace, find, unstored
        self._subtrees = ChangedSubtrees(database, workspace)
        self._ignored_paths = IgnoredPaths(self._subtrees, TextMerger(), is_personal=False)
        self._hint_files: dict[bytes, Listing] = {}
        self._entered: set[bytes] = set()
        self._is_output: dict[bytes, bool] = {b"": False}
        self._recipes: dict[bytes, list[tuple[bytes, Recipes]]] = {}

    async def sources(self, changes: Iterable[ReplacedFile]) -> list[ReplacedFile]:
        """The changes that are sources. For each one, the first test that gives an answer decides."""
        changes = [change for change in changes if not is_internal(change.path)]
        directories = [change for change in changes if change.new.is_directory]
        files = [change for change in changes if not change.new.is_directory]
        writers = await self._writers([node for each in files for node in (each.new, each.old) if node])
        found, undecided = [], []
        for change in files:
            new, old = writers.get(change.new), change.old and writers.get(change.old)
            if new == "editor" or (old == "editor" and not new):
                found.append(change)
            elif not (new or old or _OUTPUT_NAME.fullmatch(paths.split(change.path)[1])):
                undecided.append(change)
        rest = [each for each in directories + undecided if _OUTPUT_DIRECTORIES.isdisjoint(each.path.split(b"/"))]
        await self._load_hint_files(change.path if change.new.is_directory else _parent(change) for change in rest)
        rest = [change for change in rest if not await self._is_cached_or_ignored(change)]
        made = await self._made_by_recipes([change for change in rest if not change.new.is_directory])
        made |= await self._executables([change for change in rest if change.path not in made])
        return found + [change for change in rest if change.path not in made]

    async def _writers(self, nodes: Sequence[Node]) -> dict[Node, Writer]:
        """The kind of program that last wrote each file, looking through edits that copied it. Omits
        unknown programs.
        """
        files = [node for node in nodes if node.is_file]

        async def of_page(page: list[Node]) -> dict[Node, Writer]:
            tips, inodes = [tip_of(node.view) for node in page], [node.inode for node in page]
            rows = await self._database.fetch(_WRITERS, self._workspace, tips, inodes)
            return {page[index]: "editor" if is_editor else "tool" for index, is_editor in rows}

        pages = (files[first : first + _FILES_PER_QUERY] for first in range(0, len(files), _FILES_PER_QUERY))
        return {node: writer async for found in awaited_ahead(map(of_page, pages)) for node, writer in found.items()}

    async def _load_hint_files(self, directories: Iterable[bytes]) -> None:
        """Finds the files that help to classify others, such as .gitignore and Makefile, in and above these
        directories.
        """
        new = {above for path in set(directories) for above in paths.upwards(path)} - self._hint_files.keys()
        self._hint_files |= {path: {} for path in new}
        if new:
            for path, node in (await self._find([path + b"/" + name for path in new for name in _HINT_FILES])).items():
                parent, name = paths.split(path)
                self._hint_files[parent][name] = node

    async def _is_cached_or_ignored(self, change: ReplacedFile) -> bool:
        """Whether the path, or a directory above it, is marked as a cache, or is ignored and not tracked by git."""
        if not change.new.is_directory and re.fullmatch(rb"\.env(\..*)?", paths.split(change.path)[1]):
            return False
        if change.new.is_directory:
            return await self._is_output_directory(change.path)
        if await self._is_output_directory(_parent(change)):
            return True
        return await self._is_ignored(change.path, False) and not _SOURCE_NAME.fullmatch(change.path)

    async def _is_output_directory(self, path: bytes) -> bool:
        if path not in self._is_output:
            for each in reversed(list(paths.upwards(path))):
                if each not in self._is_output:
                    self._is_output[each] = (
                        self._is_output[paths.split(each)[0]]
                        or any(mark in self._hint_files[each] for mark in _OUTPUT_MARKS)
                        or await self._is_ignored(each, True)
                    )
        return self._is_output[path]

    async def _is_ignored(self, path: bytes, is_directory: bool) -> bool:
        parent = paths.split(path)[0]
        with suppress(*_UNREADABLE):
            if parent not in self._entered:
                self._entered.add(parent)
                await self._ignored_paths.enter({parent: [self._hint_files[parent], None, None]})
            return await self._ignored_paths.excludes(path, is_directory)
        return False

    async def _made_by_recipes(self, files: list[ReplacedFile]) -> set[bytes]:
        made, needs = set(), list[tuple[bytes, bytes]]()
        for path, _, _ in files:
            for above, recipes in await self._recipes_above(paths.split(path)[0]):
                name = path[len(above) + 1 :]
                if recipes.makes(name):
                    made.add(path)
                needs += [(path, normpath(above + b"/" + each)) for each in recipes.prerequisites(name)]
        existing = await self._find({needed for _, needed in needs}) if needs else {}
        return made | {path for path, needed in needs if needed in existing and needed != path}

    async def _recipes_above(self, directory: bytes) -> list[tuple[bytes, Recipes]]:
        """The recipes in this directory and above it, each with the directory that its names are relative to."""
        if directory not in self._recipes:
            found: list[tuple[bytes, Recipes]] = []
            for above in reversed(list(paths.upwards(directory))):
                if above not in self._recipes:
                    self._recipes[above] = found + await self._read_recipes(above)
                found = self._recipes[above]
        return self._recipes[directory]

    async def _read_recipes(self, directory: bytes) -> list[tuple[bytes, Recipes]]:
        found = []
        for name, node in self._hint_files[directory].items():
            if name in (NINJA_LOG, *MAKEFILES) and node.is_file and node.attributes.size <= _LARGEST_RECIPES:
                with suppress(*_UNREADABLE):
                    (text,) = await self._subtrees.contents.read([node])
                    recipes = Recipes()
                    (recipes.read_ninja_log if name == NINJA_LOG else recipes.read_makefile)(text)
                    found.append((directory, recipes))
        return found

    async def _executables(self, changes: list[ReplacedFile]) -> set[bytes]:
        """The compiled programs that git does not track. After `pgfs init`, the log does not know who wrote them."""
        programs = [
            change
            for change in changes
            if change.new.is_file and change.new.attributes.mode & 0o111 and change.new.attributes.size > len(_ELF)
        ]
        with suppress(*_UNREADABLE):
            linked = [change.path for change in programs if change.new.attributes.size > _LARGEST_SCRIPT]
            programs = [change for change in programs if change.new.attributes.size <= _LARGEST_SCRIPT]
            await self._subtrees.contents.load(change.new for change in programs)
            firsts = [({0: (change.new.body or {}).get(0, [])[:1]}, len(_ELF)) for change in programs]
            starts = await FileContent(self._database, self._workspace).read(firsts, self._unstored)
            linked += [change.path for change, start in zip(programs, starts, strict=True) if start == _ELF]
            return {path for path in linked if not await self._ignored_paths.is_tracked(path)}
        return set()


def _parent(change: ReplacedFile) -> bytes:
    return paths.split(change.path)[0]
