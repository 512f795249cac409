"""What an engine answers, with only the fields that Modelyard reads."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

_TOKEN_ID = "token_id:"


class Candidate(NamedTuple):
    text: str
    token_logprobs: list[float]
    """One for every generated token, including the stop token, before penalties and temperature."""
    finish_reason: str | None
    """`stop` or `length`; None in a stream that goes on."""
    token_ids: Sequence[int] = ()
    """One for every entry of `token_logprobs`. Both this and the next need `Decoding.top_logprobs`."""
    top_logprobs: Sequence[dict[int, float]] = ()
    """For every token, the likeliest token ids and the chosen one."""


# msgspec, because pydantic would also build the unused nine tenths of a completion. NaN is not JSON, and is refused.
class _Logprobs(Struct):
    token_logprobs: list[float]


class Choice(Struct):
    index: int
    text: str
    logprobs: _Logprobs
    finish_reason: str | None
    stop_reason: str | int | None = None
    """The stopping word or the stop token."""

    def candidate(self) -> Candidate:
        return Candidate(self.text, self.logprobs.token_logprobs, self.finish_reason)


class Completion(Struct):
    choices: Sequence[Choice]


_TokenName = Annotated[str, Meta(pattern=rf"^{_TOKEN_ID}[0-9]{{1,9}}$")]


class _LogprobsWithIds(_Logprobs):
    tokens: list[_TokenName]
    top_logprobs: list[dict[_TokenName, float]]


class _ChoiceWithIds(Choice):
    logprobs: _LogprobsWithIds

    def candidate(self) -> Candidate:
        ids = [_id_of(name) for name in self.logprobs.tokens]
        top = [{_id_of(name): logprob for name, logprob in row.items()} for row in self.logprobs.top_logprobs]
        return Candidate(self.text, self.logprobs.token_logprobs, self.finish_reason, ids, top)


class CompletionWithIds(Completion):
    choices: Sequence[_ChoiceWithIds]


class _Cause(Struct):
    message: str
    code: int = 500


class Failure(Struct):
    error: _Cause


class _TokenLogprob(Struct):
    logprob: float


class _ReadPrompt(Struct):
    prompt_logprobs: list[dict[int, _TokenLogprob] | None]


class Reading(Struct):
    choices: Annotated[list[_ReadPrompt], Meta(min_length=1, max_length=1)]


class _Scores(Struct):
    probs: Annotated[list[float], Meta(min_length=1)]


class Classification(Struct):
    data: list[_Scores]


class Version(Struct):
    version: str


class _Model(Struct):
    id: str


class Models(Struct):
    data: list[_Model]


def _id_of(name: str) -> int:
    return int(name.removeprefix(_TOKEN_ID))
