"""How many bits a model needs for a reference reply, after the prompt that it would be given to write one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation, with_answer
from modelyard.domain.evaluations.dataset import Example
from modelyard.domain.evaluations.records import Likelihood
from modelyard.domain.submissions.events import Uploaded
from modelyard.errors import SubmissionError
from modelyard.inference.models import ServedModels
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.marks import REASONING_MARKS
from modelyard.inference.replies.sampler import Sampler
from modelyard.inference.vocabulary import Piece, Vocabulary
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.entrants import Entrant
from modelyard_evaluator.progress import Progress
from modelyard_evaluator.replies import REFUSALS

_SAMPLE = Conversation([{"role": "user", "content": "Hi"}])
_SAMPLE_REPLY = "Zq7"
# In characters. No token spans more of the prompt's end than this.
_TAIL = 64
# No token is longer than this many characters, in practice, so what lies beyond need not be tokenized.
_CHARACTERS_A_TOKEN = 32


class Reading(NamedTuple):
    tokens: list[int]
    counted: int
    """How many of the last tokens hold the reference."""
    size: int
    """The bytes of the reference that they hold."""


def joined(vocabulary: Vocabulary, prompt: Prompt, lead_in: str, reference: str) -> Reading:
    """The reference is tokenized with the end of the prompt, as in training: a space before it joins its first word."""
    tail = [Piece(prompt.text[-_TAIL:], True)]
    alone, before = vocabulary.encode(tail), vocabulary.encode([*tail, Piece(lead_in, True)])
    whole = vocabulary.encode([*tail, Piece(lead_in, True), Piece(reference, False)])
    kept = _shared(alone, whole)
    tokens = prompt.tokens[: max(len(prompt.tokens) - len(alone) + kept, 1)] + whole[kept:]
    return Reading(tokens, min(len(whole) - _shared(before, whole), len(tokens) - 1), len(reference.encode()))


async def lead_in_of(models: ServedModels, entrant: Entrant) -> str:
    """What stands between a prompt and the first word of an answer, such as a space or an empty piece of reasoning."""
    try:
        opened = (await models.prepare(entrant.state, _SAMPLE)).text
        answered = (await models.prepare(entrant.state, with_answer(_SAMPLE, _SAMPLE_REPLY))).text
    except SubmissionError:
        return ""
    before, found, _ = answered.partition(_SAMPLE_REPLY)
    if found and before.startswith(opened):
        return before.removeprefix(opened)
    template = entrant.state.require(Uploaded).chat_template
    marks = REASONING_MARKS.get(template.reasoning_format or "") if template else None
    if marks and opened.rstrip().endswith(marks.opening.strip()):
        return marks.closing + marks.before_answer
    return marks.before_answer if marks else ""


async def reading_of(models: ServedModels, entrant: Entrant, lead_in: str, example: Example) -> Reading | None:
    """If both do not fit the context, the prompt gives up to half of it, and then the reference loses its end."""
    params, vocabulary = entrant.params, await models.vocabulary(entrant.state)
    # The context must also hold one token of reply.
    limit = params.context_length - 1
    reference = (example.reference or "").strip()[: limit * _CHARACTERS_A_TOKEN]
    prompt = await models.prepare(entrant.state, example.chat)
    reading = joined(vocabulary, prompt, lead_in, reference)
    room = max(len(prompt.tokens) - (len(reading.tokens) - limit), limit // 2, 1)
    if room < len(prompt.tokens):
        shorter = params.model_copy(update={"max_input_tokens": room, "overflow": "truncate"})
        prompt = await models.prepare(entrant.state, example.chat, shorter)
        reading = joined(vocabulary, prompt, lead_in, reference)
    while reference and (excess := len(reading.tokens) - limit) > 0:
        starts = vocabulary.token_starts(reference)
        reference = reference[: starts[-excess]] if excess < len(starts) else ""
        reading = joined(vocabulary, prompt, lead_in, reference)
    return reading if reference and reading.counted else None


async def likelihood_of(
    engines: Engines, entrant: Entrant, lead_in: str, progress: Progress, example: Example
) -> Likelihood | None:
    """None if there is no reference, or if the model refuses the chat."""
    if not example.reference:
        return None
    try:
        reading = await reading_of(engines.models, entrant, lead_in, example)
    except SubmissionError as refusal:
        if refusal.code not in REFUSALS:
            raise
        return None
    if reading is None:
        return None
    sampler = Sampler(engines.models.balancer, entrant.name, example.chat.opening, engines.timeout, ())
    weight = await engines.weight_of_reading(entrant.state)
    read = await engines.ask(entrant.state, weight, progress, partial(sampler.read, reading.tokens, 0))
    bits = -math.fsum(read.token_logprobs[-reading.counted :]) / math.log(2)
    return Likelihood(bits=bits, size=reading.size, is_cut=reading.size < len(example.reference.strip().encode()))


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common start."""
    return next(
        (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
