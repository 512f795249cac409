"""Deactivating the candidates that an evaluation found clearly outside the best few."""

from modelyard.broker.protection import Protector
from modelyard.broker.rpc.retire import Retirement
from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.domain.submissions.events import Deactivated, Submitted
from modelyard.domain.submissions.protection import Protections
from modelyard.domain.submissions.state import State
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.http.errors import Refusal


async def keep_best(caller: Caller, evaluation: Evaluation, top: int, is_dry: bool) -> list[Retirement]:
    """The worst first. Those that stay nonetheless have `spared_as`."""
    if evaluation.status != "done" or evaluation.result is None:
        message = f"{evaluation.evaluation_id} is {evaluation.status}, so it has no verdict."
        raise Refusal("no_verdict", message, "Use an evaluation that is done.")
    context = caller.context
    protector = Protector(context.broker, context.projection, context.settings)
    protections = await protector.protections()
    live = {state.submission_id: state for state in protections.submissions if state.live}
    under_way = [one for one in await context.buckets.evaluations.all() if one.is_open]
    plan = []
    for name, figures in reversed(evaluation.result.models.items()):
        # A better model that has ended since is not one of those that are kept.
        better = [other for other in figures.behind if other in live]
        if name not in live or len(better) < top:
            continue
        reason = f"It is clearly outside the best {top} of {evaluation.evaluation_id}."
        spared = _spared_as(caller, evaluation, live[name], protections, under_way)
        if not (spared or is_dry):
            spared = await protector.end(name, Deactivated(by=caller.key.name, reason=reason))
        plan.append(Retirement(submission_id=name, reason=reason, spared_as=next(iter(spared), None)))
    return plan


def _spared_as(
    caller: Caller, evaluation: Evaluation, state: State, protections: Protections, under_way: list[Evaluation]
) -> list[str]:
    """Each reason completes the sentence "It is ..."."""
    name, submitted, anchor = state.submission_id, state.get(Submitted), caller.context.settings.anchor_model
    # Also for an admin, who would otherwise end a developer's model by comparing with it.
    if submitted is None or submitted.developer_uid != caller.key.developer_uid:
        return ["another developer's"]
    is_settled = name in protections.overrides and protections.overrides[name].alias_settled
    reasons = {
        "the baseline": name == evaluation.baseline and not evaluation.baseline_is_candidate,
        "the arena's anchor": name == anchor,
        f"waiting for the alias {submitted.alias}": bool(submitted.alias) and not is_settled,
        "in an unfinished evaluation": any(name in (*one.models, one.judge.name) for one in under_way),
    }
    return protections.of(state) + [reason for reason, applies in reasons.items() if applies]
