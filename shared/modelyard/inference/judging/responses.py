"""Reads what an OpenAI-compatible service answers. Pure.

A service's own messages may quote the key or the conversation, so no error of ours repeats them.
"""

import math
import re
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from modelyard.broker.buckets.judges import judge_unavailable
from modelyard.errors import ModelyardError, SubmissionError
from modelyard.inference.judging.answers import Said, SaidToken

_LONGEST_PAUSE = 3600
_TOO_LONG = re.compile(
    rb"context[ _](?:length|window|size)|(?:prompt|input) is too long|too many (?:input )?tokens"
    rb"|maximum number of tokens|must have less than \d+ tokens|max_new_tokens. must be",
    re.IGNORECASE,
)
_FILTERED = re.compile(rb'"(?:content_filter|content_policy_violation|invalid_prompt)"')
# Some servers cut a prompt to a context of at least this many tokens, and show that only in their count.
_SMALLEST_CONTEXT = 1000
_CAUSES = {
    401: "its key is wrong",
    402: "its account has no credit",
    403: "its key may not use this model",
    404: "it has no such route or model",
}


class Response(NamedTuple):
    status: int
    body: bytes
    retry_after: float = 0

    @property
    def is_too_long(self) -> bool:
        return self.status == 413 or (self.status in (400, 422, 500) and bool(_TOO_LONG.search(self.body)))

    @property
    def is_filtered(self) -> bool:
        return self.status == 400 and bool(_FILTERED.search(self.body))

    @property
    def may_blame_an_option(self) -> bool:
        return self.status in (400, 422) or (self.status in (403, 500, 501) and b"logprobs" in self.body)

    @property
    def is_outage(self) -> bool:
        if self.status == 429:
            return b"insufficient_quota" not in self.body
        is_passing = self.status in (408, 409, 425) or self.status >= 500
        return is_passing and not (self.is_too_long or self.may_blame_an_option)

    def error(self, name: str) -> ModelyardError:
        if self.is_outage or self.status >= 500:
            return judge_unavailable(name, f"it answered {self.status}", self.retry_after)
        if 300 <= self.status < 400:
            return refused(name, f"it answered {self.status}, and redirects are not followed")
        cause = _CAUSES.get(402 if self.status == 429 else self.status, "it does not take the request")
        return refused(name, f"it answered {self.status}, so {cause}")


def refused(name: str, cause: str) -> SubmissionError:
    hint = "Have an admin check its URL, model and key, and run `modelyard judges add` again."
    return SubmissionError("judge_refused", f"The judge {name} cannot be used: {cause}.", hint)


def seconds_to_wait(retry_after: str, now: float) -> float:
    """The header holds seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        seconds = 0
        with suppress(ValueError, OverflowError):
            moment = parsedate_to_datetime(retry_after)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now
    return 0 if math.isnan(seconds) else min(max(seconds, 0), _LONGEST_PAUSE)


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None


class _Alternative(Struct):
    token: str
    logprob: float


class _Token(_Alternative):
    top_logprobs: list[_Alternative] | None = None


class _Logprobs(Struct):
    content: list[_Token]


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None
    logprobs: object = None


class _Usage(Struct):
    prompt_tokens: int | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None
    dropped_input_tokens: int = 0
    """Another Modelyard says so if it has cut the prompt."""


def said_in(name: str, body: bytes, question: str) -> Said | None:
    """None if the service has read only a part of the question."""
    try:
        completion = msgspec.json.decode(body, type=_Completion)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # Routers answer 200 at once, and then report a provider's failure in the body.
        if re.match(rb'\s*\{\s*"error"', body):
            raise judge_unavailable(name, "it answered with an error in place of a completion") from None
        raise refused(name, "its answer is not a chat completion") from None
    read = (completion.usage and completion.usage.prompt_tokens) or 0
    # Every word is at least one token.
    if completion.dropped_input_tokens or _SMALLEST_CONTEXT <= read < len(question.split()):
        return None
    choice = completion.choices[0]
    content = choice.message.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content if part.type == "text")
    return Said(text, choice.finish_reason == "length", _tokens(choice.logprobs))


def _tokens(logprobs: object) -> list[SaidToken]:
    """Probabilities in another shape are as good as none, and so is that of the chosen token alone."""
    try:
        tokens = msgspec.convert(logprobs, _Logprobs).content
    except msgspec.ValidationError:
        return []
    return [SaidToken(one.token, [(top.token, top.logprob) for top in one.top_logprobs or []]) for one in tokens]
