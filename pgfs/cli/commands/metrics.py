import click

from pgfs.cli import output
from pgfs.cli.options import exit_on_signals, json_option, lag_option, place, place_options, timeout_option
from pgfs.cli.parsers import Command
from pgfs.model import names


@click.command(cls=Command)
@click.option(
    "--listen", metavar="[HOST:]PORT", help="Serve /metrics and /health over HTTP. HOST defaults to 127.0.0.1."
)
@timeout_option
@lag_option
@json_option
@place_options
def metrics(listen: str | None, timeout: float, max_lag: float, as_json: bool) -> None:
    """Print or serve this machine's Prometheus metrics.

    The metrics cover all mounts of this PGFS_HOME, or with -w those of one workspace. They are available even
    when the database is down.

    Examples:
        pgfs metrics --listen 9477
    """
    from pgfs.api.monitoring import mount_health
    from pgfs.metrics import http_server, prometheus

    if workspace := place().workspace:
        names.split(workspace)
    if as_json and listen is not None:
        raise click.UsageError("--json does not go with --listen.")
    if as_json:
        output.json_array(
            {
                "path": record.spelled_path,
                "workspace": record.branch.workspace,
                "branch": record.branch.name,
                "measurements": measured,
            }
            for record, measured in mount_health.measurements(workspace, timeout)
        )
    elif listen is None:
        output.write(prometheus.exposition(workspace, timeout))
    else:
        exit_on_signals()
        with http_server.Exporter(listen, workspace, timeout, max_lag) as server:
            output.say(f"Serving {server.url}/metrics and {server.url}/health.")
            output.flush()
            server.serve_forever()
