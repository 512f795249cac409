"""Following a submission that is serving until its alias moves, through the evaluation that it may have to pass."""

import time

from modelyard import Client, ModelyardError
from modelyard_cli.output import say
from modelyard_cli.progress import failure_of

_PROMOTION_SECONDS = 30
_LOOK_EVERY = 2


def wait_for_alias(client: Client, submission_id: str, alias: str) -> None:
    """Raises unless the alias moves. There is no deadline while an evaluation is open."""
    deadline, next_look, said = time.monotonic() + _PROMOTION_SECONDS, 0.0, ""
    for record in client.watch(submission_id):
        # An older gateway does not give this field.
        evaluation_id = record.get("evaluation_id")
        if alias in (record["aliases"] or []):
            if evaluation_id and (result := client.evaluation(evaluation_id)["result"]):
                say(result["conclusion"])
            return say(f"{alias} names {submission_id}")
        if (alert := record["alert"]) and alert["code"] == "promotion_held":
            raise ModelyardError(alert["code"], alert["message"], alert["hint"])
        if error := failure_of(record, "promoted"):
            raise error
        if record["stage"] != "serving":
            # The reaper has asked for its fidelity.
            deadline = time.monotonic() + _PROMOTION_SECONDS
        if evaluation_id and time.monotonic() >= next_look:
            next_look = time.monotonic() + _LOOK_EVERY
            if line := _progress(client, evaluation_id, said):
                deadline = time.monotonic() + _PROMOTION_SECONDS
                if line != said:
                    say(said := line)
        if time.monotonic() > deadline:
            break
    hint = f"See `modelyard logs {submission_id}`, and check that a reaper is running: the reaper moves aliases."
    raise ModelyardError("wait_timeout", f"{submission_id} is serving, but {alias} has not moved to it.", hint)


def _progress(client: Client, evaluation_id: str, last: str) -> str | None:
    """None once the evaluation has ended."""
    try:
        evaluation = client.evaluation(evaluation_id)
    except ModelyardError as error:
        # The watch of the record decides how long an outage may last.
        if error.code in ("gateway_unreachable", "broker_unavailable", "rate_limited"):
            return last
        raise
    if evaluation["status"] not in ("pending", "running"):
        return None
    progress = evaluation["progress"]
    count = f"{progress['done']}/{progress['total']} conversations" if progress["total"] else ""
    parts = (f"… evaluating against {evaluation['baseline']} ({evaluation_id})", count, progress["detail"])
    return "  ".join(filter(None, parts))
