"""Finds a deployed submission's engine, and turns a chat into tokens for it."""

import asyncio
import random

import aiohttp
from cachetools import LRUCache

from modelyard.artifacts.store import Store
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import ArtifactRef, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.prompt import Prompt, PromptBuilder
from modelyard.inference.routing_cache import RoutingCache
from modelyard.inference.vocabulary import Vocabulary

_TOKENIZER = "tokenizer.json"
_VOCABULARIES = 64
# Below this size, building a prompt is faster than handing it to a thread, unless none of it is cached.
_SMALL_CHAT = 32_000


class EngineRouter:
    def __init__(self, routing: RoutingCache, store: Store, session: aiohttp.ClientSession) -> None:
        self._routing = routing
        self._store = store
        self._session = session
        self._vocabularies: LRUCache[str, Vocabulary] = LRUCache(_VOCABULARIES)
        self._loading = asyncio.Lock()

    async def client(self, state: State) -> EngineClient:
        urls = await self._routing.urls(state.submission_id)
        if not urls:
            raise EngineError("engine_unreachable", "The model's engine is restarting.", "Try again shortly.")
        return EngineClient(self._session, random.choice(urls), state.submission_id)

    async def vocabulary(self, state: State) -> Vocabulary:
        ref = state.require(Uploaded).artifact
        # The shield lets the load finish and be cached, even if the client disconnects.
        return self._vocabularies.get(ref.address) or await asyncio.shield(self._load(ref))

    async def prepare(
        self, state: State, chat: Chat, formatter: Formatter | None = None
    ) -> tuple[PromptBuilder, Prompt]:
        uploaded = state.require(Uploaded)
        builder = PromptBuilder(
            await self.vocabulary(state),
            formatter or uploaded.formatter,
            uploaded.generation_params.max_input_tokens,
            None if formatter else uploaded.preamble,
            closed=uploaded.kind == "scorer",
        )
        return builder, builder.build(chat) if chat.size < _SMALL_CHAT else await asyncio.to_thread(builder.build, chat)

    async def _load(self, ref: ArtifactRef) -> Vocabulary:
        # One at a time, or a burst of first requests would each parse the same tens of megabytes.
        async with self._loading:
            if ref.address not in self._vocabularies:
                self._vocabularies[ref.address] = await asyncio.to_thread(self._read, ref)
            return self._vocabularies[ref.address]

    def _read(self, ref: ArtifactRef) -> Vocabulary:
        body = self._store.get(ref, _TOKENIZER)
        if body is None:
            raise self._store.missing(ref, _TOKENIZER)
        return Vocabulary(body.decode())
