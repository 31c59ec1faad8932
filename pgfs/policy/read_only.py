"""The tools and commands that are known to change nothing."""

from pgfs.policy.patterns import spellings
from pgfs.policy.shell import ShellCommand


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READING_TOOLS = _words(
    """read grep glob ls notebookread websearch webfetch todoread todowrite toolsearch bashoutput taskoutput tasklist
    taskget askuserquestion enterplanmode exitplanmode lsp read_file read_many_files list_directory list_dir
    search_file_content grep_search grep_files google_web_search web_search web_fetch write_todos view_image
    update_plan read_bash list_bash read_agent list_agents"""
)
_READING_PROGRAMS = _words(
    """: [ basename cat cd cksum cmp column comm cut df diff dirname du echo egrep exit expr false fgrep file fold free
    grep head hexdump id jq less ls lsof md5sum more nl nproc od paste pgrep popd printenv printf ps pushd pwd read
    readlink realpath rev seq set sha1sum sha256sum sha512sum sleep stat strings tac tail test tr true type uname uptime
    wait wc whereis which whoami env man"""
)
_READING_UNLESS_GIVEN = {
    "find": _words("-delete -fprint -fprint0 -fprintf -fls"),
    "fd": frozenset(),
    "rg": _words("--pre"),
    "sort": _words("-o --output"),
    "tree": _words("-o"),
    "date": _words("-s --set"),
}
_READING_SUBCOMMANDS = {
    "git": _words(
        """status log diff show blame grep ls-files ls-tree ls-remote rev-parse rev-list describe shortlog cat-file
        merge-base show-ref check-ignore help version"""
    ),
    "pgfs": _words("status log diff show blame grep steps ls cat"),
    "docker": _words("ps images logs inspect version info"),
    "kubectl": _words("get describe logs explain top version"),
}
PLAIN_WRAPPERS = _words("bash sh zsh dash env command builtin eval exec nice nohup sudo time timeout watch xargs")
_GIT_LISTINGS = _words("branch tag remote reflog")
_LISTING_OPTIONS = _words("-a -r -v -vv -l --list --all --show-current")
_VALUED_OPTIONS = _words("-C -c --git-dir --work-tree -n --namespace --context")
_SED_PRINT = frozenset("0123456789,$p;")


def is_reading_tool(tool: str) -> bool:
    return tool.lower() in _READING_TOOLS


def is_reading_command(command: ShellCommand) -> bool:
    """Whether the program changes nothing. The caller must check where its output is redirected."""
    program, arguments = command.program, command.arguments
    if program in _READING_PROGRAMS or not program:
        return True
    if program in _READING_UNLESS_GIVEN:
        return _READING_UNLESS_GIVEN[program].isdisjoint(spellings(arguments))
    if program == "uniq":
        return sum(not word.startswith("-") for word in arguments) < 2
    if program == "sed":
        is_range = len(arguments) > 1 and arguments[0] == "-n" and _SED_PRINT.issuperset(arguments[1])
        return is_range and not any(word.startswith("-") for word in arguments[2:])
    if program not in _READING_SUBCOMMANDS:
        return False
    subcommand, rest = _subcommand_of(command)
    if program == "git" and subcommand in _GIT_LISTINGS:
        return _LISTING_OPTIONS.issuperset(rest)
    return subcommand in _READING_SUBCOMMANDS[program] and (program != "git" or "--output" not in spellings(rest))


def _subcommand_of(command: ShellCommand) -> tuple[str, tuple[str, ...]]:
    """The subcommand, and the arguments after it."""
    index, arguments = 0, command.arguments
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in _VALUED_OPTIONS else 1
    return (arguments[index] if index < len(arguments) else ""), arguments[index + 1 :]


def is_rehearsal(command: ShellCommand) -> bool:
    """Whether the command only asks for help, or for a dry run."""
    for word in command.arguments:
        if word == "--":
            break
        if word in ("--help", "-help", "--dry-run", "--dryrun", "--dry-run=client", "--dry-run=server"):
            return True
    return command.program == "aws" and command.arguments[-1:] == ("help",)
