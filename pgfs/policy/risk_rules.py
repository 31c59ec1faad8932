"""Rates an action's risk as low, medium, high or critical, by matching it against rules."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from importlib.resources import files

from pgfs.model.policy import RISKS, Action, Assessment, Policy, Risk, Rule
from pgfs.policy import parser, shell
from pgfs.policy.globs import Globs
from pgfs.policy.interactive import is_interactive
from pgfs.policy.patterns import CommandPattern, TextPattern, matches_name, searchable, spellings
from pgfs.policy.read_only import PLAIN_WRAPPERS, is_reading_command, is_reading_tool, is_rehearsal
from pgfs.policy.shell import ShellCommand

WRITES_OUTSIDE = Rule("write outside the tree", "medium", outside=True)
UNREADABLE = Rule("too large, deep or malformed to judge", "high")
INTERACTIVE = Rule("open an interactive session", "high")

_DATABASE_RULES = ("drop a database", "migrate a database")
_DATABASE_CLIENTS = (
    "psql|pgcli|usql|pg_restore|pgbench|pgloader|createdb|alembic|prisma|drizzle-kit|knex|sequelize|sequelize-cli",
    "typeorm|mikro-orm|node-pg-migrate|graphile-migrate|sqitch|atlas|flyway|liquibase|dbmate|goose|yoyo",
    "docker|docker-compose|podman|kubectl psql|pg_restore|dropdb|alembic|prisma|migrate|down",
    "manage.py|django-admin|django|rails|rake|heroku dbshell|dbconsole|loaddata|db:*|pg:*",
    "npm|pnpm|yarn|bun|make|just db:*|db-*|*migrat*|*seed*",
)
_MOST_VALUES = 10_000
_NARRATION = frozenset({"description", "explanation", "justification"})
"""The arguments in which a model describes its call. Rules do not search these."""


@cache
def default_rules_text() -> str:
    return files("pgfs.policy").joinpath("defaults.toml").read_text(encoding="utf-8")


@cache
def default_rules() -> tuple[Rule, ...]:
    return parser.parse(default_rules_text().encode(), "defaults.toml").rules


def assess(policy: Policy, action: Action) -> Assessment:
    script = shell.Script([], True) if action.command is None else shell.split(action.command)
    parts = [_Part(action, command) for command in script.commands] or [_Part(action, None)]
    own = _rulebook(policy.rules)
    risks: list[Risk] = []
    decisive: list[Rule] = []
    for part in parts:
        rules = own.matching(part) or own.matching_through_wrappers(part)
        if not rules and policy.default_rules and not part.is_harmless:
            rules = _default_rulebook().matching(part)
            rules += [INTERACTIVE] if part.command and is_interactive(part.command) else []
        decisive += rules
        if not rules:
            risks.append("low" if part.only_reads else "medium")
    if not script.is_whole or not all(part.is_whole for part in parts):
        decisive.append(UNREADABLE)
    if action.writes_outside:
        decisive.append(WRITES_OUTSIDE)
    ranked = sorted(dict.fromkeys(decisive), key=lambda rule: -RISKS.index(rule.risk))
    uses_database = any(not part.is_harmless and _database_rulebook().matching(part) for part in parts)
    return Assessment(max([*risks, *(rule.risk for rule in ranked)], key=RISKS.index), tuple(ranked), uses_database)


class _Part:
    """One simple command of an action, or the whole action if it has no shell command."""

    def __init__(self, action: Action, command: ShellCommand | None) -> None:
        self.action = action
        self.command = command
        self.is_whole = True

    @cached_property
    def only_reads(self) -> bool:
        command = self.command
        if command is None:
            is_reading = self.action.command is not None or is_reading_tool(self.action.tool)
        elif command.outputs:
            is_reading = False
        else:
            is_reading = (command.is_wrapper and command.program in PLAIN_WRAPPERS) or is_reading_command(command)
        return is_reading and not self.action.paths

    @property
    def is_harmless(self) -> bool:
        """Whether the default rules should skip it, even if it contains alarming words, as `grep "rm -rf"` does."""
        command = self.command
        if command is None or command.outputs:
            return False
        return (is_reading_command(command) and not command.is_wrapper) or is_rehearsal(command)

    @cached_property
    def arguments(self) -> frozenset[str]:
        assert self.command is not None
        return spellings([*self.command.arguments, *(f">{output}" for output in self.command.outputs)])

    @cached_property
    def text(self) -> str:
        if self.command is not None:
            return searchable(self.command.text)
        return searchable(" ".join(self._strings()) if self.action.command is None else "")

    def _strings(self) -> Iterator[str]:
        arguments = self.action.arguments
        if isinstance(arguments, dict):
            arguments = {key: value for key, value in arguments.items() if key not in _NARRATION}
        pending, room, values_left = [arguments], shell.LONGEST, _MOST_VALUES
        while pending and room >= 0 and values_left >= 0:
            value = pending.pop()
            if isinstance(value, str):
                yield value[:room]
                room -= len(value)
            elif isinstance(value, dict | list | tuple):
                values_left -= len(value)
                if values_left >= 0:
                    pending += reversed(value.values() if isinstance(value, dict) else value)
        self.is_whole = room >= 0 and values_left >= 0


class _Matcher:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.commands = [CommandPattern(pattern) for pattern in rule.command]
        self._texts = [TextPattern(pattern) for pattern in rule.text]
        self._paths = Globs(rule.path)

    def accepts(self, part: _Part) -> bool:
        """Checks every condition of the rule except `command`."""
        rule, action = self.rule, part.action
        return (
            (not rule.tool or matches_name(rule.tool, action.tool))
            and (not rule.actor or matches_name(rule.actor, action.actor))
            and (not rule.path or any(self._paths.matches(path) for path in action.paths))
            and (not rule.text or any(pattern.is_in(part.text) for pattern in self._texts))
        )


class _Rulebook:
    """Rules indexed by the program that they name, so that a command is tried only against those that can match."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        matchers = [_Matcher(rule) for rule in rules]
        self._without_command = [matcher for matcher in matchers if not matcher.commands]
        self._by_program: dict[str, list[tuple[_Matcher, CommandPattern]]] = {}
        self._any_program: list[tuple[_Matcher, CommandPattern]] = []
        for matcher in matchers:
            for pattern in matcher.commands:
                if pattern.program.globs:
                    self._any_program.append((matcher, pattern))
                else:
                    for program in pattern.program.literals:
                        self._by_program.setdefault(program, []).append((matcher, pattern))

    def matching(self, part: _Part) -> list[Rule]:
        matchers = dict.fromkeys([*(matcher for matcher, _ in self._by_command(part)), *self._without_command])
        return [matcher.rule for matcher in matchers if matcher.accepts(part)]

    def matching_through_wrappers(self, part: _Part) -> list[Rule]:
        """A rule for `uv run pytest` also decides the wrapped `pytest`. A rule for just `uv run` does not."""
        if (command := part.command) is None or not (self._by_program or self._any_program):
            return []
        rules, wrapper = [], command.wrapper
        while wrapper is not None:
            outer = _Part(part.action, wrapper)
            for matcher, pattern in self._by_command(outer):
                named = {name.rpartition("/")[2].lower() for word in pattern.required for name in word.literals}
                if command.program in named and matcher.accepts(outer):
                    rules.append(matcher.rule)
            wrapper = wrapper.wrapper
        return rules

    def _by_command(self, part: _Part) -> Iterator[tuple[_Matcher, CommandPattern]]:
        if part.command is not None:
            program = part.command.program
            for matcher, pattern in (*self._by_program.get(program, ()), *self._any_program):
                if pattern.matches(program, part.arguments):
                    yield matcher, pattern


@lru_cache(maxsize=8)
def _rulebook(rules: tuple[Rule, ...]) -> _Rulebook:
    return _Rulebook(rules)


@cache
def _default_rulebook() -> _Rulebook:
    return _Rulebook(default_rules())


@cache
def _database_rulebook() -> _Rulebook:
    """What may change an attached database, even where the policy rates it low."""
    tools = next(rule.tool for rule in default_rules() if rule.name == "change data through a tool")
    clients = [Rule("client", "low", command=_DATABASE_CLIENTS), Rule("tool", "low", tool=tools)]
    return _Rulebook([*clients, *(rule for rule in default_rules() if rule.name in _DATABASE_RULES)])
