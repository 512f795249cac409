"""Has an engine read a text, and keeps what it expects at each counted token."""

from functools import partial

from modelyard.domain.evaluations.records import Logprobs
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError, TransientError
from modelyard.inference.engine_options import MAX_TOP_LOGPROBS
from modelyard.inference.replies.sampler import Sampler
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.fidelity.texts import Text
from modelyard_evaluator.progress import Progress


async def logprobs_of(engines: Engines, state: State, text: Text, progress: Progress) -> Logprobs:
    """It asks for no more alternatives than vLLM gives by default, so an engine needs no flag and no restart."""
    if not text.counted:
        return Logprobs(actual=[], top_tokens=[], top_logprobs=[])
    name = state.submission_id
    sampler = Sampler(engines.models.balancer, name, "", engines.timeout, ())
    request = partial(sampler.read, text.tokens, MAX_TOP_LOGPROBS)
    try:
        read = await engines.ask(state, await engines.weight_of_reading(state), progress, request)
    except TransientError as error:
        raise (_too_few(name) if error.code == "option_refused" else error) from None
    # A row also has the text's own token, however unlikely that is.
    rows = [
        sorted(row.items(), key=lambda one: -one[1])[:MAX_TOP_LOGPROBS] for row in read.top_logprobs[-text.counted :]
    ]
    if any(len(row) < MAX_TOP_LOGPROBS for row in rows):
        raise _too_few(name)
    return Logprobs(
        actual=read.token_logprobs[-text.counted :],
        top_tokens=[[token for token, _ in row] for row in rows],
        top_logprobs=[[logprob for _, logprob in row] for row in rows],
    )


def _too_few(name: str) -> SubmissionError:
    message = f"The engine of {name} does not give the {MAX_TOP_LOGPROBS} likeliest tokens at each place of a prompt."
    hint = "Do not lower vLLM's --max-logprobs. If an older release started the engine, submit the model again."
    return SubmissionError("option_refused", message, hint)
