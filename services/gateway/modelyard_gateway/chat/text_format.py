"""OpenAI's text completions, to and from our own types. Pure."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_client import Candidate
from modelyard.inference.engine_options import Decoding
from modelyard.inference.replies.continuation import Continuation
from modelyard.inference.replies.spelling import Spelling
from modelyard_gateway.chat.openai_sampling import SamplingFields, TokenId, TopCount

MAX_PROMPTS = 256
Tokens = Annotated[list[TokenId], Field(fail_fast=True)]


class TextRequest(SamplingFields):
    """What would change the answer and cannot be honoured is refused by name."""

    prompt: str | Tokens | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    skip_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _is_one_of_four_shapes(cls, prompt: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError("should be a text, a list of token ids, or a list of either") from None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, count: object) -> object:
        return None if count is False else count

    @model_validator(mode="after")
    def _fields_agree(self) -> "TextRequest":
        if len(self.prompts) > MAX_PROMPTS:
            raise ValueError(f"prompt has {len(self.prompts)} prompts; the limit is {MAX_PROMPTS}")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    @property
    def prompts(self) -> Sequence[str | Sequence[int]]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return list(given) if is_batch else [given]

    def params(self, own: GenerationParams) -> GenerationParams:
        """An echo of part of a prompt would put its log-probabilities where the caller does not look for them."""
        params = self.sampling(own, self.best_of or self.n, self.max_tokens, ())
        return params.model_copy(update={"overflow": "refuse"}) if self.echo else params

    def decoding(self) -> Decoding:
        return Decoding(self.json_schema, self.logit_bias, self.logprobs, not self.skip_special_tokens)


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    finish_reason: str
    logprobs: TextLogprobs | None


class TextCompletion(BaseModel):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: dict[str, int]
    dropped_input_tokens: int
    output_limit_lowered: bool


def text_choice(index: int, part: Candidate, offset: int, spelling: Spelling | None) -> dict[str, Any]:
    """`offset` is the length of the text before this part. `spelling` is for log-probabilities, if they are wanted."""
    logprobs = spelling and {
        "tokens": [spelling.of(token) for token in part.token_ids],
        "token_logprobs": part.token_logprobs,
        "top_logprobs": [_by_text(top, spelling) for top in part.top_logprobs],
        "text_offset": list(accumulate(map(len, spelling.added_by_each(part.token_ids)), initial=offset))[:-1],
    }
    return {"index": index, "text": part.text, "finish_reason": part.finish_reason, "logprobs": logprobs}


def echoed(choice: dict[str, Any], continuation: Continuation, spelling: Spelling | None) -> dict[str, Any]:
    """The choice with the prompt before it. Nothing predicts the first token, so it has no log-probability."""
    prompt, reading = continuation.prompt, continuation.reading
    if not spelling:
        return choice | {"text": prompt.text + choice["text"]}
    lengths = list(map(len, spelling.added_by_each(prompt.tokens)))
    before: dict[str, Iterable[Any]] = {
        "tokens": map(spelling.of, prompt.tokens),
        "token_logprobs": [None, *reading.token_logprobs],
        "top_logprobs": [None, *(_by_text(top, spelling) for top in reading.top_logprobs)],
        # Counted from the end, because the tokenizer may have put a token before the text.
        "text_offset": [max(start, 0) for start in accumulate(lengths[:-1], initial=len(prompt.text) - sum(lengths))],
    }
    logprobs = {key: [*values, *choice["logprobs"][key]] for key, values in before.items()}
    return choice | {"text": prompt.text + choice["text"], "logprobs": logprobs}


def _by_text(top: dict[int, float], spelling: Spelling) -> dict[str, float]:
    """Of tokens that look alike, the likeliest is kept."""
    found: dict[str, float] = {}
    for token, logprob in sorted(top.items(), key=lambda one: -one[1]):
        found.setdefault(spelling.of(token), logprob)
    return found
