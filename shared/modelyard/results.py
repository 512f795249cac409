"""The types of `Client`'s results, which are plain dicts. `make docs` writes this from the API."""

from __future__ import annotations

from typing import Any, Literal, TypedDict


class Accepted(TypedDict):
    submission_id: str


class AddedDataset(TypedDict):
    name: str
    developer_uid: str
    digest: str
    rows: int
    references: int
    size: int
    created: str
    reading: Reading
    replaced: bool
    cancelled: list[str]


class Agreement(TypedDict):
    votes: int
    voters: int
    compared: int
    agreed: int
    rate: float | None
    interval: list[float] | None


class ArtifactUse(TypedDict):
    uri: str
    reused: bool
    quantized_copy: str | None
    adapter_uri: str | None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCall] | None


class BadLine(TypedDict):
    line: int
    message: str


class BadRow(TypedDict):
    row: int
    battle_id: str | None
    message: str


class Ballot(TypedDict):
    ballot_id: str
    messages: list[dict[str, Any]]
    left: str
    right: str


class BattlesReport(TypedDict):
    imported: int
    repeated: int
    rejected: list[BadRow]


class BlindReplies(TypedDict):
    battle_id: str
    left: str
    right: str


class Calibration(TypedDict):
    dataset: str | None
    digest: str
    conversations: int
    tokens: int
    seed: int
    libraries: str


class CalibrationCost(TypedDict):
    device: str
    memory_bytes: int
    gpu_bytes: int
    scratch_bytes: int
    seconds: int


class ChangedCredential(TypedDict):
    name: str


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: dict[str, int]
    reward_model: str
    degraded: str | None
    dropped_input_tokens: int
    output_limit_lowered: bool


class Checked(TypedDict):
    schema_version: int
    requests: int
    failures: int
    percentiles: dict[str, float]
    mean: float
    rounds: int
    adapter_effect: float | None


class Choice(TypedDict):
    index: int
    message: AssistantMessage
    finish_reason: str
    logprobs: ChoiceLogprobs | None


class ChoiceLogprobs(TypedDict):
    content: list[TokenLogprob]


class Chore(TypedDict):
    kind: Literal[
        "clean_up",
        "request_teardown",
        "wake",
        "delete_artifact",
        "forget_artifact",
        "abort_upload",
        "evict",
        "drop_token",
        "drop_claim",
    ]
    target: str
    reason: str


class ColdStart(TypedDict):
    fetching: float | None
    loading: float | None
    compiling: float | None
    warming_up: float | None
    total: float | None


class ComparedField(TypedDict):
    field: str
    left: Any
    right: Any


class ComparedFigure(TypedDict):
    name: str
    left: str | None
    right: str | None
    note: str | None


class ComparedModel(TypedDict):
    record: Record
    reply: Reply | None
    error: Problem | None


class Comparison(TypedDict):
    left: ComparedModel
    right: ComparedModel
    differences: list[ComparedField]
    notes: list[str]
    figures: list[ComparedFigure]


class CostReport(TypedDict):
    since: str
    until: str
    by: Literal["submission", "owner", "repo"]
    rows: list[CostRow]
    total: CostSum
    engines_total: CostSum | None


class CostRow(TypedDict):
    engine_seconds: float
    gpu_seconds: float
    money: float | None
    unpriced_seconds: float
    name: str
    submissions: int


class CostSum(TypedDict):
    engine_seconds: float
    gpu_seconds: float
    money: float | None
    unpriced_seconds: float


class CountedVote(TypedDict):
    left: str
    right: str
    winner: Literal["left", "right", "tie"]
    judges_share: float | None
    pair: ReplyPair


class CreatedKey(TypedDict):
    key_id: str
    name: str
    role: Literal["admin", "developer", "app"]
    developer_uid: str
    quota: Quota
    created: str | None
    revoked: str | None
    key: str


class CredentialUse(TypedDict):
    organizations: list[str]
    developers: list[str]


class Dataset(TypedDict):
    name: str
    developer_uid: str
    digest: str
    rows: int
    references: int
    size: int
    created: str


class DeletedEvaluation(TypedDict):
    evaluation_id: str


class Device(TypedDict):
    id: str
    name: str
    memory: int
    total_memory: int
    compute_capability: float | None
    price_per_hour: float | None
    driver: str | None


class Ended(TypedDict):
    submission_id: str
    status: Literal["pending", "deployed", "inactive", "failed", "torndown"]
    warning: str | None


