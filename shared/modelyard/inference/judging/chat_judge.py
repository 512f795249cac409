"""Shows a chat judge each pair of replies in both orders."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.evaluations.records import PairVerdict
from modelyard.inference.judging.answers import Said, share_of_first
from modelyard.inference.judging.question import question
from modelyard.inference.replies.sampler import all_of


@dataclass(frozen=True)
class ChatJudge:
    address: str
    """Of all that decides its verdicts."""
    criteria: str | None
    ask: Callable[[str], Awaitable[Said | None]]
    """Gives None for a question that does not fit the judge's context. No question is ever cut."""

    async def compare(self, chat: Chat | Conversation, candidate_reply: str, baseline_reply: str) -> PairVerdict:
        if candidate_reply.strip() == baseline_reply.strip():
            return PairVerdict(as_first=0.5, as_second=0.5, is_identical=True)
        orders = (candidate_reply, baseline_reply), (baseline_reply, candidate_reply)
        answers = await all_of(self.ask(question(chat, *order, self.criteria)) for order in orders)
        as_first, baselines = (share_of_first(said) if said else None for said in answers)
        return PairVerdict(
            as_first=as_first, as_second=None if baselines is None else 1 - baselines, is_too_long=None in answers
        )
