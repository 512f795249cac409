"""Has a scorer give each reply a number."""

from dataclasses import dataclass

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.scorers import reward_of
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard.inference.models import ServedModels
from modelyard.inference.reranking import scorer_prompt


@dataclass(frozen=True)
class ScorerJudge:
    address: str
    """Of all that decides its scores."""
    models: ServedModels
    state: State
    timeout: float

    async def score(self, chat: Chat | Conversation, replies: list[str]) -> list[float | None]:
        """None for a reply that the scorer cannot read whole, together with the message that it answers."""
        texts = dict.fromkeys(reply.strip() for reply in replies)
        inputs = {text: tokens for text in texts if (tokens := await self._input(chat, text))}
        if not inputs:
            return [None] * len(replies)
        scores = await self.models.balancer.call(
            self.state.submission_id,
            chat.opening,
            self.timeout,
            lambda engine, seconds: engine.classify_all(list(inputs.values()), timeout=seconds),
        )
        rewards = dict(zip(inputs, map(reward_of, scores), strict=True))
        return [rewards.get(reply.strip()) for reply in replies]

    async def _input(self, chat: Chat | Conversation, reply: str) -> list[int] | None:
        try:
            prompt = await scorer_prompt(self.models.prepare, self.state, chat, reply)
        except SubmissionError as error:
            if error.code == "context_length_exceeded":
                return None
            raise
        asked = [turn["content"].strip() for turn in Conversation.of(chat).messages if turn["role"] == "user"][-1:]
        is_whole = not prompt.dropped or all(text in prompt.text for text in (*asked, reply))
        return prompt.tokens if is_whole else None
