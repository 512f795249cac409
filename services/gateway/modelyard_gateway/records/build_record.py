"""A submission's state as its record. Pure."""

from collections.abc import Iterable
from typing import Any
from zoneinfo import ZoneInfo

from modelyard.broker.buckets.rows import Presence
from modelyard.domain.arena.history import history_fields
from modelyard.domain.arena.standings import Standing
from modelyard.domain.evaluations.fidelity import Measurement
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.names import folder_name
from modelyard.domain.submissions.record import Activity, ArtifactUse, EventTime, Progress, Record
from modelyard.domain.submissions.state import SERVICE_OF, StageName, State
from modelyard.domain.submissions.submission import ADMIN_FIELDS
from modelyard.domain.submissions.throughput import throughput_at_least
from modelyard.errors import with_hint
from modelyard.statistics.proportions import score_interval

_PACIFIC = ZoneInfo("America/Los_Angeles")


def awaited_stage(state: State, has_endpoint: bool) -> StageName | None:
    if state.status == "failed" and not state.get(ev.TeardownRequested):
        return None
    return "restore" if state.has_engine and not has_endpoint else state.due


def progress_of(stage: StageName, reported: Progress | None, workers: Iterable[Presence]) -> Progress:
    """What the stage last said, unless no worker can run it: then that is the news."""
    service = SERVICE_OF[stage]
    problems = [worker.problem for worker in workers if worker.service == service]
    if not problems:
        return Progress(worker_stage=stage, activity="queued", detail=f"No {service} is running.")
    if all(problems) and (problem := problems[0]):
        detail = f"The {service} takes no work. {with_hint(problem.message, problem.hint)}"
        return Progress(worker_stage=stage, activity="waiting", detail=detail)
    if reported and reported.worker_stage == stage:
        return reported
    first: dict[str, Activity] = {
        "upload": "queued",
        "check": "checking",
        "profile": "profiling",
        "score": "scoring",
        "reap": "stopping",
    }
    return Progress(worker_stage=stage, activity=first.get(stage, "deploying"))


def comparing(measurement: Measurement, workers: Iterable[Presence]) -> Progress:
    said = measurement.progress
    amount = {"done": said.done, "total": said.total} if said.total else {}
    own = Progress(worker_stage="fidelity", activity="comparing", detail=said.detail, unit="requests", **amount)
    return progress_of("fidelity", own, workers)


def _activity(state: State, progress: Progress | None) -> Activity:
    if state.live:
        return progress.activity if progress else "serving"
    return "stopping" if state.status == "inactive" or progress else "stopped"


def model_size(parameters: int) -> str:
    if parameters >= 999_500_000:
        return f"{round(parameters / 1e9)}B"
    return f"{round(parameters / 1e6)}M" if parameters >= 999_500 else f"{round(parameters / 1e3)}K"


def record_of(state: State, progress: Progress | None, standing: Standing | None = None) -> Record:
    submitted_at = state.submitted_at
    return Record(
        submission_id=state.submission_id,
        status=state.status,
        stage=_activity(state, progress),
        progress=progress,
        error=state.get(ev.Failed),
        timestamp=submitted_at,
        us_pacific_date=submitted_at.astimezone(_PACIFIC).date(),
        stress=state.get(ev.Checked),
        events=[EventTime(event=stored.name, timestamp=stored.timestamp) for stored in state.history],
        **_asked_for(state),
        private=state.is_private,
        **(standing.as_fields() if standing else {}) | _past(state, standing) | _found(state),
    )


def _asked_for(state: State) -> dict[str, Any]:
    submitted = state.get(ev.Submitted)
    if submitted is None:
        return {}
    # Once uploaded, presets are resolved and defaults fitted to the model.
    in_effect = state.get(ev.Uploaded) or submitted
    name = submitted.model_name or (not state.is_twin and folder_name(submitted.model_repo)) or state.submission_id
    copied = {"developer_uid", "replay_of", "model_repo", "revision", "reward_model", "replicas", "quantization_mode"}
    return {
        **submitted.model_dump(include={*copied, *ADMIN_FIELDS, "reward_repo", "reward_formatter", "imported"}),
        **in_effect.generation_params.model_dump(include={"best_of", "max_input_tokens", "max_output_tokens"}),
        "calibration": submitted.calibration,
        "dedicated": submitted.dedicated,
        "twin_of": submitted.twin_of,
        "generation_params": in_effect.generation_params,
        "formatter": in_effect.formatter,
        **submitted.model_dump(include={"adapter_mode", "base_revision", "preset", "chat_template_kwargs"}),
        "base_repo": in_effect.base_repo or submitted.base_repo,
        "is_internal_developer": submitted.developer_uid == ev.ADMIN,
        "model_name": name,
        "tags": submitted.tags or None,
        "display_name": name,
        "language_model": submitted.model_repo,
        "model_group": submitted.model_repo[:24],
    }


def _past(state: State, standing: Standing | None) -> dict[str, Any]:
    submitted = state.get(ev.Submitted)
    if not (submitted and submitted.imported and (past := submitted.past)):
        return {}
    size = model_size(past.model_num_parameters) if past.model_num_parameters else None
    interval = score_interval(past.family_friendly_score, past.family_friendly_standard_error, None)
    derived = {"model_size": size, "family_friendly_interval": interval}
    return past.model_dump(exclude={"timestamp"}) | derived | history_fields(past, standing)


def _found(state: State) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if uploaded := state.get(ev.Uploaded):
        fields |= {
            "commit": uploaded.commit,
            "base_commit": uploaded.base_commit,
            "source_digest": uploaded.source,
            "template_digest": uploaded.recipe.template_digest,
            "served_as": uploaded.served_as,
            "quantization": uploaded.quantization,
            "calibrated_on": uploaded.calibrated_on,
            "model_kind": uploaded.kind,
            "prompt_format": uploaded.prompt_format,
            "supports": uploaded.recipe.supports,
            "model_architecture": uploaded.architecture,
            "model_num_parameters": uploaded.size.parameters,
            "model_size": model_size(uploaded.size.parameters),
            "artifact": ArtifactUse(
                uri=uploaded.artifact_uri,
                reused=uploaded.reused,
                quantized_copy=uploaded.quantized_copy,
                adapter_uri=uploaded.adapter.uri if uploaded.adapter else None,
            ),
        }
    if deployed := state.get(ev.Deployed):
        fields |= {"engine": f"{deployed.engine} {deployed.engine_version}", "gpu_counts": deployed.gpu_counts}
        fields["cold_start"] = deployed.cold_start
        fields["engine_id"] = deployed.engine_id or state.submission_id
    if profiled := state.get(ev.Profiled):
        fields |= profiled.model_dump(include=set(Record.model_fields)) | {"throughput_reason": profiled.reason}
        fields |= {"profile_reused": profiled.reused, "profile_had_company": profiled.had_company}
        fields["throughput_at_least"] = throughput_at_least(profiled)
    if scored := state.get(ev.Scored):
        fields |= scored.model_dump(include=set(Record.model_fields)) | {"family_friendly_reason": scored.reason}
        fields["family_friendly_interval"] = score_interval(
            scored.family_friendly_score, scored.family_friendly_standard_error, scored.family_friendly_replies
        )
    if deactivated := state.get(ev.Deactivated):
        fields |= {"deactivated_by": deactivated.by, "deactivation_reason": deactivated.reason or None}
    if teardown := state.get(ev.TeardownRequested):
        fields |= {"torn_down_by": teardown.by, "teardown_reason": teardown.reason or None}
    return fields
