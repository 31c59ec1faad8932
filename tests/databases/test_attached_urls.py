"""URLs as frameworks spell them, in .env files as people write them."""

import pytest

from pgfs.errors import UsageError
from pgfs.model.databases import Address
from pgfs.model.policy import Action, Policy
from pgfs.policy.risk_rules import assess
from pgfs.store.attached import urls

URL = "postgresql://app:p%40ss@db:6000/shop"


@pytest.mark.parametrize(
    "text",
    [
        f"DATABASE_URL={URL}",
        f'\ufeffDATABASE_URL="{URL}?schema=public&connection_limit=5"\r\nOTHER=1\r\n',
        f"# DATABASE_URL=postgres://old\nnot a setting\nexport DATABASE_URL = '{URL}'  # local\n",
        f"DATABASE_URL=postgres://old\nDATABASE_URL={URL.replace('ql:', 'ql+psycopg:')}",
        "USER=app\nPASSWORD=p@ss\nDATABASE_URL=postgres://${USER}:${PASSWORD}@${HOST}:${PORT:-6000}/shop",
        "DATABASE_URL=jdbc:postgresql://db:6000/shop?user=app&password=p%40ss",
    ],
)
def test_the_url_is_found(text):
    url = urls.parse(urls.in_env_file(text.encode(), "DATABASE_URL", {"HOST": "db"}), "DATABASE_URL", {})
    assert (urls.address_of(url), url.settings["password"]) == (Address("db", 6000, "app", "shop"), "p@ss")


def test_the_callers_variables_and_a_drivers_tls_option_count():
    url = urls.parse("postgresql+asyncpg:///shop?ssl=true", "URL", {"PGHOST": "db", "PGUSER": "u", "PGPASSWORD": "x"})
    assert urls.address_of(url) == Address("db", 5432, "u", "shop")
    assert (url.settings["sslmode"], url.settings["password"]) == ("require", "x")


@pytest.mark.parametrize(
    "url",
    [
        "mysql://app:4711@db/shop", "4711", "postgres://app:4711/x@db/shop", "postgres://app:4711?x=y@db/shop",
        "postgres://app:4711@a,b/shop", "postgres://app:4711@db/shop?pgbouncer=true",
    ],
)  # fmt: skip
def test_a_refusal_does_not_repeat_the_password(url):
    with pytest.raises(UsageError) as refusal:
        urls.parse(url, "URL", {})
    assert "URL" in refusal.value.cause
    assert "4711" not in refusal.value.cause + refusal.value.hint


def test_clients_and_migrations_are_recognised_whatever_their_risk():
    def uses(command, tool="Bash"):
        return assess(Policy(default_rules=False), Action("agent", tool, command)).uses_database

    clients = ["psql -f x.sql", "cd api && uv run alembic upgrade head", "npx prisma db seed", "npm run db:reset"]
    clients += ["docker compose exec db psql", "python manage.py migrate", "cat x.sql | sudo -u postgres psql"]
    assert [command for command in clients if not uses(command)] == []
    assert not any(map(uses, ["ls", "grep psql README", "npm test", "git commit -m 'alembic upgrade'"]))
    assert uses(None, "mcp__postgres__query")
