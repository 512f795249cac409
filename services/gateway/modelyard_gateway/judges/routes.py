"""Routes for external judges, and for any judge's verdicts on a few pairs."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import AfterValidator, BaseModel, Field, HttpUrl

from modelyard.broker.buckets.judges import StoredJudge
from modelyard.domain.evaluations.labelled_pairs import MAX_BATCH
from modelyard.domain.evaluations.records import PairVerdict
from modelyard.domain.submissions.ids import checked_alias
from modelyard.domain.submissions.submission import Count
from modelyard.inference.judging.chat_judge import ChatJudge
from modelyard.inference.judging.judges import Judge, open_judge
from modelyard.inference.replies.sampler import all_of
from modelyard.system import clock
from modelyard_gateway.auth.roles import Admin, AdminOrDeveloper
from modelyard_gateway.chat.guards import while_connected
from modelyard_gateway.chat.openai_messages import ConversationFields
from modelyard_gateway.http.bodies import JsonBody, Route
from modelyard_gateway.http.errors import Refusal
from modelyard_gateway.judges.lookup import judge_for

router = APIRouter(prefix="/judges", tags=["Judges"], route_class=Route)


def _base_url(text: str) -> str:
    try:
        url = HttpUrl(text)
    except ValueError:
        raise ValueError("should be an HTTP address, such as https://api.example.com/v1") from None
    # The address is shown and is not encrypted, so it may have no place for a secret.
    if url.username or url.password or url.query is not None or url.fragment is not None:
        raise ValueError("should have no user, password, query or fragment; the key is sent apart from it")
    return str(url).rstrip("/").removesuffix("/chat/completions")


class NewJudge(BaseModel, extra="forbid"):
    url: Annotated[str, Field(max_length=1024), AfterValidator(_base_url)]
    model: str = Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=256)
    key: str = Field(default="", pattern=r"^[!-~]*$", max_length=4096, repr=False)
    max_calls: Count = Field(default=10_000, ge=0, le=10**9, description="In one day, by UTC.")
    concurrency: Count = Field(default=4, ge=1, le=64, description="Calls at once.")


class ExternalJudge(BaseModel):
    name: str
    url: str
    model: str
    max_calls: int
    calls_today: int
    concurrency: int

    @classmethod
    def of(cls, name: str, row: StoredJudge) -> "ExternalJudge":
        return cls(name=name, calls_today=row.calls_today(clock.now()), **row.model_dump(include=set(cls.model_fields)))


class RemovedJudge(BaseModel):
    name: str


class Pair(ConversationFields, extra="forbid"):
    left: str
    right: str


class Pairs(BaseModel, extra="forbid"):
    pairs: list[Pair] = Field(min_length=1, max_length=MAX_BATCH)
    criteria: str | None = Field(default=None, max_length=4000)


@router.get("")
async def list_judges(caller: Admin) -> list[ExternalJudge]:
    """The external judges, without their keys."""
    return [ExternalJudge.of(name, row) for name, row in (await caller.context.buckets.judges.items()).items()]


@router.put("/{name}")
async def add_judge(caller: Admin, name: str, new: JsonBody[NewJudge]) -> ExternalJudge:
    """Add an OpenAI-compatible service as a judge, or replace one. The day's calls stay counted."""
    context = caller.context
    try:
        checked_alias(name)
    except ValueError as error:
        raise Refusal("invalid_request", f"A judge's name {error}.", "Choose another name.") from None
    if (await context.buckets.aliases.state(name)).exists:
        raise Refusal("ambiguous_judge", f"{name} is a model's id or alias.", "Choose another name.")
    row = context.cipher.encrypted(StoredJudge(token=new.key, **new.model_dump(exclude={"key"})))
    stored = await context.buckets.judges.change(
        name, lambda old: row.model_copy(update={"day": old.day, "calls": old.calls}) if old else row
    )
    return ExternalJudge.of(name, stored or row)


@router.delete("/{name}")
async def remove_judge(caller: Admin, name: str) -> RemovedJudge:
    """Delete an external judge and its key. Evaluations that use it fail at their next call."""
    if not await caller.context.buckets.judges.delete(name[:80]):
        raise Refusal("not_found", f"There is no external judge {name[:80]!r}.", "See `modelyard judges list`.")
    return RemovedJudge(name=name)


@router.post("/{name}/verdicts")
async def judge_pairs(
    caller: AdminOrDeveloper, name: str, request: Request, asked: JsonBody[Pairs]
) -> list[PairVerdict]:
    """The left reply's share of the win in each order, by a scorer, a chat model or an external judge."""
    context, ref = caller.context, await judge_for(caller, name)
    if ref.kind == "scorer" and asked.criteria:
        raise Refusal("invalid_request", f"{name} is a scorer, which reads no criteria.", "Leave them out.")
    judge = await open_judge(ref, asked.criteria, context.models, context.broker, context.settings)
    with context.chats.take(caller.key.key_id, ref.name or name) as slot:
        return await while_connected(request, slot.run(all_of(_verdict(judge, pair) for pair in asked.pairs)))


async def _verdict(judge: Judge, pair: Pair) -> PairVerdict:
    if isinstance(judge, ChatJudge):
        return await judge.compare(pair.conversation(), pair.left, pair.right)
    left, right = await judge.score(pair.conversation(), [pair.left, pair.right])
    share = None if left is None or right is None else 0.5 if left == right else float(left > right)
    is_identical = share is not None and pair.left.strip() == pair.right.strip()
    return PairVerdict(as_first=share, as_second=share, is_identical=is_identical, is_too_long=share is None)
