import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_documented_queries_run_and_find_something(mount):
    mount.sh("echo one > app.py && echo x > old && touch README.md && pgfs savepoint before-refactor")
    mount.sh("echo two > app.py && rm old")
    blocks = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL)
    queries = [query for block in blocks for query in block.split(";") if query.strip()]
    queries += re.findall(r'pgfs sql "(.*?)"', (ROOT / "README.md").read_text())
    assert len(queries) > 5
    for query in queries:
        assert mount.sql("\n" + query.replace("'work'", ":ws")), query
