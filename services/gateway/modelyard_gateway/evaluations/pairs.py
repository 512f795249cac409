"""A candidate's replies beside the baseline's, with the judge's verdict on each pair, as the evaluator stored them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from modelyard.artifacts import evaluation_store as series
from modelyard.artifacts.evaluation_store import EvaluationStore, Item, Series
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.domain.evaluations.leads import lead_by_likelihood, lead_by_score, lead_by_verdict
from modelyard.domain.evaluations.records import Likelihood, PairVerdict, StoredReply
from modelyard.inference.replies.sampler import all_of
from modelyard_gateway.context import Context
from modelyard_gateway.http.errors import Refusal

T = TypeVar("T")
BLOCKS_AT_ONCE = 4


class PairSide(BaseModel):
    model: str
    reply: StoredReply
    score: float | None
    """By a scorer."""
    bits_per_byte: float | None
    """Of the reference reply, if there is no judge."""


class ReplyPair(BaseModel):
    row: int
    messages: list[dict[str, Any]]
    reference: str | None
    baseline: PairSide
    candidate: PairSide
    share: float | None
    """The candidate's share of the win. Null if the pair has no verdict."""
    verdict: PairVerdict | None
    """A chat judge's, in both orders."""


class Judgment(NamedTuple):
    share: float | None = None
    lead: float | None = None
    verdict: PairVerdict | None = None
    scores: tuple[float | None, float | None] = (None, None)
    """The baseline's and the candidate's, as are the bits per byte."""
    bits_per_byte: tuple[float | None, float | None] = (None, None)


@dataclass(frozen=True)
class StoredPairs:
    """A model that is evaluated alone is its own candidate, so that its replies can still be read."""

    store: EvaluationStore
    evaluation: Evaluation

    @classmethod
    async def open(cls, context: Context, evaluation: Evaluation) -> "StoredPairs":
        pairs, dataset = cls(context.evaluation_store, evaluation), evaluation.dataset
        if all(one.digest != dataset.digest for one in await context.buckets.datasets.of(dataset.developer_uid)):
            raise pairs.gone()
        return pairs

    @property
    def counts(self) -> dict[str, int]:
        """Each candidate's pairs, the best model first. The store may hold more of them, from other evaluations."""
        evaluation = self.evaluation
        models = evaluation.result.models if evaluation.result else {}
        return {name: one.tried for name, one in models.items() if name != evaluation.baseline or len(models) == 1}

    def candidate(self, name: str | None) -> str:
        """By default the best."""
        counts, evaluation = self.counts, self.evaluation
        if not counts:
            message = f"{evaluation.evaluation_id} is {evaluation.status}, and has compared no replies."
            raise Refusal(
                "no_verdict", message, "Wait for its first result." if evaluation.is_open else "Run it again."
            )
        if name is not None and name not in counts:
            message = f"{name[:80]!r} is not a candidate of {evaluation.evaluation_id}."
            raise Refusal("not_found", message, f"Choose one of {', '.join(counts)}.")
        return name or next(iter(counts))

    async def block(self, model: str, block: int) -> list[ReplyPair]:
        """The block's pairs, as far as the evaluation took this model."""
        baseline = self.evaluation.baseline
        examples, replies, judgments = await asyncio.gather(
            self._require(series.EXAMPLES, block), self.replies(model, block), self.judgments(model, block)
        )
        pairs = []
        for example, both, judgment in zip(examples, replies, judgments, strict=False):
            first, second = (
                PairSide(model=name, reply=reply, score=score, bits_per_byte=bits)
                for name, reply, score, bits in zip(
                    (baseline, model), both, judgment.scores, judgment.bits_per_byte, strict=True
                )
            )
            pair = ReplyPair(
                row=example.row,
                messages=[dict(turn) for turn in Conversation.of(example.chat).messages],
                reference=example.reference,
                baseline=first,
                candidate=second,
                share=judgment.share,
                verdict=judgment.verdict,
            )
            pairs.append(pair)
        return pairs

    async def replies(self, model: str, block: int) -> list[tuple[StoredReply, StoredReply]]:
        """The baseline's and the candidate's."""
        return await self._both(series.replies, model, block)

    async def judgments(self, model: str, block: int) -> list[Judgment]:
        evaluation, size = self.evaluation, self._size(model, block)
        judge, addresses = evaluation.judge_address or "", evaluation.addresses
        if evaluation.judge.kind == "likelihood":
            found = [_by_likelihood(*one) for one in await self._both(series.likelihoods, model, block)]
        elif evaluation.judge.kind == "scorer":
            found = [_by_score(*one) for one in await self._both(lambda of: series.scores(judge, of), model, block)]
        elif model == evaluation.baseline:
            found = [Judgment()] * size
        else:
            verdicts = series.verdicts(judge, addresses[evaluation.baseline], addresses[model])
            found = list(map(_by_verdict, (await self._require(verdicts, block))[:size]))
        return [one._replace(share=None, lead=None) for one in found] if model == evaluation.baseline else found

    def gone(self) -> Refusal:
        name = self.evaluation.dataset.name
        message = f"The dataset {name} was removed or replaced, and this evaluation's replies and votes went with it."
        return Refusal("dataset_missing", message, "Add the dataset, and evaluate again.")

    def _size(self, model: str, block: int) -> int:
        return min(BLOCK, self.counts[model] - block * BLOCK)

    async def _both(self, of: Callable[[str], Series[Item]], model: str, block: int) -> list[tuple[Item, Item]]:
        addresses = (self.evaluation.addresses[name] for name in (self.evaluation.baseline, model))
        baseline, candidate = await all_of(self._require(of(address), block) for address in addresses)
        return list(zip(baseline, candidate, strict=True))[: self._size(model, block)]

    async def _require(self, of: Series[Item], block: int) -> list[Item]:
        if (items := await self.store.read(self.evaluation.dataset, of, block)) is None:
            raise self.gone()
        return items


def blocks_for(examples: int) -> range:
    return range(-(-examples // BLOCK))


async def read_each(read: Callable[[int], Awaitable[T]], blocks: Sequence[int]) -> list[T]:
    """A few at a time, which limits the memory and leaves threads for other requests."""
    found: list[T] = []
    for start in range(0, len(blocks), BLOCKS_AT_ONCE):
        found += await all_of(map(read, blocks[start : start + BLOCKS_AT_ONCE]))
    return found


def _by_verdict(verdict: PairVerdict | None) -> Judgment:
    lead = lead_by_verdict(verdict)
    return Judgment(None if lead is None else round(0.5 + lead, 9), lead, verdict)


def _by_score(baseline: float | None, candidate: float | None) -> Judgment:
    lead = lead_by_score(baseline, candidate)
    return Judgment(_whole_share(lead), lead, scores=(baseline, candidate))


def _by_likelihood(baseline: Likelihood | None, candidate: Likelihood | None) -> Judgment:
    first, second = (one.bits / one.size if one and one.size else None for one in (baseline, candidate))
    lead = lead_by_likelihood(baseline, candidate)
    return Judgment(_whole_share(lead), lead, bits_per_byte=(first, second))


def _whole_share(lead: float | None) -> float | None:
    return None if lead is None else 0.5 if lead == 0 else float(lead > 0)
