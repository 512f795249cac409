"""A candidate's pairs in the order of their verdicts, a page at a time.

The order needs one number from every pair, and 100,000 pairs lie in 6,250 blocks. So the evaluator ends by storing
those numbers in a few large summaries. If it has not got that far, the first reader makes them.
"""

import math
import time
from functools import partial
from typing import Literal

from pydantic import BaseModel

from modelyard.artifacts import evaluation_store as series
from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.leads import SUMMARY
from modelyard_gateway.evaluations.pairs import ReplyPair, StoredPairs, blocks_for, read_each

Order = Literal["worst", "best"]
MAX_PAGE = 100


class PairPage(BaseModel):
    model: str
    total: int
    worse: int
    """Of all its pairs, how many the candidate lost."""
    better: int
    without_verdict: int
    """These come last in either order."""
    pairs: list[ReplyPair]


class StillSorting(Exception):
    """The time ran out. The summaries that were made are stored, so the next call goes on from there."""


async def page_of_pairs(
    stored: StoredPairs, model: str | None, order: Order, offset: int, limit: int, patience: float = math.inf
) -> PairPage:
    model = stored.candidate(model)
    leads = await _leads(stored, model, time.monotonic() + patience)
    sign = 1 if order == "worst" else -1
    keys = [math.inf if lead is None else sign * lead for lead in leads]
    places = sorted(range(len(keys)), key=keys.__getitem__)[offset : offset + limit]

    async def chosen_in(block: int) -> dict[int, ReplyPair]:
        pairs = enumerate(await stored.block(model, block), block * BLOCK)
        return {place: pair for place, pair in pairs if place in places}

    chosen = await read_each(chosen_in, sorted({place // BLOCK for place in places}))
    by_place = {place: pair for some in chosen for place, pair in some.items()}
    known = [lead for lead in leads if lead is not None]
    return PairPage(
        model=model,
        total=len(leads),
        worse=sum(lead < 0 for lead in known),
        better=sum(lead > 0 for lead in known),
        without_verdict=len(leads) - len(known),
        pairs=[by_place[place] for place in places],
    )


async def _leads(stored: StoredPairs, model: str, deadline: float) -> list[float | None]:
    evaluation, count = stored.evaluation, stored.counts[model]
    if model == evaluation.baseline:
        return [None] * count
    addresses = evaluation.addresses
    summaries = series.leads(evaluation.judge_address, addresses[evaluation.baseline], addresses[model])
    leads: list[float | None] = []
    has_made_one = False
    for start in range(0, count, SUMMARY):
        end = min(start + SUMMARY, count)
        if (summary := await stored.store.read(evaluation.dataset, summaries, end)) is None:
            if has_made_one and time.monotonic() >= deadline:
                raise StillSorting
            blocks = await read_each(partial(stored.judgments, model), blocks_for(end)[start // BLOCK :])
            summary, has_made_one = [judgment.lead for block in blocks for judgment in block], True
            await stored.store.write(evaluation.dataset, summaries, end, summary)
        leads += summary
    return leads
