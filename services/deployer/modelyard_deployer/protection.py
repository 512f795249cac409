"""Which models are in production: they never fail for crashing, and nothing frees their memory automatically."""

from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.protection import Protections
from modelyard.domain.submissions.scorers import scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard.settings import Settings
from modelyard_deployer.buckets import Buckets


async def is_protected(buckets: Buckets, state: State, overrides: Overrides) -> bool:
    return bool(Protections({state.submission_id: overrides}, await buckets.aliases.targets()).of(state))


async def guarded_models(buckets: Buckets) -> dict[str, list[str]]:
    """The submissions that are pinned, aliased or kept for a rollback, each with its aliases."""
    overrides, aliases = await buckets.overrides.items(), await buckets.aliases.targets()
    protections = Protections(overrides, aliases)
    states = [await buckets.aliases.state(name) for name in {*aliases.values(), *filter(protections.holds, overrides)}]
    return {state.submission_id: protections.aliases_of(state.submission_id) for state in states if state.live}


async def protected_engines(buckets: Buckets, settings: Settings) -> set[str]:
    """The engines of guarded models, and of the scorers that they or the settings name."""
    names = set(await guarded_models(buckets))
    scorers = {*settings.operators_scorers, *[scorer_named_by(await buckets.aliases.state(name)) for name in names]}
    names |= {state.submission_id for name in scorers if name and (state := await buckets.aliases.state(name)).live}
    rows = {name: await buckets.endpoints.get(name) for name in names}
    return {(row and row.engine_id) or name for name, row in rows.items()}
