"""Storing results that the operator's own app sends."""

import asyncio
from itertools import islice

from pydantic import BaseModel, Field, RootModel

from modelyard.domain.arena.battles import MAX_NAME, MAX_ROWS, Battle, Winner
from modelyard.domain.submissions.events import Uploaded
from modelyard.parsing.battles import BattleRow, read_battles
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal

MAX_BYTES = 8 * 2**20
_AT_ONCE = 200


class Result(BaseModel):
    battle_id: str = Field(min_length=1, max_length=MAX_NAME)
    left: str
    right: str
    winner: Winner


class Results(RootModel[list[Result]]):
    root: list[Result] = Field(max_length=MAX_ROWS)


class BadRow(BaseModel):
    row: int
    battle_id: str | None
    message: str


class BattlesReport(BaseModel):
    imported: int = 0
    repeated: int = 0
    rejected: list[BadRow] = []


async def store_battles(context: Context, body: bytes) -> BattlesReport:
    rows = await asyncio.to_thread(lambda: list(islice(read_battles(body), MAX_ROWS + 1)))
    if len(rows) > MAX_ROWS:
        hint = "Send them in parts, as `modelyard battles` does."
        raise Refusal("too_large", f"A request may have {MAX_ROWS:,} battles, and this has more.", hint)
    await context.projection.catch_up()
    aliases, report = await context.buckets.aliases.targets(), BattlesReport()
    ids: dict[str, str] = {}

    def id_of(name: str) -> str:
        if name not in ids:
            state = context.projection.state(aliases.get(name, name))
            if not state.exists:
                raise ValueError(f"{name!r} is no submission and no alias.")
            if (uploaded := state.get(Uploaded)) and uploaded.kind == "scorer":
                raise ValueError(f"{name!r} is a scorer, and those do not battle.")
            if context.projection.never_served([state.submission_id]):
                raise ValueError(f"{name!r} ended before it served, so it was in no battle. Is it another version?")
            ids[name] = state.submission_id
        return ids[name]

    async def store_row(row: BattleRow) -> None:
        try:
            if row.battle is None or row.battle_id is None:
                raise ValueError(
                    row.problem or "battle_id is missing; it is needed so that a second import adds no duplicates."
                )
            battle = Battle(id_of(row.battle.left), id_of(row.battle.right), row.battle.winner)
            if battle.left == battle.right:
                raise ValueError(f"left and right are both {battle.left!r}.")
            if await context.broker.battles.append(row.battle_id, battle):
                report.imported += 1
            elif (earlier := await context.broker.battles.get(row.battle_id)) == battle:
                report.repeated += 1
            else:
                raise ValueError(f"its battle_id is taken, by {', '.join(earlier or ['one that cannot be read'])}.")
        except ValueError as error:
            report.rejected.append(BadRow(row=row.number, battle_id=row.battle_id, message=str(error)))

    for start in range(0, len(rows), _AT_ONCE):
        await asyncio.gather(*map(store_row, rows[start : start + _AT_ONCE]))
    report.rejected.sort(key=lambda bad: bad.row)
    return report
