"""Finds a deployed submission's engine, and turns a chat into tokens for it."""

import asyncio
import hashlib
from weakref import WeakValueDictionary

from cachetools import LRUCache

from modelyard.artifacts.cache import Cache
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import ArtifactRef, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.balancer import Balancer
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.prompt import Prompt
from modelyard.inference.prompter import Prompter
from modelyard.inference.vocabulary import Vocabulary

_TOKENIZER = "tokenizer.json"
_VOCABULARIES = 64


class EngineRouter:
    def __init__(self, balancer: Balancer, cache: Cache) -> None:
        self.balancer = balancer
        self._cache = cache
        self._prompter = Prompter()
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
        self,
        state: State,
        chat: Chat | Conversation,
        params: GenerationParams | None = None,
        formatter: Formatter | None = None,
    ) -> Prompt:
        """`params` and `formatter` take the place of the submission's own."""
        recipe = state.require(Uploaded).recipe
        if params:
            recipe = recipe._replace(generation_params=params)
        if formatter:
            recipe = recipe._replace(prompt_format="formatter", formatter=formatter, preamble=None)
        return await self._prompter.build(await self.vocabulary(state), recipe, chat)

    def close(self) -> None:
        self._prompter.close()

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
