"""From what has been observed to an evaluation's result, and to what should be observed next."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from modelyard.domain.evaluations.evaluation import ModelResult, Requirement
from modelyard.statistics.arrays import Integers
from modelyard.statistics.bounded_mean import interval
from modelyard.statistics.length_control import length_controlled
from modelyard.statistics.looks import Race, Reason, run
from modelyard.statistics.observations import Measure, Observed, Table, padded

__all__ = ["Decision", "Measure", "Observed", "Reason", "decide", "ranking"]


class Decision(NamedTuple):
    reason: Reason | None
    """Why it stops, or None if it goes on."""
    take: int
    """How many examples, from the first, each model of `racing` needs for the next look. At the end: the last look."""
    racing: list[str]
    """The models to observe, always with the baseline. Empty at the end."""
    winner: str | None
    """None until the end."""
    requirement_met: bool | None
    """None without a requirement. False until it has been shown."""
    models: dict[str, ModelResult]
    """As of the last look, the best first. The fields that describe the replies are left for the caller."""
    taken: dict[str, int]
    """How many examples of each model the result rests on, including those that gave nothing."""

    @property
    def stop(self) -> bool:
        return self.reason is not None


def decide(
    observations: Mapping[str, Observed],
    *,
    baseline: str,
    measure: Measure,
    total: int,
    tolerance: float = 0.02,
    judge_all: bool = False,
    requirement: Requirement | None = None,
) -> Decision:
    """`observations` has every model, the baseline too, and `total` is the number of examples in the dataset.

    Start with an empty `Observed()` for each. Until `stop`, extend those of `racing` to `take` examples and call again.
    Observations beyond what was asked for change nothing. A requirement can be met only if there is one candidate.
    """
    names = list(observations)
    table = Table.of(observations, baseline, measure, total)
    race = run(table, total, tolerance, judge_all, requirement)
    racing = [name for name, stays in zip(names, race.contenders, strict=True) if stays or name == baseline]
    return Decision(
        reason=race.reason,
        take=race.take,
        racing=[] if race.reason else racing,
        winner=names[race.winner] if race.reason and race.winner is not None else None,
        requirement_met=race.is_met if requirement else None,
        models=_results(observations, table.first(race.examples), race),
        taken=dict(zip(names, race.examples.tolist(), strict=True)),
    )


def ranking(table: Table, race: Race) -> Integers:
    """By their means. But a lucky start does not put a model that is clearly behind above one that is not."""
    return np.lexsort([-np.nan_to_num(table.means(race.contenders)), race.behind.any(1), table.counts() == 0])


def _results(observations: Mapping[str, Observed], table: Table, race: Race) -> dict[str, ModelResult]:
    names, shares, means = list(observations), table.shares(), table.means(race.contenders)
    lengths = padded([one.lengths for one in observations.values()], shares.shape[1])
    lows, highs = interval(shares)
    lows[table.baseline] = highs[table.baseline] = 0.5
    counts, order = table.counts(), ranking(table, race)
    results = {}
    for rank, model in enumerate(order.tolist(), 1):
        is_compared = not np.isnan(shares[model]).all()
        # The reference's likelihood does not depend on the model's own reply, so there is no length to control for.
        extra_lengths = lengths[model] - lengths[table.baseline] + (np.nan if table.measure == "bits" else 0)
        results[names[model]] = ModelResult(
            rank=rank,
            examples=int(counts[model]),
            win_rate=float(np.nanmean(shares[model])) if is_compared else None,
            win_rate_interval=(float(lows[model]), float(highs[model])) if is_compared else None,
            length_controlled_win_rate=length_controlled(shares[model], extra_lengths),
            bits_per_byte=float(-means[model]) if table.measure == "bits" and counts[model] else None,
            behind=[names[other] for other in order if race.behind[model, other]],
            dropped_early=bool(race.examples[model] < race.examples.max()),
        )
    return results
