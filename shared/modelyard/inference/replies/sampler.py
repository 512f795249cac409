"""Asks a model's replicas to continue token ids, on behalf of one request."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.balancer import Balancer
from modelyard.inference.engine_client import GREEDY_BELOW, Candidate, EngineClient
from modelyard.inference.engine_options import Decoding

T = TypeVar("T")


class Sampler(NamedTuple):
    balancer: Balancer
    submission_id: str
    conversation: str
    """Requests with the same text go to the same replica."""
    timeout: float
    stop_tokens: Sequence[int]

    async def complete(
        self, tokens: Sequence[int], params: GenerationParams, decoding: Decoding, seed: int | None
    ) -> list[Candidate]:
        def ask(engine: EngineClient, seconds: float) -> Awaitable[list[Candidate]]:
            stops = self.stop_tokens
            return engine.complete(tokens, params, timeout=seconds, stop_token_ids=stops, seed=seed, decoding=decoding)

        return await self.balancer.call(self.submission_id, self.conversation, self.timeout, ask)

    def stream(
        self, tokens: Sequence[int], params: GenerationParams, decoding: Decoding, seed: int | None
    ) -> AsyncGenerator[Candidate]:
        def ask(engine: EngineClient, seconds: float) -> AsyncGenerator[Candidate]:
            stops = self.stop_tokens
            return engine.stream(tokens, params, timeout=seconds, stop_token_ids=stops, seed=seed, decoding=decoding)

        return self.balancer.stream(self.submission_id, self.conversation, self.timeout, ask)

    async def read(self, tokens: Sequence[int], top_logprobs: int) -> Candidate:
        def ask(engine: EngineClient, seconds: float) -> Awaitable[Candidate]:
            return engine.read(tokens, top_logprobs=top_logprobs, timeout=seconds)

        return await self.balancer.call(self.submission_id, self.conversation, self.timeout, ask)


def distinct_candidates(params: GenerationParams) -> int:
    return 1 if params.temperature < GREEDY_BELOW else params.best_of


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first error cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
