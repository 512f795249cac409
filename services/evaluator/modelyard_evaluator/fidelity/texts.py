"""The tokens that the source and the served model both read: each example's prompt, and then its reference reply."""

from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.evaluations.dataset import Dataset, Example
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.models import ServedModels
from modelyard_evaluator.blocks import Blocks
from modelyard_evaluator.entrants import Entrant
from modelyard_evaluator.likelihood import lead_in_of, reading_of
from modelyard_evaluator.replies import REFUSALS

_MOST_BLOCKS = 8
# It does not follow the recipe's lengths, so that recipes of one source read the same texts.
_CONTEXT = 1024
_SHORTEST_CHAT = Conversation([{"role": "user", "content": "Hi"}])


class Text(NamedTuple):
    tokens: list[int]
    counted: int
    """How many of the last tokens are compared. It is 0 for an example that the model refuses."""


class Texts(NamedTuple):
    blocks: list[list[Text]]
    params: GenerationParams
    """The lengths of an engine that can read them all."""


async def texts_of(models: ServedModels, state: State, dataset: Dataset, blocks: Blocks) -> Texts:
    """A dataset's order is a shuffle, so its first blocks are a fair sample."""
    own = state.require(Uploaded).generation_params
    shortest = len((await models.prepare(state, _SHORTEST_CHAT, own.model_copy(update={"overflow": None}))).tokens)
    # A template's own text cannot be truncated, so a long one gets room.
    context = min(own.context_length, _CONTEXT * (1 + 2 * shortest // _CONTEXT))
    reader = Entrant(state, GenerationParams(max_input_tokens=context - 1, max_output_tokens=1, best_of=1), None, "")
    lead_in = await lead_in_of(models, reader)
    found = [
        [await _text_of(models, reader, lead_in, example) for example in await blocks.examples(number)]
        for number in range(min(dataset.blocks, _MOST_BLOCKS))
    ]
    if not any(text.counted for block in found for text in block):
        message = f"The model's chat template or its context takes no conversation of the dataset {dataset.name}."
        raise SubmissionError("no_text", message, "Choose another dataset. `modelyard preview` shows the cause.")
    return Texts(found, reader.params)


async def _text_of(models: ServedModels, reader: Entrant, lead_in: str, example: Example) -> Text:
    """Without a reference reply, the prompt is all the text that there is."""
    try:
        if example.reference and (reading := await reading_of(models, reader, lead_in, example)):
            return Text(reading.tokens, reading.counted)
        tokens = list((await models.prepare(reader.state, example.chat, reader.params)).tokens)
    except SubmissionError as refusal:
        if refusal.code not in REFUSALS:
            raise
        return Text([], 0)
    return Text(tokens, max(len(tokens) - 1, 0))
