"""The command that shows whether an installation works on its hardware."""

import signal
from dataclasses import asdict
from typing import Annotated

import typer

from modelyard import Client, ModelyardError
from modelyard_cli.commands.options import AsJson
from modelyard_cli.output import say, show, show_json

_ON_CPU = "HuggingFaceTB/SmolLM2-135M-Instruct"
# All its widths are multiples of 128, so that every scheme fits it.
_ON_GPU = "Qwen/Qwen2.5-0.5B-Instruct"
_SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def selftest(
    only: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="A scheme, adapter, scorer or sleep. Repeatable.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"A repo or a folder. Unset: {_ON_GPU}, or without a GPU {_ON_CPU}.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter's repo or folder. Unset: a random one.")] = None,
    scorer: Annotated[str, typer.Option(help="A reward model's repo or folder.")] = _SCORER,
    timeout: Annotated[int, typer.Option(min=1, help="The seconds after which a step stops waiting.")] = 3600,
    as_json: AsJson = False,
) -> None:
    """Try every scheme, an adapter, a scorer, sleep and wake on a small model, and print a table for a bug report."""
    from pathlib import Path

    from modelyard.settings import load_settings
    from modelyard_cli.selftest.report import report_lines
    from modelyard_cli.selftest.steps import STEPS, Selftest
    from modelyard_cli.sources import resolve_folder
    from modelyard_cli.stack.temporary_stack import temporary_stack

    if unknown := [step for step in only or () if step not in STEPS]:
        raise typer.BadParameter(f"{unknown[0]!r} is no step. Choose from {', '.join(STEPS)}.", param_hint="--only")
    model, adapter = (source and resolve_folder(source, Path()) for source in (model, adapter))
    scorer = resolve_folder(scorer, Path())
    # Tear the model down on any stop signal.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with temporary_stack() as (client, _):
        _require_ready_workers(client)
        model = model or _default_model(client)
        test = Selftest(client, model, scorer, adapter, timeout, bool(load_settings().url), bool(only))
        outcomes = []
        try:
            with test:
                for step in (step for step in STEPS if step in (only or STEPS)):
                    outcomes.append(test.run(step))
                    say(f"{step}: {outcomes[-1].result}")
        finally:
            if as_json:
                show_json({"model": model, "steps": [asdict(outcome) for outcome in outcomes]})
            else:
                show("\n".join(report_lines(model, outcomes)))
    if any(outcome.result == "FAIL" for outcome in outcomes):
        raise typer.Exit(1)


def _require_ready_workers(client: Client) -> None:
    for worker in client.workers():
        if (problem := worker["problem"]) and problem["code"] != "starting":
            message = f"The {worker['service']} takes no work. {problem['message']}"
            raise ModelyardError(problem["code"], message, problem["hint"])


def _default_model(client: Client) -> str:
    verdict = client.inspect({"model_repo": _ON_CPU})
    if error := verdict["error"]:
        raise ModelyardError(error["code"], error["message"], "Name a model that the uploader can read with --model.")
    return _ON_GPU if verdict["plan"] and verdict["plan"]["gpus"] else _ON_CPU
