"""The answers of OpenAI's chat completions and its list of models, from our own types. Pure."""

import time
import uuid
from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel

from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.models import Answer
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.assembly import Token, Written
from modelyard.inference.replies.calls import Call
from modelyard.inference.replies.spelling import PART_OF_A_CHARACTER, Spelling
from modelyard_gateway.chat.openai_request import CompletionRequest


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCall] | None


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChoiceLogprobs(BaseModel):
    content: list[TokenLogprob]


class Choice(BaseModel):
    index: int
    message: AssistantMessage
    finish_reason: str
    logprobs: ChoiceLogprobs | None


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: dict[str, int]
    reward_model: str
    degraded: str | None
    dropped_input_tokens: int
    output_limit_lowered: bool


class Envelope:
    """What a response and each of its chunks have besides their choices."""

    def __init__(self, id_prefix: str, submission_id: str, params: GenerationParams, wanted_tokens: int | None) -> None:
        self._params, self._wanted_tokens = params, wanted_tokens or 0
        self._head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": submission_id}
        self._read = self._dropped = 0
        self._is_lowered = False
        self.written = 0

    def count(self, prompt: Prompt) -> None:
        self._read += len(prompt.tokens)
        self._dropped += prompt.dropped
        self._is_lowered |= self._wanted_tokens > self._params.output_limit(len(prompt.tokens))

    def around(self, kind: str, choices: list[dict[str, Any]], *, with_usage: bool = False) -> dict[str, Any]:
        cuts = {"dropped_input_tokens": self._dropped, "output_limit_lowered": self._is_lowered}
        body = self._head | {"object": kind, "choices": choices} | cuts
        if not with_usage:
            return body
        total = self._read + self.written
        return body | {"usage": {"prompt_tokens": self._read, "completion_tokens": self.written, "total_tokens": total}}


class Completion:
    """One response, whole or in chunks."""

    def __init__(
        self, submission_id: str, asked: CompletionRequest, params: GenerationParams, spelling: Spelling | None
    ) -> None:
        """`spelling` is for log-probabilities, if they were asked for."""
        self._envelope = Envelope("chatcmpl", submission_id, params, asked.wanted_tokens)
        self._asked, self._spelling = asked, spelling
        self._calls: Counter[int] = Counter()
        """How many each choice that has begun has made."""

    def whole(self, answer: Answer) -> dict[str, Any]:
        self._envelope.count(answer.prompt)
        choices = []
        for index, (written, _) in enumerate(answer.candidates[: self._asked.n]):
            message = {
                "role": "assistant",
                "content": written.text or (None if written.calls else ""),
                "reasoning_content": written.reasoning or None,
                "tool_calls": [_call(call) for call in written.calls] or None,
            }
            choices.append(self._choice(index, written, message=message))
        return self._envelope.around("chat.completion", choices, with_usage=True) | _judged(answer)

    def ranked_chunks(self, answer: Answer) -> list[dict[str, Any]]:
        chosen = enumerate(answer.candidates[: self._asked.n])
        return [self.chunk(answer.prompt, index, written) | _judged(answer) for index, (written, _) in chosen]

    def chunk(self, prompt: Prompt, index: int, part: Written) -> dict[str, Any]:
        if not self._calls:
            self._envelope.count(prompt)
        delta: dict[str, Any] = {"content": part.text} | ({} if index in self._calls else {"role": "assistant"})
        if part.reasoning:
            delta["reasoning_content"] = part.reasoning
        if part.calls:
            numbered = enumerate(part.calls, self._calls[index])
            delta["tool_calls"] = [{"index": number} | _call(call) for number, call in numbered]
        self._calls[index] += len(part.calls)
        return self._envelope.around("chat.completion.chunk", [self._choice(index, part, delta=delta)])

    def usage_chunk(self) -> dict[str, Any]:
        return self._envelope.around("chat.completion.chunk", [], with_usage=True)

    def _choice(self, index: int, written: Written, **text: object) -> dict[str, Any]:
        self._envelope.written += len(written.token_logprobs)
        count, spelling = self._asked.top_logprobs or 0, self._spelling
        logprobs = spelling and {"content": [_token(token, count, spelling) for token in written.tokens]}
        return {"index": index, **text, "finish_reason": written.finish_reason, "logprobs": logprobs}


def _judged(answer: Answer) -> dict[str, Any]:
    return {"reward_model": answer.reward_model, "degraded": answer.degraded}


def _call(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _token(token: Token, top_count: int, spelling: Spelling) -> dict[str, Any]:
    def entry(number: int, logprob: float) -> dict[str, Any]:
        text = spelling.of(number)
        return {
            "token": text,
            "logprob": logprob,
            "bytes": None if PART_OF_A_CHARACTER in text else list(text.encode()),
        }

    likeliest = sorted(token.top.items(), key=lambda one: -one[1])[:top_count]
    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*one) for one in likeliest]}


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str

    @classmethod
    def of(cls, name: str, state: State) -> "ModelCard":
        owner = state.require(Submitted).developer_uid
        return cls(id=name, created=int(state.submitted_at.timestamp()), owned_by=owner)


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
