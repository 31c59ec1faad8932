"""A mount with a development database."""


class Shop:
    """The database `shop` of a mount, with a table `item`."""

    def __init__(self, mount):
        self.mount, self.machine = mount, mount.machine
        self.url = mount.run("db", "url", "shop").stdout.strip()

    def sql(self, query, url=None, status=0, **options):
        """As a person, from outside the tree."""
        done = self.machine.execute([*psql(query), url or self.url], status=status, **options)
        return done.stdout.strip() if status == 0 else done.stderr

    def step(self, query, *options, actor="agent", **more):
        """As one step of an agent."""
        script = 'exec "$@" "${DATABASE_URL:?}"'
        command = ["sh", "-c", script, "sh", *psql(query)]
        return self.mount.run("run", "--actor", actor, *options, "--", *command, **more).stdout.strip()

    def items(self, url=None, **options):
        return self.sql("select string_agg(name, ' ' order by name) from item", url, **options)


def psql(query):
    return ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", query]
