"""The `fidelity` stage: have a twin read what is not stored of the source, and compare the served model with that."""

import asyncio
import importlib
from functools import partial

import nats.errors

from modelyard.artifacts import evaluation_store as series
from modelyard.artifacts.evaluation_store import EvaluationStore, Series
from modelyard.broker.connection import Broker
from modelyard.broker.rpc.datasets import BUNDLED_SUBJECT, BundledAnswer, BundledRequest
from modelyard.domain.evaluations.addresses import address_of
from modelyard.domain.evaluations.dataset import BUNDLED, Dataset
from modelyard.domain.evaluations.fidelity import Fidelity, Measurement
from modelyard.domain.evaluations.records import Logprobs
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import OutageError, SubmissionError, TransientError
from modelyard.inference.waking import in_evaluation
from modelyard.workers.stage import NotYet
from modelyard_evaluator.blocks import Blocks
from modelyard_evaluator.buckets import Buckets
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.entrants import Unusable, require_live
from modelyard_evaluator.fidelity.reading import logprobs_of
from modelyard_evaluator.fidelity.texts import Text, texts_of
from modelyard_evaluator.fidelity.twins import LOOK_AGAIN, Twins, source_of
from modelyard_evaluator.job import without_quotes
from modelyard_evaluator.progress import Progress

_GATEWAY_TIMEOUT = 60


class Measurer:
    def __init__(
        self, broker: Broker, buckets: Buckets, store: EvaluationStore, engines: Engines, twins: Twins
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._store = store
        self._engines = engines
        self._twins = twins

    async def run(self, measurement: Measurement) -> Fidelity:
        name = measurement.submission_id
        try:
            with without_quotes("fidelity", submission=name), in_evaluation():
                return await self._measure(measurement)
        except Unusable as lost:
            if lost.submission_id != name:
                # The next look finds out why the twin has ended.
                raise NotYet from None
            raise SubmissionError("not_serving", str(lost), "Resubmit it with `fidelity: true`.") from None

    async def _measure(self, measurement: Measurement) -> Fidelity:
        progress = Progress(partial(self._buckets.measurements.update, measurement), measurement.progress)
        state = await self._when_serving(measurement.submission_id, progress)
        twin = await self._twins.when_checked(measurement, progress)
        dataset = await self._dataset(measurement)
        blocks = Blocks(self._store, self._buckets, dataset)
        async with blocks.opened():
            texts = await texts_of(self._engines.models, state, dataset, blocks)
            stored = [series.logprobs(source_of(state), address_of(block)) for block in texts.blocks]
            lacking = [number for number, of in enumerate(stored) if await blocks.read(of, number) is None]
            if lacking and twin is None:
                await self._twins.request(measurement, state, texts.params)
                raise NotYet(LOOK_AGAIN)
            progress.total = sum(map(len, texts.blocks))
            progress.begin_round(progress.total, progress.total + sum(len(texts.blocks[number]) for number in lacking))
            await progress.save(status="running")
            async with progress.reported():
                if twin:
                    progress.doing = f"Its twin {twin.submission_id} is reading the text."
                    for number in lacking:
                        await self._store_block(twin, texts.blocks[number], blocks, stored[number], number, progress)
                # The twin goes first, because there may be room for only one of the two.
                if measurement.twin:
                    await progress.save(twin=None)
                    await self._twins.release(measurement.twin)
                progress.doing = "It is reading the text."
                return await self._compare(state, texts.blocks, blocks, stored, dataset, progress)

    async def _when_serving(self, name: str, progress: Progress) -> State:
        """A twin that starts, or a text that is read, would spoil the profile."""
        state = await self._broker.events.state(name)
        require_live(state)
        if (uploaded := state.get(Uploaded)) and uploaded.kind != "chat":
            raise SubmissionError("not_a_chat_model", "A scorer predicts no tokens, so it has no fidelity.")
        if state.due:
            progress.doing = f"Waiting for its {state.due} stage."
            await progress.save()
            raise NotYet(LOOK_AGAIN)
        return state

    async def _dataset(self, measurement: Measurement) -> Dataset:
        find = partial(self._buckets.datasets.find, measurement.developer_uid, measurement.dataset)
        if measurement.dataset == BUNDLED and not await find():
            await self._have_bundled_stored(measurement.developer_uid)
        if dataset := await find():
            return dataset
        message = f"The dataset {measurement.dataset} was removed."
        raise SubmissionError("dataset_missing", message, "Add it, and measure again.")

    async def _have_bundled_stored(self, developer_uid: str) -> None:
        request = BundledRequest(developer_uid=developer_uid).model_dump_json().encode()
        try:
            answer = await self._broker.client.request(BUNDLED_SUBJECT, request, _GATEWAY_TIMEOUT)
        except (nats.errors.NoRespondersError, nats.errors.TimeoutError):
            message = "Only a gateway can store the bundled dataset, and none answers."
            raise OutageError("service_unavailable", message, "Start one with `modelyard serve gateway`.") from None
        if problem := BundledAnswer.model_validate_json(answer.data).problem:
            raise TransientError(problem.code, f"The bundled dataset cannot be stored. {problem.message}", problem.hint)

    async def _store_block(
        self, twin: State, texts: list[Text], blocks: Blocks, of: Series[Logprobs], number: int, progress: Progress
    ) -> None:
        # Another measurement with the same twin may have got there first.
        if await blocks.read(of, number) is None:
            await blocks.write(of, number, await self._read(twin, texts, progress))
        else:
            progress.advance(len(texts))

    async def _compare(
        self,
        state: State,
        texts: list[list[Text]],
        blocks: Blocks,
        stored: list[Series[Logprobs]],
        dataset: Dataset,
        progress: Progress,
    ) -> Fidelity:
        """What the served model expects is never stored, because the next measurement has to ask its engine again."""
        # NumPy is imported only now, so that an evaluator with nothing to do starts quickly.
        await asyncio.to_thread(importlib.import_module, "modelyard_evaluator.fidelity.figures")
        from modelyard_evaluator.fidelity.figures import compare, fidelity_of

        compared = []
        for number, block in enumerate(texts):
            pairs = zip(
                await blocks.require(stored[number], number), await self._read(state, block, progress), strict=True
            )
            compared += [await asyncio.to_thread(compare, source, served) for source, served in pairs if source.actual]
        return fidelity_of(compared, dataset.name, state.require(Uploaded).quantization)

    async def _read(self, state: State, texts: list[Text], progress: Progress) -> list[Logprobs]:
        """One text at a time, which costs the model's live chats little."""
        found = []
        for text in texts:
            found.append(await logprobs_of(self._engines, state, text, progress))
            progress.advance()
        return found
