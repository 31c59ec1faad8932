import itertools
import posixpath
import sys
from typing import Any

import click

from pgfs.cli import output, values
from pgfs.cli.diff_output import shown_path
from pgfs.cli.options import filter_options, json_option, open_workspace, place_options
from pgfs.cli.parsers import PathsAfterDashes, paths_after_dashes
from pgfs.model.history import Match
from pgfs.model.versions import spell
from pgfs.util.text import listed


@click.command(cls=PathsAfterDashes)
@click.argument("words", type=values.PATH, nargs=-1, metavar="PATTERN [PATH...]")
@click.option(
    "-e",
    "--regexp",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="A pattern to search for. Use this for several patterns, or for one that starts with -.",
)
@click.option("-i", "--ignore-case", is_flag=True, help="Match upper and lower case alike.")
@click.option(
    "-F", "--fixed-strings", "fixed", is_flag=True, help="Treat PATTERN as plain text, not as a regular expression."
)
@click.option("--word-regexp", "word", is_flag=True, help="Match whole words only.")
@click.option("-l", "--files-with-matches", "files_only", is_flag=True, help="Print only refs and paths.")
@click.option("-E", "-n", "-r", is_flag=True, hidden=True, expose_value=False)  # grep's habits; they always hold
@click.option("--since", type=values.REF, help="Only versions made after REF.")
@click.option("--until", type=values.REF, help="Only versions made up to REF.")
@click.option("--at", type=values.REF, help="Only the tree at REF.")
@click.option("--all-branches", is_flag=True, help="Search the history of every branch.")
@click.option("--every-version", is_flag=True, help="Print a matching line once for each version that contains it.")
@filter_options
@json_option
@place_options
def grep(words: tuple[str, ...], patterns: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Search every version of every file.

    PATTERN is a regular expression, as in Python or `grep -E`. Matches are printed as REF:PATH:LINE:TEXT,
    newest first. Each matching line is printed once, with the newest version that contains it. You can pass
    that REF and PATH to `pgfs cat` or `pgfs restore`.

    Examples:
        pgfs grep "def parse" src
        pgfs grep -il todo --at before-agent
    """
    from pgfs.api.reading import grep

    words = (*words, *paths_after_dashes())
    if not patterns:
        if not words:
            raise click.UsageError("There is no pattern.")
        patterns, words = words[:1], words[1:]
    history = open_workspace().history()
    here, first = history.tree_path("."), list[Match]()
    unreadable = set[str]()

    def tell(searched: int) -> None:
        if not first:  # afterwards it would garble the matches
            show(f"Searched {output.count(searched, 'version')}")

    with output.progress() as show:
        found = grep.grep(history, patterns, words, progress=tell, on_unreadable=unreadable.add, **options)
        first += itertools.islice(found, 1)
    found = itertools.chain(first, found)
    if as_json:
        output.json_array(found)
    elif first:
        output.paged(_line(match, here, options["files_only"]) for match in found)
    if unreadable:
        output.note(f"Not searched, since agents may not read them: {listed(sorted(unreadable), 3)}.")
    if not first:
        output.flush()
        sys.exit(1)


def _line(match: Match, here: str, files_only: bool) -> str:
    place = f"{output.styled(spell(match.version), 'yellow')}:{shown_path(posixpath.relpath(match.path, here))}"
    if files_only:
        return place
    if match.text is None:
        return f"Binary file {place} matches"
    text = output.safe(match.text.removesuffix("\r"), keep="\t")
    return f"{place}:{output.styled(str(match.line), 'green')}:{text}"
