"""Finding the evaluations that a caller may see: their own, or for an admin all."""

from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.errors import with_hint
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal


async def own_evaluation(caller: Caller, evaluation_id: str) -> Evaluation:
    """Another's evaluation looks like one that does not exist."""
    found = await caller.context.buckets.evaluations.get(evaluation_id)
    if found is None or not _owns(caller, found):
        raise Refusal("not_found", f"There is no evaluation {evaluation_id[:80]!r}.", "See `modelyard evaluations`.")
    return (await _with_obstacle(caller.context, [found]))[0]


async def own_evaluations(caller: Caller) -> list[Evaluation]:
    """The newest first."""
    found = [one for one in await caller.context.buckets.evaluations.all() if _owns(caller, one)]
    return await _with_obstacle(caller.context, found)


def _owns(caller: Caller, evaluation: Evaluation) -> bool:
    key = caller.key
    return key.role == "admin" or (key.role == "developer" and evaluation.developer_uid == key.developer_uid)


async def _with_obstacle(context: Context, evaluations: list[Evaluation]) -> list[Evaluation]:
    """If no evaluator can work, the open ones say so in place of their last progress."""
    if not any(one.is_open for one in evaluations):
        return evaluations
    problems = [one.problem for one in (await context.buckets.workers.items()).values() if one.service == "evaluator"]
    if not problems:
        detail = "No evaluator is running. Start one with `modelyard serve evaluator`."
    elif all(problems) and (problem := problems[0]):
        detail = f"The evaluator takes no work. {with_hint(problem.message, problem.hint)}"
    else:
        return evaluations
    return [
        one.model_copy(update={"progress": one.progress.model_copy(update={"detail": detail})}) if one.is_open else one
        for one in evaluations
    ]
