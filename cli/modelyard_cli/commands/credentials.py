"""The credentials commands: add, list and remove."""

import sys
from typing import Annotated

import typer

from modelyard import Client
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import show, show_json, show_table

app = typer.Typer(no_args_is_help=True, help="Store Hugging Face tokens that read an organization's private repos.")
Name = Annotated[str, typer.Argument(help="Your name for the credential, such as my-org-read.")]


@app.command()
def add(
    name: Name,
    org: Annotated[list[str], typer.Option(help="A Hub organization or user that the token is for. Repeatable.")],
    developer: Annotated[
        list[str] | None, typer.Option(help="A developer_uid that may use the token. Repeatable; default: admin.")
    ] = None,
) -> None:
    """Store a token, read from the terminal or standard input. It replaces a credential of the same name."""
    token = typer.prompt("Hub token", hide_input=True) if sys.stdin.isatty() else sys.stdin.read()
    Client().store_credential(name, token.strip(), org, developer or ["admin"])
    show(f"Stored {name}")


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the stored credentials, without their tokens."""
    found = Client().credentials()
    if as_json:
        return show_json(found)
    rows = [(name, ", ".join(one["organizations"]), ", ".join(one["developers"])) for name, one in found.items()]
    return show_table([("NAME", "ORGANIZATIONS", "DEVELOPERS"), *rows])


@app.command()
def remove(name: Name) -> None:
    """Delete a stored credential."""
    Client().remove_credential(name)
    show(f"Removed {name}")