class EngineReport(TypedDict):
    runtime: str
    versions: dict[str, str]
    devices: list[Device]
    reserved_bytes: int | None
    used_bytes: int | None


class EngineSummary(TypedDict):
    engine_id: str | None
    state: Literal["starting", "awake", "asleep"]
    waits_for_room: bool
    model: str | None
    quantization: str
    replicas: int
    memory_bytes: int
    devices: dict[str, int]
    context_length: int
    dedicated: bool
    takes_adapters: bool
    last_use: str | None
    users: list[EngineUser]
    hidden_users: int


class EngineUser(TypedDict):
    submission_id: str
    developer_uid: str
    has_adapter: bool


class Evaluation(TypedDict):
    evaluation_id: str
    developer_uid: str
    created: str
    dataset: Dataset
    models: list[str]
    baseline: str
    baseline_is_candidate: bool
    judge: JudgeRef
    criteria: str | None
    all: bool
    tolerance: float
    requirement: Requirement | None
    status: Literal["pending", "running", "done", "failed", "cancelled"]
    progress: EvaluationProgress
    ended: str | None
    error: Problem | None
    result: modelyard__domain__evaluations__evaluation__Result | None
    requirement_met: bool | None
    addresses: dict[str, str]
    judge_address: str | None


class EvaluationProgress(TypedDict):
    detail: str
    done: int
    total: int


class EventTime(TypedDict):
    event: str
    timestamp: str


class ExportedPair(TypedDict):
    left: str
    right: str
    winner: float | None
    group: int
    left_length: int | None
    right_length: int | None
    messages: list[dict[str, Any]]
    reference: str | None
    left_reply: str
    right_reply: str
    left_error: str | None
    right_error: str | None
    left_score: float | None
    right_score: float | None
    left_bits_per_byte: float | None
    right_bits_per_byte: float | None
    as_first: float | None
    as_second: float | None


class ExternalJudge(TypedDict):
    name: str
    url: str
    model: str
    max_calls: int
    calls_today: int
    concurrency: int


class Failed(TypedDict):
    schema_version: int
    stage: str
    code: str
    message: str
    hint: str


class Fidelity(TypedDict):
    kl_mean: float
    kl_standard_error: float | None
    kl_p99: float
    same_top_token: float
    perplexity_ratio: float
    tokens: int
    dataset: str
    summary: str


class FlaggedReply(TypedDict):
    message: str
    reply: str
    unsafe: float


class Formatter(TypedDict):
    memory_template: str
    prompt_template: str
    bot_template: str
    user_template: str
    response_template: str
    truncate_by_message: bool


class Found(TypedDict):
    submission_id: str | None


class FunctionCall(TypedDict):
    name: str
    arguments: str


class GenerationParams(TypedDict):
    temperature: float
    top_p: float
    min_p: float
    top_k: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    stopping_words: list[str]
    max_input_tokens: int
    best_of: int
    max_output_tokens: int
    max_context_tokens: int | None
    overflow: Literal["truncate", "refuse"] | None


class ImportReport(TypedDict):
    submission_id: str
    imported: bool
    ignored: list[str]


class JudgeRef(TypedDict):
    kind: Literal["likelihood", "scorer", "chat", "external"]
    name: str | None
    url: str | None
    model: str | None


class Key(TypedDict):
    key_id: str
    name: str
    role: Literal["admin", "developer", "app"]
    developer_uid: str
    quota: Quota
    created: str | None
    revoked: str | None


class LatencyLevel(TypedDict):
    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float
    latency_p90: float


class LogLine(TypedDict):
    sequence: int
    timestamp: str
    level: str
    entry: str


class LoggedEvent(TypedDict):
    event: str
    timestamp: str
    body: dict[str, Any] | None


class Measurement(TypedDict):
    submission_id: str
    dataset: str
    developer_uid: str
    created: str
    is_automatic: bool
    max_kl: float | None
    status: Literal["pending", "running", "done", "failed", "cancelled"]
    progress: EvaluationProgress
    twin: str | None
    lacks_room_since: float | None
    error: Problem | None
    fidelity: Fidelity | None


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ModelResult(TypedDict):
    rank: int
    examples: int
    tried: int
    win_rate: float | None
    win_rate_interval: list[float] | None
    length_controlled_win_rate: float | None
    bits_per_byte: float | None
    behind: list[str]
    dropped_early: bool
    mean_length: float | None
    empty: float | None
    cut_off: float | None
    repetitive: float | None
    unanswered: int
    unreadable_verdicts: int
    kl_mean: float | None


