"""Asks a branch's mount which running programs an edit or a rollback would disturb."""

import msgspec

from pgfs.api.handle import WorkspaceHandle
from pgfs.daemon import mount_table
from pgfs.daemon.control import protocol
from pgfs.history.edits import affected_files
from pgfs.history.edits.draft import Draft
from pgfs.model import paths
from pgfs.model.changes import Edit, Rollback
from pgfs.model.edits import Programs
from pgfs.model.programs import OpenFile, Program, of_mount_points
from pgfs.model.refs import Ref, spelled_as
from pgfs.model.sandboxes import Process
from pgfs.store.trees import Trees


def list_open_files(workspace: WorkspaceHandle) -> list[OpenFile]:
    """The open files in all of this machine's writable mounts of the branch."""
    return workspace.ask(protocol.ListOpenFiles(), list[OpenFile]) or []


def question_about(workspace: WorkspaceHandle, draft: Draft, programs: Programs) -> protocol.FindPrograms:
    """The request that asks the daemon which programs use the files that the draft changes."""
    files = list_open_files(workspace)
    affected = workspace.connection.call(affected_files.affected_by(draft, files))
    # New content gets a new inode, so a program's later writes to the old inode would be lost.
    gone, may_cut_off = draft.displaced() if files else {}, draft.may_cut_off
    displaced = [f.inode for f in files if may_cut_off and f.writes and f.inode in gone and not may_cut_off(f.caller)]
    return protocol.FindPrograms(list(affected), displaced, draft.caller, programs)


def find(workspace: WorkspaceHandle, question: protocol.FindPrograms) -> list[Program]:
    return (workspace.ask(question, list[Program]) or []) if question.affected else []


def saved_on_exit(workspace: WorkspaceHandle, edit: Edit) -> list[str]:
    """The paths of an undo's conflicts, if they all lie in the data of services that have just been stopped for it."""
    if edit.kind not in ("undo", "redo"):
        return []
    listed = workspace.ask(protocol.ListProcesses(), list[Process]) or []
    tops = [top for process in listed if process.pid is None for top in process.data if top != "/"]
    found = [conflict.path for conflict in edit.conflicts]
    return found if all(any(paths.contains(top, path) for top in tops) for path in found) else []


def mounts_in_the_way(workspace: WorkspaceHandle, draft: Draft, programs: Programs) -> list[Program]:
    """The other filesystems that are mounted on directories which the draft would replace."""
    return of_mount_points(
        workspace.connection.call(affected_files.replaced_by(draft, _mount_points(workspace))), programs == "force"
    )


def _mount_points(workspace: WorkspaceHandle) -> list[bytes]:
    daemon = workspace.daemon()
    return mount_table.inside(daemon.record.path) if daemon else []


def add_to_preview(workspace: WorkspaceHandle, preview: Rollback, ref: Ref | None, programs: Programs) -> Rollback:
    """Adds the programs, the services and the mounts that are in the way to a rollback's dry run."""
    files, places = list_open_files(workspace), _mount_points(workspace)
    asked = protocol.FindServices(int(preview.before), int(preview.target), workspace.caller())
    services = workspace.ask(asked, list[Program]) or []
    if not (files or places):
        return msgspec.structs.replace(preview, programs=services)
    call, database, number = workspace.connection.call, workspace.connection.database, workspace.branch.workspace_id
    old, new = (call(Trees(database, number).view(int(version))) for version in (preview.before, preview.target))
    affected = call(affected_files.affected_by_return(database, number, old, new, files))
    target = spelled_as(ref, preview.ref), int(preview.target)
    question = protocol.FindPrograms(list(affected), [], workspace.caller(), programs, target)
    mounts = of_mount_points(
        call(affected_files.replaced_between(Trees(database, number), old, new, places)), programs == "force"
    )
    found = find(workspace, question)
    services = [service for service in services if service.pid not in {program.pid for program in found}]
    return msgspec.structs.replace(preview, programs=found + mounts + services)
