"""Finds a deployed submission's engine, and turns a chat into tokens for it."""

import asyncio
import hashlib
from weakref import WeakValueDictionary

from cachetools import LRUCache

from modelyard.artifacts.cache import Cache
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import ArtifactRef, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.balancer import Balancer
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.prompt import Prompt, PromptBuilder
from modelyard.inference.vocabulary import Vocabulary

_TOKENIZER = "tokenizer.json"
_VOCABULARIES = 64
# Below these sizes, building a prompt is faster than handing it to a thread. Cutting a long text takes many tries.
_SMALL_CHAT = 16_000
_SHORT_TEXT = 2_000


class EngineRouter:
    def __init__(self, balancer: Balancer, cache: Cache) -> None:
        self.balancer = balancer
        self._cache = cache
        self._vocabularies: LRUCache[str, Vocabulary] = LRUCache(_VOCABULARIES)
        self._by_digest: WeakValueDictionary[bytes, Vocabulary] = WeakValueDictionary()
        self._loading = asyncio.Lock()

    async def client(self, state: State) -> EngineClient:
        return await self.balancer.any_replica(state.submission_id)

    def has_tokenizer(self, state: State) -> bool:
        """Whether a chat with the model can do without the store."""
        ref = state.require(Uploaded).artifact
        return ref.address in self._vocabularies or self._cache.has(ref, _TOKENIZER)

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
        is_small = chat.size < _SMALL_CHAT and chat.longest_text < _SHORT_TEXT
        return builder, builder.build(chat) if is_small else await asyncio.to_thread(builder.build, chat)

    async def _load(self, ref: ArtifactRef) -> Vocabulary:
        # One at a time, or a burst of first requests would each parse the same tens of megabytes.
        async with self._loading:
            if ref.address not in self._vocabularies:
                self._vocabularies[ref.address] = await asyncio.to_thread(self._read, ref)
            return self._vocabularies[ref.address]

    def _read(self, ref: ArtifactRef) -> Vocabulary:
        """Fine-tunes of one base share their vocabulary, because parsing a tokenizer holds the GIL for up to 1 s."""
        body = self._cache.read(ref, _TOKENIZER)
        digest = hashlib.sha256(body).digest()
        vocabulary = self._by_digest[digest] = self._by_digest.get(digest) or Vocabulary(body.decode())
        return vocabulary
