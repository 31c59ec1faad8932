"""What a command leaves out of a tree, because gc has thinned the content of some of its files."""

from collections import defaultdict
from dataclasses import dataclass, field

from pgfs.model import databases, paths
from pgfs.model.operations import Attributes, Operation
from pgfs.util.text import count, listed

_NAMED = 10


@dataclass
class LeftOut:
    files: set[bytes] = field(default_factory=set)
    directories: dict[bytes, str] = field(default_factory=dict)
    """Generated directories, each with how to regenerate it. Tools would mistake a partial one for a whole one."""
    tracked: set[bytes] = field(default_factory=set)
    """The files in those directories that git tracks, and the directories above them. These are kept."""

    def __bool__(self) -> bool:
        return bool(self.files)

    def __contains__(self, path: bytes) -> bool:
        return path in self.files or (path not in self.tracked and paths.is_within(path, self.directories))

    def add(self, other: "LeftOut") -> None:
        self.files |= other.files
        self.directories |= other.directories
        self.tracked |= other.tracked

    def without_databases(self) -> "LeftOut":
        directories = {top: how for top, how in self.directories.items() if not databases.name_in(top)}
        return LeftOut({path for path in self.files if not databases.name_in(path)}, directories, self.tracked)

    def spelled(self) -> list[str]:
        return [paths.spelled(path) for path in sorted({*self.without_databases().files, *self.directories})]

    def warnings(self, fate: str = "left out") -> list[str]:
        within: defaultdict[bytes | None, list[bytes]] = defaultdict(list)
        for path in sorted(self.files):
            within[next((above for above in paths.upwards(path) if above in self.directories), None)].append(path)
        found = []
        if alone := within.pop(None, None):
            verb, whose = ("was", "its") if len(alone) == 1 else ("were", "their")
            cause = f"{count(len(alone), 'file')} {verb} {fate}, since gc has thinned {whose} content of that time"
            found.append(f"{cause}: {_listed(alone, _NAMED)}.")
        for top, files in within.items():
            assert top
            if name := databases.name_in(top):
                cause = f"Database {name} was {fate}, since gc has thinned its data of that time."
                found.append(f"{cause} To take it from a savepoint: {self.directories[top]}.")
                continue
            found.append(
                f"All of {paths.spelled(top)}{' that git does not track' * (top in self.tracked)} was {fate},"
                f" since gc has thinned {_listed(files, 3)}. To regenerate it: {self.directories[top]}."
            )
        return found


@dataclass
class Removals:
    """The removals that a rollback or a fork adds to its first operation, to drop some paths from its tree."""

    left_out: LeftOut = field(default_factory=LeftOut)
    paths: set[bytes] = field(default_factory=set)
    states: dict[int, Attributes] = field(default_factory=dict)
    entries: tuple[tuple[int, bytes, int | None], ...] = ()
    depend_on_present: bool = False
    """The tree has lock files of git, which stay only if the present tree has them too."""

    def add_to(self, opening: Operation) -> Operation:
        opening.states, opening.entries = tuple((dict(opening.states) | self.states).items()), self.entries
        return opening


def _listed(files: list[bytes], most: int) -> str:
    return listed([paths.spelled(file) for file in files], most)
