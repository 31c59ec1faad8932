"""Completion in bash, zsh and fish. A shell's script runs pgfs with a variable set, and reads what it prints."""

import os
import re

import click
from click.shell_completion import CompletionItem, FishComplete, ShellComplete, ZshComplete, split_arg_string

from pgfs.cli import COMPLETING

_CURSOR = "\0"
_BASH = """\
%(complete_func)s() {
    local kind word
    COMPREPLY=()
    while IFS=, read -r kind word; do
        case $kind in
            plain) COMPREPLY+=("$word") ;;
            file) compopt -o default ;;
            dir) compopt -o dirnames ;;
        esac
    done < <(%(complete_var)s=bash_complete _PGFS_LINE=${COMP_LINE::COMP_POINT} _PGFS_PIECE=$2 "$1" 2>/dev/null)
}
complete -o nosort -F %(complete_func)s %(prog_name)s
"""


class _WholeWords(ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """click leaves out the --at= of --at=REF, though shells replace it too."""
        option = match[0] if (match := re.match(r"--[\w-]+=", incomplete)) else ""
        return [
            CompletionItem(option + item.value, help=item.help) if item.type == "plain" else item
            for item in super().get_completions(args, incomplete)
        ]


class _Bash(_WholeWords):
    """Not click's own: bash cuts step:42 and main@now into pieces, and inserts a name without quoting it."""

    name = "bash"
    source_template = _BASH

    def get_completion_args(self) -> tuple[list[str], str]:
        line = os.environ.get("_PGFS_LINE", "")
        words = split_arg_string(line + _CURSOR)
        self._typed = words[-1].removesuffix(_CURSOR)
        self._is_in_quotes = split_arg_string(f"{line} {_CURSOR}")[-1] != _CURSOR
        return words[1:-1], self._typed

    def format_completion(self, item: CompletionItem) -> str:
        """What replaces the last piece."""
        rest = item.value[len(self._typed) :]
        if not self._is_in_quotes:
            rest = re.sub(r"[^\w@%+=:,./-]", r"\\\g<0>", rest)
        elif re.search(r"""['"$`\\!]""", rest):
            return ""
        return f"{item.type},{os.environ.get('_PGFS_PIECE', '')}{rest}"


class _Zsh(_WholeWords, ZshComplete):
    pass


class _Fish(_WholeWords, FishComplete):
    source_template = FishComplete.source_template.replace("string split", "string split -m 1")  # names hold commas


SHELLS: dict[str, type[ShellComplete]] = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}


def completer(program: click.Command, shell: str) -> ShellComplete:
    return SHELLS[shell](program, {}, "pgfs", COMPLETING)
