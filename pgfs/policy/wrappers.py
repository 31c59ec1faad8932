"""Finds the commands that are run by wrappers such as sudo, xargs and docker exec."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "ash", "fish"})


class Wrapped(NamedTuple):
    commands: Sequence[Sequence[str]] = ()
    script: str | None = None
    runs_input: bool = False


class _Form(NamedTuple):
    """How to read one wrapper's arguments."""

    valued: str = ""
    """Its options that take the next word as their value."""
    operands: int = 0
    """How many operands come before the command, such as a host or a duration."""
    script_options: str = ""
    joins: bool = False
    """It hands the words to a shell as one script."""


_CONTAINER = _Form(
    "-e --env --env-file -u --user -w --workdir -v --volume -p --publish --name --network --net --entrypoint --mount "
    "--platform -l --label -m --memory --cpus --add-host -h --hostname --link --index --pull --gpus --cap-add",
    operands=1,
)
_NODE = _Form("-p --package -w --workspace --filter", script_options="-c --call")
_UV = _Form(
    "--with --with-requirements --with-editable --from -p --python --project --directory --package --extra --group "
    "--env-file --index --spec"
)
_KUBERNETES = _Form("-n --namespace -c --container --context --kubeconfig", operands=1)
_FORMS = {
    "sudo": _Form("-u --user -g --group -h --host -p --prompt -C -D --chdir -R -r -t -T -U"),
    "doas": _Form("-u -C"),
    "su": _Form("-s --shell -g", operands=1, script_options="-c --command"),
    "runuser": _Form("-u --user -g", script_options="-c --command"),
    "env": _Form("-u --unset -C --chdir", script_options="-S --split-string"),
    "xargs": _Form("-a --arg-file -d --delimiter -E -I -L -n --max-args -P --max-procs -s"),
    "parallel": _Form("-j --jobs -n -N -I -a", joins=True),
    "timeout": _Form("-s --signal -k --kill-after", operands=1),
    "nice": _Form("-n --adjustment"),
    "ionice": _Form("-c --class -n --classdata"),
    "time": _Form("-f --format -o --output"),
    "exec": _Form("-a"),
    "stdbuf": _Form("-i -o -e"),
    "strace": _Form("-e -o -p -s"),
    "flock": _Form("-w --timeout -E", operands=1, script_options="-c --command"),
    "watch": _Form("-n --interval", joins=True),
    "eval": _Form(joins=True),
    "ssh": _Form("-b -B -c -D -E -e -F -I -i -J -L -l -m -O -o -p -Q -R -S -W -w", operands=1, joins=True),
    "sshpass": _Form("-p -f -d"),
    "dotenv": _Form("-e -f -v"),
    "uvx": _UV,
    "uv run": _UV,
    "uv tool run": _UV,
    "pipx run": _UV,
    "aws-vault exec": _Form("-d --duration --region", operands=1),
    "heroku run": _Form("-a --app -r --remote", joins=True),
    "pgfs run": _Form("-b --branch --actor --inverse --at -m --message --name --task -w --workspace -C --model --tool"),
    **dict.fromkeys(("chroot", "taskset", "gosu", "direnv exec"), _Form(operands=1)),
    **dict.fromkeys(("nohup", "command", "builtin", "setsid", "busybox", "coproc", "!", "cross-env"), _Form()),
    **dict.fromkeys(("npx", "bunx", "pnpx", "npm exec", "pnpm exec", "pnpm dlx", "yarn exec", "yarn dlx"), _NODE),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "hatch run", "bundle exec"), _Form()),
    **dict.fromkeys(("doppler run", "op run", "railway run", "dotenvx run"), _Form("-p -c -e -f --env-file")),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), _Form("-n --name -p --prefix --cwd")),
    **dict.fromkeys(("kubectl exec", "oc exec"), _KUBERNETES),
    **{
        f"{engine} {verb}": _CONTAINER
        for engine in ("docker", "podman", "docker compose", "podman compose", "docker container", "docker-compose")
        for verb in ("exec", "run")
    },
}
_STEMS = {name.rsplit(" ", cut)[0] for name in _FORMS for cut in range(1, name.count(" ") + 1)}
_BEFORE_SUBCOMMAND = _Form(
    "-f --file -p --project-name --profile --env-file -n --namespace --context --kubeconfig -H --host -C --directory "
    "--project --filter"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*")


def unwrap(program: str, arguments: Sequence[str]) -> Wrapped | None:
    if program in _SHELLS:
        return _shell(arguments)
    if program == "find":
        return _find(arguments)
    if program in ("fd", "fdfind"):
        start = next((i for i, word in enumerate(arguments) if word in ("-x", "-X", "--exec", "--exec-batch")), None)
        return None if start is None else Wrapped([arguments[start + 1 :]])
    if program == "trap":
        return Wrapped(script=arguments[0]) if arguments else None
    if program == "command" and arguments[:1] in (["-v"], ["-V"]):
        return Wrapped()
    if _PYTHON.fullmatch(program):
        return _python(arguments)
    if program in ("yarn", "pnpm") and arguments and arguments[0] in ("prisma", "knex", "sequelize", "wrangler", "cdk"):
        return Wrapped([arguments])
    while program in _STEMS and (rest := arguments[_skip_options(arguments, 0, _BEFORE_SUBCOMMAND) :]):
        program, arguments = f"{program} {rest[0]}", rest[1:]
    return _by_form(program, arguments, _FORMS[program]) if program in _FORMS else None


def _skip_options(arguments: Sequence[str], index: int, form: _Form) -> int:
    valued, script_options = form.valued.split(), form.script_options.split()
    while index < len(arguments) and (word := arguments[index]).startswith("-") and word not in script_options:
        if word == "--":
            return index + 1
        ends_valued = word[1:].isalpha() and [f"-{letter}" in valued for letter in word[1:]].count(True) == 1
        index += 2 if word in valued or (ends_valued and f"-{word[-1]}" in valued) else 1
    return index


def _by_form(name: str, arguments: Sequence[str], form: _Form) -> Wrapped | None:
    index = _skip_options(arguments, 0, form)
    if "--" in arguments and (form is _KUBERNETES or (name == "pgfs run" and index)):
        index = arguments.index("--") + 1
    elif form.operands and not (index < len(arguments) and arguments[index] in form.script_options.split()):
        index = _skip_options(arguments, index + form.operands, form)
    if index + 1 < len(arguments) and arguments[index] in form.script_options.split():
        return Wrapped(script=arguments[index + 1])
    while index < len(arguments) and not form.joins and _ASSIGNMENT.match(arguments[index]):
        index += 1
    if not (words := arguments[index:]):
        return Wrapped(runs_input=True) if name in ("ssh", "su", "sudo") else None
    return Wrapped(script=" ".join(words)) if form.joins else Wrapped([words])


def _shell(arguments: Sequence[str]) -> Wrapped | None:
    index = _skip_options(arguments, 0, _Form("-o -O --rcfile --init-file"))
    flags = "".join(word for word in arguments[:index] if word.startswith("-") and not word.startswith("--"))
    if index >= len(arguments) or "s" in flags:
        return Wrapped(runs_input=True)
    return Wrapped(script=arguments[index]) if "c" in flags else None


def _python(arguments: Sequence[str]) -> Wrapped | None:
    index = _skip_options(arguments, 0, _Form("-W -X", script_options="-m -c"))
    if index < len(arguments) and arguments[index] == "-m":
        index += 1
    elif index >= len(arguments) or not arguments[index].endswith(".py"):
        return None
    return Wrapped([arguments[index:]])


def _find(arguments: Sequence[str]) -> Wrapped | None:
    commands: list[list[str]] = []
    is_inside = False
    for word in arguments:
        if is_inside and word not in (";", "+"):
            commands[-1].append(word)
        elif is_inside := word in ("-exec", "-execdir", "-ok", "-okdir"):
            commands.append([])
    return Wrapped(commands) if commands else None
