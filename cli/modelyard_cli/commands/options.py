"""Arguments and options that several commands share."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from modelyard.client import Goal
from modelyard.domain.durations import seconds_in

Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id or alias.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AliasName = Annotated[str | None, typer.Option("--alias", help="Point this alias to the model once it is serving.")]
Replace = Annotated[bool, typer.Option("--replace", help="With --alias: tear down the alias's previous model.")]
KeepPrevious = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="With --replace: keep the previous model running this long, such as 1h."),
]
Evaluate = Annotated[
    str | None,
    typer.Option(
        metavar="DATASET",
        help="With --alias: move it only if the model passes against its present one, on this dataset or file.",
    ),
]
Require = Annotated[
    Literal["better", "not-worse"] | None, typer.Option(help="With --evaluate: what passes. The default is better.")
]
Margin = Annotated[
    float | None,
    typer.Option(help="With --require not-worse: how far below 0.5 the win rate may be. The default is 0.05."),
]
GateJudge = Annotated[
    str | None, typer.Option("--judge", help="With --evaluate: a scorer, a chat model or an external judge.")
]
GateCriteria = Annotated[str | None, typer.Option("--criteria", help="With --evaluate: what a chat judge looks for.")]
Wait = Annotated[
    bool | None,
    typer.Option(
        "--wait/--no-wait",
        help="Show progress until the model is deployed; exit 1 on failure. "
        "With neither, --evaluate waits for its verdict, and a grid until each recipe has an engine.",
    ),
]
WaitUntil = Annotated[
    Goal | None,
    typer.Option(
        "--until",
        help="Wait, and for what. With `serving` it also waits for the measurements, "
        "and exits 1 if the operator's limits reject the model.",
    ),
]
Grid = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Submit each combination of these values, at most 64. Repeatable."),
]
Source = Annotated[
    str,
    typer.Argument(help="A Hub repo or URL, a model's folder, or a JSON, YAML or record file (- for standard input)."),
]
Name = Annotated[str | None, typer.Option(help="A display name for the model.")]
Quantization = Annotated[
    str | None,
    typer.Option(help="The quantization: auto, none, fp8, fp8_block, w8a8, w4a16, w4a16_gptq or w4a16_autoround."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit.")]
FormatterName = Annotated[
    str | None, typer.Option(help="The chat format: auto, plain, chatml, llama3, gemma or mistral.")
]
Preset = Annotated[
    str | None, typer.Option(help="api: defaults for apps, with one candidate, a long context and no truncation.")
]
Dedicated = Annotated[
    bool | None, typer.Option("--dedicated/--no-dedicated", help="Give the model an engine that no other may join.")
]
Calibration = Annotated[
    str | None,
    typer.Option(
        metavar="DATASET",
        help="For w4a16_gptq and w4a16_autoround: a dataset's name, or a file to add. Default: bundled conversations.",
    ),
]
Fidelity = Annotated[
    bool | None, typer.Option("--fidelity/--no-fidelity", help="Also measure how closely it follows its source.")
]
AdapterMode = Annotated[
    str | None,
    typer.Option(help="How a LoRA adapter is served: auto, attach or merge. Or ignore, if it is beside full weights."),
]
BaseRepo = Annotated[str | None, typer.Option(help="A LoRA adapter's base, in place of the one that it names.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any field, such as best_of=4. Repeatable.")
]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="KEY=VALUE", help="A note to find it by, such as lr=2e-3. Repeatable."),
]
SendToken = Annotated[bool, typer.Option("--send-token", help="Send your HF_TOKEN, to read a private repo.")]

Status = Annotated[str | None, typer.Option(help="Only this status: pending, deployed, inactive, failed or torndown.")]
ErrorCode = Annotated[str | None, typer.Option(help="Only submissions that failed with this error code.")]
Repo = Annotated[str | None, typer.Option(help="Only versions of this repo, such as owner/name, or of this folder.")]
_TAGGED = "Only with this tag, such as lr=2e-3, or lr for any value. Repeatable."
TagFilters = Annotated[list[str] | None, typer.Option("--tag", "--tagged", metavar="KEY[=VALUE]", help=_TAGGED)]
Tagged = Annotated[list[str] | None, typer.Option("--tagged", metavar="KEY[=VALUE]", help=_TAGGED)]
"""For a command whose `--tag` sets tags."""
Since = Annotated[str | None, typer.Option(help="Only if submitted since this time (2026-03-01T14:00) or age (2h).")]
Until = Annotated[str | None, typer.Option(help="Only if submitted before this time (2026-03-01T14:00) or age (2h).")]


def wait_for(wait: bool | None, goal: Goal | None) -> bool | None:
    """A goal implies --wait."""
    if goal and wait is False:
        raise typer.BadParameter(f"--until {goal} waits, so it does not work with --no-wait")
    return True if goal else wait


def filters_of(
    status: str | None,
    error_code: str | None,
    repo: str | None,
    since: str | None,
    until: str | None,
    tags: list[str] | None,
) -> dict[str, Any]:
    return {
        "status": status,
        "error_code": error_code,
        "model_repo": repo and repo_filter(repo),
        "tag": tag_filters(tags),
        "since": since and moment(since),
        "until": until and moment(until),
    }


def repo_filter(repo: str) -> str:
    """A folder is named as it was when it was submitted, even if it has been deleted since."""
    from modelyard_cli.sources import is_folder

    return str(Path(repo).expanduser().resolve()) if repo.startswith((".", "~")) or is_folder(repo) else repo


def tag_filters(texts: list[str] | None) -> list[str]:
    if not texts:
        return []
    from modelyard.domain.submissions.tags import read_tag_filter

    try:
        return [str(read_tag_filter(text)) for text in texts]
    except ValueError as error:
        raise typer.BadParameter(f"The tag filter {error}") from None


def gate_of(
    dataset: str | None, require: str | None, margin: float | None, judge: str | None, criteria: str | None
) -> dict[str, object] | None:
    """The submission's `evaluate`. Only what is given, since a file may have the rest."""
    given = {"dataset": dataset, "require": require, "margin": margin, "judge": judge, "criteria": criteria}
    return {key: value for key, value in given.items() if value is not None} or None


def tags_of(texts: list[str] | None) -> dict[str, str] | None:
    if not texts:
        return None
    from modelyard.domain.submissions.tags import read_tags

    try:
        return read_tags(texts)
    except ValueError as error:
        raise typer.BadParameter(f"--tag {error}") from None


def moment(text: str) -> str:
    """An ISO time or an age, as a UTC timestamp. A time without a zone is local."""
    try:
        if (age := seconds_in(text)) is not None:
            return (datetime.now(UTC) - timedelta(seconds=age)).isoformat()
        return datetime.fromisoformat(text.strip()).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is neither a time such as 2026-03-01T14:00 nor an age such as 2h") from None


def own_token(send: bool) -> str | None:
    if send and not os.environ.get("HF_TOKEN"):
        raise typer.BadParameter("--send-token needs HF_TOKEN to be set. Run `export HF_TOKEN=hf_...` first.")
    return os.environ["HF_TOKEN"] if send else None
