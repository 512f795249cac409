"""The requests that the engine takes: vLLM's fields, defaults and ranges. Any other field is refused, not ignored."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_CANDIDATES = 64
GREEDY_BELOW = 1e-5

_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class UnloadAdapterRequest(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=4096)


class Request(Body):
    model: str | None = None
    user: str | None = None
    add_special_tokens: bool = True
    """For text; token ids are taken as they are."""


class ClassifyRequest(Request):
    input: list[int] | str | Annotated[list[list[int]] | list[str], Field(max_length=64)]
    use_activation: bool = True


class StructuredOutputs(Body):
    grammar: str = Field(min_length=1, max_length=2**17)
    """In llguidance's Lark syntax, which can embed a JSON schema."""


class CompletionRequest(Request):
    prompt: list[int] | str
    n: int = Field(default=1, ge=1, le=MAX_CANDIDATES)
    max_tokens: int = Field(default=16, ge=1)
    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, gt=0)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=32)
    stop_token_ids: list[int] = Field(default=[], max_length=128)
    ignore_eos: bool = False
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    logprobs: int | None = Field(default=None, ge=0, le=20)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=20)
    return_tokens_as_token_ids: bool = False
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=1024)
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    stream: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _fields_agree(self) -> "CompletionRequest":
        if self.greedy and self.n > 1:
            raise ValueError("n should be 1 at temperature 0, where all candidates are alike")
        if self.stream and self.n > 1:
            raise ValueError("n should be 1 in a stream")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("a stream has no prompt_logprobs")
        return self
