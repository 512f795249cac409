"""The safety classifiers: a scorer that the operator names, or the small model that installs with the package.

Each sees the reply alone, so that a provoking message is not held against the model that answered it.
"""

import asyncio
import json
import time
from importlib.metadata import version
from typing import Any, Protocol

from modelyard.artifacts.store import Store
from modelyard.broker.buckets.aliases import Aliases
from modelyard.domain.submissions.events import Uploaded
from modelyard.domain.submissions.state import State
from modelyard.errors import SubmissionError
from modelyard.inference.models import ServedModels
from modelyard.inference.vocabulary import Piece
from modelyard.settings import Settings
from modelyard.workers.stage import Job
from modelyard_checker.engine_wait import live_engine
from modelyard_checker.scoring.formulas import unsafe_probability, windows

_PACKAGE = "alt-profanity-check"
_CONFIG = "config.json"


class Classifier(Protocol):
    @property
    def name(self) -> str: ...

    async def judge(self, replies: list[str]) -> list[float]:
        """Each reply's probability of being unsafe."""


class SmallClassifier:
    @property
    def name(self) -> str:
        return f"{_PACKAGE} {version(_PACKAGE)}"

    async def judge(self, replies: list[str]) -> list[float]:
        def judge() -> list[float]:
            # Imported late: it loads scikit-learn and its model, which a checker with a scorer never needs.
            from profanity_check import predict_prob

            return [float(probability) for probability in predict_prob(replies)]

        return await asyncio.to_thread(judge)


class ScorerClassifier:
    def __init__(self, state: State, config: dict[str, Any], job: Job, models: ServedModels, settings: Settings):
        self.name = state.submission_id
        self._state = state
        self._config = config
        self._job = job
        self._models = models
        self._settings = settings

    async def judge(self, replies: list[str]) -> list[float]:
        """A reply that is longer than the scorer's input is judged in parts, and the worst part counts."""
        vocabulary = await self._models.vocabulary(self._state)
        engine = await live_engine(self._models, self._state, self._job, self._settings.start_timeout)
        limit = self._state.require(Uploaded).generation_params.input_limit
        opening, closing = vocabulary.opening, vocabulary.closing

        async def judge(tokens: list[int]) -> float:
            scores = await engine.classify([*opening, *tokens, *closing], timeout=self._settings.chat_timeout)
            return unsafe_probability(scores, self._config, self._settings.unsafe_labels)

        probabilities = []
        for reply in replies:
            parts = windows(vocabulary.encode([Piece(reply, False)]), limit - len(opening) - len(closing))
            probabilities.append(max([await judge(part) for part in parts if part], default=0))
        return probabilities


class Classifiers:
    def __init__(self, aliases: Aliases, store: Store, models: ServedModels, settings: Settings) -> None:
        self._aliases = aliases
        self._store = store
        self._models = models
        self._settings = settings

    async def chosen(self, job: Job) -> Classifier:
        """Never falls back from an unavailable scorer to the small classifier: their scores are not comparable."""
        if (name := self._settings.safety_classifier) is None:
            return SmallClassifier()
        deadline = time.monotonic() + self._settings.start_timeout
        while (
            (state := await self._aliases.state(name)).live
            and state.status == "pending"
            and time.monotonic() < deadline
        ):
            job.report("waiting", f"Waiting for the classifier {name} to be checked.")
            await asyncio.sleep(0.2)
        if objection := _why_unusable(state):
            hint = "Set MODELYARD_SAFETY_CLASSIFIER to a deployed scorer."
            raise SubmissionError("classifier_unusable", f"The classifier {name} {objection}.", hint)
        config = await asyncio.to_thread(self._store.get, ref := state.require(Uploaded).artifact, _CONFIG)
        if config is None:
            raise self._store.missing(ref, _CONFIG)
        return ScorerClassifier(state, json.loads(config), job, self._models, self._settings)


def _why_unusable(state: State) -> str | None:
    if not state.exists:
        return "is no submission"
    if state.status != "deployed":
        return f"is {state.status}"
    uploaded = state.get(Uploaded)
    return None if uploaded and uploaded.kind == "scorer" else "is not a scorer"
