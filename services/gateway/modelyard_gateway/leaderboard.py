"""Who is on the leaderboard, in what order, and how much of each it shows."""

from itertools import chain, islice

from modelyard.domain.record import Record
from modelyard.domain.state import State
from modelyard_gateway.admission import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.gathering import records_of

# All that others see of a private model.
_PUBLIC = {
    *("submission_id", "status", "stage", "timestamp", "us_pacific_date", "developer_uid", "private", "imported"),
    *("model_kind", "model_num_parameters", "model_size", "throughput_3p7s", "target_latency"),
    *("family_friendly_score", "family_friendly_standard_error"),
    *("num_battles", "num_wins", "num_ties", "win_ratio", "celo_rating", "celo_interval", "celo_reason"),
}


async def ranked(context: Context, only_live: bool, offset: int, limit: int) -> list[State]:
    """An imported rating is on another scale, so it does not place a model."""
    projection = context.projection
    await projection.catch_up()
    standings = await context.broker.ratings.standings()
    # A bare NATS client may have named models that are no submissions.
    fought = projection.among(list(standings), only_live)
    others = (name for name in projection.contenders(only_live) if name not in standings)
    names = chain((name for name in standings if name in fought), others)
    return [projection.state(name) for name in list(islice(names, offset, offset + limit))]


async def entries(caller: Caller, states: list[State]) -> list[Record]:
    return [
        record if caller.key.sees(state) else Record(**record.model_dump(include=_PUBLIC))
        for state, record in zip(states, await records_of(caller.context, states), strict=True)
    ]
