"""The commands that change a live submission: alias, rollback, scale, pin, deactivate and teardown."""

import sys
from typing import Annotated

import typer

from modelyard import Client, ModelyardError
from modelyard.results import Ended
from modelyard_cli.commands.options import AsJson, Id
from modelyard_cli.output import local_time, say, show, show_json, show_table
from modelyard_cli.waiting import wait_until_promoted

Reason = Annotated[str, typer.Option(help="Your reason. The submission's record shows it with your name.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even if an alias names the submission.")]
Force = Annotated[bool, typer.Option("--force", help="Continue even if the submission is a scorer in use.")]


def alias(
    name: Annotated[str | None, typer.Argument(help="The alias. Omit it to list all aliases.")] = None,
    submission_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The submission to point to.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias, but not its model.")] = False,
    history: Annotated[bool, typer.Option("--history", help="List the alias's moves, the newest first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Point an alias to a deployed submission, atomically. You can use an alias wherever an id is accepted."""
    if remove and (submission_id or not name):
        raise typer.BadParameter("--remove takes an alias and no id, as in `modelyard alias prod --remove`.")
    if history and (submission_id or remove or not name):
        raise typer.BadParameter("--history takes only an alias, as in `modelyard alias prod --history`.")
    client = Client()
    if name and history:
        moves = client.alias_history(name)
        rows = [(move["at"] and local_time(move["at"]), move["submission_id"], move["by"]) for move in moves]
        return show_json(moves) if as_json else show_table([("SINCE", "ID", "MOVED BY"), *rows])
    if name and submission_id:
        moved = client.alias(name, submission_id)
        return show_json(moved) if as_json else show(f"{name} names {moved['submission_id']}")
    if name and remove:
        removed = client.remove_alias(name)
        return show_json(removed) if as_json else show(f"{name} is removed")
    found = {known: target for known, target in client.aliases().items() if name in (None, known)}
    if name and not found:
        raise ModelyardError("not_found", f"There is no alias {name!r}.", "See `modelyard alias`.")
    return show_json(found) if as_json else show_table(found.items())


def rollback(
    name: Annotated[str, typer.Argument(metavar="ALIAS", help="The alias to roll back.", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Put the exact weights and recipe of an alias's previous model back, and wait until they serve."""
    client = Client()
    answer = client.rollback(name, wait=False)
    if not answer["serving"]:
        say(
            f"Starting {answer['previous']} again"
            + (f" as {answer['submission_id']}" if answer["submission_id"] != answer["previous"] else "")
        )
        wait_until_promoted(client, answer["submission_id"], name)
        answer["serving"] = True
    (show_json if as_json else show)(answer if as_json else f"{name} is rolled back to {answer['submission_id']}")


def scale(
    submission_id: Id,
    replicas: Annotated[int, typer.Argument(min=1, max=64, help="The number of engines to serve the model.")],
    as_json: AsJson = False,
) -> None:
    """Change the number of replicas of a live submission. The remaining replicas keep serving."""
    answer = Client().scale(submission_id, replicas)
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is being scaled to {replicas}")


def pin(
    submission_id: Id,
    off: Annotated[bool, typer.Option("--off", help="Remove the pin.")] = False,
    as_json: AsJson = False,
) -> None:
    """Protect a deployed submission: it is never retired, and if its engine fails you get an alert instead."""
    answer = Client().pin(submission_id, not off)
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is {'not ' if off else ''}pinned")


def _confirm_if_aliased(client: Client, submission_id: str, action: str, yes: bool) -> None:
    """Only a person at a terminal is asked. A script goes on, and gets the gateway's warning."""
    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
        record = client.record(submission_id)
        if record["aliases"] and record["status"] == "deployed":
            serves = f"{record['submission_id']} serves {' and '.join(record['aliases'])}"
            typer.confirm(f"{serves}, so those chats will fail. {action}?", abort=True, err=True)


def _warn(answer: Ended) -> Ended:
    if warning := answer.get("warning"):
        say(f"Warning: {warning}")
    return answer


def deactivate(
    submission_id: Id, reason: Reason = "", force: Force = False, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Stop a submission's chats and cancel its unfinished stages. It is torn down after a grace period."""
    client = Client()
    _confirm_if_aliased(client, submission_id, "Deactivate it", yes)
    answer = _warn(client.deactivate(submission_id, reason, force=force))
    (show_json if as_json else show)(answer if as_json else f"{submission_id} is {answer['status']}")


def teardown(
    submission_id: Id,
    reason: Reason = "",
    force: Force = False,
    yes: Yes = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until everything is removed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a submission's engine and its other resources, whatever its status. This cannot be undone."""
    client = Client()
    _confirm_if_aliased(client, submission_id, "Tear it down", yes)
    answer = _warn(client.teardown(submission_id, reason, force=force))
    submission_id = answer["submission_id"]
    if wait:
        answer["status"] = next(one["status"] for one in client.watch(submission_id) if one["status"] == "torndown")
    done = "is torndown" if answer["status"] == "torndown" else "is being torn down"
    (show_json if as_json else show)(answer if as_json else f"{submission_id} {done}")