class Move(TypedDict):
    submission_id: str
    at: str | None
    by: str | None


class MovedAlias(TypedDict):
    name: str
    submission_id: str


class NextBallot(TypedDict):
    ballot: Ballot | None


class Outcome(TypedDict):
    battle_id: str
    left: str
    right: str
    winner: Literal["left", "right", "tie"]
    counted: bool


class PairPage(TypedDict):
    model: str
    total: int
    worse: int
    better: int
    without_verdict: int
    pairs: list[ReplyPair]


class PairSide(TypedDict):
    model: str
    reply: StoredReply
    score: float | None
    bits_per_byte: float | None


class PairVerdict(TypedDict):
    as_first: float | None
    as_second: float | None
    is_identical: bool
    is_too_long: bool


class Pinned(TypedDict):
    submission_id: str
    pinned: bool


class PlanSummary(TypedDict):
    commit: str | None
    architecture: str
    kind: Literal["chat", "scorer"]
    parameters: int
    quantization: str
    quantized_copy: str | None
    calibrated_on: Calibration | None
    calibration_cost: CalibrationCost | None
    reused: bool
    download_bytes: int
    weight_bytes: int
    kv_cache_bytes: int
    adapter_bytes: int | None
    reserved_bytes: int | None
    served_as: ServedAs | None
    base_repo: str | None
    base_commit: str | None
    gpus: int | None
    hardware: str | None
    formatter: Formatter
    prompt_format: Literal["formatter", "chat_template"]
    supports: list[Literal["reasoning", "tools", "response_format", "logprobs", "logit_bias", "completions"]]
    generation_params: GenerationParams
    notes: list[str]


class Presence(TypedDict):
    service: str
    host: str
    pid: int
    problem: Problem | None
    schema_version: int


class Preview(TypedDict):
    model_input: str
    tokens: list[int]
    dropped_input_tokens: int


class Probe(TypedDict):
    status: Literal["ok"]


class Problem(TypedDict):
    code: str
    message: str
    hint: str


class Progress(TypedDict):
    worker_stage: str
    activity: Literal[
        "queued",
        "inspecting",
        "uploading",
        "waiting",
        "deploying",
        "checking",
        "profiling",
        "scoring",
        "comparing",
        "serving",
        "stopping",
        "stopped",
    ]
    detail: str
    done: int | None
    total: int | None
    unit: Literal["bytes", "requests"]


class Quota(TypedDict):
    max_live: int | None
    max_parameters: int | None
    requests_per_minute: int | None
    max_dataset_bytes: int | None
    max_evaluations: int | None


class Reading(TypedDict):
    read_as: str
    duplicates: int
    first_turn_only: int
    bad_rows: int
    bad_lines: list[BadLine]


