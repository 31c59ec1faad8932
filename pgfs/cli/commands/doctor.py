import click

from pgfs.cli import output
from pgfs.cli.options import json_option, place, place_options
from pgfs.cli.parsers import Command


@click.command(cls=Command)
@json_option
@place_options
@click.pass_context
def doctor(context: click.Context, as_json: bool) -> None:
    """Check that this machine has what pgfs needs.

    This changes nothing. Each failed check comes with a hint on how to fix it.

    Examples:
        pgfs doctor
    """
    from pgfs.api.monitoring.doctor import examine

    findings = examine(place().dsn)
    if as_json:
        output.json(findings)
    else:
        for finding in findings:
            fault = output.styled("none", "yellow") if finding.optional else output.styled("FAIL", "red")
            verdict = output.styled("ok  ", "green") if finding.ok else fault
            output.line(f"{verdict}  {finding.name:14}  {output.safe(finding.detail)}")
            if finding.hint:
                output.say(f"{'':22}hint: {finding.hint}")
    context.exit(0 if all(finding.ok or finding.optional for finding in findings) else 1)
