"""The `evaluate` stage: wait for the models, then observe in rounds until the race is decided."""

import asyncio
import importlib
from contextlib import suppress
from functools import partial

from modelyard.artifacts.evaluation_store import EvaluationStore
from modelyard.broker.connection import Broker, BrokerError
from modelyard.domain.evaluations.evaluation import Evaluation, EvaluationProgress
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard.inference.judging.judges import open_judge
from modelyard.inference.waking import in_evaluation
from modelyard.settings import Settings
from modelyard.workers.stage import NotYet
from modelyard_evaluator.blocks import Blocks
from modelyard_evaluator.buckets import Buckets
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.entrants import Entrant, NotChecked, Unusable, entrant_of, require_checked
from modelyard_evaluator.job import Finished, without_quotes
from modelyard_evaluator.progress import Progress
from modelyard_evaluator.rounds import Rounds
from modelyard_evaluator.summaries import write_summaries


class Evaluator:
    def __init__(
        self, broker: Broker, buckets: Buckets, store: EvaluationStore, engines: Engines, settings: Settings
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._store = store
        self._engines = engines
        self._settings = settings

    async def run(self, evaluation: Evaluation) -> Finished:
        if evaluation.judge.kind == "likelihood" and not evaluation.dataset.references:
            message = f"The dataset {evaluation.dataset.name} has no reference replies, so it needs a judge."
            hint = "Name a judge, or end each conversation with the assistant's reply."
            raise SubmissionError("no_references", message, hint)
        blocks, left_out = Blocks(self._store, self._buckets, evaluation.dataset), dict[str, str]()
        with without_quotes("evaluate", evaluation_id=evaluation.evaluation_id):
            async with blocks.opened():
                while True:
                    try:
                        with in_evaluation():
                            return await self._race(evaluation, blocks, left_out)
                    except Unusable as lost:
                        # The race starts again without it. All that the others have done is stored.
                        _leave_out(evaluation, lost, left_out)

    async def _race(self, evaluation: Evaluation, blocks: Blocks, left_out: dict[str, str]) -> Finished:
        update = partial(self._buckets.evaluations.update, evaluation.evaluation_id)
        progress = Progress(update, evaluation.progress, evaluation.dataset.rows)
        entrants, judge_state = await self._when_checked(evaluation, left_out, progress)
        judge = None
        if evaluation.judge.kind != "likelihood":
            # An external service keeps the usual limit. Only a request to an engine waits behind a batch.
            patient = self._settings.model_copy(update={"chat_timeout": self._engines.timeout})
            settings = patient if judge_state else self._settings
            judge = await open_judge(
                evaluation.judge, evaluation.criteria, self._engines.models, self._broker, settings
            )
        addresses = {name: entrant.address for name, entrant in entrants.items()}
        await progress.save(status="running", addresses=addresses, judge_address=judge and judge.address, result=None)

        # NumPy is imported only now, so that an evaluator with nothing to do starts quickly.
        await asyncio.to_thread(importlib.import_module, "modelyard_evaluator.results")
        from modelyard_evaluator.results import decision_of, result_of

        rounds = Rounds(evaluation, entrants, judge, judge_state, self._engines, blocks, progress)
        async with progress.reported():
            decision = await asyncio.to_thread(decision_of, evaluation, rounds.tallies)
            while True:
                await rounds.observe(dict.fromkeys(decision.racing, decision.take) or decision.taken)
                decision = await asyncio.to_thread(decision_of, evaluation, rounds.tallies)
                result = await asyncio.to_thread(result_of, evaluation, rounds.tallies, decision, left_out)
                if decision.stop:
                    addressed = {"addresses": addresses, "judge_address": judge and judge.address}
                    await write_summaries(
                        blocks, evaluation.model_copy(update=addressed), rounds.tallies, decision.taken
                    )
                    seen = EvaluationProgress(done=max(decision.taken.values()), total=evaluation.dataset.rows)
                    return Finished(result, decision.requirement_met, seen)
                with suppress(BrokerError):
                    await progress.save(result=result)

    async def _when_checked(
        self, evaluation: Evaluation, left_out: dict[str, str], progress: Progress
    ) -> tuple[dict[str, Entrant], State | None]:
        """The models, and a judge that is one of ours. While any is on its way, the job gives up its slot."""
        routing, judge = self._engines.models.routing, evaluation.judge
        entrants, judge_state, awaited = {}, None, []
        for name in (name for name in evaluation.models if name not in left_out):
            try:
                entrants[name] = await entrant_of(routing, name, self._settings.default_reward_model)
            except NotChecked as pending:
                awaited.append(str(pending))
        if judge.kind in ("scorer", "chat"):
            try:
                require_checked(judge_state := await routing.state(judge.name or ""))
            except NotChecked as pending:
                awaited.append(str(pending))
        if awaited:
            others = f", and for {len(set(awaited)) - 1} more" if len(set(awaited)) > 1 else ""
            progress.doing = f"Waiting for {awaited[0]} to be deployed and checked{others}."
            await progress.save()
            raise NotYet
        return entrants, judge_state


def _leave_out(evaluation: Evaluation, lost: Unusable, left_out: dict[str, str]) -> None:
    """One broken checkpoint does not keep the others from being compared."""
    name = lost.submission_id
    if name not in evaluation.models or (evaluation.judge.kind != "external" and name == evaluation.judge.name):
        raise SubmissionError(
            "judge_gone", f"The judge cannot be used. {lost}", "Resubmit it, or choose another judge."
        )
    left_out[name] = str(lost)
    if name == evaluation.baseline or len(left_out) == len(evaluation.models) - 1:
        lacking = "The baseline cannot answer" if name == evaluation.baseline else "No candidate can answer"
        hint = f"`modelyard status {name}` says more. Resubmit it, or evaluate without it."
        raise SubmissionError("model_unavailable", f"{lacking}. {lost}", hint)
