"""Which models are in production: they never fail for crashing, and nothing frees their memory automatically."""

from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.protection import Protections
from modelyard.domain.submissions.scorers import scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard.settings import Settings
from modelyard_deployer.buckets import Buckets


async def is_protected(buckets: Buckets, state: State, overrides: Overrides) -> bool:
    return bool(Protections({state.submission_id: overrides}, await buckets.aliases.targets()).of(state))


async def protected_models(buckets: Buckets, settings: Settings) -> set[str]:
    """The live models that are pinned or aliased, and the scorers that they or the settings name."""
    pinned = [name for name, overrides in (await buckets.overrides.items()).items() if overrides.pinned]
    models = [await buckets.aliases.state(name) for name in {*pinned, *(await buckets.aliases.targets()).values()}]
    scorers = {*settings.operators_scorers, *filter(None, (scorer_named_by(one) for one in models if one.live))}
    models += [await buckets.aliases.state(name) for name in scorers]
    return {state.submission_id for state in models if state.live}
