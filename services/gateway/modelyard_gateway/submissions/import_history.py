"""Storing a record from another system as history."""

from typing import Any

from pydantic import BaseModel

from modelyard.domain.submissions.events import Submitted
from modelyard.parsing.imported_records import imported_from
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.submissions.submit import require_within_size


class ImportReport(BaseModel):
    submission_id: str
    imported: bool
    ignored: list[str]


async def import_history(context: Context, fields: dict[str, Any]) -> ImportReport:
    name, event, ignored = imported_from(fields)
    require_within_size(event)
    if await context.buckets.aliases.target(name):
        raise Refusal(
            "id_taken", f"{name} is an alias, and the record would hide it.", "Give it another submission_id."
        )
    is_new = await context.broker.events.append(name, event)
    found = (await context.broker.events.state(name)).get(Submitted)
    if not (found and found.imported and found.model_repo == event.model_repo):
        raise Refusal("id_taken", f"{name} is the id of another submission.", "Give the record another submission_id.")
    return ImportReport(submission_id=name, imported=is_new, ignored=ignored)
