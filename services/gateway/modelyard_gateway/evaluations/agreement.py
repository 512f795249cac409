"""How often an evaluation's judge chose the reply that its voters chose. Pure."""

from collections.abc import Sequence

from pydantic import BaseModel

from modelyard.statistics.proportions import wilson_interval


class StoredVote(BaseModel, frozen=True):
    voter: str
    """A key's id."""
    model: str
    place: int
    """The example's, in the dataset's stored order."""
    share: float
    """What the voter gave the candidate: 0, 0.5 or 1."""
    judges_share: float | None


class Agreement(BaseModel):
    votes: int
    voters: int
    compared: int
    """The votes in which both the voter and the judge chose a reply."""
    agreed: int
    rate: float | None
    interval: tuple[float, float] | None
    """At 95%. Votes on one conversation are alike, so for its width they count as one."""


def agreement_of(votes: Sequence[StoredVote]) -> Agreement:
    decided = [
        (vote.place, (vote.share > 0.5) == (vote.judges_share > 0.5))
        for vote in votes
        if vote.judges_share is not None and 0.5 not in (vote.share, vote.judges_share)
    ]
    agreed = sum(agrees for _, agrees in decided)
    rate = agreed / len(decided) if decided else None
    return Agreement(
        votes=len(votes),
        voters=len({vote.voter for vote in votes}),
        compared=len(decided),
        agreed=agreed,
        rate=rate,
        interval=None if rate is None else wilson_interval(rate, len({place for place, _ in decided})),
    )
