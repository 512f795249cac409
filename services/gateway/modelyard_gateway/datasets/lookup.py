"""A caller's dataset by its name."""

from importlib.resources import files

from modelyard.domain.evaluations.dataset import BUNDLED, Dataset
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.datasets.adding import Upload, add_dataset
from modelyard_gateway.datasets.removal import owner_lock
from modelyard_gateway.http.errors import Refusal

BUNDLED_FILE = files("modelyard_gateway.datasets") / "default.jsonl"


async def dataset_for(caller: Caller, name: str) -> Dataset:
    return await dataset_of(caller.context, caller.key.developer_uid, name)


async def dataset_of(context: Context, developer_uid: str, name: str) -> Dataset:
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


def no_such_dataset(name: str) -> Refusal:
    hint = "See `modelyard datasets list`, or add it with `modelyard datasets add NAME FILE`."
    return Refusal("not_found", f"There is no dataset {name[:80]!r}.", hint)
