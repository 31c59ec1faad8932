"""Writes PGFS_HOME/hook, the shell script that an agent's hooks run and that starts hook.py.

It runs in all of the user's projects, so it starts Python only for an event that may concern a mount. It still answers
when Python or pgfs is gone. Any change to its text makes `hooks status` call installed hooks stale, until the next
mount rewrites it.
"""

import contextlib
import os
import shlex
import sys
from pathlib import Path

from pgfs import config
from pgfs.agents import user_files
from pgfs.agents.events import denial
from pgfs.agents.vendors import LAUNCHER_NAME, VENDORS

SCRIPT = Path(__file__).absolute().with_name("hook.py")
_REASON = "pgfs does not answer, and its policy fails closed for this call. Ask the user to run pgfs status."
_HEAD = "# Written by `pgfs hooks install`. Usage: sh hook AGENT PHASE\n"
_PROJECTS = "\n".join(f"{each.name}) project=${each.name.upper()}_PROJECT_DIR ;;" for each in VENDORS)
_DENIALS = "\n    ".join(f"{each.name}) echo {shlex.quote(denial(each.name, _REASON))} ;;" for each in VENDORS)
_BODY = f"""
# Cursor also runs Claude Code's hooks. So does Copilot, which takes the same answers as Claude Code.
sender=$1
[ "$1" = claude ] && [ -n "$CURSOR_VERSION" ] && sender=cursor
case $1 in
{_PROJECTS}
esac

ask() {{
    "$python" -I -S "$script" "$1" "$2" "$home"
}}

# Becomes sed, which prints KEY/NAME for each mount. NAME ends at the first character that may get quoted.
list_mounts() {{
    export LC_ALL=C
    exec sed -En '/ - fuse[.]pgfs /s,^([^ ]* ){{4}}[^ ]*/([A-Za-z0-9._-]*)[^/ ]* .* pgfs:.*:([^ ]*) .*,\\3/\\2,p' \\
        /proc/self/mountinfo
}}

names_a_mount() {{
    for mount in $mounts; do
        case $1 in *"${{mount#*/}}"[!A-Za-z0-9_-]*) [ -d "$home/mounts/${{mount%/*}}" ] && return 0 ;; esac
    done
    return 1
}}

# A mount in which the session has made a step also needs to hear how its calls and its tasks end.
has_used_a_mount() {{
    set -- "$home"/agents/*.mounts
    [ -e "$1" ] || return 1
    lead=${{event%%'"session_id":'*}}
    [ ${{#lead}} -lt 1000 ] || return 0 # cutting it off takes quadratic time
    session=${{event#"$lead"'"session_id":'}}
    session=${{session#' '}}
    session=${{session#'"'}}
    session=${{session%%'"'*}}
    case $session in '' | *[!A-Za-z0-9._-]*) return 0 ;; esac
    [ ${{#session}} -gt 64 ] || [ -e "$home/agents/$(hex "$session").mounts" ]
}}

hex() {{
    while [ -n "$1" ]; do printf %02x "'$1" && set -- "${{1#?}}"; done
}}

dispatch() {{
    if ! mounts=$(list_mounts) || names_a_mount "$(pwd -P)/ $project/"; then
        ask "$@"
    elif [ -z "$mounts" ]; then
        cat >/dev/null
        return 1
    else
        event=$(cat)
        # Python is faster than a shell's patterns on a long event.
        [ ${{#event}} -gt 65536 ] || names_a_mount "$event" || {{ [ "$2" != before ] && has_used_a_mount; }} || return 1
        printf %s "$event" | ask "$@"
    fi
}}

dispatch "$@" && exit 0
status=$?

fails_closed() {{
    for marker in "$home"/mounts/*/fail-closed; do
        [ -f "$marker" ] || continue
        top=
        while IFS= read -r line; do top=${{top:+$top
}}$line; done <"$marker"
        [ -n "$top" ] || continue
        # A dead mount cannot be entered, so a project's directory also counts as it is spelled.
        for place in "$(pwd -P)" "$project" "$(physical "$project")"; do
            case $place/ in "$top"/*) return 0 ;; esac
        done
    done
    return 1
}}

physical() {{
    [ -n "$1" ] && cd -P -- "$1" >/dev/null && pwd -P
}}

if [ "$2" = before ] && {{ [ "$status" = 3 ] || fails_closed; }}; then
    # An agent that cannot finish writing its event may not read the answer.
    while read -r line; do :; done
    case $sender in
    {_DENIALS}
    esac
elif [ "$sender" != claude ]; then
    echo '{{}}'
fi
exit 0
"""


def path() -> Path:
    return config.home() / LAUNCHER_NAME


def content() -> bytes:
    values = {"python": sys.executable, "script": str(SCRIPT), "home": str(config.home())}
    return os.fsencode(_HEAD + "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items()) + _BODY)


def write() -> None:
    """Points the hooks of this home at this installation of pgfs."""
    config.private_directory("mounts")
    if user_files.read(path()) != content():
        user_files.replace(path(), content())


def repair() -> None:
    """Rewrites a broken launcher.

    An upgrade may move Python or hook.py, and the hooks would then let every call pass.
    """
    with contextlib.suppress(OSError):
        if path().exists() and fault():
            write()


def fault() -> str | None:
    """Why the launcher cannot start hook.py, or None. It is fine if it starts another installation's."""
    try:
        if (found := user_files.read(path())) is None:
            return f"{path()} is missing."
        head, _, body = os.fsdecode(found).partition("\n\n")
        python, script, home = (word.partition("=")[2] for word in shlex.split(head, comments=True))
    except (OSError, ValueError):
        return f"{path()} is damaged."
    if not os.access(python, os.X_OK):
        return f"{path()} starts {python}, which is gone."
    if not os.path.exists(script):
        return f"{path()} starts {script}, which is gone."
    if home != str(config.home()) or "\n" + body != _BODY:
        return f"{path()} is not what this pgfs writes."
    return None
