"""Serves /v1/completions for a chat model."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from modelyard_engine.adapters.config import AdapterError
from modelyard_engine.adapters.files import Adapter
from modelyard_engine.api import CompletionRequest, RequestError
from modelyard_engine.generation.prompt_logprobs import MAX_PROMPT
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
        request, prompt, replies = self._prepare(request)
        jobs = self._scheduler.submit(request, prompt, replies, adapter)
        try:
            for job in jobs:
                await asyncio.wrap_future(job.done)
        finally:
            for job in jobs:
                job.done.cancel()
        written = sum(len(reply.tokens) for reply in replies)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        read = zip(prompt[1:], jobs[0].prompt_logprobs, strict=False)
        of_prompt = [None, *({token: {"logprob": max(logprob, _IMPOSSIBLE)}} for token, logprob in read)]
        choices = [
            {
                "index": reply.index,
                "text": reply.text,
                "logprobs": None if request.logprobs is None else self._logprobs(reply),
                "prompt_logprobs": None if request.prompt_logprobs is None else of_prompt,
                "finish_reason": reply.finish_reason,
                "stop_reason": reply.stop_reason,
            }
            for reply in replies
        ]
        return {"object": "text_completion", "choices": choices, "usage": usage}

    async def stream(self, request: CompletionRequest, adapter: Adapter | None) -> AsyncGenerator[dict[str, Any]]:
        """A chunk for each token of the one candidate."""
        request, prompt, [reply] = self._prepare(request)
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
                logprobs = None if request.logprobs is None else self._logprobs(reply, slice(position, position + 1))
                choice = {"index": 0, "text": text[sent:], "logprobs": logprobs, "finish_reason": reason}
                sent, position = max(sent, len(text)), position + 1
                yield {"object": "text_completion", "choices": [choice]}
            job.done.result()
        finally:
            job.done.cancel()

    def _prepare(self, request: CompletionRequest) -> tuple[CompletionRequest, list[int], list[Reply]]:
        prompt = self.prompts.read(request.prompt, request.add_special_tokens, room_for_reply=True)
        if request.prompt_logprobs is not None and len(prompt) > MAX_PROMPT:
            raise RequestError(f"prompt_logprobs: the limit is {MAX_PROMPT} tokens, but the prompt has {len(prompt)}.")
        room = self.prompts.context_length - len(prompt)
        request = request.model_copy(update={"max_tokens": min(request.max_tokens, room)})
        self.prompts.check(request.stop_token_ids, "stop_token_ids")
        stop_tokens = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else self._end_tokens)
        context = [token for token in prompt if token not in self._special]
        replies = [Reply(index, request, stop_tokens, self._decode, context) for index in range(request.n)]
        return request, prompt, replies

    def _decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.prompts.tokenizer.decode(tokens, **options))

    def _logprobs(self, reply: Reply, part: slice = slice(None)) -> dict[str, Any]:
        tokens, logprobs = reply.tokens[part], reply.logprobs[part]
        steps = [
            {token: logprob} | others
            for token, logprob, others in zip(tokens, logprobs, reply.alternatives[part], strict=True)
        ]
        texts = {token: self._decode([token], skip_special_tokens=False) for token in set().union(*steps)}
        return {
            "tokens": [texts[token] for token in tokens],
            "token_logprobs": [max(logprob, _IMPOSSIBLE) for logprob in logprobs],
            "top_logprobs": [{texts[token]: max(step[token], _IMPOSSIBLE) for token in step} for step in steps],
            "text_offset": reply.offsets[part],
        }
