"""Where an agent may write: a policy's protected paths and scopes."""

from functools import lru_cache

from pgfs.model.limits import LAYER
from pgfs.model.policy import Policy
from pgfs.policy.globs import Globs
from pgfs.policy.patterns import matches_name


class Bounds:
    def __init__(self, policy: Policy) -> None:
        self._protected = Globs(policy.protected)
        self._scopes = [(scope, Globs(scope.paths)) for scope in policy.scopes]
        self._scopes_of = lru_cache(maxsize=1024)(self._find_scopes)
        self.is_empty = not policy.protected and not any(scope.enforce for scope in policy.scopes)

    def has_scope(self, actor: str) -> bool:
        return bool(self._scopes_of(actor, True))

    def is_protected(self, path: str, is_directory: bool = False) -> bool:
        return self._protected.matches(path, is_directory)

    def is_out_of_scope(
        self, actor: str | None, path: str, is_directory: bool = False, only_enforced: bool = False
    ) -> bool:
        scopes = self._scopes_of(actor, only_enforced)
        if not scopes or not path.strip("/"):
            return False
        return not any(scope.matches(path, is_directory) or (is_directory and scope.leads_to(path)) for scope in scopes)

    def objection(self, actor: str | None, path: str, is_directory: bool = False, moves: bool = False) -> str | None:
        """Why the actor may not change the path, or None. With `moves`, everything below a directory counts too."""
        if path.startswith(f"{LAYER}/"):
            return None
        if self.is_protected(path, is_directory):
            return f"{path} is protected"
        if self.is_out_of_scope(actor, path, is_directory, only_enforced=True):
            return f"{path} is outside the scope of {actor}"
        if moves and is_directory:
            if self._protected.leads_to(path):
                return f"{path} leads to a protected path"
            scopes = self._scopes_of(actor, True)
            if scopes and not any(scope.matches(path, True) for scope in scopes):
                return f"{path} is only partly in the scope of {actor}"
        return None

    def _find_scopes(self, actor: str | None, only_enforced: bool) -> list[Globs]:
        return [
            globs
            for scope, globs in self._scopes
            if (scope.enforce or not only_enforced) and matches_name(scope.actor, actor)
        ]
