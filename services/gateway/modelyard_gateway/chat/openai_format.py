"""OpenAI's chat completions, to and from our own types. Pure."""

import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, model_validator

from modelyard.domain.chat.messages import MAX_MESSAGES, Chat, Message
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.domain.validation_messages import validation_message
from modelyard.inference.engine_client import Candidate
from modelyard.inference.models import Answer
from modelyard.inference.prompt import Prompt
from modelyard.inference.reranking import Ranking
from modelyard_gateway.http.errors import Refusal

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class OpenAiMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(BaseModel, extra="forbid"):
    """What would change the answer and cannot be honoured, such as `tools`, is refused by name."""

    model: str
    messages: list[OpenAiMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: str | list[str] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: int = Field(default=1, ge=1)
    best_of: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] = {}
    user: str | None = None
    store: bool = False
    metadata: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_the_default(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value not in (None, [], {}) or key == "messages"}

    def chat(self) -> Chat:
        memory = "\n\n".join(one.text for one in self.messages if one.role in ("system", "developer"))
        turns = (one for one in self.messages if one.role in ("user", "assistant"))
        return Chat(memory=memory, chat_history=[Message(sender=one.role, message=one.text) for one in turns])

    def params(self, own: GenerationParams) -> GenerationParams:
        """Never more work than the engine was sized and checked for."""
        best_of = max(self.best_of or own.best_of, self.n)
        if best_of > own.best_of:
            message = f"n and best_of may be at most the submission's best_of, which is {own.best_of}."
            raise Refusal("invalid_request", message, "Ask for fewer, or resubmit with more.")
        wanted = self.max_completion_tokens or self.max_tokens or own.max_output_tokens
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        changes = self.model_dump(include=_SAMPLING, exclude_none=True) | {
            "best_of": best_of,
            "max_output_tokens": min(wanted, own.max_output_tokens),
            "stopping_words": list(dict.fromkeys([*own.stopping_words, *stops])),
        }
        try:
            return GenerationParams(**own.model_dump() | changes)
        except ValidationError as error:
            raise Refusal(
                "invalid_request", validation_message(error, GenerationParams), "See docs/how-to/chat.md."
            ) from None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str


class Choice(BaseModel):
    index: int
    message: AssistantMessage
    finish_reason: str
    logprobs: None


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: dict[str, int]
    reward_model: str
    degraded: str | None


class Completion:
    """One response, whole or in chunks."""

    def __init__(self, submission_id: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": submission_id}
        self._begun: set[int] = set()
        self._read = self._written = 0

    def whole(self, answer: Answer, n: int) -> dict[str, Any]:
        chosen = [candidate for candidate, _ in answer.ranking.candidates[:n]]
        self._read, self._written = len(answer.prompt.tokens), sum(len(one.token_logprobs) for one in chosen)
        choices = [
            _choice(index, one, message={"role": "assistant", "content": one.text.strip()})
            for index, one in enumerate(chosen)
        ]
        body = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return self._head | body | self.judged(answer.ranking)

    def chunk(self, prompt: Prompt, index: int, part: Candidate) -> dict[str, Any]:
        delta = {"content": part.text} | ({} if index in self._begun else {"role": "assistant"})
        self._begun.add(index)
        self._read, self._written = len(prompt.tokens), self._written + len(part.token_logprobs)
        return self._head | {"object": "chat.completion.chunk", "choices": [_choice(index, part, delta=delta)]}

    def usage_chunk(self) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": [], "usage": self._usage()}

    def judged(self, ranking: Ranking) -> dict[str, Any]:
        return {"reward_model": ranking.reward_model, "degraded": ranking.degraded}

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._read,
            "completion_tokens": self._written,
            "total_tokens": self._read + self._written,
        }


def _choice(index: int, candidate: Candidate, **text: object) -> dict[str, Any]:
    return {"index": index, **text, "finish_reason": candidate.finish_reason, "logprobs": None}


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
