"""The leaderboard, on a page and as a spreadsheet."""

import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from modelyard_gateway.arena import leaderboard
from modelyard_gateway.arena.leaderboard import Column, View
from modelyard_gateway.http.bodies import Route
from modelyard_gateway.http.spreadsheets import UTF8_MARK, as_csv
from modelyard_gateway.records.tag_filters import TagFilters
from modelyard_gateway.web.auth import Anyone
from modelyard_gateway.web.charts import Scale
from modelyard_gateway.web.labels import labels_of
from modelyard_gateway.web.plot import notes_on_plot, rating_against_throughput
from modelyard_gateway.web.rendering import HEADERS, render

router = APIRouter(prefix="/ui", route_class=Route)
_PAGE = 50
_EXPORTED = (
    *("submission_id", "model_name", "model_repo", "developer_uid", "status", "imported"),
    *("celo_rating", "celo_low", "celo_high", "num_battles", "num_wins", "num_ties", "win_ratio"),
    *("family_friendly_score", "family_friendly_standard_error", "throughput_3p7s", "model_num_parameters"),
    *("kl_mean", "tags", "throughput_at_least"),
)


@router.get("/leaderboard")
async def show(
    visitor: Anyone,
    request: Request,
    tags: TagFilters,
    live: bool = False,
    sort: Column = "rating",
    ascending: bool = False,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    context, view = visitor.context, View(live, sort, ascending, tags)
    names = (await leaderboard.ranked(visitor, view, offset + _PAGE + 1))[offset:]
    records = await leaderboard.entries(visitor, names[:_PAGE])
    rated = (name for name, one in (await context.buckets.ratings.standings()).items() if one.rating is not None)
    places = {name: place for place, name in enumerate(rated, 1)}
    return render(
        request,
        "leaderboard.html",
        records=records,
        **labels_of(records, tags),
        view=view,
        places=places,
        scale=Scale.over([end for record in records for end in record.celo_interval or []], 6, 194),
        wide_plot=rating_against_throughput(records, places, 1000, 320),
        narrow_plot=rating_against_throughput(records, places, 380, 300),
        plot_notes=notes_on_plot(records),
        earlier=max(offset - _PAGE, 0) if offset else None,
        later=offset + _PAGE if len(names) > _PAGE else None,
    )


@router.get("/leaderboard.csv")
async def export(
    visitor: Anyone, tags: TagFilters, live: bool = False, sort: Column = "rating", ascending: bool = False
) -> Response:
    names = await leaderboard.ranked(visitor, View(live, sort, ascending, tags))

    async def parts() -> AsyncIterator[str]:
        yield UTF8_MARK + as_csv([_EXPORTED])
        for start in range(0, len(names), _PAGE):
            rows = []
            for record in await leaderboard.entries(visitor, names[start : start + _PAGE]):
                low, high = record.celo_interval or (None, None)
                fields = dict(record) | {"celo_low": low, "celo_high": high}
                fields["kl_mean"] = record.fidelity and record.fidelity.kl_mean
                fields["tags"] = record.tags and json.dumps(record.tags, ensure_ascii=False)
                rows.append([fields[name] for name in _EXPORTED])
            yield as_csv(rows)

    headers = HEADERS | {"Content-Disposition": 'attachment; filename="leaderboard.csv"'}
    return StreamingResponse(parts(), headers=headers, media_type="text/csv")
