"""The part of an inspection that a calibrated scheme adds: its tokens, its address and its cost."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from modelyard.domain.evaluations.dataset import BUNDLED
from modelyard.domain.submissions.events import Calibration, Submitted
from modelyard_uploader.calibration.conversations import conversations_for
from modelyard_uploader.examiner import Examiner
from modelyard_uploader.findings import Contents, Description
from modelyard_uploader.planning import calibration as planning
from modelyard_uploader.planning.calibration import Demand
from modelyard_uploader.planning.plan import Plan
from modelyard_uploader.resources import Resources
from modelyard_uploader.stored_artifacts import TOKENIZER

# With fewer, a Hessian is far from full rank even for a small model.
_FEW_TOKENS = 8192


@dataclass(frozen=True)
class Prepared:
    summary: Calibration
    identity: str
    """Its part of the artifact's address."""
    rows: list[list[int]]
    demand: Demand
    notes: list[str]


async def prepare(
    resources: Resources, examiner: Examiner, submitted: Submitted, model: Description, contents: Contents, plan: Plan
) -> Prepared:
    assert plan.scheme is not None
    scheme, data = plan.scheme.name, await conversations_for(resources, submitted)
    length = min(planning.MAX_LENGTH, model.context_limit or planning.MAX_LENGTH)
    prompts = await examiner.prompts(contents.documents[TOKENIZER], plan.recipe, data.chats, length)
    rows = planning.rows_for(scheme, prompts.tokens, model.context_limit)
    summary = Calibration(
        dataset=submitted.calibration,
        digest=data.digest,
        conversations=len(prompts.tokens),
        tokens=sum(map(len, prompts.tokens)),
        seed=planning.SEED,
        libraries=_versions(planning.TUNINGS[scheme].libraries),
    )
    # With the owner in it, nobody can use another's artifact, or learn that another has the same dataset.
    identity = planning.identity_of(scheme, summary.libraries, f"{data.digest} {data.owner or ''}", plan.recipe)
    demand = await resources.in_thread(planning.demand_of, scheme, contents.shards, plan.size.weight_bytes, rows)
    return Prepared(summary, identity, rows, demand, _notes(summary, prompts.refused))


def _notes(summary: Calibration, refused: int) -> list[str]:
    notes = []
    if refused:
        notes.append(f"The calibration leaves out the conversations that cannot be made into a prompt ({refused}).")
    if summary.dataset and summary.tokens < _FEW_TOKENS:
        notes.append(f"{summary.tokens:,} tokens are few to calibrate on. The bundled conversations may do better.")
    if summary.dataset == BUNDLED:
        notes.append(
            f"Fidelity is measured on `{BUNDLED}` too, and will look better than it is. "
            "Omit `calibration` to use conversations that are kept apart from it."
        )
    return notes


@cache
def _versions(libraries: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {version(name)}" for name in libraries)
