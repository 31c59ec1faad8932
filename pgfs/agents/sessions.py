"""Records the agents that run on this machine in PGFS_HOME/agents, so that every mount and command recognises them."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from pgfs import config, processes
from pgfs.agents.vendors import VENDORS
from pgfs.model import paths
from pgfs.model.operations import Caller
from pgfs.processes import Birth, ProcessInfo
from pgfs.util import atomic_files
from pgfs.util.decoding import UNREADABLE

ACTOR, STEP = "PGFS_ACTOR", "PGFS_STEP"
LONGEST_ACTOR = 256

_SESSION_VARIABLES = [name for vendor in VENDORS for name in vendor.session_variables]
_KEPT_SECONDS = 24 * 3600  # a process that an agent left running is still attributed to it
_UUID_LENGTH = 36


class Agent(msgspec.Struct, frozen=True):
    """One agent's process."""

    birth: Birth
    actor: str | None
    """None while several of its sessions are at work."""
    sessions: dict[str, str]
    """The actor of each session."""


def actor_of(agent: str, session: str) -> str:
    """Names a session's actor. It takes the end of a UUID, since the start may be a timestamp that sessions share."""
    return paths.storable(f"{agent}-{session[-8 if len(session) == _UUID_LENGTH else -32 :]}")


def named_actor(environment: Mapping[str, str], variable: str = ACTOR) -> str | None:
    return paths.as_text(os.fsencode(environment.get(variable, ""))[:LONGEST_ACTOR]) or None


def step_variable(workspace_uuid: str, step: int) -> str:
    return f"{workspace_uuid}:{step}"


def named_step(environment: Mapping[str, str], workspace_uuid: str | None) -> int | None:
    workspace, _, number = environment.get(STEP, "").partition(":")
    is_number = number.isascii() and number.isdigit() and len(number) < 19
    return int(number) if workspace == workspace_uuid and is_number else None


def named_sessions(environment: Mapping[str, str]) -> list[str]:
    return [environment[name] for name in _SESSION_VARIABLES if name in environment]


def recognise(
    environment: Mapping[str, str],
    uid: int,
    workspace_uuid: str | None,
    lineage: Sequence[ProcessInfo],
    agents: list[Agent],
) -> Caller:
    """The actor and step that a process's environment and ancestors give it. Only a mount knows its tool call."""
    user, named, step = config.user_name(uid), named_actor(environment), named_step(environment, workspace_uuid)
    sessions, by_birth = named_sessions(environment), {agent.birth: agent for agent in agents}
    nearest = next((by_birth[process.birth] for process in lineage if process.birth in by_birth), None)
    actors = [a.sessions[s] for a in ([nearest] if nearest else agents) for s in sessions if s in a.sessions]
    if found := [*actors, *([nearest.actor] if nearest else [])]:
        return Caller(named or found[0], step=step, is_agent=True)
    return Caller(named or user, step=step, is_agent=named not in (None, user))


def agents() -> list[Agent]:
    found = []
    for path in _files():
        with suppress(OSError, *UNREADABLE), open(path, "rb", buffering=0) as file:
            found.append(msgspec.json.decode(file.readall(), type=Agent))
    return found


def remember(agent: Agent) -> None:
    path = config.private_directory("agents") / "{}-{}.json".format(*agent.birth)
    with atomic_files.replacing(path, sync=False) as file:
        file.write(msgspec.json.encode(agent))
    for other in path.parent.iterdir():
        with suppress(OSError, ValueError):
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                ticks, pid = map(int, other.stem.split("-")) if other.suffix == ".json" else (0, 0)
                if not processes.is_alive((ticks, pid)):
                    other.unlink()


def note_mount(session: str, key: str) -> None:
    """Records that the session has used a mount. hook.py then sends it a call's end, even if the tool has left the
    mount.
    """
    with (config.private_directory("agents") / f"{session.encode()[-64:].hex()}.mounts").open("a") as file:
        print(key, file=file)


def _files() -> list[str]:
    directory = f"{config.home()}/agents"
    with suppress(OSError):
        return [f"{directory}/{name}" for name in os.listdir(directory) if name.endswith(".json")]
    return []
