"""Finding the evaluations that a caller may see: their own, or for an admin all."""

import asyncio

from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.errors import with_hint
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal


async def own_evaluation(caller: Caller, evaluation_id: str) -> Evaluation:
    """Another's evaluation looks like one that does not exist."""
    found = await caller.context.buckets.evaluations.get(evaluation_id)
    if found is None or not _owns(caller, found):
        hint = "Look for it on the Evaluations page, or with `modelyard evaluations`."
        raise Refusal("not_found", f"There is no evaluation {evaluation_id[:80]!r}.", hint)
    return (await _as_shown(caller.context, [found]))[0]


async def own_evaluations(caller: Caller) -> list[Evaluation]:
    """The newest first."""
    found = [one for one in await caller.context.buckets.evaluations.all() if _owns(caller, one)]
    return await _as_shown(caller.context, found)


def _owns(caller: Caller, evaluation: Evaluation) -> bool:
    key = caller.key
    return key.role == "admin" or (key.role == "developer" and evaluation.developer_uid == key.developer_uid)


async def evaluator_obstacle(context: Context) -> str | None:
    """Why no evaluator can work."""
    problems = [one.problem for one in (await context.buckets.workers.items()).values() if one.service == "evaluator"]
    if not problems:
        return "No evaluator is running. Start one with `modelyard serve evaluator`."
    if all(problems) and (problem := problems[0]):
        return f"The evaluator takes no work. {with_hint(problem.message, problem.hint)}"
    return None


async def _as_shown(context: Context, evaluations: list[Evaluation]) -> list[Evaluation]:
    """With the present `kl_mean` of each model."""
    names = {name for one in evaluations if one.result for name in one.result.models}
    measurements = context.buckets.measurements
    # One evaluation has few models. A long list of them may name more models than were ever measured.
    rows = await asyncio.gather(*map(measurements.get, names)) if len(evaluations) < 2 else await measurements.all()
    figures = {row.submission_id: row.fidelity.kl_mean for row in rows if row and row.fidelity}

    def shown(evaluation: Evaluation) -> Evaluation:
        if (result := evaluation.result) is None:
            return evaluation
        models = {name: one.model_copy(update={"kl_mean": figures.get(name)}) for name, one in result.models.items()}
        return evaluation.model_copy(update={"result": result.model_copy(update={"models": models})})

    return await _with_obstacle(context, list(map(shown, evaluations)))


async def _with_obstacle(context: Context, evaluations: list[Evaluation]) -> list[Evaluation]:
    """If no evaluator can work, the open ones say so in place of their last progress."""
    if not (any(one.is_open for one in evaluations) and (detail := await evaluator_obstacle(context))):
        return evaluations
    return [
        one.model_copy(update={"progress": one.progress.model_copy(update={"detail": detail})}) if one.is_open else one
        for one in evaluations
    ]
