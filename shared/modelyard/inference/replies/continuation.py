"""Continues a text or a list of tokens as it is, with no template, no reading of marks and no scorer."""

from collections.abc import Sequence
from typing import NamedTuple

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.engine_client import Candidate
from modelyard.inference.engine_options import Decoding
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.sampler import Sampler
from modelyard.inference.replies.spelling import Spelling
from modelyard.inference.reranking import by_logprob
from modelyard.inference.vocabulary import Piece, Vocabulary

_UNREAD = Candidate("", [], "length")


class Continuation(NamedTuple):
    prompt: Prompt
    candidates: list[Candidate]
    reading: Candidate = _UNREAD
    """The log-probabilities of the prompt's tokens after the first."""


def raw_prompt(vocabulary: Vocabulary, given: str | Sequence[int], params: GenerationParams) -> Prompt:
    """The caller writes the whole prompt here, so special tokens in a text are tokens. A long one loses its start."""
    opening = vocabulary.opening
    if isinstance(given, str):
        tokens = vocabulary.encode([Piece(given, True)])
        tokens = tokens if tokens[: len(opening)] == opening else opening + tokens
    else:
        tokens, spelling = list(given), Spelling(vocabulary)
        if tokens and not spelling.of(max(tokens)):
            message = f"The prompt has the token id {max(tokens)}, which the model's tokenizer does not have."
            raise SubmissionError("invalid_request", message, "Use the model's own tokenizer.")
    if not tokens:
        raise SubmissionError("invalid_request", "The prompt is empty.", "Send at least one token.")
    limit = params.input_limit
    if (dropped := len(tokens) - limit) <= 0:
        return Prompt(given if isinstance(given, str) else vocabulary.decode(tokens), tokens)
    if params.overflow == "refuse":
        message = f"The prompt has {len(tokens)} tokens, and {limit} fit."
        raise SubmissionError("context_length_exceeded", message, "Send less, or resubmit with a higher limit.")
    kept = opening[: limit - 1] if tokens[: len(opening)] == opening else []
    tokens = kept + tokens[len(kept) - limit :]
    return Prompt(vocabulary.decode(tokens), tokens, dropped)


def with_room(params: GenerationParams, prompt: Prompt) -> GenerationParams:
    """Where input and output share the context, the reply gets no more than the prompt leaves."""
    room = params.output_limit(len(prompt.tokens))
    return params if room == params.max_output_tokens else params.model_copy(update={"max_output_tokens": room})


async def continued(
    sampler: Sampler, prompt: Prompt, params: GenerationParams, decoding: Decoding, seed: int | None, n: int
) -> list[Candidate]:
    """The likeliest `n` of `best_of` candidates."""
    candidates = await sampler.complete(prompt.tokens, with_room(params, prompt), decoding, seed)
    return candidates if n == len(candidates) else [one for one, _ in by_logprob(candidates).candidates[:n]]
