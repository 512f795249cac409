"""The evaluate command: from folders, repos or ids to a verdict."""

import signal
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from modelyard import ModelyardError
from modelyard.results import Retirement
from modelyard_cli.commands.options import (
    AdapterMode,
    AsJson,
    BaseRepo,
    Calibration,
    Dedicated,
    FormatterName,
    Grid,
    Preset,
    Quantization,
    Revision,
    SendToken,
    Sets,
    Tags,
    own_token,
    tags_of,
)
from modelyard_cli.output import say, show, show_json

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="[DATASET_OR_FILE] MODEL",
        help="Conversations (the default is the bundled set), and then models: ids, aliases, folders or Hub repos.",
        show_default=False,
    ),
]
Baseline = Annotated[str | None, typer.Option(metavar="MODEL", help="What to compare with. Default: the first model.")]
Judge = Annotated[
    str | None,
    typer.Option(help="A scorer, a chat model or an external judge. Default: the likelihood of the reference replies."),
]
Criteria = Annotated[str | None, typer.Option(help="What a chat judge should look for.")]
All = Annotated[bool, typer.Option("--all", help="Judge every conversation, and drop no model early.")]
Tolerance = Annotated[
    float | None, typer.Option(min=0, max=0.5, help="A lead in win rate that is too small to matter. Default: 0.02.")
]
Keep = Annotated[
    int | None,
    typer.Option(min=1, max=64, metavar="N", help="Deactivate your candidates that are clearly outside the best N."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="With --keep: only show which would be deactivated.")]


def evaluate(
    words: Words,
    baseline: Baseline = None,
    judge: Judge = None,
    criteria: Criteria = None,
    judge_all: All = False,
    tolerance: Tolerance = None,
    keep: Keep = None,
    dry_run: DryRun = False,
    revision: Revision = None,
    quantization: Quantization = None,
    calibration: Calibration = None,
    formatter: FormatterName = None,
    preset: Preset = None,
    dedicated: Dedicated = None,
    adapter_mode: AdapterMode = None,
    base_repo: BaseRepo = None,
    fidelity: Annotated[
        bool, typer.Option("--fidelity", help="Also measure how closely each model follows its source.")
    ] = False,
    tags: Tags = None,
    sets: Sets = None,
    grid: Grid = None,
    send_token: SendToken = False,
    as_json: AsJson = False,
) -> None:
    """Compare models on your conversations, and say which one to ship. Starts a stack if none is running."""
    from modelyard.parsing.submissions import merged
    from modelyard_cli.evaluating import arguments, report
    from modelyard_cli.evaluating.following import evaluate_survivors, with_fidelity
    from modelyard_cli.evaluating.submitting import Submissions
    from modelyard_cli.sources import changes_from
    from modelyard_cli.stack.temporary_stack import has_stopped, temporary_stack

    if dry_run and keep is None:
        raise typer.BadParameter("--dry-run shows what --keep would do, so it needs --keep.")
    if criteria and not judge:
        raise typer.BadParameter("--criteria are for a chat judge, so they need --judge.")
    token = changes_from([], hf_auth_token=own_token(send_token))
    recipe = token | changes_from(
        sets or [],
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
    )
    # A baseline is often the base of the candidates, so what selects or describes their weights does not apply to it.
    own = changes_from([], revision=revision, adapter_mode=adapter_mode, base_repo=base_repo, tags=tags_of(tags))
    changes = merged(recipe, own)
    file = arguments.dataset_file(words[0])
    if not (models := arguments.candidates_from(words[bool(file) :], changes, grid or [])):
        raise typer.BadParameter(f"Name at least one model after {words[0]}.")
    against = arguments.model_from(baseline, changes if baseline in words else recipe) if baseline else None
    judging = arguments.model_from(judge, token) if judge else None
    if (recipe != token or changes != recipe or grid) and not any(
        one.submission for one in [*models, *filter(None, [against])]
    ):
        raise typer.BadParameter("Options such as --set apply to folders and repos. An id or an alias has its recipe.")

    # A script's background job would otherwise ignore SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with temporary_stack() as (client, _):
        dataset, models = arguments.dataset_and_candidates(client, file, models)
        submissions = Submissions(client)
        try:
            judge = submissions.id_of(judging) if judging and judging.submission else judge
            baseline = submissions.id_of(against) if against else None
            candidates = list(map(submissions.id_of, models))
            if judge and judge in submissions.new:
                submissions.wait_for_upload(judge)
            start = partial(
                client.evaluate,
                dataset=dataset,
                baseline=baseline,
                judge=judge,
                criteria=criteria,
                # A model that was dropped early is known to be behind the leader, but not behind the others.
                all=judge_all or keep is not None,
                tolerance=tolerance,
            )
            evaluation = evaluate_survivors(client, submissions, candidates, start)
        except (ModelyardError, KeyboardInterrupt):
            with suppress(ModelyardError):
                submissions.withdraw_pending()
            raise
        is_compared = fidelity or any(one.submission and one.submission.get("fidelity") for one in models)
        if is_compared and evaluation["status"] == "done":
            evaluation = with_fidelity(client, evaluation)
        name, is_done = evaluation["evaluation_id"], evaluation["status"] == "done"
        sources, link = report.sources_of(client, evaluation, submissions.sources), report.link_of(client, evaluation)
        if is_done and not as_json:
            report.show_result(evaluation, sources)
            for lost, problem in submissions.left_out.items():
                show(f"{submissions.sources[lost]} was left out ({problem['code']}). See `modelyard logs {lost}`.")
            show(f"The replies are at {link}")
        outside: list[Retirement] = []
        try:
            if keep and is_done:
                outside = client.keep_best(name, keep, dry_run=dry_run)
                (say if as_json else show)(_fates(outside, keep, dry_run))
        finally:
            if as_json:
                more = {"left_out": submissions.left_out, "outside_the_best": outside if keep else None}
                show_json(report.as_object(evaluation, sources, link) | more)
    if error := evaluation["error"]:
        raise ModelyardError(error["code"], f"{name} failed. {error['message']}", error["hint"])
    if not is_done:
        raise ModelyardError("no_verdict", f"{name} was cancelled.", "Run the command again; it uses what is stored.")
    if has_stopped():
        say("\nThe stack has stopped, and has kept the models and this result. To see the replies, run `modelyard up`,")
        say(f"open the sign-in link that it prints, and then the link above. `modelyard evaluations show {name}`")
        say("prints the table again.")


def _fates(outside: list[Retirement], keep: int, is_dry: bool) -> str:
    outcome = "would be deactivated" if is_dry else "is deactivated"
    lines = [
        f"{one['submission_id']} "
        + (f"stays, because it is {one['spared_as']}." if one["spared_as"] else f"{outcome}.")
        for one in outside
    ]
    return (
        "\n".join([f"Clearly outside the best {keep}:", *lines])
        if lines
        else f"No model is clearly outside the best {keep}."
    )
