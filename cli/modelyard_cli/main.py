"""The `modelyard` command. Commands import what is heavy when they run, so that `--help` and `status` stay quick."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from modelyard import ModelyardError, __version__
from modelyard_cli.commands import (
    arena,
    backups,
    chatting,
    credentials,
    importing,
    keys,
    operating,
    reading,
    replaying,
    steering,
    submitting,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Submit": [submitting.run, submitting.submit, submitting.inspect, replaying.resubmit, importing.import_],
    "Look": [reading.status, reading.list_, reading.logs, reading.events, reading.flagged, operating.link],
    "Use and end": [
        chatting.chat,
        steering.alias,
        steering.scale,
        steering.pin,
        steering.deactivate,
        steering.teardown,
    ],
    "Compare": [arena.leaderboard, arena.battles, arena.retire],
    "Operate": [
        operating.up,
        operating.down,
        operating.serve,
        operating.provision,
        operating.env,
        operating.doctor,
        operating.sweep,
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
