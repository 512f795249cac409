"""Runs an evaluation to its end, and shows its progress on standard error."""

import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from modelyard import Client, ModelyardError
from modelyard.results import Evaluation
from modelyard_cli.evaluating.report import progress_of
from modelyard_cli.evaluating.submitting import Submissions
from modelyard_cli.output import plain, say

_LINE_EVERY = 5
_ABOUT_ONE_MODEL = ("not_serving", "not_a_chat_model")


def evaluate_survivors(
    client: Client, submissions: Submissions, candidates: list[str], start: Callable[[list[str]], Evaluation]
) -> Evaluation:
    """If a candidate's failure stops it, it starts again without that one. What was stored is not made again."""
    while survivors := [name for name in candidates if name not in submissions.left_out]:
        try:
            evaluation = start(survivors)
        except ModelyardError as error:
            new = [name for name in survivors if name in submissions.new]
            if error.code in _ABOUT_ONE_MODEL and submissions.leave_out_ended(new):
                continue
            raise
        evaluation = _follow_or_cancel(client, evaluation)
        compared = evaluation["result"]["models"] if evaluation["result"] and evaluation["status"] == "done" else {}
        has_lost_one = submissions.leave_out_ended(
            [name for name in survivors if name not in compared or not compared[name]["examples"]]
        )
        if evaluation["status"] != "failed" or not has_lost_one:
            return evaluation
        client.delete_evaluation(evaluation["evaluation_id"])
    first = submissions.left_out[candidates[0]]
    raise ModelyardError(first["code"], f"No model is left to evaluate. {first['message']}", first["hint"])


def _follow_or_cancel(client: Client, evaluation: Evaluation) -> Evaluation:
    name = evaluation["evaluation_id"]
    try:
        say(f"Started {name}. Ctrl-C cancels it.")
        return _follow(client, evaluation)
    except KeyboardInterrupt:
        client.cancel_evaluation(name)
        say(f"Cancelled {name}. The replies and verdicts so far are stored, and a second try uses them.")
        raise


def _follow(client: Client, first: Evaluation) -> Evaluation:
    """Without a terminal it prints a plain line every few seconds, if there is news."""
    console, spinner = Console(stderr=True, highlight=False, markup=False, emoji=False), Spinner("dots")
    started, preparing, looked_at, said, said_at = time.monotonic(), "", 0.0, "", 0.0
    with Live(spinner if console.is_terminal else None, console=console, transient=True, redirect_stdout=False):
        for evaluation in client.watch_evaluation(first["evaluation_id"]):
            now, news = time.monotonic(), progress_of(evaluation)
            if evaluation["status"] == "pending":
                if now - looked_at > 1:
                    with suppress(ModelyardError):
                        preparing, looked_at = _preparation(client, evaluation), now
                news = f"{news} {preparing}".strip()
            spinner.update(text=Text(plain(f"{now - started:.0f} s  {news}")))
            if not console.is_terminal and news and news != said and now - said_at > _LINE_EVERY:
                say(f"… {now - started:5.1f} s  {news}")
                said, said_at = news, now
    return evaluation


def _preparation(client: Client, evaluation: Evaluation) -> str:
    """What one of its pending models is doing: one that is at work, if there is any."""
    names = {*evaluation["models"], evaluation["judge"]["name"]}
    pending = [one for one in client.records(status="pending", everyones=True) if one["submission_id"] in names]
    if not pending:
        return ""
    record = min(reversed(pending), key=lambda one: one["stage"] in ("queued", "waiting"))
    detail = record["progress"]["detail"].rstrip(".") if record["progress"] else ""
    return f"{record['submission_id']} is {record['stage']}{detail and f' ({detail})'}."
