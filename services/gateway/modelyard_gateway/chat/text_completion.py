"""Answers a request for OpenAI's text completions: each prompt of the batch is continued as it is."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.inference.engine_client import Candidate
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.continuation import Continuation, continued, raw_prompt, with_room
from modelyard.inference.replies.sampler import Sampler, all_of, distinct_candidates
from modelyard.inference.replies.spelling import Spelling
from modelyard.inference.vocabulary import Vocabulary
from modelyard_gateway.chat.openai_format import Envelope
from modelyard_gateway.chat.text_format import TextRequest, echoed, text_choice
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal

MAX_LOGPROBS = 2**20
"""In one answer, which is held in memory."""
# A batch takes one place among the gateway's chats, so it must not be able to fill an engine's queue.
_PROMPTS_AT_ONCE = 8
_KIND = "text_completion"
_NOTHING = Candidate("", [], "length")


class TextJob:
    def __init__(self, context: Context, state: State, asked: TextRequest, vocabulary: Vocabulary) -> None:
        self._context, self._state, self._asked, self._vocabulary = context, state, asked, vocabulary
        self._params = asked.params(state.require(Uploaded).generation_params)
        self._envelope = Envelope("cmpl", state.submission_id, self._params, asked.max_tokens)
        self._spelling = None if asked.logprobs is None else Spelling(vocabulary)
        self._turns = asyncio.Semaphore(_PROMPTS_AT_ONCE)

    async def whole(self) -> dict[str, Any]:
        return self._envelope.around(_KIND, await self._choices(await self._prompts()), with_usage=True)

    async def chunks(self) -> AsyncGenerator[dict[str, Any]]:
        asked, prompts = self._asked, await self._prompts()
        if len(prompts) == asked.n == distinct_candidates(self._params) == 1 and not asked.echo:
            prompt, offset = prompts[0], len(prompts[0].text)
            params = with_room(self._params, prompt)
            async with aclosing(
                self._sampler(prompt).stream(prompt.tokens, params, asked.decoding(), asked.seed)
            ) as parts:
                async for part in parts:
                    yield self._envelope.around(_KIND, [self._choice(0, part, offset)])
                    offset += len(part.text)
        else:
            for choice in await self._choices(prompts):
                yield self._envelope.around(_KIND, [choice])
        if asked.stream_options.include_usage:
            yield self._envelope.around(_KIND, [], with_usage=True)

    async def _prompts(self) -> list[Prompt]:
        """All are checked before any is sent."""
        asked, params = self._asked, self._params
        prompts = await asyncio.to_thread(lambda: [raw_prompt(self._vocabulary, one, params) for one in asked.prompts])
        for prompt in prompts:
            self._envelope.count(prompt)
        if asked.logprobs is not None:
            lengths = [len(prompt.tokens) for prompt in prompts]
            written = 0 if asked.max_tokens == 0 else sum(map(params.output_limit, lengths))
            count = (sum(lengths) * asked.echo + written) * params.best_of * (asked.logprobs + 1)
            if count > MAX_LOGPROBS:
                message = f"The answer could have {count:,} log-probabilities; the limit is {MAX_LOGPROBS:,}."
                raise Refusal("invalid_request", message, "Send fewer prompts, or lower logprobs or max_tokens.")
        return prompts

    async def _choices(self, prompts: list[Prompt]) -> list[dict[str, Any]]:
        continuations = await all_of(map(self._continue, prompts))

        def formatted() -> list[dict[str, Any]]:
            choices: list[dict[str, Any]] = []
            for continuation in continuations:
                for candidate in continuation.candidates:
                    choice = self._choice(len(choices), candidate, len(continuation.prompt.text))
                    choices.append(echoed(choice, continuation, self._spelling) if self._asked.echo else choice)
            return choices

        return await asyncio.to_thread(formatted) if self._spelling else formatted()

    async def _continue(self, prompt: Prompt) -> Continuation:
        asked, sampler = self._asked, self._sampler(prompt)
        async with self._turns:
            found = Continuation(prompt, [_NOTHING] * asked.n)
            if asked.echo and asked.logprobs is not None and len(prompt.tokens) > 1:
                found = found._replace(reading=await sampler.read(prompt.tokens, asked.logprobs))
            if asked.max_tokens != 0:
                candidates = await continued(sampler, prompt, self._params, asked.decoding(), asked.seed, asked.n)
                found = found._replace(candidates=candidates)
            return found

    def _choice(self, index: int, part: Candidate, offset: int) -> dict[str, Any]:
        self._envelope.written += len(part.token_logprobs)
        return text_choice(index, part, offset, self._spelling)

    def _sampler(self, prompt: Prompt) -> Sampler:
        words = self._vocabulary.special_among(self._params.stopping_words)
        stops = sorted({*words, *self._state.require(Uploaded).recipe.end_tokens})
        balancer, timeout = self._context.models.balancer, self._context.settings.chat_timeout
        return Sampler(balancer, self._state.submission_id, prompt.text[:1000], timeout, stops)
