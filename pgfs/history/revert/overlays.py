"""A directory of the layer may hide the host's, or stand for one that was moved. If its making is taken back while
it stays for others' files, that has to end."""

import dataclasses

import msgspec

from pgfs.history.layer import OPAQUE, REDIRECT
from pgfs.history.revert.layout import Spots
from pgfs.history.revert.lives import Life
from pgfs.history.revert.states import State, States
from pgfs.model.limits import LAYER_FILES
from pgfs.model.operations import flat_xattrs
from pgfs.model.paths import spelled
from pgfs.model.reports import Conflict

_MOVED = "this work moved a directory of the host here, and someone else has written in it since"


def uncover_host(spots: Spots, outcomes: dict[Life, State], states: States) -> list[Conflict]:
    """Changes the outcomes. The conflicts are for when no side is preferred."""
    conflicts = []
    for life, outcome in outcomes.items():
        stays = life.is_directory and not outcome.node and spots[life]
        if stays and life.path.startswith(LAYER_FILES.encode()) and (node := states.now(life).node):
            marks = node.attributes.xattrs_by_name()
            if not marks.keys().isdisjoint(REDIRECT):
                conflicts.append(Conflict(spelled(life.path), "rename", _MOVED))
            kept = flat_xattrs(mark for mark in marks.items() if mark[0] not in OPAQUE + REDIRECT)
            attributes = msgspec.structs.replace(node.attributes, xattrs=kept)
            outcomes[life] = State(outcome.spots, dataclasses.replace(node, attributes=attributes))
    return conflicts
