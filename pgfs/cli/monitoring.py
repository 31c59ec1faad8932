"""The options that `health` and `metrics` share."""

import click

timeout_option = click.option(
    "--timeout", type=click.IntRange(1, 3600), default=4, show_default=True, metavar="SECONDS",
    help="How long a daemon, and then its database, may take to answer.",
)  # fmt: skip
lag_option = click.option(
    "--max-lag", type=click.IntRange(1, 86400), default=30, show_default=True, metavar="SECONDS",
    help="How long a mount may take to commit, to get the lease, or to catch up with its branch.",
)  # fmt: skip
