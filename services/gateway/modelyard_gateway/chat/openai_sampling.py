"""The fields that OpenAI's chat and text completions share, and the refusal of those that we cannot honour. Pure."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from modelyard.domain.submissions.submission import GenerationParams, Overflow
from modelyard.domain.validation_messages import validation_message
from modelyard.inference.engine_options import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from modelyard_gateway.chat.openai_messages import JsonObject
from modelyard_gateway.http.errors import Refusal, not_supported

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
# These do not change what a model writes.
_IGNORED = {"service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "prediction"}
# Apps send these whether or not their user has set them. With these values they ask for nothing.
_NEUTRAL = {
    "early_stopping": False,
    "echo": False,
    "ignore_eos": False,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "top_a": 0,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
}


class StreamOptions(BaseModel):
    include_usage: bool = False


class NamedSchema(BaseModel):
    schema_: JsonObject = Field(default={}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _is_known(cls, kind: object) -> object:
        if kind not in ("text", "json_object", "json_schema"):
            raise not_supported(f"The response_format {kind!r}", "Use json_schema.", param="response_format")
        return kind

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("has the type json_schema, but no json_schema")
        return self


class SamplingFields(BaseModel, extra="forbid"):
    model: str
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: int = Field(default=1, ge=1)
    best_of: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=MAX_LOGIT_BIASES)
    overflow: Overflow | None = None
    user: str | None = None
    store: bool = False
    metadata: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_asks_for_something(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given, fields = {}, cls.model_fields
        for key, value in data.items():
            if value in (None, [], {}) and key not in ("messages", "prompt"):
                continue
            if key in fields:
                given[key] = value
            elif key not in _IGNORED and value != _NEUTRAL.get(key, ""):
                raise not_supported(key, "Leave it out. docs/how-to/openai.md lists the fields.")
        return given

    @property
    def json_schema(self) -> dict[str, Any] | None:
        asked = self.response_format
        if not asked or asked.type == "text":
            return None
        return asked.json_schema.schema_ if asked.type == "json_schema" and asked.json_schema else {"type": "object"}

    def sampling(
        self, own: GenerationParams, best_of: int, max_tokens: int | None, stopping_words: Sequence[str]
    ) -> GenerationParams:
        """Never more work than the engine was sized and checked for."""
        if max(best_of, self.n) > own.best_of:
            message = f"n and best_of may be at most the submission's best_of, which is {own.best_of}."
            raise Refusal("invalid_request", message, "Ask for fewer, or resubmit with more.")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        changes = self.model_dump(include={*_SAMPLING, "overflow"}, exclude_none=True) | {
            "best_of": max(best_of, self.n),
            "max_output_tokens": min(max_tokens or own.max_output_tokens, own.max_output_tokens),
            "stopping_words": list(dict.fromkeys(filter(None, [*stopping_words, *stops]))),
        }
        try:
            return GenerationParams(**own.model_dump() | changes)
        except ValidationError as error:
            message = validation_message(error, GenerationParams)
            raise Refusal("invalid_request", message, "See docs/how-to/openai.md.") from None
