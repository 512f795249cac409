"""Pairs of replies with a known winner, and how well a judge's verdicts on them agree with it. Pure."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from modelyard.domain.evaluations.records import PairVerdict

MAX_BATCH = 8
"""Pairs in one request."""
Side = Literal["left", "right", "tie"]
# Probabilities hardly ever give exactly 0.5, so a share this near to it is right for a pair that is labelled a tie.
_NEAR_A_TIE = 0.25


class LabelledPair(NamedTuple):
    line: int
    fields: dict[str, Any]
    """OpenAI's `messages`, with `left` and `right`. The gateway validates them."""
    winner: Side


class JudgeReport(NamedTuple):
    """The counts are of pairs. An unreadable verdict is never right, and agrees with nothing."""

    pairs: int
    right_as_given: int
    right_swapped: int
    right_in_both: int
    right_on_average: int
    """By the mean of the two orders, which is what an evaluation uses."""
    orders_agree: int
    unreadable_verdicts: int
    """Of two for each pair."""
    too_long: int
    first_position_rate: float | None


def report_on(winners: Sequence[Side], verdicts: Sequence[PairVerdict]) -> JudgeReport:
    """The verdicts are the left reply's."""
    rows = list(zip(winners, verdicts, strict=True))
    as_given = [_is_right(verdict.as_first, winner) for winner, verdict in rows]
    swapped = [_is_right(verdict.as_second, winner) for winner, verdict in rows]
    positions = [one.first_position for one in verdicts if one.first_position is not None]
    return JudgeReport(
        pairs=len(rows),
        right_as_given=sum(as_given),
        right_swapped=sum(swapped),
        right_in_both=sum(map(all, zip(as_given, swapped, strict=True))),
        right_on_average=sum(_is_right(verdict.share, winner) for winner, verdict in rows),
        orders_agree=sum(one.share is not None and _side(one.as_first) == _side(one.as_second) for one in verdicts),
        unreadable_verdicts=sum((one.as_first, one.as_second).count(None) for one in verdicts),
        too_long=sum(one.is_too_long for one in verdicts),
        first_position_rate=fmean(positions) if positions else None,
    )


def _side(share: float | None) -> Side | None:
    # Rounded, because the mean of p and 1 - p may miss 0.5 in its last digit.
    lead = None if share is None else round(share - 0.5, 9)
    return None if lead is None else "left" if lead > 0 else "right" if lead < 0 else "tie"


def _is_right(share: float | None, winner: Side) -> bool:
    return share is not None and (abs(share - 0.5) < _NEAR_A_TIE if winner == "tie" else _side(share) == winner)
