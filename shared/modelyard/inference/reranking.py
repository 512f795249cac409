"""Ranks a request's candidates: by its own scorer, else by the operator's default, else by log-probability."""

import asyncio
from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation, with_answer
from modelyard.domain.chat.formatter import PRESETS, Formatter
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.scorers import reward_of, scorer_error, scorer_named_by
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import ModelyardError, TransientError
from modelyard.inference.engine_client import Candidate
from modelyard.inference.engine_router import EngineRouter
from modelyard.inference.prompt import Prompt
from modelyard.inference.routing_cache import RoutingCache
from modelyard.settings import Settings

LOGPROB = "logprob"


class Ranking(NamedTuple):
    candidates: list[tuple[Candidate, float]]
    """With their scores, the best first."""
    reward_model: str
    degraded: str | None = None


def ranked(candidates: list[Candidate], scores: list[float]) -> list[tuple[Candidate, float]]:
    """An empty reply, however well it scores, comes last."""
    return sorted(zip(candidates, scores, strict=True), key=lambda one: (not one[0].text.strip(), -one[1]))


def by_logprob(candidates: list[Candidate], degraded: str | None = None) -> Ranking:
    return Ranking(ranked(candidates, [fmean(one.token_logprobs or [0.0]) for one in candidates]), LOGPROB, degraded)


async def scorer_prompt(
    prepare: Callable[[State, Chat | Conversation, GenerationParams, Formatter | None], Awaitable[Prompt]],
    scorer: State,
    chat: Chat | Conversation,
    reply: str,
    formatter: Formatter | None = None,
) -> Prompt:
    recipe = scorer.require(Uploaded).recipe
    # Only the chat model's input can be refused for its length.
    params = recipe.generation_params.model_copy(update={"overflow": "truncate"})
    if isinstance(chat, Conversation):
        chat = chat.for_scorer(takes_tools=bool(recipe.template_in_use and recipe.template_in_use.tool_format))
    return await prepare(scorer, with_answer(chat, reply), params, formatter)


class Reranker:
    def __init__(self, routing: RoutingCache, router: EngineRouter, settings: Settings) -> None:
        self._routing = routing
        self._router = router
        self._settings = settings

    async def rank(self, state: State, chat: Chat | Conversation, candidates: list[Candidate]) -> Ranking:
        own, faults = scorer_named_by(state), []
        for name in filter(
            None, dict.fromkeys((own, self._settings.default_reward_model)) if len(candidates) > 1 else ()
        ):
            scorer = await self._routing.state(name)
            try:
                # A reward_formatter is written for one scorer, so a fallback scorer does not use it.
                scores = await self._score(name, scorer, state if name == own or not own else None, chat, candidates)
            except ModelyardError as error:
                faults.append(f"The scorer {name} was not used. {error.message}")
            else:
                return Ranking(ranked(candidates, scores), scorer.submission_id, " ".join(faults) or None)
        return by_logprob(candidates, " ".join(faults) or None)

    async def _score(
        self, name: str, scorer: State, user: State | None, chat: Chat | Conversation, candidates: list[Candidate]
    ) -> list[float]:
        if objection := scorer_error(name, scorer):
            raise objection
        if scorer.status != "deployed":
            raise TransientError("not_serving", "The scorer has not been checked yet.")
        chosen = user.require(Submitted).reward_formatter if user else "auto"
        formatter = PRESETS.get(chosen) if isinstance(chosen, str) else chosen
        texts = list(dict.fromkeys(one.text.strip() for one in candidates))
        inputs = []
        for text in texts:
            inputs.append((await scorer_prompt(self._router.prepare, scorer, chat, text, formatter)).tokens)
            # Each input may take some milliseconds of the event loop.
            await asyncio.sleep(0)
        scores = await self._router.balancer.call(
            scorer.submission_id,
            chat.opening,
            self._settings.reward_timeout,
            lambda engine, seconds: engine.classify_all(inputs, timeout=seconds),
        )
        rewards = dict(zip(texts, map(reward_of, scores), strict=True))
        return [rewards[one.text.strip()] for one in candidates]
