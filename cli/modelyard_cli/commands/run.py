"""The run command: one model from its submission to its teardown."""

import signal
from typing import Annotated

import typer

from modelyard.results import Record
from modelyard_cli.commands.chat import show_answer
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.commands.options import (
    AdapterMode,
    AsJson,
    BaseRepo,
    Calibration,
    Dedicated,
    Fidelity,
    FormatterName,
    Name,
    Preset,
    Quantization,
    Revision,
    SendToken,
    Sets,
    Source,
    Tags,
    own_token,
    tags_of,
)
from modelyard_cli.output import say, show, show_json
from modelyard_cli.summary import say_next_commands, show_summary
from modelyard_cli.waiting import wait_until


def run(
    source: Source,
    revision: Revision = None,
    name: Name = None,
    tags: Tags = None,
    quantization: Quantization = None,
    calibration: Calibration = None,
    formatter: FormatterName = None,
    preset: Preset = None,
    dedicated: Dedicated = None,
    adapter_mode: AdapterMode = None,
    base_repo: BaseRepo = None,
    fidelity: Fidelity = None,
    sets: Sets = None,
    send_token: SendToken = False,
    ask: Annotated[str, typer.Option(help="The question to ask the model.")] = "What is the capital of France?",
    keep: Annotated[bool, typer.Option("--keep", help="Leave the model serving, and the stack running.")] = False,
    as_json: AsJson = False,
) -> None:
    """Deploy one model, ask it a question, measure it, and tear it down. Starts a stack if none is running."""
    from modelyard.settings import load_settings
    from modelyard_cli.progress import follow
    from modelyard_cli.sources import changes_from, submission_from
    from modelyard_cli.stack.temporary_stack import temporary_stack

    changes = changes_from(
        sets or [],
        hf_auth_token=own_token(send_token),
        revision=revision,
        model_name=name,
        tags=tags_of(tags),
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
        fidelity=fidelity,
    )
    submission = submission_from(source, changes)
    # Tear the model down on any stop signal. A script's background job would otherwise ignore SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with temporary_stack() as (client, keep_stack):
        submission_id, reply, kept = client.submit(with_stored_dataset(client, submission)), None, False
        say(f"Submitted {submission_id}")
        try:
            record = wait_until(client, submission_id, "deployed")
            # The profile waits for the engine to be idle, so the question does not slow its requests.
            if record["model_kind"] == "chat":
                reply = client.chat(submission_id, {"chat_history": [{"sender": "user", "message": ask}]})
                if not as_json:
                    show(f"\n> {ask}")
                    show_answer(reply)
                    say("")
            wait_until(client, submission_id, "serving", skip_logs=_last_line(record))
            if kept := keep:
                keep_stack()
        finally:
            record = client.record(submission_id)
            if not kept and record["status"] != "failed":
                client.teardown(submission_id, "the run is over", force=True)
                seen = _last_line(record)
                follow(client, submission_id, lambda record: record["status"] == "torndown", skip_logs=seen)
                record = client.record(submission_id)
            elif not kept and client.own_key()["role"] == "admin":
                # The status stays `failed`, so a resubmit can find it. The sweep cleans up before the stack stops.
                client.sweep()
            if as_json:
                show_json({"reply": reply, "record": record})
    if not as_json:
        show_summary(record)
    if kept or not as_json:
        say_next_commands(record, source, is_kept=kept, has_stack=not load_settings().url)


def _last_line(record: Record) -> int:
    return max((line["sequence"] for line in record["logs"]), default=0)
