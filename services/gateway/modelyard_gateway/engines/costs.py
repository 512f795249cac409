"""What the submissions cost in a period, summed by submission, owner or repo."""

import asyncio
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.domain.engines.cost import Amount, Cost
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal

Grouping = Literal["submission", "owner", "repo"]
_DEFAULT_PERIOD = timedelta(days=1)
# The deployer's clock dates a span, and the clock of NATS dates the row.
_CLOCK_SKEW = 600
_UNKNOWN = "(unknown)"


class CostSum(BaseModel):
    engine_seconds: float
    gpu_seconds: float
    money: float | None = Field(description="Null if none of the hardware had a price.")
    unpriced_seconds: float = Field(description="The engine_seconds that `money` leaves out, for want of a price.")


class CostRow(CostSum):
    name: str = Field(description="The submission's id, the owner or the repo.")
    submissions: int


class CostReport(BaseModel):
    since: datetime
    until: datetime
    by: Grouping
    rows: list[CostRow] = Field(description="The most expensive first.")
    total: CostSum
    engines_total: CostSum | None = Field(description="For an admin: what the engines cost, before it was divided.")


async def cost_report(caller: Caller, by: Grouping, since: datetime | None, until: datetime | None) -> CostReport:
    """A developer gets only their own submissions."""
    context, is_admin = caller.context, caller.key.role == "admin"
    since, until = _period(since, until)
    start, end = since.timestamp(), until.timestamp()
    # A row is written after the time that it covers, so older rows have nothing in this period.
    costs, of_engines = await asyncio.gather(
        context.buckets.costs.written_since(start - _CLOCK_SKEW),
        context.buckets.engine_costs.written_since(start - _CLOCK_SKEW) if is_admin else asyncio.sleep(0, {}),
    )
    await context.projection.catch_up()
    origins = context.projection.owners_and_repos(list(costs))
    if not is_admin:
        costs = {name: costs[name] for name, (owner, _) in origins.items() if owner == caller.key.developer_uid}

    def add_up() -> CostReport:
        return CostReport(
            since=since,
            until=until,
            by=by,
            rows=_rows(_groups(costs, origins, by), start, end),
            total=_sum(costs.values(), start, end),
            engines_total=_sum(of_engines.values(), start, end) if is_admin else None,
        )

    # A long period has many rows, and chats must not wait for them.
    return await asyncio.to_thread(add_up)


def _period(since: datetime | None, until: datetime | None) -> tuple[datetime, datetime]:
    since, until = (moment and moment.replace(tzinfo=moment.tzinfo or UTC) for moment in (since, until))
    until = until or datetime.now(UTC)
    since = since or max(until, datetime.fromtimestamp(0, UTC)) - _DEFAULT_PERIOD
    if since >= until:
        message = f"The period is empty: since is {since.isoformat()}, and until is {until.isoformat()}."
        raise Refusal(
            "invalid_request", message, "Give a `since` that is earlier than `until`, which is now by default."
        )
    return since, until


def _groups(
    costs: Mapping[str, Cost], origins: Mapping[str, tuple[str | None, str | None]], by: Grouping
) -> dict[str, list[Cost]]:
    groups: dict[str, list[Cost]] = {}
    spellings: dict[str, str] = {}
    for name, cost in sorted(costs.items()):
        owner, repo = origins.get(name, (None, None))
        if repo and not repo.startswith("/"):
            # The Hub ignores case in a repo's name.
            repo = spellings.setdefault(repo.lower(), repo)
        groups.setdefault({"submission": name, "owner": owner, "repo": repo}[by] or _UNKNOWN, []).append(cost)
    return groups


def _rows(groups: Mapping[str, list[Cost]], start: float, end: float) -> list[CostRow]:
    rows = []
    for name, costs in groups.items():
        if counted := [cost for cost in costs if cost.total(start, end).engine_seconds]:
            rows.append(CostRow(name=name, submissions=len(counted), **dict(_sum(counted, start, end))))
    return sorted(rows, key=lambda row: (-(row.money or 0), -row.gpu_seconds, -row.engine_seconds, row.name))


def _sum(costs: Iterable[Cost], start: float, end: float) -> CostSum:
    total, unpriced = Amount(), 0.0
    for cost in costs:
        total, unpriced = total.plus(cost.total(start, end)), unpriced + cost.unpriced_seconds(start, end)
    return CostSum(**total._asdict(), unpriced_seconds=unpriced)
