"""The engines as one key may see them, from their rows, the ledger and the last uses."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import BaseModel, Field

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.engine import Engine, Setup, User
from modelyard.domain.engines.ledger import Ledger, Reservation
from modelyard.domain.engines.sizing import Hardware
from modelyard.domain.keys import Key
from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.record import EngineState
from modelyard.domain.submissions.state import State
from modelyard_gateway.context import Context


class EngineUser(BaseModel):
    submission_id: str
    developer_uid: str
    has_adapter: bool


class EngineSummary(BaseModel):
    engine_id: str | None = Field(description="Null if it is the id of another developer's private submission.")
    state: EngineState
    waits_for_room: bool
    model: str | None = Field(description="The repo of its weights. For an adapter, that is the base.")
    quantization: str
    replicas: int
    memory_bytes: int = Field(description="Reserved, over all replicas and devices.")
    devices: dict[str, int] = Field(description="The number of devices of each name.")
    context_length: int
    dedicated: bool
    takes_adapters: bool
    last_use: datetime | None
    users: list[EngineUser]
    hidden_users: int = Field(description="Other developers' private submissions.")


class _Room(NamedTuple):
    replicas: int = 0
    memory: int = 0
    devices: tuple[str, ...] = ()


async def engines_for(context: Context, key: Key) -> list[EngineSummary]:
    """In order of id. An engine is left out if the key may see none of its users."""
    buckets, state_of = context.buckets, context.projection.state
    ledger, hardware = await buckets.ledger.get(SINGLE_ROW) or Ledger(), await buckets.hardware.get(SINGLE_ROW)
    engines, uses = await buckets.engines.items(), await buckets.last_use.items()
    await context.projection.catch_up()
    reservations = {entry.engine_id: entry for entry in ledger.reservations}
    for name, entry in reservations.items():
        if entry.devices and name not in engines and (engine := await _without_row(context, state_of(name), entry)):
            engines[name] = engine
    found = []
    for name, engine in sorted(engines.items()):
        users = [user for user in engine.users if key.sees(state_of(user.submission_id))]
        if engine.phase == "condemned" or not users:
            continue
        reservation = None if engine.state == "asleep" else reservations.get(name)
        room = _room(reservation, hardware)
        used = max((max(use.at, use.in_battle_at) for use in filter(None, map(uses.get, engine.user_ids))), default=0)
        summary = EngineSummary(
            engine_id=name if key.sees(state_of(name)) else None,
            state=engine.state,
            waits_for_room=bool(reservation and reservation.devices is None and not reservation.awaits_scorer),
            model=_weights_repo(state_of(users[0].submission_id)),
            quantization=engine.setup.quantization,
            replicas=room.replicas,
            memory_bytes=room.memory,
            devices=Counter(room.devices),
            context_length=engine.setup.context_length,
            dedicated=engine.is_dedicated,
            takes_adapters=engine.setup.adapter is not None,
            last_use=datetime.fromtimestamp(used, UTC) if used else None,
            users=[
                EngineUser(submission_id=user.submission_id, developer_uid=user.owner, has_adapter=bool(user.adapter))
                for user in users
            ],
            hidden_users=len(engine.users) - len(users),
        )
        found.append(summary)
    return found


async def _without_row(context: Context, state: State, reservation: Reservation) -> Engine | None:
    """An older release's engine has only a reservation, until a deployer adopts it."""
    name, submitted, uploaded = state.submission_id, state.get(Submitted), state.get(Uploaded)
    if state.ended or not (submitted and uploaded):
        return None
    endpoints = await context.buckets.endpoints.get(name)
    return Engine(
        engine_id=name,
        setup=Setup.exactly(submitted, uploaded),
        users=[User(submission_id=name, owner=submitted.developer_uid)],
        since=reservation.since,
        answered=endpoints.urls if endpoints else [],
    )


def _weights_repo(state: State) -> str | None:
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    if uploaded and uploaded.adapter:
        return uploaded.base_repo
    return submitted.model_repo if submitted else None


def _room(reservation: Reservation | None, hardware: Hardware | None) -> _Room:
    if not (reservation and reservation.devices):
        return _Room()
    shares = [device for replica in reservation.devices[: reservation.placed] for device in replica]
    if reservation.node:
        # Each pod has devices of its own, whereas the replicas on one machine may share one.
        devices = [reservation.node] * len(shares)
    else:
        names = {device.id: device.name for device in hardware.devices} if hardware else {}
        devices = [names.get(device, device) for device in dict.fromkeys(shares)]
    return _Room(reservation.placed, len(shares) * reservation.need.memory, tuple(devices))
