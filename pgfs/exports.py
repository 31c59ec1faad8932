"""The public names of `import pgfs`. pgfs/__init__.py imports this module when one of them is first used."""

from pgfs.api.edits.tree_editor import TreeEditor
from pgfs.api.mounts.all_mounts import mount_all, unmount_all
from pgfs.api.mounts.encryption_keys import create_key
from pgfs.api.mounts.mounting import unmount
from pgfs.api.public import (
    Workspace,
    create,
    deleted_workspaces,
    mount,
    open,
    restore_backup,
    undelete_workspace,
    workspaces,
)
from pgfs.api.steps.step_journal import OpenStep
from pgfs.api.transfer.adoption import init
from pgfs.api.transfer.backups import verify as verify_backup
from pgfs.api.transfer.ejection import eject
from pgfs.errors import (
    ConflictError,
    DamageError,
    LockedError,
    NoRoomError,
    PathError,
    PgfsError,
    QuotaError,
    RefusedError,
    StaleError,
    ThinnedError,
    UnavailableError,
    UsageError,
)
from pgfs.model.backups import Backup, DamagedFile, Drill, IncompleteBackupError, RestoredBackup
from pgfs.model.branches import BranchSummary, Deletion, Fork, WorkspaceSummary
from pgfs.model.changes import Conflict, Difference, Edit, Effect, RepositoryChange, Rollback, RollbackSummary
from pgfs.model.checks import Check, Problem, Seal
from pgfs.model.database_changes import (
    DatabaseDiff,
    DatabaseRestore,
    DatabaseRows,
    RowChange,
    SchemaChange,
    TableChange,
)
from pgfs.model.databases import DevelopmentDatabase
from pgfs.model.disk_usage import Quota, Usage, UsageRow
from pgfs.model.edits import Driver, EditConflictError, EditError, InverseError
from pgfs.model.git.patches import Patch
from pgfs.model.history import BlameLine, Entry, LogEntry, Match, Removal
from pgfs.model.mounts import Backlog, Mounting, MountOutcome, MountStatus, Service, Status, Unmounting
from pgfs.model.objects import Bucket, Objects
from pgfs.model.programs import Holder, Program
from pgfs.model.purges import Purge, Remnant
from pgfs.model.retention import Collection, Deleted, Retention
from pgfs.model.runs import CommandFailedError, CommandTimeoutError, Run
from pgfs.model.sandboxes import Aftermath, Process
from pgfs.model.savepoints import Attachment, Savepoint
from pgfs.model.steps import Bisection, CheckResult, Decision, PolicyText, Read, Review, Step, Trespass
from pgfs.model.tasks import Task
from pgfs.model.tokens import Revocation, Token
from pgfs.model.transfers import Export, GitBranch, Import, Move, Omission, TreeHash
from pgfs.systemd import install as install_service
from pgfs.systemd import status as service_status
from pgfs.systemd import uninstall as uninstall_service

__all__ = [
    "Aftermath",
    "Attachment",
    "Backlog",
    "Backup",
    "Bisection",
    "BlameLine",
    "BranchSummary",
    "Bucket",
    "Check",
    "CheckResult",
    "Collection",
    "CommandFailedError",
    "CommandTimeoutError",
    "Conflict",
    "ConflictError",
    "DamageError",
    "DamagedFile",
    "DatabaseDiff",
    "DatabaseRestore",
    "DatabaseRows",
    "Decision",
    "Deleted",
    "Deletion",
    "DevelopmentDatabase",
    "Difference",
    "Drill",
    "Driver",
    "Edit",
    "EditConflictError",
    "EditError",
    "Effect",
    "Entry",
    "Export",
    "Fork",
    "GitBranch",
    "Holder",
    "Import",
    "IncompleteBackupError",
    "InverseError",
    "LockedError",
    "LogEntry",
    "Match",
    "MountOutcome",
    "MountStatus",
    "Mounting",
    "Move",
    "NoRoomError",
    "Objects",
    "Omission",
    "OpenStep",
    "Patch",
    "PathError",
    "PgfsError",
    "PolicyText",
    "Problem",
    "Process",
    "Program",
    "Purge",
    "Quota",
    "QuotaError",
    "Read",
    "RefusedError",
    "Remnant",
    "Removal",
    "RepositoryChange",
    "RestoredBackup",
    "Retention",
    "Review",
    "Revocation",
    "Rollback",
    "RollbackSummary",
    "RowChange",
    "Run",
    "Savepoint",
    "SchemaChange",
    "Seal",
    "Service",
    "StaleError",
    "Status",
    "Step",
    "TableChange",
    "Task",
    "ThinnedError",
    "Token",
    "TreeEditor",
    "TreeHash",
    "Trespass",
    "UnavailableError",
    "Unmounting",
    "Usage",
    "UsageError",
    "UsageRow",
    "Workspace",
    "WorkspaceSummary",
    "create",
    "create_key",
    "deleted_workspaces",
    "eject",
    "init",
    "install_service",
    "mount",
    "mount_all",
    "open",
    "restore_backup",
    "service_status",
    "undelete_workspace",
    "uninstall_service",
    "unmount",
    "unmount_all",
    "verify_backup",
    "workspaces",
]  # fmt: skip
