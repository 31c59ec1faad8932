"""Folds a list of changes into an Overview."""

from collections.abc import Sequence

from pgfs.history.generated import valuable
from pgfs.history.generated.classifier import Generated, GeneratedPaths
from pgfs.history.git import events
from pgfs.model import paths
from pgfs.model.changes import Difference, RepositoryChange
from pgfs.model.overview import Fold, Overview
from pgfs.model.versions import View
from pgfs.store.pg.database import Database


async def fold(
    database: Database,
    workspace: int,
    differences: Sequence[Difference],
    old: View,
    new: View,
    opened: Sequence[str] = (),
    repositories: Sequence[RepositoryChange] | None = None,
) -> Overview:
    """See api/reading/overview.py."""
    in_databases = [each for each in differences if each.kind == "database"]
    differences = [each for each in differences if each.kind != "database"]
    generated = await classify(GeneratedPaths(database, workspace, [new, old]), differences)
    named = {above for path in opened for above in paths.upwards(paths.in_tree(path))}
    sources, candidates, in_git = [], [], list[Difference]()
    for each in differences:
        found = generated.get(each)
        if not found or found.top in named:
            sources.append(each)
        elif found.reason == "repository":
            in_git.append(each)
        else:
            candidates.append((each, found))
    formers = [_former(each) for each, _ in candidates if each.change != "added" and each.kind == "file"]
    databases = set(await valuable.databases(database, workspace, old, formers))
    kept, folds = [], dict[bytes, Fold]()
    for each, (reason, top) in candidates:
        is_loose = each.kind != "directory" and top == paths.in_tree(each.path)
        # Packages bring their own samples of such files.
        may_matter = reason == "ignored" and each.kind != "directory" and (is_loose or each.change != "added")
        if may_matter and (valuable.has_valuable_name(_former(each)) or _former(each) in databases):
            kept.append(each)
        else:
            directory = paths.split(top)[0] if is_loose else top
            if directory not in folds:
                folds[directory] = Fold(paths.spelled(directory), not is_loose, [])
            folds[directory].differences.append(each)
    if repositories is None:
        repositories = await events.between(database, workspace, in_git, old, new)
    else:
        tops = {paths.spelled(generated[each].top) for each in in_git}
        repositories = [each for each in repositories if each.path in tops]
    return Overview(sources, kept, [folds[path] for path in sorted(folds)], list(repositories), in_databases)


async def classify(known: GeneratedPaths, differences: Sequence[Difference]) -> dict[Difference, Generated]:
    """A source that was moved into a generated directory is still a source."""
    ends = [[paths.in_tree(path) for path in (each.path, each.old_path) if path] for each in differences]
    pairs = list(zip(differences, ends, strict=True))
    found = await known.classify((path, each.kind == "directory") for each, own in pairs for path in own)
    return {each: found[own[0]] for each, own in pairs if own[0] in found and own[-1] in found}


def _former(difference: Difference) -> bytes:
    return paths.in_tree(difference.old_path or difference.path)
