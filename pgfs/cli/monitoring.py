"""The options that `health` and `metrics` share."""

import click

from pgfs.cli.values import Duration

timeout_option = click.option(
    "--timeout", type=Duration(1, 3600), default="4s",
    help="How long a daemon, and then its database, may take to answer; by default 4s.",
)  # fmt: skip
lag_option = click.option(
    "--max-lag", type=Duration(1, 86400), default="30s",
    help="How long a mount may take to commit, to get the lease, or to catch up; by default 30s.",
)  # fmt: skip
