"""A caller's dataset by its name."""

from importlib.resources import files

from nats.aio.msg import Msg

from modelyard.broker.rpc.datasets import BundledAnswer, BundledRequest
from modelyard.domain.evaluations.dataset import BUNDLED, Dataset
from modelyard.domain.evaluations.evaluation import JudgeRef
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import Submitted
from modelyard.errors import ModelyardError
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.datasets.adding import Upload, add_dataset
from modelyard_gateway.datasets.removal import owner_lock
from modelyard_gateway.http.errors import Refusal

BUNDLED_FILE = files("modelyard_gateway.datasets") / "default.jsonl"


async def dataset_to_judge(caller: Caller, name: str, judge: JudgeRef, criteria: str | None) -> Dataset:
    """Refuses unless the dataset, the judge and the criteria go together."""
    if criteria and judge.kind not in ("chat", "external"):
        cause = f"{judge.name} is a scorer" if judge.name else "there is no judge"
        hint = "Name a chat model or an external judge as the judge, or leave the criteria out."
        raise Refusal("invalid_request", f"Only a chat judge reads criteria, and {cause}.", hint)
    dataset = await dataset_for(caller, name)
    if judge.kind == "likelihood" and not dataset.references:
        message = f"Without a judge, models are compared on reference replies, and the dataset {dataset.name} has none."
        raise Refusal("no_references", message, "Name a judge, or end each conversation with a reply.")
    return dataset


async def dataset_for(caller: Caller, name: str) -> Dataset:
    return await _dataset_of(caller.context, caller.key.developer_uid, name)


async def answer_bundled(context: Context, message: Msg) -> None:
    try:
        await _dataset_of(context, BundledRequest.model_validate_json(message.data).developer_uid, BUNDLED)
        answer = BundledAnswer()
    except ModelyardError as error:
        answer = BundledAnswer(problem=Problem.of(error))
    await message.respond(answer.model_dump_json().encode())


async def _dataset_of(context: Context, developer_uid: str, name: str) -> Dataset:
    """The bundled one is stored for each developer on first use, whatever their quota of bytes."""
    datasets = context.buckets.datasets
    if name == BUNDLED and not await datasets.find(developer_uid, name):
        async with owner_lock(context, context.evaluation_store.owner_of(developer_uid)):
            if not await datasets.find(developer_uid, name):
                with BUNDLED_FILE.open("rb") as source:
                    await add_dataset(context, developer_uid, Upload(name), source, max_bytes=None)
    if dataset := await datasets.find(developer_uid, name):
        return dataset
    raise no_such_dataset(name)


async def require_calibration(caller: Caller, event: Submitted) -> None:
    """The uploader reads the dataset of the submission's owner, who in an admin's resubmit is not the caller."""
    # Stored weights outlast the dataset that they were calibrated on.
    if (name := event.calibration_dataset) is None or event.artifact_of:
        return
    if event.developer_uid == caller.key.developer_uid:
        await dataset_for(caller, name)
    elif not await caller.context.buckets.datasets.find(event.developer_uid, name):
        raise no_such_dataset(name)


def no_such_dataset(name: str) -> Refusal:
    hint = "Add it on the Datasets page, or with `modelyard datasets add NAME FILE`."
    return Refusal("not_found", f"There is no dataset {name[:80]!r}.", hint)
