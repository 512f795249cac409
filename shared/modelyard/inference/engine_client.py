"""The one client for both engines, over the subset of vLLM's HTTP API that docs/explanation/engines.md lists."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import TransientError
from modelyard.inference import engine_answers as answers
from modelyard.inference.engine_answers import Candidate as Candidate
from modelyard.inference.engine_options import Decoding as Decoding
from modelyard.inference.engine_options import request_fields

GREEDY_BELOW = 1e-5
"""Engines take a lower temperature as zero."""

_PLAIN = Decoding()
# How the built-in engine refuses what it could not do before it took these options.
_OUTDATED = re.compile(r"has no such field|^prompt_logprobs: (Input should be 0|the prompt may have|the limit is)")
# llguidance's errors point into the grammar around the schema, which the caller has never seen.
_GRAMMAR_PLACE = re.compile(r"at \d+\(\d+\): |\n +1 \| %llguidance.*|\n<non-verbose/>", re.DOTALL)
_QUOTED_CHARACTERS = 1000
_JSON = {"Content-Type": "application/json"}
_REQUESTS = re.compile(rb"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? (\S+)$", re.MULTILINE)
_PROGRESS = re.compile(
    rb"^vllm:(?:generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc)(?:\{.*\})? (\S+)$", re.MULTILINE
)
_SEE_LOG = "The engine's output is in the submission's log."


class EngineError(TransientError):
    """An engine gave no usable answer.

    With the code `option_refused` the request is at fault, so no other replica would do better: its `Decoding` is
    invalid, too complex, or newer than the engine.
    """

    status: int | None = None
    """The HTTP status, if the engine answered."""


class Load(NamedTuple):
    """From the engine's metrics. Both are None if it publishes none."""

    requests: float | None
    progress: tuple[float, ...] | None
    """It changes whenever the model takes a step."""


_Answer = TypeVar("_Answer", bound=Struct)


