"""An evaluation's result as a table, and as the object that `--json` prints."""

from collections.abc import Callable, Mapping
from typing import Any

from modelyard import Client, ModelyardError
from modelyard.results import Evaluation, Measurement, ModelResult
from modelyard_cli.output import show, show_table


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _number(value: float | None, decimals: int) -> str | None:
    return None if value is None else f"{value:.{decimals}f}"


def _interval(figures: ModelResult) -> str | None:
    ends = figures["win_rate_interval"]
    return " to ".join(f"{end:.0%}" for end in ends) if ends and ends[0] != ends[1] else None


def _share(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


_RATES: dict[str, Callable[[ModelResult], object]] = {
    "WIN RATE": lambda figures: _percent(figures["win_rate"]),
    "INTERVAL": _interval,
    "SAME LENGTH": lambda figures: _percent(figures["length_controlled_win_rate"]),
}
_OWN_FIGURES: dict[str, Callable[[ModelResult], object]] = {
    "BITS/BYTE": lambda figures: _number(figures["bits_per_byte"], 3),
    "KL": lambda figures: _number(figures.get("kl_mean"), 4),
    "CHATS": lambda figures: figures["examples"],
    "LENGTH": lambda figures: _number(figures["mean_length"], 0),
    "EMPTY": lambda figures: _share(figures["empty"]),
    "CUT OFF": lambda figures: _share(figures["cut_off"]),
    "REPETITIVE": lambda figures: _share(figures["repetitive"]),
    "UNANSWERED": lambda figures: figures["unanswered"] or None,
    "UNREADABLE": lambda figures: figures["unreadable_verdicts"] or None,
}


def link_of(client: Client, evaluation: Evaluation) -> str:
    return f"{client.url}/ui/evaluations/{evaluation['evaluation_id']}"


def sources_of(client: Client, evaluation: Evaluation, given: Mapping[str, str]) -> dict[str, str]:
    """For each id, what the user wrote, or else its repo or folder."""

    def repo_of(name: str) -> str:
        try:
            return client.record(name)["model_repo"] or name
        except ModelyardError:
            return name

    return {name: given[name] if given.get(name, name) != name else repo_of(name) for name in evaluation["models"]}


def as_object(evaluation: Evaluation, sources: Mapping[str, str], link: str) -> dict[str, Any]:
    """The result's fields are at the top level, beside those of the evaluation."""
    result = evaluation["result"]
    models = {name: {"source": sources[name], **one} for name, one in (result["models"] if result else {}).items()}
    about = {key: value for key, value in evaluation.items() if key not in ("result", "addresses", "judge_address")}
    return {"winner": None, **about, **(result or {}), "models": models, "link": link}


def show_result(evaluation: Evaluation, sources: Mapping[str, str]) -> None:
    """A column that is empty for every model is left out."""
    result = evaluation["result"]
    if result is None:
        return
    models = result["models"]
    columns = {
        title: cell
        for title, cell in ((_RATES if len(models) > 1 else {}) | _OWN_FIGURES).items()
        if any(cell(figures) is not None for figures in models.values())
    }
    rows = []
    for name, figures in models.items():
        marks = {"baseline": name == evaluation["baseline"] and len(models) > 1, "dropped": figures["dropped_early"]}
        remark = ", ".join(mark for mark, applies in marks.items() if applies)
        rows.append((figures["rank"], name, sources[name], *(cell(figures) for cell in columns.values()), remark))
    show_table([("#", "MODEL", "FROM", *columns, ""), *rows])
    show("")
    if (rate := result["first_position_rate"]) is not None:
        show(f"The judge preferred the reply that it saw first in {rate:.0%} of its verdicts.")
    for note in result["notes"]:
        show(note)
    show(result["conclusion"])
    if winner := result["winner"]:
        show(f"Winner: {winner} ({sources[winner]})")


def progress_of(job: Evaluation | Measurement) -> str:
    progress = job["progress"]
    amount = f"{progress['done']} of {progress['total']} conversations" if progress["done"] else ""
    return "  ".join(filter(None, (amount, progress["detail"])))
