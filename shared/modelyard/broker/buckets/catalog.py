"""Every key-value bucket, with the service that owns it. Any service may read one, but only those named may write.

The names are stored in NATS and in backups, so they never change.
"""

from typing import Any

from modelyard.broker.buckets import rows
from modelyard.broker.buckets.aliases import Alias
from modelyard.broker.buckets.artifacts import ArtifactEntry
from modelyard.broker.buckets.bucket import BucketSpec
from modelyard.broker.buckets.claims import Claim
from modelyard.broker.buckets.distributed_locks import Lock
from modelyard.broker.buckets.judges import StoredJudge
from modelyard.broker.buckets.keys import StoredKey
from modelyard.broker.buckets.ratings import PackedStandings
from modelyard.domain.engines.cost import Cost
from modelyard.domain.engines.engine import Engine
from modelyard.domain.engines.ledger import Ledger
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.evaluations.dataset import Dataset
from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.domain.evaluations.fidelity import Measurement
from modelyard.domain.submissions.overrides import Overrides

INSTALLATION = BucketSpec(
    "modelyard_installation",
    rows.Installation,
    None,
    "The installation's id, and where its store is",
    is_backed_up=True,
)
CLAIMS = BucketSpec("modelyard_claims", Claim, None, "Which worker runs each stage, and its attempts")
LOCKS = BucketSpec("modelyard_locks", Lock, None, "Short locks between processes")
WORKERS = BucketSpec("modelyard_workers", rows.Presence, None, "The running service processes", ttl=rows.PRESENCE_TTL)

ARTIFACTS = BucketSpec(
    "modelyard_artifacts", ArtifactEntry, "uploader", "Who uses each artifact", ("reaper",), is_backed_up=True
)

# The uploader lends a token to a `reward_repo`'s scorer, and the reaper deletes it at the end.
TOKENS = BucketSpec(
    "modelyard_tokens",
    rows.SubmissionToken,
    "gateway",
    "Hub tokens sent with submissions",
    ("uploader", "reaper"),
    is_backed_up=True,
)
KEYS = BucketSpec("modelyard_keys", StoredKey, "gateway", "Hashed API keys and their quotas", is_backed_up=True)
CREDENTIALS = BucketSpec("modelyard_credentials", rows.Credential, "gateway", "Stored Hub tokens", is_backed_up=True)
# The reaper writes to these two when it promotes a submission.
ALIASES = BucketSpec(
    "modelyard_aliases", Alias, "gateway", "What each alias names, and its history", ("reaper",), is_backed_up=True
)
OVERRIDES = BucketSpec(
    "modelyard_steering",
    Overrides,
    "gateway",
    "Pins, changed replica counts and delayed teardowns",
    ("reaper",),
    is_backed_up=True,
)
SESSIONS = BucketSpec("modelyard_sessions", rows.Session, "gateway", "Browser sessions", ttl=rows.SESSION_TIME)
OPEN_BATTLES = BucketSpec(
    "modelyard_open_battles", rows.OpenBattle, "gateway", "Battles that wait for a vote", ttl=rows.VOTING_TIME
)

LAST_USE = BucketSpec(
    "modelyard_last_use",
    rows.LastUse,
    "gateway",
    "When each submission last answered",
    ("checker", "evaluator", "reaper"),
)

HARDWARE = BucketSpec("modelyard_hardware", Hardware, "deployer", "The GPUs or the kinds of node")
# The reaper removes a submission from these when it is torn down, and closes its cost.
ENGINES = BucketSpec(
    "modelyard_engines",
    Engine,
    "deployer",
    "Each engine, its users, and whether it sleeps",
    ("reaper",),
    is_backed_up=True,
)
COSTS = BucketSpec("modelyard_costs", Cost, "deployer", "What each submission has cost", ("reaper",), is_backed_up=True)
ENGINE_COSTS = BucketSpec(
    "modelyard_engine_costs", Cost, "deployer", "What each engine has cost", ("reaper",), is_backed_up=True
)
# An uploader enters the memory that it quantizes in.
LEDGER = BucketSpec(
    "modelyard_ledger", Ledger, "deployer", "Reserved memory, and the queue for it", ("uploader", "reaper")
)
ENDPOINTS = BucketSpec("modelyard_endpoints", rows.Endpoints, "deployer", "The engines' addresses", ("reaper",))
CONDITIONS = BucketSpec("modelyard_conditions", rows.Condition, "deployer", "Ready replicas and alerts", ("reaper",))

STORAGE = BucketSpec("modelyard_storage", rows.Storage, "reaper", "The size of the artifacts at the last sweep")

DATASETS = BucketSpec("modelyard_datasets", Dataset, "gateway", "Each dataset's owner and digest", is_backed_up=True)
# The gateway creates and cancels evaluations, and the reaper creates those that a promotion requires.
EVALUATIONS = BucketSpec(
    "modelyard_evaluations",
    Evaluation,
    "evaluator",
    "Each evaluation, its progress and its result",
    ("gateway", "reaper"),
    is_backed_up=True,
)
# The gateway starts one on request, the checker for `fidelity: true`, and the reaper for a promotion.
FIDELITY = BucketSpec(
    "modelyard_fidelity",
    Measurement,
    "evaluator",
    "Each submission's fidelity, or how far its measurement is",
    ("gateway", "checker", "reaper"),
    is_backed_up=True,
)

# The evaluator counts its calls here.
JUDGES = BucketSpec(
    "modelyard_judges",
    StoredJudge,
    "gateway",
    "External judges, their keys and their calls",
    ("evaluator",),
    is_backed_up=True,
)

RATINGS = BucketSpec("modelyard_ratings", PackedStandings, "arena", "The standings", is_backed_up=True)

ALL: tuple[BucketSpec[Any], ...] = tuple(spec for spec in list(globals().values()) if isinstance(spec, BucketSpec))
