"""Routes that add, list, show and remove datasets."""

import asyncio
import tempfile
from typing import IO, Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from modelyard.artifacts.evaluation_store import EXAMPLES
from modelyard.domain.evaluations.dataset import BLOCK, MAX_BYTES, NAME_RULE, Dataset, is_dataset_name
from modelyard.errors import ModelyardError
from modelyard.parsing.datasets.rows import file_too_large
from modelyard_gateway.auth.roles import AdminOrDeveloper
from modelyard_gateway.datasets.adding import AddedDataset, Upload, add_dataset
from modelyard_gateway.datasets.lookup import dataset_for, no_such_dataset
from modelyard_gateway.datasets.removal import owner_lock, remove_dataset
from modelyard_gateway.http.bodies import Route, also_takes
from modelyard_gateway.http.errors import Refusal

router = APIRouter(prefix="/datasets", tags=["Datasets"], route_class=Route)
_UPLOAD_TIMEOUT = 900


class ShownExample(BaseModel):
    row: int
    chat: dict[str, Any]
    """With `messages`, or in our own shape."""
    reference: str | None


class ShownDataset(Dataset, frozen=True):
    sample: list[ShownExample]


class RemovedDataset(BaseModel):
    name: str
    cancelled: list[str]
    """The open evaluations that used it."""


@router.put("/{name}", name="add_dataset", openapi_extra=also_takes("application/jsonl", "text/csv", "text/plain"))
async def add(
    caller: AdminOrDeveloper,
    request: Request,
    name: str,
    filename: Annotated[
        str, Query(max_length=255, pattern=r"^[^\x00]*$", description="Its ending tells a table from plain text.")
    ] = "",
    skip_bad_rows: Annotated[bool, Query(description="Store the good rows of a file that has bad ones.")] = False,
) -> AddedDataset:
    """Store a file of conversations under a name, in place of what had that name."""
    if not is_dataset_name(name):
        raise Refusal("invalid_request", f"{name[:80]!r} cannot be a dataset's name.", f"Use {NAME_RULE}.")
    context, developer_uid = caller.context, caller.key.developer_uid
    # The body is read only now that the key is known, and for one upload of a developer at a time.
    async with owner_lock(context, context.evaluation_store.owner_of(developer_uid)):
        with tempfile.TemporaryFile() as source:
            await _receive(request, source)
            upload = Upload(name, filename, skip_bad_rows)
            return await add_dataset(context, developer_uid, upload, source, caller.key.quota.max_dataset_bytes)


@router.get("", name="list_datasets")
async def list_(caller: AdminOrDeveloper) -> list[Dataset]:
    """Your own, or for an admin everybody's."""
    datasets = caller.context.buckets.datasets
    return await (datasets.all() if caller.key.role == "admin" else datasets.of(caller.key.developer_uid))


@router.get("/{name}", name="show_dataset")
async def show(
    caller: AdminOrDeveloper,
    name: str,
    sample: Annotated[int, Query(ge=0, le=BLOCK, description="How many examples to include.")] = 3,
) -> ShownDataset:
    """One of your own, with the examples that an evaluation takes first."""
    dataset = await dataset_for(caller, name)
    examples = await caller.context.evaluation_store.read(dataset, EXAMPLES, 0)
    if examples is None:
        message = f"The conversations of {name} are gone from the store."
        raise ModelyardError("dataset_missing", message, "Add the file again, or remove the dataset.")
    return ShownDataset(**dict(dataset), sample=[ShownExample(**one.model_dump()) for one in examples[:sample]])


@router.delete("/{name}", name="remove_dataset")
async def remove(
    caller: AdminOrDeveloper,
    name: str,
    developer_uid: Annotated[str | None, Query(max_length=128, description="For an admin: its owner.")] = None,
) -> RemovedDataset:
    """Remove it with its replies, verdicts and votes, and cancel its open evaluations."""
    if developer_uid not in (None, caller.key.developer_uid):
        caller.require("admin", to="remove another developer's dataset")
    cancelled = await remove_dataset(caller.context, developer_uid or caller.key.developer_uid, name)
    if cancelled is None:
        raise no_such_dataset(name)
    return RemovedDataset(name=name, cancelled=cancelled)


async def _receive(request: Request, file: IO[bytes]) -> None:
    size = 0
    try:
        _require_within_limit(int(request.headers.get("Content-Length", 0)))
        async with asyncio.timeout(_UPLOAD_TIMEOUT):
            async for chunk in request.stream():
                _require_within_limit(size := size + len(chunk))
                await asyncio.to_thread(file.write, chunk)
    except TimeoutError:
        raise HTTPException(408, headers={"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400) from None


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise file_too_large()
