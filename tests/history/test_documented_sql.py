import re
from pathlib import Path

import pytest

from pgfs.api import sql
from pgfs.api.workspace import Workspace

ROOT = Path(__file__).parents[2]


@pytest.fixture
def ask(api, mount):
    """A header and rows, with each value as the docs show it."""
    with Workspace.open(mount.path) as workspace:

        def ask(query):
            table = sql.query(workspace.connection, query.replace("'work'", f"'{mount.workspace}'"))
            return [
                list(table.columns),
                *(["" if cell is None else str(cell).strip() for cell in row] for row in table.rows),
            ]

        yield ask


def test_each_recipe_gives_the_result_that_is_shown(mount, ask):
    page = (ROOT / "docs/recipes.md").read_text()
    mount.sh(re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1])
    recipes = re.findall(r"```sql\n([^`]*)```\n\n((?:\|.*\n)+)", page)
    assert len(recipes) == page.count("```sql") > 10
    for query, table in recipes:
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        assert ask(query) == [header, *rows], query


def test_the_queries_in_other_pages_find_something(mount, ask):
    mount.sh("echo one > app.py && touch README.md && pgfs savepoint before-refactor && echo two > app.py")
    pages = [(ROOT / name).read_text() for name in ("README.md", "docs/sql.md")]
    queries = [query for page in pages for query in re.findall(r'pgfs sql "(.*?)"', page)]
    assert queries
    for query in queries:
        assert ask(query)[1:], query
