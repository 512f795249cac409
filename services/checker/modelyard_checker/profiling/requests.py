"""Builds the profile's requests: of full length, and with nothing for a prefix cache to reuse."""

import random
from itertools import cycle, islice

from modelyard.domain.submissions.events import Uploaded
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.vocabulary import Piece, Vocabulary
from modelyard_checker.lengths import for_profile
from modelyard_checker.scoring import perplexity_text

# A prefix cache matches from the first token on, so a few random ones are enough. The rest is real text, which a
# mixture of experts routes as it would a chat.
_RANDOM_TOKENS = 8


class Requests:
    def __init__(self, uploaded: Uploaded, vocabulary: Vocabulary) -> None:
        self._is_scorer = uploaded.kind == "scorer"
        self._params = for_profile(uploaded).model_copy(update={"stopping_words": []})
        self._opening = vocabulary.opening
        self._closing = vocabulary.closing if self._is_scorer else []
        self._text = vocabulary.encode([Piece(perplexity_text.TEXT, False)]) or [0]

    async def send(self, engine: EngineClient, timeout: float) -> None:
        if self._is_scorer:
            await engine.classify(self._prompt(), timeout=timeout)
        else:
            await engine.complete(self._prompt(), self._params, timeout=timeout, ignore_eos=True)

    def _prompt(self) -> list[int]:
        length, start = self._params.max_input_tokens, random.randrange(len(self._text))
        body = [*random.choices(self._text, k=_RANDOM_TOKENS), *islice(cycle(self._text), start, start + length)]
        room = max(length - len(self._opening) - len(self._closing), 0)
        return [*self._opening, *body[:room], *self._closing][:length]
