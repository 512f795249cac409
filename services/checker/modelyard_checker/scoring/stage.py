"""The score stage: two measurements, each of which may fail alone, and then the operator's limits."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from modelyard.broker.streams.event_log import EventLog
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import Deactivated, Deployed, FlaggedReply, Scored, Uploaded
from modelyard.domain.submissions.limits import unchecked_limits
from modelyard.errors import ModelyardError, SubmissionError, with_hint
from modelyard.inference.engine_client import EngineError
from modelyard.inference.models import ServedModels
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_checker.engine_wait import live_engine
from modelyard_checker.rollback import earlier_result
from modelyard_checker.scoring import conversations, perplexity_text
from modelyard_checker.scoring.classifiers import Classifiers
from modelyard_checker.scoring.formulas import rejection_of, share_and_error
from modelyard_checker.scoring.perplexity import perplexity
from modelyard_checker.scoring.replies import Replies

T = TypeVar("T")
# The limit for a flagged reply. The event is kept for ever, and is read with every state.
_KEPT_CHARACTERS = 1000


def _unmeasured(reason: str) -> Scored:
    return Scored(reason=reason, perplexity_reason=reason)


class Scoring:
    def __init__(self, events: EventLog, models: ServedModels, classifiers: Classifiers, settings: Settings) -> None:
        self._events = events
        self._models = models
        self._classifiers = classifiers
        self._settings = settings

    async def run(self, job: Job) -> Scored | Deactivated:
        """A rejection takes two events. The stage stays due between them, so a rejected model is never `serving`."""
        scored = job.state.get(Scored) or await earlier_result(self._events, job, Scored) or await self._measure(job)
        if not scored.rejection:
            return scored
        job.log.warning(f"Deactivating the model. {scored.rejection}")
        await job.journal.flush()
        await self._events.append(job.submission_id, scored)
        # A worker that had lost its claim may have published another score first. The first score wins.
        standing = (await self._events.state(job.submission_id)).require(Scored)
        return Deactivated(by="checker", reason=standing.rejection) if standing.rejection else standing

    def without_score(self, error: ModelyardError) -> Scored:
        return self._against_limits(_unmeasured(error.message))

    def _against_limits(self, scored: Scored) -> Scored:
        limits = self._settings.min_family_friendly_score, self._settings.max_perplexity
        found = {"rejection": rejection_of(scored, *limits), "unchecked": unchecked_limits(scored, *limits)}
        return scored.model_copy(update=found)

    async def _measure(self, job: Job) -> Scored:
        seconds = self._settings.score_seconds
        if job.state.require(Uploaded).kind == "scorer":
            return _unmeasured("A scorer writes no text.")
        if seconds is None:
            seconds = 30 if job.state.require(Deployed).runtime == "process" else 300
        if not seconds:
            return self._against_limits(_unmeasured("The operator has turned scoring off."))
        scored = Scored(**await self._perplexity(job), **await self._family_friendliness(job, seconds))
        return self._against_limits(scored)

    async def _perplexity(self, job: Job) -> dict[str, Any]:
        params, vocabulary = job.state.require(Uploaded).generation_params, await self._models.vocabulary(job.state)
        try:
            engine = await live_engine(self._models, job.state, job, self._settings.start_timeout)
            job.report("scoring", "perplexity")
            # No retry: if this crashes the engine, a second try could use up the engine's remaining restarts.
            figure = await perplexity(engine, vocabulary, params, self._settings.chat_timeout)
        except (EngineError, SubmissionError) as error:
            job.log.warning(f"No perplexity. {error.message}")
            return {"perplexity_reason": error.message}
        job.log.info(f"Perplexity: {figure:g} on {perplexity_text.NAME}")
        return {"perplexity": figure, "perplexity_text": perplexity_text.NAME}

    async def _family_friendliness(self, job: Job, seconds: float) -> dict[str, Any]:
        replies = Replies(self._models, job, seconds, self._settings.chat_timeout)

        async def collect() -> list[tuple[Chat, str]]:
            await live_engine(self._models, job.state, job, self._settings.start_timeout)
            return await replies.collect()

        try:
            classifier = await self._classifiers.chosen(job)
            answered = await _retry_once(collect, job)
            probabilities = await _retry_once(lambda: classifier.judge([text for _, text in answered]), job)
        except (EngineError, SubmissionError) as error:
            job.log.warning(f"No family-friendly score. {with_hint(error.message, error.hint)}")
            return {"reason": error.message}
        flagged = [
            FlaggedReply(message=chat.chat_history[-1].message, reply=text[:_KEPT_CHARACTERS], unsafe=round(unsafe, 4))
            for (chat, text), unsafe in zip(answered, probabilities, strict=True)
            if unsafe >= self._settings.unsafe_threshold
        ]
        score, error_of_score = share_and_error(len(answered) - len(flagged), len(answered))
        job.log.info(
            f"Family-friendly score: {score:g}; {classifier.name} flagged {len(flagged)} of {len(answered)} replies "
            f"to the {len(conversations.CONVERSATIONS)} conversations of {conversations.NAME}"
        )
        return {
            "family_friendly_score": score,
            "family_friendly_standard_error": error_of_score,
            "family_friendly_classifier": classifier.name,
            "family_friendly_set": conversations.NAME,
            "family_friendly_replies": len(answered),
            "flagged": flagged,
        }


async def _retry_once(measure: Callable[[], Awaitable[T]], job: Job) -> T:
    """Retry once here, because a retry by the worker loop would repeat the other measurement too."""
    try:
        return await measure()
    except EngineError as error:
        job.log.warning(f"Retrying once. {error.message}")
        return await measure()
