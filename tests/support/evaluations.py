"""Datasets and evaluations, as a gateway would leave them."""

import hashlib
from datetime import UTC, datetime

from modelyard.artifacts.evaluation_store import EXAMPLES, EvaluationStore
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.datasets import Datasets
from modelyard.broker.buckets.evaluations import Evaluations
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.evaluations.dataset import BLOCK, Dataset, Example
from modelyard.domain.evaluations.evaluation import Evaluation, JudgeRef
from tests.support.waiting import eventually

REFERENCE = "The lighthouse is closed."


class Evaluating:
    def __init__(self, broker, store):
        self.store = EvaluationStore(store)
        self.datasets = Datasets(broker.bucket(catalog.DATASETS))
        self.evaluations = Evaluations(broker.bucket(catalog.EVALUATIONS), broker.events)

    async def dataset(self, rows, reference=REFERENCE, name="chats"):
        chats = [Conversation([{"role": "user", "content": f"Private question {row}?"}]) for row in range(rows)]
        examples = [Example(row=row, chat=chat, reference=reference) for row, chat in enumerate(chats, 1)]
        content = EXAMPLES.block.dump_json(examples)
        dataset = Dataset(
            name=name,
            developer_uid="admin",
            digest=hashlib.sha256(content).hexdigest(),
            rows=rows,
            references=rows if reference else 0,
            size=len(content),
            created=datetime.now(UTC),
        )
        await self.datasets.put(dataset)
        for block in range(dataset.blocks):
            await self.store.write(dataset, EXAMPLES, block, examples[block * BLOCK :][:BLOCK])
        return dataset

    @staticmethod
    def evaluation(name, dataset, models, judge=("likelihood", None), **fields):
        return Evaluation(
            evaluation_id=name,
            developer_uid="admin",
            created=datetime.now(UTC),
            dataset=dataset,
            models=models,
            baseline=models[0],
            judge=JudgeRef(kind=judge[0], name=judge[1]),
            **fields,
        )

    async def start(self, *arguments, **fields):
        await self.evaluations.create(self.evaluation(*arguments, **fields))

    async def until(self, name, condition):
        async def reached():
            row = await self.evaluations.get(name)
            assert condition(row) or row.is_open, row
            return condition(row) and row

        return await eventually(reached, what=f"the evaluation {name}")

    async def saying(self, name, text):
        return await self.until(name, lambda row: text in row.progress.detail)

    async def ended(self, name, status="done"):
        return await self.until(name, lambda row: row.status == status)

    async def run(self, name, *arguments, **fields):
        await self.start(name, *arguments, **fields)
        return await self.ended(name)

    def stored(self, dataset):
        prefix = self.store.prefix(dataset)
        return [key.removeprefix(prefix) for key, _ in self.store.store.listed(prefix)]
