"""Asks an OpenAI-compatible service for a verdict, within limits that hold for all workers together."""

import asyncio
import random
from typing import Any

import aiohttp

from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.distributed_locks import DistributedLocks
from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.buckets.judges import StoredJudge, judge_unavailable
from modelyard.broker.connection import Broker
from modelyard.errors import OutageError, SubmissionError
from modelyard.inference.judging.answers import Said
from modelyard.inference.judging.responses import Response, refused, said_in, seconds_to_wait
from modelyard.inference.judging.slots import Slots
from modelyard.settings import Settings
from modelyard.system import clock
from modelyard.system.proxies import proxy_for

MAX_RESPONSE = 8 * 2**20
_TRIES = 4
_FIRST_DELAY = 0.5
# A longer wait is left to the worker loop, which shows it and frees the worker meanwhile.
_LONGEST_DELAY = 20
# Tried in turn. Some services refuse `logprobs` or more than five of them, and reasoning models refuse a temperature.
# No limit on tokens is sent: its name differs among services, and reasoning would use it up.
_OPTIONS: tuple[dict[str, Any], ...] = ({"temperature": 0, "logprobs": True, "top_logprobs": 5}, {"temperature": 0}, {})


def judge_gone(name: str) -> SubmissionError:
    message = f"The judge {name} has been removed, or now names another service or model."
    return SubmissionError("judge_gone", message, "Start the evaluation again, with a judge that exists.")


class ExternalService:
    def __init__(
        self, name: str, judge: StoredJudge, broker: Broker, session: aiohttp.ClientSession, settings: Settings
    ) -> None:
        self._name, self._url, self._model = name, judge.url, judge.model
        self._judges = broker.bucket(catalog.JUDGES)
        self._slots = Slots(DistributedLocks(broker.bucket(catalog.LOCKS), settings.lease), name, judge.concurrency)
        self._cipher = TokenCipher(settings.token_key)
        self._session = session
        self._timeout = settings.chat_timeout
        self._refused_options = 0

    async def ask(self, question: str) -> Said | None:
        async with self._slots.one():
            for attempt in range(_TRIES - 1):
                try:
                    return await self._ask(question)
                except OutageError as error:
                    if error.code != "judge_unavailable" or error.retry_after > _LONGEST_DELAY:
                        raise
                    await asyncio.sleep(max(error.retry_after, _FIRST_DELAY * 2**attempt * random.uniform(0.75, 1.25)))
            return await self._ask(question)

    async def _ask(self, question: str) -> Said | None:
        request = {"model": self._model, "messages": [{"role": "user", "content": question}]}
        for number in range(self._refused_options, len(_OPTIONS)):
            response = await self._call(request | _OPTIONS[number])
            if response.status == 200:
                self._refused_options = max(self._refused_options, number)
                return said_in(self._name, response.body, question)
            if response.is_too_long:
                return None
            if response.is_filtered:
                return Said("")
            if not response.may_blame_an_option:
                break
        if response.is_outage and response.retry_after:
            await self._pause(clock.now() + response.retry_after)
        raise response.error(self._name)

    async def _call(self, request: dict[str, Any]) -> Response:
        key = await self._count_call()
        try:
            async with self._session.post(
                f"{self._url}/chat/completions",
                json=request,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=aiohttp.ClientTimeout(total=self._timeout),
                allow_redirects=False,
                proxy=proxy_for(self._url),
            ) as response:
                body = bytearray()
                async for chunk in response.content.iter_chunked(2**16):
                    body += chunk
                    if len(body) > MAX_RESPONSE:
                        raise refused(self._name, f"its answer is larger than {MAX_RESPONSE // 2**20} MiB")
                wait = seconds_to_wait(response.headers.get("Retry-After", ""), clock.now())
                return Response(response.status, bytes(body), wait)
        except TimeoutError:
            cause = f"it did not answer within {self._timeout:g} s"
        except aiohttp.ClientConnectorError as error:
            await self._uncount_call()
            cause = str(error)
        except aiohttp.ClientError as error:
            # Its text may quote the response, and its other fields hold the key.
            cause = f"the connection broke ({type(error).__name__})"
        raise judge_unavailable(self._name, cause)

    async def _count_call(self) -> str:
        """Gives the key as it is now, so that a new key or a removal takes effect at the next call."""
        key = ""

        def count(judge: StoredJudge | None) -> StoredJudge:
            nonlocal key
            if judge is None or (judge.url, judge.model) != (self._url, self._model):
                raise judge_gone(self._name)
            key = self._cipher.token_of(judge, f"The key of the judge {self._name}")
            return judge.with_call(self._name, clock.now())

        await self._judges.change(self._name, count)
        return key

    async def _uncount_call(self) -> None:
        await self._judges.change(
            self._name, lambda old: old and old.model_copy(update={"calls": max(old.calls - 1, 0)})
        )

    async def _pause(self, until: float) -> None:
        await self._judges.change(
            self._name, lambda old: old and old.model_copy(update={"paused_until": max(until, old.paused_until)})
        )
