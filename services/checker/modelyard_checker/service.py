"""The checker service: after `deployed`, it runs the stress check, the profile and the score, in that order."""

import time

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.aliases import Aliases
from modelyard.domain.submissions.events import Checked, Deactivated, Profiled, Scored
from modelyard.inference.models import open_models
from modelyard.workers.service import Service
from modelyard.workers.stage import Job, Stage
from modelyard_checker.evaluations import EvaluationsFirst
from modelyard_checker.fidelity import FidelityRequests
from modelyard_checker.neighbours import Neighbours
from modelyard_checker.profiling.stage import Profiler, without_profile
from modelyard_checker.rollback import earlier_result
from modelyard_checker.scoring.classifiers import Classifiers
from modelyard_checker.scoring.stage import Scoring
from modelyard_checker.stress import StressCheck

_SLOTS = 4
_TEMPORARY = "A twin, or a model of the selftest, is not measured."


async def setup(service: Service) -> None:
    broker, settings, store = service.broker, service.settings, service.open_store(write=False)
    models = await open_models(broker, store, await service.open_http(), settings)
    service.cleanups.callback(models.close)
    aliases = Aliases(broker.bucket(catalog.ALIASES), broker.events)
    scoring = Scoring(broker.events, models, Classifiers(aliases, store, models, settings), settings)
    profiler, stress = Profiler(models, settings), StressCheck(models, settings)
    neighbours, evaluations = Neighbours(broker, service.claims, settings), EvaluationsFirst(broker, settings)
    fidelity = FidelityRequests(broker, settings)
    service.every(1, models.waking.write_uses, when_ready=False)

    async def check(job: Job) -> Checked:
        await neighbours.take_turn(job)
        return await stress.run(job, only_adapter_is_new=await neighbours.have_checked_recipe(job))

    async def profile(job: Job) -> Profiled:
        if job.state.is_temporary:
            return Profiled(reason=_TEMPORARY)
        if earlier := await earlier_result(broker.events, job, Profiled) or await neighbours.profile_for(job):
            return earlier
        await evaluations.give_way(job)
        await neighbours.take_turn(job)
        if earlier := await neighbours.profile_for(job):
            return earlier
        await profiler.give_way_to_chats(job)
        started, measured = time.time(), await profiler.run(job)
        if not (measured.latencies and await neighbours.had_requests(job, started)):
            return measured
        job.log.warning("The engine answered other requests during the profile, so its figures may be too low")
        return measured.model_copy(update={"had_company": True})

    async def score(job: Job) -> Scored | Deactivated:
        if job.state.is_temporary:
            return Scored(reason=_TEMPORARY, perplexity_reason=_TEMPORARY)
        await fidelity.start(job.state)
        await evaluations.give_way(job)
        return await scoring.run(job)

    # On one machine the engines share the hardware, so two profiles at once would measure each other.
    profiles = 1 if settings.runtime == "process" else _SLOTS
    await service.add_stage(Stage("check", check, _SLOTS))
    await service.add_stage(Stage("profile", profile, profiles, instead=without_profile))
    await service.add_stage(Stage("score", score, _SLOTS, instead=scoring.without_score))
