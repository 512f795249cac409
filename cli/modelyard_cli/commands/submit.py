"""The commands that submit a model: run, submit and inspect."""

import signal
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from modelyard import Client, ModelyardError
from modelyard.results import PlanSummary, Record
from modelyard_cli.commands.chat import show_answer
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.commands.options import (
    AdapterMode,
    AliasName,
    AsJson,
    BaseRepo,
    Calibration,
    Dedicated,
    Evaluate,
    Fidelity,
    FormatterName,
    GateCriteria,
    GateJudge,
    Grid,
    KeepPrevious,
    Margin,
    Preset,
    Replace,
    Require,
    Revision,
    SendToken,
    Sets,
    Wait,
    gate_of,
    own_token,
)
from modelyard_cli.measurements import show_measurements
from modelyard_cli.output import say, show, show_json, show_record, show_table

Source = Annotated[
    str,
    typer.Argument(help="A Hub repo or URL, a model's folder, or a JSON, YAML or record file (- for standard input)."),
]
Name = Annotated[str | None, typer.Option(help="A display name for the model.")]
Quantization = Annotated[
    str | None,
    typer.Option(help="The quantization: auto, none, fp8, fp8_block, w8a8, w4a16, w4a16_gptq or w4a16_autoround."),
]
_PROMPT_FORMATS = {"chat_template": "chat_template (the model's own)", "formatter": "formatter"}


def _submission(source: str, sets: list[str] | None, send_token: bool, **flags: object) -> dict[str, Any]:
    from modelyard_cli.sources import changes_from, submission_from

    return submission_from(source, changes_from(sets or [], hf_auth_token=own_token(send_token), **flags))


def wait_until_deployed(client: Client, submission_id: str, *, measured: bool = False) -> Record:
    """Wait for `deployed`, or with `measured` for `serving`. Raises the submission's own error if it fails."""
    from modelyard_cli.progress import failure_of, follow

    def is_over(record: Record) -> bool:
        if measured and record["status"] == "deployed":
            return record["stage"] == "serving"
        return record["status"] != "pending"

    record = follow(client, submission_id, is_over)
    if error := failure_of(record, "serving" if measured else "deployed"):
        raise error
    return record


def wait_until_promoted(client: Client, submission_id: str, alias: str) -> None:
    from modelyard_cli.promotion import wait_for_alias

    wait_until_deployed(client, submission_id, measured=True)
    wait_for_alias(client, submission_id, alias)


def announce(client: Client, submission_id: str, wait: bool | None, as_json: bool, fields: dict[str, Any]) -> None:
    """With `evaluate` it waits unless told not to, so that the exit status says whether the alias moved."""
    alias, wait = fields.get("alias"), bool(fields.get("evaluate")) if wait is None else wait
    if not as_json:
        show(submission_id)
    try:
        if wait and alias:
            wait_until_promoted(client, submission_id, alias)
        elif wait:
            wait_until_deployed(client, submission_id, measured=bool(fields.get("fidelity")))
    finally:
        if as_json:
            show_json(client.record(submission_id) if wait else {"submission_id": submission_id})


def submit(
    source: Source,
    revision: Revision = None,
    name: Name = None,
    quantization: Quantization = None,
    calibration: Calibration = None,
    formatter: FormatterName = None,
    preset: Preset = None,
    dedicated: Dedicated = None,
    adapter_mode: AdapterMode = None,
    base_repo: BaseRepo = None,
    fidelity: Fidelity = None,
    sets: Sets = None,
    grid: Grid = None,
    send_token: SendToken = False,
    alias: AliasName = None,
    replace: Replace = False,
    keep_previous: KeepPrevious = None,
    evaluate: Evaluate = None,
    require: Require = None,
    margin: Margin = None,
    judge: GateJudge = None,
    criteria: GateCriteria = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Any text. A retry with the same key does not create a second submission.")
    ] = None,
    wait: Wait = None,
    as_json: AsJson = False,
) -> None:
    """Submit a model to a running stack, and print its id."""
    from modelyard_cli.sources import changes_from, submission_from

    changes = changes_from(
        sets or [],
        hf_auth_token=own_token(send_token),
        revision=revision,
        model_name=name,
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
        fidelity=fidelity,
        alias=alias,
        replace=replace or None,
        keep_previous=keep_previous,
        evaluate=gate_of(evaluate, require, margin, judge, criteria),
    )
    if grid:
        return _submit_grid(source, changes, grid, idempotency_key, wait, as_json)
    submission, client = submission_from(source, changes), Client()
    submission_id = client.submit(with_stored_dataset(client, submission), idempotency_key=idempotency_key)
    return announce(client, submission_id, wait, as_json, submission)


def _submit_grid(
    source: str, changes: dict[str, Any], grid: list[str], key: str | None, wait: bool | None, as_json: bool
) -> None:
    from modelyard.parsing.grid import Recipe, recipes_of
    from modelyard_cli.grid import grid_from, submit_all
    from modelyard_cli.sources import is_document, submission_from

    # Like a flag, a grid goes on top of a file.
    values = grid_from(grid, changes if is_document(source) else changes | {"model_repo": source})
    submission = submission_from(source, changes)
    recipes, client = recipes_of(submission, values), Client()
    submission = with_stored_dataset(client, submission)

    def send(recipe: Recipe) -> str:
        return client.submit(recipe.on_top_of(submission), idempotency_key=recipe.idempotency_key(key))

    submit_all(client, recipes, send, wait, as_json)


