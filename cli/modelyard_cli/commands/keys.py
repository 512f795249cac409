"""The keys commands: create, list, quota and revoke."""

import re
from decimal import Decimal
from typing import Annotated, Literal

import typer

from modelyard import Client, ModelyardError
from modelyard.results import Key
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import local_time, say, show, show_json, show_table

app = typer.Typer(no_args_is_help=True, help="Create and revoke API keys, and set their quotas.")

KeyName = Annotated[str, typer.Argument(metavar="KEY", help="A key's id, or its name if the name is unique.")]
MaxLive = Annotated[str | None, typer.Option(metavar="N", help="Limit on live submissions; each replica counts.")]
MaxParameters = Annotated[str | None, typer.Option(metavar="N", help="Limit on a model's parameters, such as 13B.")]
Rate = Annotated[str | None, typer.Option(metavar="N", help="Limit on requests of any kind per minute.")]
DatasetBytes = Annotated[str | None, typer.Option(metavar="N", help="Limit on all datasets together, such as 500M.")]
MaxEvaluations = Annotated[str | None, typer.Option(metavar="N", help="Limit on unfinished evaluations.")]
_LIMITS = {
    "max_live": "LIVE",
    "max_parameters": "PARAMETERS",
    "requests_per_minute": "PER MINUTE",
    "max_dataset_bytes": "DATASET BYTES",
    "max_evaluations": "EVALUATIONS",
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}


def _quota(**given: str | None) -> dict[str, int | None]:
    return {name: _count(name, text) for name, text in given.items() if text is not None}


def _count(name: str, text: str) -> int | None:
    if text.strip().lower() == "none":
        return None
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([kmgbt]?)", text.strip().lower())
    if match is None or (count := Decimal(match[1]) * _UNITS[match[2]]) != int(count):
        message = f"{text!r} is not a limit. Give a whole number such as 3 or 7.5B, or `none` for no limit."
        raise typer.BadParameter(message, param_hint=f"--{name.replace('_', '-')}")
    return int(count)


def _find(client: Client, name: str) -> Key:
    keys = client.keys()
    found = [key for key in keys if name == key["key_id"] or name.startswith(f"my_{key['key_id']}_")]
    found = found or [key for key in keys if name == key["name"] and not key["revoked"]]
    if len(found) > 1:
        ids = ", ".join(key["key_id"] for key in found)
        raise ModelyardError("invalid_request", f"{name} has several keys: {ids}.", "Give a key id instead.")
    if not found:
        shown = name[:12] if name.startswith("my_") else name
        raise ModelyardError("not_found", f"There is no key {shown!r}.", "See `modelyard keys list`.")
    return found[0]


def _show_keys(keys: list[Key]) -> None:
    rows = [
        (
            key["key_id"],
            key["name"],
            key["role"],
            *(f"{limit:,}" if limit is not None else "-" for limit in map(key["quota"].get, _LIMITS)),
            key["created"] and local_time(key["created"]),
            key["revoked"] and local_time(key["revoked"]),
        )
        for key in keys
    ]
    show_table([("ID", "NAME", "ROLE", *_LIMITS.values(), "CREATED", "REVOKED"), *rows])


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The key's owner. For a developer, this is the developer_uid.")],
    role: Annotated[Literal["admin", "developer", "app"], typer.Option(help="The key's role.")] = "developer",
    max_live: MaxLive = None,
    max_parameters: MaxParameters = None,
    requests_per_minute: Rate = None,
    max_dataset_bytes: DatasetBytes = None,
    max_evaluations: MaxEvaluations = None,
    as_json: AsJson = False,
) -> None:
    """Create an API key and print it. The key cannot be shown again."""
    limits = _quota(
        max_live=max_live,
        max_parameters=max_parameters,
        requests_per_minute=requests_per_minute,
        max_dataset_bytes=max_dataset_bytes,
        max_evaluations=max_evaluations,
    )
    key = Client().create_key(name, role, limits)
    if as_json:
        return show_json(key)
    say(f"Created the {role} key {key['key_id']} for {key['name']}. The secret is not stored, so copy it now:")
    return show(key["key"])


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the keys, without their secrets."""
    (show_json if as_json else _show_keys)(Client().keys())


@app.command()
def quota(
    name: KeyName,
    max_live: MaxLive = None,
    max_parameters: MaxParameters = None,
    requests_per_minute: Rate = None,
    max_dataset_bytes: DatasetBytes = None,
    max_evaluations: MaxEvaluations = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's limits. Limits that you do not give stay the same, and `none` removes a limit."""
    limits = _quota(
        max_live=max_live,
        max_parameters=max_parameters,
        requests_per_minute=requests_per_minute,
        max_dataset_bytes=max_dataset_bytes,
        max_evaluations=max_evaluations,
    )
    client = Client()
    key = _find(client, name)
    key = client.set_quota(key["key_id"], {**key["quota"], **limits})
    return show_json(key) if as_json else _show_keys([key])


@app.command()
def revoke(name: KeyName, as_json: AsJson = False) -> None:
    """Revoke a key immediately. Its submissions are not affected."""
    client = Client()
    key = client.revoke_key(_find(client, name)["key_id"])
    return show_json(key) if as_json else show(f"The key {key['key_id']} of {key['name']} is revoked")
