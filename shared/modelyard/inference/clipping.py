"""Drops the parts of a long chat that are far outside the token limit, so that they are never tokenized."""

from modelyard.domain.chat.messages import Chat, Message
from modelyard.inference.vocabulary import Vocabulary

# A first guess at the characters that hold twice the limit.
_CHARACTERS_A_TOKEN = 12
# Tokens near a cut can differ from those of the whole text.
_MARGIN = 64


def clipped(chat: Chat, vocabulary: Vocabulary, budget: int) -> Chat:
    """The result gives the same prompt. Memory and prompt keep their start, and the history keeps its end."""
    guess = _CHARACTERS_A_TOKEN * (budget + _MARGIN)
    if chat.size <= 2 * guess:
        return chat

    def enough(text: str, *, at_end: bool = False) -> int:
        length = guess
        while (
            length < len(text) and vocabulary.count(text[-length:] if at_end else text[:length]) < 2 * budget + _MARGIN
        ):
            length *= 2
        return length

    # Memory and prompt are cut to one length, so neither may be shorter than the other needs.
    head = max(enough(chat.memory), enough(chat.prompt))
    left = enough("".join([one.message for one in chat.chat_history]), at_end=True)
    history: list[Message] = []
    for one in reversed(chat.chat_history):
        history.append(one if len(one.message) <= left else one.model_copy(update={"message": one.message[-left:]}))
        if (left := left - len(one.message)) <= 0:
            break
    return chat.model_copy(
        update={"memory": chat.memory[:head], "prompt": chat.prompt[:head], "chat_history": history[::-1]}
    )
