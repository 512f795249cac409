"""The profile stage: sends load to one engine at each concurrency that the search chooses."""

from contextlib import suppress
from functools import partial

from modelyard.domain.submissions.events import Deployed, Profiled, Uploaded
from modelyard.errors import ModelyardError
from modelyard.inference.engine_client import EngineError
from modelyard.inference.models import ServedModels
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_checker.engine_wait import live_engine, until_idle
from modelyard_checker.profiling.curve import Timings
from modelyard_checker.profiling.load import ClosedLoop
from modelyard_checker.profiling.requests import Requests
from modelyard_checker.profiling.result import describe, profile_of
from modelyard_checker.profiling.search import Budget, next_concurrency

# Fewer than the worker loop's attempts: crashing the engine that often would fail the submission.
_TRIES = 2
_QUIET = 1.5


def budget_for(deployed: Deployed, settings: Settings) -> Budget:
    seconds = settings.profile_seconds
    if seconds is None:
        seconds = 30 if deployed.runtime == "process" else 120
    concurrency = settings.profile_concurrency or (64 if deployed.engine == "builtin" else 256)
    return Budget(seconds, settings.profile_requests, concurrency)


def without_profile(error: ModelyardError) -> Profiled:
    return Profiled(reason=error.message)


class Profiler:
    def __init__(self, models: ServedModels, settings: Settings) -> None:
        self._models = models
        self._settings = settings

    async def give_way_to_chats(self, job: Job) -> None:
        """Whoever waited for `deployed` sends a first chat now. It and the profile would slow each other."""
        if seconds := budget_for(job.state.require(Deployed), self._settings).seconds:
            with suppress(EngineError):
                await until_idle(await self._models.engine(job.state), min(_QUIET, seconds / 20), seconds / 2)

    async def run(self, job: Job) -> Profiled:
        budget, target = budget_for(job.state.require(Deployed), self._settings), self._settings.target_latency
        if not budget.seconds:
            return Profiled(reason="The operator has turned profiling off.")
        requests = Requests(job.state.require(Uploaded), await self._models.vocabulary(job.state))

        def choose(timings: Timings, current: int, left: Budget) -> int | None:
            chosen = next_concurrency(timings, current, target, left)
            job.report("profiling", f"concurrency {chosen or current}")
            return chosen

        load, fault = ClosedLoop(budget), None
        for _ in range(_TRIES):
            engine = await live_engine(self._models, job.state, job, self._settings.start_timeout)
            job.report("profiling", f"concurrency {load.concurrency}")
            try:
                # The budget ends a request before its own timeout does.
                await load.run(partial(requests.send, engine, 2 * budget.seconds), choose)
            except EngineError as error:
                fault = f"A request failed with {load.concurrency} concurrent requests. {error.message}"
                job.log.warning(fault)
            else:
                fault = None
                break
        profile = profile_of(load.timings, target, budget, fault)
        job.log.info(describe(profile))
        return profile
