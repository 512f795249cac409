"""Turns a chat into a prompt by a model's recipe, and refuses or reports what does not fit."""

import asyncio
from functools import partial

from cachetools import LRUCache

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.recipe import Recipe
from modelyard.inference.prompt import Prompt, PromptBuilder, too_long
from modelyard.inference.templates import renderers
from modelyard.inference.templates.builder import TemplateBuilder
from modelyard.inference.templates.tokens import TemplateTokens
from modelyard.inference.templates.truncation import History
from modelyard.inference.vocabulary import Vocabulary

# Below these sizes, building a prompt is faster than handing it to a thread. Cutting a long text takes many tries.
_SMALL_CHAT = 16_000
_SHORT_TEXT = 2_000
_TEMPLATES = 64


class Prompter:
    def __init__(self) -> None:
        self._renderers = renderers.Renderers()
        self._tokens: LRUCache[tuple[Vocabulary, str, str | None], TemplateTokens] = LRUCache(_TEMPLATES)

    async def build(self, vocabulary: Vocabulary, recipe: Recipe, chat: Chat | Conversation) -> Prompt:
        if template := recipe.template_in_use:
            return await self._by_template(vocabulary, recipe, template, chat)
        return await self._by_formatter(vocabulary, recipe, chat)

    def close(self) -> None:
        """Ends the processes that render templates."""
        self._renderers.close()

    async def _by_formatter(self, vocabulary: Vocabulary, recipe: Recipe, chat: Chat | Conversation) -> Prompt:
        params = recipe.generation_params
        chat = chat.as_chat() if isinstance(chat, Conversation) else chat
        builder = PromptBuilder(
            vocabulary, recipe.formatter, params.input_limit, recipe.preamble, closed=recipe.kind == "scorer"
        )
        is_small = chat.size < _SMALL_CHAT and chat.longest_text < _SHORT_TEXT
        prompt = builder.build(chat) if is_small else await asyncio.to_thread(builder.build, chat)
        if prompt.dropped and params.overflow == "refuse":
            raise too_long(len(prompt.tokens) + prompt.dropped, params.input_limit)
        return prompt._replace(stop_tokens=sorted({*recipe.end_tokens, *builder.stop_tokens(params.stopping_words)}))

    async def _by_template(
        self, vocabulary: Vocabulary, recipe: Recipe, template: ChatTemplate, chat: Chat | Conversation
    ) -> Prompt:
        params, conversation = recipe.generation_params, Conversation.of(chat)
        if isinstance(chat, Chat):
            history = History(conversation.messages, len(conversation.messages) - len(chat.chat_history))
        else:
            history = History.of(conversation.messages)
        key = vocabulary, template.source, template.tool_source
        tokens = self._tokens.get(key) or self._tokens.setdefault(key, TemplateTokens(vocabulary, template))
        allowance = renderers.Allowance(renderers.SECONDS)
        # A scorer reads a finished conversation, with no turn opened for it.
        render = partial(self._renderers.render, template, generation_prompt=recipe.kind == "chat", allowance=allowance)
        builder = TemplateBuilder(vocabulary, tokens, render, conversation, params.input_limit)
        prompt = await builder.build(history, may_drop=params.overflow != "refuse")
        words = vocabulary.special_among(params.stopping_words)
        return prompt._replace(stop_tokens=sorted({*recipe.end_tokens, *words}))
