"""The evaluation that a submission with `evaluate` has to pass before its alias moves."""

import hashlib
from datetime import UTC, datetime

from modelyard.broker.buckets.aliases import Alias
from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.evaluations.evaluation import Evaluation, JudgeRef
from modelyard.domain.submissions.events import ADMIN, Submitted, Uploaded
from modelyard.domain.submissions.gate import Gate
from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.state import State
from modelyard.errors import with_hint
from modelyard.workers.stage import Job, NotYet
from modelyard_reaper.buckets import Buckets


class Held(Exception):
    """The alias stays where it is. The text says why, in full sentences."""


def evaluation_id_for(state: State, alias: Alias) -> str:
    """The same however often the stage runs, and another after each move of the alias."""
    made_of = (state.submission_id, state.history[0].sequence, alias.submission_id, alias.history[-1].at)
    return f"eval-{hashlib.sha256(' '.join(map(str, made_of)).encode()).hexdigest()[:12]}"


def objection(evaluation: Evaluation) -> str | None:
    """Why an evaluation that has ended does not allow the move."""
    name, error = evaluation.evaluation_id, evaluation.error
    if evaluation.status != "done":
        fate = "failed" if evaluation.status == "failed" else "was cancelled"
        return f"The evaluation {name} {fate}. {with_hint(error.message, error.hint) if error else ''}".strip()
    if evaluation.requirement_met:
        return None
    requirement = evaluation.requirement
    wanted = "not worse" if requirement and requirement.kind == "not-worse" else "better"
    conclusion = evaluation.result.conclusion if evaluation.result else ""
    return f"The evaluation {name} did not show that it is {wanted} than {evaluation.baseline}. {conclusion}".strip()


class Gatekeeper:
    def __init__(self, events: EventLog, buckets: Buckets) -> None:
        self._events = events
        self._buckets = buckets

    async def passed_against(self, job: Job, gate: Gate) -> str:
        """The baseline that the submission has passed against. Raises NotYet while that is open, or else Held."""
        name = str(job.state.require(Submitted).alias)
        alias = await self._buckets.aliases.get(name)
        if alias is None:
            raise Held("It names no model, so there is nothing to evaluate this one against.")
        if alias.promoted >= job.state.history[0].sequence:
            raise Held(f"It has since gone to {alias.submission_id}.")
        try:
            evaluation = await self._evaluation(job, gate, alias)
            if evaluation.is_open:
                raise NotYet
            if reason := objection(evaluation):
                raise Held(reason)
        except Held:
            # A baseline that has just been replaced is torn down, which is no reason to give up.
            if await self._buckets.aliases.get(name) != alias:
                raise NotYet from None
            raise
        if evaluation.result:
            job.log.info(f"It passed the evaluation {evaluation.evaluation_id}. {evaluation.result.conclusion}")
        return evaluation.baseline

    async def cancel(self, submission_id: str) -> None:
        """Ends its evaluation if that is still open, because nothing waits for it any more."""
        overrides = await self._buckets.overrides.get(submission_id)
        if overrides and overrides.evaluation_id:
            await self._buckets.evaluations.cancel(overrides.evaluation_id)

    async def _evaluation(self, job: Job, gate: Gate, alias: Alias) -> Evaluation:
        evaluation_id, overrides = evaluation_id_for(job.state, alias), self._buckets.overrides
        evaluation = await self._buckets.evaluations.get(evaluation_id)
        if evaluation and (await overrides.get(job.submission_id) or Overrides()).evaluation_id == evaluation_id:
            return evaluation
        await self.cancel(job.submission_id)
        evaluation = await self._buckets.evaluations.create(evaluation or await self._new(job.state, gate, alias))
        job.log.info(f"Evaluating it against {alias.submission_id} on the dataset {gate.dataset}, as {evaluation_id}")
        await overrides.change(
            job.submission_id, lambda old: (old or Overrides()).model_copy(update={"evaluation_id": evaluation_id})
        )
        return evaluation

    async def _new(self, state: State, gate: Gate, alias: Alias) -> Evaluation:
        baseline = await self._events.state(alias.submission_id)
        if not baseline.live:
            raise Held(f"It names {baseline.submission_id}, which is {baseline.status} and so cannot be evaluated.")
        for model in (state, baseline):
            if model.require(Uploaded).kind != "chat":
                raise Held(f"{model.submission_id} is a scorer, which writes no replies to evaluate.")
        # Only an admin may set an alias, so the dataset and the evaluation are the admin's.
        if (dataset := await self._buckets.datasets.find(ADMIN, gate.dataset)) is None:
            raise Held(f"There is no dataset {gate.dataset[:128]!r} to evaluate on.")
        judge = state.require(Submitted).resolved_judge if gate.judge else JudgeRef(kind="likelihood")
        if judge is None:
            raise Held("Only a gateway can look up the judge, and this submission did not come through one.")
        return Evaluation(
            evaluation_id=evaluation_id_for(state, alias),
            developer_uid=ADMIN,
            created=datetime.now(UTC),
            dataset=dataset,
            models=[baseline.submission_id, state.submission_id],
            baseline=baseline.submission_id,
            judge=judge,
            criteria=gate.criteria or None,
            requirement=gate.requirement,
        )
