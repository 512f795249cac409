"""Chats with a deployed submission. The stress check and real traffic both use this path."""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import NamedTuple

import aiohttp

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.store import Store
from modelyard.broker.connection import Broker
from modelyard.domain.chat.messages import Chat, Reply, ScoredText
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.balancer import Balancer
from modelyard.inference.engine_client import Candidate, EngineClient
from modelyard.inference.engine_router import EngineRouter
from modelyard.inference.prompt import Prompt
from modelyard.inference.reranking import Ranking, Reranker
from modelyard.inference.routing_cache import RoutingCache
from modelyard.inference.waking import Waking
from modelyard.settings import Settings


class Answer(NamedTuple):
    prompt: Prompt
    ranking: Ranking


class ServedModels:
    def __init__(self, routing: RoutingCache, router: EngineRouter, reranker: Reranker) -> None:
        self.routing = routing
        self.engine = router.client
        self.vocabulary = router.vocabulary
        self.prepare = router.prepare
        self.has_tokenizer = router.has_tokenizer
        self.balancer = router.balancer
        self.waking = router.balancer.waking
        self._reranker = reranker

    async def reply(self, state: State, chat: Chat, timeout: float) -> Reply:
        prompt, ranking = await self.answer(state, chat, state.require(Uploaded).generation_params, timeout)
        candidates = [ScoredText(text=one.text.strip(), score=score) for one, score in ranking.candidates]
        return Reply(
            model_input=prompt.text,
            model_output=candidates[0].text,
            model_name=state.require(Submitted).model_name or state.submission_id,
            submission_id=state.submission_id,
            reward_model=ranking.reward_model,
            degraded=ranking.degraded,
            candidates=candidates,
        )

    async def answer(
        self, state: State, chat: Chat, params: GenerationParams, timeout: float, seed: int | None = None
    ) -> Answer:
        """One call for all candidates, and one for all their scores."""
        prompt = await self.prepare(state, chat, params)
        stops = prompt.stop_tokens

        def ask(engine: EngineClient, seconds: float) -> Awaitable[list[Candidate]]:
            return engine.complete(prompt.tokens, params, timeout=seconds, stop_token_ids=stops, seed=seed)

        candidates = await self.balancer.call(state.submission_id, chat.opening, timeout, ask)
        return Answer(prompt, await self._reranker.rank(state, chat, candidates))

    async def stream(
        self, state: State, chat: Chat, params: GenerationParams, timeout: float, seed: int | None = None
    ) -> AsyncGenerator[tuple[Prompt, Candidate]]:
        """A single candidate as it is written, without the spaces around it. Only the last part has a finish reason."""
        prompt = await self.prepare(state, chat, params)
        stops = prompt.stop_tokens

        def ask(engine: EngineClient, seconds: float) -> AsyncGenerator[Candidate]:
            return engine.stream(prompt.tokens, params, timeout=seconds, stop_token_ids=stops, seed=seed)

        held, has_begun = "", False
        async with aclosing(self.balancer.stream(state.submission_id, chat.opening, timeout, ask)) as parts:
            async for part in parts:
                text = held + part.text if has_begun else part.text.lstrip()
                sure = text.rstrip()
                held, has_begun = text[len(sure) :], has_begun or bool(sure)
                yield prompt, part._replace(text=sure)

    async def score(self, state: State, chat: Chat, timeout: float) -> list[float]:
        prompt = await self.prepare(state, chat)
        return await (await self.engine(state)).classify(prompt.tokens, timeout=timeout)


async def open_models(broker: Broker, store: Store, session: aiohttp.ClientSession, settings: Settings) -> ServedModels:
    routing = await RoutingCache.open(broker)
    router = EngineRouter(Balancer(routing, Waking(broker, routing), session), Cache.in_home(settings.home, store))
    return ServedModels(routing, router, Reranker(routing, router, settings))
