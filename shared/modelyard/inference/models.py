"""Chats with a deployed submission. The stress check and real traffic both use this path."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import aiohttp

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.store import Store
from modelyard.broker.connection import Broker
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat, Reply, ScoredText
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.balancer import Balancer
from modelyard.inference.engine_client import Candidate
from modelyard.inference.engine_router import EngineRouter
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.assembly import Written
from modelyard.inference.replies.continuation import with_room
from modelyard.inference.replies.options import Options
from modelyard.inference.replies.sampler import Sampler
from modelyard.inference.replies.writer import Writer
from modelyard.inference.reranking import Reranker
from modelyard.inference.routing_cache import RoutingCache
from modelyard.inference.waking import Waking
from modelyard.settings import Settings

_NO_OPTIONS = Options()


class Answer(NamedTuple):
    prompt: Prompt
    candidates: list[tuple[Written, float]]
    """With their scores, the best first."""
    reward_model: str
    degraded: str | None


class ServedModels:
    def __init__(self, routing: RoutingCache, router: EngineRouter, reranker: Reranker) -> None:
        self.routing = routing
        self.engine = router.client
        self.vocabulary = router.vocabulary
        self.prepare = router.prepare
        self.close = router.close
        self.has_tokenizer = router.has_tokenizer
        self.balancer = router.balancer
        self.waking = router.balancer.waking
        self._reranker = reranker

    async def reply(self, state: State, chat: Chat, timeout: float) -> Reply:
        params = state.require(Uploaded).generation_params
        answer = await self.answer(state, chat, params, timeout)
        best, room = answer.candidates[0][0], params.output_limit(len(answer.prompt.tokens))
        return Reply(
            model_input=answer.prompt.text,
            model_output=best.text,
            model_name=state.require(Submitted).model_name or state.submission_id,
            submission_id=state.submission_id,
            reward_model=answer.reward_model,
            degraded=answer.degraded,
            candidates=[ScoredText(text=one.text, score=score) for one, score in answer.candidates],
            reasoning_content=best.reasoning or None,
            dropped_input_tokens=answer.prompt.dropped,
            output_limit_lowered=best.finish_reason == "length" and room < params.max_output_tokens,
        )

    async def answer(
        self,
        state: State,
        chat: Chat | Conversation,
        params: GenerationParams,
        timeout: float,
        options: Options = _NO_OPTIONS,
    ) -> Answer:
        """The scorer sees no reasoning, and scores all candidates in one call."""
        prompt = await self.prepare(state, chat, params)
        written = await (await self._writer(state, chat, prompt, params, timeout, options)).candidates()
        shown = [Candidate(as_scored(one), one.token_logprobs, one.finish_reason) for one in written]
        ranking = await self._reranker.rank(state, chat, shown)
        origins = dict(zip(map(id, shown), written, strict=True))
        candidates = [(origins[id(one)], score) for one, score in ranking.candidates]
        if options.json_schema is not None or options.must_call:
            # JSON that was cut off is of no use, however well it scores.
            candidates.sort(key=lambda one: one[0].finish_reason == "length")
        return Answer(prompt, candidates, ranking.reward_model, ranking.degraded)

    async def stream(
        self, state: State, chat: Chat | Conversation, params: GenerationParams, timeout: float, options: Options
    ) -> AsyncGenerator[tuple[Prompt, Written]]:
        """A single candidate as it is written."""
        prompt = await self.prepare(state, chat, params)
        writer = await self._writer(state, chat, prompt, params, timeout, options)
        async with aclosing(writer.stream(options.seed)) as parts:
            async for part in parts:
                yield prompt, part

    async def score(self, state: State, chat: Chat, timeout: float) -> list[float]:
        prompt = await self.prepare(state, chat)
        return await (await self.engine(state)).classify(prompt.tokens, timeout=timeout)

    async def _writer(
        self,
        state: State,
        chat: Chat | Conversation,
        prompt: Prompt,
        params: GenerationParams,
        timeout: float,
        options: Options,
    ) -> Writer:
        sampler = Sampler(self.balancer, state.submission_id, chat.opening, timeout, prompt.stop_tokens)
        template, tools = state.require(Uploaded).chat_template, chat.tools if isinstance(chat, Conversation) else ()
        return Writer(
            sampler, await self.vocabulary(state), template, prompt, with_room(params, prompt), tools, options
        )


def as_scored(written: Written) -> str:
    """Calls count as text, or a candidate that only calls a tool would lose as an empty one."""
    if not written.calls:
        return written.text
    calls = [f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in written.calls]
    return "\n".join([written.text, *calls]).strip()


async def open_models(broker: Broker, store: Store, session: aiohttp.ClientSession, settings: Settings) -> ServedModels:
    routing = await RoutingCache.open(broker)
    router = EngineRouter(Balancer(routing, Waking(broker, routing), session), Cache.in_home(settings.home, store))
    return ServedModels(routing, router, Reranker(routing, router, settings))
