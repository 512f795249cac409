"""The inspect command."""

from collections.abc import Iterator
from typing import Annotated

import typer

from modelyard import ModelyardError
from modelyard.results import PlanSummary
from modelyard_cli.commands.datasets import with_stored_dataset
from modelyard_cli.commands.options import (
    AdapterMode,
    AsJson,
    BaseRepo,
    Calibration,
    Dedicated,
    FormatterName,
    Preset,
    Quantization,
    Revision,
    SendToken,
    Sets,
    Source,
    own_token,
)
from modelyard_cli.output import show, show_json, show_table

_PROMPT_FORMATS = {"chat_template": "chat_template (the model's own)", "formatter": "formatter"}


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
    from modelyard_cli.sources import changes_from, submission_from
    from modelyard_cli.stack.temporary_stack import temporary_stack

    changes = changes_from(
        sets or [],
        hf_auth_token=own_token(send_token),
        revision=revision,
        quantization_mode=quantization,
        calibration=calibration,
        formatter=formatter,
        preset=preset,
        dedicated=dedicated,
        adapter_mode=adapter_mode,
        base_repo=base_repo,
    )
    submission = submission_from(source, changes)
    with temporary_stack(deploys=False) as (client, _):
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