class Record(TypedDict):
    submission_id: str
    status: Literal["pending", "deployed", "inactive", "failed", "torndown"]
    stage: Literal[
        "queued",
        "inspecting",
        "uploading",
        "waiting",
        "deploying",
        "checking",
        "profiling",
        "scoring",
        "comparing",
        "serving",
        "stopping",
        "stopped",
    ]
    progress: Progress | None
    error: Failed | None
    alert: Problem | None
    pinned: bool
    aliases: list[str] | None
    evaluation_id: str | None
    deactivated_by: str | None
    deactivation_reason: str | None
    torn_down_by: str | None
    teardown_reason: str | None
    timestamp: str
    us_pacific_date: str
    developer_uid: str | None
    is_internal_developer: bool | None
    replay_of: str | None
    twin_of: str | None
    private: bool
    imported: bool
    model_repo: str | None
    revision: str | None
    commit: str | None
    base_repo: str | None
    base_revision: str | None
    base_commit: str | None
    source_digest: str | None
    model_name: str | None
    tags: dict[str, str] | None
    display_name: str | None
    language_model: str | None
    model_group: str | None
    submission_type: str
    ranking_group: str
    reward_model: str | None
    reward_repo: str | None
    reward_formatter: Formatter | str | None
    scorer: str | None
    replicas: int | None
    dedicated: bool | None
    hardware: str | None
    engine_image: str | None
    engine_args: list[str] | None
    formatter: Formatter | str | None
    prompt_format: Literal["formatter", "chat_template"] | None
    template_digest: str | None
    chat_template_kwargs: dict[str, Any] | None
    preset: str | None
    generation_params: GenerationParams | None
    best_of: int | None
    max_input_tokens: int | None
    max_output_tokens: int | None
    quantization_mode: str | None
    calibration: str | None
    adapter_mode: str | None
    served_as: ServedAs | None
    quantization: str | None
    calibrated_on: Calibration | None
    model_kind: str | None
    supports: list[Literal["reasoning", "tools", "response_format", "logprobs", "logit_bias", "completions"]] | None
    model_architecture: str | None
    model_num_parameters: int | None
    model_size: str | None
    artifact: ArtifactUse | None
    engine: str | None
    engine_id: str | None
    engine_state: Literal["starting", "awake", "asleep"] | None
    gpu_seconds: float | None
    engine_seconds: float | None
    ready_replicas: int | None
    gpu_counts: dict[str, int] | None
    cold_start: ColdStart | None
    stress: Checked | None
    latencies: list[LatencyLevel] | None
    throughput_3p7s: float | None
    throughput_at_least: float | None
    target_latency: float | None
    throughput_reason: str | None
    profile_reused: bool | None
    profile_had_company: bool | None
    family_friendly_score: float | None
    family_friendly_standard_error: float | None
    family_friendly_interval: list[float] | None
    family_friendly_classifier: str | None
    family_friendly_set: str | None
    family_friendly_replies: int | None
    family_friendly_reason: str | None
    perplexity: float | None
    perplexity_text: str | None
    perplexity_reason: str | None
    fidelity: Fidelity | None
    fidelity_reason: str | None
    num_battles: int | None
    num_wins: int | None
    num_ties: int | None
    win_ratio: float | None
    celo_rating: float | None
    celo_interval: list[float] | None
    celo_reason: str | None
    events: list[EventTime]
    logs: list[LogLine]


class RemovedAlias(TypedDict):
    name: str


class RemovedDataset(TypedDict):
    name: str
    cancelled: list[str]


class RemovedJudge(TypedDict):
    name: str


class Replayed(TypedDict):
    submission_id: str | None


class Reply(TypedDict):
    model_input: str
    model_output: str
    model_name: str
    submission_id: str
    reward_model: str
    degraded: str | None
    candidates: list[ScoredText]
    reasoning_content: str | None
    dropped_input_tokens: int
    output_limit_lowered: bool


class ReplyPair(TypedDict):
    row: int
    messages: list[dict[str, Any]]
    reference: str | None
    baseline: PairSide
    candidate: PairSide
    share: float | None
    verdict: PairVerdict | None


class Requirement(TypedDict):
    kind: Literal["better", "not-worse"]
    margin: float


class Retirement(TypedDict):
    submission_id: str
    reason: str
    spared_as: str | None


class RolledBack(TypedDict):
    name: str
    previous: str
    submission_id: str
    serving: bool


class Scaled(TypedDict):
    submission_id: str
    replicas: int


class ScoredText(TypedDict):
    text: str
    score: float


class ServedAs(TypedDict):
    mode: Literal["attach", "merge"]
    reason: str


class ShownDataset(TypedDict):
    name: str
    developer_uid: str
    digest: str
    rows: int
    references: int
    size: int
    created: str
    sample: list[ShownExample]


class ShownExample(TypedDict):
    row: int
    chat: dict[str, Any]
    reference: str | None


class SignInLink(TypedDict):
    path: str


class StoredReply(TypedDict):
    text: str
    tokens: int
    is_cut_off: bool
    dropped_input_tokens: int
    error: str | None


class SweepReport(TypedDict):
    chores: list[Chore]
    unknown: list[Chore]
    problems: list[str]


class TextChoice(TypedDict):
    index: int
    text: str
    finish_reason: str
    logprobs: TextLogprobs | None


class TextCompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: dict[str, int]
    dropped_input_tokens: int
    output_limit_lowered: bool


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None
    top_logprobs: list[TopLogprob]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class Verdict(TypedDict):
    accepted: bool
    error: Problem | None
    plan: PlanSummary | None
    manifest: list[dict[str, Any]] | None
    preview: Preview | None


class modelyard__domain__evaluations__evaluation__Result(TypedDict):
    winner: str | None
    conclusion: str
    models: dict[str, ModelResult]
    first_position_rate: float | None
    judgments: int
    notes: list[str]
