"""The list of datasets, with a form that adds one and a page that confirms a removal."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.domain.evaluations.dataset import MAX_BYTES, MAX_ROWS
from modelyard_gateway.datasets import routes as dataset_routes
from modelyard_gateway.datasets.adding import AddedDataset
from modelyard_gateway.datasets.lookup import no_such_dataset
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.web.auth import AdminOrDeveloper
from modelyard_gateway.web.rendering import render

router = APIRouter(prefix="/ui/datasets", route_class=Route)
Name = Annotated[str, Query(max_length=256)]
Owner = Annotated[str, Query(max_length=128)]


@router.get("")
async def show(visitor: AdminOrDeveloper, request: Request) -> Response:
    datasets = sorted(await dataset_routes.list_(visitor), key=lambda dataset: dataset.created, reverse=True)
    return render(request, "datasets.html", datasets=datasets, max_rows=MAX_ROWS, max_bytes=MAX_BYTES)


@router.post("")
async def add(
    visitor: AdminOrDeveloper,
    request: Request,
    name: Name,
    filename: Annotated[str, Query(max_length=255, pattern=r"^[^\x00]*$")] = "",
    skip_bad_rows: bool = False,
) -> AddedDataset:
    """The page's script sends the file as the body."""
    return await dataset_routes.add(visitor, request, name, filename, skip_bad_rows)


@router.get("/remove")
async def confirm_removal(visitor: AdminOrDeveloper, request: Request, name: Name, owner: Owner) -> Response:
    for dataset in await dataset_routes.list_(visitor):
        if (dataset.name, dataset.developer_uid) == (name, owner):
            return render(request, "remove_dataset.html", dataset=dataset)
    raise no_such_dataset(name)


@router.post("/remove")
async def remove(visitor: AdminOrDeveloper, name: Name, owner: Owner) -> Response:
    await dataset_routes.remove(visitor, name, owner)
    return RedirectResponse("/ui/datasets", 303)
