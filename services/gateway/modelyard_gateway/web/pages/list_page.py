"""The list of submissions."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.submissions.record import Status
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.records.load_records import records_of
from modelyard_gateway.records.tag_filters import TagFilters
from modelyard_gateway.web.auth import Anyone
from modelyard_gateway.web.labels import labels_of
from modelyard_gateway.web.rendering import render

router = APIRouter(route_class=Route)
_PAGE = 50
Text = Annotated[str, Query(max_length=200)]


@router.get("/")
async def show(
    visitor: Anyone,
    request: Request,
    tags: TagFilters,
    search: Text = "",
    status: Status | Literal[""] = "",
    owner: Text = "",
    base_repo: Annotated[str, Query(max_length=1024)] = "",
    before: Annotated[int | None, Query(ge=0, lt=2**62)] = None,
) -> Response:
    if visitor.key.role == "app":
        return RedirectResponse("/ui/arena", 303)
    projection = visitor.context.projection
    await projection.catch_up()
    selection = SubmissionFilter(
        status or None,
        before=before,
        developer_uid=projection.owner_spelled(owner.strip()) if owner.strip() else None,
        viewer=visitor.viewer,
        search=search.strip(),
        base_repo=base_repo.strip() or None,
        tags=tags,
    )
    states, last = projection.page(selection, _PAGE)
    records = await records_of(visitor, states)
    return render(
        request,
        "list.html",
        records=records,
        **labels_of(records, tags, without=("model_repo", "base_repo")),
        filters={"search": search, "status": status, "owner": owner, "base_repo": base_repo},
        statuses=get_args(Status),
        before=before,
        last=last,
    )
