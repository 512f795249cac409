"""Serves /v1/completions for a chat model."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import Any

from modelyard_engine.adapters.config import AdapterError
from modelyard_engine.adapters.files import Adapter
from modelyard_engine.api import CompletionRequest, RequestError
from modelyard_engine.generation.grammars import Grammars
from modelyard_engine.generation.replies import Reply
from modelyard_engine.generation.scheduler import Scheduler
from modelyard_engine.prompts import Prompts

# JSON has no -inf; vLLM writes this.
_IMPOSSIBLE = -9999.0
MAX_ADAPTERS = 512
"""Each keeps a file open, and a process may often have only 1,024."""


class Generator:
    def __init__(self, prompts: Prompts, scheduler: Scheduler, end_tokens: frozenset[int]) -> None:
        self.prompts = prompts
        self._scheduler = scheduler
        self._end_tokens = end_tokens
        self._grammars = Grammars(prompts, end_tokens)
        self.adapters: dict[str, Adapter] = {}
        added = prompts.tokenizer.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.special}

    def tokens_written(self) -> int:
        return self._scheduler.tokens_written

    async def load_adapter(self, name: str, folder: Path) -> None:
        self._check_room_for(name)
        try:
            adapter = await asyncio.wrap_future(self._scheduler.open_adapter(folder))
        except (AdapterError, OSError) as error:
            raise RequestError(f"The adapter `{name}` cannot be loaded: {error}.") from None
        # Another request may have taken the name meanwhile.
        self._check_room_for(name)
        self.adapters[name] = adapter

    def unload_adapter(self, name: str) -> None:
        if name not in self.adapters:
            raise RequestError(f"The adapter `{name}` cannot be found.", 404)
        self._scheduler.close_adapter(self.adapters.pop(name))

    def _check_room_for(self, name: str) -> None:
        if name in self.adapters:
            raise RequestError(f"The adapter `{name}` has already been loaded.")
        if len(self.adapters) >= MAX_ADAPTERS:
            raise RequestError(f"The engine already has {MAX_ADAPTERS} adapters; unload one first.")

    async def complete(self, request: CompletionRequest, adapter: Adapter | None) -> dict[str, Any]:
        request, prompt, replies = await self._prepare(request, adapter)
        jobs = self._scheduler.submit(request, prompt, replies, adapter)
        try:
            for job in jobs:
                await asyncio.wrap_future(job.done)
        finally:
            for job in jobs:
                job.done.cancel()
        written = sum(len(reply.tokens) for reply in replies)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        read = jobs[0].prompt_logprobs
        of_prompt = [None, *({token: {"logprob": max(row[token], _IMPOSSIBLE)} for token in row} for row in read)]
        choices = [
            {
                "index": reply.index,
                "text": reply.text,
                "logprobs": None if request.logprobs is None else self._logprobs(request, reply),
                "prompt_logprobs": None if request.prompt_logprobs is None else of_prompt,
                "finish_reason": reply.finish_reason,
                "stop_reason": reply.stop_reason,
            }
            for reply in replies
        ]
        return {"object": "text_completion", "choices": choices, "usage": usage}

    async def stream(self, request: CompletionRequest, adapter: Adapter | None) -> AsyncGenerator[dict[str, Any]]:
        """A chunk for each token of the one candidate."""
        request, prompt, [reply] = await self._prepare(request, adapter)
        loop, written = asyncio.get_running_loop(), asyncio.Queue[tuple[str, str | None] | None]()
        reply.on_token = lambda: loop.call_soon_threadsafe(
            written.put_nowait, (reply.settled_text, reply.finish_reason)
        )
        [job] = self._scheduler.submit(request, prompt, [reply], adapter)
        job.done.add_done_callback(lambda _: loop.call_soon_threadsafe(written.put_nowait, None))
        sent = position = 0
        try:
            while step := await written.get():
                text, reason = step
                part = slice(position, position + 1)
                choice = {
                    "index": 0,
                    "text": text[sent:],
                    "logprobs": None if request.logprobs is None else self._logprobs(request, reply, part),
                    "finish_reason": reason,
                    "stop_reason": reply.stop_reason if reason else None,
                }
                sent, position = max(sent, len(text)), position + 1
                yield {"object": "text_completion", "choices": [choice]}
            job.done.result()
        finally:
            job.done.cancel()

    async def _prepare(
        self, request: CompletionRequest, adapter: Adapter | None
    ) -> tuple[CompletionRequest, list[int], list[Reply]]:
        prompt = self.prompts.read(request.prompt, request.add_special_tokens, room_for_reply=True)
        room = self.prompts.context_length - len(prompt)
        request = request.model_copy(update={"max_tokens": min(request.max_tokens, room)})
        self.prompts.check(request.stop_token_ids, "stop_token_ids")
        self.prompts.check([int(token) for token in request.logit_bias], "logit_bias")
        stop_tokens = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else self._end_tokens)
        constraint = None
        if request.structured_outputs:
            constraint = await self._grammars.compile(request.structured_outputs.grammar)
            stop_tokens |= {constraint.end_token}
            if adapter and adapter not in self.adapters.values():
                raise RequestError(f"The adapter `{request.model}` has just been unloaded.", 404)
        skip = request.skip_special_tokens
        context = [token for token in prompt if not (skip and token in self._special)]
        decode = partial(self._decode, skip_special_tokens=skip)
        replies = [Reply(index, request, stop_tokens, decode, context) for index in range(request.n)]
        for reply in replies:
            reply.constraint = constraint.copy() if constraint else None
        return request, prompt, replies

    def _decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.prompts.tokenizer.decode(tokens, **options))

    def _logprobs(self, request: CompletionRequest, reply: Reply, part: slice = slice(None)) -> dict[str, Any]:
        tokens, logprobs = reply.tokens[part], reply.logprobs[part]
        steps = [
            {token: logprob} | others
            for token, logprob, others in zip(tokens, logprobs, reply.alternatives[part], strict=True)
        ]
        texts = {
            token: f"token_id:{token}" if request.return_tokens_as_token_ids else self._decode([token], False)
            for token in set().union(*steps)
        }
        return {
            "tokens": [texts[token] for token in tokens],
            "token_logprobs": [max(logprob, _IMPOSSIBLE) for logprob in logprobs],
            "top_logprobs": [{texts[token]: max(step[token], _IMPOSSIBLE) for token in step} for step in steps],
            "text_offset": reply.offsets[part],
        }
