"""The `modelyard` command. Commands import what is heavy when they run, so that `--help` and `status` stay quick."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from modelyard import ModelyardError, __version__
from modelyard_cli.commands import (
    admin,
    arena,
    backups,
    chat,
    credentials,
    import_history,
    keys,
    lifecycle,
    records,
    resubmit,
    submit,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Submit": [submit.run, submit.submit, submit.inspect, resubmit.resubmit, import_history.import_],
    "Look": [records.status, records.list_, records.logs, records.events, records.flagged, admin.link],
    "Use and end": [
        chat.chat,
        lifecycle.alias,
        lifecycle.scale,
        lifecycle.pin,
        lifecycle.deactivate,
        lifecycle.teardown,
    ],
    "Compare": [arena.leaderboard, arena.battles, arena.retire],
    "Operate": [
        admin.up,
        admin.down,
        admin.serve,
        admin.provision,
        admin.env,
        admin.doctor,
        admin.sweep,
        backups.backup,
        backups.restore,
    ],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), rich_help_panel=_panel)(_command)
app.add_typer(keys.app, name="keys", rich_help_panel="Operate")
app.add_typer(credentials.app, name="credentials", rich_help_panel="Operate")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Name a Hugging Face model; Modelyard inspects, quantizes, stores, serves and checks it, and tears it down."""


def main() -> None:
    if sys.argv[1:2] != ["serve"]:
        # Without credentials boto3 would ask the instance metadata address. Only a service run on its own may.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        app(prog_name="modelyard")
    except ModelyardError as error:
        from modelyard_cli.output import print_error

        print_error(error.code, error.message, error.hint)
        sys.exit(1)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
