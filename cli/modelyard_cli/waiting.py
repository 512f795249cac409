"""Waiting for a submission, with its progress on the screen."""

from typing import Any

from modelyard import Client
from modelyard.client import Goal, is_settled
from modelyard.results import Record
from modelyard_cli.output import show, show_json


def wait_until(client: Client, submission_id: str, goal: Goal, *, skip_logs: int = 0) -> Record:
    """Raises the submission's own error if it fails, and `not_serving` if it ends in another way."""
    from modelyard_cli.progress import failure_of, follow

    record = follow(client, submission_id, lambda record: is_settled(record, goal), skip_logs=skip_logs)
    if error := failure_of(record, goal):
        raise error
    return record


def wait_until_promoted(client: Client, submission_id: str, alias: str) -> None:
    from modelyard_cli.promotion import wait_for_alias

    wait_until(client, submission_id, "serving")
    wait_for_alias(client, submission_id, alias)


def announce(
    client: Client, submission_id: str, wait: bool | None, goal: Goal | None, as_json: bool, fields: dict[str, Any]
) -> None:
    """With `evaluate` it waits unless told not to, so that the exit status says whether the alias moved."""
    alias, wait = fields.get("alias"), bool(fields.get("evaluate")) if wait is None else wait
    if not as_json:
        show(submission_id)
    try:
        if wait and alias and goal != "deployed":
            wait_until_promoted(client, submission_id, alias)
        elif wait:
            wait_until(client, submission_id, goal or ("serving" if fields.get("fidelity") else "deployed"))
    finally:
        if as_json:
            show_json(client.record(submission_id) if wait else {"submission_id": submission_id})
