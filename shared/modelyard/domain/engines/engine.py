"""An engine: one set of weights with its settings, which submissions join and leave."""

from typing import Literal

from pydantic import BaseModel

from modelyard.domain.engines.cost import Meter
from modelyard.domain.engines.sizing import Fit, Hardware, as_cached, fit_of, rank_limit, tokens_in
from modelyard.domain.submissions.cold_start import ColdStart
from modelyard.domain.submissions.events import Adapter, ArtifactRef, Uploaded
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.recipe import ModelKind
from modelyard.domain.submissions.record import EngineState
from modelyard.domain.submissions.submission import GenerationParams, Submission

# Up to this length, vLLM runs a model as it would with any shorter one. Beyond it, some change their position encoding.
_USUAL_CONTEXT = 4096
_SIZED_BY = {"max_input_tokens", "max_output_tokens", "max_context_tokens", "best_of"}

Phase = Literal["awake", "stopping", "asleep", "condemned"]
"""An engine is `stopping` on its way to sleep, and `condemned` once its last user leaves. Nobody joins it then."""


class Setup(BaseModel, frozen=True):
    """What an engine is started with. It is taken from the first user, and never changes."""

    artifact: ArtifactRef
    kind: ModelKind
    quantization: str
    size: ModelSize
    params: GenerationParams
    """Only the lengths and `best_of`, by which the memory is sized."""
    context_length: int
    adapter: Adapter | None = None
    """The adapter by which the slots for adapters are sized."""
    hardware: str | None = None
    image: str | None = None
    arguments: list[str] = []

    @classmethod
    def exactly(cls, asked: Submission, uploaded: Uploaded) -> "Setup":
        lengths = uploaded.generation_params.model_dump(include=_SIZED_BY)
        return cls(
            artifact=uploaded.artifact,
            kind=uploaded.kind,
            quantization=uploaded.quantization,
            size=uploaded.size,
            params=GenerationParams(**lengths),
            context_length=uploaded.generation_params.context_length,
            adapter=uploaded.adapter,
            hardware=asked.hardware,
            image=asked.engine_image,
            arguments=asked.engine_args or [],
        )

    @classmethod
    def with_room(cls, asked: Submission, uploaded: Uploaded, hardware: Hardware) -> "Setup":
        """With a longer context for later recipes, as far as the model and the same reservation allow."""
        setup = cls.exactly(asked, uploaded)
        own = setup.context_length
        if asked.dedicated or uploaded.kind == "scorer" or not uploaded.context_limit:
            return setup
        wanted = max(_USUAL_CONTEXT, 2 ** (own - 1).bit_length())
        fit = setup.fit(hardware)
        longest = min(wanted, uploaded.context_limit, tokens_in(as_cached(setup.size, fit.hardware), fit.need) / 2)
        return setup.model_copy(update={"context_length": max(own, int(longest))})

    @property
    def adapter_rank(self) -> int | None:
        return rank_limit(self.adapter) if self.adapter else None

    def fit(self, hardware: Hardware) -> Fit:
        return fit_of(self.size, self.params, self.quantization, hardware, self.hardware, self.adapter)


class User(BaseModel, frozen=True):
    submission_id: str
    owner: str
    adapter: str | None = None
    """The name of its adapter."""
    crashes: list[float] = []
    """When the engine crashed in a way that counts against this user."""


class Engine(BaseModel, frozen=True):
    engine_id: str
    """The id of the submission that started it, which may since have left."""
    setup: Setup
    users: list[User]
    """In order of arrival. A condemned engine keeps its last user until it has been removed."""
    is_dedicated: bool = False
    is_adopted: bool = False
    """It was started by a release in which engines had no rows."""
    private_to: str | None = None
    """Once a private model has joined, only this developer's models may."""
    phase: Phase = "awake"
    since: float
    """When it entered that phase."""
    answered: list[str] = []
    """The URLs of the replicas that have answered a request."""
    started_at: float | None = None
    ready_at: float | None = None
    """When its first replica was started and when that answered, since the engine was created or woken."""
    cold_start: ColdStart | None = None
    """Of the replica that started last."""
    excused_until: float = 0
    """Earlier crashes may have been caused by a user that has left without passing its check."""
    last_use: float = 0
    """The last use that was known when it went to sleep. Any later one wakes it."""
    meter: Meter | None = None

    @property
    def state(self) -> EngineState:
        if self.phase in ("stopping", "asleep"):
            return "asleep"
        return "awake" if self.answered else "starting"

    @property
    def user_ids(self) -> list[str]:
        return [user.submission_id for user in self.users]

    def with_(self, **fields: object) -> "Engine":
        return self.model_copy(update=fields)

    def user(self, submission_id: str) -> User | None:
        return next((user for user in self.users if user.submission_id == submission_id), None)
