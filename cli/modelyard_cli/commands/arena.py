"""The arena's commands: leaderboard, battles and retire."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard_cli import extras
from modelyard_cli.commands.options import AsJson, TagFilters, tag_filters
from modelyard_cli.labels import show_labelled
from modelyard_cli.output import say, show, show_json, show_table

if TYPE_CHECKING:
    from modelyard.parsing.battles import BattleRow

_MAX_FILE = 2**30
_BAD_ROWS_SHOWN = 100


def leaderboard(
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Rate a file of left,right,winner rows, without a stack."),
    ] = None,
    anchor: Annotated[str | None, typer.Option(help="With --from: the model whose rating is fixed.")] = None,
    anchor_rating: Annotated[
        float | None, typer.Option(min=-5000, max=5000, help="With --from: the anchor's or mean rating (1000).")
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Only models that are deployed now.")] = False,
    tags: TagFilters = None,
    limit: Annotated[int, typer.Option(min=0, help="Show at most this many models; 0 shows all.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List models by their rating, with its 95% confidence interval."""
    if (source and (live or tags)) or (not source and (anchor or anchor_rating is not None)):
        raise typer.BadParameter("--anchor and --anchor-rating need --from. --live and --tag do not work with it.")
    problems: list[tuple[int, str]] = []
    board: Mapping[str, Mapping[str, Any]]
    if source:
        board = dict(islice(_rate(source, anchor, anchor_rating, problems).items(), limit or None))
    else:
        records = Client().leaderboard(live=live, tag=tag_filters(tags), limit=limit or None)
        board = {record["submission_id"]: record for record in records}
    if as_json:
        show_json(board)
    elif source:
        show_table(_table_of(board))
    else:
        show_labelled(_table_of(board), list(board.values()))
    _exit_if_problems(problems, source)


def battles(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="JSON, JSON Lines or CSV; - for standard input.")],
    as_json: AsJson = False,
) -> None:
    """Import battle results (battle_id, left, right, winner) from your own app. Importing twice changes nothing."""
    from modelyard.domain.arena.battles import MAX_ROWS

    client, rows = Client(), iter(list(_rows(source)))
    imported, repeated, rejected = 0, 0, []
    # A quarter of the row limit, so that a request with the longest names stays within the size limit too.
    while part := list(islice(rows, MAX_ROWS // 4)):
        valid = [(row, row.battle) for row in part if row.battle]
        report = client.import_battles([{"battle_id": row.battle_id, **battle._asdict()} for row, battle in valid])
        imported, repeated = imported + report["imported"], repeated + report["repeated"]
        rejected += [(row, row.problem) for row in part if row.problem]
        rejected += [(valid[bad["row"] - 1][0], bad["message"]) for bad in report["rejected"]]
    rejected.sort(key=lambda bad: bad[0].number)
    if as_json:
        bad_rows = [{"row": row.number, "battle_id": row.battle_id, "message": why} for row, why in rejected]
        show_json({"imported": imported, "repeated": repeated, "rejected": bad_rows})
    else:
        show(f"{imported:,} imported, {repeated:,} there already, {len(rejected):,} rejected")
    _exit_if_problems([(row.number, why) for row, why in rejected], source)


def retire(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show which models would be retired.")] = False,
    as_json: AsJson = False,
) -> None:
    """Deactivate the models that have lost in the arena, now. By default this is automatic (MODELYARD_RETIREMENT)."""
    plan = Client().retire(dry_run=dry_run)
    if as_json:
        return show_json(plan)
    for one in plan:
        outcome = "would be retired" if dry_run else "is retired"
        fate = f"stays, because it is {one['spared_as']}" if one["spared_as"] else outcome
        show(f"{one['submission_id']} {fate}. {one['reason']}")
    return None if plan else show("Nobody is due.")


def _rows(source: Path, *, with_details: bool = False) -> Iterator["BattleRow"]:
    from modelyard.parsing.battles import read_battles
    from modelyard_cli.sources import read_whole

    return read_battles(read_whole(source, _MAX_FILE), with_details=with_details)


def _rate(
    source: Path, anchor: str | None, rating: float | None, problems: list[tuple[int, str]]
) -> dict[str, dict[str, Any]]:
    extras.require("arena")
    from modelyard.domain.validation_messages import nearest
    from modelyard_arena.battle_file import BattleFile
    from modelyard_arena.standings import Anchor

    file = BattleFile(_unique_rows(_rows(source, with_details=True), problems))
    tally = file.tally
    if not tally.names:
        _exit_if_problems(problems, source)
        hint = "Add a row for each battle, such as model-a,model-b,left under the header left,right,winner."
        raise ModelyardError("unreadable_battles", f"{source} holds no battles.", hint)
    if anchor is not None and anchor not in tally.index:
        hint = f"The nearest name is {nearest(anchor, tally.names)!r}."
        raise ModelyardError("not_found", f"The anchor {anchor!r} has no battles in {source}.", hint)
    for warning in file.warnings():
        say(f"{source}: {warning}")
    return file.board(Anchor(anchor) if rating is None else Anchor(anchor, rating))


def _unique_rows(rows: Iterable["BattleRow"], problems: list[tuple[int, str]]) -> Iterator["BattleRow"]:
    seen: dict[str, BattleRow] = {}
    for row in rows:
        if row.battle is None:
            problems.append((row.number, str(row.problem)))
        elif row.battle_id is None or (first := seen.setdefault(row.battle_id, row)) is row:
            yield row
        elif first.battle != row.battle or (first.details and row.details and first.details.share != row.details.share):
            problems.append((row.number, f"row {first.number} has the same battle_id, but a different result."))


def _exit_if_problems(problems: list[tuple[int, str]], source: Path | None) -> None:
    for number, problem in problems[:_BAD_ROWS_SHOWN]:
        say(f"{source}, row {number} is left out: {problem}")
    if len(problems) > _BAD_ROWS_SHOWN:
        say(f"{len(problems) - _BAD_ROWS_SHOWN:,} more rows are left out.")
    if problems:
        raise typer.Exit(1)


def _table_of(board: Mapping[str, Mapping[str, Any]]) -> list[tuple[object, ...]]:
    controlled = ["length_controlled_win_rate"] * any(one.get("length_controlled_win_rate") for one in board.values())
    has_kl = any(one.get("fidelity") for one in board.values())
    rows = [
        (
            place if one["celo_interval"] else None,
            name,
            None if one["celo_rating"] is None else f"{one['celo_rating']:.1f}",
            "{:.0f} to {:.0f}".format(*one["celo_interval"]) if one["celo_interval"] else None,
            one["num_battles"] and f"{one['num_battles']:,}",
            *(None if one[rate] is None else f"{one[rate]:.1%}" for rate in ("win_ratio", *controlled)),
            *[one.get("fidelity") and f"{one['fidelity']['kl_mean']:.4f}"] * has_kl,
            "  ".join(filter(None, (one.get("status"), one["celo_reason"]))),
        )
        for place, (name, one) in enumerate(board.items(), 1)
    ]
    optional = ["AT EQUAL LENGTH"] * len(controlled) + ["KL"] * has_kl
    return [("#", "MODEL", "RATING", "95% INTERVAL", "BATTLES", "WON", *optional, ""), *rows]
