"""Turns a chat into a prompt by a model's recipe, and refuses or reports what does not fit."""

import asyncio

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.recipe import Recipe
from modelyard.errors import SubmissionError
from modelyard.inference.prompt import Prompt, PromptBuilder
from modelyard.inference.vocabulary import Vocabulary

# Below these sizes, building a prompt is faster than handing it to a thread. Cutting a long text takes many tries.
_SMALL_CHAT = 16_000
_SHORT_TEXT = 2_000


class Prompter:
    async def build(self, vocabulary: Vocabulary, recipe: Recipe, chat: Chat | Conversation) -> Prompt:
        params = recipe.generation_params
        chat = chat.as_chat() if isinstance(chat, Conversation) else chat
        builder = PromptBuilder(
            vocabulary, recipe.formatter, params.input_limit, recipe.preamble, closed=recipe.kind == "scorer"
        )
        is_small = chat.size < _SMALL_CHAT and chat.longest_text < _SHORT_TEXT
        prompt = builder.build(chat) if is_small else await asyncio.to_thread(builder.build, chat)
        if prompt.dropped and params.overflow == "refuse":
            message = f"The prompt has {len(prompt.tokens) + prompt.dropped} tokens, and {params.input_limit} fit."
            raise SubmissionError("context_length_exceeded", message, "Send less, or ask for `overflow: truncate`.")
        return prompt._replace(stop_tokens=builder.stop_tokens(params.stopping_words))

    def close(self) -> None:
        """Ends the processes that render templates."""
