"""Builds the prompt that a chat would get from a planned submission, with the code that serves chats."""

import hashlib

from cachetools import LRUCache

from modelyard.broker.rpc.inspect import Preview
from modelyard.domain.chat.conversation import Conversation
from modelyard.inference.prompter import Prompter
from modelyard.inference.vocabulary import Vocabulary
from modelyard_uploader.inspector import Inspection, Inspector
from modelyard_uploader.resources import Resources

# A form asks again after each edit, and parsing a tokenizer holds the GIL for up to a second.
_VOCABULARIES = 4


class Previews:
    def __init__(self, resources: Resources, inspector: Inspector) -> None:
        self._resources = resources
        self._inspector = inspector
        self._prompter = Prompter()
        self._vocabularies: LRUCache[bytes, Vocabulary] = LRUCache(_VOCABULARIES)

    async def build(self, found: Inspection, chat: Conversation) -> Preview:
        body = await self._inspector.tokenizer(found)
        digest = hashlib.sha256(body).digest()
        if (vocabulary := self._vocabularies.get(digest)) is None:
            vocabulary = self._vocabularies[digest] = await self._resources.in_thread(Vocabulary, body.decode())
        prompt = await self._prompter.build(vocabulary, found.plan.recipe, chat)
        return Preview(model_input=prompt.text, tokens=prompt.tokens, dropped_input_tokens=prompt.dropped)

    def close(self) -> None:
        self._prompter.close()