class EngineClient:
    """Cancelling a call closes its connection, which makes the engine drop the work."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session = session
        self._url = url.rstrip("/")
        self._model = model

    async def complete(
        self,
        prompt: Sequence[int],
        params: GenerationParams,
        *,
        timeout: float,
        stop_token_ids: Sequence[int] = (),
        seed: int | None = None,
        ignore_eos: bool = False,
        decoding: Decoding = _PLAIN,
    ) -> list[Candidate]:
        """`params.best_of` candidates. No text holds the stopping word or the stop token that ended it."""
        # Greedy candidates are all alike, and vLLM refuses to make more than one.
        count = 1 if params.temperature < GREEDY_BELOW else params.best_of
        options = _options(decoding)
        request = self._request(prompt, params, stop_token_ids, seed) | options | {"n": count, "ignore_eos": ignore_eos}
        with _blaming(options):
            answer = await self._ask("/v1/completions", request, _shape(decoding), timeout)
        finished = [choice for choice in answer.choices if choice.finish_reason in ("stop", "length")]
        if len(finished) != count:
            reasons = [choice.finish_reason for choice in answer.choices]
            message = f"The engine finished {len(finished)} of {count} candidates; its finish reasons are {reasons}."
            raise EngineError("engine_failed", message, _SEE_LOG)
        if decoding.json_schema is not None:
            for choice in finished:
                _check_whole(choice, choice.text)
        candidates = [choice.candidate() for choice in sorted(finished, key=lambda choice: choice.index)]
        return candidates * (params.best_of // count)

    async def stream(
        self,
        prompt: Sequence[int],
        params: GenerationParams,
        *,
        timeout: float,
        stop_token_ids: Sequence[int] = (),
        seed: int | None = None,
        decoding: Decoding = _PLAIN,
    ) -> AsyncGenerator[Candidate]:
        """The parts of one candidate, as they are written."""
        path, options, shape = "/v1/completions", _options(decoding), _shape(decoding)
        request = self._request(prompt, params, stop_token_ids, seed) | options | {"stream": True}
        reason, text = None, ""
        with _blaming(options):
            async with self._send(path, request, timeout) as response:
                async for line in _lines(response):
                    # vLLM answers 200 before it has checked the request.
                    if line.startswith(b'data: {"error"'):
                        cause = _parse(path, line.removeprefix(b"data: "), answers.Failure).error
                        raise _failure(path, cause.code, cause.message[:_QUOTED_CHARACTERS])
                    if line.startswith(b"data: {"):
                        for choice in _parse(path, line.removeprefix(b"data: "), shape).choices:
                            if decoding.json_schema is not None:
                                _check_whole(choice, text := text + choice.text)
                            if (reason := choice.finish_reason) in (None, "stop", "length"):
                                yield choice.candidate()
        if reason not in ("stop", "length"):
            raise EngineError("engine_failed", f"The engine's stream ended with the finish reason {reason}.", _SEE_LOG)

    async def read(self, prompt: Sequence[int], *, top_logprobs: int, timeout: float) -> Candidate:
        """Each token of the prompt except the first, given the tokens before it. The candidate has no text.

        As for `complete`, the prompt has to leave room for one token.
        """
        with _blaming({"prompt_logprobs": top_logprobs}):
            return await self._read(prompt, top_logprobs, timeout)

    async def prompt_logprobs(self, prompt: Sequence[int], *, timeout: float) -> list[float]:
        """The log-probability of each token except the first, given the tokens before it."""
        return (await self._read(prompt, 0, timeout)).token_logprobs

    async def _read(self, prompt: Sequence[int], top_logprobs: int, timeout: float) -> Candidate:
        request = {"model": self._model, "prompt": list(prompt), "max_tokens": 1, "prompt_logprobs": top_logprobs}
        rows = (await self._ask("/v1/completions", request, answers.Reading, timeout)).choices[0].prompt_logprobs
        top = [{token: entry.logprob for token, entry in (row or {}).items()} for row in rows[1 : len(prompt)]]
        found = [row[token] for token, row in zip(prompt[1:], top, strict=False) if token in row]
        if len(found) != len(prompt) - 1:
            message = f"The engine gave log-probabilities for {len(found)} of {len(prompt) - 1} tokens of the prompt."
            raise EngineError("engine_failed", message, _SEE_LOG)
        return Candidate("", found, "length", list(prompt[1:]), top)

    async def classify(self, tokens: Sequence[int], *, timeout: float) -> list[float]:
        """A scorer's raw score for each label. `tokens` already hold the special tokens."""
        return (await self.classify_all([tokens], timeout=timeout))[0]

    async def classify_all(self, inputs: Sequence[Sequence[int]], *, timeout: float) -> list[list[float]]:
        request = {"model": self._model, "input": inputs, "add_special_tokens": False, "use_activation": False}
        data = (await self._ask("/classify", request, answers.Classification, timeout)).data
        if len(data) != len(inputs):
            raise EngineError("engine_failed", f"The engine scored {len(data)} of {len(inputs)} inputs.", _SEE_LOG)
        return [one.probs for one in data]

    async def version(self, *, timeout: float) -> str:
        return (await self._ask("/version", None, answers.Version, timeout)).version

    def serving(self, model: str) -> "EngineClient":
        """The same replica under another name: an adapter's, or the engine's own for the base model."""
        return EngineClient(self._session, self._url, model)

    async def models(self, *, timeout: float) -> list[str]:
        """The engine's own name, and those of the adapters that it has loaded."""
        return [model.id for model in (await self._ask("/v1/models", None, answers.Models, timeout)).data]

    async def load_adapter(self, name: str, folder: str, *, timeout: float) -> None:
        """The engine refuses a name that it has already."""
        async with self._send("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder}, timeout):
            pass

    async def unload_adapter(self, name: str, *, timeout: float) -> None:
        async with self._send("/v1/unload_lora_adapter", {"lora_name": name}, timeout):
            pass

    async def load(self, *, timeout: float) -> Load:
        """Raises only if the engine's HTTP server does not answer."""
        try:
            async with self._send("/metrics", None, timeout) as response:
                metrics = await response.read()
        except EngineError as error:
            if error.status is None:
                raise
            return Load(None, None)
        counts, progress = _REQUESTS.findall(metrics), _PROGRESS.findall(metrics)
        return Load(sum(map(float, counts)) if counts else None, tuple(map(float, progress)) or None)

    def _request(
        self, prompt: Sequence[int], params: GenerationParams, stop_token_ids: Sequence[int], seed: int | None
    ) -> dict[str, Any]:
        return {
            "model": self._model,
            "prompt": list(prompt),
            "max_tokens": params.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": max(params.top_k, 0),
            "min_p": params.min_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "repetition_penalty": params.repetition_penalty,
            "stop": params.stopping_words,
            "stop_token_ids": list(stop_token_ids),
            "seed": seed,
            "logprobs": 0,
        }

    async def _ask(self, path: str, request: dict[str, Any] | None, shape: type[_Answer], timeout: float) -> _Answer:
        async with self._send(path, request, timeout) as response:
            return _parse(path, await response.read(), shape)

    @asynccontextmanager
    async def _send(
        self, path: str, request: dict[str, Any] | None, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # To aiohttp a timeout of zero means none, but here it comes from a deadline that has passed.
        limit = aiohttp.ClientTimeout(total=max(timeout, 0.001), ceil_threshold=float("inf"))
        method, body = ("GET", None) if request is None else ("POST", msgspec.json.encode(request))
        try:
            async with self._session.request(
                method, self._url + path, data=body, headers=_JSON, timeout=limit, allow_redirects=False
            ) as response:
                if (status := response.status) == 200:
                    yield response
                    return
                said = _quote(await response.read())
        except TimeoutError:
            message = f"The engine did not answer {path} within {timeout:g} s."
            raise EngineError("engine_timeout", message, "The engine may be overloaded or too slow.") from None
        except aiohttp.ClientError as error:
            message = f"No answer from the engine at {self._url}: {str(error) or type(error).__name__}"
            raise EngineError("engine_unreachable", message, "The engine may be starting or crashed.") from error
        raise _failure(path, status, said)


def _options(decoding: Decoding) -> dict[str, Any]:
    try:
        return request_fields(decoding)
    except ValueError as error:
        raise _option_refused(str(error), "Send a smaller one.") from None


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp limits the length of a line, and vLLM puts all the tokens that a slow reader has missed into one."""
    rest = b""
    async for data in response.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line


def _shape(decoding: Decoding) -> type[answers.Completion]:
    return answers.Completion if decoding.top_logprobs is None else answers.CompletionWithIds


def _check_whole(last: answers.Choice, text: str) -> None:
    """When a grammar fails in the middle of a reply, vLLM ends the reply as if the model had."""
    if last.finish_reason == "stop" and not isinstance(last.stop_reason, str):
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            message = "The engine could not follow the JSON schema to its end."
            raise _option_refused(message, "Send a simpler schema.") from None


@contextmanager
def _blaming(options: dict[str, Any]) -> Iterator[None]:
    """A 400 to a request with options becomes `option_refused`."""
    try:
        yield
    except EngineError as error:
        if not options or (error.code, error.status) != ("engine_refused", 400):
            raise
        said = _GRAMMAR_PLACE.sub("", error.message.partition(" with 400: ")[2])
        if _OUTDATED.search(said):
            message = f"This model's engine was started by an older release, and cannot serve the request: {said}"
            raise _option_refused(message, "Submit the model again, or have its engine restarted.") from None
        raise _option_refused(f"The engine refused the request: {said}", "Change or leave out that option.") from None


def _option_refused(message: str, hint: str) -> EngineError:
    refusal = EngineError("option_refused", message, hint)
    refusal.status = 400
    return refusal


def _failure(path: str, status: int, said: str) -> EngineError:
    if 400 <= status < 500:
        failure = EngineError("engine_refused", f"The engine refused {path} with {status}: {said}")
    else:
        failure = EngineError("engine_failed", f"The engine answered {path} with {status}: {said}", _SEE_LOG)
    failure.status = status
    return failure


def _parse(path: str, body: bytes, shape: type[_Answer]) -> _Answer:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The engine's answer to {path} is malformed ({error}): {_quote(body)}"
        raise EngineError("engine_failed", message, _SEE_LOG) from None


def _quote(body: bytes) -> str:
    text = body.decode(errors="replace").strip()
    try:
        message = str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = text
    return message[:_QUOTED_CHARACTERS] or "(no message)"
