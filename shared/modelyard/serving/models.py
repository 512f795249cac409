"""A deployed submission as something to talk to. The stress check and real traffic both come through here."""

import asyncio
import random
from functools import lru_cache
from statistics import fmean

import aiohttp

from modelyard.artifacts.store import Store
from modelyard.broker.connection import Broker
from modelyard.domain.chat import Chat, Reply
from modelyard.domain.events import ArtifactRef, Submitted, Uploaded
from modelyard.domain.state import State
from modelyard.serving.engine_client import Candidate, EngineClient, EngineError
from modelyard.serving.prompt import Prompt, PromptBuilder
from modelyard.serving.vocabulary import Vocabulary

_TOKENIZER = "tokenizer.json"


def best(candidates: list[Candidate]) -> Candidate:
    """By mean log-probability. An empty reply, however likely, wins only if all are empty."""
    return max(candidates, key=lambda one: (bool(one.text.strip()), fmean(one.token_logprobs or [0.0])))


class ServedModels:
    def __init__(self, broker: Broker, store: Store, session: aiohttp.ClientSession) -> None:
        self._broker = broker
        self._store = store
        self._session = session
        self._vocabulary = lru_cache(maxsize=64)(self._load_vocabulary)

    async def reply(self, state: State, chat: Chat, timeout: float) -> Reply:
        params = state.require(Uploaded).generation_params
        builder, prompt = await self.prepare(state, chat)
        engine = await self.engine(state)
        stop_tokens = builder.stop_tokens(params.stopping_words)
        candidates = await engine.complete(prompt.tokens, params, timeout=timeout, stop_token_ids=stop_tokens)
        name = state.require(Submitted).model_name or state.submission_id
        return Reply(model_input=prompt.text, model_output=best(candidates).text.strip(), model_name=name)

    async def score(self, state: State, chat: Chat, timeout: float) -> list[float]:
        _, prompt = await self.prepare(state, chat)
        return await (await self.engine(state)).classify(prompt.tokens, timeout=timeout)

    async def engine(self, state: State) -> EngineClient:
        endpoints = await self._broker.endpoints.get(state.submission_id)
        if endpoints is None or not endpoints.urls:
            raise EngineError("engine_unreachable", "The model's engine is being started again.", "Try again shortly.")
        return EngineClient(self._session, random.choice(endpoints.urls), state.submission_id)

    async def vocabulary(self, state: State) -> Vocabulary:
        return await asyncio.to_thread(self._vocabulary, state.require(Uploaded).artifact)

    async def prepare(self, state: State, chat: Chat) -> tuple[PromptBuilder, Prompt]:
        uploaded = state.require(Uploaded)

        def prepare() -> tuple[PromptBuilder, Prompt]:
            builder = PromptBuilder(
                self._vocabulary(uploaded.artifact),
                uploaded.formatter,
                uploaded.generation_params.max_input_tokens,
                uploaded.preamble,
                closed=uploaded.kind == "scorer",
            )
            return builder, builder.build(chat)

        return await asyncio.to_thread(prepare)

    def _load_vocabulary(self, ref: ArtifactRef) -> Vocabulary:
        body = self._store.get(ref, _TOKENIZER)
        if body is None:
            raise self._store.missing(ref, _TOKENIZER)
        return Vocabulary(body.decode())
