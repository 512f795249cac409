"""Measures perplexity on a fixed text, as the engine computes it from the stored weights."""

from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.vocabulary import Piece, Vocabulary
from modelyard_checker.scoring import perplexity_text
from modelyard_checker.scoring.formulas import perplexity_of, windows

# An engine holds a row of logits for each token of a part. Usual tokenizers fit the whole text into one.
_LONGEST_PART = 512
_SHORTEST_PART = 16


async def perplexity(engine: EngineClient, vocabulary: Vocabulary, params: GenerationParams, timeout: float) -> float:
    # The context must also hold one token of reply.
    size = min(params.context_length - 1, _LONGEST_PART) - len(vocabulary.opening)
    if size < _SHORTEST_PART:
        message = f"A context of {params.context_length} tokens is too short to measure perplexity."
        raise SubmissionError("context_too_short", message, "Raise max_input_tokens.")
    logprobs: list[float] = []
    for part in windows(vocabulary.encode([Piece(perplexity_text.TEXT, False)]), size):
        logprobs += (await engine.prompt_logprobs([*vocabulary.opening, *part], timeout=timeout))[-len(part) :]
    return perplexity_of(logprobs)
