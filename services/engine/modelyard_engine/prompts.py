"""Turns text or token ids into a valid prompt for the model, or raises an error that says why not."""

from dataclasses import dataclass

from modelyard_engine.api import RequestError
from modelyard_engine.model.loading import Tokenizer

# No tokenizer packs this many characters into a token on average, so a longer text is refused unread.
_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    vocabulary: int
    context_length: int

    def read(self, given: str | list[int], add_special_tokens: bool, *, room_for_reply: bool = False) -> list[int]:
        limit = f"This model's maximum context length is {self.context_length} tokens"
        if isinstance(given, str):
            if len(given) > _CHARACTERS_PER_TOKEN * self.context_length:
                raise RequestError(f"{limit}, but the prompt has {len(given)} characters.")
            tokens: list[int] = self.tokenizer.encode(given, add_special_tokens=add_special_tokens, verbose=False)
        else:
            tokens = given
        if not tokens:
            raise RequestError("The prompt is empty.")
        if len(tokens) + room_for_reply > self.context_length:
            reply = ", which leaves no room for a reply" if room_for_reply else ""
            raise RequestError(f"{limit}, but the prompt has {len(tokens)}{reply}.")
        self.check(tokens, "the prompt")
        return tokens

    def check(self, tokens: list[int], where: str) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary:
                raise RequestError(f"Token id {token} in {where} is out of vocabulary (0 to {self.vocabulary - 1}).")
