"""Opens the judge of an evaluation, and gives it the address under which its verdicts are stored."""

from functools import partial

from modelyard.broker.buckets import catalog
from modelyard.broker.connection import Broker
from modelyard.domain.evaluations.addresses import address_of
from modelyard.domain.evaluations.evaluation import JudgeRef
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import OutageError, SubmissionError
from modelyard.inference.judging import question
from modelyard.inference.judging.chat_judge import ChatJudge
from modelyard.inference.judging.deployed import ask_deployed, judging_params
from modelyard.inference.judging.external import ExternalService, judge_gone
from modelyard.inference.judging.scorer import ScorerJudge
from modelyard.inference.models import ServedModels
from modelyard.settings import Settings

Judge = ScorerJudge | ChatJudge


async def open_judge(
    ref: JudgeRef, criteria: str | None, models: ServedModels, broker: Broker, settings: Settings
) -> Judge:
    """For any kind but `likelihood`. A judge needs no closing, and takes any number of calls at once."""
    name, criteria = ref.name or "", (criteria or "").strip() or None
    asked = question.VERSION, criteria
    if ref.kind == "external":
        judge = await broker.bucket(catalog.JUDGES).get(name)
        if judge is None or (ref.url or judge.url, ref.model or judge.model) != (judge.url, judge.model):
            raise judge_gone(name)
        service = ExternalService(name, judge, broker, models.balancer.session, settings)
        return ChatJudge(address_of(judge.url, judge.model, asked), criteria, service.ask)
    state = _serving(await models.routing.state(name))
    uploaded = state.require(Uploaded)
    recipe, weights = uploaded.recipe, [artifact.address for artifact in uploaded.artifacts]
    prompt_format = recipe.template_in_use or (recipe.formatter, recipe.preamble)
    if recipe.kind == "scorer":
        limit = recipe.generation_params.model_copy(update={"overflow": "truncate"}).input_limit
        return ScorerJudge(address_of(weights, prompt_format, limit), models, state, settings.chat_timeout)
    # With a formatter, the model's own template still says how its reasoning is marked.
    marks = recipe.chat_template and recipe.chat_template.reasoning_format
    address = address_of(weights, prompt_format, marks, judging_params(recipe), asked)
    return ChatJudge(address, criteria, partial(ask_deployed, models, state, settings.chat_timeout))


def _serving(state: State) -> State:
    if not state.live:
        message = f"The judge {state.submission_id} is {state.status if state.exists else 'unknown'}."
        raise SubmissionError("judge_gone", message, "Resubmit it, or choose another judge.")
    if not state.takes_requests:
        raise OutageError("judge_unavailable", f"The judge {state.submission_id} is not deployed yet.")
    return state
