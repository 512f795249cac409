"""Turns conversations into tokens, with the code that builds a served model's prompts. Runs in a child process."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard.inference.prompter import Prompter
from modelyard.inference.vocabulary import Vocabulary
from modelyard_uploader.planning.calibration import MAX_TOKENS

# A template may use 2 s of CPU time before it fails, so it does not get to fail for every conversation.
_REFUSALS_IN_A_ROW = 32


class Prompts(NamedTuple):
    tokens: list[list[int]]
    refused: int
    """How many conversations the template did not take."""


async def prompts_of(tokenizer: bytes, recipe: Recipe, chats: Sequence[Chat | Conversation], length: int) -> Prompts:
    """A conversation of more than `length` tokens is cut as a chat would be."""
    vocabulary = Vocabulary(tokenizer.decode())
    recipe = recipe._replace(generation_params=GenerationParams(max_input_tokens=length))
    tokens: list[list[int]] = []
    refused, in_a_row, total, cause = 0, 0, 0, ""
    with closing(Prompter()) as prompter:
        for chat in chats:
            try:
                prompt = await prompter.build(vocabulary, recipe, chat)
            except SubmissionError as refusal:
                # The message may quote the conversation, which must not enter an event.
                refused, in_a_row, cause = refused + 1, in_a_row + 1, refusal.code
                if in_a_row == _REFUSALS_IN_A_ROW:
                    break
                continue
            in_a_row, total = 0, total + len(prompt.tokens)
            if total > MAX_TOKENS:
                break
            tokens.append(prompt.tokens)
    if not tokens:
        raise SubmissionError(
            "calibration_failed",
            f"None of the first {refused} conversations to calibrate on can be made into a prompt ({cause}).",
            "Try one of them with `modelyard preview`, and name another dataset as `calibration`.",
        )
    return Prompts(tokens, refused)
