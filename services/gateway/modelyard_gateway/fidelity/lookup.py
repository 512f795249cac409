"""A submission's latest measurement, as its owner sees it."""

from modelyard.domain.evaluations.fidelity import Measurement
from modelyard_gateway.context import Context
from modelyard_gateway.evaluations.lookup import evaluator_obstacle


async def measurement_of(context: Context, submission_id: str) -> Measurement | None:
    """If no evaluator can work, an open one says so in place of its last progress."""
    found = await context.buckets.measurements.get(submission_id)
    if found and found.is_open and (detail := await evaluator_obstacle(context)):
        return found.model_copy(update={"progress": found.progress.model_copy(update={"detail": detail})})
    return found
