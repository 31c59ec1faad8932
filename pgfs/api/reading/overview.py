"""Shows what matters first: folds the generated files in a list of changes.

For a front end that has some differences, and the two versions that they lie between:

    found = overview.of(history, changes.differences, changes.old, changes.new)
    found.shown            # list these one by one: the sources, then a changed .env or database
    found.folded_lines()   # ".git/: main moved from a1b2c3d to c3d4e5f", "node_modules/: 1,030 added"

`found.folds` and `found.repositories` have the same as values (model/overview.py). For a merge, revert or other edit,
even a dry run, use of_edit(). To classify bare paths, as in a log, use generated(). Code in history/ calls
history/generated/ directly.
"""

from collections.abc import Callable, Iterable, Sequence

from pgfs.api.handle import WorkspaceHandle
from pgfs.api.history import History
from pgfs.api.reading import comparison
from pgfs.errors import LockedError, ThinnedError
from pgfs.history.generated import folding, valuable
from pgfs.history.generated.classifier import Generated, GeneratedPaths
from pgfs.history.journal import steps
from pgfs.model import paths
from pgfs.model.changes import Difference, Edit, RepositoryChange
from pgfs.model.databases import directory_of
from pgfs.model.overview import Overview
from pgfs.model.steps import Review, Step
from pgfs.model.versions import View
from pgfs.store.trees import Trees

_STEPS_AT_ONCE = 100

Classifier = Callable[[Iterable[tuple[str, bool]]], dict[str, Generated]]


def of(
    owner: History | WorkspaceHandle,
    differences: Sequence[Difference],
    old: int | str,
    new: int | str | None,
    opened: Sequence[str] = (),
    repositories: Sequence[RepositoryChange] | None = None,
) -> Overview:
    """`old` and `new` are versions. The differences may be any part of those between the two, such as one actor's.

    A generated directory is not folded if one of the tree paths in `opened` is that directory, or lies in it.
    `new` is None for a tree that is only drafted. Then pass the `repositories` of its Edit, or no ref seems to move.
    """
    if not differences:
        return Overview()
    before, after = _views(owner, [old, new or old])
    connection, workspace = owner.connection, owner.branch.workspace_id
    return connection.call(
        folding.fold(connection.database, workspace, differences, before, after, opened, repositories)
    )


def of_edit(owner: History | WorkspaceHandle, edit: Edit) -> Overview:
    return of(owner, edit.changes, edit.before, edit.version or edit.source, repositories=edit.repositories)


def of_review(history: History, review: Review) -> Overview:
    return of(history, review.changes, history.version("now"), review.version, repositories=review.repositories)


def of_step(history: History, step: Step) -> Overview:
    """Empty for a step that has changed nothing, has not ended, or whose trees gc has thinned."""
    changed = [Difference(directory_of(name), "modified", "database") for name in step.databases]
    if not (step.files and step.ended_at):
        return Overview(databases=changed)
    try:
        changes = comparison.between(history, f"step:{step.step}^", f"step:{step.step}", step=step.step)
    except (ThinnedError, LockedError):
        return Overview(databases=changed)
    return of(history, changes.differences + changed, changes.old, changes.new)


def generated_by_step(history: History, listed: Sequence[Step]) -> dict[int, int]:
    """How many of each step's `files` are generated, by the rules of the present tree."""
    connection, counts = history.connection, dict[int, int]()
    numbers = [step.step for step in listed if step.files]
    classify = generated(history, history.version("now"))
    for first in range(0, len(numbers), _STEPS_AT_ONCE):
        some = numbers[first : first + _STEPS_AT_ONCE]
        written = connection.call(steps.files(connection.database, history.branch.workspace_id, some))
        every = set[str]().union(*written.values())
        parents = {path.rpartition("/")[0] for path in every}
        found = classify((path, path in parents) for path in every)
        folded = {path for path, each in found.items() if not valuable.stands_out(paths.in_tree(path), each)}
        counts |= {step: len(folded.intersection(own)) for step, own in written.items()}
    return counts


def generated(owner: History | WorkspaceHandle, *versions: int | str) -> Classifier:
    """A function that finds the generated ones among some paths, each given with whether it is a directory.

    It goes by the rules in one or two trees, the newer first. Call it with many paths at once, and keep it for more.
    """
    connection = owner.connection
    known = GeneratedPaths(connection.database, owner.branch.workspace_id, _views(owner, versions))

    def classify(wanted: Iterable[tuple[str, bool]]) -> dict[str, Generated]:
        found = connection.call(known.classify([(paths.in_tree(path), is_directory) for path, is_directory in wanted]))
        return {paths.spelled(path): each for path, each in found.items()}

    return classify


def _views(owner: History | WorkspaceHandle, versions: Sequence[int | str]) -> list[View]:
    trees = Trees(owner.connection.database, owner.branch.workspace_id)
    return [owner.connection.call(trees.view(int(version))) for version in versions]
