"""The stress check: rounds of requests, one after another, until a round has no failure."""

import time
from typing import NamedTuple

from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import Checked, Deployed, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard.inference.engine_client import EngineClient, EngineError
from modelyard.inference.models import ServedModels
from modelyard.inference.vocabulary import Piece
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_checker.adapter_check import adapter_effect
from modelyard_checker.conversations import answered, conversations
from modelyard_checker.engine_wait import live_engine
from modelyard_checker.lengths import for_score, for_stress, with_params
from modelyard_checker.neighbours import engine_id_of
from modelyard_checker.report import Outcome, describe, report_of
from modelyard_checker.scoring import perplexity_text

_ADAPTER_TOKENS = 128


class Load(NamedTuple):
    requests: int
    timeout: float


def load_for(runtime: str, settings: Settings, *, only_adapter_is_new: bool = False) -> Load:
    usual = Load(5, 120) if runtime == "process" else Load(30, 20)
    requests = usual.requests // 5 if only_adapter_is_new else usual.requests
    return Load(settings.stress_requests or requests, settings.stress_timeout or usual.timeout)


class StressCheck:
    def __init__(self, models: ServedModels, settings: Settings) -> None:
        self._models = models
        self._settings = settings

    async def run(self, job: Job, *, only_adapter_is_new: bool) -> Checked:
        load = load_for(job.state.require(Deployed).runtime, self._settings, only_adapter_is_new=only_adapter_is_new)
        # A twin gets no chats, and holds its memory only for a short time.
        state, chats = await self._prepare(job.state, 1 if job.state.is_twin else load.requests)
        for number in range(1, self._settings.stress_rounds + 1):
            engine = await live_engine(self._models, job.state, job, self._settings.start_timeout)
            outcomes: list[Outcome] = []
            for chat in chats:
                job.report("checking", f"round {number}", len(outcomes), len(chats), "requests")
                outcomes.append(await self._ask(state, chat, load.timeout))
            report = report_of(outcomes, number)
            if not report.failures:
                job.report("checking", f"round {number}", len(chats), len(chats), "requests")
                job.log.info(f"Stress round {number}: {describe(report)}")
                return report.model_copy(update={"adapter_effect": await self._adapter_effect(job, engine, load)})
            cause = next(outcome.error for outcome in outcomes if outcome.error)
            job.log.warning(f"Stress round {number}: {describe(report)}. {cause}")
        raise SubmissionError(
            "stress_failed",
            f"All {number} stress rounds had failures; the last had {report.failures} of {report.requests}. {cause}",
            "If requests timed out, lower best_of or max_output_tokens, or raise MODELYARD_STRESS_TIMEOUT.",
        )

    async def _prepare(self, state: State, count: int) -> tuple[State, list[Chat]]:
        uploaded = state.require(Uploaded)
        as_read = answered if uploaded.kind == "scorer" else lambda chat: chat
        # This also loads the tokenizer and the template, so that loading does not count towards a request's time.
        shortest = await self._models.prepare(state, as_read(conversations(1, 0)[0]), for_score(uploaded))
        params = for_stress(uploaded, len(shortest.tokens))
        return with_params(state, params), list(map(as_read, conversations(count, params.max_input_tokens)))

    async def _adapter_effect(self, job: Job, engine: EngineClient, load: Load) -> float | None:
        uploaded = job.state.require(Uploaded)
        if uploaded.adapter is None:
            return None
        vocabulary = await self._models.vocabulary(job.state)
        tokens = [*vocabulary.opening, *vocabulary.encode([Piece(perplexity_text.TEXT, False)])]
        length = min(_ADAPTER_TOKENS, uploaded.generation_params.context_length - 1)
        effect = await adapter_effect(engine, engine.serving(engine_id_of(job.state)), tokens[:length], load.timeout)
        job.log.info(f"The adapter is applied: it changes a token's log-probability by {effect:.3g} on average")
        return effect

    async def _ask(self, state: State, chat: Chat, timeout: float) -> Outcome:
        ask = self._models.score if state.require(Uploaded).kind == "scorer" else self._models.reply
        started = time.perf_counter()
        try:
            await ask(state, chat, timeout)
        except EngineError as error:
            return Outcome(time.perf_counter() - started, error.message)
        return Outcome(time.perf_counter() - started)
