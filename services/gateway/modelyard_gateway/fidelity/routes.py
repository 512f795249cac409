"""Routes that measure how closely a submission follows its source."""

from fastapi import APIRouter
from pydantic import BaseModel

from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.evaluations.evaluation import Name
from modelyard.domain.evaluations.fidelity import Measurement
from modelyard.domain.submissions.events import Uploaded
from modelyard_gateway.auth.roles import AdminOrDeveloper, Caller
from modelyard_gateway.datasets.lookup import dataset_for
from modelyard_gateway.fidelity.lookup import measurement_of
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal, require_no_twin
from modelyard_gateway.submissions import quotas
from modelyard_gateway.submissions.submit import require_upgraded

router = APIRouter(prefix="/models/{submission_id}/fidelity", tags=["Fidelity"], route_class=Route)


class NewMeasurement(BaseModel, frozen=True, extra="forbid"):
    dataset: Name = BUNDLED


@router.post("")
async def measure_fidelity(
    caller: AdminOrDeveloper, submission_id: str, asked: JsonBody[NewMeasurement] = NewMeasurement()
) -> Measurement:
    """Start comparing the model as it is served with its source. It waits for a model that is still pending."""
    state, measurements = await caller.own(submission_id), caller.context.buckets.measurements
    name = state.submission_id
    require_no_twin(state)
    if not state.live:
        raise Refusal("not_serving", f"{name} is {state.status}, so it has no engine.", "Resubmit it.")
    if (uploaded := state.get(Uploaded)) and uploaded.kind != "chat":
        raise Refusal("not_a_chat_model", f"{name} is a scorer, which predicts no tokens.", "Name a chat model.")
    await require_upgraded(caller.context)
    dataset = await dataset_for(caller, asked.dataset)
    async with quotas.quota_lock(caller):
        await quotas.require_quota(caller, 1, of=quotas.twin_for(name))
        started = await measurements.start(name, dataset.developer_uid, dataset.name)
    if (started.developer_uid, started.dataset) != (dataset.developer_uid, dataset.name):
        message = f"The fidelity of {name} is being measured on another dataset."
        raise Refusal("fidelity_unfinished", message, f"Wait for that, or use `modelyard fidelity {name} --cancel`.")
    return await _latest(caller, name)


@router.get("")
async def read_fidelity(caller: AdminOrDeveloper, submission_id: str) -> Measurement:
    """Its latest measurement, with the progress, the error or the figures."""
    return await _latest(caller, (await caller.own(submission_id)).submission_id)


@router.post("/cancel")
async def cancel_fidelity(caller: AdminOrDeveloper, submission_id: str) -> Measurement:
    """Stop measuring, and tear the twin down. A measurement that has ended is not changed."""
    name = (await caller.own(submission_id)).submission_id
    await caller.context.buckets.measurements.end(await _latest(caller, name), "cancelled")
    return await _latest(caller, name)


async def _latest(caller: Caller, name: str) -> Measurement:
    found = await measurement_of(caller.context, name)
    if found is None:
        raise Refusal(
            "not_found", f"The fidelity of {name} has not been measured.", f"Run `modelyard fidelity {name}`."
        )
    return found
