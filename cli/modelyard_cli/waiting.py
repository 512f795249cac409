"""Waiting for a submission, with its progress on the screen."""

from typing import Any

from modelyard import Client
from modelyard.results import Record
from modelyard_cli.output import show, show_json


def wait_until_deployed(client: Client, submission_id: str, *, measured: bool = False) -> Record:
    """Wait for `deployed`, or with `measured` for `serving`. Raises the submission's own error if it fails."""
    from modelyard_cli.progress import failure_of, follow

    def is_over(record: Record) -> bool:
        if measured and record["status"] == "deployed":
            return record["stage"] == "serving"
        return record["status"] != "pending"

    record = follow(client, submission_id, is_over)
    if error := failure_of(record, "serving" if measured else "deployed"):
        raise error
    return record


def wait_until_promoted(client: Client, submission_id: str, alias: str) -> None:
    from modelyard_cli.promotion import wait_for_alias

    wait_until_deployed(client, submission_id, measured=True)
    wait_for_alias(client, submission_id, alias)


def announce(client: Client, submission_id: str, wait: bool | None, as_json: bool, fields: dict[str, Any]) -> None:
    """With `evaluate` it waits unless told not to, so that the exit status says whether the alias moved."""
    alias, wait = fields.get("alias"), bool(fields.get("evaluate")) if wait is None else wait
    if not as_json:
        show(submission_id)
    try:
        if wait and alias:
            wait_until_promoted(client, submission_id, alias)
        elif wait:
            wait_until_deployed(client, submission_id, measured=bool(fields.get("fidelity")))
    finally:
        if as_json:
            show_json(client.record(submission_id) if wait else {"submission_id": submission_id})
