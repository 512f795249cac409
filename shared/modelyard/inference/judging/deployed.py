"""Asks a deployed chat model for a verdict. Of its recipe only the prompt format and the context's length count."""

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.engine_options import MAX_TOP_LOGPROBS
from modelyard.inference.judging.answers import Said, SaidToken
from modelyard.inference.models import ServedModels
from modelyard.inference.replies.options import Options
from modelyard.inference.replies.spelling import Spelling

# Enough to tell the verdict `A` from a sentence that starts with that word.
_ANSWER_TOKENS = 12
_REASONING_TOKENS = 4096


def judging_params(recipe: Recipe) -> GenerationParams:
    context = recipe.generation_params.context_length
    reasons = "reasoning" in recipe.supports
    kept = context // 4 if reasons else _ANSWER_TOKENS
    output = _REASONING_TOKENS if reasons else _ANSWER_TOKENS
    return GenerationParams(
        temperature=0,
        best_of=1,
        stopping_words=[],
        overflow="refuse",
        max_context_tokens=context,
        max_input_tokens=max(context - min(kept, output), 1),
        max_output_tokens=output,
    )


async def ask_deployed(models: ServedModels, state: State, timeout: float, question: str) -> Said | None:
    chat = Conversation([{"role": "user", "content": question}])
    params = judging_params(state.require(Uploaded).recipe)
    try:
        answer = await models.answer(state, chat, params, timeout, Options(top_logprobs=MAX_TOP_LOGPROBS))
    except SubmissionError as error:
        if error.code == "context_length_exceeded":
            return None
        raise
    written, spell = answer.candidates[0][0], Spelling(await models.vocabulary(state)).of
    tokens = [
        SaidToken(spell(token.id), [(spell(other), logprob) for other, logprob in token.top.items()])
        for token in written.tokens
    ]
    return Said(written.text, written.finish_reason == "length", tokens)
