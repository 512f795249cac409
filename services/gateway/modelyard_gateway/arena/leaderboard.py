"""Who is on the leaderboard, in what order, and how much of each it shows."""

from typing import Literal, NamedTuple

from modelyard.broker.projection.filters import SubmissionFilter
from modelyard.domain.submissions.record import Record
from modelyard.domain.submissions.tags import TagFilter
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.records.load_records import records_of

Column = Literal["rating", "battles", "win_ratio", "family_friendly", "throughput", "parameters"]
# All that others see of a private model.
_PUBLIC = {
    *("submission_id", "status", "stage", "timestamp", "us_pacific_date", "developer_uid", "private", "imported"),
    *("model_kind", "model_num_parameters", "model_size", "throughput_3p7s", "throughput_at_least", "target_latency"),
    *("family_friendly_score", "family_friendly_standard_error", "family_friendly_interval"),
    *("num_battles", "num_wins", "num_ties", "win_ratio", "celo_rating", "celo_interval", "celo_reason"),
}


class View(NamedTuple):
    only_live: bool = False
    column: Column = "rating"
    ascending: bool = False
    tags: tuple[TagFilter, ...] = ()


async def ranked(caller: Caller, view: View, most: int | None = None) -> list[str]:
    """A tag never finds another's private model, since that would give the tag away."""
    if not view.tags:
        return await _in_order(caller.context, view, most)
    names = await _in_order(caller.context, view, None)
    tagged = set(caller.context.projection.ids(SubmissionFilter(tags=view.tags, viewer=caller.viewer)))
    return [name for name in names if name in tagged][:most]


async def _in_order(context: Context, view: View, most: int | None) -> list[str]:
    """Those without the figure come last, newest first. An imported rating is on another scale, and places nobody."""
    projection = context.projection
    await projection.catch_up()
    standings = await context.buckets.ratings.standings()
    # A bare NATS client may have named models that are no submissions.
    known = projection.among(list(standings), view.only_live)
    fought = [name for name in standings if name in known]
    if view.column == "rating":
        names = _by_figure({name: standings[name].rating for name in fought}, view.ascending)
        names += projection.contenders(view.only_live, most)
    elif view.column in ("battles", "win_ratio"):
        # The projection knows only the imported part of a figure, so those that fought here may be out of place in it.
        others = projection.contenders(view.only_live, most and most + len(fought), view.column, view.ascending)
        names = [*fought, *others]
        past = projection.past_results(names)
        results = {name: past[name].plus(standings.get(name)) for name in names}
        names = _by_figure({name: getattr(one, view.column) for name, one in results.items()}, view.ascending)
    else:
        names = [*projection.contenders(view.only_live, most, view.column, view.ascending), *fought]
    return list(dict.fromkeys(names))[:most]


def _by_figure(figures: dict[str, float | None], ascending: bool) -> list[str]:
    sign = 1 if ascending else -1
    return sorted(figures, key=lambda name: (figures[name] is None, sign * (figures[name] or 0)))


async def entries(caller: Caller, names: list[str]) -> list[Record]:
    states = [caller.context.projection.state(name) for name in names]
    return [
        record if caller.key.sees(state) else Record(**record.model_dump(include=_PUBLIC))
        for state, record in zip(states, await records_of(caller, states), strict=True)
    ]
