"""Blind votes on an evaluation's pairs. They measure its judge, and never enter its result or the arena's ratings."""

import base64
import hmac
import secrets
import struct
from bisect import bisect
from itertools import accumulate
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel, Field, TypeAdapter

from modelyard.artifacts.evaluation_store import Series
from modelyard.domain.arena.battles import Winner
from modelyard.domain.evaluations.addresses import address_of
from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.records import StoredReply
from modelyard_gateway.auth.roles import Caller
from modelyard_gateway.evaluations.agreement import StoredVote
from modelyard_gateway.evaluations.pairs import ReplyPair, StoredPairs, blocks_for
from modelyard_gateway.http.errors import Refusal

MAX_VOTES = 10_000
"""On one evaluation."""
_BLOCKS_TRIED = 256
_VOTES = TypeAdapter(list[StoredVote])
_LEFT_SHARES = {"left": 1.0, "tie": 0.5, "right": 0.0}
# The model's number, the example's place, and whether the candidate is on the left. Its size is fixed, so that the
# length of a ballot's id tells nothing.
_SEALED = struct.Struct("!HI?")
_RANDOM = secrets.SystemRandom()


class Ballot(BaseModel):
    ballot_id: str
    messages: list[dict[str, Any]]
    left: str
    right: str


class NextBallot(BaseModel):
    ballot: Ballot | None
    """Null if no pair is left for this voter."""


class BallotVote(BaseModel, extra="forbid"):
    ballot_id: str = Field(max_length=256)
    winner: Winner


class CountedVote(BaseModel):
    left: str
    right: str
    """The models' ids."""
    winner: Winner
    judges_share: float | None
    """What the judge gave the left reply."""
    pair: ReplyPair


async def stored_votes(stored: StoredPairs) -> list[StoredVote]:
    return await stored.store.read(stored.evaluation.dataset, _series(stored), 0) or []


async def next_ballot(caller: Caller, stored: StoredPairs) -> Ballot | None:
    """A random pair of two different replies on which this key has not voted, with random sides."""
    evaluation = stored.evaluation
    if evaluation.is_open:
        raise Refusal("evaluation_unfinished", f"{evaluation.evaluation_id} has not ended.", "Vote once it has.")
    voted = {(vote.model, vote.place) for vote in await stored_votes(stored) if vote.voter == caller.key.key_id}
    for model, block in _random_blocks(stored):
        replies = enumerate(await stored.replies(model, block), block * BLOCK)
        if places := [place for place, both in replies if (model, place) not in voted and _is_choice(*both)]:
            place, is_left = _RANDOM.choice(places), _RANDOM.random() < 0.5
            pair = (await stored.block(model, block))[place % BLOCK]
            left, right = (pair.candidate, pair.baseline) if is_left else (pair.baseline, pair.candidate)
            sealed = _seal(caller, stored).encrypt(_SEALED.pack(evaluation.models.index(model), place, is_left))
            return Ballot(
                ballot_id=sealed.decode(), messages=pair.messages, left=left.reply.text, right=right.reply.text
            )
    return None


async def cast_vote(caller: Caller, stored: StoredPairs, cast: BallotVote) -> CountedVote:
    """The same vote may be sent again, and counts once."""
    evaluation = stored.evaluation
    try:
        number, place, is_left = _SEALED.unpack(_seal(caller, stored).decrypt(cast.ballot_id.encode()))
    except InvalidToken:
        message = f"This ballot was not given to this key for {evaluation.evaluation_id}."
        raise Refusal("not_found", message, "Ask for the next pair.") from None
    model, left_share = evaluation.models[number], _LEFT_SHARES[cast.winner]
    pair = (await stored.block(model, place // BLOCK))[place % BLOCK]
    share = left_share if is_left else 1 - left_share
    vote = StoredVote(voter=caller.key.key_id, model=model, place=place, share=share, judges_share=pair.share)
    await _add(caller, stored, vote)
    left, right = (model, evaluation.baseline) if is_left else (evaluation.baseline, model)
    judges_share = pair.share if is_left or pair.share is None else 1 - pair.share
    return CountedVote(left=left, right=right, winner=cast.winner, judges_share=judges_share, pair=pair)


async def _add(caller: Caller, stored: StoredPairs, vote: StoredVote) -> None:
    evaluation = stored.evaluation
    async with caller.context.buckets.locks.kept(f"votes/{evaluation.evaluation_id}", secrets.token_hex()):
        votes, own = await stored_votes(stored), (vote.voter, vote.model, vote.place)
        if earlier := next((one for one in votes if (one.voter, one.model, one.place) == own), None):
            if earlier.share != vote.share:
                raise Refusal("already_voted", "This key has a different vote on this pair.", "Ask for the next pair.")
        elif len(votes) >= MAX_VOTES:
            raise Refusal("quota_exceeded", f"An evaluation takes {MAX_VOTES:,} votes.", "Read its agreement.")
        else:
            await stored.store.write(evaluation.dataset, _series(stored), 0, [*votes, vote])


def _random_blocks(stored: StoredPairs) -> list[tuple[str, int]]:
    """Models with one address have the same replies, so only the first of them is offered."""
    addresses, counts = stored.evaluation.addresses, stored.counts
    by_address = {addresses[name]: name for name in reversed(counts)}
    models = [name for address, name in by_address.items() if address != addresses[stored.evaluation.baseline]]
    starts = [0, *accumulate(len(blocks_for(counts[name])) for name in models)]
    numbers = _RANDOM.sample(range(starts[-1]), min(starts[-1], _BLOCKS_TRIED))
    return [(models[(which := bisect(starts, number) - 1)], number - starts[which]) for number in numbers]


def _is_choice(one: StoredReply, other: StoredReply) -> bool:
    return one.error is None and other.error is None and one.text.strip() != other.text.strip()


def _series(stored: StoredPairs) -> Series[StoredVote]:
    """All of them are in one block. The id of a deleted evaluation may be used again."""
    return Series(f"votes/{address_of(stored.evaluation.evaluation_id, stored.evaluation.created)}", _VOTES)


def _seal(caller: Caller, stored: StoredPairs) -> Fernet:
    """A ballot's id holds its pair and sides, encrypted for one voter. So any gateway can take the vote."""
    purpose = f"{_series(stored).path} {caller.key.key_id}"
    return Fernet(base64.urlsafe_b64encode(hmac.digest(caller.context.admin_key.encode(), purpose.encode(), "sha256")))
