"""Runs an evaluation to its end, and shows its progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from modelyard import Client, ModelyardError
from modelyard.client import figures_of
from modelyard.results import Evaluation, Measurement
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


def with_fidelity(client: Client, evaluation: Evaluation) -> Evaluation:
    """Measures the models that have no figure yet, one after another. One that fails does not spoil the verdict."""
    for name in evaluation["result"]["models"] if evaluation["result"] else ():
        if not client.record(name)["fidelity"]:
            try:
                say(f"Measuring the fidelity of {name}.")
                client.measure_fidelity(name)
                figures_of(follow_measurement(client, name))
            except ModelyardError as error:
                say(f"{name} has no KL ({error.code}): {error.message}")
    return client.evaluation(evaluation["evaluation_id"])


def follow_measurement(client: Client, submission_id: str) -> Measurement:
    with status_line() as tell:
        for measurement in client.watch_fidelity(submission_id):
            tell(progress_of(measurement))
    return measurement


def _follow_or_cancel(client: Client, evaluation: Evaluation) -> Evaluation:
    name = evaluation["evaluation_id"]
    try:
        say(f"Started {name}. Ctrl-C cancels it.")
        return _follow(client, evaluation)
    except KeyboardInterrupt:
        client.cancel_evaluation(name)
        say(f"Cancelled {name}. The replies and verdicts so far are stored, and a second try uses them.")
        raise


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows the news. Without a terminal, that prints a plain line every few seconds."""
    console, spinner = Console(stderr=True, highlight=False, markup=False, emoji=False), Spinner("dots")
    started, said, said_at = time.monotonic(), "", 0.0

    def tell(news: str) -> None:
        nonlocal said, said_at
        now = time.monotonic()
        spinner.update(text=Text(plain(f"{now - started:.0f} s  {news}")))
        if not console.is_terminal and news and news != said and now - said_at > _LINE_EVERY:
            say(f"… {now - started:5.1f} s  {news}")
            said, said_at = news, now

    with Live(spinner if console.is_terminal else None, console=console, transient=True, redirect_stdout=False):
        yield tell


def _follow(client: Client, first: Evaluation) -> Evaluation:
    preparing, looked_at = "", 0.0
    with status_line() as tell:
        for evaluation in client.watch_evaluation(first["evaluation_id"]):
            now, news = time.monotonic(), progress_of(evaluation)
            if evaluation["status"] == "pending":
                if now - looked_at > 1:
                    with suppress(ModelyardError):
                        preparing, looked_at = _preparation(client, evaluation), now
                news = f"{news} {preparing}".strip()
            tell(news)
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
