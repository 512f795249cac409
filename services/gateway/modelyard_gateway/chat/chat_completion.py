"""Answers a request for OpenAI's chat completions."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.replies.sampler import distinct_candidates
from modelyard.inference.replies.spelling import Spelling
from modelyard.inference.vocabulary import Vocabulary
from modelyard_gateway.chat.openai_format import Completion
from modelyard_gateway.chat.openai_request import CompletionRequest
from modelyard_gateway.context import Context


class ChatJob:
    def __init__(self, context: Context, state: State, asked: CompletionRequest, vocabulary: Vocabulary) -> None:
        recipe = state.require(Uploaded).recipe
        self._models, self._asked = context.models, asked
        self._params = params = asked.params(recipe.generation_params)
        self._chat = state, asked.conversation_for(recipe), params, context.settings.chat_timeout, asked.options()
        self._completion = Completion(
            state.submission_id, asked, params, Spelling(vocabulary) if asked.logprobs else None
        )

    async def whole(self) -> dict[str, Any]:
        answer, build = await self._models.answer(*self._chat), self._completion.whole
        return await asyncio.to_thread(build, answer) if self._asked.logprobs else build(answer)

    async def chunks(self) -> AsyncGenerator[dict[str, Any]]:
        if self._asked.n == distinct_candidates(self._params) == 1:
            async with aclosing(self._models.stream(*self._chat)) as parts:
                async for prompt, part in parts:
                    yield self._completion.chunk(prompt, 0, part)
        else:
            # Which candidate wins is known only when all are written.
            answer, build = await self._models.answer(*self._chat), self._completion.ranked_chunks
            for chunk in await asyncio.to_thread(build, answer) if self._asked.logprobs else build(answer):
                yield chunk
        if self._asked.stream_options.include_usage:
            yield self._completion.usage_chunk()
