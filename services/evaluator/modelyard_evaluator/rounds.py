"""One round: the models answer some more examples, engine by engine, and then the judge sees their replies."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from modelyard.artifacts import evaluation_store as series
from modelyard.domain.evaluations.dataset import BLOCK, Example
from modelyard.domain.evaluations.evaluation import Evaluation
from modelyard.domain.evaluations.records import PairVerdict, StoredReply
from modelyard.domain.submissions.state import State
from modelyard.inference.judging.chat_judge import ChatJudge
from modelyard.inference.judging.judges import Judge
from modelyard.inference.judging.scorer import ScorerJudge
from modelyard.inference.replies.sampler import all_of
from modelyard_evaluator.blocks import Blocks
from modelyard_evaluator.engines import Engines, engine_id_of
from modelyard_evaluator.entrants import Entrant
from modelyard_evaluator.likelihood import lead_in_of, likelihood_of
from modelyard_evaluator.progress import Progress
from modelyard_evaluator.replies import reply_to
from modelyard_evaluator.tally import Tally, shape_of

T = TypeVar("T")
Step = Callable[[], Awaitable[None]]
"""It fills one block."""
# More examples than any engine takes at once, so that a block's slowest reply leaves no place in the batch empty.
_BLOCKS_AT_ONCE = 48


class Rounds:
    def __init__(
        self,
        evaluation: Evaluation,
        entrants: Mapping[str, Entrant],
        judge: Judge | None,
        judge_state: State | None,
        engines: Engines,
        blocks: Blocks,
        progress: Progress,
    ) -> None:
        dataset = evaluation.dataset
        self._has_references = dataset.references > 0
        # Reading a reference costs as much as a reply. Beside a judge it decides nothing, so one round is enough.
        self._reads_once = judge is not None and dataset.references == dataset.rows
        self._entrants, self._baseline = entrants, entrants[evaluation.baseline]
        self._judge, self._judge_state = judge, judge_state
        self._engines, self._blocks, self._progress = engines, blocks, progress
        self._by_address: dict[str, Tally] = defaultdict(Tally)
        self.tallies = {name: self._by_address[entrant.address] for name, entrant in entrants.items()}
        """Models with the same address share one."""

    async def observe(self, wanted: Mapping[str, int]) -> None:
        """Fills the tally of each of these models up to that many examples."""
        groups: dict[str, list[Step]] = defaultdict(list)
        sleepers: set[str] = set()
        # One model's steps stay together, so that a batch holds no more adapters than the engine has slots for.
        for entrant, examples in self._distinct(wanted):
            lacking = self._by_address[entrant.address].shapes.lacking(examples)
            groups[engine_id_of(entrant.state)] += [partial(self._reply, entrant, block) for block in lacking]
            sleepers |= set() if await self._engines.is_awake(entrant.state) else {engine_id_of(entrant.state)}
        # Readings come after all replies, because between them they would leave the batch nearly empty.
        for entrant, examples in self._distinct(wanted):
            groups[engine_id_of(entrant.state)] += await self._reading(entrant, examples)
        judging = self._judging(wanted)
        self._progress.begin_round(max(wanted.values()), BLOCK * (sum(map(len, groups.values())) + len(judging)))
        # Those that are awake go first, because there may be room for only one engine.
        await self._do("Writing replies.", [steps for name, steps in groups.items() if name not in sleepers])
        for name in sorted(sleepers):
            await self._do("Writing replies.", [groups[name]])
        await self._do("Judging replies.", [judging])

    def _distinct(self, wanted: Mapping[str, int]) -> Iterable[tuple[Entrant, int]]:
        by_count = sorted(wanted, key=wanted.__getitem__)
        return {self._entrants[name].address: (self._entrants[name], wanted[name]) for name in by_count}.values()

    async def _do(self, doing: str, queues: list[list[Step]]) -> None:
        async def work(steps: Iterable[Step]) -> None:
            for step in steps:
                await step()

        self._progress.doing = doing
        shared = [(iter(steps), min(len(steps), _BLOCKS_AT_ONCE)) for steps in queues]
        await all_of(work(steps) for steps, workers in shared for _ in range(workers))
        self._progress.waits.clear()

    async def _reading(self, entrant: Entrant, examples: int) -> list[Step]:
        tally = self._by_address[entrant.address]
        is_read = self._reads_once and bool(tally.likelihoods.blocks)
        if self._has_references and not is_read and (lacking := tally.likelihoods.lacking(examples)):
            lead_in = await lead_in_of(self._engines.models, entrant)
            return [partial(self._read, entrant, lead_in, block) for block in lacking]
        return []

    def _judging(self, wanted: Mapping[str, int]) -> list[Step]:
        judge = self._judge
        if isinstance(judge, ScorerJudge):
            lacking: dict[int, list[str]] = defaultdict(list)
            for entrant, examples in self._distinct(wanted):
                for block in self._by_address[entrant.address].scores.lacking(examples):
                    lacking[block].append(entrant.address)
            return [partial(self._score, judge, addresses, block) for block, addresses in lacking.items()]
        if isinstance(judge, ChatJudge):
            candidates = {name: examples for name, examples in wanted.items() if name != self._baseline.name}
            return [
                partial(self._compare, judge, entrant.address, block)
                for entrant, examples in self._distinct(candidates)
                for block in self._by_address[entrant.address].verdicts.lacking(examples)
            ]
        return []

    async def _reply(self, entrant: Entrant, block: int) -> None:
        ask = partial(reply_to, self._engines, entrant, self._progress)
        replies = await self._each(series.replies(entrant.address), block, lambda example, _: ask(example))
        self._by_address[entrant.address].shapes.blocks[block] = list(map(shape_of, replies))

    async def _read(self, entrant: Entrant, lead_in: str, block: int) -> None:
        ask = partial(likelihood_of, self._engines, entrant, lead_in, self._progress)
        found = await self._each(series.likelihoods(entrant.address), block, lambda example, _: ask(example))
        self._by_address[entrant.address].likelihoods.blocks[block] = found

    async def _compare(self, judge: ChatJudge, address: str, block: int) -> None:
        own, baselines = await self._replies([address, self._baseline.address], block)

        async def compare(example: Example, place: int) -> PairVerdict | None:
            one, other = own[place], baselines[place]
            if one.error is not None or other.error is not None:
                return None
            request = partial(judge.compare, example.chat, one.text, other.text)
            # Equal replies are a tie that needs no engine, so they wake none.
            return await (request() if one.text.strip() == other.text.strip() else self._ask_judge(2, request))

        verdicts = series.verdicts(judge.address, self._baseline.address, address)
        self._by_address[address].verdicts.blocks[block] = await self._each(verdicts, block, compare)

    async def _score(self, judge: ScorerJudge, addresses: list[str], block: int) -> None:
        """One request scores all the replies to an example."""
        stored = await all_of(self._blocks.read(series.scores(judge.address, one), block) for one in addresses)
        scores = {address: found for address, found in zip(addresses, stored, strict=True) if found is not None}

        async def score(example: Example, replies: Iterable[StoredReply]) -> list[float | None]:
            texts = [reply.text for reply in replies if reply.error is None]
            found = iter(await self._ask_judge(len(texts), partial(judge.score, example.chat, texts)) if texts else ())
            return [next(found) if reply.error is None else None for reply in replies]

        if missing := [address for address in addresses if address not in scores]:
            by_example = zip(*await self._replies(missing, block), strict=True)
            rows = await all_of(map(score, await self._blocks.examples(block), by_example))
            scores |= dict(zip(missing, map(list, zip(*rows, strict=True)), strict=True))
            await all_of(self._blocks.write(series.scores(judge.address, one), block, scores[one]) for one in missing)
        for address, found in scores.items():
            self._by_address[address].scores.blocks[block] = found
        self._progress.advance(BLOCK)

    async def _ask_judge(self, inputs: int, request: Callable[[], Awaitable[T]]) -> T:
        """An external judge has limits of its own."""
        state = self._judge_state
        return await (self._engines.ask(state, inputs, self._progress, request) if state else request())

    async def _replies(self, addresses: list[str], block: int) -> list[list[StoredReply]]:
        return await all_of(self._blocks.require(series.replies(address), block) for address in addresses)

    async def _each(self, of: series.Series[T], block: int, make: Callable[[Example, int], Awaitable[T]]) -> list[T]:
        """The stored block, or else an item for each of its examples and its place, which is then stored."""

        async def counted(place: int, example: Example) -> T:
            item = await make(example, place)
            self._progress.advance()
            return item

        if (items := await self._blocks.read(of, block)) is not None:
            self._progress.advance(BLOCK)
            return items
        items = await all_of(counted(*one) for one in enumerate(await self._blocks.examples(block)))
        await self._blocks.write(of, block, items)
        return items
