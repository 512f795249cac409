"""credentials add, list and remove."""

import sys
from typing import Annotated

import typer

from modelyard import Client
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import show, show_json, show_table

app = typer.Typer(no_args_is_help=True, help="Keep Hub tokens for private repos, each for certain organizations.")


@app.command()
def add(
    name: str,
    org: Annotated[list[str], typer.Option(help="A Hub organization or user whose repos it reads. Repeatable.")],
    developer: Annotated[
        list[str] | None, typer.Option(help="A developer_uid on whose behalf it is used. Repeatable; default admin.")
    ] = None,
) -> None:
    """Store a token, read from the terminal or standard input. One of the same name is replaced."""
    token = typer.prompt("Hub token", hide_input=True) if sys.stdin.isatty() else sys.stdin.read()
    Client().store_credential(name, token.strip(), org, developer or ["admin"])
    show(f"Stored {name}")


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List them, without their tokens."""
    found = Client().credentials()
    if as_json:
        return show_json(found)
    rows = [(name, ", ".join(one["organizations"]), ", ".join(one["developers"])) for name, one in found.items()]
    return show_table([("NAME", "ORGANIZATIONS", "DEVELOPERS"), *rows])


@app.command()
def remove(name: str) -> None:
    """Delete one."""
    Client().remove_credential(name)
    show(f"Removed {name}")
