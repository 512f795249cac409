"""The models of an evaluation, each with the address of all that makes its replies."""

from typing import NamedTuple

from modelyard.domain.evaluations.addresses import address_of
from modelyard.domain.submissions.events import Deployed, Failed, Submitted, Uploaded
from modelyard.domain.submissions.scorers import scorer_error, scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.replies.sampler import distinct_candidates
from modelyard.inference.routing_cache import RoutingCache

# Raise it when the same recipe would give other replies or likelihoods, as after a change to the seeds.
_VERSION = 1


class Unusable(Exception):
    """A model can never answer again. The text is a sentence that says why."""

    def __init__(self, submission_id: str, why: str) -> None:
        super().__init__(why)
        self.submission_id = submission_id


class NotChecked(Exception):
    """A model may still become usable. The text is its id."""


class Entrant(NamedTuple):
    state: State
    params: GenerationParams
    scorer: State | None
    """The reward model that picks among its candidates."""
    address: str

    @property
    def name(self) -> str:
        return self.state.submission_id


def require_live(state: State) -> None:
    name = state.submission_id
    if failed := state.get(Failed):
        raise Unusable(name, f"{name} has failed ({failed.code}).")
    if not state.live:
        raise Unusable(name, f"{name} is {state.status}." if state.exists else f"{name} does not exist.")


def require_checked(state: State) -> None:
    require_live(state)
    if not state.takes_requests:
        raise NotChecked(state.submission_id)


async def entrant_of(routing: RoutingCache, name: str, default_reward_model: str | None) -> Entrant:
    state = await routing.state(name)
    require_checked(state)
    if state.require(Uploaded).kind != "chat":
        raise Unusable(name, f"{name} is a scorer, which writes no replies.")
    params = state.require(Uploaded).generation_params
    # Greedy candidates are all the same, so there is nothing for a reward model to choose.
    params = params.model_copy(update={"best_of": distinct_candidates(params)})
    scorer = None
    if params.best_of > 1 and (reward_model := scorer_named_by(state) or default_reward_model):
        scorer = await routing.state(reward_model)
        if scorer_error(reward_model, scorer):
            raise without_scorer(name, reward_model)
        require_checked(scorer)
    reward = scorer and (_recipe(scorer), scorer.require(Uploaded).generation_params.input_limit)
    reward_formatter = scorer and state.require(Submitted).reward_formatter
    return Entrant(state, params, scorer, address_of(_VERSION, _recipe(state), params, reward, reward_formatter))


def without_scorer(name: str, reward_model: str) -> Unusable:
    return Unusable(name, f"The reward model of {name}, {reward_model}, is not serving.")


def _recipe(state: State) -> tuple[object, ...]:
    """Its id is no part of it, so that a resubmission finds what was stored for the first submission."""
    uploaded = state.require(Uploaded)
    recipe, weights = uploaded.recipe, [artifact.address for artifact in uploaded.artifacts]
    formatter = None if recipe.template_in_use else (recipe.formatter, recipe.preamble)
    return weights, state.require(Deployed).engine, formatter, recipe.chat_template
