"""The results of an imported model: those that the other system recorded, together with its battles here. Pure."""

from typing import Any, NamedTuple

from modelyard.domain.arena.standings import Standing
from modelyard.domain.submissions.events import Past

# An imported count is not validated, and has to fit a database's column.
_MAX_BATTLES = 10**15


class Results(NamedTuple):
    battles: int | None = None
    win_ratio: float | None = None

    @classmethod
    def of(cls, past: Past) -> "Results":
        return cls(past.num_battles and min(max(past.num_battles, 0), _MAX_BATTLES), past.win_ratio)

    def plus(self, standing: Standing | None) -> "Results":
        if standing is None:
            return self
        if not self.battles:
            return Results(standing.battles, standing.win_ratio)
        battles = self.battles + standing.battles
        if self.win_ratio is None:
            return Results(battles)
        return Results(battles, (self.win_ratio * self.battles + standing.win_ratio * standing.battles) / battles)


def history_fields(past: Past, standing: Standing | None) -> dict[str, Any]:
    """As fields of the record. Battles add up, but the two ratings are on different scales, so only one is given."""
    fields = standing.as_fields() if standing else past.model_dump(include={"num_battles", "num_wins", "win_ratio"})
    if standing and (before := Results.of(past)).battles:
        fields["num_battles"], fields["win_ratio"] = before.plus(standing)
        fields["num_wins"] = None if past.num_wins is None else past.num_wins + standing.wins
        # The other system did not count ties.
        fields["num_ties"] = None
    if standing and standing.rating is not None:
        if past.celo_rating is not None or past.num_battles:
            earlier = "" if past.celo_rating is None else f" On the other system's scale it had {past.celo_rating:.0f}."
            fields["celo_reason"] = f"It is rated on its {standing.battles:,} battles here.{earlier}"
    elif past.celo_rating is not None:
        fields["celo_rating"] = past.celo_rating
        fields["celo_reason"] = "It was imported, and is on the other system's scale."
    elif standing and past.num_battles:
        fields["celo_reason"] = f"{fields['celo_reason']} Only its battles here count for that."
    return fields
