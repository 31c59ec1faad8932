"""Finds the files that the policy makes unreadable, and refuses them to an agent's commands.

A file is unreadable if it has ever had a matching path, on any branch. Otherwise history would give a secret away under
another name, such as that of the temporary file through which an editor saved it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NoReturn

from pgfs.history.journal import decisions, rights
from pgfs.history.journal.decisions import Question
from pgfs.model import paths
from pgfs.model.branches import Branch
from pgfs.model.operations import ROOT, Caller
from pgfs.policy.unreadable import Unreadable, reason
from pgfs.store.pg.database import Database
from pgfs.store.trees import Trees

_INODES_PER_QUERY = 2000
_HINT = "ask a person for what you need from it, and do not look for another way to read it"

_Places = Mapping[int, list[tuple[int, bytes]]]


async def matched_paths(trees: Trees, rules: Unreadable, inodes: Collection[int]) -> dict[int, set[str]]:
    """The unreadable files among these, each with the paths that make it so."""
    found, wanted = dict[int, set[str]](), list(inodes)
    for first in range(0, len(wanted), _INODES_PER_QUERY):
        sources = await trees.sources(wanted[first : first + _INODES_PER_QUERY])
        places: defaultdict[int, list[tuple[int, bytes]]] = defaultdict(list)
        for inode, directory, name in await trees.all_places_above({source for _, source in sources}):
            places[inode].append((directory, name))
        above: dict[int, list[str]] = {}
        for inode, source in sources:
            for directory, name in places[source]:
                if directory not in above:
                    above[directory] = list(_paths_of(directory, places, rules))
                names = (f"{top}/{paths.as_text(name)}" for top in above[directory])
                if matched := set(filter(rules.matches, names)):
                    found.setdefault(inode, set()).update(matched)
    return found


def _paths_of(directory: int, places: _Places, rules: Unreadable) -> Iterator[str]:
    """Each path that the directory may have had. Of paths that no pattern tells apart, only one."""
    waiting, seen = [(directory, "", {directory})], set[object]()
    while waiting:
        inode, path, passed = waiting.pop()
        if inode == ROOT:
            yield path
        for parent, name in places[inode]:
            longer = f"/{paths.as_text(name)}{path}"
            if parent not in passed and (state := (parent, rules.shape(longer))) not in seen:
                seen.add(state)
                waiting.append((parent, longer, passed | {parent}))


class ReadCheck:
    """Applies the unreadable paths to one command of an agent. Each refusal is logged."""

    def __init__(self, database: Database, branch: Branch, caller: Caller, rules: Unreadable) -> None:
        self._database, self._branch, self.caller, self._rules = database, branch, caller, rules
        self._trees = Trees(database, branch.workspace_id)
        self._logged: set[str] = set()

    async def among(self, inodes: Collection[int]) -> dict[int, set[str]]:
        return await matched_paths(self._trees, self._rules, set(inodes))

    async def require(self, action: str, files: Mapping[int, str]) -> None:
        """Refuses if any of the files is unreadable. They are given by inode, with their paths."""
        for question in (await self._questions(action, files)).values():
            await rights.refuse(self._database, self._branch, self.caller, question, _HINT)

    async def require_movable(self, path: str, is_directory: bool) -> None:
        if objection := self._rules.objection_to_moving(path, is_directory):
            question = Question("path", f"rename {path}", objection)
            await rights.refuse(self._database, self._branch, self.caller, question, "ask a person to do it")

    async def withhold(self, action: str, files: Mapping[int, str]) -> Collection[int]:
        """The inodes that a command must leave out."""
        questions = await self._questions(action, files)
        for question in questions.values():
            if question.action not in self._logged:
                self._logged.add(question.action)
                await decisions.log(self._database, self._branch, self.caller, question, "refused")
        return questions.keys()

    async def refuse(self, action: str) -> NoReturn:
        """For an action that could show any file."""
        question = Question("path", action, f"that could show the unreadable paths of {self._branch.workspace}")
        hint = "ask a person to do it; pgfs log, diff, grep and cat show everything else"
        await rights.refuse(self._database, self._branch, self.caller, question, hint)

    async def _questions(self, action: str, files: Mapping[int, str]) -> dict[int, Question]:
        questions = {}
        for inode, matched in (await self.among(files)).items():
            path = files[inode]
            questions[inode] = Question("path", f"{action} {path}", reason(path, matched))
        return questions
