"""One model's reply to one example, by its whole recipe."""

from functools import partial

from modelyard.domain.evaluations.dataset import Example
from modelyard.domain.evaluations.records import StoredReply
from modelyard.errors import SubmissionError, TransientError
from modelyard.inference.models import Answer, as_scored
from modelyard.inference.replies.options import Options
from modelyard.workers.stage import NotYet
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.entrants import Entrant, Unusable, without_scorer
from modelyard_evaluator.progress import Progress

REFUSALS = ("context_length_exceeded", "template_failed")
"""The errors that the same recipe would give again for the same chat. No other is stored."""


async def reply_to(engines: Engines, entrant: Entrant, progress: Progress, example: Example) -> StoredReply:
    """Every model gets the same seed for an example."""
    try:
        request = partial(_answer, engines, entrant, progress, example)
        answer = await engines.ask(entrant.state, entrant.params.best_of, progress, request)
    except SubmissionError as refusal:
        if refusal.code not in REFUSALS:
            raise
        return StoredReply(text="", error=refusal.message)
    best = answer.candidates[0][0]
    return StoredReply(
        text=as_scored(best),
        tokens=len(best.token_logprobs),
        is_cut_off=best.finish_reason == "length",
        dropped_input_tokens=answer.prompt.dropped,
    )


async def _answer(engines: Engines, entrant: Entrant, progress: Progress, example: Example) -> Answer:
    scorer = entrant.scorer
    if scorer:
        try:
            await engines.wait_for(scorer, progress)
        except Unusable:
            raise without_scorer(entrant.name, scorer.submission_id) from None
    options = Options(seed=example.row)
    answer = await engines.models.answer(entrant.state, example.chat, entrant.params, engines.timeout, options)
    if scorer and answer.degraded:
        # A live chat goes on without its reward model. Here that reply would be stored as the recipe's.
        message = f"The reward model of {entrant.name}, {scorer.submission_id}, gave no scores."
        raise TransientError("scorer_failed", message, f"See `modelyard logs {scorer.submission_id}`.")
    if scorer and answer.reward_model != scorer.submission_id:
        # Its alias has moved, so the model has another address now.
        raise NotYet
    return answer