def run(
    source: Source,
    revision: Revision = None,
    name: Name = None,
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
    """Deploy and measure one model, ask it a question, and tear it down. Starts a stack if none is running."""
    from modelyard_cli.progress import follow
    from modelyard_cli.stack.temporary_stack import temporary_stack

    submission = _submission(
        source,
        sets,
        send_token,
        revision=revision,
        model_name=name,
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
        fidelity=fidelity,
    )
    # Tear the model down on any stop signal. A script's background job would otherwise ignore SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with temporary_stack() as (client, keep_stack):
        submission_id, reply, kept = client.submit(with_stored_dataset(client, submission)), None, False
        say(f"Submitted {submission_id}")
        try:
            # Ask after the measurements, so that the question does not slow the profile's requests.
            if wait_until_deployed(client, submission_id, measured=True)["model_kind"] == "chat":
                reply = client.chat(submission_id, {"chat_history": [{"sender": "user", "message": ask}]})
            if kept := keep:
                keep_stack()
        finally:
            record = client.record(submission_id)
            if not kept and record["status"] != "failed":
                client.teardown(submission_id, "the run is over", force=True)
                seen = max((line["sequence"] for line in record["logs"]), default=0)
                follow(client, submission_id, lambda record: record["status"] == "torndown", skip_logs=seen)
                record = client.record(submission_id)
            elif not kept and client.own_key()["role"] == "admin":
                # The status stays `failed`, so a resubmit can find it. The sweep cleans up before the stack stops.
                client.sweep()
            if as_json:
                show_json({"reply": reply, "record": record})
    if not as_json:
        if reply:
            show(f"\n> {ask}")
            show_answer(reply)
            show("")
        show_record(record)
        show_measurements(record)
    if kept:
        say(f"\nThe model is serving. Talk to it with `modelyard chat {submission_id}`.")
        say("`modelyard link` signs you in to the web pages, and `modelyard down` stops the stack.")


def inspect(
    source: Source,
    revision: Revision = None,
    quantization: Quantization = None,
    calibration: Calibration = None,
    formatter: FormatterName = None,
    preset: Preset = None,
    dedicated: Dedicated = None,
    adapter_mode: AdapterMode = None,
    base_repo: BaseRepo = None,
    sets: Sets = None,
    send_token: SendToken = False,
    manifest: Annotated[
        bool, typer.Option("--manifest", help="Print the Kubernetes objects that would serve it, as YAML.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check a model and show what it needs, without downloading its weights. Exits with status 1 if it is refused."""
    from modelyard_cli.stack.temporary_stack import temporary_stack

    submission = _submission(
        source,
        sets,
        send_token,
        revision=revision,
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
    )
    with temporary_stack() as (client, _):
        verdict = client.inspect(with_stored_dataset(client, submission), manifest=manifest)
    if as_json:
        show_json(verdict)
    if error := verdict["error"]:
        raise ModelyardError(error["code"], error["message"], error["hint"])
    if manifest and not as_json:
        import yaml

        show(yaml.safe_dump_all(verdict["manifest"] or [], sort_keys=False).rstrip())
    elif verdict["plan"] and not as_json:
        _show_plan(verdict["plan"])


def _calibration_rows(plan: PlanSummary) -> Iterator[tuple[str, str]]:
    from modelyard.domain.durations import roughly
    from modelyard.domain.engines.sizing import format_bytes

    if used := plan.get("calibrated_on"):
        source = f"conversations of {used['dataset']}" if used["dataset"] else "bundled conversations"
        yield "Calibrated on", f"{used['conversations']:,} {source} ({used['tokens']:,} tokens)"
    if cost := plan.get("calibration_cost"):
        needs = {"main memory": cost["memory_bytes"], "GPU memory": cost["gpu_bytes"], "scratch": cost["scratch_bytes"]}
        yield "Calibration time", f"{roughly(cost['seconds'])} on {cost['device']}"
        yield "Calibration space", ", ".join(f"{format_bytes(size)} of {what}" for what, size in needs.items() if size)


def _show_plan(plan: PlanSummary) -> None:
    from modelyard.domain.engines.sizing import format_bytes

    unknown = "unknown until a deployer has run"
    gpus = {None: unknown, 0: "none; it runs in main memory"}.get(plan["gpus"], plan["gpus"])
    # An older gateway does not give these.
    served_as, slots, reserved = plan.get("served_as"), plan.get("adapter_bytes"), plan.get("reserved_bytes")
    supports = plan.get("supports", [])
    rows = [
        ("Verdict", "accepted"),
        ("Commit", plan["commit"]),
        ("Base model", plan.get("base_repo")),
        ("Base commit", plan.get("base_commit")),
        ("Served as", f"{served_as['mode']}. {served_as['reason']}" if served_as else None),
        ("Architecture", f"{plan['architecture']} ({plan['kind']})"),
        ("Prompt format", _PROMPT_FORMATS.get(plan.get("prompt_format", ""))),
        ("Supports", ", ".join(supports) or None),
        ("Reasoning", "it reasons before it answers; see reasoning_content" if "reasoning" in supports else None),
        ("Parameters", f"{plan['parameters']:,}"),
        ("Quantization", plan["quantization"]),
        ("Quantized copy", plan["quantized_copy"]),
        *_calibration_rows(plan),
        ("Bytes to move", "none; it is stored already" if plan["reused"] else format_bytes(plan["download_bytes"])),
        ("Weights", format_bytes(plan["weight_bytes"])),
        ("KV cache", format_bytes(plan["kv_cache_bytes"])),
        ("Adapter slots", format_bytes(slots) if slots else None),
        (
            "Reservation",
            f"{format_bytes(reserved)} for each replica, with the engine's overhead" if reserved else unknown,
        ),
        ("GPUs", gpus),
        ("Hardware", plan["hardware"]),
        *(("Note", note) for note in plan["notes"]),
    ]
    show_table(row for row in rows if row[1] is not None)
